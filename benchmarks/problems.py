"""Benchmark inputs: the same arrays, folds and grid for every contender."""

from dataclasses import dataclass, fields

import numpy as np

SHAPES = {
    "tall": (1_000_000, 100, 0.99, 5),
    "tenth": (100_000, 100, 0.99, 5),
    "mid": (5_000, 500, 0.99, 5),
    "wide": (400, 10_000, 0.95, 10),
    "diagnosis": (20_000, 100, 0.99, 5),
    "years": (1_000_000, 20, 0.99, 5),
    "firms": (1_000_000, 20, 0.99, 5),
    "items": (5_000, 20, 0.99, 5),
    "hundred": (5_000, 100, 0.99, 5),
    "fifth": (200_000, 100, 0.99, 5),
    "narrow": (1_000_000, 50, 0.99, 5),
}


@dataclass
class Problem:
    x: np.ndarray
    y: np.ndarray
    fold: np.ndarray
    thresholds: np.ndarray
    """The multiples of ‖b‖₁ beside half the mean deviance. The elastic net adds the same multiple of ½‖b‖²."""
    ridges: np.ndarray
    factors: np.ndarray
    """To be absorbed: factors × rows."""

    @property
    def splits(self):
        return [(np.flatnonzero(self.fold != k), np.flatnonzero(self.fold == k)) for k in range(10)]

    def save(self, directory):
        """Write each field to `directory` as raw float64, which R can also read."""
        directory.mkdir(exist_ok=True)
        for field in fields(self):
            getattr(self, field.name).astype(np.float64, copy=False).tofile(directory / field.name)

    @staticmethod
    def load(directory):
        x, y, fold, thresholds, ridges, factors = (np.fromfile(directory / field.name) for field in fields(Problem))
        return Problem(
            x.reshape(len(y), -1), y, fold.astype(int), thresholds, ridges, factors.astype(int).reshape(-1, len(y))
        )


def simulate_block_columns(rows, columns, correlation, size, rng):
    x = rng.standard_normal((rows, columns))
    x *= np.sqrt(1 - correlation)
    x.reshape(rows, -1, size)[...] += np.sqrt(correlation) * rng.standard_normal((rows, columns // size, 1))
    return x


def simulate_response(x, rng, family="gaussian"):
    coef, used = np.zeros(x.shape[1]), min(max(x.shape[1] // 5, 1), 40)
    coef[rng.choice(x.shape[1], used, replace=False)] = rng.standard_normal(used)
    signal = x @ coef
    if family == "binomial":
        return 1.0 * (rng.logistic(size=len(x)) < 2 * signal / signal.std() - 1)
    if family == "poisson":
        return 1.0 * rng.poisson(np.exp(0.7 * signal / signal.std()))
    return signal + 0.5 * signal.std() * rng.standard_normal(len(x))


def simulate_panel_factors(shape, rows, rng):
    """Return unit labels (10 rows each) and year or firm labels. 5% of rows are at one of the 40 nearest firms."""
    unit, year = np.divmod(np.arange(rows), 10)
    moves = rng.choice([*range(-20, 0), *range(1, 21)], rows) * (rng.random(rows) < 0.05)
    firm = (rng.integers(rows // 200, size=unit[-1] + 1)[unit] + moves) % (rows // 200)
    return np.array([unit, year if shape == "years" else firm])


def make_problem(shape, family="gaussian", seed=0):
    rng = np.random.default_rng(seed)
    if shape == "diabetes":
        from collinea.datasets import diabetes

        table = np.loadtxt(diabetes(), delimiter=",", skiprows=1)
        x, y = table[:, :-1].copy(), table[:, -1].copy()
    elif shape == "cancer":
        from sklearn.datasets import load_breast_cancer

        x, y = (np.array(values, dtype=float) for values in load_breast_cancer(return_X_y=True))
    else:
        x = simulate_block_columns(*SHAPES[shape], rng)
        y = simulate_response(x, rng, family)
    factors = simulate_panel_factors(shape, len(x), rng) if shape in ("years", "firms") else np.empty((0, len(x)), int)
    for levels in factors:
        effects = rng.standard_normal(levels.max() + 1)[levels]
        x += effects[:, None] * rng.random(x.shape[1])
        y += effects
    # Standardised here, since some peers do not standardise.
    x -= x.mean(axis=0)
    x /= np.sqrt(np.einsum("ij,ij->j", x, x) / len(x))
    largest = np.abs(y @ x).max() / len(x)
    thresholds = np.geomspace(largest, largest * (1e-2 if x.shape[1] > len(x) else 1e-3), 100)
    return Problem(x, y, rng.permutation(len(x)) % 10, thresholds, np.logspace(2, -5, 100), factors)


def build_mixed_frame(problem):
    """Return a frame of six numeric columns and three factors, and its first row as a dict."""
    import pandas as pd

    table = pd.DataFrame(problem.x[:, :6], columns=list("abcdef"))
    for j, levels in zip((6, 8, 9), (3, 6, 12)):
        table[f"factor{j}"] = pd.qcut(problem.x[:, j], levels, [f"level {k}" for k in range(levels)]).astype(str)
    return table, table.iloc[0].to_dict()
