"""Every Mosaic kernel runs in the Mosaic interpreter, on the smallest problem that launches it.

A new kernel fails `test_some_case_launches` until a row of `CASES` runs it.
"""

import functools
import re
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxflash
from jaxflash._api.checks.functions import trace_mask
from jaxflash._base.dynamic_size import Shifted
from jaxflash._core.kv_append import Places, Rotary, Tokens
from jaxflash._core.spec import Extras, Spec
from jaxflash._kernels.devices import Target
from jaxflash._kernels.hopper import tuning
from jaxflash._kernels.mosaic import append_kv_kernel, block_lists_kernel, launch
from jaxflash._kernels.mosaic.bwd.last_wave import LastWave
from tests.support import caches, problems, selections, tangents
from tests.support.problems import dense, documents, in_fp8, latent, normal, packed

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU runs these kernels instead")
SOURCE = Path(jaxflash.__file__).parent / "_kernels"
KERNELS = {
    name
    for folder in ("hopper", "ampere", "mosaic")
    for path in (SOURCE / folder).rglob("*.py")
    for name in re.findall(r'"jaxflash_(\w+)"', path.read_text())
}


class Recording(launch.ThroughXla):
    """Notes each launch as it is traced, so no other test may share these cases' shapes."""

    has_xla = False  # So the lists of blocks come from kernels, as under direct launch.

    def __init__(self):
        self.names = set()

    def run(self, launch):
        self.names.update(launch.name.removeprefix("jaxflash_").split("_and_"))
        return super().run(launch)


def check(problem, module=problems):
    return functools.partial(module.check, problem, "hopper")


def on_ampere(problem, module=problems, kilobytes=99):
    return mock.patch.object(Target, "shared_kilobytes", kilobytes)(lambda: module.check(problem, "ampere"))


