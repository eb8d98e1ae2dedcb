# Every target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin

# With a GPU, `graphc install` adds what it needs. Without one, the tests still need an nvcc.
comma := ,
HAS_GPU := $(shell nvidia-smi -L 2>/dev/null | grep -m1 GPU)
HAS_NVCC := $(shell command -v nvcc || ls $${CUDA_HOME:-/usr/local/cuda}/bin/nvcc 2>/dev/null)
NVCC := $(if $(HAS_NVCC)$(HAS_GPU),,$(comma)nvcc)
CUDA := $(if $(HAS_GPU),.venv/has-cuda)

# A worker to each core leaves none for threads of BLAS, which would only spin.
# The tests start many processes, and without bytecode each would compile graphc's source.
PYTEST := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -q -n auto

.PHONY: demo test test-full lint snapshots docs references

demo: .venv/has-base $(CUDA)
	$(BIN)/graphc train examples/mnist.yaml

test: .venv/has-test $(CUDA)
	$(PYTEST) -m 'not slow'

test-full: .venv/has-test $(CUDA)
	$(PYTEST) $(ONLY)

snapshots: .venv/has-test
	$(BIN)/pytest -q tests/test_api.py tests/kernels/test_snapshots.py -k as_reviewed --update-snapshots

docs: .venv/has-base
	$(BIN)/python scripts/op_reference.py > docs/ops.md
	$(BIN)/python scripts/ratio_chart.py > docs/ratios.svg

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/has-base: setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e .
	touch $@

.venv/has-test: .venv/has-base
	$(BIN)/pip install -q -e '.[test,distributed$(NVCC)]'
	touch $@

# PyTorch and transformers, against which the tests compare wherever they are installed.
references: .venv/has-test
	$(BIN)/pip install -q -e '.[references]'

.venv/has-lint: .venv/has-base
	$(BIN)/pip install -q -e '.[lint]'
	touch $@

.venv/has-cuda: .venv/has-base
	$(BIN)/graphc install
	touch $@
