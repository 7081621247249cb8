"""Models whose indexer chooses each query's keys, against transformers' eager attention.

At these sizes a mask is nearly always cheaper, so most tests say which way to take.
"""

import pytest
import torch
import transformers

from tests.bridge.adapters import test_transformers as dense
from tests.bridge.adapters.test_transformers import (
    BOTH,
    CU_SEQLENS,
    DIM,
    FAMILIES,
    HOLES,
    LEFT,
    LENGTH,
    PREDICATES,
    SAME_DOCUMENT,
    SPANS,
    TOKENS,
    assert_like_eager,
    assert_near,
    attend_plainly,
    forward,
    generation,
    layer_inputs,
    tiny,
)
from tests.support.tensors import DEVICE, one_worker
from torch_bridge._adapters.transformers import attention, indexer, latents
from torch_bridge._adapters.transformers.mask_interface import describe_mask

pytestmark = [one_worker, pytest.mark.gpu_too]
registered = dense.registered  # A fixture.
WAYS = "latents", "heads", "mask"
# With few heads, the indexer's ReLU gives many keys the same score.
MLA = FAMILIES["deepseek_v32"] | {"index_n_heads": 32, "mlp_layer_types": ["dense"]}
QWEN = {
    "num_hidden_layers": 1,
    "layer_types": ["indexed_attention"],
    "indexer_head_dim": DIM,
    "indexer_budget": 4,
    "indexer_compress_ratio": 2,
}
MODELS = {
    "deepseek_v32": MLA,
    "glm_moe_dsa": MLA
    | {"num_hidden_layers": 2, "mlp_layer_types": ["dense"] * 2, "indexer_types": ["full", "shared"]},
    "hy_v4": MLA,  # It has sinks.
    "axk2": MLA,
}


@pytest.fixture(autouse=True)
def models(monkeypatch):
    for name, sizes in MODELS.items():
        monkeypatch.setitem(FAMILIES, name, sizes)


@pytest.fixture
def taken(monkeypatch):
    """The way that each call takes."""
    ways, select, mask = [], indexer.selection_attention, attention.flash_attn

    def selected(q, k, v, *args, **options):
        ways.append("latents" if v is None else "heads")
        return select(q, k, v, *args, **options)

    monkeypatch.setattr(indexer, "selection_attention", selected)
    monkeypatch.setattr(attention, "flash_attn", lambda *a, **k: ways.append("mask") or mask(*a, **k))
    return ways


@pytest.fixture
def way(request, taken, monkeypatch):
    """Makes one way the cheapest, and checks that every call took it."""
    monkeypatch.setattr(indexer, "_is_cheaper", lambda cost, other: request.param != "mask")
    if request.param == "heads":
        monkeypatch.setattr(latents, "can_absorb", lambda *_: False)
    yield
    assert set(taken) == {request.param}


def by_way(*ways):
    return pytest.mark.parametrize("way", ways, indirect=True)


def with_gradients(present, **inputs):
    """An indexer gets no gradient."""
    run = forward(present, gradients=True, **inputs)
    return lambda model: {name: x for name, x in run(model).items() if x is not None}


# Whole models


@by_way(*WAYS)
def test_logits_and_gradients_with_padding(way):
    assert_like_eager("deepseek_v32", with_gradients(BOTH, attention_mask=BOTH))


@by_way("latents")
@pytest.mark.parametrize("family", ["glm_moe_dsa", pytest.param("hy_v4", marks=pytest.mark.slow), "axk2"])
def test_other_families_with_holes_in_the_padding(family, way):
    assert_like_eager(family, with_gradients(HOLES, attention_mask=HOLES))


@pytest.mark.slow
@pytest.mark.newest
@pytest.mark.skipif(not hasattr(transformers, "Qwen4TextConfig"), reason="this transformers has no Qwen 4")
@by_way("heads")
def test_grouped_heads_that_choose_runs_of_keys(way, monkeypatch):
    monkeypatch.setitem(FAMILIES, "qwen4_text", QWEN)
    assert_like_eager("qwen4_text", with_gradients(LEFT, attention_mask=LEFT))
    assert_like_eager("qwen4_text", generation(3))


@by_way(*WAYS)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_prefill_and_cached_decode(cache, way):
    assert_like_eager("deepseek_v32", generation(3, cache_implementation=cache, disable_compile=True))


@by_way("latents")
def test_chunked_prefill(way):
    assert_like_eager("deepseek_v32", generation(2, prefill_chunk_size=6), generation(2))


