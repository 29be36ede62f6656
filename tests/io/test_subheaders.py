"""Header rows below the column names are never samples, and samples are never header rows."""

import csv
import json

import numpy as np
import pytest
import xlsxwriter
from support import assert_close, format_ledger

import collinea as cl

SPECTRA = np.random.default_rng(0).normal(0.2, 0.02, (20, 5)).round(4)
NAMES = ["id", "900", "910", "920", "930", "y"]
SAMPLES = [[f"s{index}", *row] for index, row in enumerate(SPECTRA.tolist(), 1)]


@pytest.fixture(params=["csv", "semicolons", "xlsx"])
def write_rows(request, tmp_path):
    def write_file(rows):
        path = tmp_path / "data"
        if request.param == "xlsx":
            with xlsxwriter.Workbook(path) as book:
                sheet = book.add_worksheet()
                for index, row in enumerate(rows):
                    sheet.write_row(index, 0, row)
            return path
        if request.param == "semicolons":
            rows = [[str(cell).replace(".", ",") if isinstance(cell, float) else cell for cell in row] for row in rows]
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, delimiter="," if request.param == "csv" else ";").writerows(rows)
        return path

    return write_file


def get_dropped_rows(model):
    return [row for entry in model.ledger if entry.action == "dropped rows" for row in entry.rows]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "subheaders",
    [
        [["cm-1", 11111, 10989, 10870, 10753, 0]],
        [["", 443, 482, 561, 655, ""]],
        [["eV", 0.22, 0.21, 0.19, 0.18, 0.17]],
        [["A", "(1)", "(2)", "(3)", "(4)", "(5)"]],
        [["", "AU", "AU", "AU", "AU", "g/l"], ["cm-1", 11111, 10989, 10870, 10753, ""]],
        [["cm-1", 11111, 10989, 10870, 10753, ""], ["", "AU", "AU", "AU", "AU", "g/l"]],
    ],
)
def test_fit_numeric_subheader_is_skipped_and_reported(write_rows, subheaders, stream):
    model = cl.fit(write_rows([NAMES, *subheaders, *SAMPLES]), "y", stream=stream)
    assert_close(model.coef, cl.fit(SPECTRA[:, :4], SPECTRA[:, 4]).coef)
    assert get_dropped_rows(model) == list(range(2, 2 + len(subheaders)))


@pytest.mark.parametrize("axis", [[11111, 10989, 10870, 10753, 0], [1, 2, 3, 4, 5]])
def test_fit_axis_row_without_label_column_is_skipped(write_rows, axis):
    model = cl.fit(write_rows([NAMES[1:], axis, *(SPECTRA * 20).round(3).tolist()]), "y")
    assert (model.rows, get_dropped_rows(model)) == (20, [2])


def test_fit_axis_row_above_mixed_decimal_marks_is_skipped(write_rows):
    samples = [[label, *(str(value).replace(".", ",") for value in row), str(y)] for label, *row, y in SAMPLES]
    model = cl.fit(write_rows([NAMES, ["cm-1", 11111, 10989, 10870, 10753, 0], *samples]), "y")
    assert get_dropped_rows(model) == [2]


@pytest.mark.parametrize("sample_count", [1, 20])
def test_predict_axis_row_is_skipped_with_warning(write_rows, sample_count):
    model = cl.fit(dict(zip(NAMES[1:], SPECTRA.T)), "y")
    path = write_rows([NAMES, ["cm-1", 11111, 10989, 10870, 10753, ""], *SAMPLES[:sample_count]])
    with pytest.warns(cl.UnpredictedRowsWarning, match="Skipped row 2"):
        assert_close(model.predict(path), model.predict(SPECTRA[:sample_count, :4]))


@pytest.mark.parametrize(
    "first_sample",
    [["s0", 210, 220, 230, 240, 250], ["blank", 0, 0, 0, 0, 0], ["control", 0.17, 0.18, 0.21, 0.23, 0.29]],
)
def test_fit_unusual_first_sample_is_kept(write_rows, first_sample):
    assert cl.fit(write_rows([NAMES, first_sample, *SAMPLES]), "y").rows == 21


def test_fit_unlabelled_outlier_in_first_row_is_kept_and_reported(write_rows):
    model = cl.fit(write_rows([NAMES[1:], [210, 180, 230, 190, 250], *SPECTRA.tolist()]), "y")
    assert model.rows == 21
    assert "Kept row 2, which is far outside the range of the next rows in 5 of 5 columns" in format_ledger(model)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("has_import_ids", [False, True])
def test_fit_qualtrics_export_uses_first_row_names(write_rows, has_import_ids, stream):
    names = ["StartDate", "ResponseId", "Q1", "Q2", "Q3"]
    questions = ["Start Date", "Response ID", 'How "good" is it; 1, 2 | 3?', "Your age,\nin years", "Overall, how so?"]
    import_ids = [json.dumps({"ImportId": name, "timeZone": "Z"}, separators=(",", ":")) for name in names]
    answers = np.random.default_rng(1).integers(1, 8, (30, 3))
    rows = [[f"2024-03-{index + 1:02} 10:00:00", f"R_{index}x", *row] for index, row in enumerate(answers.tolist())]
    rows[0][2] = rows[1][3] = rows[2][4] = ""
    path = write_rows([names, questions, *([import_ids] if has_import_ids else []), *rows])
    model = cl.fit(path, "Q3", stream=stream)
    assert model.columns == ("Q1", "Q2")
    assert_close(model.coef, cl.fit(answers[3:, :2], answers[3:, 2]).coef)
    assert get_dropped_rows(model) == list(range(2, 6 + has_import_ids))
    with pytest.warns(cl.UnpredictedRowsWarning):
        assert_close(model.predict(path)[2:], model.predict(answers[2:, :2]))


@pytest.mark.parametrize("row", [["gain", 1000, 50, 2000, 100, 10], ["control", 0.001, 0.002, 0.001, 0.0003, 0.001]])
def test_fit_outlying_first_row_with_an_unusual_label_is_refused(write_rows, row):
    with pytest.raises(cl.InputError, match=f"The row '{row[0]}' below the header"):
        cl.fit(write_rows([NAMES, row, *SAMPLES]), "y")


def test_predict_first_row_is_kept_whatever_rows_follow(write_rows):
    model, rows = cl.fit(SPECTRA[:, :3], SPECTRA[:, 4]), [[1, 2, 3], [500, 700, 600]]
    assert_close(model.predict(write_rows([["x1", "x2", "x3"], *rows])), model.predict(np.array(rows)))
