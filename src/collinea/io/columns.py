"""Inference of a column's kind (numeric, factor or unusable), and parsing of its values as numbers."""

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import Literal, NamedTuple

import polars as pl

from collinea.errors import InputError
from collinea.io.dates import are_dates, are_numeric_dates
from collinea.io.labels import convert_to_labels, is_labelled
from collinea.io.missing_codes import count_matches, mask_matches, match_missing_codes
from collinea.io.numbers import MISSING_NUMBER_PATTERN, detect_decimal_marks, is_number, parse_numbers
from collinea.io.read_options import ASSUMED_DECIMAL_POINT
from collinea.io.table import Table

ColumnKind = Literal[
    "number", "factor", "no values", "dates", "durations", "the index", "identifiers or free text",
    "values of no usable type",
]  # fmt: skip

_INFERENCE_SAMPLE_SIZE = 20_000
_MAX_SMALL_FACTOR_LEVELS = 20
"""Text with at most this many distinct values can be a factor even if most values occur only once."""
_GRADE_PATTERN = r"^(?:(?:\d|1[0-3])[\p{L}--[ghlmst]]|\d+(?:st|nd|rd|th))$"
"""A school grade followed by a letter that is not a common unit symbol, as in 1A; or an ordinal."""
_OPEN_INTERVAL_PATTERN = r"^[<>≤≥]=? ?\d+$|^\d+\+$"
_EXPONENT_LIKE_CODE_PATTERN = r"^\d+E\d+$"
_MAX_INTERVAL_CLASSES = 10
"""With more distinct values than this, a cell such as <5 is a censored measurement and not a category."""


