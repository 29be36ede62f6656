"""Excel workbooks."""

import io
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl
import python_calamine as calamine

from collinea.errors import InputError, build_unknown_name_error
from collinea.io.body import iter_body_tables
from collinea.io.columns import infer_column_kind, read_numbers
from collinea.io.header import MAX_HEADER_SEARCH_ROWS, find_header
from collinea.io.read_options import ReadOptions
from collinea.io.table import Table
from collinea.ledger import LedgerEntry
from collinea.text import format_list, normalize_name


def read_workbook(source: Path | bytes, read_options: ReadOptions) -> Table:
    """Read the sheet that `read_options` selects by name or one-based number, or else the only data sheet."""
    try:
        workbook = calamine.load_workbook(io.BytesIO(source.read_bytes() if isinstance(source, Path) else source))
        sheet_names, sheet = workbook.sheet_names, str(1 if read_options.sheet is None else read_options.sheet)
        if read_options.sheet is None and len(sheet_names) > 1:
            return _read_single_data_sheet(workbook, read_options)
        if read_options.sheet is not None and sheet in sheet_names:
            return _read_sheet(workbook, sheet, read_options)
        if sheet.isdecimal() and 1 <= int(sheet) <= len(sheet_names):
            return _read_sheet(workbook, sheet_names[int(sheet) - 1], read_options)
        raise build_unknown_name_error(sheet, sheet_names, "sheet")
    except calamine.CalamineError as error:
        raise InputError(f"The workbook is damaged, or is a zip archive to unpack first: {error}.") from None


def _read_single_data_sheet(workbook: calamine.CalamineWorkbook, read_options: ReadOptions) -> Table:
    """Read the only sheet with numeric data, preferring those with expected columns. Raise unless exactly one."""
    tables, error_messages = {}, []
    for name in workbook.sheet_names:
        try:
            tables[name] = _read_sheet(workbook, name, read_options)
        except InputError as error:
            error_messages.append(f"Sheet {name!r}: {error}")
    data_sheets = [name for name, table in tables.items() if _has_numeric_data(table)]
    matching_sheets = [
        name for name in data_sheets if read_options.expected_columns & set(map(normalize_name, tables[name].names))
    ] or data_sheets
    if len(matching_sheets) != 1:
        description = (
            f"tables in {format_list([repr(name) for name in matching_sheets])}"
            if matching_sheets
            else "no table of numbers"
        )
        raise InputError(
            " ".join([f"The workbook has {description}. Choose a sheet with --sheet (sheet=).", *error_messages[:2]])
        )
    return tables[matching_sheets[0]].add_ledger_entries(LedgerEntry("read", f"Read the sheet {matching_sheets[0]!r}."))


def _has_numeric_data(table: Table) -> bool:
    return len(table.names) > 1 and any(infer_column_kind(table, name) == "number" for name in table.names)


def _read_sheet(workbook: calamine.CalamineWorkbook, name: str, read_options: ReadOptions) -> Table:
    try:
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=True)
    except calamine.MergedCellsNotSupported:  # OpenDocument
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
    grid: list[list[Any]] = sheet.to_python(skip_empty_area=False, empty_as_none=True)
    _fill_merged_cells(grid, getattr(sheet, "merged_cell_ranges", None) or ())
    head = grid[: MAX_HEADER_SEARCH_ROWS + (read_options.skip_rows or 0)]
    header = find_header([[_as_text(cell) or "" for cell in row] for row in head], read_options)
    first_data_row = header.first_data_row
    numeric_cells, columns = {}, []
    for column_name, cells in zip(header.names, zip(*grid[first_data_row:])):
        numeric_cells[column_name] = pl.Series(
            [cell if type(cell) in (int, float) else None for cell in cells], dtype=pl.Float64
        )
        all_numeric = numeric_cells[column_name].null_count() == cells.count(None)
        columns.append(
            numeric_cells[column_name] if all_numeric else pl.Series(list(map(_as_text, cells)), dtype=pl.String)
        )
    body = Table.from_columns(columns, header.names).frame
    table = next(iter_body_tables(header, [body], read_options=read_options, origin="workbook"))
    for column_name in table.names:
        if (
            table.get_column(column_name).dtype == pl.String
            and normalize_name(column_name) not in read_options.text_columns
        ):
            table = _restore_numeric_cells(
                table, column_name, numeric_cells[column_name].gather(table.row_numbers - first_data_row - 1)
            )
    return table


def _fill_merged_cells(grid: list[list[Any]], merged_ranges: Any) -> None:
    """Copy each merged cell's value down its rows, modifying `grid` in place.

    A merged cell above several column names is prefixed to them if they would otherwise be duplicates.
    """
    head = [row.copy() for row in grid[:MAX_HEADER_SEARCH_ROWS]]
    for (top, left), (bottom, right) in merged_ranges:
        for row in grid[top + 1 : bottom + 1]:
            row[left : left + 1] = grid[top][left : left + 1]
        row_below = head[bottom + 1] if bottom + 1 < len(head) and right > left else []
        row_below = [] if any(type(cell) in (int, float) for cell in row_below) else row_below  # a row of data
        names = row_below[left : right + 1]
        if all(isinstance(name, str) for name in names) and any(
            row_below.count(name) > names.count(name) for name in names
        ):
            grid[bottom + 1][left : right + 1] = [f"{head[top][left]} {name}" for name in names]


def _as_text(cell: Any) -> str | None:
    return None if cell is None else repr(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)


def _restore_numeric_cells(table: Table, name: str, numeric_cells: pl.Series) -> Table:
    """Parse only the text cells of the mixed column `name`, so that 1.001 in a numeric cell never becomes 1001.

    `numeric_cells` holds the values of the numeric cells, and null elsewhere.
    """
    if not numeric_cells.count():
        return table
    try:
        parsed = read_numbers(
            table.assign_columns({name: table.get_column(name).set(numeric_cells.is_not_null(), None)}), name
        )
    except InputError:
        parsed = None
    if parsed is None or (parsed.unit or "").isalpha():
        # The column stays text. A fourth decimal stops a numeric cell's point from being read as a thousands separator.
        text = table.get_column(name)
        padded = text.str.replace(r"^(-?[1-9]\d{0,2}\.\d{3})$", "${1}0")
        return table.assign_columns({name: padded.zip_with(numeric_cells.is_not_null(), text)})
    message = f"Read the text in {name} as numbers, with {parsed.parsing_note}."
    entries = [LedgerEntry("recoded", message, (name,))] if parsed.parsing_note else []
    return replace(
        table.assign_columns({name: numeric_cells.fill_null(parsed.values)}), ledger=(*table.ledger, *entries)
    )
