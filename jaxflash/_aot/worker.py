"""A process of `workers`. It reads pickled `Request`s from its input, and answers each with one line.

It stores each binary itself, so that a kernel is not lost if the program ends while that compiles.
"""

import base64
import gc
import os
import pickle
import sys
import traceback

from jaxflash._aot import compiler, disk_cache, keys
from jaxflash._aot.binary import Binary
from jaxflash._aot.workers import ANSWER, Request


def _binary(request: Request) -> Binary:
    if request.installation != keys.installation():
        raise RuntimeError("jaxflash, JAX or CUDA has changed since this program started. Start it again.")
    if request.cache and (stored := disk_cache.read(request.cache, request.key)):  # By another rank.
        return stored
    binary = compiler.build(pickle.loads(request.kernel))
    if request.cache:
        disk_cache.write(request.cache, request.key, binary)
    return binary


def main() -> None:
    gc.set_threshold(200_000)  # Tracing makes millions of objects, and few cycles.
    compiler.absent_device("9.0")  # Loads XLA's compiler while the first request is still to come.
    requests = open(0, "rb")  # noqa: SIM115
    while requests.peek(1):
        try:
            encoded = _binary(pickle.load(requests)).encode()
        except Exception:
            traceback.print_exc()
            encoded = b""
        sys.stdout.buffer.write(b"\n" + ANSWER + base64.b64encode(encoded) + b"\n")
        sys.stdout.buffer.flush()
    os._exit(0)  # JAX takes a second to shut down.


if __name__ == "__main__":
    main()
