"""Accuracy of verdicts and advice on simulated data: `python -m benchmarks.conclusions [DRAWS]`."""

import sys
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

import collinea as cl
from benchmarks.problems import simulate_block_columns


class Measure(NamedTuple):
    name: str
    value: float
    low: float
    high: float
    form: str = ".1%"

    @property
    def is_reached(self):
        return self.low <= self.value <= self.high


def run_draws(draw, draws, seed=0):
    return np.array([draw(np.random.default_rng([seed, number])) for number in range(draws)], dtype=float)


def diagnose_correlated_pair(rng, rows, r, effects, noise):
    x = simulate_block_columns(rows, 2, r, 2, rng)
    return cl.diagnose(x, x @ effects + noise * rng.standard_normal(rows))


def diagnose_manual_dummies(rng):
    level = rng.choice(5, 400, p=[0.02, 0.245, 0.245, 0.245, 0.245])
    x = np.column_stack([np.eye(5)[level, 1:], rng.standard_normal(400)])
    return cl.diagnose(x, x[:, -1] + 0.3 * level + rng.standard_normal(400))


def diagnose_noise(rng, rows, width):
    return cl.diagnose(rng.standard_normal((rows, width)), rng.standard_normal(rows))


def diagnose_factors(rng):
    table = {f"f{j}": rng.choice(list("abcdefgh")[: 3 + j], 200).tolist() for j in range(5)}
    return cl.diagnose(table | {"y": rng.standard_normal(200)}, "y")


def measure_verdicts(draws):
    def compute_rate(draw):
        return run_draws(draw, draws).mean()

    def reports_too_few_rows(rng):
        return "too few rows" in str(found := diagnose_noise(rng, 100, 80)) and not found.get_columns_with_verdict(
            "entangled"
        )

    well = compute_rate(
        lambda rng: (
            diagnose_correlated_pair(rng, 4000, 0.95, [1, 1], 1).get_columns_with_verdict("determined") == ("x1", "x2")
        )
    )
    yield Measure("r = 0.95, t near 20: both determined", well, 0.98, 1)
    weak = compute_rate(
        lambda rng: np.mean(
            [v == "entangled" for v in diagnose_correlated_pair(rng, 40, 0.99, [1.5, 0.5], 0.6).verdicts.values()]
        )
    )
    yield Measure("r = 0.99, 40 rows: entangled", weak, 0.9, 1)
    yield Measure("Noise, 100 × 80: too few rows are blamed", compute_rate(reports_too_few_rows), 0.9, 1)
    wrongly = compute_rate(lambda rng: bool((found := diagnose_manual_dummies(rng)).dependencies or found.unquotable))
    yield Measure("The user's dummies, with a rare reference: a dependency or a ban", wrongly, 0, 0.02)
    yield Measure(
        "Five independent factors: a false dependency",
        compute_rate(lambda rng: bool(diagnose_factors(rng).dependencies)),
        0,
        0.02,
    )
    yield Measure(
        "Noise, 100 × 90: a false dependency",
        compute_rate(lambda rng: bool(diagnose_noise(rng, 100, 90).dependencies)),
        0,
        0.02,
    )


class World(NamedTuple):
    rows: int
    width: int
    r: float
    size: int
    true_columns: int
    r2: float


WORLDS = {
    "dense and strong, 120 × 10": World(120, 10, 0.9, 5, 10, 0.8),
    "dense and weak, 120 × 10": World(120, 10, 0.9, 5, 10, 0.2),
    "sparse and strong, 150 × 40": World(150, 40, 0.7, 4, 3, 0.8),
    "dense, 100 × 60": World(100, 60, 0.8, 5, 60, 0.6),
    "sparse and weak, 200 × 30": World(200, 30, 0.5, 5, 3, 0.25),
    "sparse, 80 × 300": World(80, 300, 0.6, 10, 4, 0.75),
    "dense, 60 × 200": World(60, 200, 0.9, 20, 200, 0.7),
    "no signal, 120 × 10": World(120, 10, 0.9, 5, 10, 0.0),
}


