"""Targets, weights and splits passed separately from a table: column identity and row alignment."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.model_selection import KFold, PredefinedSplit
from support import assert_close, format_ledger

import collinea as cl


@pytest.fixture
def d(rng):
    frame = pd.DataFrame(rng.standard_normal((60, 3)), columns=["a", "b", "y"]).assign(w=rng.uniform(1, 2, 60))
    frame.loc[0, "y"] = frame.loc[7, "w"] = np.nan
    return frame


KINDS = {
    "pandas": lambda d: (d, d["y"], d["w"]),
    "integer names": lambda d: (e := d.set_axis(range(4), axis=1), e[2], e[3]),
    "renamed": lambda d: (d, d["y"].rename("outcome"), d["w"].rename(None)),
    "bare arrays": lambda d: (d, d["y"].to_numpy(), d["w"].to_numpy()),
    "one-column frames": lambda d: (d, d[["y"]], d[["w"]]),
    "pyarrow": lambda d: (e := pa.Table.from_pandas(d), e["y"], e["w"]),
    "polars": lambda d: (e := pl.from_pandas(d), e["y"], e["w"]),
    "dict": lambda d: (e := {name: d[name].to_numpy() for name in d}, e["y"], e["w"]),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("stream", [False, True])
def test_fit_series_with_missing_value_matches_table_column(d, kind, stream):
    data, target, weights = KINDS[kind](d)
    assert_close(cl.fit(data, target, weights=weights, stream=stream).coef, cl.fit(d, "y", weights="w").coef)


def test_fit_target_derived_from_predictor_raises(d):
    for target in (np.exp(d["y"]), d["b"] > 0):
        with pytest.raises(cl.InputError, match="looks computed from"):
            cl.fit(d, target)
    assert cl.fit(d, np.exp(d["y"]), exclude="y").columns == ("a", "b", "w")
    assert "y" in cl.fit(d, d["y"].shift(-1)).columns
    assert "w" in cl.fit(d, "y", weights=2 / d["w"]).columns


def test_mismatched_pandas_indexes_raise(d):
    x, y, shuffled = d[["a", "b"]], d["y"], d["y"].sample(frac=1, random_state=0)
    for call in (
        lambda: cl.fit(x.iloc[1:], y.iloc[:-1]),
        lambda: cl.fit(x.iloc[30:], y.iloc[:30]),
        lambda: cl.fit({"a": d["a"], "y": shuffled}, "y"),
        lambda: cl.fit({"a": d["a"]}, shuffled),
        lambda: cl.fit(x.to_numpy(), y, weights=d["w"].iloc[::-1]),
        lambda: cl.fit(x, y, test=(x, shuffled)),
        lambda: cl.fit([(x, y), (x, shuffled)], "y"),
        lambda: cl.summarize(x, shuffled),
        lambda: cl.fit(x, y, "ridge", cv=pd.Series(np.arange(60) % 3).iloc[::-1]),
    ):
        with pytest.raises(cl.InputError, match="The index of"):
            call()
    dated = x.set_index(pd.date_range("2024-01-01", periods=60))
    assert_close(cl.fit(dated, y).coef, cl.fit(x, y).coef)
    assert_close(cl.fit(x.iloc[1:], y.iloc[:-1].to_numpy()).coef, cl.fit(x.to_numpy()[1:], y.to_numpy()[:-1]).coef)


def test_fit_streamed_pairs_aligns_columns_by_name(d):
    pairs = [(d[["a", "b"]][:30], d["y"][:30]), (d[["b", "a"]][30:], d["y"][30:])]
    assert cl.fit(pairs, "y").columns == ("a", "b")
    assert_close(cl.fit(iter(pairs), "y").coef, cl.fit(d, "y ~ a + b").coef)


def test_fit_excludes_pandas_index_from_predictors(d, tmp_path, rng):
    for name in (None, "patient"):
        indexed = d.set_index(pd.Index(rng.permutation(60) + 100, name=name))
        indexed.to_parquet(tmp_path / "d.parquet")
        arrow = pa.Table.from_pandas(indexed)
        for data in (indexed, arrow, arrow.to_batches()[0], tmp_path / "d.parquet", tmp_path, arrow.to_batches(25)):
            assert cl.fit(data, "y").columns == ("a", "b", "w")
    assert "Set aside patient, which holds the index" in format_ledger(cl.fit(arrow, "y"))
    assert "clustered by group" in str(cl.fit(arrow, "y", groups="patient"))


@pytest.mark.parametrize("unit", ["s", "ns"])
def test_fit_duration_column_is_independent_of_unit(d, unit):
    timed = d.assign(wait=pd.to_timedelta(np.arange(60), "s").as_unit(unit))
    for data in (timed, pa.Table.from_pandas(timed), {name: timed[name].to_numpy() for name in timed}):
        assert "Set aside wait, which holds durations" in format_ledger(cl.fit(data, "y"))
        assert_close(cl.fit(data, "y", time="wait").se, cl.fit(d.assign(wait=np.arange(60)), "y", time="wait").se)


def test_cv_accepts_generator_and_predefined_splits(d):
    labels = np.arange(60) // 20
    expected = cl.fit(d, "y", "ridge", cv=labels).tuning.mse
    for cv in (KFold(3).split(d), PredefinedSplit(labels)):
        assert_close(cl.fit(d, "y", "ridge", cv=cv).tuning.mse, expected)
    remedies = ["ols", cl.Combine({"q": "a/b"})]
    actual, listed = (cl.compare(d, "y", remedies, 5, cv) for cv in (KFold(3).split(d), labels))
    assert actual.to_dict() == listed.to_dict()
    with pytest.raises(cl.InputError, match="positions of rows"):
        cl.fit(d, "y", "ridge", cv=[([0, 1, 2], [70])])


def test_predict_unused_option_raises(d):
    with pytest.raises(cl.InputError, match="no use for weights"):
        cl.fit(d, "y").predict(d, weights="zz")
