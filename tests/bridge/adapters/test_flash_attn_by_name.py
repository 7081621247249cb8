"""`register_flash_attn`: imports, package metadata, the modules' contents, transformers and diffusers."""

import functools
import importlib
import importlib.metadata
import importlib.util
import inspect
import subprocess
import sys

import pytest
import torch

import torch_bridge
from tests.bridge.adapters import test_fa2_oracle as oracle
from tests.bridge.adapters.test_fa2 import CAUSAL, LONGEST, OFFSETS, expectation, inputs
from tests.bridge.adapters.test_fa2_kvcache import rotary, turn
from tests.bridge.adapters.test_fa2_oracle import assert_follows, int32, randn
from tests.support.processes import ROOT
from tests.support.tensors import DEVICE, one_worker
from torch_bridge import fa3, register_flash_attn
from torch_bridge._api import attention

pytestmark = [one_worker, pytest.mark.newest]


@pytest.fixture(autouse=True)
def no_real_package():
    if any(map(importlib.util.find_spec, ("flash_attn", "flash_attn_interface"))):
        pytest.skip("flash-attn is installed, and these tests tell it from the bridge by its absence")


@pytest.fixture
def flash_attn():
    with register_flash_attn():
        yield importlib.import_module("flash_attn")


@pytest.fixture
def calls(monkeypatch):
    """The axes of q in each dense or packed call that reaches the bridge."""
    seen, attend = [], attention._attend
    monkeypatch.setattr(attention, "_attend", lambda x, *rest: seen.append(x["q"].ndim) or attend(x, *rest))
    return seen


def test_imports_get_the_bridge(flash_attn):
    import flash_attn_interface
    from flash_attn.bert_padding import pad_input, unpad_input
    from flash_attn_3.flash_attn_interface import flash_attn_func

    names = [name for name in torch_bridge.__all__ if name.startswith("flash_attn_")]
    for module in (flash_attn, flash_attn.flash_attn_interface):
        assert [getattr(module, x) for x in names] == [getattr(torch_bridge, x) for x in names]
    for name in (*fa3.__all__, "_flash_attn_forward", "_flash_attn_backward"):
        assert getattr(flash_attn_interface, name) is getattr(fa3, name)
    assert (pad_input, unpad_input) == (torch_bridge.pad_input, torch_bridge.unpad_input)
    assert flash_attn_func is fa3.flash_attn_func
    assert importlib.util.find_spec("flash_attn.layers.rotary")
    assert importlib.util.find_spec("flash_attn.cute") is None  # PyTorch asks.


def test_the_package_metadata_lists_both(flash_attn):
    versions = {importlib.metadata.version(name) for name in ("flash_attn", "flash-attn", "Flash.Attn")}
    assert versions == {flash_attn.__version__} == {"2.8.3"}
    assert importlib.metadata.version("flash-attn-3") == "3.0.0"
    owners = importlib.metadata.packages_distributions()
    assert (owners["flash_attn"], owners["flash_attn_interface"]) == (["flash_attn"], ["flash_attn_3"])
    assert importlib.metadata.entry_points(group="console_scripts")
    assert not list(importlib.metadata.distributions(name="flash-attn-4"))
    assert not list(importlib.metadata.distributions(path=[]))


def test_the_first_handle_undoes_it():
    finders, first = list(sys.meta_path), register_flash_attn()
    register_flash_attn().remove()
    assert importlib.util.find_spec("flash_attn")
    first.remove()
    first.remove()
    assert sys.meta_path == finders
    assert not [name for name in sys.modules if name.startswith("flash_attn")]
    with pytest.raises(importlib.metadata.PackageNotFoundError):
        importlib.metadata.version("flash_attn")


@pytest.mark.parametrize("name", ["flash_attn", "flash_attn_interface"])
def test_an_installed_package_is_hidden_unless_it_has_been_imported(name, tmp_path, monkeypatch):
    (tmp_path / f"{name}.py").write_text("is_real = True")
    (tmp_path / "flash_attn-2.5.0.dist-info").mkdir()
    (tmp_path / "flash_attn-2.5.0.dist-info/METADATA").write_text("Name: flash_attn\nVersion: 2.5.0")
    monkeypatch.syspath_prepend(tmp_path)
    with register_flash_attn():
        assert not hasattr(importlib.import_module(name), "is_real")
        assert importlib.metadata.version("flash_attn") == "2.8.3"
    try:
        assert importlib.import_module(name).is_real
        with pytest.raises(RuntimeError, match=f"{name} has already been imported, as .*{tmp_path.name}"):
            register_flash_attn()
        assert importlib.metadata.version("flash_attn") == "2.5.0"
    finally:
        del sys.modules[name]
        monkeypatch.undo()
        register_flash_attn().remove()  # The libraries forget the package.


