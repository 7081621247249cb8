"""What the other tests leave of the Ampere kernels: float32, wide heads, and the tiles of smaller chips.

A GPU with more shared memory runs the very kernels of one with less, if it is told that it has no more.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxflash
from jaxflash._kernels.devices import Target, current_target
from tests.kernels.sets import test_wide
from tests.kernels.test_centring import assert_dq_accurate, with_means
from tests.support import caches, problems, selections
from tests.support.accuracy import FP8
from tests.support.caches import paged
from tests.support.cases import OFFSETS, learning
from tests.support.problems import dense, dropout, in_fp8, latent, normal, packed, patchy_mask, slopes

pytestmark = pytest.mark.gpu
F32, D128 = {"dtype": np.float32}, (128, 128)


@pytest.fixture
def shared_memory(kilobytes, monkeypatch):
    if kilobytes > current_target().shared_kilobytes:
        pytest.skip(f"needs a GPU with {kilobytes} KB of shared memory")
    monkeypatch.setattr(Target, "shared_kilobytes", kilobytes)
    jax.clear_caches()
    yield
    jax.clear_caches()


def check(problem):
    options = problem.options
    (caches if "page_table" in options else selections if "block_indices" in options else problems).check(
        problem, "ampere"
    )


def on(*sizes, **cases):
    """Each case with each size of shared memory."""
    return [pytest.param(case, n, id=f"{name}-{n}") for name, case in cases.items() for n in sizes]


LATENT = {"heads": (16, 1), "dims": (576, 512), "layout": "latent", "causal": True}
CASES = [
    *on(
        99,
        163,
        d128=lambda: dense(300, 333, heads=(4, 2), dims=D128, causal=True, kv_starts=[7]),
        d256=lambda: packed(*OFFSETS, dims=(256, 256), dtype=jnp.float16),
        prefill=lambda: paged([900, 0, 300], [200, 1, 130], heads=(4, 2), dims=(128, 128), causal=True),
        decode=lambda: paged([1500, 0, 77], 2, heads=(8, 2), dims=D128, causal=True),
    ),
    *on(
        99,
        227,
        f32_d64=lambda: dense(333, 2100, heads=(4, 2), **F32),
        f32_d128=lambda: packed(*OFFSETS, heads=(2, 1), dims=D128, causal=True, **F32),
        f32_d96=lambda: dense(150, 200, dims=(96, 40), window=(70, 3), **F32),
        f32_deterministic=lambda: dense(333, dims=D128, deterministic=True, **F32),
        f32_d256=lambda: dense(150, 200, dims=(256, 200), **F32),
        latent_decode=lambda: paged([700, 0, 65], page_size=7, fp8=True, **LATENT),
        **{f"wide_{name}": case for name, case in test_wide.DENSE.items()},
    ),
    *on(
        99,
        d64=lambda: dense(300, dims=(40, 56), window=(100, 20), **learning(alibi_slopes=slopes(1))),
        f32_d512=lambda: dataclasses.replace(
            dense(70, 130, dims=(512, 512), mask=patchy_mask(70, 130), **F32), d_out=None
        ),
        f32_options=lambda: dense(
            150,
            333,
            softcap=3.0,
            lse_gradient=True,
            **dropout(0.2),
            **learning(bias=normal(150, 333), sinks=normal(1)),
            **F32,
        ),
        f32_latent_decode=lambda: paged([200, 33], **LATENT, **F32),
        f32_odd_dims=lambda: paged(
            [200, 33], [1, 9], page_size=5, heads=(4, 2), dims=(7, 3), causal=True, **F32
        ),
        f32_selection=lambda: selections.packed([0, 37, 90], heads=(3, 1), dims=(24, 8), causal=True, **F32),
        odd_dims=lambda: paged([600, 33], 2, dims=(21, 13), layout="latent"),
        odd_dims_fp8=lambda: paged([600, 33], 20, dims=(24, 12), fp8=True, dtype=jnp.float16),
        wide_fp8=lambda: in_fp8(dense(70, 130, dims=(512, 320), causal=True)),
        tokens=lambda: latent(
            selections.dense(
                40,
                260,
                heads=(20, 1),
                dims=(576, 512),
                block_size=1,
                choices=70,
                assume_unique=True,
                causal=True,
            )
        ),
        **{f"wide_{name}": case for name, case in test_wide.PAGED.items()},
    ),
    *on(
        227,
        f32_d512=lambda: dense(70, 130, heads=(2, 1), dims=(512, 512), causal=True, **F32),
        narrow_values=lambda: dense(203, 150, dims=(96, 32)),
        d192=lambda: dense(203, 150, dims=(192, 200), causal=True),
    ),
]


@pytest.mark.parametrize(("case", "kilobytes"), CASES)
def test_tiles(case, shared_memory):
    check(case())


def test_float32_keys_with_a_common_mean():
    assert_dq_accurate(with_means(dense(256, heads=(2, 2), causal=True, **F32)), "ampere")


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_every_value_of_fp8_is_widened_exactly(dtype):
    values = np.arange(256, dtype=np.uint8).view(FP8).reshape(1, 1, 1, 256)
    q, k = np.zeros((1, 1, 1, 16), dtype), np.zeros((1, 1, 1, 16), FP8)
    out = jaxflash.paged_attention(q, k, values, None, [1], k_descale=1.0, v_descale=1.0, backend="ampere")
    np.testing.assert_array_equal(np.asarray(out, np.float32), values.astype(np.float32))
