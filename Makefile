PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml setup.py $(wildcard paddle_tp/kernels/cpu/*.[ch])

.PHONY: demo test lint bench

demo: $(VENV)/.installed-cpu
	$(BIN)/paddle-tp demo

test: lint
	$(BIN)/pytest

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.installed-bench $(VENV)-nlp/.installed
	$(BIN)/python scripts/benchmark.py --nlp-python $(VENV)-nlp/bin/python

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed-%: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[cpu,$*]"
	touch $@

# PaddleNLP pins an older NumPy, so it gets an environment of its own.
$(VENV)-nlp/.installed: $(BUILD_INPUTS)
	$(PYTHON) -m venv $(VENV)-nlp
	$(VENV)-nlp/bin/pip install --quiet --editable ".[cpu,nlp]" pytest
	touch $@
