"""Models saved by each release, with the predictions that the release made.

To add a release's files, run this script with that release's `src` first on PYTHONPATH and its format version as the
argument.
"""

import json
import sys
import tempfile
import warnings
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import polars as pl
import pyreadstat

import collinea as cl

DIRECTORY = Path(__file__).parent / "fixtures" / "models"
ROW_COUNT = 48


class ModelSpecification(NamedTuple):
    first_version: int
    table_name: str
    formula: str
    options: dict


SPECIFICATIONS = {
    "factors": ModelSpecification(1, "pandas", "y ~ a * kind + C(size) + C(day)", {}),
    "imputed-ridge": ModelSpecification(1, "pandas", "y ~ a + gappy + kind", {"missing": "level", "remedy": "ridge"}),
    "decimal-levels": ModelSpecification(1, "polars", "y ~ a + C(rate)", {}),
    "absorbed-instants": ModelSpecification(2, "pandas", "y ~ a | hour", {}),
    "absorbed-pairs": ModelSpecification(2, "pandas", "y ~ a | kind:day", {}),
    "lags": ModelSpecification(2, "pandas", "y ~ a + lag(a) + diff(size)", {"time": "year", "groups": "unit"}),
    "value-labels": ModelSpecification(2, "stata", "y ~ a + region + C(trust)", {}),
    "logistic": ModelSpecification(2, "pandas", "answer ~ a + gappy", {"missing": "impute"}),
    "poisson": ModelSpecification(2, "pandas", "visits ~ a + kind", {"family": "poisson", "offset": "log(size)"}),
}


def build_tables(directory):
    """Return the training tables by name. They come from integer arithmetic, so no library's release changes them."""
    row = np.arange(ROW_COUNT)
    a, noise = (row * 37 % 23) / 10, (row * 53 % 31) / 20
    frame = pd.DataFrame({"a": a, "y": a + noise + row % 3, "gappy": np.where(row % 9 == 4, np.nan, noise + a / 2)})
    frame["kind"] = np.resize(["flat", "house", "barn"], ROW_COUNT)
    frame["size"] = np.resize([0.5, 1.0, 2.5, 1.0, 0.5], ROW_COUNT)
    frame["day"] = pd.date_range("2020-01-01", periods=4)[row % 4]
    frame["hour"] = pd.date_range("2020-10-24 22:00", periods=12, freq="h", tz="Europe/Berlin")[row % 12]
    frame["unit"], frame["year"] = row // 12, 2000 + row % 12
    frame["answer"], frame["visits"] = np.where(row * 7 % 5 < 2, "yes", "no"), row * 11 % 6
    rates = pl.Series([Decimal(text) for text in np.resize(["0.50", "1.00", "2.25"], ROW_COUNT)])
    value_labels = {"region": {1: "Other", 2: "Other", 3: "North", 4: "South"}, "trust": {1: "none", 5: "full"}}
    survey = frame[["a", "y"]].assign(region=1 + row % 4, trust=1 + row % 5)
    pyreadstat.write_dta(survey, directory / "survey.dta", variable_value_labels=value_labels)
    polars_frame = pl.DataFrame({"a": a, "y": frame["y"].to_numpy(), "rate": rates})
    return {"pandas": frame, "polars": polars_frame, "stata": directory / "survey.dta"}


def write_fixtures(version, tables):
    predictions = {}
    for name, specification in SPECIFICATIONS.items():
        if specification.first_version <= version:
            table = tables[specification.table_name]
            model = cl.fit(table, specification.formula, **specification.options)
            model.save(DIRECTORY / f"{name}-{version}.json")
            predictions[name] = [None if np.isnan(value) else value for value in model.predict(table)]
    (DIRECTORY / f"predictions-{version}.json").write_text(json.dumps(predictions) + "\n")


if __name__ == "__main__":
    warnings.simplefilter("ignore", cl.UnpredictedRowsWarning)
    with tempfile.TemporaryDirectory() as scratch_directory:
        write_fixtures(int(sys.argv[1]), build_tables(Path(scratch_directory)))
