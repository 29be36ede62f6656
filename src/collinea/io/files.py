"""Files of any supported format, recognised by their first bytes."""

import csv
import io
import lzma
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import polars as pl

from collinea.errors import InputError
from collinea.io.category_orders import apply_category_orders, read_category_orders
from collinea.io.compression import measure_decompressed_size, read_signature
from collinea.io.frames import convert_frame_to_table
from collinea.io.read_options import PathLike, ReadOptions
from collinea.io.row_order import iter_reproducible_batches
from collinea.io.statistical import detect_statistical_format, read_statistical
from collinea.io.table import Table
from collinea.limits import require_memory

_PARQUET_SIGNATURE = b"PAR1"
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_POLARS_ERRORS = (pl.exceptions.PolarsError, pl.exceptions.PanicException)
_READ_ERRORS = (OSError, UnicodeError, EOFError, zlib.error, lzma.LZMAError, csv.Error, *_POLARS_ERRORS)

BatchSizeFunction = Callable[[int], int]
"""Returns the row count of a batch, given the column count."""


@contextmanager
def translate_read_errors(name: object) -> Iterator[None]:
    """Convert read errors to an `InputError` whose message starts with the file's `name`."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{name}: {error}") from None
    except FileNotFoundError:
        raise InputError(f"{name}: there is no such file.") from None
    except _READ_ERRORS as error:
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0]
        if isinstance(error, UnicodeError) or "invalid utf-8" in cause:
            advice = "If it is text, give its --encoding. Unpack an archive, or read another format into a frame,"
            raise InputError(f"{name}: the text cannot be decoded ({cause}). {advice} first.") from None
        raise InputError(f"{name}: the file is damaged or cannot be read ({cause}).") from None


def is_parquet(source: Path | bytes) -> bool:
    return read_signature(source).startswith(_PARQUET_SIGNATURE)


def read_parquet_shape(path: Path) -> tuple[int, int] | None:
    """Return the row and column counts of a Parquet file, or None for another format."""
    with translate_read_errors(path):
        if not is_parquet(path):
            return None
        frame = pl.scan_parquet(path, glob=False)
        return frame.select(pl.len()).collect().item(), len(frame.collect_schema())


def estimate_loaded_size(path: Path, max_bytes: int) -> int:
    """Estimate the size in bytes of the loaded file. A result above `max_bytes` may be only a lower bound."""
    if shape := read_parquet_shape(path):
        return 8 * shape[0] * shape[1]
    with translate_read_errors(path):
        return measure_decompressed_size(path, max_bytes)


def read_table(path: PathLike, read_options: ReadOptions) -> Table:
    """Read a whole file. The path '-' is standard input."""
    with translate_read_errors("standard input" if path == "-" else path):
        source: Path | bytes = Path(path).expanduser()
        if path == "-":
            source = sys.stdin.buffer.read()
        elif isinstance(source, Path) and source.is_file():
            require_memory(3 * source.stat().st_size, "Reading it whole", "Stream it with summarize().")
        else:
            source = Path(path).read_bytes()  # a pipe can be read only once
        [table] = _read_tables(source, read_options, None)
        return replace(table, read_options=read_options)


def read_batches(path: Path, read_options: ReadOptions, get_batch_rows: BatchSizeFunction) -> Iterator[Table]:
    with translate_read_errors(path):
        yield from (
            replace(table, read_options=read_options) for table in _read_tables(path, read_options, get_batch_rows)
        )


def _read_tables(
    source: Path | bytes, read_options: ReadOptions, get_batch_rows: BatchSizeFunction | None
) -> Iterator[Table]:
    signature = read_signature(source)
    if signature.startswith(_PARQUET_SIGNATURE):
        file = source if isinstance(source, Path) else io.BytesIO(source)
        metadata = pl.read_parquet_metadata(file).get("pandas")
        category_orders, notes = read_category_orders(file, metadata)
        for table in iter_lazy_batches(pl.scan_parquet(file, glob=False), read_options, get_batch_rows, metadata):
            yield apply_category_orders(table, category_orders).add_ledger_entries(*notes)
    elif signature.startswith(_WORKBOOK_SIGNATURES):
        from collinea.io.workbook import read_workbook

        yield read_workbook(source, read_options)
    elif statistical_format := detect_statistical_format(signature):
        yield from read_statistical(source, *statistical_format, read_options, get_batch_rows)
    else:
        from collinea.io.delimited import read_delimited

        yield from read_delimited(source, read_options, None if get_batch_rows is None else 4 * get_batch_rows(1))


def iter_lazy_batches(
    frame: pl.LazyFrame,
    read_options: ReadOptions,
    get_batch_rows: BatchSizeFunction | None,
    pandas_metadata: str | None = None,
) -> Iterator[Table]:
    """Yield the result of the query `frame` in batches, or as one table if `get_batch_rows` is None."""
    batches: Iterable[pl.DataFrame]
    if get_batch_rows is None:
        batches = [frame.collect()]
    elif read_options.should_keep_rows:  # predictions follow the order in which the query returns its rows
        batches = frame.collect_batches(chunk_size=get_batch_rows(len(frame.collect_schema())))
    else:
        batches = iter_reproducible_batches(frame, get_batch_rows(len(frame.collect_schema())))
    first_row = 0
    for batch in batches:
        yield replace(convert_frame_to_table(batch, first_row, pandas_metadata), read_options=read_options)
        first_row += batch.height
