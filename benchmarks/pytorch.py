"""What a call through torch_bridge costs: on the host beside SDPA's, and on the device beside JAX's.

Run it as `python -m benchmarks.pytorch [row ...]`.
"""

import itertools
import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.attention.flex_attention import create_block_mask
from torch.nn.functional import scaled_dot_product_attention

import torch_bridge
from benchmarks import calls, rows, timing
from benchmarks.compiling import Compiler
from benchmarks.contenders import BACKENDS, Contender, Job, keywords
from benchmarks.row import Row

ROWS = (
    *("d64-s4k-causal", "d128-s1k-causal", "d128-s4k-causal", "d256-s4k-causal", "llama-gqa-8k"),
    *("packed-long", "packed-short", "b64-4k-page16", "b8-2k-page16", "learned-bias", "mask", "segment-ids"),
)


def _attend(row: Row, q: Any, k: Any, v: Any, extras: Any) -> Any:
    if row.page_size:
        return torch_bridge.paged_attention(q, k, v, **extras, **keywords(row))
    attend = torch_bridge.varlen_attention if row.packed else torch_bridge.flash_attn
    return attend(q, k, v, **extras, **keywords(row))


def host_seconds(call: Callable[[], object], calls: int = 100, rounds: int = 9) -> float:
    """The median round's mean. A round is too short to fill the GPU's queue."""
    means = []
    for _ in range(rounds):
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(calls):
            call()
        means.append((time.perf_counter() - started) / calls)
    return statistics.median(means)


def report_host() -> None:
    q, k, v = ours = torch.randn(3, 2, 1024, 8, 128, dtype=torch.bfloat16, device="cuda").unbind()
    theirs = [x.transpose(1, 2) for x in ours]
    packed, offsets = [x.flatten(0, 1) for x in ours], torch.tensor([0, 900, 2048]).to("cuda", torch.int32)
    token, lengths = q[:, :1].clone(), offsets.diff().clamp(max=1000)
    block_mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, 1024, 1024, device="cuda")

    def cases(attend: Callable[..., Any]) -> dict[str, Callable[[], object]]:
        leaves, new_lengths = [x.clone().requires_grad_() for x in ours], itertools.count(1)

        def both_passes() -> object:
            return torch.autograd.grad(attend(*leaves), leaves, q)

        return {
            "forward": lambda: attend(q, k, v),
            "forward, recording for autograd": lambda: attend(*leaves),
            "forward and backward": both_passes,
            "the same, without autograd's thread": torch.autograd.set_multithreading_enabled(False)(
                both_passes
            ),
            "forward, at a length not seen before": lambda: attend(
                *[x[:, :n] for n in [next(new_lengths)] for x in ours]
            ),
        }

    def sdpa(*tensors: torch.Tensor) -> torch.Tensor:
        by_head = (x.transpose(1, 2) for x in tensors)
        return scaled_dot_product_attention(*by_head, is_causal=True).transpose(1, 2)

    by_sdpa = cases(sdpa)
    by_bridge = cases(partial(torch_bridge.flash_attn, causal=True)) | {
        "packed forward": lambda: torch_bridge.varlen_attention(*packed, offsets, causal=True),
        "paged decode": lambda: torch_bridge.paged_attention(token, k, v, None, lengths),
        "append": lambda: torch_bridge.append_kv(token, token, k, v, None, lengths),
        "flash_attn_func": lambda: torch_bridge.flash_attn_func(q, k, v, causal=True),
        "flex_attention with a BlockMask": lambda: torch_bridge.flex_attention(
            *theirs, block_mask=block_mask
        ),
    }
    print("| Call | jaxflash, µs | SDPA, µs | Ratio |\n|---|--:|--:|--:|")
    for name, call in by_bridge.items():
        time_taken, peer = host_seconds(call), host_seconds(by_sdpa[name]) if name in by_sdpa else None
        beside = f"{peer * 1e6:.0f} | {time_taken / peer:.2f}" if peer else "|"
        print(f"| {name} | {time_taken * 1e6:.0f} | {beside} |", flush=True)


def report_device(names: list[str]) -> None:
    bridge, known = Contender("bridge", "torch", "torch_bridge", _attend), rows.offered() + rows.variants()
    chosen = [row for row in known if row.name in names]
    jobs = [Job(BACKENDS["hopper"], row, direction) for row in chosen for direction in row.directions]
    compiler = Compiler(jobs, os.cpu_count() or 1)
    compiler.wait()
    print("\n| Row | Direction | JAX, µs | PyTorch, µs | Ratio |\n|---|---|--:|--:|--:|")
    for job in jobs:
        inputs = calls.make_inputs(job.row, "cuda")
        bound = {
            x.name: calls.bind(job._replace(contender=x), inputs, compiler) for x in (job.contender, bridge)
        }
        by_jax, by_torch = (x.seconds * 1e6 for x in timing.measure(bound, rounds=5, pause=0.05).values())
        cells = job.row.name, job.direction, f"{by_jax:.1f}", f"{by_torch:.1f}", f"{by_torch / by_jax:.3f}"
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    timing.configure_xla()
    os.environ["JAXFLASH_COMPILE_AHEAD"] = "0"  # No general kernel may stand in while it is timed.
    if not torch.cuda.is_available():
        sys.exit("Timing needs an NVIDIA GPU.")
    report_host()
    report_device(sys.argv[1:] or [*ROWS])
