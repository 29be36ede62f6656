"""Binomial and Poisson lasso and elastic-net paths on wide data: `solve_wide_path` with Newton's method."""

from typing import Any

import numpy as np

from collinea.core.arrays import EPSILON, FloatArray
from collinea.solvers.glm_losses import compute_loss_and_residuals
from collinea.solvers.newton import DONE, FAILED, PATH_POSITION, RIDGE, THRESHOLD, TOO_MANY_TERMS, UNPENALISED_COUNT
from collinea.solvers.sequential_newton import ResponseArrays, solve_sequential_newton
from collinea.solvers.wide_path import solve_wide_path
from collinea.solvers.working_set import WorkingSet


class _NewtonWorkingSet(WorkingSet):
    """A working set that minimises a binomial or Poisson loss, with unpenalised columns always included."""

    # Each Hessian is computed from scratch, so an unneeded column costs more than in least squares.
    min_entry_ratio = 0.98

    def __init__(
        self,
        loss_code: int,
        rows: FloatArray,
        scale: FloatArray,
        unpenalised_columns: FloatArray,
        response: ResponseArrays,
        newton_state: Any,
        bounds: FloatArray | None,
    ):
        super().__init__(rows, scale, rows[:, -1], None if bounds is None else bounds[:, len(unpenalised_columns) :])
        self._full_bounds = bounds
        self._loss_code, self._unpenalised_columns = loss_code, unpenalised_columns
        self._response, self._newton_state = response, newton_state
        self.unpenalised_solutions: dict[tuple[float, float], FloatArray] = {}
        """The unpenalised parameters by (threshold, ridge), with the most recently solved last."""

    def compute_residuals(self, linear_predictors: FloatArray) -> FloatArray:
        """Return the weighted residuals for `linear_predictors`, settings × rows, which exclude the offset."""
        y, saturated_terms, offset, weight = (array[0] for array in self._response)
        linear_predictors = linear_predictors + offset
        for linear_predictor in linear_predictors:
            compute_loss_and_residuals(self._loss_code, linear_predictor, y, saturated_terms, weight, np.empty(len(y)))
        return linear_predictors

    def solve_path(
        self, thresholds: FloatArray, ridges: FloatArray, start: FloatArray, residual_guesses: FloatArray
    ) -> tuple[FloatArray, FloatArray, FloatArray]:
        unpenalised_count, newton_state = len(self._unpenalised_columns), self._newton_state.copy()
        columns = np.concatenate([self._unpenalised_columns, self._columns])
        penalty_schedule = np.empty((len(thresholds), 4))
        penalty_schedule[:, [THRESHOLD, RIDGE]] = np.array([thresholds, ridges]).T
        penalty_schedule[:, UNPENALISED_COUNT] = unpenalised_count
        penalty_schedule[:, PATH_POSITION] = np.log(thresholds + 1e-300)
        newton_state["max_terms"], newton_state["hessian_refresh_interval"] = (
            len(columns),
            newton_state["hessian_refresh_interval"] + len(columns) / 100,
        )
        start = np.append(next(reversed(self.unpenalised_solutions.values())), start)
        no_prior = np.empty((1, 0, len(columns) + 1))
        bounds = self._full_bounds
        batch_bounds = (
            None
            if bounds is None
            else np.ascontiguousarray(
                bounds[None, :, np.append(np.arange(unpenalised_count), unpenalised_count + self.column_indices)]
            )
        )
        (path,), _ = solve_sequential_newton(
            self._loss_code,
            columns[None],
            self._response,
            newton_state,
            penalty_schedule[None],
            no_prior,
            start[None],
            batch_bounds,
        )
        if newton_state["status"] != DONE:
            raise ArithmeticError
        for penalties, solution in zip(zip(thresholds.tolist(), ridges.tolist()), path):
            self.unpenalised_solutions.pop(penalties, None)
            self.unpenalised_solutions[penalties] = solution[:unpenalised_count]
        return (
            path[:, unpenalised_count:],
            self.compute_residuals(path @ columns),
            16 * EPSILON * (1 + np.abs(path).sum(axis=1)),
        )


def solve_wide_likelihood_path(
    loss_code: int, rows: FloatArray, scale: FloatArray, unpenalised_columns: FloatArray, response: ResponseArrays,
    newton_state: Any, penalty_schedule: FloatArray, start: FloatArray, bounds: FloatArray | None,
) -> FloatArray:  # fmt: skip
    """Return one fit's path, settings × parameters, and set the status and setting of `newton_state`.

    `rows` holds the centred predictors and an extra last column, which is overwritten with the null residuals.
    `unpenalised_columns` is parameters × rows, and `start` is their solution when all penalised slopes are zero.
    """
    working_set = _NewtonWorkingSet(loss_code, rows, scale, unpenalised_columns, response, newton_state, bounds)
    path = np.zeros((len(penalty_schedule), len(unpenalised_columns) + len(scale)))
    working_set.unpenalised_solutions[np.inf, np.inf] = start
    rows[:, -1] = working_set.compute_residuals(start[None] @ unpenalised_columns)[0]
    thresholds, ridges = penalty_schedule[:, THRESHOLD].copy(), penalty_schedule[:, RIDGE].copy()
    try:
        path[:, len(unpenalised_columns) :] = solve_wide_path(
            rows, scale, 1.0, thresholds, ridges, int(newton_state["max_terms"][0]), working_set
        )
    except ArithmeticError:
        newton_state["status"] = FAILED
        return path
    solved_count = int(np.count_nonzero(~np.isnan(path[:, len(unpenalised_columns)])))
    for solution, *penalties in zip(path[:solved_count], thresholds.tolist(), ridges.tolist()):
        solution[: len(unpenalised_columns)] = working_set.unpenalised_solutions[penalties[0], penalties[1]]
    newton_state["status"], newton_state["setting_index"] = (
        DONE if solved_count == len(penalty_schedule) else TOO_MANY_TERMS,
        solved_count,
    )
    return path
