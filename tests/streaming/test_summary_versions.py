"""Summaries that earlier versions wrote give the numbers that those versions gave."""

import json

import polars as pl
import pytest
from support import FIXTURES, assert_close

import collinea as cl

DIRECTORY = FIXTURES / "summaries"
pytestmark = pytest.mark.parametrize("version", [1, 2, 3])
parametrize_design = pytest.mark.parametrize("design", ["groups", "time", "weights", "panel"])


@parametrize_design
def test_load_summary_any_version_fits_as_when_it_was_written(design, version):
    summary = cl.load(DIRECTORY / f"{design}-{version}.json")
    expected = json.loads((DIRECTORY / f"{design}-{version}.expected.json").read_text())
    least_squares, ridge = cl.fit(summary), cl.fit(summary, remedy=cl.Ridge([0.01, 0.1, 1.0]), cv=3)
    assert (summary.rows, list(least_squares.columns)) == (expected["rows"], expected["columns"])
    for name in ("intercept", "coef", "train_rmse"):
        assert_close(getattr(least_squares, name), expected[name], 1e-12)
    assert_close(ridge.coef, expected["ridge_coef"], 1e-12)
    assert_close(ridge.tuning.mse, expected["ridge_mse"], 1e-12)


@parametrize_design
def test_save_loaded_summary_writes_version_3_with_the_same_fit(tmp_path, design, version):
    summary = cl.load(DIRECTORY / f"{design}-{version}.json")
    summary.save(path := tmp_path / "summary.json")
    record = json.loads(path.read_text())
    assert (record["version"], record["seen"]) == (3, {"values": []})
    assert min(record["rows"]) >= 10
    assert_close(cl.fit(cl.load(path)).coef, cl.fit(summary).coef, 1e-12)


def test_merge_loaded_summary_with_new_rows_fits_like_the_table(version):
    table = pl.read_csv(DIRECTORY / "table.csv").select("x", "z", "kind", "y", "unit")
    merged = cl.load(DIRECTORY / f"groups-{version}.json") + cl.summarize(table[:90], "y", groups="unit", buckets=10)
    assert_close(cl.fit(merged).coef, cl.fit(pl.concat([table, table[:90]]), "y", groups="unit").coef)
