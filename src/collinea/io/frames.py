"""Tables and columns from other libraries: pandas, polars, pyarrow and NumPy."""

import json
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import polars as pl

from collinea.errors import InputError
from collinea.io.series import (
    convert_cells_to_series,
    convert_pandas_periods,
    convert_to_series,
    is_ordered_categorical,
)
from collinea.io.table import Table, require_distinct_names
from collinea.text import format_count, format_list

_UNNAMED_INDEX = re.compile(r"__(index_level_\d+|null_dask_index)__")


def is_frame(data: object) -> bool:
    return nw.dependencies.is_into_dataframe(data) or (hasattr(data, "__arrow_c_stream__") and hasattr(data, "schema"))


def convert_frame_to_table(data: Any, first_row: int = 0, pandas_metadata: str | bytes | None = None) -> Table:
    """Convert a data frame to a table whose rows are numbered from `first_row`.

    `pandas_metadata` is the JSON in which pandas records its index and categorical columns in Arrow and Parquet.
    """
    pandas = sys.modules.get("pandas")
    if pandas is not None and isinstance(data, pandas.DataFrame):
        names = [str(name) for name in data.columns]
        if names and all(dtype == np.float64 for dtype in data.dtypes):
            return Table.from_columns(pl.from_numpy(data.to_numpy(), orient="row"), names, first_row)
        return Table.from_columns(
            [convert_to_series(values, name) for name, (_, values) in zip(names, data.items())], names, first_row
        )
    if not isinstance(data, pl.DataFrame):
        schema = getattr(data, "schema", None)
        require_distinct_names(getattr(data, "column_names", ()))
        pandas_metadata = (getattr(schema, "metadata", None) or {}).get(b"pandas")
        ordered_columns = {
            name: convert_to_series(data[name], name)
            for name in getattr(data, "column_names", ())
            if is_ordered_categorical(data[name])
        }
        data = pl.DataFrame(data) if hasattr(data, "__arrow_c_stream__") else nw.from_native(data).to_polars()
        data = (
            pl.DataFrame([ordered_columns.get(series.name, series).alias(series.name) for series in data])
            if ordered_columns
            else data
        )
    table, metadata = Table.from_columns(data, data.columns, first_row), json.loads(pandas_metadata or "{}")
    index_names, converted_columns = metadata.get("index_columns", ()), {}
    for name, dtype in zip(table.names, data.dtypes):
        if isinstance(dtype, pl.BaseExtension):
            storage = table.columns[name].ext.storage()
            is_period = dtype.ext_name() == "pandas.period"
            converted_columns[name] = convert_pandas_periods(storage, dtype.ext_metadata()) if is_period else storage
    for column in metadata.get("columns", ()):  # Parquet keeps only the values of a categorical of numbers
        if column.get("pandas_type") == "categorical" and (name := column.get("field_name")) in table.columns:
            categorical = converted_columns.get(name, table.columns[name])
            converted_columns[name] = (
                categorical if categorical.dtype == pl.Enum else categorical.cast(pl.String).cast(pl.Categorical)
            )
    table = table.assign_columns(converted_columns)
    # Whether an unnamed index is stored at all differs from one partition to the next.
    table = table.drop_columns(
        [name for name in table.names if name.startswith("__") and _UNNAMED_INDEX.fullmatch(name)]
    )
    return replace(table, index_columns=tuple(name for name in index_names if name in table.names))


def convert_columns_to_table(columns: Mapping[Any, Any]) -> Table:
    series = [convert_to_series(values, str(name)) for name, values in columns.items()]
    if len({len(column) for column in series}) > 1:
        raise InputError("The columns must all have the same length.")
    return Table.from_columns(series, list(map(str, columns)))


def convert_records_to_table(records: Sequence[Mapping[Any, Any]]) -> Table:
    """Convert one mapping per row to a table. A key that a record lacks is a missing value."""
    keys = dict.fromkeys(key for record in records for key in record)
    columns = [convert_cells_to_series([_unwrap_scalar(record.get(key)) for record in records]) for key in keys]
    return Table.from_columns(columns, list(map(str, keys)))


def _unwrap_scalar(value: Any) -> Any:
    return value[()] if isinstance(value, np.ndarray) and not value.ndim else value


def convert_array_to_table(array: Any, names: Sequence[str]) -> Table:
    if len(names) != array.shape[1]:
        raise InputError(
            f"The array has {format_count(array.shape[1], 'column')}, but the model needs {format_list(names)}."
        )
    if type(array) is np.ndarray and array.dtype.kind in "fiub":
        numbers = array if array.dtype == np.float32 else array.astype(np.float64, copy=False)
        return Table.from_columns(pl.from_numpy(numbers, orient="row"), names, origin="array")
    return Table.from_columns(
        [convert_to_series(array[:, j], name) for j, name in enumerate(names)], names, origin="array"
    )
