"""Batches of a source's rows: small tables are coalesced, and large ones are split by the model's column count."""

import math
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields, replace
from functools import reduce
from typing import Any

import numpy as np
import polars as pl

from collinea.design.encoding_statistics import EncodingStatistics
from collinea.design.roles import Roles
from collinea.errors import InputError
from collinea.formulas.terms import get_term_components
from collinea.io.files import translate_read_errors
from collinea.io.labels import read_labels
from collinea.io.numbers import detect_decimal_marks
from collinea.io.table import Table
from collinea.ledger import LedgerEntry
from collinea.limits import check_level_count
from collinea.streaming.sources import Partition
from collinea.text import format_list

_MAX_ENCODED_CELLS = 1 << 24
"""Factors can make an encoded batch far larger than its table."""
_MAX_COALESCED_ROWS = 8192
_MAX_COALESCED_CELLS = 1 << 20
_TABLE_METADATA = [field.name for field in fields(Table) if field.name not in ("frame", "row_numbers", "ledger")]

Levels = dict[str, set[str | None]]
"""The labels of each factor. None stands for a missing value."""


@dataclass(frozen=True)
class Batch:
    """Consecutive rows, named for their partition. `first_row` is their offset in the whole source."""

    partition: str
    table: Table
    first_row: int
    parts: tuple[Batch, ...] = ()
    """The batches that were coalesced into this one."""


