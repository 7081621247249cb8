"""What users' functions need of each element of a scalar, a column, a row or a tile."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, math

from jaxflash._base.indices import Index
from jaxflash._kernels.mosaic.ptx.dynamic_ref import READ_ONLY, SCALAR, whole
from jaxflash._kernels.mosaic.ptx.fragments import zeros
from jaxflash._kernels.mosaic.ptx.inline import ATOMIC, COLUMN, TILE, Pointer, address, asm, twin
from jaxflash._score_ir import graph
from jaxflash._score_ir.graph import FLOAT, Node
from jaxflash._score_ir.on_tiles import Axes

_LAYOUTS = {(): SCALAR, (0,): COLUMN, (1,): TILE.reduce(0), (0, 1): TILE}


def _call_libdevice(name: str, *operands: ir.Value) -> ir.Value:
    """For the functions that MLIR has no operation for."""
    kind = operands[0].type
    module: Any = ir.InsertionPoint.current.block.owner.operation
    while module.name != "builtin.module":
        module = module.parent
    if name not in ir.SymbolTable(module):
        signature = ir.Type.parse(f"!llvm.func<{kind} ({', '.join(str(kind) for _ in operands)})>")
        llvm.LLVMFuncOp(
            name, ir.TypeAttr.get(signature), ip=ir.InsertionPoint.at_block_begin(module.regions[0].blocks[0])
        )
    return llvm.call(kind, list(operands), [], [], callee=name)


# Pallas lacks these, or has only approximations that would move a bucket's edge, or the lse.
_IN_DIALECT = (
    "floor sqrt cbrt expm1 log log2 log1p sinh cosh tanh asinh acosh atanh sin cos tan asin acos atan"
)
_FROM_LIBRARY: dict[str, Any] = {
    **{op: getattr(math, op) for op in _IN_DIALECT.split()},
    "atan2": math.atan2,
    "pow": math.powf,
    "fmod": functools.partial(_call_libdevice, "__nv_fmodf"),
    "nextafter": functools.partial(_call_libdevice, "__nv_nextafterf"),
    "erf_inv": functools.partial(_call_libdevice, "__nv_erfinvf"),
}
_ON_INTEGERS: dict[str, Any] = {
    "shift_left": arith.shli,
    "shift_right_logical": arith.shrui,
    "shift_right_arithmetic": arith.shrsi,
    "population_count": math.ctpop,
    "clz": math.ctlz,
}


def _each(
    emit: Callable[..., ir.Value], dtype: Any, axes: Axes, *arrays: jax.Array, ref: Any = None
) -> jax.Array:
    """Calls `emit` with each element of the arrays, and before those with the ref if there is one."""
    layout, refs = _LAYOUTS[axes], [] if ref is None else [ref]
    kind = plgpu.ShapeDtypeStruct(arrays[0].shape, jnp.dtype(dtype), layout)

    @plgpu.inline_mgpu(arg_types=[READ_ONLY] * len(refs) + [layout] * len(arrays), return_type=kind)
    def apply(_: Any, *operands: Any) -> Any:
        memrefs, (first, *others) = operands[: len(refs)], operands[len(refs) :]

        def on_registers(*registers: ir.Value) -> ir.Value:
            if not isinstance(registers[0].type, ir.VectorType):
                return emit(*memrefs, *registers)
            result = llvm.mlir_undef(
                ir.VectorType.get(registers[0].type.shape, utils.dtype_to_ir_type(dtype))
            )
            for lane in (
                mgpu.c(i, ir.IntegerType.get_signless(32)) for i in range(registers[0].type.shape[0])
            ):
                value = emit(*memrefs, *(llvm.extractelement(x, lane) for x in registers))
                result = llvm.insertelement(result, value, lane)
            return result

        held = np.frompyfunc(on_registers, len(arrays), 1)(first.registers, *(x.registers for x in others))
        return mgpu.FragmentedArray(
            _registers=np.asarray(held, object), _layout=first.layout, _is_signed=utils.is_signed(dtype)
        )

    return apply(*refs, *(plgpu.layout_cast(x, layout) if axes else x for x in arrays))


def _quotient(x: ir.Value, y: ir.Value) -> ir.Value:
    """XLA's division too, which has no slow path."""
    return llvm.inline_asm(x.type, [x, y], "div.full.f32 $0, $1, $2;", "=f,f,f")


@twin(lambda axes, node, *inputs: graph.run(node, *inputs))
def run_node(axes: Axes, node: Node, *inputs: jax.Array) -> jax.Array:
    """`graph.run`, for inputs that vary along these axes of a tile."""
    op = node.op
    if op == "logistic":
        return _each(_quotient, FLOAT, axes, jnp.ones_like(inputs[0]), 1 + jnp.exp(-inputs[0]))
    emit = {"div": _quotient, **_FROM_LIBRARY} if node.dtype == FLOAT else _ON_INTEGERS
    return _each(emit[op], node.dtype, axes, *inputs) if op in emit else graph.run(node, *inputs)


