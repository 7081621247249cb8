"""`attn_implementation="pallas"` against transformers' eager attention.

Each new mix of options compiles, so the many kinds of mask are compared as masks, without a kernel.
"""

import copy
import os
import runpy
import sys
from pathlib import Path

import pytest
import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer, masking_utils

from tests.support.tensors import DEVICE, one_worker
from torch_bridge import register_transformers
from torch_bridge._adapters.transformers import attention
from torch_bridge._adapters.transformers.mask_interface import describe_mask
from torch_bridge._adapters.transformers.visibility import Visibility

pytestmark = one_worker
DTYPE, DIM = (torch.bfloat16, 64) if DEVICE == "cuda" else (torch.float32, 16)
LENGTH, WINDOW, VOCABULARY = 12, 5, 64
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 2 * DIM,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": DIM,
    "initializer_range": 0.1,  # Large enough that the weights of attention are far from even.
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": WINDOW},
    "gemma2": {"sliding_window": WINDOW, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 8},
    # With every expert in use, no rounding can change a token's route.
    "gpt_oss": {"sliding_window": WINDOW, "num_local_experts": 2, "num_experts_per_tok": 2},
    # Not ReLU, whose gradient jumps with a rounding.
    "t5": {
        "d_ff": 32,
        "num_decoder_layers": 2,
        "feed_forward_proj": "gelu",
        "dropout_rate": 0.0,
        "decoder_start_token_id": 0,
    },
    "modernbert": {"local_attention": 6, "cls_token_id": None, "sep_token_id": None},
    "bloom": {},
    "inkling2_text": {
        "swa_num_attention_heads": 2,
        "swa_num_key_value_heads": 1,
        "swa_head_dim": DIM,
        "sliding_window_size": WINDOW,
        "layer_types": ["hybrid_sliding", "hybrid"],
        "unpadded_vocab_size": VOCABULARY,
        "moe_intermediate_size": 16,
        "n_routed_experts": 2,
        "num_experts_per_tok": 2,
    },
    "deepseek_v32": {
        "num_hidden_layers": 1,  # So that the indexer's input, and its choice, is the same for any attention.
        "num_key_value_heads": 2,
        "head_dim": DIM // 2,
        "qk_rope_head_dim": DIM // 2,
        "qk_nope_head_dim": DIM // 2,
        "v_head_dim": DIM,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "index_head_dim": DIM,
        "index_topk": 4,
    },
}


def rows(*patterns):
    return torch.tensor([[int(x) for x in pattern] for pattern in patterns], device=DEVICE)


TOKENS = torch.randint(1, VOCABULARY, (2, LENGTH), generator=torch.Generator().manual_seed(0)).to(DEVICE)
FULL = rows("111111111111", "111111111111")
LEFT = rows("000011111111", "111111111111")
BOTH = rows("000011111111", "111111111000")
HOLES = rows("001101111111", "111111100011")
POSITIONS = rows("012340123456", "012001234567")
CU_SEQLENS = torch.tensor([0, 5, 12, 15, 16, 24], dtype=torch.int32, device=DEVICE)
DOCUMENTS = (POSITIONS == 0).cumsum(-1)
SAME_DOCUMENT = (DOCUMENTS[:, :, None] == DOCUMENTS[:, None, :]).tril()[:, None]


@pytest.fixture(autouse=True, scope="module")
def registered():
    register_transformers()
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # Idle OpenMP threads spin, and would take the cores from XLA's.
    yield
    torch.set_num_threads(threads)


def tiny(family, attention="pallas", dtype=DTYPE, **changes):
    """A model with random weights, which are the same for every attention and dtype."""
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family] | changes)
    kind = {"t5": AutoModelForSeq2SeqLM, "modernbert": AutoModel}.get(family, AutoModelForCausalLM)
    torch.manual_seed(0)
    model = kind.from_config(config, attn_implementation=attention, experts_implementation="eager")
    for parameter in model.parameters():
        parameter.data = parameter.data.to(DTYPE).to(dtype)
    return model.to(DEVICE).eval()


