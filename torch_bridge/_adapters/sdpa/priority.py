"""Makes PyTorch prefer its flash backend, which on Hopper it would rank behind cuDNN.

Only the order changes: cuDNN keeps the calls that flash cannot take, and `sdpa_kernel` still wins.
"""

from contextlib import ExitStack
from unittest import mock

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from torch_bridge import _private_torch as private

_FLASH, _CUDNN = SDPBackend.FLASH_ATTENTION.value, SDPBackend.CUDNN_ATTENTION.value


def put_flash_first(changes: ExitStack) -> None:
    """Closing `changes` undoes it."""
    _in_sdpa(changes)
    _in_varlen_attn(changes)
    # The key of a compiled graph on disk leaves the order out, so an earlier run's choice would come back.
    # In torch 2.16, setting the tag in the ordinary way would hold for this thread alone.
    setting = vars(torch.compiler.config)["_config"]["cache_key_tag"]
    tag = torch.compiler.config.cache_key_tag + "+pallas"
    changes.enter_context(mock.patch.object(setting, "env_value_default", tag))


def _in_sdpa(changes: ExitStack) -> None:
    """PyTorch puts cuDNN first in its first choice for CUDA tensors, whatever order was set before.

    So we have it choose once, and then move flash. That waits until the program starts CUDA, since it may yet
    fork or select its GPUs.
    """
    active, moved = True, _move_ahead(_FLASH, _CUDNN)

    def settle() -> None:
        nonlocal moved
        if active:
            before = private.sdp_priority_order()
            with private.without_torch_dispatch(), sdpa_kernel(SDPBackend.MATH):
                _choose_as_for_cuda()
            if before.index(_FLASH) < before.index(_CUDNN):  # Or else `sdpa_kernel` has asked for cuDNN.
                moved |= _move_ahead(_FLASH, _CUDNN)

    @changes.callback
    def undo() -> None:
        nonlocal active
        active = False
        if moved:
            _move_ahead(_CUDNN, _FLASH)

    private.when_cuda_starts(settle)


def _choose_as_for_cuda() -> None:
    """With a CPU tensor. Even an empty CUDA tensor would leave a context on GPU 0, in every rank of a job."""
    empty, cuda = torch.empty(0, 1, 1, 8, device="cpu"), torch.DispatchKeySet(torch.DispatchKey.CUDA)
    torch.ops.aten._fused_sdp_choice.default.redispatch(cuda, empty, empty, empty)


def _move_ahead(backend: int, other: int) -> bool:
    """Puts `backend` just before `other` if it was behind, and tells whether it was."""
    order = private.sdp_priority_order()
    if was_behind := order.index(backend) > order.index(other):
        order.remove(backend)
        order.insert(order.index(other), backend)
        private.set_sdp_priority_order(order)
    return was_behind


def _in_varlen_attn(changes: ExitStack) -> None:
    """It has an order of its own. From torch 2.15 on it follows SDPA's, if told that a user has set that."""
    from torch.nn.attention import varlen  # It imports Dynamo, which takes seconds.

    if hasattr(varlen, "_is_sdp_priority_order_active"):
        changes.enter_context(mock.patch.object(varlen, "_is_sdp_priority_order_active", lambda: True))
    else:
        changes.enter_context(mock.patch.object(varlen, "_should_use_cudnn", lambda device_index: False))
