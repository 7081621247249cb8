"""The forward step in plain JAX, which has every derivative that the kernels lack.

    for each block of queries, under `jax.checkpoint`:  S = Q K^T over all keys;  O = softmax(S) V

So memory is linear in the sequence length, under any derivative. But no hidden block is skipped, and the
scores pass through global memory. The options act through `_core`, as they do in the kernels.
"""

import functools
import math
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import lax

from jaxflash._core import softmax
from jaxflash._core.scores import Scorer, allowed, read_sink
from jaxflash._core.seqlens import Sequence, read_sequence
from jaxflash._core.spec import TABLES, Extras, Spec
from jaxflash._score_ir.graph import FLOAT, Node, run
from jaxflash._score_ir.on_tiles import Axes, OnTile, Part, Tools
from jaxflash._transforms.around_kernels import lse_without_keys
from jaxflash._transforms.derivative_rules import with_derivatives_of
from jaxflash._transforms.primitive import flatten_batch, is_empty, result_types
from jaxflash._transforms.sharding import mesh_of

_SCORES = 2**24  # A block has about so many, over the batch and the heads,
_LEAST_ROWS = 16  # but no fewer queries.

type Pair = tuple[jax.Array, jax.Array]


def forward(spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras) -> Pair:
    """`(out, lse)`, from the operands of a step. Its sharding is left to XLA."""
    operands = jax.tree.map(jnp.asarray, (q, k, v, extras))
    if not (mesh := mesh_of(operands)).explicit_axes:
        return _whole(spec, *operands)
    shardings = tuple(x.sharding for x in result_types("forward", spec, operands)[:2])
    with jax.sharding.use_abstract_mesh(mesh):
        automatic = jax.sharding.auto_axes(functools.partial(_whole, spec), axes=mesh.explicit_axes)
        return automatic(*operands, out_sharding=shardings)


