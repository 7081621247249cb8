"""The error of attention in fp8, beside FlashAttention-3's on the same inputs.

Run it as `python -m benchmarks.fp8_error`. It fails if any error is more than `ALLOWED` times the peer's.
"""

import importlib
import itertools
import math
import os
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

import torch_bridge
from benchmarks import fp8
from benchmarks.contenders import PEERS

type Attend = Callable[..., torch.Tensor]  # Takes q, k, v, `causal` and the descales.

ALLOWED = 1.1
DIMS = 128, 256
INPUTS = "normal", "outliers", "flat"


class Shape(NamedTuple):
    queries: int
    keys: int
    heads: int
    kv_heads: int
    causal: bool


SHAPES = [
    *(Shape(n, n, 4, 4, causal) for n in (1024, 16384) for causal in (False, True)),
    # These fill an H100, so that one accumulator takes all of a row's keys.
    *(Shape(1024, 131072, 20, 2, causal) for causal in (False, True)),
    Shape(16, 131072, 8, 2, False),  # Here jaxflash splits the keys.
]


def draw(kind: str, shape: Shape, dim: int, device: str) -> list[torch.Tensor]:
    """q, k and v in fp32, standard normal but for what `kind` adds.

    "outliers" adds a deviation of 10 to one entry in 1,000. "flat" gives all keys about the same weight and
    the values a mean of 3, so that the output is a long sum of like terms.
    """
    source = {"generator": torch.Generator(device).manual_seed(0), "device": device}
    sizes = (shape.queries, shape.heads), *[(shape.keys, shape.kv_heads)] * 2
    q, k, v = tensors = [torch.randn(1, *size, dim, **source) for size in sizes]
    if kind == "outliers":
        return [
            x + 10 * torch.randn(x.shape, **source) * (torch.rand(x.shape, **source) < 1e-3) for x in tensors
        ]
    return [q / 10, k, v + 3] if kind == "flat" else tensors


def errors(tensors: Sequence[torch.Tensor], causal: bool, contenders: Sequence[Attend]) -> list[float]:
    """What rounding the inputs costs, and then what each contender adds on the rounded ones."""
    *rounded, descales = torch_bridge.quantize_fp8(*tensors)
    exact = fp8.plain_attention(*fp8.dequantize(rounded, descales), causal)
    descales = {name: x.contiguous() for name, x in descales.items()}
    outputs = [attend(*rounded, causal=causal, **descales) for attend in contenders]
    return [fp8.rms_error(x, exact) for x in (fp8.plain_attention(*tensors, causal), *outputs)]


def compare(shapes: Sequence[Shape], dims: Sequence[int], device: str, peer: Attend | None) -> int:
    """Prints a row for each case as it finishes, and returns the exit status."""
    print("RMS error against attention in fp32. The kernels' is on the inputs as they were rounded.\n")
    print("| Dim | Queries | Keys | Mask | Input | Rounding the inputs | jaxflash | FA3 | Ratio |")
    print("|--:|--:|--:|---|---|--:|--:|--:|--:|")
    contenders, ratios, failures = [torch_bridge.flash_attn, *([peer] if peer else [])], [], 0
    for dim, shape, kind in itertools.product(dims, shapes, INPUTS):
        rounding, ours, *theirs = errors(draw(kind, shape, dim, device), shape.causal, contenders)
        beside = "- | -"
        if theirs:
            ratios.append(ours / theirs[0])
            beside = f"{theirs[0]:.3e} | {ratios[-1]:.3f}"
        failures += not (ratios[-1] <= ALLOWED if theirs else math.isfinite(ours))
        case = f"{dim} | {shape.queries} | {shape.keys} | {'causal' if shape.causal else 'full'} | {kind}"
        print(f"| {case} | {rounding:.3e} | {ours:.3e} | {beside} |", flush=True)
    if ratios:
        print(f"\nThe ratio lies from {min(ratios):.3f} to {max(ratios):.3f}.")
    if failures:
        print(f"FAILED: {failures} errors are not finite, or above {ALLOWED} times FA3's.", file=sys.stderr)
    return int(failures > 0)


def _peer() -> Attend | None:
    try:
        return importlib.import_module(PEERS["fa3"].module).flash_attn_func
    except Exception as error:  # A build for another version of PyTorch can raise anything.
        print(f"FA3 is left out, since it cannot be imported: {error}", file=sys.stderr)
        return None


def main() -> int:
    if not torch.cuda.is_available():
        sys.exit("These sizes need an NVIDIA GPU.")
    os.environ.setdefault("JAXFLASH_COMPILE_AHEAD", "0")
    print(torch.cuda.get_device_name(), flush=True)
    return compare(SHAPES, DIMS, "cuda", _peer())


if __name__ == "__main__":
    sys.exit(main())
