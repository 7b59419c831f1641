PYTHON ?= python3
BIN := .venv/bin
INSTALL := -m pip install --quiet --constraint constraints.txt
PIP := $(BIN)/python $(INSTALL)
CONDA_CREATE := micromamba create --yes --quiet --override-channels --channel conda-forge
# Tests start hundreds of processes, which would otherwise each compile zshard again.
WITH_BYTECODE := env -u PYTHONDONTWRITEBYTECODE
PYTEST := -m pytest --numprocesses 3 --dist loadgroup

# The oldest and the newest torch that zshard supports, and the tests that depend on the version.
TORCH_VERSIONS := 2.6 2.14
TORCH_TESTS := tests/coordination tests/dcp tests/handlers tests/loading tests/saving \
	tests/formats/test_released_formats.py tests/formats/test_sources.py

.PHONY: demo test test-slow test-torch lint bench tools docs wheel micromamba
.PRECIOUS: .venv-torch-%/ready

demo: .venv/runtime
	$(BIN)/python examples/demo.py

test: .venv/development
	$(WITH_BYTECODE) $(BIN)/python $(PYTEST) -m "not slow" $(ARGS)

test-slow: .venv/development
	$(WITH_BYTECODE) $(BIN)/python $(PYTEST) -m slow $(ARGS)

test-torch: $(TORCH_VERSIONS:%=test-torch-%)

test-torch-%: .venv-torch-%/ready
	$(WITH_BYTECODE) $(<D)/bin/python $(PYTEST) -m "not slow" $(TORCH_TESTS) $(ARGS)

lint: .venv/development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python .ci/import_cycles.py zshard

bench: .venv/development
	$(BIN)/python -m benchmarks $(ARGS)

docs: .venv/development
	$(BIN)/python docs/write_api.py

wheel: .venv/runtime
	rm -rf dist
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir dist .
	$(PYTHON) -m venv --clear .venv-wheel
	.venv-wheel/bin/pip install --quiet --constraint constraints.txt dist/*.whl
	for fixture in tests/fixtures/v*/*/; do .venv-wheel/bin/zshard verify $$fixture || exit; done

# S3 and Azure servers, Graphviz, and a zarr that needs Python 3.12. Without them, their tests skip.
tools: .tools/ready

.venv/runtime: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) pip
	$(PIP) --editable '.[torch]'
	touch $@

.venv/development: .venv/runtime
	$(PIP) --group dev
	touch $@

# conda-forge builds each torch for only some versions of Python and some BLAS libraries.
TORCH_BUILD = python=3.11 'pytorch=$*.*=cpu_generic*'
.venv-torch-2.14/ready: TORCH_BUILD = python=3.13 'pytorch=2.14.*=cpu_mkl*'
.venv-torch-%/ready: pyproject.toml constraints.txt | micromamba
	rm -rf $(@D)
	$(CONDA_CREATE) --prefix $(CURDIR)/$(@D) pip $(TORCH_BUILD)
	$(@D)/bin/python $(INSTALL) --editable . --group test
	touch $@

.tools/ready: pyproject.toml | micromamba
	rm -rf .tools
	$(CONDA_CREATE) --prefix $(CURDIR)/.tools graphviz minio-server nodejs=22 python=3.12 pip
	PATH="$(CURDIR)/.tools/bin:$$PATH" npm install --global --prefix $(CURDIR)/.tools \
		--loglevel=error --no-audit --no-fund azurite@3.37.0
	.tools/bin/python -m pip install --quiet --editable . zarr==3.4.2
	touch $@

micromamba:
	@command -v micromamba >/dev/null || { echo "This target needs micromamba on PATH" >&2; exit 1; }
