"""Sparse rows. Statistics are computed from the sparse matrix, which is densified only one batch at a time."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from collinea.core.arrays import FloatArray, IntArray, as_read_only
from collinea.core.compiled import strict_kernel
from collinea.core.rows import Rows
from collinea.core.sufficient_statistics import allocate_moments
from collinea.core.training_sets import TrainingSets
from collinea.parallel import map_in_parallel

_MAX_UNCENTRED_DENSITY = 0.25
"""A column is centred if more than this fraction of a training set's weight is on its non-zero values.

Below that, subtracting the squared mean from the uncentred Gram matrix is numerically safe.
"""


@dataclass(frozen=True)
class SparseRows(Rows):
    x: Any
    """A SciPy `csr_array` in canonical form."""

    @staticmethod
    def from_rows(rows: Rows, x: Any) -> SparseRows:
        """Return `rows` with the sparse matrix `x` as their design matrix."""
        return SparseRows(**vars(rows) | {"x": x})

    def take_rows(self, indices: slice | IntArray) -> SparseRows:
        return SparseRows.from_rows(super().take_rows(indices), self.x[indices])

    def to_dense(self) -> Rows:
        return Rows(**vars(self) | {"x": self.x.toarray()})

    @property
    def is_row_major(self) -> bool:
        return False

    def to_row_major(self) -> Rows:
        return self

    def _compute_moments(self, training_sets: TrainingSets) -> tuple[FloatArray, FloatArray, FloatArray, FloatArray]:
        weight_sum, origin, offset, gram = allocate_moments(len(training_sets), self.width, False)
        row_arrays = (self.x.data, self.x.indices, self.x.indptr, as_read_only(self.y), as_read_only(self.weight))

        def accumulate_set(set_index: int) -> None:
            units, index_work = (
                slice(*training_sets.start_offsets[set_index : set_index + 2]),
                np.empty((2, self.width), dtype=np.int64),
            )
            if units.start < units.stop:
                set_arrays = (
                    training_sets.unit_indices[units],
                    training_sets.unit_counts[units],
                    origin[set_index],
                    offset[set_index],
                    gram[set_index],
                )
                weight_sum[set_index] = _accumulate_sparse_moments(
                    *row_arrays, *set_arrays, index_work, np.zeros((3, self.width))
                )

        list(map_in_parallel(accumulate_set, range(len(training_sets))))
        return weight_sum, origin, offset, gram


@strict_kernel
def _accumulate_sparse_moments(
    data: FloatArray, columns: IntArray, indptr: IntArray, y: FloatArray, row_weight: FloatArray, row_indices: IntArray,
    counts: FloatArray, origin: FloatArray, offset: FloatArray, gram: FloatArray, index_work: IntArray,
    work: FloatArray,
) -> float:  # fmt: skip
    """Fill one training set's `origin`, `offset` and `gram` from CSR arrays, and return its weight sum.

    The target and the dense columns are centred row by row. For the other columns, the outer product of the means is
    subtracted at the end. `index_work` (2, width) and the zeroed `work` (3, width) are workspace.
    """
    width, weight_sum = len(origin), 0.0
    nonzero_weight, values, uncentred_mean, value_columns, slot = (
        work[0],
        work[1],
        work[2],
        index_work[0],
        index_work[1],
    )
    for k in range(len(row_indices)):
        weight = counts[k] * row_weight[row_indices[k]]
        weight_sum += weight
        for entry in range(indptr[row_indices[k]], indptr[row_indices[k] + 1]):
            nonzero_weight[columns[entry]] += weight
    nonzero_weight[width - 1], origin[width - 1], centred_count = weight_sum, y[row_indices[0]], 0
    for j in range(width):
        slot[j] = centred_count if nonzero_weight[j] > _MAX_UNCENTRED_DENSITY * weight_sum else -1
        if slot[j] >= 0:
            value_columns[centred_count], centred_count = j, centred_count + 1
    for entry in range(indptr[row_indices[0]], indptr[row_indices[0] + 1]):
        origin[columns[entry]] = data[entry] if slot[columns[entry]] >= 0 else 0.0
    for k in range(len(row_indices)):
        weight = counts[k] * row_weight[row_indices[k]]
        for entry in range(indptr[row_indices[k]], indptr[row_indices[k] + 1]):
            offset[columns[entry]] += weight * (data[entry] - origin[columns[entry]])
        offset[width - 1] += weight * (y[row_indices[k]] - origin[width - 1])
    for j in range(width):
        offset[j] = (offset[j] - (weight_sum - nonzero_weight[j]) * origin[j]) / weight_sum
        uncentred_mean[j] = offset[j] if slot[j] < 0 else 0.0
    for k in range(len(row_indices)):
        value_count, weight = centred_count, counts[k] * row_weight[row_indices[k]]
        for a in range(centred_count):
            values[a] = -origin[value_columns[a]] - offset[value_columns[a]]
        values[centred_count - 1] = (y[row_indices[k]] - origin[width - 1]) - offset[width - 1]
        for entry in range(indptr[row_indices[k]], indptr[row_indices[k] + 1]):
            j = columns[entry]
            if slot[j] >= 0:
                values[slot[j]] = (data[entry] - origin[j]) - offset[j]
            else:
                value_columns[value_count], values[value_count], value_count = j, data[entry], value_count + 1
        for a in range(value_count):
            row, weighted_value = gram[value_columns[a]], weight * values[a]
            for b in range(a, value_count):
                row[value_columns[b]] += weighted_value * values[b]
    for i in range(width):
        gram[i, i] -= weight_sum * uncentred_mean[i] * uncentred_mean[i]
        for j in range(i):
            gram[i, j] = gram[j, i] = gram[i, j] + gram[j, i] - weight_sum * uncentred_mean[i] * uncentred_mean[j]
    return weight_sum
