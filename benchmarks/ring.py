"""Times one step of a causal ring on one GPU, and projects from that to a million tokens on many.

Run it as `python -m benchmarks.ring`. A step is timed as the ring's loop runs it in zigzag order: the
kernels, the slices, the fp32 sums, and the packing and unpacking of what travels. Only the transfer itself
is left out. The projection is arithmetic on those times, and no second GPU takes part in it.
"""

import argparse
import dataclasses
import functools
import importlib
import math
import os
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import serialize_executable

from jaxflash._api.attention import dense_call
from jaxflash._base.indices import Index
from jaxflash._core.spec import Extras, Gradients
from jaxflash._ring.loop import Ring
from jaxflash._ring.route import Route, legs
from jaxflash._ring.steps import Keys

TOKENS, GPUS = 1 << 20, (8, 16, 32, 64)
MOST_TOKENS_ON_A_CPU = 4096
HEADS, KV_HEADS, DIM = 8, 2, 128
PASSES = "forward", "backward"
# Bytes a second out of each GPU, as rated: an H100's NVLink, and one InfiniBand port of 400 Gb/s.
LINKS = {"NVLink": 450e9, "InfiniBand": 50e9}


@dataclasses.dataclass(frozen=True)
class Alone(Ring):
    """One device of a ring without the others: whatever it sends comes straight back."""

    number: int

    def transfer(self, parcel: jax.Array, hop: int) -> jax.Array:
        return lax.optimization_barrier(parcel)

    def device(self) -> Index:
        return self.number


@dataclasses.dataclass(frozen=True)
class Case:
    """A causal sequence of `tokens` in zigzag order on so many `gpus`."""

    tokens: int
    gpus: int

    @property
    def shard(self) -> int:
        return self.tokens // self.gpus

    @property
    def route(self) -> Route:
        return Route(self.gpus, self.shard, self.shard, right=0, zigzag=True)

    def step_flops(self, direction: str) -> float:
        """A step sees half of a shard's square. The backward has five products to the forward's two."""
        return 2 * DIM * HEADS * self.shard**2 * (2.5 if direction == "backward" else 1)

    def transfer_bytes(self, keys: bool, sums: bool) -> int:
        """K and V travel in 16 bits, and the sums of their gradients in 32."""
        return self.shard * KV_HEADS * 2 * DIM * (2 * keys + 4 * sums)

    def total(self, direction: str, step: float, rate: float, overlapped: bool) -> float:
        """Seconds for a whole pass, if each of its steps takes `step` seconds without its transfer."""
        backward = direction == "backward"
        seconds = self.transfer_bytes(False, backward) / rate  # The sums go home after the last step.
        for leg in legs(self.route, backward):
            transfer = self.transfer_bytes(bool(leg.onward), bool(leg.behind)) / rate
            seconds += leg.steps * (max(step, transfer) if overlapped else step + transfer)
        return seconds


def arguments_of(case: Case, direction: str) -> tuple[Any, Keys, tuple[Any, ...]]:
    """The types of a step's operands, of the keys that it holds, and of what it adds to."""
    rows = functools.partial(jax.ShapeDtypeStruct, (1, case.shard, HEADS, DIM))
    kv_rows = functools.partial(jax.ShapeDtypeStruct, (1, case.shard, KV_HEADS, DIM))
    q, k = rows(jnp.bfloat16), kv_rows(jnp.bfloat16)
    lse = jax.ShapeDtypeStruct(q.shape[:-1], jnp.float32)
    own = q, None, None, Extras()  # A step of the loop does not read the device's own keys.
    if direction == "forward":
        return own, Keys(k, k, None), ((rows(jnp.float32), lse),)
    sums = Gradients(rows(jnp.float32), None, None), (kv_rows(jnp.float32),) * 2
    return (*own, q, lse, q, None), Keys(k, k, None), sums