def assert_like_eager(family, run, run_eager=None, **changes):
    """Against eager attention in float32, each result errs about as much as eager's in its own dtype."""
    ours = run(tiny(family, **changes))
    exact = (run_eager or run)(tiny(family, "eager", torch.float32, **changes))
    plain = exact if torch.float32 == DTYPE else (run_eager or run)(tiny(family, "eager", **changes))
    assert ours.keys() == exact.keys()
    rounding = 2 * torch.finfo(DTYPE).eps if torch.float32 != DTYPE else 1e-4
    for name, x in exact.items():
        error, plain_error = ((y[name].float() - x).norm() for y in (ours, plain))
        assert error <= 2 * plain_error + rounding * x.norm(), name


def forward(present=FULL, gradients=False, **inputs):
    """Runs a model for its outputs at the tokens that are present, and for every parameter's gradient."""

    def run(model):
        cast = {
            name: x.to(model.dtype) if torch.is_tensor(x) and x.is_floating_point() else x
            for name, x in inputs.items()
        }
        with torch.set_grad_enabled(gradients):
            out = model(TOKENS, **cast)[0][present.bool()].float()
        if not gradients:
            return {"out": out}
        out.backward(torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(DEVICE))
        return {"out": out.detach()} | {name: x.grad for name, x in model.named_parameters()}

    return run


def additive(seen):
    return torch.zeros(seen.shape, device=DEVICE).masked_fill(~seen, torch.finfo(torch.bfloat16).min)


def test_hard_case_38_a_float_mask_with_left_padding():
    """The padding's rows have the lowest float on every key, and the loss reaches them too."""
    seen = LEFT.bool()[:, None, None].expand(-1, 1, LENGTH, -1).tril()
    assert_like_eager("llama", forward(gradients=True, attention_mask=additive(seen)))


@pytest.fixture
def calls(monkeypatch):
    """The name of each attention function that is called, with the options that it gets as tensors."""
    made = []

    def watch(name, function):
        def watched(*args, **options):
            made.append({name, *(x for x, value in options.items() if isinstance(value, torch.Tensor))})
            return function(*args, **options)

        monkeypatch.setattr(attention, name, watched)

    for name in ("flash_attn", "varlen_attention"):
        watch(name, getattr(attention, name))
    return made


# Whole models


@pytest.mark.slow
@pytest.mark.skipif(os.environ.get("HF_HUB_OFFLINE") == "1", reason="downloads a model, and HF_HUB_OFFLINE=1")
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_pretrained_models_give_the_greedy_tokens_of_eager_attention(name, calls):
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    prompts = ["The capital of France is", "Monday, Tuesday, Wednesday, Thursday, Friday,"]
    batch = tokenizer(prompts, padding=True, return_tensors="pt").to(DEVICE)
    assert not batch.attention_mask.all()
    model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="pallas", dtype=torch.float32)
    options = {"max_new_tokens": 3, "do_sample": False, "pad_token_id": tokenizer.pad_token_id}

    ours = model.to(DEVICE).generate(**batch, **options)
    model.set_attn_implementation("eager")
    assert ours.tolist() == model.generate(**batch, **options).tolist()
    assert "Saturday" in tokenizer.decode(ours[1])
    assert calls == [{"flash_attn", "kv_starts", "kv_lengths"}] * 3 * model.config.num_hidden_layers


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
def test_logits_and_gradients_with_windows_softcap_sinks_and_padding(family):
    assert_like_eager(family, forward(BOTH, gradients=True, attention_mask=BOTH))


