"""Predictions in batches: bounded memory, any source, and the same numbers as one batch gives."""

import tracemalloc
import warnings

import numpy as np
import polars as pl
import pytest
from support import assert_close, run_cli

import collinea as cl
from collinea.design import new_data


def build_table(rng, row_count, level_count):
    levels = np.resize(np.arange(level_count), row_count)
    return pl.DataFrame({"g": levels, "x": rng.normal(size=row_count), "y": rng.normal(size=row_count)})


def test_predict_many_levels_needs_a_fraction_of_the_dense_matrix(rng):
    model, table = cl.fit(build_table(rng, 1200, 400), "y ~ x + C(g)"), build_table(rng, 100_000, 400)
    tracemalloc.start()
    predictions = model.predict(table)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 8 * len(table) * len(model.columns) / 5
    level_effects = np.append(0, model.coef[1:])
    assert_close(predictions, model.intercept + model.coef[0] * table["x"] + level_effects[table["g"]])


def compute_outputs(model, table, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        arrays = [model.predict(table, **options), model.predict_interval(table, **options)]
    assert {warning.filename for warning in caught} == {__file__}
    check = model.check(table, **options)
    return [*arrays, check.leverage, check.rows], check.reason, [str(warning.message) for warning in caught]


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x + C(g)", {"missing": "impute"}),
        ("y ~ x * C(g) + lag(x)", {"time": "t"}),
        ("y ~ x + x^2 + offset(t) | g", {}),
        ("y ~ x + C(g) + t", {"remedy": cl.Drop("t")}),
    ],
)
def test_predict_small_batches_equal_one_batch(monkeypatch, rng, formula, options):
    table = build_table(rng, 120, 12).with_columns(t=np.arange(120))
    table = table.with_columns(table["x"].clone().scatter([3, 70], None))
    model, new_table = cl.fit(table, formula, **options), table.with_columns(table["g"].clone().scatter([9, 99], 77))
    offset = {"offset": np.arange(120.0)} if "offset" in formula else {}
    expected_arrays, *expected_texts = compute_outputs(model, new_table, **offset)
    monkeypatch.setattr(new_data, "split_into_batches", lambda row_count, *_: new_data.split_into_chunks(row_count, 7))
    arrays, *texts = compute_outputs(model, new_table, **offset)
    assert texts == expected_texts
    for array, expected in zip(arrays, expected_arrays):
        np.testing.assert_allclose(array, expected, rtol=1e-10, atol=1e-12)


@pytest.mark.filterwarnings("ignore::collinea.UnpredictedRowsWarning")
@pytest.mark.parametrize("formula", ["y ~ x + C(g)", "y ~ lag(x) + C(g)"])
def test_predict_streamed_source_equals_the_table(tmp_path, rng, formula):
    table = build_table(rng, 60, 3).with_columns(t=np.arange(60))
    model, batches = cl.fit(table, formula, time="t"), list(table.iter_slices(25))
    for index, batch in enumerate(batches):
        batch.write_csv(tmp_path / f"{index}.csv")
    paths = sorted(tmp_path.iterdir())
    for source in (tmp_path, str(tmp_path / "*.csv"), paths, list(map(str, paths)), batches, table.lazy()):
        np.testing.assert_allclose(model.predict(source), model.predict(table))
        np.testing.assert_allclose(model.predict_interval(source), model.predict_interval(table))
        assert model.check(source).to_dict()["flagged"] == model.check(table).to_dict()["flagged"]


def test_predict_command_copies_the_rows_of_each_batch(tmp_path, monkeypatch, rng):
    table = build_table(rng, 60, 3)
    table.write_csv(tmp_path / "rows.csv")
    (model := cl.fit(table, "y ~ x + C(g)")).save(tmp_path / "model.json")
    monkeypatch.setattr(new_data, "split_into_batches", lambda row_count, *_: new_data.split_into_chunks(row_count, 7))
    written = pl.read_csv(
        run_cli("predict", tmp_path / "model.json", tmp_path / "rows.csv", "--copy", "y").stdout.encode()
    )
    assert_close(written["y"], table["y"])
    assert_close(written["prediction"], model.predict(table))
