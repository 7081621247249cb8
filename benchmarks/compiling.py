"""Compiles JAX contenders ahead of time.

Tracing a kernel takes seconds of pure Python, which neither threads nor JAX's compilation cache can save.
So other processes compile jaxflash and send back its executables. They also fill the caches on disk
in which the main process finds the kernels of FlexAttention and FlashAttention-4.
"""

import importlib
import multiprocessing
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import jax
from jax.experimental import serialize_executable
from jax.stages import Compiled

from benchmarks.contenders import Job


def compile_job(job: Job) -> list[Compiled]:
    """Compiles one direction of a row.

    The forward is one program, `(q, k, v, extras) -> (out,)`. The backward is two:
    `(q, k, v, extras) -> residuals`, then `(residuals, d_out) -> (dq, dk, dv, *others)`.
    A block mask that is built beforehand has a program ahead of those, `(q, extras) -> leaves`.
    """
    attend, learned = partial(job.contender.attend, job.row), job.row.learned
    dtypes = (job.row.q_dtype, job.row.kv_dtype, job.row.kv_dtype, job.row.dtype)
    q, k, v, d_out = map(jax.ShapeDtypeStruct, job.row.shapes(), dtypes)
    v = None if job.row.latent else v
    extras = {name: jax.ShapeDtypeStruct(*array) for name, array in job.row.extras().items()}
    building = []
    if job.builds_block_mask:
        build, attend = _with_block_mask(job, q, extras)
        building, extras = [build], extras | {"block_mask": build.out_info}
    if job.direction == "forward":
        return [*building, _compile(lambda *operands: (attend(*operands),), q, k, v, extras)]

    # The pullback's tree holds a jaxpr, which cannot be pickled, so only its leaves pass between programs.
    trees = []

    def save(q: jax.Array, k: jax.Array, v: jax.Array, extras: dict[str, jax.Array]) -> list[jax.Array]:
        def of_leaves(*leaves: jax.Array) -> jax.Array:
            return attend(*leaves[:3], extras | dict(zip(learned, leaves[3:], strict=True)))

        _, pullback = jax.vjp(of_leaves, q, k, v, *(extras[name] for name in learned))
        residuals, tree = jax.tree.flatten(pullback)
        trees.append(tree)
        return residuals

    def pull(residuals: list[jax.Array], d_out: jax.Array) -> Any:
        return jax.tree.unflatten(trees[-1], residuals)(d_out)

    saving = _compile(save, q, k, v, extras)
    return [*building, saving, _compile(pull, saving.out_info, d_out)]


def _with_block_mask(job: Job, q: Any, extras: Any) -> tuple[Compiled, Callable[..., Any]]:
    """The program that builds a block mask's leaves, and the contender's call on those."""
    trees = []

    def build(q: jax.Array, extras: dict[str, jax.Array]) -> list[jax.Array]:
        leaves, tree = jax.tree.flatten(job.contender.block_mask(job.row, q, extras))
        trees.append(tree)
        return leaves

    def attend(q: jax.Array, k: jax.Array, v: jax.Array, extras: dict[str, Any]) -> jax.Array:
        block_mask = jax.tree.unflatten(trees[-1], extras["block_mask"])
        return job.contender.attend(job.row, q, k, v, extras | {"block_mask": block_mask})

    return _compile(build, q, extras), attend


def _compile(function: Callable[..., Any], *shapes: Any) -> Compiled:
    return jax.jit(function).lower(*shapes).compile()


def _compile_to_bytes(job: Job) -> list[Any] | Exception:
    """Returns the contender's own failure, so that anything raised is a failure to hand the result over."""
    try:
        programs = compile_job(job)
    except Exception as error:
        return RuntimeError(f"compiling raised {type(error).__name__}: {error}")
    return [serialize_executable.serialize(program) for program in programs]


def _fill_cache(job: Job) -> None:
    """Calls a PyTorch peer once. Nobody asks how that went: a failure recurs in the main process."""
    import torch
    import torch._inductor.config

    from benchmarks import calls

    torch._inductor.config.compile_threads = 1  # Or each of these processes would start a pool of its own.
    device = "cuda" if torch.cuda.is_available() else "cpu"
    calls.bind_torch(job, calls.make_inputs(job.row, device, seed=1))()
    calls.synchronize(device)
    torch.cuda.empty_cache()


class Compiler:
    """Starts on `jobs` in the background. Any other job is compiled here, when first asked for."""

    def __init__(self, jobs: Iterable[Job], processes: int) -> None:
        self._pool = ProcessPoolExecutor(max(processes, 1), multiprocessing.get_context("spawn"))
        longest_first = sorted(jobs, key=lambda job: job.direction == "forward") if processes else []
        tasks = {"jax": _compile_to_bytes, "torch": _fill_cache}
        self._futures = {job: self._pool.submit(tasks[job.contender.framework], job) for job in longest_first}
        self._programs: dict[Job, list[Compiled]] = {}

    def wait(self) -> None:
        """Returns once the other processes have finished and left the GPU."""
        self._pool.shutdown()

    def programs(self, job: Job) -> list[Compiled]:
        if job not in self._programs:
            self._programs[job] = self._receive(job) or compile_job(job)
        return self._programs[job]

    def _receive(self, job: Job) -> list[Compiled] | None:
        if job not in self._futures:
            return None
        try:
            result = self._futures[job].result()
            if not isinstance(result, Exception):
                importlib.import_module("jax.experimental.pallas.mosaic_gpu")  # Loads the kernels' runtime.
                load = partial(serialize_executable.deserialize_and_load, execution_devices=jax.devices()[:1])
                return [load(*program) for program in result]
        except Exception as error:
            warnings.warn(f"Compiling in the main process, since a worker failed: {error!r}", stacklevel=1)
            return None
        raise result
