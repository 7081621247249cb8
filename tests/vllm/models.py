"""Tiny random models that vLLM can load, and the greedy tokens of transformers' eager attention on them."""

import contextlib
import importlib

import tokenizers
import torch
import transformers

from tests.vllm.prepared import ON_GPU

# isort: split
from vllm import ModelRegistry
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.platforms import current_platform

WORDS = [chr(n) for n in range(ord("a"), ord("z") + 1)] + [f"w{n}" for n in range(38)]
SIZES = dict(vocab_size=64, hidden_size=64, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4)
SIZES.update(max_position_embeddings=128, initializer_range=0.3, bos_token_id=None, eos_token_id=None)
DIM = 64 if ON_GPU else 16
LATENT = (512, 128, 64, 128) if ON_GPU else (32, 16, 16, 16)  # On a GPU, DeepSeek's own.
MODELS = {  # vLLM's module, the dtype on a GPU, and the configuration.
    "Llama": ("llama", torch.float16, dict(num_key_value_heads=2, head_dim=DIM)),
    # A windowed layer and a full one, which make two groups that share the cache's memory.
    "Gemma2": (
        "gemma2",
        torch.bfloat16,
        dict(num_key_value_heads=2, head_dim=DIM, sliding_window=12, attn_logit_softcapping=5.0),
    ),
    "DeepseekV3": (
        "deepseek_v2",
        torch.float16,
        dict(zip(("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"), LATENT, strict=True))
        | dict(num_key_value_heads=4, q_lora_rank=32, first_k_dense_replace=2),
    ),
}
# How far the best logit must lead, so that no rounding decides a token. 16 bits move a logit by up to 0.1.
MARGIN = 0.3 if ON_GPU else 1e-3


@contextlib.contextmanager
def saved(name, path):
    """The model in transformers, in float32 on the CPU, once vLLM can load the same weights from `path`."""
    module, dtype, options = MODELS[name]
    config = getattr(transformers, f"{name}Config")(**SIZES, **options, pad_token_id=None)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    if config.tie_word_embeddings:  # It would repeat the last token, whatever it attended to.
        torch.nn.init.normal_(model.model.norm.weight, -1)
    dtype = dtype if ON_GPU else torch.float32
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)
    model.save_pretrained(path)
    model.float()
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({x: n for n, x in enumerate(WORDS)}, "a"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(path)
    # Given only the name of the class, vLLM would import it in a further process.
    architecture = f"{name}ForCausalLM"
    module = importlib.import_module(f"vllm.model_executor.models.{module}")
    ModelRegistry.register_model(architecture, getattr(module, architecture))
    try:
        yield model
    finally:
        cleanup_dist_env_and_memory()
        current_platform.reset_global_graph_pool()  # A pool ends with its last graph.


@torch.no_grad()
def continued(model, prompt, count):
    """The greedy tokens, and whether each led the second best by `MARGIN`."""
    ids, is_clear = list(prompt), True
    for _ in range(count):
        (best, second), (token, _) = model(torch.tensor([ids]), use_cache=False).logits[0, -1].topk(2)
        ids.append(int(token))
        is_clear &= bool(best - second > MARGIN)
    return ids[len(prompt) :], is_clear


def greedy(model, prompt, count):
    tokens, is_clear = continued(model, prompt, count)
    assert is_clear, "a rounding could decide a token"
    return tokens


def without_ties(model, prompt, count):
    """The prompt with another last token, after which the greedy ones are clear and varied."""
    for last in range(len(WORDS)):
        tokens, is_clear = continued(model, [*prompt[:-1], last], count)
        if is_clear and len(set(tokens)) > 2:
            return [*prompt[:-1], last]
    raise AssertionError("Every last token leads to a near tie.")
