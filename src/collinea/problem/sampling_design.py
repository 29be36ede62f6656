"""The division of a dataset into sampling units for resampling. Only this module chooses between rows and buckets."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from collinea.core.arrays import BoolArray, FloatArray, IntArray
from collinea.core.labels import factorize_keys
from collinea.core.rows import Rows
from collinea.core.sufficient_statistics import SamplingUnits
from collinea.problem.buckets import DEFAULT_BUCKET_COUNT, choose_bucket_count, hash_rows_to_buckets
from collinea.problem.dataset import Dataset

_MIN_UNITS_FOR_BUCKET_FOLDS = 1000
"""In rows or groups. With five per bucket, folds of whole buckets are as balanced as folds of rows."""
_MIN_ROWS_FOR_BUCKET_RESAMPLING = 20_000
"""From this row count, resampling buckets matches the standard deviations from rows to 5% (docs/figures.md)."""


@dataclass(frozen=True)
class UnitIndex:
    """A mapping from sampling units to keys that are never split: rows, groups, periods or buckets."""

    keys: IntArray
    key_indices: IntArray | None = None
    """For each sampling unit, its index into `keys`. None if every sampling unit has its own key."""

    @staticmethod
    def from_labels(values: Any) -> UnitIndex:
        if values.dtype.kind == "i":
            return UnitIndex(*factorize_keys(values))
        keys, key_indices = np.unique(values, return_inverse=True)
        return UnitIndex(np.arange(len(keys)), key_indices)

    def __len__(self) -> int:
        return len(self.keys)

    def compute_presence_mask(self, counts: FloatArray) -> BoolArray:
        """Return which keys occur in each sample, as (samples, keys), from `counts` of (samples, sampling units)."""
        if self.key_indices is None:
            return counts > 0
        if counts.all():
            return np.ones((len(counts), len(self)), dtype=bool)
        return np.array([np.bincount(self.key_indices, row, len(self)) > 0 for row in counts])

    def sum_by_key(self, unit_values: FloatArray) -> FloatArray:
        return unit_values if self.key_indices is None else np.bincount(self.key_indices, unit_values, len(self)) + 0.0

    def expand_to_sampling_units(self, key_values: Any) -> Any:
        """Expand `key_values` from shape (samples, keys) to (samples, sampling units)."""
        return key_values if self.key_indices is None else key_values.take(self.key_indices, axis=1)


@dataclass(frozen=True)
class SamplingDesign:
    """The sampling units (rows or buckets) that make up training sets, and the keys that keep units together."""

    sampling_units: SamplingUnits
    weight_sum: FloatArray
    """The total weight of each sampling unit."""
    rows_per_unit: FloatArray
    """The row count of each sampling unit. For buckets of weighted rows it is estimated from their weight."""
    bootstrap_units: UnitIndex
    """The keys that the bootstrap draws."""
    fold_units: UnitIndex
    """The keys that are assigned to folds."""
    periods: UnitIndex | None
    unit_description: str
    """A user-facing description of what the bootstrap draws."""
    has_frequency_resampling: bool
    """Whether the bootstrap draws each observation of a frequency-weighted row independently."""
    class_weight_sums: tuple[FloatArray, FloatArray] | None = None
    """Each sampling unit's weight in the minority and in the majority class. Every training set needs both classes."""
    count_deviation_scale: float = 1.0
    """Shrinks a resample's counts toward 1.

    A bucket draws all observations of a frequency-weighted row together, which would otherwise overstate the variance.
    """

    def __len__(self) -> int:
        return len(self.sampling_units)

    @cached_property
    def full_sample_counts(self) -> FloatArray:
        """Return the counts, of shape (1, sampling units), of a training set that has every unit once."""
        return np.ones((1, len(self.sampling_units)))

    def get_row_numbers(self, unit_mask: BoolArray) -> tuple[int, ...]:
        """Return the row numbers of the units in `unit_mask`. Buckets record none, so the result is then empty."""
        return (
            tuple(self.sampling_units.row_numbers[unit_mask].tolist()) if isinstance(self.sampling_units, Rows) else ()
        )

    def copy_rows(self) -> SamplingDesign:
        """Return the design with a copy of any predictor rows, so that it is independent of the caller's array."""
        return (
            replace(self, sampling_units=replace(self.sampling_units, x=self.sampling_units.x.copy()))
            if isinstance(self.sampling_units, Rows)
            else self
        )


def _has_nonunit_frequencies(dataset: Dataset, rows: Rows) -> bool:
    return dataset.has_frequency_weights and not (rows.weight == 1).all()


