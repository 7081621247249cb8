"""Tile sizes of the Ampere kernels.

A call takes the first row of a table whose sums and scores fit the registers, and whose buffers fit the
chip's shared memory `ctas` times. Each table ends in rows that fit 99 KB, which every chip has.
"""

import dataclasses

REGISTERS = 192  # Of a thread's 255, for its sums and scores.
SM100_REGISTERS = 144  # There ptxas pairs fp32 operations, and their registers must be neighbours.
FP32_REGISTERS = 160  # Each factor then comes in two parts.
FP32_SCORES = 64 * 32  # The most that a CTA takes in a step. More would spill, and gain at most 6%.
SUMMED_APART = 4  # Steps of 8 terms, in three passes of TF32. More take fewer additions, but round worse.


@dataclasses.dataclass(frozen=True)
class Tiles:
    """A CTA holds `rows` of one side, and takes `block` rows of the other in a step.

    Attributes:
        rows: with 128, each load of the block feeds two matmuls. With fewer than 64, warps repeat the rows
            and share out the columns of the result.
        stages: of each array that streams by.
        ctas: how many must fit an SM. With two, one multiplies while the other waits or takes its softmax.
        warpgroups: in a forward, with two each holds one consumer.
    """

    rows: int
    block: int
    stages: int = 1
    ctas: int = 1
    warpgroups: int = 1

    @property
    def height(self) -> int:
        """The rows of a consumer."""
        return min(self.rows, 64)

    @property
    def consumers(self) -> int:
        return self.rows // self.height


@dataclasses.dataclass(frozen=True, kw_only=True)
class FusedTiles(Tiles):
    """The warpgroups share out a block's queries, `patch` at a time, and then the gradients' columns."""

    patch: int
    warpgroups: int = 2


_SHORT = [Tiles(rows, block) for rows in (32, 16) for block in (32, 16)] + [Tiles(16, 8)]
_SINGLE = [Tiles(64, 64, ctas=2), Tiles(64, 32, ctas=2), Tiles(64, 32), Tiles(64, 16), *_SHORT]

FORWARD = [*(Tiles(128, block, ctas=2) for block in (128, 64, 32)), Tiles(128, 64, warpgroups=2), *_SINGLE]
# By the most rows that a sequence has for one KV head. Deep stages keep the memory busy.
DECODE = {
    16: [
        *(Tiles(16, block, stages, ctas=2) for block, stages in ((64, 3), (64, 2), (32, 2), (32, 1))),
        *(Tiles(16, block) for block in (32, 16, 8)),
    ],
    64: [Tiles(64, 64, 2, ctas=2), Tiles(64, 32, 2, ctas=2), *_SINGLE],
}
DQ = [Tiles(128, 64, ctas=2), Tiles(128, 32, ctas=2), *_SINGLE]
TANGENT = DQ
TOKEN_DQ = {16: DECODE[16], 64: _SINGLE}
DKV = [
    Tiles(64, 64, 2, ctas=2),
    Tiles(64, 32, 2, ctas=2),
    Tiles(64, 16, 2, ctas=2),
    Tiles(64, 32),
    Tiles(64, 16),
    *_SHORT,
]
DBIAS = [Tiles(64, 32), Tiles(32, 32), Tiles(16, 16), Tiles(16, 8)]
FLOAT32_BACKWARD = [Tiles(64, 32, 2, ctas=2), Tiles(64, 16, 2, ctas=2), Tiles(64, 32), Tiles(64, 16)]
FUSED_BACKWARD = [
    FusedTiles(128, 64, 2, ctas=2, warpgroups=1, patch=32),
    *(
        FusedTiles(rows, block, patch=patch)
        for rows, block in ((128, 128), (128, 64), (64, 64))
        for patch in (32, 16)
    ),
]
