"""Tile sizes and pipeline depths, by head dim. They are the only tuning in the Hopper kernels."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class ForwardTiles:
    consumers: int
    keys: int
    q_slots: int
    k_slots: int
    v_slots: int
    turns: bool = True
    guard: str = "sum"
    pack: bool = True
    dynamic: bool = False


@dataclasses.dataclass(frozen=True)
class BackwardTiles:
    queries: int
    k_slots: int
    v_slots: int
    q_slots: int
    held: str = ""
    turns: str = "a"
    dq_first: bool = False
    early_dv: bool = False
    lean: bool = False
    split: bool = False
    dynamic: bool = False


def forward_tiles(dim: int, v_dim: int) -> ForwardTiles:
    if max(dim, v_dim) <= 64:
        return ForwardTiles(3, 128, 2, 4, 4)
    if max(dim, v_dim) <= 128:
        return ForwardTiles(2, 128, 2, 3, 2)
    if dim <= 192 and v_dim <= 128:
        return ForwardTiles(2, 128, 1, 2, 2)
    return ForwardTiles(2, 80, 1, 2, 2)


def backward_tiles(dim: int, v_dim: int) -> BackwardTiles:
    if max(dim, v_dim) <= 64:
        return BackwardTiles(128, 2, 2, 2)
    if max(dim, v_dim) <= 128:
        return BackwardTiles(64, 2, 1, 2)
    if dim <= 192 and v_dim <= 128:
        return BackwardTiles(64, 1, 1, 2, lean=True, early_dv=True)
    return BackwardTiles(64, 1, 1, 2, split=True)
