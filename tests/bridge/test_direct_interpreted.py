"""The results of direct launch, with its kernels in the interpreter."""

import jax
import pytest
import torch

from tests.support.direct_interpreter import interpreted_gpu
from tests.support.tensors import HEADS, assert_tensors_accurate, differentiate, inputs, normal
from torch_bridge import draw_dropout_key, flash_attn

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU runs these kernels instead"),
]


@pytest.fixture(params=["9.0", "8.6"])
def assert_accurate_when_interpreted(request):
    def check(*tensors, **options):
        with interpreted_gpu(request.param):
            results = differentiate(flash_attn, *tensors, **options)
        assert_tensors_accurate(results, *tensors, **options)

    return check


def test_the_general_kernels_with_numbers_that_are_arguments(assert_accurate_when_interpreted, monkeypatch):
    monkeypatch.delenv("JAXFLASH_COMPILE_AHEAD")
    (q, _, _, d_out), (_, k, v, _) = inputs((2, 40)), inputs((2, 70))
    options = {"window": (20, 3), "scale": 0.3, "dropout_rate": 0.25, "dropout_key": draw_dropout_key("cpu")}
    assert_accurate_when_interpreted(q, k, v, d_out, alibi_slopes=torch.rand(HEADS), **options)


def test_a_bias_and_a_mask_that_each_lack_one_of_two_batch_axes(assert_accurate_when_interpreted):
    mask = normal(3, 1, 16, 16) > -0.5
    mask[1] = False
    assert_accurate_when_interpreted(
        *inputs((2, 3, 16)), bias=normal(2, 1, HEADS, 16, 16), mask=mask, learn=("bias",)
    )
