PYTHON ?= python3.11
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: setup train test test-long test-exhaustive lint docs pins

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

train: setup
	$(BIN)/torchrun launch/train.py +stage=hd4 $(ARGS)

test: setup
	$(BIN)/python -m pytest --tier short $(ARGS)

test-long: setup
	$(BIN)/python -m pytest --tier long $(ARGS)

test-exhaustive: setup
	$(BIN)/python -m pytest --tier exhaustive $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: setup
	$(BIN)/python scripts/key_reference.py > docs/keys.md

# Keeps the hand-set pins at the top of constraints.txt, and rewrites the rest from the environment.
pins:
	sed '/^# Written by/q' constraints.txt > constraints.new
	$(BIN)/python -m pip freeze --exclude-editable | grep -viE '^(torch|megatron.core|triton|nvidia-.*|cuda-.*)==' >> constraints.new
	mv constraints.new constraints.txt
