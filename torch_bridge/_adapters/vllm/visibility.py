"""Which keys a query sees, as options of a call. The rules combine as in vLLM's FlexAttention backend:

    ((causal or the user's mask) and window  or  same image)  and  (in the prefix or in R-SWA's window)

The kernels skip the blocks outside a band, which `causal` and `window` give. Any further rule hides keys
within the band, through a score function.
"""

import math
from typing import Any

import torch
from torch import Tensor

from torch_bridge._adapters.vllm.metadata import ENCODERS, Metadata, user_functions, window_of


def options(layer: Any, step: Metadata, sqrt_slopes: Tensor | None = None) -> dict[str, Any]:
    """`causal` and `window`, and `score_mod` unless those say it all."""
    window, causal, first_token = layer.sliding_window, step.causal, step.first_token
    mask_mod, score_mod = user_functions(layer)
    score_mod = step.score_mod or score_mod
    images = step.images if getattr(layer, "use_mm_prefix", False) else None
    prefix_lens, rswa_window = step.rswa_prefix_lens, step.rswa_window
    band: dict[str, Any] = {"causal": causal is True and mask_mod is None, "window": window_of(window)}
    rules = mask_mod, score_mod, sqrt_slopes, images, prefix_lens
    if isinstance(causal, bool) and all(x is None for x in rules):
        return band
    if images is not None:
        band = _around_images(band, step.image_reach)
    counts_tokens = layer.impl.attn_type in ENCODERS
    clamps_images = window is not None and getattr(layer, "mm_prefix_clamp_sliding_window", False)

    def modify(score: Any, request: Any, head: Any, q: Any, kv: Any) -> Any:
        if counts_tokens:
            q, kv = q - first_token[request], kv - first_token[request]
        token, batch = first_token[request] + q, request * 0  # To vLLM's functions all is a batch of one.
        if sqrt_slopes is not None:
            score = score - sqrt_slopes[head] * (q - kv).clamp(min=0).float().sqrt()
        if score_mod is not None:
            score = score_mod(score, batch, head, q, kv, physical_q=token)
        if mask_mod is not None:
            seen = mask_mod(batch, head, q, kv)
        elif isinstance(causal, Tensor):
            seen = (kv <= q) | (causal[request] == 0)
        else:
            seen = kv <= q if causal else kv >= 0
        if window is not None:
            seen = seen & ((q - kv).abs() < window)
        if images is not None:
            in_image = (images[token, 0] <= kv) & (kv <= images[token, 1])
            seen = seen | (in_image & (q - kv < window) if clamps_images else in_image)
        if prefix_lens is not None:
            seen = seen & ((kv < prefix_lens[request]) | (q - kv < rswa_window))
        return torch.where(seen, score, -math.inf)

    return band | {"score_mod": modify}


def _around_images(band: dict[str, Any], reach: Tensor | None) -> dict[str, Any]:
    """Widens a band so that it holds every image. Its bounds are then data, which a CUDA graph follows."""
    if reach is None:
        return {"causal": False, "window": None}
    window = band["window"] and reach.clamp(min=band["window"][0])
    return {"causal": False, "window": (window, reach if band["causal"] else window)}
