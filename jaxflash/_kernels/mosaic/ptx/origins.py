"""Subtracts the origins of `softmax.py` from a tile of scores. Without any, that is a vote and a branch."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxflash._core import softmax
from jaxflash._kernels.mosaic.ptx.fragments import PLACE
from jaxflash._kernels.mosaic.ptx.inline import Pointer, asm, like, twin


def _subtract(score: str, origin: str, needed: str) -> str:
    return f"@{needed} min.f32 {score}, {score}, {origin}; @{needed} sub.rn.f32 {score}, {score}, {origin};"


@twin(lambda column: jnp.any(jnp.abs(column) > softmax.LARGE))
def any_large(column: jax.Array) -> jax.Array:
    """Whether either of this thread's rows holds what would be an origin."""
    text = "setp.gt.f32 {0}, {1[0]}, {large:e}; setp.gt.or.f32 {0}, {1[1]}, {large:e}, {0};"
    return asm(
        functools.partial(text.format, large=softmax.LARGE), jnp.abs(column), returns=like((), jnp.bool_)
    )


def _from_row_origins(tile: jax.Array, origins: jax.Array, factor: Any = None) -> jax.Array:
    origins, factor = origins[:, None], 1.0 if factor is None else factor
    return jnp.where(
        jnp.abs(origins) > softmax.LARGE, softmax.from_origin(tile * factor, origins) / factor, tile
    )


@twin(_from_row_origins)
def from_row_origins(tile: jax.Array, origins: jax.Array, factor: Any = None) -> jax.Array:
    """Subtracts each origin that is large from its row of `tile * factor`, and takes the factor out again."""

    def subtract(scores: list[str], origins: list[str], *factor: str) -> Iterator[str]:
        yield ".reg .pred large<2>, any; .reg .f32 x;"
        for row, origin in enumerate(origins):
            yield f"abs.f32 x, {origin}; setp.gt.f32 large{row}, x, {softmax.LARGE:e};"
        yield "or.pred any, large0, large1; vote.sync.any.pred any, any, 0xffffffff; @!any bra.uni done;"
        yield from (f"rcp.approx.ftz.f32 x, {x};" for x in factor)
        for i, score in enumerate(scores):
            row = i // 2 % 2
            yield from (f"@large{row} mul.rn.f32 {score}, {score}, {x};" for x in factor)
            yield _subtract(score, origins[row], f"large{row}")
            yield from (f"@large{row} mul.rn.f32 {score}, {score}, x;" for _ in factor)
        yield "done:"

    return asm(subtract, origins, *([] if factor is None else [jnp.float32(factor)]), updates=tile)


@twin(lambda vector: jnp.any(vector[...] != 0))
def any_origin(vector: Any) -> jax.Array:
    """Whether an fp32 vector in shared memory has an entry other than 0."""

    def vote(result: str, base: Pointer) -> Iterator[str]:
        yield f".reg .b32 at, x, all; .reg .pred some; mov.b32 at, %laneid; mad.lo.s32 at, at, 4, {base};"
        yield "mov.b32 all, 0;"
        for first in range(0, vector.shape[0], 32):
            yield f"ld.shared.b32 x, [at + {4 * first}]; or.b32 all, all, x;"
        yield f"setp.ne.b32 some, all, 0; vote.sync.any.pred {result}, some, 0xffffffff;"

    return asm(vote, vector, returns=like((), jnp.bool_))


@twin(lambda tile, vector, needed: softmax.from_origin(tile, vector[...][None, :]))
def from_column_origins(tile: jax.Array, vector: Any, needed: jax.Array) -> jax.Array:
    """Subtracts such a vector from each row of a tile. `needed` is its `any_origin`."""

    def subtract(scores: list[str], base: Pointer, needed: str) -> Iterator[str]:
        yield f"@!{needed} bra.uni done; {PLACE}"
        yield f".reg .f32 origin; .reg .pred large; mad.lo.s32 scratch, place, 8, {base};"
        for i in (i for i in range(len(scores)) if i % 4 < 2):
            yield f"ld.volatile.shared.f32 origin, [scratch + {i // 4 * 32 + i % 2 * 4}];"
            yield "setp.ne.f32 large, origin, 0f00000000;"
            yield from (_subtract(score, "origin", "large") for score in scores[i : i + 3 : 2])
        yield "done:"

    return asm(subtract, vector, needed, updates=tile)
