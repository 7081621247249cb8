"""Chooses how a checked call reaches the kernels: by direct launch, or through DLPack and XLA.

Extras are tensors on the device, in the caller's shapes, or ints that the host knows.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from jaxflash._core.kv_append import Layout, Tokens
from jaxflash._core.spec import Extras, Saved, Spec
from jaxflash._transforms.jit import fold
from torch_bridge._runtime.admission import direct, direct_gpu
from torch_bridge._runtime.arguments import FP8
from torch_bridge._runtime.checked_calls import CheckedCall, signature
from torch_bridge._runtime.distributed import unwrapped
from torch_bridge._runtime.expanded import without_repeats
from torch_bridge._runtime.xla import calls, dlpack

type Buffers = Sequence[torch.Tensor | None]  # Each takes a result's place, and may have any strides.


def judged_forward(
    checked: CheckedCall, tensors: Sequence[torch.Tensor], into: Buffers = ()
) -> Sequence[torch.Tensor]:
    """`forward`, by the shortest way there is."""
    if program := _shortcut("forward_program", checked, tensors, *into):
        given = [tensors[number] for number in checked.numbers.values()]
        return _deliver(program(given + [x for x in into if x is not None] if into else given), into)
    spec, q, k, v, extras = checked.call(tensors)
    return forward(spec, q, k, v, without_repeats(extras), into)


def judged_append(checked: CheckedCall, tensors: Sequence[torch.Tensor]) -> torch.Tensor | None:
    """`append`, likewise."""
    if program := _shortcut("append_program", checked, tensors):
        given = [tensors[number] for number in checked.numbers.values()]
        torch.autograd.graph.increment_version(given[: 1 + (checked.numbered[2] is not None)])
        return program(given)[0]
    return append(*checked.call(tensors))


def _shortcut(finder: str, checked: CheckedCall, tensors: Sequence[torch.Tensor], *into: Any) -> Any:
    """The program of direct launch that takes the tensors just as they are, if there is one."""
    if checked.shortcuts is None:
        return None
    key = torch._C._get_sm_carveout_experimental(), *[signature(x, []) for x in into]
    if key not in checked.shortcuts:
        gpu, program = direct_gpu(checked.device), None
        if gpu is None:  # A later trial may succeed.
            return None
        if checked.needs_nothing_sent(tensors):
            static, *operands = checked.call(tensors)
            static = leaving_room(static, operands[0]) if isinstance(static, Spec) else static
            program = getattr(direct(), finder)(gpu, static, *operands, *into)
        checked.shortcuts[key] = program
    return checked.shortcuts[key]


def forward(
    spec: Spec, q: torch.Tensor, k: torch.Tensor, v: Any, extras: Extras, into: Buffers = ()
) -> Sequence[torch.Tensor]:
    """`(out, lse)`, and the lse's error if `Spec.gives_lse_error`."""
    spec, extras, gpu = leaving_room(spec, q), _with_narrow_ids(extras), direct_gpu(q.device)
    if gpu and direct().serves(spec, q, k, v, extras):
        return _deliver(direct().forward(gpu, spec, q, k, v, extras, into), into)
    _refuse_capture(q.device)
    return _deliver(calls.forward(spec, q, k, v, extras), into)


def backward(
    spec: Spec,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    extras: Extras,
    saved: Saved,
    into: Buffers = (),
) -> Sequence[torch.Tensor]:
    """`(dq, dk, dv)`, and the gradients of `spec.learned`."""
    if q.dtype == FP8:
        raise NotImplementedError(
            "Attention in fp8 has no derivative. Train in bfloat16 or float16, or call it under "
            "torch.no_grad()."
        )
    saved = Saved._make([unwrapped("A result or its gradient", x) for x in saved])
    spec, gpu = leaving_room(_as_deterministic_as_asked(spec), q), direct_gpu(q.device)
    extras = _with_narrow_ids(extras)
    if gpu and direct().serves(spec, q, k, v, extras):
        return _deliver(direct().backward(gpu, spec, q, k, v, extras, saved, into), into)
    _refuse_capture(q.device)
    return _deliver(calls.backward(spec, q, k, v, extras, saved), into)


def plan(device: torch.device, spec: Spec, heads: int, kv_heads: int, extras: Extras) -> torch.Tensor:
    """A plan's splits."""
    if gpu := direct_gpu(device):
        return direct().plan(gpu, spec, heads, kv_heads, extras)
    _refuse_capture(device)
    return calls.plan(device, spec, heads, kv_heads, extras)


def append(layout: Layout, k_pages: torch.Tensor, v_pages: Any, tokens: Tokens) -> torch.Tensor | None:
    """Writes into the cache, and returns the rotated queries, if any."""
    if gpu := direct_gpu(k_pages.device):
        torch.autograd.graph.increment_version([x for x in (k_pages, v_pages) if x is not None])
        return direct().append(gpu, layout, k_pages, v_pages, tokens)
    _refuse_capture(k_pages.device)
    return calls.append(layout, k_pages, v_pages, tokens)


def reason_to_copy(cache: torch.Tensor, backend: Any = None) -> str | None:
    """Why the kernels cannot use a cache where it lies, if they cannot."""
    if torch.compiler.is_compiling():
        return None
    size = cache.shape[-1] * cache.itemsize if cache.ndim > 3 else 1
    on_hopper = backend != "portable" and cache.itemsize < 4 and size % 16 == 0 and cache.shape[-1] <= 256
    if on_hopper and direct_gpu(cache.device):
        return direct().obstacle(cache) if cache.numel() else None
    return dlpack.reason_to_copy(cache)


def _with_narrow_ids(extras: Extras) -> Extras:
    """As `ids_to_int32`."""
    if extras.q_segment_ids is None:
        return extras

    def narrow(ids: torch.Tensor) -> torch.Tensor:
        if ids.dtype is torch.int32 or ids.itemsize < 4:
            return ids
        ids = ids.long()
        return (fold(ids) | ids >> 63).int()

    q_ids, is_shared = narrow(extras.q_segment_ids), extras.kv_segment_ids is extras.q_segment_ids
    return extras._replace(
        q_segment_ids=q_ids, kv_segment_ids=q_ids if is_shared else narrow(extras.kv_segment_ids)
    )


def _as_deterministic_as_asked(spec: Spec) -> Spec:
    """Follows `torch.use_deterministic_algorithms`."""
    if torch.are_deterministic_algorithms_enabled():
        return dataclasses.replace(spec, deterministic=True)
    return spec


def _refuse_capture(device: torch.device) -> None:
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "This call of torch_bridge goes through DLPack, and cannot be captured in a CUDA graph. Only "
            "direct launch can, which needs a Hopper GPU, inputs of 8 or 16 bits, and a head dim up to 256."
        )


def leaving_room(spec: Spec, q: torch.Tensor) -> Spec:
    """Follows PyTorch's carve-out of multiprocessors."""
    carved = torch._C._get_sm_carveout_experimental() or 0
    return dataclasses.replace(spec, sm_margin=carved) if carved > spec.sm_margin and q.is_cuda else spec


def _deliver(results: Sequence[torch.Tensor], into: Buffers) -> Sequence[torch.Tensor]:
    if not into:
        return results
    return [x if y is None or y is x else y.copy_(x) for x, y in zip(results, into, strict=True)]
