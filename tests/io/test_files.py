"""File format variants give the clean file's result, or an error that names the cause."""

import gzip
import io
import re

import numpy as np
import polars as pl
import pytest
import xlsxwriter
from acceptance import require_acceptance
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close, corrupt_bytes, write_data_file

import collinea as cl

pytestmark = pytest.mark.filterwarnings("ignore::collinea.UnpredictedRowsWarning")

_rng = np.random.default_rng(5)
NUMERIC = pl.DataFrame(
    {
        "income": _rng.normal(5000, 1500, 30).round(2),
        "rooms": _rng.normal(4, 1, 30).round(3),
        "area": _rng.integers(900, 9000, 30),
        "price": _rng.normal(0, 50, 30).round(2),
    }
)
MIXED = NUMERIC.with_columns(
    city=pl.Series(_rng.choice(["Zürich", "São Paulo", "None"], 30)), garden=pl.Series(_rng.random(30) < 0.5)
)


def grid(table, cell=str):
    return [
        table.columns,
        *(
            [
                cell(value) if isinstance(value, float | int) and not isinstance(value, bool) else str(value)
                for value in row
            ]
            for row in table.iter_rows()
        ),
    ]


def format_delimited(rows, delimiter=",", end="\n"):
    return "".join(delimiter.join(f'"{cell}"' if delimiter in cell else cell for cell in row) + end for row in rows)


def format_european_number(value):
    return f"{value:,}".translate(str.maketrans(",.", ".,"))


def build_totals_row(table, label):
    return [
        label,
        *(str(round(table[name].sum(), 3)) if table[name].dtype.is_numeric() else "" for name in table.columns[1:]),
    ]


SAVED_AS = {
    "windows": lambda t: format_delimited(grid(t), end="\r\n"),
    "old mac": lambda t: format_delimited(grid(t), end="\r"),
    "tabs": lambda t: format_delimited(grid(t), "\t"),
    "gzip": lambda t: gzip.compress(format_delimited(grid(t)).encode()),
    "bom": lambda t: format_delimited(grid(t)).encode("utf-8-sig"),
    "utf-16": lambda t: format_delimited(grid(t), "\t").encode("utf-16"),
    "cp1252": lambda t: format_delimited(grid(t)).encode("cp1252"),
    "decimal commas": lambda t: format_delimited(grid(t, lambda v: str(v).replace(".", ",")), ";"),
    "quoted decimal commas": lambda t: format_delimited(grid(t, lambda v: str(v).replace(".", ","))),
    "thousands points": lambda t: format_delimited(grid(t, format_european_number), ";"),
    "thousands commas": lambda t: format_delimited(grid(t, lambda v: f"{v:,}")),
    "thousands spaces": lambda t: format_delimited(
        grid(t, lambda v: format_european_number(v).replace(".", "\xa0")), ";"
    ),
    "currency": lambda t: format_delimited(grid(t, lambda v: f"(${-v:,})" if v < 0 else f"${v:,}")),
    "euros": lambda t: format_delimited(grid(t, lambda v: f"{format_european_number(v)} €"), ";"),
    "percent": lambda t: format_delimited(grid(t, lambda v: f"{v * 100:.1f}%")),
    "title": lambda t: "Sales, by house\n\n" + format_delimited(grid(t)),
    "padded title": lambda t: format_delimited(
        [["Report", *[""] * (t.width - 1)], ["Exported", "2024", *[""] * (t.width - 2)], *grid(t)]
    ),
    "blank rows": lambda t: format_delimited([*grid(t)[:5], [""], [""] * t.width, *grid(t)[5:], [""], [" "]]),
    "spaces": lambda t: format_delimited([[f" {cell} " for cell in row] for row in grid(t)]),
    "spaces before quotes": lambda t: "".join(", ".join(f'"{cell}"' for cell in row) + "\n" for row in grid(t)),
    "index": lambda t: format_delimited([[str(i - 1) if i else "", *row] for i, row in enumerate(grid(t))]),
    "row names as R writes them": lambda t: format_delimited(
        [[str(i), *row] if i else row for i, row in enumerate(grid(t))]
    ),
    "trailing delimiter": lambda t: format_delimited([[*row, ""] for row in grid(t)]),
    "labelled totals": lambda t: format_delimited([*grid(t), build_totals_row(t, "Total")]),
    "bare totals": lambda t: format_delimited([*grid(t), build_totals_row(t, str(round(t["income"].sum(), 2)))]),
    "totals first": lambda t: format_delimited([t.columns, build_totals_row(t, "Total"), *grid(t)[1:]]),
    "footnote": lambda t: format_delimited([*grid(t), [""], ["Source: a survey"]]),
    "units row": lambda t: format_delimited([t.columns, ["EUR", "n", "m2", "k€", "", ""][: t.width], *grid(t)[1:]]),
    "parquet": lambda t: (t.write_parquet(buffer := io.BytesIO()), buffer.getvalue())[1],
}


