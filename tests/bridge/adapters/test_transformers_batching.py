"""transformers' continuous batching on "pallas", against eager attention on each whole text alone.

Its own paged eager attention is no oracle, since that drops a softcap.
"""

import gc

import pytest
import torch
import transformers
from transformers import CompileConfig, ContinuousBatchingConfig, GenerationConfig
from transformers.generation.continuous_batching import initialization, model_runner

from tests.bridge.adapters import test_transformers as unbatched
from tests.bridge.adapters.test_transformers import DIM, DTYPE, FAMILIES, TOKENS, VOCABULARY, WINDOW, tiny
from tests.support.tensors import DEVICE, one_worker
from torch_bridge import register_transformers
from torch_bridge._adapters.transformers import batching, batching_setup

pytestmark = [one_worker, pytest.mark.gpu_too]
registered = unbatched.registered  # A fixture.
PAGE, NEW = 4, 5
PAGE_SIZE = "page_size" if hasattr(ContinuousBatchingConfig, "page_size") else "block_size"
TEXT = torch.randint(1, VOCABULARY, (40,), generator=torch.Generator().manual_seed(1)).tolist()
PROMPTS = [TEXT[:1], TEXT[1:8], TEXT[8:29]]  # The last takes several steps.
MORE_FAMILIES = {
    # Its layers leave their window to the mask.
    "phimoe": {"sliding_window": WINDOW, "num_local_experts": 2, "num_experts_per_tok": 2},
    "deepseek_v3": FAMILIES["deepseek_v32"] | {"first_k_dense_replace": 2, "num_hidden_layers": 2},
}


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    """Each manager would collect the garbage of the whole test run."""
    monkeypatch.setattr(gc, "collect", lambda *_: 0)
    for name, sizes in MORE_FAMILIES.items():
        monkeypatch.setitem(FAMILIES, name, sizes)


@pytest.fixture
def calls(monkeypatch):
    """The name of each function that is called, and the shape of its first argument."""
    made = []

    def watch(name, function):
        monkeypatch.setattr(
            batching, name, lambda x, *a, **k: made.append((name, x.shape)) or function(x, *a, **k)
        )

    for name in ("varlen_attention", "append_kv", "paged_attention"):
        watch(name, getattr(batching, name))
    return made


def settings(**changes):
    sizes = {PAGE_SIZE: PAGE, "num_blocks": 32, "max_batch_tokens": 12, "max_blocks_per_request": 8}
    return ContinuousBatchingConfig(**sizes | {"return_logprobs": True, "use_cuda_graph": False} | changes)


def greedy():
    return GenerationConfig(max_new_tokens=NEW, do_sample=False, eos_token_id=-1)


def generate(model, prompts=PROMPTS, **changes):
    return list(model.generate_batch(prompts, greedy(), settings(**changes), progress_bar=False).values())


def assert_greedy(family, results, prompts=PROMPTS, **changes):
    """Each token is eager attention's choice after the same tokens, or in 16 bits within a rounding of it."""
    eager = tiny(family, "eager", torch.float32, **changes)
    rounding = 1e-4 if torch.float32 == DTYPE else 0.1
    for prompt, result in zip(prompts, results, strict=True):
        assert result.error is None and len(result.generated_tokens) == NEW
        tokens = torch.tensor(prompt + result.generated_tokens, device=DEVICE)
        with torch.no_grad():
            exact = eager(tokens[None, :-1]).logits[0, -NEW:].log_softmax(-1)
        assert result.logprobs == pytest.approx(exact.amax(-1).tolist(), abs=rounding)
        assert result.logprobs == pytest.approx(exact[range(NEW), tokens[-NEW:]].tolist(), abs=rounding)
        assert torch.float32 != DTYPE or result.generated_tokens == exact.argmax(-1).tolist()


def names(calls):
    return {name for name, _ in calls}


