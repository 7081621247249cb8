"""Reads how a kernel is launched from the LLVM IR of the host function that Mosaic has made for it.

That function has no branch. It loads words from its last argument, makes the descriptors on its stack, and
hands the grid and the parameters to Mosaic's runtime. It is run here on the words' numbers, and raises at
anything else.
"""

import dataclasses
import re
from typing import Any, NamedTuple

from jaxflash._aot.binary import Binary, Descriptor

_LAUNCHES = "mosaic_gpu_launch_kernel", "mosaic_gpu_build_kernel_spec"  # In JAX 0.11, and in 0.12.
_DESCRIPTOR_BYTES = 128
_TYPES = re.compile(r"\{[^}]*\}|\[\d+ x \w+\]|align \d+")
_OPERANDS = re.compile(r"%\d+|-?\b\d+\b|undef|poison")


@dataclasses.dataclass(frozen=True)
class _Word:
    number: int


class _Pointer(NamedTuple):
    """Into a stack allocation, or into the words if `memory` is None. `at` counts as its user's type does."""

    memory: dict[int, Any] | None
    at: int = 0

    def load(self) -> Any:
        return _Word(self.at) if self.memory is None else self.memory[self.at]

    def entries(self) -> list[Any]:
        assert self.memory is not None and not self.at
        return [self.memory[i] for i in range(len(self.memory))]


def read(llvm_ir: str, cubin: bytes) -> Binary:
    (function,) = re.finditer(
        r"^define \w+ @(?!_mlir)(\w+)\([^)]*(%\d+)\) \{\n(.*?)^\}", llvm_ir, re.M | re.S
    )
    name, words, body = function.groups()
    values: dict[str, Any] = {words: _Pointer(None), "undef": {}, "poison": {}}
    descriptors: list[Descriptor] = []
    for line in body.splitlines():
        result, _, instruction = line.strip().rpartition(" = ")
        operation, rest = instruction.split(" ", 1)
        operands: list[Any] = [
            int(x) if x.lstrip("-").isdigit() else values.get(x)
            for x in _OPERANDS.findall(_TYPES.sub("", rest))
        ]
        if operation != "call":
            values[result] = _run(operation, *operands)
        elif "@mosaic_gpu_init_tma_desc(" in rest:
            descriptors.append(_describe(len(descriptors), *operands))
        elif any(f"@{launch}(" in rest for launch in _LAUNCHES):
            return _launch(f"{name}_kernel", operands, descriptors, cubin)
        else:
            raise ValueError(f"Mosaic's host function has an unknown call: {line}")
    raise ValueError("Mosaic's host function launches nothing.")


def _run(operation: str, *operands: Any) -> Any:
    match operation, *operands:
        case "alloca", *_:
            return _Pointer({})
        case "getelementptr", _Pointer(memory, at), *zeros, int(step) if not any(zeros):
            return _Pointer(memory, at + step)
        case "load", _Pointer() as pointer:
            return pointer.load()
        case "store", value, _Pointer(dict(memory), at):
            memory[at] = value
            return None
        case "insertvalue", dict(aggregate), value, *place:
            return aggregate | {tuple(place): value}
        case "extractvalue", dict(aggregate), *place:
            return aggregate[tuple(place)]
        case ("ptrtoint" | "inttoptr" | "trunc", value) | ("add", value, 0) | ("mul", 0 as value, int()):
            return value
    raise ValueError(f"Mosaic's host function has an unknown instruction: {operation} {operands}")


def _describe(number: int, target: _Pointer, address: _Word, element_type: int, *rest: Any) -> Descriptor:
    _, sizes, strides, swizzle, box = rest
    assert target.memory is not None and target.at == number * _DESCRIPTOR_BYTES
    sizes, strides = ([word.number for word in x.entries()] for x in (sizes, strides))
    target.memory[target.at] = Descriptor(
        element_type, address.number, sizes, strides, swizzle, box.entries()
    )
    return target.memory[target.at]


def _launch(symbol: str, operands: list[Any], descriptors: list[Descriptor], cubin: bytes) -> Binary:
    _, _, *other_axes, threads, block_y, block_z, smem_bytes, overlaps = operands[:12]
    assert other_axes == [1, 1, 0, 0, 0] and block_y == block_z == 1, "a launch has one axis, and no cluster"
    parameters = [pointer.load() for pointer in operands[13].entries()]
    at = parameters.index(descriptors[0]) if descriptors else 0
    words = [word.number for word in parameters[:at] + parameters[at + bool(descriptors) :]]
    return Binary(symbol, threads, smem_bytes, descriptors, words, cubin, at, bool(overlaps))
