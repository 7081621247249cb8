"""A compiled kernel, with all that a launch of it has to know.

A launch has a list of 64-bit *words*: the addresses of its arrays, and then its integers.
"""

import json
from typing import NamedTuple


class Descriptor(NamedTuple):
    """A TMA descriptor that the host makes for each launch. Axes go from the outermost to the innermost.

    Attributes:
        element_type: by Mosaic's numbering.
        address, sizes, strides: the numbers of the words that hold these. Strides count elements.
        swizzle: in bytes, where 16 means none.
    """

    element_type: int
    address: int
    sizes: list[int]
    strides: list[int]
    swizzle: int
    box: list[int]


class Binary(NamedTuple):
    """One of the kernel's parameters is the array of its descriptors, if it has any.

    Attributes:
        parameters: the numbers of the words that are the other parameters.
        descriptors_at: how many of those come before the descriptors.
        overlaps: whether it is for programmatic dependent launch.
    """

    symbol: str
    threads: int
    smem_bytes: int
    descriptors: list[Descriptor]
    parameters: list[int]
    cubin: bytes
    descriptors_at: int = 0
    overlaps: bool = False

    def encode(self) -> bytes:
        """A line of JSON, and then the cubin."""
        return json.dumps([*self[:5], *self[6:]]).encode() + b"\n" + self.cubin

    @staticmethod
    def decode(encoded: bytes) -> "Binary":
        line, _, cubin = encoded.partition(b"\n")
        symbol, threads, smem_bytes, descriptors, parameters, *rest = json.loads(line)
        descriptors = [*map(Descriptor._make, descriptors)]
        return Binary(symbol, threads, smem_bytes, descriptors, parameters, cubin, *rest)
