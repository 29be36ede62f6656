"""Newton's method for a batch of training sets, with the solver chosen by the size of the problem."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from collinea.cached import set_cached_default
from collinea.core.arrays import FloatArray, IntArray, invert_nonzero, make_unit_vector
from collinea.core.labels import hash_to_buckets
from collinea.core.moment_batch import MomentBatch
from collinea.core.penalty import Penalty
from collinea.core.training_sets import TrainingSets
from collinea.parallel import map_in_parallel, split_into_chunks
from collinea.problem.likelihood.coordinates import CoordinateSystem
from collinea.problem.likelihood.evaluation import FirthEvaluator, SharedPassEvaluator
from collinea.problem.likelihood.likelihood_data import LikelihoodData
from collinea.problem.likelihood.profiled import ProfiledLikelihoodData
from collinea.solvers.active_set import LOWER, UPPER
from collinea.solvers.batched_newton import solve_batched_newton
from collinea.solvers.newton import (
    DONE,
    FLOAT64_HESSIAN,
    NEWTON_STATE_DTYPE,
    PATH_POSITION,
    RIDGE,
    SHARED_HESSIAN,
    THRESHOLD,
    UNPENALISED_COUNT,
)
from collinea.solvers.separating_direction import find_null_directions
from collinea.solvers.sequential_newton import ResponseArrays, solve_sequential_newton
from collinea.solvers.wide_likelihood import solve_wide_likelihood_path
from collinea.solvers.wide_path import MAX_UNSCREENED_COLUMNS

FINAL_FIT_TOLERANCE, RESAMPLING_TOLERANCE = 1e-13, 1e-6
"""The tolerated error in the linear predictors of a final fit; and the worst relative error in a held-out deviance."""
MAX_SEPARATE_SOLVE_ELEMENTS = 1 << 18
"""A training set with at most this many elements fits in the CPU cache, and is faster solved alone than batched."""
_MAX_PROJECTED_ROW_ELEMENTS = 1 << 22
"""The most row elements to project onto a training set's directions. Each thread holds three copies of them."""
_TYPICAL_HESSIANS_PER_FIT = 10
"""The Hessians that one batched fit needs. Transforming each costs as much as projecting 2 * dimension rows."""
_HESSIAN_REFRESH_INTERVAL = 6
"""Steps between Hessian updates in a separate solve. It is increased with the column count, as updates cost more."""
_WARM_START_SAMPLE_ROWS = 20_000
"""The size of the subsample whose fit warm-starts a fit to many times as many rows."""
_MAX_HESSIAN_ELEMENTS = 1 << 24
_MIN_FLOAT32_EIGENVALUE_RATIO, _MIN_FLOAT64_EIGENVALUE_RATIO = 1e-4, 1e-10
"""The smallest eigenvalue ratio at which a Hessian of the columns, in each precision, can be whitened afterwards."""


class SolutionPaths(NamedTuple):
    """The solver's result for each training set."""

    values: FloatArray
    """Shape (training sets, settings, coordinates)."""
    status: IntArray
    stop_indices: IntArray
    """The index of the setting at which each training set stopped, if its `status` is not `DONE`."""
    last_steps: FloatArray
    """The last Newton step, with shape (training sets, coordinates)."""


