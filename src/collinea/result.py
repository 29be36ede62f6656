"""The base class of results: printing, notebook display, and conversion to JSON-compatible data."""

import dataclasses
import math
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from collinea.families import GAUSSIAN, Family
from collinea.ledger import LedgerEntry
from collinea.parallel import Resumable, restore_run_context
from collinea.text import sanitize_for_stdout


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Result(Resumable):
    """An immutable result. Its text and plots come from the report layer, which is imported on first use."""

    sources: tuple[Path, ...] = ()
    """The input files, which no output may overwrite."""

    def __getstate__(self) -> dict[str, Any]:
        """Omit the source paths from a pickle."""
        return vars(self) | {"sources": ()}

    def as_columns(self) -> Mapping[str, Any]:
        """Return the main table, as a mapping from column name to values."""
        raise NotImplementedError

    def as_fields(self) -> Mapping[str, Any]:
        """Return the contents of `to_dict`, before conversion to JSON-compatible values."""
        return self.as_columns()

    def _get_fields(self, names: str) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names.split()}

    def _get_non_null_fields(self, names: str) -> dict[str, Any]:
        return {name: values for name, values in self._get_fields(names).items() if values is not None}

    def to_dict(self) -> dict[str, Any]:
        """Return the result as strict JSON data: NaN becomes None, and infinity the string "inf"."""
        return to_json_value(self.as_fields())

    def to_frame(self) -> Any:
        """Return the main table as a pandas DataFrame if pandas is installed, and otherwise as a polars one."""
        if "pandas" in sys.modules or find_spec("pandas"):
            import pandas  # type: ignore[import-untyped]

            return pandas.DataFrame(dict(self.as_columns()))
        import polars

        return polars.DataFrame(dict(self.as_columns()))

    def plot(self, figure: str | None = None) -> Any:
        """Return the main plotly figure, or the one named `figure`."""
        return self._call_display("plot_result", figure)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write the result as a self-contained HTML page."""
        self._call_display("save_html", path)

    def full(self) -> str:
        """Return the full text, including the details that printing omits to fit one screen."""
        return self._as_text(True)

    def __repr__(self) -> str:
        return self._as_text(False)

    def _as_text(self, full: bool) -> str:
        return sanitize_for_stdout(self._call_display("to_text", full))

    def _repr_html_(self) -> str:
        return self._call_display("to_html")

    @restore_run_context
    def _call_display(self, function_name: str, *arguments: Any) -> Any:
        """Call a function of `report.display`. This is the only dependency of results on the report layer."""
        import collinea.report.display as display

        return getattr(display, function_name)(self, *arguments)


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class DataResult(Result):
    """A result computed from a table."""

    ledger: tuple[LedgerEntry, ...] = ()
    """Every row and column that was dropped or recoded."""
    family: Family = GAUSSIAN
    focus: tuple[str, ...] = ()
    """The columns named in the option `focus`, which are listed first in every table."""


def to_json_value(value: Any) -> Any:
    if isinstance(value, Result):
        return value.to_dict()
    if isinstance(value, Family):
        return str(value)
    if isinstance(value, np.ndarray):
        return (
            value.tolist() if value.dtype.kind in "biu" or np.isfinite(value).all() else to_json_value(value.tolist())
        )
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    if dataclasses.is_dataclass(value):
        return {field.name: to_json_value(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    return value
