"""Device time of JAX and PyTorch calls, read from CUPTI through `torch.profiler`."""

import dataclasses
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
import torch
from torch.autograd import DeviceType, profiler

Call = Callable[[], object]

# The kernel behind `torch.cuda._sleep`. One runs between rounds, so that the device's own timeline says
# which round an event belongs to, whichever thread, stream or framework launched it.
MARKER = "spin_kernel"
_ATTEMPTS = 3


class Event(NamedTuple):
    """One kernel, memset or copy on the device."""

    start_ns: int
    duration_ns: int
    name: str


class Round(NamedTuple):
    """A burst of calls to one contender."""

    name: str
    calls: int


@dataclasses.dataclass(frozen=True)
class Timing:
    """Device seconds for one call."""

    seconds: float  # The median round.
    kernels: dict[str, float]  # That round by kernel name, in launch order. Sums to `seconds`.
    rounds: list[float]


def configure_xla() -> None:
    """XLA must leave memory to PyTorch, and launch kernels one by one as PyTorch does, not as CUDA graphs.

    It reads these settings when JAX first uses a device.
    """
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ["XLA_FLAGS"] = f"--xla_gpu_enable_command_buffer= {os.environ.get('XLA_FLAGS', '')}"


def measure(
    calls: Mapping[str, Call], *, rounds: int = 3, round_seconds: float = 0.02, pause: float = 0.1
) -> dict[str, Timing]:
    """Times each call by how long its kernels, memsets and copies keep the device busy.

    The calls take turns in rotating order, with a pause before each turn, because a power-limited card
    slows down under sustained load. A JAX call must return its result, so that it can be waited for.
    Nothing else in the process may use the GPU meanwhile.
    """
    if not calls:
        return {}
    counts = {name: _calls_that_fill(round_seconds, call) for name, call in calls.items()}
    schedule = rotate(counts, rounds)
    for _ in range(_ATTEMPTS):
        bursts = split_at_markers(_record(calls, schedule, pause))
        if len(bursts) == len(schedule):
            return summarise(schedule, bursts)
    raise RuntimeError(
        f"The profiler saw {len(bursts)} of {len(schedule)} rounds. Is another profiler holding CUPTI?"
    )


def rotate(counts: Mapping[str, int], rounds: int) -> list[Round]:
    """Gives every contender `rounds` turns, starting one contender later each time."""
    turns = [Round(name, count) for name, count in counts.items()]
    return [turns[(first + i) % len(turns)] for first in range(rounds) for i in range(len(turns))]


def split_at_markers(events: Iterable[Event]) -> list[list[Event]]:
    """Returns the events between each marker and the next."""
    bursts: list[list[Event]] = [[]]
    for event in sorted(events):
        if MARKER in event.name:
            bursts.append([])
        else:
            bursts[-1].append(event)
    return bursts[1:-1]


def summarise(schedule: Sequence[Round], bursts: Sequence[Sequence[Event]]) -> dict[str, Timing]:
    """Reduces the events of each round to a median for each contender."""
    breakdowns: dict[str, list[dict[str, float]]] = defaultdict(list)
    for (name, calls), burst in zip(schedule, bursts, strict=True):
        if not burst:
            raise RuntimeError(f"{name} launched nothing on the GPU.")
        kernels: dict[str, float] = defaultdict(float)
        busy_until = 0
        for start, duration, kernel in burst:  # Time that two kernels share counts once, for the earlier.
            start, busy_until = max(start, busy_until), max(start + duration, busy_until)
            kernels[kernel] += (busy_until - start) * 1e-9 / calls
        breakdowns[name].append(dict(kernels))
    timings = {}
    for name, by_round in breakdowns.items():
        totals = [sum(kernels.values()) for kernels in by_round]
        median = statistics.median_high(totals)
        timings[name] = Timing(median, by_round[totals.index(median)], totals)
    return timings


def _run(call: Call, count: int) -> None:
    for _ in range(count - 1):
        call()
    jax.block_until_ready(call())
    torch.cuda.synchronize()


def _calls_that_fill(seconds: float, call: Call, sample: int = 3) -> int:
    _run(call, sample)  # Compiles, loads modules and grows the memory pools.
    started = time.perf_counter()
    _run(call, sample)
    return max(2, round(seconds * sample / (time.perf_counter() - started)))


def _mark() -> None:
    torch.cuda._sleep(1000)
    torch.cuda.synchronize()


def _record(calls: Mapping[str, Call], schedule: Sequence[Round], pause: float) -> list[Event]:
    # The profiler drops events that seem to fall outside its window, and the two clocks can disagree.
    margin = 0.02
    with profiler.profile(use_device="cuda", use_cpu=False, use_kineto=True) as profile:
        torch.ones(1, device="cuda")  # Absorbs CUPTI's set-up on the first launch.
        time.sleep(margin)
        for name, count in schedule:
            time.sleep(pause)
            _mark()
            _run(calls[name], count)
        _mark()
        time.sleep(margin)
    return [
        Event(event.start_ns(), event.duration_ns(), event.name())
        for event in profile.kineto_results.events()
        if event.device_type() == DeviceType.CUDA and not event.is_user_annotation()
    ]
