"""Cleaning of a file's data rows: removal of blank rows, totals, footnotes and an unnamed index column."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import polars as pl

from collinea.errors import InputError
from collinea.io.columns import infer_column_kind, read_numbers
from collinea.io.header import Header, can_drop_row
from collinea.io.numbers import MISSING_NUMBER_PATTERN, find_numeric_cells, is_number
from collinea.io.table import Table
from collinea.ledger import LedgerEntry, format_row_numbers
from collinea.text import format_count

_TOTAL_LABEL_PATTERN = re.compile(r"(?i)(grand |sub)?(totals?|sum|summe|gesamt|totaal|totale|(?P<mean>average|mean)):?")
_SUM_TOLERANCE = 1e-4
"""Relative tolerance of a total, since a spreadsheet sums values with more digits than it displays."""
_TOTAL_KEYWORD_PATTERN = r"(?i)\b(?:(?:sub)?totals?|sum|summe|gesamt|totaal|totale|ergebnis)\b"
_MAX_ROWS_SUMMING_BY_CHANCE = 15
"""Up to this many rows can sum to the next row by chance in one column, so a second column must match."""
_FOOTNOTE_PREFIX_PATTERN = re.compile(r"(?i)(sources?|notes?|quellen?|fuentes?|fonte|bron|hinweis|anmerkung|nb) ?: ")


def iter_body_tables(header: Header, bodies: Iterable[pl.DataFrame], **table_fields: Any) -> Iterator[Table]:
    """Yield a cleaned table for each frame in `bodies`. `table_fields` are passed to every `Table`."""
    batches = iter(bodies)
    table = Table.from_columns(next(batches), header.names, header.first_data_row + 1, **table_fields)
    next_row = header.first_data_row + 1 + len(table)
    ignored_columns, ledger = _find_ignored_columns(table, header)
    table = _drop_leading_total(table.add_ledger_entries(*header.ledger, *ledger))
    column_sums: Counter[str] = Counter()
    subtotal_filter = _SubtotalFilter()
    for next_batch in batches:
        table = subtotal_filter.drop_subtotals(table, column_sums)
        column_sums.update(
            {name: values.sum() for name, values in _iter_numeric_columns(table, _get_nonempty_cells(table, -1))}
        )
        yield _drop_blank_rows(table.drop_columns(ignored_columns))
        table = Table.from_columns(next_batch, header.names, next_row, **table_fields)
        next_row += next_batch.height
    yield _drop_blank_rows(
        subtotal_filter.drop_subtotals(_drop_footer(table, column_sums), column_sums).drop_columns(ignored_columns)
    )


def _find_ignored_columns(table: Table, header: Header) -> tuple[list[str], list[LedgerEntry]]:
    """Return the unnamed columns to drop (empty ones and a leading row index), and ledger entries on unnamed ones."""
    empty_columns = [name for name in header.unnamed_columns if infer_column_kind(table, name) == "no values"]
    first_name = next((name for name in header.names if name not in empty_columns), None)
    ledger = [
        LedgerEntry("set aside", f"Set aside {name}, which has no name and looks like a row index.", (name,))
        if name == first_name
        else LedgerEntry("read", f"The column with no name is called {name!r}.", (name,))
        for name in header.unnamed_columns
        if name not in empty_columns
    ]
    return [*empty_columns, *(name for name in header.unnamed_columns if name == first_name)], ledger


def _find_blank_rows(table: Table) -> np.ndarray:
    if any(column.dtype != pl.String and not column.has_nulls() for column in table.frame):
        return np.zeros(len(table), dtype=bool)
    is_blank = np.ones(len(table), dtype=bool)
    for column in table.frame:
        is_empty = column.str.strip_chars() == "" if column.dtype == pl.String else column.is_null()
        if not (is_blank := is_blank & is_empty.fill_null(True).to_numpy()).any():
            break
    return is_blank


def _drop_blank_rows(table: Table) -> Table:
    if table.read_options.should_keep_rows or not (is_blank := _find_blank_rows(table)).any():
        return table
    return table.take_rows(np.flatnonzero(~is_blank)).add_ledger_entries(
        _describe_blank_rows(table.row_numbers[is_blank].tolist())
    )


def _describe_blank_rows(row_numbers: list[int]) -> LedgerEntry:
    return LedgerEntry(
        "dropped rows",
        f"Skipped {format_count(len(row_numbers), 'blank row')}: {format_row_numbers(row_numbers)}.",
        rows=tuple(row_numbers),
    )


def _get_nonempty_cells(table: Table, row_index: int) -> dict[str, str]:
    """Return the stripped text of the non-empty cells in row `row_index`, by column name."""
    cells = zip(table.names, table.frame.row(row_index) if len(table) else ())
    return {name: text for name, cell in cells if cell is not None and (text := str(cell).strip())}


def _drop_footer(table: Table, earlier_sums: Counter[str]) -> Table:
    """Drop trailing blank rows, footnotes and totals. `earlier_sums` are the column sums of the earlier batches."""
    ledger: list[LedgerEntry] = []
    while True:
        end = int(np.flatnonzero(~_find_blank_rows(table)).max(initial=-1)) + 1
        if end < len(table):
            ledger.append(_describe_blank_rows(table.row_numbers[end:].tolist()))
        table = table.take_rows(slice(end))
        row, rows_above = _get_nonempty_cells(table, -1), table.take_rows(slice(max(end - 1, 0)))
        is_footnote = _is_footnote(row, rows_above)
        if not (
            row
            and (is_footnote or _is_total(table, -1, rows_above, earlier_sums))
            and can_drop_row(row, table.read_options)
        ):
            return table.add_ledger_entries(*reversed(ledger))
        ledger.append(_describe_dropped_row(table, -1, "a remark below the table" if is_footnote else "a totals row"))
        table = rows_above


class _SubtotalFilter:
    """A filter, stateful across batches, for rows labelled as totals.

    A subtotal sums the rows since the previous subtotal, or all rows above it.
    """

    def __init__(self) -> None:
        self._sums_at_last_subtotal: Counter[str] = Counter()
        self._last_subtotal_row = 0

    def drop_subtotals(self, table: Table, earlier_sums: Counter[str]) -> Table:
        """Return `table` without its subtotal rows. `earlier_sums` are the column sums of the earlier batches."""
        if table.read_options.should_keep_rows or pl.String not in table.frame.dtypes:
            return table
        is_labelled = pl.any_horizontal(pl.col(pl.String).str.contains(_TOTAL_KEYWORD_PATTERN))
        if not len(labelled_indices := table.frame.select(is_labelled.arg_true()).to_series()):
            return table
        values = np.column_stack([_read_numbers_or_zeros(table, name) for name in table.names])
        preceding_sums = np.cumsum(values, axis=0) - values + [earlier_sums[name] for name in table.names]
        sums_at_subtotal, dropped_indices = np.array([self._sums_at_last_subtotal[name] for name in table.names]), []
        dropped_sums = np.zeros(len(sums_at_subtotal))
        for row_index in labelled_indices:
            row_values, data_sums = values[row_index], preceding_sums[row_index] - dropped_sums
            candidate_sums = np.array([data_sums - sums_at_subtotal, data_sums])
            match_count = (
                ((row_values != 0) & (np.abs(candidate_sums - row_values) <= _SUM_TOLERANCE * np.abs(candidate_sums)))
                .sum(axis=1)
                .max()
            )
            min_matches = (
                1 if table.row_numbers[row_index] - self._last_subtotal_row > _MAX_ROWS_SUMMING_BY_CHANCE else 2
            )
            if match_count >= max(min_matches, np.count_nonzero(row_values) / 2):
                sums_at_subtotal, dropped_sums, self._last_subtotal_row = (
                    data_sums,
                    dropped_sums + row_values,
                    int(table.row_numbers[row_index]),
                )
                dropped_indices.append(row_index)
        self._sums_at_last_subtotal = Counter(dict(zip(table.names, sums_at_subtotal)))
        row_numbers = table.row_numbers[dropped_indices].tolist()
        entry = LedgerEntry(
            "dropped rows",
            f"Dropped {format_count(len(row_numbers), 'totals row')}: {format_row_numbers(row_numbers)}.",
            rows=tuple(row_numbers),
        )
        return (
            table.take_rows(np.delete(np.arange(len(table)), dropped_indices)).add_ledger_entries(entry)
            if row_numbers
            else table
        )


def _read_numbers_or_zeros(table: Table, name: str) -> np.ndarray:
    column = table.get_column(name)
    if column.dtype == pl.String:
        column = column.set(~is_number(column).fill_null(False), None)
    try:
        return np.nan_to_num(
            read_numbers(table.assign_columns({name: column}), name).values.to_numpy(), posinf=0, neginf=0
        )
    except InputError:
        return np.zeros(len(table))


def _drop_leading_total(table: Table) -> Table:
    row, other_rows = _get_nonempty_cells(table, 0), table.take_rows(slice(1, None))
    label_match = _TOTAL_LABEL_PATTERN.fullmatch(next(iter(row.values()), ""))
    if label_match and _is_total(table, 0, other_rows, Counter()) and can_drop_row(row, table.read_options):
        return other_rows.add_ledger_entries(_describe_dropped_row(table, 0, "a totals row"))
    return table


def _describe_dropped_row(table: Table, row_index: int, description: str) -> LedgerEntry:
    return LedgerEntry(
        "dropped rows",
        f"Dropped row {table.row_numbers[row_index]}, {description}.",
        rows=(int(table.row_numbers[row_index]),),
    )


def _is_footnote(row: dict[str, str], rows_above: Table) -> bool:
    name, text = next(iter(row.items()), ("", ""))
    if not row or text in find_numeric_cells([text], True) or re.match(MISSING_NUMBER_PATTERN, text):
        return False
    if len(row) < len(rows_above.names) and _FOOTNOTE_PREFIX_PATTERN.match(
        text
    ):  # its commas can split it into several cells
        return True
    # A lone word could be the label of a row whose other cells are missing.
    is_prose = len(rows_above.names) > 2 and (
        " " in text or not text[0].isalnum() or not _get_nonempty_cells(rows_above, -1)
    )
    return len(row) == 1 and (
        is_prose or (len(rows_above.names) > 1 and infer_column_kind(rows_above, name) == "number")
    )


def _iter_numeric_columns(table: Table, row: dict[str, str]) -> Iterator[tuple[str, pl.Series]]:
    """Yield the name and values of each numeric column in which `row` holds a number."""
    numeric_cells = find_numeric_cells(row.values())
    for name in (name for name, cell in row.items() if cell in numeric_cells):
        try:
            yield name, pl.Series(read_numbers(table, name).values.to_numpy(), nan_to_null=True)
        except InputError:
            continue  # the error is raised again if the column is used


def _is_total(table: Table, row_index: int, other_rows: Table, earlier_sums: Counter[str]) -> bool:
    """Return whether the first (`row_index` 0) or last (-1) row of `table` is a totals row.

    It is if it sums `other_rows`, or if it is labelled as a total and does not resemble them. A data row can have such
    a label, as a firm named Total does.
    """
    row = _get_nonempty_cells(table, row_index)
    label_column, label = next(iter(row.items()))
    label_match = _TOTAL_LABEL_PATTERN.fullmatch(label)
    if label_match and (
        (other_rows.get_column(label_column).cast(pl.String) == label).any()
        or not find_numeric_cells(row.values()).issuperset(
            cell for cell in row.values() if cell != label and not re.match(MISSING_NUMBER_PATTERN, cell)
        )
    ):
        return False
    matches_sums, dominant_column_count = True, 0
    is_ordinary_row = bool(label_match) and not label_match["mean"] and len(row) > 1  # type: ignore[index]
    for name, values in _iter_numeric_columns(table, row):
        row_value, other_values = values[row_index] or 0.0, values[1:] if row_index == 0 else values[:-1]
        total = float(other_values.sum()) + earlier_sums[name]
        matches_sums &= abs(total - row_value) <= _SUM_TOLERANCE * abs(total)
        if not (matches_sums or label_match):
            return False
        # A sum must exceed every value in magnitude, or any row of a sparse table could be mistaken for one.
        dominant_column_count += bool((other_values.abs() < abs(row_value)).all())
        is_ordinary_row &= row_value != 0 and bool((2 * other_values.abs() > abs(row_value)).any())
    if label_match:
        return matches_sums or not is_ordinary_row
    return dominant_column_count >= 2 and len(table) >= 5
