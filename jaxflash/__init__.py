"""Flash attention for JAX, written in Pallas."""

from jaxflash import masks
from jaxflash._api.append_kv import append_kv
from jaxflash._api.attention import attention
from jaxflash._api.backend_for import backend_for
from jaxflash._api.block_mask import BlockMask, block_mask
from jaxflash._api.checks.lengths import debug_checks
from jaxflash._api.dropout_mask import dropout_mask
from jaxflash._api.merge import merge_attention
from jaxflash._api.paged import paged_attention
from jaxflash._api.paged_plan import PagedPlan, plan_paged
from jaxflash._api.quantize import quantize_fp8
from jaxflash._api.ring import ring_attention
from jaxflash._api.selection import selection_attention
from jaxflash._api.varlen import varlen_attention
from jaxflash._api.zigzag import from_zigzag, to_zigzag
from jaxflash._kernels.backends import FallbackWarning
from jaxflash._reference.dense import reference, varlen_reference
from jaxflash._reference.paged import paged_reference
from jaxflash._reference.selection import selection_reference
from jaxflash._transforms.autodiff import RESIDUAL_NAMES

__all__ = [
    "RESIDUAL_NAMES",
    "BlockMask",
    "FallbackWarning",
    "PagedPlan",
    "append_kv",
    "attention",
    "backend_for",
    "block_mask",
    "debug_checks",
    "dropout_mask",
    "from_zigzag",
    "masks",
    "merge_attention",
    "paged_attention",
    "paged_reference",
    "plan_paged",
    "quantize_fp8",
    "reference",
    "ring_attention",
    "selection_attention",
    "selection_reference",
    "to_zigzag",
    "varlen_attention",
    "varlen_reference",
]
