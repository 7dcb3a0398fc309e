# Each target makes its own environment, and needs only Python 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
PYTEST = $(VENV)/bin/python -m pytest -q -n auto --maxprocesses 8 --dist loadfile

.PHONY: demo test test-slow test-browser test-peers test-accelerator test-newest lint

demo: $(VENV)/.with-nothing
	$(VENV)/bin/transformer train demo --out runs/demo
	echo "The black cats see a small house." | $(VENV)/bin/transformer translate runs/demo

test: $(VENV)/.with-test
	$(PYTEST)

# Real processes that get killed, installation from a wheel, the notebooks and the docs' examples.
test-slow: $(VENV)/.with-test $(VENV)/.with-notebooks
	$(PYTEST) -m "slow and not peers and not accelerator"

# Needs chromium on the PATH.
test-browser: $(VENV)/.with-test $(VENV)/.with-browser
	$(PYTEST) -m browser

# Installs PyTorch and transformers, and downloads some pretrained models.
test-peers: $(VENV)/.with-test $(VENV)/.with-notebooks $(VENV)/.with-peers
	$(PYTEST) -m "peers and not accelerator"

# ACCELERATOR is cuda or tpu.
ACCELERATOR ?= cuda
test-accelerator: $(VENV)/.with-test $(VENV)/.with-$(ACCELERATOR)
	JAX_PLATFORMS=$(ACCELERATOR) $(VENV)/bin/python -m pytest -q -m accelerator

# The newest JAX that we support. It needs Python 3.12.
test-newest:
	$(MAKE) test VENV=.venv-newest PYTHON=$(or $(PYTHON312),python3.12) PINS=jax==0.12.2

lint: $(VENV)/.with-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.with-%: pyproject.toml | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet --editable ".$(if $(filter nothing,$*),,[$*])" $(PINS)
	touch $@
