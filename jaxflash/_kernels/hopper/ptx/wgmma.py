"""Asynchronous matmuls on the tensor cores (wgmma).

Pallas's own wgmma zeroes every fresh accumulator, which costs the backward its registers, and reads
only buffers whose rows come in aligned groups of 8.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxflash._kernels.hopper.ptx.addends import add_addend, describe_addend
from jaxflash._kernels.mosaic.ptx.inline import HALVES, asm, group, like, twin
from jaxflash._kernels.mosaic.ptx.smem import ROW_BYTES, Matrix

_STEP = 32  # One instruction contracts this many bytes.
_UNIT = 16  # A descriptor counts in units of this many bytes.
_WAIT = "wgmma.wait_group.sync.aligned {};"
_DESCRIPTOR_HIGH = 1 << 30 | 8 * ROW_BYTES // _UNIT  # The 128-byte swizzle, and the stride of 8 rows.


@dataclasses.dataclass(frozen=True)
class Pending:
    """A matmul in flight. `result(later=n)` waits for it, given that `n` were issued after it.

    Instead, the next matmul may go `onto` its `running` sum at once.
    """

    result: Callable[..., jax.Array]
    running: Callable[[], jax.Array]


def _matmul(
    a: Matrix | jax.Array,
    b: Matrix,
    onto: jax.Array | None = None,
    adds: Any = True,
    needed: Any = True,
    plus: Any = None,
) -> Pending:
    def multiply() -> jax.Array:
        x = jnp.dot(a.read() if isinstance(a, Matrix) else a, b.read(), preferred_element_type=jnp.float32)
        return x if plus is None else x + plus[:, 0]

    def product() -> jax.Array:
        if needed is True:
            return multiply()
        return lax.cond(needed, multiply, lambda: jnp.full((64, b.shape[1]), jnp.nan, jnp.float32))

    def result(later: int = 0) -> jax.Array:
        return product() if onto is None else jnp.where(adds, onto, 0) + product()

    product()  # The race detector is to see reads both when a matmul starts and when it ends.
    return Pending(result, result)


@twin(_matmul)
def matmul(
    a: Matrix | jax.Array,
    b: Matrix,
    onto: jax.Array | None = None,
    adds: Any = True,
    needed: Any = True,
    plus: Any = None,
) -> Pending:
    """Starts `onto + a @ b` in fp32. `a` has 64 rows, and is a tile or lies in shared memory.

    In fp8, `b` must be transposed and `a` must not.
    Unless it `adds`, it only takes the registers of `onto`, which saves zeroing them.
    A tile must not serve as `a` in more than one step of a loop: ptxas 13.0 overwrites its registers.
    The result is undefined unless it is `needed`. The matmul runs all the same, since ptxas would
    serialise every matmul if one stood in a branch.
    `plus` is a vector from `store_addend`, which is added to each row. `a` and `b` must then have 16 bits.
    """
    depth, width = b.shape
    size = b.dtype.itemsize
    kind = "e4m3" if size == 1 else HALVES[b.dtype.name]
    instruction = f"wgmma.mma_async.sync.aligned.m64n{width}k{_STEP // size}.f32.{kind}.{kind}"

    def issue(acc: list[str], adds: Any, b_base: Any, b_offset: str, *others: Any) -> Iterator[str]:
        a_operands = others if plus is None else others[:-1]
        yield _describe("b", b, b_base, b_offset)
        if plus is not None:
            yield describe_addend(others[-1])
        if isinstance(a, Matrix):
            yield _describe("a", a, *a_operands)
        yield "wgmma.fence.sync.aligned;"
        for step in range(depth * size // _STEP):
            yield _advance("b", b, step, along_rows=not b.transposed)
            if isinstance(a, Matrix):
                yield _advance("a", a, step, along_rows=a.transposed)
                left, transposes = "a", f", {int(a.transposed)}, {int(not b.transposed)}"
            else:
                left, transposes = group(a_operands[0][4 * step : 4 * step + 4]), f", {int(not b.transposed)}"
            options = f"{1 if step else adds}, 1, 1{transposes if size == 2 else ''}"
            yield f"{instruction} {group(acc)}, {left}, b, {options};"
        if plus is not None:
            yield add_addend(acc)
        yield "wgmma.commit_group.sync.aligned;"

    operands = (b.buffer, b.offset(_UNIT), *((a.buffer, a.offset(_UNIT)) if isinstance(a, Matrix) else (a,)))
    operands += () if plus is None else (plus,)
    adds = int(onto is not None) if adds is True else adds
    fresh = like((64, width), jnp.float32) if onto is None else None
    acc = asm(issue, adds, *operands, updates=onto, returns=fresh)
    return Pending(lambda later=0: asm(lambda _: _WAIT.format(later), updates=acc), lambda: acc)


@twin(lambda later: None)
def wait_for_matmuls(later: int) -> None:
    """Waits until all but the last `later` have read their factors."""
    asm(lambda: _WAIT.format(later))


def _describe(name: str, matrix: Matrix, base: Any, offset: str) -> str:
    """Declares a descriptor. Its low half holds the address and the panel stride."""
    return f"""
        .reg .b64 {name}; .reg .b32 {name}_low, {name}_high;
        bfe.u32 {name}_low, {base}, 4, 14;
        add.s32 {name}_low, {name}_low, {matrix.panel_bytes // _UNIT << 16};
        add.s32 {name}_low, {name}_low, {offset};
        mov.b64 {name}, {{{name}_low, {_DESCRIPTOR_HIGH}}};"""


def _advance(name: str, matrix: Matrix, step: int, along_rows: bool) -> str:
    """Moves a descriptor on to one step of a contraction that runs down the stored rows, or along them.

    It is changed in place, or ptxas would set the high half anew for each step.
    """

    def offset(step: int) -> int:
        return step * 16 * ROW_BYTES if along_rows else step // 4 * matrix.panel_bytes + step % 4 * _STEP

    halves, distance = f"{{{name}_low, {name}_high}}", (offset(step) - offset(step - 1)) // _UNIT
    move = f"mov.b64 {halves}, {name}; add.s32 {name}_low, {name}_low, {distance}; mov.b64 {name}, {halves};"
    return move if step else ""
