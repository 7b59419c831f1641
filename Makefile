PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test lint bench tools docs wheel

demo: .venv/runtime
	$(BIN)/python examples/demo.py

# Tests start hundreds of processes, which would otherwise each compile zshard again.
test: export PYTHONDONTWRITEBYTECODE :=
test: .venv/development
	$(BIN)/python -m pytest --numprocesses 3 --dist loadgroup $(ARGS)

lint: .venv/development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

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

# An S3 server, and a zarr that needs Python 3.12. Tests that need them skip without them.
tools: .tools/ready

.venv/runtime: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) pip
	$(PIP) --editable '.[torch]'
	touch $@

.venv/development: .venv/runtime
	$(PIP) --group dev
	touch $@

.tools/ready: pyproject.toml
	@command -v micromamba >/dev/null || { echo "make tools needs micromamba on PATH" >&2; exit 1; }
	rm -rf .tools
	micromamba create --yes --quiet --prefix $(CURDIR)/.tools --override-channels --channel conda-forge \
		minio-server python=3.12 pip
	.tools/bin/python -m pip install --quiet --editable . zarr==3.4.2
	touch $@
