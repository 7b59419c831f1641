PYTHON ?= python3
BIN := .venv/bin
INSTALL := -m pip install --quiet --constraint constraints.txt
PIP := $(BIN)/python $(INSTALL)
CONDA_CREATE := micromamba create --yes --quiet --override-channels --channel conda-forge
# Tests start hundreds of processes, which would otherwise each compile zshard again.
WITH_BYTECODE := env -u PYTHONDONTWRITEBYTECODE
PYTEST := -m pytest --numprocesses 3 --dist loadgroup

KERNEL := zshard/engine/kernel
PYTHON_HEADERS = $(shell $(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))')
COMPILE_KERNEL = $(CC) -std=gnu11 -shared -fPIC -Wall -Wextra -Wshadow -Werror \
	-isystem $(PYTHON_HEADERS) $(KERNEL)/*.c
# With the C++ library, or the sanitizer could not pass on torch's exceptions.
SANITIZER = $(foreach name,libasan.so libstdc++.so.6,$(shell $(CC) -print-file-name=$(name)))
SANITIZED_TESTS := tests/engine/test_executors.py tests/engine/test_kernel.py \
	tests/engine/test_kernel_fuzzing.py tests/formats/test_damage.py

# The oldest and the newest torch that zshard supports, and the tests that depend on the version.
TORCH_VERSIONS := 2.6 2.14
TORCH_TESTS := tests/coordination tests/dcp tests/handlers tests/loading tests/saving \
	tests/formats/test_released_formats.py tests/formats/test_sources.py \
	--ignore tests/coordination/test_protocol.py --ignore tests/saving/test_files.py

# An interpreter that has a CUDA build of torch, zshard's dependencies and the `test` group.
GPU_PYTHON ?= .venv-gpu/bin/python
# The other files may import what only the `dev` group installs.
GPU_TESTS = $(shell grep -rlE --include='test_*.py' 'mark\.gpu|torch\.gpus' tests)

.PHONY: demo test test-slow test-torch test-sanitized test-installs
.PHONY: lint bench gpu tools torch-environments docs notebooks wheel micromamba
.PRECIOUS: .venv-torch-%/ready

demo: .venv/runtime
	$(BIN)/python examples/demo.py

test: .venv/development
	$(WITH_BYTECODE) $(BIN)/python $(PYTEST) -m "not slow" $(ARGS)

test-slow: .venv/development
	$(WITH_BYTECODE) $(BIN)/python $(PYTEST) -m slow $(ARGS)

test-torch: $(TORCH_VERSIONS:%=test-torch-%)

torch-environments: $(TORCH_VERSIONS:%=.venv-torch-%/ready)

test-torch-%: .venv-torch-%/ready
	$(WITH_BYTECODE) $(<D)/bin/python $(PYTEST) -m "not slow" $(TORCH_TESTS) $(ARGS)

# On a copy of the package, so that the installed kernel stays as it is.
test-sanitized: .venv/development
	rm -rf build/sanitized && mkdir -p build/sanitized
	cp -R pyproject.toml benchmarks tests zshard build/sanitized
	$(COMPILE_KERNEL) -O1 -g -fsanitize=address,undefined -fno-sanitize-recover=all \
		-o build/sanitized/$(KERNEL)/_compiled.abi3.so
	cd build/sanitized && LD_PRELOAD="$(SANITIZER)" PYTHONMALLOC=malloc \
		ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
		$(CURDIR)/$(BIN)/python $(PYTEST) --capture=sys -k "not numpy" $(SANITIZED_TESTS) $(ARGS)

lint: .venv/development
	mkdir -p build && $(COMPILE_KERNEL) -O3 -o build/lint.so
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python .ci/import_cycles.py zshard

bench: .venv/development
	$(BIN)/python -m benchmarks $(ARGS)

gpu: $(if $(filter .venv-gpu/%,$(GPU_PYTHON)),.venv-gpu/ready)
	$(WITH_BYTECODE) $(GPU_PYTHON) -m pytest -m gpu $(GPU_TESTS)
	$(GPU_PYTHON) -m benchmarks.gpu $(ARGS)

docs: .venv/development
	$(BIN)/python docs/write_api.py

notebooks: .venv/development tools
	PATH="$(CURDIR)/$(BIN):$$PATH:$(CURDIR)/.tools/bin" $(BIN)/python notebooks/run.py $(ARGS)

wheel: .venv/runtime
	rm -rf build dist
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir dist .

test-installs:
	.ci/installs

# S3 and Azure servers, Graphviz, and a zarr that needs Python 3.12. Without them, their tests skip.
tools: .tools/ready

.venv/runtime: pyproject.toml setup.py constraints.txt $(wildcard zshard/engine/kernel/*.[ch])
	$(PYTHON) -m venv .venv
	$(PIP) pip
	$(PIP) --editable '.[torch]'
	touch $@

.venv/development: .venv/runtime
	$(PIP) --group dev
	$(PIP) --no-deps --group torchtitan
	rm -rf .venv/torchtitan-next
	$(BIN)/python -m pip install --quiet --no-deps --target .venv/torchtitan-next --group torchtitan-next
	touch $@

# On Linux, torch's default build is for CUDA.
.venv-gpu/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-gpu
	$(@D)/bin/python $(INSTALL) pip
	$(@D)/bin/python $(INSTALL) --editable '.[torch]' --group test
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
