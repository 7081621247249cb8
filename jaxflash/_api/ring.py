"""Ring attention over a sequence that is sharded over a mesh axis, and the zigzag order that balances it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, Unpack

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxflash._api.attention import dense_call
from jaxflash._api.block_mask import BlockMask
from jaxflash._api.checks import arguments
from jaxflash._api.checks.arguments import Integers, as_array, count
from jaxflash._api.checks.functions import check_extents
from jaxflash._base.promotion import standard_promotion
from jaxflash._base.varying_axes import vary_together
from jaxflash._core.keywords import KernelOptions, ScoreOptions, as_asked, with_keywords
from jaxflash._core.options import options_on
from jaxflash._core.spec import Array, Extras, Spec
from jaxflash._ring.loop import Ring
from jaxflash._ring.route import Route, chunks_of
from jaxflash._transforms.autodiff import attend
from jaxflash._transforms.jit import Call, arrange, flash_attention
from jaxflash._transforms.sharding import shard_together


class RingOptions(ScoreOptions[ArrayLike], KernelOptions[DTypeLike], total=False):
    segment_ids: Integers | tuple[Integers, Integers] | None
    window: tuple[int | None, int | None] | None
    dropout_rate: float
    dropout_key: ArrayLike | None
    batch_ids: Integers | None
    head_ids: Integers | None
    deterministic: bool
    return_max: bool


@with_keywords
def ring_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    axis_name: Hashable,
    zigzag: bool = False,
    sm_margin: int = 0,
    mask: Callable[..., Any] | None = None,
    score_mod: Callable[..., Any] | None = None,
    return_lse: bool = False,
    **options: Unpack[RingOptions],
) -> Any:
    """Computes `attention` over a whole sequence, of which each device along a mesh axis holds a shard.

    Call it inside `jax.shard_map`. Keys and values pass from device to device while the kernels run, so
    each device needs memory in proportion to its own shard, forward and backward.

    Args:
        q: this device's `[*batch, queries, heads, dim]` in bfloat16, float16 or float32.
        k: its `[*batch, keys, kv_heads, dim]`. With `causal` or `window`, `keys` equals `queries`.
        v: its `[*batch, keys, kv_heads, v_dim]`.
        axis_name: the mesh axis over which the sequence is sharded.
        zigzag: whether the sequence was put through `to_zigzag` before it was sharded, which gives all
            devices the same work under a causal mask. Otherwise the shards follow each other.
        segment_ids: this device's `[*batch, queries]`, or a tuple of that and `[*batch, keys]`, in the
            order of q and k. A query sees the keys with its own id, and a negative id is padding.
        causal: whether to hide the keys after a query's position in the whole sequence.
        window: `(left, right)`, how far a query sees from that position, inclusive. None leaves a side
            open. The bounds are static, since they decide which steps the ring takes.
        sm_margin: how many SMs the Hopper kernels leave free, for the transfers.
        mask, score_mod: functions, as in `attention`. Like ALiBi and dropout, they get positions in the
            whole sequence in its own order, so the arrays that they index are whole too.
        return_lse, **options: as in `attention`.

    Returns:
        This device's output, `[*batch, queries, heads, v_dim]`, in the order of q. With `return_lse`, a
        pair of that and the log-sum-exp, `[*batch, queries, heads]` in float32. Both are differentiable.
    """
    if mask is not None and (isinstance(mask, BlockMask) or not callable(mask)):
        raise TypeError(f"In a ring, mask must be a plain function, but is a {type(mask).__name__}.")
    tensors, devices = arguments.check_tensors(q, k, v, packed=False), _devices_along(axis_name)
    call = dense_call(*tensors, mask=mask, score_mod=score_mod, **options)
    ring = Ring(axis_name, _route(call, devices, arguments.flag("zigzag", zigzag)))
    rows = devices * ring.route.queries, devices * ring.route.keys
    check_extents(call.spec.functions, math.prod(call.q.shape[:-3]), call.extras, *rows)
    spec = dataclasses.replace(call.spec, sm_margin=arguments.count("sm_margin", sm_margin, 0))
    run = functools.partial(_around, ring) if all(rows) else flash_attention
    return run(spec, *call[1:], arguments.flag("return_lse", return_lse))


def _devices_along(axis_name: Any) -> int:
    if isinstance(axis_name, tuple | list) or not isinstance(axis_name, Hashable):
        raise TypeError(f"axis_name must name one mesh axis, but got {axis_name!r}.")
    try:
        return jax.lax.axis_size(axis_name)
    except NameError:
        manual = jax.sharding.get_abstract_mesh().manual_axes
        here = f"the shard_map around this call has the axes {manual}" if manual else "there is no shard_map"
        raise ValueError(
            f"axis_name is {axis_name!r}, but {here}. Call ring_attention inside a jax.shard_map that "
            "shards the sequence over that axis."
        ) from None


def _route(call: Call, devices: int, zigzag: bool) -> Route:
    spec, queries, keys = call.spec, call.q.shape[-3], call.k.shape[-3]
    if call.extras.window_left is not None or call.extras.window_right is not None:
        raise TypeError(
            "The bounds of window must be ints or None, not JAX arrays: they decide which steps a ring "
            "takes. Under jit, make them static arguments."
        )
    left, right = spec.window_left, 0 if spec.causal else spec.window_right
    if (left is not None or right is not None) and queries != keys:
        raise ValueError(
            f"With causal or window, a ring needs as many queries as keys, but each device has {queries} "
            f"queries and {keys} keys."
        )
    if zigzag and (queries % 2 or keys % 2):
        raise ValueError(
            f"With zigzag=True a shard is two equal chunks, but each device has {queries} queries and {keys} "
            f"keys. Pad the sequence to a multiple of {2 * devices}, and reorder it with to_zigzag."
        )
    placed = any(x.uses_positions for x in options_on(spec, call.extras)) or bool(spec.dropout_rate)
    placed |= any(x.arguments & {"q", "kv"} for x in spec.functions)
    return Route(devices, queries, keys, left, right, zigzag, placed)


@functools.partial(jax.jit, static_argnums=(0, 1, 6))
@standard_promotion()
def _around(ring: Ring, spec: Spec, q: Array, k: Array, v: Array, extras: Extras, return_lse: bool) -> Any:
    # The name may be that of a `vmap`, over which nothing is said to vary.
    on_mesh = {ring.axis_name} & set(jax.sharding.get_abstract_mesh().manual_axes)
    inputs = vary_together(shard_together(arrange(spec, q, k, v, extras, ring.axis_name)), *on_mesh)
    out, *rows = attend(spec, inputs, ring)
    return as_asked((out[..., : v.shape[-1]], *rows), return_lse, spec.with_max)


def to_zigzag(x: ArrayLike, devices: int, axis: int = 1) -> Any:
    """Reorders a sequence for `ring_attention(..., zigzag=True)`, before it is sharded.

    It is cut into `2 * devices` chunks, and device `d` gets chunk `d` and the `d`-th from the end. Between
    two attentions a model treats each token by itself, so it is enough to reorder its tokens, their
    positions, their segment ids and their labels once.

    Args:
        x: the whole array. One that is already sharded along `axis` may be gathered on the way.
        devices: the size of the ring's mesh axis.
        axis: that of the sequence, whose length is a multiple of `2 * devices`.

    Returns:
        A JAX array for a JAX array, and else a NumPy array.
    """
    return _reorder(x, devices, axis, back=False)


def from_zigzag(x: ArrayLike, devices: int, axis: int = 1) -> Any:
    """Undoes `to_zigzag`, given the same `devices` and `axis`."""
    return _reorder(x, devices, axis, back=True)


def _reorder(x: Any, devices: int, axis: int, back: bool) -> Any:
    x, devices = as_array("x", x), count("devices", devices, 1)
    if not x.ndim:
        raise ValueError("x must have an axis for the sequence, but is a scalar.")
    axis = count(f"For x of shape {x.shape}, axis", axis, -x.ndim, x.ndim - 1) % x.ndim
    size, spare = divmod(x.shape[axis], 2 * devices)
    if spare:
        raise ValueError(
            f"Axis {axis} of x has {x.shape[axis]} tokens, but zigzag order over {devices} devices needs a "
            f"multiple of {2 * devices}. Pad the sequence, and give the padding a negative segment id."
        )
    chunks = np.ravel([chunks_of(device, devices, zigzag=True) for device in range(devices)])
    chunks = np.argsort(chunks) if back else chunks
    index = (slice(None),) * axis + ((size * chunks[:, None] + np.arange(size)).ravel(),)
    if isinstance(x, np.ndarray):
        return x[index]
    sharding = jax.typeof(x).sharding
    return x.at[index].get(unique_indices=True, out_sharding=sharding if any(sharding.spec) else None)
