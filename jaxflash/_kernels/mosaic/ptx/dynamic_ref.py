"""Arrays in global memory whose sizes and strides arrive with each launch. See `_base/dynamic_size.py`."""

import dataclasses
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from jaxflash._base.indices import Index

SCALAR = plgpu.Layout.WG_SPLAT  # One register. PTX may give each thread a value of its own.

# From 0.12.1 on, JAX takes inline code to write every ref, unless it is told otherwise.
_NOT_WRITTEN: dict[str, Any] = {"write": False} if jax.__version_info__ >= (0, 12, 1) else {}
READ_ONLY = plgpu.RefType(**_NOT_WRITTEN)

PLACEHOLDER = "jaxflash.argument"  # The attribute that holds an `Argument`'s number.


class Ref(Protocol):
    """An array in global or shared memory, as a kernel sees it: a Pallas ref, or a `Strided`."""

    shape: tuple[int, ...]
    dtype: np.dtype
    at: Any

    def __getitem__(self, index: object) -> jax.Array: ...

    def __setitem__(self, index: object, value: object) -> None: ...


@dataclasses.dataclass(frozen=True)
class Argument:
    """One of the 64-bit integers of a launch. It lowers to a placeholder, which the launcher fills in."""

    number: int
    is_real: bool = False  # Whether it holds the bits of a float.

    def lowered(self) -> ir.Value:
        i64 = ir.IntegerType.get_signless(64)
        number: Any = {PLACEHOLDER: ir.IntegerAttr.get(i64, self.number)}
        return ir.Operation.create("builtin.unrealized_conversion_cast", [i64], attributes=number).result

    def read(self) -> jax.Array:
        """As an int32 or an fp32. It stays in the constant bank, and so holds no register."""

        dtype = jnp.dtype("float32" if self.is_real else "int32")

        @plgpu.inline_mgpu(return_type=plgpu.ShapeDtypeStruct((), dtype, SCALAR))
        def emit(_: Any) -> Any:
            if self.is_real:
                return mgpu.FragmentedArray.splat(arith.bitcast(ir.F32Type.get(), narrow(self.lowered())), ())
            return mgpu.FragmentedArray.splat(narrow(self.lowered()), (), is_signed=True)

        return emit()


type Stride = int | Argument  # In elements.


@dataclasses.dataclass(frozen=True)
class Strided:
    """Takes the place of a ref, for scalar loads and for the helpers of this package.

    Attributes:
        ref: lends its address and its dtype. Its own shape means nothing.
        steps: the indices that `at` has taken, each with its stride.
    """

    ref: Any
    shape: tuple[Index, ...]
    strides: tuple[Stride, ...]
    steps: tuple[tuple[Index, Stride], ...] = ()

    @property
    def dtype(self) -> Any:
        return self.ref.dtype

    @property
    def at(self) -> "_Indexer":
        return _Indexer(self)

    @property
    def operands(self) -> list[Any]:
        """What inline code must be given to find the `address`."""
        return [self.ref, *(index for index, _ in self.steps if not isinstance(index, int))]

    def address(self, memref: ir.Value, *traced: Any) -> ir.Value:
        i64, remaining = ir.IntegerType.get_signless(64), iter(traced)
        total = llvm.ptrtoint(i64, utils.memref_ptr(memref))
        for index, stride in self.steps:
            if isinstance(index, int):
                count = mgpu.c(index, i64)
            else:
                count = arith.extsi(i64, next(remaining).registers.item())
            total = arith.addi(total, arith.muli(count, self.in_bytes(stride)))
        return total

    def in_bytes(self, stride: Stride) -> ir.Value:
        i64 = ir.IntegerType.get_signless(64)
        if isinstance(stride, int):
            return mgpu.c(stride * self.dtype.itemsize, i64)
        # Read anew at each use. LLVM would hoist the product out of every loop, into registers that spill.
        elements: Any = llvm.inline_asm(
            i64, [stride.lowered()], "mov.b64 $0, $1;", "=l,l", has_side_effects=True
        )
        return arith.muli(elements, mgpu.c(self.dtype.itemsize, i64))

    def __getitem__(self, index: Any) -> jax.Array:
        element = self.at[index]
        types = [READ_ONLY] + [SCALAR] * (len(element.operands) - 1)

        @plgpu.inline_mgpu(arg_types=types, return_type=plgpu.ShapeDtypeStruct((), self.dtype, SCALAR))
        def load(_: Any, *lowered: Any) -> Any:
            pointer = llvm.inttoptr(llvm.PointerType.get(1), element.address(*lowered))
            value = llvm.load(utils.dtype_to_ir_type(self.dtype), pointer)
            return mgpu.FragmentedArray.splat(value, (), is_signed=utils.is_signed(self.dtype))

        return load(*element.operands)


@dataclasses.dataclass(frozen=True)
class _Indexer:
    array: Strided

    def __getitem__(self, index: Any) -> Strided:
        """Takes scalars, `:` and `pl.ds`."""
        array, index = self.array, index if isinstance(index, tuple) else (index,)
        index += (slice(None),) * (len(array.shape) - len(index))
        shape, strides, steps = [], [], list(array.steps)
        for i, size, stride in zip(index, array.shape, array.strides, strict=True):
            if isinstance(i, slice | pl.Slice):
                i, size = (i.start, i.size) if isinstance(i, pl.Slice) else (0, size)
                shape.append(size)
                strides.append(stride)
            steps += [] if isinstance(i, int) and i == 0 else [(i, stride)]
        return Strided(array.ref, tuple(shape), tuple(strides), tuple(steps))


def whole(array: Any) -> Any:
    """The ref from which Mosaic makes a TMA descriptor. The launcher puts the real layout into that."""
    if not isinstance(array, Strided):
        return array
    assert not array.steps
    return array.ref


def narrow(value: ir.Value) -> ir.Value:
    return arith.trunci(ir.IntegerType.get_signless(32), value)
