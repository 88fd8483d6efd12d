PYTHON ?= python3
# The release that the tests run on. Any from 2.11 will do: make setup TORCH=torch
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: setup demo test lint test-page test-oldest test-install

setup: .venv/.ready

demo: setup
	$(BIN)/hhrrs demo

test: .venv/.ready-dev
	$(BIN)/pytest

lint: .venv/.ready-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Needs `chromium` on the PATH, or CHROMIUM set to a browser.
test-page: .venv/.ready-dev
	$(BIN)/pytest -m browser

# The oldest transformers that we support, and checkpoints passed between it and the newest.
test-oldest: .venv-oldest/.ready
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 HHRRS_OTHER_PYTHON=$(abspath $(BIN)/python) .venv-oldest/bin/python -m pytest \
		tests/test_*.py tests/training

test-install: .venv/.ready-dev
	TORCH='$(TORCH)' $(BIN)/pytest -m install

# torch-scatter imports torch while it compiles, so it comes last and builds in this environment.
.venv/.ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install '$(TORCH)' setuptools wheel
	$(BIN)/pip install -e '.[serve]'
	CFLAGS=-g0 CXXFLAGS=-g0 $(BIN)/pip install --no-build-isolation torch-scatter \
		|| echo "torch-scatter did not compile; the graphs will use torch's own scatter."
	touch $@

.venv/.ready-dev: .venv/.ready
	$(BIN)/pip install -e '.[dev]'
	touch $@

# It sees the packages of .venv, and holds only those that must differ.
.venv-oldest/.ready: .venv/.ready-dev
	$(PYTHON) -m venv .venv-oldest
	$(BIN)/python -c "import site; print(f'import site; site.addsitedir({site.getsitepackages()[0]!r})')" \
		> "$$(.venv-oldest/bin/python -c 'import site; print(site.getsitepackages()[0])')/newest.pth"
	.venv-oldest/bin/python -m pip install -e . 'transformers==5.17.*'
	touch $@
