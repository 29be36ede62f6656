"""Reading of delimited text files, whole or in batches."""

import codecs
import csv
import io
import itertools
import mmap
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import chardet
import clevercsv
import numpy as np
import polars as pl

from collinea.errors import InputError
from collinea.io.body import iter_body_tables
from collinea.io.columns import are_category_codes
from collinea.io.compression import open_decompressed
from collinea.io.header import MAX_HEADER_SEARCH_ROWS, Header, find_header
from collinea.io.numbers import MISSING_NUMBER_PATTERN, detect_decimal_marks
from collinea.io.read_options import ReadOptions
from collinea.io.table import Table
from collinea.ledger import LedgerEntry
from collinea.limits import MAX_ROW_LENGTH, check_row_length
from collinea.text import normalize_name

_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
_SELF_EVIDENT_ENCODINGS = ("utf-8", "utf-16")
"""Valid UTF-8 is rarely anything else, and chardet answers `utf-16` only for a byte order mark."""
_ENCODING_SAMPLE_BYTES = 1 << 23
_DIALECT_SAMPLE_CHARACTERS = 20_000
_MIN_LAST_BLOCK_BYTES = 4096
"""The last block holds at least this much text, so that a footer is never cut in two."""

_PLAIN_DECIMAL_PATTERN = re.compile(r"(?m)^-?\d+\.(?:\d{1,2}|\d{4,})$")
_MISSING_CELL = re.compile(MISSING_NUMBER_PATTERN)

ColumnDtypes = list[type[pl.DataType]]

csv.field_size_limit(max(MAX_ROW_LENGTH, csv.field_size_limit()))


def read_delimited(source: Path | bytes, read_options: ReadOptions, block_size: int | None = None) -> Iterator[Table]:
    """Yield the file as one table or, given `block_size`, as one table per block of about that many characters."""
    with open_decompressed(source) as binary_file:
        sample = binary_file.read(_ENCODING_SAMPLE_BYTES + 4)
    if sample[257:].startswith((b"ustar\0", b"ustar  \0")):
        raise InputError("This is a tar archive. Unpack it first.")
    detected_encoding = chardet.detect(sample, include_encodings=_ENCODINGS, max_bytes=_ENCODING_SAMPLE_BYTES)[
        "encoding"
    ]
    encoding = codecs.lookup(read_options.encoding or detected_encoding or "utf-8").name.replace("utf-8-sig", "utf-8")
    with io.TextIOWrapper(open_decompressed(source), "utf-8-sig" if encoding == "utf-8" else encoding) as text:
        max_head_lines = MAX_HEADER_SEARCH_ROWS + (read_options.skip_rows or 0)
        lines = list(
            map(check_row_length, itertools.islice(iter(lambda: text.readline(MAX_ROW_LENGTH + 1), ""), max_head_lines))
        )
        delimiter = read_options.delimiter or _detect_delimiter(lines[read_options.skip_rows or 0 :])
        records = _make_csv_reader(lines, delimiter, strict=False)
        head, end_line_numbers = zip(*((record, records.line_num) for record in records)) if lines else ((), ())
        header = find_header(head, read_options.replace_options(delimiter=delimiter))
        if not read_options.encoding and encoding not in _SELF_EVIDENT_ENCODINGS:
            header = _report_assumed_encoding(header, encoding, read_options)
        header_line_count = end_line_numbers[header.first_data_row - 1]
        dtypes = _infer_dtypes(header, head[header.first_data_row :], read_options)
        is_direct_read_candidate = block_size is None and encoding == "utf-8" and text.newlines in ("\n", "\r\n")

        if (
            is_direct_read_candidate
            and isinstance(source, Path)
            and _can_read_directly(source, lines[:header_line_count], delimiter)
        ):
            bodies: Iterable[pl.DataFrame] = [
                _parse_block(source, header_line_count, delimiter, dtypes, header.first_data_row + 1)
            ]
        else:
            bodies = _iter_body_frames(
                text, "".join(lines[header_line_count:]), block_size, delimiter, dtypes, header.first_data_row + 1
            )
        yield from iter_body_tables(
            header, bodies, read_options=read_options, origin="text", is_decimal_point_default=delimiter != ";"
        )


