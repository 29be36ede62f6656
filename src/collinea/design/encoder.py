"""Parsing of a table's input columns, and construction of the model matrix from them."""

import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from collinea.core.arrays import BoolArray, FloatArray, IntArray
from collinea.design.design import MISSING_LEVEL, Design, TermColumns
from collinea.design.lags import build_lag_function
from collinea.design.level_types import has_numeric_levels
from collinea.design.sentinel_values import ColumnExtremes
from collinea.design.time_step import TimeStep
from collinea.design.units import merge_decimal_marks, merge_units
from collinea.errors import InputError
from collinea.formulas.expressions import Expression
from collinea.formulas.terms import TermComponent
from collinea.io.columns import read_numbers
from collinea.io.labels import read_labels
from collinea.io.table import Table
from collinea.ledger import LedgerEntry
from collinea.spellings import match_levels
from collinea.text import format_list

MISSING_INDEX, UNSEEN_INDEX = -1, -2
"""The level indices of a missing label, and of a label that is not among the levels."""


class Encoder:
    """The parsed input columns of a table. A missing number is NaN or null, and a missing label is null."""

    def __init__(self, table: Table, numeric: Iterable[str], factors: Iterable[str], missing: str) -> None:
        self.row_numbers, self._table = table.row_numbers, table
        self.labels = {name: read_labels(table, name) for name in factors}
        self.missing_spellings = {
            name: spelling
            for name, labels in self.labels.items()
            if table.get_missing_codes(name)[1] and (spelling := _find_missing_spelling(table, name, labels))
        }
        if missing == "level":
            self.labels = {name: labels.fill_null(MISSING_LEVEL) for name, labels in self.labels.items()}
        self.numbers: dict[str, pl.Series] = {}
        self.units: dict[str, str] = {}
        self.decimal_marks: dict[str, str] = {}
        self._lags: dict[str, tuple[FloatArray, BoolArray]] = {}
        self._level_indices: dict[str, tuple[tuple[str, ...], IntArray]] = {}
        self.missing_code_counts: dict[str, Mapping[str, int]] = {}
        self.time_step: TimeStep | None = None
        self.is_lag_unavailable = np.zeros(len(table), dtype=bool)
        names_by_note: dict[str, list[str]] = {}
        for name in numeric:
            self.numbers[name], unit, parsing_note, decimal_mark, self.missing_code_counts[name] = read_numbers(
                table, name
            )
            self.decimal_marks.setdefault(decimal_mark, name)
            if parsing_note:
                names_by_note.setdefault(parsing_note, []).append(name)
                self.units |= {name: unit} if unit else {}
        self.ledger = [
            LedgerEntry("recoded", f"Read {format_list(names)} as numbers, with {parsing_note}.", tuple(names))
            for parsing_note, names in names_by_note.items()
        ]

    def evaluate_lags(
        self,
        components: Iterable[TermComponent],
        time: str | None,
        groups: str | None,
        time_step: TimeStep | None = None,
    ) -> dict[str, BoolArray]:
        """Evaluate the `components` that have lags, and return a mask of each one's missing values.

        Call this before any row is dropped. Without a `time_step`, it is learned from these rows.
        """
        if not (
            lagged_expressions := {
                component: Expression.from_text(component.source) for component in components if component.has_lags
            }
        ):
            return {}
        shift_values, self.time_step = build_lag_function(self._table, time, groups, time_step)
        for component, expression in lagged_expressions.items():
            self.is_lag_unavailable |= expression.find_missing_mask(lambda _: np.ones(len(self._table)), shift_values)
            self._lags[component.source] = (
                expression.compute_values(self.get_numeric_column, shift_values),
                expression.find_missing_mask(self.get_numeric_column, shift_values),
            )
        return {component.label: self._lags[component.source][1] for component in lagged_expressions}

    def filter_rows(self, rows: BoolArray) -> None:
        self._lags = {source: (values[rows], is_missing[rows]) for source, (values, is_missing) in self._lags.items()}
        self._level_indices = {}
        self.row_numbers, mask = self.row_numbers[rows], pl.Series(rows)
        self.labels = {name: labels.filter(mask) for name, labels in self.labels.items()}
        self.numbers = {name: numbers.filter(mask) for name, numbers in self.numbers.items()}

    def slice_rows(self, rows: slice) -> Encoder:
        """Return an encoder for a range of the rows, which shares their lags and their matched levels."""
        batch = copy.copy(self)
        batch.row_numbers = self.row_numbers[rows]
        batch.labels = {name: labels[rows] for name, labels in self.labels.items()}
        batch.numbers = {name: numbers[rows] for name, numbers in self.numbers.items()}
        batch._lags = {source: (values[rows], is_missing[rows]) for source, (values, is_missing) in self._lags.items()}
        batch._level_indices = {
            name: (levels, indices[rows]) for name, (levels, indices) in self._level_indices.items()
        }
        return batch

    def find_level_indices(self, name: str, design: Design) -> IntArray:
        """Return each row's index among the levels of factor `name`, or `MISSING_INDEX` or `UNSEEN_INDEX`."""
        levels = design.levels[name]
        if name not in self._level_indices or self._level_indices[name][0] != levels:
            compare_numbers = has_numeric_levels(self._table, name, design.level_types.get(name))
            self._level_indices[name] = levels, compute_level_indices(self.labels[name], levels, compare_numbers)
        return self._level_indices[name][1]

    def get_numeric_column(self, name: str) -> FloatArray:
        return self.numbers[name].to_numpy()

    def find_missing_masks(self) -> dict[str, BoolArray]:
        """Return a mask of the missing values of each column that has any."""
        missing_masks = {
            name: labels.is_null().to_numpy() for name, labels in self.labels.items() if labels.null_count()
        }
        for name, numbers in self.numbers.items():
            if numbers.null_count() or math.isnan(numbers.sum()):
                missing_masks[name] = np.isnan(numbers.to_numpy())
        return {name: mask for name, mask in missing_masks.items() if mask.any()}

    @cached_property
    def _column_ranges(self) -> dict[str, tuple[Any, Any]]:
        return {name: (column.min(), column.max()) for name, column in self.numbers.items()}

    def compute_extremes(self) -> ColumnExtremes:
        columns, ranges = list(self.numbers.values()), np.array(list(self._column_ranges.values()), dtype=np.float64)
        return ColumnExtremes.from_ranges(
            np.ascontiguousarray(ranges.reshape(-1, 2).T), lambda j: columns[j].to_numpy()
        )

    def detect_units(self, names: Iterable[str]) -> dict[str, str]:
        """Return the unit of each column that has one, and the empty unit for those of `names` with plain numbers.

        Outside text files, numbers within ±1 may be percentages, since a spreadsheet stores 12% as 0.12.
        """
        limit = 0 if self._table.origin == "text" else 1
        unitless_names = (
            name
            for name in names
            if name in self.numbers and any(abs(extreme or 0) > limit for extreme in self._column_ranges[name])
        )
        return dict.fromkeys(unitless_names, "") | self.units

    def require_matching_number_format(self, design: Design) -> None:
        """Raise `InputError` if the units or the decimal marks conflict with those of training."""
        merge_units(self.detect_units(design.units), dict.fromkeys(self.units, "") | design.units)
        merge_decimal_marks(self.decimal_marks, {",": ""} if design.has_decimal_comma else {})

    def count_levels(self, weight: FloatArray) -> dict[str, dict[str, float]]:
        """Return the weight sum of each label of each factor."""
        return {
            name: dict(pl.DataFrame({"level": labels, "n": weight}).drop_nulls().group_by("level").sum().iter_rows())
            for name, labels in self.labels.items()
        }

    def evaluate_expression(self, source: str, centres: Mapping[str, float], strict: bool = True) -> FloatArray:
        """Evaluate the expression `source` on the inputs minus `centres`, with NaN where an input is missing.

        Any other non-finite result raises `InputError` if `strict`, and is otherwise NaN.
        """
        expression = Expression.from_text(source)
        values, is_missing = self._lags.get(source) or (
            expression.compute_values(lambda name: self.get_numeric_column(name) - centres.get(name, 0.0)),
            np.any([np.isnan(self.get_numeric_column(name)) for name in expression.columns], axis=0),
        )
        undefined_rows = np.flatnonzero(~np.isfinite(values) & ~is_missing)
        if strict and len(undefined_rows):
            input_values = format_list(
                [f"{name} is {self.get_numeric_column(name)[undefined_rows[0]]:g}" for name in expression.columns]
            )
            raise InputError(
                f"{source} has no finite value in row {self.row_numbers[undefined_rows[0]]}, where {input_values}."
            )
        return np.where(is_missing | ~np.isfinite(values), np.nan, values)

    def build_matrix(self, design: Design, strict: bool = True) -> FloatArray:
        """Return the column-major model matrix, with NaN for missing values and, unless `strict`, undefined ones."""
        if not design.column_components and design.columns:
            columns = [self.numbers[name].alias(str(j)) for j, name in enumerate(design.columns)]
            return pl.DataFrame(columns).to_numpy(order="fortran")
        x = np.zeros((len(self.row_numbers), len(design.columns)), order="F")
        for term in design.term_columns:
            values = np.ones(len(x))
            for component in term.numeric_components:
                with np.errstate(invalid="ignore", over="ignore"):
                    values *= self._evaluate_component(component, design, strict)
            if term.factors:
                self._scatter_by_level(x, values, term, design)
            else:
                x[:, term.column_indices[()]] = values
        return x

    def _evaluate_component(self, component: TermComponent, design: Design, strict: bool) -> FloatArray:
        centres = design.centres if component.is_centred else {}
        if component.kind == "expression":
            return self.evaluate_expression(component.source, centres, strict)
        if component.kind == "missing":
            return np.isnan(self.get_numeric_column(component.source)).astype(np.float64)
        return self.get_numeric_column(component.source) - centres.get(component.source, 0.0)

    def _scatter_by_level(self, x: FloatArray, values: FloatArray, term: TermColumns, design: Design) -> None:
        """Write each of `values` into the column of `x` for its row's levels.

        A row with a missing or unseen level is NaN in all columns of `term`.
        """
        # A combination of levels is numbered in mixed radix, both for the rows and for the columns.
        row_keys, column_keys = np.zeros(len(x), np.int64), np.zeros(len(term.column_indices), np.int64)
        has_unknown_level = np.zeros(len(x), dtype=bool)
        for name, column_levels in zip(term.factors, zip(*term.column_indices)):
            levels, row_indices = design.levels[name], self.find_level_indices(name, design)
            index_by_level = {level: index for index, level in enumerate(levels)}
            row_keys = row_keys * len(levels) + row_indices
            column_keys = column_keys * len(levels) + np.fromiter(map(index_by_level.get, column_levels), np.int64)
            has_unknown_level |= row_indices < 0
        columns = list(term.column_indices.values())
        column_by_key = np.full(math.prod(len(design.levels[name]) for name in term.factors), -1)
        column_by_key[column_keys] = columns
        x[np.ix_(has_unknown_level | ~np.isfinite(values), columns)] = np.nan
        row_columns = column_by_key.take(row_keys, mode="clip")
        rows = np.flatnonzero((row_columns >= 0) & ~has_unknown_level)
        x[rows, row_columns[rows]] = values[rows]


def compute_level_indices(labels: pl.Series, levels: Sequence[str], compare_numbers: bool = False) -> IntArray:
    """Return each row's index among `levels`, or `MISSING_INDEX` or `UNSEEN_INDEX`.

    `compare_numbers` is passed to `match_levels`.
    """
    matches = match_levels(labels.drop_nulls().unique(), levels, compare_numbers)
    indices = labels.replace_strict(list(matches), list(matches.values()), default=UNSEEN_INDEX, return_dtype=pl.Int64)
    return np.where(labels.is_null().to_numpy(), MISSING_INDEX, indices.to_numpy())


def _find_missing_spelling(table: Table, name: str, labels: pl.Series) -> str | None:
    """Return a default missing-value spelling, such as NA, that occurs in column `name` and could be a real label."""
    column = table.get_column(name)
    if column.dtype != pl.String or labels.null_count() == column.null_count():
        return None
    spellings = column.filter(labels.is_null()).drop_nulls().str.strip_chars().unique(maintain_order=True)
    return next(
        (spelling for spelling in spellings if spelling.isalpha() and spelling not in table.get_missing_codes(name)[0]),
        None,
    )
