# Each target sets up what it needs in .venv, at the versions of constraints.txt.
PYTHON ?= python3
BIN := .venv/bin
# Two test processes share the cores, so a thread that waits must not spin.
PYTEST := OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-fast lint wheel reference

demo: .venv/installed
	$(BIN)/actstore demo

test: .venv/installed
	$(PYTEST)

# Tiny models only: no download, no Ray, S3 server or browser, and none of the manual's examples.
test-fast: .venv/installed
	$(PYTEST) -m "not (model or reference or ray or s3 or browser or slow)"

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel: .venv/installed
	rm -rf dist
	$(BIN)/python -m build

reference: .venv/installed
	$(BIN)/python -m docs.make_reference

.venv/installed: pyproject.toml constraints.txt actstore/version.py
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@
