"""Comparison, stability, perturbation and simulation studies."""

import numpy as np
import polars as pl
import pytest
from support import assert_close, stack_columns

import collinea as cl


def test_compare_pure_noise_does_not_beat_baseline():
    ratios = []
    for seed in range(12):
        rng = np.random.default_rng(seed)
        comparison = cl.compare(rng.standard_normal((30, 100)), rng.standard_normal(30), resamples=2, cv=5, repeats=1)
        ratios.append([outcome.rmse / comparison.baseline.rmse for outcome in comparison.values()])
    assert np.mean(ratios, axis=0).min() >= 1


def test_compare_uses_same_resamples_for_all_remedies(diabetes):
    comparison = cl.compare(diabetes, "target", ["ols", cl.PCR(10), "ridge"], resamples=30, repeats=2)
    assert_close(comparison["ols"].stability.coef_std, comparison["pcr"].stability.coef_std)
    assert_close(comparison["ridge"].stability.coef_std, cl.stability(diabetes, "target", "ridge", 30).coef_std)
    assert comparison.tied == ("ols", "pcr", "ridge")
    assert not comparison.baseline.tied
    assert comparison["ridge"].rmse_range[0] < comparison["ridge"].rmse < comparison["ridge"].rmse_range[1]


def test_compare_significantly_worse_remedy_is_not_tied(diabetes):
    assert cl.compare(diabetes, "target", ["ols", cl.PCR(1)], resamples=2).tied == ("ols",)


def test_stability_substitute_columns_have_group_frequency_one(rng):
    signal = rng.standard_normal(200)
    x = stack_columns(
        signal + 0.03 * rng.standard_normal(200),
        signal + 0.03 * rng.standard_normal(200),
        rng.standard_normal((200, 3)),
    )
    stability = cl.stability(x, signal + rng.standard_normal(200), cl.Lasso(0.5), 200)
    assert stability.selection_frequency.max() < 0.95
    assert stability.group_frequency["x1", "x2"] == 1
    assert stability.substitutes("x1") == ("x2",)


def test_stability_selection_respects_false_positive_bound():
    false = []
    for seed in range(8):
        rng = np.random.default_rng(seed)
        x = rng.standard_normal((100, 60))
        result = cl.stability_selection(x, 2 * x[:, 0] - 2 * x[:, 1] + rng.standard_normal(100), pairs=20)
        assert {"x1", "x2"} <= set(result.selected)
        false.append(len(result.selected) - 2)
    assert np.mean(false) <= result.bound <= 1


def test_error_by_length_matches_lasso_refits(diabetes):
    lengths = cl.error_by_length(diabetes, "target", "lasso")
    assert lengths.terms[[0, -1]].tolist() == [0, 10]
    assert [len(cl.fit(diabetes, "target", cl.Lasso(lam)).selected) for lam in lengths.lam] == lengths.terms.tolist()
    assert_close(lengths.rmse.min(), cl.fit(diabetes, "target", cl.Lasso(refit=True)).tuning.rmse)
    assert lengths.rmse[2] < 1.06 * lengths.rmse.min()  # shrinkage would add 10%


def test_perturb_columns_shifts_ols_more_than_ridge(diabetes):
    moves = cl.perturb(diabetes, "target", ["ols", cl.Ridge(0.1)], errors={"s1": 3.0, "s2": 3.0}, draws=30)
    assert moves.shift["ols"] > 10 * moves.shift["ridge"] > 0


def test_perturb_default_row_has_largest_shift(diabetes):
    moves = cl.perturb(diabetes, "target", ["ols"], by=50)
    nudged = diabetes.with_columns(pl.col("target") + 50 * (pl.int_range(pl.len()) == moves.row["ols"]))
    assert_close(moves.change["ols"], cl.fit(nudged, "target").coef - cl.fit(diabetes, "target").coef, 1e-8)
    assert all(
        cl.perturb(diabetes, "target", ["ols"], row=row, by=50).shift["ols"] <= moves.shift["ols"]
        for row in range(0, 442, 9)
    )


def test_simulate_coefficients_match_refits():
    simulation = cl.simulate(0.9, (1, 2, 0), draws=5, remedies=[cl.Lasso(0.2), "ridge"])
    assert_close(np.corrcoef(simulation.x.T), 0.9 + 0.1 * np.eye(3))
    assert_close(simulation["lasso"].coef[3], cl.fit(simulation.x, simulation.y[3], cl.Lasso(0.2)).coef)
    assert_close(simulation["ridge"].coef[3], cl.fit(simulation.x, simulation.y[3], "ridge", cv=5).coef)


def test_perturb_input_of_combined_ratio_raises(diabetes):
    with pytest.raises(cl.InputError, match="computed from 's1'"):
        cl.perturb(diabetes, "target", [cl.Combine({"r": "s1 / s3"})], errors={"s1": 1})


def test_compare_is_independent_of_remedy_order(rng):
    a, b, noise = rng.uniform(1, 2, (3, 40))
    data, remedies = {"a": a, "b": b, "y": a / b + 0.3 * noise}, ["ols", cl.Combine({"q": "a/b"})]
    one, other = (cl.compare(data, "y", order, resamples=5, cv="loo") for order in (remedies, remedies[::-1]))
    assert set(one.tied) == set(other.tied)
    assert [(one[key].rmse, one[key].tied) for key in one] == [(other[key].rmse, other[key].tied) for key in one]


def test_stability_non_estimable_columns_have_nan_interval(rng):
    a, c, d, y = rng.standard_normal((4, 40))
    spread = cl.stability({"a": a, "b": a, "c": c, "d": d, "y": y}, "y", cl.Drop("d"), 20)
    assert np.isnan(spread.interval).any(axis=1).tolist() == [True, True, False, False]
    assert spread.to_dict()["low"][:2] == [None, None]
