PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: install run lint test

install: .venv/test-tools

run: .venv/product
	$(BIN)/breakeven demo -f manifests/examples/demo.yaml

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest

.venv/product: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Breakeven needs Python 3.11 or later: set PYTHON=/path/to/python")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(PIP) --editable '.[engine]'
	touch $@

.venv/test-tools: .venv/product
	$(PIP) --editable '.[engine,test]'
	touch $@
