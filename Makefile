# Every target does its own set-up, in .venv and build/.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test test-install soak lint bench

demo: .venv/plain
	$(BIN)/otel-ml demo

test: .venv/dev
	$(BIN)/pytest -n 2 --dist loadfile -m "not frameworks and not install and not soak"

test-install: .venv/dev
	$(BIN)/pytest -m install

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
