"""Parsing of ambiguous or malformed delimited text files."""

import bz2
import csv
import gzip
import io
import lzma
import tracemalloc

import numpy as np
import polars as pl
import pytest
from acceptance import require_acceptance
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close, format_ledger, run_cli, write_data_file

import collinea as cl


def make_csv_lines(rows=1000, note=lambda i: "ok"):
    return ["x,y,note\n", *(f"{i % 17}.5,{i * i % 23},{note(i)}\n" for i in range(rows))]


def open_source(path, stream):
    return cl.summarize(path, "y ~ x", batch_rows=300) if stream else path


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("row", [2, 30, 301, 1001])
@pytest.mark.parametrize("later", ["ok", '"more', '"a, b"', 'about 5"'])
def test_fit_unclosed_quote_error_names_row(tmp_path, row, later, stream):
    path = write_data_file(
        tmp_path, "".join(make_csv_lines(note=lambda i: {row - 2: '"see log', 700: later}.get(i, "ok")))
    )
    with pytest.raises(
        cl.InputError, match=f"Row {702 if row > 702 and later == chr(34) + 'more' else row} opens a quote"
    ):
        cl.fit(open_source(path, stream), "y ~ x")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "note", ['5" pipe', '"two\nlines, and 3 more"', ' "a, b"', '"a ""b"""  ', "x" * 200_000], ids=range(5)
)
def test_fit_unusual_cells_keeps_all_rows(tmp_path, note, stream):
    path = write_data_file(
        tmp_path, "".join(make_csv_lines(note=lambda i: note if i == 2 or (i % 3 == 0 and len(note) < 99) else "ok"))
    )
    model = cl.fit(open_source(path, stream), "y ~ x")
    assert model.rows == 1000
    assert_close(model.coef, cl.fit(write_data_file(tmp_path, "".join(make_csv_lines()), "clean.csv"), "y ~ x").coef)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "content",
    [
        '"x" "town" "y"\n"1" 1.5 "New York" 2\n"2" 2.5 "Paris, TX" 3\n"4" 4 "New York" 9\n"5" NA "New York" 1\n'
        '"7" 3 "Paris, TX" 1\n',
        '   x  town      y\n 1.5  "New York"   2\n 2.5  "Paris, TX"  3  \n\n 4\t"New York"   9\n 3    "Paris, TX"  1\n',
        'A title, with a comma\nx town y\n1,5 "New York" 2\n2,5 "Paris, TX" 3\n4 "New York" 9\n3 "Paris, TX" 1\n',
    ],
    ids=["write.table", "aligned", "decimal commas"],
)
def test_fit_reads_whitespace_delimited_file(tmp_path, content, stream):
    clean = {"x": [1.5, 2.5, 4, 3], "town": ["New York", "Paris, TX"] * 2, "y": [2, 3, 9, 1]}
    assert_close(cl.fit(write_data_file(tmp_path, content), "y", stream=stream).coef, cl.fit(clean, "y").coef)


def test_fit_whitespace_delimited_missing_cell_raises(tmp_path):
    with pytest.raises(cl.InputError, match="Row 4 lacks a cell"):
        cl.fit(write_data_file(tmp_path, "x z y\n1 2 3\n2 5 1\n4   7\n5 1 1\n3 3 8\n"), "y")


@pytest.mark.parametrize("name", ["x^2", "*", "^c$", "0", "(", "inf"])
@pytest.mark.parametrize("stream", [False, True])
def test_fit_and_predict_accept_special_characters_in_header(tmp_path, name, stream):
    path = write_data_file(
        tmp_path, f"{name},c,kind,y\n" + "".join(f'"{i},5",{i * i % 7},x^{i % 2},{i % 5}\n' for i in range(20))
    )
    model = cl.fit(path, "y", stream=stream)
    assert model.columns == (name, "c", "kind[x^1]")
    assert_close(model.sd[0], np.arange(20).std())
    model.save(tmp_path / "model.json")
    output = run_cli("predict", tmp_path / "model.json", path, "--copy", f"`{name}`").stdout
    assert output.startswith(f'{name},prediction,flagged\n"0,5",')


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("labels", [("SÃO", "AÇÃO"), ("ÄÖÜ", "x"), ("ÉTÉ", "£")])
def test_fit_detects_text_encoding(tmp_path, encoding, labels):
    content = "kind,y\n" + "".join(f"{labels[i % 2]},{i}\n" for i in range(3000))
    assert set(cl.fit(write_data_file(tmp_path, content.encode(encoding)), "y").design.levels["kind"]) == set(labels)


