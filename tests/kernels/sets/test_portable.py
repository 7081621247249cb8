"""What is particular to the portable kernels: their tiling, their two ways to reach memory, and Triton."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl

import jaxflash
from jaxflash._aot import compiler
from jaxflash._kernels import portable
from jaxflash._kernels.portable import forward_kernel, memory, tuning
from tests.support import caches
from tests.support.problems import (
    check,
    dense,
    documents,
    dropout,
    forward_and_backward,
    latent,
    normal,
    packed,
    run,
    slopes,
    split_arguments,
)
from tests.support.selections import choosing

needs_triton = pytest.mark.skipif(bool(portable.missing_lowering()), reason="this JAX has no Triton lowering")
without_gpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the other tests run this on the GPU")
INT_MIN, INT_MAX = -(2**31), 2**31 - 1


@pytest.fixture(params=["cpu", pytest.param("triton", marks=needs_triton)])
def tiny_tiles(request, monkeypatch):
    """Interprets the loads and stores of a CPU, or those of a GPU, in tiles of which an input has many.

    The CPU's own tiles are so large that most inputs of the other tests fit in one.
    """
    tiny = tuning.Tiles(32, 16) if request.param == "cpu" else tuning.Tiles(16, 32)
    monkeypatch.setattr(tuning, "CPU", tiny)
    monkeypatch.setattr(tuning, "GPU", {key: dict.fromkeys(row, tiny) for key, row in tuning.GPU.items()})
    monkeypatch.setattr(tuning, "SPLIT", dict.fromkeys(tuning.SPLIT, tiny))
    monkeypatch.setattr(tuning, "PROGRAMS", 1)
    monkeypatch.setattr(forward_kernel, "num_sms", lambda platform: 9)
    launches = []

    def interpreted_call(original, *arguments, **options):
        launches.append(options["name"])
        return original(*arguments, **options | {"interpret": True})

    def step(original, *arguments, interpret):
        return original(*arguments, interpret=request.param == "cpu")

    monkeypatch.setattr(pl, "pallas_call", functools.partial(interpreted_call, pl.pallas_call))
    for name in ("forward", "backward"):
        monkeypatch.setattr(portable, name, functools.partial(step, getattr(portable, name)))
    forward_and_backward.clear_cache()
    with jax.default_device(jax.devices("cpu")[0]):
        yield launches
    assert launches, "a cached program ran, with other tiles"


@pytest.fixture
def smallest_gpu(monkeypatch):
    """Makes `offline` compile for Ampere, with the 99 KB of shared memory of the smallest GPUs served."""
    pytest.importorskip("jax_plugins.xla_cuda13", reason="compiling needs JAX's CUDA plugin")
    monkeypatch.setattr("tests.support.offline.h100", lambda: compiler.absent_device("8.6"))


def coins(*shape):
    return np.random.default_rng(1).random(shape) < 0.7


# Groups of 3 heads, and dims that Triton must fill up.
SMALL = {"heads": (6, 2), "dims": (24, 8), "lse_gradient": True}
DENSE = dense(107, 131, batch=(2,), dtype=np.float32, **SMALL)
PACKED = packed([3, 3, 70, 71, 100], [0, 25, 110, 110, 125], tokens=(107, 131), **SMALL)
CASES = {
    "causal": DENSE.with_options(causal=True, q_offset=[-40, 7], mask=coins(2, 6, 107, 131)),
    "window": DENSE.with_options(window=(np.int32(70), 9), scale=np.float32(-0.3), mask=coins(6, 107, 1)),
    "padded": DENSE.with_options(
        q_lengths=[107, 50], kv_lengths=[97, 128], kv_starts=[97, 19], mask=coins(2, 1, 1, 131)
    ),
    "options": DENSE.with_options(
        kv_starts=[40, 3],
        segment_ids=(documents([(0, 70), (1, 37)]), documents([(0, 64), (1, 67)])),
        softcap=2.0,
        alibi_slopes=slopes(2, 6),
        sinks=normal(6),
        bias=normal(6, 107, 131),
        learn=("alibi_slopes", "sinks", "bias"),
        **dropout(0.2),
    ),
    "packed": PACKED.with_options(window=(50, None), kv_lengths=[9, 80, 0, 15], kv_starts=[0, 17, 0, 0]),
}


@pytest.mark.usefixtures("tiny_tiles")
@pytest.mark.parametrize("case", CASES)
def test_many_tiles_with_nan_in_all_padding(case):
    check(CASES[case], "portable")


@pytest.mark.usefixtures("tiny_tiles")
def test_wild_offsets_leave_no_row_unwritten():
    """The interpreter fills outputs with NaN first."""
    problem = PACKED.with_options(causal=True)
    check(problem, "portable")
    for cu_q, cu_k in [
        ([-9, 60, 20, 80, INT_MAX], [50, 10, 999, 0, 4]),
        ([90, 5, INT_MIN, 7, 3], [-1, -1, 70, 30, 100]),
    ]:
        results = run(problem.with_options(cu_seqlens_q=cu_q, cu_seqlens_k=cu_k), "portable")
        assert not any(np.isnan(x).any() for x in results.values())


as_on_a_gpu = pytest.mark.parametrize(
    "tiny_tiles", [pytest.param("triton", marks=needs_triton)], indirect=True
)


@as_on_a_gpu
def test_few_queries_and_many_keys_are_split(tiny_tiles):
    options = {"kv_starts": [0, 77], "q_lengths": [3, 2], "q_offset": [1097, 900], "sinks": normal(3)}
    check(dense(3, 1100, batch=(2,), heads=(3, 1), dims=(24, 8), causal=True, **options), "portable")
    assert "portable_merge" in tiny_tiles


@as_on_a_gpu
def test_a_head_of_more_than_512_columns_comes_in_pieces(tiny_tiles):
    check(latent(dense(20, 37, heads=(2, 1), dims=(520, 12), causal=True)), "portable")


@needs_triton
@without_gpu
@pytest.mark.slow
@pytest.mark.usefixtures("smallest_gpu")
def test_triton_compiles_latent_attention_and_selection_over_a_cache_for_ampere():
    from tests.support.offline import compile_for_h100

    sizes = {"heads": (64, 1), "dims": (576, 512), "causal": True, "sinks": normal(64)}
    cached = choosing(caches.paged([90], layout="latent", fp8=True, softcap=9.0, **sizes), 90, 40, 1)
    for problem, kernels in ((latent(dense(300, **sizes)), 3), (cached, 1)):
        static, arguments = split_arguments(problem, "portable")
        program = compile_for_h100(functools.partial(forward_and_backward, static), *arguments)
        assert program.as_text().count("__gpu$xla.gpu.triton") == kernels


@as_on_a_gpu
def test_latent_fp8_cache_read_in_pairs_of_bytes(tiny_tiles, monkeypatch):
    """As one of 2 to 4 GB is."""
    monkeypatch.setattr(memory, "overflows", lambda x: True)
    options = {"layout": "latent", "fp8": True, "k_descale": np.float32(0.4), "causal": True}
    problem = caches.paged([70, 33], [9, 1], spare=(1, 1), page_size=3, heads=(3, 1), dims=(38, 5), **options)
    caches.judge(problem, run(problem, "portable"))


@needs_triton
@without_gpu
@pytest.mark.usefixtures("smallest_gpu")
def test_triton_compiles_a_latent_fp8_cache_of_3_gb_for_ampere():
    from tests.support import offline

    options = {"layout": "latent", "fp8": True, "sinks": normal(64), "alibi_slopes": slopes(64)}
    problem = caches.paged([9], room=1024, heads=(64, 1), dims=(576, 512), **options)
    problem.k = jax.ShapeDtypeStruct((2**18 + 2**16, 16, 1, 576), caches.FP8)
    static, arguments = split_arguments(problem, "portable")
    program = offline.compile_for_h100(functools.partial(forward_and_backward, static), *arguments)
    assert program.as_text().count("__gpu$xla.gpu.triton") == 2
    assert program.memory_analysis().temp_size_in_bytes < 2**20


@needs_triton
@without_gpu
@pytest.mark.parametrize(
    "problem",
    [
        packed([0, 300], dims=(72, 256), dtype=jnp.float16, causal=True, kv_lengths=[9], lse_gradient=True),
        dense(300, heads=(2, 1), dims=(128, 128), window=(np.int32(9), None), scale=np.float32(1)),
        pytest.param(
            dense(300, dtype=np.float32, q_lengths=[9], mask=coins(300, 300)), marks=pytest.mark.slow
        ),
        pytest.param(CASES["options"], marks=pytest.mark.slow),
    ],
    ids=["packed", "traced", "float32-mask", "options"],
)
def test_triton_compiles_the_kernels(problem):
    pytest.importorskip("jax_plugins.xla_cuda13", reason="compiling needs JAX's CUDA plugin")
    from tests.support.offline import compile_for_h100

    static, arguments = split_arguments(problem, "portable")
    program = compile_for_h100(functools.partial(forward_and_backward, static), *arguments)
    assert program.as_text().count("__gpu$xla.gpu.triton") == 3 + ("bias" in problem.options)


@needs_triton
@without_gpu
def test_triton_compiles_a_mask_function_over_split_keys():
    """The keys have a constant count, which Triton takes for a boolean if it is weakly typed."""
    pytest.importorskip("jax_plugins.xla_cuda13", reason="compiling needs JAX's CUDA plugin")
    from tests.support.offline import compile_for_h100

    problem = dense(3, 2100, heads=(4, 1))
    attend = functools.partial(jaxflash.attention, mask=jaxflash.masks.causal, backend="portable")
    assert "portable_split_forward" in compile_for_h100(attend, *problem.arrays[:3]).as_text()
