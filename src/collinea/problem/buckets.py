"""Rows hashed into a few buckets, each stored as sufficient statistics. Folds and resamples use whole buckets."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from collinea.core.arrays import FloatArray, IntArray
from collinea.core.labels import factorize_keys, hash_to_buckets
from collinea.core.rows import Rows
from collinea.core.sufficient_statistics import SufficientStatistics
from collinea.core.training_sets import TrainingSets
from collinea.errors import InputError

DEFAULT_BUCKET_COUNT = 200
_MAX_PANEL_BINS_PER_AXIS = 25
"""With both groups and time: the maximum number of time bins, and of group hashes within each time bin."""


def choose_bucket_count(width: int) -> int:
    """Return the bucket count, reduced if the Gram matrices would exceed 512 MiB. Each count gives ten equal folds."""
    return next((count for count in (DEFAULT_BUCKET_COUNT, 100, 50) if count * width**2 <= 1 << 26), 20)


def hash_rows_to_buckets(rows: Rows, bucket_count: int, seed: int) -> IntArray:
    """Return each row's bucket, from its group or else its input index, so that it is independent of batching."""
    return hash_to_buckets(rows.input_indices if rows.groups is None else rows.groups, bucket_count, seed)


@dataclass(frozen=True)
class Buckets:
    """The sufficient statistics of a partition of the rows by time bin and hash. `+` merges two partitions."""

    statistics: SufficientStatistics
    keys: FloatArray
    """The time bin (0 without time) and the hash of each bucket, in ascending order, with shape (buckets, 2)."""
    time_step: float | None
    """Time bin `k` covers `[k * time_step, (k + 1) * time_step)`. The step is a power of two."""
    max_count: int
    """The maximum number of buckets or, with time, of time bins."""
    row_counts: IntArray
    """The number of rows in each bucket."""
    pooled_ranges: tuple[tuple[int, float, float], ...] = ()
    """Inclusive `(axis, first, last)` ranges of times (axis 0) or hashes (axis 1) that stay pooled after any merge."""
    seed: int | None = None
    """The hash seed. None if a row's bucket can no longer be computed."""

    @staticmethod
    def from_rows(rows: Rows, max_count: int, seed: int) -> Buckets:
        time, step = rows.time, None
        if time is None:
            keys, bucket_indices = _factorize_key_pairs(np.zeros(1), hash_rows_to_buckets(rows, max_count, seed))
        else:
            hash_count, max_count = (
                (1, max_count) if rows.groups is None else (_MAX_PANEL_BINS_PER_AXIS, _MAX_PANEL_BINS_PER_AXIS)
            )
            distinct_times = np.unique(time)
            step = _choose_time_step(distinct_times, 0.0, max_count)
            keys, bucket_indices = _factorize_key_pairs(
                np.floor(time / step), hash_rows_to_buckets(rows, hash_count, seed)
            )
        bucket_sets = TrainingSets.from_blocks(np.ones((1, len(bucket_indices))), bucket_indices[None], len(keys))
        return Buckets(rows.summarize_sets(bucket_sets), keys, step, max_count, np.bincount(bucket_indices), seed=seed)

    @property
    def total_statistics(self) -> SufficientStatistics:
        return self.statistics.summarize_sets(TrainingSets.from_all_units(len(self.statistics)))

    def build_bucket_lookup(self) -> Callable[[Rows], IntArray]:
        """Return a function from rows to their bucket indices, or −1 for rows in no bucket.

        It holds no statistics, and so is cheap to send to workers.
        """
        if self.seed is None:
            raise InputError(
                "Merged summaries no longer know their rows' buckets, which resampling this family needs. "
                "Summarise their sources together, as a list, or give each piece its first_row."
            )
        return partial(_find_bucket_indices, self.keys, self.time_step, self.max_count, self.seed)

    def compute_key_indices(self, axis: int) -> IntArray:
        """Return each bucket's index among the distinct time bins (axis 0) or hashes (axis 1)."""
        return np.unique(self.keys[:, axis], return_inverse=True)[1]

    def take_buckets(self, bucket_indices: IntArray) -> Buckets:
        return replace(
            self,
            statistics=self.statistics.take_sets(bucket_indices),
            keys=self.keys[bucket_indices],
            row_counts=self.row_counts[bucket_indices],
        )

    def materialize_factors(self) -> Buckets:
        """Return the buckets with their factors computed, releasing the data that they were derived from."""
        return replace(self, statistics=self.statistics.replace_factor(self.statistics.factor))

    def __add__(self, other: Buckets) -> Buckets:
        keys, step = np.concatenate([self.keys, other.keys]), None
        if self.time_step is not None and other.time_step is not None:
            start = np.concatenate([self.keys[:, 0] * self.time_step, other.keys[:, 0] * other.time_step])
            step = _choose_time_step(np.unique(start), max(self.time_step, other.time_step), self.max_count)
            keys[:, 0] = np.floor(start / step)
        statistics = SufficientStatistics.concatenate_sets([self.statistics, other.statistics], self.statistics.is_wide)
        pooled_ranges = tuple(dict.fromkeys(self.pooled_ranges + other.pooled_ranges))
        seed = self.seed if self.seed == other.seed else None
        return Buckets(
            statistics,
            keys,
            step,
            self.max_count,
            np.concatenate([self.row_counts, other.row_counts]),
            pooled_ranges,
            seed,
        )._merge_by_key()

    def _merge_by_key(self) -> Buckets:
        """Merge the buckets that share a key or a pooled range."""
        keys = self.keys.copy()
        # Descending order makes overlapping ranges merge transitively.
        for axis, *endpoints in sorted(self.pooled_ranges, reverse=True):
            first, last = np.floor(np.array(endpoints) / ((1.0 if axis else self.time_step) or 1.0))
            keys[(keys[:, axis] >= first) & (keys[:, axis] <= last), axis] = first
        keys, bucket_indices = _factorize_key_pairs(keys[:, 0], keys[:, 1].astype(np.int64))
        bucket_sets = TrainingSets.from_blocks(np.ones((1, len(bucket_indices))), bucket_indices[None], len(keys))
        row_counts = np.bincount(bucket_indices, self.row_counts).astype(np.int64)
        return replace(
            self, statistics=self.statistics.summarize_sets(bucket_sets), keys=keys, row_counts=row_counts
        ).materialize_factors()

    def pool_small_buckets(self, min_rows: int) -> Buckets:
        """Pool adjacent time bins or hashes until every bucket has at least `min_rows` rows."""
        values, key_indices = zip(*(np.unique(column, return_inverse=True) for column in self.keys.T))
        grid = np.zeros(list(map(len, values)))
        grid[key_indices] = self.row_counts
        starts = [list(range(size)) for size in grid.shape]
        while (pooled_counts := np.add.reduceat(np.add.reduceat(grid, starts[0]), starts[1], axis=1)).size > 1:
            smallest = np.unravel_index(
                np.where(pooled_counts > 0, pooled_counts, np.inf).argmin(), pooled_counts.shape
            )
            if pooled_counts[smallest] >= min_rows:
                break
            axis = int(np.argmax(pooled_counts.shape))
            index, keys = int(smallest[axis]), values[axis]
            boundaries = [start for start in starts[axis][index : index + 2] if start > 0]
            starts[axis].remove(min(boundaries, key=lambda start: _rank_boundary(keys[start - 1], keys[start])))
        pooled_ranges = tuple(
            (axis, float(values[axis][first] * step), float(values[axis][stop - 1] * step))
            for axis, step in enumerate([self.time_step or 1.0, 1.0])
            for first, stop in itertools.pairwise([*starts[axis], len(values[axis])])
            if stop - first > 1
        )
        return replace(self, pooled_ranges=tuple(dict.fromkeys(self.pooled_ranges + pooled_ranges)))._merge_by_key()


