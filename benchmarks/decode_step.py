"""A captured decode step with the cache write, beside FlashAttention-3's.

Each layer has a cache of its own, so that none stays in the L2 cache. Those are contiguous, since the
peer, `fa3-fwd`, is built without pages, and vLLM's build without the write. The time is the whole graph's,
with the gaps between its kernels, and with the scheduler's metadata if a contender makes any.
"""

import argparse
import functools
import importlib
import itertools
import statistics
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

import torch_bridge
from torch_bridge import fa3

SHAPES = (1, 1024), (1, 8192), (8, 2048)  # Sequences, and the tokens of each with the new one.
HEADS, KV_HEADS, DIM = 32, 8, 128
_SPLITS = 0, 1, 2, 4, 8, 16, 32
_OURS, _APART = "jaxflash", "jaxflash, `append_kv` apart"


class Layer(NamedTuple):
    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    k: Tensor
    v: Tensor


type Step = Callable[[Sequence[Layer], Tensor], list[Tensor]]  # From the layers and the tokens held.


def draw(layers: int, sequences: int, tokens: int, device: str) -> tuple[list[Layer], Tensor]:
    axes = [(1, HEADS), *[(tokens, KV_HEADS)] * 2, *[(1, KV_HEADS)] * 2]
    randn = functools.partial(torch.randn, dtype=torch.bfloat16, device=device)
    held = torch.full((sequences,), tokens - 1, dtype=torch.int32, device=device)
    return [Layer(*(randn(sequences, *x, DIM) for x in axes)) for _ in range(layers)], held


def with_kvcache(
    library: ModuleType, splits: int, plans: bool, layers: Sequence[Layer], held: Tensor
) -> list[Tensor]:
    options = {"cache_seqlens": held, "num_splits": splits}
    if plans:
        sizes = len(held), 1, layers[0].k_cache.shape[1], HEADS, KV_HEADS, DIM
        options["scheduler_metadata"] = library.get_scheduler_metadata(*sizes, max_seqlen_k_new=1, **options)
    return [library.flash_attn_with_kvcache(*layer, **options) for layer in layers]


def apart(layers: Sequence[Layer], held: Tensor) -> list[Tensor]:
    """As vLLM's backend calls."""
    lengths, outputs = held + 1, []
    plan = torch_bridge.plan_paged(lengths, heads=HEADS, kv_heads=KV_HEADS)
    for q, k_cache, v_cache, k, v in layers:
        torch_bridge.append_kv(k, v, k_cache, v_cache, None, lengths)
        outputs.append(torch_bridge.paged_attention(q, k_cache, v_cache, None, lengths, plan=plan))
    return outputs


def contenders(peer: ModuleType) -> dict[str, Step]:
    """jaxflash has its default arguments, and the peer each split count with and without metadata."""
    steps: dict[str, Step] = {_OURS: functools.partial(with_kvcache, fa3, 0, False), _APART: apart}
    for splits, plans in itertools.product(_SPLITS, (False, True)):
        steps[f"fa3-split{splits}{'-planned' * plans}"] = functools.partial(with_kvcache, peer, splits, plans)
    return steps


def check(name: str, run: Callable[[], Sequence[Tensor]], layers: Sequence[Layer]) -> None:
    """Blanks the new token's row in each cache. The run must write it, and give SDPA's output in float32."""
    for layer in layers:
        layer.k_cache[:, -1] = layer.v_cache[:, -1] = torch.nan
    for out, (q, k_cache, v_cache, k, v) in zip(run(), layers, strict=True):
        if not (torch.equal(k_cache[:, -1:], k) and torch.equal(v_cache[:, -1:], v)):
            raise RuntimeError(f"{name} did not write the new token.")
        heads_first = (x.transpose(1, 2).float() for x in (q, k_cache, v_cache))
        exact = torch.nn.functional.scaled_dot_product_attention(*heads_first, enable_gqa=True)
        if not (out.transpose(1, 2) - exact).abs().max() <= 2**-6 * exact.abs().max():
            raise RuntimeError(f"{name} gave a wrong output.")


def captured(name: str, step: Step, layers: Sequence[Layer], held: Tensor) -> torch.cuda.CUDAGraph:
    step(layers, held)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        outputs = step(layers, held)

    def replay() -> list[Tensor]:
        graph.replay()
        return outputs

    check(name, replay, layers)
    return graph


def microseconds(
    graphs: dict[str, torch.cuda.CUDAGraph], replays: int = 20, rounds: int = 7
) -> dict[str, float]:
    """Of one replay, in the median round. The graphs take turns."""
    times: dict[str, list[float]] = {name: [] for name in graphs}
    for _, (name, graph) in itertools.product(range(rounds), graphs.items()):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # The host then runs ahead of the device.
        start.record()
        for _ in range(replays):
            graph.replay()
        end.record()
        end.synchronize()
        times[name].append(1e3 * start.elapsed_time(end) / replays)
    return {name: statistics.median(x) for name, x in times.items()}


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.decode_step", description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    count = parser.parse_args(argv).layers
    if not torch.cuda.is_available():
        sys.exit("Timing needs an NVIDIA GPU.")
    steps = contenders(importlib.import_module("fa3_fwd_interface"))
    print(f"| µs a layer | {_OURS} | {_APART} | Best peer | Ratio |\n|---|--:|--:|--:|--:|")
    for sequences, tokens in SHAPES:
        inputs = draw(count, sequences, tokens, "cuda")
        graphs = {name: captured(name, steps[name], *inputs) for name in (_OURS, _APART)}
        for name in steps.keys() - graphs.keys():
            try:
                graphs[name] = captured(name, steps[name], *inputs)
            except RuntimeError as error:
                print(f"{name} is left out: {error}", file=sys.stderr)
        times = microseconds(graphs)
        ours, separate = times.pop(_OURS), times.pop(_APART)
        best, name = min((x, name) for name, x in times.items())
        cells = f"{ours / count:.1f} | {separate / count:.1f} | {best / count:.1f} ({name})"
        print(f"| {sequences} x {tokens} | {cells} | {best / ours:.2f} |", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
