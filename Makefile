# For another Python: make unit PYTHON=python3.15 VENV_DIR=.venv-3.15
PYTHON ?= python3
VENV_DIR ?= .venv-unit
# Every other target runs on the image's version of Python, which is fetched if it is not on PATH.
LAB_PYTHON ?= $$($(PYTHON) -m tests.lab.parts image-python)
BIN := .venv/bin
UNIT_VENV := $(VENV_DIR)/installed-for-unit
VENV := .venv/installed-for-lab
# Lab tests mostly wait, so more workers than cores finish sooner.
WORKERS ?= 9
# With it, each worker would compile every test anew.
unexport PYTHONDONTWRITEBYTECODE
VERSION := $(shell sed -n 's/^__version__ = "\(.*\)"/\1/p' containerboot/__init__.py)
COMMIT := $(shell git describe --always --dirty --abbrev=40 --exclude='*' 2>/dev/null)
ENGINE ?= $(if $(shell command -v docker),docker,podman)

.PHONY: demo unit test test-all test-variants lint image release image-test release-test engine-test soak bench lab lock

demo: $(VENV)
	@$(BIN)/python -m tests.lab.demo

# With ARGS only some tests may run, so coverage is not judged.
unit: $(UNIT_VENV)
	$(VENV_DIR)/bin/python -m tests.fakes.measure -q -n 4 --dist worksteal -m "not lab" --hypothesis-profile=quick $(ARGS)
	@printf 'Statements covered, in percent: ' && $(VENV_DIR)/bin/coverage report --format=total $(if $(ARGS),--fail-under=0)

LAB_TESTS = $(BIN)/pytest -n $(WORKERS) --maxschedchunk 1
IN_CI := not image and not engine and not soak

test: lab
	$(LAB_TESTS) -m "$(IN_CI) and not variant" --hypothesis-profile=quick $(ARGS)

test-all: lab
	$(LAB_TESTS) -m "$(IN_CI)" $(ARGS)

# What `test-all` adds to `test`: the other cases, and more examples for the property tests.
test-variants: lab
	$(LAB_TESTS) -m "$(IN_CI) and (variant or hypothesis)" $(ARGS)

lint: $(VENV)
	$(BIN)/ruff check . $$(find rootfs/opt -type f)
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# podman's own format drops the HEALTHCHECK. Docker ignores the variable.
image:
	BUILDAH_FORMAT=docker $(ENGINE) build --tag containerboot:$(VERSION) \
		--tag $(or $(REGISTRY),registry.example.com)/containerboot:$(VERSION) \
		--build-arg VERSION=$(VERSION) --build-arg COMMIT=$(COMMIT) \
		$(if $(TAILSCALE_VERSION),--build-arg TAILSCALE_VERSION=$(TAILSCALE_VERSION)) $(ARGS) .

# Its settings reach it as variables. docs/contributing/releasing.md has them.
release:
	@$(PYTHON) -m release

image-test: lab
	$(BIN)/pytest -s -m image --ignore tests/release

release-test: lab
	$(BIN)/pytest -s -m image tests/release $(ARGS)

engine-test: lab
	$(BIN)/python -m tests.engines.prepare
	$(BIN)/pytest -n 3 --dist worksteal -m engine $(ARGS)

soak: lab
	$(BIN)/pytest -n 10 --dist worksteal -m soak tests/matrix
	$(BIN)/pytest -n 3 -rfEP -m soak --ignore tests/matrix

bench: lab
	$(BIN)/python -m tests.bench $(ARGS)

lab: $(VENV)
	@$(BIN)/python -m tests.lab.parts
	@$(BIN)/pytest --collect-only >/dev/null || true  # It compiles the tests once for all workers.

# uv only reads the lock. pip does the installing, so its mirror and proxy settings apply.
LOCKED_UV := import tomllib; \
	(uv,) = (p for p in tomllib.load(open("uv.lock", "rb"))["package"] if p["name"] == "uv"); \
	print("uv==" + uv["version"], *("--hash=" + wheel["hash"] for wheel in uv["wheels"]))
# These are for the recipe of a file at the top of a venv.
EXPORT = $(@D)/bin/uv export --quiet --frozen --no-cache --python $(@D)/bin/python --no-emit-project --no-default-groups
INSTALL = $(@D)/bin/pip install --quiet --require-hashes -r $(@D)/requirements.txt
define make_venv
@echo "Installing Python packages into $(@D) (about a minute, once)"
@python="$(1)" && "$$python" -m venv --clear $(@D)
@$(@D)/bin/python -c '$(LOCKED_UV)' > $(@D)/requirements.txt && $(INSTALL)
@$(EXPORT) --group build --group test > $(@D)/requirements.txt && $(INSTALL)
@$(@D)/bin/pip install --quiet --no-deps --no-build-isolation --editable .
endef

$(UNIT_VENV): uv.lock pyproject.toml
	@$(PYTHON) -c 'import sys, ensurepip; sys.exit(sys.version_info < (3, 11, 2))' || \
		{ echo "Python 3.11.2 or newer with venv is needed: apt-get install python3-venv, or set PYTHON."; exit 1; }
	$(call make_venv,$(PYTHON))
	@touch $@

$(VENV): uv.lock pyproject.toml
	@command -v cc >/dev/null || { echo "A C compiler is needed for python-iptables: apt-get install gcc python3-dev."; exit 1; }
	$(call make_venv,$(LAB_PYTHON))
	@$(EXPORT) --group dev --extra counters > $(@D)/requirements.txt && $(INSTALL) --no-build-isolation
	@touch $@

# Rewrites uv.lock from pyproject.toml; ARGS=--upgrade takes new releases.
lock:
	$(if $(wildcard $(BIN)/uv),$(BIN)/uv,uv) lock $(ARGS)
