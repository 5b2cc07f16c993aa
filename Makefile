PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test benchmark

demo: $(VENV)/examples-installed
	$(BIN)/python examples/train.py

test: $(VENV)/all-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python -m pytest -n 2 --dist loadfile

benchmark: $(VENV)/all-installed
	$(BIN)/python tools/benchmark.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q 'pip>=25.1'

$(VENV)/examples-installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[examples]'
	touch $@

# The tests also run the older tokenizers, from a folder of its own.
$(VENV)/all-installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[all]' --group dev
	$(BIN)/python -m pip install -q --upgrade --no-deps --target $(VENV)/old-tokenizers 'tokenizers<0.24'
	touch $@
