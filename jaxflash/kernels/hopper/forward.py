"""The forward, and its kernel for whole tiles of queries, which fetches by TMA."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxflash.indices import Index
from jaxflash.kernels.hopper import ptx, tuning
from jaxflash.kernels.hopper.attending import Attending
from jaxflash.kernels.hopper.launching import multiprocessors
from jaxflash.kernels.hopper.schedule import Claim, Tile
from jaxflash.kernels.hopper.split_forward import split_forward
from jaxflash.spec import Extras, Spec
from jaxflash.splitting import Splitting


def forward(
    spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras
) -> tuple[jax.Array, jax.Array]:
    if (splitting := Splitting.of(spec, q, k, extras, multiprocessors(spec))).applies:
        return split_forward(splitting, q, k, v)
    writes = {
        "out_gmem": jax.ShapeDtypeStruct((*q.shape[:3], v.shape[-1]), spec.out_dtype),
        "lse_gmem": jax.ShapeDtypeStruct(q.shape[:3], jnp.float32),
    }
    out, lse = _Forward.run(spec, q, k, v, extras, tuning.FORWARD, writes)
    return out, lse


@dataclasses.dataclass(frozen=True)
class _Forward(Attending):
    name = "jaxflash_forward"

    def produce(self, producer: Index) -> None:
        sizes = self.sizes

        def fetch_values(step: Index, owed: tuple[Index, ...]) -> None:
            *place, count = owed
            self.values[step].acquire().fetch(
                self.v_gmem, tuple(place), count if self.schedule.ragged("kv") else None
            )

        def fetch(number: Index, tile: Tile, claim: Claim, state: Any) -> Any:
            step, owed = state
            fetch_queries = functools.partial(
                self.fetch_queries, number - 1, tile, (self.queries, self.q_gmem)
            )
            # With one slot, Q must wait for the tile before to end, and must not hold up its last V.
            fetch_queries() if sizes.slots[0] > 1 else self.prefetch(tile, self.q_gmem)

            def block(visit: Index, owed: Any) -> Any:
                key = self.schedule.block_row(tile, tile.span.edges_first(visit))
                place, count = self.keys_from(tile, key)
                self.fetch_keys(step + visit, tile, key, visit < tile.span.edges, None)
                fetch_values(step + visit, owed)
                if sizes.slots[0] == 1:
                    pl.when(visit == 0)(fetch_queries)
                return *place, count

            ticket, owed = claim.during(tile.span.blocks, block, owed)
            return ticket, (step + tile.span.blocks, owed)

        self.tiles[0].send(self.schedule.blank)
        zero = jnp.int32(0)
        fetch_values(*self.announce(fetch, (zero, (zero, zero, zero, zero + sizes.keys)), first=1))

    def store(self, tile: Tile, consumer: Index, out: jax.Array, lse: jax.Array) -> None:
        place, count = self.results_of(tile, consumer)
        ptx.store_rows(*ptx.from_place(self.out_gmem, place), count, out.astype(self.out_gmem.dtype))
        ptx.store_column(*ptx.from_place(self.lse_gmem, place), count, lse)
