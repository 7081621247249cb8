"""The private functions of `flash_attn.flash_attn_interface`, on which libraries build ring attention.

Each is one of `torch_bridge.ops`, with its arguments in another order. A backward writes `dq`, `dk` and `dv`,
and returns `softmax_d`.
"""

from torch import Tensor

from torch_bridge import ops
from torch_bridge._adapters.flash_attn.arguments import Length


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> ops.Four:
    masking = causal, window_size_left, window_size_right, softcap
    return ops.mha_fwd(q, k, v, None, alibi_slopes, dropout_p, softmax_scale, *masking, return_softmax)


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: Length,
    max_seqlen_k: Length,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
) -> ops.Four:
    places = cu_seqlens_q, cu_seqlens_k, seqused_k, leftpad_k, block_table
    scores = alibi_slopes, max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale, zero_tensors
    masking = causal, window_size_left, window_size_right, softcap
    return ops.mha_varlen_fwd(q, k, v, None, *(places + scores + masking), return_softmax)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    tensors = dout, q, k, v, out, softmax_lse, dq, dk, dv
    scores = alibi_slopes, dropout_p, softmax_scale
    masking = causal, window_size_left, window_size_right, softcap
    return ops.mha_bwd(*(tensors + scores + masking), deterministic, None, rng_state)[3]


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: Length,
    max_seqlen_k: Length,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    tensors = dout, q, k, v, out, softmax_lse, dq, dk, dv, cu_seqlens_q, cu_seqlens_k
    scores = alibi_slopes, max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale, zero_tensors
    masking = causal, window_size_left, window_size_right, softcap
    return ops.mha_varlen_bwd(*(tensors + scores + masking), deterministic, None, rng_state)[3]
