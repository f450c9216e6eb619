PYTHON ?= python3
BIN := .venv/bin
# uv unpacks the 6 GB of packages in parallel, and links them from its cache the next time.
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt
# uv compiles nothing, so each module is compiled at its first import, and must be kept for the next process.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-main test-types test-simulated test-browser bench

demo: .venv/.demo
	$(BIN)/python -m lightning_noisegrad.demo $(ARGS)

test: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(MAKE) --jobs 2 test-main test-types test-simulated

test-main: .venv/.test
	$(BIN)/pytest --quiet --numprocesses 2 --dist worksteal $(ARGS)

test-types: .venv/.test
	$(BIN)/mypy

test-simulated: .venv/.test
	$(BIN)/pytest --quiet --simulate tests/integration/devices/test_accelerators.py tests/integration/devices/test_simulated.py

# Needs Chromium on the PATH.
test-browser: .venv/.test .venv/.browser
	$(BIN)/pytest --quiet -m browser $(ARGS)

# The other libraries that it needs would hold back the tests' versions, so this has its own environment.
bench: .venv-bench/.installed
	.venv-bench/bin/python -m benchmarks.cost.overhead
	.venv-bench/bin/python -m benchmarks.cost.fisher
	.venv-bench/bin/python -m benchmarks.cost.architectures
	.venv-bench/bin/python -m benchmarks.modules.integrations
	.venv-bench/bin/python -m benchmarks.cost.serving
	.venv-bench/bin/python -m benchmarks.cost.functions
	.venv-bench/bin/python -m benchmarks.cost.quality
	$(if $(DATA),.venv-bench/bin/python -m benchmarks.cost.noisegrad --data $(DATA))

.venv-bench/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install --quiet --editable '.[bench]'
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

$(BIN)/uv: | $(BIN)/python
	$(BIN)/pip install --quiet uv

# Installs the extra of that name.
.venv/.%: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --editable '.[$*]'
	touch $@