def test_fit_non_ascii_after_sample_decodes_or_raises(tmp_path):
    start = "kind,y\n" + "é,1\nééé,2\n" * 700_000
    for shift in range(3):  # so that the sample ends inside a character
        assert cl.fit(write_data_file(tmp_path, " " * shift + start), "y").design.levels["kind"] == ("é", "ééé")
    with pytest.raises(cl.InputError, match="--encoding"):
        cl.fit(write_data_file(tmp_path, ("kind,y\n" + "a,1\nbbb,2\n" * 900_000 + "é,3\n").encode("cp1252")), "y")


@pytest.mark.parametrize("cells", [["1A", "2A", "3A"], ["1E1", "2E1", "1E2"], ["4th", "5th", "6th"], ["1", "2", "3+"]])
def test_fit_numeric_codes_become_factor(tmp_path, cells):
    path = write_data_file(tmp_path, "code,x,y\n" + "".join(f"{cells[i % 3]},{i}.5,{i % 7}\n" for i in range(30)))
    assert set(cl.fit(path, "y").design.levels["code"]) == set(cells)


def test_fit_excludes_numeric_dates_by_default(tmp_path):
    path = write_data_file(
        tmp_path, "day,x,y\n" + "".join(f"2024{i % 12 + 1:02}{i % 28 + 1:02},{i},{i % 7}\n" for i in range(30))
    )
    for data in (path, pl.read_csv(path)):
        assert "Set aside day, which holds dates" in format_ledger(cl.fit(data, "y"))
        assert cl.fit(data, "y ~ day").columns == ("day",)
        assert "robust to autocorrelation" in str(cl.fit(data, "y", time="day"))
    serial = {name: 45_000 + np.arange(30) ** power for power, name in enumerate(["sale_date", "candidates"], 1)}
    assert cl.fit(serial, np.arange(30) % 7).columns == ("candidates",)


@pytest.mark.parametrize("spelling", ["%b %Y", "%B %Y", "%b-%y", "%Y %b"])
def test_fit_parses_month_column_as_dates(tmp_path, rng, spelling):
    months = pl.date_range(pl.date(2015, 1, 1), pl.date(2018, 12, 1), "1mo", eager=True).shuffle(0)
    table = pl.DataFrame({"month": months, "x": rng.random(48), "y": rng.random(48)})
    table.write_csv(path := tmp_path / "d.csv", date_format=spelling)
    assert_close(cl.fit(path, "y", time="month").se, cl.fit(table, "y", time="month").se)
    assert "Set aside month, which holds dates" in format_ledger(cl.fit(path, "y"))


def test_fit_late_thousands_separator_raises(tmp_path):
    path = write_data_file(tmp_path, "x;y\n" + "".join(f"{i};{i % 7}\n" for i in range(200)) + "1.234;2\n")
    with pytest.raises(cl.InputError, match="--decimal"):
        cl.fit(path, "y")


@pytest.mark.parametrize(
    "rows",
    [
        ["u,NA,NA", "b,1,2", "c,2,3", "d,3,1"],
        ["Total,900,700", "b,1,2", "c,2,3", "d,3,1"],
        ["a,1,2", "b,2,3", "c,3,1", "Cy Po,,"],
        ["a,1,2", "b,2,3", "c,3,1", "d,1,1", "Total,7,7"],
        ["a,1,2", "b,2,3", "c,3,1", "d,1,1", "e,7,7"],
        ["a,1,2", ",,", "c,3,1", "NA,NA,NA"],
    ],
)
def test_predict_command_keeps_all_data_rows(tmp_path, rng, rows):
    model = cl.fit({"p": rng.random(9), "q": rng.random(9), "y": rng.random(9)}, "y")
    model.save(tmp_path / "model.json")
    path = write_data_file(tmp_path, "\n".join(["firm,p,q", *rows]) + "\n")
    clean = pl.read_csv(path, null_values="NA")
    output = pl.read_csv(io.StringIO(run_cli("predict", tmp_path / "model.json", path).stdout))["prediction"]
    np.testing.assert_allclose(output, model.intercept + clean.drop("firm").to_numpy() @ model.coef)


