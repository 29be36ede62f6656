"""Directories, merges and streams account for every file, column, unit and row."""

import bz2
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close, format_ledger, run_cli, write_data_file

import collinea as cl


def test_fit_directory_reads_partition_columns(tmp_path, rng):
    site = rng.integers(0, 3, 300)
    x = site + 0.3 * rng.standard_normal(300)
    frame = pd.DataFrame(
        {"site": np.array(["a b", "c/d", "e"])[site], "year": 2020 + site % 2 * rng.integers(0, 3, 300), "x": x}
    )
    frame = frame.assign(y=x - 3 * site + 0.1 * rng.standard_normal(300))
    frame.to_parquet(directory := tmp_path / "d", partition_cols=["site", "year"])
    clean = cl.fit(frame, "y")
    assert abs(clean.coef[-1] - 1) < 0.1
    for source in (directory, f"{directory}/*", f"{directory}/**/*.parquet", sorted(directory.rglob("*.parquet"))):
        model = cl.fit(source, "y")
        assert_close([model.coef[model.columns.index(name)] for name in clean.columns], clean.coef)
    clean.save(tmp_path / "model.json")
    assert "Wrote 300 rows" in run_cli("predict", tmp_path / "model.json", directory).stderr


def test_fit_directory_reads_or_reports_every_file(tmp_path):
    content = "x,y\n1,2\n2,5\n4,4\n"
    for name in ("1.csv", "3.dat", "4.bak", "_5.csv", "_SUCCESS", ".hidden.csv"):
        write_data_file(tmp_path, content, name)
    write_data_file(tmp_path, bz2.compress(content.encode()), "2.csv.bz2")
    model = cl.fit(tmp_path, "y")
    assert model.rows == 9
    assert [name for name in ("4.bak", "_5.csv", "_SUCCESS", "hidden") if name in format_ledger(model)] == [
        "4.bak",
        "_5.csv",
    ]


def test_mismatched_measurement_units_across_batches_raise(tmp_path):
    def make_table(unit):
        return {"mass": [f"{i}{unit}" for i in (12, 20, 41)], "y": [2, 4, 9]}

    for first, second in ((" kg", " lb"), ("%", ""), ("", "%")):
        with pytest.raises(cl.InputError, match="Column 'mass'"):
            cl.summarize(make_table(first), "y").merge(cl.summarize(make_table(second), "y"))
        for name, unit in (("a.csv", first), ("b.csv", second)):
            pl.DataFrame(make_table(unit)).write_csv(tmp_path / name)
        with pytest.raises(cl.InputError, match="Column 'mass'"):
            cl.fit(tmp_path, "y")
        for new in (tmp_path / "b.csv", make_table(second)):
            with pytest.raises(cl.InputError, match="Column 'mass'"):
                cl.fit(make_table(first), "y").predict(new)
    percent = cl.fit(make_table("%"), "y")
    assert_close(percent.predict({"mass": [0.12]}), percent.predict({"mass": ["12%"]}))
    with pytest.raises(cl.InputError, match="bare numbers"):
        percent.predict({"mass": [12]})
    with pytest.raises(cl.InputError, match="Column 'y'"):
        cl.fit([pl.DataFrame({"x": [1, 2, 4], "y": [f"{sign}{i}" for i in (1, 5, 3)]}) for sign in "$€"], "y")


@pytest.mark.parametrize("kind", ["pair", "columns first", "pandas", "polars", "pyarrow"])
def test_fit_iterator_reusing_buffer_matches_in_memory(rng, kind):
    whole, names = rng.standard_normal((40, 100, 3)), ["x1", "x2", "y"]
    buffer = np.empty((100, 3), order="C" if kind == "pair" else "F")

    def generate_batches():
        for batch in whole:
            buffer[:] = batch
            if kind in ("pair", "columns first"):
                yield buffer[:, :2], buffer[:, 2]
            elif kind == "pandas":
                yield pd.DataFrame(buffer, columns=names, copy=False)
            else:
                yield (pl.DataFrame if kind == "polars" else pa.table)(dict(zip(names, buffer.T)))

    rows = whole.reshape(-1, 3)
    for source in (generate_batches(), generate_batches):
        assert_close(cl.fit(source, "y").coef, cl.fit(rows[:, :2], rows[:, 2]).coef)


