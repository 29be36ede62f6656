"""A seeded subset of the conclusion benchmarks, and the wording of advice."""

import shlex
from functools import partial

import numpy as np
import polars as pl
import pytest
from support import DIABETES, assert_close, make_correlated_data, run_cli, run_cli_json

import collinea as cl
from benchmarks import conclusions


@pytest.mark.slow
@pytest.mark.parametrize("kind", [conclusions.measure_verdicts, conclusions.measure_bootstrap_sd_and_flags])
def test_conclusion_benchmarks_meet_targets(kind):
    assert [measure for measure in kind(20) if not measure.is_reached] == []


def test_advise_predict_dense_weak_signal_has_low_regret():
    regret, _, no_model, holds = conclusions.run_draws(
        partial(conclusions.evaluate_prediction_advice, conclusions.WORLDS["dense and weak, 120 × 10"]), 20
    ).T
    assert regret.mean() <= 0.03
    assert no_model.mean() <= 0.1
    assert holds.mean() >= 0.85


def test_advise_select_simulation_has_few_false_positives():
    false, found = conclusions.run_draws(partial(conclusions.evaluate_selection_advice, 150, 24, 0.75, 4, 4), 10).mean(
        axis=0
    )
    assert false <= 1
    assert found >= 0.9


def test_resampling_near_duplicate_rows_are_grouped(rng):
    x = rng.standard_normal((40, 30)).repeat(3, axis=0) + 0.01 * rng.standard_normal((120, 30))
    y, sets = rng.standard_normal(40).repeat(3), np.arange(120) // 3
    assert_close(cl.fit(x, y, "ridge").tuning.mse, cl.fit(x, y, "ridge", groups=3 * sets).tuning.mse)
    assert_close(cl.stability(x, y, "ridge", 10).coef_std, cl.stability(x, y, "ridge", 10, groups=3 * sets).coef_std)
    held = cl.fit(x, y, test=0.25).ledger[-1].rows
    assert set(np.bincount(sets[list(held)])) == {0, 3}


@pytest.mark.parametrize(
    "make",
    [
        lambda rng: rng.integers(0, 3, (300, 5)) * 1.0,
        lambda rng: make_correlated_data(rng, 300, 4, 0.9999)[0],
        lambda rng: rng.standard_normal((200, 1)),
        lambda rng: np.exp(2 * rng.standard_normal((150, 6))) * (rng.random((150, 6)) < 0.2),
    ],
)
def test_stability_independent_rows_rarely_reports_near_duplicates(rng, make):
    found = [cl.stability(x := make(rng), rng.standard_normal(len(x)), resamples=2).ledger for _ in range(20)]
    assert sum("near-copies" in str(entry) for ledger in found for entry in ledger) <= 1


def test_check_flags_only_deviations_that_affect_prediction(rng):
    a, b, unused = rng.standard_normal((3, 200))
    x = np.column_stack([a, b, a + b, unused])
    model = cl.fit(x, 3 * a + rng.standard_normal(200), cl.Lasso(0.5))
    assert model.check(np.array([[1, 1, 2.001, 0], [1, 1, 2, 50], [1, 1, 0, 0], [50, 0, 50, 0]])).flagged.tolist() == [
        False,
        False,
        True,
        True,
    ]


@pytest.mark.parametrize("goal", ["explain", "predict", "select"])
def test_advice_printed_code_and_command_are_executable(houses, tmp_path, goal):
    data = houses.rename({"area": "floor area, all"}).with_columns(w=pl.Series(np.linspace(1, 2, 240)))
    data.write_csv(file := tmp_path / "my houses.csv")
    advice = cl.analyze(data, "price", goal, weights="w", exclude=["pool"], resamples=10, repeats=1).advice
    assert advice.next_step.endswith(advice.call)
    assert "--" not in str(advice)
    model = eval(advice.call, {"cl": cl, "data": data})
    flags = (
        "analyze",
        file,
        "-t",
        "price",
        "--goal",
        goal,
        "--weights",
        "w",
        "--exclude",
        "pool",
        "--resamples",
        10,
        "--repeats",
        1,
    )
    printed = run_cli(*flags).stdout
    command = printed[printed.index("  collinea fit") :].partition("\n\n")[0].replace("\\\n", "")
    assert "cl." not in printed
    assert_close(list(run_cli_json(*shlex.split(command)[1:])["coef"].values()), model.coef)


def test_analyze_command_output_depends_on_goal_and_full_flag():
    flags = ("analyze", DIABETES, "-t", "target", "--resamples", 10, "--repeats", 1)
    explain, predict, full = (run_cli(*flags, *more).stdout for more in ((), ("--goal", "predict"), ("--full",)))
    assert [("Coefficients" in text, "Remedies\n" in text) for text in (explain, predict, full)] == [
        (True, False),
        (False, True),
        (True, True),
    ]
    assert explain.endswith("--full gives the rest.\n")
    assert "weight" not in full
    assert "effort" not in full


