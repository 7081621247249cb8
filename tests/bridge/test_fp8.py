"""Attention in fp8 through torch_bridge, and its `quantize_fp8`."""

import functools

import jax
import numpy as np
import pytest
import torch
from torch.nn.attention.experimental._scaled_dot_product_attention_quantized import (
    _scaled_dot_product_attention_quantized,
)

import torch_bridge
from jaxflash._api.quantize import hadamard_matrix
from tests.api.test_quantize import EMPTY, LAYOUTS, assert_identical, assert_quantizes, uneven
from tests.bridge.adapters import test_sdpa
from tests.bridge.test_compile import compiled
from tests.support import caches, problems
from tests.support.problems import dense, documents, in_fp8, packed
from tests.support.tensors import BATCH, DEVICE, HEADS, KV_HEADS, ROWS, inputs, one_worker, to_numpy
from torch_bridge import flash_attn, flash_attn_with_kvcache, paged_attention, quantize_fp8, varlen_attention

pytestmark = [one_worker, pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered")]
active = test_sdpa.active
aten, FP8 = torch.ops.aten, torch.float8_e4m3fn
SIZES = {"heads": (HEADS, KV_HEADS)}
PROBLEMS = {
    "dense": dense(ROWS, batch=(BATCH,), causal=True, **SIZES),
    "lengths": dense(
        70, 300, batch=(3,), dims=(128, 128), kv_lengths=[300, 0, 131], softcap=5.0, v_descale=0.02, **SIZES
    ),
    "odd-shapes": dense(20, batch=(2, 3), dims=(40, 21), k_descale=np.float32([0.01, 0.02]), **SIZES),
    "packed": packed([2, 40, 40, 140], tokens=(144, 144), window=(50, 0), **SIZES),
    "paged": caches.paged([140, 5, 33], 2, causal=True, **SIZES),
}


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def to_torch(x):
    if isinstance(x, list):
        return torch.tensor(x, dtype=torch.int32, device=DEVICE)
    if not isinstance(x, np.ndarray):
        return x
    wide = x if x.dtype.kind == "i" else x.astype(np.float32)
    return torch.tensor(wide, device=DEVICE).to(getattr(torch, x.dtype.name))


def arguments(problem):
    return [*map(to_torch, problem.arrays[:3])], {name: to_torch(x) for name, x in problem.options.items()}


def function_for(problem):
    if "page_table" in problem.options:
        return paged_attention
    return varlen_attention if "cu_seqlens_q" in problem.options else flash_attn


def judge(problem, out, lse):
    module = caches if "page_table" in problem.options else problems
    module.judge(problem, {"out": to_numpy(out), "lse": to_numpy(lse)})


def descales_of(options):
    return {name: x for name, x in options.items() if name.endswith("descale")}


@pytest.mark.usefixtures("transport")
@pytest.mark.filterwarnings("error::jaxflash.FallbackWarning")
@pytest.mark.parametrize("name", PROBLEMS)
def test_forward(name):
    problem = in_fp8(PROBLEMS[name])
    tensors, options = arguments(problem if name == "paged" else problems.poisoned(problem))
    judge(problem, *function_for(problem)(*tensors, **options, return_lse=True))


@pytest.mark.usefixtures("transport")
def test_any_strides_and_new_descales_in_the_same_tensors():
    tensors, options = arguments(problem := in_fp8(PROBLEMS["dense"]))
    tensors = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in tensors]
    options["q_descale"] = options["q_descale"].T.contiguous().T
    judge(problem, *flash_attn(*tensors, **options, return_lse=True))
    for name in descales_of(options):
        options[name] *= 0.5
        problem = problem.with_options(**{name: to_numpy(options[name])})
    judge(problem, *flash_attn(*tensors, **options, return_lse=True))


@pytest.mark.usefixtures("transport")
@pytest.mark.parametrize("name", ["dense", "packed", "paged"])
def test_compiled_and_under_autocast(name):
    tensors, options = arguments(problem := in_fp8(PROBLEMS[name]))

    def attend(*tensors):
        out = function_for(problem)(*tensors, **options)
        assert out.dtype == torch.bfloat16  # Also while it is traced.
        return out

    expected = attend(*tensors)
    assert torch.equal(compiled(attend)(*tensors), expected)
    with torch.autocast(DEVICE, torch.float16):
        assert torch.equal(attend(*tensors), expected)


