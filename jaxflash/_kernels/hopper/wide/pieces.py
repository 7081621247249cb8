"""What the wide kernels share: two consumers with the same 64 rows, and operands that stream in pieces.

A result of 64 x 512 in fp32 is too much for one warpgroup's registers, and two blocks of 64 x 512 are all
that shared memory has room for beside the tile. So a block is cut into pieces of some columns, which go
through one pipeline, and each is released as soon as it has been used. The leader makes the step's weights,
P or dS, and hands them to the follower. Each sums half of the result's pieces.

    columns    0    128    256    384    512   576
    piece      |  0  |  1   |  2   |  3   | tail |      The tail, MLA's RoPE columns, has a stage of its own.
    summed by  |   leader   |      follower      |

Only the leader waits for pieces. The follower knows from the weights that its own have landed.
"""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxflash._base.indices import Index, Typed
from jaxflash._kernels.hopper import ptx
from jaxflash._kernels.hopper.pipeline import WARPGROUP, Pipeline, Stage, Stages, wait_for
from jaxflash._kernels.hopper.tuning import Pieces
from jaxflash._kernels.hopper.warp_specialized import Kernel, Role

BODY = 512  # The columns before the tail.


class Piece(NamedTuple):
    """`width` columns of a block, from column `left` on."""

    stage: Stage
    left: int
    width: int


def piece_pipelines(sizes: Pieces, rows: int, k: Typed, weights: int = 1) -> dict[str, Stages]:
    """The pipelines of a `WideKernel` whose blocks have so many rows, and which hands over so many tiles."""
    pipelines = {
        "pieces": Stages.of_matrices(sizes.slots, rows, sizes.piece, k.dtype, WARPGROUP),
        "weights": Stages.of_matrices(1, 64, weights * rows, k.dtype, WARPGROUP, WARPGROUP),
    }
    if k.shape[-1] > BODY:
        pipelines["tail"] = Stages.of_matrices(1, rows, k.shape[-1] - BODY, k.dtype, WARPGROUP)
    return pipelines


def columns(count: int) -> Stages:
    """For a number of each row, on its way from the leader to the follower."""
    return Stages(count, (64,), jnp.float32, WARPGROUP, WARPGROUP)