@pytest.mark.parametrize("gradients", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_encoder_and_cross_attention_with_a_learned_position_bias(gradients):
    inputs = {"attention_mask": BOTH, "decoder_input_ids": TOKENS.flip(0), "decoder_attention_mask": LEFT}
    assert_like_eager("t5", forward(LEFT, gradients, **inputs))


def test_an_encoder_with_a_window_on_both_sides():
    assert_like_eager("modernbert", forward(BOTH, attention_mask=BOTH), layer_types=["sliding_attention"] * 2)


def test_holes_in_the_padding_are_hidden():
    assert_like_eager("llama", forward(HOLES, attention_mask=HOLES))


@pytest.mark.parametrize(
    "inputs",
    [
        {"use_cache": False},  # transformers finds the restarts itself.
        {"use_cache": True},
        {"attention_mask": FULL},
        {"cu_seq_lens_q": CU_SEQLENS, "cu_seq_lens_k": CU_SEQLENS, "max_length_q": 8, "max_length_k": 8},
    ],
    ids=["no cache", "cache", "mask of ones", "cu_seq_lens"],
)
def test_packed_sequences_do_not_see_each_other(inputs, calls):
    ours = forward(gradients=True, position_ids=POSITIONS, **inputs)
    eager = forward(gradients=True, position_ids=POSITIONS, attention_mask=additive(SAME_DOCUMENT))
    assert_like_eager("llama", ours, eager)
    assert calls == [{"varlen_attention"}] * 2


def test_cu_seq_lens_hold_beside_padding():
    ours = forward(BOTH, attention_mask=BOTH, cu_seq_lens_q=CU_SEQLENS, cu_seq_lens_k=CU_SEQLENS)
    eager = forward(BOTH, attention_mask=additive(SAME_DOCUMENT & BOTH.bool()[:, None, None]))
    assert_like_eager("llama", ours, eager)


@pytest.mark.parametrize("boolean", [True, False])
def test_a_4d_mask_replaces_the_causal_one(boolean):
    seen = SAME_DOCUMENT.mT & LEFT.bool()[:, None, :, None] & LEFT.bool()[:, None, None]  # With empty rows.
    ours = forward(LEFT, gradients=not boolean, attention_mask=seen if boolean else additive(seen))
    assert_like_eager("llama", ours, forward(LEFT, gradients=not boolean, attention_mask=additive(seen)))


def test_a_model_with_attention_of_its_own_gets_the_eager_mask():
    assert_like_eager("bloom", forward(BOTH, attention_mask=BOTH))


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("falcon", {}),
        ("gptj", {"rotary_dim": 8}),
        ("gpt_neo", {"attention_types": [[["global"], 2]], "num_layers": 2}),
        ("git", {"vision_config": {"hidden_size": 24, "intermediate_size": 8, "num_hidden_layers": 1}}),
    ],
)
def test_hard_case_37_a_table_of_attention_classes_is_explained(family, sizes, monkeypatch):
    monkeypatch.delitem(SIZES, "head_dim")  # Falcon derives it.
    monkeypatch.setitem(FAMILIES, family, sizes)
    source = vars(sys.modules[type(tiny(family, "eager")).__module__])
    if any(name.endswith("ATTENTION_CLASSES") for name in source):
        with pytest.raises(ValueError, match=r'AttentionInterface\. Use attn_implementation=.*"eager"'):
            tiny(family)
    else:  # transformers has moved the model to the interface.
        assert_like_eager(family, forward(BOTH, attention_mask=BOTH))


def test_hard_case_37_the_other_parts_of_such_a_model_take_pallas(calls):
    sizes = {"hidden_size": 2 * DIM, "num_attention_heads": 2, "num_hidden_layers": 1, "image_size": 32}
    config = transformers.GitVisionConfig(**sizes, attn_implementation="pallas")
    model = transformers.GitVisionModel(config).to(DEVICE, DTYPE)
    with torch.no_grad():
        model(torch.ones(1, 3, 32, 32, dtype=DTYPE, device=DEVICE))
    assert calls == [{"flash_attn"}]


