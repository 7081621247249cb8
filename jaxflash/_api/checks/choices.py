"""Checks of the blocks that queries have chosen, for selection attention with and without a cache."""

from typing import Any

import numpy as np

from jaxflash._api.checks import arguments
from jaxflash._base.indices import INT32, to_int32
from jaxflash._core.options import options_on
from jaxflash._core.spec import Extras, Spec

BLOCK_SIZES = (1, 2, 4, 8, 16, 32, 64, 128)


def check_block_size(block_size: Any) -> int:
    if arguments.count("block_size", block_size, INT32.min, INT32.max) not in BLOCK_SIZES:
        raise ValueError(f"block_size must be a power of two from 1 to 128, but is {block_size}.")
    return int(block_size)


def check_blocks(indices: Any, counts: Any, rows: tuple[int, ...], axes: str) -> tuple[Any, Any]:
    """Checks the types and shapes of `block_indices`, `[*rows, choices]`, and of `block_counts`."""
    indices = arguments.integers("block_indices", indices)
    if indices.shape[:-1] != rows:
        raise ValueError(
            f"block_indices has shape {indices.shape}, but must be [{axes}, choices] = "
            f"({', '.join(map(str, rows))}, choices)."
        )
    if counts is not None:
        counts = arguments.integers("block_counts", counts)
        arguments.check_broadcasts("block_counts", counts, rows, f"[{axes}]")
    return indices, counts


def narrowed_on_host(x: Any) -> Any:
    """On its way to the device, NumPy's int64 would wrap."""
    return to_int32(x) if isinstance(x, np.ndarray) else x


def refuse_positions(spec: Spec, extras: Extras) -> None:
    """Selection kernels gather keys, and their scores know no positions."""
    names = [option.name for option in options_on(spec, extras) if option.uses_positions]
    names += [name for name, x in (("mask", spec.mask_function), ("score_mod", spec.score_function)) if x]
    if names:
        raise ValueError(
            f"block_indices cannot be combined with {' or '.join(names)}, since the scores of selected keys "
            "know no positions. Hide keys by causal, window, kv_starts or an index of -1."
        )
