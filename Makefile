# Each target makes the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
# `make test EXTRAS=test-all` adds the frameworks, Dask and Playwright.
EXTRAS ?= test
BIN := $(VENV)/bin

.PHONY: demo demo-model test lint bench

demo: $(VENV)/.has-test
	@$(BIN)/python -m examples.league.demo

# `make demo-model ARGS="--case where-102 --trials 3"` runs fewer cases, or more trials.
demo-model: $(VENV)/.has-model
	@$(BIN)/python -m examples.support.demo $(ARGS)

test: $(VENV)/.has-$(EXTRAS)
	$(BIN)/python -m pytest -n auto --dist loadfile

# mypy reads the adapters against the frameworks' own types.
lint: $(VENV)/.has-test-all $(VENV)/.has-lint
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# An environment of its own: the peers are pytest plugins, and hook any framework that they find.
bench:
	$(MAKE) VENV=.venv-bench .venv-bench/.has-bench
	.venv-bench/bin/python -m benchmarks

$(VENV)/.has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[$*]"
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv $(VENV)
