"""Inline PTX that no generation of GPU owns, sorted by instruction family.

Each helper has a twin in plain Pallas, which states its meaning and takes its place in the Mosaic
interpreter. A tile is a `[64, n]` array in the registers of one warpgroup, laid out as an MMA accumulator.
A column is a `[64]` array, with one value for each of those rows.

Most run from sm_80 on. `stmatrix`, `red.v4` and the proxy fence need sm_90, and `widening.py` sm_89.
"""

# ruff: noqa: F401
from jaxflash._kernels.mosaic.ptx.centres import load_spread, store_spread, subtract_vector, sum_spread
from jaxflash._kernels.mosaic.ptx.cp_async import (
    gather_entries,
    gather_rows,
    hide_absent,
    note_present,
    own_row,
    prefetch_named,
    store_entries,
)
from jaxflash._kernels.mosaic.ptx.dynamic_ref import Argument, Ref, Strided
from jaxflash._kernels.mosaic.ptx.elementwise import add_at, no_sums, read_at, run_node, send_sums
from jaxflash._kernels.mosaic.ptx.fragments import (
    any_but_one,
    column_index,
    hide_outside,
    laid_out,
    rescale_and_add,
    rescaled,
    row_index,
    row_max,
    settle,
    thread_sums,
    zeros,
)
from jaxflash._kernels.mosaic.ptx.gmem import (
    Place,
    add_chunks,
    chunked,
    columns_of,
    from_place,
    load_chunks,
    load_column,
    load_rows,
    scatter_add,
    store_column,
    store_rows,
    zero_chunks,
)
from jaxflash._kernels.mosaic.ptx.inline import interpreted, is_interpreted
from jaxflash._kernels.mosaic.ptx.origins import any_large, any_origin, from_column_origins, from_row_origins
from jaxflash._kernels.mosaic.ptx.smem import (
    Matrix,
    commit_writes,
    hand_over,
    hand_over_column,
    panel,
    read_across,
    receive,
    receive_column,
)
from jaxflash._kernels.mosaic.ptx.transposed import hand_over_row, over_rows, store_transposed
from jaxflash._kernels.mosaic.ptx.warp import (
    any_above,
    ballot,
    bits_at,
    claim,
    first_warp,
    gather_column,
    lanes,
    last_at_most,
    last_warps,
    least_of_lanes,
    look_up,
    over_lanes,
    own_lane,
    prefetch_ends,
    range_of_flags,
    running_sum,
    store_record,
    store_value,
    threads,
    uniform,
)
from jaxflash._kernels.mosaic.ptx.widening import load_named, store_widened, widen
