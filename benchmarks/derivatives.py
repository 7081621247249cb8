"""What forward mode, a Hessian-vector product and `return_max` cost, beside the plain forward."""

import argparse
import functools
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

import jaxflash
from benchmarks import rows, timing
from benchmarks.row import Row

type Qkv = tuple[jax.Array, ...]


def draw(shapes: Sequence[tuple[int, ...]], seed: int) -> Qkv:
    keys = jax.random.split(jax.random.key(seed), len(shapes))
    return tuple(jax.random.normal(key, shape, jnp.bfloat16) for key, shape in zip(keys, shapes, strict=True))


def calls(row: Row, backend: str | None) -> dict[str, Callable[[], Any]]:
    attend = functools.partial(jaxflash.attention, causal=row.causal, backend=backend)
    programs = {
        "forward": lambda qkv, _: attend(*qkv),
        "with return_max": lambda qkv, _: attend(*qkv, return_max=True),
        "output and tangent": lambda qkv, dots: jax.jvp(attend, qkv, dots),
    }
    inputs = [draw(row.shapes()[:3], seed) for seed in range(2)]
    return {name: functools.partial(jax.jit(program), *inputs) for name, program in programs.items()}


def hessian_vector_product(tokens: int, heads: int, dim: int) -> tuple[float, int]:
    """Its wall time in seconds, and its scratch memory in bytes."""

    def loss(qkv: Qkv) -> jax.Array:
        return jnp.square(jaxflash.attention(*qkv, causal=True).astype(jnp.float32)).sum()

    inputs = [(draw([(1, tokens, heads, dim)] * 3, seed),) for seed in range(2)]
    program = jax.jit(lambda x, dx: jax.jvp(jax.grad(loss), x, dx)[1]).lower(*inputs).compile()
    started = time.perf_counter()
    product = jax.block_until_ready(program(*inputs))
    seconds = time.perf_counter() - started
    if not all(jnp.isfinite(x).all() for x in product):
        sys.exit("The Hessian-vector product is not finite.")
    return seconds, program.memory_analysis().temp_size_in_bytes


def main(argv: Sequence[str]) -> int:
    dense = {row.name: row for row in rows.select(["d*-s*"]) if row.group == "dense"}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.derivatives", description=__doc__)
    parser.add_argument("row", nargs="?", choices=dense, default="d128-s4k-causal")
    parser.add_argument("--backend", choices=("hopper", "ampere", "portable"))
    parser.add_argument("--tokens", type=int, default=65536, help="of the Hessian-vector product")
    options = parser.parse_args(argv)
    timing.configure_xla()
    if jax.default_backend() != "gpu":
        sys.exit("Timing needs an NVIDIA GPU.")
    row = dense[options.row]
    times = timing.measure(calls(row, options.backend))
    print("| Call | µs | Time over the forward's |\n|---|--:|--:|")
    for name, x in times.items():
        print(f"| {name} | {x.seconds * 1e6:.0f} | {x.seconds / times['forward'].seconds:.2f} |", flush=True)
    seconds, scratch = hessian_vector_product(options.tokens, row.heads, row.d)
    print(
        f"\nA Hessian-vector product at {options.tokens} tokens: {seconds:.1f} s, {scratch / 2**30:.1f} GiB."
    )
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
