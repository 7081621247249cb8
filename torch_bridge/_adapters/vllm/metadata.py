"""What the layers of one step share, and the builder that makes it.

A CUDA graph replays the kernels of one step on the metadata of another. So every tensor here is vLLM's own
persistent buffer or one of the builder's, and nothing waits for the device.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm import envs
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.model_executor.layers.attention import MLAAttention
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
    max_decode_query_len,
)
from vllm.v1.attention.backends.utils import fill_mm_prefix_query_ranges
from vllm.v1.kv_cache_interface import AttentionSpec, MLAAttentionSpec

from jaxflash._api.paged import PagedPlan
from jaxflash._core.seqlens import FAR
from torch_bridge._api.paged import plan_paged
from torch_bridge._runtime import transport
from torch_bridge._runtime.admission import direct
from torch_bridge._runtime.arguments import FP8

ENCODERS = AttentionType.ENCODER, AttentionType.ENCODER_ONLY


@dataclasses.dataclass
class Metadata:
    """One step's requests. The tensors that score functions read have a row for as many as vLLM allows.

    Attributes:
        causal: one flag for all requests, or an int32 for each.
        q_len: how many tokens each request has, if that holds whenever this step's kernels run.
        first_token: for each request, the place among the step's tokens that its position 0 would have.
        images: `[tokens, 2]`, the first and the last position of each token's image, or -1 twice.
        image_reach: a scalar, how far apart two positions of one image can lie. None leaves that open.
        rswa_prefix_lens: each request's count of keys that `rswa_window` never hides.
        prompt_start_loc: in a latent layer, the offsets of the whole prompts that end the batch, counted from
            the first of them. The other members then leave those requests out.
        score_mod: the user's, as in vLLM's `FlexAttentionMetadata`.
    """

    num_actual_tokens: int
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    causal: bool | Tensor
    batch_invariant: bool
    first_token: Tensor
    q_len: int | None = None
    plan: PagedPlan | None = None
    images: Tensor | None = None
    image_reach: Tensor | None = None
    rswa_prefix_lens: Tensor | None = None
    rswa_window: int | None = None
    prompt_start_loc: Tensor | None = None
    score_mod: Callable[..., Any] | None = None

    # vLLM's latent layer reads these. It sends the decodes to `forward_mqa`, and the rest to `forward_mha`.
    num_decodes: int = 0
    num_decode_tokens: int = 0
    num_prefills: int = 0
    decode: Any = True
    prefill: None = None


def window_of(sliding_window: int | None) -> tuple[int, int] | None:
    """vLLM's window counts the query itself."""
    return None if sliding_window is None else (sliding_window - 1, sliding_window - 1)


def user_functions(layer: Any) -> tuple[Any, Any]:
    """The mask and the score function that a model has set on its layer. Either may be None."""
    return getattr(layer, "logical_mask_mod", None), getattr(layer, "score_mod", None)


