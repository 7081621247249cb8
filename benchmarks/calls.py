"""Makes a row's inputs, and binds a contender to them as a call that can be timed."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import torch
from jax.stages import Compiled

from benchmarks import fp8, latent, selection
from benchmarks.contenders import Job
from benchmarks.row import Row
from torch_bridge._runtime.xla.loans import lend

# Returns `(out,)` or `(dq, dk, dv, *gradients of Row.learned)`, as arrays of the contender's framework.
# A latent row's dv is None.
Bound = Callable[[], Sequence[Any]]


class Programs(Protocol):
    """A source of compiled JAX programs, such as `compiling.Compiler`."""

    def programs(self, job: Job) -> list[Compiled]: ...


class Inputs(NamedTuple):
    q: torch.Tensor
    k: torch.Tensor
    v: Any  # None in a latent row.
    d_out: torch.Tensor
    extras: dict[str, torch.Tensor]  # As in `Row.extras`.


def make_inputs(row: Row, device: str, seed: int = 0) -> Inputs:
    """Standard normal tensors, in the row's dtype or quantised to e4m3. Every contender reads this memory."""
    generator = torch.Generator(device).manual_seed(seed)

    def normal(shape: tuple[int, ...], dtype: torch.dtype | None = None) -> torch.Tensor:
        dtype = dtype or getattr(torch, row.dtype)
        return torch.randn(shape, generator=generator, dtype=dtype, device=device)

    def extra(name: str, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        match name:
            case "cu_seqlens_q":
                x = torch.tensor([0, *itertools.accumulate(row.lengths)])
            case "segment_ids":
                x = torch.repeat_interleave(torch.tensor(row.lengths))
            case "alibi_slopes":
                x = 2 ** (-8 * torch.arange(1, row.heads + 1) / row.heads)
            case "document":
                x = torch.repeat_interleave(torch.tensor(row.documents))
            case "slopes":
                x = 2 ** (-torch.arange(1, row.heads + 1) / 2)
            case "dropout_key":
                x = torch.tensor([0, seed])
            case "mask":
                x = ~hidden_keys(row, shape[-1], device)
            case "page_table":
                pages = torch.randperm(sum(row.page_counts), generator=torch.Generator().manual_seed(seed))
                x = torch.nn.utils.rnn.pad_sequence(list(pages.split(row.page_counts)), batch_first=True)
            case "kv_lengths":
                x = torch.tensor(row.lengths)
            case "block_indices":
                x = latent.choose_tokens(row, generator)
            case "k_descale" | "v_descale" if row.latent:
                x = torch.tensor(2**-5)  # A power of two, so that a peer's format holds the same values.
            case "k_descale" | "v_descale":
                x = torch.linspace(*((0.02, 0.05) if name == "k_descale" else (0.06, 0.03)), row.kv_heads)
            case _:
                x = normal(shape, dtype)
        return x.to(device, dtype).view(shape)

    q_shape, k_shape, v_shape, out_shape = row.shapes()
    q, k, v, d_out = (
        normal(q_shape),
        normal(k_shape),
        None if row.latent else normal(v_shape),
        normal(out_shape),
    )
    if row.kind == "selection":
        return Inputs(q, k, v, d_out, selection.choose_blocks(row, generator))
    if row.all_fp8:
        (q, k, v), descales = zip(*(fp8.quantize(x, row.kv_heads) for x in (q, k, v)), strict=True)
        return Inputs(q, k, v, d_out, dict(zip(fp8.DESCALES, descales, strict=True)))
    extras = {
        name: extra(name, shape, getattr(torch, dtype)) for name, (shape, dtype) in row.extras().items()
    }
    if row.fp8:
        k = (k / extras["k_descale"][:, None]).to(torch.float8_e4m3fn)
        v = v if v is None else (v / extras["v_descale"][:, None]).to(torch.float8_e4m3fn)
    return Inputs(q, k, v, d_out, extras)


def hidden_keys(row: Row, length: int, device: torch.device | str, q_len: int | None = None) -> torch.Tensor:
    """True where the row's mask hides a key, as `[queries, keys]`. `q_len` keeps the last queries."""
    key = torch.arange(length, device=device)
    query = key[-(q_len or length) :, None]
    left = length if row.window_left is None else row.window_left
    right = 0 if row.causal else length
    hidden = (key < query - left) | (key > query + right)
    hidden[:, : row.prefix] = False
    for end in itertools.accumulate(row.documents):
        hidden[end:, :end] = True
    return hidden


def bind(job: Job, inputs: Inputs, compiler: Programs) -> Bound:
    """For a backward, this runs the forward once, and the call starts from what that saved."""
    return _bind_jax(job, inputs, compiler) if job.contender.framework == "jax" else bind_torch(job, inputs)


def tensors_from(call: Bound) -> list[torch.Tensor]:
    """Runs the call, and views its results as tensors."""
    results = [x for x in jax.block_until_ready(call()) if x is not None]
    return [x if isinstance(x, torch.Tensor) else torch.from_dlpack(x) for x in results]


def synchronize(device: str) -> None:
    """Waits for the device, and raises if a kernel has faulted."""
    if device == "cuda":
        torch.cuda.synchronize()


def as_jax(inputs: Inputs) -> Any:
    """Views the inputs as JAX arrays."""
    # XLA has its own stream, and must not read the inputs before PyTorch has written them.
    synchronize(inputs.q.device.type)
    return jax.tree.map(lend, inputs)


def _bind_jax(job: Job, inputs: Inputs, compiler: Programs) -> Bound:
    q, k, v, d_out, extras = as_jax(inputs)
    programs = compiler.programs(job)
    if job.builds_block_mask:
        build, *programs = programs
        extras = extras | {"block_mask": jax.block_until_ready(build(q, extras))}
    if job.direction == "forward":
        (forward,) = programs
        return partial(forward, q, k, v, extras)
    save, pull = programs
    return partial(pull, jax.block_until_ready(save(q, k, v, extras)), d_out)


def bind_torch(job: Job, inputs: Inputs) -> Bound:
    row, qkv, extras = job.row, inputs[:3], inputs.extras
    if job.contender.folds_mask:
        hidden = hidden_keys(row, row.lengths[0], inputs.q.device)
        extras = extras | {"bias": extras["bias"].masked_fill(hidden, -torch.inf)}
        row = dataclasses.replace(row, causal=False, window_left=None)
    if job.builds_block_mask:
        extras = extras | {"block_mask": job.contender.block_mask(row, inputs.q, extras)}
    if job.contender.prepare:
        extras = extras | job.contender.prepare(row, inputs.q, inputs.k, extras)
    attend = partial(job.contender.attend, row)
    if job.direction == "forward":
        return lambda: (attend(*qkv, extras),)
    leaves = [x.detach().requires_grad_() for x in (*qkv, *(extras[name] for name in row.learned))]
    out = attend(*leaves[:3], extras | dict(zip(row.learned, leaves[3:], strict=True)))
    return partial(torch.autograd.grad, out, leaves, inputs.d_out, retain_graph=True)
