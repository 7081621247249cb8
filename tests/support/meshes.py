"""Meshes of CPU devices."""

import jax
import numpy as np
import pytest
from jax.sharding import Mesh


def cpu_mesh(sizes, modes):
    """`sizes` maps the name of each axis to its size, and `modes` has an `AxisType` for each."""
    try:
        devices = jax.devices("cpu")
    except RuntimeError:
        pytest.skip("JAX_PLATFORMS leaves the CPU out")
    shape = tuple(sizes.values())
    devices = np.reshape(devices[: np.prod(shape)][::-1], shape)  # Real meshes are not in the order of ids.
    return Mesh(devices, tuple(sizes), axis_types=modes)
