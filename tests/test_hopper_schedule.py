"""The arithmetic that turns tickets into tiles, and tiles into blocks. It runs as plain JAX."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxflash.kernels.hopper.schedule import Schedule
from jaxflash.sequences import Rows, Sequence
from jaxflash.spec import Extras, Spec

CAUSAL = Spec(out_dtype=jnp.bfloat16, scale=1.0, causal=True)


def schedule(**fields):
    defaults = {"side": "q", "tile_rows": 4, "block_rows": 4, "lanes": 1, "siblings": 1}
    return Schedule(CAUSAL, Extras(), 1, 4096, 4096, **defaults | fields).planned()


@pytest.mark.parametrize(("lanes", "siblings", "tiles"), [(1, 1, 1), (300, 1, 3), (16, 1, 77), (24, 4, 131)])
def test_tickets_reach_every_tile_once(lanes, siblings, tiles):
    order = schedule(lanes=lanes, siblings=siblings)._order
    lane, rank = jax.vmap(lambda ticket: order(ticket, lanes, tiles))(jnp.arange(lanes * tiles))
    assert sorted(zip(lane.tolist(), rank.tolist(), strict=True)) == sorted(np.ndindex(lanes, tiles))


def test_edge_blocks_hold_every_hidden_key_and_give_every_query_a_maximum():
    """A query without one would trip the forward's guard in the first block that has no mask."""
    cases = itertools.product(
        (-99, -9, -8, -7, -1, 0), (0, 2, 3, 4, 7, 99), (0, 3), (16, 18), (0, 8), (1, 3, 4)
    )
    cases = np.array(list(cases), np.int32)

    def visits(low, high, start, stop, top, existing):
        sequence = Sequence(Rows(0, 20, 0, 20), Rows(0, 20, start, stop), low, high)
        span = schedule().span(sequence, top, existing)
        return span, span.origin + 4 * span.edges_first(jnp.arange(8))

    spans, firsts = jax.device_get(jax.vmap(visits)(*cases.T))
    for i, (low, high, start, stop, top, existing) in enumerate(cases):
        query, key = np.ogrid[top : top + existing, :40]
        sees = (start <= key) & (key < stop) & (query + low <= key) & (key <= query + high)
        blocks = [sees[:, first : first + 4] for first in firsts[i, : spans.blocks[i]]]
        edges, interior = blocks[: spans.edges[i]], blocks[spans.edges[i] :]
        assert sum(block.sum() for block in blocks) == sees.sum()
        assert all(block.all() for block in interior)
        assert not (edges and interior) or np.hstack(edges).any(axis=1).all()
