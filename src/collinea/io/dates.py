"""Recognition and parsing of dates, timestamps and periods in common formats."""

import re
from typing import NamedTuple

import numpy as np
import polars as pl

from collinea.errors import InputError
from collinea.scalars import TIMESTAMP_PATTERN

_MONTH_PATTERN = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_DATE_PATTERN = (
    r"(?i)^(?:\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}(?:[T ].*)?|\d{4}[- ]?[QMW]\d{1,2}|Q[1-4][- ]?\d{4}|\d{4}-(?:0\d|1[0-2])"
    rf"|\d{{1,2}}[- ][a-z]{{3,9}}\.?[- ]\d{{2,4}}|[a-z]{{3,9}}\.? \d{{1,2}},? \d{{4}}"
    rf"|{_MONTH_PATTERN}[- ](?:\d\d){{1,2}}"
    rf"|\d{{4}}[- ]{_MONTH_PATTERN}|\d{{4}}-\d\d-\d\d/\d{{4}}-\d\d-\d\d"
    r"|\d{1,2}:\d\d(?::\d\d)?)$"
)
PERIOD_PATTERN = r"(?i)^(?P<year>\d{4})[- ]?(?P<unit>[QMW-])(?P<number>\d{1,2})$"
_DATE_RANGE_PATTERN = r"^(\d{4}-\d\d-\d\d)/\d{4}-\d\d-\d\d$"
_UTC_OFFSET_PATTERN = r"(?:Z|[-+]\d\d(?::?\d\d)?)$"
NUMERIC_DATE_FORMATS = {"%Y%m%d": r"\d{4}", "%Y%m": r"\d\d", "%Y%q": "[1-4]", "%G%V": r"(?:0[1-9]|[1-4]\d|5[0-3])"}
"""Formats of days, months, quarters and weeks that are written as one number, with the digits that follow the year."""
_DAY_FORMATS = (
    "%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%m-%Y", "%m-%d-%Y", "%d %B %Y", "%d-%b-%Y",
    "%B %d, %Y", "%d/%m/%y", "%m/%d/%y", "%d.%m.%y", "%d-%b-%y", "%y/%m/%d", "%y.%m.%d",
)  # fmt: skip
_TIME_FORMATS = ("", " %H:%M:%S%.f", " %H:%M", " %I:%M:%S %p", " %I:%M %p", "T%H:%M:%S%.f", "T%H:%M:%S%.f%#z")
_FORMATS = [
    *(day + clock for day in _DAY_FORMATS for clock in _TIME_FORMATS),
    *("%Y-%m-%d %H:%M:%S%.f%#z", "%B %Y", "%B-%Y", "%Y %B", "%b-%y"),
]
_MIN_NUMERIC_DATE, _MAX_NUMERIC_DATE = 19000101, 20991231
_SERIAL_DAY_RANGE = (10_959, 73_050)
"""Spreadsheet serial day numbers for the years 1930 to 2099."""
_DATE_COLUMN_NAME_PATTERN = re.compile(
    r"(?i:(?<![a-z])(?<!to.)(?:date|datum|fecha)(?![a-z]))|(?<![Tt]o)(?<![Tt]o.)Date(?![a-z])"
)
_TWO_DIGIT_YEAR_PIVOT = 1930
"""The spreadsheet convention: 30 is 1930 and 29 is 2029."""


def are_dates(text: pl.Series, name: str) -> bool:
    """Return whether most of `text` looks like dates, or all of it is numeric dates. `name` is the column's name."""
    return 2 * text.str.contains(_DATE_PATTERN).sum() > len(text) or are_numeric_dates(
        text.cast(pl.Float64, strict=False), name
    )


def are_numeric_dates(column: pl.Series, name: str) -> bool:
    """Return whether all values are dates such as 20240131 or, if `name` suggests a date, spreadsheet serial days."""
    if (
        _DATE_COLUMN_NAME_PATTERN.search(name)
        and len(days := column.cast(pl.Float64).fill_nan(None).drop_nulls())
        and (days.is_between(*_SERIAL_DAY_RANGE) & (days % 1 == 0)).all()
    ):
        return True
    if column[0] is not None and (column[0] < _MIN_NUMERIC_DATE or column[0] > _MAX_NUMERIC_DATE):
        return False
    days = column.cast(pl.Float64).fill_nan(None).drop_nulls()
    if days.is_empty() or not (days.is_between(_MIN_NUMERIC_DATE, _MAX_NUMERIC_DATE) & (days % 1 == 0)).all():
        return False
    return not days.unique().cast(pl.Int64).cast(pl.String).str.to_date("%Y%m%d", strict=False).has_nulls()


class ParsedDates(NamedTuple):
    """The result of parsing by one format. Both fields are null where a cell does not match the format."""

    values: pl.Series
    """Numbers in time order."""
    dates: pl.Series
    """Local calendar dates. A period has that of its first day."""


