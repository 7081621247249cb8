"""Chooses how a checked call reaches the kernels: by direct launch, or through DLPack and XLA.

Extras are tensors on the device, in the caller's shapes, or ints that the host knows.
"""

import dataclasses
import operator
import warnings
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from jaxflash._core.spec import Backend, Extras, Saved, Spec
from jaxflash._transforms.jit import fold
from torch_bridge._private_torch import sm_carveout
from torch_bridge._runtime import meta
from torch_bridge._runtime.admission import direct, direct_gpu, untried_gpu
from torch_bridge._runtime.arguments import FP8, Buffers
from torch_bridge._runtime.checked_calls import CheckedCall, layout
from torch_bridge._runtime.distributed import is_wrapper, unwrapped
from torch_bridge._runtime.expanded import without_repeats
from torch_bridge._runtime.op import ATTENTION, Op
from torch_bridge._runtime.xla import calls, dlpack

_SHORTCUTS = "torch_bridge._runtime.direct.shortcuts"


def checked_forward(
    checked: CheckedCall, tensors: Sequence[Tensor], into: Buffers = (), op: Op = ATTENTION, **changes: Any
) -> Sequence[Tensor]:
    """The results of `op.forward`. A call that direct launch has seen before goes straight to its plan.

    `changes` are those that its backward will make to the call's `Spec`, so that it can be compiled early.
    """
    if launch := _shortcut(op, "forward_plan", checked, tensors, into, changes):
        given = [tensors[number] for number in checked.numbers.values()]
        return _deliver(launch(given + [x for x in into if x is not None] if into else given), into)
    spec, q, k, v, extras = checked.call(tensors)
    spec, extras = _leaving_room(spec, q), with_narrow_ids(without_repeats(extras))
    if op.direct and (gpu := direct_gpu(q.device)) and direct(op.direct).serves(spec, q, k, v, extras):
        spec = dataclasses.replace(spec, **changes) if changes else spec
        return _deliver(direct(op.direct).forward(gpu, spec, q, k, v, extras, into), into)
    return _deliver(_indirect(q.device).forward(spec, q, k, v, extras, op), into)


def checked_append(checked: CheckedCall, tensors: Sequence[Tensor]) -> Tensor | None:
    """Writes the new tokens into the cache, and returns the rotated queries, if any."""
    if launch := _shortcut(ATTENTION, "append_plan", checked, tensors, (), {}):
        given = [tensors[number] for number in checked.numbers.values()]
        torch.autograd.graph.increment_version(given[: 1 + (checked.numbered[2] is not None)])
        return launch(given)[0]
    spec, k_pages, v_pages, tokens = checked.call(tensors)
    if gpu := direct_gpu(k_pages.device):
        torch.autograd.graph.increment_version([x for x in (k_pages, v_pages) if x is not None])
        return direct().append(gpu, spec, k_pages, v_pages, tokens)
    return _indirect(k_pages.device).append(spec, k_pages, v_pages, tokens)


def checked_append_and_forward(checked: CheckedCall, tensors: Sequence[Tensor]) -> Sequence[Tensor] | None:
    """`(out, lse)` of `serving.append_and_attend`, or None unless direct launch has a plan for it."""
    if launch := _shortcut(ATTENTION, "appending_plan", checked, tensors, (), {}):
        torch.autograd.graph.increment_version([tensors[n] for n in checked.numbered[2:4] if n is not None])
        return launch([tensors[number] for number in checked.numbers.values()])
    return None


