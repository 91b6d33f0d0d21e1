# `make` alone lists the targets.
.DEFAULT_GOAL := help
.PHONY: help setup report validate render lab test test-fast test-release test-gpu lint bytecode doctor bench data

PYTHON ?= python3

# make's own environment is .venv. It uses the active one with ENV=active, and by default in the
# conda environment that environment.yml creates.
ifneq ($(origin ENV),command line)
ENV := $(if $(filter stepbench,$(notdir $(CONDA_DEFAULT_ENV))),active,.venv)
endif
ifeq ($(ENV),active)
PY := $(PYTHON)
READY := active-environment
else ifeq ($(ENV),.venv)
PY := .venv/bin/python
READY := .venv/.ready
else
$(error ENV is .venv or active, not "$(ENV)")
endif

# Variables count only on the command line, since a shell may have its own BATCH or OUT, and they
# reach stepbench as quoted text.
OPTIONS := STUDIES NOTEBOOKS DEVICES PRECISIONS PROFILE MODELS MODES BATCH SIZE INPUT WORKERS MNIST MOLECULES READING SECONDS TIME TIMEOUT OUT FRESH TRUST ONLY TORCH
given = $(if $(filter command line,$(origin $1)),$(value $1))
quote = '$(subst ','\'',$1)'
flag = $(if $(call given,$2),--$1=$(call quote,$(call given,$2)))
switch = $(if $(filter-out 0 no false,$(call given,$2)),--$1)
unexport $(OPTIONS)

STRAY := $(foreach name,$(filter-out $(OPTIONS) ENV PYTHON SHELL,$(.VARIABLES)),$(if $(filter command line,$(origin $(name))),$(name)))
ifneq ($(strip $(STRAY)),)
$(error unknown variable $(strip $(STRAY)); choose from: $(OPTIONS) ENV PYTHON)
endif

help:
	@echo 'make report     measure this machine and build reports/local-<profile>/index.html'
	@echo '                [PROFILE=smoke|quick|full] [STUDIES="cnn sgd"] [DEVICES="cuda:0 cuda:1"]'
	@echo '                [PRECISIONS="fp32 fp16"] [MODELS="resnet50 vgg16"] [MODES="infer train"]'
	@echo '                [BATCH="1 12"] [SIZE=224] [WORKERS="1 2 4"] [MNIST=sample|download|dir]'
	@echo '                [MODELS=net.py:build INPUT=1,28,28] [MOLECULES=file]'
	@echo '                [READING="energy_unit=kcal/mol gradients=yes"]'
	@echo '                [NOTEBOOKS=mine.ipynb] [TIME=8m] [SECONDS=2] [TIMEOUT=600] [OUT=dir] [FRESH=1]'
	@echo 'make validate   replay reports under strict nbval [OUT=dir] [TRUST=1]'
	@echo 'make render     rebuild a report from its stored results [OUT=dir] [TRUST=1]'
	@echo 'make data       fetch the results that others have published for recent GPUs'
	@echo 'make lab        open the tour and the other notebooks in JupyterLab'
	@echo 'make setup      only set up the environment'
	@echo 'make lint       lint and type-check'
	@echo 'make test       lint, type-check and test'
	@echo 'make test-fast  run ruff and the tests that start few processes; about 3 minutes'
	@echo 'make test-release  run the tests that are slow by nature, before a release'
	@echo 'make test-gpu   run the tests that need a GPU'
	@echo 'make doctor     check this machine, and print what a bug report needs'
	@echo 'make bench      measure stepbench against its own targets [DEVICES=cuda] [TIME=9m]'
	@echo '                [ONLY="doctor gpt-mfu"] [TIMEOUT=600] [OUT=dir] [FRESH=1]'
	@echo
	@echo 'Each sets up .venv first. Add ENV=active to use the environment that is active instead.'
	@echo 'It gets the torch that fits this machine, or TORCH=pip|cpu|cu126|rocm7.14|auto.'

setup: $(READY)

# .ready names the build of torch that is installed. Asking for another one installs that.
ifneq ($(filter-out $(shell cat .venv/.ready 2>/dev/null),$(call given,TORCH)),)
.PHONY: .venv/.ready
endif
.venv/.ready: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "stepbench needs Python 3.11 or later: add PYTHON=python3.11")'
	@PYTHONPATH=lib $(PYTHON) -m stepbench.cli.installing $(call quote,$(call given,TORCH))

.PHONY: active-environment
active-environment:
	@$(PY) -c 'import importlib.util as u, os, sys; s = u.find_spec("stepbench"); sys.exit(not (s and u.find_spec("xdist") and u.find_spec("hatchling") and os.path.samefile(s.origin, "lib/stepbench/__init__.py")))' \
		|| $(PY) -m pip install --quiet --disable-pip-version-check -e '.[dev]'

report: $(READY)
	@$(PY) -m stepbench report $(call flag,study,STUDIES) $(call flag,profile,PROFILE) \
		$(call flag,device,DEVICES) $(call flag,precision,PRECISIONS) $(call flag,model,MODELS) \
		$(call flag,mode,MODES) $(call flag,batch,BATCH) $(call flag,size,SIZE) $(call flag,mnist,MNIST) \
		$(call flag,input,INPUT) $(call flag,workers,WORKERS) $(call flag,molecules,MOLECULES) $(call flag,reading,READING) \
		$(call flag,notebook,NOTEBOOKS) $(call flag,seconds,SECONDS) $(call flag,timeout,TIMEOUT) $(call flag,out,OUT) $(call flag,time,TIME) \
		$(call switch,fresh,FRESH)

validate: $(READY)
	@$(PY) -m stepbench validate $(call flag,out,OUT) $(call switch,trust,TRUST)

render: $(READY)
	@$(PY) -m stepbench render $(call switch,trust,TRUST) $(or $(call flag,out,OUT),$(if $(call given,PROFILE),--out=$(call quote,reports/local-$(call given,PROFILE))))

data: $(READY)
	@$(PY) -m stepbench data

# A rented GPU's container often has no user but root. The server stays local and needs its token.
lab: $(READY)
	$(PY) -m jupyterlab --allow-root --ServerApp.root_dir=. notebooks/00_tour.ipynb

lint: $(READY)
	$(PY) -m ruff check
	$(PY) -m ruff format --check
	$(PY) -m mypy

# Waiting threads must sleep, or each half of the tests would spin on the other's core.
PARALLEL := OMP_WAIT_POLICY=passive $(PY) -m pytest --numprocesses=2 --dist=worksteal

# Hundreds of processes import these, even where Python is told to write no bytecode.
bytecode: $(READY)
	@$(PY) -m compileall -q lib tests

test: lint bytecode
	$(PARALLEL) -m 'not release'

test-release: bytecode
	$(PARALLEL) -m release

test-fast: $(READY)
	$(PY) -m ruff check
	$(PY) -m pytest -m 'not slow and not release'

# With ENV=active it installs nothing, so it also runs where Jupyter is absent.
test-gpu: $(filter .venv/.ready,$(READY))
	@$(PY) -c 'import sys, torch; sys.exit(0 if torch.accelerator.is_available() else "torch sees no GPU; `make doctor` says why")'
	PYTHONPATH=lib $(PY) -m pytest tests/test_gpu.py

doctor: $(READY)
	@$(PY) -m stepbench doctor

bench: $(READY)
	@$(PY) benchmarks/run.py $(call flag,device,DEVICES) $(call flag,time,TIME) $(call flag,only,ONLY) \
		$(call flag,timeout,TIMEOUT) $(call flag,out,OUT) $(call switch,fresh,FRESH)
