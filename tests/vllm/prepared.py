"""Importing this readies vLLM to run in this process and without its binaries, or skips the test's module."""

import importlib
import importlib.util
import os

import pytest

from tests.support.tensors import DEVICE

if importlib.util.find_spec("vllm") is None:
    pytest.skip("needs vLLM, which `make test-vllm` installs", allow_module_level=True)

os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", TVM_FFI_DISABLE_TORCH_C_DLPACK="1")
os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
# Nothing is to leave this machine.
os.environ.update(VLLM_NO_USAGE_STATS="1", HF_HUB_OFFLINE="1", VLLM_HOST_IP="127.0.0.1")
os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")

ON_GPU = DEVICE == "cuda"
importlib.import_module("tests.vllm.on_gpu" if ON_GPU else "tests.vllm.on_cpu")
importlib.import_module("vllm.plugins").load_general_plugins()
