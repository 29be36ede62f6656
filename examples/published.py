"""Reproduce published figures through the public interface, and print each beside the computed value.

Sections 1 to 4 are from Ravi Kalia, "Collinearity, Part 2" (2026). Section 5 is a textbook exercise.
"""

from typing import NamedTuple

import numpy as np
import polars as pl

import collinea as cl


class Figure(NamedTuple):
    name: str
    published: float
    computed: float
    tolerance: float

    @property
    def agrees(self):
        return abs(self.computed - self.published) <= self.tolerance


def load_diabetes():
    table = pl.read_csv(cl.datasets.diabetes(), infer_schema_length=None)
    return table.drop("target").to_numpy(), table["target"].to_numpy()


def reproduce_two_columns():
    """1. Two synthetic columns (figures from 20,000 draws)"""
    published = {  # the sd of b1, the mean answer, the distance from the truth, and the shares of drops
        cl.LeastSquares(): (0.674, 1.50, 0.50, 0.952, 0, 0),
        cl.Ridge(0.018): (0.245, 1.17, 0.81, 0.571, 0, 0),
        cl.Ridge(0.1): (0.076, 1.00, 0.91, 0.655, 0, 0),
        cl.PCR(1): (0.048, 1.00, 1.00, 0.710, 0, 0),
        cl.Lasso(0.1): (0.531, 1.39, 0.57, 0.760, 0.014, 0.24),
        cl.ElasticNet(0.1, unit=1): (0.122, 1.05, 0.88, 0.616, 0, 0),
    }
    ols, _, ridge, pcr, lasso, enet = published
    at = {r: cl.simulate(r, draws=20_000, remedies=list(published)) for r in (0.9, 0.99, 0.999)}

    def build_figure(name, value, computed, share=0.03):
        return Figure(name, value, computed, max(share * value, 0.01))

    measures = ("sd of b1", "mean b1", "mean b2", "distance", "drops x1", "drops x2")
    for remedy, values in published.items():
        trial = at[0.99][remedy]
        computed = (trial.sd[0], *trial.mean, trial.distance, *trial.drops / 20_000)
        yield from map(build_figure, (f"{remedy.label}: {measure}" for measure in measures), values, computed)
    for remedy, shares in ((lasso, (0.24, 0.41)), (enet, (0, 0))):
        names = (f"r = 0.999, {remedy.label}: drops x{j}" for j in (1, 2))
        yield from map(build_figure, names, shares, at[0.999][remedy].drops / 20_000)
    path = cl.path(at[0.99].x, at[0.99].y[0], cl.Ridge([0, 0.1]))
    yield from map(build_figure, ("first filter factor", "second filter factor"), (0.95, 0.09), path.filter_factors[1])
    yield from map(build_figure, ("condition number", "with ridge at 0.1"), (199, 19), path.condition_number)
    errors = [
        (0.99, ols, 2.02, 0.14),
        (0.99, ridge, 1.38, 0.20),
        (0.99, pcr, 1.50, 0.14),
        (0.999, ols, 6.37, 0.14),
        (0.999, ridge, 1.49, 0.20),
    ]
    for r, remedy, across, along in errors:
        yield build_figure(f"r = {r}, {remedy.label}: error at (1.5, −1.5)", across, at[r][remedy].across.rmse)
        yield build_figure(f"r = {r}, {remedy.label}: error at (1.5, 1.5)", along, at[r][remedy].along.rmse)
    for remedy, distance in ((ols, 0.31), (pcr, 0.71)):
        yield build_figure(f"r = 0.9, {remedy.label}: distance", distance, at[0.9][remedy].distance, 0.05)
    for remedy, error in ((ols, 0.64), (ridge, 0.82)):
        yield build_figure(f"r = 0.9, {remedy.label}: error at (1.5, −1.5)", error, at[0.9][remedy].across.rmse, 0.05)


