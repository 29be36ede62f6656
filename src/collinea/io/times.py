"""A column of times, as numbers in time order and as calendar dates."""

from typing import NamedTuple

import numpy as np
import polars as pl

from collinea.core.arrays import FloatArray
from collinea.errors import InputError
from collinea.io.columns import read_numbers
from collinea.io.dates import NUMERIC_DATE_FORMATS, PERIOD_PATTERN, ParsedDates, parse_dates, parse_numeric_dates
from collinea.io.labels import read_labels
from collinea.io.numbers import is_number
from collinea.io.table import Table

_MAX_TIMES_SORTED_BY_CHANCE = 4
_TWO_DIGIT_YEAR_DATE_PATTERN = r"^(?:\d\d?|\p{L}+)(?:[-/.]\w{1,3})?[-/.]\d\d$"


class Times(NamedTuple):
    values: FloatArray
    """Numbers in time order, and NaN where missing. For dates and timestamps, microseconds since the epoch."""
    dates: pl.Series | None = None
    """The local calendar date of each row, or None if the column holds plain numbers."""
    date_format: str | None = None
    """The format by which text or digits were read as dates."""
    is_numeric: bool = False
    """Whether `values` are the column's own numbers."""


def read_times(table: Table, name: str, date_format: str | None = None) -> Times:
    """Read the time column `name`. Where several formats fit its cells, `date_format` is preferred."""
    column = table.get_column(name)
    if column.dtype in (pl.Date, pl.Datetime):
        return Times(column.dt.epoch("us").cast(pl.Float64).to_numpy(), column.dt.date())
    if column.dtype.is_temporal():
        durations = column.dt.total_microseconds() if column.dtype == pl.Duration else column
        return Times(durations.cast(pl.Float64).to_numpy())
    text = None if column.dtype.is_numeric() else read_labels(table, name)
    if text is None or _is_mostly_numbers(text.drop_nulls()):
        return _read_numeric_times(read_numbers(table, name).values, date_format)
    distinct_text = text.drop_nulls().unique(maintain_order=True)
    date_format, parsed = _choose_date_format(table, name, text, distinct_text, date_format)
    values, dates = (text.replace_strict(distinct_text, parsed_column, default=None) for parsed_column in parsed)
    return Times(values.to_numpy(), dates, date_format)


def _is_mostly_numbers(text: pl.Series) -> bool:
    """Return whether half of `text` is numbers. A period is none, although 1990Q2 reads as 1990 with a unit."""
    return 2 * (is_number(text) & ~text.str.contains(PERIOD_PATTERN)).sum() >= len(text)


def _read_numeric_times(numbers: pl.Series, date_format: str | None) -> Times:
    """Numbers such as 20240131, 202401 and 20241 are also dates, if all of them fit one format or training did."""
    values, present = numbers.to_numpy(), numbers.fill_nan(None).drop_nulls()
    if date_format in NUMERIC_DATE_FORMATS and (dates := parse_numeric_dates(numbers, date_format)).count():
        return Times(values, dates, date_format, is_numeric=True)
    for candidate in NUMERIC_DATE_FORMATS if len(present) else ():
        fits_first_value = parse_numeric_dates(present.head(1), candidate).count()
        if fits_first_value and (dates := parse_numeric_dates(numbers, candidate)).count() == len(present):
            return Times(values, dates, candidate, is_numeric=True)
    return Times(values, is_numeric=True)


def _choose_date_format(
    table: Table, name: str, text: pl.Series, distinct_text: pl.Series, preferred_format: str | None
) -> tuple[str, ParsedDates]:
    """Return the format that fits all of `distinct_text`, with the result. Raise if none does, or if two disagree."""
    partial_fits = parse_dates(distinct_text)
    fits = {date_format: parsed for date_format, parsed in partial_fits.items() if not parsed.values.has_nulls()}
    if preferred_format in fits:
        return preferred_format, fits[preferred_format]
    if (
        len(distinct_text) > _MAX_TIMES_SORTED_BY_CHANCE
        and distinct_text.str.contains(_TWO_DIGIT_YEAR_DATE_PATTERN).all()
    ):
        # A two-digit year can seldom be told from a day, but rows in the order of one format decide it.
        fits = {date_format: parsed for date_format, parsed in fits.items() if parsed.values.is_sorted()} or fits
    if len({parsed.values.rank().to_numpy().tobytes() for parsed in fits.values()}) == 1:
        # 02/01/2020, 03/01/2020, ... have one order as days and as months, but are evenly spaced only as months.
        return min(fits.items(), key=lambda item: _measure_unevenness(item[1].values))
    if fits or not partial_fits:
        invalid_text = distinct_text[0]
    else:
        best_values = max((parsed.values for parsed in partial_fits.values()), key=pl.Series.count)
        invalid_text = distinct_text.filter(best_values.is_null())[0]
    cause = "could have the day or the month first, or the year" if fits else "is not a number or a date"
    cell = table.describe_cell(name, (text == invalid_text).arg_true()[0])
    raise InputError(f"The time column {name!r} has {cell}, which {cause}. Write dates as 2024-01-31.")


def _measure_unevenness(values: pl.Series) -> int:
    """Return the longest interval between consecutive `values`, in whole multiples of the median interval."""
    intervals = np.diff(np.unique(values.to_numpy()))
    return round(intervals.max() / np.median(intervals)) if len(intervals) else 1
