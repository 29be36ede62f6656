"""Canonical text for a single cell value. Equal values have equal text, whatever their type or source."""

import math
import re
import struct
from datetime import date, datetime
from decimal import Decimal
from numbers import Integral, Real

TIMESTAMP_PATTERN = r"^\d{4}-\d\d-\d\d[T ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?(?:Z|[-+]\d\d(?::?\d\d)?)?$"
"""An ISO 8601 date and time, with an optional UTC offset. Valid in both `re` and polars."""
MAX_EXACT_INTEGER = 2**63
"""Whole numbers of smaller magnitude are written with all of their digits."""

_MISSING_VALUE_TEXTS = frozenset({"None", "nan", "NaN", "<NA>", "NaT"})
_FLOAT32_MAX = 3.4028235e38
_NANOSECONDS = re.compile(r"\.\d{6}0*[1-9]")


def is_missing_value(value: object) -> bool:
    """Return whether `value` is None, NaN, or the missing-value singleton of NumPy or pandas."""
    return not isinstance(value, str) and str(value) in _MISSING_VALUE_TEXTS


def format_level(value: object) -> str:
    """Return the text that identifies `value` as a level: 2024 and 2024.0 give "2024", and -0.0 gives "0"."""
    if isinstance(value, str):
        return value
    if isinstance(value, Integral):
        return str(value)
    if isinstance(value, Real | Decimal):
        return _format_number(value)
    if isinstance(value, datetime):
        return _format_datetime(value)
    if isinstance(value, date):
        return value.isoformat()
    return normalize_timestamp(str(value))


def _format_number(value: Real | Decimal) -> str:
    approximation = float(value)
    if not math.isfinite(approximation):
        return str(approximation)
    if abs(approximation) < MAX_EXACT_INTEGER and value == (whole_part := int(value)):  # type: ignore[arg-type]
        return str(whole_part)
    # `str` gives the shortest digits that identify the value in its own precision: 0.2 for a float32 too.
    digits = str(approximation) if "/" in str(value) else str(value)
    return str(Decimal(digits).normalize()).lower()


def _format_datetime(value: datetime) -> str:
    text = value.isoformat(sep=" ")
    return text.removesuffix(" 00:00:00")


def parse_timestamp(text: str) -> datetime | None:
    """Return the datetime that ISO 8601 `text` denotes, or None if it denotes none to the microsecond."""
    is_iso_format = re.match(TIMESTAMP_PATTERN, text) or re.fullmatch(r"\d{4}-\d\d-\d\d", text)
    if not is_iso_format or _NANOSECONDS.search(text):
        return None
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        return None


def normalize_timestamp(text: str) -> str:
    """Return an ISO 8601 timestamp in the form of `format_level`, and any other `text` unchanged."""
    if timestamp := parse_timestamp(text):
        return _format_datetime(timestamp)
    return text.replace("T", " ") if re.match(TIMESTAMP_PATTERN, text) else text


def round_to_float32(value: float) -> float:
    """Return the float32 nearest to `value`, or `value` itself if it is outside the range of float32."""
    return struct.unpack("f", struct.pack("f", value))[0] if abs(value) <= _FLOAT32_MAX else value


def format_exact_number(value: float) -> str:
    """Return the shortest text that `float` parses back to exactly `value`."""
    return repr(float(value)).removesuffix(".0")