def parse_dates(text: pl.Series) -> dict[str, ParsedDates]:
    """Parse `text` by each format that fits some of its cells."""
    if text.str.contains(TIMESTAMP_PATTERN).any():  # the canonical label of midnight is the date alone
        text = text.str.replace(r"^\d{4}-\d\d-\d\d$", "$0 00:00:00")
    results = {"period": _parse_periods(text)}
    for date_format in _FORMATS:
        if text.head(5).str.to_datetime(date_format, strict=False).count():
            results[date_format] = _parse_timestamps(text, date_format)
    if (
        text.head(5).str.contains(rf"(?i)^{_MONTH_PATTERN}-\d\d$").any()
    ):  # Jan-15 can also be a day; 2000 is a leap year
        days = ("2000-" + text).str.to_date("%Y-%b-%d", strict=False)
        if not days.has_nulls() and np.ptp(days.dt.day().to_numpy()) >= 14:  # the range expected of days of the month
            results["%b-%d"] = ParsedDates(days.dt.epoch("us").cast(pl.Float64), days)
    if text.head(5).str.contains(_DATE_RANGE_PATTERN).any():  # pandas writes a week as its first and last day
        results["range"] = _parse_timestamps(text.str.extract(_DATE_RANGE_PATTERN), "%Y-%m-%d")
    return {date_format: parsed for date_format, parsed in results.items() if parsed.values.count()}


def _parse_timestamps(text: pl.Series, date_format: str) -> ParsedDates:
    timestamps = local_times = text.str.to_datetime(date_format, strict=False)
    if "%y" in date_format:
        timestamps = local_times = _resolve_centuries(timestamps)
    elif date_format.endswith("%#z"):
        local_times = text.str.replace(_UTC_OFFSET_PATTERN, "").str.to_datetime(
            date_format.removesuffix("%#z"), strict=False
        )
    is_invalid = (timestamps.dt.year() < 1000).fill_null(True)
    return ParsedDates(timestamps.dt.epoch("us").cast(pl.Float64).set(is_invalid, None), local_times.dt.date())


def _parse_periods(text: pl.Series) -> ParsedDates:
    """Parse quarters, months and weeks, such as 2024Q1, Q1 2024, 2024-01, 2024M01 and 2024W05."""
    fields = (
        text.str.replace(r"(?i)^(Q[1-4])[- ]?(\d{4})$", "${2}${1}").str.extract_groups(PERIOD_PATTERN).struct.unnest()
    )
    year, number = pl.col("year").cast(pl.Int64), pl.col("number").cast(pl.Int64)
    unit = pl.col("unit").str.to_uppercase()
    is_week = (unit == "W") | ((unit == "-") & (number.max() > 12))
    month_offset = pl.when(unit == "Q").then(3 * (number - 1)).otherwise(number - 1)
    # ISO week 1 is the week that contains 4 January.
    week_start = pl.date(year, 1, 4).dt.truncate("1w") + pl.duration(weeks=number - 1)
    first_day = pl.when(is_week).then(week_start).otherwise(convert_months_to_dates(12 * year + month_offset))
    return ParsedDates(*fields.select(values=(100 * year + number).cast(pl.Float64), dates=first_day))


def convert_months_to_dates(month_counts: pl.Expr) -> pl.Expr:
    """Return the first day of each month, where `month_counts` is 12 × year + month − 1."""
    return pl.date(month_counts // 12, month_counts % 12 + 1, 1)


def parse_numeric_dates(numbers: pl.Series, date_format: str) -> pl.Series:
    """Read `numbers` by one of `NUMERIC_DATE_FORMATS`. The result is null where a number does not fit."""
    whole_numbers = numbers.fill_nan(None).cast(pl.Int64, strict=False)
    digits = whole_numbers.set((whole_numbers != numbers).fill_null(False), None).cast(pl.String)
    digits = digits.str.extract(rf"^((?:1[89]|2[01])\d\d{NUMERIC_DATE_FORMATS[date_format]})$")
    if unit := {"%Y%q": "Q", "%G%V": "W"}.get(date_format):
        return _parse_periods(digits.str.replace(r"^\d{4}", "${0}" + unit)).dates
    return (digits if date_format == "%Y%m%d" else digits + "01").str.to_date("%Y%m%d", strict=False)


def _resolve_centuries(timestamps: pl.Series) -> pl.Series:
    """Move two-digit years into the 100 years from `_TWO_DIGIT_YEAR_PIVOT`. Raise if the century is ambiguous."""
    years = _TWO_DIGIT_YEAR_PIVOT + (timestamps.dt.year() - _TWO_DIGIT_YEAR_PIVOT) % 100
    distinct_years = years.drop_nulls().unique().sort()
    # The series starts after its longest gap. If the pivot year is not in that gap, it splits the series.
    if not timestamps.has_nulls() and (distinct_years.diff() > 100 - distinct_years[-1] + distinct_years[0]).any():
        raise InputError("The times have two-digit years, whose century is unclear. Write dates as 2024-01-31.")
    return timestamps.dt.replace(year=years)
