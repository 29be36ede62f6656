import numpy as np
import pytest
import xlsxwriter
from support import assert_close, format_ledger

import collinea as cl

Y = np.arange(40) ** 2 % 13


def write_workbook(path, columns, change=lambda sheet: None):
    with xlsxwriter.Workbook(path) as book:
        sheet = book.add_worksheet()
        for j, (name, cells) in enumerate(columns.items()):
            sheet.write_column(0, j, [name, *cells])
        change(sheet)
    return path


@pytest.mark.parametrize("decimal", [None, ","])
def test_fit_workbook_numeric_cells_ignore_decimal_option(tmp_path, decimal):
    x, z = 1 + (np.arange(40) % 9 + 1) / 1000, np.arange(40) % 7 + 0.5
    typed = [str(value).replace(".", ",") for value in z]
    clean = cl.fit({"x": x, "z": z, "y": Y}, "y").coef
    assert_close(
        cl.fit(write_workbook(tmp_path / "a.xlsx", {"x": x, "z": typed, "y": Y}), "y", decimal=decimal).coef, clean
    )
    mixed = [*x[:39], "1,0040"]
    model = cl.fit(write_workbook(tmp_path / "b.xlsx", {"x": mixed, "z": typed, "y": Y}), "y", decimal=decimal)
    assert_close(model.coef, clean)
    assert "Read the text in x as numbers, with a decimal comma" in format_ledger(model)
    with pytest.raises(cl.InputError, match="should hold numbers"):
        cl.fit(write_workbook(tmp_path / "c.xlsx", {"x": [*x[:39], "n.d."], "y": Y}), "y", decimal=decimal)


def test_fit_workbook_merged_cell_applies_to_all_rows(tmp_path):
    def merge_site_cells(sheet):
        sheet.merge_range(1, 0, 20, 0, "north")
        sheet.merge_range(21, 0, 40, 0, "south")

    model = cl.fit(write_workbook(tmp_path / "a.xlsx", {"site": [], "y": Y}, merge_site_cells), "y")
    assert model.rows == 40
    assert_close(model.coef, [Y[20:].mean() - Y[:20].mean()])


@pytest.mark.parametrize("error", ["#SPILL!", "#DIV/0!", "#CALC!"])
def test_fit_workbook_error_cell_is_missing(tmp_path, error):
    import zipfile

    plain = write_workbook(
        tmp_path / "a.xlsx", {"x": range(40), "y": Y}, lambda sheet: sheet.write_formula(5, 0, "=1/0", None, "#REF!")
    )
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(path := tmp_path / "b.xlsx", "w") as copy:
        for name in source.namelist():
            copy.writestr(name, source.read(name).replace(b"#REF!", error.encode()))
    assert cl.fit(path, "y").ledger[-1].rows == (6,)


def test_fit_workbook_format_is_independent_of_suffix(tmp_path):
    assert cl.fit(write_workbook(tmp_path / "a.xls", {"x": range(40), "y": Y}), "y").rows == 40
