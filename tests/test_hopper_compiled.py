"""The Hopper kernels, compiled for an H100 whether or not there is one, and read as machine code."""

import ctypes
import re

import jax
import jax.numpy as jnp
import pytest

import jaxflash
from jaxflash.kernels.hopper import tuning
from jaxflash.spec import Extras, Spec
from tests import offline

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU runs these kernels instead")
SPILL_BUDGET = 128  # Bytes. The producer has 24 registers, and may spill a few between tiles.
CALLS = [  # The head dims, the length, the group, and whether it is packed.
    (64, 64, 512, 1, False),
    (64, 64, 8192, 1, False),
    (96, 96, 4096, 2, False),
    (128, 128, 512, 4, True),
    (128, 128, 2048, 1, False),
    (128, 128, 8192, 4, True),
    (64, 128, 8192, 1, False),
    (192, 128, 4096, 1, False),
    (256, 256, 4096, 2, True),
]


def arrays(dim, v_dim, length, group, packed):
    rows = (4 * length,) if packed else (4, length)
    shapes = [(8 * group, dim), (8, dim), (8, v_dim), (8 * group, v_dim)]
    tensors = [jax.ShapeDtypeStruct((*rows, *shape), jnp.bfloat16) for shape in shapes]
    return *tensors, jax.ShapeDtypeStruct((5,), jnp.int32) if packed else None


def forward_and_backward(q, k, v, d_out, offsets):
    def attend(*qkv):
        if offsets is None:
            return jaxflash.attention(*qkv, causal=True, backend="hopper")
        return jaxflash.varlen_attention(*qkv, offsets, causal=True, backend="hopper")

    out, pullback = jax.vjp(attend, q, k, v)
    return out, pullback(d_out)


@pytest.mark.parametrize("call", CALLS, ids=str)
def test_kernels_compile_cleanly_with_nothing_between_them(call, capfd, monkeypatch):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTX", "1")
    program = offline.compile_for_h100(forward_and_backward, *arrays(*call))
    ctypes.CDLL(None).fflush(None)
    kernels = offline.kernels_in(capfd.readouterr().out)

    assert sum("HGMMA" in kernel.sass for kernel in kernels) in (2, 3)
    for kernel in kernels:
        assert kernel.complaints == [], kernel.name
        assert kernel.spilled_bytes <= SPILL_BUDGET, kernel.name
    operations = re.findall(r"^ +\S+ (?:\S+ )?= .*? ([a-z-]+)\(", program.as_text().split("ENTRY")[1], re.M)
    assert "custom-call" in operations
    assert set(operations) <= {"parameter", "bitcast", "custom-call", "get-tuple-element", "tuple"}


@pytest.mark.parametrize("table", ["FORWARD", "SINGLE_PASS", "QUERY_PASS", "KEY_PASS"])
def test_those_calls_reach_every_row(table):
    rows, spec = getattr(tuning, table), Spec(out_dtype=jnp.bfloat16, scale=1.0, causal=True)

    def tiles(rows, dim, v_dim, length, *_):
        k, v = (jax.ShapeDtypeStruct((1, length, 1, x), jnp.bfloat16) for x in (dim, v_dim))
        return tuning.look_up(rows, spec, k, v, Extras())

    calls = [
        call
        for call in CALLS
        if "_PASS" not in table or (table == "SINGLE_PASS") == bool(tiles(tuning.SINGLE_PASS, *call))
    ]
    assert {tiles(rows, *call) for call in calls} == {row.tiles for row in rows} - {None}