def test_prefill_is_packed_and_decode_reads_the_cache_in_place(calls):
    model = tiny("llama")
    assert_greedy("llama", generate(model))
    assert names(calls) == {"varlen_attention", "append_kv", "paged_attention"}
    assert max(shape[0] for _, shape in calls) == 12
    assert model.config._attn_implementation == "pallas"


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss", "mistral", "phimoe"])
def test_windows_softcap_and_sinks(family, calls):
    assert_greedy(family, generate(tiny(family)))
    assert names(calls) == {"varlen_attention"}  # A sliding layer's cache is a ring, and has no block table.


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
def test_softcap_and_sinks_over_a_block_table(family, calls):
    full = {"layer_types": ["full_attention"] * 2}
    assert_greedy(family, generate(tiny(family, **full)), **full)
    assert "paged_attention" in names(calls)


@pytest.mark.parametrize("blocks", [0, 3], ids=["no table", "a table too short for one request"])
def test_decode_without_a_block_table(blocks):
    assert_greedy("llama", generate(tiny("llama"), max_blocks_per_request=blocks))


def test_a_shared_prefix_is_computed_once(calls):
    prompts, results = [TEXT[:10], TEXT[:9] + TEXT[20:22]], []
    context = tiny("llama").continuous_batching_context_manager
    with context(greedy(), continuous_batching_config=settings()) as manager:
        for prompt in prompts:
            manager.add_request(prompt, max_new_tokens=NEW)
            results.append(manager.get_result(timeout=300))
    assert_greedy("llama", results, prompts)
    assert [shape[0] for name, shape in calls if name == "varlen_attention"] == [10, 10, 3, 3]  # By layer.


def test_generate_with_a_paged_cache():
    options = {"max_new_tokens": NEW, "do_sample": False, "eos_token_id": -1}
    model, prompt = tiny("llama"), TOKENS[:1, :7]
    config = GenerationConfig(**options)
    config.continuous_batching_config = settings()
    ours = model.generate(prompt, generation_config=config, cache_implementation="paged")
    assert ours.flatten()[-NEW:].tolist() == generate(model, prompt.tolist())[0].generated_tokens


@pytest.mark.slow
@pytest.mark.newest
@pytest.mark.skipif(PAGE_SIZE == "block_size", reason="this transformers has no paged cache of latents")
def test_a_cache_of_latents():
    assert_greedy("deepseek_v3", generate(tiny("deepseek_v3")))


# CUDA graphs


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_padded_step_reads_nothing_on_the_host(family, calls, monkeypatch, integers_on_the_device):
    """As in a CUDA graph, a step has spare tokens, keys and requests."""
    monkeypatch.setattr(
        model_runner.ModelRunner, "pad_inputs", property(lambda _: True, lambda *_: None), False
    )
    model, reads, masks, inside = tiny(family), [], [], []

    def enter(module, args, kwargs):
        inside.extend([module] * ("write_index" in kwargs))

    def watch(name, function):
        monkeypatch.setattr(torch.Tensor, name, lambda *a: reads.extend([name] * len(inside)) or function(*a))

    def attend(module, args, kwargs):
        masks.extend([kwargs["attention_mask"]] * len(inside))

    for name in ("item", "tolist", "numpy", "nonzero", "__bool__", "__int__", "__index__"):
        watch(name, getattr(torch.Tensor, name))
    model.register_forward_pre_hook(enter, with_kwargs=True)
    model.register_forward_hook(lambda *_: inside.clear())
    for layer in model.model.layers:
        layer.self_attn.register_forward_pre_hook(attend, with_kwargs=True)
    padding = {"q_padding_interval_size": 8, "kv_padding_interval_size": 32, "max_requests_per_batch": 4}
    assert_greedy(family, generate(model, **padding))
    assert masks and not any(masks) and not reads
    assert family != "llama" or ("paged_attention", (4, 1, 2, DIM)) in calls  # For three requests.


