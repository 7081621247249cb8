"""Times the interpreted portable kernels beside `jax.nn.dot_product_attention`, and prints a table.

Run it from the root of the repository, with `python -m examples.cpu_speed`.
"""

import functools
import itertools
import time
from collections.abc import Callable
from typing import Any

import jax

import jaxflash

SHAPES = (4, 1024, 8, 64), (1, 1024, 8, 128), (1, 1024, 4, 256), (1, 4096, 2, 128)
ROUNDS = 5


def forward(attend: Callable[..., Any], q: Any, k: Any, v: Any, d_out: Any) -> Any:
    return attend(q, k, v)


def forward_and_backward(attend: Callable[..., Any], q: Any, k: Any, v: Any, d_out: Any) -> Any:
    out, pullback = jax.vjp(attend, q, k, v)
    return out, pullback(d_out)


def race(step: Callable[..., Any], causal: bool, arrays: list[jax.Array]) -> str:
    """The best time of each contender, in milliseconds. They take turns, and the first turn compiles."""
    contenders = (
        functools.partial(jaxflash.attention, causal=causal),
        functools.partial(jax.nn.dot_product_attention, is_causal=causal),
    )
    times: dict[Any, list[float]] = {jax.jit(functools.partial(step, attend)): [] for attend in contenders}
    for _, program in itertools.product(range(1 + ROUNDS), times):
        started = time.perf_counter()
        jax.block_until_ready(program(*arrays))
        times[program].append(time.perf_counter() - started)
    return " / ".join(f"{min(seconds) * 1e3:.0f}" for seconds in times.values())


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    print("Milliseconds, jaxflash / jax.nn\n")
    print("| Shape | dtype | Forward | Forward, causal | Both passes | Both passes, causal |")
    print("|---" * 6 + "|")
    for shape, dtype in itertools.product(SHAPES, ("float32", "bfloat16")):
        arrays = list(jax.random.normal(jax.random.key(0), (4, *shape), dtype))
        cases = itertools.product((forward, forward_and_backward), (False, True))
        cells = [race(step, causal, arrays) for step, causal in cases]
        print("|", " | ".join([f"`{list(shape)}`", dtype, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