def test_str_many_long_names_stays_within_line_limit(rng):
    x, y = make_correlated_data(rng, 400, 60, 0.97, size=3)
    table = {f"customer_satisfaction_price_2018_weighted_average_{j}": column for j, column in enumerate(x.T)} | {
        "y": y
    }
    for result in (cl.analyze(table, "y", resamples=10, repeats=1), cl.diagnose(table, "y"), cl.fit(table, "y")):
        assert len(str(result).splitlines()) <= 66


def test_diagnose_column_and_logarithm_reports_one_curve(rng):
    x = rng.uniform(1, 9, 4000)
    table = {"x": x, "lx": np.log10(100 * x).round(6), "y": 4 * np.log(x) - x + 0.2 * rng.standard_normal(4000)}
    diagnosis = cl.diagnose(table, "y")
    [curve] = diagnosis.curves
    assert not diagnosis.ties
    assert all(abs(slope.value - (4 / at - 1)) < 4 * slope.se for at, slope in curve.slopes)
    assert curve.turns[0].interval[0] - 0.02 < 4 < curve.turns[0].interval[1] + 0.02 < 4.2


def test_diagnose_near_exact_target_starts_with_notice(rng):
    x = rng.uniform(0, 10, (200, 3))
    assert str(cl.diagnose(x, x.mean(axis=1).round(1))).startswith("The columns give y almost exactly")


def test_analyze_poisson_outlier_reports_extreme_prediction(rng):
    x = rng.standard_normal((80, 2))
    y, x[5, 0] = rng.poisson(np.exp(1 + x @ [0.6, 0.6])), 300
    advice = cl.analyze(x, y, "predict", family="poisson", resamples=2, repeats=1).advice
    assert advice.headline.startswith("Some held-out row is predicted wildly")


def test_analyze_null_effects_advises_least_squares(rng):
    x = make_correlated_data(rng, 100, 4, 0.98)[0]
    assert cl.analyze(x, rng.standard_normal(100), resamples=20, repeats=1).advice.remedy == cl.LeastSquares()


def test_analyze_separation_by_rare_levels_is_attributed_to_chance(rng):
    table = {"f": [f"l{j}" for j in rng.integers(0, 35, 120)], "x": rng.standard_normal(120)}
    analysis = cl.analyze(table | {"y": rng.integers(0, 2, 120)}, "y", remedies=["ridge"], resamples=2, repeats=1)
    assert "levels of f together predict" in analysis.advice.headline
    assert "by chance" in analysis.advice.step
    assert not analysis.diagnosis.joint_tests


def test_importance_rare_levels_reports_no_near_duplicates(rng):
    for _ in range(10):
        table = dict(zip("yabc", rng.standard_normal((4, 60))), f=rng.choice(list("ABCDEFGHIJKL"), 60).tolist())
        shares = cl.importance(table, "y")
        assert not any("near-copies" in str(entry) for entry in shares.ledger)
        assert "by chance" in shares.notes[0]


def test_advice_call_preserves_rule_and_bounds(diabetes):
    quick = {"resamples": 20, "repeats": 1}
    analysis = cl.analyze(diabetes, "target", "predict", remedies=["lasso"], rule="1se", cv=5, **quick)
    advised = eval(analysis.advice.call, {"cl": cl, "data": diabetes})
    assert advised.setting == pytest.approx(analysis.comparison["lasso"].model.setting)
    assert cl.analyze(diabetes, "target", remedies=[cl.Ridge(lower={"s1": 0})], **quick).advice.remedy.lower == {
        "s1": 0
    }


@pytest.mark.slow
def test_advise_select_heteroskedastic_noise_has_few_false_positives():
    draw = partial(conclusions.evaluate_selection_advice, 200, 20, 0.0, 4, 4, is_uneven=True)
    false, found = conclusions.run_draws(draw, 60).mean(axis=0)
    assert false <= 0.05
    assert found >= 0.9


def test_analyze_exact_fit_advises_least_squares_for_all_seeds(rng):
    x = rng.standard_normal((200, 4))
    x = np.column_stack([x, x[:, 0] + x[:, 1]])
    for seed in range(4):
        advice = cl.analyze(x, x[:, 0] - x[:, 2], "predict", resamples=5, repeats=1, seed=seed).advice
        assert advice.remedy == cl.LeastSquares()
        assert not any("more error" in finding for finding in advice.findings)


def test_analyze_best_remedy_drop_headline_counts_columns(rng):
    x = rng.standard_normal((30, 12))
    remedies = ["ols", cl.Drop(*(f"x{j}" for j in range(2, 13)))]
    advice = cl.analyze(x, 3 * x[:, 0] + rng.standard_normal(30), "predict", remedies=remedies, resamples=5).advice
    assert advice.headline.startswith("Drop 11 columns, since doing so predicts best.")


def test_diagnose_complete_separation_reports_all_rows(rng):
    x = np.column_stack([rng.standard_normal((40, 2)), np.ones(40)])
    assert cl.diagnose(x, x[:, 0] > 0).separation.endswith("in all 40 rows, so no unpenalised fit exists.")
