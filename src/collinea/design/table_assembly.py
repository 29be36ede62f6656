"""Conversion of any supported input to a `Table`. Options given as arrays become its columns."""

import io
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Number
from typing import Any

import numpy as np
import polars as pl

from collinea.core.arrays import is_sparse
from collinea.design.arrays import NamedArray, make_column_names
from collinea.errors import InputError
from collinea.formulas.syntax import quote_name
from collinea.io.files import read_table
from collinea.io.frames import (
    convert_array_to_table,
    convert_columns_to_table,
    convert_frame_to_table,
    convert_records_to_table,
    is_frame,
)
from collinea.io.read_options import ReadOptions
from collinea.io.series import convert_to_array, convert_to_series
from collinea.io.table import Table
from collinea.ledger import LedgerEntry
from collinea.limits import require_memory
from collinea.options import PER_ROW_OPTIONS, Options
from collinea.text import format_count

_ABSORBED_PREFIX = "the absorbed "


def as_table(data: Any, read_options: ReadOptions, names: Sequence[str] | None = None) -> Table:
    """Convert `data` to a table. `names` are the column names for an unnamed array, and must match its width."""
    if isinstance(data, Table):
        return data
    if isinstance(data, str | os.PathLike):
        return read_table(data, read_options)
    if isinstance(data, io.IOBase):
        raise InputError("data cannot be an open file. Give its path, or read it with pandas or polars.")
    if isinstance(data, NamedArray):
        table = convert_array_to_table(data.values, data.names)
    elif isinstance(data, list | tuple) and data and all(isinstance(record, Mapping) for record in data):
        table = convert_records_to_table(data)
    elif isinstance(data, dict):
        require_aligned(data)
        table = convert_columns_to_table(data)
    elif is_frame(data):
        table = convert_frame_to_table(data)
    else:
        array = _as_matrix(data)
        table = convert_array_to_table(array, names or make_column_names(array.shape[1]))
    return replace(table, read_options=read_options)


def _as_matrix(data: Any) -> Any:
    if is_sparse(data):
        description = f"Making a sparse matrix of shape {data.shape} dense"
        require_memory(3 * 8.0 * math.prod(data.shape), description, "Give fewer rows at a time, or fewer columns.")
        data = data.toarray()
    try:
        array = data if np.ma.is_masked(data) else convert_to_array(data)
    except ValueError:
        raise InputError("The rows must all have the same length.") from None
    if array.ndim != 2:
        hint = " For a single column, use x.reshape(-1, 1)." if array.ndim == 1 else ""
        description = f"an array of shape {array.shape}" if array.ndim else type(data).__name__
        raise InputError(
            f"data must be a 2-D array, a pandas, polars or pyarrow table, or a path, not {description}.{hint}"
        )
    return array


def require_aligned(values_by_name: Mapping[Any, Any]) -> None:
    """Raise `InputError` if pandas objects of equal length have different indexes, since rows pair by position."""
    named_values = [
        item
        for name, entry in values_by_name.items()
        for item in (entry if isinstance(entry, dict) else {name: entry}).items()
    ]
    named_indexes = [
        (name, value.index) for name, value in named_values if hasattr(getattr(value, "index", None), "equals")
    ]
    # A default index 0, 1, ... does not conflict with a non-numeric index, such as dates.
    if any(index.dtype.kind not in "iuf" for _, index in named_indexes):
        named_indexes = [
            (name, index) for name, index in named_indexes if not np.array_equal(index, np.arange(len(index)))
        ]
    for name, index in named_indexes[1:]:
        first_name, first_index = named_indexes[0]
        if len(index) == len(first_index) and not index.equals(first_index):
            difference = "is in another order than" if set(index) == set(first_index) else "differs from"
            raise InputError(
                f"The index of {name} {difference} that of {first_name}. "
                "Align them first or, to pair them by position, "
                "pass .to_numpy()."
            )


def collect_array_options(options: Options) -> dict[str, Any]:
    """Return the options that were given as arrays and not as column names, keyed by their names in messages."""
    array_options = {
        option_name: values
        for option_name in PER_ROW_OPTIONS
        if not isinstance(values := getattr(options, option_name), str | None)
    }
    return array_options | {
        _ABSORBED_PREFIX + name: values
        for name, values in get_absorb_mapping(options).items()
        if not isinstance(values, str)
    }


def get_absorb_mapping(options: Options) -> dict[str, Any]:
    """Return `options.absorb` as a dict. The items of a sequence get the keys `factor1`, `factor2` and so on."""
    absorb = options.absorb or ()
    return (
        absorb if isinstance(absorb, dict) else {f"factor{number}": factor for number, factor in enumerate(absorb, 1)}
    )