def checked_backward(
    checked: CheckedCall,
    tensors: Sequence[Tensor],
    saved: Saved,
    into: Buffers = (),
    op: Op = ATTENTION,
    deterministic: bool = False,
    **changes: Any,
) -> Sequence[Tensor] | None:
    """`(dq, dk, dv)` of a call that learns nothing else, or None unless direct launch has a plan for it.

    `deterministic` is as in `backward`, and `changes` are to the call's `Spec`.
    """
    more = *saved, *into
    if checked.shortcuts is None or any(
        [is_wrapper(x) for x in (*tensors, *more) if x is not None and type(x) is not Tensor]
    ):
        return None
    changes |= _backward_changes(checked, deterministic or torch.are_deterministic_algorithms_enabled())
    layouts = map(layout, tensors)  # A hook on saved tensors may have given back copies.
    if launch := _shortcut(op, "backward_plan", checked, tensors, more, changes, *layouts):
        given = [tensors[number] for number in checked.numbers.values()]
        return launch(given + [x for x in more if x is not None])[:3]
    return None


def plan_for_autograd(
    checked: CheckedCall, tensors: Sequence[Tensor], saved: Saved, op: Op, deterministic: bool
) -> Any:
    """The `LaunchPlan` of `checked_backward`, or None, found from the layout of `saved.d_out` alone.

    That is the only cotangent. The caller vouches that all else lies as `checked_forward` read or left it.
    """
    assert checked.shortcuts is not None
    deterministic = deterministic or torch.are_deterministic_algorithms_enabled()
    key = deterministic, sm_carveout(), layout(saved.d_out)
    if (launch := checked.shortcuts.get(key)) is None:
        changes = _backward_changes(checked, deterministic)
        launch = checked.shortcuts[key] = _shortcut(op, "backward_plan", checked, tensors, saved, changes)
    return launch


def _backward_changes(checked: CheckedCall, deterministic: bool) -> dict[str, bool]:
    """To the call's `Spec`. Its backward kernels are the same with and without the rows' maxima."""
    changes = {"deterministic": True} if deterministic else {}
    return changes | {"with_max": False} if checked.spec.with_max else changes


def _shortcut(
    op: Op,
    finder: str,
    checked: CheckedCall,
    tensors: Sequence[Tensor],
    more: Sequence[Tensor | None],
    changes: dict[str, Any],
    *layouts: Any,
) -> Any:
    """The `LaunchPlan` that takes the tensors just as they are, if `op.direct`'s `finder` has one.

    `layouts` are those of the `tensors`, unless they are sure to lie as they did when they were checked.
    """
    if checked.shortcuts is None or op.direct is None:
        return None
    settings = finder, sm_carveout(), *changes.items()
    key = (settings, layouts, *[x if x is None else layout(x) for x in more]) if more else settings
    if (launch := checked.shortcuts.get(key)) is not None:
        return launch
    if key not in checked.shortcuts:
        if (gpu := untried_gpu(checked.device) or direct_gpu(checked.device)) is None:
            return None
        module, count = direct(op.direct), len(tensors)

        def find(given: Sequence[Any]) -> Any:
            static, *operands = checked.call(given[:count])
            static = _leaving_room(static, operands[0]) if isinstance(static, Spec) else static
            static = dataclasses.replace(static, **changes) if changes else static
            return getattr(module, finder)(gpu, static, *operands, *given[count:])

        if not checked.needs_nothing_sent(tensors):
            launch = None
        elif op is ATTENTION:
            kind = gpu, checked.tree, *checked.leaves, *checked.numbers.values(), settings
            launch = direct(_SHORTCUTS).recalled(kind, find, (*tensors, *more))
        else:
            launch = find((*tensors, *more))
        if direct_gpu(checked.device) is None:  # A later trial may succeed.
            return None
        checked.shortcuts[key] = launch
    return checked.shortcuts[key]


def backward(
    spec: Spec,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    extras: Extras,
    saved: Saved,
    into: Buffers = (),
    op: Op = ATTENTION,
    deterministic: bool = False,
) -> Sequence[Tensor]:
    """The results of `op.backward`. `deterministic` counts as `torch.use_deterministic_algorithms` does."""
    if q.dtype == FP8:
        raise NotImplementedError(
            "Attention in fp8 has no derivative. Train in bfloat16 or float16, or call it under "
            "torch.no_grad()."
        )
    saved = Saved._make([unwrapped("A result or its gradient", x) for x in saved])
    if deterministic or spec.deterministic or torch.are_deterministic_algorithms_enabled():
        spec = _deterministic(spec, q)
    spec, extras = _leaving_room(spec, q), with_narrow_ids(extras)
    if op.direct and (gpu := direct_gpu(q.device)) and direct(op.direct).serves(spec, q, k, v, extras):
        return _deliver(direct(op.direct).backward(gpu, spec, q, k, v, extras, saved, into), into)
    return _deliver(_indirect(q.device).backward(spec, q, k, v, extras, saved, op), into)


