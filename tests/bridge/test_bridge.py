"""torch_bridge's results, its place in autograd, and its errors."""

import functools
import inspect
import operator
import re

import jax
import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import jaxflash
from tests.support.accuracy import assert_within_rule
from tests.support.tensors import (
    BATCH,
    DEVICE,
    HEADS,
    ROWS,
    assert_same,
    assert_tensors_accurate,
    differentiate,
    inputs,
    integers,
    one_worker,
    to_numpy,
)
from torch_bridge import _private_torch, flash_attn, paged_attention, varlen_attention

pytestmark = [one_worker, pytest.mark.usefixtures("transport")]


@pytest.mark.parametrize("device", sorted({"cpu", DEVICE}))
def test_output_and_gradients(device):
    tensors = inputs(device=device)
    results = differentiate(flash_attn, *tensors, causal=True)
    assert {x.device for x in results.values()} == {tensors[0].device}
    assert [x.dtype for x in results.values()] == [torch.bfloat16, torch.float32, *[torch.bfloat16] * 3]
    assert_tensors_accurate(results, *tensors, causal=True)


@pytest.mark.usefixtures("integers_on_the_device")
def test_lengths_window_odd_dims_and_the_gradient_of_lse():
    q, k, v, d_out = inputs(dim=60, v_dim=61, dtype=torch.float16)
    d_out, d_lse = d_out.float(), q[..., 0].float()
    options = {
        "q_lengths": [70, 33],
        "kv_lengths": integers([72, 40]),
        "kv_starts": torch.tensor([3, 0], dtype=torch.int32),
        "q_offset": 2,
        "window": (integers(20), 5),
    }
    results = differentiate(flash_attn, q, k, v, d_out, d_lse, out_dtype=torch.float32, **options)
    assert results["out"].dtype == torch.float32
    options["q_lengths"] = np.array(options["q_lengths"])
    assert_tensors_accurate(results, q, k, v, d_out, d_lse, out_dtype=np.float32, **options)


def test_mask_and_learned_scale_agree_with_sdpa():
    tensors = inputs(dtype=torch.float32)
    mask = (tensors[0][:, None, :, 0, :1] + tensors[1][:, None, None, :, 0, 0] > 0).expand(-1, HEADS, -1, -1)
    mask = mask | torch.eye(ROWS, dtype=torch.bool, device=DEVICE)

    def sdpa(q, k, v, scale):
        q, k, v = (x.transpose(1, 2) for x in (q * scale, k, v))
        out = functional.scaled_dot_product_attention(q, k, v, mask.cpu(), scale=1.0, enable_gqa=True)
        return out.transpose(1, 2)

    def flash(q, k, v, scale):
        return flash_attn(q, k, v, scale=scale, mask=mask, backend="portable")

    def results(function, device, dtype):
        *leaves, d_out = (x.to(device, dtype, copy=True) for x in tensors)
        leaves = [x.requires_grad_() for x in (*leaves, torch.tensor(0.25, dtype=dtype))]
        out = function(*leaves)
        return [to_numpy(x) for x in (out, *torch.autograd.grad(out, leaves, d_out))]

    ours, exact = results(flash, DEVICE, torch.float32), results(sdpa, "cpu", torch.float64)
    names = ("out", "dq", "dk", "dv")
    assert_tensors_accurate(dict(zip(names, ours, strict=False)), *tensors, scale=0.25, mask=mask)
    # The scale's gradient sums q·dq over all elements, and is rounded as coarsely as those terms are.
    terms = np.abs(to_numpy(tensors[0]) * exact[1]).sum() / 0.25
    assert_within_rule(ours[4], exact[4], exact[4], floor=np.finfo(np.float32).eps * terms, name="d_scale")