def assemble_table(
    data: Any, options: Options, read_options: ReadOptions | None = None, names: Sequence[str] | None = None
) -> tuple[Table, Options]:
    """Return `data` as a table, and options in which the target, weights, groups, time and factors name its columns.

    An option given as an array refers to an equal column if there is one, and is otherwise added as a new column.
    """
    array_options = collect_array_options(options)
    require_aligned({"the data": data} | array_options)
    table = original_table = as_table(data, read_options or ReadOptions.from_options(options), names)
    column_by_option: dict[str, Any] = {}
    for option_name, values in array_options.items():
        description = "the target" if option_name == "target" else option_name
        if np.isscalar(values):
            raise InputError(
                f"{description} must be one value for each row, or a column's name as text: {str(values)!r}."
            )
        _require_single_column(option_name, values, table)
        if len(series := convert_to_series(values, description)) != len(table):
            raise InputError(
                f"{description} has {format_count(len(series), 'value')}, "
                f"but the data have {format_count(len(table), 'row')}."
            )
        series_name = next(iter(getattr(values, "columns", ())), getattr(values, "name", None))
        series_name = None if series_name is None else str(series_name)
        if (name := _find_equal_column(original_table, series, series_name)) is None:
            if option_name == "target" and series_name in original_table.columns and series_name not in options.exclude:
                _require_not_computed_from(original_table.get_column(series_name), series, series_name)
            candidate_names = (
                [series_name]
                if series_name and option_name not in PER_ROW_OPTIONS and not isinstance(options.absorb, dict)
                else []
            )
            candidate_names.append("y" if option_name == "target" else option_name.removeprefix(_ABSORBED_PREFIX))
            name = next(name for name in (*candidate_names, f"({option_name})") if table.match_name(name) is None)
            table = table.assign_columns({name: series})
        elif name != series_name:
            text = (
                f"The values given as {option_name} are those of the column {name!r}, which is therefore no predictor."
            )
            table = table.add_ledger_entries(LedgerEntry("read", text, (name,)))
        column_by_option[option_name] = name
    absorb = options.absorb and tuple(
        column_by_option.get(_ABSORBED_PREFIX + key, name) for key, name in get_absorb_mapping(options).items()
    )
    return table, options.replace_options(
        **{
            option_name: column_by_option[option_name]
            for option_name in PER_ROW_OPTIONS
            if option_name in column_by_option
        },
        absorb=absorb,
    )


def _require_single_column(option_name: str, values: Any, table: Table) -> None:
    """Raise `InputError` if `values` is a list of column names, or an array with several columns."""
    names = list(values) if isinstance(values, list | tuple | set) and len(values) <= len(table.names) else []
    are_names = bool(names) and all(isinstance(name, str) and table.match_name(name) for name in names)
    shape: Any = getattr(values, "shape", ())
    if not are_names and not (len(shape) == 2 and shape[1] > 1):
        return
    if len(names) == 1:
        raise InputError(
            f"{option_name} takes a column's name, and not a list of names. Give {option_name}={names[0]!r}."
        )
    advice = {
        "target": "Collinea fits one target at a time: call it once for each. For successes out of trials, give their "
        "share as the target, with family='binomial' and the trials as freq_weights.",
        "groups": "Give the one whose groups hold the others', such as the firm, and name a year or a date in time= or "
        "absorb=. For each combination of labels, join them into one column.",
    }.get(option_name, "Join them into one column.")
    raise InputError(f"{option_name} has {len(names) or shape[1]:,} columns, where it takes one. {advice}")


def _normalize_for_comparison(column: pl.Series) -> pl.Series:
    """Return `column` with a canonical dtype and null for missing values, since libraries differ in both."""
    if column.dtype.is_numeric() or column.dtype == pl.Boolean:
        return column.cast(pl.Float64).fill_nan(None)
    if column.dtype in (pl.Date, pl.Datetime):
        return column.cast(pl.Datetime("us")).dt.replace_time_zone(None)
    return column.cast(pl.String) if column.dtype in (pl.Categorical, pl.Enum) else column


def _find_equal_column(table: Table, series: pl.Series, series_name: str | None) -> str | None:
    """Return the name of a column of `table` that equals `series`, or None. `series_name` is tried first.

    The columns of an array never match, and a constant `series` matches only the column `series_name`.
    """
    if table.origin == "array" or not len(series) or series.dtype == pl.Object:
        return None
    normalized = _normalize_for_comparison(series)

    def is_equal_column(name: str) -> bool:
        column = table.get_column(name)
        if pl.Float32 in (column.dtype, series.dtype) and column.dtype.is_numeric() and series.dtype.is_numeric():
            return _normalize_for_comparison(column).cast(pl.Float32).equals(normalized.cast(pl.Float32))
        return _normalize_for_comparison(column).equals(normalized)

    first_value, cells = normalized[0], zip(table.names, table.frame.row(0) if normalized.n_unique() > 1 else ())
    candidate_names = (
        name
        for name, cell in cells
        if not isinstance(first_value, float)
        or (isinstance(cell, Number) and math.isclose(cell, first_value, rel_tol=1e-6))  # type: ignore[arg-type]
    )
    return next(
        filter(is_equal_column, [*([series_name] if series_name in table.columns else []), *candidate_names]), None
    )


def _require_not_computed_from(column: pl.Series, target: pl.Series, name: str) -> None:
    """Raise `InputError` if `target` is a monotonic function of the `column` of the same name.

    pandas keeps the name in `np.log(d["y"])` and `d["y"] > 0`, and the source column would leak the target.
    """
    pairs = pl.DataFrame(
        {"column": _normalize_for_comparison(column), "target": _normalize_for_comparison(target)}
    ).drop_nulls()
    if pairs.dtypes == [pl.Float64] * 2 and pairs.height > 2:
        differences = pairs.sort("column")["target"].diff()
        if (differences >= 0).all() or (differences <= 0).all():
            formula = f"log({quote_name(name)}) ~ ."
            raise InputError(
                f"The target looks computed from the column {name!r}, which would then predict it. Leave that column "
                f"out (exclude={name!r}), or write a formula such as {formula!r}. If it is a predictor, rename "
                "the target."
            )
