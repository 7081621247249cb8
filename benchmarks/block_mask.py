"""What it costs to build the documents' block mask at 131,072 tokens, beside one forward call with it.

Run it as `python -m benchmarks.block_mask`. The documents are those of flex-documents, eight times over.
"""

import dataclasses
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from functools import partial

import jax
import torch

from benchmarks import flex, rows, timing
from benchmarks.accuracy import Reference
from benchmarks.calls import Inputs, as_jax, bind, make_inputs, synchronize, tensors_from
from benchmarks.compiling import Compiler
from benchmarks.contenders import BACKENDS, Job
from benchmarks.row import Row
from benchmarks.runner import Measure

REPEATS = 8
BUILD, FORWARD = "jaxflash.block_mask", "one forward call with it"
PEER = "PyTorch's create_block_mask, compiled"


def long_row() -> Row:
    (row,) = rows.select(["flex-documents"])
    return dataclasses.replace(row, lengths=(row.lengths[0] * REPEATS,), documents=row.documents * REPEATS)


def compare(job: Job, compiler: Compiler, measure: Measure, device: str) -> int:
    """Checks the forward, which shows that the block mask is right, and prints the times."""
    row, inputs = job.row, make_inputs(job.row, device)
    peer = _working_peer(row, inputs)
    apart = dataclasses.replace(row, lengths=row.documents, documents=())
    reference = Reference(apart, inputs)
    compiler.wait()

    forward, arrays = bind(job, inputs, compiler), as_jax(inputs)
    if (error := reference.errors("forward", tensors_from(forward))["out"]) > 1:
        print(f"FAILED: the output has {error:.3g} times the allowed error.", file=sys.stderr)
        return 1
    calls = {BUILD: partial(compiler.programs(job)[0], arrays.q, arrays.extras), FORWARD: forward, **peer}
    timings = measure(calls)
    print(f"{row.lengths[0]:,} tokens in {len(row.documents)} documents, {row.heads} heads of dim {row.d}.\n")
    print("| Call | Device time, µs | Over the forward's | Wall time, µs |\n|---|--:|--:|--:|")
    for name, call in calls.items():
        seconds, wall = timings[name].seconds, _wall_seconds(call, device)
        print(
            f"| {name} | {seconds * 1e6:.0f} | {seconds / timings[FORWARD].seconds:.3f} | {wall * 1e6:.0f} |"
        )
    print(f"\nThe kernels of {BUILD}, in µs:\n")
    for name, seconds in timings[BUILD].kernels.items():
        print(f"- {name}: {seconds * 1e6:.1f}")
    return 0


def _working_peer(row: Row, inputs: Inputs) -> Mapping[str, timing.Call]:
    """Compiles the peer while jaxflash compiles. If it fails, the other figures still come."""
    call = partial(flex.torch_block_mask, row, inputs.q, inputs.extras, compiled=True)
    try:
        call()
    except Exception as error:
        print(f"{PEER} raised {type(error).__name__}: {error}", file=sys.stderr)
        return {}
    return {PEER: call}


def _wall_seconds(call: Callable[[], object], device: str, rounds: int = 5) -> float:
    """From a call to its result. Unlike device time, this counts launches and the gaps between kernels."""
    times = []
    for _ in range(rounds):
        started = time.perf_counter()
        jax.block_until_ready(call())
        synchronize(device)
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def main() -> int:
    timing.configure_xla()
    if not torch.cuda.is_available() or jax.default_backend() != "gpu":
        sys.exit("Timing needs an NVIDIA GPU that both JAX and PyTorch can use.")
    print(torch.cuda.get_device_name(), flush=True)
    job = Job(BACKENDS["hopper"], long_row(), "forward")
    return compare(job, Compiler([job], processes=1), timing.measure, "cuda")


if __name__ == "__main__":
    sys.exit(main())
