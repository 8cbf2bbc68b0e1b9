PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= constraints.txt
CONFIG ?= configs/z3_compile.yaml
SCRIPT ?= train.py
FOR ?= 3.12
RESULTS ?= gpu-results.json
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
MYLAUNCH := $(BIN)/mylaunch

.PHONY: train submit bench lint reference test test-cluster test-download test-long gpu-bundle test-gpu test-oldest faults
.PHONY: test-standin test-triton waits bench-estimate test-newest test-newest-part test-upstream
.PHONY: test-architectures test-padding test-peft
.DEFAULT_GOAL := train

$(INSTALLED): setup.py $(CONSTRAINTS) scripts/mylaunch
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	PIP_CONSTRAINT=$(CONSTRAINTS) $(BIN)/python -m pip install --quiet --editable '.[dev]'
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

bench-estimate: $(INSTALLED)
	$(BIN)/python scripts/benchmark/estimates.py $(BENCH)

test-download: $(INSTALLED)
	$(BIN)/python -m pytest -m download $(PYTEST)

test-long: $(INSTALLED)
	$(BIN)/python -m pytest -n 2 --dist loadgroup -m long $(PYTEST)

test-oldest:
	$(MAKE) test VENV=.venv-oldest CONSTRAINTS=constraints-oldest.txt \
		PYTEST="-m 'not cluster and not download and not gpu and not standin and not triton' $(PYTEST)"

NEWEST := VENV=.venv-newest CONSTRAINTS=constraints-newest.txt

test-newest:
	$(MAKE) test test-long test-standin $(NEWEST)

# The main job on CPUs and on the stand-in, the estimate, and the hang watch.
test-newest-part:
	$(MAKE) test $(NEWEST) PYTEST="-m newest $(PYTEST)"
	$(MAKE) test-standin $(NEWEST) PARTS="main-job stand-in"

test-upstream: $(INSTALLED)
	$(BIN)/python -m scripts.upstream $(if $(DEEPSPEED),--deepspeed "$(DEEPSPEED)") \
		$(if $(ACCELERATE),--accelerate "$(ACCELERATE)") $(UPSTREAM)

SWEEP := $(MYLAUNCH) --config scripts/sweep/config.yaml --log_dir build/sweep $(FLAGS) -m scripts.sweep

test-architectures: $(INSTALLED)
	$(SWEEP) architectures $(ONLY)

test-padding: $(INSTALLED)
	$(SWEEP) padding $(ONLY)

test-peft: $(INSTALLED)
	$(SWEEP) adapters $(ONLY)

test-standin: $(INSTALLED)
	$(MAKE) test-gpu REHEARSE=1 PYTHON=$(BIN)/python RESULTS=$(VENV)/standin-results.json

# In a folder of its own, since DeepSpeed and Inductor act differently once they can import it.
$(VENV)/triton/.installed: $(INSTALLED)
	$(BIN)/python -m pip install --quiet --upgrade --constraint $(CONSTRAINTS) --target $(@D) triton
	touch $@

test-triton: $(VENV)/triton/.installed
	PYTHONPATH="$(abspath $(<D))" $(BIN)/python -m pytest -m triton $(PYTEST)

waits: $(INSTALLED)
	$(BIN)/python -m launcher.standin python scripts/gpu/waits.py

gpu-bundle: $(INSTALLED)
	$(BIN)/python -m scripts.gpu.bundle $(FOR)

# With the node's own Python, and no network.
test-gpu:
	$(PYTHON) -m scripts.gpu.check --results "$(RESULTS)" $(if $(REHEARSE),--rehearse) $(PARTS)