def reproduce_diabetes_stability():
    """2. Diabetes: diagnosis and stability"""
    data, (x, y) = cl.datasets.diabetes(), load_diabetes()
    diagnosis = cl.diagnose(data, "target")
    for i, value, digit in ((0, 4.02, 0.005), (-2, 0.078, 0.0005), (-1, 0.0086, 0.00005)):
        yield Figure(f"eigenvalue {i % 10 + 1}", value, diagnosis.eigenvalues[i], digit)
    yield Figure("VIF of s1", 59.2, diagnosis.vif["s1"], 0.05)
    ldl = diagnosis.dependencies[0].solved_for("s2")
    for name, value, digit in (("s1", 1.01, 0.005), ("s3", -1.02, 0.005), ("s5", -26.0, 0.05)):
        yield Figure(f"s2 on {name}", value, ldl.multiples[name], digit)
    yield Figure("s2: constant", 96.0, ldl.constant, 0.05)
    yield Figure("s2: R²", 0.974, ldl.r2, 0.0005)
    ridge = cl.fit(data, "target", cl.Ridge(0.0001))
    for name, value in (("s1", -37.3), ("s2", 22.3), ("bmi", 24.7)):
        yield Figure(f"ridge at 0.0001: {name}", value, ridge.coef_std[ridge.columns.index(name)], 0.05)
    knots = cl.path(data, "target", "lasso").knots
    yield Figure("the lasso's knot for s2", 0.52, knots[np.abs(knots - 0.52).argmin()], 0.005)

    rng = np.random.default_rng(1)
    resamples = np.array([rng.integers(0, 442, 442) for _ in range(500)])
    fixed = {cl.LeastSquares(): (-37.6, 18.4, 54.9), cl.PCR(7): (-1.9, 1.6, 54.7), cl.Drop("s2"): (-10.5, 5.4, 54.8)}
    tuned = {cl.Ridge(): (-26.2, 21.6, 55.0), cl.Lasso(): (-22.0, 20.1, 55.0), cl.ElasticNet(unit=1): (-4.0, 2.2, 54.8)}
    comparison = cl.compare(data, "target", [*fixed, *tuned], resamples)
    for remedy, (mean, sd, error) in (fixed | tuned).items():
        s1 = comparison[remedy].stability.coef_std[:, 4]
        if remedy in tuned:
            s1 = np.array([_refit_with_naive_cv(x[rows], y[rows], remedy).coef_std[4] for rows in resamples])
        yield Figure(f"{remedy.label}: mean of s1", mean, s1.mean(), 0.2 if remedy in fixed else 1.5)
        yield Figure(f"{remedy.label}: sd of s1", sd, s1.std(), 0.2 if remedy in fixed else 1.5)
        yield Figure(f"{remedy.label}: CV error", error, comparison[remedy].rmse, 0.3)
        zero = {"lasso": 0.11, "enet": 0.01}.get(remedy.name, 0.0)
        yield Figure(f"{remedy.label}: share of s1 at zero", zero, np.mean(s1 == 0), 0.015)


def _refit_with_naive_cv(x, y, remedy):
    """The published tuned fits treat a resample as fresh data, so copies of a row sit on both sides of a split.

    That picks too small a penalty. Collinea's own bootstrap keeps copies together.
    """
    if remedy.name == "ridge":
        return cl.fit(x, y, cl.Ridge(np.logspace(-3, 3, 61) / len(y)), cv="loo")
    grid = cl.path(x, y, remedy).values
    consecutive = np.repeat(np.arange(5), [89, 89, 88, 88, 88])
    return cl.fit(x, y, cl.Lasso(grid) if remedy.name == "lasso" else cl.ElasticNet(grid, unit=1), cv=consecutive)


