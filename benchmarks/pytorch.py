"""What a call through torch_bridge costs: on the host beside SDPA's, and on the device beside JAX's.

Run it as `python -m benchmarks.pytorch [--only host|device] [row ...]`.

SDPA chooses its own backend, but for new lengths it is held to flash: on Hopper it prefers cuDNN, which
builds a plan for each one. The rounds of a row's contenders take turns, so that drift hits them alike.
"""

import argparse
import contextlib
import itertools
import os
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask
from torch.nn.functional import scaled_dot_product_attention

import torch_bridge
from benchmarks import calls, rows, timing
from benchmarks.compiling import Compiler
from benchmarks.contenders import BACKENDS, Contender, Job, keywords
from benchmarks.row import Row
from torch_bridge._private_torch import apply_without_functorch

ROWS = (
    *("d64-s4k-causal", "d128-s1k-causal", "d128-s4k-causal", "d256-s4k-causal", "llama-gqa-8k"),
    *("packed-long", "packed-short", "b64-4k-page16", "b8-2k-page16", "learned-bias", "mask", "segment-ids"),
)
_NEW_LENGTH = "forward, at a length not seen before"
_BOTH = "forward and backward"
_ONE_THREAD = "the same, without autograd's thread"
_failed: list[str] = []


def _attend(row: Row, q: Any, k: Any, v: Any, extras: Any) -> Any:
    if row.page_size:
        return torch_bridge.paged_attention(q, k, v, **extras, **keywords(row))
    attend = torch_bridge.varlen_attention if row.packed else torch_bridge.flash_attn
    return attend(q, k, v, **extras, **keywords(row))


class _Empty(torch.autograd.Function):
    """The floor of any attention whose autograd node is Python: it only saves and allocates."""

    @staticmethod
    def forward(ctx: Any, *qkv: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(out := torch.empty_like(qkv[0]), *qkv)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(map(torch.empty_like, ctx.saved_tensors[1:]))


def host_seconds(*contenders: Callable[[], object], calls: int = 100, rounds: int = 9) -> list[float]:
    """For each contender, the mean of its median round. A round is too short to fill the GPU's queue."""
    means: list[list[float]] = [[] for _ in contenders]
    for _ in range(rounds):
        for call, own in zip(contenders, means, strict=True):
            torch.cuda.synchronize()
            started = time.perf_counter()
            for _ in range(calls):
                call()
            own.append((time.perf_counter() - started) / calls)
    return [statistics.median(x) for x in means]


def report_host(device: str = "cuda") -> None:
    q, k, v = ours = torch.randn(3, 2, 1024, 8, 128, dtype=torch.bfloat16, device=device).unbind()
    theirs = [x.transpose(1, 2) for x in ours]
    packed, offsets = [x.flatten(0, 1) for x in ours], torch.tensor([0, 900, 2048]).to(device, torch.int32)
    token, lengths = q[:, :1].clone(), offsets.diff().clamp(max=1000)
    block_mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, 1024, 1024, device=device)

    def cases(attend: Callable[..., Any]) -> dict[str, Callable[[], object]]:
        leaves, new_lengths = [x.clone().requires_grad_() for x in ours], itertools.count(1)

        def both_passes() -> object:
            return torch.autograd.grad(attend(*leaves), leaves, q)

        return {
            "forward": lambda: attend(q, k, v),
            "forward, recording for autograd": lambda: attend(*leaves),
            _BOTH: both_passes,
            _ONE_THREAD: both_passes,
            _NEW_LENGTH: lambda: attend(*[x[:, :n] for n in [next(new_lengths)] for x in ours]),
        }

    def sdpa(*tensors: torch.Tensor) -> torch.Tensor:
        by_head = (x.transpose(1, 2) for x in tensors)
        return scaled_dot_product_attention(*by_head, is_causal=True).transpose(1, 2)

    by_sdpa, by_bridge = cases(sdpa), cases(partial(torch_bridge.flash_attn, causal=True))
    alone = {
        "packed forward": lambda: torch_bridge.varlen_attention(*packed, offsets, causal=True),
        "paged decode": lambda: torch_bridge.paged_attention(token, k, v, None, lengths),
        "append": lambda: torch_bridge.append_kv(token, token, k, v, None, lengths),
        "flash_attn_func": lambda: torch_bridge.flash_attn_func(q, k, v, causal=True),
        "flex_attention with a BlockMask": lambda: torch_bridge.flex_attention(
            *theirs, block_mask=block_mask
        ),
    }
    races = {name: (call, by_sdpa[name]) for name, call in by_bridge.items()}
    floor = cases(apply_without_functorch(_Empty))[_BOTH]
    races["both passes of an empty autograd.Function"] = floor, by_sdpa[_BOTH]
    settings = {
        _ONE_THREAD: partial(torch.autograd.set_multithreading_enabled, False),
        _NEW_LENGTH: partial(sdpa_kernel, SDPBackend.FLASH_ATTENTION),
    }
    print("| Call | jaxflash, µs | SDPA, µs | Ratio |\n|---|--:|--:|--:|")
    for name, race in (races | {name: (call,) for name, call in alone.items()}).items():
        with _row(name), settings.get(name, contextlib.nullcontext)():
            own, *peer = host_seconds(*race)
            beside = f"{peer[0] * 1e6:.0f} | {own / peer[0]:.2f}" if peer else "|"
            print(f"| {name} | {own * 1e6:.0f} | {beside} |", flush=True)