@pytest.mark.usefixtures("transport")
def test_flash_attns_functions_take_descales():
    tensors, options = arguments(problem := in_fp8(PROBLEMS["dense"]))
    out, lse, _ = torch_bridge.flash_attn_func(*tensors, **options, return_attn_probs=True)
    judge(problem, out, lse.mT)
    with pytest.raises(NotImplementedError, match="fp8 cannot return its weights"):
        torch_bridge._adapters.flash_attn.probabilities.dense(*tensors[:2], options)

    tensors, options = arguments(problem := in_fp8(PROBLEMS["packed"]))
    lengths = options["cu_seqlens_q"], options["cu_seqlens_q"], 100, 100
    out, lse, _ = torch_bridge.flash_attn_varlen_func(
        *tensors, *lengths, window_size=(50, 0), return_attn_probs=True, **descales_of(options)
    )
    judge(problem, out, lse.mT)


@pytest.mark.usefixtures("transport")
@pytest.mark.parametrize("new_in_fp8", [True, False])
def test_kvcache_appends_and_attends(new_in_fp8):
    (q, *whole), options = arguments(problem := in_fp8(dense(2, 32, batch=(BATCH,), causal=True, **SIZES)))
    cache, new = [x.clone() for x in whole], [x[:, 30:] for x in whole]
    for x in cache:
        x.view(torch.uint8)[:, 30:] = 0x7F
    if not new_in_fp8:
        new = [x.float() * options[f"{n}_descale"][:, None, :, None] for x, n in zip(new, "kv", strict=True)]
    out, lse = flash_attn_with_kvcache(q, *cache, *new, cache_seqlens=30, return_softmax_lse=True, **options)
    assert_identical([*map(to_numpy, cache)], problem.arrays[1:3])
    judge(problem, out, lse.mT)
    angles = torch.ones(32, 8, device=DEVICE)
    with pytest.raises(TypeError, match="cannot turn a q or k in fp8"):
        flash_attn_with_kvcache(q, *cache, *new, angles, angles, cache_seqlens=30, **options)


@pytest.mark.usefixtures("transport")
@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
def test_a_gradient_is_refused(wrap):
    def attend(q, k, v, factor):
        q, k, v, descales = quantize_fp8(q, k, v)
        return flash_attn(q, k, v, causal=True, **descales | {"v_descale": factor})

    for learned in (0, 3):
        tensors = [*inputs()[:3], torch.ones(BATCH, KV_HEADS, device=DEVICE)]
        tensors[learned].requires_grad_()
        with pytest.raises(NotImplementedError, match="fp8 has no derivative"):
            wrap(attend)(*tensors).sum().backward()


@pytest.mark.usefixtures("transport")
def test_bad_arguments_raise():
    (q, k, v), options = arguments(in_fp8(PROBLEMS["dense"]))
    with pytest.raises(ValueError, match="no k_descale"):
        flash_attn(q, k, v, **options | {"k_descale": None})
    with pytest.raises(TypeError, match="q has dtype float8_e5m2"):
        flash_attn(*(x.to(torch.float8_e5m2) for x in (q, k, v)), **options)
    with pytest.raises(TypeError, match="one dtype"):
        flash_attn(q, k, v.bfloat16(), **options)
    with pytest.raises(TypeError, match="q_descale is for inputs in float8_e4m3fn"):
        flash_attn(*inputs()[:3], **options)
    with pytest.raises(ValueError, match="v_descale has shape"):
        flash_attn(q, k, v, **options | {"v_descale": torch.ones(BATCH, HEADS)})
    with pytest.raises(TypeError, match="flex_attention has no descales"):
        torch_bridge.flex_attention(q, q, q)


@pytest.mark.hopper
def test_quantizing_and_attending_in_a_cuda_graph():
    def step(*tensors):
        q, k, v, descales = quantize_fp8(*tensors, kv_lengths=70, hadamard=True)
        return flash_attn(q, k, v, kv_lengths=70, **descales)

    tensors, graph = inputs()[:3], torch.cuda.CUDAGraph()
    step(*tensors)
    with torch.cuda.graph(graph):
        out = step(*tensors)
    for x, new in zip(tensors, inputs(seed=1), strict=False):
        x.copy_(3 * new)
    graph.replay()
    assert torch.equal(out, step(*tensors))


