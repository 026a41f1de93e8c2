PYTHON ?= python3
# Another build: make setup TORCH="torch==2.13.0 --index-url ADDRESS". .venv remembers the choice.
INSTALLED_TORCH := $(shell cat .venv/.torch 2>/dev/null)
TORCH ?= $(or $(INSTALLED_TORCH),torch==2.13.0)
DEVICE ?= cuda
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint .constraints.txt
EXTRAS := text,export,table,images,hf,wandb,mlflow,sweeps,dev
NEEDS := processes or many_runs or learning or extras or network or corpora or browser

.PHONY: help setup train test test-rest test-gpu lint bench tensorboard rename

help:  ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "%-12s %s\n", $$1, $$2}' Makefile

# What training needs, with tables and images.
.venv/.trains: pyproject.toml .constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
ifneq ($(origin TORCH),file)
# pip would take another build of the same version to be good enough.
	$(BIN)/pip install --quiet --force-reinstall --no-deps $(TORCH)
endif
	$(BIN)/pip install --quiet $(TORCH)
	printf '%s\n' '$(subst ','\'',$(TORCH))' > .venv/.torch
	$(INSTALL) --editable '.[table,images]'
	touch $@

# All else.
.venv/.ready: .venv/.trains
	$(INSTALL) --editable '.[$(EXTRAS)]'
	touch $@

setup:  ## Install everything into .venv: the extras, and the tools for tests
	$(MAKE) --always-make .venv/.ready

train: .venv/.trains  ## Train, after installing only what that needs; ARGS="optimizer=ntasgd" passes overrides
	$(BIN)/python src/train.py $(ARGS)

test: .venv/.ready  ## Run the tests that need nothing special
	$(BIN)/pytest -n 2 --dist worksteal -m 'not ($(NEEDS) or gpu)' $(ARGS)

test-rest: .venv/.ready  ## Run the others, which docs/code.md describes; DATA=FOLDER adds those on real corpora
	STEADYTRAIN_DATA="$(DATA)" $(BIN)/pytest -n 2 --dist worksteal -m '$(NEEDS)' $(ARGS)

test-gpu: .venv/.ready  ## Check a GPU, and print a table for a bug report; DEVICE=mps or cpu checks those
	$(BIN)/pytest -m gpu --device $(DEVICE) --tb=short $(ARGS)

lint: .venv/.ready  ## Check style, types and the import rules
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src
	$(BIN)/lint-imports

bench: .venv/.ready  ## Run the benchmarks; ARGS names some, DATA=FOLDER spares downloads
	$(INSTALL) --editable '.[bench]'
	STEADYTRAIN_DATA="$(DATA)" PYTHONPATH=tests $(BIN)/python -m benchmarks $(ARGS)

tensorboard: .venv/.trains  ## Serve outputs/, or LOGDIR=FOLDER
	$(BIN)/tensorboard --logdir "$(or $(LOGDIR),outputs)" $(ARGS)

rename: .venv/.ready  ## Rename the project: make rename NAME=myproject
	$(BIN)/python src/rename.py "$(NAME)"
	$(BIN)/pip uninstall --quiet --yes steadytrain
	$(INSTALL) --no-deps --editable .
	$(BIN)/ruff check --quiet --fix .
	$(BIN)/ruff format --quiet .
	touch .venv/.trains .venv/.ready
