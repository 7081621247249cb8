"""Tile sizes, and nothing else: no value here changes what a kernel computes."""

from typing import Literal, NamedTuple

import jax
from jax.experimental import pallas as pl

from jaxflash._core.spec import Extras, Spec
from jaxflash._core.split_kv import Splitting

type Kernel = Literal["forward", "dq", "dkv", "tangent"]

SMALLEST = 16  # Triton multiplies no tile with a shorter side.


class Tiles(NamedTuple):
    """A CTA holds `held` rows of one side, and walks over the other side `step` rows at a time.

    It holds keys in the dKV kernel, and queries in the others.
    """

    held: int
    step: int
    warps: int = 4
    stages: int = 2


# By the bytes of an element and the widest head dim. All but the last two fit the 99 KB of shared memory
# of the smallest GPUs served (sm_86, sm_89). fp32 does not use tensor cores, and runs out of registers first.
GPU: dict[tuple[int, int], dict[Kernel, Tiles]] = {
    (2, 64): {"forward": Tiles(128, 64, 4, 3), "dq": Tiles(128, 64, 8, 3), "dkv": Tiles(64, 64, 4, 3)},
    (2, 128): {"forward": Tiles(128, 64, 4, 2), "dq": Tiles(64, 64, 4, 2), "dkv": Tiles(64, 64, 4, 2)},
    (2, 256): {"forward": Tiles(64, 32, 4, 2), "dq": Tiles(64, 16, 4, 2), "dkv": Tiles(32, 32, 8, 2)},
    (2, 512): {"forward": Tiles(32, 16, 8, 2), "dq": Tiles(16, 16, 8, 1), "dkv": Tiles(16, 16, 8, 1)},
    (2, 576): {"forward": Tiles(16, 16, 8, 2), "dq": Tiles(16, 16, 8, 1), "dkv": Tiles(16, 16, 8, 1)},
    (4, 64): {"forward": Tiles(64, 32, 8, 2), "dq": Tiles(32, 32, 8, 2), "dkv": Tiles(32, 32, 8, 2)},
    (4, 128): {"forward": Tiles(32, 32, 8, 2), "dq": Tiles(32, 16, 8, 2), "dkv": Tiles(32, 16, 8, 2)},
    (4, 256): {"forward": Tiles(32, 16, 8, 2), "dq": Tiles(16, 16, 8, 1), "dkv": Tiles(16, 16, 8, 1)},
    (4, 512): {"forward": Tiles(16, 16, 8, 1), "dq": Tiles(16, 16, 8, 1), "dkv": Tiles(16, 16, 8, 1)},
    (4, 576): {"forward": Tiles(16, 16, 8, 1), "dq": Tiles(16, 16, 8, 1), "dkv": Tiles(16, 16, 8, 1)},
}
TANGENT: dict[tuple[int, int], Tiles] = {
    (2, 64): Tiles(64, 32),
    (2, 128): Tiles(64, 16),
    (2, 256): Tiles(32, 16, 8, 1),
    (4, 64): Tiles(32, 16, 8),
    (4, 128): Tiles(16, 16, 8, 1),
}
CPU = Tiles(512, 512)
GATHERED_KEYS = 64  # The most rows in a step of selection attention, if blocks are too small for one.
BIAS_CELLS = 512  # How many keep a GPU busy.

# For split-KV, by the same key. MLA's 576 columns count as 512.
SPLIT: dict[tuple[int, int], Tiles] = {
    (2, 64): Tiles(64, 128),
    (2, 128): Tiles(64, 64),
    (2, 256): Tiles(64, 32),
    (2, 512): Tiles(32, 16, 8),
    (4, 64): Tiles(32, 32, 8),
    (4, 128): Tiles(32, 32, 8),
    (4, 256): Tiles(16, 16, 8),
    (4, 512): Tiles(16, 16, 8, 1),
}
SPLIT_CPU = Tiles(64, 128)
COMBINE = Tiles(1, 16, 4, 1)  # One row, and so many of its splits at a time.
PROGRAMS = 32  # The most CTAs that those two kernels launch for each SM.


def _width(*dims: int) -> int:
    """The head dim under which `GPU` and `SPLIT` list a call."""
    return min(max(64, pl.next_power_of_2(max(dims))), 576)


def _entry(kernel: Kernel, q: jax.Array, v: jax.Array, interpret: bool) -> Tiles:
    key = q.dtype.itemsize, _width(q.shape[3], v.shape[3])
    return CPU if interpret else TANGENT[key] if kernel == "tangent" else GPU[key][kernel]


def _holding(rows: int) -> int:
    """The shortest side that Triton takes for so many rows."""
    return max(SMALLEST, pl.next_power_of_2(rows))


def choose_tiles(kernel: Kernel, q: jax.Array, v: jax.Array, extras: Extras, interpret: bool) -> Tiles:
    """The table's entry, cut down where the sequences would leave much of a tile empty."""
    tiles = _entry(kernel, q, v, interpret)
    if (extras.mask or extras.bias) and not interpret:  # Makes room for their tiles in shared memory.
        tiles = tiles._replace(step=max(SMALLEST, tiles.step // 2))

    def fit(size: int, rows: int) -> int:
        if not interpret:
            return min(size, _holding(rows))
        # A CPU takes tiles of any size, so it cuts the average sequence into equal ones.
        length = pl.cdiv(rows, extras.sequences)
        return SMALLEST * pl.cdiv(length, SMALLEST * pl.cdiv(length, size))

    held, walked = (v, q) if kernel == "dkv" else (q, v)
    return tiles._replace(held=fit(tiles.held, held.shape[1]), step=fit(tiles.step, walked.shape[1]))


def selection_tiles(kernel: Kernel, spec: Spec, q: jax.Array, v: jax.Array, interpret: bool) -> Tiles:
    """The table's entry, cut down to a block of keys, and where it holds queries to a group of heads."""
    assert spec.block_size is not None
    tiles, group = _entry(kernel, q, v, interpret), q.shape[2] // v.shape[2]
    if kernel == "dkv":
        step = tiles.step if spec.block_size >= SMALLEST else min(tiles.step, GATHERED_KEYS)
        return tiles._replace(held=min(tiles.held, spec.block_size), step=step)
    held = min(tiles.held, group if interpret else _holding(group))
    warps = tiles.warps if held == tiles.held else 4
    step = spec.block_size if spec.block_size >= SMALLEST else GATHERED_KEYS
    return Tiles(held, min(tiles.step, step), warps, tiles.stages)


def split_tiles(splitting: Splitting, q: jax.Array, v_dim: int, interpret: bool) -> Tiles:
    """The table's entry, cut down to a sequence's rows unless the result must not depend on those."""
    width = min(_width(q.shape[3], v_dim), 512)
    tiles = SPLIT_CPU if interpret else SPLIT[q.dtype.itemsize, width]
    if splitting.spec.batch_invariant:
        return tiles
    return tiles._replace(held=min(tiles.held, _holding(splitting.most_rows)))
