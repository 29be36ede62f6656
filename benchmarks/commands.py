"""Command and scaling benchmarks. Each yields (name, measurement, limit, whether the limit is met)."""

import os
import statistics
import subprocess
import sys
import tempfile
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np

import collinea as cl
from benchmarks.problems import make_problem, simulate_block_columns, simulate_response
from benchmarks.small_tables import measure_small_tables
from benchmarks.worker import time_call


def _measure_median_seconds(work, runs=5):
    work()
    return statistics.median(time_call(work)[0] for _ in range(runs))


def _make_python_runner(*arguments, **environment):
    return lambda: subprocess.run(
        [sys.executable, *arguments], capture_output=True, check=True, env=os.environ | environment
    )


def measure_startup():
    analyze = ("-m", "collinea", "analyze", str(cl.datasets.diabetes()), "--target", "target")
    baseline_seconds = _measure_median_seconds(_make_python_runner("-c", "import sklearn.linear_model"))
    for name, arguments, limit in [
        ("collinea --help", ("-m", "collinea", "--help"), 1 / 3),
        ("collinea analyze, diabetes", analyze, 2.5),
    ]:
        seconds = _measure_median_seconds(_make_python_runner(*arguments))
        yield (
            name,
            f"{seconds:.2f} s, {seconds / baseline_seconds:.2f} imports of scikit-learn",
            f"{limit:.2g}",
            seconds <= limit * baseline_seconds,
        )
    with tempfile.TemporaryDirectory() as empty:
        compiling = time_call(_make_python_runner(*analyze, NUMBA_CACHE_DIR=empty))[0] - seconds
    yield "compiling on the first run", f"{compiling:.1f} s", "15 s", compiling <= 15