@pytest.mark.parametrize("route", ["polars", "pandas", "csv", "list"])
def test_fit_stream_with_initially_null_column_matches_in_memory(tmp_path, rng, route):
    late = [None] * 21_000 + rng.random(30_000).tolist()
    table = pl.DataFrame({"late": pl.Series(late, dtype=pl.Float64), "y": rng.random(51_000)})
    pieces = [table[:21_000].with_columns(late=None), table[21_000:]]
    if route in ("csv", "list"):  # these can be searched, so labels and empty columns are told apart too
        extra = {
            "empty": None,
            "kind": pl.when(pl.col("late") > 0.5).then(pl.lit("high")).when(pl.col("late") > 0).then(pl.lit("low")),
        }
        table = table.with_columns(**extra)
        pieces = [table[:21_000].with_columns(late=None, kind=None), table[21_000:]]
    table.write_csv(tmp_path / "d.csv")
    source = {
        "polars": iter(pieces),
        "pandas": (piece.to_pandas() for piece in pieces),
        "csv": tmp_path,
        "list": pieces,
    }
    model, clean = cl.fit(source[route], "y"), cl.fit(table, "y")
    assert model.columns == clean.columns
    assert_close(model.coef, clean.coef)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_process_pool_executor_requires_spawn(tmp_path, houses):
    houses.write_csv(tmp_path / "a.csv")
    with (
        ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool,
        pytest.raises(cl.InputError, match="spawn"),
    ):
        cl.summarize(tmp_path, "price", executor=pool)
    with ProcessPoolExecutor(1) as pool:
        model = cl.fit(tmp_path, "price ~ cars + kind", executor=pool)
    assert_close(model.coef, cl.fit(houses, "price ~ cars + kind").coef)
    assert not model.notes
    assert str(model)
    model.save(tmp_path / "model.json")


NAMES = ["*", "^c$", "x^2", "floor area", "größe", "a,b", 'say "x"', "y~", "1", "=1+1", "log(x)", "a:b", "`"]


def every_route(table, directory):
    table.write_csv(directory / "d.csv")
    table.write_parquet(directory / "d.parquet")
    with xlsxwriter.Workbook(directory / "d.xlsx", {"strings_to_formulas": False}) as book:
        sheet = book.add_worksheet()
        for i, row in enumerate([table.columns, *table.rows()]):
            sheet.write_row(i, 0, row)
    (directory / "parts").mkdir()
    pieces = [table[:7], table[7:8], table[8:]]
    for i, piece in enumerate(pieces):
        (piece.write_csv if i % 2 else piece.write_parquet)(directory / "parts" / f"part{i}")
    arrow = table.to_arrow()
    yield from [table, arrow.to_pandas(), arrow, table.lazy(), table.to_dict(as_series=False), pieces, iter(pieces)]
    yield from [directory / name for name in ("d.csv", "d.parquet", "d.xlsx", "parts")]


@settings(max_examples=25)
@given(st.integers(0, 2**32 - 1), st.sampled_from(["drop", "impute", "level"]), st.booleans())
def test_every_route_gives_one_answer_and_accounts_for_every_row(tmp_path_factory, seed, missing, with_factor):
    rng, rows = np.random.default_rng(seed), 70
    names = [*map(str, rng.choice(NAMES, 3, replace=False)), "y", "w"]
    values = np.column_stack([rng.normal(0, 50, (rows, 4)).round(rng.integers(0, 6)), rng.integers(0, 9, rows)])
    values[rng.random(values.shape) < 0.04] = np.nan
    values[rng.integers(rows - 1)] = np.nan
    columns = [[None if np.isnan(value) else value for value in column] for column in values.T.tolist()]
    if with_factor:
        columns[1] = [
            value if value is None else ["é, x", "None", "b"][int(abs(value) * 7) % 3] for value in columns[1]
        ]
    table = pl.DataFrame(dict(zip(names, columns)))
    sources = [(source, "y", "w") for source in every_route(table, tmp_path_factory.mktemp("routes"))]
    sources += [(values[:, :3], values[:, 3], values[:, 4])] * (not with_factor)
    models = [
        cl.fit(data, target, cl.Ridge(0.1), weights=weights, missing=missing) for data, target, weights in sources
    ]
    for model in models:
        assert model.columns == models[0].columns or model.columns[0] == "x1"
        assert_close(model.coef, models[0].coef)
        assert model.rows + sum(entry.count for entry in model.ledger if entry.action == "dropped rows") == rows


def test_ledger_counts_rows_beyond_entry_limit(tmp_path, rng):
    for i in range(230):
        write_data_file(tmp_path, "x,y\n\n" + f"{i},{i % 7}\n" * 50 + "1,\n" * 45, f"{i}.csv")
    model = cl.fit(cl.summarize(tmp_path, "y"), test=0.2)
    assert len(model.ledger) < 210
    assert model.rows + sum(entry.count for entry in model.ledger) == 230 * 96
