"""How soon PyTorch gets going, and whether training stalls later on. Each figure has a new process.

Run it as `python -m benchmarks.start`. SDPA trains without cuDNN, which it prefers on Hopper, and which would
build a plan for each new length. Its first backward is on the backend that it chooses.
"""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time

import torch

STEPS = 300
_MOST_SECONDS = 120  # For one process.


def first_backward(attention: str) -> list[float]:
    """The seconds from `import torch_bridge`, with CUDA started, to the end of the first backward."""
    q, k, v = (
        torch.randn(2, 1024, 8, 128, dtype=torch.bfloat16, device="cuda").requires_grad_() for _ in "qkv"
    )
    d_out = torch.randn_like(q)
    torch.cuda.synchronize()
    started = time.perf_counter()
    if attention == "pallas":
        import torch_bridge

        out = torch_bridge.flash_attn(q, k, v, causal=True)
    else:
        by_head = (x.transpose(1, 2) for x in (q, k, v))
        out = torch.nn.functional.scaled_dot_product_attention(*by_head, is_causal=True).transpose(1, 2)
    out.backward(d_out)
    torch.cuda.synchronize()
    return [time.perf_counter() - started]


def training(
    attention: str, steps: int = STEPS, device: str = "cuda", most_tokens: int = 2048, width: int = 512
) -> list[float]:
    """The seconds of each step of a small Llama. Lengths vary, and one batch in five has no padding."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    if attention == "pallas":
        import torch_bridge

        torch_bridge.register_transformers()
    sizes = {
        "hidden_size": width,
        "intermediate_size": 2 * width,
        "num_hidden_layers": 4,
        "vocab_size": 2 * width,
    }
    config = LlamaConfig(**sizes, num_attention_heads=8, num_key_value_heads=2)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation=attention).to(
        device
    )
    optimizer, draw, seconds = torch.optim.AdamW(model.parameters()), random.Random(0), []
    for _ in range(steps):
        started, batch, length = time.perf_counter(), draw.randint(2, 8), draw.randint(16, most_tokens)
        is_padded = draw.random() < 0.8
        lengths = [length, *(draw.randint(1, length) if is_padded else length for _ in range(batch - 1))]
        mask = torch.arange(length, device=device) < torch.tensor(lengths, device=device)[:, None]
        tokens = torch.randint(config.vocab_size, mask.shape, device=device)
        loss = model(
            tokens, attention_mask=mask.long(), labels=tokens.where(mask, -100), use_cache=False
        ).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        assert loss.isfinite()  # This waits for the device.
        seconds.append(time.perf_counter() - started)
    return seconds


def in_a_new_process(job: str, attention: str, cache: str) -> list[float]:
    """Empty if it fails, so that the other figures are still taken."""
    command = [sys.executable, "-m", "benchmarks.start", job, attention]
    environment = os.environ | {"JAXFLASH_CACHE_DIR": cache}
    try:
        output = subprocess.check_output(command, env=environment, timeout=_MOST_SECONDS)
    except subprocess.SubprocessError as error:
        print(error, file=sys.stderr)
        return []
    return json.loads(output.splitlines()[-1])


def summary(seconds: list[float]) -> str:
    slowest = max(range(1, len(seconds)), key=seconds.__getitem__)
    return f"{seconds[0]:.2f} | {seconds[slowest]:.3f}, step {slowest + 1} | {statistics.median(seconds):.3f}"


def main() -> None:
    """The second process finds what the first has left in the cache, as after a user's restart."""
    runs = {"jaxflash, cold cache": "pallas", "jaxflash, warm cache": "pallas", "SDPA": "sdpa"}
    print("| Attention | To the first backward, s | First step, s | Slowest later step, s | Median, s |")
    print("|---|--:|--:|--:|--:|")
    has_failed = False
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for name, attention in runs.items():
            start = in_a_new_process("first_backward", attention, f"{folder}/start")
            print(f"| {name} | {f'{start[0]:.2f}' if start else 'FAILED'} | ", end="", flush=True)
            steps = in_a_new_process("training", attention, f"{folder}/training")
            print(f"{summary(steps) if steps else 'FAILED'} |", flush=True)
            has_failed |= not (start and steps)
    sys.exit(has_failed)


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("Timing needs an NVIDIA GPU.")
    if sys.argv[1:]:
        if sys.argv[1] == "training":
            torch.backends.cuda.enable_cudnn_sdp(False)
        print(json.dumps({"first_backward": first_backward, "training": training}[sys.argv[1]](sys.argv[2])))
    else:
        main()