def evaluate_prediction_advice(world, rng, **effort):
    """Return regret, ridge's true gain over the mean, whether no model is advised, and whether the interval covers."""
    coef = np.zeros(world.width)
    coef[rng.permutation(world.width)[: world.true_columns]] = rng.standard_normal(world.true_columns)

    def compute_signal_variance(b):
        return (1 - world.r) * b @ b + world.r * np.square(b.reshape(-1, world.size).sum(axis=1)).sum()

    coef *= np.sqrt(world.r2 / (1 - world.r2) / compute_signal_variance(coef))
    x = simulate_block_columns(world.rows, world.width, world.r, world.size, rng)
    y = x @ coef + rng.standard_normal(world.rows)
    analysis = cl.analyze(x, y, "predict", resamples=2, **effort)  # the bootstrap does not affect this advice
    errors = {
        o.remedy: np.sqrt(1 + compute_signal_variance(o.model.coef - coef) + o.model.intercept**2)
        for o in analysis.comparison.values()
    }
    errors[None] = np.sqrt(1 + compute_signal_variance(coef) + y.mean() ** 2)
    remedy = analysis.advice.remedy
    low, high = analysis.comparison["mean" if remedy is None else remedy].interval
    gain = 1 - errors[cl.Ridge()] / errors[None]
    return errors[remedy] / min(errors.values()) - 1, gain, remedy is None, low <= errors[remedy] <= high


def measure_prediction_advice(draws, worlds=WORLDS):
    found = {name: run_draws(partial(evaluate_prediction_advice, world), draws) for name, world in worlds.items()}
    for name, results in found.items():
        yield Measure(f"Mean regret: {name}", results[:, 0].mean(), 0, 0.03)
    every = np.concatenate(list(found.values()))
    yield Measure("Mean regret, over all designs", every[:, 0].mean(), 0, 0.015)
    modest = every[(every[:, 1] > 0.07) & (every[:, 1] < 0.11)]
    yield Measure("No model, where ridge truly gains 7% to 11%", modest[:, 2].mean() if len(modest) else 0, 0, 0.03)
    yield Measure(
        "The interval holds the true error, worst design",
        min(results[:, 3].mean() for results in found.values()),
        0.85,
        1,
    )


def measure_minimum_effort_advice(draws):
    """Measure the advice with one repeat of 5-fold CV, which `analyze` uses for expensive tables."""
    found = [run_draws(partial(evaluate_prediction_advice, world, cv=5, repeats=1), draws) for world in WORLDS.values()]
    yield Measure("With five folds, once: mean regret", np.concatenate(found)[:, 0].mean(), 0, 0.015)
    yield Measure(
        "With five folds, once: the interval holds, worst design", min(f[:, 3].mean() for f in found), 0.85, 1
    )


def evaluate_selection_advice(rows, width, r, size, true_columns, rng, is_uneven=False):
    """Return the false positive count and the fraction of true columns selected."""
    x, true = simulate_block_columns(rows, width, r, size, rng), rng.permutation(width)[:true_columns]
    effects = rng.uniform(0.8, 1.2, true_columns) * rng.choice([-1, 1], true_columns)
    sd = np.abs(np.delete(x, true, axis=1)[:, 0]) ** 1.5 if is_uneven else 1.2
    y = x[:, true] @ effects + sd * rng.standard_normal(rows)
    shortlist = cl.analyze(x, y, "select", resamples=2, repeats=1).advice.shortlist
    listed = {int(name[1:]) - 1 for name in shortlist.columns} if shortlist else set()
    return len(listed - set(true)), len(listed & set(true)) / max(true_columns, 1)


def measure_selection_advice(draws):
    for name, shape in {
        "150 × 24, independent": (150, 24, 0.0, 4),
        "150 × 24, blocks at 0.75": (150, 24, 0.75, 4),
        "120 × 600, blocks at 0.6": (120, 600, 0.6, 10),
    }.items():
        false, found = run_draws(partial(evaluate_selection_advice, *shape, 4), draws).mean(axis=0)
        yield Measure(f"False columns: {name}", false, 0, 1, ".2f")
        yield Measure("True ones found there", found, 0.9, 1)
    listed = run_draws(partial(evaluate_selection_advice, 30, 60, 0.0, 1, 0), 4 * draws)[:, 0] > 0
    yield Measure("A list for pure noise, 30 × 60", listed.mean(), 0, 0.05)
    false, found = run_draws(partial(evaluate_selection_advice, 200, 20, 0.0, 4, 4, is_uneven=True), 4 * draws).mean(
        axis=0
    )
    yield Measure("False columns: 200 × 20, where an idle column sets the noise", false, 0, 0.05, ".2f")
    yield Measure("True ones found there", found, 0.9, 1)


