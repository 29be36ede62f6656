"""SciPy sparse matrices as training data."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from collinea.core.rows import is_wide
from collinea.design.arrays import NamedArray, make_column_names, require_bounded
from collinea.design.sentinel_values import require_no_sentinels
from collinea.design.table_assembly import assemble_table
from collinea.io.frames import convert_array_to_table
from collinea.io.table import Table
from collinea.limits import MAX_ABS_VALUE, require_supported_shape
from collinea.options import PER_ROW_OPTIONS, Options
from collinea.parallel import split_into_chunks

_MAX_DENSE_CELLS = 1 << 22
"""A matrix with at most this many cells is converted to a dense array."""
_MAX_DENSITY = 1 / 6
"""Above this density, the dense form takes at most four times the memory and is faster to summarise."""
_PLACEHOLDER_COLUMN = "the matrix"


def should_stay_sparse(data: Any, options: Options) -> bool:
    """Return whether `data` is fitted in sparse form. Raise if its shape is not supported in the chosen form."""
    row_count, column_count = data.shape
    refers_to_columns = any(isinstance(getattr(options, option_name), str) for option_name in PER_ROW_OPTIONS)
    refers_to_columns |= bool(options.exclude or options.categorical or options.derived or options.reference)
    needs_table = options.absorb or (options.na_values and options.na_values.all_codes) or options.stream is False
    stays_sparse = (
        row_count * column_count > _MAX_DENSE_CELLS
        and data.nnz < _MAX_DENSITY * row_count * column_count
        and not is_wide(row_count, column_count)
    )
    stays_sparse = stays_sparse and not (refers_to_columns or needs_table)
    stays_sparse = stays_sparse and (options.missing in ("drop", "error") or not np.isnan(data.tocsr().data).any())
    require_supported_shape(row_count, column_count, in_memory=stays_sparse)
    return bool(stays_sparse)


def validate_sparse_matrix(data: Any, options: Options) -> Any:
    """Return a float64 CSR copy of `data` without duplicate entries, checked for oversized values and sentinels."""
    from scipy.sparse import csr_array

    x = csr_array(data, dtype=np.float64, copy=True)
    x.sum_duplicates()
    names = make_column_names(x.shape[1])
    for entry_index in np.flatnonzero(np.abs(x.data) > MAX_ABS_VALUE)[:1]:
        row = np.searchsorted(x.indptr, entry_index, side="right") - 1
        require_bounded(x[[row]].toarray(), names, np.array([row]))
    if options.na_values is None and np.nanmax(np.abs(x.data), initial=0.0) > 1:
        csc_matrix = x.tocsc()
        ranges = np.array([csc_matrix.nanmin(axis=0).toarray(), csc_matrix.nanmax(axis=0).toarray()])
        require_no_sentinels(ranges, lambda j: csc_matrix[:, [j]].toarray()[:, 0], names)
    return x


def build_placeholder_table(x: Any, options: Options) -> tuple[Table, Options]:
    """Return a table of the options given as arrays, such as the target, and the options that name its columns.

    A placeholder column stands for `x`, and is NaN in each row of `x` that has a missing value.
    """
    return assemble_table(NamedArray((x @ np.zeros(x.shape[1]))[:, None], (_PLACEHOLDER_COLUMN,)), options)


def stream_sparse_matrix(data: Any, options: Options) -> tuple[Callable[[], Iterator[Table]], Options]:
    """Return a function that yields `data` as dense tables, and options that name their columns."""
    x, names = data.tocsr(), make_column_names(data.shape[1])
    option_table, options = build_placeholder_table(x, options)

    def iter_tables() -> Iterator[Table]:
        for chunk in split_into_chunks(x.shape[0], max(_MAX_DENSE_CELLS // len(names), 4 * len(names))):
            yield convert_array_to_table(x[chunk].toarray(), names).assign_columns(
                option_table.drop_columns([_PLACEHOLDER_COLUMN]).take_rows(chunk).columns
            )

    return iter_tables, options
