PYTHON ?= python3
# Lab tests mostly wait, so more workers than cores finish sooner.
WORKERS ?= 4
BIN := .venv/bin
VENV := .venv/installed

.PHONY: demo test lint image-test soak bench lab lock

demo: $(VENV)
	@$(BIN)/python -m tests.lab.demo

test: lab
	$(BIN)/pytest -n $(WORKERS) --dist worksteal -m "not image and not soak" $(ARGS)

lint: $(VENV)
	$(BIN)/ruff check . rootfs/usr/local/bin/*
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

image-test: lab
	$(BIN)/pytest -s -m image

soak: lab
	$(BIN)/pytest -n 3 -rfEP -m soak

bench: lab
	$(BIN)/python -m tests.bench $(ARGS)

lab: $(VENV)
	@$(BIN)/python -m tests.lab.parts

$(VENV): requirements/dev.txt pyproject.toml
	@$(PYTHON) -c 'import sys, ensurepip; sys.exit(sys.version_info < (3, 11, 2))' || \
		{ echo "Python 3.11.2 or newer with venv is needed: apt-get install python3-venv, or set PYTHON."; exit 1; }
	@command -v cc >/dev/null || { echo "A C compiler is needed for python-iptables: apt-get install gcc python3-dev."; exit 1; }
	@echo "Installing Python packages into .venv (about a minute, once)"
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --require-hashes -r requirements/dev.txt
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --editable .
	@touch $@

LOCK := uv pip compile --quiet --generate-hashes --no-header --no-annotate --python-version 3.11.2
lock:
	$(LOCK) --extra counters pyproject.toml -o requirements/runtime.txt
	$(LOCK) requirements/build.in -o requirements/build.txt
	$(LOCK) requirements/dev.in -o requirements/dev.txt
