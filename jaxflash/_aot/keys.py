"""The name of a kernel in the cache: a hash of its launch record, the sources, the versions and the chip.

The lowered module would not do, since lowering takes seconds, and gives other bytes each time.
"""

import functools
import hashlib
import importlib.metadata

from jaxflash._base import private_jax
from jaxflash._base.fingerprint import fingerprint, of_sources

_ASSEMBLERS = "nvidia-nvjitlink", "nvidia-nvjitlink-cu12", "nvidia-cuda-nvcc", "nvidia-cuda-nvcc-cu12"


def key_of(kernel: object) -> str:
    return hashlib.sha256(installation() + fingerprint(kernel)).hexdigest()


@functools.cache
def installation() -> bytes:
    """A hash of all that machine code depends on, but for the kernel's own record, which names its chip."""
    assemblers = [x.version for name in _ASSEMBLERS for x in importlib.metadata.distributions(name=name)]
    return fingerprint((private_jax.cuda_plugin().__name__, assemblers, of_sources()))