@pytest.mark.usefixtures("integers_on_the_device")
def test_new_offsets_compile_nothing():
    tensors = inputs((BATCH * ROWS,))
    for offsets, forbid in (([0, 5, 5, 144], False), ([0, 100, 130, 141], True)):
        options = {"cu_seqlens_q": integers(offsets), "causal": True}
        with jax.no_tracing(forbid):
            results = differentiate(varlen_attention, *tensors, **options)
        assert_tensors_accurate(results, *tensors, **options)


@pytest.mark.usefixtures("integers_on_the_device")
def test_int64_offsets_saturate_instead_of_wrapping():
    q, k, v, _ = inputs((BATCH * ROWS,))
    wild, right = integers([0, 5, 5, 2**32 + 9]), integers([0, 5, 5, 144])
    assert torch.equal(*(varlen_attention(q, k, v, offsets, causal=True) for offsets in (wild, right)))


@pytest.mark.parametrize("rows", [(0, ROWS), (BATCH, 0)])
def test_empty_tensors(rows):
    q, k, v, d_out = inputs(rows)
    results = differentiate(flash_attn, q, k, v, d_out)
    assert [x.shape for x in results.values()] == [d_out.shape, q.shape[:-1], q.shape, k.shape, v.shape]


def test_lse_alone_is_differentiable():
    q, k, v, d_out = inputs()
    d_lse = d_out[..., 0].float()
    leaves = [x.requires_grad_() for x in (q, k, v)]
    _, lse = flash_attn(*leaves, causal=True, return_lse=True)
    gradients = dict(zip(("dq", "dk", "dv"), torch.autograd.grad(lse, leaves, d_lse), strict=True))
    assert_tensors_accurate(gradients, q, k, v, torch.zeros_like(d_out), d_lse, causal=True)


def test_one_tensor_as_keys_and_values():
    q, k, _, d_out = inputs()
    apart = differentiate(flash_attn, q, k, k.clone(), d_out, causal=True)
    flash_attn(q, k.requires_grad_(), k, causal=True).backward(d_out)
    assert_same({"dk": k.grad}, {"dk": apart["dk"] + apart["dv"]})


def test_under_checkpointing():
    tensors, attend = inputs(), functools.partial(checkpoint, flash_attn, use_reentrant=False)
    expected = differentiate(flash_attn, *tensors, causal=True)
    assert_same(differentiate(attend, *tensors, causal=True), expected)


def test_values_that_the_checks_read_are_not_remembered():
    q, k, v = (x[:, :0] if i else x[:, :, :2] for i, x in enumerate(inputs()[:3]))
    for sink in (0.0, 5.0):
        _, lse = flash_attn(q, k, v, sinks=(torch.tensor(sink),) * 2, return_lse=True)
        assert (lse == sink).all()


def test_inference_mode():
    q, k, v, _ = inputs()
    with torch.inference_mode():
        out = flash_attn(q.clone(), k, v, causal=True)
    assert torch.equal(out, flash_attn(q, k, v, causal=True))


