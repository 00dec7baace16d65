# Every target sets up what it needs in .venv. All it takes is Python 3.11 or later.

PYTHON ?= python3
WORKLOAD ?= spread
PEER ?= restate
BASE ?= HEAD
BIN := .venv/bin
UV := $(or $(shell command -v uv),$(BIN)/uv)
INSTALL := $(UV) pip install --quiet --python $(BIN)/python --editable .
MAKEFLAGS += --no-print-directory
# Tests start hundreds of processes. Without cached bytecode each would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint bench peer compare

demo: .venv/base.installed
	@$(BIN)/keylane demo

test: lint
	$(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder --durations 10

.PHONY: model test-model

model: .venv/model.installed
	$(BIN)/python examples/local_model.py

test-model: .venv/all.installed .venv/model.installed
	$(BIN)/pytest --capture=no --timeout=1200 tests/llm/real_model.py

.venv/model.installed: pyproject.toml | $(BIN)/python $(UV)
	$(INSTALL) --group model
	@touch $@

lint: .venv/all.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/all.installed
	@PYTHONPATH=tests $(BIN)/python -m benchmarks.run $(WORKLOAD) $(OPTIONS)

peer:
	@PYTHONPATH=$(CURDIR)/benchmarks $(PYTHON) benchmarks/peers/run.py $(PEER) $(WORKLOAD) $(OPTIONS)

compare: .venv/all.installed
	@PYTHONPATH=tests $(BIN)/python -m benchmarks.compare $(BASE) $(WORKLOAD) $(OPTIONS)

.PHONY: upgrade-test samples

upgrade-test: .venv/all.installed
	$(BIN)/pytest --capture=no --timeout=1200 tests/upgrade/rolling.py

samples: .venv/all.installed
	@PYTHONPATH=tests $(BIN)/python -m upgrade.write_samples

.PHONY: chaos

SEEDS ?= 1 2 3
chaos: .venv/all.installed
	@PYTHONPATH=tests $(BIN)/python -m chaos.run $(SEEDS)

BENCHMARKS := aggregator backlog durable failover floods floor llm pages scaling soak
.PHONY: $(BENCHMARKS)
$(BENCHMARKS): .venv/all.installed
	@PYTHONPATH=tests $(BIN)/python -m benchmarks.$@

.venv/base.installed: pyproject.toml | $(BIN)/python $(UV)
	$(INSTALL)
	@touch $@

.venv/all.installed: pyproject.toml | $(BIN)/python $(UV)
	$(INSTALL) --requirements pyproject.toml --all-extras
	@touch $@ .venv/base.installed

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"Keylane needs Python 3.11 or later. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv --without-pip .venv

# The machine's own pip saves the seconds that it takes to put one into .venv.
PIP_INSTALL_UV := install --quiet --disable-pip-version-check uv
$(BIN)/uv: | $(BIN)/python
	$(PYTHON) -m pip --python $(BIN)/python $(PIP_INSTALL_UV) 2>/dev/null || \
		{ $(BIN)/python -m ensurepip >/dev/null && $(BIN)/python -m pip $(PIP_INSTALL_UV); }
