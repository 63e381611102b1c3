PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet -c constraints.txt

.PHONY: demo test test-slow test-ecosystem test-null-cuda lint docs bench bench-host soak gpu gpu-packages

demo: $(VENV)/.with-examples
	$(BIN)/python examples/mnist.py

test: $(VENV)/.with-dev
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "not slow"

test-slow: $(VENV)/.with-dev
	$(BIN)/python -m pytest -n 2 --dist worksteal -m slow

docs: $(VENV)/.with-docs
	$(BIN)/zensical build --strict

lint: $(VENV)/.with-dev
	$(BIN)/ruff check src tests examples benchmarks
	$(BIN)/ruff format --check src tests examples benchmarks
	$(BIN)/mypy

bench: $(VENV)/.with-peers
	$(BIN)/python -m benchmarks $(ARGS)
	$(if $(ARGS),,$(MAKE) bench-host)

soak: $(VENV)/.with-dev
	$(BIN)/python -m benchmarks.soak $(ARGS)
	$(BIN)/python -m benchmarks.lost_ranks

# torchvision needs another torch, so these packages get an environment of their own.
ECOSYSTEM ?= .venv-ecosystem
test-ecosystem: $(ECOSYSTEM)/.ready
	TREADLE_TEST_ECOSYSTEM=1 $(ECOSYSTEM)/bin/python -m pytest -n 2 --dist worksteal tests/ecosystem

# That torch is a CUDA build. These run it over a runtime that launches no kernel, and need g++.
ON_NULL_CUDA := $(ECOSYSTEM)/bin/python -m tests.null_cuda.runtime
test-null-cuda: $(ECOSYSTEM)/.ready
	TREADLE_TEST_NULL_CUDA=1 $(ON_NULL_CUDA) -m pytest -n 2 --dist worksteal tests/null_cuda

bench-host: $(ECOSYSTEM)/.ready
	$(ON_NULL_CUDA) -m benchmarks.host_time

$(ECOSYSTEM)/.ready: pyproject.toml Makefile
	$(PYTHON) -m venv $(ECOSYSTEM)
	$(ECOSYSTEM)/bin/python -m pip install --quiet torch==2.14.1 torchvision==0.29.1
	$(ECOSYSTEM)/bin/python -m pip install --quiet --editable ".[ecosystem]"
	touch $@

# With the machine's own Python and torch, and whatever gpu-packages has brought along.
gpu:
	PYTHONPATH="$(CURDIR)/src:$(CURDIR)/.gpu-packages$${PYTHONPATH:+:$$PYTHONPATH}" \
		$(PYTHON) -m benchmarks.gpu $(ARGS)

# Run this where there is a network. Torch and NumPy stay the other machine's own.
GPU_PYTHON ?= 3.12
gpu-packages:
	$(PYTHON) -m pip install --quiet --upgrade --target .gpu-packages --only-binary :all: \
		--python-version $(GPU_PYTHON) --no-deps \
		pytest iniconfig packaging pluggy pygments pytest-timeout \
		absl-py filelock fsspec omegaconf pillow protobuf pyyaml tensorboard tqdm
	$(PYTHON) -m pip install --quiet --upgrade --target .gpu-packages --no-deps \
		antlr4-python3-runtime==4.9.3

# Torch goes in first, so that no other package chooses its version.
$(VENV)/.torch: constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) torch
	touch $@

$(VENV)/.with-%: pyproject.toml $(VENV)/.torch
	$(INSTALL) --editable ".[$*]"
	touch $@
