"""Packed documents in transformers' models, against each document alone under eager attention."""

import copy
import io
import itertools
import threading

import pytest
import torch
import transformers
from transformers import AutoModel, DataCollatorWithFlattening, masking_utils

from tests.bridge.adapters import test_transformers as unpacked
from tests.bridge.adapters.test_transformers import DIM, DTYPE, SIZES, rows
from tests.support.tensors import DEVICE, one_worker

pytestmark = [one_worker, pytest.mark.slow, pytest.mark.newest]
calls, registered = unpacked.calls, unpacked.registered  # Fixtures.
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}  # With all in use, no rounding changes a route.
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 5},
    "llama4_text": {"attention_chunk_size": 4, "intermediate_size_mlp": 32, "moe_layers": []},
    "gpt_oss": {"sliding_window": 5, **EXPERTS},
    "afmoe": {"sliding_window": 5, "num_dense_layers": 2, "global_attn_every_n_layers": 2},
    "opt": {"ffn_dim": 32, "word_embed_proj_dim": 2 * DIM, "init_std": 0.1},
    "biogpt": {},
    "ministral3": {},
    "gpt_bigcode": {},
    "persimmon": {},
    "modernbert": {"local_attention": 6, "cls_token_id": None, "sep_token_id": None},
    "bert": {},
    "layoutlm": {},
}
TOKENS = torch.randint(1, SIZES["vocab_size"], (2, 16), generator=torch.Generator().manual_seed(0)).to(DEVICE)
TWO_DOCUMENTS = "0123456780123456"


def tiny(family, attention="pallas", kind=AutoModel, **changes):
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family] | changes)
    torch.manual_seed(0)
    model = kind.from_config(config, attn_implementation=attention, experts_implementation="eager")
    for parameter in model.parameters():
        if parameter.ndim > 1:  # Some families ignore `initializer_range`, and would attend evenly.
            parameter.data.normal_(std=parameter.shape[-1] ** -0.5)
    return model.to(DEVICE, DTYPE).eval()


def assert_near(ours, exact):
    error = (ours.float() - exact.float()).norm(dim=-1) / exact.float().norm(dim=-1)
    assert error.max() <= max(8 * torch.finfo(DTYPE).eps, 1e-4)


def batch(*patterns):
    """The inputs for rows of positions, in which "." is padding."""
    inputs = {"input_ids": TOKENS[: len(patterns), : len(patterns[0])]}
    inputs["position_ids"] = rows(*(x.replace(".", "0") for x in patterns))
    if "." in "".join(patterns):
        inputs["attention_mask"] = rows(*([x != "." for x in pattern] for pattern in patterns))
    return inputs


def alone(family, inputs, **changes):
    """The outputs of the tokens that are no padding, with a forward for each run of positions from 0."""
    model, positions = tiny(family, "eager", **changes).float(), inputs["position_ids"]
    real = inputs.get("attention_mask", torch.ones_like(positions)).bool()
    tokens, starts = inputs["input_ids"][real], (positions[real] == 0).nonzero().flatten().tolist()
    spans = itertools.pairwise([*starts, len(tokens)])
    return torch.cat([model(tokens[None, start:end])[0][0] for start, end in spans])


@torch.no_grad()
def assert_as_if_alone(family, inputs, model=None, **more):
    out = (tiny(family) if model is None else model)(**inputs, **more)[0]
    real = inputs.get("attention_mask", torch.ones_like(inputs["position_ids"])).bool()
    assert_near(out[real], alone(family, inputs))


def flattened(*lengths, **options):
    documents = [{"input_ids": x.tolist()} for x in TOKENS[0, : sum(lengths)].split(lengths)]
    inputs = DataCollatorWithFlattening(**options)(documents)
    return {name: x.to(DEVICE) if torch.is_tensor(x) else x for name, x in inputs.items() if name != "labels"}


