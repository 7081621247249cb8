"""Inlines PTX text into a Pallas kernel, and switches to the plain twins for the interpreter."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from jaxflash._kernels.mosaic.ptx.dynamic_ref import READ_ONLY, SCALAR, Strided, narrow

TILE = plgpu.Layout.WGMMA  # Of every 8 columns, a thread holds a pair in each of two rows 8 apart.
COLUMN = TILE.reduce(1)  # A thread holds the values of its two rows.
LAYOUTS = (SCALAR, COLUMN, TILE)  # By rank.

HALVES = {"bfloat16": "bf16", "float16": "f16"}  # As PTX names them.

ATOMIC = "atomic"  # The scope of a twin's accesses that stand for an atomic operation, and so are no race.

_interpreting = jax.make_user_context(default_value=False)


@contextlib.contextmanager
def interpreted() -> Iterator[None]:
    """Runs the Mosaic kernels on the CPU, in the Mosaic interpreter with race detection."""
    with _interpreting(True), plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)):
        yield


def is_interpreted() -> bool:
    return _interpreting.value


def twin[F: Callable[..., Any]](plain: Callable[..., Any]) -> Callable[[F], F]:
    """Has `plain` stand in for the decorated helper in the interpreter."""

    def decorate(real: Any) -> Any:
        @functools.wraps(real)
        def either(*args: Any, **kwargs: Any) -> Any:
            return (plain if is_interpreted() else real)(*args, **kwargs)

        return either

    return decorate


@dataclasses.dataclass(frozen=True)
class Pointer:
    """A ref as a template sees it: the register with its address, and its strides in bytes.

    A stride that arrives at launch is a register of 32 bits.
    """

    register: str
    strides: tuple[Any, ...]

    def __str__(self) -> str:
        return self.register


def like(shape: tuple[int, ...], dtype: Any) -> Any:
    """The type of a scalar, a column or a tile that `asm` returns."""
    return plgpu.ShapeDtypeStruct(shape, jnp.dtype(dtype), LAYOUTS[len(shape)])


INT = like((), jnp.int32)


def group(registers: Iterable[str]) -> str:
    return "{" + ", ".join(registers) + "}"


def asm(
    template: Callable[..., str | Iterable[str]],
    *inputs: Any,
    updates: Any = None,
    returns: Any = None,
    read_only: bool = False,
) -> Any:
    """Emits the lines of `template(*results, *inputs)`, and returns its result, or a pair of them.

    The results are the array `updates`, changed in place, and a new value of the type `returns`. The
    template sees a scalar as the name of a register, a column or a tile as a list of the thread's
    32-bit registers, a ref as a `Pointer`, and a Python int as itself. Refs that are inputs of the
    kernel must be declared `read_only`.
    """
    kinds = [] if returns is None else [returns]
    if updates is not None:
        kinds, inputs = [like(updates.shape, updates.dtype), *kinds], (updates, *inputs)
    operands = [y for x in inputs if not isinstance(x, int) for y in getattr(x, "operands", [x])]
    ref_type = READ_ONLY if read_only else plgpu.RefType()
    types = [LAYOUTS[x.ndim] if isinstance(x, jax.Array) and not _is_ref(x) else ref_type for x in operands]
    operands = [
        plgpu.layout_cast(x, t) if t in (COLUMN, TILE) else x for x, t in zip(operands, types, strict=True)
    ]

    @plgpu.inline_mgpu(arg_types=types, return_type=_one_or_all(kinds))
    def emit(_: Any, *lowered: Any) -> Any:
        numbers = itertools.count()

        def name(registers: Sequence[Any], scalar: bool) -> Any:
            names = [f"${next(numbers)}" for _ in registers]
            return names[0] if scalar else names

        by_result = [_register_types(kind) for kind in kinds]
        outputs = [register for registers in by_result for register in registers]
        arguments = [
            name(registers, not kind.shape) for registers, kind in zip(by_result, kinds, strict=True)
        ]
        values, remaining = [], iter(lowered)
        for x in inputs:
            if isinstance(x, int):
                arguments.append(x)
            elif isinstance(x, Strided):
                varying = [narrow(x.in_bytes(n)) for n in x.strides if not isinstance(n, int)]
                values += (registers := [x.address(*itertools.islice(remaining, len(x.operands))), *varying])
                base, *names = name(registers, False)
                strides = (n * x.dtype.itemsize if isinstance(n, int) else names.pop(0) for n in x.strides)
                arguments.append(Pointer(base, tuple(strides)))
            elif isinstance(x := next(remaining), mgpu.FragmentedArray):
                values += (registers := _unpack(x))
                arguments.append(name(registers, not x.shape))
            else:
                values.append(address(x))
                arguments.append(Pointer(name([x], True), _byte_strides(x)))

        constraints = [_CONSTRAINTS[str(value.type)] for value in values]
        if updates is not None:
            constraints[: len(by_result[0])] = map(str, range(len(by_result[0])))
            del arguments[len(kinds)]
        text = template(*arguments)
        result = llvm.inline_asm(
            _result_type(outputs),
            values,
            "{\n" + (text if isinstance(text, str) else "\n".join(text)) + "\n}",
            ",".join([*("=" + _CONSTRAINTS[str(t)] for t in outputs), *constraints, "~{memory}"]),
            has_side_effects=True,
        )
        fields = (
            llvm.extractvalue(t, result, [i]) if len(outputs) > 1 else result for i, t in enumerate(outputs)
        )
        return _one_or_all(
            [_pack([next(fields) for _ in types], kind) for types, kind in zip(by_result, kinds, strict=True)]
        )

    return emit(*operands)


def _one_or_all(results: Sequence[Any]) -> Any:
    return tuple(results) if len(results) > 1 else next(iter(results), None)


def address(memref: ir.Value) -> ir.Value:
    """32 bits for shared memory, 64 for global memory."""
    bits = 32 if utils.is_smem_ref(memref) else 64
    return llvm.ptrtoint(ir.IntegerType.get_signless(bits), utils.memref_ptr(memref))


_CONSTRAINTS = {"i1": "b", "i32": "r", "i64": "l", "f32": "f"}


def _is_ref(x: Any) -> bool:
    return isinstance(jax.typeof(x), jax.ref.AbstractRef)


def _byte_strides(memref: ir.Value) -> tuple[int, ...]:
    kind = ir.MemRefType(memref.type)
    size = max(mgpu.bitwidth(kind.element_type) // 8, 1)
    return tuple(stride * size for stride in kind.get_strides_and_offset()[0])


def _result_type(outputs: Sequence[ir.Type]) -> ir.Type:
    if len(outputs) > 1:
        return llvm.StructType.get_literal(outputs)
    return outputs[0] if outputs else ir.Type.parse("!llvm.void")


def _register_types(kind: Any) -> list[ir.Type]:
    per_thread = (1, 2, kind.shape[-1] // 2 if kind.shape else 0)[len(kind.shape)]
    if kind.dtype.itemsize == 2:
        return [ir.IntegerType.get_signless(32)] * (per_thread // 2)
    return [utils.dtype_to_ir_type(kind.dtype)] * per_thread


def _unpack(array: Any) -> list[ir.Value]:
    """The thread's part of an array, as 32-bit registers."""
    i32, registers = ir.IntegerType.get_signless(32), list(array.registers.flat)
    if not isinstance(registers[0].type, ir.VectorType):
        return registers
    if mgpu.bitwidth(array.mlir_dtype) == 16:
        return [llvm.bitcast(i32, pair) for pair in registers]
    lanes = [mgpu.c(i, i32) for i in range(registers[0].type.shape[0])]
    return [llvm.extractelement(vector, lane) for vector in registers for lane in lanes]


def _pack(registers: Sequence[ir.Value], kind: Any) -> Any:
    signed = utils.is_signed(kind.dtype)
    if not kind.shape:
        return mgpu.FragmentedArray.splat(registers[0], (), is_signed=signed)
    layout = kind.layout.to_mgpu()
    vector = layout.registers_element_type(utils.dtype_to_ir_type(kind.dtype))
    if kind.dtype.itemsize == 2:
        vectors = [llvm.bitcast(vector, pair) for pair in registers]
    else:
        empty, vectors = llvm.mlir_undef(vector), []
        lanes = [mgpu.c(i, ir.IntegerType.get_signless(32)) for i in range(vector.shape[0])]
        for values in itertools.batched(registers, len(lanes)):
            vectors.append(empty)
            for value, lane in zip(values, lanes, strict=True):
                vectors[-1] = llvm.insertelement(vectors[-1], value, lane)
    held = np.array(vectors, dtype=object).reshape(layout.registers_shape(kind.shape))
    return mgpu.FragmentedArray(_registers=held, _layout=layout, _is_signed=signed)
