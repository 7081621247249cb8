"""vLLM's own layers and the backend's builder, against eager attention."""

import dataclasses
import math

import pytest
import torch

from tests.support.tensors import DEVICE
from tests.vllm.serving import (
    DECODE,
    DIM,
    HEADS,
    KV_HEADS,
    NAME,
    SCALE,
    STEPS,
    Server,
    assert_close,
    attention,
    causal,
    eager,
    normal,
)

# isort: split
from vllm.config import CUDAGraphMode
from vllm.model_executor.layers.attention import (
    ChunkedLocalAttention,
    CrossAttention,
    EncoderOnlyAttention,
    MLAAttention,
)
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayout

from torch_bridge._adapters.vllm.backend import Backend
from torch_bridge._runtime.arguments import FP8
from torch_bridge._runtime.xla import dlpack

pytestmark = pytest.mark.slow
SLOPES = torch.tensor([0.5, 0.25, 0.125, 0.0625], device=DEVICE)
PROMPTS, LATER = STEPS
IMAGES = {0: [(3, 22)], 1: [(2, 9), (25, 44)], 2: [(1, 8)]}  # Each with its last position.


def everything(request, q, kv):
    return kv >= 0


def in_one_image(request, q, kv):
    return sum(((a <= q) & (q <= b) & (a <= kv) & (kv <= b) for a, b in IMAGES.get(request, ())), kv < 0) > 0


def test_prefill_chunks_drafts_and_decode_with_padding():
    server = Server()
    server.check()
    assert server.metadata.q_len is None
    server.check([DECODE], padding=1)
    assert server.metadata.q_len == 1
    server.check([[(32, 35), (51, 52)]], padding=9)


def test_a_prefix_that_another_request_has_cached():
    server = Server()
    server.check([PROMPTS])
    server.table[1, 0] = server.table[0, 0]
    for x in server.inputs:
        x[1, :16] = x[0, :16]
    server.check([[(30, 31), (16, 50), (9, 13)]])


@pytest.mark.parametrize(
    "layout", [KVCacheLayout[x] for x in ("LBHNC", "LBNHC", "BLHNC")], ids=lambda x: x.name
)
def test_the_cache_is_never_copied(layout, monkeypatch):
    server, plain, large = Server(layout=layout), dlpack._plain, []

    def spy(x):
        result = plain(x)
        if x.nbytes >= server.layer.kv_cache.nbytes:
            large.append(result.untyped_storage().data_ptr())
        return result

    monkeypatch.setattr(dlpack, "_plain", spy)
    server.check()
    assert set(large) == {server.memory.data_ptr()} or (DEVICE == "cuda" and not large)
    others = server.memory.clone()
    server.layer.kv_cache.view(torch.int8).fill_(-1)
    assert (server.memory == -1).all() and (others != -1).any(), "it wrote into the other layer's cache"


def test_a_window_with_softcap_alibi_and_sinks():
    sinks = torch.nn.Parameter(normal(HEADS, seed=5) + 2)
    options = dict(
        per_layer_sliding_window=12, logits_soft_cap=3.0, alibi_slopes=SLOPES.tolist(), sinks=sinks
    )
    Server(attention(**options)).check(
        visible=lambda _, q, kv: (kv <= q) & (q - kv < 12),
        modify=lambda x, q, kv: 3 * torch.tanh(x / 3) - SLOPES[:, None, None] * (q - kv),
        sinks=sinks.detach(),
    )


def test_alibi_by_the_square_root():
    server = Server(attention(alibi_slopes=SLOPES.tolist(), use_alibi_sqrt=True))
    server.check(modify=lambda x, q, kv: x - SLOPES[:, None, None] * (q - kv).abs().sqrt())


def test_an_fp8_cache_with_a_scale_for_each_head():
    server = Server(cache_dtype="fp8")
    scales = torch.tensor([[0.02, 0.01], [0.01, 0.04]], device=DEVICE)
    server.layer._k_scale, server.layer._v_scale = scales
    q, *given = server.inputs
    rounded = [(x / s[:, None]).to(FP8).float() * s[:, None] for x, s in zip(given, scales, strict=True)]
    server.qkv = lambda request, stop: [x[request, :stop] for x in (q, *rounded)]
    server.check()


def test_scales_count_for_nothing_without_an_fp8_cache():
    server = Server()
    server.layer._k_scale.fill_(1e-40)
    server.check([PROMPTS])