def test_registering_again_wraps_nothing_again():
    check = transformers.PreTrainedModel.get_correct_attn_implementation
    register_transformers()
    assert transformers.PreTrainedModel.get_correct_attn_implementation is check


@pytest.mark.skipif(
    not hasattr(transformers, "Inkling2TextConfig"), reason="this transformers has no Inkling 2"
)
def test_hard_case_33_a_model_with_a_sink_for_each_query():
    assert_like_eager("inkling2_text", forward(gradients=True))


def test_hard_case_33_an_indexer_holds():
    assert_like_eager("deepseek_v32", forward(BOTH, attention_mask=BOTH))


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_hard_case_33_keywords_for_others_pass_through(compiled):
    extras = {"num_items_in_batch": TOKENS.sum(), "image_sizes": TOKENS, "sample_weights": TOKENS.float()}

    def run(model):
        if compiled:
            torch.compiler.reset()
            model.compile(fullgraph=True, backend="eager")
        return forward(**extras, task="summary", use_cache=False)(model)

    assert_like_eager("llama", run, forward(), num_hidden_layers=1)


def test_dropout_follows_the_seed_and_only_in_training():
    model = tiny("llama", attention_dropout=0.5).train()

    def logits(seed):
        torch.manual_seed(seed)
        return forward()(model)["out"]

    assert torch.equal(logits(0), logits(0))
    assert not torch.equal(logits(0), logits(1))
    model.eval()
    assert torch.equal(logits(0), logits(1))


@pytest.mark.slow
def test_checkpointing_under_autocast():
    def run(model):
        model.float().train().gradient_checkpointing_enable()
        with torch.autocast(DEVICE, torch.bfloat16):
            return forward(gradients=True, use_cache=False)(model)

    ours, plain = run(tiny("llama")), run(tiny("llama", "eager"))
    for name, x in forward(gradients=True)(tiny("llama", "eager", torch.float32)).items():
        assert (ours[name] - x).norm() <= 2 * (plain[name] - x).norm(), name


# Generation


def generation(steps, **options):
    """Runs `generate` for its logits, along fixed tokens so that a near tie cannot part two runs."""

    def run(model):
        result = model.generate(
            TOKENS,
            attention_mask=LEFT,
            max_new_tokens=steps,
            prefix_allowed_tokens_fn=lambda row, tokens: [len(tokens) + row],
            return_dict_in_generate=True,
            output_logits=True,
            **options,
        )
        return dict(enumerate(result.logits))

    return run


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_generate_with_full_and_sliding_caches(family, cache, calls):
    assert_like_eager(family, generation(2, cache_implementation=cache, disable_compile=True))
    assert len(calls) == 4
    assert not any("mask" in call for call in calls)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_generate_compiles_its_step_over_a_static_cache(family):
    torch.compiler.reset()
    graphs = torch._dynamo.utils.counters["stats"]
    before = graphs["unique_graphs"]
    ours = generation(
        10, cache_implementation="static", compile_config=transformers.CompileConfig(fullgraph=True)
    )
    assert_like_eager(family, ours, generation(10))
    # A sliding layer counts its tokens in an int, which costs transformers one more graph.
    assert 1 <= graphs["unique_graphs"] - before <= (1 if family == "llama" else 2)


# The mask function