SCORES = "dropout_p softmax_scale causal window_size_left window_size_right softcap alibi_slopes"
LENGTHS = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
SAVED = "dout q k v out softmax_lse dq dk dv"
ARGUMENTS = {
    "_flash_attn_forward": f"q k v {SCORES} return_softmax",
    "_flash_attn_backward": f"{SAVED} {SCORES} deterministic rng_state",
    "_flash_attn_varlen_forward": f"q k v {LENGTHS} {SCORES} return_softmax block_table leftpad_k seqused_k "
    "zero_tensors",
    "_flash_attn_varlen_backward": f"{SAVED} {LENGTHS} {SCORES} deterministic rng_state zero_tensors",
}


def test_the_private_functions_have_flash_attns_arguments(flash_attn):
    for name, expected in ARGUMENTS.items():
        function = getattr(flash_attn.flash_attn_interface, name)
        assert getattr(flash_attn.flash_attn_interface, f"_wrapped{name}") is function
        assert list(inspect.signature(function).parameters) == expected.split()


@pytest.mark.parametrize("layout", ["dense", "varlen"])
def test_the_private_forward_and_backward(flash_attn, layout):
    (q, kv, dout), prefix = inputs(layout), "_flash_attn" if layout == "dense" else "_flash_attn_varlen"
    forward, backward = (
        getattr(flash_attn.flash_attn_interface, prefix + x) for x in ("_forward", "_backward")
    )
    options = CAUSAL | {"window_size_left": 9, "window_size_right": -1}
    options = {name: options[name] for name in SCORES.split()} | (
        {} if layout == "dense" else OFFSETS | LONGEST
    )
    qkv = q, *kv.unbind(-3)
    out, lse, probs, rng_state = forward(*qkv, return_softmax=True, **options)
    gradients = {name: torch.empty_like(x) for name, x in zip(("dq", "dk", "dv"), qkv, strict=True)}
    softmax_d = backward(
        dout, *qkv, out, lse, **gradients, deterministic=False, rng_state=rng_state, **options
    )
    assert_follows(
        expectation(layout), {"out": out, "lse": lse} | gradients, *qkv, dout, probs=probs, **CAUSAL
    )
    assert softmax_d.shape[:-1] == lse.shape[:-1]


@pytest.mark.slow
def test_a_ring_of_the_private_functions_compiles_whole(flash_attn):
    """Each backward has half of the keys, which share a mean, and the merged output and lse."""
    interface = flash_attn.flash_attn_interface
    scores = 0.0, 0.1, False, -1, -1, 0.0, None, False

    def ring(q, k, v, dout):
        halves = list(zip(k.chunk(2, 1), v.chunk(2, 1), strict=True))
        parts = [interface._wrapped_flash_attn_forward(q, *kv, *scores) for kv in halves]
        out, lse = torch_bridge.merge_attention(*[(x[0], x[1].mT) for x in parts])
        gradients = [[torch.empty_like(x) for x in (q, *kv)] for kv in halves]
        for kv, into in zip(halves, gradients, strict=True):
            interface._wrapped_flash_attn_backward(dout, q, *kv, out, lse.mT, *into, *scores)
        dq, dk, dv = zip(*gradients, strict=True)
        return {"out": out, "dq": dq[0] + dq[1], "dk": torch.cat(dk, 1), "dv": torch.cat(dv, 1)}

    tensors = [x.float() for x in randn(4, 1, 16, 2, 64)]
    tensors[1] += 2
    results = torch.compile(ring, fullgraph=True, backend="aot_eager")(*tensors)
    qkv = [x.cpu().requires_grad_() for x in tensors[:3]]
    out = oracle.dense(*qkv, softmax_scale=0.1)["out"]
    expected = out, *torch.autograd.grad(out, qkv, tensors[3].cpu())
    torch.testing.assert_close(tuple(results.values()), expected, check_device=False, rtol=0, atol=1e-4)


