"""The kernels for any NVIDIA GPU from Ampere on, through Triton, and for the CPU, interpreted."""

from jaxflash.kernels.portable.backward_pass import backward
from jaxflash.kernels.portable.forward_pass import forward
from jaxflash.kernels.portable.target import missing_lowering

__all__ = ["backward", "forward", "missing_lowering"]
