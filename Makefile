# Each target installs what it needs. `make PYTHON=/path/to/python3.12 ...` chooses the interpreter.
PYTHON ?= $(shell for python in python3.12 python3.13 python3; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null && echo $$python && break; done)
WORKERS ?= 2
CUDA12_VENV ?= .venv-cuda12
BIN := .venv/bin

# Without a GPU, JAX's CUDA plugin would print a traceback before it settles for the CPU.
ifeq ($(shell nvidia-smi -L 2>/dev/null | grep GPU),)
export JAX_PLATFORMS ?= cpu
endif

# Without cached bytecode, every process of the tests would spend 20 seconds importing JAX and PyTorch.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-newest test-cuda12 lint install

demo: install
	$(BIN)/python -m examples.demo

test: install
	$(BIN)/python -m pytest -n $(WORKERS)

test-slow: install
	$(BIN)/python -m pytest -n $(WORKERS) --slow -m slow

test-newest: $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .venv-newest
	$(BIN)/uv pip install --python .venv-newest --upgrade --group newest
	.venv-newest/bin/python -m pytest -n $(WORKERS) --slow -m newest --ignore tests/test_flax.py --ignore tests/test_examples.py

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

$(BIN)/uv:
	$(or $(PYTHON),$(error Python 3.12 or later was not found. Name one with PYTHON=...)) -m venv .venv
	$(BIN)/python -m pip install --quiet uv==0.13.15
