"""The Ampere kernels, compiled for each generation of GPU. ptxas refuses an instruction that a chip lacks."""

import jax
import pytest

from tests.support.processes import run_on_stand_in_driver

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU runs these kernels instead"),
]


@pytest.mark.parametrize(
    ("chip", "calls"),
    [
        pytest.param("8.0", "", id="sm_80"),
        pytest.param("8.6", "", id="sm_86"),
        pytest.param("8.9", "usual", id="sm_89", marks=pytest.mark.newest),
        pytest.param("9.0", "", id="sm_90"),
        pytest.param("10.0", "usual", id="sm_100"),
        pytest.param("12.0", "usual", id="sm_120"),
    ],
)
def test_each_kernel_compiles_cleanly_and_launches(chip, calls, tmp_path):
    run_on_stand_in_driver("on_another_chip.py", tmp_path, "-k", calls, CHIP=chip)
