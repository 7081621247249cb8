"""Chooses between the two main loops of a gathering forward, and launches it."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxflash._core.options import traits
from jaxflash._kernels.hopper import tuning
from jaxflash._kernels.hopper.wide.gather import Gathering
from jaxflash._kernels.mosaic.forward_results import result_types
from jaxflash._kernels.mosaic.split_kv.packed_gqa import GroupScheduler, partial_types


def launch_forward(
    kernels: tuple[type[Gathering], type[Gathering]],
    scheduler: GroupScheduler,
    rows: int | None,
    reads: dict[str, Any],
    partial_rows: int,
    counter: jax.Array | None = None,
) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The results, `[tokens * heads, ...]`, and the splits'.

    Args:
        kernels: the ordinary one, and the transposed one.
        rows: the most that a tile has, if that may choose between them.
        reads: q, k, v and the scheduler's table, by their fields.
    """
    spec, extras, (q, k, v) = scheduler.spec, scheduler.extras, (reads[f"{x}_gmem"] for x in "qkv")
    dtype = q.dtype if q.dtype.itemsize == 2 else jnp.bfloat16
    keys, values = (jax.ShapeDtypeStruct(x, dtype) for x in (k.shape, (spec.v_dim(v),)))
    kernel, table = kernels[0], tuning.GATHERING_FORWARD
    if rows is not None and rows <= 32 and q.dtype == dtype and traits(spec, extras).is_elementwise:
        kernel, table = kernels[1], tuning.TRANSPOSED_FORWARD[16 if rows <= 16 else 32]
    sizes: Any = kernel.choose(table, spec, keys, values, extras)
    if k.dtype != dtype:
        sizes = dataclasses.replace(sizes, registers=tuning.WIDENING_REGISTERS)
    writes = result_types(spec, extras, (math.prod(q.shape[:3]),), values.shape[-1])
    written = kernel.launch(
        *(scheduler, sizes, reads | {"v_gmem": k} if spec.latent else reads),
        writes | partial_types(partial_rows, values.shape[-1]),
        pipelines=kernel.pipelines(sizes, keys, values),
        counter=counter,
    )
    return written[: len(writes)], written[len(writes) :]
