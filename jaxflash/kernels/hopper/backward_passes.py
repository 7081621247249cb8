"""The two passes around the backward kernel. Both run at the speed of memory."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxflash import softmax
from jaxflash.kernels.hopper import ptx
from jaxflash.kernels.hopper.pipeline import COMPILER_PARAMS, divide
from jaxflash.sequences import Index, read_scale
from jaxflash.spec import Extras, Spec


def _over_tiles(name: str, body: Any, batch: int, rows: int, heads: int, outputs: Any) -> Any:
    """A kernel that calls `body(batch, token, count, head, *refs)` for every 64 rows of every head."""

    def kernel(*refs: Any) -> None:
        tile, head = divide(lax.axis_index("tile"), heads)
        entry, tile = divide(tile, pl.cdiv(rows, 64))
        body(entry, entry * rows + 64 * tile, rows - 64 * tile, head, *refs)

    grid = (batch * pl.cdiv(rows, 64) * heads,)
    return plgpu.kernel(kernel, out_type=outputs, grid=grid, grid_names=("tile",), kernel_name=name, compiler_params=COMPILER_PARAMS)


def prepare(q: jax.Array, out: jax.Array, lse: jax.Array, d_out: jax.Array, d_lse: jax.Array | None, first_ticket: int) -> tuple[jax.Array, ...]:
    """Returns what the backward kernel starts from.

    Those are: the statistics `[heads, 2, tokens]`, which hold the negatives of each row's shift and its
    `delta = dO·O - d_lse`; dQ's sum, zeroed and chunked; the ticket counter; and dO in the dtype of `q`.
    """
    batch, rows, heads, dim = q.shape
    tokens, narrow = batch * rows, d_out.dtype != q.dtype

    def body(_: Index, token: Index, count: Index, head: Index, inputs: Any, stats: Any, dq_sum: Any, counter: Any, *narrowed: Any) -> None:
        out, lse, d_out, d_lse = (None if x is None else x.at[:, head] for x in inputs)
        shift = softmax.backward_shift(ptx.load_column(lse, token, count))
        gradient = ptx.load_rows(d_out, token, count).astype(q.dtype)
        delta = (gradient.astype(jnp.float32) * ptx.load_rows(out, token, count).astype(jnp.float32)).sum(axis=1)
        if d_lse is not None:
            delta -= ptx.load_column(d_lse, token, count)
        ptx.store_column(stats.at[head, 0], token, count, -shift)
        ptx.store_column(stats.at[head, 1], token, count, -delta)
        ptx.zero_chunks(dq_sum.at[head], token, count)
        if narrow:
            ptx.store_rows(narrowed[0].at[:, head], token, count, gradient)

        @pl.when(lax.axis_index("tile") == 0)
        def _() -> None:
            counter[0] = jnp.int32(first_ticket)

    outputs = [
        jax.ShapeDtypeStruct((heads, 2, tokens), jnp.float32),
        jax.ShapeDtypeStruct((heads, pl.cdiv(dim, ptx.CHUNK), tokens, ptx.CHUNK), jnp.float32),
        jax.ShapeDtypeStruct((1,), jnp.int32),
        *[jax.ShapeDtypeStruct((tokens, *d_out.shape[2:]), q.dtype)] * narrow,
    ]
    inputs = jax.tree.map(lambda x: x.reshape(tokens, *x.shape[2:]), (out, lse, d_out, d_lse))
    stats, dq_sum, counter, *narrowed = _over_tiles("jaxflash_prepare", body, batch, rows, heads, outputs)(inputs)
    return stats, dq_sum, counter, narrowed[0].reshape(d_out.shape) if narrow else d_out


def finish(spec: Spec, q: jax.Array, extras: Extras, dq_sum: jax.Array) -> jax.Array:
    """Scales and rounds dQ's sum, and lays it out like `q`."""
    batch, rows, heads, dim = q.shape

    def body(entry: Index, token: Index, count: Index, head: Index, extras: Extras, dq_sum: Any, dq: Any) -> None:
        scale = 1.0 if spec.raw_dq else read_scale(spec, extras, entry)
        tile = ptx.load_chunks(dq_sum.at[head], token, count)[:, :dim]
        ptx.store_rows(dq.at[:, head], token, count, (tile * scale).astype(dq.dtype))

    output = jax.ShapeDtypeStruct((batch * rows, heads, dim), jnp.float32 if spec.raw_dq else q.dtype)
    return _over_tiles("jaxflash_finish", body, batch, rows, heads, output)(Extras(scale=extras.scale), dq_sum).reshape(q.shape)