@dataclass(frozen=True, eq=False)
class NewtonStates:
    """The inputs of one penalised fit to each training set. `solve_paths` runs the solver."""

    likelihood_data: LikelihoodData
    moment_batch: MomentBatch
    unit_counts: FloatArray
    """Shape (training sets, sampling units), normalised so that the row weights of each set sum to 1."""
    coordinates: CoordinateSystem
    penalty: Penalty
    tolerance: float
    constrained_directions: FloatArray | None = None
    """Directions, in `coordinates`, along which the solution is constrained to zero."""
    should_detect_separation: bool = True
    """Whether the solver stops with status `SEPARATED` when a fit diverges."""

    @cached_property
    def penalty_schedules(self) -> FloatArray:
        """Return the solver's schedules, with shape (training sets, settings, 4)."""
        penalty, coordinates = self.penalty, self.coordinates
        path_arrays = [
            array
            for array in (penalty.l1_penalties, penalty.l2_penalties, penalty.direction_counts)
            if array is not None
        ]
        penalty_schedules = np.zeros((len(self.unit_counts), path_arrays[0].shape[1] if path_arrays else 1, 4))
        for field_index, values in ((THRESHOLD, penalty.l1_penalties), (RIDGE, penalty.l2_penalties)):
            penalty_schedules[..., field_index] = 0.0 if values is None else values
        penalty_schedules[..., UNPENALISED_COUNT] = (
            coordinates.first_penalised_index
            if penalty.direction_counts is None
            else np.minimum(
                coordinates.always_unpenalised_count + penalty.direction_counts, coordinates.first_penalised_index
            )
        )
        penalty_schedules[..., PATH_POSITION] = np.log(
            penalty_schedules[..., THRESHOLD] + penalty_schedules[..., RIDGE] + 1e-300
        )
        return penalty_schedules

    @cached_property
    def _prior_rows(self) -> FloatArray:
        """Return the prior and constraint rows, with shape (training sets, rows, coordinates + 1)."""
        priors = np.empty((len(self.unit_counts), 0, self.coordinates.dimension + 1))
        if (prior := self.penalty.prior_rows) is not None:
            priors = np.concatenate(
                [self.coordinates.transform_linear_forms(prior[..., :-1], 0.0), prior[..., -1:]], axis=2
            )
        return (
            priors
            if self.constrained_directions is None
            else np.concatenate([priors, np.pad(self.constrained_directions, ((0, 0), (0, 1)))[None]], 1)
        )

    def find_unconstrained_directions(self, values: FloatArray) -> FloatArray:
        """Return the first set's orthonormal slope directions that no penalty, prior or bound limits at `values`."""
        coordinates = self.coordinates.take_sets(slice(1))
        free_count = int(self.penalty_schedules[0, 0, UNPENALISED_COUNT])
        basis = np.eye(free_count, coordinates.dimension)
        is_free = coordinates.to_parameters(basis[None])[0, :, :-1].any(axis=1)
        if (bounds := coordinates.solver_bounds) is not None:
            lower, upper = bounds[0, LOWER], bounds[0, UPPER]
            is_free &= (np.isinf(upper - lower) & (lower < values) & (values < upper))[:free_count]
        basis = basis[is_free]
        if not (priors := self._prior_rows[0, :, :-1] @ basis.T).size:
            return basis
        return find_null_directions(priors * invert_nonzero(np.linalg.norm(priors, axis=1))[:, None]) @ basis

    @property
    def _null_start(self) -> FloatArray:
        return (
            make_unit_vector(self.coordinates.dimension, 0)
            * self.likelihood_data.approximate_null_fit[0]
            * self.coordinates.has_intercept
        )

    def _create_states(
        self, count: int, hessian_refresh_interval: float, required_hessian: int = SHARED_HESSIAN
    ) -> Any:
        """Return `count` initial solver states, as a structured array of `NEWTON_STATE_DTYPE`."""
        newton_states, penalty = np.zeros(count, NEWTON_STATE_DTYPE), self.penalty
        newton_states["first_penalised_index"], newton_states["is_sparse"] = (
            self.coordinates.first_penalised_index,
            penalty.l1_penalties is not None,
        )
        newton_states["max_terms"], newton_states["required_hessian"] = (
            penalty.max_terms or self.coordinates.dimension,
            required_hessian,
        )
        newton_states["tolerance"], newton_states["hessian_refresh_interval"], newton_states["min_contraction_rate"] = (
            self.tolerance,
            hessian_refresh_interval,
            penalty.is_firth,
        )
        newton_states["reference_irls_weight"] = self.likelihood_data.approximate_null_fit[1]
        newton_states["detects_separation"] = self.should_detect_separation and not penalty.is_firth
        newton_states["row_count"] = min(self.moment_batch.weight_sum.mean(), len(self.likelihood_data.rows)) * (
            self.tolerance == RESAMPLING_TOLERANCE
        )
        if (
            self.tolerance == RESAMPLING_TOLERANCE
            and self.moment_batch.is_wide
            and not self.likelihood_data.family.has_upper_bound
        ):
            # Such a fit can predict an extreme held-out count, which amplifies any error.
            newton_states["tolerance"] /= 30
        return newton_states

    def solve_paths(self) -> SolutionPaths:
        """Solve every training set at every setting."""
        likelihood_data = self.likelihood_data
        if not (
            likelihood_data.stream_scanner
            or self.penalty.is_firth
            or isinstance(likelihood_data, ProfiledLikelihoodData)
        ):
            has_many_columns = self.coordinates.scale.shape[1] >= MAX_UNSCREENED_COLUMNS
            if self.moment_batch.is_wide and self.penalty.l1_penalties is not None and has_many_columns:
                return self._solve_in_chunks(self._solve_with_working_sets, 1)
            if self.moment_batch.is_wide or self._should_solve_separately:
                return self._solve_in_chunks(
                    self._solve_separately,
                    MAX_SEPARATE_SOLVE_ELEMENTS // (len(likelihood_data.rows) * likelihood_data.rows.width),
                )
        if likelihood_data.stream_scanner or (
            self.penalty_schedules.shape[1] == 1 and len(likelihood_data.rows) > 4 * _WARM_START_SAMPLE_ROWS
        ):
            return self._solve_with_warm_start()
        return self._solve_batched(
            np.arange(len(self.unit_counts)),
            self.penalty_schedules,
            np.tile(self._null_start, (len(self.unit_counts), 1)),
        )

    @property
    def _should_solve_separately(self) -> bool:
        """Return whether to solve each training set alone.

        Projecting the rows onto a set's directions once can cost less than transforming every shared Hessian.
        """
        coordinates, element_count = self.coordinates, len(self.likelihood_data.rows) * self.coordinates.dimension
        if (
            element_count <= MAX_SEPARATE_SOLVE_ELEMENTS
            or coordinates.scale.size
            or len(self.likelihood_data.rows) * self.likelihood_data.rows.width > _MAX_PROJECTED_ROW_ELEMENTS
        ):
            return element_count <= MAX_SEPARATE_SOLVE_ELEMENTS
        has_few_rows = len(self.likelihood_data.rows) < _TYPICAL_HESSIANS_PER_FIT * coordinates.dimension
        return (
            has_few_rows
            or self.penalty.direction_counts is not None
            or _compute_min_eigenvalue_ratio(self.moment_batch) <= _MIN_FLOAT32_EIGENVALUE_RATIO
        )

    def _solve_in_chunks(self, solve: Any, chunk_size: int) -> SolutionPaths:
        return SolutionPaths(
            *map(np.concatenate, zip(*map_in_parallel(solve, split_into_chunks(len(self.unit_counts), chunk_size))))
        )

    def _gather_training_rows(self, set_slice: slice) -> tuple[IntArray, ResponseArrays]:
        """Return the row indices and the responses of the selected training sets, padded to equal length."""
        batch = self.likelihood_data.batch
        weights = batch.compute_weights(self.unit_counts[set_slice])
        # An empty training set is given one row, and is then reported as separated.
        weights[:, 0] += ~weights.any(axis=1)
        row_indices, weight = TrainingSets.from_counts(weights).to_padded_arrays(np.arange(len(weights)))
        return row_indices, ResponseArrays(
            batch.y[row_indices], batch.saturated_terms[row_indices], batch.offset[row_indices], weight
        )

    def _solve_separately(self, set_slice: slice) -> SolutionPaths:
        (row_indices, responses), dimension = self._gather_training_rows(set_slice), self.coordinates.dimension
        columns: FloatArray = np.full((len(row_indices), 1, row_indices.shape[1]), 1.0 * self.coordinates.has_intercept)
        if dimension > 1:
            coordinates, x = self.coordinates.take_sets(set_slice), self.likelihood_data.batch.x
            if not (
                coordinates.scale.size or (is_used := coordinates.directions.any(axis=(0, 1))).all()
            ):  # Drop the columns that no direction uses, as when few columns are selected.
                coordinates, x = (
                    replace(
                        coordinates, mean=coordinates.mean[:, is_used], directions=coordinates.directions[..., is_used]
                    ),
                    x[:, is_used],
                )
            columns = np.ascontiguousarray(coordinates.transform_rows(x[row_indices]).mT)
        newton_states = self._create_states(len(row_indices), _HESSIAN_REFRESH_INTERVAL + dimension / 100)
        starts = np.tile(self._null_start, (len(row_indices), 1))
        solver_arguments = (
            columns,
            responses,
            newton_states,
            self.penalty_schedules[set_slice],
            self._prior_rows[set_slice],
            starts,
            self.coordinates.take_sets(set_slice).solver_bounds,
        )
        values, steps = solve_sequential_newton(self.likelihood_data.family.loss_code, *solver_arguments)
        return SolutionPaths(values, newton_states["status"], newton_states["setting_index"], steps)

    def _solve_with_working_sets(self, set_slice: slice) -> SolutionPaths:
        """Solve the L1 path of one wide training set, starting from the fit of its unpenalised coordinates."""
        coordinates, penalty_schedule = self.coordinates.take_sets(set_slice), self.penalty_schedules[set_slice][0]
        unpenalised = replace(
            self, penalty=Penalty(), coordinates=replace(self.coordinates, scale=self.coordinates.scale[:, :0])
        )
        start = unpenalised._solve_separately(set_slice)
        values = np.zeros((1, len(penalty_schedule), coordinates.dimension))
        steps = np.pad(start.last_steps, ((0, 0), (0, coordinates.scale.shape[1])))
        if start.status[0] != DONE:
            values[:, :1, : coordinates.first_penalised_index] = start.values
            return SolutionPaths(values, start.status, start.stop_indices, steps)
        ((row_indices,), responses), x = self._gather_training_rows(set_slice), self.likelihood_data.batch.x
        rows, newton_state = (
            np.empty((len(row_indices), x.shape[1] + 1)),
            self._create_states(1, _HESSIAN_REFRESH_INTERVAL),
        )
        for i, row in enumerate(row_indices):
            np.subtract(x[row], coordinates.mean[0], out=rows[i, :-1])
        unpenalised_columns = np.vstack(
            [np.full(len(row_indices), 1.0 * coordinates.has_intercept), coordinates.directions[0] @ rows[:, :-1].T]
        )
        values[0] = solve_wide_likelihood_path(
            self.likelihood_data.family.loss_code,
            rows,
            coordinates.scale[0],
            unpenalised_columns,
            responses,
            newton_state,
            penalty_schedule,
            start.values[0, 0],
            None if (bounds := coordinates.solver_bounds) is None else bounds[0],
        )
        return SolutionPaths(values, newton_state["status"], newton_state["setting_index"], steps)

    def _solve_batched(
        self, training_set_indices: IntArray, penalty_schedules: FloatArray, starts: FloatArray
    ) -> SolutionPaths:
        """Solve with shared passes over the rows, using one Newton state for each of `training_set_indices`."""
        results: list[SolutionPaths] = []
        coordinates = self.coordinates
        min_eigenvalue_ratio = _compute_min_eigenvalue_ratio(self.moment_batch) if coordinates.directions.size else 1.0
        required_hessian = SHARED_HESSIAN if min_eigenvalue_ratio > _MIN_FLOAT64_EIGENVALUE_RATIO else FLOAT64_HESSIAN
        hessian_dtype = np.float32 if min_eigenvalue_ratio > _MIN_FLOAT32_EIGENVALUE_RATIO else np.float64
        for chunk in split_into_chunks(len(training_set_indices), _MAX_HESSIAN_ELEMENTS // coordinates.dimension**2):
            chunk_sets, likelihood_data = training_set_indices[chunk], self.likelihood_data.reset_warm_starts()
            evaluate: Any = SharedPassEvaluator(
                likelihood_data, self.moment_batch, coordinates, self.unit_counts, chunk_sets, hessian_dtype
            )
            if self.penalty.is_firth:
                trial_counts = (self.moment_batch.weight_sum / self.moment_batch.compute_residual_sd() ** 2)[chunk_sets]
                evaluate = FirthEvaluator(
                    likelihood_data, coordinates.take_sets(chunk_sets), self.unit_counts[chunk_sets], trial_counts
                )
            newton_states = self._create_states(
                len(chunk_sets),
                2 if likelihood_data.stream_scanner else 4 + coordinates.dimension / 35,
                required_hessian,
            )
            max_start_loss = (
                10 * self.likelihood_data.approximate_null_fit[2]
                if starts[chunk, 1:].any() and not self.penalty.is_firth
                else np.inf
            )
            values, steps = solve_batched_newton(
                evaluate,
                newton_states,
                penalty_schedules[chunk],
                self._prior_rows[chunk_sets],
                starts[chunk],
                self._null_start,
                max_start_loss,
                coordinates.take_sets(chunk_sets).solver_bounds,
            )
            results.append(SolutionPaths(values, newton_states["status"], newton_states["setting_index"], steps))
        return SolutionPaths(*map(np.concatenate, zip(*results)))

    def _solve_with_warm_start(self) -> SolutionPaths:
        """Solve with one Newton state per setting, so that all settings share each pass.

        The solution of the first training set warm-starts the other sets.
        """
        (set_count, setting_count), coordinates, likelihood_data = (
            self.penalty_schedules.shape[:2],
            self.coordinates,
            self.likelihood_data,
        )
        starts = np.tile(self._null_start, (set_count, setting_count, 1))
        results: list[SolutionPaths] = []
        if not isinstance(likelihood_data, ProfiledLikelihoodData):
            starts[0] = self._solve_on_subsample()
        for set_indices in filter(len, np.split(np.arange(set_count), [1])):
            if results:
                starts[set_indices] = coordinates.take_sets(set_indices).approximate_coordinates(
                    coordinates.take_sets(slice(1)).to_parameters(starts[:1])[0], self.moment_batch.sd[0, :-1]
                )
            penalty_schedules = self.penalty_schedules[set_indices].reshape(-1, 1, 4)
            is_unused = (np.arange(coordinates.dimension) >= penalty_schedules[..., UNPENALISED_COUNT]) & (
                np.arange(coordinates.dimension) < coordinates.first_penalised_index
            )
            paths = self._solve_batched(
                set_indices.repeat(setting_count),
                penalty_schedules,
                starts[set_indices].reshape(len(penalty_schedules), -1) * ~is_unused,
            )
            values, status = (
                paths.values.reshape(len(set_indices), setting_count, -1),
                paths.status.reshape(len(set_indices), setting_count),
            )
            starts[set_indices] = np.where(status[..., None] == DONE, values, self._null_start)
            set_range, stop_indices = np.arange(len(set_indices)), (status != DONE).argmax(axis=1)
            steps = paths.last_steps.reshape(values.shape)[set_range, stop_indices]
            results.append(SolutionPaths(values, status[set_range, stop_indices], stop_indices, steps))
        return SolutionPaths(*map(np.concatenate, zip(*results)))

    def _solve_on_subsample(self) -> FloatArray:
        """Return starting values (settings, coordinates) for the first training set, fitted to a subsample."""
        rows, step = self.likelihood_data.rows, -(-len(self.likelihood_data.rows) // _WARM_START_SAMPLE_ROWS)
        sample = LikelihoodData(
            self.likelihood_data.batch_builder,
            rows.take_rows(np.flatnonzero(hash_to_buckets(np.arange(len(rows)), step, 1) == 0)),
        )
        counts = self.unit_counts[:1] * invert_nonzero(sample.batch.compute_weights(self.unit_counts[:1]).sum(axis=1))
        subsample_states = replace(
            self,
            likelihood_data=sample,
            unit_counts=counts,
            coordinates=self.coordinates.take_sets(slice(1)),
            tolerance=1e-3,
        )
        set_cached_default(subsample_states, "penalty_schedules", self.penalty_schedules[:1])
        set_cached_default(subsample_states, "_prior_rows", self._prior_rows[:1])
        paths = (
            replace(subsample_states, penalty=replace(self.penalty, is_firth=False)).solve_paths()
            if self.penalty.is_firth
            else subsample_states.solve_paths()
        )
        is_done = (paths.status == DONE) | (np.arange(self.penalty_schedules.shape[1]) < paths.stop_indices)
        return np.where(is_done[:, None], paths.values[0], self._null_start)


def _compute_min_eigenvalue_ratio(moment_batch: MomentBatch) -> float:
    """Return the smallest ratio of a non-zero eigenvalue to the largest eigenvalue of the same training set."""
    eigenvalues = moment_batch.to_standardised().spectrum.eigenvalues
    return float((eigenvalues * invert_nonzero(eigenvalues[:, :1])).min(initial=1.0, where=eigenvalues > 0))
