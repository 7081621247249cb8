"""Generates text through continuous batching on a paged cache, and checks it against uncached generation.

Run it from the root of the repository, with `python -m examples.generate`.
"""

import collections
import dataclasses
import functools
import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxflash
from examples import zen_model
from examples.zen_model import CONTEXT, COS, DIM, HEADS, KV_HEADS, LAYERS, SIN, Weights

SEQUENCES, TOKENS = 4, 16  # The most that one step takes. Every step has these shapes.
PAGE_SIZE = 8
COLUMNS = -(-CONTEXT // PAGE_SIZE)
PAGES = SEQUENCES * COLUMNS  # So many never run out. A server with fewer would have to preempt requests.
TRAINING_STEPS = 80


@dataclasses.dataclass
class Request:
    number: int
    arrival: int  # In steps.
    tokens: list[int]  # The prompt, and what has been generated.
    cached: int = 0  # How many of those the cache holds.
    pages: list[int] = dataclasses.field(default_factory=list)


class Batch(NamedTuple):
    """The tokens of one step, packed: one for a request that decodes, and a chunk of each new prompt."""

    tokens: np.ndarray  # [TOKENS]
    cu_seqlens_q: np.ndarray  # [SEQUENCES + 1]
    page_table: np.ndarray  # [SEQUENCES, COLUMNS]
    kv_lengths: np.ndarray  # [SEQUENCES]


@functools.partial(jax.jit, donate_argnames="caches")
def step(weights: Weights, caches: list[jax.Array], batch: Batch) -> tuple[list[jax.Array], jax.Array]:
    """Returns the caches with the batch in them, and the likeliest next token of each sequence."""
    tokens, offsets, page_table, kv_lengths = batch
    plan = jaxflash.plan_paged(kv_lengths, heads=HEADS, kv_heads=KV_HEADS, cu_seqlens_q=offsets, causal=True)

    def attend(layer: int, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        rotary = {"q": q, "rotary_cos": COS, "rotary_sin": SIN}
        caches[layer], _, q = jaxflash.append_kv(
            k, v, caches[layer], None, page_table, kv_lengths, cu_seqlens_q=offsets, **rotary
        )
        return jaxflash.paged_attention(
            q, caches[layer], None, page_table, kv_lengths, cu_seqlens_q=offsets, plan=plan, causal=True
        )

    logits = zen_model.predict(weights, tokens, attend)
    return caches, logits[offsets[1:] - 1].argmax(-1)


def schedule(running: Sequence[Request], free_pages: list[int]) -> Batch:
    """Shares out the step's tokens, oldest request first, and gives each request the pages for its share."""
    tokens, offsets = np.zeros(TOKENS, np.int32), np.zeros(SEQUENCES + 1, np.int32)
    page_table, kv_lengths = np.full((SEQUENCES, COLUMNS), -1, np.int32), np.zeros(SEQUENCES, np.int32)
    for i, request in enumerate(running):
        chunk = request.tokens[request.cached :][: TOKENS - offsets[i]]
        request.cached += len(chunk)
        while len(request.pages) * PAGE_SIZE < request.cached:
            request.pages.append(free_pages.pop())
        offsets[i + 1 :] = offsets[i] + len(chunk)
        tokens[offsets[i] : offsets[i + 1]] = chunk
        page_table[i, : len(request.pages)], kv_lengths[i] = request.pages, request.cached
    return Batch(tokens, offsets, page_table, kv_lengths)


def serve(weights: Weights, requests: Sequence[Request]) -> Iterator[tuple[int, Request]]:
    """Yields each request as it finishes, with the number of that step. They come in order of arrival."""
    shape = (2, PAGES, PAGE_SIZE, KV_HEADS, DIM)  # Keys and values, fused.
    caches = [jnp.zeros(shape, weights["embedding"].dtype) for _ in range(LAYERS)]
    waiting, free_pages = collections.deque(requests), list(range(PAGES))
    running: list[Request] = []
    for clock in itertools.count():
        while waiting and waiting[0].arrival <= clock and len(running) < SEQUENCES:
            running.append(waiting.popleft())
        if not (running or waiting):
            return
        caches, following = step(weights, caches, schedule(running, free_pages))
        for request, token in zip(list(running), following.tolist(), strict=False):
            if request.cached < len(request.tokens):
                continue  # Its prompt has more chunks.
            request.tokens.append(token)
            if zen_model.is_finished(request.tokens):
                running.remove(request)
                free_pages += request.pages
                yield clock, request


def main() -> int:
    device = jax.devices()[0]
    dtype = "bfloat16" if device.platform == "gpu" else "float32"
    print(f"Learning the Zen of Python on {device.device_kind}, to complete its lines in {dtype}.\n")
    lines = zen_model.aphorisms()
    weights = jax.tree.map(lambda x: x.astype(dtype), zen_model.train(lines, TRAINING_STEPS))
    prompts = [" ".join(words[: (len(words) + 1) // 2]) for words in map(str.split, lines)]
    expected = zen_model.generate_uncached(weights, prompts)

    requests = [Request(i, 4 * i, list(prompt.encode())) for i, prompt in enumerate(prompts)]
    matches = 0
    print("arrived  finished  [prompt] and completion")
    for clock, request in serve(weights, requests):
        text, prompt = bytes(request.tokens).decode(), prompts[request.number]
        matches += text == expected[request.number]
        print(f"{request.arrival:>7}{clock:>10}  [{prompt}]{text.removeprefix(prompt).rstrip()}")
    print(f"\n{matches} of {len(requests)} requests match uncached generation token for token.")
    return 0 if matches == len(requests) else 1


if __name__ == "__main__":
    sys.exit(main())
