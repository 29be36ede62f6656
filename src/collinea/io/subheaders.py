"""Header rows between the column names and the data: units, question texts and numeric axis values."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from collinea.core.arrays import BoolArray, FloatArray
from collinea.errors import InputError
from collinea.io.numbers import MISSING_NUMBER_PATTERN, detect_decimal_marks, parse_numbers
from collinea.io.read_options import ReadOptions
from collinea.limits import MAX_ABS_VALUE

MAX_SUBHEADER_ROWS = 3

_IMPORT_ID = re.compile(r"""\{\s*["']ImportId["']\s*:""")
_AXIS_LABEL = re.compile(
    r"[(\[]?(?:nm|[uµμ]m|cm\^?[-−⁻][1¹]|1/cm|m/z|[kMG]?Hz|k?eV|ppm"
    r"|(?i:units?|scale|multiplier|(?:wave ?(?:length|number)|raman shift)s?(?:[ _(\[].*)?))[)\]]?:?"
)
_MAX_PROFILED_COLUMNS = 200
_MIN_AXIS_LENGTH = 3
_MIN_REFERENCE_ROWS = 4
_OUTLIER_RANGE_MULTIPLE = 10
_OUTLIER_MAGNITUDE_RATIO = 100
_MIN_OUTLIER_COLUMN_FRACTION = 2 / 3
_STEP_TOLERANCE = 0.1
"""Relative change between consecutive steps of a regular axis. It admits rounding and reciprocal scales."""

Cells = Sequence[str]


class Subheader(NamedTuple):
    description: str
    is_certain: bool = True
    """False for a row that may be a sample, and is therefore kept and reported."""


def find_import_id_row(rows: Sequence[Cells]) -> int | None:
    """Return the index of the `{"ImportId": ...}` row that ends the header of a Qualtrics export."""
    matches = (index for index, row in enumerate(rows[:MAX_SUBHEADER_ROWS]) if any(map(_IMPORT_ID.match, row)))
    return next(matches, None)


def is_word(cell: str, read_options: ReadOptions) -> bool:
    """Return whether a non-numeric `cell` is text, as opposed to a spelling of a missing value."""
    return not re.match(MISSING_NUMBER_PATTERN, cell) and cell not in (
        read_options.na_values.all_codes if read_options.na_values else ()
    )


def is_text_subheader(rows: Sequence[Cells], numeric_cells: set[str], read_options: ReadOptions) -> bool:
    """Return whether `rows[0]` has text, and no number, above the numeric columns."""
    if not any(cell not in numeric_cells and is_word(cell, read_options) for cell in rows[0]):
        return False
    cells = [
        column[0] for column in _transpose_rows(rows) if _is_numeric_column(column[1:], numeric_cells, read_options)
    ]
    return len(cells) > 1 and numeric_cells.isdisjoint(cells) and any(is_word(cell, read_options) for cell in cells)


def detect_numeric_subheader(
    rows: Sequence[Cells], numeric_cells: set[str], read_options: ReadOptions
) -> Subheader | None:
    """Test whether `rows[0]` holds axis values or scale factors. Skipping it takes two independent signs."""
    columns = _transpose_rows([row[:_MAX_PROFILED_COLUMNS] for row in rows])
    numeric_columns: list[Cells] = []
    label_columns: list[Cells] = []
    for column in columns:
        is_numeric = column[0] in numeric_cells and _is_numeric_column(column[1:], numeric_cells, read_options)
        (numeric_columns if is_numeric else label_columns).append(column)
    if len(numeric_columns) < _MIN_AXIS_LENGTH:
        return None
    has_axis_label = any(_AXIS_LABEL.fullmatch(column[0]) and column[0] not in column[1:] for column in label_columns)
    if not has_axis_label and any(_has_sample_label(column, read_options) for column in label_columns):
        return None
    has_atypical_label = has_axis_label or any(_has_atypical_label(column) for column in label_columns)

    values = _parse_columns(numeric_columns, numeric_cells, read_options)
    values = values[:, np.isfinite(values[0]) & np.isfinite(values[1:]).any(axis=0)]
    if values.shape[1] < _MIN_AXIS_LENGTH:
        return None
    is_outlier = _flag_outlier_columns(values)
    is_outlier_row = is_outlier.sum() >= max(_MIN_AXIS_LENGTH, _MIN_OUTLIER_COLUMN_FRACTION * len(is_outlier))
    if is_outlier_row:
        is_header = has_axis_label or _is_axis(values[:, is_outlier])
        if has_atypical_label and not is_header and not read_options.should_keep_rows:
            # A word such as "control" or "gain" could name an unusual sample or a row of scale factors.
            _reject_labelled_outlier(label_columns)
            is_header = True
    elif has_axis_label:
        is_header = bool(_is_monotonic(values)[0]) or any(map(_has_atypical_label, label_columns))
    else:
        is_header = _is_column_numbering(values, has_atypical_label)
    # In prediction, whether a row is kept must not depend on the other rows, so only its own label can exclude it.
    if is_header and (has_axis_label or not read_options.should_keep_rows):
        return Subheader("holds axis values or units and is not a sample")
    description = f"is far outside the range of the next rows in {is_outlier.sum():,} of {len(is_outlier):,} columns"
    return Subheader(description, is_certain=False) if is_outlier_row else None


def _reject_labelled_outlier(label_columns: Sequence[Cells]) -> None:
    for column in label_columns:
        if column[0] and _has_atypical_label(column):
            raise InputError(
                f"The row {column[0]!r} below the header is far outside the range of the next rows, and is labelled "
                "unlike them. If it holds units or scale factors, delete it. If it is a sample, move it further down."
            )


def _transpose_rows(rows: Sequence[Cells]) -> list[Cells]:
    width = len(rows[0])
    return list(zip(*([*row[:width], *[""] * (width - len(row))] for row in rows)))


def _is_numeric_column(cells: Cells, numeric_cells: set[str], read_options: ReadOptions) -> bool:
    """Return whether `cells` are numbers or missing, apart from leading text that may be further header rows."""
    first_number = next((index for index, cell in enumerate(cells) if cell in numeric_cells), None)
    if first_number is None:
        return False
    checked_cells = cells[min(first_number, MAX_SUBHEADER_ROWS - 1) :]
    is_text = [cell not in numeric_cells and is_word(cell, read_options) for cell in checked_cells]
    return not any(is_text[:5]) and 2 * sum(is_text) < len(is_text)


def _mask_digits(label: str) -> str:
    return re.sub(r"\d+", "0", label)


def _has_sample_label(column: Cells, read_options: ReadOptions) -> bool:
    """Return whether the first label is one of the later levels, or follows their pattern, as `s1` does `s2`."""
    return is_word(column[0], read_options) and _mask_digits(column[0]) in map(_mask_digits, column[1:])


def _has_atypical_label(column: Cells) -> bool:
    """Return whether the first cell alone is empty, or alone breaks a pattern that all later cells share."""
    first, *others = column
    if len(others) < 2 or not all(others):
        return False
    patterns = set(map(_mask_digits, others))
    return not first or (len(patterns) == 1 and _mask_digits(first) not in patterns)


def _parse_columns(columns: Sequence[Cells], numeric_cells: set[str], read_options: ReadOptions) -> FloatArray:
    """Return a matrix of rows by columns, with NaN for a cell that is missing or not a number."""
    missing_codes = read_options.na_values.all_codes if read_options.na_values else ()
    cells = [
        cell if cell in numeric_cells and cell not in missing_codes else "nan" for column in columns for cell in column
    ]
    try:
        values = np.array(cells, dtype=np.float64)
    except ValueError:
        text = pl.Series(cells)
        decimal_mark = read_options.decimal or ("," if detect_decimal_marks(text)[0] == {","} else ".")
        other_mark = "." if decimal_mark == "," else ","  # columns can differ in their mark
        values = (
            parse_numbers(text, decimal_mark)["value"].fill_null(parse_numbers(text, other_mark)["value"]).to_numpy()
        )
    return np.where(np.abs(values) < MAX_ABS_VALUE, values, np.nan).reshape(len(columns), -1).T


def _flag_outlier_columns(values: FloatArray) -> BoolArray:
    """Flag the columns whose first value is of another scale than the rest. Zero is an ordinary value on any scale."""
    first, others = values[0], values[1:]
    low, high = np.nanmin(others, axis=0), np.nanmax(others, axis=0)
    distance = np.maximum(low - first, first - high)
    is_distant = (distance > _OUTLIER_RANGE_MULTIPLE * (high - low)) & (len(others) >= _MIN_REFERENCE_ROWS)
    is_larger = np.abs(first) > _OUTLIER_MAGNITUDE_RATIO * np.nanmax(np.abs(others), axis=0)
    is_smaller = _OUTLIER_MAGNITUDE_RATIO * np.abs(first) < np.nanmin(np.abs(others), axis=0)
    return (is_distant | is_larger | is_smaller) & (high > low if len(others) > 1 else True) & (first != 0)


def _is_monotonic(values: FloatArray) -> BoolArray:
    """Flag the rows that strictly increase or strictly decrease."""
    steps = np.diff(values)
    return (steps > 0).all(axis=1) | (steps < 0).all(axis=1)


def _is_regular(values: FloatArray) -> BoolArray:
    """Flag the monotonic rows whose step is nearly constant."""
    steps = np.diff(values)
    return _is_monotonic(values) & (np.abs(np.diff(steps)) <= _STEP_TOLERANCE * np.abs(steps[:, 1:])).all(axis=1)


def _is_axis(values: FloatArray) -> bool:
    """Return whether the first row is regular, or monotonic over too many columns for chance and unlike the others."""
    is_monotonic = _is_monotonic(values)
    is_ordered = values.shape[1] >= 5 and is_monotonic[0] and is_monotonic[1:].mean() < 0.5
    return bool(_is_regular(values[:1])[0] or is_ordered)


def _is_column_numbering(values: FloatArray, has_atypical_label: bool) -> bool:
    """Return whether the first row alone is regular, as 1, 2, 3, 4 is, and also differs in label, range or type."""
    is_regular = _is_regular(values)
    if values.shape[1] <= _MIN_AXIS_LENGTH or len(values) <= _MIN_REFERENCE_ROWS:
        return False
    if not is_regular[0] or is_regular[1:].any():
        return False
    first, others = values[0], values[1:]
    low, high = np.nanmin(others, axis=0), np.nanmax(others, axis=0)
    is_out_of_range = np.maximum(low - first, first - high) > high - low
    is_only_integer = (first % 1 == 0) & ((others % 1 > 0).mean(axis=0) > 0.5)
    return has_atypical_label or bool((is_out_of_range | is_only_integer).mean() >= _MIN_OUTLIER_COLUMN_FRACTION)