def plan(device: torch.device, spec: Spec, heads: int, kv_heads: int, extras: Extras) -> Tensor:
    """The `splits` of a `PagedPlan`, `[sequences]`."""
    if gpu := direct_gpu(device):
        return direct().plan(gpu, spec, heads, kv_heads, extras)
    return _indirect(device).plan(device, spec, heads, kv_heads, extras)


def run_in_jax(program: Callable[[list[Any]], Any], operands: Sequence[Tensor]) -> Sequence[Tensor]:
    """Any hashable function of a list of JAX arrays, on tensors."""
    _refuse_capture(operands[0].device)
    return dlpack.run(operator.call, program, [*operands])


def reason_to_copy(cache: Tensor, backend: Backend | None = None) -> str | None:
    """Why the kernels cannot use a cache where it lies, if they cannot."""
    if torch.compiler.is_compiling():
        return None
    if backend != "portable" and direct_gpu(cache.device) and direct().serves_cache(cache):
        return direct().cache_obstacle(cache)
    return dlpack.reason_to_copy(cache)


def with_narrow_ids(extras: Extras) -> Extras:
    """Hashes segment ids of 64 bits to 31, as `ids_to_int32` does for JAX arrays."""
    if extras.q_segment_ids is None:
        return extras

    def narrow(ids: Tensor) -> Tensor:
        if ids.dtype is torch.int32 or ids.itemsize < 4:
            return ids
        ids = ids.long()
        return (fold(ids) | ids >> 63).int()

    q_ids, is_shared = narrow(extras.q_segment_ids), extras.kv_segment_ids is extras.q_segment_ids
    return extras._replace(
        q_segment_ids=q_ids, kv_segment_ids=q_ids if is_shared else narrow(extras.kv_segment_ids)
    )


def _deterministic(spec: Spec, q: Tensor) -> Spec:
    """The spec of a deterministic backward. If there is none, it raises or warns, as PyTorch does."""
    if not (spec.learned and spec.learned_arrays and q.is_cuda):
        return spec if spec.deterministic else dataclasses.replace(spec, deterministic=True)
    message = (
        "flex_attention has no deterministic gradient for a tensor that score_mod closes over, since a GPU "
        "sums that atomically. Detach the tensor, or pass it to flash_attn as bias or alibi_slopes."
    )
    if spec.deterministic or not torch.is_deterministic_algorithms_warn_only_enabled():
        raise RuntimeError(message)
    warnings.warn(message, stacklevel=1)
    return spec


def _indirect(device: torch.device) -> ModuleType:
    """The transport of a call that is not launched directly."""
    _refuse_capture(device)
    return meta if device.type == "meta" else calls


def _refuse_capture(device: torch.device) -> None:
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "This call of torch_bridge goes through DLPack, and cannot be captured in a CUDA graph. Only "
            "direct launch can. That needs a JAX that it knows, a backend other than 'portable', and for a "
            "paged cache head dims in multiples of 8, or of 16 in fp8."
        )


def _leaving_room(spec: Spec, q: Tensor) -> Spec:
    """Follows PyTorch's carve-out of SMs."""
    carved = sm_carveout() or 0
    return dataclasses.replace(spec, sm_margin=carved) if carved > spec.sm_margin and q.is_cuda else spec


def _deliver(results: Sequence[Tensor], into: Buffers) -> Sequence[Tensor]:
    if not into:
        return results
    return [x if y is None or y is x else y.copy_(x) for x, y in zip(results, into, strict=True)]
