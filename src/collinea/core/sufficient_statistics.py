"""Sufficient statistics for linear regression, for many sets of rows at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from collinea.cached import set_cached_default
from collinea.core.arrays import FloatArray, IntArray, compute_r_factor, compute_thin_svd, invert_nonzero
from collinea.core.compiled import strict_kernel
from collinea.core.training_sets import TrainingSets
from collinea.core.triangular import copy_upper_to_symmetric, factorize_well_conditioned
from collinea.parallel import map_in_parallel, split_into_chunks

MAX_CHUNK_ELEMENTS = 1 << 19
"""The number of elements that one step of a chunked QR factorisation processes."""
_MAX_FULL_GRAM_WIDTH = 100
"""A Gram matrix with more columns than this is accumulated in its upper triangle only."""


class SamplingUnits(Protocol):
    """The units that samples are drawn from: rows, or the sufficient statistics of buckets of rows."""

    @property
    def is_wide(self) -> bool: ...

    @property
    def width(self) -> int: ...

    def __len__(self) -> int: ...

    def summarize_sets(self, training_sets: TrainingSets) -> SufficientStatistics: ...


@dataclass(frozen=True)
class SufficientStatistics:
    """The weight sum, mean and centred second moments of `[X y]`, for each training set.

    The mean is stored as `origin` (a point among the rows) plus `offset`, so that a column near 1e9 loses no precision.
    The second moments are a `factor` F, with FᵀF = `gram`. The Gram matrix is fast to compute but squares the condition
    number, so the factor is derived from it only where it is well conditioned, and otherwise by `compute_exact_factor`,
    which revisits the sampling units. Wide training sets never form a Gram matrix.
    """

    weight_sum: FloatArray
    origin: FloatArray
    offset: FloatArray
    compute_exact_factor: Callable[[IntArray], FloatArray]
    """Maps training set indices to their factors, computed without the Gram matrix."""
    max_factor_rows: int
    """An upper bound on the row count of an exact factor."""
    is_wide: bool
    precomputed_gram: FloatArray | None = None

    @staticmethod
    def from_factor(
        weight_sum: FloatArray, origin: FloatArray, offset: FloatArray, factor: FloatArray, is_wide: bool
    ) -> SufficientStatistics:
        statistics = SufficientStatistics(weight_sum, origin, offset, factor.__getitem__, factor.shape[1], is_wide)
        set_cached_default(statistics, "factor", factor)
        return statistics

    @staticmethod
    def concatenate_sets(batches: Sequence[SufficientStatistics], is_wide: bool) -> SufficientStatistics:
        """Concatenate the training sets of all `batches`."""
        height = max(item.factor.shape[1] for item in batches)
        weight_sum, origin, offset = map(
            np.concatenate, zip(*((batch.weight_sum, batch.origin, batch.offset) for batch in batches))
        )
        factor = np.concatenate([_pad_factor_rows(batch.factor, height) for batch in batches])
        return SufficientStatistics.from_factor(weight_sum, origin, offset, factor, is_wide)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the factor, and not the rows that it was computed from."""
        arrays = (self.weight_sum, self.origin, self.offset, self.factor)
        return SufficientStatistics.from_factor, (*arrays, self.is_wide)

    def __len__(self) -> int:
        return len(self.weight_sum)

    @property
    def width(self) -> int:
        return self.origin.shape[1]

    @property
    def mean(self) -> FloatArray:
        return self.origin + self.offset

    @cached_property
    def gram(self) -> FloatArray:
        return self.factor.mT @ self.factor if self.precomputed_gram is None else self.precomputed_gram

    @cached_property
    def factor(self) -> FloatArray:
        if self.precomputed_gram is None or self.max_factor_rows <= self.width:
            return self.compute_exact_factor(np.arange(len(self)))
        factors, is_accurate = factorize_well_conditioned(self.precomputed_gram)
        inaccurate_indices = np.flatnonzero(~is_accurate)
        batches = (
            split_into_chunks(len(inaccurate_indices), MAX_CHUNK_ELEMENTS // (self.max_factor_rows * self.width))
            if len(inaccurate_indices)
            else []
        )
        for batch, exact_factors in zip(
            batches, map_in_parallel(lambda batch: self.compute_exact_factor(inaccurate_indices[batch]), batches)
        ):
            factors[inaccurate_indices[batch]] = _pad_factor_rows(exact_factors, self.width)
        return factors

    @property
    def sum_of_squares(self) -> FloatArray:
        if self.precomputed_gram is None:
            return np.einsum("mrj,mrj->mj", self.factor, self.factor)
        return self.precomputed_gram.diagonal(axis1=1, axis2=2)

    def replace_factor(self, factor: FloatArray) -> SufficientStatistics:
        return SufficientStatistics.from_factor(self.weight_sum, self.origin, self.offset, factor, self.is_wide)

    def take_sets(self, set_indices: slice | IntArray) -> SufficientStatistics:
        source_indices = np.arange(len(self))[set_indices]
        if len(source_indices) == 1:  # a slice copies nothing
            set_indices = slice(source_indices[0], source_indices[0] + 1)
        return SufficientStatistics(
            self.weight_sum[set_indices],
            self.origin[set_indices],
            self.offset[set_indices],
            lambda subset: self.compute_exact_factor(source_indices[subset]),
            self.max_factor_rows,
            self.is_wide,
            None if self.precomputed_gram is None else self.precomputed_gram[set_indices],
        )

    def transform_columns(self, transform: Callable[[FloatArray], FloatArray]) -> SufficientStatistics:
        """Return the statistics of transformed columns.

        `transform` is linear along the last axis of an array of shape (training sets, rows, columns).
        """
        origin, offset = (transform(vector[:, None])[:, 0] for vector in (self.origin, self.offset))
        return SufficientStatistics.from_factor(self.weight_sum, origin, offset, transform(self.factor), self.is_wide)

    def remove_row_information(self) -> SufficientStatistics:
        """Return equivalent statistics that reveal no row: the origin is the mean, and the factor is rotated."""
        mean, factor = self.mean, rotate_rows(self.factor)
        return SufficientStatistics.from_factor(
            self.weight_sum, mean, (self.origin - mean) + self.offset, factor, self.is_wide
        )

    def to_uncentred(self) -> SufficientStatistics:
        """Return the statistics with second moments about zero."""
        mean_row = (np.sqrt(self.weight_sum)[:, None] * self.mean)[:, None]
        zero = np.zeros_like(self.origin)
        return SufficientStatistics(
            self.weight_sum,
            zero,
            zero,
            lambda set_indices: compress_factor(
                np.concatenate([self.factor[set_indices], mean_row[set_indices]], axis=1)
            ),
            self.max_factor_rows + 1,
            self.is_wide,
            None if self.is_wide else self.gram + mean_row.mT * mean_row,
        )

    def summarize_sets(self, training_sets: TrainingSets) -> SufficientStatistics:
        """Merge these sampling units into `training_sets`. Units are only added, since subtraction loses precision."""
        weight_sum, origin, offset, gram = allocate_moments(len(training_sets), self.width, self.is_wide)
        _merge_moments(
            self.weight_sum, self.origin, self.offset, gram if self.is_wide else self.gram,
            training_sets.start_offsets, training_sets.unit_indices, training_sets.unit_counts,
            weight_sum, origin, offset, gram, np.empty((int(training_sets.sizes.max()), self.width)),
        )  # fmt: skip

        def build_factor_rows(set_indices: IntArray, unit_indices: IntArray, counts: FloatArray) -> FloatArray:
            mean_difference = (self.origin[unit_indices] - origin[set_indices, None]) + (
                self.offset[unit_indices] - offset[set_indices, None]
            )
            between = np.sqrt(counts * self.weight_sum[unit_indices])[..., None] * mean_difference
            within = np.sqrt(counts)[..., None, None] * self.factor[unit_indices]
            return np.concatenate([within.reshape(len(set_indices), -1, self.width), between], axis=1)

        rows_per_unit = min(self.max_factor_rows, self.width) + 1
        return SufficientStatistics(
            weight_sum,
            origin,
            offset,
            lambda set_indices: factorize_in_chunks(
                training_sets, set_indices, build_factor_rows, rows_per_unit, self.width
            ),
            int(training_sets.sizes.max()) * rows_per_unit,
            self.is_wide,
            None if self.is_wide else gram,
        )


def allocate_moments(
    set_count: int, width: int, is_wide: bool
) -> tuple[FloatArray, FloatArray, FloatArray, FloatArray]:
    """Return zeroed weight sums, origins, offsets and Gram matrices (empty for wide data) for a kernel to fill."""
    gram_size = 0 if is_wide else width
    return (
        np.zeros(set_count),
        np.zeros((set_count, width)),
        np.zeros((set_count, width)),
        np.zeros((set_count, gram_size, gram_size)),
    )


def compress_factor(rows: FloatArray) -> FloatArray:
    """Return a factor with the same Gram matrix, and no more rows than columns."""
    return compute_r_factor(rows) if rows.shape[1] > rows.shape[2] else rows


def rotate_rows(factors: FloatArray) -> FloatArray:
    """Return factors that depend only on the cross-products of `factors`, and so hold none of the original rows."""
    equilibrated = factors * invert_nonzero(np.linalg.norm(factors, axis=1, keepdims=True))
    return compute_thin_svd(equilibrated)[0].mT @ factors


def factorize_in_chunks(
    training_sets: TrainingSets,
    set_indices: IntArray,
    build_rows: Callable[[IntArray, IntArray, FloatArray], FloatArray],
    rows_per_unit: int,
    width: int,
) -> FloatArray:
    """Return the QR factors of the training sets `set_indices`, from a bounded number of units at a time.

    `build_rows(set_indices, unit_indices, counts)` returns up to `rows_per_unit` factor rows for each unit.
    """
    step = max(1, max(MAX_CHUNK_ELEMENTS // width, 4 * width) // rows_per_unit)
    starts = range(0, int(training_sets.sizes[set_indices].max()), step)
    chunk_factors = map_in_parallel(
        lambda start: compress_factor(
            build_rows(set_indices, *training_sets.to_padded_arrays(set_indices, start, step))
        ),
        starts,
    )
    factor = next(chunk_factors, np.zeros((len(set_indices), 1, width)))
    for chunk_factor in chunk_factors:
        factor = compress_factor(np.concatenate([factor, chunk_factor], axis=1))
    return factor


def _pad_factor_rows(factor: FloatArray, height: int) -> FloatArray:
    padding_rows = height - factor.shape[1]
    return np.pad(factor, ((0, 0), (0, padding_rows), (0, 0))) if padding_rows else factor


@strict_kernel
def _merge_moments(
    unit_weight_sum: FloatArray, unit_origin: FloatArray, unit_offset: FloatArray, unit_gram: FloatArray,
    start_offsets: IntArray, unit_indices: IntArray, unit_counts: FloatArray,
    weight_sum: FloatArray, origin: FloatArray, offset: FloatArray, gram: FloatArray, deviation: FloatArray,
) -> None:  # fmt: skip
    """Merge the units' moments into the zeroed `weight_sum`, `origin`, `offset` and `gram` of each training set.

    `deviation` is workspace for the difference between each unit's mean and its training set's mean.
    """
    width = origin.shape[1]
    for set_index in range(len(weight_sum)):
        units, counts = (
            unit_indices[start_offsets[set_index] : start_offsets[set_index + 1]],
            unit_counts[start_offsets[set_index] : start_offsets[set_index + 1]],
        )
        for k in range(len(units)):
            if weight_sum[set_index] == 0:  # the first non-empty unit provides the origin
                for j in range(width):
                    origin[set_index, j] = unit_origin[units[k], j]
            weight_sum[set_index] += counts[k] * unit_weight_sum[units[k]]
        if weight_sum[set_index] == 0:
            continue
        for k in range(len(units)):
            fraction = counts[k] * unit_weight_sum[units[k]] / weight_sum[set_index]
            for j in range(width):
                deviation[k, j] = (unit_origin[units[k], j] - origin[set_index, j]) + unit_offset[units[k], j]
                offset[set_index, j] += fraction * deviation[k, j]
        for k in range(len(units)):
            for j in range(width):
                deviation[k, j] -= offset[set_index, j]
        for i in range(gram.shape[1]):
            first_column = i // 8 * 8 * (width > _MAX_FULL_GRAM_WIDTH)
            row = gram[set_index, i, first_column:]
            for k in range(0, len(units), 2):  # unrolled by two, to halve the loads and stores of `row`
                next_k = min(k + 1, len(units) - 1)
                a, b, count = unit_gram[units[k], i, first_column:], deviation[k, first_column:], counts[k]
                c, d, next_count = (
                    unit_gram[units[next_k], i, first_column:],
                    deviation[next_k, first_column:],
                    counts[next_k] * (next_k > k),
                )
                scale, next_scale = (
                    count * unit_weight_sum[units[k]] * deviation[k, i],
                    next_count * unit_weight_sum[units[next_k]] * deviation[next_k, i],
                )
                for j in range(len(row)):
                    row[j] += (count * a[j] + scale * b[j]) + (next_count * c[j] + next_scale * d[j])
        if width > _MAX_FULL_GRAM_WIDTH:
            copy_upper_to_symmetric(gram[set_index], gram[set_index], gram.shape[1])
