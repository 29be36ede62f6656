"""The option `na_values`: what it matches, what the ledger says of it, and the value that errors suggest for it."""

import ast
import re

import numpy as np
import pandas as pd
import polars as pl
import pytest
from small_tables import PANEL
from support import format_ledger, run_cli_json

import collinea as cl

SLOPE_WITHOUT_CODED_ROWS = 1.745283


def build_coded_panel(code, dtype):
    x = np.array(PANEL["x"], dtype=dtype)
    x[[3, 7]] = code
    return pd.DataFrame({"x": x, "y": PANEL["y"]})


@pytest.mark.parametrize("route", ["frame", "csv", "stata", "array"])
@pytest.mark.parametrize(
    ("code", "dtype"),
    [
        (-2147483648, np.float64),
        (-2147483648, np.float32),
        (-3.4028234663852886e38, np.float64),
        (-999.9, np.float32),
        (-999.9, np.float64),
        (-99999.99, np.float32),
        (99999999, np.float64),
    ],
)
def test_fit_suggested_na_values_match_the_coded_cells(tmp_path, code, dtype, route):
    data, target = build_coded_panel(code, dtype), "y"
    if route == "csv":
        data.to_csv(data := tmp_path / "panel.csv", index=False)
    elif route == "stata":
        data.to_stata(data := tmp_path / "panel.dta", write_index=False)
    elif route == "array":
        data, target = data[["x"]].to_numpy(), data["y"].to_numpy()
    with pytest.raises(cl.InputError) as refusal:
        cl.fit(data, target)
    values, flag = re.search(r"na_values=(\[.+?\]) \((--na-values=\S+)\)", str(refusal.value)).groups()
    model = cl.fit(data, target, na_values=ast.literal_eval(values))
    assert (model.rows, model.coef[0]) == (10, pytest.approx(SLOPE_WITHOUT_CODED_ROWS, abs=1e-6))
    assert "as missing in 2 cells" in format_ledger(model)
    with pytest.warns(cl.UnpredictedRowsWarning):
        assert np.isnan(model.predict({model.inputs[0]: dtype(code)})).all()
    if route in ("csv", "stata"):
        assert run_cli_json("fit", data, "--target", "y", flag)["rows"] == 10


def test_fit_short_code_matches_its_float32_rounding():
    widened = build_coded_panel(-999.9, np.float32).astype(float)
    assert cl.fit(widened, "y", na_values=[-999.9]).rows == 10
    assert cl.fit(build_coded_panel(100_000_000, np.float64), "y", na_values=[99_999_999]).rows == 12


@pytest.mark.parametrize("batch_rows", [12, 5])
def test_fit_ledger_counts_the_cells_of_each_code_and_column(batch_rows):
    frame = pl.DataFrame(PANEL).with_columns(kind=pl.Series(["n.d.", *"ababababab", "n.d."]))
    batches = list(frame.iter_slices(batch_rows))
    model = cl.fit(frame if batch_rows == 12 else batches, "y ~ x + kind", groups="g", na_values=[9, "n.d.", -5])
    assert "Read 9 as missing in 3 cells: y (2) and x (1)." in format_ledger(model)
    assert "Read n.d. as missing in 2 cells: kind (2)." in format_ledger(model)
    assert "-5 matched 0 cells" in format_ledger(model)


def test_fit_unmatched_code_is_not_reported_as_read():
    [entry] = [entry for entry in cl.fit(PANEL, "y ~ x", na_values=[-999]).ledger if "-999" in entry.text]
    assert (entry.action, entry.urgency) == ("read", "first")
    assert "matched 0 cells" in entry.text
