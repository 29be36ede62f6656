import numpy as np
import pytest
from support import load_r_reference, make_correlated_data, needs_reference

import collinea as cl
from benchmarks.problems import simulate_block_columns


def is_as_good_as_the_best(analysis):
    return analysis.comparison[analysis.advice.remedy].error <= 1.01 * min(
        o.error for o in analysis.comparison.values()
    )


def test_analyze_diabetes_reports_collinear_group_and_caveats(diabetes):
    analysis = cl.analyze(diabetes, "target")
    advice, text = analysis.advice, " ".join(str(analysis).split())
    assert text.startswith("s1, s2, s3 and s5 are tied")
    assert advice.may_not_quote == ("s1", "s2", "s3", "s4")
    assert {"sex", "bmi", "bp"} <= set(advice.may_quote)
    assert advice.remedy.name == "ridge"
    assert 0.02 < advice.remedy.lam < 0.045
    assert all(54.5 < outcome.rmse < 55.5 for outcome in analysis.comparison.values())
    assert analysis.comparison["drop"].remedy == cl.Drop("s1")
    for phrase in (
        "predict equally well",
        "disagree on s1",
        "is biased",
        "can disagree",
        "shows cause",
        "bounds (lower=",
    ):
        assert phrase in text
    assert max(map(len, str(analysis).splitlines())) <= 100


def test_analyze_predict_many_rows_advises_least_squares(diabetes):
    advice = cl.analyze(diabetes, "target", "predict").advice
    assert advice.remedy == cl.LeastSquares()
    assert advice.headline.startswith("Do nothing")
    assert "only new data" in advice.limits[0]


@pytest.mark.parametrize("seed", range(4))
def test_analyze_predict_few_rows_advises_regularization(diabetes, seed):
    rows = np.random.default_rng(seed).permutation(442)[:30]
    analysis = cl.analyze(diabetes[rows], "target", "predict", resamples=2)
    assert analysis.advice.remedy != cl.LeastSquares()
    assert is_as_good_as_the_best(analysis)


def test_analyze_select_diabetes_returns_small_shortlist(diabetes):
    advice = cl.analyze(diabetes, "target", "select").advice
    assert {"bmi", "s5", "bp"} <= set(advice.shortlist.columns)
    assert len(advice.shortlist.columns) <= 7
    assert advice.shortlist.rmse < 1.05 * advice.shortlist.best_rmse
    assert set(cl.fit(diabetes, "target", advice.remedy).selected) == set(advice.shortlist.columns)
    assert "not been shown to be irrelevant" in advice.limits[0]
    assert len(cl.analyze(diabetes, "target", "select", max_terms=2).advice.shortlist.columns) <= 2


def test_analyze_longley_marks_collinear_columns_uninterpretable():
    predict = cl.analyze(cl.datasets.longley(), "TOTEMP", "predict")
    explain = predict.advise("explain")
    assert {"GNP", "POP", "YEAR", "GNPDEFL"} <= set(explain.may_not_quote)
    assert "ARMED" in explain.may_quote
    assert is_as_good_as_the_best(predict)
    assert "forward in time" in cl.analyze(cl.datasets.longley(), "TOTEMP", time="YEAR").comparison.splits


@needs_reference
def test_analyze_predict_spectra_advises_best_remedy_and_mentions_pls():
    analysis = cl.analyze(load_r_reference("gasoline")[1], "octane", "predict")
    assert is_as_good_as_the_best(analysis)
    assert "PLS with" in str(analysis.advice)
    assert analysis.comparison["ridge"].rmse < 0.3


def test_analyze_five_rows_reports_coefficient_sum():
    advice = cl.analyze(cl.datasets.five_rows(), "y", scale=False).advice
    assert "do not say how to divide" in advice.headline
    assert any("sum" in finding and "1.97" in finding for finding in advice.findings)
    assert not any("No remedy" in finding for finding in advice.findings)


def test_analyze_uncorrelated_columns_reports_no_collinearity(rng):
    x, y = make_correlated_data(rng, 300, 5, 0)
    analysis = cl.analyze(x, y)
    assert analysis.advice.headline.startswith("There is no collinearity")
    assert analysis.advice.remedy == cl.LeastSquares()
    assert "drop" not in analysis.comparison
    assert len(str(analysis).splitlines()) < 45


def test_analyze_derived_column_advises_drop_unless_protected(houses):
    advice = cl.analyze(houses, "price", resamples=50).advice
    assert advice.remedy == cl.Drop("area")
    assert "absorb" in advice.limits[0]
    protected = cl.analyze(houses, "price", resamples=50, protect=["area"])
    assert "area" not in protected.advice.remedy.columns + protected.comparison["drop"].remedy.columns


def test_analyze_pure_noise_advises_no_remedy(rng):
    x, y = rng.standard_normal((200, 6)), rng.standard_normal(200)
    for goal in ("predict", "select"):
        assert cl.analyze(x, y, goal, resamples=20).advice.remedy is None


def test_analyze_binary_target_as_gaussian_adds_notice(houses):
    advice = cl.analyze(houses, "pool", resamples=20, repeats=1, family="gaussian").advice
    assert "linear in the probability" in advice.notices[0]


def test_analyze_ten_thousand_grouped_columns_advises_sparse_penalty(rng):
    x = simulate_block_columns(400, 10_000, 0.95, 10, rng)
    used = np.array([5, 1203, 4447, 7771, 9990])
    analysis = cl.analyze(
        x, x[:, used] @ [2, -2, 1.5, 1.5, -1] + rng.standard_normal(400), "select", cv=3, resamples=10
    )
    listed = analysis.advice.shortlist.entries
    assert {(int(entry.column[1:]) - 1) // 10 for entry in listed if entry.group_frequency > 0.9} == set(used // 10)
    assert all(len(entry.substitutes) == 9 for entry in listed)
    assert analysis.comparison.best in ("lasso", "enet")
    assert "keeping the settings" in analysis.method[1]
    assert analysis.advise("predict").remedy.name in ("lasso", "enet")
    assert "Do not quote any single coefficient" in analysis.advise("explain").headline


def test_analyze_dependency_with_one_outlier_marks_columns_uninterpretable(rng):
    a, b, c, noise = rng.standard_normal((4, 100))
    table = {"a": a, "b": b, "total": a + b + 50 * (np.arange(100) == 3), "c": c, "y": a + c + 0.1 * noise}
    advice = cl.analyze(table, "y", resamples=20, repeats=1).advice
    assert (advice.may_quote, advice.may_not_quote) == (("c",), ("a", "b", "total"))
    assert advice.next_step.startswith("Correct row 3 first")


def test_analyze_exactly_determined_target_adds_notice(houses):
    assert "give area exactly" in cl.analyze(houses, "area", resamples=5, repeats=1).advice.notices[0]
