"""`lag` and `diff`, against pandas."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from support import assert_close, run_cli

import collinea as cl

FORMULA = "diff(y) ~ lag(y) + lag(log(x), k=2) + diff(x) + I(x - lag(x, 3))"


@pytest.fixture
def panel(rng):
    index = pd.MultiIndex.from_product([list("abcd"), range(2000, 2020)], names=["firm", "year"])
    whole = pd.DataFrame({"x": rng.lognormal(size=80), "y": rng.standard_normal(80)}, index)
    whole.loc[[("b", 2005), *((firm, 2012) for firm in "abcd")]] = np.nan
    before = whole.groupby("firm").shift
    made = {"a": before(1).y, "b": np.log(before(2).x), "c": whole.x - before(1).x, "d": whole.x - before(3).x}
    made = pd.DataFrame(made | {"change": whole.y - before(1).y})
    order = rng.permutation(np.flatnonzero(whole.x.notna()))
    return whole.iloc[order].reset_index(), made.iloc[order]


def test_lag_respects_groups_and_missing_times(panel, tmp_path):
    table, made = panel
    model, plain = cl.fit(table, FORMULA, time="year", groups="firm"), cl.fit(made, "change")
    assert model.rows == plain.rows == len(table) - sum(entry.count for entry in model.ledger)
    assert_close(model.coef, plain.coef)
    model.save(tmp_path / "model.json")
    with pytest.warns(cl.UnpredictedRowsWarning):
        np.testing.assert_allclose(cl.load(tmp_path / "model.json").predict(table), plain.predict(made))
    assert_close(cl.fit(table, FORMULA, time="year", groups="firm", test=table).test_rmse, plain.train_rmse)


@pytest.mark.parametrize(
    ("formula", "options", "cause"),
    [
        (FORMULA, {}, "need time="),
        (FORMULA, {"time": "year"}, "give groups= too"),
        (FORMULA, {"time": "year", "groups": "firm", "stream": True}, "all rows in memory"),
        ("y ~ lag(x, 0)", {"time": "year", "groups": "firm"}, "whole number above 0"),
    ],
)
def test_lag_invalid_formula_or_options_raises(panel, formula, options, cause):
    with pytest.raises(cl.InputError, match=cause):
        cl.fit(panel[0], formula, **options)


def simulate_distributed_lags(rng, rows=300):
    x = np.cumsum(rng.standard_normal(rows + 2)) * 0.3 + rng.standard_normal(rows + 2) * 0.1
    table = pl.DataFrame({"x": x[2:], "x_1": x[1:-1], "x_2": x[:-2], "t": np.arange(rows)})
    return table.with_columns(y=x[2:] + 0.5 * x[1:-1] + 0.5 * x[:-2] + rng.standard_normal(rows))


def test_fit_distributed_lags_reports_lag_sum(rng):
    table, formula = simulate_distributed_lags(rng), "y ~ x + lag(x) + lag(x, 2)"
    model = cl.fit(table, formula, time="t", missing="error")
    assert "2 rows with no earlier time" in str(model) and "The sum of the effects of x, lag(x) and lag(x, 2)" in str(
        model
    )
    assert_close(model.lag_sums[0].estimate.value, model.coef.sum())
    assert model.lag_sums[0].estimate.interval[0] < 2 < model.lag_sums[0].estimate.interval[1]
    for analysis in (
        cl.analyze(table, formula, time="t", resamples=10),
        cl.analyze(table[2:], "y", time="t", resamples=10),
    ):
        assert_close(analysis.diagnosis.lag_sums[0].estimate.interval, model.lag_sums[0].estimate.interval)
        assert "The sum of the effects of x," in " ".join(analysis.advice.findings) and "usual" not in str(analysis)


def test_predict_command_computes_lags_across_files(rng, tmp_path):
    table = simulate_distributed_lags(rng, 40)
    (model := cl.fit(table, "y ~ lag(x)", time="t")).save(tmp_path / "model.json")
    for i, piece in enumerate(table.iter_slices(10)):
        piece.write_csv(tmp_path / f"{i}.csv")
    written = pl.read_csv(run_cli("predict", tmp_path / "model.json", tmp_path / "*.csv").stdout.encode())
    assert_close(written["prediction"][1:], model.intercept + model.coef * table["x"][:-1].to_numpy())


def test_differenced_formula_note_contains_only_fitted_terms(rng):
    table = pl.DataFrame(np.cumsum(rng.standard_normal((400, 3)), axis=0), ["a", "b", "y"]).with_columns(
        t=np.arange(400)
    )
    assert cl.fit(table, "y ~ a + b + t", cl.Drop("b"), time="t").notes[-1].endswith("diff(y) ~ diff(a)")
