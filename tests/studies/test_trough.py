"""The trough plot shows each remedy's objective function."""

import numpy as np
import pytest
from support import assert_close

import collinea as cl


def run_analysis(data, target, remedies=None):
    return cl.analyze(data, target, remedies=remedies, resamples=20, repeats=1)


@pytest.mark.parametrize(
    ("remedy", "dropped", "spared"),
    [("ols", [], range(10)), (cl.Ridge(1, keep=["s1", "bp"]), [], [3, 4]), (cl.Drop("s3", then=cl.Ridge(1)), [6], [])],
    ids=str,
)
def test_trough_height_equals_profiled_objective(diabetes, remedy, dropped, spared):
    x, y = diabetes.drop("target").to_numpy(), diabetes["target"].to_numpy()
    z, penalty = (x - x.mean(axis=0)) / x.std(axis=0), 1.0 * ~np.isin(np.arange(10), spared)
    trough = run_analysis(diabetes, "target", [remedy]).trough
    *pair, height = trough.surfaces[-1].grid[20, 3]
    others, b = np.setdiff1d(np.arange(10), [4, 5, *dropped]), np.zeros(10)
    b[4:6] = pair
    b[others] = np.linalg.solve(
        (z.T @ z / 442 + np.diag(penalty))[np.ix_(others, others)], z[:, others].T @ (y - z @ b) / 442
    )
    assert trough.columns == ("s1", "s2")
    assert height == pytest.approx(np.var(y - z @ b) + penalty @ b**2)


REMEDIES = [
    cl.Drop(then=cl.Ridge(1)), cl.Ridge(1, keep=["s2"]), cl.Lasso(1), cl.ElasticNet(2), cl.PCR(1), cl.PLS(3),
    cl.LeastSquares(lower=0), cl.Ridge(0.1, upper={"s2": -0.1}),
]  # fmt: skip


@pytest.mark.parametrize("remedy", REMEDIES, ids=str)
@pytest.mark.parametrize("target", ["target", "sex"])
def test_trough_fit_is_surface_minimum(diabetes, remedy, target):
    analysis = run_analysis(diabetes, target, [remedy])
    surface, model = analysis.trough.surfaces[-1], analysis.comparison[remedy].model
    assert surface.label == model.label
    assert_close(surface.minimum[:2], model.coef_std[[model.columns.index(name) for name in analysis.trough.columns]])
    assert surface.minimum[2] <= np.nanmin(surface.grid[..., 2]) * (1 + 1e-9)
    assert surface.is_one_dimensional == (remedy in (REMEDIES[0], cl.PCR(1)))


def test_trough_omits_remedy_with_other_objective(diabetes):
    trough = run_analysis(diabetes, "target", ["ols", cl.Prior({"s1": (0, 0.01)})]).trough
    assert [surface.label for surface in trough.surfaces] == ["stable ridge", "least squares"]


def test_trough_non_estimable_pair_has_solution_line(houses):
    analysis = run_analysis(houses, "price ~ ground + upper + area")
    advised, plain = analysis.trough.surfaces[:2]
    assert (advised.label, plain.label, plain.is_unique) == ("drop area", "least squares", False)
    assert_close(plain.solution_line[:, 2], [cl.fit(houses, "price ~ ground + upper").train_rmse ** 2] * 2, 1e-8)
    assert np.ptp(plain.solution_line[:, :2], axis=0).min() > 10
    assert "equal answers" in {trace.name for trace in analysis.plot("trough").data}


def test_trough_near_identical_fits_share_button(diabetes):
    buttons = cl.analyze(diabetes, "target").plot("trough").layout.updatemenus[0].buttons
    assert [button.label for button in buttons] == ["stable ridge (advised)", "least squares", "drop s1"]
