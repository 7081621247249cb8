"""The instructions of sm_90a (wgmma, TMA, mbarrier), in one namespace with those of `mosaic/ptx`."""

# ruff: noqa: F401, F403
from jaxflash._kernels.hopper.ptx.addends import ADDEND_WORDS, commit_lanes, load_addend, store_addend
from jaxflash._kernels.hopper.ptx.bias_tiles import Window
from jaxflash._kernels.hopper.ptx.bulk import restore_stage, save_stage
from jaxflash._kernels.hopper.ptx.counters import await_count, count_up
from jaxflash._kernels.hopper.ptx.eight_rows import Landing, load_eight, store_eight, zero_eight
from jaxflash._kernels.hopper.ptx.fp8 import to_fp8, transpose
from jaxflash._kernels.hopper.ptx.mbarrier import Barrier, PingPong, barrier_scratch, init_barriers
from jaxflash._kernels.hopper.ptx.tma import Extent, Present, fetch_rows, fetch_vector, prefetch_rows
from jaxflash._kernels.hopper.ptx.tma_sums import add_panel
from jaxflash._kernels.hopper.ptx.wgmma import Pending, matmul, wait_for_matmuls
from jaxflash._kernels.mosaic.ptx import *
