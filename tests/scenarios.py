"""Seeded random tables and options that cross label types, missing values, calendars, families and input routes."""

import json
from dataclasses import dataclass
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyreadstat
import xlsxwriter
from scipy.special import expit
from support import run_cli

import collinea as cl

ROW_COUNT = 120
GROUP_COUNT = 12
LEVEL_ROW_COUNTS = (42, 33, 26, 19)
"""They are far apart, so that the reference level is the same whatever rows are dropped."""
VALUE_LABELS = {1: "Other", 2: "Other", 3: " ", 4: "South"}
FAMILIES = ("gaussian", "binomial", "poisson")
LABELS_BY_TYPE = {
    "integer": pd.array([-1, 0, 1, 2**60 + 1], dtype="Int64"),
    "float": pd.array([-0.0, 0.25, 0.5, 7.0], dtype="Float64"),
    "float32": pd.array([0.1, 0.2, 0.3, 0.7], dtype="Float32"),
    "decimal": np.array([Decimal(text) for text in ("0.10", "0.50", "1.00", "2.50")]),
    "text": np.array(["Kqzt", "a:b", "kqzt", "é f"], dtype=object),
    "categorical": pd.Categorical(list("abcd")),
    "date": pd.date_range("2020-01-31", periods=4, freq="ME"),
    "instant": pd.date_range("2020-10-25 01:00", periods=4, freq="h", tz="Europe/Berlin"),
    "code": pd.array([1, 2, 3, 4], dtype="Int64"),
}
CALENDARS = {
    "years": lambda size: pd.Index(1990 + np.arange(size)),
    "months": lambda size: pd.date_range("2001-11-30", periods=size, freq="ME"),
    "month text": lambda size: pd.date_range("2001-11-01", periods=size, freq="MS").strftime("%b %Y"),
    "quarters": lambda size: pd.period_range("1990Q3", periods=size, freq="Q"),
    "business days": lambda size: pd.bdate_range("2021-01-01", periods=size),
    "hours": lambda size: pd.date_range("2020-10-24 22:00", periods=size, freq="h", tz="Europe/Berlin"),
}


@dataclass(frozen=True)
class Scenario:
    frame: pd.DataFrame
    label_type: str
    terms: tuple[str, ...]
    """The formula's terms, without the factor `f`."""
    options: dict

    @property
    def has_lag(self):
        return "lag(a)" in self.terms

    @property
    def dummy_formula(self):
        return f"y ~ {' + '.join(self.terms)} + C(f)"

    @property
    def absorbed_formula(self):
        return f"y ~ {' + '.join(self.terms)} | f"


