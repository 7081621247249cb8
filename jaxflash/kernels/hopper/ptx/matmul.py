"""Asynchronous matmuls on the tensor cores (wgmma).

Pallas's own wgmma zeroes every fresh accumulator, which costs the backward its registers, and reads
only buffers whose rows come in aligned groups of 8.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxflash.kernels.hopper.ptx.inline import asm, group, like, twin
from jaxflash.kernels.hopper.ptx.shared import ROW_BYTES, Matrix

_STEP = 16  # One instruction contracts this many elements.
_DESCRIPTOR_HIGH = 1 << 30 | 8 * ROW_BYTES // 16  # The 128-byte swizzle, and the stride of 8 rows.


@dataclasses.dataclass(frozen=True)
class Pending:
    """A matmul in flight. `result(later=n)` waits for it, given that `n` were issued after it."""

    result: Callable[..., jax.Array]


def _matmul(a: Matrix | jax.Array, b: Matrix, onto: jax.Array | None = None, held: jax.Array | None = None) -> Pending:
    def product() -> jax.Array:
        left = a if not isinstance(a, Matrix) else held if held is not None and held.shape == a.shape else a.read()
        return jnp.dot(left, b.read(), preferred_element_type=jnp.float32)

    def result(later: int = 0) -> jax.Array:
        return product() if onto is None else onto + product()

    product()  # The race detector is to see reads both when a matmul starts and when it ends.
    return Pending(result)


@twin(_matmul)
def matmul(a: Matrix | jax.Array, b: Matrix, onto: jax.Array | None = None, held: jax.Array | None = None) -> Pending:
    """Starts `onto + a @ b` in fp32. `a` has 64 rows, and is a tile or lies in shared memory.

    `held` is a tile with the first columns of `a`, which then need not be read from shared memory.
    """
    depth, width = b.shape
    kind = {"bfloat16": "bf16", "float16": "f16"}[b.dtype.name]
    shared, held = (a, held) if isinstance(a, Matrix) else (None, a)

    def issue(acc: list[str], b_base: Any, b_offset: str, *a_operands: Any) -> Iterator[str]:
        fragments = [] if held is None else list(itertools.batched(a_operands[-1], 4))
        yield _declare("b", b, b_base, b_offset)
        if shared:
            yield _declare("a", shared, *a_operands[:2])
        yield "wgmma.fence.sync.aligned;"
        for step in range(depth // _STEP):
            yield _describe("b", b, step, along_rows=not b.transposed)
            if shared and step >= len(fragments):
                yield _describe("a", shared, step, along_rows=shared.transposed)
                left, transposes = "a", f"{int(shared.transposed)}, {int(not b.transposed)}"
            else:
                left, transposes = group(fragments[step]), str(int(not b.transposed))
            yield (
                f"wgmma.mma_async.sync.aligned.m64n{width}k16.f32.{kind}.{kind} {group(acc)}, {left}, b,"
                f" {int(step > 0 or onto is not None)}, 1, 1, {transposes};"
            )
        yield "wgmma.commit_group.sync.aligned;"

    operands = [b.buffer, b.offset, *((shared.buffer, shared.offset) if shared else ()), *(() if held is None else (held,))]
    acc = asm(issue, *operands, updates=onto, returns=like((64, width), jnp.float32))
    return Pending(lambda later=0: asm(lambda _: f"wgmma.wait_group.sync.aligned {later};", updates=acc))


def _declare(name: str, matrix: Matrix, base: Any, offset: str) -> str:
    """The low half of a descriptor: the address and the panel stride, in units of 16 bytes."""
    return f"""
        .reg .b64 {name}; .reg .b32 {name}_origin, {name}_low;
        add.s32 {name}_origin, {base}, {offset};
        bfe.u32 {name}_origin, {name}_origin, 4, 14;
        or.b32 {name}_origin, {name}_origin, {matrix.panel_bytes // 16 << 16};"""


def _describe(name: str, matrix: Matrix, step: int, along_rows: bool) -> str:
    """The descriptor for one step of a contraction that runs down the stored rows, or along them."""
    offset = step * _STEP * ROW_BYTES if along_rows else step // 4 * matrix.panel_bytes + step % 4 * 32
    return f"add.s32 {name}_low, {name}_origin, {offset // 16}; mov.b64 {name}, {{{name}_low, {_DESCRIPTOR_HIGH}}};"