GROUPS = rows("001110022200", "011000000222") - 1
CAUSAL, BIDIRECTIONAL = masking_utils.causal_mask_function, masking_utils.bidirectional_mask_function
PREDICATES = {  # Each with whether it takes a mask of the size of the scores.
    "causal": (lambda: CAUSAL, False),
    "bidirectional": (lambda: BIDIRECTIONAL, False),
    "window": (lambda: masking_utils.sliding_window_causal_mask_function(WINDOW), False),
    "two-sided window": (lambda: masking_utils.sliding_window_bidirectional_mask_function(2), False),
    "chunks": (lambda: masking_utils.chunked_causal_mask_function(3, GROUPS[:, 1] + 1), False),
    "images": (lambda: masking_utils.or_masks(CAUSAL, masking_utils.blockwise_overlay(GROUPS)), True),
    "strided": (lambda: masking_utils.and_masks(CAUSAL, lambda b, h, q, kv: (q - kv) % 2 == 0), True),
}
SPANS = {  # Queries, keys, and the position of the first of each.
    "prefill": (12, 12, 0, 0),
    "decode": (1, 12, 11, 0),
    "sliding cache": (2, 6, 10, 6),
    "static cache": (3, 12, torch.tensor(4, device=DEVICE), 0),
}


@pytest.mark.parametrize("name", PREDICATES)
def test_the_description_is_the_eager_mask(name):
    predicate, dense = PREDICATES[name]
    for span in SPANS.values():
        for padding in (None, FULL, LEFT, BOTH, HOLES, LEFT[:, :7], LEFT * rows("0", "1")):
            options = {"mask_function": predicate(), "device": DEVICE}
            options["attention_mask"] = None if padding is None else padding.bool()
            seen = describe_mask(2, *span, **options)
            assert torch.equal(seen.additive(), masking_utils.eager_mask(2, *span, **options))
            assert (seen.mask is not None) == (dense or padding is HOLES)


@pytest.mark.slow
def test_an_overlay_reaches_the_kernels():
    def run(model):
        mask = masking_utils.create_causal_mask(
            model.config,
            model.model.embed_tokens(TOKENS),
            BOTH,
            None,
            or_mask_function=lambda batch, head, q, kv: kv < 6,
        )
        return forward(BOTH, attention_mask=mask)(model)

    assert_like_eager("llama", run)


@pytest.mark.parametrize("name", ["window", "chunks", "images"])
def test_the_mask_function_compiles_whole(name):
    predicate, dense = PREDICATES[name]

    def describe(padding):
        return describe_mask(2, 12, 12, mask_function=predicate(), attention_mask=padding, device=DEVICE)

    torch.compiler.reset()
    compiled = torch.compile(describe, fullgraph=True, backend="eager")
    for padding in (LEFT.bool(), HOLES.bool()):
        seen = compiled(padding)
        assert torch.equal(seen.additive(), describe(padding).additive())
        assert seen.mask.shape[2] == (12 if dense else 1)


@pytest.mark.parametrize("inputs", [{}, {"attention_mask": FULL}], ids=["plain", "checkpointed"])
@pytest.mark.slow
def test_packing_holds_in_a_compiled_model(inputs):
    def run(model):
        torch.compiler.reset()
        if "attention_mask" in inputs:
            model.train().gradient_checkpointing_enable()
            model.disable_input_require_grads()  # Dynamo cannot trace that hook.
        model.compile(fullgraph=True, backend="eager")
        return forward(position_ids=POSITIONS, use_cache=False, **inputs)(model)

    eager = forward(position_ids=POSITIONS, attention_mask=additive(SAME_DOCUMENT))
    assert_like_eager("llama", run, eager, num_hidden_layers=1)


MAKERS = {
    "causal": masking_utils.create_causal_mask,
    "window": masking_utils.create_sliding_window_causal_mask,
    "chunks": masking_utils.create_chunked_causal_mask,
    "bidirectional": masking_utils.create_bidirectional_mask,
    "two-sided window": masking_utils.create_bidirectional_sliding_window_mask,
}


def mask_config(attention):
    sizes = {"sliding_window": WINDOW, "attention_chunk_size": 3}
    return transformers.LlamaConfig(**SIZES, **sizes, attn_implementation=attention)


def make_mask(name, config, queries, padding=None, cache=None, position_ids=None):
    embeds = torch.zeros(2, queries, 1, device=DEVICE)
    between = (None,) if "bidirectional" in MAKERS[name].__name__ else ()  # No encoder states.
    return MAKERS[name](config, embeds, padding, *between, cache, position_ids=position_ids)


