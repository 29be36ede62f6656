"""A saved summary does not expose any input row."""

import base64
import json

import numpy as np
import polars as pl
import pytest
from support import assert_close

import collinea as cl


def load_summary_arrays(path):
    record = json.loads(path.read_text())
    names = ("keys", "weight", "origin", "offset", "factor")
    return [np.frombuffer(base64.b64decode(record[name]["data"])).reshape(record[name]["shape"]) for name in names]


@pytest.mark.parametrize(
    "options", [{}, {"groups": "g"}, {"time": "t"}, {"groups": "g", "time": "t"}, {"weights": "w"}]
)
def test_saved_summary_contains_no_input_row(tmp_path, diabetes, options):
    row = pl.int_range(442)
    table = diabetes.with_columns(g=row % 100, t=row // 3, w=row % 3 * 20 + 1).select(
        *diabetes.columns, *options.values()
    )
    cl.summarize(table, "target", **options).save(path := tmp_path / "summary.json")
    _, weight, origin, offset, factor = load_summary_arrays(path)
    counts = json.loads(path.read_text())["rows"]
    assert min(counts) >= 10 and sum(counts) == 442 and len(counts) >= 9
    assert "weights" in options or weight.tolist() == counts
    mean = (origin + offset)[:, None]
    candidates = np.concatenate([origin[:, None], mean + factor, mean - factor], axis=1).reshape(-1, 11)
    assert np.abs(candidates[:, None] - diabetes.to_numpy()).max(axis=2).min() > 0.01
    assert_close(cl.fit(cl.load(path)).coef, cl.fit(table, "target", **options).coef)
    assert cl.fit(cl.load(path), remedy="ridge").tuning.rmse < 60


def test_save_summary_too_few_rows_raises(tmp_path, diabetes):
    with pytest.raises(cl.InputError, match="could be read from its file"):
        cl.summarize(diabetes[:9], "target").save(tmp_path / "summary.json")


@pytest.mark.parametrize("side", ["groups", "time"])
def test_bucket_pooling_keeps_groups_and_times_whole(tmp_path, rng, side):
    """Each unit has an indicator among the predictors, so a bucket's means show which units it holds."""
    unit = np.tile(np.arange(40), 6)
    table = pl.DataFrame(np.eye(40)[unit]).with_columns(unit=pl.Series(unit), y=pl.Series(rng.random(240)))
    for name, piece in (("a", table[:100]), ("b", table[100:])):
        cl.summarize(piece, "y", **{side: "unit"}).save(tmp_path / name)
    cl.load(tmp_path / "a").merge(cl.load(tmp_path / "b"), cl.summarize(table, "y", **{side: "unit"})).save(
        tmp_path / "all"
    )
    _, _, origin, offset, _ = load_summary_arrays(tmp_path / "all")
    assert len(origin) > 1
    assert (((origin + offset)[:, :40] > 1e-9).sum(axis=0) == 1).all()


def test_saved_summary_allows_changing_intercept_option(houses, tmp_path):
    cl.summarize(houses, "price ~ cars + kind", intercept=False).save(tmp_path / "summary.json")
    summary = cl.load(tmp_path / "summary.json")
    assert_close(cl.fit(summary).coef, cl.fit(houses, "price ~ cars + kind", intercept=False).coef)
    assert_close(cl.fit(summary, intercept=True).coef, cl.fit(houses, "price ~ cars + kind").coef)
    with pytest.raises(cl.InputError, match="has no intercept"):
        cl.fit(cl.summarize(houses, "price ~ 0 + cars"), intercept=True)
