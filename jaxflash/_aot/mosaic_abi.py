"""Lowers a Pallas kernel to a module that runs without XLA, through JAX's private interfaces.

Mosaic lowers a kernel to a module with a host function, which takes an array of addresses, builds the TMA
descriptors and launches. We append 64-bit integers to that array, and edit the module to take its sizes from
them.
"""

import contextlib
import functools
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.experimental.mosaic.gpu import launch_context
from jax.interpreters import mlir
from jaxlib.mlir import ir

from jaxflash._kernels.mosaic.ptx.dynamic_ref import PLACEHOLDER

_PREFIX = "stable_mosaic_gpu."  # Of each operation in a serialised module.


def lower(function: Callable[[], Sequence[jax.Array]]) -> bytes:
    """The module of a function that is one kernel, all of whose arrays are its results."""
    module: Any = jax.jit(function).trace().lower(lowering_platforms=("cuda",)).compiler_ir()
    (call,) = _operations(module, "stablehlo.custom_call")
    assert not len(call.operands), "the kernel has operands"
    with module.context:
        return ir.StringAttr(ir.DictAttr(call.attributes["mhlo.backend_config"])["module"]).value_bytes


def with_arguments(code: bytes, arrays: int, layouts: Mapping[int, Sequence[int]], grid: int | None) -> bytes:
    """Has a module read the integers that follow the addresses of its arrays.

    Args:
        layouts: for an array's number, the numbers of the integers that are its sizes and then its strides.
        grid: the number of the integer that counts the CTAs.
    """
    with _parsed(code) as module:
        i64 = ir.IntegerType.get_signless(64)
        (launch,) = _operations(module, _PREFIX + "gpu.launch")
        host = launch.parent.regions[0].blocks[0]

        def emit(name: str, kind: ir.Type, operand: ir.Value, **attributes: Any) -> ir.Value:
            return ir.Operation.create(_PREFIX + name, [kind], [operand], attributes).result

        first = ir.InsertionPoint(host.operations[0])

        @functools.cache
        def integer(number: int, as_index: bool = False) -> ir.Value:
            with first:
                if as_index:
                    return emit("arith.index_cast", ir.IndexType.get(), integer(number))
                slot = {"rawConstantIndices": ir.DenseI32ArrayAttr.get([arrays + number])}
                table = host.arguments[1]
                at = emit("llvm.getelementptr", table.type, table, elem_type=ir.TypeAttr.get(i64), **slot)
                return emit("llvm.load", i64, at, ordering=ir.IntegerAttr.get(i64, 0))

        for cast in _operations(launch, _PREFIX + "builtin.unrealized_conversion_cast"):
            if PLACEHOLDER in cast.attributes:
                cast.result.replace_all_uses_with(integer(cast.attributes[PLACEHOLDER].value))
                cast.erase()
        described = [x for x in host.operations if x.name == _PREFIX + "memref.extract_strided_metadata"]
        assert len(described) == len(_operations(module, _PREFIX + "func.call")), "unknown host code"
        for metadata in described:
            array, axes = _source_of(metadata.operands[0])
            numbers = [layouts[array][half + axis] for half in (0, len(layouts[array]) // 2) for axis in axes]
            for result, number in zip(metadata.results[2:], numbers, strict=True):
                result.replace_all_uses_with(integer(number, as_index=True))
        if grid is not None:
            launch.operands[1] = integer(grid, as_index=True)  # The first is the stream.
        return _bytecode(module)


@contextlib.contextmanager
def _parsed(code: bytes) -> Iterator[ir.Module]:
    context = mlir.make_ir_context()
    context.allow_unregistered_dialects = True
    with context, ir.Location.unknown():
        yield ir.Module.parse(code)


def _bytecode(module: ir.Module) -> bytes:
    module.operation.write_bytecode(buffer := io.BytesIO(), desired_version=0)
    return buffer.getvalue()


def _source_of(view: Any) -> tuple[int, list[int]]:
    """The number of the array that a descriptor is made from, and the order in which it takes the axes."""
    array = view
    while launch_context.KERNEL_ARG_ID_ATTR not in array.owner.attributes:
        array = array.owner.operands[0]
    original, seen = (
        [*zip(x.type.shape, x.type.get_strides_and_offset()[0], strict=True)] for x in (array, view)
    )
    assert sorted(x for x in original if x[0] > 1) == sorted(x for x in seen if x[0] > 1), "axes have changed"
    return array.owner.attributes[launch_context.KERNEL_ARG_ID_ATTR].value, [*map(original.index, seen)]


def _operations(root: Any, name: str) -> list[Any]:
    found = []

    def visit(operation: ir.Operation) -> ir.WalkResult:
        if operation.name == name:
            found.append(operation)
        return ir.WalkResult.ADVANCE

    root.operation.walk(visit)
    return found
