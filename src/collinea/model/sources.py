"""New rows from a source that is read in batches: a directory, a glob, a large file, or a sequence of tables."""

import os
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from collinea.design.design import Design
from collinea.design.new_data import iter_new_rows
from collinea.design.new_rows import NewRows, build_read_options
from collinea.errors import InputError
from collinea.io.read_options import ReadOptions
from collinea.streaming.sources import Source, build_source, is_streamed

if TYPE_CHECKING:
    from collinea.io.table import Table


def iter_source_rows(
    data: Any, design: Design, read_options: ReadOptions, used_design: Design, column_count: int | None
) -> Iterator[NewRows]:
    """Yield the encoded rows of any `data`, in order. The arguments are those of `iter_new_rows`."""
    if not _is_batched_source(data):
        yield from iter_new_rows(data, design, read_options, used_design, column_count)
        return
    from collinea.io.files import translate_read_errors

    source = build_source(data, build_read_options(design, read_options))
    first_row = 0
    for name, table in iter_source_tables(source, is_joined=column_count is None or used_design.has_lags):
        if len(source.paths) != 1:  # per-file numbers would repeat, so number the rows as in the output
            table = replace(table, row_numbers=np.arange(first_row, first_row + len(table)))
        if len(table):
            with translate_read_errors(name):
                yield from iter_new_rows(table, design, read_options, used_design, column_count)
        first_row += len(table)
    if not first_row:
        raise InputError("The source has no rows to predict.")


def _is_batched_source(data: Any) -> bool:
    """Return whether `data` is read in batches. A list of strings is one row of labels, unless all name files."""
    if isinstance(data, list | tuple) and data and isinstance(data[0], str):
        return all(isinstance(item, str | os.PathLike) and os.path.isfile(item) for item in data)  # noqa: PTH113
    return is_streamed(data)


def iter_source_tables(source: Source, is_joined: bool) -> Iterator[tuple[str, Table]]:
    """Yield each table of `source` with its partition's name. If `is_joined`, as lags require, yield only one."""
    from collinea.io.table import Table

    partitions = (
        replace(partition, content=partition.content.compute()) if source.is_dask else partition
        for partition in source.partitions
    )
    named_tables = ((partition.name, table) for partition in partitions for table in partition.iter_tables())
    if not is_joined:
        yield from named_tables
    elif len(all_tables := list(named_tables)) < 2:
        yield from all_tables
    else:
        tables = [table for _, table in all_tables if len(table)] or [all_tables[0][1]]
        ledger = tuple(entry for _, table in all_tables for entry in table.ledger)
        yield "the rows", replace(Table.concatenate_tables(tables), ledger=ledger)
