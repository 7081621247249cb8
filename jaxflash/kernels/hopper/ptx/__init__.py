"""The Hopper instructions that Pallas does not expose, or not as freely as attention needs them.

All inline PTX is in this package. Each helper has a twin in plain Pallas, which states its meaning and
takes its place in the Mosaic interpreter. A tile is an array of 64 rows held by one warpgroup in the
layout of a wgmma accumulator; a column is an array with one value for each of those rows.
"""

from jaxflash.kernels.hopper.ptx.elements import OPERATIONS, add_at, no_sums, read_at, run_node, send_sums
from jaxflash.kernels.hopper.ptx.fp8 import to_fp8, transpose
from jaxflash.kernels.hopper.ptx.gather import (
    gather_entries,
    gather_rows,
    hide_absent,
    note_present,
    own_row,
    store_entries,
    widen,
)
from jaxflash.kernels.hopper.ptx.inline import interpreted, is_interpreted
from jaxflash.kernels.hopper.ptx.lanes import (
    ballot,
    gather_column,
    lanes,
    last_at_most,
    least_of_lanes,
    look_up,
    over_lanes,
    own_lane,
    range_of_flags,
    running_sum,
    store_record,
    store_value,
    threads,
)
from jaxflash.kernels.hopper.ptx.matmul import Pending, matmul
from jaxflash.kernels.hopper.ptx.memory import (
    add_chunks,
    chunked,
    load_chunks,
    load_column,
    load_rows,
    store_column,
    store_rows,
    zero_chunks,
)
from jaxflash.kernels.hopper.ptx.origins import any_origin, from_column_origins, from_row_origins
from jaxflash.kernels.hopper.ptx.registers import (
    any_but_one,
    column_index,
    hide_outside,
    row_index,
    row_max,
    settle,
    shrink_and_add,
    zeros,
)
from jaxflash.kernels.hopper.ptx.shared import Matrix, commit_writes, hand_over, panel, read_across, receive
from jaxflash.kernels.hopper.ptx.strided import Argument, Strided
from jaxflash.kernels.hopper.ptx.sync import (
    Barrier,
    Turns,
    any_above,
    barrier_scratch,
    claim,
    first_warp,
    init_barriers,
    uniform,
)
from jaxflash.kernels.hopper.ptx.transfer import Place, fetch_rows, fetch_vector, from_place, prefetch_rows
from jaxflash.kernels.hopper.ptx.windows import Window

__all__ = [
    "OPERATIONS",
    "Argument",
    "Barrier",
    "Matrix",
    "Pending",
    "Place",
    "Strided",
    "Turns",
    "Window",
    "add_at",
    "add_chunks",
    "any_above",
    "any_but_one",
    "any_origin",
    "ballot",
    "barrier_scratch",
    "chunked",
    "claim",
    "column_index",
    "commit_writes",
    "fetch_rows",
    "fetch_vector",
    "first_warp",
    "from_column_origins",
    "from_place",
    "from_row_origins",
    "gather_column",
    "gather_entries",
    "gather_rows",
    "hand_over",
    "hide_absent",
    "hide_outside",
    "init_barriers",
    "interpreted",
    "is_interpreted",
    "lanes",
    "last_at_most",
    "least_of_lanes",
    "load_chunks",
    "load_column",
    "load_rows",
    "look_up",
    "matmul",
    "no_sums",
    "note_present",
    "over_lanes",
    "own_lane",
    "own_row",
    "panel",
    "prefetch_rows",
    "range_of_flags",
    "read_across",
    "read_at",
    "receive",
    "row_index",
    "row_max",
    "run_node",
    "running_sum",
    "send_sums",
    "settle",
    "shrink_and_add",
    "store_column",
    "store_entries",
    "store_record",
    "store_rows",
    "store_value",
    "threads",
    "to_fp8",
    "transpose",
    "uniform",
    "widen",
    "zero_chunks",
    "zeros",
]
