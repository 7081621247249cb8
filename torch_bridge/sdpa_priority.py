"""Makes PyTorch prefer its flash backend, which on Hopper it would rank behind cuDNN.

Only the order changes: cuDNN keeps the calls that flash cannot take, and `sdpa_kernel` still wins.
"""

from contextlib import ExitStack
from unittest import mock

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel


def put_flash_first(changes: ExitStack) -> None:
    """Closing `changes` undoes it."""
    _in_sdpa(changes)
    _in_varlen_attn(changes)
    # The key of a compiled graph on disk leaves the order out, so an earlier run's choice would come back.
    tag = torch.compiler.config.cache_key_tag + "+pallas"
    changes.enter_context(torch.compiler.config.patch(cache_key_tag=tag))  # type: ignore[attr-defined]


def _in_sdpa(changes: ExitStack) -> None:
    """PyTorch ranks the backends anew in its first choice for CUDA tensors, whatever order was set before.

    So we have it choose once, and put our order back. That waits until the program starts CUDA, since it may
    yet fork or select its GPUs.
    """
    stock, active = torch._C._get_sdp_priority_order(), True

    def settle() -> None:
        nonlocal stock
        if active:
            before = torch._C._get_sdp_priority_order()
            with torch._C._DisableTorchDispatch(), sdpa_kernel(SDPBackend.MATH):
                empty = torch.empty(0, 1, 1, 8, device="cuda")
                torch._fused_sdp_choice(empty, empty, empty)
            if (ranked := torch._C._get_sdp_priority_order()) != before:
                stock = ranked
                _put_first(before[0])

    @changes.callback
    def undo() -> None:
        nonlocal active
        active = False
        torch._C._set_sdp_priority_order(stock)

    _put_first(SDPBackend.FLASH_ATTENTION.value)
    torch.cuda._lazy_call(settle)


def _put_first(backend: int) -> None:
    torch._C._set_sdp_priority_order(sorted(torch._C._get_sdp_priority_order(), key=lambda x: x != backend))


def _in_varlen_attn(changes: ExitStack) -> None:
    """It has an order of its own. From torch 2.15 on it follows SDPA's, if told that a user has set that."""
    from torch.nn.attention import varlen  # It imports Dynamo, which takes seconds.

    if hasattr(varlen, "_is_sdp_priority_order_active"):
        changes.enter_context(mock.patch.object(varlen, "_is_sdp_priority_order_active", lambda: True))
    else:
        changes.enter_context(mock.patch.object(varlen, "_should_use_cudnn", lambda device_index: False))