def offsets_of(inputs):
    starts = (inputs["position_ids"].flatten() == 0).nonzero().flatten().tolist()
    offsets = torch.tensor([*starts, inputs["input_ids"].numel()], dtype=torch.int32, device=DEVICE)
    return {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets.clone()}


@pytest.mark.parametrize(
    ("family", "other_row"),
    [
        ("llama", "0123456789......"),
        ("llama", ".....01234501234"),
        ("llama", "012.34..0012.3.."),
        ("mistral", "...0123456012..."),
        ("llama4_text", "...0123450123456"),
        ("modernbert", "0123456012......"),
    ],
)
def test_hard_case_44_documents_are_apart_beside_padding(family, other_row):
    assert_as_if_alone(family, batch(TWO_DOCUMENTS, other_row))


@pytest.mark.parametrize("family", ["llama", "llama4_text", "gpt_bigcode"])
@pytest.mark.parametrize("by", ["positions", "positions and padding", "offsets"])
def test_hard_case_44_documents_are_apart_in_an_empty_static_cache(family, by):
    model = tiny(family)
    inputs = batch(TWO_DOCUMENTS, "..01234012345601" if "padding" in by else "0120123456012345")
    more = offsets_of(inputs) if by == "offsets" else {}
    cache = transformers.StaticCache(model.config, max_cache_len=24)
    assert_as_if_alone(family, inputs, model, **with_cache(cache), **more)


def with_cache(cache):
    """transformers has renamed the argument."""
    return {
        "cache" if hasattr(masking_utils, "find_first_full_attention_index") else "past_key_values": cache
    }


@pytest.mark.parametrize("family", ["llama", "mistral", "llama4_text"])
@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
@torch.no_grad()
def test_hard_case_44_a_cache_belongs_to_the_document_that_goes_on(family, static):
    model, inputs = tiny(family), batch(TWO_DOCUMENTS, "0123456012301234")
    cache = (transformers.StaticCache if static else transformers.DynamicCache)(
        config=model.config, **{"max_cache_len": 24} if static else {}
    )
    parts = [{name: x[:, part] for name, x in inputs.items()} for part in (slice(6), slice(6, None))]
    out = torch.cat([model(**part, **with_cache(cache))[0] for part in parts], 1)
    assert_near(out.flatten(0, 1), alone(family, inputs))


@torch.no_grad()
def test_hard_case_44_a_cache_of_several_documents_goes_on_only_with_their_bounds():
    model, inputs = tiny("llama"), batch(TWO_DOCUMENTS)
    prompt, step = ({name: x[:, part] for name, x in inputs.items()} for part in (slice(15), slice(15, 16)))
    cache = model(**prompt)[1]
    with pytest.raises(NotImplementedError, match="cache holds packed documents"):
        model(**step, **with_cache(cache))

    offsets = {"cu_seq_lens_q": rows("001")[0].int(), "cu_seq_lens_k": rows([0, 9, 16])[0].int()}
    for bounds in (offsets, {"attention_mask": rows("0" * 9 + "1" * 7).bool()[:, None, None]}):
        out = model(**step, **with_cache(copy.deepcopy(cache)), **bounds)[0]
        assert_near(out[0], alone("llama", inputs)[-1:])

    cache = transformers.StaticCache(model.config, max_cache_len=24)
    model(**prompt, **with_cache(cache))
    cache.reset()
    for part in (slice(6), slice(6, 9)):
        out = model(TOKENS[:1, part], **with_cache(cache))[0]
    assert_near(out[0], alone("llama", inputs)[6:9])


