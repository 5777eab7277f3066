PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile --constraint constraints.txt
# uv is several times faster, but does not read pip's settings, such as a mirror.
install = $(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt --editable '$1' || $(PIP) --editable '$1'
# One more than there are cores, as tests spend some of their time waiting.
PYTEST := $(BIN)/pytest --numprocesses $$(($$(nproc) + 1)) --maxprocesses 8 --dist loadfile

# We install without compiling, so the first import must be free to keep its bytecode.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-rigs lint check-install check-versions bench

demo: .venv/.core
	$(BIN)/rolloutd eval arithmetic --model toy

test: .venv/.test
	$(PYTEST)

# Most of these need root, and the programs that .ci/run installs.
test-rigs: .venv/.test
	$(PYTEST) -m '(rig or lengthy) and not slow'

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/pyright

check-install: .venv/.lint
	.ci/check-install

check-versions: .venv/.test
	.ci/check-versions

bench: .venv/.test
	tests/rigs/verifiers.sh
	tests/rigs/release.sh
	tests/rigs/harbor.sh
	-$(BIN)/python -m compileall -qq -j0 .peers/verifiers-0.2.0/lib .peers/verifiers-0.4.*/lib
	$(BIN)/python -m benchmarks

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("rolloutd needs Python 3.11 or later: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(PIP) uv

.venv/.core: pyproject.toml constraints.txt | $(BIN)/uv
	$(call install,.)
	@touch $@

.venv/.test: pyproject.toml constraints.txt | $(BIN)/uv
	$(call install,.[test])
	@touch $@ .venv/.core

.venv/.lint: .venv/.test
	$(call install,.[lint])
	@touch $@
