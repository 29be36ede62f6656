"""Irregular layouts and spellings give the clean table's fit, or an error that names the cause."""

import datetime
import io
import tarfile

import numpy as np
import pandas as pd
import polars as pl
import pyreadstat
import pytest
import xlsxwriter
from support import assert_close, format_ledger, write_data_file

import collinea as cl
from collinea.io.frames import convert_columns_to_table
from collinea.io.times import read_times

_rng = np.random.default_rng(5)
X, Z = _rng.integers(1, 90, (2, 24))
Y = 2 * X + Z + _rng.integers(0, 30, 24)
CLEAN = pd.DataFrame({"x": X, "z": Z, "y": Y})
SUMS = f"{X.sum()},{Z.sum()},{Y.sum()}"


def write_workbook(path, rows, merged):
    with xlsxwriter.Workbook(path) as book:
        sheet = book.add_worksheet()
        for cells in merged:
            sheet.merge_range(cells, None)
        for number, row in enumerate(rows):
            sheet.write_row(number, 0, row)
    return path


def assert_clean(model, columns=("x", "z")):
    assert model.rows == 24
    assert_close(model.coef[: len(columns)], cl.fit(CLEAN[[*columns, "y"]], "y").coef)


@pytest.mark.parametrize(
    "ending",
    [
        f"Total,All,{SUMS}", f"Total,-,{SUMS}", f"Total,n/a,{SUMS}", f"Total (24),,{X.mean()},{Z.sum()},{Y.sum()}",
        f"Total,,{SUMS}\nSource: BLS, 2024", f"Total,,{SUMS}\nConfidential",
    ],
)  # fmt: skip
def test_fit_skips_totals_row(tmp_path, ending):
    rows = [f"firm {i},{'ab'[i % 2]},{x},{z},{y}" for i, (x, z, y) in enumerate(CLEAN.to_numpy())]
    assert_clean(cl.fit(write_data_file(tmp_path, "\n".join(["firm,kind,x,z,y", *rows, ending])), "y ~ x + z"))


