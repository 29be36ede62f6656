"""The implementation of the `Likelihood` interface that remedies call."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from collinea.core.arrays import FloatArray, IntArray, invert_nonzero
from collinea.core.moment_batch import MomentBatch
from collinea.core.penalty import Penalty
from collinea.core.sufficient_statistics import SufficientStatistics
from collinea.core.training_sets import TrainingSets
from collinea.errors import InputError
from collinea.families import Family
from collinea.formulas.terms import TermComponent
from collinea.problem.likelihood.absorbed_separation import find_absorbed_separation
from collinea.problem.likelihood.coordinates import CoordinateSystem
from collinea.problem.likelihood.derivatives import LikelihoodBatch
from collinea.problem.likelihood.evaluation import SharedPassEvaluator
from collinea.problem.likelihood.likelihood_data import LikelihoodData
from collinea.problem.likelihood.newton_states import (
    FINAL_FIT_TOLERANCE,
    RESAMPLING_TOLERANCE,
    NewtonStates,
    SolutionPaths,
)
from collinea.problem.likelihood.offset_advice import append_offset_advice
from collinea.problem.likelihood.profiled import ProfiledLikelihoodData
from collinea.problem.likelihood.separation_detection import detect_separation
from collinea.problem.likelihood.working import compute_working_rows
from collinea.problem.separation import Separation
from collinea.solvers.newton import DONE, FAILED, SEPARATED, UNPENALISED_COUNT

_MIN_DIVERGENT_STEP_FRACTION = 1e-5
"""A column is involved in a separation if its last standardised step exceeds this fraction of the largest one."""


@dataclass(frozen=True, eq=False)
class LikelihoodFitter:
    """Fits a binomial or Poisson model to each training set of a moment batch."""

    likelihood_data: LikelihoodData
    unit_counts: FloatArray
    """Shape (training sets, sampling units)."""
    has_outcome_statistics: bool
    """Whether the moment batch's target is the modelled outcome, with an intercept and no offset or effects."""
    offset: TermComponent | None = None
    """The offset term, for error messages. Its values are in the rows."""
    is_final: bool = False
    """Whether the fits are reported. They are then solved to full precision, and any separation is analysed."""
    unpenalised_directions: FloatArray | None = None
    separations: list[Separation] = field(default_factory=list)
    """Output: the separation, if any, that a final fit at one setting found."""

    @property
    def family(self) -> Family:
        return self.likelihood_data.family

    @property
    def null_irls_weight(self) -> float:
        """The approximate IRLS weight (the target's variance) under the model with no slopes."""
        return self.likelihood_data.approximate_null_fit[1]

    def with_unpenalised_directions(self, directions: FloatArray) -> LikelihoodFitter:
        """Return a copy in which every fit includes `directions`, unpenalised. `self` is not modified.

        `directions` has shape (training sets, directions, columns).
        """
        return replace(self, unpenalised_directions=directions)

    def transform_columns(self, transform: Callable[[FloatArray], FloatArray]) -> LikelihoodFitter:
        """Return a copy that applies `transform` to the design matrix of each batch.

        `transform` must be linear along the last axis, and picklable.
        """
        return replace(self, likelihood_data=self.likelihood_data.replace_builder_options(transform=transform))

    def _normalize_counts(self, moment_batch: MomentBatch) -> FloatArray:
        """Return `unit_counts` scaled so that the row weights of each training set sum to 1."""
        return self.unit_counts * invert_nonzero(moment_batch.weight_sum)[:, None]

    def fit_path(self, moment_batch: MomentBatch, penalty: Penalty) -> FloatArray:
        """Fit each training set of `moment_batch` at each setting (hyperparameter value) of `penalty`.

        The result has shape (training sets, settings, slopes + 1), with the intercept last, and NaN where no finite
        value exists. If `is_final`, a separation is stored in `separations`, and non-convergence raises `InputError`.
        """
        coordinates = CoordinateSystem.from_penalty(moment_batch, penalty, self.unpenalised_directions)
        newton_states = NewtonStates(
            self.likelihood_data,
            moment_batch,
            self._normalize_counts(moment_batch),
            coordinates,
            penalty,
            FINAL_FIT_TOLERANCE if self.is_final else RESAMPLING_TOLERANCE,
        )
        if coordinates.dimension == 1 and self.has_outcome_statistics and not penalty.is_firth:
            return self._fit_null_model(moment_batch, newton_states.penalty_schedules.shape[1])
        if penalty.bounds is not None and np.isfinite(penalty.bounds).all():
            newton_states = replace(newton_states, should_detect_separation=False)
        paths = newton_states.solve_paths()
        if self.is_final and not np.ptp(newton_states.penalty_schedules[0, :, UNPENALISED_COUNT]):
            detected = self._find_separation(newton_states, paths)
            if detected is not None or paths.status[0] == SEPARATED:
                return self._fit_under_separation(newton_states, paths, detected)
        if self.is_final and paths.status[0] == FAILED:
            raise _build_convergence_error(self.offset)
        return _convert_paths_to_parameters(coordinates, paths, moment_batch.sd[:, :-1])

    def _fit_null_model(self, moment_batch: MomentBatch, setting_count: int) -> FloatArray:
        """Return the intercept-only fit, repeated `setting_count` times, in the shape that `fit_path` returns."""
        parameters = np.zeros((len(moment_batch), setting_count, moment_batch.mean.shape[1]))
        with np.errstate(invalid="ignore"):
            parameters[..., -1] = self.family.apply_link(moment_batch.mean[:, -1:])
        return np.where(np.isfinite(parameters), parameters, np.nan)

    def _find_separation(
        self, newton_states: NewtonStates, paths: SolutionPaths
    ) -> tuple[Separation, FloatArray] | None:
        """Return the first training set's separation and the directions with no finite estimate, or None.

        `paths` is the result of `newton_states.solve_paths()`. The directions are in `newton_states.coordinates`.
        """
        coordinates, sd = newton_states.coordinates, newton_states.moment_batch.sd[0, :-1]
        last_values = paths.values[0, min(paths.stop_indices[0], paths.values.shape[1] - 1)]
        if isinstance(self.likelihood_data, ProfiledLikelihoodData):
            # Absorbed effects diverge within each evaluation, so the slopes can converge although rows are separated.
            basis = newton_states.find_unconstrained_directions(last_values)
            return (
                find_absorbed_separation(self.likelihood_data, coordinates, basis, last_values, sd)
                if len(basis)
                else None
            )
        if paths.status[0] != SEPARATED:
            return None
        return detect_separation(
            self.likelihood_data,
            coordinates,
            int(newton_states.penalty_schedules[0, 0, UNPENALISED_COUNT]),
            last_values,
            paths.last_steps[0],
            sd,
        )

    def _fit_under_separation(
        self, newton_states: NewtonStates, paths: SolutionPaths, detected: tuple[Separation, FloatArray] | None
    ) -> FloatArray:
        """Refit without the separated rows, and record the separation. Divergent parameters are returned as NaN.

        `detected` is the result of `_find_separation`.
        """
        coordinates, sd = newton_states.coordinates, newton_states.moment_batch.sd[0, :-1]
        if detected is not None and detected[0].is_divergent_column.any() and newton_states.penalty.bounds is not None:
            raise InputError(
                "Even within the bounds some rows are predicted without error, so no finite fit exists. "
                "Bound the columns that separate them on both sides, or penalise them."
            )
        if detected is None:  # the solution is large but finite
            newton_states = replace(newton_states, should_detect_separation=False)
        else:
            newton_states = replace(
                newton_states,
                likelihood_data=self.likelihood_data.replace_builder_options(
                    mask_ignored_rows=detected[0].compute_separated_mask
                ),
                constrained_directions=detected[1],
                should_detect_separation=False,
            )
        parameters: FloatArray = np.zeros((*paths.values.shape[:2], len(sd) + 1))
        if any(newton_states.likelihood_data.scan_batches(_has_weight)):
            if (paths := newton_states.solve_paths()).status[0] == FAILED:
                raise _build_convergence_error(self.offset)
            parameters = _convert_paths_to_parameters(coordinates, paths, sd[None])
        if detected is None:
            return parameters
        self.separations[:] = [replace(detected[0], finite_parameters=parameters[0, 0])]
        return np.where(detected[0].divergent_directions.any(axis=0), np.nan, parameters)

    def compute_gradient(self, moment_batch: MomentBatch, fits: FloatArray | None = None) -> FloatArray:
        """Return each standardised column's covariance with the residuals of `fits`, by default the null fits."""
        if fits is None and self.has_outcome_statistics and self.unpenalised_directions is None:
            return moment_batch.target_covariance
        if fits is None:
            coordinates = CoordinateSystem.from_penalty(moment_batch, Penalty(), self.unpenalised_directions)
            # If the unpenalised directions separate the rows, the last iterate approximates the limit well enough.
            fits = coordinates.to_parameters(
                NewtonStates(
                    self.likelihood_data,
                    moment_batch,
                    self._normalize_counts(moment_batch),
                    coordinates,
                    Penalty(),
                    FINAL_FIT_TOLERANCE,
                )
                .solve_paths()
                .values
            )[:, 0]
        likelihood_data, fits = self.exclude_separated_rows(fits)
        all_indices, coordinates = (
            np.arange(len(moment_batch)),
            CoordinateSystem.from_penalty(moment_batch, Penalty(), None),
        )
        return (
            SharedPassEvaluator(
                likelihood_data.reset_warm_starts(),
                moment_batch,
                coordinates,
                self._normalize_counts(moment_batch),
                all_indices,
            ).compute_gradients(fits)
            * moment_batch.inverse_scale
        )

    def exclude_separated_rows(self, fits: FloatArray) -> tuple[LikelihoodData, FloatArray]:
        """Return the non-separated rows and their fit if the final fit is separated; otherwise all rows and `fits`."""
        if not (self.separations and np.isnan(fits).any()):
            return self.likelihood_data, fits
        separation = self.separations[0]
        likelihood_data = self.likelihood_data.replace_builder_options(
            mask_ignored_rows=separation.compute_separated_mask
        )
        return likelihood_data, np.broadcast_to(separation.finite_parameters, fits.shape)

    def build_quadratic_approximation(self, moment_batch: MomentBatch, fit: FloatArray) -> MomentBatch:
        """Return the moments of the IRLS working problem at `fit`, for a single training set."""
        likelihood_data, fit = self.exclude_separated_rows(fit)
        task = partial(
            _compute_working_statistics,
            likelihood_data.linear_predictor_function,
            fit,
            likelihood_data if isinstance(likelihood_data, ProfiledLikelihoodData) else None,
        )
        batch_statistics = [result for result in likelihood_data.scan_batches(task) if result]
        statistics = SufficientStatistics.concatenate_sets(
            batch_statistics or [moment_batch.moments.replace_factor(0 * moment_batch.moments.factor)],
            moment_batch.is_wide,
        )
        statistics = statistics.summarize_sets(TrainingSets.from_all_units(len(statistics)))
        moments = replace(
            statistics if moment_batch.layout.has_intercept else statistics.to_uncentred(),
            weight_sum=moment_batch.weight_sum,
        )
        return replace(moment_batch, moments=moments, likelihood=None)

    def compute_working_grams(
        self, moment_batch: MomentBatch, fits: FloatArray, training_set_indices: IntArray, columns: list[IntArray]
    ) -> list[FloatArray]:
        """Return, for each listed training set, the IRLS-weighted Gram matrix of its `columns` and working target."""
        likelihood_data = self.likelihood_data
        gram_requests = [
            (
                self.unit_counts[set_index],
                fits[set_index],
                set_columns,
                moment_batch.moments.mean[set_index, set_columns],
            )
            for set_index, set_columns in zip(training_set_indices, columns)
        ]
        task = partial(
            _compute_batch_working_grams,
            likelihood_data.linear_predictor_function,
            likelihood_data if isinstance(likelihood_data, ProfiledLikelihoodData) else None,
            gram_requests,
        )
        grams = (np.sum(batch_grams, axis=0) for batch_grams in zip(*likelihood_data.scan_batches(task)))
        should_centre = moment_batch.layout.has_intercept and not moment_batch.layout.absorbed
        return [
            gram[1:, 1:] - should_centre * np.outer(gram[0, 1:], gram[0, 1:] / (gram[0, 0] or 1.0)) for gram in grams
        ]


