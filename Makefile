PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(wildcard csrc/*/*)

.PHONY: demo test test-full gpu-check lint benchmark-kernels install dist peers llama-cpp test-tools full-test-tools

demo: install
	$(BIN)/probestore demo

test: .venv/dev install
	$(BIN)/pytest

test-full: .venv/dev install full-test-tools
	PATH="$(CURDIR)/build/seaweedfs/bin:$$PATH" $(BIN)/pytest -m "not gpu"

gpu-check: .venv/dev install
	$(BIN)/pytest -m gpu
	$(BIN)/python -m benchmarks.kernels --device cuda
	$(BIN)/python -m benchmarks.gpu_engine

# With BASE=REVISION, it compares the kernels with that revision's, and not with NumPy and torch.
benchmark-kernels: install
	$(BIN)/python -m $(if $(BASE),benchmarks.kernels_compare '$(BASE)',benchmarks.kernels --small)

lint: .venv/dev install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: .venv/installed

dist: .venv/dev
	$(BIN)/python -m build

peers: .venv-peers/installed

# Without these, `make test` skips the tests of the browser, of Ray's addresses and of the CUDA sources.
test-tools:
	.ci/apt-install g++ cmake strace iproute2 chromium

full-test-tools: test-tools build/seaweedfs
	.ci/apt-install clang g++-aarch64-linux-gnu qemu-user

llama-cpp: install
	micromamba create --quiet --yes --prefix $(CURDIR)/build/llama.cpp --channel conda-forge 'llama.cpp=*=cpu*'
	$(BIN)/pip install --quiet gguf

build/seaweedfs:
	micromamba create --quiet --yes --prefix $(CURDIR)/$@ --channel conda-forge seaweedfs

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

.venv/installed: .venv/pyvenv.cfg $(BUILD_INPUTS)
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/dev: .venv/pyvenv.cfg pyproject.toml
	$(BIN)/pip install --quiet --group dev
	touch $@

# The tools that the benchmarks compare with. They are never dependencies.
.venv-peers/installed:
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet transformer-lens nnsight mapie crepes
	touch $@
