"""The forward pass: each block of queries walks over its keys with an online softmax."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxflash.block_lists import BlockLists
from jaxflash.devices import processors
from jaxflash.kernels.portable import fp8
from jaxflash.kernels.portable.products import pairwise, weighted_sum
from jaxflash.kernels.portable.running import Running, store_statistics
from jaxflash.kernels.portable.schedule import grid_over, in_order, lists_for, this_program
from jaxflash.kernels.portable.split_pass import split_forward
from jaxflash.kernels.portable.target import Block, Tensor, launch
from jaxflash.kernels.portable.tiles import Tiles, choose_tiles
from jaxflash.scores import read_sink
from jaxflash.spec import Extras, Spec
from jaxflash.splitting import Splitting


def _kernel(
    spec: Spec,
    tiles: Tiles,
    extras: Extras,
    lists: BlockLists | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    statistics: tuple[Tensor, ...],
) -> None:
    program = this_program(spec, extras, lists, tiles, q.shape[1], k.shape[1])
    batch, queries, head = program.batch, program.held, program.head
    group = q.shape[2] // k.shape[2]
    kv_head = lax.div(head, jnp.int32(group))
    scorer, q_tile = program.scorer(head, kv_head), q.load(batch, queries, head)

    def visit(keys: Block, state: Running) -> Running:
        tile, scores = program.score(scorer, head, keys, pairwise(spec, q_tile, k.load(batch, keys, kv_head)))
        there = batch, program.without_padding(keys, kv_head, group), kv_head
        return state.add(scores, lambda p: weighted_sum(spec, tile.dropped(p), v.load(*there)))

    acc, peak, total = program.walk(visit, Running.empty(queries.size, v.width))
    norm, row_sum = scorer.base.conclude(peak, total, read_sink(extras, batch, head))
    out.store(batch, queries, head, tile=acc * scorer.gain(norm)[:, None])
    store_statistics(statistics, (batch, queries, head), scorer.base, row_sum)


def forward(
    spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras, *, interpret: bool
) -> tuple[jax.Array, ...]:
    """The output and its `statistics`. With `interpret`, as plain XLA operations, which a CPU can run."""
    q, extras = fp8.widened(q), in_order(extras)
    splitting = Splitting.of(spec, q, k, extras, spec.usable(processors("cpu" if interpret else "cuda")))
    if spec.paging is not None or (splitting.applies and not interpret):
        return split_forward(splitting, q, k, v, interpret)
    k, v = fp8.widened(k), fp8.widened(v)  # Once, since every block of queries reads them.
    tiles = choose_tiles("forward", q, v, extras, interpret)
    out, statistics = launch(
        functools.partial(_kernel, spec, tiles),
        extras,
        lists_for(spec, extras, q, k, tiles),
        (q, k, v),
        (
            jax.ShapeDtypeStruct((*q.shape[:3], v.shape[3]), spec.out_dtype),
            (jax.ShapeDtypeStruct(q.shape[:3], jnp.float32),) * (1 + spec.gives_lse_error(extras)),
        ),
        name="portable_forward",
        grid=grid_over(q, extras, tiles),
        tiles=tiles,
        interpret=interpret,
    )
    return out, *statistics