@pytest.mark.parametrize("edited", ["k", "out"])
def test_editing_a_saved_tensor_is_detected(edited):
    q, k, v, d_out = inputs()
    out = flash_attn(q.requires_grad_(), k, v, causal=True)
    {"k": k, "out": out}[edited].mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.backward(d_out)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda q, k: {"q": q.double()}, TypeError, "q has dtype float64"),
        (lambda q, k: {"scale": torch.tensor(1.0).double()}, TypeError, "scale has dtype float64"),
        (lambda q, k: {"out_dtype": torch.float64}, TypeError, "out_dtype must be"),
        (lambda q, k: {"q": q.float()}, TypeError, "one dtype"),
        (lambda q, k: {"k": to_numpy(k)}, TypeError, "k must be a torch.Tensor"),
        (lambda q, k: {"k": k.float().to_sparse()}, TypeError, "k must be a dense tensor"),
        (lambda q, k: {"k": k.to("meta")}, ValueError, "one device"),
        (lambda q, k: dict.fromkeys("qkv", q.to("meta")) | {"causal": 2}, TypeError, "causal must be"),
        (lambda q, k: {"q": q[:, :, :3]}, ValueError, "3 heads of q .* 2 heads"),
        (lambda q, k: {"mask": q[0, :, 0, :1]}, TypeError, "mask must be boolean"),
        (lambda q, k: {"kv_lengths": torch.tensor([5, 2**32])}, ValueError, "kv_lengths holds 4294967296"),
        (lambda q, k: {"kv_lengths": jax.numpy.ones(2, int)}, TypeError, "kv_lengths must be a torch.Tensor"),
        (lambda q, k: {"window": torch.tensor([4, -1])}, ValueError, r"window\[1\] is -1"),
        (lambda q, k: {"bias": q[0, :, 0, :1] > 0}, TypeError, "bias .* Pass it as mask"),
        (lambda q, k: {"bias": q[0, :1, 0, :1].expand(3, ROWS)}, ValueError, r"bias has shape \(3, 72\)"),
        (lambda q, k: {"softcap": torch.ones(()).requires_grad_()}, TypeError, "softcap .* gradient"),
        (lambda q, k: {"segment_ids": (q[..., 0, 0],) * 2}, TypeError, r"segment_ids\[0\] must hold int"),
        (lambda q, k: {"dropout_rate": torch.ones(2)}, TypeError, "dropout_rate must be one number"),
        (lambda q, k: {"dropout_rate": 1.5}, ValueError, "dropout_rate must lie from 0 to 1"),
        (lambda q, k: {"generator": 7}, TypeError, "generator must be a torch.Generator"),
        (lambda q, k: {"dropout_key": torch.tensor([0, 1])}, TypeError, "draw_dropout_key.*torch.int64"),
        (lambda q, k: {"dropout_key": q, "generator": torch.Generator()}, ValueError, "not both"),
        (lambda q, k: {"return_lse": "yes"}, TypeError, "return_lse must be"),
    ],
)
def test_bad_arguments(change, error, message):
    q, k, v, _ = inputs()
    with pytest.raises(error, match=message):
        flash_attn(**{"q": q, "k": k, "v": v} | change(q, k))


@pytest.mark.parametrize("function", [flash_attn, varlen_attention, paged_attention])
def test_help_shows_each_option_and_any_other_keyword_raises(function):
    assert {"softcap", "sinks", "causal", "return_lse"} <= inspect.signature(function).parameters.keys()
    with pytest.raises(TypeError, match="unexpected keyword argument 'soft_cap'"):
        function(*inputs()[:3], soft_cap=None)


def test_a_remembered_call_does_not_excuse_none_for_a_flag():
    tensors = inputs((0, ROWS))[:3]
    flash_attn(*tensors)
    with pytest.raises(TypeError, match="causal must be"):
        flash_attn(*tensors, causal=None)


def test_a_private_name_that_pytorch_lacks_has_its_fallback_or_raises_when_used():
    assert _private_torch._bind("_C._renamed", max) is max
    with pytest.raises(NotImplementedError, match=r"needs torch\._C\._renamed"):
        _private_torch._bind("_C._renamed")()


def test_this_pytorch_has_every_private_name():
    for name, path in re.findall(r'(\w+) = _bind\(\s*"([\w.]+)"', inspect.getsource(_private_torch)):
        if "_cuda_" not in path or torch.backends.cuda.is_built():
            assert getattr(_private_torch, name) == operator.attrgetter(path)(torch), path


def test_the_jax_functions_point_tensors_to_the_bridge():
    with pytest.raises(TypeError, match=r"q is a PyTorch tensor.*torch_bridge"):
        jaxflash.attention(*inputs()[:3])


@pytest.mark.usefixtures("integers_on_the_device")
def test_debug_checks_reach_offsets_on_the_device():
    q, k, v, _ = inputs((BATCH * ROWS,))
    with jaxflash.debug_checks(), pytest.raises(ValueError, match="cu_seqlens_q falls from 9 to 5"):
        varlen_attention(q, k, v, integers([0, 9, 5, 144]))
