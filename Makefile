# Every target sets up its own virtual environment. To choose torch: make test TORCH=torch==2.11.0 VENV=.venv-2.11
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch
DEPTH ?= cubin
BIN = $(VENV)/bin
# The workers fill the cores already, and idle OpenMP and BLAS threads would spin beside them.
PYTEST = OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal
# The published models, Lightning and Accelerate have a folder of their own, so that `make test` runs without them.
MODELS = $(abspath $(VENV))/models
WITH_MODELS = PYTHONPATH=$(MODELS)$${PYTHONPATH:+:$$PYTHONPATH}

.PHONY: demo test test-all chips fuzz lint bench sweep host lengths models matching architectures proteins

demo: $(VENV)/installed
	$(BIN)/fusepass demo

test: $(VENV)/installed
	$(PYTEST) -m "not slow" $(ARGS)

test-all: $(MODELS)/installed
	$(WITH_MODELS) $(PYTEST) $(ARGS)

# Every launch configuration for every chip, further than `test-all` takes them. It needs hours of CPU time, and no GPU.
chips: $(VENV)/installed
	FUSEPASS_TEST_CHIPS=$(DEPTH) OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --dist worksteal tests/layers/kernels/test_chips.py $(ARGS)

fuzz: $(VENV)/installed
	OMP_NUM_THREADS=1 PYTHONPATH=tests $(BIN)/python -m fuzz $(ARGS)

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/installed
	$(BIN)/python bench/run.py $(ARGS)

sweep: $(VENV)/installed
	$(BIN)/python bench/sweep.py $(ARGS)

host: $(VENV)/installed
	$(BIN)/python bench/host.py $(ARGS)

lengths: $(VENV)/installed
	$(BIN)/python bench/lengths.py $(ARGS)

models: $(VENV)/installed
	$(BIN)/python bench/models.py $(ARGS)

matching: $(VENV)/installed
	$(BIN)/python bench/matching.py $(ARGS)

architectures: $(VENV)/installed
	OMP_NUM_THREADS=1 $(BIN)/python bench/architectures.py $(ARGS)

proteins: $(MODELS)/installed
	$(WITH_MODELS) $(BIN)/python bench/proteins.py $(ARGS)

# A torch without a Triton of its own, such as a CPU build, gets PyPI's for its interpreter. PyPI has it only for Linux.
$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "$(TORCH)" --editable ".[dev]"
	$(BIN)/python -c "import triton" 2>/dev/null || $(BIN)/python -m pip install --quiet triton \
		|| { echo "There is no Triton for this platform, and the demo and the tests need one."; exit 1; }
	touch $@

$(MODELS)/installed: $(VENV)/installed tests/models/packages.txt tests/models/dependencies.txt
	rm -rf $(MODELS)
	$(BIN)/python -m pip install --quiet --target $(MODELS) --requirement tests/models/dependencies.txt
	$(BIN)/python -m pip install --quiet --target $(MODELS) --requirement tests/models/packages.txt --no-deps \
		--ignore-requires-python
	touch $@
