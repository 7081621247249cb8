"""Keeps XLA to the order of a ring's steps.

Left free, it could start every transfer at the outset, and hold the whole sequence on each device. On a GPU
a loop and a barrier prevent that. On a CPU neither serves. XLA drops barriers there, and does not wait for a
loop that holds a transfer before it starts another transfer, upon which the process hangs or aborts. So a
CPU gets the steps unrolled, and branches in place of barriers.
"""

from collections.abc import Callable

from jax import lax

from jaxflash._base.indices import Index
from jaxflash._kernels.devices import current_target


def repeat[T](steps: int, step: Callable[[Index, T], T], state: T) -> T:
    """Runs each step once the one before has ended."""
    if steps == 1:
        return step(0, state)
    if not _on_cpu():
        return lax.fori_loop(0, steps, step, state)
    return lax.fori_loop(0, steps, lambda i, state: step(i, barrier(state)), state, unroll=True)


def barrier[T](arrays: T) -> T:
    """The same arrays, none of which can be used before all are ready."""
    return when(1, lambda: lax.optimization_barrier(arrays), lambda: arrays)


def when[T](needed: Index, run: Callable[[], T], skip: Callable[[], T]) -> T:
    """`run()` unless `needed` is 0. A CPU always branches, or interpreted kernels would allocate early."""
    if isinstance(needed, int) and not _on_cpu():
        return run() if needed else skip()
    return lax.cond(lax.optimization_barrier(needed != 0) if _on_cpu() else needed != 0, run, skip)


def _on_cpu() -> bool:
    return current_target().platform == "cpu"
