PYTHON ?= python3
BIN := .venv/bin
OFFLINE := WANDB_MODE=offline WANDB_ERROR_REPORTING=false

.PHONY: demo test lint docs

demo: .venv/installed-demo
	$(BIN)/lightning-ctc demo

test: .venv/installed-test
	$(OFFLINE) $(BIN)/pytest -q -n 2 --dist loadfile

lint: .venv/installed-lint .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# On the PATH, ruff lays out the API reference's signatures.
docs: .venv/installed-docs
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/mkdocs build --strict

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e ".[$*]"
	touch $@
