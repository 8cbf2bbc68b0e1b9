PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= constraints.txt
CONFIG ?= configs/z3_compile.yaml
SCRIPT ?= train.py
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
MYLAUNCH := $(BIN)/mylaunch

.PHONY: train submit bench lint reference test test-cluster test-download test-gpu test-oldest faults
.DEFAULT_GOAL := train

$(INSTALLED): setup.py $(CONSTRAINTS) scripts/mylaunch
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint $(CONSTRAINTS) --editable '.[dev]'
	touch $@

train: $(INSTALLED)
	$(MYLAUNCH) --config "$(CONFIG)" $(if $(NNODES),--nnodes $(NNODES)) $(FLAGS) "$(SCRIPT)" $(ARGS)

test: $(INSTALLED)
	$(BIN)/python -m pytest -n 2 --dist loadgroup $(PYTEST)

lint: $(INSTALLED)
	$(BIN)/ruff check . scripts/mylaunch
	$(BIN)/ruff format --check . scripts/mylaunch
	$(BIN)/mypy

submit: $(INSTALLED)
	$(MYLAUNCH) submit --config "$(CONFIG)" $(if $(NNODES),--nnodes $(NNODES)) $(FLAGS) "$(SCRIPT)" $(ARGS)

test-cluster: $(INSTALLED)
	$(BIN)/python -m scripts.testcluster $(BIN)/python -m pytest -m cluster tests/cluster/real $(PYTEST)

faults: $(INSTALLED)
	$(BIN)/python -m scripts.soak $(SOAK)

reference: $(INSTALLED)
	$(BIN)/python -m launcher.config.reference .

bench: $(INSTALLED)
	$(BIN)/python scripts/benchmark/run.py $(BENCH)

test-download: $(INSTALLED)
	$(BIN)/python -m pytest -m download $(PYTEST)

test-oldest:
	$(MAKE) test VENV=.venv-oldest CONSTRAINTS=constraints-oldest.txt

test-gpu: $(INSTALLED)
	@$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("make test-gpu needs a CUDA GPU, and torch finds none. Nothing was run.")'
	$(BIN)/python -m pytest -m gpu -n 4 tests/worker/test_gpu.py $(PYTEST)
	$(BIN)/python scripts/benchmark/run.py --workloads smollm2 --dtypes bf16 --rounds 1