@by_way("latents")
def test_packed_documents_choose_among_their_own_keys(way):
    offsets, tokens = CU_SEQLENS[:3], TOKENS[:1]
    inputs = {"position_ids": dense.POSITIONS[:1], "cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}

    def packed(model):
        return {"out": model(tokens, **inputs, use_cache=False).logits}

    def alone(model):
        return {"out": torch.cat([model(x).logits for x in tokens.split([5, 7], 1)], 1)}

    assert_like_eager("deepseek_v32", packed, alone)


@pytest.mark.slow
@pytest.mark.newest
@by_way("latents", "mask")
def test_a_compiled_model(way):
    def run(model):
        torch.compiler.reset()
        model.compile(fullgraph=True, backend="aot_eager")
        return with_gradients(BOTH, attention_mask=BOTH, use_cache=False)(model)

    assert_like_eager("deepseek_v32", run, with_gradients(BOTH, attention_mask=BOTH))


@pytest.mark.slow
@by_way("latents")
def test_checkpointing_under_autocast(way):
    def run(model):
        model.float().train().gradient_checkpointing_enable()
        with torch.autocast(DEVICE, torch.bfloat16):
            return with_gradients(BOTH, attention_mask=BOTH, use_cache=False)(model)

    every_key = {"index_topk": LENGTH}  # So that no rounding changes the choice.
    ours, plain = (run(tiny("deepseek_v32", x, **every_key)) for x in ("pallas", "eager"))
    exact = tiny("deepseek_v32", "eager", torch.float32, **every_key)
    for name, x in with_gradients(BOTH, attention_mask=BOTH)(exact).items():
        assert (ours[name] - x).norm() <= 2 * (plain[name] - x).norm(), name


def test_a_projection_that_is_no_plain_matrix_is_not_absorbed(taken, monkeypatch):
    def run(model):
        layer = model.model.layers[0].self_attn
        layer.kv_b_proj = torch.nn.Sequential(layer.kv_b_proj, torch.nn.Tanh())
        return forward(BOTH, attention_mask=BOTH)(model)

    monkeypatch.setattr(indexer, "_is_cheaper", lambda cost, other: True)
    assert_like_eager("deepseek_v32", run)
    assert taken == ["heads"]


def test_only_the_stock_layer_on_pallas_passes_latents():
    layer = tiny("deepseek_v32").model.layers[0].self_attn
    given = torch.zeros(1, 1, 3, 16).to(layer.kv_b_proj.weight), torch.zeros(1, 1, 3, DIM // 2, device=DEVICE)
    assert layer.expand_kv(*given)[0] is given[0]
    assert tiny("deepseek_v32", "eager").model.layers[0].self_attn.expand_kv(*given)[0].shape == (
        1,
        2,
        3,
        DIM,
    )
    layer.__class__ = type("Subclass", (type(layer),), {})
    assert layer.expand_kv(*given)[0].shape == (1, 2, 3, DIM)


# Which way is taken


@pytest.mark.parametrize(
    ("layer", "queries", "keys", "trains", "expected"),
    [
        ("latent", 8192, 8192, False, "mask"),
        ("latent", 16384, 16384, False, "latents"),
        ("latent", 16384, 16384, True, "mask"),
        ("latent", 32768, 32768, True, "latents"),
        ("latent", 1024, 16384, False, "latents"),
        ("latent", 1, 256, False, "mask"),
        ("latent", 1, 1024, False, "latents"),
        ("quantized", 65536, 65536, False, "mask"),
        ("quantized", 1, 2048, False, "mask"),
        ("quantized", 1, 4096, False, "heads"),
        ("grouped", 16384, 16384, False, "mask"),
        ("grouped", 65536, 65536, False, "heads"),
        ("grouped", 1, 4096, False, "heads"),
    ],
)
def test_the_way_at_full_size(layer, queries, keys, trains, expected, monkeypatch):
    """The top 2,048 keys for the heads of DeepSeek V3.2, and for 16 heads on 2 KV heads."""
    monkeypatch.setattr(indexer, "_attend_to_latents", lambda *_: "latents")
    monkeypatch.setattr(indexer, "_attend", lambda *_: "heads")
    config = transformers.DeepseekV32Config(num_hidden_layers=1, attn_implementation="pallas")
    with torch.device("meta"):
        module = (
            torch.nn.Module()
            if layer == "grouped"
            else transformers.DeepseekV32Model(config).layers[0].self_attn
        )
        heads = [(16, 256), (2, 256), (2, 256)] if layer == "grouped" else [(128, 192), (1, 512), (1, 64)]
        q, k, v = (torch.empty(1, n, *x) for n, x in zip((queries, keys, keys), heads, strict=True))
        indices = torch.empty(1, 1, queries, 2048)
    config.quantization_config = {} if layer == "quantized" else None
    seen = describe_mask(1, queries, keys, mask_function=dense.CAUSAL)
    options = {"softcap": None, "dropout_rate": 0.0, "deterministic": False}
    chosen = indexer.attend_if_cheaper(module.train(trains), q, k, v, seen, indices, options)
    assert (chosen or "mask") == expected


# The attention function

INDEX = torch.arange(LENGTH, device=DEVICE)
# With later keys, a repeat, and some out of range.
INDICES = torch.stack([INDEX, INDEX - 2, INDEX - 7, INDEX + 1, INDEX, INDEX + LENGTH], -1).expand(2, -1, -1)
CHOSEN = (INDICES[:, None, :, :, None] == INDEX).any(-2)


@by_way("heads", "mask")
@pytest.mark.parametrize("mask", ["none", "booleans", "description", "offsets"])
def test_keys_that_the_mask_hides_stay_hidden(mask, way):
    given, options, seen = None, {"is_causal": True}, SAME_DOCUMENT
    if mask == "none":
        seen = INDEX[:, None] >= INDEX
    elif mask == "booleans":
        given = seen
    elif mask == "offsets":
        options |= {"cu_seq_lens_q": CU_SEQLENS, "cu_seq_lens_k": CU_SEQLENS}
    else:
        given = describe_mask(2, 12, 12, mask_function=PREDICATES["window"][0](), device=DEVICE)
        seen = given == 0
    ours, _ = attention.attention(torch.nn.Module(), *layer_inputs(), given, indices=INDICES, **options)
    assert_near(ours, attend_plainly(*layer_inputs(), seen & CHOSEN))
    assert mask != "description" or given.mask is None  # The next layer has other indices.


@pytest.mark.parametrize("name", PREDICATES)
def test_a_description_shows_what_its_mask_does(name):
    for queries, keys, *offsets in SPANS.values():
        for padding in (None, BOTH.bool(), HOLES.bool()):
            options = {"mask_function": PREDICATES[name][0](), "attention_mask": padding, "device": DEVICE}
            seen = describe_mask(2, queries, keys, *offsets, **options)
            columns = torch.randint(keys, (2, 1, queries, 20), device=DEVICE)
            assert torch.equal(seen.shows(columns, keys), (seen == 0).gather(-1, columns))


@pytest.mark.parametrize(
    "option",
    [
        {"softcap": 1.0},
        {"dropout": 0.5},
        {"deterministic": True},
        {"position_bias": CHOSEN.float()},
        {"attention_mask": CHOSEN.float()},
        {"attention_mask": CHOSEN.expand(-1, 2, -1, -1)},
        {"indices": INDICES[:, None].expand(-1, 2, -1, -1)},
    ],
    ids=["softcap", "dropout", "deterministic", "bias", "floats", "a mask by head", "indices by head"],
)
def test_what_the_selection_kernels_lack_keeps_the_mask(option, monkeypatch):
    masks = []
    monkeypatch.setattr(indexer, "_is_cheaper", lambda cost, other: True)
    monkeypatch.setattr(attention, "flash_attn", lambda q, k, v, mask, **_: masks.append(mask) or q)
    keywords = {"attention_mask": None, "indices": INDICES} | option
    attention.attention(torch.nn.Module(), *layer_inputs(), **keywords)
    assert len(masks) == 1 and (masks[0] == CHOSEN).all()


@by_way("heads")
def test_direct_launch_gets_the_keys_where_they_lie(way, monkeypatch):
    monkeypatch.setattr(indexer, "launches_directly", lambda device: True)
    keys, select = [], indexer.selection_attention
    monkeypatch.setattr(indexer, "selection_attention", lambda *a, **k: keys.append(a[1]) or select(*a, **k))
    q, k, v = layer_inputs()
    ours, _ = attention.attention(torch.nn.Module(), q[:, :, -1:], k, v, None, indices=INDICES[:, -1:])
    assert_near(ours, attend_plainly(q, k, v, CHOSEN)[:, -1:])
    assert keys[0].ndim == 4 and keys[0].data_ptr() == k.data_ptr()
