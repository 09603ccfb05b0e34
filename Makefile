# `make demo` and `make test` set up what they need in $(VENV).
# TORCH picks the version: make test TORCH=torch==2.16.0 VENV=.venv-2.16
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
# Where torch does not bring its own Triton (a CPU build), the one that it was released with.
TRITON ?= $(if $(filter torch==2.13.0,$(TORCH)),"triton==3.7.1; sys_platform == 'linux'")
PIP = $(VENV)/bin/python -m pip install --quiet

.PHONY: demo test quick lint clean

demo: $(VENV)/.product
	$(VENV)/bin/acccheck demo

# The tests start many processes, and each would compile acccheck again if no bytecode were kept.
test: $(VENV)/.tools
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(VENV)/bin/python -m pytest \
		-n 2 --dist loadfile --no-loadscope-reorder $(PYTEST_ARGS)

# The tests that compile nothing.
quick: $(VENV)/.tools
	$(MAKE) test PYTEST_ARGS="tests/base tests/plan tests/verdict tests/test_settings.py \
		tests/test_snapshot.py tests/test_tolerance.py tests/test_imports.py $(PYTEST_ARGS)"

lint: $(VENV)/.tools
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache --no-logo

clean:
	rm -rf $(VENV) build dist *.egg-info acccheck_debug

$(VENV)/.product: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(PIP) $(TORCH) $(TRITON) --editable .
	touch $@

$(VENV)/.tools: $(VENV)/.product
	$(PIP) $(TORCH) $(TRITON) --editable ".[test,lint]"
	touch $@