def assert_same_fit(path, table, **options):
    ours, clean = cl.fit(path, "price", **options), cl.fit(table, "price")
    assert (ours.columns, ours.rows) == (clean.columns, clean.rows)
    assert_close(ours.coef_std, clean.coef_std, 1e-12)
    assert_close(
        ours.predict(path, **{k: v for k, v in options.items() if k != "stream"})[:4], clean.predict(table)[:4], 1e-12
    )
    return ours


@pytest.mark.parametrize("table", [NUMERIC, MIXED], ids=["numeric", "mixed"])
@pytest.mark.parametrize("way", SAVED_AS)
@pytest.mark.parametrize("stream", [False, True])
def test_fit_file_format_variants_match_table(tmp_path, table, way, stream):
    assert_same_fit(write_data_file(tmp_path, SAVED_AS[way](table)), table, stream=stream)


def workbook(path, **sheets):
    with xlsxwriter.Workbook(path) as book:
        for name, (top, rows) in sheets.items():
            sheet = book.add_worksheet(name)
            for i, row in enumerate(rows):
                sheet.write_row(top + i, top, row)
    return path


def test_fit_workbook_matches_table(tmp_path):
    table = MIXED.with_columns(pl.col("rooms") / 7e8)
    rows = [table.columns, *table.iter_rows()]
    cover, total = (0, [["Read me"], ["Figures for 2024"]]), ["Total", *table.sum().row(0)[1:4]]
    model = assert_same_fit(workbook(tmp_path / "a.xlsx", cover=cover, data=(2, [["Houses"], [], *rows, total])), table)
    assert "Dropped row 36, a totals row." in map(str, model.ledger)
    two = workbook(tmp_path / "b.xlsx", first=(0, rows[:20]), second=(0, rows))
    with pytest.raises(cl.InputError, match="--sheet"):
        cl.fit(two, "price")
    assert_same_fit(two, table, sheet="second")
    assert_same_fit(two, table, sheet=2)
    assert_same_fit(workbook(tmp_path / "c.xlsx", text=(0, grid(MIXED, format_european_number))), MIXED)


@pytest.mark.parametrize(
    "spelling", ["", "NA", "N/A", "n/a", "NaN", "null", "#N/A", "-", "?", ".", " ", "None", "#DIV/0!"]
)
def test_fit_missing_value_spellings_drop_row(tmp_path, spelling):
    rows = grid(NUMERIC)
    rows[7][1] = spelling
    model = cl.fit(write_data_file(tmp_path, format_delimited(rows)), "price")
    assert_close(model.coef, cl.fit(NUMERIC.filter(pl.int_range(30) != 6), "price").coef)
    assert (model.ledger[-1].rows, model.ledger[-1].columns) == ((8,), ("rooms",))


def test_fit_ambiguous_decimal_mark_raises(tmp_path):
    for delimiter, cell in ((";", "{}.{:03}"), (",", "{},{:03}")):
        path = write_data_file(
            tmp_path,
            format_delimited([["x", "y"], *([cell.format(i, i * i), str(i % 7)] for i in range(1, 20))], delimiter),
        )
        with pytest.raises(cl.InputError, match="--decimal"):
            cl.fit(path, "y")
        point, comma = (cl.fit(path, "y", decimal=mark).sd[0] for mark in ".,")
        assert_close(max(point, comma) / min(point, comma), 1000)


