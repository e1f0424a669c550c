PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-slow lint docs

demo: $(VENV)/demo-installed
	$(BIN)/rfkernels demo

test: $(VENV)/dev-installed
	$(BIN)/pytest -q --numprocesses=auto --maxprocesses=4 -m 'not slow'

test-slow: $(VENV)/dev-installed
	$(BIN)/pytest -q --numprocesses=auto --maxprocesses=4 -m slow

lint: $(VENV)/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/docs-installed
	rm -rf build/site docs/generated
	$(BIN)/sphinx-build --quiet --fail-on-warning --conf-dir docs . build/site

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/demo-installed: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[plot]"
	touch $@

$(VENV)/dev-installed: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[plot,dask,tables,dev]"
	touch $@

$(VENV)/docs-installed: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[dask,torch,docs]"
	touch $@
