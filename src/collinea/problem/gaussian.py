"""The squared-error problem, in which a training set is fully described by its sufficient statistics."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from collinea.cached import clear_cached_value, set_cached_default
from collinea.core.arrays import BoolArray, FloatArray, IntArray, make_unit_vector
from collinea.core.moment_batch import MomentBatch, compute_squared_error
from collinea.core.rows import Rows
from collinea.core.sufficient_statistics import SufficientStatistics
from collinea.core.training_sets import TrainingSets
from collinea.problem import leave_one_out
from collinea.problem.base import FittedParameters, LeaveOneOutEvaluator, Problem
from collinea.problem.buckets import DEFAULT_BUCKET_COUNT
from collinea.problem.dataset import Dataset
from collinea.problem.folds import Folds
from collinea.problem.residuals import compute_held_out_residuals, convert_residuals_to_predictions
from collinea.problem.sampling_design import SamplingDesign, build_sampling_design
from collinea.problem.scores import OutOfFoldResult, Score
from collinea.remedies.base import FitResult, Remedy
from collinea.remedies.parameter import PLACEHOLDER_GRID

_MAX_FOLD_BLOCKS = 64
"""Up to this block count, merging block statistics is faster than summarising each training set from its rows."""
_CHUNK_ELEMENTS = 1 << 20
"""Array elements in one chunk of training sets: enough to make the Python overhead small."""
_MAX_ROW_COPY_BYTES = 4e8
"""The memory that all threads together may use for copies of wide rows."""
_MAX_NEARLY_WIDE_ROWS_PER_COLUMN, _MAX_WIDE_TRAINING_ROWS_PER_COLUMN, _MIN_COSTLY_SPECTRUM_ROWS = 1.25, 0.92, 100
"""Rows per column in a table and in a training set; and the row count above which a cubic cost is worth reducing."""
_MAX_UNSATURATED_COLUMNS_PER_ROW = 0.75
"""Above this ratio of columns to rows, the residuals give a poor estimate of the noise."""


@dataclass(frozen=True, eq=False)
class GaussianProblem(Problem):
    """A batch of training sets with squared-error loss."""

    dataset: Dataset
    seed: int
    has_many_samples: bool
    needs_rows: bool
    _sampling_design: SamplingDesign | None = None
    _statistics: SufficientStatistics | None = None
    """The statistics of the training sets. None for the full sample, whose statistics the dataset's store holds."""
    _target_scale: FloatArray | None = None
    _unit_counts: FloatArray | None = None
    folds: Folds | None = None
    _block_statistics: SufficientStatistics | None = None
    """With few folds: the statistics of each fold block. Each unit is read once, and training sets merge blocks."""

    @cached_property
    def sampling_design(self) -> SamplingDesign:
        return self._sampling_design or build_sampling_design(
            self.dataset, self.seed, self.has_many_samples, self._needs_row_units
        )

    @property
    def _needs_row_units(self) -> bool:
        return self.needs_rows

    @property
    def moment_batch(self) -> MomentBatch:
        return self.dataset.moment_batch if self._statistics is None else self._training_moment_batch

    @cached_property
    def _training_moment_batch(self) -> MomentBatch:
        moment_batch = MomentBatch.from_statistics(self.statistics, self.dataset.layout, self._target_scale)
        width = self.statistics.width
        has_few_rows = (
            self._is_nearly_wide and self.statistics.max_factor_rows < _MAX_WIDE_TRAINING_ROWS_PER_COLUMN * width
        )
        return replace(moment_batch, has_wide_training_sets=True) if has_few_rows else moment_batch

    @property
    def _is_nearly_wide(self) -> bool:
        """Return whether there are barely more rows than columns. Training sets are then wide, and built from rows."""
        sampling_units = self.sampling_design.sampling_units
        return (
            isinstance(sampling_units, Rows)
            and not sampling_units.is_wide
            and _MIN_COSTLY_SPECTRUM_ROWS
            < len(sampling_units)
            < _MAX_NEARLY_WIDE_ROWS_PER_COLUMN * sampling_units.width
        )

    @property
    def statistics(self) -> SufficientStatistics:
        return self.dataset.store.statistics if self._statistics is None else self._statistics

    @property
    def weight_sum(self) -> FloatArray:
        return self.statistics.weight_sum

    def _derive_problem(
        self, statistics: SufficientStatistics | None, target_scale: FloatArray | None = None, *split_fields: object
    ) -> GaussianProblem:
        """Return a problem on the same dataset. `split_fields` are `_unit_counts`, `folds` and `_block_statistics`."""
        shared_fields = (self.dataset, self.seed, self.has_many_samples, self.needs_rows, self.sampling_design)
        return type(self)(*shared_fields, statistics, target_scale, *split_fields)  # type: ignore[arg-type]

    def _summarize_fold_blocks(
        self, counts: FloatArray, folds: Folds | None
    ) -> tuple[SufficientStatistics, SufficientStatistics] | None:
        """Return the statistics of each training set's fold blocks and of the sets; None if blocks are not used."""
        sampling_units = self.sampling_design.sampling_units
        if (
            folds is None
            or sampling_units.is_wide
            or self._is_nearly_wide
            or (block_count := folds.train_mask.shape[1]) > _MAX_FOLD_BLOCKS
        ):
            return None
        block_statistics = sampling_units.summarize_sets(
            TrainingSets.from_blocks(counts, folds.block_indices, block_count)
        )
        return block_statistics, _merge_fold_blocks(
            block_statistics, np.arange(len(counts)), np.ones((len(counts), block_count), bool)
        )

    def build_training_sets(
        self, counts: FloatArray, folds: Folds | None = None, share_target_scale: bool = False
    ) -> GaussianProblem:
        block_statistics, set_statistics = self._summarize_fold_blocks(counts, folds) or (
            None,
            self._summarize_training_sets(TrainingSets.from_counts(counts)),
        )
        return self._derive_problem(
            set_statistics,
            self.moment_batch.target_scale.repeat(len(counts)) if share_target_scale else None,
            counts,
            folds,
            block_statistics,
        )

    def _summarize_training_sets(self, training_sets: TrainingSets) -> SufficientStatistics:
        return self.sampling_design.sampling_units.summarize_sets(training_sets)

    def build_test_sets(self, counts: FloatArray) -> GaussianProblem:
        return self._derive_problem(
            self.sampling_design.sampling_units.summarize_sets(TrainingSets.from_counts(counts))
        )

    def attach_folds(self, folds: Folds) -> GaussianProblem:
        block_statistics, set_statistics = self._summarize_fold_blocks(
            self.sampling_design.full_sample_counts, folds
        ) or (None, None)
        if set_statistics is not None:  # this saves a pass over the rows
            set_cached_default(self.dataset.store, "statistics", set_statistics)
        return self._derive_problem(
            None, self.moment_batch.target_scale, self.sampling_design.full_sample_counts, folds, block_statistics
        )

    def split_train_test(
        self, training_set_indices: IntArray, splits: IntArray
    ) -> tuple[GaussianProblem, GaussianProblem]:
        assert self.folds is not None and self._unit_counts is not None
        target_scales = self.moment_batch.target_scale if self._target_scale is None else self._target_scale
        target_scale, test_mask = target_scales[training_set_indices], self.folds.test_mask[splits]
        # Release the full-sample statistics of very wide data, because the folds need the memory.
        if self._statistics is None and self.dataset.store.release_statistics():
            clear_cached_value(self.dataset, "moment_batch")
        if self._block_statistics is None:
            train_and_test_sets = [
                TrainingSets.from_counts(self._unit_counts[training_set_indices] * mask)
                for mask in self.folds.get_unit_masks(training_set_indices, splits)
            ]
            train = self._summarize_training_sets(train_and_test_sets[0])
            test = self.sampling_design.sampling_units.summarize_sets(train_and_test_sets[1])
        elif (test_mask.sum(axis=1) == 1).all():
            train = _merge_fold_blocks(self._block_statistics, training_set_indices, self.folds.train_mask[splits])
            test = self._block_statistics.take_sets(
                training_set_indices * test_mask.shape[1] + test_mask.argmax(axis=1)
            )
        else:
            train = _merge_fold_blocks(self._block_statistics, training_set_indices, self.folds.train_mask[splits])
            test = _merge_fold_blocks(self._block_statistics, training_set_indices, test_mask)
        return self._derive_problem(train, target_scale), self._derive_problem(test)

    def build_test_set_from_rows(self, rows: Rows) -> GaussianProblem:
        return replace(self, _statistics=rows.compute_statistics(), _target_scale=None)

    def copy_borrowed_rows(self) -> GaussianProblem:
        return replace(
            self,
            _sampling_design=self.sampling_design if self.dataset.store.owns_rows else self.sampling_design.copy_rows(),
        )

    def fit_remedy(self, remedy: Remedy, grid: FloatArray) -> FloatArray:
        return remedy.solve_path(self.moment_batch, grid)

    def describe_fit(self, remedy: Remedy, grid: FloatArray = PLACEHOLDER_GRID) -> FitResult:
        return remedy.build_fit_result(self.moment_batch, grid)

    def compute_losses(self, test: Problem, fits: Iterable[FloatArray]) -> list[FloatArray]:
        assert isinstance(test, GaussianProblem)
        test_factor = self.moment_batch.build_test_factor(test.statistics)
        return [compute_squared_error(test_factor, slopes) for slopes in fits]

    def finalize_fit(self, fit_result: FitResult) -> FittedParameters:
        slopes, fixed_effects = fit_result.coefficients[0], self.dataset.fixed_effects
        if fixed_effects:
            return FittedParameters(slopes, 0.0, fixed_effects.compute_target_effects(slopes))
        return FittedParameters(slopes, float(self.moment_batch.compute_intercepts(slopes[None, None])[0, 0]))

    def score_fit(self, test: Problem, fitted: FittedParameters | None) -> Score:
        squared_error = (
            self.compute_losses(test, [fitted.coefficients[None, None]])[0]
            if fitted
            else self.compute_null_losses(test)
        )
        return Score.from_mse(squared_error.item() / test.weight_sum[0])

    def append_intercepts(self, fits: FloatArray) -> FloatArray:
        return np.concatenate([fits, self.moment_batch.compute_intercepts(fits)[..., None]], axis=2)

    def predict_out_of_fold(self, folds: Folds, parameters: FloatArray) -> list[OutOfFoldResult] | None:
        residuals = compute_held_out_residuals(self.dataset, self.sampling_design, self.seed, folds, parameters)
        return None if residuals is None else convert_residuals_to_predictions(residuals, self.dataset)

    def compute_null_parameters(self) -> FloatArray:
        return self.moment_batch.mean * make_unit_vector(self.statistics.width, self.statistics.width - 1)

    def compute_null_losses(self, test: Problem) -> FloatArray:
        assert isinstance(test, GaussianProblem)
        return self.moment_batch.compute_null_squared_error(test.statistics)

    @property
    def null_loss(self) -> float:
        return float(self.moment_batch.sd[0, -1]) ** 2

    def estimate_uncorrelated_sd(self, min_loss: float) -> float:
        moment_batch = self.moment_batch
        sample_size = float(moment_batch.sample_size[0])
        is_saturated = (
            moment_batch.is_wide
            or moment_batch.active_column_count[0] + 1 > _MAX_UNSATURATED_COLUMNS_PER_ROW * sample_size
        )
        noise_sd = math.sqrt(min_loss) if is_saturated else float(moment_batch.compute_residual_sd()[0])
        return noise_sd / math.sqrt(
            float(moment_batch.weight_sum[0]) * self.dataset.effective_sample_size / self.dataset.weight_sum
        )

    def build_leave_one_out_evaluator(self, remedy: Remedy | None) -> LeaveOneOutEvaluator | None:
        dataset = self.dataset
        if dataset.is_grouped or dataset.has_time or not dataset.has_rows:
            return None
        if remedy is None:
            return partial(leave_one_out.compute_null_error, dataset)
        fit_result = self.describe_fit(remedy)
        smoother = None if fit_result.has_data_dependent_columns else fit_result.smoother
        return None if smoother is None else partial(leave_one_out.compute_smoother_error, dataset, smoother)

    @property
    def estimated_operations(self) -> float:
        """Estimate the multiply-adds for one sample, with constants that were fitted to timings."""
        row_count, column_count = self.dataset.row_count, len(self.dataset.layout.columns)
        if self.dataset.is_wide:
            return 6 * (
                0.8 * row_count**2 * column_count + (250 * row_count + 12_000) * column_count + 5 * row_count**3 + 5e7
            )
        uses_buckets = isinstance(self.sampling_design.sampling_units, SufficientStatistics)
        summary_operations = (
            4 * DEFAULT_BUCKET_COUNT * column_count**2
            if uses_buckets
            else row_count * (column_count**2 + 60 * column_count + 400)
        )
        return summary_operations + 6 * (3 * column_count**3 + 3000 * column_count**2 + 1e5)

    def compute_samples_per_chunk(self, splits_per_sample: int = 1) -> int:
        # Each sample also holds one count per sampling unit.
        return min(self._training_sets_per_chunk // splits_per_sample, _CHUNK_ELEMENTS // len(self.sampling_design))

    @property
    def splits_per_chunk(self) -> int:
        counts_per_split = len(self.sampling_design) if self._block_statistics is None else 1
        return min(self._training_sets_per_chunk, 4 * _CHUNK_ELEMENTS // counts_per_split)

    @property
    def _training_sets_per_chunk(self) -> int:
        sampling_units = self.sampling_design.sampling_units
        elements_per_set = (
            (100 + 3 * len(sampling_units)) * sampling_units.width
            if sampling_units.is_wide
            else 30 * sampling_units.width + 6 * sampling_units.width**2
        )
        return max(1, _CHUNK_ELEMENTS // elements_per_set)

    @property
    def max_threads(self) -> int | None:
        sampling_units = self.sampling_design.sampling_units
        row_bytes = 8 * len(sampling_units) * sampling_units.width
        return (
            max(1, int(max(_MAX_ROW_COPY_BYTES, 2 * row_bytes) // (row_bytes + 1000 * sampling_units.width)))
            if sampling_units.is_wide
            else None
        )


def _merge_fold_blocks(
    block_statistics: SufficientStatistics, training_set_indices: IntArray, block_mask: BoolArray
) -> SufficientStatistics:
    """For each of `training_set_indices`, merge the statistics of its blocks in the matching row of `block_mask`."""
    merges = TrainingSets.from_counts(block_mask.astype(np.float64))
    return block_statistics.summarize_sets(
        replace(
            merges,
            unit_indices=merges.unit_indices + np.repeat(training_set_indices * block_mask.shape[1], merges.sizes),
        )
    )
