"""New rows, encoded as a fitted model's training rows were."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from collinea.core.arrays import BoolArray, FloatArray, IntArray, is_sparse, to_dense
from collinea.design.arrays import (
    are_values_bounded,
    require_bounded,
)
from collinea.design.design import Design
from collinea.design.imputer import reindex_columns
from collinea.errors import InputError
from collinea.io.read_options import MISSING_SPELLINGS, ReadOptions
from collinea.ledger import LedgerEntry, format_row_numbers
from collinea.limits import MAX_ABS_VALUE
from collinea.options import MissingCodes
from collinea.text import format_count, normalize_name


@dataclass(frozen=True)
class RowError:
    """The reason why the rows in `row_mask` cannot be encoded."""

    cause: str
    row_mask: BoolArray

    def format_message(self, row_numbers: IntArray) -> str:
        return describe_invalid_rows(self.cause, row_numbers[self.row_mask].tolist())


def describe_invalid_rows(cause: str, row_numbers: list[int]) -> str:
    return f"{cause} in {format_count(len(row_numbers), 'row')}: {format_row_numbers(row_numbers)}."


ColumnGetter = Callable[[Sequence[str]], FloatArray]
"""Returns the named model columns for the same rows, with NaN where the input does not supply a value."""


@dataclass(frozen=True)
class NewRows:
    x: FloatArray
    """Shape (input rows, requested model columns). A row with an error is NaN."""
    row_numbers: IntArray
    get_columns: ColumnGetter
    row_errors: tuple[RowError, ...] = ()
    dropped_row_entries: tuple[LedgerEntry, ...] = ()
    """Ledger entries on the rows of a file that are not data, such as a row of units."""
    warning: str = ""
    """A warning on suspected missing-value sentinels or changed value labels, or the empty string."""
    levels: IntArray | None = None
    """The level indices of the absorbed factors, as in `Rows`. They are undefined in a row with an error."""
    offset: FloatArray | None = None
    design: Design | None = None
    """The design of the model that the rows were encoded for."""

    def __len__(self) -> int:
        return len(self.row_numbers)

    def add_offset(self, values: FloatArray, cause: str) -> NewRows:
        """Return these rows with the offset `values`. A row whose value is not finite gets an error with `cause`."""
        return replace(self, offset=values).add_row_errors(RowError(cause, ~np.isfinite(values)))

    @property
    def has_error(self) -> BoolArray:
        return np.any([np.zeros(len(self), dtype=bool), *(row_error.row_mask for row_error in self.row_errors)], axis=0)

    def add_row_errors(self, *row_errors: RowError) -> NewRows:
        """Return these rows with `row_errors` recorded, and with NaN in every row that has an error."""
        if not (row_errors := tuple(row_error for row_error in row_errors if row_error.row_mask.any())):
            return self
        rows = replace(self, row_errors=self.row_errors + row_errors)
        return replace(rows, x=np.where(rows.has_error[:, None], np.nan, to_dense(self.x)))


def build_read_options(design: Design, read_options: ReadOptions) -> ReadOptions:
    """Return `read_options` with the missing codes and column hints of `design`, set to keep every data row."""
    missing_codes = read_options.na_values or design.na_values
    # A level such as NA, learned from a frame, is not a missing value in a file.
    levels_by_column = design.levels_by_column
    if names := [name for name, levels in levels_by_column.items() if {*map(str.lower, levels)} & {*MISSING_SPELLINGS}]:
        missing_codes = missing_codes or MissingCodes((), {})
        missing_codes = replace(missing_codes, codes_by_column=dict.fromkeys(names, ()) | missing_codes.codes_by_column)
    return read_options.replace_options(
        na_values=missing_codes,
        expected_columns=frozenset(map(normalize_name, design.inputs)),
        text_columns=frozenset(
            map(
                normalize_name,
                [*levels_by_column, *filter(None, design.time_and_group_columns[1:] if design.has_lags else ())],
            )
        ),
        should_keep_rows=True,
    )


def select_named_columns(x: FloatArray, columns: tuple[str, ...], names: Sequence[str]) -> FloatArray:
    """Return the columns `names` of `x`, whose columns are `columns`. An absent column is NaN."""
    if tuple(names) == columns:
        return x
    index_by_name = {name: j for j, name in enumerate(columns)}
    if all(name in index_by_name for name in names):
        return x[:, [index_by_name[name] for name in names]]
    return reindex_columns(to_dense(x), columns, names, np.nan)


def add_offset_values(batches: Iterator[NewRows], offset: Any) -> Iterator[NewRows]:
    """Yield `batches` with an `offset` that was given as one number, or as one for each row of all batches."""
    values, row_count = np.asarray(offset), 0
    is_valid = values.dtype.kind in "fiu" and values.ndim <= 1
    for rows in batches:
        first_row, row_count = row_count, row_count + len(rows)
        if is_valid and (not values.ndim or row_count <= len(values)):
            batch_values = values[first_row:row_count] if values.ndim else np.full(len(rows), values)
            yield rows.add_offset(batch_values.astype(np.float64), "The offset has no finite value")
    if not is_valid or values.shape not in ((), (row_count,)):
        raise InputError(f"offset must be one number, or one for each of the {format_count(row_count, 'row')}.")


def impute_or_flag_missing(
    rows: NewRows, design: Design, row_errors: list[RowError], missing_masks: dict[str, BoolArray] | None = None
) -> NewRows:
    """Impute the missing values that training imputed, and flag every row that still has one.

    Args:
        rows: Encoded rows, with NaN for each unknown value.
        design: The design of their columns.
        row_errors: The rows that cannot be imputed, such as those with a level that training did not see.
        missing_masks: A mask of the other missing values, by input column. By default, by model column.
    """
    if are_values_bounded(rows.x):
        return rows
    x = to_dense(rows.x)
    require_bounded(x, design.columns, rows.row_numbers)
    is_missing = np.isnan(x)
    if missing_masks is None:
        missing_masks = {design.columns[j]: is_missing[:, j] for j in np.flatnonzero(is_missing.any(axis=0))}
    has_known_cause = np.any(
        [*missing_masks.values(), *(row_error.row_mask for row_error in row_errors), np.zeros(len(x), bool)], axis=0
    )
    if design.imputation_means:
        imputed_values = means = np.array([design.imputation_means.get(name, np.nan) for name in design.columns])
        if imputer := design.imputer:  # conditions on the other predictors that are supplied, as in training
            imputed_values = imputer.impute_values(
                x, design.columns, gather_columns(x, design.columns, rows.get_columns, imputer.columns)
            )
        x = np.where(is_missing & ~np.isnan(means), imputed_values, x)
    is_incomplete = np.isnan(x).any(axis=1)
    return replace(rows, x=x).add_row_errors(
        *row_errors,
        *(RowError(f"{name} is missing", mask & is_incomplete) for name, mask in missing_masks.items()),
        RowError("A function in the formula has no finite value", is_missing.any(axis=1) & ~has_known_cause),
    )


def gather_columns(
    x: FloatArray, columns: Sequence[str], get_columns: ColumnGetter, names: Sequence[str]
) -> FloatArray:
    """Return the columns `names`: from `x` if they are among its `columns`, and otherwise from `get_columns`."""
    available_names = set(columns)
    if not (extra_names := [name for name in names if name not in available_names]):
        return select_named_columns(x, tuple(columns), names)
    extra_columns = get_columns(extra_names)
    if is_sparse(x) and is_sparse(extra_columns) and are_values_bounded(extra_columns):
        return get_columns(names)
    extra_columns = to_dense(extra_columns)
    extra_columns = np.where(np.abs(extra_columns) <= MAX_ABS_VALUE, extra_columns, np.nan)
    return reindex_columns(np.hstack([to_dense(x), extra_columns]), [*columns, *extra_names], names)
