"""A column's values as the labels of levels, for factors, groups and absorbed effects."""

import hashlib

import polars as pl

from collinea.core.arrays import BoolArray, IntArray
from collinea.errors import InputError
from collinea.io.missing_codes import count_matches, mask_matches, match_missing_codes
from collinea.io.read_options import MISSING_SPELLINGS
from collinea.io.table import Table
from collinea.scalars import MAX_EXACT_INTEGER, TIMESTAMP_PATTERN, format_level, normalize_timestamp

_PLAIN_TEXT_PATTERN = r"^[A-Za-z](?:[ -~]*[!-~])?$"
"""ASCII text that starts with a letter and has no padding, so that normalising would not change it."""
_MIN_LABELLED_FRACTION = 2 / 3
"""Of a column's distinct values. With fewer, the labels only anchor a numeric scale, as 1 = none and 7 = full do."""


def read_labels(table: Table, name: str) -> pl.Series:
    """Return the label of each cell in column `name`, or null where the cell is missing.

    Equal values get equal labels, whether they come from a frame or from a file.
    """
    return convert_to_labels(table, name, table.get_column(name))


def convert_to_labels(table: Table, name: str, values: pl.Series) -> pl.Series:
    """Return the labels of `values`, which are some or all of the cells of column `name`."""
    require_label_dtype(name, values)
    level_names = table.level_names.get(table.resolve_name(name))
    if values.dtype.is_integer() and not level_names and not table.get_missing_codes(name)[0]:
        return values.cast(pl.String)
    values = _normalize_dtype(values)
    distinct_values = values.drop_nulls().unique()
    labels = _format_labels(distinct_values)
    labels = mask_matches(labels, _match_coded_values(table, name, distinct_values, labels))
    uses_default_spellings = table.get_missing_codes(name)[1] and not table.is_typed
    is_missing = labels.str.to_lowercase().is_in(["", *MISSING_SPELLINGS]) if uses_default_spellings else labels == ""
    labels = labels.set(is_missing.fill_null(False), None)
    if level_names:
        labels = labels.replace(level_names)
    if values.dtype == pl.String and labels.equals(distinct_values):
        return values
    return values.replace_strict(distinct_values, labels, default=None, return_dtype=pl.String)


def require_label_dtype(name: str, values: pl.Series) -> None:
    if values.dtype.is_nested() or values.dtype in (pl.Object, pl.Binary, pl.Duration):
        raise InputError(f"Column {name!r} cannot be used as labels: its type is {values.dtype}.")


def count_coded_labels(table: Table, name: str) -> dict[str, int]:
    """Return the number of cells in the label column `name` that each entry of `na_values` matches."""
    column = table.get_column(name)
    if not table.get_missing_codes(name)[0] or column.dtype == pl.Duration:
        return {}
    distinct_values, row_counts = _normalize_dtype(column).drop_nulls().value_counts().get_columns()
    matches = _match_coded_values(table, name, distinct_values, _format_labels(distinct_values))
    return count_matches(matches, row_counts)


def _normalize_dtype(values: pl.Series) -> pl.Series:
    """Return `values` with null in place of NaN, and with categorical types as plain text."""
    if values.dtype.is_float():
        return values.fill_nan(None)
    return values.cast(pl.String) if values.dtype in (pl.Categorical, pl.Enum, pl.Null) else values


def _format_labels(values: pl.Series) -> pl.Series:
    """Return the canonical text of non-null `values`. It is `format_level`, vectorised for the common types."""
    if values.dtype.is_float():
        if not ((values == values.floor()) & (values.abs() < float(MAX_EXACT_INTEGER))).all():
            return pl.Series(list(map(format_level, values.to_numpy())), dtype=pl.String)
        values = values.cast(pl.Int64)
    if values.dtype.is_integer():
        return values.cast(pl.String)
    if values.dtype.is_decimal():
        return pl.Series(list(map(format_level, values)), dtype=pl.String)
    labels = values.cast(pl.String)
    needs_normalizing = ~labels.str.contains(_PLAIN_TEXT_PATTERN) | labels.str.contains("^(?i:true|false)$")
    indices = needs_normalizing.arg_true()
    return labels.clone().scatter(indices, _normalize_text(labels.gather(indices))) if len(indices) else labels


