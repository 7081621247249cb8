"""The steps of the backward that treat each row by itself. They run at the speed of memory."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxflash import softmax
from jaxflash.indices import Index, divide
from jaxflash.kernels.hopper import ptx
from jaxflash.kernels.hopper.kernel import COMPILER_PARAMS
from jaxflash.sequences import read_scale
from jaxflash.spec import Extras, Spec

SHIFT, DELTA = 0, 1  # A query's `row_terms`.


class Saved(NamedTuple):
    """The forward's results and their gradients, with the batch and the rows merged into one axis."""

    out: Any
    lse: Any
    d_out: Any
    d_lse: Any


def _over_tiles(name: str, body: Any, batch: int, rows: int, heads: int, outputs: Any) -> Any:
    """A kernel that calls `body(batch, token, count, head, *refs)` for every 64 rows of every head."""

    def kernel(*refs: Any) -> None:
        tile, head = divide(lax.axis_index("tile"), heads)
        entry, tile = divide(tile, pl.cdiv(rows, 64))
        body(entry, entry * rows + 64 * tile, rows - 64 * tile, head, *refs)

    grid = (batch * pl.cdiv(rows, 64) * heads,)
    return plgpu.kernel(
        kernel,
        out_type=outputs,
        grid=grid,
        grid_names=("tile",),
        kernel_name=name,
        compiler_params=COMPILER_PARAMS,
    )


def row_terms(
    base: softmax.Base, saved: Saved, head: Index, token: Index, count: Index, dtype: Any, terms: Any
) -> tuple[jax.Array, jax.Array]:
    """The two numbers that the backward adds to a row's scores and to its `dO·V`, for 64 rows of a head.

    They are the row's `backward_shift` and `d_lse - dO·O`, and are also stored in `terms`,
    which is `[heads, 2, tokens]`. dO is rounded to `dtype` as for the matmul, or the two would not cancel.
    """
    out, lse, d_out, d_lse = (None if x is None else x.at[:, head] for x in saved)
    shift = base.backward_shift(
        jnp.where(ptx.row_index() < count, ptx.load_column(lse, token, count), -jnp.inf)
    )
    gradient, result = (ptx.load_rows(x, token, count) for x in (d_out, out))
    delta = (gradient.astype(dtype).astype(jnp.float32) * result.astype(jnp.float32)).sum(axis=1)
    if d_lse is not None:
        delta -= ptx.load_column(d_lse, token, count)
    delta = jnp.where(shift == -jnp.inf, 0.0, -delta)  # An lse of -inf may well have a gradient of NaN.
    ptx.store_column(terms.at[head, SHIFT], token, count, shift)
    ptx.store_column(terms.at[head, DELTA], token, count, delta)
    return shift, delta


def prepare(base: softmax.Base, q: jax.Array, saved: Saved) -> tuple[jax.Array, jax.Array]:
    """The `row_terms` of every row, and dQ's sum, chunked and zeroed."""
    batch, rows, heads, dim = q.shape

    def body(
        _: Index, token: Index, count: Index, head: Index, saved: Saved, terms: Any, dq_sum: Any
    ) -> None:
        row_terms(base, saved, head, token, count, q.dtype, terms)
        ptx.zero_chunks(dq_sum.at[head], token, count)

    outputs = [
        jax.ShapeDtypeStruct((heads, 2, batch * rows), jnp.float32),
        jax.ShapeDtypeStruct((heads, pl.cdiv(dim, ptx.CHUNK), batch * rows, ptx.CHUNK), jnp.float32),
    ]
    return _over_tiles("jaxflash_prepare", body, batch, rows, heads, outputs)(saved)


def rounded(x: jax.Array, like: jax.Array) -> jax.Array:
    """An array in the dtype of `like`. An fp32 one with more heads has each run of them summed first."""
    if x.dtype == like.dtype:
        return x
    assert x.dtype == jnp.float32
    (batch, rows, parts, dim), heads = x.shape, like.shape[2]

    def body(_: Index, token: Index, count: Index, head: Index, wide: Any, narrow: Any) -> None:
        def add(part: Index, total: jax.Array) -> jax.Array:
            return total + ptx.load_rows(wide.at[:, head * (parts // heads) + part], token, count)

        total = lax.fori_loop(0, parts // heads, add, ptx.zeros(64, dim))
        ptx.store_rows(narrow.at[:, head], token, count, total.astype(narrow.dtype))

    output = jax.ShapeDtypeStruct((batch * rows, heads, dim), like.dtype)
    kernel = _over_tiles("jaxflash_round", body, batch, rows, heads, output)
    return kernel(x.reshape(-1, parts, dim)).reshape(batch, rows, heads, dim)


def finish(spec: Spec, q: jax.Array, extras: Extras, dq_sum: jax.Array) -> jax.Array:
    """Scales and rounds dQ's sum, and lays it out like `q`."""
    batch, rows, heads, dim = q.shape

    def body(
        entry: Index, token: Index, count: Index, head: Index, extras: Extras, dq_sum: Any, dq: Any
    ) -> None:
        scale = 1.0 if spec.raw_dq else read_scale(spec, extras, entry)
        tile = ptx.load_chunks(dq_sum.at[head], token, count)[:, :dim]
        ptx.store_rows(dq.at[:, head], token, count, (tile * scale).astype(dq.dtype))

    output = jax.ShapeDtypeStruct((batch * rows, heads, dim), jnp.float32 if spec.raw_dq else q.dtype)
    return _over_tiles("jaxflash_finish", body, batch, rows, heads, output)(
        Extras(scale=extras.scale), dq_sum
    ).reshape(q.shape)