def test_the_padding_helpers(flash_attn):
    padding, x, indices = flash_attn.bert_padding, randn(6, 2).requires_grad_(), int32([4, 1])
    rows, residual = padding.index_first_axis_residual(x, indices)
    assert torch.equal(rows, x[[4, 1]]) and torch.equal(rows, padding.index_first_axis(x, indices.long()))
    assert torch.autograd.grad(rows.sum() + residual.sum(), x)[0][:, 0].tolist() == [1, 2, 1, 1, 2, 1]
    assert torch.equal(padding.index_put_first_axis(rows, indices, 6), x * int32([0, 1, 0, 0, 1, 0])[:, None])
    lengths = int32([[1, 1, 0], [3, 0, 0]])
    tokens, indices, offsets, longest = padding.unpad_input_for_concatenated_sequences(
        x.view(2, 3, 2), lengths
    )
    assert (indices.tolist(), offsets.tolist(), longest) == ([0, 1, 3, 4, 5], [0, 1, 2, 5], 3)
    assert torch.equal(tokens, x[indices])


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_embedding(flash_attn, interleaved):
    tables, x, first = rotary(), randn(2, 3, 4, 64).float().requires_grad_(), int32([5, 20])
    apply = functools.partial(flash_attn.layers.rotary.apply_rotary_emb, interleaved=interleaved)
    cos, sin = tables.values()

    def check(turned, positions):
        expected = turn(x.detach().cpu().flatten(0, 1), positions, **tables, rotary_interleaved=interleaved)
        torch.testing.assert_close(turned.cpu().view(expected.shape), expected)

    check(apply(x, cos, sin), [0, 1, 2, 0, 1, 2])
    check(apply(x, cos, sin, seqlen_offsets=first), [5, 6, 7, 20, 21, 22])
    check(
        apply(x.flatten(0, 1), cos, sin, seqlen_offsets=first, cu_seqlens=int32([0, 2, 6])),
        [5, 6, 20, 21, 22, 23],
    )
    turned = x.clone()
    assert apply(turned, cos, sin, inplace=True, seqlen_offsets=29) is turned
    check(turned, [29, 30, 31] * 2)
    back = flash_attn.ops.triton.rotary.apply_rotary(x, cos, sin, 29, interleaved=interleaved, conjugate=True)
    torch.testing.assert_close(torch.autograd.grad(turned, x, x)[0], back)
    with pytest.raises(ValueError, match="A token has position 32, but cos has only 32 rows"):
        apply(x, cos, sin, seqlen_offsets=30)


def llama(implementation):
    from transformers import AutoModelForCausalLM, LlamaConfig

    sizes = {"hidden_size": 128, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = LlamaConfig(
        vocab_size=64, num_hidden_layers=1, initializer_range=0.1, eos_token_id=None, **sizes
    )
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, attn_implementation=implementation).to(DEVICE)


@pytest.mark.gpu_too
@pytest.mark.parametrize("implementation", ["flash_attention_2", "flash_attention_3"])
def test_transformers_that_has_looked_for_flash_attn_before(implementation, calls, monkeypatch):
    monkeypatch.setattr("transformers.utils.import_utils.is_torch_cuda_available", lambda: True)
    ids = torch.arange(16, device=DEVICE).view(2, 8)
    mask = (ids != 8) & (ids != 9)

    def run(model):
        logits = [model(ids).logits, model(ids, attention_mask=mask).logits[mask]]
        gradients = torch.autograd.grad(sum(x.square().mean() for x in logits), list(model.parameters()))
        return logits, gradients, model.generate(ids, attention_mask=mask, max_new_tokens=2, pad_token_id=0)

    with pytest.raises(ImportError, match="doesn't seem to be installed"):
        llama(implementation)
    with register_flash_attn():
        torch.testing.assert_close(run(llama(implementation)), run(llama("eager")), rtol=0, atol=1e-4)
    assert calls == [4, 3, 3, 3]
    with pytest.raises(ImportError, match="doesn't seem to be installed"):
        llama(implementation)


@pytest.mark.gpu_too
@pytest.mark.parametrize(
    "backend", ["flash", "flash_varlen", "_flash_varlen_3", pytest.param("_flash_3", marks=pytest.mark.gpu)]
)
def test_diffusers_that_has_looked_for_flash_attn_before(backend, calls):
    """diffusers puts `_flash_3` into an operator that is for CUDA alone."""
    pytest.importorskip("diffusers", reason="needs diffusers")
    from diffusers import attention_backend
    from diffusers.models.transformers.transformer_flux import FluxAttention

    torch.manual_seed(0)
    layer = FluxAttention(128, heads=2, dim_head=64, pre_only=True).to(DEVICE)
    x = randn(2, 8, 128).float()
    with torch.no_grad():
        expected = layer(x)
        with register_flash_attn(), attention_backend(backend):
            torch.testing.assert_close(layer(x), expected, rtol=0, atol=1e-4)
    assert calls == [3 if "varlen" in backend else 4]
    with pytest.raises(RuntimeError, match="not usable"), attention_backend(backend):
        pass


FIRST = """
import torch_bridge
torch_bridge.register_flash_attn()

import transformers.utils.import_utils
transformers.utils.import_utils.is_torch_cuda_available = lambda: True
from transformers.modeling_flash_attention_utils import lazy_import_flash_attention
from diffusers.models import attention_dispatch

for name, home in (("flash_attention_2", torch_bridge), ("flash_attention_3", torch_bridge.fa3)):
    assert getattr(transformers.utils, f"is_flash_attn_{name[-1]}_available")()
    assert lazy_import_flash_attention(name)[0][1] is home.flash_attn_varlen_func
assert attention_dispatch.flash_attn_func is torch_bridge.flash_attn_func
assert attention_dispatch.flash_attn_3_func is torch_bridge.fa3.flash_attn_func
"""


@pytest.mark.slow
def test_libraries_that_are_imported_afterwards_find_it_themselves():
    result = subprocess.run([sys.executable, "-c", FIRST], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
