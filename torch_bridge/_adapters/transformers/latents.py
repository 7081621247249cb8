"""Latent attention (MLA) in the layers of transformers that have an indexer.

Such a layer expands each token's latent into a key and a value for every head, and the selection kernels
would then gather for each head alone. So its `expand_kv` is made to hand the latents on as they are. The
attention function expands them itself, or absorbs the expansion as in DeepSeek-V2 (arXiv:2405.04434):

    K = C W_k,  V = C W_v        softmax(Q K^T) V = softmax((Q W_k^T) C^T) C W_v
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from jaxflash._api.checks.arguments import MAX_DIM, MAX_LATENT_DIM
from torch_bridge._adapters.transformers import NAME

_EXPANSIONS: dict[type, Callable[..., Any]] = {}  # The `expand_kv` that each layer had.


def defer_expansion(namespace: dict[str, Any]) -> None:
    """Wraps `expand_kv` in those layers of one of transformers' own modules that pass `indices`.

    They only cache its results and read their length. A subclass may do more, so it expands as before.
    """
    if not namespace["__name__"].startswith("transformers.models."):
        return
    for layer in namespace.values():
        expands = isinstance(layer, type) and "expand_kv" in vars(layer)
        if expands and layer not in _EXPANSIONS and _passes_indices(layer.forward):
            _EXPANSIONS[layer] = layer.expand_kv
            layer.expand_kv = _deferred(layer.expand_kv)


def _passes_indices(forward: Callable[..., Any]) -> bool:
    """The names of a call's keywords are among the constants, singly or as a tuple."""
    constants = inspect.unwrap(forward).__code__.co_consts
    return any("indices" in (x if isinstance(x, tuple) else (x,)) for x in constants)


def _deferred(expand_kv: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(expand_kv)
    def deferred(module: torch.nn.Module, kv_nope: torch.Tensor, k_rot: torch.Tensor) -> Any:
        return (kv_nope, k_rot) if passes_latents(module) else expand_kv(module, kv_nope, k_rot)

    return deferred


def passes_latents(module: Any) -> bool:
    """Whether the layer passes its latents for keys, and their rotary part for values."""
    return type(module) in _EXPANSIONS and module.config._attn_implementation == NAME


def keys_and_values(module: Any, k: torch.Tensor, v: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """`[batch, keys, heads, dim]`, from what the layer has passed for them, in that layout."""
    if not passes_latents(module):
        return k, v
    k, v = _EXPANSIONS[type(module)](module, k.transpose(1, 2), v.transpose(1, 2))
    return k.transpose(1, 2), v.transpose(1, 2)


def can_absorb(module: Any, q: torch.Tensor, latents: torch.Tensor, rotary: torch.Tensor) -> bool:
    """Whether the kernels take the latents, and their expansion is a plain matrix product.

    Under tensor parallelism it is more in the backward, where it sums the ranks' gradients of its input.
    """
    rank, projection = latents.shape[-1], module.kv_b_proj
    return (
        rank <= MAX_DIM
        and rank + rotary.shape[-1] <= MAX_LATENT_DIM
        and type(projection) is torch.nn.Linear
        and len(list(projection.parameters())) == 1  # It has no bias, and no scales.
        and getattr(module.config, "quantization_config", None) is None
        and not (latents.requires_grad and q.shape[2] != module.num_heads)
    )


def matrices(module: Any, latents: torch.Tensor, rotary: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """`W_k`, `[rank + rotary columns, heads, dim]`, and `W_v`, `[rank, heads, v_dim]`.

    They are the expansion of the identity, which also serves weights that are sharded or offloaded.
    """
    rank = latents.shape[-1]
    identity = torch.eye(rank + rotary.shape[-1], dtype=latents.dtype, device=latents.device)[None, :, None]
    w_k, w_v = keys_and_values(module, identity[..., :rank], identity[..., rank:])
    return w_k[0], w_v[0, :rank]