@dataclass(frozen=True)
class Batcher:
    """Splits partitions into batches, in the main process or on a worker."""

    columns: frozenset[str]
    roles: Roles
    numeric_columns: frozenset[str]
    """The columns that are read only as numbers."""
    model_width: int
    """The number of encoded columns. It is a lower bound until the first pass has seen every level."""

    def iter_batches(
        self,
        partitions: Iterable[Partition],
        first_row: int,
        read_tables: Callable[[Partition], Iterable[Table]] = Partition.iter_tables,
    ) -> Iterator[Batch]:
        """Yield the batches of `partitions` in order, with offsets that start at `first_row`."""
        pending: list[Batch] = []
        pending_key = None
        max_rows = min(_MAX_COALESCED_ROWS, _MAX_COALESCED_CELLS // len(self.columns), _limit_rows(self.model_width))
        for partition in partitions:
            row_limit = min(max_rows, partition.batch_rows or max_rows)
            for batch in self._assign_row_numbers(partition.name, read_tables(partition), first_row):
                first_row = batch.first_row + len(batch.table)
                key = self._compute_coalescing_key(batch.table) if 0 < len(batch.table) <= row_limit // 2 else None
                if pending and (key != pending_key or first_row - pending[0].first_row > row_limit):
                    yield from self._split_batch(_coalesce_batches(pending))
                    pending = []
                if key is None:
                    yield from self._split_batch(batch)
                else:
                    pending.append(batch)
                    pending_key = key
        if pending:
            yield from self._split_batch(_coalesce_batches(pending))

    def _assign_row_numbers(self, name: str, tables: Iterable[Table], first_row: int) -> Iterator[Batch]:
        """Yield a batch for each table of one partition, and an empty one for ledger entries that have no rows."""
        start = first_row
        notes: tuple[LedgerEntry, ...] = ()
        for table in tables:
            require_columns(name, table, self.columns)
            # Rows of a frame are numbered across the whole source. Rows of a text file keep their numbers in that file.
            row_numbers = np.arange(first_row, first_row + len(table)) if table.is_typed else table.row_numbers
            ledger = tuple(replace(entry, text=f"{name}: {entry}") if entry.count else entry for entry in table.ledger)
            if len(table):
                yield Batch(name, replace(table, row_numbers=row_numbers, ledger=ledger), first_row)
            else:
                notes += ledger
            first_row += len(table)
        if first_row == start:
            notes += (LedgerEntry("read", f"{name} has no rows."),)
        if notes:
            yield Batch(name, Table.from_columns([], (), ledger=notes), first_row)

    def _split_batch(self, batch: Batch) -> Iterator[Batch]:
        """Yield `batch`, split if its encoded form would be too large."""
        width = max(self.model_width, compute_model_width(self.roles, collect_levels(self.roles, batch)))
        if len(batch.table) <= (max_rows := _limit_rows(width)):
            yield batch
            return
        for part in batch.parts or (batch,):
            for index, table in enumerate(part.table.iter_batches(max_rows)):
                yield Batch(part.partition, table, part.first_row + index * max_rows)

    def _compute_coalescing_key(self, table: Table) -> tuple[Any, ...] | None:
        """Return a key such that tables with equal keys parse the same together as apart, or None if none is safe."""
        metadata = [getattr(table, name) for name in _TABLE_METADATA]
        dtypes: list[Any] = table.frame.dtypes
        numeric_indices = [index for index, name in enumerate(table.names) if name in self.numeric_columns]
        text_columns = [table.frame.to_series(index) for index in numeric_indices if dtypes[index] == pl.String]
        decimal_marks, ambiguous_index = (
            detect_decimal_marks(pl.concat(text_columns)) if text_columns else (set(), None)
        )
        # Whether a text file's column was parsed as integers, floats or text depends on its cells, so ignore its dtype.
        if table.origin == "text":
            for index in numeric_indices:
                decimal_marks |= {"."} if dtypes[index] == pl.Float64 else set()
                dtypes[index] = None
        if len(decimal_marks) > 1 or (ambiguous_index is not None and not decimal_marks):
            return None
        return metadata, dtypes, decimal_marks == {","}


def _coalesce_batches(batches: list[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    tables = [batch.table for batch in batches]
    table = replace(
        tables[0],
        frame=pl.concat([table.frame for table in tables], how="vertical_relaxed", rechunk=True),
        row_numbers=np.concatenate([table.row_numbers for table in tables]),
        ledger=reduce(
            operator.add, (EncodingStatistics(table.ledger) for table in tables if table.ledger), EncodingStatistics()
        ).entries,
    )
    return Batch(batches[0].partition, table, batches[0].first_row, tuple(batches))


def run_on_batch[TaskResult](
    task: Callable[[Batch], TaskResult], add: Callable[[TaskResult, TaskResult], TaskResult], batch: Batch
) -> TaskResult:
    """Return `task(batch)`.

    If `task` rejects a coalesced batch, it is run on each part so that the error names the right partition, and the
    results are combined with `add`.
    """
    try:
        return task(batch)
    except InputError:
        if not batch.parts:
            raise
    return reduce(add, map(task, batch.parts))


def _limit_rows(model_width: int) -> int:
    """Return the maximum row count of a batch that has `model_width` encoded columns."""
    return max(4 * model_width, _MAX_ENCODED_CELLS // model_width)


def collect_levels(roles: Roles, batch: Batch) -> Levels:
    with translate_read_errors(batch.partition):
        return {
            name: set(read_labels(batch.table, name).unique()) if len(batch.table) else set()
            for name in roles.list_predictor_columns(factors=True)
        }


def merge_levels(first: Levels, second: Levels) -> Levels:
    merged = {name: labels | second[name] for name, labels in first.items()}
    for name, labels in merged.items():
        check_level_count(name, len(labels - {None}))
    return merged


def compute_model_width(roles: Roles, levels: Levels) -> int:
    """Return the number of encoded columns, with the target and one column for every level."""
    factors_by_term = (
        [component.source for component in get_term_components(term) if component.kind == "factor"]
        for term in roles.terms
    )
    return 1 + sum(math.prod(len(levels[name]) for name in factors) for factors in factors_by_term)


def require_columns(name: str, table: Table, columns: frozenset[str]) -> None:
    """Raise if the nonempty `table` of the partition `name` does not have exactly `columns`."""
    if table.columns.keys() != columns and len(table):
        differences = [
            f"{verb} {format_list([repr(column) for column in sorted(names)])}"
            for verb, names in (("lacks", columns - table.columns.keys()), ("adds", table.columns.keys() - columns))
            if names
        ]
        raise InputError(f"{name} has other columns than the first partition: it {' and '.join(differences)}.")
