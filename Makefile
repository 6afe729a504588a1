PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The extras and more for pip to install, such as datasets==3.6.0; more for pytest, the benchmark
# and the comparison with a release.
EXTRAS ?= test,lint
PINS ?=
PYTEST ?=
BENCH ?=
COMPARE ?=
# Which tests to run, by their markers. Empty for all.
MARKS ?= not slow and not service

# Of what pip installs, only the little that is imported gets compiled, and only once.
export PIP_COMPILE = false
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test docs lint bench compare install

demo: install
	$(BIN)/cocoshard sample demo/my-coco
	$(BIN)/cocoshard build demo/my-coco demo/out
	$(BIN)/cocoshard verify demo/out --against demo/my-coco
	$(BIN)/python examples/show_row.py demo/out

test: install
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 --maxschedchunk 1 -m '$(MARKS)' $(PYTEST)

docs: install
	COCOSHARD_TEST_REWRITE=1 $(BIN)/python -m pytest -q tests/test_surface.py tests/test_docs.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python benchmarks/run.py $(BENCH)

compare: install
	$(BIN)/python tests/compare_release.py $(COMPARE)

install: $(VENV)/installed

$(VENV)/installed: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --upgrade pip
	$(BIN)/python -m pip install --quiet --editable '.[$(EXTRAS)]' $(PINS)
	touch $@