def compute_bootstrap_sd_ratio(rows, width, rng):
    x = simulate_block_columns(rows, width, 0.5, 5, rng)
    z = (x - x.mean(axis=0)) / x.std(axis=0)
    resampled = cl.stability(x, x[:, 0] + rng.standard_normal(rows), resamples=200).sd
    return np.median(resampled / np.sqrt(np.linalg.inv(z.T @ z).diagonal()))


ROWS_LIKE = {
    "Gaussian, 100 rows": (100, lambda rng, n: simulate_block_columns(n, 6, 0.95, 2, rng)),
    "rare dummies, 100 rows": (
        100,
        lambda rng, n: np.column_stack([simulate_block_columns(n, 4, 0.95, 2, rng), rng.random((n, 6)) < 0.02]),
    ),
    "zero-inflated, 40 rows": (
        40,
        lambda rng, n: np.exp(simulate_block_columns(n, 6, 0.95, 2, rng)) * (rng.random((n, 6)) < 0.2),
    ),
    "skewed, 40 rows": (40, lambda rng, n: np.exp(simulate_block_columns(n, 6, 0.95, 2, rng))),
}


def compute_flag_rate(rows, make, rng):
    x = make(rng, rows)
    return cl.fit(x, x[:, 0] + rng.standard_normal(rows)).check(make(rng, 1000)).flagged.mean()


def measure_bootstrap_sd_and_flags(draws):
    for shape in ((100, 50), (40, 20), (100, 80), (200, 30)):
        ratio = np.median(run_draws(partial(compute_bootstrap_sd_ratio, *shape), draws))
        yield Measure(f"Least squares' resampled sd over its true sd, {shape[0]} × {shape[1]}", ratio, 0.8, 1.25, ".2f")
    for name, like in ROWS_LIKE.items():
        yield Measure(
            f"Ordinary rows flagged: {name}", run_draws(partial(compute_flag_rate, *like), draws).mean(), 0, 0.02
        )


NOISES = {"Gaussian": lambda rng, n: rng.standard_normal(n), "t₃": lambda rng, n: rng.standard_t(3, n)}
REMEDIES = ("ols", "ridge", "pcr", "pls", "lasso", "enet", "select", cl.Lasso(refit=True), cl.Ridge(1e-4))


def compute_prediction_coverage(rows, width, noise, rng):
    """Return each remedy's fraction of new observations within its 95% prediction intervals."""
    x, coef = simulate_block_columns(rows + 500, width, 0.8, 5, rng), np.zeros(width)
    coef[rng.permutation(width)[:5]] = rng.standard_normal(5)
    y = x @ coef + noise(rng, len(x))
    ends = (cl.fit(x[:rows], y[:rows], remedy).predict_interval(x[rows:]).T for remedy in REMEDIES)
    return [np.mean((low <= y[rows:]) & (y[rows:] <= high)) for low, high in ends]


def measure_prediction_intervals(draws, shapes=((500, 10), (30, 10), (100, 60), (90, 100), (100, 500), (40, 200))):
    for (rows, width), (name, noise) in product(shapes, NOISES.items()):
        shares = run_draws(partial(compute_prediction_coverage, rows, width, noise), draws).mean(axis=0)
        furthest = shares[np.abs(shares - 0.955).argmax()]
        yield Measure(f"Prediction intervals hold, worst remedy: {rows} × {width}, {name} noise", furthest, 0.93, 0.98)


KINDS = (
    measure_verdicts,
    measure_prediction_advice,
    measure_minimum_effort_advice,
    measure_selection_advice,
    measure_bootstrap_sd_and_flags,
    measure_prediction_intervals,
)


def main(draws=100):
    print("| Measure | Found | Allowed |\n|---|--:|--:|")
    for measure in (measure for kind in KINDS for measure in kind(draws)):
        value, low, high = (format(number, measure.form) for number in measure[1:4])
        print(f"| {measure.name} | {value} | {low} to {high} |" + " short" * (not measure.is_reached), flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
