"""Small files are parsed once and encoded together, and batches are sized by the model's columns."""

import os
from unittest.mock import patch

import numpy as np
import polars as pl
import pytest
from support import assert_close, format_ledger, write_data_file

import collinea as cl
from collinea.io import delimited
from collinea.streaming import batch_summary

FRAME = pl.DataFrame(np.random.default_rng(0).normal(size=(200, 2)).round(2), ["x", "y"])
FRAME = FRAME.with_columns(kind=pl.Series(list("abcd") * 50))


def write_parts(directory, frame=FRAME, **options):
    for index, part in enumerate(frame.iter_slices(10)):
        part.write_csv(directory / f"{index}.csv", **options)


@pytest.mark.parametrize("options", [{}, {"separator": ";", "decimal_comma": True}, {"null_value": "NA"}])
def test_fit_many_small_files_are_parsed_once_and_encoded_once_per_pass(tmp_path, options):
    frame = FRAME.with_columns(x=pl.when(pl.int_range(200) != 33).then("x"))
    write_parts(tmp_path, frame, **options)
    with (
        patch.object(delimited, "find_header", wraps=delimited.find_header) as find_header,
        patch.object(batch_summary, "encode_table", wraps=batch_summary.encode_table) as encode,
    ):
        model = cl.fit(tmp_path, "y")
    assert find_header.call_count == 20
    assert encode.call_count <= 3
    expected = cl.fit(frame, "y")
    assert_close(model.coef, expected.coef)
    assert_close(model.se, expected.se)
    assert [entry.rows for entry in model.ledger if entry.action == "dropped rows"] == [(5,)]


@pytest.mark.parametrize(("cell", "message"), [("oops", "'oops' in row 3"), ("inf", "infinite")])
def test_fit_bad_cell_in_small_file_error_names_file(tmp_path, cell, message):
    write_parts(tmp_path)
    write_data_file(tmp_path, f"x,y,kind\n1.5,2,a\n{cell},3,b\n2.5,1,c\n", "7.csv")
    with pytest.raises(cl.InputError, match=rf"\b7\.csv: .*{message}"):
        cl.fit(tmp_path, "y")


def test_fit_totals_row_in_small_file_is_reported_with_file_name(tmp_path):
    write_parts(tmp_path, FRAME.select("kind", "x", "y"))
    write_data_file(tmp_path, "kind,x,y\na,1.5,2.5\nb,2.5,1.5\nTotal,4.0,4.0\n", "7.csv")
    model = cl.fit(tmp_path, "y")
    assert model.rows == 192
    assert "7.csv: Dropped row 4, a totals row" in format_ledger(model)


def test_fit_small_files_with_different_decimal_marks_are_parsed_separately(tmp_path):
    write_data_file(tmp_path, "x\ty\n1,234\t0,5\n2,468\t1,5\n", "a.tsv")
    write_data_file(tmp_path, "x\ty\n1,234.5\t2\n3.25\t7\n", "b.tsv")
    expected = cl.fit({"x": [1.234, 2.468, 1234.5, 3.25], "y": [0.5, 1.5, 2, 7]}, "y")
    assert_close(cl.fit(tmp_path, "y").coef, expected.coef)


def test_fit_cached_file_with_same_size_and_mtime_change_is_detected(tmp_path):
    write_parts(tmp_path)
    summary, path = cl.summarize(tmp_path, "y"), tmp_path / "7.csv"
    status = path.stat()
    path.write_text(path.read_text().replace("0.", "9."))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(cl.InputError, match="the rows were changed"):
        cl.fit(summary, errors="hc3")


@pytest.fixture
def late_levels(monkeypatch):
    """A factor with 2 levels in the rows that decide the roles, and 40 after them."""
    monkeypatch.setattr("collinea.streaming.stream._ROLE_INFERENCE_ROWS", 100)
    codes = np.concatenate([np.arange(100) % 2, np.arange(1900) % 40])
    return pl.DataFrame({"kind": [f"k{code}" for code in codes], "y": np.random.default_rng(0).normal(size=2000)})


def test_fit_levels_after_first_rows_bound_batch_size(late_levels, monkeypatch):
    monkeypatch.setattr("collinea.streaming.batching._MAX_ENCODED_CELLS", 41 * 300)
    with patch.object(batch_summary, "encode_table", wraps=batch_summary.encode_table) as encode:
        model = cl.fit(late_levels.lazy(), "y")
    assert max(len(call.args[0]) for call in encode.call_args_list) == 300
    assert_close(model.coef, cl.fit(late_levels, "y").coef)


@pytest.mark.parametrize("sort_rows", [False, True])
def test_summarize_levels_after_first_rows_reduce_bucket_count(late_levels, monkeypatch, sort_rows):
    monkeypatch.setattr("collinea.streaming.stream.choose_bucket_count", lambda width: 200 if width < 30 else 20)
    frame = late_levels.sort("kind") if sort_rows else late_levels
    summary = cl.summarize(frame.lazy(), "y", batch_rows=500)
    assert (summary.batch_encoder.bucket_count, summary.rows) == (20, 2000)
    assert cl.summarize(frame.lazy(), "y", buckets=50).batch_encoder.bucket_count == 50
