"""The kernels compile for an H100 with the `cuda12` extra.

`make test-cuda12` runs this file in an environment of its own. Its name keeps it out of the other runs.
"""

import ctypes
import functools
import importlib.metadata
import os
import subprocess

import jax
import jax.numpy as jnp
import pytest

import jaxflash
from tests.support import offline


def like(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def both_passes(backend, q, k, v):
    out, pullback = jax.vjp(functools.partial(jaxflash.attention, causal=True, backend=backend), q, k, v)
    return out, pullback(out)


@pytest.fixture(autouse=True)
def ptxas_of_the_extra(monkeypatch):
    """Without a GPU to compile for, XLA would prefer that of a toolkit on the machine."""
    monkeypatch.setenv("PATH", str(offline.tool("ptxas").parent), prepend=os.pathsep)


@pytest.fixture
def mosaic_kernels(clean_kernels):
    """Compiles a function, and checks and returns its kernels."""

    def compile(function, *arguments):
        offline.compile_for_h100(function, *arguments)
        kernels = clean_kernels()
        print(*kernels, sep="\n")
        return kernels

    return compile


def test_the_toolchain_is_that_of_cuda_12():
    installed = {x.name.replace("_", "-") for x in importlib.metadata.distributions()}
    assert {"jax-cuda12-plugin", "jax-cuda13-plugin"} & installed == {"jax-cuda12-plugin"}
    assert "release 12." in subprocess.check_output(["ptxas", "--version"], text=True)


def test_the_plugin_has_the_entry_point_of_direct_launch():
    plugin = importlib.import_module("jax_plugins.xla_cuda12")
    assert hasattr(ctypes.CDLL(plugin._get_library_path()), "MosaicGpuCompile")


@pytest.mark.parametrize(("dim", "length"), [(64, 512), (64, 8192), (128, 512), (128, 8192), (256, 4096)])
def test_hopper_forward_and_backward(dim, length, mosaic_kernels):
    q, kv = like(2, length, 16, dim), like(2, length, 8, dim)
    kernels = mosaic_kernels(functools.partial(both_passes, "hopper"), q, kv, kv)
    assert sum("HGMMA" in kernel.sass for kernel in kernels) in (2, 3)


@pytest.mark.parametrize(("queries", "dtype"), [(1, "bfloat16"), (512, "bfloat16"), (1, "float8_e4m3fn")])
def test_hopper_paged(queries, dtype, mosaic_kernels):
    descales = {"k_descale": 1.0, "v_descale": 1.0} if dtype != "bfloat16" else {}
    attend = functools.partial(jaxflash.paged_attention, causal=True, backend="hopper", **descales)
    pages, places = (
        like(4096, 16, 8, 128, dtype=dtype),
        [like(64, 256, dtype="int32"), like(64, dtype="int32")],
    )
    kernels = mosaic_kernels(attend, like(64, queries, 32, 128), pages, pages, *places)
    assert sum("HGMMA" in kernel.sass for kernel in kernels) == 1


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_ampere_forward_and_backward(dtype, mosaic_kernels):
    kernels = mosaic_kernels(
        functools.partial(both_passes, "ampere"), *[like(2, 1024, 8, 64, dtype=dtype)] * 3
    )
    assert sum("mma.sync" in kernel.ptx for kernel in kernels) in (2, 3)


def test_portable_forward_and_backward():
    program = offline.compile_for_h100(
        functools.partial(both_passes, "portable"), *[like(2, 1024, 8, 64)] * 3
    )
    assert "triton" in program.as_text()