def _compute_batch_working_grams(
    compute_predictors: Any,
    profiled_data: ProfiledLikelihoodData | None,
    gram_requests: list[Any],
    batch: LikelihoodBatch,
) -> list[FloatArray]:
    """Return each request's weighted Gram matrix of a column of ones, the centred columns and the working target.

    A request is one training set's (unit counts, parameters, column indices, column means). `compute_predictors` is a
    `LikelihoodData.linear_predictor_function`. `profiled_data`, if given, demeans by the absorbed effects.
    """
    grams = []
    for counts, fit, columns, mean in gram_requests:
        rows = compute_working_rows(
            compute_predictors, fit, batch._replace(weight=batch.compute_weights(counts)), keep_all=True
        )
        matrix = np.column_stack([np.ones(len(rows)), rows.x[:, columns] - mean, rows.y * (rows.weight > 0)])
        matrix = (profiled_data.demean_columns(matrix, rows.weight)[0] if profiled_data else matrix) * np.sqrt(
            rows.weight
        )[:, None]
        grams.append(matrix.T @ matrix)
    return grams


def _build_convergence_error(offset: TermComponent | None) -> InputError:
    """Return the error for non-convergence of Newton's method, with any advice on the model's `offset` term."""
    message = "Newton's method did not converge. Look for extreme values in the columns, or fit a penalised remedy."
    return InputError(append_offset_advice(message, offset))