class Builder(AttentionMetadataBuilder):
    def __init__(
        self,
        kv_cache_spec: AttentionSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self.layers = [vllm_config.compilation_config.static_forward_context[name] for name in layer_names]
        self.impl = max(
            (x.impl for x in self.layers), key=lambda x: x.sliding_window or FAR
        )  # The costliest.
        self.is_latent = isinstance(kv_cache_spec, MLAAttentionSpec)
        self.is_encoder = self.impl.attn_type in ENCODERS
        self.batch_invariant = bool(envs.VLLM_BATCH_INVARIANT)
        self.longest_decode = max_decode_query_len(vllm_config)
        if self.is_latent:  # Has vLLM put the prompts last.
            self.reorder_batch_threshold = self.longest_decode

        model, scheduler = vllm_config.model_config, vllm_config.scheduler_config
        self.has_images = model is not None and model.is_mm_prefix_lm
        self.rswa_window = None if model is None else model.rswa_window
        self.supports_draft_decode_metadata_update = not self.has_images and self.rswa_window is None
        # Chunked local attention cuts requests into more than `max_num_seqs`, though none is without a token.
        most = max(scheduler.max_num_seqs, scheduler.max_num_batched_tokens)
        self.splits, self.first_token, self.causal, self.prefix_lens, self.images, self.image_reach = (
            torch.zeros(shape, dtype=torch.int32, device=device) for shape in (*[most] * 4, (most, 2), ())
        )

    @classmethod
    def get_cudagraph_support(cls, vllm_config: VllmConfig, kv_cache_spec: AttentionSpec) -> Any:
        """Only direct launch can be captured. A latent layer chooses its prompts' kernels on the host."""
        if not _is_launched_directly(kv_cache_spec):
            return AttentionCGSupport.NEVER
        is_latent = isinstance(kv_cache_spec, MLAAttentionSpec)
        return AttentionCGSupport.UNIFORM_BATCH if is_latent else AttentionCGSupport.ALWAYS

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Metadata:
        batch = common_attn_metadata
        offsets = batch.query_start_loc_cpu.numpy()[: batch.num_reqs + 1]
        count = self._before_prompts(batch, offsets)
        step = Metadata(
            batch.num_actual_tokens,
            batch.query_start_loc[: count + 1],
            batch.seq_lens[:count],
            batch.block_table_tensor[:count],
            self._causal(batch.causal),
            self.batch_invariant,
            self.first_token,
            num_decodes=count,
            num_decode_tokens=batch.num_actual_tokens,
            num_prefills=batch.num_reqs - count,
        )
        if step.num_prefills:
            step.num_decode_tokens = int(offsets[count])
            step.prompt_start_loc = batch.query_start_loc[count : batch.num_reqs + 1] - step.num_decode_tokens
        self.update_draft_decode_metadata(step)
        if not self.is_encoder:
            step.q_len, step.plan = self._q_len(batch, offsets), self._plan(step)
            self._note_images(batch, step)
            self._note_prefixes(batch, step)
        return step

    def build_for_cudagraph_capture(self, common_attn_metadata: CommonAttentionMetadata) -> Metadata:
        """The steps that replay it may have images, unless each request has one token."""
        step = self.build(0, common_attn_metadata)
        if self.has_images and step.q_len != 1 and not self.is_encoder:
            self._show_images(step)
        return step

    def update_draft_decode_metadata(self, metadata: Metadata) -> None:
        """Follows new lengths. The plan stays, since one for other lengths is right too."""
        starts, first_token = metadata.query_start_loc, self.first_token[: len(metadata.seq_lens)]
        if self.is_encoder:
            first_token.copy_(starts[:-1])
        else:
            torch.sub(starts[1:], metadata.seq_lens, out=first_token)

    def _causal(self, causal: bool | Tensor) -> bool | Tensor:
        if self.is_encoder or not isinstance(causal, Tensor):
            return not self.is_encoder and bool(causal)
        self.causal[: len(causal)].copy_(causal, non_blocking=True)
        return self.causal

    def _before_prompts(self, batch: CommonAttentionMetadata, offsets: np.ndarray) -> int:
        """How many requests read the cache. In a latent layer, the whole prompts at the end need not."""
        lengths = batch.seq_lens_cpu_upper_bound
        if not self.is_latent or self.batch_invariant or lengths is None or batch.causal is not True:
            return batch.num_reqs
        # A model's own latent layer would want vLLM's prefill metadata, and `forward_mha` has no functions.
        is_plain = all(isinstance(x, MLAAttention) and not any(user_functions(x)) for x in self.layers)
        if not is_plain or self.rswa_window is not None:
            return batch.num_reqs
        new = np.diff(offsets)
        is_prompt = (new > self.longest_decode) & (new == lengths.numpy()[: len(new)])
        return int(np.flatnonzero(~is_prompt).max(initial=-1)) + 1

    def _q_len(self, batch: CommonAttentionMetadata, offsets: np.ndarray) -> int | None:
        """Decode is tuned for a static count. There is none if other batches may replay this one's graph."""
        q_len, mode = batch.max_query_len, self.vllm_config.compilation_config.cudagraph_mode
        if mode is not None and mode.mixed_mode() == CUDAGraphMode.FULL:
            return None
        speculation = self.vllm_config.speculative_config
        varies = speculation is not None and speculation.enable_adaptive_verification
        if not 0 < q_len <= (self.longest_decode if self.is_latent and not varies else 1):
            return None
        even = np.arange(len(offsets)) * q_len  # Requests that are padding have no tokens, and come last.
        is_even = offsets[-1] % q_len == 0 and (offsets == np.minimum(even, offsets[-1])).all()
        return q_len if is_even and even[-1] == batch.num_actual_tokens else None

    def _plan(self, step: Metadata) -> PagedPlan | None:
        if self.batch_invariant or not len(step.seq_lens):
            return None
        plan = plan_paged(
            step.seq_lens,
            heads=self.impl.num_heads,
            kv_heads=self.impl.num_kv_heads,
            cu_seqlens_q=step.query_start_loc,
            causal=step.causal is True,
            window=window_of(self.impl.sliding_window),
        )
        splits: Any = self.splits[: len(step.seq_lens)]
        return PagedPlan(splits.copy_(plan.splits))

    def _note_images(self, batch: CommonAttentionMetadata, step: Metadata) -> None:
        if not (self.has_images or batch.mm_req_doc_ranges):
            return
        ranges = np.full((batch.num_actual_tokens, 2), -1, np.int32)
        places = batch.query_start_loc_cpu, batch.seq_lens_cpu_upper_bound
        has_any = fill_mm_prefix_query_ranges(ranges, batch.mm_req_doc_ranges, *places)
        async_tensor_h2d(ranges, out=self.images[: len(ranges)])
        self.image_reach.fill_(int(np.diff(ranges).max(initial=0)))
        if has_any or self.batch_invariant:
            self._show_images(step)

    def _show_images(self, step: Metadata) -> None:
        """The longest image moves the bounds of a request's splits, so an invariant batch goes without."""
        step.images, step.image_reach = self.images, None if self.batch_invariant else self.image_reach

    def _note_prefixes(self, batch: CommonAttentionMetadata, step: Metadata) -> None:
        if self.rswa_window is None:
            return
        step.rswa_prefix_lens, step.rswa_window = self.prefix_lens, self.rswa_window
        if batch.rswa_prefix_lens is None:
            self.prefix_lens.fill_(FAR)
        else:
            self.prefix_lens[: len(batch.rswa_prefix_lens)].copy_(batch.rswa_prefix_lens, non_blocking=True)


def _is_launched_directly(spec: AttentionSpec) -> bool:
    if not torch.cuda.is_available():
        return False
    dtype = FP8 if spec.dtype is torch.uint8 else spec.dtype
    cache = torch.empty(1, 1, 1, spec.head_size, dtype=dtype, device="meta")
    gpu = transport.direct_gpu(torch.device("cuda", torch.cuda.current_device()))
    return gpu is not None and direct().serves_cache(cache)
