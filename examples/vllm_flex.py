"""What vLLM's FlexAttention backend does, with vLLM's names for the inputs, checked against the oracle.

A decoder takes one ragged batch of prefill and decode over a paged cache, and an encoder has no cache. Mask
functions see a request's index and positions within it, so nothing here maps pages back to positions.

Run it from the root of the repository, with `python -m examples.vllm_flex`.
"""

import functools
import sys
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxflash
from jaxflash import masks

HEADS, KV_HEADS, DIM = 4, 2, 64
PAGES, PAGE_SIZE, COLUMNS = 64, 16, 16
TOKENS, IMAGES = 384, 2  # The most in a step, and in a request. Every step has these shapes.
WINDOW = 48  # As in vLLM, it counts the query itself.


class Metadata(NamedTuple):
    """One step's batch. New contents compile nothing."""

    query_start_loc: np.ndarray  # [requests + 1]: where each request's new tokens lie among the step's.
    seq_lens: np.ndarray  # [requests], with the new tokens.
    block_table: np.ndarray  # [requests, COLUMNS]
    slot_mapping: np.ndarray  # [TOKENS]: `page * PAGE_SIZE + row`, or -1 for padding.
    image_ranges: np.ndarray  # [requests, IMAGES, 2]: each `(start, end)`, without the end.


@functools.partial(jax.jit, donate_argnames="cache")
def decoder(
    q: jax.Array, k: jax.Array, v: jax.Array, cache: jax.Array, batch: Metadata
) -> tuple[jax.Array, jax.Array]:
    """Returns the output, and the `[2, pages, page_size, kv_heads, dim]` cache with the new tokens in it."""
    cache, _ = jaxflash.append_kv(k, v, cache, None, slots=batch.slot_mapping)
    text = masks.and_masks(masks.causal, masks.sliding_window(WINDOW - 1, None))
    mask = masks.or_masks(text, masks.bidirectional_ranges(batch.image_ranges))
    out = jaxflash.paged_attention(
        q, cache, None, batch.block_table, batch.seq_lens, cu_seqlens_q=batch.query_start_loc, mask=mask
    )
    return out, cache


@jax.jit
def encoder(q: jax.Array, k: jax.Array, v: jax.Array, query_start_loc: jax.Array) -> jax.Array:
    """Each request attends to itself, through a window on both sides."""
    mask = masks.sliding_window(WINDOW - 1, WINDOW - 1)
    return jaxflash.varlen_attention(q, k, v, query_start_loc, mask=mask)


class Request(NamedTuple):
    lengths: tuple[int, ...]  # Before the first step, and after each. No step ends inside an image.
    images: tuple[tuple[int, int], ...] = ()

    def span(self, step: int) -> slice:
        return slice(*self.lengths[step : step + 2])


REQUESTS = (
    Request((0, 150, 151, 152), images=((10, 90),)),  # A prompt, then decode.
    Request((0, 100, 230, 231), images=((20, 60), (120, 200))),  # A prompt in two chunks.
    Request((0, 0, 75, 76), images=((5, 37), (37, 70))),  # Arrives late.
    Request((0, 31, 32, 33)),  # Text alone, which grows into a new page.
)
STEPS = len(REQUESTS[0].lengths) - 1


def metadata(spans: Sequence[slice], block_table: np.ndarray) -> Metadata:
    """What vLLM's scheduler would hand over, for these positions of each request."""
    slots = (block_table[..., None] * PAGE_SIZE + np.arange(PAGE_SIZE)).reshape(len(spans), -1)
    image_ranges = np.int32([[*x.images, *[(0, 0)] * (IMAGES - len(x.images))] for x in REQUESTS])
    query_start_loc = np.cumsum([0, *(span.stop - span.start for span in spans)])
    seq_lens = np.array([span.stop for span in spans])
    return Metadata(query_start_loc, seq_lens, block_table, pack(slots, spans, padding=-1), image_ranges)


def pack(by_request: np.ndarray, spans: Sequence[slice], padding: int = 0) -> np.ndarray:
    """`[TOKENS, ...]`, from `[requests, positions, ...]`."""
    tokens = np.concatenate([x[span] for x, span in zip(by_request, spans, strict=True)])
    return np.concatenate([tokens, np.full((TOKENS - len(tokens), *tokens.shape[1:]), padding, tokens.dtype)])


def visible_keys(lengths: np.ndarray, is_decoder: bool) -> np.ndarray:
    """The masks again, written out as `[requests, 1, positions, positions]`."""
    query, key = np.indices((COLUMNS * PAGE_SIZE,) * 2)
    visible = np.stack([abs(query - key) < WINDOW] * len(REQUESTS))
    if is_decoder:
        visible &= key <= query
        for square, request in zip(visible, REQUESTS, strict=True):
            for start, end in request.images:
                square[start:end, start:end] = True
    return (visible & (key < lengths[:, None, None]))[:, None]


def matches(
    name: str, out: jax.Array, qkv: list[np.ndarray], spans: list[slice], visible: np.ndarray
) -> bool:
    """The error may be twice that of plain attention in bfloat16. The oracle sees no pages or functions."""
    exact, plain = (
        pack(np.float32(jax.jit(jaxflash.reference)(*(x.astype(dtype) for x in qkv), mask=visible)), spans)
        for dtype in (jnp.float32, jnp.bfloat16)
    )
    error, allowed = abs(np.float32(out) - exact).max(), 2 * abs(plain - exact).max()
    counts = [span.stop - span.start for span in spans]
    print(f"{name:<16}{counts!s:<22}{error:>8.4f}{allowed:>9.4f}")
    return error <= allowed


def main() -> int:
    random = np.random.default_rng(0)
    shapes = [(len(REQUESTS), COLUMNS * PAGE_SIZE, heads, DIM) for heads in (HEADS, KV_HEADS, KV_HEADS)]
    qkv = [random.standard_normal(shape).astype(jnp.bfloat16) for shape in shapes]
    block_table = random.permutation(PAGES).reshape(len(REQUESTS), COLUMNS)
    cache = jnp.full((2, PAGES, PAGE_SIZE, KV_HEADS, DIM), jnp.nan, jnp.bfloat16)  # Unused slots do no harm.

    print(
        f"On {jax.devices()[0].device_kind}:\n\n{'':<16}{'tokens by request':<22}{'error':>8}{'allowed':>9}"
    )
    verdicts = []
    for step in range(STEPS):
        spans = [request.span(step) for request in REQUESTS]
        batch = metadata(spans, block_table)
        out, cache = decoder(*(pack(x, spans) for x in qkv), cache, batch)
        visible = visible_keys(batch.seq_lens, is_decoder=True)
        verdicts.append(matches(f"decoder, step {step}", out, qkv, spans, visible))

    spans = [request.span(0) for request in REQUESTS]
    batch = metadata(spans, block_table)
    out = encoder(*(pack(x, spans) for x in qkv), batch.query_start_loc)
    verdicts.append(matches("encoder", out, qkv, spans, visible_keys(batch.seq_lens, is_decoder=False)))
    print(f"\n{sum(verdicts)} of {len(verdicts)} calls match the oracle.")
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
