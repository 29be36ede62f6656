"""Imputation of missing values from the other predictors."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from support import FIXTURES, assert_close, format_ledger, make_correlated_data, seeds, stack_columns

import collinea as cl
from benchmarks import calibration


def get_imputed_matrix(model, data):
    return model.encode(data).x


def impute_by_reference_em(x, steps=300):
    is_missing, x, errors = np.isnan(x), np.where(np.isnan(x), np.nanmean(x, axis=0), x), 0
    for _ in range(steps):
        mean, covariance, errors = x.mean(axis=0), np.cov(x.T, bias=True) + errors / len(x), np.zeros((x.shape[1],) * 2)
        for row, gap in zip(x, is_missing):
            slopes = np.linalg.solve(covariance[~gap][:, ~gap], covariance[~gap][:, gap])
            row[gap] = mean[gap] + (row - mean)[~gap] @ slopes
            errors[np.ix_(gap, gap)] += covariance[gap][:, gap] - covariance[gap][:, ~gap] @ slopes
    return x


@settings(max_examples=5)
@given(seeds)
def test_fills_equal_plain_em_in_any_units_and_whatever_the_target(seed):
    rng = np.random.default_rng(seed)
    x, y = make_correlated_data(rng, 70, 4, 0.8)
    x[rng.random(x.shape) < 0.15] = np.nan
    model, units = cl.fit(x, y, missing="impute"), np.array([1e-6, 1, 1e5, -3])
    assert_close(get_imputed_matrix(model, x), impute_by_reference_em(x, 100), 1e-6)
    assert_close(model.coef, cl.fit(get_imputed_matrix(model, x), y).coef)
    assert np.array_equal(
        get_imputed_matrix(cl.fit(x, rng.permutation(y), missing="impute"), x), get_imputed_matrix(model, x)
    )
    assert_close(cl.fit(x[:, ::-1] * units + 7 * units, y, missing="impute").coef * units, model.coef[::-1], 1e-8)


@pytest.mark.parametrize("missing", ["impute", "level"])
def test_impute_does_not_bias_correlated_coefficients(rng, missing):
    x = make_correlated_data(rng, 20_000, 2, 0.9)[0]
    y = x[:, 1] + rng.standard_normal(len(x))
    x[rng.random(len(x)) < 0.2, 1] = np.nan
    diagnosis = cl.diagnose(x, y, missing=missing)
    np.testing.assert_allclose(diagnosis.coef[:2], [0, 1], atol=0.06)
    assert diagnosis.vif["x1"] > 5


def test_impute_preserves_exact_dependency(rng):
    x, y = make_correlated_data(rng, 200, 4)
    x = stack_columns(x, 1e3 + x[:, 0] + 2 * x[:, 1])
    x[rng.random(x.shape) < 0.15] = np.nan
    diagnosis = cl.diagnose(x, y, missing="impute")
    assert str(diagnosis.dependencies[0]) == "x5 = x1 + 2·x2 + 1,000"
    assert diagnosis.get_columns_with_verdict("not estimable") == ("x1", "x2", "x5")


@pytest.mark.parametrize("shape", [(60, 600), (40, 30)], ids=str)
def test_impute_few_rows_uses_correlated_columns(rng, shape):
    x, y = make_correlated_data(rng, *shape)
    x[:, -8:] = rng.standard_normal((shape[0], 8))
    is_missing = rng.random(x.shape) < 0.08
    errors = (
        get_imputed_matrix(
            cl.fit(incomplete := np.where(is_missing, np.nan, x), y, cl.Ridge(1), missing="impute"), incomplete
        )
        - x
    ) ** 2
    assert errors[:, :-10][is_missing[:, :-10]].mean() < 0.2  # the mean would give 1, and the true regression 0.07
    assert errors[:, -8:][is_missing[:, -8:]].mean() < 1.5 * np.square(x[:, -8:][is_missing[:, -8:]]).mean()


def test_impute_with_fixed_effects_preserves_coef_and_estimability(rng):
    unit = np.arange(4000) // 8
    x = make_correlated_data(rng, 4000, 2, 0.5)[0] + 5 * rng.standard_normal((500, 2))[unit]
    y, x = x[:, 1] + 0.3 * rng.standard_normal(4000), stack_columns(x, rng.random(500)[unit])
    x[:, 1:][rng.random((4000, 2)) < 0.3] = np.nan
    diagnosis = cl.diagnose(x, y, absorb=unit, missing="impute")
    np.testing.assert_allclose(diagnosis.coef[:2], [0, 1], atol=0.05)
    assert diagnosis.verdicts["x3"] == "not estimable"
    assert (diagnosis.se[:2] < 0.05).all()


def test_imputation_variance_is_required_for_interval_coverage(monkeypatch):
    def simulate_design(rng):
        return calibration.simulate_missing_values(rng, "impute", 0.45, 0.05, by_x1=True)

    record = calibration.measure_coverage(simulate_design, 200)
    assert record.misleads <= calibration.MAX_MISS_RATE
    assert record.offered >= calibration.MIN_OFFERED_FRACTION
    monkeypatch.setattr("collinea.design.imputer._compute_imputation_variance", lambda *_: None)
    assert calibration.measure_coverage(simulate_design, 200).misleads > 0.15


def test_impute_sorted_stream_samples_all_batches(rng, monkeypatch, tmp_path):
    monkeypatch.setattr("collinea.design.imputer._MAX_SAMPLE_CELLS", 1)
    x, y = make_correlated_data(rng, 50_000, 3)
    table = pl.DataFrame(x, ["a", "b", "c"]).with_columns(y=y, shop=np.where(x[:, 2] > 0, "u", "v")).sort("shop")
    table = table.with_columns(pl.when(pl.Series(rng.random(50_000) > 0.2)).then(name).alias(name) for name in "ab")
    whole, summary = cl.fit(table, "y", missing="impute"), cl.summarize(table, "y", missing="impute", batch_rows=7000)
    streamed = cl.fit(summary)
    assert_close(streamed.coef, whole.coef, 1e-8)
    assert not streamed.notes
    summary.save(tmp_path / "summary.json")
    cl.fit(cl.load(tmp_path / "summary.json")).save(tmp_path / "model.json")
    loaded = cl.load(tmp_path / "model.json")
    assert_close(loaded.predict(table), whole.predict(table), 1e-8)
    np.testing.assert_allclose(loaded.se, whole.se, rtol=0.2)
    assert np.abs(cl.fit(table.iter_slices(9000), "y", missing="impute").coef - whole.coef).max() < 0.05
    late = table.with_columns(pl.when(pl.int_range(50_000) > 30_000).then("a").alias("a"))
    with pytest.raises(cl.InputError, match="a has no value in the"):
        cl.fit(late.iter_slices(9000), "y", missing="impute")


def test_merge_imputed_summaries_approximates_full_fit(rng):
    x, y = make_correlated_data(rng, 12_000, 4, 0.9)
    x[rng.random(len(x)) < 0.4, 1] = np.nan
    first, *rest = (cl.summarize(x[k::4], y[k::4], missing="impute") for k in range(4))
    whole = cl.fit(x, y, missing="impute")
    merged = cl.fit(first.merge(*rest))
    assert (np.abs(merged.coef - whole.coef) < whole.se).all()
    np.testing.assert_allclose(merged.se, whole.se, rtol=0.1)


def test_load_version_1_summary_keeps_mean_imputation(houses):
    model = cl.fit(cl.load(FIXTURES / "summary-1-gaps.json"), remedy=cl.Ridge(0.1))
    assert_close(model.coef, [4.5337779396919275, 0.018032459460667692, -10.065938047552873, 13.715531691327005], 1e-12)
    incomplete = houses.with_columns(
        houses["kind"].clone().scatter(range(20), None), houses["garage"].clone().scatter(range(10, 40), None)
    )
    assert_close(
        model.predict(incomplete)[[0, 15, 30]], [144.68216008021656, 159.83094824057417, 152.70096471823632], 1e-12
    )
    assert "Summarise the rows again" in format_ledger(model)


def test_impute_table_sorted_by_factor_with_missing_values(rng):
    x, y = make_correlated_data(rng, 60_000, 2)
    shop = pl.Series(np.repeat(list("uvw"), 20_000))
    table = pl.DataFrame(x).with_columns(
        y=y + 5 * (shop == "v").to_numpy(), shop=shop.scatter(range(0, 60_000, 3), None)
    )
    assert (cl.fit(table, "y", missing="impute").se[:2] < 2 * cl.fit(table, "y").se[:2]).all()
    with pytest.raises(cl.InputError, match="shop has gaps, and its level"):
        cl.fit(iter([table]), "y", missing="impute")
    with pytest.raises(cl.InputError, match="has no value in"):
        cl.summarize(table.with_columns(z=np.nan), "y ~ column_0 + log(z)", missing="impute")
