"""Conversion of any input of `predict` to batches of encoded rows."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from collinea.core.arrays import is_sparse
from collinea.design.arrays import (
    NamedArray,
    are_values_bounded,
    as_record,
    is_plain_array,
    is_sparse_matrix,
)
from collinea.design.design import Design
from collinea.design.new_rows import NewRows, build_read_options, impute_or_flag_missing, select_named_columns
from collinea.io.read_options import ReadOptions
from collinea.parallel import split_into_chunks

_MIN_BATCH_CELLS = 1 << 21


def encode_new_rows(data: Any, design: Design, read_options: ReadOptions, used_design: Design | None = None) -> NewRows:
    """Return all of `data` as one batch. The arguments are those of `iter_new_rows`."""
    [rows] = iter_new_rows(data, design, read_options, used_design)
    return rows


def iter_new_rows(
    data: Any,
    design: Design,
    read_options: ReadOptions,
    used_design: Design | None = None,
    column_count: int | None = None,
) -> Iterator[NewRows]:
    """Yield consecutive batches of `data`, at least one, in the model columns of `used_design`.

    Args:
        data: A table, which is matched by name. Or an array with the inputs of `design` in order, its model columns,
            or the inputs of `used_design`.
        design: The fitted model's whole design.
        read_options: Options for reading a file.
        used_design: The part of `design` whose inputs are required. By default, all of it.
        column_count: The model columns that the caller will hold for each row, which bounds the size of a batch.
            Without it there is one batch.
    """
    used_design = used_design or design
    if isinstance(data, NamedArray) and data.names == design.columns:
        data = data.values
    data, required_inputs = _as_rows(data, design), design.get_ordered_inputs(used_design)
    width = data.shape[1] if len(getattr(data, "shape", ())) == 2 else None
    has_only_used_inputs = width == len(required_inputs) != len(design.inputs) and not _is_encoded(
        data, design, read_options
    )
    given_design = used_design if has_only_used_inputs else design
    if _is_encoded(data, given_design, read_options) and (
        not has_only_used_inputs or required_inputs == list(used_design.columns)
    ):
        return _iter_array_batches(data, given_design.columns, used_design, column_count)
    from collinea.design.new_tables import iter_table_batches
    from collinea.design.table_assembly import as_table

    table = as_table(
        data, build_read_options(design, read_options), required_inputs if has_only_used_inputs else design.inputs
    )
    if not table.names:  # a table with no columns does not know its length
        table = as_table(np.zeros((len(data), 1)), read_options, [""])
    batch_slices = split_into_batches(len(table), len(table) * len(table.names), column_count)
    return iter_table_batches(table, design, used_design, read_options, batch_slices)


def split_into_batches(row_count: int, input_cell_count: int, column_count: int | None) -> list[slice]:
    """Return slices of the rows whose `column_count` model columns take no more memory than the input does."""
    if column_count is None:
        return [slice(0, row_count)]
    return split_into_chunks(row_count, max(_MIN_BATCH_CELLS, input_cell_count) // max(column_count, 1))


def _iter_array_batches(
    data: Any, columns: tuple[str, ...], used_design: Design, column_count: int | None
) -> Iterator[NewRows]:
    """Yield batches of `data`, which holds the model `columns`.

    Only a sparse matrix that missing values force to be dense is split into several batches.
    """
    x = (data.tocsr() if is_sparse(data) else data).astype(np.float64, copy=False)
    row_numbers = np.arange(x.shape[0])
    is_densified = is_sparse(x) and not are_values_bounded(x)
    for rows in split_into_batches(len(row_numbers), x.size, column_count if is_densified else None):
        get_columns = partial(select_named_columns, x[rows] if is_densified else x, columns)
        yield impute_or_flag_missing(
            NewRows(get_columns(used_design.columns), row_numbers[rows], get_columns), used_design, []
        )


def _is_encoded(data: Any, design: Design, read_options: ReadOptions) -> bool:
    """Return whether `data` is a numeric array of the model columns, which needs no further encoding."""
    if not (is_plain_array(data, 2) or is_sparse_matrix(data)) or data.shape[1] != len(design.columns):
        return False
    if design.absorbed or design.response.offset:
        return False
    missing_codes = read_options.na_values or design.na_values
    needs_parsing = (
        design.column_components or (missing_codes and missing_codes.all_codes) or "%" in design.units.values()
    )
    return data.shape[1] != len(design.inputs) or not needs_parsing


def _as_rows(data: Any, design: Design) -> Any:
    """Wrap a single row as a one-row list or array, and convert a list of lists to an array."""
    if (record := as_record(data)) is not None:
        return [record]
    if isinstance(data, list | tuple) and data and not isinstance(data[0], Mapping):
        with suppress(ValueError):  # rows of different lengths are reported later
            data = np.array(data, dtype=None if np.asarray(data).dtype.kind in "fiub" else object)
    is_one_row = (isinstance(data, np.ndarray) or is_sparse(data)) and data.ndim == 1 and len(design.inputs) > 1
    return data.reshape(1, -1) if is_one_row else data
