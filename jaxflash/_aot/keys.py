"""The name of a kernel in the cache: a hash of its launch record, the sources, the versions and the chip.

The lowered module would not do, since lowering takes seconds, and gives other bytes each time.
"""

import functools
import hashlib
import importlib.metadata
import types
from pathlib import Path

import jax
import jaxlib

from jaxflash._base import private_jax

_ARCHITECTURE = "sm_90a"
_ASSEMBLERS = "nvidia-nvjitlink", "nvidia-nvjitlink-cu12", "nvidia-cuda-nvcc", "nvidia-cuda-nvcc-cu12"
_PACKAGE = Path(__file__).parents[1]


def key_of(kernel: object) -> str:
    return hashlib.sha256(installation() + _fingerprint(kernel, {})).hexdigest()


@functools.cache
def installation() -> bytes:
    """A hash of all that machine code depends on, but for the kernel's own record."""
    versions: tuple[str, ...] = (
        _ARCHITECTURE,
        jax.__version__,
        jaxlib.__version__,
        private_jax.cuda_plugin().__name__,
    )
    versions += tuple(x.version for name in _ASSEMBLERS for x in importlib.metadata.distributions(name=name))
    sources = sorted((str(x.relative_to(_PACKAGE)), x.read_bytes()) for x in _PACKAGE.rglob("*.py"))
    return _fingerprint((versions, sources), {})


def _fingerprint(x: object, seen: dict[int, tuple[object, bytes]]) -> bytes:
    """A hash of what pickle would write. Pickle's own bytes depend on which equal objects are identical."""
    if id(x) not in seen:
        if isinstance(x, bytes):
            content = x
        elif x is None or type(x) in (bool, int, float, str):
            content = repr(x).encode()
        elif isinstance(x, type | types.FunctionType | types.BuiltinFunctionType):
            content = f"{x.__module__}.{x.__qualname__}".encode()
        elif isinstance(x, set | frozenset):
            content = b"".join(sorted(_fingerprint(entry, seen) for entry in x))
        elif isinstance(x, tuple | list | dict):
            content = b"".join(
                _fingerprint(entry, seen) for entry in (x.items() if isinstance(x, dict) else x)
            )
        else:
            content = _fingerprint(x.__reduce_ex__(4), seen)
        seen[id(x)] = x, hashlib.sha256(type(x).__name__.encode() + b":" + content).digest()
    return seen[id(x)][1]
