"""Times one step of a causal ring on one GPU, and projects from that to a million tokens on many.

Run it as `python -m benchmarks.ring`. A step is timed as the ring's loop runs it in zigzag order: the
kernels, the slices, the fp32 sums, and the packing and unpacking of what travels. Only the transfer itself
is left out. The projection is arithmetic on those times, and no second GPU takes part in it.
"""

import dataclasses
import functools
import importlib
import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import serialize_executable

from jaxflash.indices import Index
from jaxflash.ops.attention import dense_call
from jaxflash.ring.route import Route, legs
from jaxflash.ring.steps import Keys
from jaxflash.ring.travel import Ring
from jaxflash.spec import Extras

TOKENS, GPUS = 1 << 20, (8, 16, 32, 64)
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
        return lax.optimization_barrier(jnp.int32(self.number))  # As in a ring, XLA must not know it.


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
    return (*own, q, lse, q, None), Keys(k, k, None), (rows(jnp.float32), (kv_rows(jnp.float32),) * 2)


def compile_step(case: Case, direction: str) -> Any:
    """The body of a pass's loop, serialised. Tracing takes seconds of Python, so each has a process."""
    operands, keys, sums = arguments_of(case, direction)
    spec = dense_call(operands[0], keys.k, keys.v, causal=True).spec
    ring = Alone("ring", case.route, case.gpus // 2)
    step: Any = ring.forward_step if direction == "forward" else ring.backward_step
    loop = max(legs(case.route, direction == "backward"), key=lambda leg: leg.steps)
    body = jax.jit(
        lambda operands, keys, sums: step(spec, operands, loop, 0, (keys, *sums)), donate_argnums=2
    )
    return serialize_executable.serialize(body.lower(operands, keys, sums).compile())


def draw(case: Case, direction: str) -> Any:
    """Standard normal arguments, and about the lse that they would give over half of the sequence."""
    pool = np.random.default_rng(0).standard_normal(1_000_003, np.float32)

    def array(x: jax.ShapeDtypeStruct) -> jax.Array:
        values = pool if x.ndim == 4 else np.full_like(pool, math.log(case.tokens / 2) + 0.5)
        return jax.device_put(np.resize(values.astype(x.dtype), x.shape))

    return jax.tree.map(array, arguments_of(case, direction))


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


def report(cases: Sequence[Case], seconds: Mapping[tuple[Case, str], float]) -> Iterator[str]:
    yield f"Causal, zigzag, bfloat16, {HEADS} query heads on {KV_HEADS} KV heads of dim {DIM}, batch 1."
    yield "\nMEASURED on one GPU: one step without its transfer.\n"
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


def main() -> int:
    from benchmarks import timing  # It loads PyTorch, which the processes that compile can do without.

    timing.configure_xla()
    if jax.default_backend() != "gpu":
        sys.exit("Timing needs an NVIDIA GPU that both JAX and PyTorch can use.")
    print(jax.devices()[0].device_kind, flush=True)
    cases = [Case(TOKENS, gpus) for gpus in GPUS]
    calls = steps_of(cases)
    timings = timing.measure({str(key): call for key, call in calls.items()}, pause=0.05)
    print("\n".join(report(cases, {key: timings[str(key)].seconds for key in calls})))
    return 0


if __name__ == "__main__":
    sys.exit(main())
