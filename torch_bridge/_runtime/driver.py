"""The few calls that the bridge makes to the CUDA driver."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def call(name: str, *arguments: object) -> None:
    if status := getattr(library(), name)(*arguments):
        raise error(name, status)


def error(action: str, status: int) -> RuntimeError:
    """Describes a `CUresult` other than success."""
    name, meaning = ctypes.c_char_p(), ctypes.c_char_p()
    library().cuGetErrorName(status, ctypes.byref(name))
    library().cuGetErrorString(status, ctypes.byref(meaning))
    words = b": ".join(x.value or b"unknown" for x in (name, meaning)).decode()
    return RuntimeError(f"{action} failed with CUDA error {status}, {words}.")


@contextlib.contextmanager
def context_kept() -> Iterator[None]:
    """Puts the thread's CUDA context back, such as a green one. XLA and `cudaSetDevice` both replace it."""
    context = ctypes.c_void_p()
    library().cuCtxGetCurrent(ctypes.byref(context))
    try:
        yield
    finally:
        if context:
            call("cuCtxSetCurrent", context)
