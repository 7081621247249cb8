"""The results of direct launch, with its kernels in the interpreter."""

import jax
import pytest
import torch

from tests.support.tensors import assert_tensors_accurate, differentiate, inputs
from torch_bridge import draw_dropout_key, flash_attn

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU runs these kernels instead"),
]


@pytest.mark.parametrize("ahead", ["0", "1"], ids=["its own kernels", "the general ones"])
def test_numbers_that_are_arguments(ahead, monkeypatch):
    from tests.support.direct_interpreter import interpreted_gpu

    monkeypatch.setenv("JAXFLASH_COMPILE_AHEAD", ahead)
    q, _, _, d_out = inputs((2, 40))
    _, k, v, _ = inputs((2, 70))
    options = {"window": (20, 3), "scale": 0.3, "dropout_rate": 0.25, "dropout_key": draw_dropout_key("cpu")}
    options["alibi_slopes"] = torch.rand(q.shape[-2])
    with interpreted_gpu():
        results = differentiate(flash_attn, q, k, v, d_out, **options)
    assert_tensors_accurate(results, q, k, v, d_out, **options)