@twin(lambda ref, row, index, axes: ref[row][index])
def read_at(ref: Any, row: Index, index: jax.Array, axes: Axes) -> jax.Array:
    """`ref[row, index]` from global memory, for an index that varies along these axes of a tile.

    A `Strided` must be one row, with stride 1.
    """
    is_float = jnp.issubdtype(ref.dtype, jnp.floating)

    def load(memref: ir.Value, index: ir.Value) -> ir.Value:
        i32, i64, size = *map(ir.IntegerType.get_signless, (32, 64)), ref.dtype.itemsize
        place = arith.addi(address(memref), arith.muli(arith.extui(i64, index), mgpu.c(size, i64)))
        stored = utils.dtype_to_ir_type(ref.dtype) if is_float else ir.IntegerType.get_signless(8 * size)
        value = llvm.load(stored, llvm.inttoptr(llvm.PointerType.get(1), place), invariant=True)
        if size == 4:
            return value
        if is_float:
            return arith.extf(ir.F32Type.get(), value)
        return (arith.extsi if jnp.issubdtype(ref.dtype, jnp.signedinteger) else arith.extui)(i32, value)

    return _each(load, jnp.float32 if is_float else jnp.int32, axes, index, ref=whole(ref).at[row])


# To add to an array at an index for each score, a thread keeps a running sum for each of its two rows, and
# sends that off when the index changes. That spares most atomic additions where neighbours share an index,
# as in a table that is clipped or has buckets.


def no_sums() -> tuple[jax.Array, jax.Array]:
    """Each thread's index and sum, for each of its rows."""
    return zeros(64, 8, dtype=jnp.int32), zeros(64, 8)


@jax.named_scope(ATOMIC)
def _add_at(ref: Any, sums: Any, index: jax.Array, values: jax.Array) -> Any:
    ref[...] = ref[...].at[index].add(values)
    return sums


@twin(_add_at)
def add_at(ref: Any, sums: Any, index: jax.Array, values: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Adds a tile of values to a flat fp32 array in global memory, except for the `sums` that it returns."""

    def add(
        total: list[str], held: list[str], base: Pointer, index: list[str], values: list[str]
    ) -> Iterator[str]:
        entries = [
            (f"last{i // 2 % 2}", total[i // 2 % 2 * 2], *x)
            for i, x in enumerate(zip(index, values, strict=True))
        ]
        yield ".reg .b64 at; .reg .pred moves, sends; .reg .b32 last<2>; mov.pred moves, 0;"
        yield from (f"mov.b32 last{half}, {held[2 * half]};" for half in range(2))
        yield from (f"setp.ne.or.s32 moves, {place}, {last}, moves;" for last, _, place, _ in entries)
        yield "vote.sync.any.pred moves, moves, 0xffffffff; @moves bra.uni changing;"
        yield from (f"add.f32 {sum_}, {sum_}, {value};" for _, sum_, _, value in entries)
        yield "bra.uni done; changing:"
        for last, sum_, place, value in entries:
            yield f"""
                setp.ne.s32 moves, {place}, {last}; setp.neu.and.f32 sends, {sum_}, 0f00000000, moves;
                mad.wide.u32 at, {last}, 4, {base}; @sends red.global.add.f32 [at], {sum_};
                selp.f32 {sum_}, 0f00000000, {sum_}, moves; add.f32 {sum_}, {sum_}, {value};
                mov.b32 {last}, {place};"""
        yield "done:"

    def last_of(held: list[str], index: list[str]) -> Iterator[str]:
        yield from (f"mov.b32 {register}, {index[-3 + i // 2 * 2]};" for i, register in enumerate(held))

    total = asm(add, sums[0], ref, index, values, updates=sums[1])
    return asm(last_of, index, updates=sums[0]), total


def _send(ref: Any, index: jax.Array, values: jax.Array) -> None:
    _add_at(ref, None, index, values)


@twin(_send)
def send_sums(ref: Any, index: jax.Array, values: jax.Array) -> None:
    """Adds a tile of values to a flat fp32 array, with an atomic addition for each that is not 0.

    Those queue up at one address, so a warp whose indices are all equal sends only its total.
    """

    def send(base: Pointer, index: list[str], values: list[str]) -> Iterator[str]:
        yield f""".reg .b64 at; .reg .pred sends, same; .reg .f32 total, other; .reg .b32 first, lane;
            shfl.sync.idx.b32 first, {index[0]}, 0, 31, 0xffffffff; mov.pred same, 1; mov.b32 total, 0;"""
        for place, value in zip(index, values, strict=True):
            yield f"setp.eq.and.s32 same, {place}, first, same; add.f32 total, total, {value};"
        for distance in (1, 2, 4, 8, 16):
            yield f"shfl.sync.bfly.b32 other, total, {distance}, 31, 0xffffffff; add.f32 total, total, other;"
        yield f"""vote.sync.all.pred same, same, 0xffffffff;
            mov.b32 lane, %laneid; setp.eq.and.s32 sends, lane, 0, same;
            mad.wide.u32 at, first, 4, {base}; @sends red.global.add.f32 [at], total;"""
        for place, value in zip(index, values, strict=True):
            yield f"""setp.neu.and.f32 sends, {value}, 0f00000000, !same; mad.wide.u32 at, {place}, 4, {base};
                @sends red.global.add.f32 [at], {value};"""

    asm(send, ref, index, values)