def _simulate_panel(rows, family):
    """Return x, y and the unit and year factors of a panel with ten years per unit."""
    rng = np.random.default_rng(0)
    x = simulate_block_columns(rows, 20, 0.99, 5, rng)
    return x, simulate_response(x, rng, family), [np.arange(rows) // 10, np.arange(rows) % 10]


def measure_row_scaling():
    gaussian = make_problem("tenth"), make_problem("tall")
    logistic, panel = (
        [_simulate_panel(rows, family) for rows in (100_000, 1_000_000)] for family in ("binomial", "gaussian")
    )
    for name, (small, large), work in [
        ("lasso CV", gaussian, lambda p: cl.fit(p.x, p.y, "lasso")),
        ("least squares", gaussian, lambda p: cl.fit(p.x, p.y)),
        ("analyze", gaussian, lambda p: cl.analyze(p.x, p.y)),
        ("logistic maximum likelihood", logistic, lambda p: cl.fit(*p[:2])),
        ("logistic lasso CV", logistic, lambda p: cl.fit(*p[:2], "lasso")),
        ("absorbed effects, with their errors", panel, lambda p: cl.fit(*p[:2], absorb=p[2]).se),
    ]:
        ratio = _measure_median_seconds(partial(work, large), 3) / _measure_median_seconds(partial(work, small), 3)
        yield f"ten times the rows: {name}", f"{ratio:.1f} times the time", "11", ratio <= 11


def measure_wide_fit():
    rng = np.random.default_rng(0)
    x = simulate_block_columns(200, 100_000, 0.95, 10, rng)
    y = simulate_response(x, rng)
    for remedy in ("ols", "ridge", "pcr", "pls", "lasso", "enet"):
        tracemalloc.start()
        seconds = time_call(lambda remedy=remedy: cl.fit(x, y, remedy))[0]
        ratio = 1 + tracemalloc.get_traced_memory()[1] / x.nbytes
        tracemalloc.stop()
        yield (
            f"fit, 200 × 100,000: {remedy}",
            f"{seconds:.1f} s, {ratio:.1f} times the input's memory, input included",
            "4",
            ratio <= 4,
        )


def measure_sparse_fit():
    from scipy.sparse import csr_array

    rng, rows, columns, nonzeros_per_row = np.random.default_rng(0), 1_000_000, 1000, 10
    column_indices = rng.integers(0, columns // nonzeros_per_row, (rows, nonzeros_per_row), np.int32) + np.arange(
        0, columns, columns // nonzeros_per_row, np.int32
    )
    x = csr_array(
        (
            rng.random(column_indices.size),
            column_indices.ravel(),
            np.arange(0, column_indices.size + 1, nonzeros_per_row, np.int32),
        )
    )
    y = x @ (rng.standard_normal(columns) * (rng.random(columns) < 0.04)) + rng.standard_normal(rows)
    seconds = _measure_median_seconds(lambda: str(cl.fit(x, y, "lasso")), 3)
    tracemalloc.start()
    str(cl.fit(x, y, "lasso"))
    peak = (tracemalloc.get_traced_memory()[1] + x.data.nbytes + x.indices.nbytes) / 1e9
    tracemalloc.stop()
    name = "a tuned lasso, fitted and printed, on a sparse 1,000,000 × 1,000 that is 1% full"
    yield name, f"{seconds:.1f} s, {peak:.2f} GB of arrays, input included", "1.5 GB", peak <= 1.5


def measure_csv_reading():
    import polars as pl

    from collinea.io.files import read_table
    from collinea.io.read_options import ReadOptions

    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "large.csv"
        pl.DataFrame(np.random.default_rng(0).standard_normal((1_020_000, 50))).write_csv(path)
        collinea_seconds, polars_seconds = (
            _measure_median_seconds(lambda: read_table(path, ReadOptions())),
            _measure_median_seconds(lambda: pl.read_csv(path)),
        )
        whole = _measure_median_seconds(lambda: cl.fit(path, "column_0", cl.Ridge(0.1)), 3)
        size = f"{path.stat().st_size / 1e9:.1f} GB"
    yield (
        f"reading a clean CSV file of {size}",
        f"{collinea_seconds:.2f} s, {collinea_seconds / polars_seconds:.2f} times polars.read_csv",
        "1.5",
        collinea_seconds <= 1.5 * polars_seconds,
    )
    yield "reading it and fitting ridge", f"{whole:.2f} s, {whole / polars_seconds:.2f} times polars.read_csv", "", True


def measure_approximations():
    """Compare each approximation that `analyze` uses with the full method on a similar table."""
    rng = np.random.default_rng(0)

    def compute_sd_ratio(short, full):
        moving = full.sd > 0.2 * full.sd.max()
        return np.median(short.sd[moving] / full.sd[moving])

    x = simulate_block_columns(50_000, 20, 0.99, 5, rng)
    y, by_row = simulate_response(x, rng), rng.integers(0, len(x), (500, len(x)))
    for name in ("ols", "ridge", "lasso"):
        ratio = compute_sd_ratio(cl.stability(x, y, name), cl.stability(x, y, name, by_row))
        yield f"buckets for rows: {name}", f"{ratio:.2f} times the spread", "0.85 to 1.15", abs(ratio - 1) < 0.15
    x = simulate_block_columns(100, 1000, 0.95, 10, rng)
    y = simulate_response(x, rng)
    short, full = cl.compare(x, y, resamples=100, repeats=1, retune=False), cl.compare(x, y)
    for name in short:
        ratio, error = compute_sd_ratio(short[name].stability, full[name].stability), short[name].rmse / full[name].rmse
        measured = f"{ratio:.2f} times the spread, {error:.2f} times the error"
        yield f"held settings, one repeat: {name}", measured, "", True


CHECKS = {
    "shortcuts": measure_approximations,
    "start-up": measure_startup,
    "growth": measure_row_scaling,
    "very-wide": measure_wide_fit,
    "sparse": measure_sparse_fit,
    "reading": measure_csv_reading,
    "small-tables": measure_small_tables,
}