def halves(pieces: Sequence[Piece]) -> tuple[Sequence[Piece], Sequence[Piece]]:
    """The leader's, and the follower's."""
    return pieces[: len(pieces) // 2], pieces[len(pieces) // 2 :]


def empty_sums(pieces: Sequence[Piece]) -> list[jax.Array]:
    return [ptx.zeros(64, piece.width) for piece in pieces]


@dataclasses.dataclass(frozen=True, kw_only=True)
class WideKernel(Kernel[Any]):
    gathers: ClassVar = False  # Whether the producer is a whole warpgroup.
    pieces: Pipeline
    weights: Pipeline
    tail: Any = None

    @property
    @abc.abstractmethod
    def streamed(self) -> tuple[int, ...]:
        """The head dims of the operands of a step, in the order in which they are fetched."""

    @abc.abstractmethod
    def lead(self) -> None: ...

    @abc.abstractmethod
    def follow(self) -> None: ...

    def consume(self, consumer: Index) -> None:
        self.follow() if consumer else self.lead()

    @classmethod
    def roles(cls, sizes: Any) -> list[Role]:
        leader, follower, producer = sizes.registers
        return [
            Role(lambda kernel, _: kernel.consume(0), 1, leader),
            Role(lambda kernel, _: kernel.consume(1), 1, follower),
            Role(cls.produce, 1, producer, alone=not cls.gathers),
        ]

    def _stage(self, step: Index, operand: int, number: Index) -> Stage:
        counts = [pl.cdiv(min(dim, BODY), self.sizes.piece) for dim in self.streamed]
        return self.pieces[step * sum(counts) + sum(counts[:operand]) + number]

    def pieces_of(self, step: Index, operand: int, dim: int | None = None) -> list[Piece]:
        """Those of one of the `streamed` operands, or of its first `dim` columns."""
        dim, width = dim or self.streamed[operand], self.sizes.piece
        body = [
            Piece(self._stage(step, operand, i), left, min(width, min(dim, BODY) - left))
            for i, left in enumerate(range(0, min(dim, BODY), width))
        ]
        return body + ([Piece(self.tail[step], BODY, dim - BODY)] if dim > BODY else [])

    def fetch_pieces(
        self, step: Index, operand: int, source: ptx.Ref, place: ptx.Place, extent: ptx.Extent
    ) -> None:
        """Fetches an operand's block by TMA."""
        dim, width = self.streamed[operand], self.sizes.piece

        @pl.loop(0, pl.cdiv(min(dim, BODY), width))
        def _(i: Index) -> None:
            self._stage(step, operand, i).acquire().fetch(source, place, extent, i * width)

        if dim > BODY:
            self.tail[step].acquire().fetch(source, place, extent, BODY)


type Product = Callable[..., jax.Array]  # Waits for a matmul, as `Pending.result` does, unless it has ended.


class Matmuls:
    """Starts a consumer's matmuls on pieces, and releases each piece once its last matmul has ended.

    If `transposed`, so are the weights and the results.
    """

    def __init__(self, transposed: bool = False) -> None:
        self._transposed = transposed
        self._spent: list[tuple[Stage | None, Callable[[int], Any]]] = []  # With the wait for that matmul.

    def contract(self, held: Stage, pieces: Sequence[Piece], kept: int, arrived: bool = False) -> Product:
        """`held @ block.T`. The first so many pieces are `kept` for a later matmul."""
        product: Any = None
        for i, (stage, left, width) in enumerate(pieces):
            if not arrived and left < BODY:  # The tail shares the last piece's fence.
                wait_for(stage, *(x.stage for x in pieces[i + 1 : i + 2] if x.left == BODY))
            piece = stage.factor(width)
            a, b = (held.matrix().columns(left, piece.width), piece)[:: -1 if self._transposed else 1]
            product = ptx.matmul(a, b.T, onto=product and product.running())
            self.release(later=1)
            result = _once(product)
            if i >= kept:
                self._spent.append((stage, result if i == len(pieces) - 1 else ptx.wait_for_matmuls))
        return result

    def accumulate(self, weights: Any, pieces: Sequence[Piece], sums: Sequence[jax.Array]) -> list[Product]:
        """Each piece's `sum + weights @ piece`. The pieces must have landed."""
        assert not self._spent
        factors: list[tuple[Any, Any, Stage | None]] = [
            (weights, x.stage.matrix(x.width), x.stage) for x in pieces
        ]
        if self._transposed:  # A sum has 64 of a piece's columns for its rows.
            runs = [(x.stage, left, left + 64 >= x.width) for x in pieces for left in range(0, x.width, 64)]
            factors = [
                (x.matrix().columns(left, 64).T, weights, x if ends else None) for x, left, ends in runs
            ]
        for (a, b, stage), onto in zip(factors, sums, strict=True):
            self._spent.append((stage, _once(ptx.matmul(a, b, onto=onto))))
        return [result for _, result in self._spent]

    def release(self, later: int = 0) -> None:
        """Waits for those that have spent a piece, given that `later` were started after them."""
        while self._spent:
            stage, wait = self._spent.pop(0)
            wait(later + len(self._spent))
            if stage is not None:
                stage.release()

    def finish(self, sums: Sequence[Product]) -> list[jax.Array]:
        self.release()
        return [result() for result in sums]


def _once(pending: ptx.Pending) -> Product:
    results: list[jax.Array] = []

    def result(later: int = 0) -> jax.Array:
        results.extend(() if results else [pending.result(later)])
        return results[0]

    return result