def _report_assumed_encoding(header: Header, encoding: str, read_options: ReadOptions) -> Header:
    """Add a ledger entry that names `encoding`, or raise if it is the likely reason that an expected name is absent."""
    text = (
        f"The text is not UTF-8, so the encoding {encoding} was assumed. If names or labels look wrong, give the "
        "file's own, such as encoding='cp1251' or encoding='gbk'."
    )
    non_ascii_names = [name for name in header.names if not name.isascii()]
    expects_non_ascii = not all(name.isascii() for name in read_options.expected_columns)
    if (
        non_ascii_names
        and expects_non_ascii
        and read_options.expected_columns.isdisjoint(map(normalize_name, header.names))
    ):
        raise InputError(f"The header lacks the requested columns, and has {non_ascii_names[0]!r}. {text}")
    return replace(header, ledger=(LedgerEntry("read", text), *header.ledger))


def _make_csv_reader(lines: Sequence[str], delimiter: str, strict: bool) -> Any:
    if delimiter == " ":
        # R, which writes most such files, escapes a quote with a backslash.
        lines = [line.replace("\t", " ").replace('\\"', '""').strip() + "\n" for line in lines]
    # Removes the spaces after a closing quote. A quoted cell is matched whole, so that its own text is not changed.
    escaped_delimiter = re.escape(delimiter.strip())
    padded_quote_pattern = re.compile(
        rf'((?<![^{escaped_delimiter} ])"(?:[^"]++|"")*+"|")(?: +(?=[{escaped_delimiter}\n]))?'
    )
    return csv.reader(
        (padded_quote_pattern.sub(r"\1", line) for line in lines),
        delimiter=delimiter,
        skipinitialspace=True,
        strict=strict,
    )


def _detect_delimiter(lines: list[str]) -> str:
    lines = [line[:_DIALECT_SAMPLE_CHARACTERS].strip("\n ") for line in lines if line.strip()]
    lines = lines[: max(2, sum(size <= _DIALECT_SAMPLE_CHARACTERS for size in itertools.accumulate(map(len, lines))))]
    unquoted_lines = re.sub(r'(?<![^,;\t| \n])(?:"[^"]*(?:"|\Z))+', "a", "\n".join(lines)).split("\n")
    # Unlike a decimal comma, a delimiter also occurs in the header.
    text_lines = [line for line in unquoted_lines if re.search(r"[^\W\d_eE]", line)] or unquoted_lines
    candidates = [candidate for candidate in ",;\t|" if any(candidate in line for line in text_lines)]

    def is_in_majority_of_lines(candidate: str) -> bool:
        return 2 * sum(candidate in line for line in unquoted_lines) > len(unquoted_lines)

    if is_in_majority_of_lines(" ") and not any(map(is_in_majority_of_lines, candidates)):
        return " "
    if len(candidates) < 2:
        return candidates[0] if candidates else ","
    dialect = clevercsv.Detector().detect("\n".join(unquoted_lines).replace("\0", ""), delimiters=candidates)
    if dialect is None or not dialect.delimiter:
        raise InputError("Cannot tell what separates the cells. Say so with --delimiter (delimiter= in Python).")
    return str(dialect.delimiter)


def _has_standard_quoting(text: bytes | mmap.mmap, start: int, delimiter: str) -> bool:
    """Return whether, from offset `start`, quotes enclose only whole cells (RFC 4180). polars misparses other text."""
    escaped_delimiter = re.escape(delimiter).encode()
    standard_pattern = rb'(?:[^"]*+(?<![^%b\n])(?:"[^"]*+")++(?![^%b\r\n]))*+[^"]*+' % (
        escaped_delimiter,
        escaped_delimiter,
    )
    return delimiter != " " and (
        text.find(b'"', start) < 0 or bool(re.compile(standard_pattern).fullmatch(text, start))
    )


