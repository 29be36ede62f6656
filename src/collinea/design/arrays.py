"""Detection and validation of numeric arrays. This module imports no data frame library."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from collinea.core.arrays import FloatArray, IntArray, is_sparse
from collinea.core.sufficient_statistics import MAX_CHUNK_ELEMENTS
from collinea.errors import InputError
from collinea.limits import MAX_ABS_VALUE
from collinea.parallel import map_in_parallel, split_into_chunks


@dataclass(frozen=True)
class NamedArray:
    """An array whose columns have names."""

    values: FloatArray
    names: tuple[str, ...]


@lru_cache(maxsize=4)
def make_column_names(column_count: int) -> tuple[str, ...]:
    return tuple(f"x{j}" for j in range(1, column_count + 1))


def is_plain_array(data: object, dimension_count: int) -> bool:
    """Return whether `data` is a real or boolean `np.ndarray`, not a subclass, with `dimension_count` axes."""
    return type(data) is np.ndarray and data.ndim == dimension_count and data.dtype.kind in "fiub"


def is_sparse_matrix(data: Any) -> bool:
    return is_sparse(data) and data.ndim == 2 and data.dtype.kind in "fiub"


def as_record(data: Any) -> Mapping[Any, Any] | None:
    """Return `data` as one row by column name if it is a mapping with a scalar or a pandas Series, else None."""
    if isinstance(data, Mapping):
        has_scalar = any(isinstance(value, str) or not hasattr(value, "__len__") for value in data.values())
        return data if has_scalar or not data else None
    is_series = getattr(data, "ndim", 0) == 1 and hasattr(getattr(data, "index", None), "equals")
    return data.to_dict() if is_series else None


def are_values_bounded(values: FloatArray) -> bool:
    """Return whether the sum of squares of `values` proves that none is NaN, infinite or above `MAX_ABS_VALUE`.

    This is a fast single-pass screen. False does not imply that any single value exceeds the limit.
    """
    flat: Any = values.ravel(order="K") if isinstance(values, np.ndarray) else values.data
    sums_of_squares = map_in_parallel(
        lambda chunk: np.vdot(flat[chunk], flat[chunk]), split_into_chunks(len(flat), 16 * MAX_CHUNK_ELEMENTS)
    )
    return sum(map(float, sums_of_squares)) < MAX_ABS_VALUE**2


def require_bounded(values: FloatArray, names: Sequence[str], row_numbers: IntArray) -> None:
    """Raise `InputError` for the first element of the matrix `values` above `MAX_ABS_VALUE` in magnitude.

    NaN passes.
    """
    for row, column in np.argwhere(np.abs(values) > MAX_ABS_VALUE)[:1]:
        value = values[row, column]
        description = (
            "an infinite value" if np.isinf(value) else f"the value {value:g}, past the limit of {MAX_ABS_VALUE:g},"
        )
        raise InputError(
            f"Column {names[column]!r} has {description} in row {row_numbers[row]}. Correct it, or make it missing."
        )