def test_predict_skipped_units_row_warns(tmp_path, rng):
    model = cl.fit({"p": rng.random(9), "q": rng.random(9), "y": rng.random(9)}, "y")
    with pytest.warns(cl.UnpredictedRowsWarning, match="Skipped row 2"):
        assert len(model.predict(write_data_file(tmp_path, "p,q\nkg,cm\n1,2\n3,4\n"))) == 2


def test_fit_keeps_data_row_named_total(tmp_path):
    rows = [f"firm {i},{i % 7 + 3},{i % 5 + 2}" for i in range(20)]
    for order in (["Total,8,5", *rows], [*rows, "Total,8,5"]):
        assert cl.fit(write_data_file(tmp_path, "\n".join(["firm,x,y", *order])), "y").rows == 21


@pytest.mark.parametrize("packer", [gzip, bz2, lzma])
def test_fit_compressed_file_streams_by_uncompressed_size(tmp_path, monkeypatch, packer):
    monkeypatch.setattr("collinea.streaming.sources.STREAMING_THRESHOLD_BYTES", 1_000_000)
    path = write_data_file(tmp_path, packer.compress(b"x,y\n" + b"1,2\n2,5\n3,1\n" * 100_000))
    assert path.stat().st_size < 10_000
    with pytest.raises(cl.InputError, match="these were streamed"):
        cl.fit(path, "y", "lasso", cv="loo")
    assert cl.fit(path, "y").rows == 300_000


@pytest.mark.slow
@pytest.mark.parametrize("rows_before", [1, 100])
def test_fit_oversized_cell_raises_in_bounded_memory(tmp_path, rows_before):
    path = write_data_file(
        tmp_path, gzip.compress(b"x,y\n" + b"1,2\n" * rows_before) + gzip.compress(b"7" * 10**7) * 400
    )
    tracemalloc.start()
    with pytest.raises(cl.InputError, match="A row is longer than"):
        cl.fit(path, "y")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4e8


CLEAN = "".join(["x,z,y,note\n", *(f"{i % 11}.25,{i * 7 % 13},{i * i % 17},note {i}\n" for i in range(80))])


@pytest.mark.slow
@require_acceptance(0.14)
@settings(max_examples=500)
@given(st.integers(0, 2**32 - 1), st.booleans())
def test_changed_text_gives_the_right_answer_or_an_input_error(tmp_path_factory, seed, stream):
    """The right answer is that of the lines which the ledger does not name, each read by itself."""
    rng, text = np.random.default_rng(seed), list(CLEAN)
    for _ in range(rng.integers(1, 4)):
        at = rng.integers(30, len(text))
        text[at : at + rng.choice([0, 1, 6])] = rng.choice([*'"",,;\n\t .-7', "", "NA", '""', "\r\n"])
    path = write_data_file(tmp_path_factory.getbasetemp(), "".join(text))
    try:
        model = cl.fit(path, "y ~ x + z", stream=stream)
    except cl.InputError:
        return False
    rows = list(csv.reader(path.read_text().splitlines(keepends=True), skipinitialspace=True))
    named = {row for entry in model.ledger for row in entry.rows}
    kept = [row[:3] for number, row in enumerate(rows, 1) if number > 1 and number not in named]
    assert model.rows == len(kept) >= 80 - 6
    values = np.array(
        [[-float(c[:-1]) if c.endswith("-") else float(c.replace("- ", "-")) for c in row] for row in kept]
    )
    assert_close(model.coef, cl.fit(values[:, :2], values[:, 2]).coef)
    return True
