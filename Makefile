PYTHON ?= python3
BIN = .venv/bin
OLDEST = 1.4.0.76

.PHONY: demo test test-oldest test-slow lint

demo: .venv/demo
	$(BIN)/python examples/demo.py

test: .venv/dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal

test-oldest: .venv/oldest/tensorrt_rtx
	OMP_NUM_THREADS=1 PYTHONPATH=.venv/oldest $(BIN)/python -m pytest -n 2 -m "oldest and not slow"

test-slow: .venv/dev
	$(BIN)/python -m pytest -m slow

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/demo: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e '.[timm]'
	touch $@

# The stubs of classic TensorRT would pull in TensorRT itself.
.venv/dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e '.[dev]'
	$(BIN)/pip install -q --no-deps tensorrt-stubs
	touch $@

.venv/oldest/tensorrt_rtx: | .venv/dev
	$(BIN)/pip install -q --target .venv/oldest --no-deps \
		tensorrt-rtx==$(OLDEST) tensorrt-rtx-cu13==$(OLDEST) \
		tensorrt-rtx-cu13-bindings==$(OLDEST) tensorrt-rtx-cu13-libs==$(OLDEST)
