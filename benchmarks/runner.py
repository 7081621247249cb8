"""Runs the rows: compile, check, then time."""

import contextlib
import importlib.metadata
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch

from benchmarks.accuracy import Reference
from benchmarks.calls import Bound, Inputs, bind, make_inputs, synchronize, tensors_from
from benchmarks.compiling import Compiler
from benchmarks.contenders import Contender, Job
from benchmarks.results import Outcome, Race, on_baseline
from benchmarks.row import Direction, Row
from benchmarks.timing import Timing

Measure = Callable[[Mapping[str, Bound]], dict[str, Timing]]
_NO_KERNEL = "No available kernel"  # What SDPA raises when the chosen backend declines a call.


def versions() -> dict[str, str]:
    found = {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
    peers = "fa3-fwd", "flash-attn3-jax", "flash-attn-4", "fla-core", "vllm"
    for package in ("jaxflash", "jax", "torch", *peers):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def run(
    rows: Sequence[Row],
    directions: Sequence[Direction],
    contenders: Sequence[Contender],
    compiler: Compiler,
    measure: Measure,
    device: str = "cuda",
) -> Iterator[Race]:
    """Yields each race as it ends. A contender's exception is recorded; a faulted GPU ends the run."""
    for row in rows:
        peers = jobs_for([each for each in contenders if not each.ours], row, directions)
        # Other inputs than the check's: right answers left in freed memory could hide an unwritten result.
        _warm_up(peers, make_inputs(row, device, seed=1), compiler)
    compiler.wait()
    baselines: dict[tuple[str | None, Direction], dict[str, Bound]] = {}
    for row in rows:
        ways = [direction for direction in directions if direction in row.directions]
        if not ways:
            continue
        inputs = make_inputs(row, device)
        reference = Reference(row, inputs)
        for direction in ways:
            jobs = [Job(contender, row, direction) for contender in contenders]
            beside = baselines.get((row.baseline, direction))
            outcomes = _race(jobs, inputs, reference, compiler, measure, beside)
            kv_bytes = row.kv_bytes() if row.page_size and row.q_len < min(row.lengths) else None
            yield Race(row.name, direction, row.flops(direction), outcomes, row.baseline, kv_bytes, row.apart)
            if row.name == row.baseline:
                baselines[row.name, direction] = {
                    on_baseline(job.contender.name): bind(job, inputs, compiler)
                    for job in jobs
                    if job.contender.ours and not outcomes[job.contender.name].failed
                }


def jobs_for(contenders: Sequence[Contender], row: Row, directions: Sequence[Direction]) -> list[Job]:
    """Leaves out the directions that the row does not have."""
    return [Job(each, row, way) for each in contenders for way in directions if way in row.directions]


def _warm_up(jobs: Sequence[Job], inputs: Inputs, compiler: Compiler) -> None:
    """Lets the peers compile and plan while jaxflash compiles. A failure recurs, and is recorded, later."""
    for job in jobs:
        if not job.contender.refusal(job.row, job.direction):
            with contextlib.suppress(Exception):
                tensors_from(bind(job, inputs, compiler))
            _require_working_device(job, inputs)


def _race(
    jobs: Sequence[Job],
    inputs: Inputs,
    reference: Reference,
    compiler: Compiler,
    measure: Measure,
    beside: Mapping[str, Bound] | None = None,
) -> dict[str, Outcome]:
    """Checks and times the jobs. The calls `beside` them have been checked, and share their rounds."""
    calls = dict(beside or {})
    outcomes = {name: Outcome("ok") for name in calls}
    for job in jobs:
        name = job.contender.name
        if reason := job.contender.refusal(job.row, job.direction):
            outcomes[name] = Outcome("skipped", reason)
            continue
        try:
            call = bind(job, inputs, compiler)
            outcomes[name] = _judge(job, tensors_from(call), reference)
            calls[name] = call
        except Exception as error:
            no_kernel = not job.contender.ours and _NO_KERNEL in str(error)
            outcomes[name] = Outcome("skipped", "has no kernel for it") if no_kernel else _crash(error)
        if outcomes[name].failed:
            where = f"{name} on {job.row.name}, {job.direction}"
            print(f"FAILED: {where}: {outcomes[name].reason}", file=sys.stderr, flush=True)
        _require_working_device(job, inputs)
    try:
        timings = measure(calls)
    except Exception as error:
        traceback.print_exc()
        return outcomes | {name: _crash(error) for name in calls}
    for name, timing in timings.items():
        outcome = outcomes[name]
        outcome.seconds, outcome.rounds, outcome.kernels = timing.seconds, timing.rounds, timing.kernels
    return outcomes


def _judge(job: Job, results: Sequence[torch.Tensor], reference: Reference) -> Outcome:
    if job.row.dropout and not job.contender.ours:
        return Outcome("unchecked", "its dropout mask is unknown")
    errors = reference.errors(job.direction, results)
    if job.contender.inexact:
        return Outcome("unchecked", job.contender.inexact, errors)
    wrong = [f"{name} has {share:.3g} times the allowed error" for name, share in errors.items() if share > 1]
    rms_error = reference.rms_error(results[0]) if job.row.all_fp8 else None
    return Outcome("wrong" if wrong else "ok", ", ".join(wrong) or None, errors, rms_error=rms_error)


def _crash(error: Exception) -> Outcome:
    return Outcome("error", " ".join(f"{type(error).__name__}: {error}".split())[:500])


def _require_working_device(job: Job, inputs: Inputs) -> None:
    try:
        synchronize(inputs.q.device.type)
    except RuntimeError as error:
        raise RuntimeError(
            f"{job.contender.name} faulted on {job.row.name}, {job.direction}. This process has lost the GPU."
        ) from error
