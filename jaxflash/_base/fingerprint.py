"""Hashes that are the same in every process, for the keys of compiled code."""

import functools
import hashlib
import types
from pathlib import Path

import jax
import jaxlib

_PACKAGE = Path(__file__).parents[1]


@functools.cache
def of_sources() -> bytes:
    """Of all that decides how a call is lowered: jaxflash's own files, and the version of JAX."""
    sources = sorted((str(x.relative_to(_PACKAGE)), x.read_bytes()) for x in _PACKAGE.rglob("*.py"))
    return fingerprint((jax.__version__, jaxlib.__version__, sources))


def fingerprint(x: object) -> bytes:
    """A hash of what pickle would write. Pickle's own bytes depend on which equal objects are identical."""
    return _fingerprint(x, {})


def _fingerprint(x: object, seen: dict[int, tuple[object, bytes]]) -> bytes:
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
