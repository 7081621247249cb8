"""Checks and traces mask and score functions."""

import inspect
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxflash._api.checks.lengths import when_known
from jaxflash._core.spec import Extras
from jaxflash._score_ir.from_jaxpr import Extent, trace
from jaxflash._score_ir.graph import BATCH, BOOL, FLOAT, INDICES, KV, SCORE, Node, Q, convert


def trace_mask(mask: Any) -> tuple[Node, tuple[Any, ...]]:
    function, arrays = _traced("mask", mask, INDICES)
    if function.dtype != BOOL:
        raise TypeError(
            "mask must return a boolean, True where a key is seen. To add to a score, use score_mod."
        )
    return function, tuple(lax.stop_gradient(x) if isinstance(x, jax.core.Tracer) else x for x in arrays)


def trace_score(score_mod: Any) -> tuple[Node, tuple[Any, ...]]:
    function, arrays = _traced("score_mod", score_mod, (SCORE, *INDICES))
    if function.dtype == BOOL:
        raise TypeError("score_mod must return a number, but returned a boolean. To hide keys, use mask.")
    return convert(function, FLOAT), arrays


def check_callable(name: str, function: Any, arguments: Sequence[str], follow_wrapped: bool = True) -> None:
    wanted = f"{name} must be a function of ({', '.join(arguments)})"
    if not callable(function):
        raise TypeError(f"{wanted}, but is of type {type(function).__name__}.")
    try:
        (signature := inspect.signature(function, follow_wrapped=follow_wrapped)).bind(*arguments)
    except ValueError:  # Some built-in functions have none.
        pass
    except TypeError:
        takes = f"takes ({', '.join(signature.parameters)})"
        raise TypeError(f"{wanted}, but {takes}. If it makes such a function, call it first.") from None


def _traced(name: str, function: Any, arguments: Sequence[Node]) -> tuple[Node, tuple[Any, ...]]:
    check_callable(name, function, [x.detail for x in arguments])
    try:
        return trace(name, function, arguments)
    except jax.errors.TracerBoolConversionError as error:
        raise TypeError(f"{name} is traced, so use jnp.where, & and | in place of if, and, or.") from error
    except (jax.errors.TracerArrayConversionError, jax.errors.TracerIntegerConversionError) as error:
        raise TypeError(
            f"{name} is traced, so NumPy cannot take its arguments. Use jax.numpy, and pass a list or a "
            "NumPy array through jnp.asarray before indexing it."
        ) from error
    except jax.errors.ConcretizationTypeError as error:
        raise TypeError(
            f"{name} is traced, so int, float and math cannot take its arguments. Use astype and jax.numpy."
        ) from error


def check_extents(functions: Sequence[Node], sequences: int, extras: Extras, *rows: int) -> None:
    """Checks that the arrays of `masks` cover a call. A dense one gives its `rows` of queries and keys."""
    for node in (x for function in functions for x in function.nodes() if isinstance(x.detail, Extent)):
        (argument,), (name, size) = node.inputs, node.detail
        if argument is BATCH and size != sequences:
            raise ValueError(
                f"{name} has rows for {size} sequences, but the call has {sequences}. Give it a row for "
                "each, or one for all."
            )
        if argument is Q and rows:
            _check_queries(node.detail, extras, *rows)
        elif argument in (Q, KV):  # A packed or paged sequence's last query stands at its last key.
            _check_keys(node.detail, extras, *rows[1:])


def _check_queries(extent: Extent, extras: Extras, queries: int, keys: int) -> None:
    def check(known: dict[str, Any]) -> None:
        if len(known) == 2:
            lengths, offset = (known[name].astype(np.int64) for name in ("lengths", "offset"))
            _check_end(extent, np.where(lengths > 0, offset + lengths, 0))

    lengths = np.asarray(queries) if extras.q_lengths is None else extras.q_lengths
    offset = np.asarray(keys - queries) if extras.q_offset is None else extras.q_offset
    when_known(check, {"lengths": lengths, "offset": offset})


def _check_keys(extent: Extent, extras: Extras, keys: int = 0) -> None:
    if extras.kv_lengths is None and extras.packed:
        when_known(lambda x: _check_end(extent, np.diff(x["offsets"])), {"offsets": extras.cu_seqlens_k})
    else:
        lengths = np.asarray(keys) if extras.kv_lengths is None else extras.kv_lengths
        when_known(lambda x: _check_end(extent, x["lengths"]), {"lengths": lengths})


def _check_end(extent: Extent, ends: np.ndarray) -> None:
    if (end := ends.max(initial=0)) > extent.size:
        raise ValueError(
            f"{extent.name} covers {extent.size} positions, but a sequence of the call has {end} tokens. "
            "Give it an entry for each."
        )
