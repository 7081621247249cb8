"""What vLLM asks of the backend before it makes any layer: what it serves, and how its cache is packed."""

import dataclasses
from typing import Any, ClassVar

import torch
from vllm.v1.attention.backend import AttentionBackend, MultipleOf
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayout, MLAAttentionSpec

from jaxflash._api.checks.arguments import MAX_DIM, MAX_LATENT_DIM
from torch_bridge._adapters.vllm.attention import Impl
from torch_bridge._adapters.vllm.metadata import Builder

_FP8 = "fp8", "fp8_e4m3"


def _always(*_: Any) -> bool:
    return True


class Backend(AttentionBackend):
    """It serves latent layers too, since a name stands for one class and a model may mix both kinds."""

    supported_dtypes: ClassVar = [torch.bfloat16, torch.float16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = ["auto", "bfloat16", "float16", *_FP8]
    forward_includes_kv_cache_update = False

    supports_alibi_sqrt = supports_attn_type = supports_batch_invariance = staticmethod(_always)
    supports_mm_prefix = supports_non_causal = supports_per_head_quant_scales = staticmethod(_always)
    supports_rswa = supports_sink = supports_sliding_window = staticmethod(_always)

    @staticmethod
    def get_name() -> str:
        return "JAXFLASH"

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(16)]

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return capability.major >= 8

    @classmethod
    def validate_configuration(cls, *, use_mla: bool, **layer: Any) -> list[str]:
        """The reasons why a layer cannot be served."""
        reasons = super().validate_configuration(use_mla=False, **layer)
        dtype, cache_dtype = layer["dtype"], layer["kv_cache_dtype"]
        if layer["head_size"] > (most := MAX_LATENT_DIM if use_mla else MAX_DIM):
            reasons.append(f"head_size is {layer['head_size']}, but {most} is the most")
        if cache_dtype in _FP8 and dtype is torch.float32:
            reasons.append("an fp8 cache needs a model in bfloat16 or float16")
        if cache_dtype in ("bfloat16", "float16") and getattr(torch, cache_dtype) is not dtype:
            reasons.append(f"a cache in {cache_dtype} needs a model of the same dtype")
        return reasons

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        """Any, and first the one in which a block's keys follow each other."""
        return tuple(sorted(KVCacheLayout, key=lambda layout: layout is not KVCacheLayout.LBHNC))

    @classmethod
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        """Packs a layer's cache as `[blocks, 2, block_size, kv_heads * head_size]`, with keys before values.

        By default each head's value lies beside its key, where DLPack could reach neither without a copy.
        """
        if isinstance(spec, MLAAttentionSpec) or spec.state_content_bytes is not None:
            return spec
        if spec.head_size_v != spec.head_size:
            raise NotImplementedError(
                f"JAXFLASH needs keys and values of one head size, but a layer has {spec.head_size} and "
                f"{spec.head_size_v}."
            )
        row = spec.num_kv_heads * spec.head_size * spec.dtype.itemsize
        return dataclasses.replace(spec, num_head_slots=2, state_content_bytes=row)