@pytest.mark.parametrize("size", [1, 3, 12])
def test_fit_skips_subtotal_rows(tmp_path, size):
    rows = ["kind,x,z,y"]
    for kind, block in enumerate(np.split(CLEAN.to_numpy(), [size, 12 + size // 2, 20])):
        rows += [",".join(map(str, [f"k{kind}", *row])) for row in block]
        rows += [",".join(map(str, [f"k{kind} Total", *block.sum(axis=0)]))]
    model = cl.fit(write_data_file(tmp_path, "\n".join([*rows, f"Grand Total,{SUMS}"])), "y ~ x + z")
    assert_clean(model)
    assert "totals rows" in format_ledger(model)


def test_fit_keeps_level_named_total(tmp_path):
    CLEAN.assign(brand=["Shell", "Esso", "Total"] * 8).to_csv(tmp_path / "a.csv", index=False)
    assert cl.fit(tmp_path / "a.csv", "y").rows == 24


@pytest.mark.parametrize("remark", ["Source: BLS", "Provisional", "Figures are provisional"])
def test_fit_two_column_file_skips_footnote(tmp_path, remark):
    assert_clean(cl.fit(write_data_file(tmp_path, CLEAN[["x", "y"]].to_csv(index=False) + remark), "y"), ["x"])


def test_fit_reads_text_exports_of_other_programs(tmp_path):
    np.savetxt(tmp_path / "numpy.txt", CLEAN, header="x z y")
    assert_clean(cl.fit(tmp_path / "numpy.txt", "y"))
    rows = [f'"{(7 * i) % 24 + 1}" {x} {z} {y} "a \\"b\\" c{i}"' for i, (x, z, y) in enumerate(CLEAN.to_numpy())]
    assert_clean(cl.fit(write_data_file(tmp_path, "\n".join(['"x" "z" "y" "note"', *rows])), "y"))
    CLEAN.assign(note=[f"line one\nline two\nand a third {i}" for i in range(24)]).to_csv(
        tmp_path / "a.csv", index=False
    )
    assert_clean(cl.fit(tmp_path / "a.csv", "y"))
    for money, zero in (("$ {}", " $ - "), ("{} €", "- €")):
        table = CLEAN.assign(x=[money.format(x) if x else zero for x in X - X.min()])
        assert_clean(cl.fit(write_data_file(tmp_path, table.to_csv(index=False)), "y"))


def test_ambiguous_decimal_point_after_decimal_comma_file_raises(tmp_path):
    (directory := tmp_path / "data").mkdir()
    first = write_data_file(directory, "x\ty\n1,5\t3\n2,5\t4\n1.200\t900\n7\t9\n", "a.tsv")
    cl.fit(first, "y").save(tmp_path / "model.json")
    model, second = (
        cl.load(tmp_path / "model.json"),
        write_data_file(directory, "x\ty\n1.500\t1000\n2\t5\n3\t4\n", "b.tsv"),
    )
    for call in (lambda: model.predict(second), lambda: cl.fit(directory, "y")):
        with pytest.raises(cl.InputError, match="could separate thousands"):
            call()
    assert_close(model.predict(second, decimal=","), model.predict({"x": [1500, 2, 3]}))


@pytest.mark.parametrize("spelling", ["%b-%y", "%m/%d/%y", "%d-%b-%y", "%m/%d/%Y %I:%M:%S %p"])
def test_read_times_preserves_order_across_centuries(spelling):
    days = [datetime.datetime(year, month, 15) for year in range(1949, 2012) for month in (1, 7)]
    times = read_times(convert_columns_to_table({"t": [day.strftime(spelling) for day in days]}), "t").values
    assert (np.diff(times) > 0).all()


def test_read_times_ambiguous_century_raises():
    with pytest.raises(cl.InputError, match="two-digit years"):
        read_times(convert_columns_to_table({"t": [f"Jan-{year}" for year in range(20, 40)]}), "t")


@pytest.mark.parametrize(
    ("values", "width"),
    [(["5g", "10g", "12g"], 1), (["20C", "25C", "30C"], 1), (["1A", "2A", "3A"], 2), (["Co", "CO", "Ni"], 2),
     (["ca", "CA", "ny"], 1), ([f"{i}E3" for i in range(1, 25)], 1)],
)  # fmt: skip
def test_fit_distinguishes_labels_from_numbers(values, width):
    assert len(cl.fit({"x": values * (24 // len(values)), "y": Y}, "y").columns) == width


def test_fit_censored_value_in_numeric_column_raises():
    with pytest.raises(cl.InputError, match="'<5' in row 0"):
        cl.fit({"x": ["<5", *map(str, 5 + X[1:] % 8)], "y": Y}, "y")


@pytest.mark.parametrize("name", ["sales_to_date", "Year to Date Pay", "salesToDate"])
def test_fit_date_like_name_stays_numeric(name):
    assert cl.fit({name: 40_000 + X, "z": Z, "y": Y}, "y").columns == (name, "z")


def test_fit_file_preserves_categorical_and_period_types(tmp_path):
    table = CLEAN.assign(k=pd.Categorical(X % 3), t=pd.period_range("1990Q1", periods=24, freq="Q"))
    table.to_parquet(tmp_path / "a.parquet")
    for options in ({}, {"time": "t"}, {"groups": "t"}):
        from_file, from_frame = (cl.fit(data, "y", **options) for data in (tmp_path / "a.parquet", table))
        assert from_file.columns == from_frame.columns
        assert_close(from_file.se, from_frame.se)
    pyreadstat.write_dta(CLEAN.assign(t=np.arange(-4.0, 20)), tmp_path / "a.dta", variable_format={"t": "%tq"})
    assert_clean(model := cl.fit(tmp_path / "a.dta", "y"))
    assert "t, which holds dates" in format_ledger(model)
    assert_close(cl.fit(tmp_path / "a.dta", "y", time="t").se, cl.fit(CLEAN, "y", time=np.arange(24)).se)


@pytest.mark.parametrize(
    ("head", "merged", "columns"),
    [([["Inputs", None, "y"], ["x", "z", None]], ["A1:B1", "C1:C2"], ("x", "z")),
     ([["Men", None, "Women", None, "y"], ["x", "z", "x", "z", None]], ["A1:B1", "C1:D1", "E1:E2"],
      ("Men x", "Men z", "Women x", "Women z"))],
)  # fmt: skip
def test_fit_workbook_combines_two_header_rows(tmp_path, head, merged, columns):
    body = [[*[x, z, x * x, x * z][: len(columns)], y] for x, z, y in CLEAN.to_numpy().tolist()]
    model = cl.fit(write_workbook(tmp_path / "a.xlsx", head + body, merged), "y")
    assert (model.columns, model.rows) == (columns, 24)


def test_fit_partitioned_directory_adds_partition_column(tmp_path):
    for k in "ab":
        (tmp_path / f"k={k}").mkdir()
        CLEAN.to_csv(tmp_path / f"k={k}" / "part.csv", index=False)
    write_data_file(tmp_path, "These are the data.", "README.txt")
    for data in (tmp_path, [tmp_path / "k=a", tmp_path / "k=b"]):
        assert cl.fit(data, "y").columns == ("x", "z", "k[b]")


def test_fit_non_restartable_source_keeps_all_rows_or_raises():
    rng = np.random.default_rng(0)
    tables = [pl.DataFrame(rng.random((9000, 2)), ["x", "y"]) for _ in range(5)]
    batches = iter(tables)
    assert_close(cl.fit(lambda: (batch for batch in batches), "y").coef, cl.fit(pl.concat(tables), "y").coef)
    incomplete = (table.with_columns(z=pl.lit(None if i < 4 else 1.0, pl.Float64)) for i, table in enumerate(tables))
    with pytest.raises(cl.InputError, match="start the same batches anew"):
        cl.fit(lambda: incomplete, "y", missing="impute")


@pytest.mark.parametrize("codes", [(77, 99), (88, 99), (777, 999), (-888, -999), (-77, -88, -99), (97, 98, 99), (88,)])
def test_fit_multiple_sentinel_values_are_all_reported(codes):
    table = pl.DataFrame({"x": [*np.repeat(codes, 2), *(1 + X[2 * len(codes) :] % 5)], "y": Y})
    for data in (table, [table[:2], table[2:4], table[4:]], [table[4:], table[2:4], table[:2]]):
        with pytest.raises(cl.InputError, match="run from 1 to 5") as refusal:
            cl.fit(data, "y")
        assert set(str(refusal.value).split("na_values=[")[1].split("]")[0].split(", ")) == set(map(str, codes))


def test_new_rows_are_parsed_and_validated_like_training_rows(tmp_path):
    with pytest.warns(UserWarning, match="has -999 in 2 rows"):
        cl.fit(CLEAN, "y").predict(CLEAN.assign(x=[-999, -999, *X[2:]]))
    shares = cl.fit(CLEAN.assign(x=[f"{x}%" for x in X]), "y")
    assert_close(shares.predict(np.column_stack([X / 100, Z])), cl.fit(CLEAN, "y").predict(CLEAN))
    with pytest.raises(cl.InputError, match="has bare numbers"):
        shares.predict(np.column_stack([X, Z]))
    regions = CLEAN.assign(region=["EU", "NA"] * 12)
    model = cl.fit(regions, "y")
    assert_close(model.predict(write_data_file(tmp_path, regions.to_csv(index=False))), model.predict(regions))
    with pytest.raises(cl.InputError, match="not a pair"):
        cl.fit(CLEAN, "log(y) ~ x + z", test=(CLEAN[["x", "z"]], Y))


def test_fit_target_column_is_never_a_predictor():
    table = CLEAN.assign(y=Y / 7)
    assert cl.fit(table, table["y"].to_numpy(np.float32)).columns == ("x", "z")
    with pytest.raises(cl.InputError, match="computed from the column 'y'"):
        cl.fit(table, np.log(table[["y"]]))


def test_fit_unsupported_input_error_names_cause(tmp_path):
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as archive:
        archive.add(write_data_file(tmp_path, CLEAN.to_csv()))
    for data, target, cause in (
        (tmp_path / "a.tar.gz", "y", "tar archive"),
        (io.StringIO(CLEAN.to_csv()), "y", "open file"),
        (CLEAN, 2, "name as text"),
        (CLEAN, "y ~ factor(x)", r"write C\("),
    ):
        with pytest.raises(cl.InputError, match=cause):
            cl.fit(data, target)


@pytest.mark.parametrize("spelling", ["%y/%m/%d", "%d.%m.%y", "%b-%d"])
def test_read_times_resolves_year_or_day_by_order(spelling):
    days = pd.date_range("2022-01-01", periods=20, freq="SMS" if spelling == "%b-%d" else "MS").strftime(spelling)
    assert (np.diff(read_times(convert_columns_to_table({"t": days}), "t").values) > 0).all()
    with pytest.raises(cl.InputError, match="or the year"):
        read_times(convert_columns_to_table({"t": np.roll(days, 3)}), "t")


def test_fit_keeps_rows_resembling_totals_or_footnotes(tmp_path):
    labels = ["A: placebo", "B: drug"] * 12
    notes = ["lump sum" if i in (4, 20) else "mustard" * (i < 10) for i in range(24)]
    table = CLEAN.assign(kids=[1, 1, 1, 1, 4, 2] * 4, note=notes)
    table.insert(0, "arm", labels)
    assert cl.fit(write_data_file(tmp_path, table.to_csv(index=False)), "y", exclude="note").rows == 24
    rows = [f"{'Total Energies' if i == 14 else 'firm'},{x},{z},{y}" for i, (x, z, y) in enumerate(CLEAN.to_numpy())]
    for end in (24, 12):
        rows.insert(end, ",".join(map(str, ["Subtotal", *CLEAN[end - 12 : end].sum()])))
    path = write_data_file(tmp_path, "\n".join(["name,x,z,y", *rows]))
    assert_clean(cl.fit(path, "y ~ x + z"))


@pytest.mark.parametrize("values", [[-77, -76, -75, -74], [-88, -87.6, -87.7, -87.65], [-99, -98, -96, -95]])
def test_fit_negative_column_has_no_sentinel_value(values):
    assert cl.fit({"x": values * 6, "y": Y}, "y").rows == 24


def test_fit_workbook_merged_data_cell_leaves_other_rows_unchanged(tmp_path):
    answers = np.where(_rng.random((24, 3)) < 0.5, "yes", "no").tolist()
    answers[4:6] = ["no", None, "no"], ["yes", "no", "yes"]
    rows = [["a", "b", "c", "y"], *([*row_answers, y] for row_answers, y in zip(answers, Y.tolist()))]
    assert len(cl.fit(write_workbook(tmp_path / "a.xlsx", rows, ["A6:B6"]), "y").columns) == 3
