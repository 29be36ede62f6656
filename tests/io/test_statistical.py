import sys

import numpy as np
import pandas as pd
import pyreadstat
import pytest
from support import assert_close, format_ledger, write_data_file

import collinea as cl


@pytest.fixture
def survey(rng):
    columns = {"region": rng.integers(1, 4, 50), "trust": rng.integers(1, 8, 50), "works": rng.integers(0, 2, 50)}
    return pd.DataFrame(columns | {"income": rng.normal(30, 5, 50)}).astype(float)


LABELS = {"region": {1: "north", 2: "south", 3: "west"}, "trust": {1: "none", 7: "full"}, "works": {0: "out", 1: "in"}}


@pytest.mark.parametrize("write", [pyreadstat.write_dta, pyreadstat.write_sav])
@pytest.mark.parametrize("stream", [False, True])
def test_fit_value_labels_become_levels(tmp_path, survey, write, stream):
    write(survey, path := tmp_path / "survey", variable_value_labels=LABELS)
    labelled = survey.assign(region=survey["region"].map(LABELS["region"]))
    model, clean = cl.fit(path, "works", stream=stream), cl.fit(labelled, "works")
    assert model.columns == clean.columns
    assert_close(model.coef, clean.coef)
    assert_close(model.predict(path), clean.predict(labelled))
    assert "Only some values of trust have labels" in format_ledger(model)


def test_fit_declared_missing_codes_drop_rows(tmp_path, survey):
    survey.loc[:3, "income"] = 77
    pyreadstat.write_sav(survey, tmp_path / "a.sav", missing_ranges={"income": [77]})
    tagged = survey.astype({"income": object}).replace({"income": {77: "a"}})
    pyreadstat.write_dta(tagged, tmp_path / "a.dta", missing_user_values={"income": ["a"]})
    assert cl.fit(tmp_path / "a.sav", "works").rows == cl.fit(tmp_path / "a.dta", "works").rows == 46


@pytest.mark.parametrize("version", [114, 117, 118])
def test_fit_pandas_stata_file_matches_frame(tmp_path, survey, version):
    survey.to_stata(tmp_path / "a.dta", version=version, write_index=False)
    assert np.array_equal(cl.fit(tmp_path / "a.dta", "income").coef, cl.fit(survey, "income").coef)


def test_fit_sas_file_matches_frame_or_raises_if_corrupt(tmp_path, survey):
    pyreadstat.write_xport(survey, tmp_path / "a.xpt")
    assert_close(cl.fit(tmp_path / "a.xpt", "income").coef, cl.fit(survey, "income").coef)
    with pytest.raises(cl.InputError, match="The SAS file is damaged"):
        cl.fit(write_data_file(tmp_path, b"\0" * 12 + b"\xc2\xea\x81\x60 and nothing more"), "income")


def test_fit_without_pyreadstat_error_names_extra(tmp_path, survey, monkeypatch):
    pyreadstat.write_sav(survey, tmp_path / "a.sav")
    monkeypatch.setitem(sys.modules, "pyreadstat", None)
    with pytest.raises(cl.InputError, match=r"SPSS file.*\[readstat\]"):
        cl.fit(tmp_path / "a.sav", "income")
