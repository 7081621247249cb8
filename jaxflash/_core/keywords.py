"""The keywords that public functions share, as `**options: Unpack[...]`. `jaxflash.attention` documents them.

`Array` and `Dtype` stand for JAX's types, or for PyTorch's. By default a bool is False, a number 0, and any
other keyword None.
"""

import functools
import inspect
import typing
from collections.abc import Callable, Sequence
from typing import Any, TypedDict

from jax.lax import PrecisionLike

from jaxflash._core.spec import Backend

type Ints[Array] = Array | int | Sequence[Any]
type Reals[Array] = Array | float | Sequence[Any]


class ScoreOptions[Array](TypedDict, total=False):
    """Those with a record in `options.py`, which dense, packed, paged, ring and Flax calls take."""

    scale: Array | float | None
    softcap: float | None
    alibi_slopes: Reals[Array] | None
    sinks: Reals[Array] | None


class KernelOptions[Dtype](TypedDict, total=False):
    """Those of every attention function."""

    causal: bool
    precision: PrecisionLike
    out_dtype: Dtype | None
    backend: Backend | None


class SelectionOptions[Array, Dtype](KernelOptions[Dtype], total=False):
    cu_seqlens_k: Ints[Array] | None
    sinks: Reals[Array] | None
    assume_unique: bool
    deterministic: bool


class PagedOptions[Array, Dtype](ScoreOptions[Array], KernelOptions[Dtype], total=False):
    kv_starts: Ints[Array] | None
    window: tuple[Array | int | None, Array | int | None] | None
    q_descale: Reals[Array] | None
    k_descale: Reals[Array] | None
    v_descale: Reals[Array] | None


class PackedOptions[Array, Dtype](PagedOptions[Array, Dtype], total=False):
    kv_lengths: Ints[Array] | None
    dropout_rate: float
    dropout_key: Array | None
    batch_ids: Ints[Array] | None
    head_ids: Ints[Array] | None
    deterministic: bool
    return_max: bool


class DenseOptions[Array, Dtype](PackedOptions[Array, Dtype], total=False):
    q_lengths: Ints[Array] | None
    q_offset: Ints[Array] | None
    segment_ids: Ints[Array] | tuple[Ints[Array], Ints[Array]] | None
    bias: Array | None


class AppendOptions[Array](TypedDict, total=False):
    cu_seqlens_q: Ints[Array] | None
    kv_starts: Ints[Array] | None
    slots: Ints[Array] | None
    q: Array | None
    rotary_cos: Array | None
    rotary_sin: Array | None
    rotary_interleaved: bool
    rotary_first_column: int
    positions: Ints[Array] | None
    k_descale: Reals[Array] | None
    v_descale: Reals[Array] | None


def as_asked(results: Sequence[Any], return_lse: bool, return_max: bool) -> Any:
    """What a public function returns, from the output, the lse, and perhaps each row's maximum at the end."""
    if return_max:
        return (results[0], results[1], results[-1]) if return_lse else (results[0], results[-1])
    return (results[0], results[1]) if return_lse else results[0]


def with_keywords[F: Callable[..., Any]](function: F) -> F:
    """Spells out `**options: Unpack[...]` for `help()` and `inspect`, and refuses any other keyword."""
    signature = inspect.signature(function)
    *parameters, options = signature.parameters.values()
    (typed,) = typing.get_args(options.annotation)
    for name, kind in (typing.get_origin(typed) or typed).__annotations__.items():
        default = kind() if kind in (bool, int, float) else None
        parameters.append(inspect.Parameter(name, options.KEYWORD_ONLY, default=default, annotation=kind))
    known, title = frozenset(x.name for x in parameters), function.__name__

    def checked(*arguments: Any, **keywords: Any) -> Any:
        for name in keywords:
            if name not in known:
                raise TypeError(f"{title}() got an unexpected keyword argument '{name}'")
        return function(*arguments, **keywords)

    # A code object of its own, since `torch.compile` keeps and limits its graphs by code object.
    checked.__code__ = checked.__code__.replace(co_name=title)
    vars(checked)["__signature__"] = signature.replace(parameters=parameters)
    return typing.cast(F, functools.wraps(function)(checked))