def _can_read_directly(path: Path, header_lines: list[str], delimiter: str) -> bool:
    """Return whether polars can parse `path` itself: it is uncompressed, and its data rows have standard quoting."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        raw_lines = [text.readline().decode("utf-8-sig", "replace").rstrip() for _ in header_lines]
        is_uncompressed = raw_lines == [line.rstrip() for line in header_lines] and text[:1] not in b"x("
        return is_uncompressed and _has_standard_quoting(text, text.tell(), delimiter)


def _iter_body_frames(
    text: IO[str], buffered_text: str, block_size: int | None, delimiter: str, dtypes: ColumnDtypes, row_number: int
) -> Iterator[pl.DataFrame]:
    """Yield frames of complete rows from `buffered_text` and then `text`, about `block_size` characters at a time.

    `row_number` is the number of the first row, for error messages.
    """
    # A block starts with the line end before it. polars would take one that starts with x^ for a zlib stream.
    pending, is_last_block = b"\n" + buffered_text.encode(), False
    while not is_last_block:
        chunk = text.read(block_size or -1)
        is_last_block, block = block_size is None or len(chunk) < block_size, pending + chunk.encode()
        end = len(block) if is_last_block else max(block.rfind(b"\n", 0, -_MIN_LAST_BLOCK_BYTES), 0)
        block, pending = block[: end + 1], block[end:]
        if not _has_standard_quoting(block, 0, delimiter):
            block, unfinished = _normalize_quoting(
                block[1:].decode(), delimiter, len(dtypes), row_number, is_last_block
            )
            pending = b"\n" + unfinished.encode() + pending[1:]
        check_row_length(pending)
        if is_last_block or len(block) > 1:
            yield (frame := _parse_block(block, 1, delimiter, dtypes, row_number))
            row_number += frame.height


def _normalize_quoting(
    text: str, delimiter: str, column_count: int, row_number: int, is_last_block: bool
) -> tuple[bytes, str]:
    """Return the complete rows of `text` with standard quoting, and the start of a row that the next block finishes."""
    lines, output, parsed_line_count = io.StringIO(text).readlines(), io.StringIO(), 0
    records, writer = _make_csv_reader(lines, delimiter, strict=True), csv.writer(output, delimiter=delimiter)
    try:
        for record in records:
            if (
                delimiter == " "
                and 1 < len(record) < column_count
                and any(map(str.isdigit, record[0] + record[-1][:2]))
            ):
                raise InputError(f"Row {row_number} lacks a cell, and spaces cannot show which. Write NA in its place.")
            writer.writerow(record)
            parsed_line_count, row_number = records.line_num, row_number + 1
    except csv.Error:
        if (
            is_last_block
            or records.line_num < len(lines)
            or sum(map(len, lines[parsed_line_count:])) > MAX_ROW_LENGTH // 2
        ):
            raise _make_unclosed_quote_error(row_number) from None
    return b"\n" + output.getvalue().encode(), "".join(lines[parsed_line_count:])


def _make_unclosed_quote_error(row_number: int) -> InputError:
    return InputError(f"Row {row_number} opens a quote that is not closed at the end of its cell. Close or remove it.")


def _infer_dtypes(header: Header, head: Sequence[list[str]], read_options: ReadOptions) -> ColumnDtypes:
    """Return a numeric dtype for each column whose first rows are plain numbers, and `pl.String` for the others.

    polars can then parse those columns while reading.
    """
    column_count = len(header.names)
    rows = [(row + [""] * column_count)[:column_count] for row in head[:20]]
    cells = [cell for row in rows for cell in row]
    series = pl.Series(cells, dtype=pl.String)
    is_finite = np.isfinite(series.cast(pl.Float64, strict=False).to_numpy())
    is_missing = np.array(
        [not is_number and bool(_MISSING_CELL.match(cell)) for cell, is_number in zip(cells, is_finite.tolist())],
        dtype=bool,
    )
    series.scatter(np.flatnonzero(is_missing), None)
    has_decimal_points = read_options.decimal == "." or (
        read_options.decimal is None and _has_decimal_points(series.head(20_000))
    )
    numeric_dtype = pl.Float64 if has_decimal_points else pl.Int64
    is_parsed = ~np.isnan(series.cast(numeric_dtype, strict=False).to_numpy()).reshape(-1, column_count)
    is_plain_column = is_parsed.any(axis=0) & (is_parsed | is_missing.reshape(-1, column_count)).all(axis=0)
    for j in np.flatnonzero(is_plain_column):
        if "E" in "".join(cells[j::column_count]):
            is_plain_column[j] = not are_category_codes(series[j::column_count].drop_nulls())
    return [
        numeric_dtype if is_plain and normalize_name(name) not in read_options.text_columns else pl.String
        for name, is_plain in zip(header.names, is_plain_column)
    ]


def _has_decimal_points(cells: pl.Series) -> bool:
    """Return whether `cells` use decimal points. Without commas, one cell such as 0.25 avoids the full parser."""
    text = "\n".join(filter(None, cells.to_list()))
    is_plain = bool(_PLAIN_DECIMAL_PATTERN.search(text)) and not re.search(r",|\..*\.", text)
    return is_plain or detect_decimal_marks(cells)[0] == {"."}


def _parse_block(
    block: Path | bytes, skip_lines: int, delimiter: str, dtypes: ColumnDtypes, row_number: int
) -> pl.DataFrame:
    """Parse `block` after its first `skip_lines` lines. Raise `InputError` on extra cells or an unclosed quote.

    `row_number` is the number of the first row, for error messages.
    """

    def read_columns(dtypes: ColumnDtypes, columns: list[int] | None = None) -> pl.DataFrame:
        return pl.read_csv(
            block, has_header=False, separator=delimiter, skip_lines=skip_lines, columns=columns, glob=False,
            schema={str(j): dtype for j, dtype in enumerate(dtypes)}, ignore_errors=True, missing_columns="insert",
            extra_columns="ignore", truncate_ragged_lines=True,
        )  # fmt: skip

    column_count = len(dtypes)
    frame = read_columns([*dtypes, pl.String, pl.String])
    # A column that is not plain numbers throughout is read again as text, for `parse_numbers` to interpret.
    if null_column_indices := [
        j for j in range(column_count) if dtypes[j] != pl.String and frame.to_series(j).has_nulls()
    ]:
        text_frame = read_columns([pl.String] * column_count, null_column_indices)
        frame = frame.with_columns(
            text_column for text_column in text_frame if text_column.count() > frame[text_column.name].count()
        )
    columns = frame.get_columns()
    extra_cells = [
        column.str.strip_chars() != "" for column in columns[column_count:] if column.null_count() < len(column)
    ]
    if extra_indices := [index for is_filled in extra_cells for index in is_filled.arg_true().head(1)]:
        raise InputError(
            f"Row {row_number + min(extra_indices)} has more cells than the {column_count} of the header. "
            f"A cell that contains {delimiter!r} needs quotes around it; or check --delimiter."
        )
    frame = pl.DataFrame(columns[:column_count])
    may_have_quotes = isinstance(block, Path) or b'"' in block
    for column in (column for column in columns[:column_count] if may_have_quotes and column.dtype == pl.String):
        prefix, suffix = delimiter * int(column.name), delimiter * (column_count - 1 - int(column.name))
        for row_index in column.str.contains("\n", literal=True).arg_true():
            if _are_data_rows(
                [line.split(delimiter) for line in (prefix + column[row_index] + suffix).splitlines()], column_count
            ):
                raise _make_unclosed_quote_error(row_number + row_index)
    return frame


def _are_data_rows(lines: list[list[str]], column_count: int) -> bool:
    """Return whether the `lines` of a multi-line cell look like data rows that two unmatched quotes have merged."""
    complete_rows = [cells for cells in lines if len(cells) == column_count]
    return 2 * len(complete_rows) > len(lines) and any(
        cell[:1].isdigit() and cell[-1].isdigit() for cells in complete_rows for cell in cells
    )
