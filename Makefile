PYTHON ?= python3
VENV ?= .venv
WORKERS ?= 2
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt
BUILD_INPUTS := pyproject.toml setup.py constraints.txt $(shell find csrc -type f)
CXX_SOURCES = $(shell find csrc tests -name '*.cpp' -o -name '*.h')

.PHONY: demo test test-slow lint format clean

demo: $(VENV)/.installed
	@echo "Training a small model with and without offload, to compare memory and time. This takes about a minute."
	$(BIN)/offload demo

test: $(VENV)/.installed-dev
	@echo "Running the tests on $(WORKERS) workers. All of them take about 8 minutes on two cores."
	$(BIN)/pytest --numprocesses $(WORKERS) -m "not slow" $(ARGS)

test-slow: $(VENV)/.installed-dev
	@echo "Running the slow tests, and then the docs' long commands. This takes longer than make test."
	$(BIN)/pytest --numprocesses $(WORKERS) -m slow
	$(BIN)/pytest --numprocesses $(WORKERS) tests/docs/long_commands.py

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)

format: $(VENV)/.installed-dev
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CXX_SOURCES)

clean:
	rm -rf $(VENV) build dist *.egg-info offload/*.so

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(BUILD_INPUTS) | $(BIN)/pip
	@echo "Installing torch into $(VENV) and building the extension. The first time takes a few minutes."
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.installed-dev: $(BUILD_INPUTS) | $(BIN)/pip
	@echo "Installing torch and the test tools into $(VENV), and building the extension. The first time takes a few minutes."
	$(INSTALL) --editable '.[dev]'
	@touch $(VENV)/.installed $@
