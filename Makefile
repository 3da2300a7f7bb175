PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

# What an editable install compiles or copies.
BUILD_INPUTS := pyproject.toml constraints.txt CMakeLists.txt \
	$(shell find backend model_repository npu_runtime/platforms/cpu/csrc -type f -not -name '*.pyc')

.PHONY: install demo lint test test-full

install: $(INSTALLED)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(INSTALLED): $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable '.[server,dev]'
	touch $@

demo: install
	$(BIN)/python -m client_examples.demo

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

test: install
	$(BIN)/pytest

# Also needs cmake, qemu-user and g++-aarch64-linux-gnu.
test-full: install
	$(BIN)/pytest -m 'full or not full'