def compile_step(case: Case, direction: str) -> Any:
    """The body of a pass's loop, serialised. Tracing takes seconds of Python, so each has a process."""
    operands, keys, sums = arguments_of(case, direction)
    spec = dense_call(operands[0], keys.k, keys.v, causal=True).spec
    ring = Alone("ring", case.route, case.gpus // 2)
    step: Any = ring.forward_step if direction == "forward" else ring.backward_step
    loop = max(legs(case.route, direction == "backward"), key=lambda leg: leg.steps)

    @functools.partial(jax.jit, donate_argnums=2)
    def body(operands: Any, keys: Keys, sums: Any) -> Any:
        number = lax.optimization_barrier(jnp.int32(0))  # As in the loop, XLA must not know which step it is.
        return step(spec, operands, loop, number, (keys, *sums))

    return serialize_executable.serialize(body.lower(operands, keys, sums).compile())


def draw(case: Case, direction: str) -> Any:
    """Standard normal arguments, and about the lse that they would give over half of the sequence.

    They are gigabytes, so the device reads them from a small pool, each with a stride of its own.
    """
    types, tree = jax.tree.flatten(arguments_of(case, direction))

    def array(pool: jax.Array, stride: int, x: jax.ShapeDtypeStruct) -> jax.Array:
        if x.ndim == 3:
            return jnp.full(x.shape, math.log(case.tokens / 2) + 0.5, x.dtype)
        index = jnp.arange(x.size, dtype=jnp.uint32) * stride % len(pool)
        return pool[index].astype(x.dtype).reshape(x.shape)

    arrays = jax.jit(lambda pool: [array(pool, 2 * i + 3, x) for i, x in enumerate(types)])
    return tree.unflatten(arrays(np.random.default_rng(0).standard_normal(1 << 20, np.float32)))


def repeating(serialised: Any, operands: Any, keys: Keys, sums: Any) -> Callable[[], Any]:
    """Each call updates the sums in place, as the loop does."""
    program = serialize_executable.deserialize_and_load(*serialised, execution_devices=jax.devices()[:1])

    def call() -> Any:
        nonlocal sums
        sums = program(operands, keys, sums)[1:]
        return sums

    return call


def steps_of(cases: Sequence[Case]) -> dict[tuple[Case, str], Callable[[], Any]]:
    jobs = [(case, direction) for case in cases for direction in PASSES]
    with ProcessPoolExecutor(min(len(jobs), os.cpu_count() or 1), get_context("spawn")) as processes:
        programs = [processes.submit(compile_step, *job) for job in jobs]
        arguments = [draw(*job) for job in jobs]
        importlib.import_module("jax.experimental.pallas.mosaic_gpu")  # Loads the kernels' runtime.
    return {
        job: repeating(x.result(), *given) for job, x, given in zip(jobs, programs, arguments, strict=True)
    }


def measure(call: Callable[[], Any], rounds: int = 3, round_seconds: float = 0.05) -> float:
    """Seconds for a call, in the median round. They are by the clock, so the gaps between kernels count."""

    def burst(calls: int) -> float:
        started = time.perf_counter()
        for _ in range(calls):
            result = call()
        jax.block_until_ready(result)
        return (time.perf_counter() - started) / calls

    burst(1)  # Loads the kernels.
    calls = math.ceil(round_seconds / burst(1))
    return statistics.median(burst(calls) for _ in range(rounds))


def report(cases: Sequence[Case], seconds: Mapping[tuple[Case, str], float]) -> Iterator[str]:
    yield f"Causal, zigzag, bfloat16, {HEADS} query heads on {KV_HEADS} KV heads of dim {DIM}, batch 1."
    yield "\nMEASURED on one device: one step without its transfer.\n"
    yield "| GPUs | Shard | Forward, ms | TFLOP/s | Backward, ms | TFLOP/s |\n|--:|--:|--:|--:|--:|--:|"
    for case in cases:
        cells = [f"{(t := seconds[case, x]) * 1e3:.2f} | {case.step_flops(x) / t / 1e12:.0f}" for x in PASSES]
        yield f"| {case.gpus} | {case.shard:,} | {' | '.join(cells)} |"

    rates = " and ".join(f"{name} at {rate / 1e9:.0f} GB/s" for name, rate in LINKS.items())
    yield f"\nPROJECTION, not measured: {cases[0].tokens:,} tokens over {rates}, with no latency."
    yield "Pairs are forward / backward. Serial is a pass in which no kernel overlaps a transfer.\n"
    yield "| GPUs | Link | Step, ms | Transfer, ms | Pass, ms | TFLOP/s a GPU | Serial, ms | TFLOP/s |"
    yield "|--:|---|--:|--:|--:|--:|--:|--:|"
    for case in cases:
        for link, rate in LINKS.items():
            cells = [
                " / ".join(f"{seconds[case, x] * 1e3:.2f}" for x in PASSES),
                " / ".join(f"{case.transfer_bytes(True, x == 'backward') / rate * 1e3:.2f}" for x in PASSES),
            ]
            for overlapped in (True, False):
                totals = {x: case.total(x, seconds[case, x], rate, overlapped) for x in PASSES}
                speeds = (case.gpus * case.step_flops(x) / total for x, total in totals.items())
                cells.append(" / ".join(f"{total * 1e3:.0f}" for total in totals.values()))
                cells.append(" / ".join(f"{speed / 1e12:.0f}" for speed in speeds))
            yield f"| {case.gpus} | {link} | {' | '.join(cells)} |"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ring", description=__doc__.split("\n")[0])
    parser.add_argument("--tokens", type=int, default=TOKENS, help="the length of the whole sequence")
    parser.add_argument("--gpus", type=int, nargs="+", default=GPUS, help="the sizes of the rings")
    options = parser.parse_args(argv)
    for gpus in options.gpus:
        if gpus < 5:
            parser.error(f"A ring of {gpus} has no steps that repeat. --gpus must be 5 or more.")
        if options.tokens <= 0 or options.tokens % (2 * gpus):
            parser.error(f"On {gpus} GPUs, --tokens must be a positive multiple of {2 * gpus}.")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The processes that compile share it.
    if jax.default_backend() != "gpu" and options.tokens > MOST_TOKENS_ON_A_CPU:
        parser.error(f"JAX finds no GPU. Without one, --tokens must be {MOST_TOKENS_ON_A_CPU} or less.")

    cases = [Case(options.tokens, gpus) for gpus in options.gpus]
    seconds = {job: measure(call) for job, call in steps_of(cases).items()}
    print(f"Device: {jax.devices()[0].device_kind}", *report(cases, seconds), sep="\n")


if __name__ == "__main__":
    main()
