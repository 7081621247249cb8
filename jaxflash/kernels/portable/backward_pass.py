"""The backward pass, as one kernel for dQ and one for dK and dV.

With the weights `P = exp(S - lse)` and `delta = rowsum(dO * O) - d_lse`:

    dS = P * (dO V^T - delta)      dQ = scale dS K      dK = scale dS^T Q      dV = P^T dO

Both kernels rebuild P and dS. That costs seven products where five would do, but each gradient is
summed in one program's registers: no atomics, no fp32 copy of dQ, and the same bits on every run.

The interpreter runs one program at a time, so there the dQ kernel adds up dK and dV as it goes.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxflash import softmax
from jaxflash.kernels.portable.products import pairwise, weighted_sum
from jaxflash.kernels.portable.schedule import grid_over, in_order, this_program
from jaxflash.kernels.portable.target import Block, Tensor, launch
from jaxflash.kernels.portable.tiles import Tiles, choose_tiles
from jaxflash.sequences import Index, read_scale
from jaxflash.spec import Extras, Spec

type _Pair = tuple[jax.Array, jax.Array]


class _Operands[T](NamedTuple):
    """What both kernels multiply."""

    q: T
    k: T
    v: T
    d_out: T


class _KeyGradients[T](NamedTuple):
    dk: T
    dv: T


class _RowTerms[T](NamedTuple):
    """What the dQ kernel works out for each query and leaves for the other, `[batch, heads, rows]`."""

    shift: T
    delta: T


def _dq_kernel(
    spec: Spec,
    tiles: Tiles,
    extras: Extras,
    operands: _Operands[Tensor],
    out: Tensor,
    lse: Tensor,
    d_lse: Tensor | None,
    for_keys: _RowTerms[Tensor] | _KeyGradients[Tensor],
    dq: Tensor,
) -> None:
    q, k, v, d_out = operands
    program = this_program(spec, extras, tiles, q.shape[1], k.shape[1])
    batch, queries, head = here = program.batch, program.held, program.head
    kv_head = lax.div(head, jnp.int32(q.shape[2] // k.shape[2]))
    scale = read_scale(spec, extras, batch)
    q_tile, d_out_tile, lse_tile = q.load(*here), d_out.load(*here), lse.load(*here)

    shift = softmax.backward_shift(lse_tile)
    delta = (d_out_tile.astype(jnp.float32) * out.load(*here).astype(jnp.float32)).sum(axis=1)
    if d_lse is not None:
        # Differentiating through an lse of -inf easily gives NaN, which a weight of 0 would not stop.
        delta -= jnp.where(lse_tile == -jnp.inf, 0.0, d_lse.load(*here))
    if isinstance(for_keys, _RowTerms):
        for_keys.shift.store(batch, head, queries, tile=shift)
        for_keys.delta.store(batch, head, queries, tile=delta)

    def visit(keys: Block, acc: jax.Array) -> jax.Array:
        k_tile, v_tile = k.load(batch, keys, kv_head), v.load(batch, keys, kv_head)
        scores = pairwise(q_tile, k_tile) * (scale * softmax.LOG2_E)
        weights = jnp.exp2(program.hide(scores, head, keys) - shift[:, None])
        d_scores = weights * (pairwise(d_out_tile, v_tile) - delta[:, None])
        if isinstance(for_keys, _KeyGradients):
            for_keys.dk.add(batch, keys, kv_head, tile=weighted_sum(d_scores.T, q_tile) * scale)
            for_keys.dv.add(batch, keys, kv_head, tile=weighted_sum(weights.T, d_out_tile))
        return acc + weighted_sum(d_scores, k_tile)

    acc = program.walk(visit, jnp.zeros(q_tile.shape, jnp.float32))
    dq.store(*here, tile=acc if spec.raw_dq else acc * scale)


def _dkv_kernel(
    spec: Spec,
    tiles: Tiles,
    extras: Extras,
    operands: _Operands[Tensor],
    terms: _RowTerms[Tensor],
    dk: Tensor,
    dv: Tensor,
) -> None:
    q, k, v, d_out = operands
    program = this_program(spec, extras, tiles, q.shape[1], k.shape[1], holds_keys=True)
    batch, _, kv_head = here = program.batch, program.held, program.head
    group = q.shape[2] // k.shape[2]
    scale = read_scale(spec, extras, batch)
    k_tile, v_tile = k.load(*here), v.load(*here)

    def visit(head: Index, queries: Block, acc: _Pair) -> _Pair:
        q_tile, d_out_tile = q.load(batch, queries, head), d_out.load(batch, queries, head)
        shift, delta = (term.load(batch, head, queries) for term in terms)
        scores = pairwise(k_tile, q_tile) * (scale * softmax.LOG2_E)
        weights = jnp.exp2(program.hide(scores, head, queries) - shift[None, :])
        d_scores = weights * (pairwise(v_tile, d_out_tile) - delta[None, :])
        return acc[0] + weighted_sum(d_scores, q_tile), acc[1] + weighted_sum(weights, d_out_tile)

    def add_head(member: Index, acc: _Pair) -> _Pair:
        return program.walk(functools.partial(visit, kv_head * group + member), acc)

    zeros = jnp.zeros(k_tile.shape, jnp.float32), jnp.zeros(v_tile.shape, jnp.float32)
    dk_tile, dv_tile = lax.fori_loop(jnp.int32(0), jnp.int32(group), add_head, zeros)
    dk.store(*here, tile=dk_tile * scale)
    dv.store(*here, tile=dv_tile)


def backward(
    spec: Spec,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    extras: Extras,
    out: jax.Array,
    lse: jax.Array,
    d_out: jax.Array,
    d_lse: jax.Array | None,
    *,
    interpret: bool,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """dQ, dK and dV. With `interpret`, as plain XLA operations, which a CPU can run."""
    extras = in_order(extras)
    operands = _Operands(q, k, v, d_out.astype(q.dtype))
    batch, rows, heads, _ = q.shape
    term = jax.ShapeDtypeStruct((batch, heads, rows), jnp.float32)
    gradients = _KeyGradients(*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (k, v)))
    dq_type = jax.ShapeDtypeStruct(q.shape, jnp.float32 if spec.raw_dq else q.dtype)

    tiles = choose_tiles("dq", q, v, extras, interpret)
    for_keys, dq = launch(
        functools.partial(_dq_kernel, spec, tiles),
        extras,
        (operands, out, lse, d_lse),
        (gradients if interpret else _RowTerms(term, term), dq_type),
        name="portable_dq",
        grid=grid_over(q, extras, tiles),
        tiles=tiles,
        interpret=interpret,
        sums=len(gradients),
    )
    if interpret:
        return dq, *for_keys

    tiles = choose_tiles("dkv", q, v, extras, interpret)
    dk, dv = launch(
        functools.partial(_dkv_kernel, spec, tiles),
        extras,
        (operands, for_keys),
        tuple(gradients),
        name="portable_dkv",
        grid=grid_over(k, extras, tiles),
        tiles=tiles,
        interpret=interpret,
    )
    return dq, dk, dv
