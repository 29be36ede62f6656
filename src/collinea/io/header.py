"""Finding the header in a grid of cells: under titles, and above any subheader rows."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from collinea.errors import EmptyFileError, InputError
from collinea.io.numbers import find_numeric_cells
from collinea.io.read_options import ReadOptions
from collinea.io.subheaders import (
    MAX_SUBHEADER_ROWS,
    Subheader,
    detect_numeric_subheader,
    find_import_id_row,
    is_text_subheader,
    is_word,
)
from collinea.io.table import require_distinct_names
from collinea.ledger import LedgerEntry
from collinea.text import format_count, normalize_name

MAX_HEADER_SEARCH_ROWS = 60
"""The number of leading rows that are searched for the header."""

_UNNAMED_PATTERN = re.compile(r"|Unnamed: 0")
_NO_DATA_ROWS = "The file has a header but no rows of data."


@dataclass(frozen=True)
class Header:
    first_data_row: int
    """The zero-based index of the first data row in the grid."""
    names: list[str]
    """One for each column of the grid. A column with no name is called `column N`."""
    unnamed_columns: list[str]
    ledger: tuple[LedgerEntry, ...]


def find_header(head: Sequence[Sequence[str]], read_options: ReadOptions) -> Header:
    """Locate the column names and the first data row in `head`, the leading rows of a file."""
    grid = [[unicodedata.normalize("NFC", cell).strip() for cell in row] for row in head]
    filled_counts = [sum(map(bool, row)) for row in grid]
    candidates = [i for i in range(read_options.skip_rows or 0, len(grid)) if filled_counts[i]]
    if not candidates:
        raise EmptyFileError(
            "The file is empty." if not any(filled_counts) else "No rows are left after those skipped."
        )
    numeric_cells = find_numeric_cells(cell for row in grid for cell in row)
    row = (
        candidates[0]
        if read_options.skip_rows is not None
        else _find_header_row(grid, filled_counts, candidates, numeric_cells, read_options)
    )
    names, body_indices = grid[row], [i for i in candidates if i > row]
    if not (body := [grid[i] for i in body_indices]):
        raise EmptyFileError(_NO_DATA_ROWS)
    width = Counter(map(len, body)).most_common(1)[0][0]
    if width == len(names) + 1 and _has_row_names(body, numeric_cells, read_options):
        names = ["", *names]
    elif width == len(names) - 1 and names[0] == "#":  # as NumPy writes a header
        names = names[1:]
    if width > len(names) and sum(any(cells[len(names) :]) for cells in body) > len(body) / 2:
        raise InputError(
            f"The header in row {row + 1} has {format_count(len(names), 'name')}, "
            f"but the rows below have {width} cells. "
            "Check --delimiter and --skip-rows; a decimal comma needs quotes or another delimiter."
        )
    if numeric_cells.issuperset(filter(None, names)) and not _are_numeric_column_names(names, read_options):
        raise InputError(f"Row {row + 1} holds numbers where the column names should be. Add a header row.")
    ledger, first_data_row = [], row + 1
    if any(filled_counts[:row]):
        text = f"Skipped {format_count(row, 'row')} above the header, which is in row {row + 1}."
        ledger.append(LedgerEntry("read", text, rows=tuple(range(1, row + 1))))
    for index, subheader in zip(body_indices, _find_subheaders(names, body, numeric_cells, read_options)):
        if subheader.is_certain:
            text = f"Skipped row {index + 1}, which {subheader.description}."
            ledger.append(LedgerEntry("dropped rows", text, rows=tuple(range(first_data_row + 1, index + 2))))
            first_data_row = index + 1
        else:
            text = f"Kept row {index + 1}, which {subheader.description}. If it is a second header row, delete it."
            ledger.append(LedgerEntry("read", text, rows=(index + 1,), urgency="first"))
    names = [*names, *[""] * (max(width, len(names)) - len(names))]
    column_names = [f"column {j + 1}" if _UNNAMED_PATTERN.fullmatch(name) else name for j, name in enumerate(names)]
    require_distinct_names(column_names)
    unnamed = [column_name for column_name, name in zip(column_names, names) if column_name != name]
    return Header(first_data_row, column_names, unnamed, tuple(ledger))


def can_drop_row(row: dict[str, str], read_options: ReadOptions) -> bool:
    """Return whether `row` may be dropped. In prediction, that requires text where the model needs a number."""
    numeric_input_cells = [
        cell
        for name, cell in row.items()
        if normalize_name(name) in read_options.expected_columns
        and normalize_name(name) not in read_options.text_columns
    ]
    return not read_options.should_keep_rows or any(
        is_word(cell, read_options) for cell in set(numeric_input_cells) - find_numeric_cells(numeric_input_cells, True)
    )


def _find_subheaders(
    names: list[str], body: list[list[str]], numeric_cells: set[str], read_options: ReadOptions
) -> list[Subheader]:
    """Return one item for each leading row of `body` that belongs to the header. Only the last can be uncertain."""
    if (import_id_index := find_import_id_row(body)) is not None:
        if import_id_index == len(body) - 1:
            raise EmptyFileError(_NO_DATA_ROWS)
        question_rows = [Subheader("holds the question texts of a Qualtrics export")] * import_id_index
        return [*question_rows, Subheader("holds the import IDs of a Qualtrics export")]
    subheaders: list[Subheader] = []
    for index in range(min(MAX_SUBHEADER_ROWS, len(body) - 1)):
        rows = body[index:]
        if is_text_subheader(rows, numeric_cells, read_options) and can_drop_row(
            dict(zip(names, rows[0])), read_options
        ):
            subheaders.append(Subheader("has units or remarks and no numbers"))
            continue
        subheader = detect_numeric_subheader(rows, numeric_cells, read_options)
        subheaders += [subheader] if subheader else []
        if not (subheader and subheader.is_certain):
            break
    return subheaders


def _find_header_row(
    grid: list[list[str]],
    filled_counts: list[int],
    candidates: list[int],
    numeric_cells: set[str],
    read_options: ReadOptions,
) -> int:
    """Return the index of the header among the `candidates`, the indices of the non-empty rows of `grid`.

    A row with an expected column name is preferred. Otherwise it is the first row with nearly as many non-empty cells
    as the data rows have. `filled_counts` holds that count for each row.
    """
    body_counts = sorted(filled_counts[i] for i in candidates[len(candidates) // 2 :])
    width = body_counts[len(body_counts) // 2]
    full_rows = [i for i in candidates if filled_counts[i] >= max(min(width, 2), 0.75 * width - 0.5)] or candidates
    text_rows = [i for i in full_rows if numeric_cells.isdisjoint(grid[i])]
    possible_rows = (i for i in candidates if filled_counts[i] > 1 and (i <= full_rows[0] or i in text_rows))
    if matching_rows := [
        i for i in possible_rows if not read_options.expected_columns.isdisjoint(map(normalize_name, grid[i]))
    ]:
        return max(matching_rows, key=filled_counts.__getitem__)
    if full_rows[0] in text_rows and full_rows[0] + 1 in text_rows and len(text_rows) < len(full_rows):
        upper_cells, lower_cells = ([cell for cell in grid[i] if cell] for i in (full_rows[0], full_rows[0] + 1))
        if len(set(lower_cells)) == len(lower_cells) > len(set(upper_cells)):  # a row of group names above the names
            return full_rows[0] + 1
    return full_rows[0]


def _has_row_names(body: list[list[str]], numeric_cells: set[str], read_options: ReadOptions) -> bool:
    """Return whether the first column of `body` holds row names, for which R writes no header cell.

    With a comma delimiter, unsorted integers could instead be the integer parts of decimal-comma numbers.
    """
    first_cells = [cells[0] for cells in body]
    are_row_numbers = all(map(str.isdecimal, first_cells)) and len(set(first_cells)) == len(first_cells)
    are_row_numbers = are_row_numbers and (
        read_options.delimiter != "," or first_cells == sorted(first_cells, key=float)
    )
    return any(cells[-1] for cells in body) and (are_row_numbers or numeric_cells.isdisjoint(first_cells))


def _are_numeric_column_names(names: list[str], read_options: ReadOptions) -> bool:
    """Return whether numeric `names` are a header: expected names, or evenly spaced, as wavelengths or years are."""
    integers = [int(name) for name in names if name.isdecimal()]
    is_evenly_spaced = (
        len(integers) == sum(map(bool, names)) > 2 and len(set(np.diff(integers))) == 1 and integers[0] != integers[1]
    )
    return is_evenly_spaced or not read_options.expected_columns.isdisjoint(names)