def _has_weight(batch: LikelihoodBatch) -> bool:
    return bool(batch.weight.any())


def _compute_working_statistics(
    compute_predictors: Any, fit: FloatArray, profiled_data: ProfiledLikelihoodData | None, batch: LikelihoodBatch
) -> SufficientStatistics | None:
    """Return the statistics of the IRLS working rows of `batch` at parameters `fit`, or None if no row has weight.

    `compute_predictors` and `profiled_data` are as for `_compute_batch_working_grams`.
    """
    rows = compute_working_rows(compute_predictors, fit, batch, keep_all=profiled_data is not None)
    if profiled_data:
        matrix = profiled_data.demean_columns(np.column_stack([rows.x, rows.y]), rows.weight)[0]
        rows = replace(rows, x=matrix[:, :-1], y=matrix[:, -1]).take_rows(np.flatnonzero(rows.weight))
    return rows.compute_statistics() if len(rows) else None


def _convert_paths_to_parameters(coordinates: CoordinateSystem, paths: SolutionPaths, sd: FloatArray) -> FloatArray:
    """Convert `paths` to slopes and intercepts, with NaN from the setting at which a training set stopped.

    At that setting, a separated fit keeps the slopes that were not diverging, but not its intercept.
    """
    parameters, stopped_indices = coordinates.to_parameters(paths.values), np.flatnonzero(paths.status != DONE)
    step_sizes = (
        np.abs(coordinates.take_sets(stopped_indices).to_parameters(paths.last_steps[stopped_indices, None])[:, 0, :-1])
        * sd[stopped_indices]
    )
    for set_index, step_size in zip(stopped_indices.tolist(), step_sizes):
        last_parameters = parameters[set_index, paths.stop_indices[set_index]].copy()
        parameters[set_index, paths.stop_indices[set_index] :] = np.nan
        if paths.status[set_index] == SEPARATED and step_size.max() > _MIN_DIVERGENT_STEP_FRACTION * abs(
            paths.last_steps[set_index, 0]
        ):
            parameters[set_index, paths.stop_indices[set_index], :-1] = np.where(
                step_size > _MIN_DIVERGENT_STEP_FRACTION * step_size.max(), np.nan, last_parameters[:-1]
            )
    return parameters
