# Each target makes the virtual environment that it needs. Only Python 3.11 or newer is assumed.
PYTHON ?= python3
VENV ?= .venv
# The comparisons with torch and the TPU compiler have an environment of their own, so the first stays small.
FULL ?= .venv-full
# Tunix, a peer in the benchmarks, needs Python 3.12 and another jax. Without that Python it is left out.
TUNIX ?= .venv-tunix
PYTHON312 ?= python3.12
PYTEST = -m pytest -q
# Compiling every module at installation is slow, so only those that are imported are compiled, and must be kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint parity tpu-compile plans benchmarks

demo: $(VENV)/.installed
	$(VENV)/bin/jaxrl demo

# Tiny models spend their time compiling, and XLA compiles twice as fast when it optimises less.
test: $(VENV)/.installed
	JAX_DISABLE_MOST_OPTIMIZATIONS=1 $(VENV)/bin/python $(PYTEST) -n auto --maxprocesses 8 --dist worksteal

lint: $(VENV)/.installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

parity: $(FULL)/.installed
	OMP_NUM_THREADS=1 $(FULL)/bin/python $(PYTEST) -m parity -rP -n 2 --dist worksteal tests/parity

tpu-compile: $(FULL)/.installed
	$(FULL)/bin/python $(PYTEST) -m "tpu_compiler and not large" -n 2 --dist worksteal

plans: $(FULL)/.installed
	$(FULL)/bin/python $(PYTEST) -m large -s

# For example: make benchmarks ARGS="dpo grpo --data DIR"
benchmarks: $(FULL)/.installed
	-if $(PYTHON312) -c '' 2>/dev/null; then $(MAKE) $(TUNIX)/.installed; fi
	$(FULL)/bin/python -m benchmarks $$(test -e $(TUNIX)/.installed && echo --tunix-python $(TUNIX)/bin/python) $(ARGS)

$(TUNIX)/.installed:
	$(PYTHON312) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet google-tunix==0.1.8 jax==0.11.0 flax==0.12.8
	touch $@

$(VENV)/.installed: EXTRAS = test,lint
$(FULL)/.installed: EXTRAS = test,parity,tpu
$(VENV)/.installed $(FULL)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile --constraint constraints.txt --editable ".[$(EXTRAS)]"
	touch $@
