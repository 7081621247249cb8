"""Trains one small language model four times: in Flax and in PyTorch, on stock and on flash attention.

Run it from the root of the repository, with `make demo` or `python -m examples.demo`.
"""

import argparse
import functools
import sys
from collections.abc import Callable, Iterator

import jax
import numpy as np
from tqdm import tqdm

import jaxflash
from examples import flax_model, task, torch_model

LARGEST_GAP = 0.02  # Rounding differs between two kernels, and training lets the difference grow.


def compare(framework: str, train: Callable[..., Iterator[float]], batches: np.ndarray) -> bool:
    """Trains with each attention from the same weights, and tells whether the losses stay together."""
    runs = zip(train(batches, flash=False), train(batches, flash=True), strict=True)
    losses = []
    with tqdm(runs, desc=framework, total=len(batches), unit="step") as bar:
        for stock, flash in bar:
            losses.append((stock, flash))
            bar.set_postfix_str(f"stock {stock:.3f}, jaxflash {flash:.3f}", refresh=False)

    print(f"{'step':>8}{'stock':>10}{'jaxflash':>10}")
    for step in np.unique(np.linspace(0, len(losses) - 1, 5, dtype=int)):
        print(f"{step + 1:>8}{losses[step][0]:>10.4f}{losses[step][1]:>10.4f}")
    gap = np.max([abs(flash / stock - 1) for stock, flash in losses])
    together = bool(gap <= LARGEST_GAP)
    print(f"The loss {'follows' if together else 'DEPARTS FROM'} the stock attention's, within {gap:.3%}.\n")
    return together


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200, help="steps of each run (default: %(default)s)")
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error(f"--steps must be at least 1, but is {steps}")

    device = jax.devices()[0]
    on_gpu = device.platform == "gpu"
    dtype = "bfloat16" if on_gpu else "float32"
    q = jax.ShapeDtypeStruct((task.BATCH, task.CONTEXT, task.HEADS, task.DIM), dtype)
    print("Training on Python's language reference, to predict the next character.")
    print(f"Device:  {device.device_kind}, in {dtype}")
    print(f"Kernels: {jaxflash.backend_for(q, q, q, causal=True)}{'' if on_gpu else ', interpreted'}\n")

    trainers = {
        "Flax": functools.partial(flax_model.train, dtype=dtype),
        "PyTorch": functools.partial(torch_model.train, dtype=dtype, device="cuda" if on_gpu else "cpu"),
    }
    batches = task.batches(steps)
    verdicts = [compare(framework, train, batches) for framework, train in trainers.items()]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
