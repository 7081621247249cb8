"""Loads a binary into a GPU, and lays out the parameters of its launches."""

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

from jaxflash._aot.binary import Binary, Descriptor
from torch_bridge._runtime import driver
from torch_bridge._runtime.driver import Gpu

_DESCRIPTOR_BYTES = 128  # It is aligned to as many.
# From Mosaic's number of an element type to its `CUtensorMapDataType` and its bytes.
_ELEMENTS = {1: (0, 1), 2: (1, 2), 3: (2, 4), 5: (6, 2), 6: (7, 4), 7: (9, 2)}
_SWIZZLES = {16: 0, 32: 1, 64: 2, 128: 3}


class Function:
    """A kernel in a GPU's primary context, where it also serves green contexts."""

    def __init__(self, gpu: Gpu, binary: Binary) -> None:
        with driver.context_kept(), driver.despite_capture():
            driver.call("cuCtxSetCurrent", gpu.primary_context)
            module = driver.call("cuModuleLoadData", binary.cubin)
            self.handle = driver.call("cuModuleGetFunction", module, binary.symbol.encode())
            limit = driver.bindings().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            driver.call("cuFuncSetAttribute", self.handle, limit, binary.smem_bytes)
        self.binary, self.encoders = binary, [*map(_Encoder, binary.descriptors)]
        # The memory of a launch holds its descriptors, its words, and a pointer to each parameter.
        self.first_word = _DESCRIPTOR_BYTES * len(binary.descriptors)
        self.offsets = [self.first_word + 8 * number for number in binary.parameters]
        if binary.descriptors:
            self.offsets.insert(binary.descriptors_at, 0)

    def config(self, ctas: int) -> Any:
        """A `CUlaunchConfig` that lacks only its stream."""
        cuda, binary = driver.bindings(), self.binary
        config = cuda.CUlaunchConfig()
        config.gridDimX, config.blockDimX, config.sharedMemBytes = ctas, binary.threads, binary.smem_bytes
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        if binary.overlaps:
            attribute = cuda.CUlaunchAttribute()
            attribute.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [attribute], 1
        return config


class Prepared:
    """A launch whose parameters lie ready. The driver copies them, so it serves again with other addresses.

    Attributes:
        arguments: those of `cuLaunchKernelEx`, for the stream of the last `point_to`.
    """

    __slots__ = "_config", "_descriptors", "_first", "_memory", "_pack", "arguments", "symbol"

    def __init__(self, function: Function, ctas: int, arrays: int, integers: Sequence[int]) -> None:
        binary, words = function.binary, [0] * arrays + [*integers]
        layout = _words(len(words) + len(function.offsets))
        self._memory = (ctypes.c_char * (_DESCRIPTOR_BYTES + function.first_word + layout.size))()
        base = (address := ctypes.addressof(self._memory)) + -address % _DESCRIPTOR_BYTES
        self._first, self._pack = base - address + function.first_word, _words(arrays).pack_into
        layout.pack_into(self._memory, self._first, *words, *[base + n for n in function.offsets])
        self._descriptors = [
            x.bound(base + _DESCRIPTOR_BYTES * i, words) for i, x in enumerate(function.encoders)
        ]
        self._config, self.symbol = function.config(ctas), binary.symbol
        self.arguments = self._config, function.handle, address + self._first + 8 * len(words), 0

    def point_to(self, addresses: Sequence[int], stream: int) -> None:
        self._config.hStream = stream
        self._pack(self._memory, self._first, *addresses)
        for array, address, encode in self._descriptors:
            if address.value != addresses[array]:
                address.value = addresses[array]
                if status := encode():
                    address.value = None
                    raise driver.error(f"A TMA descriptor for the kernel {self.symbol}", status)


@functools.cache
def _words(count: int) -> struct.Struct:
    return struct.Struct(f"{count}q")


class _Encoder:
    """The driver counts axes from the innermost, and takes the strides of the others in bytes."""

    def __init__(self, descriptor: Descriptor) -> None:
        (element_type, self._itemsize), rank = _ELEMENTS[descriptor.element_type], len(descriptor.box)
        self._array, self._sizes, self._strides = (
            descriptor.address,
            descriptor.sizes[::-1],
            descriptor.strides[-2::-1],
        )
        self._encode, self._pack = driver.library().cuTensorMapEncodeTiled, _words(rank).pack
        box, steps = (struct.pack(f"{rank}I", *x) for x in (descriptor.box[::-1], [1] * rank))
        # There is no interleaving and no L2 promotion, and what lies out of bounds reads as 0.
        self._kind, self._rest = (element_type, rank), (box, steps, 0, _SWIZZLES[descriptor.swizzle], 0, 0)

    def bound(self, target: int, words: Sequence[int]) -> tuple[int, ctypes.c_void_p, Callable[[], int]]:
        """The number of its array, a variable for that one's address, and the call that writes it."""
        sizes = self._pack(*[words[i] for i in self._sizes])
        strides = self._pack(*[words[i] * self._itemsize for i in self._strides], 0)
        arguments = ctypes.c_void_p(target), *self._kind, (address := ctypes.c_void_p()), sizes, strides
        return self._array, address, functools.partial(self._encode, *arguments, *self._rest)
