"""A table as it was given, before any column is interpreted."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import polars as pl

from collinea.core.arrays import IntArray
from collinea.errors import InputError, build_unknown_name_error
from collinea.io.read_options import ReadOptions
from collinea.io.value_labels import ValueLabels, merge_value_labels, replace_codes_with_labels
from collinea.ledger import LedgerEntry
from collinea.text import normalize_name


@dataclass(frozen=True)
class Table:
    """Named columns of uninterpreted cells, with their origin and the ledger entries from reading them."""

    frame: pl.DataFrame
    """The columns, named by index, since polars would treat a name such as `*` or `^c$` as a pattern."""
    names: tuple[str, ...]
    row_numbers: IntArray
    """The row numbers for messages: the zero-based index in a frame, and the spreadsheet row number in a file."""
    read_options: ReadOptions = field(default_factory=ReadOptions)
    origin: Literal["array", "frame", "text", "workbook"] = "frame"
    ledger: tuple[LedgerEntry, ...] = ()
    is_decimal_point_default: bool = True
    """Whether 1.234 is a decimal if no other cell determines the mark. False for semicolon-delimited files."""
    index_columns: tuple[str, ...] = ()
    """Columns that only label the rows."""
    value_labels: dict[str, ValueLabels] = field(default_factory=dict)
    """By column, the value labels that a Stata, SPSS or SAS file declares."""
    level_names: dict[str, dict[str, str]] = field(default_factory=dict)
    """By column, the level name of each value that is not its own name. `apply_level_types` sets it."""

    @staticmethod
    def from_columns(
        columns: pl.DataFrame | Iterable[pl.Series], names: Sequence[str], first_row: int = 0, **table_fields: Any
    ) -> Table:
        require_distinct_names(names)
        frame = _build_positional_frame(columns)
        return Table(frame, tuple(names), np.arange(first_row, first_row + frame.height), **table_fields)

    @staticmethod
    def concatenate_tables(tables: list[Table]) -> Table:
        """Concatenate the rows of `tables`.

        A column with mixed dtypes becomes Float64 if all are numeric, else text.
        """
        names, columns, value_labels = tables[0].names, [], {}
        for name in names:
            parts = [table.get_column(name).alias("") for table in tables]
            declared_labels = [table.value_labels.get(name, {}) for table in tables]
            if (merged_labels := merge_value_labels(declared_labels)) is None:
                parts = list(map(replace_codes_with_labels, parts, declared_labels))
            elif merged_labels:
                value_labels[name] = merged_labels
            dtypes = {part.dtype for part in parts if part.count()} or {parts[0].dtype}
            fallback_dtype = pl.Float64() if all(dtype.is_numeric() for dtype in dtypes) else pl.String()
            common_dtype = dtypes.pop() if len(dtypes) == 1 else fallback_dtype
            cast_parts = [
                part.cast(common_dtype) if part.count() else pl.Series(dtype=common_dtype).clear(len(part))
                for part in parts
            ]
            columns.append(pl.concat(cast_parts))
        row_numbers = np.concatenate([table.row_numbers for table in tables])
        return replace(
            tables[0],
            frame=Table.from_columns(columns, names).frame,
            row_numbers=row_numbers,
            value_labels=value_labels,
        )

    def __len__(self) -> int:
        return self.frame.height

    @property
    def is_typed(self) -> bool:
        """False for text files and workbooks, in which the label 'NA' spells a missing value."""
        return self.origin in ("array", "frame")

    @cached_property
    def columns(self) -> dict[str, pl.Series]:
        return dict(zip(self.names, self.frame.get_columns()))

    @cached_property
    def _columns_by_normalized_name(self) -> dict[str, str | None]:
        matches: dict[str, str | None] = {}
        for name in self.names:
            matches[normalize_name(name)] = None if normalize_name(name) in matches else name
        return matches

    def match_name(self, name: str) -> str | None:
        """Return `name` if it is a column, else the only column that differs in case or trailing zeros, else None."""
        return name if name in self.columns else self._columns_by_normalized_name.get(normalize_name(name))

    def resolve_name(self, name: str) -> str:
        """Return the column name that `match_name` finds. Raise `InputError` if there is none."""
        if (matched_name := self.match_name(name)) is None:
            raise build_unknown_name_error(name, self.names)
        return matched_name

    def get_column(self, name: str) -> pl.Series:
        return self.columns[self.resolve_name(name)]

    @cached_property
    def _missing_codes_by_column(self) -> dict[str | None, tuple[str, ...]]:
        codes_by_column = self.read_options.na_values.codes_by_column if self.read_options.na_values else {}
        return {self.match_name(name): codes for name, codes in codes_by_column.items()}

    def get_missing_codes(self, name: str) -> tuple[tuple[str, ...], bool]:
        """Return the `na_values` codes of column `name`, and whether the default spellings also apply to it."""
        if self.read_options.na_values is None:
            return (), True
        column_codes = self._missing_codes_by_column.get(self.resolve_name(name))
        return (*self.read_options.na_values.global_codes, *(column_codes or ())), column_codes is None

    def take_rows(self, rows: slice | IntArray) -> Table:
        return replace(self, frame=self.frame[rows], row_numbers=self.row_numbers[rows])

    def iter_batches(self, max_rows: int) -> Iterator[Table]:
        """Yield at least one batch of up to `max_rows` rows. Only the first has the ledger entries."""
        for start in range(0, max(len(self), 1), max_rows):
            yield replace(self.take_rows(slice(start, start + max_rows)), ledger=() if start else self.ledger)

    def copy_data(self) -> Table:
        """Return a table with its own copy of the data. A frame built from arrays shares their memory."""
        return replace(
            self, frame=pl.concat([self.frame.head(1), self.frame.slice(1), self.frame.head(1)]).rechunk()[: len(self)]
        )

    def assign_columns(self, new_columns: dict[str, pl.Series]) -> Table:
        columns = self.columns | new_columns
        return (
            replace(self, frame=_build_positional_frame(columns.values()), names=tuple(columns))
            if new_columns
            else self
        )

    def select_columns(self, names: Sequence[str]) -> Table:
        return replace(
            self, frame=_build_positional_frame(map(self.get_column, names)), names=tuple(map(self.resolve_name, names))
        )

    def drop_columns(self, names: Sequence[str]) -> Table:
        return self.select_columns([name for name in self.names if name not in names]) if names else self

    def add_ledger_entries(self, *entries: LedgerEntry) -> Table:
        return replace(self, ledger=self.ledger + entries)

    def describe_cell(self, name: str, row_index: int) -> str:
        return f"{str(self.get_column(name)[row_index])[:60]!r} in row {self.row_numbers[row_index]}"


def _build_positional_frame(columns: pl.DataFrame | Iterable[pl.Series]) -> pl.DataFrame:
    if not isinstance(columns, pl.DataFrame):
        return pl.DataFrame([column.alias(str(j)) for j, column in enumerate(columns)])
    frame = columns.clone()
    frame.columns = list(map(str, range(frame.width)))
    return frame


def require_distinct_names(names: Sequence[str]) -> None:
    if len(set(names)) < len(names):
        name, count = Counter(names).most_common(1)[0]
        raise InputError(f"The column name {name!r} appears {count} times. Give each column a name of its own.")
