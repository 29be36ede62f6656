"""The files of Stata, SPSS and SAS. Needs the extra `collinea[readstat]`."""

import codecs
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

from collinea.errors import InputError
from collinea.io.read_options import ReadOptions
from collinea.io.statistical_dates import convert_dates
from collinea.io.table import Table
from collinea.scalars import format_level

_FORMATS = {
    rb"<stata_dta>|[\x68-\x73][\x01\x02]\x01\x00": ("Stata", "read_dta"),
    rb"\$FL[23]@\(#\)": ("SPSS", "read_sav"),
    rb"(?s).{40}ASCII SPSS PORT FILE": ("SPSS", "read_por"),
    rb"\x00{12}\xc2\xea\x81\x60": ("SAS", "read_sas7bdat"),
    rb"HEADER RECORD\*{7}LIB": ("SAS", "read_xport"),
}
_MAX_CELLS_PER_READ = 1 << 22
"""pyreadstat holds each cell as a Python object of about 32 bytes, so a file is parsed this many cells at a time."""
_MAX_SEQUENTIAL_READS = 16
"""Only Stata files can seek to a row. Each read of another format scans all earlier rows, so their count is bounded."""
_ICONV_NAMES = {"mac-roman": "macintosh", "euc_kr": "euc-kr", "euc_jp": "euc-jp", "utf-8-sig": "utf-8"}
"""Python's canonical codec names that iconv spells differently."""


def detect_statistical_format(signature: bytes) -> tuple[str, str] | None:
    """Return the program that writes files with this `signature` and the name of pyreadstat's reader, or None."""
    return next((file_format for magic, file_format in _FORMATS.items() if re.match(magic, signature)), None)


def read_statistical(
    source: Path | bytes, program: str, reader: str, read_options: ReadOptions,
    get_batch_rows: Callable[[int], int] | None = None,
) -> Iterator[Table]:  # fmt: skip
    """Yield the file in batches of `get_batch_rows(column_count)` rows or, without that function, as one table."""
    read_rows = _bind_reader(source, program, reader, read_options.encoding)
    metadata = read_rows(metadataonly=True)[1]
    column_count, row_count = max(metadata.number_columns, 1), metadata.number_rows
    rows_per_read = max(1, _MAX_CELLS_PER_READ // column_count)
    if reader != "read_dta":
        estimated_rows = row_count or _get_size(source) // (8 * column_count)
        rows_per_read = max(rows_per_read, estimated_rows // _MAX_SEQUENTIAL_READS)
    tables = _iter_tables(read_rows, program, rows_per_read, row_count)
    if get_batch_rows is None:
        yield Table.concatenate_tables(list(tables))
    else:
        for table in tables:
            yield from table.iter_batches(get_batch_rows(column_count))


def _get_size(source: Path | bytes) -> int:
    return source.stat().st_size if isinstance(source, Path) else len(source)


def _bind_reader(source: Path | bytes, program: str, reader: str, encoding: str | None) -> Callable[..., Any]:
    """Return pyreadstat's function `reader`, bound to `source`, with its errors translated."""
    try:
        import pyreadstat
    except ImportError:
        raise InputError(f"This is a {program} file. To read it, install Collinea with its extra [readstat].") from None
    options: dict[str, Any] = {"output_format": "polars", "disable_datetime_conversion": True}
    if encoding is not None and reader != "read_por":  # a portable file carries its own character table
        codec_name = codecs.lookup(encoding).name
        options["encoding"] = _ICONV_NAMES.get(codec_name, codec_name)

    def read_rows(**selection: Any) -> Any:
        try:
            file = source if isinstance(source, Path) else io.BytesIO(source)
            return getattr(pyreadstat, reader)(file, **options, **selection)
        except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError) as error:
            raise InputError(f"The {program} file is damaged or cannot be read ({error}).") from None

    return read_rows


def _iter_tables(
    read_rows: Callable[..., Any], program: str, rows_per_read: int, row_count: int | None
) -> Iterator[Table]:
    """Yield at least one table. `row_count` is None where the file's header does not state it."""
    first_row = 0
    while True:
        frame, metadata = read_rows(row_offset=first_row, row_limit=rows_per_read)
        if frame.height or not first_row:
            yield _build_table(frame, metadata, program, first_row)
        first_row += frame.height
        if frame.height < rows_per_read or first_row == row_count:
            return


def _build_table(frame: pl.DataFrame, metadata: Any, program: str, first_row: int) -> Table:
    """Apply the storage types, date formats and value labels in `metadata` to the raw numbers in `frame`."""
    columns, value_labels = [], {}
    for column in frame:
        name = column.name
        if column.dtype.is_numeric() or column.dtype == pl.Null:
            column = column.cast(pl.Float32) if metadata.readstat_variable_types[name] == "float" else column
            column = convert_dates(column, program, metadata.original_variable_types[name] or "")
        declared_labels = metadata.variable_value_labels.get(name, {})
        # In a numeric column, a code such as "a" is one of Stata's or SAS's tagged missing values.
        labels = {
            format_level(code).strip(): label.strip()
            for code, label in declared_labels.items()
            if isinstance(code, str) == (column.dtype == pl.String)
        }
        if labels and not column.dtype.is_temporal():
            value_labels[name] = labels
        columns.append(column)
    return replace(Table.from_columns(columns, frame.columns, first_row), value_labels=value_labels)
