"""Makes a row's inputs, and binds a contender to them as a call that can be timed."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import torch

from benchmarks.compiling import Compiler, Job
from benchmarks.rows import Row

# Returns `(out,)` or `(dq, dk, dv)`, as arrays of the contender's framework.
Bound = Callable[[], Sequence[Any]]


class Inputs(NamedTuple):
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    d_out: torch.Tensor
    cu_seqlens: torch.Tensor


def make_inputs(row: Row, device: str, seed: int = 0) -> Inputs:
    """Standard normal bf16 tensors. Every contender reads this same memory."""
    generator = torch.Generator(device).manual_seed(seed)
    q, k, v, d_out = (
        torch.randn(shape, generator=generator, dtype=torch.bfloat16, device=device) for shape in row.shapes()
    )
    cu_seqlens = torch.tensor([0, *itertools.accumulate(row.lengths)], dtype=torch.int32, device=device)
    return Inputs(q, k, v, d_out, cu_seqlens)


def bind(job: Job, inputs: Inputs, compiler: Compiler) -> Bound:
    """For a backward, this runs the forward once, and the call starts from what that saved."""
    return _bind_jax(job, inputs, compiler) if job.contender.framework == "jax" else _bind_torch(job, inputs)


def tensors_from(call: Bound) -> list[torch.Tensor]:
    """Runs the call, and views its results as tensors."""
    return [x if isinstance(x, torch.Tensor) else torch.from_dlpack(x) for x in jax.block_until_ready(call())]


def synchronize(device: str) -> None:
    """Waits for the device, and raises if a kernel has faulted."""
    if device == "cuda":
        torch.cuda.synchronize()


def _bind_jax(job: Job, inputs: Inputs, compiler: Compiler) -> Bound:
    # XLA has its own stream, and must not read the inputs before PyTorch has written them.
    synchronize(inputs.q.device.type)
    q, k, v, d_out, cu_seqlens = (jax.dlpack.from_dlpack(x) for x in inputs)
    if job.direction == "forward":
        (forward,) = compiler.programs(job)
        return partial(forward, q, k, v, cu_seqlens)
    save, pull = compiler.programs(job)
    return partial(pull, jax.block_until_ready(save(q, k, v, cu_seqlens)), d_out)


def _bind_torch(job: Job, inputs: Inputs) -> Bound:
    attend = partial(job.contender.attend, job.row)
    qkv = (inputs.q, inputs.k, inputs.v)
    if job.direction == "forward":
        return lambda: (attend(*qkv, inputs.cu_seqlens),)
    leaves = [x.detach().requires_grad_() for x in qkv]
    out = attend(*leaves, inputs.cu_seqlens)
    return partial(torch.autograd.grad, out, leaves, inputs.d_out, retain_graph=True)
