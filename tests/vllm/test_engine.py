"""vLLM's whole engine on tiny random models, against the greedy tokens of transformers' eager attention."""

import contextlib
import importlib
import re
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

from tests.vllm import on_cpu  # noqa: F401

# isort: split
from vllm import LLM, ModelRegistry, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory

from torch_bridge._adapters.vllm.metadata import Builder

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="vLLM's CPU worker replaces PyTorch's streams"),
]
WORDS = [chr(n) for n in range(ord("a"), ord("z") + 1)] + [f"w{n}" for n in range(38)]
SIZES = dict(vocab_size=64, hidden_size=64, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4)
SIZES.update(max_position_embeddings=128, initializer_range=0.3, bos_token_id=None, eos_token_id=None)
MODELS = {  # vLLM's module, and the configuration.
    "Llama": ("llama", dict(num_key_value_heads=2, head_dim=16)),
    # A windowed layer and a full one, which make two groups that share the cache's memory.
    "Gemma2": (
        "gemma2",
        dict(num_key_value_heads=2, head_dim=16, sliding_window=12, attn_logit_softcapping=5.0),
    ),
    "DeepseekV3": (
        "deepseek_v2",
        dict(num_key_value_heads=4, q_lora_rank=32, kv_lora_rank=32, first_k_dense_replace=2, v_head_dim=16)
        | dict(qk_nope_head_dim=16, qk_rope_head_dim=16),
    ),
}


@contextlib.contextmanager
def saved(name, path):
    """The model in transformers, once vLLM can load it from `path`."""
    module, options = MODELS[name]
    config = getattr(transformers, f"{name}Config")(**SIZES, **options, pad_token_id=None)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    model.save_pretrained(path)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({x: n for n, x in enumerate(WORDS)}, "a"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(path)
    # Given only the name of the class, vLLM would import it in a further process.
    architecture, module = (
        f"{name}ForCausalLM",
        importlib.import_module(f"vllm.model_executor.models.{module}"),
    )
    ModelRegistry.register_model(architecture, getattr(module, architecture))
    yield model
    cleanup_dist_env_and_memory()


@torch.no_grad()
def greedy(model, prompt, count):
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(model(torch.tensor([ids]), use_cache=False).logits[0, -1].argmax()))
    return ids[len(prompt) :]


@pytest.mark.parametrize("name", ["Gemma2", "DeepseekV3"])
def test_greedy_tokens_match_eager_attention(name, tmp_path, monkeypatch):
    """The prompts outgrow a step, so steps mix chunks with decode. A later one finds a cached prefix."""
    steps, build = [], Builder.build
    monkeypatch.setattr(
        Builder, "build", lambda *xs, **options: steps.append(build(*xs, **options)) or steps[-1]
    )
    ids = torch.randint(64, (80,), generator=torch.Generator().manual_seed(1)).tolist()
    rounds = [ids[:5], ids[5:45], ids[45:68]], [ids[5:40] + ids[70:], ids[60:70]]
    limits = dict(max_num_batched_tokens=32, max_num_seqs=4, block_size=16, enable_prefix_caching=True)
    with saved(name, tmp_path) as model:
        llm = LLM(str(tmp_path), attention_backend="JAXFLASH", enforce_eager=True, **limits)
        for prompts in rounds:
            results = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=6), use_tqdm=False)
            assert [x.outputs[0].token_ids for x in results] == [greedy(model, x, 6) for x in prompts]
    assert results[0].num_cached_tokens == 32
    assert {x.q_len for x in steps} == {1, None}
    assert any(x.num_prefills for x in steps) == (name == "DeepseekV3")


def test_the_manual(tmp_path, monkeypatch):
    page, names = Path(__file__).parents[2] / "docs" / "vllm.md", {}
    monkeypatch.chdir(tmp_path)
    with saved("Llama", tmp_path / "models" / "llama") as model:
        for snippet in re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
            exec(snippet, names)
        assert names["result"].outputs[0].token_ids == greedy(model, range(4), 4)

        llm, prompt = names["llm"], [*range(30, 44)]
        llm.apply_model(lambda x: [names["customise"](layer.self_attn.attn) for layer in x.model.layers])
        (result,) = llm.generate([prompt], SamplingParams(temperature=0, max_tokens=4), use_tqdm=False)

    def customised(module, q, k, v, *_, scaling, **__):
        scores = 30 * torch.tanh(q @ k.repeat_interleave(2, 1).mT * scaling / 30)
        kv = torch.arange(k.shape[2])
        hidden = (kv > kv[:, None]) | ((kv >= 4) & (kv[:, None] - kv >= 8))
        return (scores.masked_fill(hidden, -torch.inf).softmax(-1) @ v.repeat_interleave(2, 1)).transpose(
            1, 2
        ), None

    plain = greedy(model, prompt, 4)
    monkeypatch.setattr("transformers.models.llama.modeling_llama.eager_attention_forward", customised)
    assert result.outputs[0].token_ids == greedy(model, prompt, 4) != plain
