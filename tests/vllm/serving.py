"""Drives one of vLLM's layers and its metadata builder as the model runner does, beside eager attention."""

import dataclasses
import types

import torch

from tests.support.tensors import DEVICE
from tests.vllm import prepared  # noqa: F401

# isort: split
from vllm.config import AttentionConfig, CacheConfig, DeviceConfig, VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    KVCacheLayout,
    KVCacheTensor,
    compute_layout_strides,
    create_kv_cache_views,
)

HEADS, KV_HEADS, DIM, SCALE = 4, 2, 64, 0.2
REQUESTS, BLOCK, COLUMNS = 4, 16, 4
NAME = "model.layers.0.attn"
# Each step has a `(start, stop)` for each request. Prompts, a later chunk, decode, and drafts to verify.
STEPS = [(0, 30), (0, 17), (0, 9)], [(30, 31), (17, 50), (9, 13), (0, 6)]
DECODE = [(31, 32), (50, 51), (13, 14)]


def normal(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE, torch.bfloat16)


def causal(request, q, kv):
    return kv <= q


def eager(q, k, v, visible, modify=None, sinks=None):
    """`[positions, heads * dim]` in float32, from one request's `[positions, heads, dim]`."""
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.float(), k) * SCALE
    rows, columns = torch.arange(len(q), device=DEVICE)[:, None], torch.arange(len(k), device=DEVICE)
    scores = modify(scores, rows, columns) if modify else scores
    scores = scores.masked_fill(~visible(rows, columns), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float()[:, None, None].expand(-1, len(q), 1)], -1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(k)], v).flatten(1)


def attention(kind=Attention, **options):
    return lambda cache: kind(
        HEADS, DIM, SCALE, num_kv_heads=KV_HEADS, cache_config=cache, prefix=NAME, **options
    )


class Server:
    """A layer with its cache, the runner's persistent buffers, and the inputs of each request's positions."""

    def __init__(self, make_layer=None, *, cache_dtype="auto", layout=KVCacheLayout.LBHNC, **model):
        self.config = config = VllmConfig(
            device_config=DeviceConfig("cpu"),
            cache_config=CacheConfig(block_size=BLOCK, cache_dtype=cache_dtype),
            attention_config=AttentionConfig(backend="JAXFLASH"),
        )
        with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16), torch.device(DEVICE):
            self.layer = (make_layer or attention())(config.cache_config)
        spec = self.allocate(layout)
        config.model_config = types.SimpleNamespace(**{"is_mm_prefix_lm": False, "rswa_window": None} | model)
        self.builder = self.layer.attn_backend.get_builder_cls()(spec, [NAME], config, torch.device(DEVICE))
        config.model_config = None

        shapes = (HEADS, DIM), (KV_HEADS, DIM), (KV_HEADS, DIM)
        self.inputs = [normal(REQUESTS, COLUMNS * BLOCK, *x, seed=n) for n, x in enumerate(shapes)]
        blocks = 1 + torch.randperm(REQUESTS * COLUMNS, generator=torch.Generator().manual_seed(0))
        self.table = blocks.view(REQUESTS, COLUMNS).to(DEVICE, torch.int32)  # Block 0 belongs to nobody.
        self.offsets, self.lengths = torch.zeros(2, REQUESTS + 1, dtype=torch.int32, device=DEVICE)
        self.slots = torch.zeros(REQUESTS * COLUMNS * BLOCK, dtype=torch.int64, device=DEVICE)

    def allocate(self, layout):
        """Gives the layer the second of two caches in one allocation, all NaN, and returns its spec."""
        if (described := self.layer.get_kv_cache_config(self.config)) is None:
            return AttentionSpec(block_size=BLOCK, num_kv_heads=KV_HEADS, head_size=DIM, dtype=torch.bfloat16)
        dtype = torch.bfloat16 if self.layer.kv_cache_dtype == "auto" else described.spec.dtype
        spec = self.layer.attn_backend.customize_spec(dataclasses.replace(described.spec, dtype=dtype))
        blocks = 1 + REQUESTS * COLUMNS
        self.memory = torch.full((2 * blocks * spec.page_size_bytes,), -1, dtype=torch.int8, device=DEVICE)
        tensor = KVCacheTensor(
            len(self.memory), ["", NAME], *compute_layout_strides(spec, blocks, 2, layout)[:2]
        )
        self.layer.bind_kv_cache(create_kv_cache_views(self.memory, spec, blocks, layout, tensor)[1])
        return spec

    def schedule(self, spans, padding=0, **members):
        """Fills the buffers. `padding` adds a request without tokens, and so many tokens without a slot."""
        spans = [*spans, *[(0, 0)] * (padding > 0)]
        counts = torch.tensor([stop - start for start, stop in spans], dtype=torch.int32)
        offsets = torch.nn.functional.pad(counts.cumsum(0, dtype=torch.int32), (1, 0))
        lengths, tokens = (
            torch.tensor([stop for _, stop in spans], dtype=torch.int32),
            int(offsets[-1]) + padding,
        )
        slots = (self.table[..., None] * BLOCK + torch.arange(BLOCK, device=DEVICE)).flatten(1)
        self.slots.fill_(-1)[: offsets[-1]] = self.packed(slots, spans)
        return CommonAttentionMetadata(
            *(
                self.offsets[: len(offsets)].copy_(offsets),
                offsets,
                self.lengths[: len(spans)].copy_(lengths),
            ),
            *(len(spans), tokens, int(counts.max()), int(lengths.max())),
            *(self.table[: len(spans)], self.slots[:tokens]),
            seq_lens_cpu_upper_bound=lengths,
            **members,
        )

    @staticmethod
    def packed(by_request, spans, padding=0):
        x = torch.cat([x[start:stop] for x, (start, stop) in zip(by_request, spans, strict=False)])
        return torch.cat([x, x.new_zeros(padding, *x.shape[1:])])

    @torch.inference_mode()
    def run(self, metadata, slots, *tensors, **options):
        with set_forward_context({NAME: metadata}, self.config, slot_mapping={NAME: slots}):
            return self.layer(*tensors, **options)

    def step(self, spans, padding=0, **members):
        """The layer's output for the real tokens."""
        batch = self.schedule(spans, padding, **members)
        self.metadata = self.builder.build(0, batch)
        tensors = [self.packed(x, spans, padding) for x in self.inputs]
        return self.run(self.metadata, batch.slot_mapping, *tensors)[: batch.num_actual_tokens - padding]

    def qkv(self, request, stop):
        return [x[request, :stop] for x in self.inputs]

    def expected(self, spans, visible=causal, **options):
        return torch.cat(
            [
                eager(*self.qkv(n, stop), lambda q, kv, n=n: visible(n, q, kv), **options)[start:]
                for n, (start, stop) in enumerate(spans)
            ]
        )

    def check(self, steps=STEPS, visible=causal, *, padding=0, modify=None, sinks=None, **members):
        for spans in steps:
            out = self.step(spans, padding, **members)
            assert_close(out, self.expected(spans, visible, modify=modify, sinks=sinks))


def assert_close(out, expected):
    """Within a few roundings to bfloat16. One key too many or too few is ten times as far off."""
    torch.testing.assert_close(out.float(), expected, rtol=0, atol=2**-7 * float(expected.abs().max()))
