"""The thresholds and shapes that every Mosaic kernel set shares."""

import math
from typing import NamedTuple

from jaxflash._base.dynamic_size import capped

BIAS_WAVES = 4  # Of cells, below which their sums are split.
BIAS_SHARERS = 4  # So many tiles that read the same part of a bias start together. A power of two.
LEAST_WAVES = 1.8  # Of key tiles, below which a GQA group is split. A causal tile costs up to twice the mean.
QUERY_SPLITS = 2, 3, 4, 6, 8, 16  # Of a tile of keys, in a last wave that leaves SMs idle.
LEAST_SPLIT_QUERIES = 1024  # If tiles differ in cost. Fewer hardly repay the launches that sum them.
COMBINE_CTAS = 4  # On each SM.


class SplitCosts(NamedTuple):
    """In units of 50 ns. `least_gain` says that splits must save one part in so many of the call."""

    step: int = 40
    tile: int = 100  # Its first loads and its epilogue.
    part: int = 1  # To sum one split's dK and dV.
    launch: int = 50
    least_gain: int = 70


SPLIT_COSTS = SplitCosts()


class PatchShape(NamedTuple):
    """A CTA of the combine kernel takes 64 rows of so many columns, and loads so many splits at once."""

    width: int
    splits: int


def patch_shapes(v_dim: int, most_splits: int) -> list[PatchShape]:
    """A sequence is combined in the first of these that takes all its splits at once, or else in the last."""
    shapes = [(64, 4), (32, 8), (16, 12)] if v_dim > 256 else [(16, capped(most_splits, 8))]
    return [PatchShape(math.gcd(v_dim, width), splits) for width, splits in shapes]