def append_as_jax_does():
    """Whole numbers leave nothing to rounding. One token has no page, and one row is spare."""
    k, v, q = (np.round(4 * normal(4, heads, dim)) for heads, dim in ((2, 6), (2, 4), (5, 6)))
    cos, sin = np.round(normal(2, 4, 2))
    pages = [np.ones((3, 2, *x.shape[1:]), jnp.bfloat16) for x in (k, v)]
    places = {"page_table": [[2, 0], [-1, 1]], "kv_lengths": [3, 1], "cu_seqlens_q": [0, 2, 3]}
    places = {name: jnp.int32(x) for name, x in places.items()}
    expected = jaxflash.append_kv(k, v, *pages, q=q, rotary_cos=cos, rotary_sin=sin, **places)
    tokens = Tokens(k[None], v[None], q[None], cos, sin, None, None, Places(**places))
    written, rotated = jax.jit(append_kv_kernel.append, static_argnums=0)(Rotary(False, 0), pages, tokens)
    for ours, theirs in zip((*written, rotated[0]), expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def lengths_with_new_tokens():
    lengths = append_kv_kernel.new_lengths(Shifted(jnp.int32([[5, 0, 9]]), 2))
    np.testing.assert_array_equal(lengths, [[7, 2, 11]])


def kinds_of_blocks():
    """By FlexAttention's lists, and by a mask function under which the second block of keys is empty."""
    partial, full = (
        (jnp.int32([[[1, 0]]]), jnp.int32([[[[2, 0], [1, 1]]]])),
        (jnp.int32([[[1, 2]]]), jnp.int32([[[[0, 1], [2, -1]]]])),
    )
    np.testing.assert_array_equal(
        block_lists_kernel.kinds_from_lists(partial, full, 3), [[[[2, 0, 1], [0, 0, 2]]]]
    )
    function, _ = trace_mask(lambda b, h, i, j: (j < 8) | (j >= 20))
    spec = Spec(out_dtype=np.dtype("float32"), scale=1.0, mask_function=function)
    lists = block_lists_kernel.list_blocks(spec, Extras(mask_arrays=()), (8, 24), (8, 8), "q", 1, 1)
    assert (lists.rows.ravel().tolist(), lists.counts.ravel().tolist()) == ([16, 0, 24], [2, 1])


def latent_decode(heads):
    """On three SMs, so that one share ends within a sequence and another spans two."""
    options = {"heads": (heads, 1), "dims": (576, 512), "layout": "latent", "fp8": True, "causal": True}
    with mock.patch.object(Recording, "num_sms", 3):
        caches.check(caches.paged([400, 9], 2, sinks=normal(heads), **options), "hopper")


def last_wave():
    with mock.patch.object(LastWave, "where_it_pays", lambda whole, _: LastWave.of(whole, 1, 2)):
        problems.check(dense(70, 141, dims=(128, 128)), "hopper")


TOKENS = {"heads": (33, 1), "dims": (576, 512), "block_size": 1, "choices": 70, "assume_unique": True}
FUSED = "forward backward_preprocess backward backward_postprocess"
MMA_FUSED = "mma_forward backward_preprocess mma_backward backward_postprocess"
MMA_TWO_PASSES = "mma_forward backward_preprocess mma_dq mma_dkv"
BIAS = {"bias": normal(21, 72, dtype=jnp.bfloat16), "learn": ("bias",)}
IDS = documents([(0, 5), (1, 11), (-1, 3)]), documents([(0, 130), (1, 14)])
CASES = {  # What to run, and the kernels that it launches.
    "fused-centred": (
        check(dense(21, 70, heads=(7, 7), dims=(128, 128), causal=True)),
        f"{FUSED} counter counters centres",
    ),
    "last-wave": (last_wave, f"{FUSED} counters centres sum_splits"),
    "fused-plain": (
        check(dense(21, 72, dims=(128, 128), lse_gradient=True, out_dtype=np.float32, **BIAS)),
        f"{FUSED} round zero",
    ),
    "bias-of-keys": (
        check(dense(22, 72, bias=normal(1, 72), learn=("bias",), deterministic=True)),
        "forward backward_dq backward_dkv backward_dbias",
    ),
    "two-passes-over-lists": (
        check(dense(19, 144, segment_ids=IDS, mask=normal(1, 144) < 1)),
        "summaries lists counter forward backward_dq backward_dkv",
    ),
    "wide-heads": (
        check(packed([0, 0, 12, 21], [0, 25, 42, 51], heads=(2, 1), dims=(256, 256))),
        "counter forward centres backward_dq backward_wide_dkv round",
    ),
    "fp8": (check(in_fp8(dense(33, 300, dims=(128, 128), kv_starts=[9]))), "counter fp8_forward"),
    "fp8-transposed-once": (
        mock.patch.object(tuning, "TRANSPOSED_ONCE_QUERIES", 0)(check(in_fp8(dense(9, 301, dims=(96, 80))))),
        "transpose_values fp8_forward",
    ),
    "split-kv": (
        check(caches.planned(caches.paged([141, 9], 2, heads=(4, 2), causal=True), num_splits=2), caches),
        "split_plan split_forward combine",
    ),
    "selection": (
        check(selections.packed([1, 4, 4, 21], tokens=22, heads=(4, 1), choices=2), selections),
        "counter selection_forward selection_dq selection_dkv",
    ),
    "wide": (
        check(dense(21, 70, dims=(320, 136), causal=True)),
        "counter wide_forward centres wide_dq wide_dk wide_dv",
    ),
    "latent-decode": (functools.partial(latent_decode, 17), "split_plan wide_split_forward combine"),
    "few-heads": (functools.partial(latent_decode, 3), "split_plan transposed_split_forward combine"),
    "few-heads-of-tokens": (
        check(selections.choosing(caches.paged([300], heads=(3, 1), dims=(72, 72)), 300, 35, 2), caches),
        "transposed_token_forward",
    ),
    "tokens": (
        check(latent(selections.dense(2, 90, causal=True, **TOKENS)), selections),
        "token_forward zero token_backward round",
    ),
    "tangent": (check(dense(70, 143, heads=(2, 1), causal=True), tangents), "counter forward tangent"),
    "mma-tangent": (
        on_ampere(dense(70, 143, dims=(72, 72), causal=True), tangents),
        "mma_forward mma_tangent",
    ),
    "mma-fused": (
        on_ampere(dense(70, 142, heads=(2, 1), dims=(72, 72), causal=True), kilobytes=227),
        f"{MMA_FUSED} centres",
    ),
    "mma-two-warpgroups": (on_ampere(dense(90, 71, dims=(256, 256)), kilobytes=227), f"{MMA_FUSED} centres"),
    "mma-float32": (
        on_ampere(dense(45, 70, dtype=np.float32, causal=True)),
        "mma_forward centres backward_preprocess mma_float32_backward backward_postprocess",
    ),
    "mma-bias": (on_ampere(dense(21, 72, lse_gradient=True, **BIAS)), f"{MMA_FUSED} mma_dbias"),
    "mma-lists-float32": (
        on_ampere(dense(19, 144, dtype=np.float32, segment_ids=IDS, mask=normal(1, 144) < 1)),
        f"{MMA_TWO_PASSES} summaries lists",
    ),
    "mma-wide-packed": (
        on_ampere(packed([1, 1, 12, 41], [0, 25, 42, 51], tokens=(43, 52), dims=(320, 264))),
        f"{MMA_TWO_PASSES} centres",
    ),
    "mma-split-kv": (
        on_ampere(caches.planned(caches.paged([141, 9], 3, fp8=True, causal=True), num_splits=2), caches),
        "split_plan mma_split_forward combine",
    ),
    "mma-latent": (
        on_ampere(caches.paged([70], 9, heads=(3, 1), dims=(44, 21), layout="latent"), caches),
        "split_plan mma_split_forward",
    ),
    "mma-selection": (
        on_ampere(selections.packed([1, 2, 6], [0, 9, 40], heads=(3, 1), choices=2, causal=True), selections),
        "mma_token_forward backward_preprocess mma_token_dq mma_selection_dkv",
    ),
    "kinds": (kinds_of_blocks, "listed_kinds kinds lists"),
    "append": (append_as_jax_does, "append"),
    "lengths": (lengths_with_new_tokens, "lengths"),
}
NEWEST = "fused-centred", "fp8", "split-kv", "mma-fused", "mma-split-kv"


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.newest] * (case in NEWEST)) for case in CASES]
)
def test_results_and_launches(case, monkeypatch):
    from tests.support.mosaic_interpreter import checked_interpreter

    run, kernels = CASES[case]
    monkeypatch.setattr(tuning, "_keys_seen", lambda *_: 10_000)  # For the tiles that long sequences take.
    token = launch.launcher.set(recording := Recording())
    try:
        with checked_interpreter():
            run()
    finally:
        launch.launcher.reset(token)
    assert recording.names == set(kernels.split())


@pytest.mark.parametrize("kernel", sorted(KERNELS))
def test_some_case_launches(kernel):
    assert any(kernel in kernels.split() for _, kernels in CASES.values())


def test_the_search_of_the_source_misses_no_kernel():
    assert {kernel for _, kernels in CASES.values() for kernel in kernels.split()} <= KERNELS
