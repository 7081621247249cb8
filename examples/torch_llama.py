"""Times training steps of a Llama with transformers' "sdpa" attention and with "pallas".

    python -m examples.torch_llama

On a GPU the model has 1.2 billion parameters, in the shape of Llama 3.2 1B, and a step has 8,192 tokens.
Elsewhere both are tiny. The weights are random, so nothing is downloaded.
"""

import copy
import os
import statistics
import sys
import time

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedModel

import torch_bridge

WARM_UP = 2
TOLERANCE = 0.01  # Of the loss: a few roundings of bfloat16.

LARGE = LlamaConfig(
    vocab_size=128_256,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=8192,
    tie_word_embeddings=True,
)
TINY = LlamaConfig(
    vocab_size=256,
    hidden_size=64,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=64,
)


class Run:
    """A model with its optimiser, and the loss and the milliseconds of each step so far."""

    def __init__(self, model: PreTrainedModel, attention: str) -> None:
        self.model = copy.deepcopy(model).train()
        self.model.set_attn_implementation(attention)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)
        self.losses: list[float] = []
        self.times: list[float] = []

    def step(self, tokens: torch.Tensor) -> torch.Tensor:
        loss = self.model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    def timed_step(self, tokens: torch.Tensor) -> None:
        if tokens.is_cuda:
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            loss = self.step(tokens)
            end.record()
            end.synchronize()
            self.times.append(start.elapsed_time(end))
        else:
            began = time.perf_counter()
            loss = self.step(tokens)
            self.times.append(1000 * (time.perf_counter() - began))
        self.losses.append(loss.item())


def main() -> int:
    os.environ.setdefault(
        "JAXFLASH_COMPILE_AHEAD", "0"
    )  # No slower kernel may stand in while steps are timed.
    torch_bridge.register_transformers()
    torch.manual_seed(0)
    on_gpu = torch.cuda.is_available()
    config, steps = (LARGE, 12) if on_gpu else (TINY, 4)
    length = config.max_position_embeddings
    with torch.device("cuda" if on_gpu else "cpu"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        # Few of the vocabulary's tokens occur, so that there is something to learn.
        batches = torch.randint(config.vocab_size // 16, (steps, 1, length))
    where = torch.cuda.get_device_name() if on_gpu else "the CPU"
    print(f"A Llama of {model.num_parameters():,} parameters, {length:,} tokens a step, on {where}")

    sdpa, pallas = Run(model, "sdpa"), Run(model, "pallas")
    del model
    print("step   sdpa loss   pallas loss   sdpa ms   pallas ms")
    for step, tokens in enumerate(batches):
        for run in (pallas, sdpa) if step % 2 else (sdpa, pallas):  # The GPU's heat favours neither.
            run.timed_step(tokens)
        losses = f"{sdpa.losses[-1]:11.4f} {pallas.losses[-1]:13.4f}"
        times = f"{sdpa.times[-1]:9.1f} {pallas.times[-1]:11.1f}"
        print(f"{step:4} {losses} {times}{'   (warm-up)' if step < WARM_UP else ''}")

    theirs, ours = (statistics.median(run.times[WARM_UP:]) for run in (sdpa, pallas))
    print(f"Median step: sdpa {theirs:.1f} ms, pallas {ours:.1f} ms, {theirs / ours:.3f} times the speed")
    same = all(abs(x - y) <= TOLERANCE * x for x, y in zip(sdpa.losses, pallas.losses, strict=True))
    print(f"The losses {'agree within' if same else 'differ by more than'} {TOLERANCE:.0%}.")
    return 0 if same else 1


if __name__ == "__main__":
    sys.exit(main())
