"""Takes a kernel's cubin out of the serialised XLA executable that holds it, to which JAX gives no access.

So direct launch runs the very code that XLA would, by whichever assembler Mosaic has chosen. The executable
is a Riegeli file with another among its records. Records are plain, or compressed by Snappy.
"""

import io
import re
import struct
from collections.abc import Iterator

_SIGNATURE = b"\x83\xafp\xd1\r\x88J?"  # A Riegeli file begins so.
_BLOCK_BYTES, _BLOCK_HEADER_BYTES = 1 << 16, 24
_CHUNK_HEADER = struct.Struct("<8xQ8xc15x")  # The size of the chunk's data, and its type.
_CUBIN = re.compile(rb"\x7fELF\x02\x01.{12}\xbe\x00", re.S)  # An ELF header that names the machine EM_CUDA.
_ELF_TABLES = struct.Struct("<32xQQ6xHHHH")


def cubin_in(executable: bytes) -> bytes:
    content = executable
    while (start := content.find(_SIGNATURE)) >= 0:
        content = b"".join(_records(content[start:]))
    (found,) = _CUBIN.finditer(content)
    segments, sections, segment_bytes, segment_count, section_bytes, section_count = _ELF_TABLES.unpack_from(
        content, found.start()
    )
    size = max(segments + segment_bytes * segment_count, sections + section_bytes * section_count)
    declared = (_varint(io.BytesIO(content[found.start() - n :])) for n in (2, 3, 4))
    assert size in declared, "the cubin is not one whole field of a protocol buffer"
    return content[found.start() :][:size]


def _records(file: bytes) -> Iterator[bytes]:
    """Those of each chunk, joined. Whatever follows the file is ignored."""
    blocks = (file[at + _BLOCK_HEADER_BYTES : at + _BLOCK_BYTES] for at in range(0, len(file), _BLOCK_BYTES))
    stream = io.BytesIO(b"".join(blocks))
    while len(header := stream.read(_CHUNK_HEADER.size)) == _CHUNK_HEADER.size:
        size, kind = _CHUNK_HEADER.unpack(header)
        if size > len(file):
            return
        chunk = io.BytesIO(stream.read(size))
        if kind == b"r":
            compression = chunk.read(1)
            assert compression in (b"\0", b"s"), "the records have an unknown compression"
            chunk.read(_varint(chunk))  # The size of each record.
            yield _decompressed(chunk) if compression == b"s" else chunk.read()


def _varint(stream: io.BytesIO) -> int:
    (byte,) = stream.read(1)
    return byte if byte < 128 else byte - 128 + 128 * _varint(stream)


def _decompressed(stream: io.BytesIO) -> bytes:
    """Snappy's elements are literals, and copies from a distance back. The low bits of a tag tell which."""
    _, size, result = _varint(stream), _varint(stream), bytearray()  # Both formats state the size.

    def number(count: int) -> int:
        return int.from_bytes(stream.read(count), "little")

    while tag := stream.read(1):
        high, kind = divmod(tag[0], 4)
        if kind == 0:
            result += stream.read(1 + (high if high < 60 else number(high - 59)))
            continue
        length = 4 + high % 8 if kind == 1 else 1 + high
        distance = high // 8 * 256 + number(1) if kind == 1 else number(2 * kind - 2)
        first = len(result) - distance
        result += (result[first : first + length] * -(-length // distance))[:length]  # It may overlap itself.
    assert len(result) == size
    return bytes(result)