def generate_scenario(seed):
    """Cycle through the label types and families, so that few seeds cover every pair, and draw everything else."""
    rng = np.random.default_rng(seed)
    label_type = list(LABELS_BY_TYPE)[seed % len(LABELS_BY_TYPE)]
    family = FAMILIES[seed // len(LABELS_BY_TYPE) % len(FAMILIES)]
    level_indices = rng.permutation(np.repeat(range(4), LEVEL_ROW_COUNTS))
    a, noise = rng.normal(size=(2, ROW_COUNT)).round(4)
    frame = pd.DataFrame(
        {"a": a, "b": (0.9 * a + 0.4 * noise).round(4), "f": LABELS_BY_TYPE[label_type][level_indices]}
    )
    frame["y"] = _draw_response(rng, family, 0.4 * (frame["a"] + frame["b"]) + 0.3 * level_indices - 0.4)
    terms, options = ["a", "b"], {"family": family, "missing": str(rng.choice(["drop", "impute", "level"]))}
    frame.loc[rng.choice(ROW_COUNT, 3, replace=False), "a"] = np.nan
    frame.loc[rng.choice(ROW_COUNT, 2, replace=False), "f"] = None
    if rng.random() < 0.4:
        frame.loc[rng.choice(ROW_COUNT, 2, replace=False), "b"] = -999.9
        options["na_values"] = [-999.9]
    if weight_option := rng.choice(["", "weights", "freq_weights"], p=[0.6, 0.2, 0.2]):
        frame["w"], options[str(weight_option)] = rng.integers(2, 4, ROW_COUNT), "w"
    if family == "poisson" and rng.random() < 0.5:
        frame["exposure"], options["offset"] = rng.integers(1, 4, ROW_COUNT), "log(exposure)"
    group_count = GROUP_COUNT if rng.random() < 0.4 else 1
    group_indices, time_indices = np.divmod(np.arange(ROW_COUNT), ROW_COUNT // group_count)
    if group_count > 1:
        frame["g"], options["groups"] = [f"unit {index}" for index in group_indices], "g"
    if rng.random() < 0.6:
        calendar = CALENDARS[str(rng.choice(list(CALENDARS)))](ROW_COUNT + 1)
        frame["t"], options["time"] = calendar[time_indices + (time_indices > 4)], "t"
        terms += ["lag(a)"] if rng.random() < 0.6 else []
    return Scenario(frame, label_type, tuple(terms), options)


def _draw_response(rng, family, linear_predictor):
    if family == "binomial":
        return 1 * (rng.random(len(linear_predictor)) < expit(linear_predictor))
    if family == "poisson":
        return rng.poisson(np.exp(linear_predictor))
    return (linear_predictor + rng.normal(size=len(linear_predictor))).round(4)


def write_routes(scenario, directory):
    """Return the scenario's table by every route that holds it in memory, and by every route that streams it."""
    frame, arrow_table = scenario.frame, pa.table(scenario.frame)
    frame.to_csv(directory / "data.csv", index=False)
    frame.to_parquet(directory / "data.parquet")
    in_memory = {
        "pandas": frame,
        "arrow": arrow_table,
        "polars": pl.DataFrame(arrow_table),
        "lists": {name: list(column.array) for name, column in frame.items()},
        "records": [dict(zip(frame.columns, row)) for row in zip(*(column.array for _, column in frame.items()))],
        "csv": directory / "data.csv",
        "parquet": directory / "data.parquet",
        "xlsx": _write_workbook(directory / "data.csv", directory / "data.xlsx"),
    }
    if scenario.label_type == "code":
        plain_frame = pd.read_csv(directory / "data.csv")
        for suffix, write in (("dta", pyreadstat.write_dta), ("sav", pyreadstat.write_sav)):
            in_memory[suffix] = directory / f"data.{suffix}"
            write(plain_frame, in_memory[suffix], variable_value_labels={"f": VALUE_LABELS})
    (directory / "parts").mkdir()
    batches = [frame[start : start + 50] for start in range(0, ROW_COUNT, 50)]
    for index, batch in enumerate(batches):
        batch.to_csv(directory / "parts" / f"{index}.csv", index=False)
    return in_memory, {"directory": directory / "parts", "batches": batches}


def _write_workbook(csv_path, path):
    """Write the numeric predictors as numbers and everything else as text, which a workbook cannot round."""
    cells = pl.read_csv(csv_path, infer_schema=False).with_columns(pl.col("a", "b", "y").cast(pl.Float64))
    with xlsxwriter.Workbook(path) as workbook:
        sheet = workbook.add_worksheet()
        for row_index, row in enumerate([cells.columns, *cells.rows()]):
            sheet.write_row(row_index, 0, row)
    return path


def run_fit_command(path, formula, options, *extra_arguments):
    """Return the JSON that `collinea fit` prints for the same options."""
    flags = [
        f"--{name.replace('_', '-')}={value[0] if isinstance(value, list) else value}"
        for name, value in options.items()
    ]
    result = run_cli("fit", path, "--target", formula, *flags, *extra_arguments, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def choose_remedy(seed, is_tuned):
    tuned = ["ols", "ridge", "lasso", "enet", "pcr", "pls", cl.Select(), cl.Drop("b")]
    fixed = ["ols", cl.Ridge(0.05), cl.Lasso(0.01), cl.ElasticNet(0.02), cl.PCR(3), cl.PLS(2), cl.Drop("b")]
    remedies = tuned if is_tuned else fixed
    return remedies[np.random.default_rng([seed, is_tuned]).integers(len(remedies))]
