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
	$(BIN)/pytest -n 4 --dist loadfile --no-loadscope-reorder --durations 10 -m "not outage"

.PHONY: test-outages

test-outages: .venv/all.installed
	$(BIN)/pytest -n 2 --dist loadfile -m outage

.PHONY: test-properties

SEED ?= $(shell date +%s)
test-properties: .venv/all.installed
	@seed=$(SEED); echo "To repeat this: make test-properties SEED=$$seed"; HYPOTHESIS_PROFILE=fresh \
		$(BIN)/pytest -n 2 -m hypothesis --hypothesis-seed=$$seed

.PHONY: test-postgres

POSTGRES ?= 14 15 16 17 18
test-postgres: .venv/all.installed
	@PYTHONPATH=tests $(BIN)/python -m store.versions $(POSTGRES)

.PHONY: test-claims

ROUNDS ?= 40
test-claims: .venv/all.installed
	KEYLANE_TEST_SEEDS="$(SEEDS)" KEYLANE_TEST_ROUNDS=$(ROUNDS) $(BIN)/pytest \
		tests/store/test_model.py tests/store/turns/test_model.py tests/store/model_faults.py

.PHONY: test-brokers

test-brokers: .venv/all.installed
	@PYTHONPATH=tests $(BIN)/python -m brokers.run $(KAFKA)

.PHONY: test-debezium debezium-samples

test-debezium: .venv/all.installed
	$(BIN)/pytest --timeout=1200 tests/debezium/real_changes.py tests/debezium/real_pipeline.py

debezium-samples: .venv/all.installed
	@PYTHONPATH=tests $(BIN)/python -m debezium.write_samples

.PHONY: test-chart

test-chart: .venv/all.installed
	$(BIN)/pytest tests/deploy/cluster/releases.py

.PHONY: test-lower-bounds

# Between them these use every direct dependency.
LOW := .venv/lower-bounds
EXTRAS := avro bedrock browser faust json-schema msk otel protobuf temporal
LOW_TESTS := tests/project tests/node tests/cli tests/journal tests/testing/test_values.py \
	tests/web/test_api.py tests/web/test_access.py tests/web/test_openapi.py \
	tests/store/test_store.py tests/artifacts/test_store.py tests/store/test_artifact_marks.py \
	tests/engine/test_waits.py tests/agents/llm/test_providers.py tests/security/test_leaks.py \
	tests/local/test_jars.py tests/messages/test_reading.py tests/health/test_temporal.py \
	tests/agents/browser/test_runs.py tests/router/test_faust_example.py tests/store/test_read_only.py \
	tests/agents/llm/wire/test_options.py tests/agents/guardrails/test_detectors.py \
	tests/agents/mcp/test_calls.py tests/formats tests/tracing tests/security/tokens/test_settings.py \
	tests/client

test-lower-bounds: $(LOW)/installed
	$(LOW)/bin/pytest $(LOW_TESTS)

# The test tools come first, so that they cannot hold anything else above its lowest version.
$(LOW)/installed: pyproject.toml | $(BIN)/python $(UV)
	$(PYTHON) -m venv --clear --without-pip $(LOW)
	$(UV) pip compile --quiet --python $(LOW)/bin/python --resolution lowest-direct pyproject.toml \
		$(addprefix --extra=,$(EXTRAS)) > $(LOW)/versions.txt
	$(UV) pip install --quiet --python $(LOW)/bin/python --editable . \
		--requirements pyproject.toml --all-extras
	$(UV) pip install --quiet --python $(LOW)/bin/python --requirements $(LOW)/versions.txt
	@touch $@

.PHONY: model test-model

model: .venv/model.installed
	$(BIN)/python examples/local_model.py

test-model: .venv/all.installed .venv/model.installed
	$(BIN)/pytest --capture=no --timeout=1200 tests/agents/llm/real_model.py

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

.PHONY: commits

commits: .venv/all.installed
	@PYTHONPATH=tests $(BIN)/python -m benchmarks.commits $(OPTIONS)

.PHONY: upgrade-test samples

upgrade-test: .venv/all.installed
	$(BIN)/pytest --capture=no --timeout=1200 tests/upgrade/typed_runs.py tests/upgrade/rolling.py

samples: .venv/all.installed
	@PYTHONPATH=tests $(BIN)/python -m upgrade.write_samples

.PHONY: chaos

SEEDS ?= 1 2 3
chaos: .venv/all.installed
	@PYTHONPATH=tests $(BIN)/python -m chaos.run $(SEEDS)

.PHONY: children
children: .venv/all.installed
	@PYTHONPATH=tests $(BIN)/python -m benchmarks.children $(OPTIONS)

BENCHMARKS := aggregator backlog durable failover floods floor listing llm pages scaling soak tenants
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