def _rank_boundary(lower_key: float, upper_key: float) -> float:
    """Return the height of the boundary between two integer keys in the binary tree over all integers.

    Pooling removes the lower of a bucket's two boundaries, so separately pooled summaries tend to keep the same ones.
    Otherwise their overlapping pools would chain into a single bucket when many summaries are merged.
    """
    return math.inf if lower_key < 0 <= upper_key else (int(lower_key) ^ int(upper_key)).bit_length()


def _find_bucket_indices(keys: FloatArray, step: float | None, max_count: int, seed: int, rows: Rows) -> IntArray:
    hashes = hash_rows_to_buckets(
        rows, max_count if step is None else 1 if rows.groups is None else _MAX_PANEL_BINS_PER_AXIS, seed
    )
    # Complex numbers sort by real part and then by imaginary part, which is the order of `keys`.
    bucket_keys = keys @ [1, 1j]
    row_keys = (0.0 if step is None or rows.time is None else np.floor(rows.time / step)) + 1j * hashes
    indices = np.minimum(np.searchsorted(bucket_keys, row_keys), len(bucket_keys) - 1)
    return np.where(bucket_keys[indices] == row_keys, indices, -1)


def _factorize_key_pairs(time_bins: FloatArray, hashes: IntArray) -> tuple[FloatArray, IntArray]:
    """Return the sorted distinct (time bin, hash) pairs, and each row's index among them."""
    distinct_bins, bin_indices = np.unique(time_bins, return_inverse=True)
    width = int(hashes.max()) + 1
    codes, pair_indices = factorize_keys(bin_indices * width + hashes)
    return np.column_stack([distinct_bins[codes // width], codes % width]), pair_indices


def _choose_time_step(times: FloatArray, min_step: float, max_count: int) -> float:
    """Return the smallest power of two, at least `min_step`, that puts sorted `times` in at most `max_count` bins.

    More rows can only increase the step, and doubling it merges whole bins, so the order of batches does not matter.
    """

    def is_too_fine(exponent: int) -> bool:
        return int(np.count_nonzero(np.diff(np.floor(np.ldexp(times, -exponent))))) >= max_count

    low, high = -64, max(-63, math.frexp(float(np.abs(times).max()))[1] + 1)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if is_too_fine(middle) else (low, middle)
    return max(math.ldexp(1.0, high), min_step)
