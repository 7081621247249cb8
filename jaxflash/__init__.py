"""Flash attention for JAX, written in Pallas."""

from jaxflash import masks as masks
from jaxflash._api.append_kv import append_kv as append_kv
from jaxflash._api.attention import attention as attention
from jaxflash._api.attention import varlen_attention as varlen_attention
from jaxflash._api.backend_for import backend_for as backend_for
from jaxflash._api.block_mask import BlockMask as BlockMask
from jaxflash._api.block_mask import block_mask as block_mask
from jaxflash._api.checks.lengths import debug_checks as debug_checks
from jaxflash._api.dot_product_attention import dot_product_attention as dot_product_attention
from jaxflash._api.dropout_mask import dropout_mask as dropout_mask
from jaxflash._api.merge import merge_attention as merge_attention
from jaxflash._api.paged import PagedPlan as PagedPlan
from jaxflash._api.paged import paged_attention as paged_attention
from jaxflash._api.paged import plan_paged as plan_paged
from jaxflash._api.quantize import quantize_fp8 as quantize_fp8
from jaxflash._api.ring import from_zigzag as from_zigzag
from jaxflash._api.ring import ring_attention as ring_attention
from jaxflash._api.ring import to_zigzag as to_zigzag
from jaxflash._api.selection import selection_attention as selection_attention
from jaxflash._kernels.backends import FallbackWarning as FallbackWarning
from jaxflash._reference.dense import reference as reference
from jaxflash._reference.dense import varlen_reference as varlen_reference
from jaxflash._reference.indexed import paged_reference as paged_reference
from jaxflash._reference.indexed import selection_reference as selection_reference
from jaxflash._transforms.autodiff import RESIDUAL_NAMES as RESIDUAL_NAMES

__all__ = [name for name in dir() if not name.startswith("_")]