def test_fit_late_decimal_value_is_parsed(tmp_path):
    path = write_data_file(tmp_path, "x,y\n" + "".join(f"{i % 9},{i % 5}\n" for i in range(60_000)) + "1000.5,1\n")
    assert_close(cl.fit(path, "y").sd, [np.append(np.arange(60_000) % 9, 1000.5).std()])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("x,y\n" + "".join(f"{i},{i % 5}\n" for i in range(300)) + "about 7,1\n1,2\n", "'about 7' in row 302"),
        ("x,x,y\n1,2,3\n4,5,6\n7,8,0\n", "'x' appears 2 times"),
        ("x,y\n1,2\n2,inf\n3,4\n5,1\n", "infinite value in row 3"),
        ("x,y\n1,2\n2,3\n", "Too few rows"),
        ("x,y\n1,2\n2,2\n3,2\n", "'y' is constant"),
        ("x,z\n1,2\n2,2\n3,1\n", "no column named 'y'"),
        ("x,y1\n1,2\n2,2\n3,1\n", "Did you mean 'y1'"),
        ("x,y\n1%,2\n2,3\n4%,4\n7%,1\n", "'2' in row 3 has no sign"),
        ("", "empty"),
        ("x,y\n", "no rows"),
        ("1.5,2\n2,2\n3,1\n4,4\n", "numbers where the column names should be"),
        ("x,y\n1,2\n2,3\n1,000,4\n5,6\n7,1\n", "Row 4 has more cells than the 2 of the header"),
        ("x,y\n$1,2\n€2,3\n$4,4\n$7,1\n", "mixes the units"),
        ("x,z,y\n1,,2\n2,,3\n4,5,4\n,1,3\n", r"z \(2\) and x \(1\), and dropping them would lose more than half"),
        (b"PAR1 and then nothing", "damaged"),
        (b"PK\x03\x04 and then nothing", "damaged"),
        (gzip.compress(b"x,y\n1,2\n" * 500, mtime=0)[:40], "damaged"),
    ],
)
def test_fit_invalid_file_error_names_cause(tmp_path, content, message):
    with pytest.raises(cl.InputError, match=message):
        cl.fit(write_data_file(tmp_path, content), "y")


def test_fit_read_options_override_detection(tmp_path):
    table = MIXED.with_columns(pl.col("city").replace({"Zürich": "Москва", "São Paulo": "Омск"}))
    path = write_data_file(tmp_path, ("a:b:c:d:e:f\n" + format_delimited(grid(table), ":")).encode("koi8-r"))
    assert_same_fit(path, table, encoding="koi8-r", delimiter=":", skip_rows=1)


def test_fit_excludes_identifier_date_and_empty_columns(tmp_path):
    extra = {
        "id": [f"H{i:03}" for i in range(30)],
        "sold": [f"{i + 1:02}/01/2024" for i in range(30)],
        "empty": [""] * 30,
    }
    model = assert_same_fit(write_data_file(tmp_path, format_delimited(grid(MIXED.hstack(pl.DataFrame(extra))))), MIXED)
    assert {entry.columns for entry in model.ledger if entry.action == "set aside"} == {("id",), ("sold",), ("empty",)}


def test_fit_date_strings_order_test_set_by_time(tmp_path):
    def get_test_rows(dates):
        return (
            cl.fit(
                write_data_file(tmp_path, format_delimited(grid(NUMERIC.with_columns(when=pl.Series(dates))))),
                "price",
                time="when",
                test=0.1,
            )
            .ledger[-1]
            .rows
        )

    assert get_test_rows([f"{28 - i % 15}.{12 - i // 15}.2024" for i in range(30)]) == (2, 3, 4)
    assert get_test_rows([f"{2000 + i // 4}Q{i % 4 + 1}" for i in range(30)]) == (29, 30, 31)
    with pytest.raises(cl.InputError, match="day or the month first"):
        get_test_rows([f"{i % 10 + 1}/{i // 10 + 1}/2024" for i in range(30)])


@pytest.mark.slow
@require_acceptance(0.05)
@settings(max_examples=400)
@given(st.integers(0, 2**32 - 1), st.sampled_from([*SAVED_AS, "xlsx"]))
def test_damaged_files_give_a_result_or_an_input_error(tmp_path_factory, seed, way):
    folder = tmp_path_factory.getbasetemp()
    content = (
        workbook(folder / "whole.xlsx", data=(0, grid(MIXED))).read_bytes() if way == "xlsx" else SAVED_AS[way](MIXED)
    )
    path = write_data_file(
        folder, corrupt_bytes(content.encode() if isinstance(content, str) else content, np.random.default_rng(seed))
    )
    try:
        assert np.isfinite(cl.fit(path, "price", cl.Ridge(0.1)).coef).all()
    except cl.InputError as error:
        assert not re.search("Traceback|\n", str(error))
        return False
    return True
