"""In-memory rows, and the pass that computes sufficient statistics for weighted subsets of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from collinea.core.arrays import FloatArray, IntArray, as_read_only
from collinea.core.compiled import prefetch_element, strict_inline_helper, strict_kernel
from collinea.core.sufficient_statistics import SufficientStatistics, allocate_moments, factorize_in_chunks
from collinea.core.training_sets import TrainingSets
from collinea.core.triangular import add_row_gram, copy_upper_to_symmetric
from collinea.parallel import map_in_parallel, split_into_chunks

_CHUNK_ELEMENTS = 1 << 20
"""Elements in one chunk of a long pass: about one core's share of the CPU cache."""
_BUFFER_ROWS, _MAX_SETS_FOR_CHUNKING = 256, 64
_PREFETCH_DISTANCE_ROWS, _CACHE_LINE_ELEMENTS, _MAX_PREFETCH_ELEMENTS = 4, 8, 128
"""Prefetch distance in rows; cache-line size and prefetch limit in float64 elements.

Beyond the limit, the hardware prefetcher follows the row.
"""
_MIN_SPARSE_WIDTH, _MAX_SPARSE_DENSITY = 100, 0.1
_MIN_OPERATIONS_PER_TASK = 1 << 24
"""Multiply-adds per task: a few milliseconds, which makes the overhead of dispatch to a thread negligible."""


_EMPTY_INDICES = np.empty(0, dtype=np.int64)


def is_wide(row_count: int, column_count: int) -> bool:
    """Return whether columns outnumber rows. The Gram matrix is then larger than the data, and is never formed."""
    return column_count > row_count


