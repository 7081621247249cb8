"""The orthogonal matrix that spreads an outlier of q or k over all of its head's columns."""

import math
from types import ModuleType
from typing import Any

import numpy as np


def hadamard_matrix(dim: int, xp: ModuleType = np, **where: Any) -> Any:
    """`[dim, dim]` in float32, with no entry above `sqrt(2 / dim)`. It depends on nothing but `dim`.

    No Hadamard matrix has an odd size, so the odd factor of `dim` takes Hartley's. Pseudo-random signs on
    the rows keep a constant vector from collecting in one column. `xp` is NumPy, or PyTorch with a `device`.
    """
    odd = dim // (dim & -dim) if dim else 1
    column = xp.arange(dim, **where)
    row = column[:, None]
    flips = (row // odd) & (column // odd)
    for shift in (8, 4, 2, 1):  # Leaves the parity in the last bit.
        flips = flips ^ (flips >> shift)
    flips = flips ^ (row * row * 1597 % 4093 // 2047)  # Small, since Inductor computes it in 32 bits.
    angles = xp.asarray(row * column % odd, dtype=xp.float32) * (2 * math.pi / odd)
    hartley = (xp.cos(angles) + xp.sin(angles)) / math.sqrt(max(dim, 1))
    return xp.where(flips % 2 == 0, hartley, -hartley)
