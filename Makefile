PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet -c constraints.txt

.PHONY: demo test lint bench soak

demo: $(VENV)/.with-examples
	$(BIN)/python examples/mnist.py

test: $(VENV)/.with-dev
	$(BIN)/python -m pytest -n 2 --dist worksteal

lint: $(VENV)/.with-dev
	$(BIN)/ruff check src tests examples benchmarks
	$(BIN)/ruff format --check src tests examples benchmarks
	$(BIN)/mypy

bench: $(VENV)/.with-peers
	$(BIN)/python -m benchmarks $(ARGS)

soak: $(VENV)/.with-examples
	$(BIN)/python -m benchmarks.soak $(ARGS)

# Torch goes in first, so that no other package chooses its version.
$(VENV)/.torch: constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) torch
	touch $@

$(VENV)/.with-%: pyproject.toml $(VENV)/.torch
	$(INSTALL) --editable ".[$*]"
	touch $@