def test_drafts_that_see_each_other():
    Server().check(visible=everything, causal=False)


def test_a_causal_flag_for_each_request():
    flags = torch.tensor([True, False, False, True], device=DEVICE)
    Server().check(visible=lambda n, q, kv: (kv <= q) | ~flags[n], causal=flags)


@pytest.mark.parametrize("options", [{}, {"mm_prefix_clamp_sliding_window": True}], ids=["whole", "clamped"])
def test_images_see_themselves_beyond_the_window(options):
    def visible(request, q, kv):
        near = q - kv < 6
        return ((kv <= q) & near) | (in_one_image(request, q, kv) & (near if options else True))

    server = Server(attention(per_layer_sliding_window=6, **options), is_mm_prefix_lm=True)
    server.check(visible=visible, mm_req_doc_ranges=IMAGES)


def test_a_layer_may_ignore_images():
    Server(attention(use_mm_prefix=False), is_mm_prefix_lm=True).check([PROMPTS], mm_req_doc_ranges=IMAGES)


def test_a_prefix_that_the_reference_window_never_hides():
    prefixes = torch.tensor([4, 20, 2, 0], dtype=torch.int32, device=DEVICE)
    server = Server(rswa_window=5)
    server.check(
        visible=lambda n, q, kv: (kv <= q) & ((kv < prefixes[n]) | (q - kv < 5)), rswa_prefix_lens=prefixes
    )


