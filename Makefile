PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= constraints.txt
CONFIG ?= configs/z3_compile.yaml
SCRIPT ?= train.py
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
MYLAUNCH := $(BIN)/mylaunch

.PHONY: train test lint
.DEFAULT_GOAL := train

$(INSTALLED): setup.py $(CONSTRAINTS) scripts/mylaunch
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint $(CONSTRAINTS) --editable '.[dev]'
	touch $@

train: $(INSTALLED)
	$(MYLAUNCH) --config "$(CONFIG)" $(if $(NNODES),--nnodes $(NNODES)) $(FLAGS) "$(SCRIPT)" $(ARGS)

test: $(INSTALLED)
	$(BIN)/python -m pytest $(PYTEST)

lint: $(INSTALLED)
	$(BIN)/ruff check . scripts/mylaunch
	$(BIN)/ruff format --check . scripts/mylaunch
	$(BIN)/mypy

.PHONY: submit test-cluster faults
submit: $(INSTALLED)
	$(MYLAUNCH) submit --config "$(CONFIG)" $(if $(NNODES),--nnodes $(NNODES)) $(FLAGS) "$(SCRIPT)" $(ARGS)

test-cluster: $(INSTALLED)
	$(BIN)/python -m scripts.testcluster $(BIN)/python -m pytest -m cluster tests/cluster/real $(PYTEST)

faults: $(INSTALLED)
	$(BIN)/python -m scripts.soak $(SOAK)

.PHONY: reference
reference: $(INSTALLED)
	$(BIN)/python -m launcher.config.reference .
