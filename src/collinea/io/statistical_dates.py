"""Dates in Stata, SPSS and SAS files, which are numbers that only their display format marks as dates."""

import re
from collections.abc import Callable
from datetime import date

import polars as pl

from collinea.io.dates import convert_months_to_dates

_EPOCH_YEAR = 1960
"""Stata and SAS count from its first day."""
_SAS_EPOCH_DAYS = (date(_EPOCH_YEAR, 1, 1) - date(1970, 1, 1)).days
_SPSS_EPOCH_DAYS = (date(1582, 10, 14) - date(1970, 1, 1)).days
_SECONDS_PER_DAY = 86_400
_STATA_WEEKS_PER_YEAR = 52

type Converter = Callable[[pl.Expr], pl.Expr]


def _convert_to_microseconds(seconds: pl.Expr) -> pl.Expr:
    # Whole seconds are scaled as integers, since float64 cannot hold the microseconds since 1582.
    return seconds.floor().cast(pl.Int64) * 1_000_000 + ((seconds - seconds.floor()) * 1e6).round().cast(pl.Int64)


def _convert_to_datetime(seconds: pl.Expr, epoch_days: int) -> pl.Expr:
    return (_convert_to_microseconds(seconds) + epoch_days * _SECONDS_PER_DAY * 1_000_000).cast(pl.Datetime("us"))


def _convert_to_date(days: pl.Expr, epoch_days: int) -> pl.Expr:
    return (days.floor().cast(pl.Int64) + epoch_days).cast(pl.Date)


def _convert_to_duration(seconds: pl.Expr) -> pl.Expr:
    return _convert_to_microseconds(seconds).cast(pl.Duration("us"))


def _convert_to_time(seconds: pl.Expr) -> pl.Expr:
    return (_convert_to_microseconds(seconds % _SECONDS_PER_DAY) * 1000).cast(pl.Time)


def _convert_stata_months(month_counts: pl.Expr) -> pl.Expr:
    return convert_months_to_dates(12 * _EPOCH_YEAR + month_counts.cast(pl.Int64))


def _convert_stata_weeks(week_counts: pl.Expr) -> pl.Expr:
    weeks = week_counts.cast(pl.Int64)
    first_day_of_year = pl.date(_EPOCH_YEAR + weeks // _STATA_WEEKS_PER_YEAR, 1, 1)
    return first_day_of_year + pl.duration(weeks=weeks % _STATA_WEEKS_PER_YEAR)


_SAS_DAY_FORMATS = (
    "DATE|DAY|DOWNAME|JULDAY|JULIAN|MONNAME|MONTH|MONYY|QTRR?|WEEKDAT[EX]|WEEKDAY|WEEK[UVW]|WORDDAT[EX]|YEAR|YYMON"
    "|(DDMMYY|MMDDYY|YYMMDD|MMYY|YYMM|YYQR?|YYWEEK[UVW])[BCDNPS]?|NLDATE[A-Z]*|EURDF(DD|DE|DN|DWN|MN|MY|WDX|WKX)"
    "|(B|E|IS)8601DA|MINGUO|NENGO"
)
_SAS_TIMESTAMP_FORMATS = (
    "DATETIME|DATEAMPM|MDYAMPM|DT(DATE|MONYY|WKDATX|YEAR|YYQC)|NLDATM[A-Z]*|EURDFDT|(B|E|IS)8601(DN|DT|DX|DZ|LX)"
)
_WIDTH_PATTERN = r"\d*\.?\d*"
_CONVERTERS: dict[str, dict[str, Converter]] = {
    # A Stata format is %, an optional - for left alignment, the unit, and then any display details.
    "Stata": {
        r"%-?t[cC]H[HhMmSsAa:.]*": lambda milliseconds: _convert_to_time(milliseconds / 1000),
        r"%-?t[cC].*": lambda milliseconds: _convert_to_datetime(milliseconds / 1000, _SAS_EPOCH_DAYS),
        r"%-?t?d.*": lambda days: _convert_to_date(days, _SAS_EPOCH_DAYS),
        r"%-?tw.*": _convert_stata_weeks,
        r"%-?tm.*": _convert_stata_months,
        r"%-?tq.*": lambda quarters: _convert_stata_months(3 * quarters),
        r"%-?th.*": lambda half_years: _convert_stata_months(6 * half_years),
        # A business calendar is a separate file. Its days keep their order and spacing as durations.
        r"%-?tb.*": lambda days: _convert_to_duration(days * _SECONDS_PER_DAY),
    },
    "SPSS": {
        rf"([AEJS]?DATE|MOYR|QYR|WKYR){_WIDTH_PATTERN}": lambda seconds: _convert_to_date(
            seconds / _SECONDS_PER_DAY, _SPSS_EPOCH_DAYS
        ),
        rf"(DATETIME|YMDHMS){_WIDTH_PATTERN}": lambda seconds: _convert_to_datetime(seconds, _SPSS_EPOCH_DAYS),
        rf"TIME{_WIDTH_PATTERN}": _convert_to_time,
        rf"[DM]TIME{_WIDTH_PATTERN}": _convert_to_duration,
    },
    "SAS": {
        rf"({_SAS_TIMESTAMP_FORMATS}){_WIDTH_PATTERN}": lambda seconds: _convert_to_datetime(seconds, _SAS_EPOCH_DAYS),
        rf"({_SAS_DAY_FORMATS}){_WIDTH_PATTERN}": lambda days: _convert_to_date(days, _SAS_EPOCH_DAYS),
        rf"(TIME|HHMM|TOD|TIMEAMPM|NLTIME|(B|E|IS)8601T[MZ]){_WIDTH_PATTERN}": _convert_to_time,
    },
}


def convert_dates(numbers: pl.Series, program: str, display_format: str) -> pl.Series:
    """Return `numbers` as dates or times if `display_format` marks them so in `program`, and otherwise unchanged."""
    display_format = display_format if program == "Stata" else display_format.upper()
    for pattern, convert in _CONVERTERS[program].items():
        if re.fullmatch(pattern, display_format):
            seconds = numbers.cast(pl.Float64).fill_nan(None)
            if convert is _convert_to_time and not seconds.drop_nulls().is_between(0, _SECONDS_PER_DAY, "left").all():
                convert = _convert_to_duration  # an elapsed time, which is no time of day
            return pl.select(convert(pl.lit(seconds))).to_series()
    return numbers
