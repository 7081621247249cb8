"""The instructions of sm_80 (mma.sync, ldmatrix, cp.async), in one namespace with those of `mosaic/ptx`.

No helper here has a form for a newer chip. So what is tested on one GPU is what runs on all.
"""

# ruff: noqa: F401, F403
from jaxflash._kernels.ampere.ptx.bias_tiles import read_window
from jaxflash._kernels.ampere.ptx.cta import Cta, Name, barrier_scratch
from jaxflash._kernels.ampere.ptx.mma import matmul
from jaxflash._kernels.ampere.ptx.smem import Padded, padded_type, stage_of
from jaxflash._kernels.mosaic.ptx import *