def should_use_buckets(dataset: Dataset, has_many_samples: bool) -> bool:
    """Return whether the sampling units are buckets: always for a stream, and for many resamples of tall data."""
    if not dataset.is_in_memory:
        return True
    if not has_many_samples or dataset.near_duplicate_labels is not None:
        return False
    rows = dataset.store.get_rows("This")
    is_tall = len(rows) >= max(_MIN_ROWS_FOR_BUCKET_RESAMPLING, DEFAULT_BUCKET_COUNT * rows.width)
    is_tall &= dataset.has_dense_matrix or choose_bucket_count(rows.width) == DEFAULT_BUCKET_COUNT
    # Buckets would draw the observations of a frequency-weighted row together, and would split a panel's groups.
    return is_tall and (
        dataset.is_grouped != dataset.has_time or not (dataset.is_grouped or _has_nonunit_frequencies(dataset, rows))
    )


def build_sampling_design(dataset: Dataset, seed: int, has_many_samples: bool, needs_rows: bool) -> SamplingDesign:
    """Choose the sampling units of `dataset`. The flags are those of `create_problem`."""
    uses_time_blocks = dataset.has_time and not dataset.is_grouped
    if not needs_rows and should_use_buckets(dataset, has_many_samples):
        buckets = dataset.store.get_buckets(seed)
        weight_sum, units = buckets.statistics.weight_sum, UnitIndex.from_labels(buckets.keys[:, 1].astype(np.int64))
        periods = UnitIndex.from_labels(buckets.keys[:, 0]) if dataset.has_time else None
        bucket_contents = "groups" if dataset.is_grouped else "rows"
        description = "blocks of time" if uses_time_blocks else f"{len(units)} random buckets of {bucket_contents}"
        rows_per_unit = weight_sum * (dataset.row_count / weight_sum.sum())
        deviation_scale = _compute_count_deviation_scale(dataset) if has_many_samples else 1.0
        return SamplingDesign(
            buckets.statistics,
            weight_sum,
            rows_per_unit,
            units,
            units,
            periods,
            description,
            False,
            count_deviation_scale=deviation_scale,
        )
    rows = dataset.store.get_rows("Leaving out single rows, or giving folds or resamples row by row,")
    if dataset.near_duplicate_labels is not None:
        rows = replace(rows, groups=dataset.near_duplicate_labels[rows.input_indices])
    bootstrap_units = fold_units = (
        UnitIndex(np.arange(len(rows))) if rows.groups is None else UnitIndex.from_labels(rows.groups)
    )
    if len(bootstrap_units) >= _MIN_UNITS_FOR_BUCKET_FOLDS and not (dataset.has_time or dataset.unsplit_row_count):
        # Assign folds by bucket, so that a table has the same folds in memory and streamed.
        fold_units = UnitIndex.from_labels(hash_rows_to_buckets(rows, DEFAULT_BUCKET_COUNT, seed))
    periods = None if rows.time is None else UnitIndex.from_labels(rows.time)
    description = "blocks of time" if uses_time_blocks else "whole groups" if dataset.is_grouped else "rows"
    if dataset.near_duplicate_labels is not None:
        description += ", each with its near-copies"
    has_frequency_resampling = _has_nonunit_frequencies(dataset, rows) and not (dataset.is_grouped or dataset.has_time)
    sampling_units = _prepare_rows_for_resampling(rows, dataset) if has_many_samples else rows
    return SamplingDesign(
        sampling_units,
        rows.weight,
        np.ones(len(rows)),
        bootstrap_units,
        fold_units,
        periods,
        description,
        has_frequency_resampling,
    )


def _compute_count_deviation_scale(dataset: Dataset) -> float:
    if not dataset.has_frequency_weights or dataset.is_grouped or dataset.has_time:
        return 1.0
    sample = dataset.get_sample()
    mean_frequency = (
        dataset.weight_sum / dataset.row_count if sample is None else np.average(sample.weight, weights=sample.weight)
    )
    return max(float(mean_frequency), 1.0) ** -0.5


def _prepare_rows_for_resampling(rows: Rows, dataset: Dataset) -> Rows:
    """Return `rows` in the storage format that is fastest to resample: sparse or row-major."""
    if not (dataset.family.is_gaussian and not dataset.fixed_effects and rows.is_mostly_zero):
        return rows.to_row_major()
    from scipy.sparse import csr_array

    from collinea.core.sparse_rows import SparseRows

    return SparseRows.from_rows(rows, csr_array(rows.x))
