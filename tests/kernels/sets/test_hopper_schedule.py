"""The arithmetic that turns tickets into tiles, and tiles into blocks. It runs as plain JAX."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxflash._base.broadcast import Broadcast
from jaxflash._core.seqlens import Rows, Sequence
from jaxflash._core.spec import Extras, Spec
from jaxflash._kernels.mosaic.tile_scheduler import TileScheduler

CAUSAL = Spec(out_dtype=jnp.bfloat16, scale=1.0, causal=True)


def scheduler(**fields):
    defaults = {"side": "q", "tile_rows": 4, "block_rows": 4, "head_groups": 1, "groups_per_kv": 1}
    return TileScheduler(CAUSAL, Extras(), 1, 4096, 4096, **defaults | fields).planned()


@pytest.mark.parametrize(
    ("head_groups", "groups_per_kv", "tiles"), [(1, 1, 1), (300, 1, 3), (16, 1, 77), (24, 4, 131)]
)
def test_tickets_reach_every_tile_once(head_groups, groups_per_kv, tiles):
    order = scheduler(head_groups=head_groups, groups_per_kv=groups_per_kv)._order
    head_group, rank = jax.vmap(lambda work_index: order(work_index, head_groups, tiles))(
        jnp.arange(head_groups * tiles)
    )
    assert sorted(zip(head_group.tolist(), rank.tolist(), strict=True)) == sorted(
        np.ndindex(head_groups, tiles)
    )


@pytest.mark.parametrize(
    ("batch", "heads", "planes", "team"),
    [
        (4, 16, (1, 16), [(0, 0), (1, 0), (2, 0), (3, 0)]),
        (3, 8, (3, 1), [(0, 0), (0, 1), (0, 2), (0, 3)]),
        (2, 3, (1, 3), [(0, 0), (1, 0)]),
        (3, 5, (1, 1), [(0, 0)]),
        (4, 16, (4, 16), [(0, 0)]),
    ],
)
def test_tiles_that_share_a_part_of_a_bias_start_together(batch, heads, planes, team):
    """`team` has the batch entry and the head of the tiles that go before any second rank."""
    bias = Broadcast(jax.ShapeDtypeStruct((*planes, 4096, 4096), jnp.bfloat16), (), ())
    sharing = dataclasses.replace(scheduler(head_groups=heads), batch=batch, extras=Extras(bias=bias))
    head_group, rank = sharing._order(jnp.arange(batch * heads * 999), batch * heads, 999)
    tiles = np.stack([*sharing._batch_and_head_group(head_group), rank], axis=1).tolist()
    assert tiles[: len(team) + 1] == [*([*x, 0] for x in team), [0, 0, 1]]
    assert sorted(map(tuple, tiles)) == sorted(np.ndindex(batch, heads, 999))


def test_edge_blocks_hold_every_hidden_key_and_give_every_query_a_maximum():
    """A query without one would trip the forward's guard in the first block that has no mask."""
    cases = itertools.product(
        (-99, -9, -8, -7, -1, 0), (0, 2, 3, 4, 7, 99), (0, 3), (16, 18), (0, 8), (1, 3, 4)
    )
    cases = np.array(list(cases), np.int32)

    def visits(low, high, start, stop, top, existing):
        sequence = Sequence(Rows(0, 20, 0, 20), Rows(0, 20, start, stop), low, high)
        block_range = scheduler().block_range(sequence, top, existing)
        return block_range, block_range.origin + 4 * block_range.masked_first(jnp.arange(8))

    spans, firsts = jax.device_get(jax.vmap(visits)(*cases.T))
    for i, (low, high, start, stop, top, existing) in enumerate(cases):
        query, key = np.ogrid[top : top + existing, :40]
        sees = (start <= key) & (key < stop) & (query + low <= key) & (key <= query + high)
        blocks = [sees[:, first : first + 4] for first in firsts[i, : spans.blocks[i]]]
        masked_blocks, interior = blocks[: spans.masked_blocks[i]], blocks[spans.masked_blocks[i] :]
        assert sum(block.sum() for block in blocks) == sees.sum()
        assert all(block.all() for block in interior)
        assert not (masked_blocks and interior) or np.hstack(masked_blocks).any(axis=1).all()