def test_a_users_mask_takes_the_place_of_the_causal_one_and_comes_after_softcap():
    server, weights = Server(attention(logits_soft_cap=3.0)), normal(HEADS, 7, seed=6).float()
    server.layer.logical_mask_mod = lambda b, h, q, kv: (kv // 8 <= q // 8) & (kv % 5 != 3) & (b == 0)
    server.layer.score_mod = lambda score, b, h, q, kv, physical_q: score + weights[h, (q - kv) % 7]
    server.check(
        [*STEPS, DECODE],
        lambda _, q, kv: (kv // 8 <= q // 8) & (kv % 5 != 3),
        modify=lambda x, q, kv: 3 * torch.tanh(x / 3) + weights[:, (q - kv) % 7],
    )


def test_a_score_function_on_the_metadata_knows_each_tokens_place():
    server, gains = Server(), normal(64, seed=7).float()
    server.step(PROMPTS)
    batch = server.schedule(LATER)
    metadata = server.builder.build(0, batch)
    metadata.score_mod = lambda score, b, h, q, kv, physical_q: score * gains[physical_q]
    out = server.run(metadata, batch.slot_mapping, *(server.packed(x, LATER) for x in server.inputs))
    server.inputs[0] = server.inputs[0].float()
    for request, gain in enumerate(gains[: len(out)].split([b - a for a, b in LATER])):
        server.inputs[0][request, slice(*LATER[request])] *= gain[:, None, None]
    assert_close(out, server.expected(LATER))


def test_a_transform_of_the_output_gets_the_lse():
    sinks = normal(HEADS, seed=5).float() + 2
    server = Server(
        attention(out_transform=lambda out, lse: out * (lse - sinks[:, None]).sigmoid()[..., None])
    )
    server.check([PROMPTS], sinks=sinks)


def test_an_encoder_with_a_window_on_both_sides():
    server = Server(attention(EncoderOnlyAttention, per_layer_sliding_window=7))
    server.check([PROMPTS], lambda _, q, kv: abs(q - kv) < 7, padding=5)


def test_an_encoders_functions_count_within_each_request():
    server = Server(attention(EncoderOnlyAttention))
    server.layer.logical_mask_mod = lambda b, h, q, kv: (kv < 2) | (q // 4 == kv // 4)
    server.check([PROMPTS], lambda _, q, kv: (kv < 2) | (q // 4 == kv // 4), padding=5)


def test_cross_attention():
    server, spans, sources = (
        Server(attention(CrossAttention)),
        [(0, 20), (0, 3), (0, 1)],
        [(0, 7), (0, 40), (0, 17)],
    )
    lengths = torch.tensor([7, 40, 17], dtype=torch.int32)
    batch = server.schedule(spans, encoder_seq_lens=lengths.to(DEVICE), encoder_seq_lens_cpu=lengths.numpy())
    q, k, v = server.inputs
    tensors = server.packed(q, spans), server.packed(k, sources), server.packed(v, sources)
    expected = [
        eager(q[n, : spans[n][1]], k[n, :keys], v[n, :keys], lambda q, kv: kv >= 0)
        for n, keys in enumerate(lengths)
    ]
    assert_close(server.run(server.builder.build(0, batch), None, *tensors), torch.cat(expected))


def test_chunked_local_attention():
    server = Server(attention(ChunkedLocalAttention, attention_chunk_size=16))
    server.check(visible=lambda _, q, kv: (kv <= q) & (kv // 16 == q // 16))


@pytest.mark.parametrize(
    "make_layer", [attention(), attention(EncoderOnlyAttention)], ids=["decoder", "encoder"]
)
def test_batch_invariance(make_layer, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    server = Server(make_layer)
    together = server.step(PROMPTS)
    assert server.metadata.batch_invariant and server.metadata.plan is None
    assert_close(together, server.expected(PROMPTS, everything if server.builder.is_encoder else causal))
    assert torch.equal(server.step([(0, 0), PROMPTS[1]]), together[30:47])


class Projection(torch.nn.Linear):
    """Stands for vLLM's `ColumnParallelLinear`, which needs a process group."""

    quant_method = None

    def forward(self, x):
        return super().forward(x), None


class LatentServer(Server):
    """Its inputs are queries of 32 + 16 columns, latents of 64, and the 16 rotated columns of the keys."""

    def __init__(self, **options):
        def make_layer(cache):
            projection = Projection(64, HEADS * 64, bias=False).requires_grad_(False)
            projection.weight.copy_(normal(HEADS * 64, 64, seed=3) / 8)
            # On a GPU vLLM finds no prefill backend of its own for these sizes. It would go unused.
            options = dict(cache_config=cache, prefix=NAME, prefill_backend_cls=lambda **_: None)
            layer = MLAAttention(HEADS, SCALE, 32, 16, 32, None, 64, projection, **options)
            layer.process_weights_after_loading()
            return layer

        super().__init__(make_layer, **options)
        self.inputs = [normal(4, 64, *x, seed=n) for n, x in enumerate([(HEADS, 48), (64,), (1, 16)])]
        self.cached = self.inputs[1:]

    def run(self, metadata, slots, q, *rest):
        return super().run(metadata, slots, q, *rest, output_shape=(len(q), HEADS * 32))

    def qkv(self, request, stop):
        q, latents, rotated = (x[request, :stop].float() for x in (self.inputs[0], *self.cached))
        k, v = (latents @ self.layer.kv_b_proj.weight.float().T).view(stop, HEADS, 2, 32).unbind(2)
        return q, torch.cat([k, rotated.expand(-1, HEADS, -1)], -1), v


def test_latent_attention_gives_whole_prompts_heads_of_their_own():
    server = LatentServer()
    for spans, padding, prompts in ((PROMPTS, 0, 3), (LATER, 0, 1), (DECODE, 1, 0)):
        server.check([spans], padding=padding)
        assert server.metadata.num_prefills == prompts


def test_latent_drafts_of_one_length():
    server = LatentServer()
    server.builder.longest_decode = 3
    server.check([PROMPTS])
    server.check([[(30, 33), (17, 20), (9, 12)]], padding=3)
    assert server.metadata.q_len == 3


def test_an_invariant_latent_layer_with_an_fp8_cache(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    server = LatentServer(cache_dtype="fp8")
    server.layer._k_scale.fill_(0.02)
    server.cached = [(x.float() / server.layer._k_scale).to(FP8).float() * 0.02 for x in server.cached]
    server.check()
    assert not server.metadata.num_prefills


def test_the_run_that_measures_memory():
    server = Server()
    server.layer.kv_cache = torch.tensor([])
    out = server.run(None, server.slots[:56], *(server.packed(x, PROMPTS) for x in server.inputs))
    assert out.shape == (56, HEADS * DIM) and not out.any()


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"head_size": 512, "kv_cache_dtype": "fp8", "has_sink": True, "use_rswa": True}, None),
        ({"head_size": 576, "use_mla": True, "use_batch_invariant": True}, None),
        ({"head_size": 576}, "512 is the most"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype"),
        ({"kv_cache_dtype": "fp8_ds_mla", "use_mla": True}, "kv_cache_dtype"),
        ({"kv_cache_dtype": "fp8", "dtype": torch.float32}, "fp8 cache needs"),
        ({"kv_cache_dtype": "float16"}, "same dtype"),
        ({"use_sparse": True, "use_mla": True}, "sparse"),
        ({"use_dcp": True}, "DCP"),
        ({"use_pcp": True, "use_mla": True}, "PCP"),
        ({"block_size": 8}, "block_size"),
        ({"device_capability": (7, 5)}, "compute capability"),
    ],
)
def test_what_it_declares(changes, reason):
    from vllm.platforms.interface import DeviceCapability
    from vllm.v1.attention.selector import AttentionSelectorConfig

    layer = AttentionSelectorConfig(DIM, torch.bfloat16, "auto", 16)._asdict() | changes
    layer["device_capability"] = DeviceCapability(*layer.get("device_capability", (8, 0)))
    reasons = Backend.validate_configuration(**layer)
    assert not reasons if reason is None else len(reasons) == 1 and reason in reasons[0]


def test_what_it_cannot_declare_raises():
    spec = AttentionSpec(block_size=16, num_kv_heads=KV_HEADS, head_size=DIM, dtype=torch.bfloat16)
    with pytest.raises(NotImplementedError, match="one head size"):
        Backend.customize_spec(dataclasses.replace(spec, head_size_v=32))
    with pytest.raises(TypeError, match="dual_chunk_attention_config"):
        Server(attention(dual_chunk_attention_config={}))


def replayable(server, captured, **members):
    """Gives a function that runs other steps on the metadata and the tensors of this one, as a graph does."""
    batch = server.schedule(captured, **members)
    metadata = server.builder.build_for_cudagraph_capture(batch)
    tensors = [server.packed(x, captured) for x in server.inputs]
    server.slots.fill_(-1)

    def run():
        return server.run(metadata, batch.slot_mapping, *tensors)

    out, graph = run(), torch.cuda.CUDAGraph() if DEVICE == "cuda" else None
    if graph:
        with torch.cuda.graph(graph):
            out = run()

    def replay(spans, **members):
        real = sum(stop - start for start, stop in spans)
        server.builder.build(0, server.schedule(spans, batch.num_actual_tokens - real, **members))
        for x, given in zip(tensors, server.inputs, strict=True):
            x.copy_(server.packed(given, spans, len(x) - real))
        if graph:
            graph.replay()
        return (out if graph else run())[:real]

    return replay


# Without a GPU, the captured step's metadata is used again in place of its graph.
captured = pytest.mark.parametrize(
    "device",
    [
        pytest.param("cpu", marks=pytest.mark.skipif(DEVICE != "cpu", reason="a GPU captures real graphs")),
        pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.hopper]),
    ],
)


@captured
@pytest.mark.parametrize("kind", [Server, LatentServer])
def test_a_graph_of_decode_follows_later_steps(kind, device):
    server = kind()
    support = server.builder.get_cudagraph_support(server.config, server.builder.kv_cache_spec)
    assert (support is AttentionCGSupport.NEVER) == (device == "cpu")
    replay = replayable(server, [(0, 1)] * 4)
    server.check()
    for spans in DECODE, [(32, 33), (51, 52), (14, 15), (6, 7)]:
        assert_close(replay(spans), server.expected(spans))


@captured
def test_a_graph_of_any_batch_follows_images_that_its_own_lacked(device):
    server = Server(is_mm_prefix_lm=True)
    server.config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL
    replay = replayable(server, [(0, 16)] * 4)
    for spans, images in (PROMPTS, IMAGES), ([(30, 31), (17, 50), (9, 13)], None):
        seen = (lambda *xs: causal(*xs) | in_one_image(*xs)) if images else causal
        assert_close(replay(spans, mm_req_doc_ranges=images), server.expected(spans, seen))
    assert server.builder.build(0, server.schedule([(0, 1)] * 4)).q_len is None


@pytest.mark.gpu
@pytest.mark.hopper
def test_a_step_never_waits_for_the_gpu():
    server = Server(is_mm_prefix_lm=True)
    server.step(PROMPTS, mm_req_doc_ranges=IMAGES)
    batch = server.schedule(PROMPTS, mm_req_doc_ranges=IMAGES)
    tensors = [server.packed(x, PROMPTS) for x in server.inputs]
    torch.cuda.set_sync_debug_mode("error")
    try:
        out = server.run(server.builder.build(0, batch), batch.slot_mapping, *tensors)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert math.isfinite(out.float().sum())