@pytest.mark.parametrize("direct", [False, True])
def test_cuda_graphs_are_on_by_default_only_with_direct_launch(direct, monkeypatch):
    monkeypatch.setattr(batching_setup, "launches_directly", lambda device: direct)
    decided, decide = [], initialization.decide_use_cuda_graphs

    def on_a_gpu(cb_config, **options):
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "is_available", lambda: True)
            patch.setattr(initialization, "get_accelerator_graph_name", lambda: "CUDAGraph", False)
            decide(cb_config, **options)
        decided.append(cb_config.use_cuda_graph)

    monkeypatch.setattr(initialization, "decide_use_cuda_graphs", on_a_gpu)
    given = settings(use_cuda_graph=None)
    manager = tiny("llama").init_continuous_batching(greedy(), given)
    assert decided == [(direct, direct)]
    assert manager.continuous_batching_config.use_async_batching == direct
    assert given.use_cuda_graph is None


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_steps_replay_as_cuda_graphs(family, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(graph) or replay(graph))
    model = tiny(family)
    model.set_experts_implementation("batched_mm")  # Eager experts read their routes on the host.
    assert_greedy(family, generate(model, use_cuda_graph=None))
    assert replays


@pytest.mark.gpu
def test_a_busy_gpu_does_not_clear_the_inputs_of_a_step(monkeypatch):
    from transformers.generation.continuous_batching.input_outputs import ContinuousBatchingIOs

    clear = ContinuousBatchingIOs._reset_static_tensors

    def clear_late_and_for_long(tensors, *args, **kwargs):
        for _ in range(50 if tensors.device.type == "cuda" else 1):
            torch.cuda._sleep(4 * 10**6 * (tensors.device.type == "cuda"))
            clear(tensors, *args, **kwargs)

    monkeypatch.setattr(ContinuousBatchingIOs, "_reset_static_tensors", clear_late_and_for_long)
    assert_greedy("llama", generate(tiny("llama"), use_cuda_graph=None))


@pytest.mark.gpu
def test_cuda_graphs_are_refused_without_direct_launch(monkeypatch):
    monkeypatch.setattr("torch_bridge._adapters.transformers.launch.direct_gpu", lambda device: None)
    with pytest.raises(ValueError, match="use_cuda_graph needs direct launch"):
        generate(tiny("llama"), use_cuda_graph=True)


@pytest.mark.slow
@pytest.mark.newest
def test_compiled_steps():
    torch.compiler.reset()
    config = CompileConfig(backend="eager", mode=None, fullgraph=False, dynamic=True)
    padding = {"q_padding_interval_size": 12, "kv_padding_interval_size": 128}
    model = tiny("llama", num_hidden_layers=1)
    compiled = settings(varlen_compile_config=config, decode_compile_config=config, **padding)
    results = model.generate_batch(PROMPTS[2:], greedy(), compiled, warmup=False)
    assert_greedy("llama", results.values(), PROMPTS[2:], num_hidden_layers=1)


# What is refused, and what is left alone


def test_a_model_with_attention_of_its_own_is_refused():
    with pytest.raises(ValueError, match="BloomForCausalLM has attention of its own"):
        generate(tiny("bloom"))


@pytest.mark.parametrize("name", ["position_bias", "indices", "attention_mask"])
def test_a_tensor_that_a_step_cannot_apply_is_an_error(name):
    keywords = {"attention_mask": None, "write_index": [TOKENS[0]], name: torch.zeros(2, 1, 12, 12)}
    with pytest.raises(NotImplementedError, match=f"passes {name} to .* in continuous batching"):
        transformers.AttentionInterface()["pallas"](torch.nn.Module(), *unbatched.layer_inputs(), **keywords)


def test_an_ordinary_forward_beside_a_manager_is_right_or_refused():
    model = tiny("llama")
    with model.continuous_batching_context_manager(greedy(), continuous_batching_config=settings()):
        if model.config._attn_implementation == "pallas":
            assert torch.equal(model(TOKENS).logits, tiny("llama")(TOKENS).logits)
        else:
            with pytest.raises(ValueError, match="got no paged cache"):
                model(TOKENS)


def test_other_implementations_batch_as_before(calls):
    start = transformers.ContinuousBatchingManager.__init__
    register_transformers()
    assert transformers.ContinuousBatchingManager.__init__ is start
    model = tiny("llama")
    model.set_attn_implementation("paged|eager")
    assert_greedy("llama", generate(model))
    assert not calls
