PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test lint bench gpu

demo: $(VENV)/.installed-core
	$(BIN)/python examples/fashion_mnist.py

# One thread for each process: more than there are cores makes torch many times slower.
test: $(VENV)/.installed-test
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.installed-bench
	$(BIN)/python -m benchmarks $(ARGS)

# With the Python at hand, since a machine with a GPU has its own torch. It downloads nothing.
gpu:
	$(PYTHON) -m pytest -m hardware --continue-on-collection-errors
	$(PYTHON) -m benchmarks gpu

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e ".$(if $(filter-out core,$*),[$*])"
	touch $@
