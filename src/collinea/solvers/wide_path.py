"""Lasso and elastic-net paths on wide data, without a columns × columns matrix.

A few settings at a time are solved on a working set of candidate columns. One pass then checks the KKT conditions on
all columns, and the settings that fail are solved again with the violating columns added.
"""

from dataclasses import dataclass

import numpy as np

from collinea.core.arrays import Float32Array, FloatArray, IntArray, pad_with_zeros
from collinea.solvers.active_set import ENTRY_TOLERANCE, IS_PENALISED, LOWER, UPPER
from collinea.solvers.bound_constraints import compute_kkt_violations
from collinea.solvers.gradient_screening import GradientScreen
from collinea.solvers.working_set import WorkingSet

MAX_UNSCREENED_COLUMNS = 512
"""Up to this many columns, a working set would hold most of them, and screening would cost more than it saves."""
_MAX_SETTINGS_PER_ROUND = 6
_CANDIDATE_MARGIN = 0.1
_MIN_THRESHOLD_RATIO = 0.62
"""Each round lowers the threshold to at least this fraction of its value, so the working set stays predictable."""


def solve_wide_path(
    rows: FloatArray, scaling: FloatArray, root_weight: float, thresholds: FloatArray, ridges: FloatArray,
    max_terms: int, working_set: WorkingSet | None = None,
) -> FloatArray:  # fmt: skip
    """Return the path for one training set, settings × columns.

    `rows` is a factor of `[X y]`. `scaling` standardises X, and y is divided by `root_weight`. The first column of the
    path is NaN from the first setting with more than `max_terms` terms.

    For bounds or another loss, pass the `working_set` that solves it. For another loss, the last column of `rows` must
    hold the residuals of the fit with all penalised slopes at zero.
    """
    if working_set and working_set.bounds is not None:
        return _solve_bounded_path(rows, scaling, thresholds, ridges, max_terms, working_set, working_set.bounds)
    path = np.zeros((len(thresholds), len(scaling)))
    solver = _PathSolver(rows, scaling, root_weight, working_set)
    solved_count = 0
    max_threshold = solver.current_state.threshold
    while solved_count < len(thresholds):
        min_threshold = _MIN_THRESHOLD_RATIO * solver.current_state.threshold
        # If the next threshold is too far below the current one, solve an intermediate setting first.
        if thresholds[solved_count] < min_threshold > 1e-7 * max_threshold:
            solver.solve_next_settings(
                np.array([min_threshold]), np.array([ridges[solved_count] * min_threshold / thresholds[solved_count]])
            )
            continue
        setting_slice = slice(
            solved_count,
            solved_count
            + max(1, int(np.sum(thresholds[solved_count : solved_count + _MAX_SETTINGS_PER_ROUND] >= min_threshold))),
        )
        solutions = solver.solve_next_settings(thresholds[setting_slice], ridges[setting_slice])
        path[setting_slice, solver.working_set.column_indices] = solutions
        if (exceeds_max_terms := np.count_nonzero(solutions, axis=1) > max_terms).any():
            path[solved_count + exceeds_max_terms.argmax() :, 0] = np.nan
            break
        solved_count = setting_slice.stop
    return path


def _solve_bounded_path(
    rows: FloatArray,
    scaling: FloatArray,
    thresholds: FloatArray,
    ridges: FloatArray,
    max_terms: int,
    working_set: WorkingSet,
    bounds: FloatArray,
) -> FloatArray:
    """Solve one setting at a time, since a threshold may be zero and then cannot predict the next working set."""
    path, solution = np.zeros((len(thresholds), len(scaling))), np.clip(0.0, bounds[LOWER], bounds[UPPER])
    requested_columns = np.union1d(np.flatnonzero(solution), [0])
    residual: FloatArray = np.zeros((1, len(rows)))
    for setting, (threshold, ridge) in enumerate(zip(thresholds, ridges)):
        while True:
            working_set.add_columns(requested_columns, np.flatnonzero(solution))
            solutions, residual, rounding_error = working_set.solve_path(
                threshold[None], ridge[None], solution[working_set.column_indices], residual
            )
            solution = np.zeros(len(scaling))
            solution[working_set.column_indices] = solutions[0]
            violations = compute_kkt_violations((residual[0] @ rows)[:-1] * scaling, solution, threshold, bounds)
            violations[working_set.column_indices] = -np.inf
            candidates = np.flatnonzero(violations > -_CANDIDATE_MARGIN * threshold)
            requested_columns = np.sort(
                candidates[np.argsort(-violations[candidates])[: max(100, len(rows), np.count_nonzero(solution))]]
            )
            if violations.max() <= ENTRY_TOLERANCE * threshold + rounding_error[0]:
                break
        path[setting] = solution
        if np.count_nonzero(solution * bounds[IS_PENALISED]) > max_terms:
            path[setting:, 0] = np.nan
            break
    return path


