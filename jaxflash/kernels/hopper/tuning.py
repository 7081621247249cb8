"""Tile sizes and pipeline depths, by head dim. They are the only tuning in the Hopper kernels."""

import dataclasses
from typing import Any

from jaxflash.spec import Extras, Spec


@dataclasses.dataclass(frozen=True)
class QueryTiles:
    consumers: int
    keys: int
    q_slots: int
    k_slots: int
    v_slots: int
    held: int = 0


@dataclasses.dataclass(frozen=True)
class KeyTiles:
    consumers: int
    queries: int
    k_slots: int
    v_slots: int
    q_slots: int
    held_k: int = 0
    held_v: int = 0
    order: str = "SPleVdKvk"
    split: bool = False
    direct: bool = False


def is_short(spec: Spec, k: Any, extras: Extras) -> bool:
    keys = k.shape[1] / extras.sequences
    if spec.causal:
        keys /= 2
    right = 0 if spec.causal else spec.window_right
    if spec.window_left is not None and right is not None:
        keys = min(keys, spec.window_left + right)
    return keys < 1500


def forward_tiles(dim: int, v_dim: int, short: bool) -> QueryTiles:
    if max(dim, v_dim) <= 64:
        return QueryTiles(2, 128, 2, 4, 4) if short else QueryTiles(4, 64, 2, 4, 4)
    if max(dim, v_dim) <= 128:
        return QueryTiles(2, 128, 2, 3, 2)
    if dim <= 192 and v_dim <= 128:
        return QueryTiles(2, 128, 1, 2, 2)
    return QueryTiles(2, 64, 1, 3, 2)


def backward_tiles(dim: int, v_dim: int, short: bool) -> tuple[QueryTiles | None, KeyTiles]:
    if max(dim, v_dim) <= 64:
        if not short:
            return None, KeyTiles(2, 128, 2, 1, 2, order="SPe-dsVfqKvgok")
        return QueryTiles(3, 64, 1, 6, 6, 64), KeyTiles(2, 64, 1, 1, 6, 64, 64)
    if max(dim, v_dim) <= 128:
        if not short and dim > 64:
            return None, KeyTiles(2, 64, 2, 1, 2, order="SPle-dsVfqKvgok")
        return QueryTiles(2, 64, 1, 5, 5, 128), KeyTiles(2, 64, 2, 2, 3)
    if dim <= 192 and v_dim <= 128:
        return QueryTiles(2, 64, 1, 3, 3, 64), KeyTiles(2, 64, 1, 1, 4, 192, 128, split=True)
    return QueryTiles(2, 64, 1, 2, 1), KeyTiles(2, 64, 1, 1, 2, 128, 128, split=True)