@dataclass(frozen=True)
class Rows:
    """The design matrix (in any memory order, and never modified), the target, and per-row metadata."""

    x: FloatArray
    y: FloatArray
    weight: FloatArray
    is_wide: bool
    """Whether the full table that these rows come from is wide."""
    row_numbers: IntArray = field(default_factory=lambda: _EMPTY_INDICES)
    """The number by which messages refer to each row."""
    input_indices: IntArray = field(default_factory=lambda: _EMPTY_INDICES)
    """Each row's zero-based index in the input, which is hashed to assign the row to a bucket."""
    groups: IntArray | None = None
    time: FloatArray | None = None
    levels: IntArray | None = None
    """Level codes, rows × absorbed factors, numbered consecutively across all factors."""
    outcome: FloatArray | None = None
    """The modelled response of a non-Gaussian target. `y` is then used only for sufficient statistics."""
    offset: FloatArray | None = None
    """The offset, which has already been subtracted from `y`."""
    original_weight: FloatArray | None = None
    """The user's weights, if `weight` has been multiplied by the IRLS weights of a fit."""

    def __len__(self) -> int:
        return len(self.y)

    @property
    def width(self) -> int:
        return self.x.shape[1] + 1

    @property
    def user_weight(self) -> FloatArray:
        return self.weight if self.original_weight is None else self.original_weight

    def take_rows(self, indices: slice | IntArray) -> Rows:
        field_values: Any = (
            values[indices] if isinstance(values, np.ndarray) and len(values) else values
            for values in vars(self).values()
        )
        return Rows(*field_values)

    @staticmethod
    def concatenate_batches(batches: Sequence[Rows]) -> Rows:
        field_values: Any = (
            np.concatenate(values) if isinstance(values[0], np.ndarray) else values[0]
            for values in zip(*(vars(batch).values() for batch in batches))
        )
        return Rows(*field_values)

    def compute_statistics(self) -> SufficientStatistics:
        return self.summarize_sets(TrainingSets.from_all_units(len(self)))

    def summarize_sets(self, training_sets: TrainingSets) -> SufficientStatistics:
        """Return the sufficient statistics of each training set, centred on its own mean."""
        weight_sum, origin, offset, gram = self._compute_moments(training_sets)

        def gather_centred_rows(set_indices: IntArray, row_indices: IntArray, counts: FloatArray) -> FloatArray:
            rows = np.empty((*row_indices.shape, self.width))
            source = self
            if not self.is_row_major:
                source, row_indices = (
                    self.take_rows(row_indices.ravel()).to_dense(),
                    np.arange(row_indices.size).reshape(row_indices.shape),
                )
            _gather_centred_rows(
                *source.get_kernel_arrays(), row_indices, counts, origin[set_indices], offset[set_indices], rows
            )
            return rows

        return SufficientStatistics(
            weight_sum,
            origin,
            offset,
            lambda set_indices: factorize_in_chunks(training_sets, set_indices, gather_centred_rows, 1, self.width),
            max(1, int(training_sets.sizes.max())),
            self.is_wide,
            None if self.is_wide else gram,
        )

    def get_kernel_arrays(self) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return `x`, `y` and `weight` as the read-only, C-contiguous arrays that kernels take."""
        return as_read_only(self.x), as_read_only(self.y), as_read_only(self.weight)

    def _compute_moments(self, training_sets: TrainingSets) -> tuple[FloatArray, FloatArray, FloatArray, FloatArray]:
        """Return the weight sum, origin, offset and Gram matrix of each training set."""
        chunk_rows = max(
            _CHUNK_ELEMENTS * min(len(training_sets), 4) // self.width, 4 * self.width * len(training_sets)
        )
        # Many small training sets each fit in the cache already, so their rows are read in place.
        are_small = (
            self.is_row_major
            and len(training_sets) > _MAX_SETS_FOR_CHUNKING
            and training_sets.sizes.max() * self.width <= _CHUNK_ELEMENTS
        )
        if self.is_wide or are_small or len(self) <= chunk_rows:
            return self._compute_moments_directly(training_sets)
        chunk_count = -(-len(self) // chunk_rows)
        chunk_count += chunk_count % 2  # an even count keeps both of two threads busy
        return self._compute_moments_in_chunks(
            training_sets, split_into_chunks(len(self), -(-len(self) // chunk_count))
        )

    def _compute_moments_directly(
        self, training_sets: TrainingSets
    ) -> tuple[FloatArray, FloatArray, FloatArray, FloatArray]:
        arrays = self.get_kernel_arrays()
        weight_sum, origin, offset, gram = allocate_moments(len(training_sets), self.width, self.is_wide)

        def accumulate_sets(chunk: slice) -> None:
            _accumulate_moments(
                *arrays, training_sets.start_offsets[chunk.start : chunk.stop + 1], training_sets.unit_indices,
                training_sets.unit_counts, weight_sum[chunk], origin[chunk], offset[chunk], gram[chunk],
                np.empty((_BUFFER_ROWS, gram.shape[1])),
            )  # fmt: skip

        operation_count = len(training_sets.unit_indices) * gram.shape[1] ** 2
        list(
            map_in_parallel(
                accumulate_sets,
                split_into_chunks(
                    len(training_sets), len(training_sets) * _MIN_OPERATIONS_PER_TASK // (operation_count + 1)
                ),
            )
        )
        return weight_sum, origin, offset, gram

    def _compute_moments_in_chunks(
        self, training_sets: TrainingSets, chunk_slices: list[slice]
    ) -> tuple[FloatArray, FloatArray, FloatArray, FloatArray]:
        """Merge the moments of row chunks, which fit in the cache and avoid a full copy of non-row-major data."""
        set_count = len(training_sets)
        pairs = TrainingSets(
            2 * np.arange(set_count + 1),
            np.arange(2 * set_count).reshape(2, set_count).T.ravel(),
            np.ones(2 * set_count),
        )
        chunk_moments = map_in_parallel(
            lambda chunk: self.take_rows(chunk)._compute_moments_directly(training_sets.restrict_to_units(chunk)),
            chunk_slices,
        )
        total = next(chunk_moments)
        for moments in chunk_moments:
            weight_sum, origin, offset, gram = (np.concatenate(pair) for pair in zip(total, moments))
            merged = SufficientStatistics(
                weight_sum, origin, offset, np.asarray, self.width, False, gram
            ).summarize_sets(pairs)
            total = merged.weight_sum, merged.origin, merged.offset, merged.gram
        return total

    def to_dense(self) -> Rows:
        return self

    @property
    def is_row_major(self) -> bool:
        return self.x.flags.c_contiguous

    @property
    def is_mostly_zero(self) -> bool:
        """Whether statistics are faster to compute from a sparse copy, as with the dummies of many levels."""
        if self.is_wide or self.width < _MIN_SPARSE_WIDTH or not isinstance(self.x, np.ndarray):
            return False
        return int(np.count_nonzero(self.x)) < _MAX_SPARSE_DENSITY * self.x.size

    def to_row_major(self) -> Rows:
        """Return the rows with `x` in C order, for repeated resampling."""
        return replace(self, x=as_read_only(self.x))


@strict_inline_helper
def _prefetch_row(x: FloatArray, row_indices: IntArray, k: int) -> None:
    """Prefetch a row ahead of `row_indices[k]`. The hardware prefetcher cannot predict scattered rows."""
    if k + _PREFETCH_DISTANCE_ROWS < len(row_indices):
        row = x[row_indices[k + _PREFETCH_DISTANCE_ROWS]]
        for j in range(0, min(len(row), _MAX_PREFETCH_ELEMENTS), _CACHE_LINE_ELEMENTS):
            prefetch_element(row, j)


@strict_inline_helper
def _centre_rows(
    x: FloatArray, y: FloatArray, row_weight: FloatArray, row_indices: IntArray, counts: FloatArray,
    origin: FloatArray, offset: FloatArray, rows: FloatArray,
) -> None:  # fmt: skip
    """Write the centred rows `row_indices` of `[X y]`, times the square roots of their weights, into `rows`."""
    column_count = x.shape[1]
    for k in range(len(row_indices)):
        _prefetch_row(x, row_indices, k)
        source, row, sqrt_weight = x[row_indices[k]], rows[k], math.sqrt(counts[k] * row_weight[row_indices[k]])
        for j in range(column_count):
            row[j] = sqrt_weight * ((source[j] - origin[j]) - offset[j])
        row[column_count] = sqrt_weight * ((y[row_indices[k]] - origin[column_count]) - offset[column_count])


@strict_kernel
def _gather_centred_rows(
    x: FloatArray, y: FloatArray, row_weight: FloatArray, row_indices: IntArray, counts: FloatArray,
    origin: FloatArray, offset: FloatArray, rows: FloatArray,
) -> None:  # fmt: skip
    for set_index in range(len(rows)):
        _centre_rows(
            x,
            y,
            row_weight,
            row_indices[set_index],
            counts[set_index],
            origin[set_index],
            offset[set_index],
            rows[set_index],
        )


@strict_kernel
def _accumulate_moments(
    x: FloatArray, y: FloatArray, row_weight: FloatArray, start_offsets: IntArray, row_indices: IntArray,
    counts: FloatArray, weight_sum: FloatArray, origin: FloatArray, offset: FloatArray, gram: FloatArray,
    buffer: FloatArray,
) -> None:  # fmt: skip
    """Fill the zeroed `weight_sum`, `origin`, `offset` and `gram` of each training set. An empty `gram` is skipped."""
    column_count = x.shape[1]
    for set_index in range(len(weight_sum)):
        start, stop = start_offsets[set_index], start_offsets[set_index + 1]
        if start == stop:
            continue
        set_origin, set_offset, total = origin[set_index], offset[set_index], 0.0
        for j in range(column_count):
            set_origin[j] = x[row_indices[start], j]
        set_origin[column_count] = y[row_indices[start]]
        for k in range(start, stop):
            _prefetch_row(x, row_indices, k)
            source, weight = x[row_indices[k]], counts[k] * row_weight[row_indices[k]]
            total += weight
            for j in range(column_count):
                set_offset[j] += weight * (source[j] - set_origin[j])
            set_offset[column_count] += weight * (y[row_indices[k]] - set_origin[column_count])
        weight_sum[set_index] = total
        for j in range(column_count + 1):
            set_offset[j] /= total
        if gram.shape[1] == 0:
            continue
        for block_start in range(start, stop, len(buffer)):
            block_stop = min(block_start + len(buffer), stop)
            _centre_rows(
                x,
                y,
                row_weight,
                row_indices[block_start:block_stop],
                counts[block_start:block_stop],
                set_origin,
                set_offset,
                buffer,
            )
            add_row_gram(gram[set_index], np.float64(1.0), buffer, block_stop - block_start)
        copy_upper_to_symmetric(gram[set_index], gram[set_index], gram.shape[1])