def assert_eager_mask(seen, eager):
    """Eager attention has no mask where every key is seen."""
    assert torch.equal(seen.additive(), torch.zeros(seen.shape, device=DEVICE) if eager is None else eager)
    assert seen.mask is None or seen.mask.shape[2] == 1


def test_hard_case_32_a_long_packed_row_becomes_offsets():
    positions = torch.arange(16384, device=DEVICE)[None] % 512
    embeds = torch.zeros(1, 16384, 1, device=DEVICE)
    seen = masking_utils.create_causal_mask(mask_config("pallas"), embeds, None, None, positions)
    assert seen.causal and seen.mask is None and not seen.is_ragged
    assert seen.cu_seqlens.tolist() == list(range(0, 16385, 512))


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", MAKERS)
def test_hard_case_32_no_stock_mask_is_dense(name, compiled):
    torch.compiler.reset()
    make = torch.compile(make_mask, fullgraph=True, backend="eager") if compiled else make_mask
    ours, eager = mask_config("pallas"), mask_config("eager")
    jumps = rows("234567123789", "000120123456")  # Sequences that start at other positions than 0.
    for inputs in (
        {},
        {"padding": BOTH},
        {"position_ids": POSITIONS},
        {"position_ids": jumps},
        {"position_ids": POSITIONS[:1]},
    ):
        assert_eager_mask(make(name, ours, LENGTH, **inputs), make_mask(name, eager, LENGTH, **inputs))


@pytest.mark.parametrize("name", MAKERS)
def test_hard_case_32_no_stock_mask_over_a_cache_is_dense(name):
    ours, eager = mask_config("pallas"), mask_config("eager")
    past = torch.zeros(2, 1, 9, DIM, device=DEVICE)
    for cache in (
        transformers.DynamicCache(),
        transformers.DynamicCache(config=ours),  # It slides.
        transformers.StaticCache(transformers.LlamaConfig(**SIZES), max_cache_len=16),
    ):
        cache.update(past, past, 0)
        for queries in (1, 3):
            inputs = queries, LEFT[:, : 9 + queries], cache
            assert_eager_mask(make_mask(name, ours, *inputs), make_mask(name, eager, *inputs))


