"""A checked call, and the one `jit` that takes it from the caller's shapes to the kernels' and back."""

import dataclasses
import functools
import math
from collections.abc import Hashable
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxflash._base.indices import INT32, to_int32
from jaxflash._base.promotion import standard_promotion
from jaxflash._base.varying_axes import vary_together
from jaxflash._core import dropout, selection_lists
from jaxflash._core.keywords import as_asked
from jaxflash._core.spec import AXES, CLOSED_OVER, DESCALES, KV_PADDING, Q_PADDING, REAL, Array, Extras, Spec
from jaxflash._transforms.autodiff import Inputs, attend, attend_only
from jaxflash._transforms.sharding import replicated, shard_together


class Call(NamedTuple):
    """Arguments that have passed the checks. Every array still has the shape that the caller gave it.

    In a paged call `v` is None if `k` holds the values too, and `Extras.selected`, if there is one, is the
    pair `(block_indices, block_counts)`.
    """

    spec: Spec
    q: Annotated[Array, "q", "heads", "dim"]
    k: Annotated[Array, "kv", "kv_heads", "dim"]
    v: Annotated[Array, "kv", "kv_heads", "dim"]
    extras: Extras


@functools.partial(jax.jit, static_argnums=(0, 5))
def flash_attention(spec: Spec, q: Array, k: Array, v: Array, extras: Extras, return_lse: bool) -> Any:
    """Runs a checked `Call`, given member by member."""
    return as_asked(forward_results(spec, q, k, v, extras), return_lse, spec.with_max)


@standard_promotion()
def forward_results(spec: Spec, q: Array, k: Array, v: Array, extras: Extras) -> tuple[jax.Array, ...]:
    """The output and the `Spec.row_results`."""
    if spec.paging is not None:
        out, lse = attend_only(spec, vary_together(shard_together(arrange_paged(spec, q, k, v, extras))))
        return out.reshape(*q.shape[:-1], spec.paging.v_dim), lse.reshape(q.shape[:-1])
    run: Any = attend_only if q.dtype == jnp.float8_e4m3fn else attend
    out, *rows = run(spec, vary_together(shard_together(arrange(spec, q, k, v, extras))))
    return out[..., : v.shape[-1]], *rows


def arrange(spec: Spec, q: Array, k: Array, v: Array, extras: Extras, ring_axis: Hashable = None) -> Inputs:
    """Pads odd head dims, and arranges the extras."""
    if extras.dropout_key is not None:
        ids = extras.batch_ids, extras.head_ids
        key = dropout.for_this_shard(extras.dropout_key, (q, k, v, extras), *ids, ring_axis)
        extras = extras._replace(dropout_key=key)
    return pad_dim(q), pad_dim(k), pad_dim(v), _arrange_extras(spec, q, extras)


def arrange_paged(spec: Spec, q: Array, k: Array, v: Array, extras: Extras) -> Inputs:
    """Turns a paged call into a packed one over `[pages * page_size, kv_heads, dim]`, copying nothing."""

    def rows(x: Any) -> jax.Array:
        return jnp.reshape(x, (math.prod(x.shape[:-2]), *x.shape[-2:]))

    if not extras.packed:
        extras = extras._replace(cu_seqlens_q=np.arange(len(q) + 1, dtype=np.int32) * q.shape[1])
    table = np.arange(extras.sequences, dtype=np.int32) if extras.page_table is None else extras.page_table
    extras = extras._replace(page_table=table[:, None] if table.ndim == 1 else table)
    if extras.selected is not None:
        lists = selection_lists.over_cache(spec, *jax.tree.map(to_int32, extras.selected))
        extras = extras._replace(selected=rows(lists))
    q, k = rows(q), rows(k)
    return q, k, k if v is None else rows(v), _arrange_extras(spec, q, extras)


def _arrange_extras(spec: Spec, q: Array, extras: Extras) -> Extras:
    """Gives each member its kernel dtype, its `AXES`, and as many batch axes as q has."""
    batch, heads = q.shape[:-3], q.shape[-2]
    members = {name: x for name, x in extras._asdict().items() if x is not None}
    sequences = (extras.cu_seqlens_q.size - 1,) if extras.packed else batch
    for axis, shape in (("batch", sequences), ("head", (heads,))):
        # As arrays, the indices are sharded along with what they count.
        indices = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
        if extras.dropout_key is not None:
            members.setdefault(f"{axis}_ids", indices)
        if any(axis in function.arguments for function in spec.functions):
            members[f"{axis}_numbers"] = indices

    def member(name: str, x: Any) -> Any:
        if name in CLOSED_OVER:
            return tuple(flat(array).reshape(*(1,) * len(batch), -1) for array in x)
        x, axes = _in_kernel_dtype(name, x), AXES[name]
        if name == "q_segment_ids":
            x = jnp.maximum(x, Q_PADDING)[..., None, :, None]
        elif name == "kv_segment_ids":
            x = jnp.where(x < 0, KV_PADDING, x)[..., None, None, :]
        elif "sequences" in axes and not extras.packed and x.ndim >= len(axes):
            at = x.ndim + 1 - len(axes)
            x = jnp.reshape(x, (*x.shape[:at], 1, *x.shape[at:]))
        return jnp.reshape(x, (1,) * (len(batch) + len(axes) - x.ndim) + x.shape)

    return Extras(**{name: member(name, x) for name, x in members.items()})


def flat(x: Any) -> jax.Array:
    """An array that a function closes over, as its graph reads it."""
    return jnp.ravel(replicated(x))


def _in_kernel_dtype(name: str, x: Any) -> Any:
    if name in ("mask", "block_kinds") or (name == "bias" and x.dtype in (jnp.bfloat16, jnp.float16)):
        return x
    if name.endswith("segment_ids"):
        return ids_to_int32(x)
    return x.astype(jnp.float32) if name in REAL + DESCALES else to_int32(x)


def ids_to_int32(x: Any) -> Any:
    """Narrows ids. Saturating would join all that are too large, such as hashes, so those are `fold`ed."""
    if isinstance(x, np.ndarray) or np.can_cast(x.dtype, np.int32):  # Ids on the host have been checked.
        return x.astype(np.int32)
    return jnp.where(x < 0, -1, fold(x).astype(np.int32))


def fold(ids: Any) -> Any:
    """Hashes wide integers of any kind of array to 31 bits. Those that have no more stay as they are."""
    return (ids + (ids >> 31) * 0x61C88647) & INT32.max


def missing_columns(x: Any) -> int:
    """The zero columns that pad a head dim to a multiple of 8, or 16 in fp8. `x` may be a tensor."""
    multiple = 16 if x.dtype.itemsize == 1 else 8
    return -x.shape[-1] % multiple if x.shape[-1] else multiple


def promise_latent(spec: Spec, k: Any, v: Any, latent: bool) -> Spec:
    """Sets `Spec.latent` if v is the leading columns of k, and still is once both are padded."""
    holds = latent and (not missing_columns(v) or v.shape[-1] == k.shape[-1])
    return dataclasses.replace(spec, latent=True) if holds else spec


def pad_dim(x: jax.Array) -> jax.Array:
    """Appends zeros to the last axis, which change neither the scores nor the other outputs."""
    missing = missing_columns(x)
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, missing)]) if missing else x
