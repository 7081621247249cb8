# Each target installs what it needs. `make PYTHON=/path/to/python3.12 ...` chooses the interpreter.
# `make test-gpu IN=/path/to/python` installs nothing, and tests that environment. So does `memcheck`.
PYTHON ?= $(shell for python in python3.12 python3.13 python3; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null && echo $$python && break; done)
WORKERS ?= 2
GPU_WORKERS ?= $(shell n=$$(nproc); echo $$((n < 16 ? n : 16)))
CUDA12_VENV ?= .venv-cuda12
BIN := .venv/bin
GPU_PYTHON = $(or $(IN),$(BIN)/python)
, := ,

# The files of tests that some versions cannot run.
NEED_CUDA_13 := compiled bridge/test_direct_offline.py
NEED_FLAX := transforms/test_flax.py transforms/test_checking_modes.py core/test_option_records.py integration
NEED_TORCH_2_11 := integration/test_docs.py bridge/adapters/test_sdpa.py bridge/adapters/test_sdpa_priority.py bridge/test_fp8.py
without = $(1:%=--ignore tests/%)

# Makes the environment $(1) anew, with the packages $(2) and what the tests need.
stack = $(BIN)/uv venv --quiet --clear --python $(BIN)/python $(1) && \
	$(BIN)/uv pip install --python $(1) --group test $(2)

# Without a GPU, JAX's CUDA plugin would print a traceback before it settles for the CPU.
ifeq ($(shell nvidia-smi -L 2>/dev/null | grep GPU),)
export JAX_PLATFORMS ?= cpu
endif

# Without cached bytecode, every process of the tests would spend 20 seconds importing JAX and PyTorch.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-integration test-vllm test-gpu memcheck test-checking test-newest test-bounds test-cuda12 lint install

demo: install
	$(BIN)/python -m examples.demo

test: install
	$(BIN)/python -m pytest -n $(WORKERS) -m "not slow"

# Examples, docs, the wheel, pretrained models, several processes, and the costly cases of the other folders.
test-integration: install
	$(BIN)/python -m pytest -n $(WORKERS) -m slow

test-checking: install
	$(BIN)/python -m pytest -n $(WORKERS) -m "not slow" --checking-modes

# Importing vLLM changes PyTorch's settings, so its tests have a process of their own.
test-vllm: install build/vllm/.installed
	PYTHONPATH=$(CURDIR)/build/vllm $(BIN)/python -m pytest tests/vllm -m "not exhaustive"

# The reference needs no tuning, and each worker has one core. The tests that take most of the GPU's memory get a
# process of their own, which ends before the others have grown.
test-gpu: export XLA_FLAGS := --xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false $(XLA_FLAGS)
test-gpu: export OMP_NUM_THREADS := 1
test-gpu: $(if $(IN),,install)
	$(GPU_PYTHON) -m pytest -q --gpu-suite -m gigabytes tests/kernels/*_large.py & \
	$(GPU_PYTHON) -m pytest -n $(GPU_WORKERS) --gpu-suite -m "not gigabytes"; \
	status=$$?; wait $$! && exit $$status

memcheck: $(if $(IN),,install)
	$(GPU_PYTHON) -m tests.memcheck $(GPU_WORKERS)

# What the README's install command resolves to today.
test-newest: $(BIN)/uv
	$(call stack,.venv-newest,--editable ".[cuda13$(,)torch$(,)flax]")
	.venv-newest/bin/python -m pytest -n $(WORKERS) -m newest

# The bounds in pyproject.toml that neither stack reaches, and the other releases that direct launch knows.
test-bounds: $(BIN)/uv
	$(call stack,.venv-bounds,--editable ".[torch]" "jax[cuda12]==0.11.2" torch==2.10.0 flax==0.12.10 setuptools==77.0.3)
	.venv-bounds/bin/python -m pytest -n $(WORKERS) -m newest $(call without,$(NEED_CUDA_13) $(NEED_TORCH_2_11))
	$(call stack,.venv-bounds,--editable ".[torch]" jax==0.12.2)
	.venv-bounds/bin/python -m pytest -n $(WORKERS) -m newest $(call without,$(NEED_CUDA_13) $(NEED_FLAX))
	for version in 0.12.0 0.12.0.1; do \
		$(call stack,.venv-bounds,--editable ".[torch]" "jax[cuda13]==$$version") && \
		.venv-bounds/bin/python -m pytest -n $(WORKERS) tests/bridge/test_driver.py tests/compiled/test_hopper_compiled.py || exit; \
	done

test-cuda12: $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(CUDA12_VENV)
	$(BIN)/uv pip install --python $(CUDA12_VENV) --group compile-cuda12 --editable ".[cuda12]"
	JAX_PLATFORMS=cpu $(CUDA12_VENV)/bin/python -m pytest -rfP --tb=short tests/cuda12.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: .venv/.installed

.venv/.installed: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --python .venv --group dev --editable .
	touch $@

build/vllm/.installed: pyproject.toml | $(BIN)/uv
	rm -rf $(@D)
	$(BIN)/uv pip install --quiet --python .venv --no-deps --target $(@D) --group vllm
	touch $@

$(BIN)/uv:
	$(or $(PYTHON),$(error Python 3.12 or later was not found. Name one with PYTHON=...)) -m venv .venv
	$(BIN)/python -m pip install --quiet uv==0.13.15
