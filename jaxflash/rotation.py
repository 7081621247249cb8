"""The orthogonal matrix that spreads an outlier of q or k over all of its head's columns."""

import functools

import numpy as np


@functools.cache
def hadamard_matrix(dim: int) -> np.ndarray:
    """`[dim, dim]` in float32, with no entry above `sqrt(2 / dim)`. It depends on nothing but `dim`.

    No Hadamard matrix has an odd size, so the odd factor of `dim` takes Hartley's. Fixed random signs on the
    rows keep a constant vector from collecting in one column.
    """
    odd = dim // (dim & -dim) if dim else 0
    angles = 2 * np.pi * np.outer(np.arange(odd), np.arange(odd)) / max(odd, 1)
    matrix = np.cos(angles) + np.sin(angles)
    while len(matrix) < dim:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    signs = np.random.RandomState(0).choice([-1, 1], (dim, 1))  # NumPy never changes this stream.
    return (signs * matrix / np.sqrt(max(dim, 1))).astype(np.float32)