@pytest.mark.parametrize("by", ["positions", "offsets"])
@torch.no_grad()
def test_hard_case_44_a_cache_that_a_compiled_forward_packed_does_not_go_on(by):
    torch.compiler.reset()
    model = tiny("llama", num_hidden_layers=1)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    options = {"return_flash_attn_kwargs": by == "offsets"}
    cache = compiled(**flattened(9, 6, **options))[1]
    for call in (model,) if DEVICE == "cuda" or by == "offsets" else (model, compiled):
        with pytest.raises(RuntimeError, match="cache holds packed documents"):
            call(TOKENS[:1, 15:], **with_cache(cache))
    for call in (model, compiled):
        out = call(TOKENS[:1, 15:], **with_cache(compiled(**flattened(15, **options))[1]))[0]
        assert_near(out[0], alone("llama", flattened(16), num_hidden_layers=1)[-1:])


@pytest.mark.parametrize("family", ["modernbert", "bert"])
def test_hard_case_44_an_encoder_keeps_a_flattened_batch_apart(family, calls):
    assert_as_if_alone(family, flattened(9, 1, 6))
    assert calls == [{"varlen_attention"}] * 2


@torch.no_grad()
def test_hard_case_44_cross_attention_sees_the_whole_source():
    changes, inputs = {"is_decoder": True, "add_cross_attention": True}, flattened(9, 7)
    source = torch.randn(1, 16, 2 * DIM, generator=torch.Generator().manual_seed(1)).to(DEVICE, DTYPE)
    shown = {"encoder_attention_mask": torch.ones_like(TOKENS[:1])}
    out = tiny("bert", **changes)(**inputs, encoder_hidden_states=source, **shown)[0]
    eager = tiny("bert", "eager", **changes).float()
    each = [eager(x, encoder_hidden_states=source.float())[0] for x in inputs["input_ids"].split([9, 7], 1)]
    assert_near(out, torch.cat(each, 1))


def test_hard_case_44_packed_sources_of_an_encoder_decoder_are_refused():
    sizes = {"encoder": SIZES, "decoder": SIZES, "vocab_size": SIZES["vocab_size"]}
    model = AutoModel.from_config(
        transformers.T5GemmaConfig(**copy.deepcopy(sizes)), attn_implementation="pallas"
    )
    with pytest.raises(NotImplementedError, match="cross attention"):
        model.to(DEVICE, DTYPE)(**flattened(9, 7), decoder_input_ids=TOKENS[:1])


def test_hard_case_44_documents_are_apart_under_a_mask_of_another_pattern():
    def forward(model, input_ids, position_ids=None, **_):
        embeds = model.embed_tokens(input_ids)
        mask = masking_utils.create_causal_mask(
            model.config, embeds, torch.ones_like(input_ids), None, or_mask_function=ahead
        )
        return transformers.LlamaModel.forward(model, None, mask, position_ids, inputs_embeds=embeds)

    def ahead(batch, head, q, kv):
        return kv == q + 1

    config, inputs = tiny("llama").config, flattened(9, 7)
    model = type("Ahead", (transformers.LlamaModel,), {"forward": forward})(config).to(DEVICE, DTYPE)
    with torch.no_grad():
        each = [model(x)[0] for x in inputs["input_ids"].split([9, 7], 1)]
        assert_near(model(**inputs)[0], torch.cat(each, 1))


