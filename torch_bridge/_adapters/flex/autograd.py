"""Sends the two steps through DLPack, padded to their bucket, and joins them for autograd."""

import dataclasses
import functools
import warnings
from typing import Any, NoReturn

import jax
import torch

from jaxflash._core.spec import Saved, Spec
from torch_bridge._adapters.flex import steps
from torch_bridge._adapters.flex.steps import Operands, Program
from torch_bridge._runtime.autograd import Backward, is_differentiated, refuse
from torch_bridge._runtime.transport import leaving_room
from torch_bridge._runtime.xla import dlpack
from torch_bridge._runtime.xla.buckets import Bucket, Sizes, trim

_Q, _KV = ("batch", "q", None, None), ("batch", "kv", None, None)


def attend(program: Program, operands: Operands) -> Any:
    """`(out, lse)`, both differentiable in q, k, v and the score function's tensors of floats."""
    tensors, tree = jax.tree.flatten(operands)
    if is_differentiated(*tensors):
        return _Attention.apply(program, tree, *tensors)
    return _forward(program, operands)[:2]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, program: Program, tree: Any, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        out, lse, *lse_error = _forward(program, tree.unflatten(tensors))
        ctx.settings = program, tree, torch.are_deterministic_algorithms_enabled()
        ctx.save_for_backward(out, lse, lse_error[0] if lse_error else None, *tensors)
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, d_out: torch.Tensor | None, d_lse: torch.Tensor | None) -> tuple[Any, ...]:
        (out, lse, lse_error, *tensors), (program, tree, deterministic) = ctx.saved_tensors, ctx.settings
        operands, wanted = tree.unflatten(tensors), tree.unflatten(ctx.needs_input_grad[2:]).of_score
        learned = tuple(number for number, is_wanted in enumerate(wanted) if is_wanted)
        deterministic |= torch.are_deterministic_algorithms_enabled()
        deterministic = _is_deterministic(program.spec, deterministic, atomic=bool(learned) and out.is_cuda)
        spec = dataclasses.replace(program.spec, deterministic=deterministic)
        program = program._replace(spec=spec, learned=learned)

        saved = Saved(out, lse, d_out, d_lse, lse_error)
        run = functools.partial(_backward, program, operands, saved)
        dq, dk, dv, *d_learned = Backward.apply(run, *saved) if is_differentiated(*saved) else run()
        d_score = map(dict(zip(learned, d_learned, strict=True)).get, range(len(wanted)))
        return None, None, dq, dk, dv, *[None] * len(operands.of_mask), *d_score

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        refuse("forward-mode derivatives")


def _is_deterministic(spec: Spec, by_pytorch: bool, atomic: bool) -> bool:
    """Whether the backward is to be. If it cannot, it raises or warns, as PyTorch's operators do."""
    if not (atomic and (spec.deterministic or by_pytorch)):
        return spec.deterministic or by_pytorch
    message = (
        "flex_attention has no deterministic gradient for a tensor that score_mod closes over, since a GPU "
        "sums that atomically. Detach the tensor, or pass it to flash_attn as bias or alibi_slopes."
    )
    if spec.deterministic or not torch.is_deterministic_algorithms_warn_only_enabled():
        raise RuntimeError(message)
    warnings.warn(message, stacklevel=1)
    return False


def _forward(program: Program, operands: Operands) -> tuple[torch.Tensor, ...]:
    results = _run(steps.forward, program, _bucket(operands), operands)
    return tuple(trim(x, operands.q.shape[:2]) for x in results)


def _backward(program: Program, operands: Operands, saved: Saved) -> list[torch.Tensor]:
    bucket = _bucket(operands)
    gradients = _run(steps.backward, program, bucket, operands, bucket.pad_saved(saved, _Q[:2]))
    return [trim(dx, x.shape) for dx, x in zip(gradients, operands[:3], strict=False)] + gradients[3:]


def _bucket(operands: Operands) -> Bucket:
    q, k, v = operands[:3]
    return Bucket.of(Sizes(len(q), q.shape[1], k.shape[1]), ((q, _Q), (k, _KV), (v, _KV)), dense=True)


def _run(step: dlpack.Step, program: Program, bucket: Bucket, operands: Operands, *saved: Any) -> Any:
    q, k, v = operands[:3]
    if q.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("flex_attention goes through DLPack, and cannot be captured in a CUDA graph.")
    program = program._replace(spec=leaving_room(program.spec, q))
    padded = operands._replace(q=bucket.pad(q, _Q), k=bucket.pad(k, _KV), v=bucket.pad(v, _KV))
    return dlpack.run(step, program, padded, *saved, bucket.sizes_on(q.device))