def _whole(spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras) -> Pair:
    if is_empty(q, k, extras):
        out = jnp.zeros_like(q, spec.out_dtype, (*q.shape[:-1], v.shape[-1]))
        return out, jnp.zeros_like(q[..., 0], jnp.float32) + lse_without_keys(jnp, q, extras)
    rows = max(_SCORES // (math.prod(q.shape[:-3]) * q.shape[-2] * k.shape[-3]), _LEAST_ROWS)
    precision = "highest" if q.dtype == jnp.float32 and not spec.tf32 else "default"  # Else TF32, on a GPU.
    # Other sequences and unchosen blocks may hold NaN, which even a weight of 0 would let through. Where one
    # counts, the kernels' own results show it.
    q, k, v = (jnp.where(jnp.isfinite(x), x, 0).astype(jnp.float32) for x in (q, k, v))
    return _over_batch(functools.partial(_entry, spec, rows, precision), q, k, v, extras)


def _over_batch(function: Any, *operands: Any) -> Pair:
    """Maps over the batch axes one by one, since merging two sharded ones would gather them."""
    if operands[0].ndim == 3:
        return function(*operands)
    size = len(operands[0])
    axes = jax.tree.map(lambda x: 0 if len(x) == size else None, operands)
    operands = jax.tree.map(lambda x: x if len(x) == size else x[0], operands)
    return jax.vmap(functools.partial(_over_batch, function), axes)(*operands)


def _entry(spec: Spec, rows: int, precision: str, q: Any, k: Any, v: Any, extras: Extras) -> Pair:
    """One entry of the batch, so many `rows` at a time."""
    (q_rows, heads, _), (kv_rows, kv_heads, _) = q.shape, k.shape
    tables = {name: x.swapaxes(0, 1) for name in TABLES if (x := getattr(extras, name)) is not None}
    shared = {name: x[0] for name, x in tables.items() if len(x) == 1}
    by_row = {name: x for name, x in tables.items() if name not in shared}
    as_in_kernels = flatten_batch((q, k, v, extras))[3]

    def sequence_of(offsets: jax.Array | None, row: jax.Array) -> Sequence:
        index = 0 if offsets is None else (offsets <= row).sum(dtype=jnp.int32) - 1
        return read_sequence(spec, as_in_kernels, 0, index, q_rows, kv_rows)

    def is_key(row: jax.Array) -> jax.Array:
        first, _, start, stop = sequence_of(extras.cu_seqlens_k, row).kv
        return (first + start <= row) & (row < first + stop)

    keys_exist = jax.vmap(is_key)(lax.iota(jnp.int32, kv_rows))
    keys_exist &= (shared["kv_segment_ids"][0] >= 0) if "kv_segment_ids" in shared else True
    keys_exist &= shared["mask"].any(axis=0) if "mask" in shared else True
    k, v = (jnp.where(keys_exist[:, None, None], x, 0) for x in (k, v))  # Their tangents may be NaN too.

    @jax.checkpoint
    def attend(row: jax.Array, q: jax.Array, selected: jax.Array | None, own: dict[str, jax.Array]) -> Pair:
        sequence = sequence_of(extras.cu_seqlens_q, row)
        query, keys = row - sequence.q.first, lax.iota(jnp.int32, kv_rows) - sequence.kv.first
        tiles = {name: jnp.broadcast_to(x, (heads, kv_rows)) for name, x in (shared | own).items()}

        begin, end = sequence.keys_seen(query)
        exists = (query < sequence.q.stop) & (tiles.get("q_segment_ids", jnp.int32(0)) >= 0).all()
        seen = jnp.broadcast_to(exists & (begin <= keys) & (keys < end), (heads, kv_rows))
        if extras.hides_by_tables:
            seen &= allowed(extras, tiles.__getitem__)
        if selected is not None:
            seen &= _is_chosen(spec, selected, keys).repeat(heads // kv_heads, axis=0)

        q = jnp.where(exists, q, 0).reshape(kv_heads, -1, q.shape[-1])
        qk = jnp.einsum("hgd,khd->hgk", q, k, precision=precision)
        per_head = lax.iota(jnp.int32, heads), qk.reshape(seen.shape), tiles.get("bias"), seen
        weigh = functools.partial(_weights, spec, as_in_kernels, sequence, query, keys, exists)
        p, lse = jax.vmap(weigh)(*per_head)
        out = jnp.einsum("hgk,khd->hgd", p.reshape(qk.shape), v, precision=precision).reshape(heads, -1)
        return jnp.where(p.any(axis=1, keepdims=True), out, 0).astype(spec.out_dtype), lse

    each_row = lax.iota(jnp.int32, q_rows), q, extras.selected, by_row
    return lax.map(lambda x: attend(*x), each_row, batch_size=rows)


def _is_chosen(spec: Spec, selected: jax.Array, keys: jax.Array) -> jax.Array:
    """`[kv_heads, keys]`, from one query's lists, `[kv_heads, choices]`."""
    assert spec.block_size is not None
    nothing = jnp.zeros(-(-len(keys) // spec.block_size), bool)
    blocks = jax.vmap(lambda x: nothing.at[x].set(True, mode="drop", wrap_negative_indices=False))(selected)
    return blocks[:, keys // spec.block_size]


def _weights(
    spec: Spec,
    extras: Extras,
    sequence: Sequence,
    query: jax.Array,
    keys: jax.Array,
    exists: jax.Array,
    head: jax.Array,
    qk: jax.Array,
    bias: jax.Array | None,
    seen: jax.Array,
) -> Pair:
    """One query's P after dropout, `[keys]`, and its lse, in one head."""

    def scored(tools: Tools) -> tuple[Scorer, jax.Array]:
        scorer = Scorer.read(spec, extras, 0, sequence, head, tools=tools).at(query[None], keys)
        tile = scorer.scores(qk[None], None if bias is None else bias[None], lambda x: x)
        return scorer, tile.values[0] * (tile.factor / tile.base.unit)

    scorer, scores = scored(Tools())
    seen &= (scores != -jnp.inf) & (scorer.shown()[0] if scorer.mask else True)
    if scorer.function:
        _, scores = scored(Tools(run=functools.partial(_run_where_seen, seen), alias=_alias))
    scores = jnp.where(seen, scores, -jnp.inf)

    sink = read_sink(extras, 0, head)
    sink = jnp.where(exists, jnp.float32(-jnp.inf) if sink is None else sink, -jnp.inf)
    row_max = lax.stop_gradient(jnp.maximum(scores.max(), sink))
    p, of_sink = (jnp.exp(x - softmax.finite(row_max)) for x in (scores, sink))
    is_empty = row_max == -jnp.inf
    row_sum = jnp.where(is_empty, 1, p.sum() + of_sink)
    lse = jnp.where(is_empty, -jnp.inf, row_max + jnp.log(row_sum))
    return scorer.gain(scorer.dropped(p[None]))[0] / row_sum, lse


def _run_where_seen(seen: jax.Array, axes: Axes, node: Node, *inputs: jax.Array) -> jax.Array:
    """A score function's slope at a hidden key may be NaN, which a cotangent of 0 would not remove."""
    counts = seen if 1 in axes else seen.any()
    return run(node, *(jnp.where(counts, x, lax.stop_gradient(x)) if x.dtype == FLOAT else x for x in inputs))


def _alias(function: OnTile, alias: Node, x: Part) -> Part:
    """A score function's `stop_gradient`, or its call of a function with a derivative of its own."""
    if not isinstance(alias.detail, Node):
        return x._replace(array=lax.stop_gradient(x.array))
    linearised = function.part(alias.detail)
    axes = tuple(sorted({*x.axes, *linearised.axes}))
    return Part(_first_order(*(part.over(axes, function.shape) for part in (x, linearised))), axes)


@jax.custom_jvp
def _first_order(x: jax.Array, linearised: jax.Array) -> jax.Array:
    """`x`, with the derivative of `linearised`, whose second would be 0."""
    return with_derivatives_of(_refuse_second, linearised, [x])[0]


_first_order.defjvp(lambda primals, tangents: (_first_order.fun(*primals), tangents[1]))


def _refuse_second(_: Any) -> NoReturn:
    raise NotImplementedError(
        "score_mod calls a function with a derivative of its own (custom_jvp or custom_vjp), such as "
        "jax.nn.softplus or relu, through which jaxflash takes no second derivative. Spell it out in "
        "jax.numpy, or use jaxflash.reference."
    )
