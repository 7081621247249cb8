"""The arithmetic around the kernels, on the arrays of `xp`: `jax.numpy`, or `torch` for direct launch.

JAX's extras have been through `arrange`. PyTorch's have the shapes that the caller gave them.
"""

import dataclasses
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp

from jaxflash._core.options import OPTIONS, Option, RowTerms
from jaxflash._core.spec import REAL, Array, Extras, Gradients, Saved, Spec


def all_gradients(
    xp: ModuleType, spec: Spec, q: Array, extras: Extras, saved: Saved, backward: Callable[[Spec], Gradients]
) -> tuple[Gradients, dict[str, Array]]:
    """Runs `backward`, and finishes dQ and the gradient of each learned option, in the order of `Extras`.

    A backward has room for one option's `d_slopes`, so it runs again for each further one.
    """
    learned = [OPTIONS[name] for name in REAL if name in spec.learned]
    by_row = {option.name for option in learned if option.needs == "d_slopes"}
    specs = {name: dataclasses.replace(spec, learned=spec.learned - by_row | {name}) for name in by_row}
    runs = {name: backward(specs[name]) for name in sorted(by_row)}
    first = next(iter(runs.values())) if runs else backward(spec)
    lse, lse_error = saved.lse, 0.0 if saved.lse_error is None else saved.lse_error

    def finished(option: Option) -> Array:
        x, result = getattr(extras, option.name), getattr(runs.get(option.name, first), option.needs)
        if option.needs == "d_bias":
            return result
        wide_q = q.astype(jnp.float32) if xp is jnp and option.needs == "dq" else q  # PyTorch would copy it.
        parts = option.gradient(RowTerms(xp, wide_q, result, lse, lse_error), _per_row(xp, option, x, lse))
        return _summed(xp, option, xp.where(lse == -xp.inf, 0, parts), x, extras)  # Empty rows may hold NaN.

    d_options = {option.name: finished(option) for option in learned}
    if spec.raw_dq:
        first = first._replace(dq=_cast(first.dq * extras.scale[..., None, None, None], q.dtype))
    return first, d_options


def _cast(x: Array, dtype: Any) -> Array:
    return x.astype(dtype) if hasattr(x, "astype") else x.to(dtype)


def _per_row(xp: ModuleType, option: Option, x: Array, rows: Array) -> Array:
    """An option's array with the axes of `rows`, `[*batch, queries, heads]`. Sequences stand for queries."""
    if not option.axes:
        return x[..., None, None]
    return x if x.ndim == rows.ndim else xp.atleast_1d(x)[..., None, :]


def _summed(xp: ModuleType, option: Option, parts: Any, x: Any, extras: Extras) -> Array:
    """Sums `[*batch, queries, heads]` to the shape of `x`, without atomics."""
    offsets, shape = extras.cu_seqlens_q, _per_row(xp, option, x, parts).shape
    if xp is not jnp:
        if shape[-2] != 1:  # Eager PyTorch would hold all of the mask below.
            running = xp.nn.functional.pad(parts.double().T, (1, 0)).cumsum(-1).T
            parts = running[offsets.long().clamp(0, len(parts))].diff(dim=0)
        return parts.sum_to_size(shape).reshape(x.shape).to(x.dtype)

    def spread(x: jax.Array) -> jax.Array:
        x = _per_row(jnp, option, x, parts)
        if shape[-2] != 1:
            row = jnp.arange(len(parts))[:, None]
            x = jnp.where(((offsets[:-1] <= row) & (row < offsets[1:]))[..., None], x, 0).sum(-2)
        return x + jnp.zeros_like(parts)

    return jax.vjp(spread, x)[1](parts)[0]  # A transpose is sharded exactly as `x` is.


def lse_without_keys(xp: ModuleType, q: Array, extras: Extras) -> Array:
    """The lse of a call with no keys, `[*batch, queries, heads]`: the sink, or -inf in padding."""
    device = None if xp is jnp else q.device
    lse = xp.full(q.shape[:-1], -xp.inf, dtype=xp.float32, device=device)
    if extras.sinks is None or 0 in lse.shape or extras.sequences == 0:
        return lse
    row = xp.arange(q.shape[-3], device=device)
    if extras.packed:
        exists = (extras.cu_seqlens_q[..., :1] <= row) & (row < extras.cu_seqlens_q[..., -1:])
    else:
        lengths: Any = len(row) if extras.q_lengths is None else extras.q_lengths
        exists = row < (lengths if xp is jnp or isinstance(lengths, int) else lengths[..., None])
    sinks = _per_row(xp, OPTIONS["sinks"], _cast(extras.sinks, xp.float32), lse)
    return xp.where(exists[..., None], sinks, lse)


def without_sinks_in_padding(xp: ModuleType, lse: Array, extras: Extras) -> Array:
    """The lse, with -inf in the rows of a negative segment id, to which the kernels give the sink."""
    if extras.sinks is None or (ids := extras.q_segment_ids) is None:
        return lse
    if xp is jnp:
        return jnp.where(ids[..., 0, :, :] < 0, -jnp.inf, lse)
    return lse.masked_fill_(ids[..., None] < 0, -xp.inf)  # In place, so that it keeps its strides.
