"""Seeded random shapes, strides and score patterns against the oracle. See `tests/fuzz/`."""

import jax
import numpy as np
import pytest
import torch

import jaxflash
from tests.fuzz import cases, oracle
from tests.fuzz.configurations import CONFIGURATIONS, GENERAL
from tests.support.accuracy import differentiate, on_cpu
from tests.support.direct_interpreter import keep_to_general_kernels
from tests.support.tensors import DEVICE, to_numpy

pytestmark = pytest.mark.slow
SEEDS = 200


def check_seeds(configuration, seeds, **drawing):
    """Goes on after a failure, since how many seeds fail, and which, says much about the cause."""
    failures = []
    for seed in range(seeds):
        case = cases.draw(configuration, seed, DEVICE, **drawing)
        try:
            oracle.assert_accurate(case, case.run())
        except AssertionError as error:
            failures.append(f"Seed {seed}, {case.description}: {error}")
    assert not failures, "\n".join([f"{len(failures)} of {seeds} seeds fail.", *failures[:10]])


@pytest.mark.hopper
@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_by_direct_launch(name):
    check_seeds(CONFIGURATIONS[name], SEEDS)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_the_ampere_kernels_by_direct_launch(name):
    check_seeds(CONFIGURATIONS[name].on("ampere"), SEEDS // 2)


@pytest.mark.gpu
@pytest.mark.parametrize("name", GENERAL)
def test_on_the_general_kernels(name, monkeypatch):
    keep_to_general_kernels(monkeypatch)
    check_seeds(CONFIGURATIONS[name], SEEDS // 4)


@pytest.mark.gpu_too
@pytest.mark.parametrize("name", ["dense-holes", "dense-dropout", "packed-d128-causal", "paged-packed-alibi"])
def test_the_portable_kernels(name):
    check_seeds(CONFIGURATIONS[name].on("portable"), SEEDS if DEVICE == "cuda" else 20, one_bucket=True)


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_the_oracle_agrees_with_the_reference(name):
    """Both in float32. The bound allows for large scores, and is far below a rounding to 16 bits."""
    case = cases.draw(CONFIGURATIONS[name], list(CONFIGURATIONS).index(name), "cpu", one_bucket=True)
    exact = oracle.expected(case, wide=True)

    def widened(x):
        return to_numpy(x.float().nan_to_num() if x.is_floating_point() else x) if torch.is_tensor(x) else x

    arrays, options = jax.tree.map(widened, ((case.q, case.k, case.v, case.d_out, case.d_lse), case.options))
    options = {name: x for name, x in options.items() if name not in ("out_dtype", "batch_invariant")}
    if "dropout_key" in options:
        options["dropout_key"] = options["dropout_key"].view(np.uint32)
    reference = jaxflash.varlen_reference if "cu_seqlens_q" in options else jaxflash.reference
    reference = jaxflash.paged_reference if "page_table" in options else reference
    with on_cpu():
        results = jax.jit(lambda *x: differentiate(reference, *x, learn=case.learned, **options))(*arrays)
    for name, x in results.items():
        size = max(
            exact[kind].nan_to_num(0, 0, 0).abs().max()
            for kind in (name, f"cancelled_{name}")
            if kind in exact
        )
        np.testing.assert_allclose(
            exact[name], x, rtol=0, atol=1000 * np.finfo(np.float32).eps * size, err_msg=name
        )


@pytest.mark.parametrize("name", ["out", "lse", "dk"])
@pytest.mark.parametrize("fault", [1.0, torch.nan])
def test_one_wrong_element_fails(name, fault):
    drawn = (cases.draw(CONFIGURATIONS["dense-d64"], seed, "cpu", one_bucket=True) for seed in range(100))
    case = next(x for x in drawn if "rising scores" in x.description)
    results = oracle.expected(case, wide=False)
    oracle.assert_accurate(case, results)
    results[name][-1, -1, -1] += fault * results[name].abs().max() / 4
    with pytest.raises(AssertionError, match=name):
        oracle.assert_accurate(case, results)
