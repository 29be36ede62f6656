"""Time every verb on shapes and structures not used for optimisation: `python -m benchmarks.width [PATTERN]`."""

import sys
import tempfile
import warnings
from fnmatch import fnmatch
from pathlib import Path

import numpy as np
import polars as pl
from scipy.ndimage import gaussian_filter1d
from scipy.signal import lfilter
from sklearn import linear_model

import collinea as cl
from benchmarks.problems import simulate_response
from benchmarks.worker import time_call

STRUCTURES = {
    "none": lambda noise, rng: noise,
    "autoregressive": lambda noise, rng: lfilter([1], [1, -0.97], noise, axis=1),
    "low-rank": lambda noise, rng: noise[:, :5] @ rng.standard_normal((5, noise.shape[1])) + 0.1 * noise,
    "smooth": lambda noise, rng: gaussian_filter1d(noise, noise.shape[1] / 30, axis=1) + 1e-4 * noise,
    "identity": lambda noise, rng: np.column_stack([noise[:, 1:], noise[:, 1:4].sum(axis=1)]),
}
SHAPES = [(200, 20), (3000, 60), (310, 300), (150, 3000), (300_000, 40)]


def build_mixed_table(x, y, rng):
    """Return a table with a factor, missing values, weights and groups."""
    extra = {
        "f": rng.choice(list("abcdefg"), len(y)),
        "w": rng.integers(1, 4, len(y)),
        "g": rng.integers(0, len(y) // 5, len(y)),
        "y": y,
    }
    table = pl.DataFrame(x).with_columns(**{name: pl.Series(values) for name, values in extra.items()})
    return table.with_columns(table["column_0"].clone().scatter(range(0, len(y), 9), None))


def build_jobs(x, y, rng, directory):
    table, options = build_mixed_table(x, y, rng), {"weights": "w", "groups": "g", "missing": "impute"}
    fortran, z = np.asfortranarray(x), x / x.std(axis=0)
    return {
        "diagnose": lambda: cl.diagnose(x, y),
        **{name: lambda name=name: cl.fit(x, y, name) for name in ("ols", "ridge", "pcr", "pls", "lasso", "enet")},
        "lasso, Fortran": lambda: cl.fit(fortran, y, "lasso"),
        "(LassoCV)": lambda: linear_model.LassoCV(cv=10, eps=1e-2 if len(y) < x.shape[1] else 1e-3).fit(z, y),
        "(RidgeCV)": lambda: linear_model.RidgeCV(np.logspace(-3, 5, 100)).fit(z, y),
        "ridge, loo": lambda: cl.fit(x, y, "ridge", cv="loo"),
        "max_terms": lambda: cl.fit(x, y, cl.ElasticNet(max_terms=8, keep=["x1"])),
        "stable": lambda: cl.fit(x, y, "ridge", rule="stable"),
        "formula": lambda: cl.fit(table, "y ~ . + f:column_1 + column_2^2", "ridge", **options),
        "save, check": lambda: (
            model := cl.fit(x, y, cl.Ridge(0.1)),
            model.save(directory / "model.json"),
            model.check(x),
        ),
        "print path": lambda: str(cl.path(x, y, "enet")),
        "learning_curve": lambda: cl.learning_curve(x, y),
        "perturb": lambda: cl.perturb(x, y),
        "stability_selection": lambda: cl.stability_selection(x, y),
        "analyze": lambda: cl.analyze(x, y),
        "mixed, HTML": lambda: cl.analyze(table, "y", "select", **options).save_html(directory / "report.html"),
    }


def main(pattern="*"):
    warnings.simplefilter("ignore")
    rng, header = np.random.default_rng(7), True
    cl.analyze(cl.datasets.longley(), "TOTEMP")
    with tempfile.TemporaryDirectory() as directory:
        for shape in SHAPES:
            for name, structure in STRUCTURES.items():
                if not fnmatch(label := f"{shape[0]}x{shape[1]} {name}", pattern):
                    continue
                x = np.ascontiguousarray(structure(rng.standard_normal(shape), rng))
                work = build_jobs(x, simulate_response(x, rng), rng, Path(directory))
                if header:
                    print(f"| Seconds | {' | '.join(work)} |\n|---|{'--:|' * len(work)}")
                print(f"| {label} | {' | '.join(f'{time_call(job)[0]:.2g}' for job in work.values())} |", flush=True)
                header = False


if __name__ == "__main__":
    main(*sys.argv[1:])
