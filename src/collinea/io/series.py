"""One column from any library or sequence, as a polars Series that keeps each value's identity."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from decimal import Decimal
from numbers import Integral, Real
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import polars as pl

from collinea.errors import InputError
from collinea.io.dates import convert_months_to_dates
from collinea.scalars import MAX_EXACT_INTEGER, format_level, is_missing_value

_WEEKDAYS = ("MON", "TUE", "WED", "THU", "FRI", "SAT", "SUN")
_SECONDS_PER_PERIOD = {"D": 86_400, "h": 3_600, "min": 60, "s": 1}


def convert_to_series(values: Any, name: str) -> pl.Series:
    """Return an unnamed column from a series of any library, or anything like a 1-D array. `name` is for messages."""
    if isinstance(values, pl.Series) or type(values).__module__.startswith("pyarrow"):
        if not is_ordered_categorical(values):
            return pl.Series("", values)
        dictionary_array = values.combine_chunks() if hasattr(values, "chunks") else values
        return _build_enum(pl.Series(dictionary_array.indices), dictionary_array.dictionary.to_pylist())
    if hasattr(getattr(values, "dtype", None), "ordered"):
        return _convert_pandas_categorical(getattr(values, "array", values))
    if getattr(getattr(values, "dtype", None), "tz", None) is not None:
        return _convert_pandas_instants(getattr(values, "array", values))
    if nw.dependencies.is_into_series(values):
        column = nw.from_native(values, series_only=True)
        is_missing = column.is_null().to_numpy()
        # NumPy would turn integers with a missing value into floats, which cannot tell large identifiers apart.
        array = (column.fill_null(0) if column.dtype.is_integer() and is_missing.any() else column).to_numpy()
    else:
        array = convert_to_array(values)
        is_missing = np.ma.getmaskarray(values) if np.ma.is_masked(values) else np.zeros(array.shape, dtype=bool)
    if array.ndim == 2 and array.shape[1] == 1:
        array, is_missing = array[:, 0], is_missing[:, 0]
    if array.ndim != 1 or array.dtype.kind in "cV":
        raise InputError(f"{name} must hold one real number or label for each row.")
    if array.dtype.kind in "Mm":
        return pl.Series(array.astype(f"{array.dtype.kind}8[us]"))
    if array.dtype.kind in "biuf":
        return pl.Series(array).scatter(np.flatnonzero(is_missing), None)
    cells = array.tolist()
    for index in np.flatnonzero(is_missing):
        cells[index] = None
    return convert_cells_to_series(cells)


def convert_to_array(values: Any) -> Any:
    """Return `np.asarray(values)`, but as objects where NumPy would turn NaN into text or round large integers."""
    array = np.asarray(values)
    if not isinstance(values, list | tuple):
        return array
    is_lossy = array.dtype.kind == "U" or (array.dtype.kind == "f" and (np.abs(array) > 2**53).any())
    return np.array(values, dtype=object) if is_lossy else array


def convert_cells_to_series(cells: Sequence[Any]) -> pl.Series:
    """Return a column from Python objects: booleans or numbers if all are, and otherwise their canonical text."""
    cells = [None if is_missing_value(cell) else cell for cell in cells]
    cell_types = set(map(type, cells)) - {type(None)}

    def are_all(*expected_types: type) -> bool:
        return all(issubclass(cell_type, expected_types) for cell_type in cell_types)

    def build_series(convert: Any, dtype: Any) -> pl.Series:
        return pl.Series([None if cell is None else convert(cell) for cell in cells], dtype=dtype)

    if not cell_types:
        return pl.Series(cells, dtype=pl.Null)
    if cell_types == {str}:
        return pl.Series(cells, dtype=pl.String)
    if are_all(bool, np.bool_):
        return build_series(bool, pl.Boolean)
    if are_all(Integral, np.bool_) and all(abs(cell or 0) < MAX_EXACT_INTEGER for cell in cells):
        return build_series(int, pl.Int64)
    if cell_types == {np.float32}:
        return build_series(float, pl.Float32)
    if are_all(Real, Decimal, np.bool_) and not are_all(Integral):
        return build_series(float, pl.Float64)
    return build_series(format_level, pl.String)


def is_ordered_categorical(values: Any) -> bool:
    """Return whether `values` is an ordered categorical of pandas or pyarrow."""
    return any(getattr(getattr(values, name, None), "ordered", False) is True for name in ("dtype", "type"))


def _build_enum(codes: pl.Series, categories: Iterable[Any]) -> pl.Series:
    labels = list(map(format_level, categories))
    return pl.Series(labels, dtype=pl.Enum(list(dict.fromkeys(labels)))).gather(codes.cast(pl.Int64))


def _convert_pandas_categorical(categorical: Any) -> pl.Series:
    categories = categorical.categories
    # Iterating over the index itself would widen float32 categories.
    labels = _build_enum(
        pl.Series(categorical.codes).replace(-1, None),
        categories.to_numpy() if categories.dtype.kind == "f" else categories,
    )
    return labels if categorical.ordered else labels.cast(pl.String).cast(pl.Categorical)


def _convert_pandas_instants(instants: Any) -> pl.Series:
    """Return zone-aware times as the same instants. They are in UTC if polars has no zone of that name."""
    utc_times = pl.Series(instants.tz_convert(None).to_numpy().astype("datetime64[us]")).dt.replace_time_zone("UTC")
    with suppress(pl.exceptions.PolarsError):
        return utc_times.dt.convert_time_zone(str(instants.tz))
    return utc_times


def convert_pandas_periods(ordinals: pl.Series, extension_metadata: str | None) -> pl.Series:
    """Return Arrow's storage of a pandas period column as the text or times that pandas itself shows."""
    frequency, _, anchor = json.loads(extension_metadata or "{}").get("freq", "").partition("-")
    ordinal = pl.lit(ordinals)
    if frequency in ("Y", "A"):
        periods = (1970 + ordinal).cast(pl.String)
    elif frequency == "Q":
        periods = pl.format("{}Q{}", 1970 + ordinal // 4, ordinal % 4 + 1)
    elif frequency == "M":
        periods = convert_months_to_dates(12 * 1970 + ordinal).dt.to_string("%Y-%m")
    elif frequency == "W" and anchor in _WEEKDAYS:
        # Week 1 is the first that ends on or after Sunday, 4 January 1970, which is day 3 of the epoch.
        last_day = 7 * (ordinal - 1) + 3 + (_WEEKDAYS.index(anchor) + 1) % 7
        periods = pl.format("{}/{}", (last_day - 6).cast(pl.Date), last_day.cast(pl.Date))
    elif frequency in _SECONDS_PER_PERIOD:
        periods = pl.from_epoch(ordinal * _SECONDS_PER_PERIOD[frequency], "s")
    else:  # other frequencies keep their order and spacing
        periods = ordinal.cast(pl.Datetime)
    return pl.select(periods).to_series()
