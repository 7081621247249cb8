"""The selection branch of flash-linear-attention's NSA, as a peer.

Its three kernels try 40 configurations in all. They compile here on many threads, and not in the compiling
processes: Triton keeps the winner on disk, and processes that tune at once would spoil each other's times.
"""

import functools
import importlib
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.row import Direction, Row

MODULE = "fla.ops.nsa.parallel"


def attend(row: Row, q: Any, k: Any, v: Any, extras: Any) -> Any:
    """`parallel_nsa` calls this function too, but pools K and V first, even with no compressed branch."""
    chosen = extras["block_indices"], extras["block_counts"]
    return _selection().apply(q, k, v, *chosen, row.block_size, row.d**-0.5, None)


def limits(row: Row, direction: Direction) -> str | None:
    group = row.heads // row.kv_heads
    return None if group >= 16 and group.bit_count() == 1 else "needs a GQA group of 16, 32, 64 or so on"


@functools.cache
def _selection() -> Any:
    fla = importlib.import_module(MODULE)
    for kernel in (
        fla.parallel_nsa_fwd_kernel,
        fla.parallel_nsa_bwd_kernel_dq,
        fla.parallel_nsa_bwd_kernel_dkv,
    ):
        _compile_on_threads(kernel.fn)
    return fla.ParallelNSAFunction


def _compile_on_threads(tuner: Any) -> None:
    """Has an autotuner compile all its configurations at once, before it first times them one by one."""
    import triton

    tune_and_run = tuner.run

    def run(*operands: Any, warmup: bool, **options: Any) -> Any:
        if not tuner.cache:
            with ThreadPoolExecutor() as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
                tuner.warmup(*operands, **options)
        return tune_and_run(*operands, warmup=warmup, **options)

    tuner.run = run
