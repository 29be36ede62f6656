# Each target makes the environment that it needs. Only Python 3.14 or later and make are required.
PYTHON ?= python3
# Packages are installed without bytecode, which is quicker, and each module then gets its own on first use.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow lint bench clean

demo: .venv-demo/ready
	.venv-demo/bin/collinea analyze src/collinea/datasets/diabetes.csv --target target --html report.html

# Three workers keep two cores busy, since many tests wait on a browser or on threads.
# OpenBLAS's idle threads are told to sleep, since spinning would take a core from another worker.
PYTEST = OPENBLAS_THREAD_TIMEOUT=4 .venv-test/bin/python -m pytest -q --numprocesses 3 --dist worksteal

test: .venv-test/ready
	$(PYTEST) -m "not slow"

test-slow: .venv-test/ready
	$(PYTEST) -m slow

lint: .venv-test/linters
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy
	.venv-test/bin/lint-imports

bench: .venv-bench/ready
	.venv-bench/bin/python -m benchmarks

clean:
	rm -rf .venv-demo .venv-test .venv-bench report.html scenes.html

EXTRAS_test = [test]
EXTRAS_bench = [bench]

.venv-%/ready: pyproject.toml
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install --quiet --no-compile --editable ".$(EXTRAS_$*)"
	touch $@

.venv-test/linters: .venv-test/ready
	.venv-test/bin/python -m pip install --quiet --no-compile --editable ".[dev]"
	touch $@
