"""What the tests of torch_bridge share. They keep to few shapes, since each is compiled."""

import jax
import numpy as np
import pytest
import torch

from tests.support import problems
from tests.support.accuracy import assert_accurate

DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"
BATCH, ROWS, HEADS, KV_HEADS, DIM = 2, 72, 4, 2, 64
one_worker = pytest.mark.xdist_group("torch")  # Each further worker would compile those shapes again.


def inputs(rows=(BATCH, ROWS), *, dim=DIM, v_dim=DIM, dtype=torch.bfloat16, device=DEVICE, seed=0):
    """Seeded q, k, v and a gradient for the output."""
    generator = torch.Generator().manual_seed(seed)
    tails = (HEADS, dim), (KV_HEADS, dim), (KV_HEADS, v_dim), (HEADS, v_dim)
    return [torch.randn(*rows, *tail, generator=generator).to(device, dtype) for tail in tails]


def normal(*shape, dtype=torch.float32):
    return torch.from_numpy(problems.normal(*shape)).to(DEVICE, dtype)


def integers(values, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def to_numpy(x):
    if not isinstance(x, torch.Tensor):
        return x
    if not x.is_floating_point():
        return x.cpu().numpy()
    return x.detach().cpu().float().numpy().astype(str(x.dtype).removeprefix("torch."))


def differentiate(function, q, k, v, d_out, d_lse=None, learn=(), **options):
    """A function's results and gradients by name, as in `accuracy.py`. The inputs keep their strides."""
    q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
    learned = {name: options[name].detach().requires_grad_() for name in learn}
    out, lse = function(q, k, v, return_lse=True, **options | learned)
    outputs, cotangents = (out, d_out) if d_lse is None else ((out, lse), (d_out, d_lse))
    gradients = torch.autograd.grad(outputs, (q, k, v, *learned.values()), cotangents)
    names = "dq", "dk", "dv", *(f"d_{name}" for name in learn)
    return {"out": out.detach(), "lse": lse.detach(), **dict(zip(names, gradients, strict=True))}


def assert_tensors_accurate(results, *tensors, **options):
    results, tensors, options = jax.tree.map(to_numpy, (results, tensors, options))
    assert_accurate(results, *tensors, **options)


def assert_same(actual, expected):
    """Two runs agree bit for bit, but for gradients, whose terms a GPU may add in any order."""
    for name, x in actual.items():
        x, y = (to_numpy(t).astype(np.float32) for t in (x, expected[name]))
        rounding = torch.finfo(expected[name].dtype).eps * np.abs(y).max() if name.startswith("d") else 0
        np.testing.assert_allclose(x, y, rtol=0, atol=rounding, equal_nan=False, err_msg=name)
