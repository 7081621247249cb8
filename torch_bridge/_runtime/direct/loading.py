"""Loads a binary into a GPU, and lays out the parameters of its launches."""

import ctypes
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxflash._aot.binary import Binary, Descriptor
from torch_bridge._runtime import driver
from torch_bridge._runtime.driver import Gpu

_DESCRIPTOR_BYTES = 128  # It is aligned to as many.
# From Mosaic's number of an element type to its `CUtensorMapDataType` and its bytes.
_ELEMENTS = {1: (0, 1), 2: (1, 2), 3: (2, 4), 5: (6, 2), 6: (7, 4), 7: (9, 2)}
_SWIZZLES = {16: 0, 32: 1, 64: 2, 128: 3}


class Ready(NamedTuple):
    """A launch that lacks only its stream. The driver copies the parameters, so it can serve many times.

    Attributes:
        head: the arguments of `cuLaunchKernel` before the stream.
        pointers: the address of an array that points to each parameter. All of that lies in `memory`.
    """

    head: tuple[Any, ...]
    pointers: int
    memory: Any
    symbol: str


class Function:
    """A kernel in a GPU's primary context, where it also serves green contexts."""

    def __init__(self, gpu: Gpu, binary: Binary) -> None:
        with driver.context_kept(), driver.despite_capture():
            driver.call("cuCtxSetCurrent", gpu.primary_context)
            module = driver.call("cuModuleLoadData", binary.cubin)
            self._handle = driver.call("cuModuleGetFunction", module, binary.symbol.encode())
            limit = driver.bindings().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            driver.call("cuFuncSetAttribute", self._handle, limit, binary.smem_bytes)
        self._binary, self._encoders = binary, [*map(_Encoder, binary.descriptors)]
        self._parameters = _picker(binary.parameters)
        # The memory of a launch holds its descriptors, its other parameters, and the pointers.
        self._first = _DESCRIPTOR_BYTES * len(binary.descriptors)
        self._table = self._first + 8 * len(binary.parameters)
        self._tail = struct.Struct(f"{2 * len(binary.parameters) + bool(binary.descriptors)}q")
        self._memory = ctypes.c_char * (_DESCRIPTOR_BYTES + self._table + self._tail.size)

    def ready(self, ctas: int, words: Sequence[int]) -> Ready:
        """`words` are the addresses of the launch's arrays, and then its integers."""
        binary, memory = self._binary, self._memory()
        base = (address := ctypes.addressof(memory)) + -address % _DESCRIPTOR_BYTES
        for i, encoder in enumerate(self._encoders):
            if status := encoder.write(base + _DESCRIPTOR_BYTES * i, words):
                raise driver.error(f"A TMA descriptor for the kernel {binary.symbol}", status)
        first, table = base + self._first, base + self._table
        values, descriptors = self._parameters(words), [base] if self._encoders else []
        pointers, at = range(first, table, 8), binary.descriptors_at
        self._tail.pack_into(memory, first - address, *values, *pointers[:at], *descriptors, *pointers[at:])
        head = self._handle, ctas, 1, 1, binary.threads, 1, 1, binary.smem_bytes
        return Ready(head, table, memory, binary.symbol)


def _picker(numbers: Sequence[int]) -> Callable[[Sequence[int]], Sequence[int]]:
    return operator.itemgetter(*numbers) if len(numbers) > 1 else lambda words: [words[i] for i in numbers]


class _Encoder:
    """The driver counts axes from the innermost, and takes the strides of the others in bytes."""

    def __init__(self, descriptor: Descriptor) -> None:
        (self._type, self._itemsize), self._rank = _ELEMENTS[descriptor.element_type], len(descriptor.box)
        self._address, self._sizes = descriptor.address, _picker(descriptor.sizes[::-1])
        self._strides = _picker(descriptor.strides[-2::-1] + descriptor.strides[-1:])  # The last is not read.
        self._pack, self._encode = (
            struct.Struct(f"{self._rank}Q").pack,
            driver.library().cuTensorMapEncodeTiled,
        )
        box, steps = (struct.pack(f"{self._rank}I", *x) for x in (descriptor.box[::-1], [1] * self._rank))
        # There is no interleaving and no L2 promotion, and what lies out of bounds reads as 0.
        self._rest = box, steps, 0, _SWIZZLES[descriptor.swizzle], 0, 0

    def write(self, target: int, words: Sequence[int]) -> int:
        """Returns the `CUresult`."""
        sizes, strides = self._pack(*self._sizes(words)), [n * self._itemsize for n in self._strides(words)]
        address, head = (
            ctypes.c_void_p(words[self._address]),
            (ctypes.c_void_p(target), self._type, self._rank),
        )
        return self._encode(*head, address, sizes, self._pack(*strides), *self._rest)
