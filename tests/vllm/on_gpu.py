"""Importing this readies vLLM's CUDA platform, worker and model runner to run without vLLM's binaries.

Their bookkeeping and sampling kernels are in Triton. The other layers take their forms in plain PyTorch.
"""

# ruff: noqa: E402

import functools
import importlib
import os
import sys
import types

import torch

os.environ.update(VLLM_USE_FLASHINFER_SAMPLER="0", VLLM_USE_DEEP_GEMM="0")
for name in ("_C_stable_libtorch", "_moe_C_stable_libtorch"):
    sys.modules[f"vllm.{name}"] = types.ModuleType(name)
for name in ("_vllm_fa2_C", "_vllm_fa3_C"):
    sys.modules[f"vllm.vllm_flash_attn.{name}"] = types.ModuleType(name)
torch.ops._C.silu_and_mul = torch.ops._C.gelu_tanh_and_mul = None  # Layers look up what they will not call.
for name in ("fp8", "block_fp8"):
    setattr(torch.ops._C, f"cutlass_scaled_mm_supports_{name}", lambda capability: False)

from vllm.config import CompilationMode, CUDAGraphMode
from vllm.config.kernel import IrOpPriorityConfig
from vllm.config.utils import is_runtime_default
from vllm.platforms.cuda import CudaPlatform
from vllm.utils import platform_utils


def configure(config):
    compilation = config.compilation_config
    compilation.custom_ops, compilation.mode = ["none"], CompilationMode.NONE
    if is_runtime_default(compilation.cudagraph_mode):
        compilation.cudagraph_mode = CUDAGraphMode.NONE
    config.cache_config.kv_cache_memory_bytes, config.cache_config.gpu_memory_utilization = 1 << 24, 0.02
    config.kernel_config.enable_jit_warmup = False


CudaPlatform.apply_config_platform_defaults = staticmethod(configure)
CudaPlatform.get_default_ir_op_priority = staticmethod(lambda _: IrOpPriorityConfig.with_default(["native"]))
platform_utils.is_uva_available = lambda: False  # The runner then copies the buffers that it would map.
# Only the warm-up asks for top-k, and its Triton kernel is slow to compile.
sampler = importlib.import_module("vllm.v1.sample.ops.topk_topp_sampler")
sampler.apply_top_k_top_p = sampler.apply_top_k_top_p_pytorch
# It warms up the kernels of other models and backends, and imports torchvision for them.
importlib.import_module("vllm.v1.worker.gpu_worker").kernel_warmup = lambda worker: None
if not hasattr(torch.accelerator, "empty_host_cache"):  # PyTorch 2.11 lacks it.
    torch.accelerator.empty_host_cache = lambda: None
# JAX has opened the GPU in this process, and its polling thread could break a capture in the default mode.
torch.cuda.graph = functools.partial(torch.cuda.graph, capture_error_mode="thread_local")