def infer_column_kind(table: Table, name: str) -> ColumnKind:
    """Classify column `name` by its dtype and, for text, by a sample of its cells."""
    column = table.get_column(name)
    dtype = column.dtype
    if name in table.index_columns:
        return "the index"
    if not column.count() or (dtype.is_float() and math.isnan(column[0] or math.nan) and column.is_nan().all()):
        return "no values"
    if is_labelled(table, name):
        return "factor"
    if dtype.is_numeric():
        return "dates" if table.origin != "array" and are_numeric_dates(column, name) else "number"
    if dtype.is_temporal():
        return "durations" if dtype == pl.Duration else "dates"
    if dtype in (pl.Boolean, pl.Categorical, pl.Enum):
        return "factor"
    if dtype != pl.String:
        return "values of no usable type"
    non_null = column.drop_nulls()
    sample = non_null.gather_every(max(1, len(non_null) // _INFERENCE_SAMPLE_SIZE))
    text = _mask_missing_text(table, name, sample).drop_nulls()
    labels = convert_to_labels(table, name, sample).drop_nulls()
    distinct_count = labels.n_unique()
    if text.is_empty():
        return "factor" if distinct_count > 1 else "no values"
    if are_dates(text, name):
        return "dates"
    # A mostly numeric column is numeric, so that a non-numeric cell raises an error and does not make it a factor.
    is_numeric = is_number(text, any_unit=distinct_count > _MAX_SMALL_FACTOR_LEVELS or distinct_count == len(labels))
    if not are_category_codes(text) and (
        2 * is_numeric.sum() > len(text)
        or 2 * text.filter(is_numeric).n_unique() > max(distinct_count, _MAX_SMALL_FACTOR_LEVELS)
    ):
        return "number"
    if distinct_count == len(labels) > 2 or distinct_count > max(_MAX_SMALL_FACTOR_LEVELS, len(labels) / 2):
        return "identifiers or free text"
    return "factor"


def are_category_codes(text: pl.Series) -> bool:
    """Return whether `text` holds categories that resemble numbers: codes (2E1), grades (1A) or classes (3+)."""
    if text.str.contains(_OPEN_INTERVAL_PATTERN).sum() > 1:
        return text.n_unique() <= _MAX_INTERVAL_CLASSES
    are_levels = text.str.contains(_GRADE_PATTERN).all() or text.str.contains(_EXPONENT_LIKE_CODE_PATTERN).all()
    return are_levels and text.n_unique() <= min(_MAX_SMALL_FACTOR_LEVELS, len(text) - 1)


class NumericColumn(NamedTuple):
    values: pl.Series
    """Float64, and null or NaN where missing."""
    unit: str | None = None
    parsing_note: str = ""
    """A ledger phrase on the conventions that parsing applied, such as "a decimal comma"."""
    decimal_mark: str = "."
    """The decimal mark, or `ASSUMED_DECIMAL_POINT`."""
    missing_code_counts: Mapping[str, int] = MappingProxyType({})
    """The number of cells that each entry of `na_values` matched."""


def read_numbers(table: Table, name: str) -> NumericColumn:
    """Parse column `name` as numbers, with missing codes masked. Raise `InputError` on a non-numeric cell."""
    column = table.get_column(name)
    dtype = column.dtype
    if dtype.is_numeric() or dtype in (pl.Boolean, pl.Null):
        numbers = NumericColumn(column if dtype == pl.Float64 else column.cast(pl.Float64))
    elif dtype in (pl.String, pl.Categorical, pl.Enum):
        numbers = _parse_text_column(table, name, _mask_missing_text(table, name, column.cast(pl.String)))
    else:
        raise InputError(f"Column {name!r} should hold numbers, but its type is {dtype}.")
    if not (codes := table.get_missing_codes(name)[0]):
        return numbers
    is_text = dtype in (pl.String, pl.Categorical, pl.Enum)
    texts = [column.cast(pl.String).str.strip_chars()] if is_text else []
    matches = match_missing_codes(codes, column if dtype == pl.Float32 else numbers.values, texts)
    return numbers._replace(values=mask_matches(numbers.values, matches), missing_code_counts=count_matches(matches))


def _mask_missing_text(table: Table, name: str, text: pl.Series) -> pl.Series:
    """Return `text` stripped of whitespace, with null where a cell denotes a missing number."""
    text, (codes, uses_default_spellings) = text.str.strip_chars(), table.get_missing_codes(name)
    is_missing = text.is_in(["", *codes]) | (uses_default_spellings and text.str.contains(MISSING_NUMBER_PATTERN))
    return text.set(is_missing.fill_null(False), None)


def _parse_text_column(table: Table, name: str, text: pl.Series) -> NumericColumn:
    decimal_mark = table.read_options.decimal or _infer_decimal_mark(table, name, text)
    values, units, has_separators = parse_numbers(text, decimal_mark.replace(ASSUMED_DECIMAL_POINT, "."))
    distinct_units = units.filter(values.is_not_null()).drop_nulls().unique(maintain_order=True).to_list()
    is_invalid = text.is_not_null() & (~is_number(text) | values.is_null() if distinct_units else values.is_null())
    if is_invalid.any():
        raise InputError(
            f"Column {name!r} should hold numbers, but has {table.describe_cell(name, is_invalid.arg_true()[0])}"
            f"{f' and {is_invalid.sum() - 1:,} more such cells' if is_invalid.sum() > 1 else ''}. "
            "Correct or empty the cell, or "
            "name it in na_values (--na-values). When fitting, the column can also be made a factor (--categorical) "
            "or left out (--exclude)."
        )
    if len(distinct_units) > 1:
        raise InputError(
            f"Column {name!r} mixes the units {distinct_units[0]!r} and {distinct_units[1]!r}. Convert it to one."
        )
    if distinct_units == ["%"] and len(unsigned_indices := ((values != 0) & units.is_null()).arg_true()):
        raise InputError(
            f"Column {name!r} holds percentages, but {table.describe_cell(name, unsigned_indices[0])} "
            "has no sign. Add one."
        )
    notes = ["a decimal comma"] if decimal_mark == "," and text.str.contains(",", literal=True).any() else []
    if has_separators.any():
        notes.append("thousands separators")
    notes += ["percent signs (12% is 0.12)" if unit == "%" else f"the unit {unit!r} removed" for unit in distinct_units]
    return NumericColumn(values, next(iter(distinct_units), None), " and ".join(notes), decimal_mark)


def _infer_decimal_mark(table: Table, name: str, text: pl.Series) -> str:
    """Infer the decimal mark from column `name` or, if that is ambiguous, from the table's other columns.

    Without evidence, return `ASSUMED_DECIMAL_POINT` where a point is the default, and otherwise raise `InputError`.
    """
    detected_marks, ambiguous_index = detect_decimal_marks(text.head(200))
    if not detected_marks:
        detected_marks, ambiguous_index = detect_decimal_marks(text)
    if detected_marks or ambiguous_index is None:
        return "," if detected_marks == {","} else "."
    for column in table.frame.head(1000):
        if (
            column.dtype == pl.String
            and is_number(column).sum() == (~column.str.contains(MISSING_NUMBER_PATTERN)).sum()
        ):
            detected_marks |= detect_decimal_marks(column)[0]
        elif column.dtype == pl.Float64 and table.origin == "text":
            detected_marks.add(".")
    if len(detected_marks) == 1:
        return detected_marks.pop()
    if not detected_marks and table.is_decimal_point_default and not text.str.contains(",", literal=True).any():
        return ASSUMED_DECIMAL_POINT
    raise InputError(
        f"Column {name!r} has {table.describe_cell(name, ambiguous_index)}, which could hold a decimal mark or a "
        "thousands separator. Say which mark is the decimal one: --decimal . or --decimal , (decimal= in Python)."
    )
