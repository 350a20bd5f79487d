PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml setup.py $(wildcard paddle_tp/kernels/cpu/*.[ch])

.PHONY: demo test test-large test-quick test-oldest-triton test-integrations lint docs bench

demo: $(VENV)/.installed-cpu
	$(BIN)/paddle-tp demo

# Two workers. All tests of one layout go to the same worker, and share one launch of ranks.
PYTEST := $(BIN)/pytest -q -n 2 --dist loadgroup --no-loadscope-reorder

test: lint
	$(PYTEST) -m "not large"

# Long sweeps, and the layouts of four ranks or more, whose launches take minutes on two cores.
test-large: $(VENV)/.installed-dev
	$(PYTEST) -m large

test-quick: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(PYTEST) --on 1 --on 2 -m "not slow" -k "not cuda" \
		tests/test_released_api.py tests/comm tests/head tests/ops tests/nn tests/compat tests/fuse

# The CUDA kernels under the oldest Triton that the package allows. `make test` has the newest.
test-oldest-triton: $(VENV)/.installed-dev $(VENV)/oldest-triton/triton
	PYTHONPATH=$(abspath $(VENV))/oldest-triton $(BIN)/pytest -q tests/kernels/test_cuda_standalone.py

$(VENV)/oldest-triton/triton: | $(BIN)/python
	$(BIN)/pip install --quiet --no-deps --target $(VENV)/oldest-triton "triton==3.6.*"

# Against the real PaddleNLP and PaddleFormers. Downloads SmolLM2 (270 MB) once.
test-integrations: $(VENV)-nlp/.installed $(VENV)-formers/.installed
	$(VENV)-nlp/bin/pytest tests/integrations/nlp
	$(VENV)-formers/bin/pytest tests/integrations/formers

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The manual and the API reference, in build/site. A warning is an error.
docs: $(VENV)/.installed-docs
	$(BIN)/mkdocs build --strict

bench: $(VENV)/.installed-bench $(VENV)-nlp/.installed
	$(BIN)/python scripts/benchmark.py --nlp-python $(VENV)-nlp/bin/python

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed-%: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[cpu,$*]"
	touch $@

# PaddleNLP pins an older NumPy, so it gets an environment of its own.
$(VENV)-nlp/.installed: $(BUILD_INPUTS) tests/integrations/nlp/requirements.txt
	$(PYTHON) -m venv $(VENV)-nlp
	$(VENV)-nlp/bin/pip install --quiet --editable ".[nlp]" -r tests/integrations/nlp/requirements.txt
	touch $@

$(VENV)-formers/.installed: $(BUILD_INPUTS) tests/integrations/formers/requirements.txt
	$(PYTHON) -m venv $(VENV)-formers
	$(VENV)-formers/bin/pip install --quiet --editable . -r tests/integrations/formers/requirements.txt
	touch $@