def reproduce_diabetes_few_rows():
    """3. Diabetes with few rows"""
    published = {
        cl.LeastSquares(): (85.9, 69.1, 61.3, 57.2, 55.8),
        cl.Ridge(): (63.2, 60.7, 58.3, 56.5, 55.6),
        cl.PCR(): (65.9, 62.9, 59.2, 56.5, 55.7),
        cl.Lasso(): (64.7, 62.1, 59.0, 56.9, 55.6),
        cl.ElasticNet(unit=1): (62.8, 60.8, 58.4, 56.4, 55.5),
    }
    curve = cl.learning_curve(*load_diabetes(), list(published), sizes=[20, 30, 50, 100, 200], repeats=200)
    for remedy, values in published.items():
        for size, value, computed in zip(curve.sizes, values, curve.rmse[remedy.name]):
            yield Figure(f"{remedy.label}, {size} rows", value, computed, 1.5 if remedy.parameter.is_tuned else 0.05)
    for point, value in ((5, 67.3), (95, 123.5)):
        yield Figure(
            f"least squares, 20 rows: {point}% point", value, np.percentile(curve.errors["ols"][0], point), 0.05
        )


def reproduce_longley():
    """4. Longley: employment on GNP and population"""
    published = {
        0: (6279, -2850, 3429, 9129),
        0.001: (5818, -2390, 3427, 8208),
        0.01: (3857, -445, 3412, 4301),
        0.032: (2681, 693, 3375, 1988),
        0.1: (2006, 1259, 3265, 747),
    }
    path = cl.path(cl.datasets.longley(), "TOTEMP ~ GNP + POP", cl.Ridge(list(published)))
    (group,) = path.combinations
    table = np.column_stack([path.coef_std, group.determined, group.weak]) * np.sqrt(16 / 15)
    for (weight, values), row in zip(published.items(), table):
        for name, value, computed in zip(("GNP", "population", "sum", "difference"), values, row):
            yield Figure(f"ridge at {weight}: {name}", value, computed, 0.5)


def reproduce_two_sensors():
    """5. Two sensors, five rows"""
    data = cl.datasets.five_rows()

    def fit_coef(remedy):
        return cl.fit(data, "y", remedy, scale=False).coef

    diagnosis = cl.diagnose(data, "y", scale=False)
    shift = cl.perturb(data, "y", ["ols", cl.Ridge(0.2)], row=-1, by=-0.2, scale=False).shift
    figures = {
        "correlation": (0.999032, diagnosis.correlation_matrix()[0, 1]),
        "determinant": (0.19, np.prod(5 * diagnosis.eigenvalues)),
        "least squares: x1": (2.605263, fit_coef("ols")[0]),
        "least squares: x2": (-0.631579, fit_coef("ols")[1]),
        "least squares: sum": (1.973684, diagnosis.groups[0].combinations[0].estimate.value),
        "ridge at 0.2: sum": (1.892670, fit_coef(cl.Ridge(0.2)).sum()),
        "ridge at 0.101206: x1": (1.003705, fit_coef(cl.Ridge(0.101206))[0]),
        "ridge at 0.101206: x2": (0.934853, fit_coef(cl.Ridge(0.101206))[1]),
        "lasso at 0.202412: x1": (1.929397, fit_coef(cl.Lasso(0.202412))[0]),
        "lasso at 0.202412: x2": (0, fit_coef(cl.Lasso(0.202412))[1]),
        "the lasso's last knot": (0.002412, cl.path(data, "y", "lasso", scale=False).knots[-1]),
        "least squares moves by": (0.269605, shift["ols"]),
        "ridge at 0.2 moves by": (0.027302, shift["ridge"]),
        "the ratio": (9.875079, shift["ols"] / shift["ridge"]),
    }
    for name, (value, computed) in figures.items():
        yield Figure(name, value, computed, 1e-6)


SECTIONS = (
    reproduce_two_columns,
    reproduce_diabetes_stability,
    reproduce_diabetes_few_rows,
    reproduce_longley,
    reproduce_two_sensors,
)

if __name__ == "__main__":
    for section in SECTIONS:
        print(f"\n{section.__doc__:<62}{'published':>12}{'ours':>12}")
        for figure in section():
            verdict = "" if figure.agrees else "  DIFFERS"
            print(f"  {figure.name:<60}{figure.published:>12.7g}{figure.computed:>12.6g}{verdict}")