@contextlib.contextmanager
def _row(name: str) -> Iterator[None]:
    """A row that fails does not cost the others."""
    try:
        yield
    except Exception:
        traceback.print_exc()
        _failed.append(name)
        print(f"| {name} | FAILED |", flush=True)


def _call_once(job: Job) -> None:
    with torch.autograd.set_multithreading_enabled(False):  # Or all backwards would wait in one thread.
        calls.bind_torch(job, calls.make_inputs(job.row, "cuda"))()


def report_device(names: Sequence[str]) -> None:
    bridge, known = Contender("bridge", "torch", "torch_bridge", _attend), rows.offered() + rows.variants()
    chosen = [row for row in known if row.name in names]
    jobs = [Job(BACKENDS["hopper"], row, direction) for row in chosen for direction in row.directions]
    compiler = Compiler(jobs, os.cpu_count() or 1)
    with ThreadPoolExecutor(os.cpu_count()) as pool:  # So the bridge's kernels compile side by side too.
        for job in jobs:
            pool.submit(_call_once, job._replace(contender=bridge))
    compiler.wait()
    print("\n| Row | Direction | JAX, µs | PyTorch, µs | Ratio |\n|---|---|--:|--:|--:|")
    for job in jobs:
        with _row(f"{job.row.name} | {job.direction}"):
            inputs, pair = calls.make_inputs(job.row, "cuda"), (job.contender, bridge)
            bound = {x.name: calls.bind(job._replace(contender=x), inputs, compiler) for x in pair}
            by_jax, by_torch = (x.seconds * 1e6 for x in timing.measure(bound, rounds=5, pause=0.05).values())
            cells = job.row.name, job.direction, f"{by_jax:.1f}", f"{by_torch:.1f}"
            print(f"| {' | '.join(cells)} | {by_torch / by_jax:.3f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pytorch", description=__doc__)
    parser.add_argument("rows", nargs="*", default=ROWS, help="those of the scoreboard to time on the device")
    parser.add_argument("--only", choices=("host", "device"), help="time one side only")
    options = parser.parse_args()
    if unknown := set(options.rows) - {row.name for row in rows.offered() + rows.variants()}:
        parser.error(f"No row is named {', '.join(sorted(unknown))}.")
    timing.configure_xla()
    os.environ["JAXFLASH_COMPILE_AHEAD"] = "0"  # No general kernel may stand in while it is timed.
    if not torch.cuda.is_available():
        sys.exit("Timing needs an NVIDIA GPU.")
    if options.only != "device":
        report_host()
    if options.only != "host":
        report_device(options.rows)
    sys.exit(bool(_failed))


if __name__ == "__main__":
    main()