@dataclass(frozen=True)
class _PathState:
    """The residual and approximate gradient of the solution at one threshold."""

    threshold: float
    residual: FloatArray
    relative_gradients: Float32Array
    gradient_scale: float
    """The gradient is approximately `relative_gradients` times this."""


class _PathSolver:
    """Path follower that predicts the next working set by extrapolating from the current and an earlier state."""

    def __init__(
        self, rows: FloatArray, scaling: FloatArray, root_weight: float, working_set: WorkingSet | None
    ) -> None:
        rows, y = np.ascontiguousarray(rows), rows[:, -1] / root_weight
        gradient = (y @ rows)[:-1] * scaling
        max_threshold = float(np.abs(gradient).max())
        self.current_state = self._earlier_state = _PathState(
            max_threshold, y, (gradient / (max_threshold or 1.0)).astype(np.float32), max_threshold
        )
        self.working_set = working_set or WorkingSet(rows, scaling, y)
        self._screen = GradientScreen(rows, scaling)
        self._solution = np.empty(0)

    def solve_next_settings(self, thresholds: FloatArray, ridges: FloatArray) -> FloatArray:
        """Return solutions, settings × working-set slots, that satisfy the KKT conditions on all columns."""
        current, earlier, working_set = self.current_state, self._earlier_state, self.working_set
        threshold_change = current.threshold - earlier.threshold
        extrapolation_factors = (
            (thresholds - current.threshold) / threshold_change if threshold_change < 0 else np.zeros(len(thresholds))
        )
        residuals = current.residual + extrapolation_factors[:, None] * (current.residual - earlier.residual)
        weights = np.clip(
            [
                (1 + extrapolation_factors[-1]) * current.gradient_scale,
                extrapolation_factors[-1] * earlier.gradient_scale,
            ]
            / thresholds[-1],
            -1e9,
            1e9,
        ).tolist()
        expected_gradients = np.abs(weights[0] * current.relative_gradients - weights[1] * earlier.relative_gradients)
        active = working_set.column_indices[self._solution != 0]
        working_set.add_columns(
            self._select_candidates(expected_gradients, active, working_set.min_entry_ratio), active
        )

        path, first_unsolved = self._solution[None].repeat(len(thresholds), axis=0), 0
        states: list[_PathState] = []
        while True:
            path = pad_with_zeros(path, len(working_set.column_indices) - path.shape[1])
            unsolved = slice(first_unsolved, None)
            path[unsolved], residuals[unsolved], rounding_error = working_set.solve_path(
                thresholds[unsolved], ridges[unsolved], path[first_unsolved], residuals[unsolved]
            )
            entry_thresholds = thresholds[unsolved] * (1 + ENTRY_TOLERANCE) + rounding_error
            relative_gradients, safe_thresholds, column_maxima = self._screen.approximate_gradients(
                residuals[unsolved], entry_thresholds
            )
            reached_thresholds = np.minimum(thresholds[unsolved], current.threshold).tolist()
            states[unsolved] = map(
                _PathState, reached_thresholds, residuals[unsolved], relative_gradients, safe_thresholds.tolist()
            )
            column_maxima[working_set.column_indices] = 0.0
            borderline_columns = np.flatnonzero(column_maxima >= 1)
            exact_gradients = np.abs(self._screen.compute_exact_gradients(residuals[unsolved], borderline_columns))
            has_violation = (exact_gradients > entry_thresholds[:, None]).any(axis=1)
            if not has_violation.any():
                break
            gradient_ratios = column_maxima.astype(np.float64)
            gradient_ratios[borderline_columns] = (exact_gradients / entry_thresholds[:, None]).max(axis=0)
            working_set.add_columns(
                self._select_candidates(gradient_ratios, working_set.column_indices, 0.95), working_set.column_indices
            )
            first_unsolved += int(has_violation.argmax())

        self._earlier_state, self.current_state, self._solution = [current, *states][-5:][0], states[-1], path[-1]
        return path

    def _select_candidates(
        self, gradient_ratios: FloatArray | Float32Array, excluded_columns: IntArray, min_ratio: float
    ) -> IntArray:
        """Return the columns outside `excluded_columns` whose ratio reaches `min_ratio`: at least one, up to a limit.

        The excluded entries of `gradient_ratios` are overwritten.
        """
        gradient_ratios[excluded_columns] = -1.0
        candidates = np.flatnonzero(gradient_ratios >= min(min_ratio, gradient_ratios.max()))
        max_candidates = max(100, len(self.current_state.residual), len(excluded_columns) // 2)
        if len(candidates) <= max_candidates:
            return candidates
        return np.sort(candidates[np.argpartition(-gradient_ratios[candidates], max_candidates)[:max_candidates]])