@pytest.mark.parametrize("documents", [None, DOCUMENTS // 2], ids=["unpacked", "packed otherwise"])
def test_hard_case_32_positions_that_are_not_the_packing_keep_their_meaning(documents):
    def predicate(batch, head, q, kv):
        seen = POSITIONS[batch, kv] <= POSITIONS[batch, q]
        return seen if documents is None else seen & (documents[batch, q] == documents[batch, kv])

    options = {"mask_function": predicate, "device": DEVICE}
    seen = describe_mask(2, 12, 12, **options)
    assert torch.equal(seen.additive(), masking_utils.eager_mask(2, 12, 12, **options))


@pytest.mark.parametrize("name", ["window", "chunks", "images"])
def test_hard_case_32_slicing_the_queries_builds_only_their_rows(name):
    options = {"mask_function": PREDICATES[name][0](), "attention_mask": HOLES.bool(), "device": DEVICE}
    seen = describe_mask(2, 12, 12, **options)
    assert seen[:, :, 0:, :] is seen
    last = seen[:, :, -3:, :]
    assert torch.equal(last, masking_utils.eager_mask(2, 12, 12, **options)[:, :, -3:])
    assert last.untyped_storage().nbytes() == last.nbytes


def test_a_compiled_model_may_compute_with_the_description():
    def compute(padding):
        seen = describe_mask(2, 12, 12, mask_function=CAUSAL, attention_mask=padding, device=DEVICE)
        return seen[:, :, -2:, :], seen[:, 0], seen[:, :, :, :5]

    torch.compiler.reset()
    compiled = torch.compile(compute, fullgraph=True, backend="eager")
    assert all(map(torch.equal, compiled(LEFT.bool()), compute(LEFT.bool())))


def test_a_static_cache_may_count_on_after_the_mask_is_made():
    count = torch.tensor(4, dtype=torch.int32, device=DEVICE)
    seen = describe_mask(2, 1, 12, count, mask_function=CAUSAL, device=DEVICE)
    count += 1
    assert seen.q_offset.tolist() == [4, 4]


def test_the_description_acts_as_a_tensor_but_moves_as_itself():
    seen = describe_mask(2, 12, 12, mask_function=CAUSAL, attention_mask=LEFT.bool(), device=DEVICE)
    whole = seen.additive()
    assert torch.equal(torch.cat([seen, seen]), torch.cat([whole, whole]))
    assert torch.equal(seen[:, 0, -1], whole[:, 0, -1])
    assert torch.equal(seen / 2, whole / 2)
    assert torch.equal(seen == 0, ~seen.to(torch.bool))
    assert torch.equal(copy.deepcopy(seen).squeeze(1), whole.squeeze(1))
    moved = seen.to("meta")
    assert isinstance(moved, Visibility) and moved.kv_starts.is_meta


# The attention function


def layer_inputs():
    generator = torch.Generator().manual_seed(0)
    shapes = [(2, LENGTH, heads, DIM) for heads in (2, 1, 1)]
    return [torch.randn(shape, generator=generator).to(DEVICE, DTYPE).transpose(1, 2) for shape in shapes]


@pytest.mark.parametrize(
    ("causal", "name", "size"), [(True, "window", WINDOW), (False, "two-sided window", 3)]
)
def test_without_a_mask_the_layer_says_what_is_seen(causal, name, size, monkeypatch):
    monkeypatch.setattr(attention, "flash_attn", lambda q, k, v, **options: made.append(options) or q)
    made, module = [], torch.nn.Module()
    module.is_causal = causal
    attention.attention(module, *layer_inputs(), None, sliding_window=size)
    module.is_causal = not causal
    attention.attention(module, *layer_inputs(), None, sliding_window=size, is_causal=causal)
    seen = describe_mask(2, 12, 12, mask_function=PREDICATES[name][0]())
    assert [(options["causal"], options["window"]) for options in made] == [(seen.causal, seen.window)] * 2


def attend_plainly(q, k, v, seen, sinks=None):
    """Attention in float32, on `layer_inputs`. Sinks broadcast to `[batch, heads, queries, 1]`."""
    scores = (q.float() @ k.float().mT * DIM**-0.5).masked_fill(~seen, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.expand(*scores.shape[:3], 1)], -1)
    return (scores.softmax(-1)[..., :LENGTH] @ v.float()).transpose(1, 2)


def assert_near(ours, exact):
    assert (ours.float() - exact).norm() <= max(4 * torch.finfo(DTYPE).eps, 1e-4) * exact.norm()


@pytest.mark.parametrize("packed", [False, True], ids=["padded", "packed"])
@pytest.mark.parametrize("shape", [(2,), (2, 2, LENGTH, 1)], ids=["by head", "by query"])
def test_hard_case_33_sinks_are_applied(shape, packed):
    sinks = torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(DEVICE)
    q, k, v, sinks = inputs = [x.requires_grad_() for x in (*layer_inputs(), sinks)]
    padding, positions = (None, POSITIONS) if packed else (BOTH.bool(), None)  # Padding leaves empty rows.
    mask = describe_mask(2, 12, 12, mask_function=CAUSAL, attention_mask=padding, device=DEVICE)
    ours, _ = attention.attention(torch.nn.Module(), q, k, v, mask, sinks=sinks, position_ids=positions)
    seen = SAME_DOCUMENT if packed else mask == 0
    exact = attend_plainly(q, k, v, seen, sinks.view(2, 1, 1) if sinks.ndim == 1 else sinks)
    results = ([out, *torch.autograd.grad(out.float().square().sum(), inputs)] for out in (ours, exact))
    for x, y in zip(*results, strict=True):
        assert_near(x, y.float())


def test_hard_case_33_indices_narrow_a_mask_that_lacks_them():
    index = torch.arange(LENGTH, device=DEVICE)
    indices = torch.stack([index, index - 2, index + LENGTH], -1).expand(2, -1, -1)  # Some are out of range.
    ours, _ = attention.attention(torch.nn.Module(), *layer_inputs(), SAME_DOCUMENT, indices=indices)
    selected = (index[:, None] == index) | (index[:, None] - 2 == index)
    assert_near(ours, attend_plainly(*layer_inputs(), SAME_DOCUMENT & selected))


@pytest.mark.parametrize("name", ["temperature", "gate", "block_indices", "block_table"])
def test_hard_case_33_a_keyword_that_changes_the_result_is_an_error(name, monkeypatch):
    def eager_attention_forward(module, q, k, v, mask, temperature=None, **kwargs):
        return attend_plainly(q / temperature, k, v, mask) * kwargs.get("gate")

    model = tiny("llama")
    monkeypatch.setattr(
        sys.modules[type(model).__module__], "eager_attention_forward", eager_attention_forward
    )
    with pytest.raises(NotImplementedError, match=f"LlamaAttention passes {name} to"):
        model(TOKENS, **{name: 2.0}, task="summary")


def test_hard_case_33_without_an_eager_function_an_unknown_tensor_is_an_error():
    others = {"cache_position": POSITIONS, "use_cache": True, "head_mask": None}
    with pytest.raises(NotImplementedError, match="Module passes gate to"):
        attention.attention(torch.nn.Module(), *layer_inputs(), None, gate=TOKENS, **others)


def test_what_cannot_be_honoured_is_an_error():
    layer = torch.nn.Module(), *layer_inputs()
    with pytest.raises(TypeError, match="booleans or floats"):
        attention.attention(*layer, SAME_DOCUMENT.long())
    with pytest.raises(ValueError, match="made for 12 queries and 9 keys"):
        attention.attention(*layer, describe_mask(2, 12, 9, mask_function=CAUSAL))
    with pytest.raises(ValueError, match=r"indices has shape \(2, 12\)"):
        attention.attention(*layer, None, indices=POSITIONS)
    with pytest.raises(ValueError, match=r"sinks has shape \(2, 12\)"):
        attention.attention(*layer, None, sinks=TOKENS.float())
    with pytest.raises(ValueError, match="Pass only one"):
        attention.attention(*layer, None, sinks=torch.ones(2), s_aux=torch.ones(2))
    with pytest.raises(NotImplementedError, match="more keys than cu_seq_lens_k counts"):
        offsets = {"cu_seq_lens_q": CU_SEQLENS[:3], "cu_seq_lens_k": CU_SEQLENS[:3]}
        attention.attention(layer[0], layer[1][:, :, :6], *layer[2:], SAME_DOCUMENT[:, :, :6], **offsets)
    with pytest.raises(ValueError, match=r"attention_mask has shape \(2, 12, 12\)"):
        tiny("llama")(TOKENS, attention_mask=SAME_DOCUMENT[:, 0])


def test_asking_for_the_weights_warns():
    with pytest.warns(UserWarning, match="output_attentions"), torch.no_grad():
        tiny("llama")(TOKENS, output_attentions=True)


def test_only_registering_needs_transformers(monkeypatch):
    for name in [name for name in sys.modules if name.partition(".")[0] == "transformers"]:
        monkeypatch.setitem(sys.modules, name, None)
    modules = {x.name: runpy.run_path(str(x)) for x in Path(attention.__file__).parent.glob("*.py")}
    with pytest.raises(ImportError, match="needs transformers 5"):
        modules["attention.py"]["register_transformers"]()
