"""The forward pass: each block of queries walks over its keys with an online softmax."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxflash._core.block_lists import BlockLists
from jaxflash._core.scores import read_sink
from jaxflash._core.spec import Extras, Spec
from jaxflash._core.split_kv import Splitting
from jaxflash._kernels.devices import num_sms
from jaxflash._kernels.portable import fp8
from jaxflash._kernels.portable.dots import pairwise, weighted_sum
from jaxflash._kernels.portable.memory import Block, Tensor, launch
from jaxflash._kernels.portable.running import Running, store_statistics
from jaxflash._kernels.portable.scheduler import grid_over, in_order, lists_for, this_program
from jaxflash._kernels.portable.split_kv_kernel import split_forward
from jaxflash._kernels.portable.tuning import Tiles, choose_tiles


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

    acc, row_max, row_sum = program.walk(visit, Running.empty(queries.size, v.width))
    norm, stats = scorer.base.conclude(row_max, row_sum, read_sink(extras, batch, head))
    out.store(batch, queries, head, tile=acc * scorer.gain(norm)[:, None])
    store_statistics(statistics, (batch, queries, head), scorer.base, stats)


def forward(
    spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras, *, interpret: bool
) -> tuple[jax.Array, ...]:
    """The output and its `statistics`. With `interpret`, as plain XLA operations, which a CPU can run."""
    q, extras = fp8.widened(q), in_order(extras)
    splitting = Splitting.of(spec, q, k, extras, spec.usable(num_sms("cpu" if interpret else "cuda")))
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
