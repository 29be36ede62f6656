"""The problem whose loss is the deviance of a binomial or Poisson target."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from collinea.cached import set_cached_default
from collinea.core.arrays import BoolArray, FloatArray, IntArray
from collinea.core.moment_batch import MomentBatch
from collinea.core.penalty import Penalty
from collinea.core.rows import Rows
from collinea.core.sufficient_statistics import SufficientStatistics
from collinea.errors import InputError
from collinea.problem.base import FittedParameters, Problem
from collinea.problem.dataset import Dataset
from collinea.problem.folds import Folds
from collinea.problem.gaussian import GaussianProblem
from collinea.problem.likelihood import scoring
from collinea.problem.likelihood.derivatives import LikelihoodBatch
from collinea.problem.likelihood.fitter import LikelihoodFitter
from collinea.problem.likelihood.likelihood_data import BatchBuilder, LikelihoodData
from collinea.problem.likelihood.newton_states import MAX_SEPARATE_SOLVE_ELEMENTS
from collinea.problem.likelihood.offset_advice import append_offset_advice
from collinea.problem.likelihood.profiled import ProfiledLikelihoodData
from collinea.problem.likelihood.working import compute_working_dataset
from collinea.problem.sampling_design import SamplingDesign
from collinea.problem.scores import OutOfFoldResult, Score
from collinea.remedies.base import FitResult, Remedy, expand_index_coefficients
from collinea.remedies.parameter import PLACEHOLDER_GRID

_MAX_BATCHED_SPLITS, _MAX_BATCHED_ELEMENTS = 60, 1 << 23
_MIN_BATCHED_SPLITS = 10
"""This many splits share each pass regardless of the row count, at the cost of one count per row and fold."""
_FULL_SAMPLE_COUNTS = np.ones((1, 1))


@dataclass(frozen=True, eq=False)
class LikelihoodProblem(Problem):
    """A batch of training sets whose loss is the binomial or Poisson deviance."""

    dataset: Dataset
    seed: int
    gaussian_problem: GaussianProblem
    """The same training sets, whose statistics determine each set's scaling, components and dropped columns."""
    likelihood_data: LikelihoodData
    _unit_counts: FloatArray | None = None
    """Shape (training sets, sampling units). None for the single training set that holds all of `likelihood_data`."""
    _sampling_design: SamplingDesign | None = None
    folds: Folds | None = None

    @staticmethod
    def from_gaussian_problem(gaussian_problem: GaussianProblem) -> LikelihoodProblem:
        dataset = gaussian_problem.dataset
        batch_builder, (rows, has_all_rows) = BatchBuilder(dataset.family), dataset.loaded_rows
        if dataset.has_frequency_weights and dataset.family.has_counts:
            _reject_rate_target(rows, dataset.layout.target)
        if dataset.fixed_effects:
            likelihood_data: LikelihoodData = ProfiledLikelihoodData(
                batch_builder, rows, level_counts=tuple(dataset.fixed_effects.absorber.level_counts)
            )
        else:
            likelihood_data = LikelihoodData(batch_builder, rows, None if has_all_rows else dataset.scan_batches)
        return LikelihoodProblem(dataset, gaussian_problem.seed, gaussian_problem, likelihood_data)

    @cached_property
    def _unit_indexed_data(self) -> LikelihoodData:
        """Return the likelihood data with each row mapped to its sampling unit."""
        if self._unit_counts is not None:
            return self.likelihood_data
        if isinstance(sampling_units := self.gaussian_problem.sampling_design.sampling_units, SufficientStatistics):
            return self.likelihood_data.replace_builder_options(
                find_unit_indices=self.dataset.store.get_buckets(self.seed).build_bucket_lookup()
            )
        assert isinstance(sampling_units, Rows)
        return self.likelihood_data.replace_builder_options(
            find_unit_indices=partial(_find_row_indices, sampling_units.input_indices)
        )

    @cached_property
    def sampling_design(self) -> SamplingDesign:
        if self._sampling_design is not None:
            return self._sampling_design
        gaussian_design = self.gaussian_problem.sampling_design
        events, non_events = sum(
            self._unit_indexed_data.scan_batches(partial(_sum_class_weights_by_unit, len(gaussian_design))),
            np.zeros(()),
        )
        return replace(
            gaussian_design,
            class_weight_sums=(events, non_events) if events.sum() <= non_events.sum() else (non_events, events),
        )

    @property
    def _has_outcome_statistics(self) -> bool:
        """Return whether the Gaussian statistics describe the outcome itself, with an intercept and no effects."""
        return (
            self.dataset.design.response.is_untransformed
            and self.dataset.layout.has_intercept
            and not self.dataset.fixed_effects
        )

    @cached_property
    def _fitter(self) -> LikelihoodFitter:
        counts = _FULL_SAMPLE_COUNTS if self._unit_counts is None else self._unit_counts
        return LikelihoodFitter(
            self.likelihood_data, counts, self._has_outcome_statistics, self.dataset.design.response.offset
        )

    def _build_moment_batch(self, fitter: LikelihoodFitter) -> MomentBatch:
        noise_sd = 1 / math.sqrt(self.dataset.weight_scale)
        return replace(
            self.gaussian_problem.moment_batch,
            likelihood=fitter,
            target_scale=np.ones(len(self.weight_sum)),
            known_noise_sd=noise_sd,
        )

    @cached_property
    def moment_batch(self) -> MomentBatch:
        return self._build_moment_batch(self._fitter)

    @property
    def weight_sum(self) -> FloatArray:
        return self.gaussian_problem.weight_sum

    @property
    def can_be_fitted(self) -> BoolArray:
        """Return which training sets have an event and, for a binomial target, a non-event."""
        if self._unit_counts is None or (class_weight_sums := self.sampling_design.class_weight_sums) is None:
            return self.weight_sum > 0
        return (self._unit_counts @ class_weight_sums[0] > 0) & (self._unit_counts @ class_weight_sums[1] > 0)

    def _derive_problem(
        self, gaussian_problem: Any, counts: FloatArray, folds: Folds | None = None
    ) -> LikelihoodProblem:
        return LikelihoodProblem(
            self.dataset, self.seed, gaussian_problem, self._unit_indexed_data, counts, self.sampling_design, folds
        )

    def build_training_sets(
        self, counts: FloatArray, folds: Folds | None = None, share_target_scale: bool = False
    ) -> LikelihoodProblem:
        return self._derive_problem(self.gaussian_problem.build_training_sets(counts, folds), counts, folds)

    def build_test_sets(self, counts: FloatArray) -> LikelihoodProblem:
        return self._derive_problem(self.gaussian_problem.build_test_sets(counts), counts)

    def attach_folds(self, folds: Folds) -> LikelihoodProblem:
        return self._derive_problem(
            self.gaussian_problem.attach_folds(folds), self.sampling_design.full_sample_counts, folds
        )

    def split_train_test(
        self, training_set_indices: IntArray, splits: IntArray
    ) -> tuple[LikelihoodProblem, LikelihoodProblem]:
        assert self.folds is not None and self._unit_counts is not None
        train, test = self.gaussian_problem.split_train_test(training_set_indices, splits)
        train_mask, test_mask = self.folds.get_unit_masks(training_set_indices, splits)
        return (
            self._derive_problem(train, self._unit_counts[training_set_indices] * train_mask),
            self._derive_problem(test, self._unit_counts[training_set_indices] * test_mask),
        )

    def _derive_problem_from_rows(
        self, gaussian_problem: GaussianProblem, rows: Rows, **changes: Any
    ) -> LikelihoodProblem:
        likelihood_data = replace(
            self.likelihood_data.replace_builder_options(find_unit_indices=None),
            rows=rows,
            stream_scanner=None,
            **changes,
        )
        return LikelihoodProblem(self.dataset, self.seed, gaussian_problem, likelihood_data)

    def build_test_set_from_rows(self, rows: Rows) -> LikelihoodProblem:
        if (fixed_effects := self.dataset.fixed_effects) is None:
            return self._derive_problem_from_rows(self.gaussian_problem.build_test_set_from_rows(rows), rows)
        return self._derive_problem_from_rows(
            self.gaussian_problem.build_test_set_from_rows(rows),
            fixed_effects.shift_by_effects(rows, -1),
            training_data=self.likelihood_data,
        )

    def replace_rows(self, rows: Rows) -> LikelihoodProblem:
        return self._derive_problem_from_rows(self.gaussian_problem.replace_rows(rows), rows)  # type: ignore[arg-type]

    def copy_borrowed_rows(self) -> LikelihoodProblem:
        likelihood_data, dataset = self.likelihood_data, self.dataset
        if dataset.has_dense_matrix and not dataset.store.owns_rows:
            likelihood_data = replace(
                likelihood_data, rows=replace(likelihood_data.rows, x=likelihood_data.rows.x.copy())
            )
        owned = replace(
            self,
            gaussian_problem=self.gaussian_problem.copy_borrowed_rows(),
            likelihood_data=likelihood_data,
            _sampling_design=self.sampling_design,
        )
        set_cached_default(
            owned,
            "_unit_indexed_data",
            likelihood_data.replace_builder_options(
                find_unit_indices=self._unit_indexed_data.batch_builder.find_unit_indices
            ),
        )
        return owned

    def fit_remedy(self, remedy: Remedy, grid: FloatArray) -> FloatArray:
        return remedy.solve_path(self.moment_batch, grid)

    def describe_fit(self, remedy: Remedy, grid: FloatArray = PLACEHOLDER_GRID) -> FitResult:
        moment_batch = self._build_moment_batch(replace(self._fitter, is_final=True, separations=[]))
        return remedy.build_fit_result(moment_batch, grid)

    def finalize_fit(self, fit_result: FitResult) -> FittedParameters:
        parameters, fitter, separation = fit_result.solutions[0] + 0.0, fit_result.moment_batch.likelihood, None
        assert isinstance(fitter, LikelihoodFitter)
        if fitter.separations and np.isnan(parameters).any():
            index_separation = fitter.separations[0]
            expand = partial(
                expand_index_coefficients,
                index_positions=fit_result.index_positions,
                index_weights=fit_result.index_weights,
            )
            separation = replace(
                index_separation,
                direction=expand(index_separation.direction),
                divergent_directions=expand(index_separation.divergent_directions),
                finite_parameters=expand(index_separation.finite_parameters),
            )
        elif np.isnan(parameters).any():
            message = "No finite fit exists, since the target hardly varies in the rows that are fitted."
            raise InputError(append_offset_advice(message, fitter.offset))
        elif fitter.separations and not fitter.separations[0].divergent_directions.any():
            # The absorbed effects alone separate some rows.
            separation = replace(fitter.separations[0], finite_parameters=parameters)
        fitted = FittedParameters(parameters[:-1], float(parameters[-1]), None, separation)
        if (fixed_effects := self.dataset.fixed_effects) is None:
            return fitted
        likelihood_data = self._exclude_separated_rows(fitted)
        assert isinstance(likelihood_data, ProfiledLikelihoodData)
        # The fit used demeaned columns, but a model applies its slopes to the original columns.
        effects = fixed_effects.normalize_effects(
            likelihood_data.fit_effects(fitted.parameters[None])[0]
            - fixed_effects.effects[:, :-1] @ fitted.parameters[:-1]
        )
        effects[: fixed_effects.absorber.level_counts[0]] += fitted.parameters[-1]
        if separation and separation.level_offsets is not None:
            offsets = separation.level_offsets - fixed_effects.effects[:, :-1] @ separation.direction[:-1]
            fitted = fitted._replace(unabsorbed_separation=replace(separation, level_offsets=offsets))
        return fitted._replace(intercept=0.0, effects=effects)

    def _exclude_separated_rows(self, fitted: FittedParameters) -> LikelihoodData:
        return (
            self.likelihood_data.replace_builder_options(mask_ignored_rows=fitted.separation.compute_separated_mask)
            if fitted.separation
            else self.likelihood_data
        )

    def build_working_dataset(self, fitted: FittedParameters) -> Dataset | None:
        return compute_working_dataset(self.dataset, self._exclude_separated_rows(fitted), fitted.parameters)

    def build_quadratic_approximation(self, fitted: FittedParameters) -> MomentBatch:
        return replace(
            self._fitter, likelihood_data=self._exclude_separated_rows(fitted)
        ).build_quadratic_approximation(self.moment_batch, fitted.parameters)

    def compute_losses(self, test: Problem, fits: Iterable[FloatArray]) -> list[FloatArray]:
        assert isinstance(test, LikelihoodProblem)
        fit_list = list(fits)
        losses = scoring.compute_deviances(
            test.likelihood_data, test._fitter.unit_counts, np.concatenate(fit_list, axis=1)
        )
        return np.split(losses, np.cumsum([fit.shape[1] for fit in fit_list])[:-1], axis=1)

    @cached_property
    def _null_parameters(self) -> FloatArray:
        return self._fitter.fit_path(self.moment_batch, Penalty())[:, 0]

    def compute_null_parameters(self) -> FloatArray:
        return self._null_parameters

    def compute_null_losses(self, test: Problem) -> FloatArray:
        return self.compute_losses(test, [self._null_parameters[:, None]])[0][:, 0]

    @cached_property
    def null_loss(self) -> float:
        return float(self.compute_null_losses(self)[0] / self.weight_sum[0])

    def score_fit(self, test: Problem, fitted: FittedParameters | None) -> Score:
        assert isinstance(test, LikelihoodProblem)
        parameters, separation = (fitted.parameters, fitted.separation) if fitted else (self._null_parameters[0], None)
        # The separating boundary is unknown for new levels.
        if separation and test.dataset.fixed_effects is not self.dataset.fixed_effects:
            return Score(math.nan, math.nan)
        return scoring.compute_score(
            test.likelihood_data, test._fitter.unit_counts[0], parameters, separation, with_auc=test is not self
        )

    def predict_out_of_fold(self, folds: Folds, parameters: FloatArray) -> list[OutOfFoldResult]:
        return scoring.score_out_of_fold(self._unit_indexed_data, folds, parameters, self.dataset.input_row_count)

    def estimate_uncorrelated_sd(self, min_loss: float) -> float:
        """Scale by `min_loss`: a better fit lowers the binomial variance, and reveals Poisson overdispersion."""
        irls_weight = self._fitter.null_irls_weight
        sample_size = float(self.weight_sum[0]) * self.dataset.effective_sample_size / self.dataset.weight_sum
        if not self.dataset.family.has_known_dispersion:
            return math.sqrt(max(min_loss, 1.0) / (irls_weight * sample_size))
        return 1 / math.sqrt(irls_weight * sample_size * min(min_loss / self.null_loss, 1.0))

    @property
    def _is_batched(self) -> bool:
        """Return whether training sets are expected to share passes over the rows, not be solved separately."""
        element_count = self.dataset.row_count * (len(self.dataset.layout.columns) + 1)
        return not self.dataset.is_wide and (
            element_count > MAX_SEPARATE_SOLVE_ELEMENTS or self.dataset.fixed_effects is not None
        )

    @property
    def estimated_operations(self) -> float:
        """Estimate the multiply-adds for one sample, assuming about 2,000 settings."""
        row_count, width = self.dataset.row_count, len(self.dataset.layout.columns) + 1
        dimension = min(row_count, width)
        per_setting = (
            row_count * (25 + 2 * dimension)
            + (0.05 * row_count * dimension**2 if self._is_batched else 0.2 * row_count * dimension**2)
            + dimension**3
        )
        per_setting += 2 * row_count * width * self.dataset.is_wide + (2e6 + 2000 * row_count) * (
            self.dataset.fixed_effects is not None
        )
        return self.gaussian_problem.estimated_operations + 2000 * (per_setting + 3e4)

    def compute_samples_per_chunk(self, splits_per_sample: int = 1) -> int:
        return (
            self.splits_per_chunk // splits_per_sample
            if self._is_batched
            else self.gaussian_problem.compute_samples_per_chunk(splits_per_sample)
        )

    @property
    def splits_per_chunk(self) -> int:
        if not self._is_batched:
            return min(self.gaussian_problem.splits_per_chunk, _MAX_BATCHED_ELEMENTS // 4 // self.dataset.row_count)
        width = len(self.dataset.layout.columns) + 1
        max_by_counts = max(_MIN_BATCHED_SPLITS, _MAX_BATCHED_ELEMENTS // len(self.gaussian_problem.sampling_design))
        return max(1, min(_MAX_BATCHED_SPLITS, max_by_counts, _MAX_BATCHED_ELEMENTS // (2 * width**2)))

    @property
    def max_threads(self) -> int | None:
        return self.gaussian_problem.max_threads


def _reject_rate_target(rows: Rows, target: str) -> None:
    """Raise `InputError` if the target is a count divided by the frequency weights."""

    def are_integers(values: Any) -> bool:
        return np.allclose(values, np.rint(values), rtol=1e-9, atol=1e-6)

    if not are_integers(rows.outcome) and are_integers(np.asarray(rows.outcome) * rows.weight):
        raise InputError(
            f"{target!r} is a count divided by freq_weights, which would take each rate for many observations and make "
            "every interval too narrow. Give the count as the target, and the log of its exposure as the offset."
        )


def _find_row_indices(input_indices: IntArray, rows: Rows) -> IntArray:
    return (
        np.arange(len(rows)) if len(rows) == len(input_indices) else np.searchsorted(input_indices, rows.input_indices)
    )


def _sum_class_weights_by_unit(unit_count: int, batch: LikelihoodBatch) -> FloatArray:
    """Return each unit's weight of events and of non-events; for counts, of non-zero rows and of all rows."""
    events, non_events = (batch.y, 1 - batch.y) if batch.family.has_classes else (batch.y > 0, 1.0)
    return np.array(
        [np.bincount(batch.unit_indices, batch.weight * indicator, unit_count) for indicator in (events, non_events)]
    )
