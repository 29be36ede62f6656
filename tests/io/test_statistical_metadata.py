"""Date formats, encodings and batches in the files of Stata, SPSS and SAS."""

import datetime

import numpy as np
import pandas as pd
import pyreadstat
import pytest
from small_tables import PANEL
from support import assert_close, format_ledger

import collinea as cl
from collinea.io import statistical
from collinea.io.files import read_batches, read_table
from collinea.io.read_options import ReadOptions

DAY = datetime.date(2020, 7, 1)
DAYS_SINCE_1960 = (DAY - datetime.date(1960, 1, 1)).days
SPSS_SECONDS = (DAY - datetime.date(1582, 10, 14)).days * 86_400
NOON = datetime.datetime(2020, 7, 1, 12)


@pytest.mark.parametrize(
    ("write", "display_format", "stored_value", "expected"),
    [
        *[
            (pyreadstat.write_dta, display_format, DAYS_SINCE_1960, DAY)
            for display_format in ("%tdDD/NN/CCYY", "%tdnn/dd/CCYY", "%-td", "%td", "%d")
        ],
        (pyreadstat.write_dta, "%tm", 60 * 12 + 6, DAY),
        (pyreadstat.write_dta, "%tmCCYY-NN", -11, datetime.date(1959, 2, 1)),
        (pyreadstat.write_dta, "%-tq", 60 * 4 + 2, DAY),
        (pyreadstat.write_dta, "%th", 60 * 2 + 1, DAY),
        (pyreadstat.write_dta, "%tw", 60 * 52 + 26, DAY),
        (pyreadstat.write_dta, "%tcDDmonCCYY_HH:MM", (DAYS_SINCE_1960 + 0.5) * 86_400_000, NOON),
        (pyreadstat.write_dta, "%tcHH:MM:SS", 43_200_000, NOON.time()),
        *[(pyreadstat.write_sav, name, SPSS_SECONDS, DAY) for name in ("MOYR8", "QYR8", "WKYR10", "ADATE10")],
        (pyreadstat.write_sav, "DATETIME20", SPSS_SECONDS + 43_200, NOON),
        (pyreadstat.write_sav, "TIME8", 90_000, datetime.timedelta(hours=25)),
        *[(pyreadstat.write_xport, name, DAYS_SINCE_1960, DAY) for name in ("MONYY7", "YYQ6", "DATE9", "YYMMN6")],
        (pyreadstat.write_xport, "DATETIME20", (DAYS_SINCE_1960 + 0.5) * 86_400, NOON),
    ],
)
def test_read_table_date_format_gives_a_date_and_no_slope(tmp_path, write, display_format, stored_value, expected):
    frame = pd.DataFrame({"x": PANEL["x"], "y": PANEL["y"], "d": [float(stored_value)] * 11 + [np.nan]})
    write(frame, path := tmp_path / "data", variable_format={"d": display_format})
    assert read_table(path, ReadOptions()).get_column("d").to_list() == [expected] * 11 + [None]
    model = cl.fit(path, "y")
    assert model.columns == ("x",)
    assert "Set aside d" in format_ledger(model)


def test_fit_stata_months_are_calendar_months(tmp_path):
    frame = pd.DataFrame({"t": 720.0 + np.delete(np.arange(11), 5), "x": PANEL["x"][:10], "y": PANEL["y"][:10]})
    pyreadstat.write_dta(frame, tmp_path / "data.dta", variable_format={"t": "%tm"})
    model = cl.fit(tmp_path / "data.dta", "y ~ lag(x)", time="t")
    assert (model.rows, model.coef[0]) == (8, pytest.approx(-0.766017, abs=1e-6))
    assert model.design.time_step.unit == "month"


def test_fit_spss_portable_file_equals_the_frame(tmp_path):
    pyreadstat.write_por(pd.DataFrame(PANEL), tmp_path / "panel.por")
    assert_close(cl.fit(tmp_path / "panel.por", "y ~ x + z").coef, cl.fit(PANEL, "y ~ x + z").coef)


@pytest.mark.parametrize("encoding", ["latin-1", "ISO_8859_1", "cp1252"])
def test_fit_stata_accepts_python_codec_names(tmp_path, encoding):
    frame = pd.DataFrame(PANEL | {"g": np.repeat(["Zürich", "Genève"], 6)})
    frame.to_stata(tmp_path / "panel.dta", version=114, write_index=False)
    assert set(cl.fit(tmp_path / "panel.dta", "y ~ x + g", encoding=encoding).design.levels["g"]) == set(frame["g"])


@pytest.mark.parametrize("write", [pyreadstat.write_dta, pyreadstat.write_sav, pyreadstat.write_xport])
def test_read_statistical_large_file_is_parsed_in_batches(tmp_path, monkeypatch, rng, write):
    frame = pd.DataFrame({"x": rng.normal(size=100), "g": rng.integers(1, 4, 100) + 0.0, "y": rng.normal(size=100)})
    frame.loc[:29, "x"] = np.nan
    labels = {} if write is pyreadstat.write_xport else {"variable_value_labels": {"g": {1: "a", 2: "b", 3: "c"}}}
    write(frame, path := tmp_path / "data", **labels)
    expected = cl.fit(path, "y")
    monkeypatch.setattr(statistical, "_MAX_CELLS_PER_READ", 75)
    assert [len(table) for table in read_batches(path, ReadOptions(), lambda _: 1000)] == [25] * 4
    assert [len(table) for table in read_batches(path, ReadOptions(), lambda _: 15)] == [15, 10] * 4
    for stream in (False, True):
        assert_close(cl.fit(path, "y", stream=stream).coef, expected.coef)
