"""vLLM's whole engine on tiny random models, against the greedy tokens of transformers' eager attention."""

import re
from pathlib import Path

import pytest
import torch

from tests.vllm.models import continued, greedy, saved, without_ties

# isort: split
from vllm import LLM, SamplingParams
from vllm.compilation.counter import compilation_counter

from torch_bridge._adapters.vllm.metadata import Builder

pytestmark = pytest.mark.slow
each_model = pytest.mark.parametrize("name", ["Gemma2", "DeepseekV3"])


def engine(path, **options):
    limits = dict(max_num_batched_tokens=32, max_num_seqs=4, block_size=16, enable_prefix_caching=True)
    return LLM(str(path), attention_backend="JAXFLASH", **limits, **options)


def assert_greedy(llm, model):
    """The prompts outgrow a step, so steps mix chunks with decode. A later one finds a cached prefix."""
    ids = torch.randint(64, (80,), generator=torch.Generator().manual_seed(1)).tolist()
    for drawn in [ids[:5], ids[5:45], ids[45:68]], [ids[5:40] + ids[70:], ids[60:70]]:
        prompts = [without_ties(model, x, 6) for x in drawn]
        results = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=6), use_tqdm=False)
        assert [x.outputs[0].token_ids for x in results] == [greedy(model, x, 6) for x in prompts]
    assert results[0].num_cached_tokens == 32


def recorded(monkeypatch, owner, name):
    """The results of a method's calls from now on."""
    results, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *xs, **named: results.append(method(*xs, **named)) or results[-1])
    return results


@each_model
def test_greedy_tokens_match_eager_attention(name, tmp_path, monkeypatch):
    with saved(name, tmp_path) as model:
        llm = engine(tmp_path, enforce_eager=True)
        steps = recorded(monkeypatch, Builder, "build")
        assert_greedy(llm, model)
    assert {x.q_len for x in steps} == {1, None}
    assert any(x.num_prefills for x in steps) == (name == "DeepseekV3")


@pytest.mark.gpu
@pytest.mark.hopper
@each_model
def test_steps_replay_as_full_cuda_graphs(name, tmp_path, monkeypatch):
    """Every step does, or with latent layers every step of decode. Most are padded to their graph's size."""
    sizes, before = [2, 4, 32], compilation_counter.num_cudagraph_captured
    with saved(name, tmp_path) as model:
        llm = engine(tmp_path, compilation_config=dict(cudagraph_mode="FULL", cudagraph_capture_sizes=sizes))
        assert compilation_counter.num_cudagraph_captured - before == (3 if name == "Gemma2" else 2)
        replays = recorded(monkeypatch, torch.cuda.CUDAGraph, "replay")
        (forwards,) = llm.apply_model(lambda x: recorded(monkeypatch, type(x), "forward"))
        assert_greedy(llm, model)
    assert len(replays) >= 10 and bool(forwards) == (name == "DeepseekV3")


def customised(module, q, k, v, *_, scaling, **__):
    """Eager attention with the manual's mask and score function."""
    scores = 30 * torch.tanh(q @ k.repeat_interleave(2, 1).mT * scaling / 30)
    kv = torch.arange(k.shape[2])
    hidden = (kv > kv[:, None]) | ((kv >= 4) & (kv[:, None] - kv >= 8))
    out = scores.masked_fill(hidden, -torch.inf).softmax(-1) @ v.repeat_interleave(2, 1)
    return out.transpose(1, 2), None


def test_the_manual(tmp_path, monkeypatch):
    page, names = Path(__file__).parents[2] / "docs" / "vllm.md", {}
    monkeypatch.chdir(tmp_path)
    with saved("Llama", tmp_path / "models" / "llama") as model:
        for snippet in re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
            exec(snippet, names)
        assert names["result"].outputs[0].token_ids == greedy(model, range(4), 4)

        with monkeypatch.context() as patch:
            patch.setattr("transformers.models.llama.modeling_llama.eager_attention_forward", customised)
            prompt = without_ties(model, range(30, 44), 4)
            expected = greedy(model, prompt, 4)
        llm = names["llm"]
        llm.apply_model(lambda x: [names["customise"](layer.self_attn.attn) for layer in x.model.layers])
        (result,) = llm.generate([prompt], SamplingParams(temperature=0, max_tokens=4), use_tqdm=False)
    assert result.outputs[0].token_ids == expected != continued(model, prompt, 4)[0]