@pytest.mark.usefixtures("transport", "active")
def test_the_quantized_overloads():
    tensors, options = arguments(problem := in_fp8(PROBLEMS["dense"]))
    given = *(x.transpose(1, 2) for x in tensors), *descales_of(options).values(), 0.0, True
    operator = aten._scaled_dot_product_flash_attention.quantized
    out, lse, *_ = operator(*given)
    judge(problem, out.transpose(1, 2), lse.mT)
    predicted = operator(*(x.to("meta") if torch.is_tensor(x) else x for x in given))
    assert [(x.dtype, x.stride()) for x in (out, lse)] == [(x.dtype, x.stride()) for x in predicted[:2]]
    assert torch.equal(compiled(lambda *given: operator(*given)[0])(*given), out)
    with pytest.raises(RuntimeError, match=r"derivative .* not implemented"):
        operator(given[0].requires_grad_(), *given[1:])[0].sum().backward()

    tensors, options = arguments(problem := in_fp8(PROBLEMS["packed"]))
    given = *tensors, *[options["cu_seqlens_q"]] * 2, 100, 100, 0.0, False, False
    out, lse, *_ = aten._flash_attention_forward.quantized(
        *given, *descales_of(options).values(), window_size_left=50, window_size_right=0
    )
    judge(problem, out, lse.mT)


@pytest.mark.usefixtures("transport", "active")
def test_hard_case_47_the_quantized_overloads_keep_their_default_of_one():
    tensors, _ = arguments(in_fp8(PROBLEMS["dense"]))
    swapped = [x.transpose(1, 2) for x in tensors]
    out = aten._scaled_dot_product_flash_attention.quantized(*swapped, None, None, None)[0]
    assert torch.equal(out.transpose(1, 2), torch_bridge.flash_attn_func(*tensors))


@pytest.mark.gpu
@pytest.mark.usefixtures("active")
def test_pytorchs_quantized_function():
    tensors, options = arguments(in_fp8(PROBLEMS["dense"]))
    swapped = [x.transpose(1, 2) for x in tensors]
    out = _scaled_dot_product_attention_quantized(*swapped, is_causal=True, **descales_of(options))
    assert torch.equal(out.transpose(1, 2), flash_attn(*tensors, **options))


def quantized(problem, function=quantize_fp8, **more):
    tensors, options = arguments(problem)
    return jax.tree.map(to_numpy, function(*tensors, **options, **more))


@pytest.mark.parametrize("hadamard", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_quantize(layout, hadamard):
    problem = uneven(LAYOUTS[layout])
    with torch.autocast(DEVICE):
        results = quantized(problems.poisoned(problem), hadamard=hadamard)
    assert_quantizes(problem, results, hadamard_matrix(24) if hadamard else None)


@pytest.mark.parametrize("layout", ["lengths", "packed-lengths"])
@pytest.mark.slow
def test_quantize_compiles(layout):
    problem = uneven(LAYOUTS[layout])

    def two_layers(*tensors, **options):
        return [quantize_fp8(*tensors, **options, hadamard=True) for _ in range(2)]

    _, results = quantized(problems.poisoned(problem), compiled(two_layers, dynamic=True))
    assert_quantizes(problem, results, hadamard_matrix(24))


@pytest.mark.parametrize("name", EMPTY)
def test_quantize_empty_axes(name):
    problem = EMPTY[name]
    assert_quantizes(problem, quantized(problem, hadamard=True), hadamard_matrix(64))


def test_quantize_segments_zeros_and_values_that_are_not_finite():
    problem, ids = uneven(dense(9, batch=(2,), **SIZES)), documents([(0, 4), (1, 5)], [(7, 3), (-1, 6)])
    problem.v[0], problem.k[0, 1, 0, :3] = 0, 0
    expected = quantized(problem, q_lengths=[9, 3], kv_lengths=[9, 3])
    assert (expected[3]["v_descale"][0] == 1).all()
    problem.k[0, 1, 0, :3], expected[1][0, 1, 0, :3] = [np.nan, np.inf, -np.inf], np.nan
    for given in (to_torch(ids), (ids.tolist(), to_torch(ids))):
        assert_identical(quantized(problem, segment_ids=given), expected)


def test_quantize_takes_a_reversed_numpy_array():
    problem = uneven(dense(9, batch=(2,), **SIZES))
    assert_identical(
        quantized(problem, kv_lengths=np.array([3, 9])[::-1]), quantized(problem, kv_lengths=[9, 3])
    )


def test_quantize_checks_its_arguments():
    call = functools.partial(quantize_fp8, **dict(zip("qkv", inputs(), strict=False)))
    with pytest.raises(ValueError, match="kv_lengths holds 99"):
        call(kv_lengths=torch.tensor([1, 99]))
    with pytest.raises(TypeError, match="v has dtype float8_e4m3fn"):
        call(v=inputs()[2].to(FP8))
    with pytest.raises(TypeError, match=r"k must be a torch\.Tensor"):
        call(k=None)
