PYTHON ?= python3
VENV ?= .venv
JOBS ?= 4
LEFT_OUT ?= system or slow or long
BIN := $(VENV)/bin
CONDA := $(abspath $(VENV)-python3.15)
ON_CONDA = WORKERS_NO_LABS=1 WORKERS_REQUIRE_SYSTEMS= $(MAKE) --silent PYTHON=$(CONDA)/bin/python VENV=$(VENV)-conda
BY_VERSION := tests/store tests/worker/test_newer_pythons.py tests/snapshot/test_differential.py

.PHONY: demo test test-conda test-as-macos test-newest-slurm lint bench growth chaos bytecode

demo: $(VENV)/.run
	$(BIN)/python examples/percolation.py

# SLOW=1 runs all the tests. ARGS goes to pytest. Tests often wait, so JOBS files run at once.
test: $(VENV)/.test bytecode
	$(BIN)/python -m pytest -n $(JOBS) --dist loadfile $(if $(SLOW),,-m "not ($(LEFT_OUT))") $(ARGS)

# The quick tests on conda-forge's Python 3.15, which is built without some of the usual functions. Then the slow ones
# of what differs between versions of Python.
test-conda: $(CONDA)/bin/python
	@$(ON_CONDA) test
	@$(ON_CONDA) LEFT_OUT="system or long or not slow" ARGS="$(BY_VERSION)" test

# The quick tests, with what a Mac lacks taken away.
test-as-macos: $(VENV)/.test
	@PYTHONPATH=$(abspath tests/labs/as_macos) WORKERS_REQUIRE_SYSTEMS= $(MAKE) --silent test

# Slurm's tests that need less than minutes, on that of Debian unstable. Needs root.
test-newest-slurm: $(VENV)/.test bytecode
	tests/labs/newest-slurm $(BIN)/python -m pytest -n $(JOBS) --dist loadfile -m "not long" tests/managers/slurm

$(CONDA)/bin/python:
	micromamba create --yes --quiet --prefix $(CONDA) --override-channels --channel conda-forge python=3.15

lint: $(VENV)/.test $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The peers get an environment of their own. ARGS=--help lists the options of each of these three.
bench:
	@$(MAKE) --silent VENV=$(VENV)-bench $(VENV)-bench/.bench bytecode
	$(VENV)-bench/bin/python -m benchmarks.compare $(ARGS)

growth chaos: $(VENV)/.test bytecode
	$(BIN)/python -m benchmarks.$@ $(ARGS)

# As an ordinary install would have. Under PYTHONDONTWRITEBYTECODE every worker would otherwise compile the library.
bytecode: | $(BIN)/python
	@$(BIN)/python -m compileall -q workers managers benchmarks tests

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.run: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable .
	touch $@

# pip would compile on one core. Some packages hold files that are not meant to compile.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile --editable ".[$*]"
	@$(BIN)/python -W ignore -m compileall -qq -j 0 -x '/tests/' $(VENV)/lib || true
	touch $@