def _normalize_text(values: pl.Series) -> pl.Series:
    """Return text without padding, and with one spelling for booleans, whole numbers and timestamps."""
    text = pl.first().str.normalize("NFC").str.replace_all("\0", "").str.strip_chars()
    text = text.str.replace(r"^(-?\d+)\.0+$", "$1").str.replace(r"^-0$", "0")
    text = pl.when(text.str.to_lowercase().is_in(["true", "false"])).then(text.str.to_titlecase()).otherwise(text)
    labels = values.to_frame().select(text).to_series()
    if len(timestamp_indices := labels.str.contains(TIMESTAMP_PATTERN).arg_true()):
        labels = labels.scatter(timestamp_indices, list(map(normalize_timestamp, labels.gather(timestamp_indices))))
    return labels


def _match_coded_values(table: Table, name: str, values: pl.Series, labels: pl.Series) -> dict[str, pl.Series]:
    """Match `na_values` against distinct `values`: by number, by their text in `labels`, or by their value label."""
    if not (codes := table.get_missing_codes(name)[0]):
        return {}
    texts = [labels, values.str.strip_chars()] if values.dtype == pl.String else [labels]
    if value_labels := table.value_labels.get(table.resolve_name(name)):
        texts.append(labels.replace(value_labels))
    return match_missing_codes(codes, values if values.dtype.is_numeric() else None, texts)


def is_labelled(table: Table, name: str) -> bool:
    """Return whether column `name` holds the codes of categories, as shown by the value labels of its file."""
    if not (value_labels := table.value_labels.get(table.resolve_name(name))):
        return False
    column = table.get_column(name)
    if not column.dtype.is_numeric():
        return True
    distinct_values = _normalize_dtype(column).drop_nulls().unique()
    if _MIN_LABELLED_FRACTION * len(distinct_values) > len(value_labels) + len(table.get_missing_codes(name)[0]):
        return False
    codes = _format_labels(distinct_values)
    codes = mask_matches(codes, _match_coded_values(table, name, distinct_values, codes)).drop_nulls()
    return bool(codes.is_in(list(value_labels)).sum() >= _MIN_LABELLED_FRACTION * len(codes))


def compute_group_keys(table: Table, name: str) -> tuple[IntArray, BoolArray]:
    """Return an integer key for each row's label in column `name`, and a mask of the rows that have no label.

    A label has the same key in every batch, process and release.
    """
    column = table.get_column(name)
    is_recoded = table.get_missing_codes(name)[0] or table.level_names.get(table.resolve_name(name))
    if not is_recoded and column.dtype.is_integer() and column.dtype not in (pl.UInt64, pl.Int128):
        return column.cast(pl.Int64).fill_null(0).to_numpy(), column.is_null().to_numpy()
    labels = read_labels(table, name)
    integers = labels.cast(pl.Int64, strict=False)
    text_labels = labels.filter(integers.cast(pl.String).ne_missing(labels)).drop_nulls().unique()
    hashes = [
        int.from_bytes(hashlib.blake2b(label.encode(), digest_size=8).digest(), signed=True) for label in text_labels
    ]
    keys = labels.replace_strict(text_labels, pl.Series(hashes, dtype=pl.Int64), default=integers)
    return keys.fill_null(0).to_numpy(), labels.is_null().to_numpy()


def get_level_order(table: Table, name: str) -> tuple[str, ...]:
    """Return the labels of an ordered categorical column from the lowest, and an empty tuple for any other column."""
    if not isinstance(dtype := table.get_column(name).dtype, pl.Enum):
        return ()
    return tuple(convert_to_labels(table, name, dtype.categories).drop_nulls())
