# Every target does its own set-up, in .venv and build/.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

# tests/support/suites.py says which tests each suite has. `WORKERS=0` runs them in one process.
WORKERS ?= 2
PYTEST = $(BIN)/pytest -n $(WORKERS) --dist loadfile

.PHONY: demo test test-long test-ray test-browser test-servers test-install soak lint bench

demo: .venv/plain
	$(BIN)/otel-ml demo

test: .venv/dev
	$(PYTEST) -m "quick and not soak"

test-long test-ray test-browser test-servers: test-%: .venv/dev
	$(PYTEST) -m "$* and not soak"

test-servers soak: collector kubernetes promtool seaweedfs

test-install: .venv/dev
	$(BIN)/pytest -m "install and not soak"

soak: .venv/dev
	$(BIN)/pytest -m soak --timeout 3600

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# `make bench ONLY="reporting long_run"` runs some of the files in benchmarks/.
bench: .venv/dev build/peers/ready
	$(BIN)/python -m benchmarks $(ONLY)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/plain: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable ".[ui]"
	touch $@

.venv/dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[dev]"
	touch $@ .venv/plain

# The peers have an environment of their own, so that their pins do not become ours.
build/peers/ready:
	$(PYTHON) -m venv build/peers
	build/peers/bin/python -m pip install --quiet trackio==0.47.* wandb==0.32.* mlflow==3.18.* numpy psutil
	touch $@

include $(wildcard make/*.mk)
