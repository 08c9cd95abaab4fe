# Every target sets up .venv by itself. PYTHON=... picks the interpreter, ARGS=... is passed on.
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check --quiet
PYTEST := $(BIN)/python -m pytest
# One more than the cores, since many tests only wait for a shaped link or a deadline.
WORKERS ?= $(shell expr $$(getconf _NPROCESSORS_ONLN) + 1)

# libtorrent has wheels for these versions only.
SUITABLE := import sys; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 13))
PYTHON ?= python3 python3.13 python3.12 python3.11 python

.PHONY: help demo test lint format bench pins clean

help:
	@echo "make demo     eight daemons on loopback share one pull"
	@echo "make test     all tests; those that need root or missing programs skip, and say why"
	@echo "make lint     ruff, mypy and the import rules"
	@echo "make format   reformat the code"
	@echo "make bench    all benchmarks, as root; ARGS=--help lists them"
	@echo "make pins     move the pinned versions to the newest releases"
	@echo "make clean    remove .venv and what builds leave behind"

demo: $(VENV)/.run
	$(BIN)/p2pimg demo $(ARGS)

# Tests marked `alone` would starve the others, so they get a pass of their own. A pass may have
# nothing to run (status 5) when ARGS selects tests, but not both.
# Where Python may not write bytecode, each of the tests' many daemons would compile the source anew.
test: $(VENV)/.dev
	@$(BIN)/python -m compileall -q p2pimg tests/lab benchmarks
	@$(PYTEST) -m "not alone" --numprocesses $(WORKERS) --maxprocesses 8 --dist loadfile $(ARGS); shared=$$?; \
	$(PYTEST) -m alone $(ARGS); alone=$$?; \
	case $$shared,$$alone in 0,0 | 0,5 | 5,0) ;; *) exit 1 ;; esac

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ARGS)

pins: $(VENV)/.made
	$(BIN)/python .ci/pins.py

clean:
	rm -rf $(VENV) build dist p2pimg.egg-info .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache

# Debian's Python can't put pip into an environment without python3-venv, but an installed pip can.
$(VENV)/.made:
	@for python in $(PYTHON); do \
	    $$python -c '$(SUITABLE)' 2>/dev/null || continue; \
	    echo "Making $(VENV) with $$($$python --version)"; \
	    if $$python -c 'import ensurepip' 2>/dev/null; then $$python -m venv $(VENV); \
	    else $$python -m venv --without-pip $(VENV) && $$python -m pip --python $(BIN)/python install --quiet pip; \
	    fi && touch $@ && exit; \
	done; \
	echo "p2pimg needs Python 3.11, 3.12 or 3.13, with venv or pip. Tried: $(PYTHON)" >&2; \
	echo "Name one with: make $(MAKECMDGOALS) PYTHON=/path/to/python3.12" >&2; \
	exit 1

$(VENV)/.run: $(VENV)/.made requirements.txt pyproject.toml
	$(PIP) install --requirement requirements.txt --editable .
	@touch $@

$(VENV)/.dev: $(VENV)/.run requirements-dev.txt
	$(PIP) install --requirement requirements-dev.txt
	@touch $@
