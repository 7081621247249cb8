"""Matmuls on the tensor cores, by `mma.sync`. A warp multiplies 16 rows by 8 columns at a time.

float32 goes as TF32, by default in three passes (Ootomo and Yokota 2022, arXiv:2203.03341). Each factor is
the sum of a `high` part that TF32 holds, and a `low` one:

    a b = a_low b_high + a_high b_low + a_high b_high

The tensor cores round their sums toward 0, which over a long row would cost more than those passes gain. So
the terms of a few steps are summed apart, the small ones first, and added outside.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxflash._kernels.ampere import tuning
from jaxflash._kernels.ampere.ptx.smem import PIECE, STEP, Padded
from jaxflash._kernels.mosaic.ptx.inline import HALVES, asm, group, like, twin

_ZEROS = ["0f00000000"] * 4
_ONES = {"bf16": "0x3f803f80", "f16": "0x3c003c00"}
_LANE = """.reg .b32 thread, line, bit3, bit4, x; mov.b32 thread, %tid.x;
    and.b32 line, thread, 7; bfe.u32 bit3, thread, 3, 1; bfe.u32 bit4, thread, 4, 1;"""

type Tiles = Sequence[jax.Array]


def _matmul(
    lefts: Sequence[Any], right: Padded, onto: Tiles | None = None, tf32: bool = False, row_sums: bool = False
) -> list[jax.Array]:
    def rows(a: Any) -> jax.Array:
        return jnp.pad(a.read(), ((0, 64 - a.shape[0]), (0, 0))) if isinstance(a, Padded) else a

    b = jnp.pad(right.read(), ((0, 0), (0, 8 * row_sums)), constant_values=1)
    products = [jnp.dot(rows(a), b, precision="highest", preferred_element_type=jnp.float32) for a in lefts]
    return products if onto is None else list(map(jnp.add, onto, products))


@twin(_matmul)
def matmul(
    lefts: Sequence[Any], right: Padded, onto: Tiles | None = None, tf32: bool = False, row_sums: bool = False
) -> list[jax.Array]:
    """`onto + left @ right` in fp32, for each of the `lefts`. They share the loads of `right`.

    Args:
        lefts: tiles, or like matrices of 64, 32 or 16 rows. The warps of a shorter one repeat its rows.
        right: in fp32 it is transposed if the lefts are matrices, and not if they are tiles.
        tf32: whether one pass will do for fp32.
        row_sums: appends 8 columns of ones to a 16-bit `right`.
    """
    assert all(a.shape[0] <= 64 for a in lefts)
    width, in_smem = right.shape[1] + 8 * row_sums, isinstance(lefts[0], Padded)
    passes = 3 if right.dtype == jnp.float32 and not tf32 else 1
    product = _Product(lefts[0] if in_smem else None, right, len(lefts), passes, onto is None, row_sums)
    factors = [y for a in lefts for y in ((a.buffer, a.offset()) if in_smem else (a,))]
    total = asm(
        product.lines,
        *(right.buffer, right.offset(), *factors),
        updates=None if onto is None else jnp.concatenate(onto, axis=1),
        returns=like((64, len(lefts) * width), jnp.float32) if onto is None else None,
    )
    return [total[:, i * width : (i + 1) * width] for i in range(len(lefts))]


@dataclasses.dataclass(frozen=True)
class _Product:
    """The text of a `matmul`. Each step contracts 32 bytes of each row."""

    left: Padded | None
    right: Padded
    count: int
    passes: int
    is_fresh: bool
    row_sums: bool

    @property
    def kind(self) -> str:
        return HALVES.get(self.right.dtype.name, "tf32")

    def lines(self, total: list[str], base: Any, offset: Any, *factors: Any) -> Iterator[str]:
        (depth, width), together = self.right.shape, tuning.SUMMED_APART if self.passes == 3 else 1
        sums = [[*itertools.batched(x, 4)] for x in itertools.batched(total, len(total) // self.count)]
        operands = [
            f"{x}_{step}_" for x in ("b", *(f"a{i}" for i in range(self.count))) for step in range(together)
        ]
        yield f"{_LANE} .reg .b32 from_b, from_a<{self.count}>, part<4>;"
        yield from (f".reg .b32 {x}<4>, low_{x}<4>;" for x in operands)
        yield self._locate_right(base, offset)
        for i in range(self.count) if self.left else ():
            yield self._locate_left(i, *factors[2 * i : 2 * i + 2])
        for steps in itertools.batched(range(depth * self.right.dtype.itemsize // STEP), together):
            is_first = self.is_fresh and steps[0] == 0
            lefts = [[_names(f"a{i}", n) for n in range(len(steps))] for i in range(self.count)]
            rights = [_names("b", n) for n in range(len(steps))]
            for (n, step), i in itertools.product(enumerate(steps), range(self.count)):
                yield from self._load_left(lefts[i][n], i, step, factors[i])
            for columns in itertools.batched(range(width // 8), 2):
                for names, step in zip(rights, steps, strict=True):
                    yield from self._load_right(names[: 2 * len(columns)], step, columns[0])
                for (half, column), i in itertools.product(enumerate(columns), range(self.count)):
                    pairs = [(a, b[2 * half : 2 * half + 2]) for a, b in zip(lefts[i], rights, strict=True)]
                    yield from self._multiply(sums[i][column], pairs, is_first)
            for i in range(self.count) if self.row_sums else ():
                yield f"mov.b32 x, {_ONES[self.kind]};"
                yield from self._multiply(sums[i][-1], [(lefts[i][0], ["x", "x"])], is_first)

    def _locate_left(self, i: int, base: Any, offset: Any) -> str:
        """A lane names one line of one of four 8 x 8 squares. Its bits 3 and 4 say which square."""
        assert self.left is not None
        pitch, warps = self.left.pitch, self.left.shape[0] // 16
        down, across, per_warp = (
            ("bit4", "bit3", STEP) if self.left.transposed else ("bit3", "bit4", 16 * pitch)
        )
        return f"""{_line(f"from_a{i}", base, offset, pitch, down, across)}
            shr.u32 x, thread, 5; and.b32 x, x, {warps - 1};
            mad.lo.s32 from_a{i}, x, {per_warp}, from_a{i};"""

    def _locate_right(self, base: Any, offset: Any) -> str:
        pitch = self.right.pitch
        if self.right.transposed:
            return _line("from_b", base, offset, pitch, "bit4", "bit3")
        if self.kind != "tf32":
            return _line("from_b", base, offset, pitch, "bit3", "bit4")
        return f"""add.s32 from_b, {base}, {offset}; and.b32 x, thread, 3;
            mad.lo.s32 from_b, x, {2 * pitch}, from_b;
            bfe.u32 x, thread, 2, 3; mad.lo.s32 from_b, x, 4, from_b;"""

    def _load_left(self, names: list[str], i: int, step: int, tile: Any) -> Iterator[str]:
        """An fp32 tile has a thread's two terms side by side, and not 4 apart. The right takes that order."""
        if self.left is None:
            order = (0, 2, 1, 3) if self.kind == "tf32" else range(4)
            yield from (f"mov.b32 {x}, {tile[4 * step + j]};" for x, j in zip(names, order, strict=True))
        else:
            turns = self.left.transposed
            yield _ldmatrix(names, f"from_a{i} + {step * (16 * self.left.pitch if turns else STEP)}", turns)
        yield from map(self._split, names)

    def _load_right(self, names: list[str], step: int, first: int) -> Iterator[str]:
        """For 8 or 16 columns, from column `8 * first` on."""
        pitch = self.right.pitch
        if self.right.transposed:
            yield _ldmatrix(names, f"from_b + {8 * first * pitch + step * STEP}", False)
        elif self.kind != "tf32":
            yield _ldmatrix(names, f"from_b + {16 * step * pitch + first * PIECE}", True)
        else:
            for j, x in enumerate(names):
                yield f"ld.shared.b32 {x}, [from_b + {(8 * step + j % 2) * pitch + (first + j // 2) * STEP}];"
        yield from map(self._split, names)

    def _split(self, high: str) -> str:
        """Rounds an fp32 value to TF32 in place, and keeps the rest."""
        if self.kind != "tf32":
            return ""
        if self.passes == 1:
            return f"cvt.rna.tf32.f32 {high}, {high};"
        return f"""add.s32 x, {high}, 0x1000; and.b32 x, x, 0xffffe000;
            sub.rn.f32 low_{high}, {high}, x; mov.b32 {high}, x;"""

    def _multiply(
        self, total: Sequence[str], pairs: list[tuple[list[str], list[str]]], is_first: bool
    ) -> Iterator[str]:
        """Adds the products of some steps to a thread's four sums, or sets those if it `is_first`."""
        shape = "m16n8k8" if self.kind == "tf32" else "m16n8k16"
        instruction = f"mma.sync.aligned.{shape}.row.col.f32.{self.kind}.{self.kind}.f32"
        is_apart = self.passes == 3 and not is_first
        if self.passes == 3:
            pairs = [x for a, b in pairs for x in ((_lows(a), b), (a, _lows(b)))] + pairs
        result = [f"part{j}" for j in range(4)] if is_apart else total
        for n, (a, b) in enumerate(pairs):
            addend = _ZEROS if n == 0 and (is_first or is_apart) else result
            yield f"{instruction} {', '.join(map(group, (result, a, b, addend)))};"
        yield from (f"add.rn.f32 {x}, {x}, {y};" for x, y in zip(total, result, strict=True) if is_apart)


def _names(operand: str, step: int) -> list[str]:
    return [f"{operand}_{step}_{j}" for j in range(4)]


def _lows(names: list[str]) -> list[str]:
    return [f"low_{x}" for x in names]


def _line(name: str, base: Any, offset: Any, pitch: int, down: str, across: str) -> str:
    return f"""add.s32 {name}, {base}, {offset}; mad.lo.s32 x, {down}, 8, line;
        mad.lo.s32 {name}, x, {pitch}, {name}; mad.lo.s32 {name}, {across}, {PIECE}, {name};"""


def _ldmatrix(names: Sequence[str], address: str, turns: bool) -> str:
    return (
        f"ldmatrix.sync.aligned.m8n8.x{len(names)}{'.trans' * turns}.shared.b16 {group(names)}, [{address}];"
    )
