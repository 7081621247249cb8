"""Flash attention for JAX, written in Pallas."""

from jaxflash import masks
from jaxflash.autodiff import RESIDUAL_NAMES
from jaxflash.backends import FallbackWarning
from jaxflash.ops.append import append_kv
from jaxflash.ops.attention import attention
from jaxflash.ops.backend_for import backend_for
from jaxflash.ops.block_mask import BlockMask, block_mask
from jaxflash.ops.dropout_mask import dropout_mask
from jaxflash.ops.merge import merge_attention
from jaxflash.ops.paged import paged_attention
from jaxflash.ops.plan import PagedPlan, plan_paged
from jaxflash.ops.quantize import quantize_fp8
from jaxflash.ops.ring import ring_attention
from jaxflash.ops.selection import selection_attention
from jaxflash.ops.values import debug_checks
from jaxflash.ops.varlen import varlen_attention
from jaxflash.ops.zigzag import from_zigzag, to_zigzag
from jaxflash.reference import reference, varlen_reference
from jaxflash.reference_paged import paged_reference
from jaxflash.reference_selection import selection_reference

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