@pytest.mark.parametrize(
    ("family", "positions", "masked"),
    [
        ("llama", "0000123456789", True),
        ("llama", "0000000000000", True),
        ("llama", "0122223455789", True),
        ("gpt_bigcode", "0000123456789", True),
        ("modernbert", "0000123456789", True),
        ("gpt_bigcode", "0000000000000", False),
        ("llama", "9876543210", True),
        ("modernbert", "4172093865", True),
    ],
)
@torch.no_grad()
def test_hard_case_45_positions_that_only_repeat_or_are_shuffled_are_no_restart(
    family, positions, masked, calls
):
    inputs = batch(positions)
    if masked:
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    assert_near(tiny(family)(**inputs)[0], tiny(family, "sdpa").float()(**inputs)[0])
    assert calls == [{"flash_attn"}] * 2


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_hard_case_45_generation_from_positions_that_only_repeat(cache):
    inputs = batch("0000123456") | {"attention_mask": torch.ones_like(TOKENS[:1, :10])}
    options = {"max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True}
    ours, stock = (
        tiny("llama", attention, transformers.AutoModelForCausalLM)
        .generate(**inputs, **options, cache_implementation=cache, disable_compile=True)
        .logits[0]
        for attention in ("pallas", "sdpa")
    )
    assert_near(ours, stock)


@pytest.mark.parametrize("family", ["llama", "opt"])
@pytest.mark.parametrize("lengths", [(1, 1, 14), (7, 1, 1, 7), (14, 1, 1)], ids=str)
def test_hard_case_45_documents_of_one_token_stay_apart(family, lengths):
    assert_as_if_alone(family, flattened(*lengths))


@pytest.mark.parametrize(
    "family", ["ministral3", "gpt_bigcode", "persimmon", "gpt_oss", "opt", "biogpt", "afmoe", "llama4_text"]
)
@pytest.mark.parametrize("use_cache", [True, False])
def test_hard_case_46_a_flattened_batch_is_apart_whoever_is_told_the_positions(family, use_cache):
    assert_as_if_alone(family, flattened(9, 7), use_cache=use_cache)


@torch.no_grad()
def test_hard_case_46_offsets_hold_where_no_layer_hands_them_on():
    model, inputs = tiny("persimmon"), flattened(9, 7, return_flash_attn_kwargs=True)
    inputs["position_ids"] = torch.arange(16, device=DEVICE)[None]  # Rotary embeddings see only distances.
    for layer in model.layers:
        layer.register_forward_pre_hook(
            lambda _, args, kwargs: (args, {x: kwargs[x] for x in kwargs if "cu_seq" not in x}),
            with_kwargs=True,
        )
    assert_near(model(**inputs)[0][0], alone("persimmon", flattened(9, 7)))


@pytest.mark.parametrize(
    "route", ["switched", "assigned", "dispatched", "unpickled", "forward", "by place", "thread"]
)
def test_hard_case_46_the_positions_are_seen_however_the_model_is_called(route, monkeypatch):
    kind = transformers.GPTBigCodeModel
    unwatched = kind.forward.__wrapped__ if hasattr(kind.forward, "watches_packing") else kind.forward
    monkeypatch.setattr(kind, "forward", unwatched)
    model = call = tiny(
        "gpt_bigcode", "eager" if route in ("switched", "assigned", "dispatched") else "pallas"
    )
    if route == "dispatched":  # As accelerate does for a `device_map`.
        model.forward = model.forward
    if route in ("switched", "dispatched"):
        model.set_attn_implementation("pallas")
    elif route == "assigned":
        model.config._attn_implementation = "pallas"
    elif route == "unpickled":
        torch.save(model, file := io.BytesIO())
        kind.forward = unwatched  # As in a new process.
        call = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    elif route == "forward":
        call = model.forward
    elif route == "by place":
        call = lambda input_ids, position_ids: model(input_ids, None, None, None, position_ids)  # noqa: E731
    else:  # Another thread's forward runs between this one's start and its mask.
        other = threading.Thread(target=model, args=(TOKENS[:1],))
        model.wte.register_forward_hook(lambda *_: None if other.ident else (other.start(), other.join())[1])
    assert_as_if_alone("gpt_bigcode", flattened(9, 7), call)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@torch.no_grad()
def test_hard_case_46_a_model_that_makes_its_own_mask_refuses_restarts(compiled):
    if compiled and DEVICE == "cuda":
        pytest.skip("a failed assertion on the device ends the CUDA context")
    torch.compiler.reset()
    model = tiny("layoutlm", num_hidden_layers=1)
    if compiled:
        model.compile(fullgraph=True, backend="eager")
    assert_near(model(**flattened(16))[0][0], alone("layoutlm", flattened(16), num_hidden_layers=1))
    with pytest.raises(RuntimeError, match="cannot keep packed documents apart"):
        model(**flattened(9, 7))


def test_hard_case_46_a_failed_forward_leaves_no_positions_behind():
    model, inputs = tiny("gpt_bigcode"), flattened(9, 7)
    with pytest.raises(ValueError, match="exactly one of"):
        model(position_ids=inputs["position_ids"])
    embeds = model.wte(inputs["input_ids"])
    assert masking_utils.create_causal_mask(model.config, embeds, None, None).segment_ids is None


@torch.no_grad()
def test_hard_case_46_masks_made_before_the_forward_are_packed_too():
    model, inputs = tiny("modernbert"), flattened(9, 7)
    arguments = model.config, model.embeddings(inputs["input_ids"]), None
    masks = {
        "full_attention": masking_utils.create_bidirectional_mask(*arguments),
        "sliding_attention": masking_utils.create_bidirectional_sliding_window_mask(*arguments),
    }
    assert_near(model(**inputs, attention_mask=masks)[0][0], alone("modernbert", inputs))


@torch.no_grad()
def test_hard_case_44_a_layer_is_heard_when_no_model_is_running():
    model, inputs = tiny("llama"), batch(TWO_DOCUMENTS, "...0123401234...")
    hidden, positions = model.embed_tokens(inputs["input_ids"]), inputs["position_ids"]
    mask = masking_utils.create_causal_mask(model.config, hidden, inputs["attention_mask"], None)
    rotary = model.rotary_emb(hidden, positions)
    for layer in model.layers:
        hidden = layer(hidden, attention_mask=mask, position_ids=positions, position_embeddings=rotary)
    assert_near(model.norm(hidden)[inputs["attention_mask"].bool()], alone("llama", inputs))


def test_hard_case_46_gradients_under_checkpointing():
    inputs, model = batch(TWO_DOCUMENTS, "0123401234......"), tiny("persimmon").train()
    model.gradient_checkpointing_enable()
    embeds = model.embed_tokens(inputs.pop("input_ids")).detach().requires_grad_()
    model(inputs_embeds=embeds, **inputs)[0][0, 9:, 0].sum().backward()
    assert embeds.grad.ne(0).any(-1).tolist() == [[False] * 9 + [True] * 7, [False] * 16]


@pytest.mark.parametrize(
    ("family", "case"),
    [
        ("gpt_bigcode", "padded"),
        ("modernbert", "flattened"),
        ("llama", "static"),
        ("llama", "offsets"),
        ("llama", "static offsets"),
    ],
)
def test_hard_case_46_documents_are_apart_in_one_compiled_graph(family, case):
    torch.compiler.reset()
    model = tiny(family)
    inputs = batch(TWO_DOCUMENTS, "..0123401234...." if case == "padded" else "0120123456012345")
    more = offsets_of(inputs) if "offsets" in case else {}
    if "static" in case:
        cache = transformers.StaticCache(model.config, max_cache_len=24)
        cache.early_initialization(2, 1, DIM, DTYPE, DEVICE)
        more |= with_cache(cache)
    assert_as_if_alone(family, inputs, torch.compile(model, fullgraph=True, backend="eager"), **more)


@pytest.mark.parametrize("positions", [False, True])
@torch.no_grad()
def test_a_padded_forward_reads_from_the_device_once(positions, monkeypatch):
    class Reads(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            names.append(function.__name__)
            return function(*args, **kwargs or {})

    model, inputs, names = tiny("llama"), batch("0123456789", "...0123456"), []
    monkeypatch.setattr(
        "torch_bridge._adapters.transformers.attention.flash_attn", lambda q, k, v, **options: q
    )
    with Reads():
        model(**inputs if positions else inputs | {"position_ids": None})
    assert sum(map(names.count, ("tolist", "item", "__bool__", "nonzero"))) == 1
