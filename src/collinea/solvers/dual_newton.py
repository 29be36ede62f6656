"""Newton's method on the residual, for an elastic net whose active columns outnumber the rows.

With `b = soft(Zᵀr, threshold) / ridge`, the optimal residual r minimises the convex, piecewise quadratic `ridge·(½‖r‖²
− yᵀr) + ½‖soft(Zᵀr)‖²`. A Newton step solves a rows × rows system, and is exact if it changes no column's sign. Bounds
clip `b`, and a coefficient on a bound counts as inactive.
"""

import math
from typing import Any

import numpy as np

from collinea.core.arrays import FloatArray, IntArray, pad_with_zeros
from collinea.core.compiled import as_int, inline_helper, kernel, use_widest_vectors
from collinea.core.triangular import (
    add_row_gram,
    add_scaled_vector,
    compute_dot_product,
    factorize_cholesky_in_place,
    solve_backward,
    solve_forward,
)
from collinea.solvers.active_set import LOWER, UPPER

_MAX_ITERATIONS = 100
_MAX_RANK_ONE_UPDATES = 8
"""With more changes than this, factoring anew is quicker than updating."""


class DualNewtonSolver:
    """Dual solver that caches the rows × rows Gram matrix of the active columns between calls."""

    def __init__(self, y: FloatArray) -> None:
        self._y, self._active_signs, self._row_gram = y, np.zeros(0), np.zeros((len(y), len(y)))

    def release_slots(self, slots: IntArray, columns: FloatArray) -> None:
        """Remove the columns in `slots` from the cached Gram matrix, before the working set overwrites them."""
        active_slots = slots[slots < len(self._active_signs)]
        if len(active_slots := active_slots[self._active_signs[active_slots] != 0]):
            self._row_gram -= columns[active_slots].T @ columns[active_slots]
            self._active_signs[active_slots] = 0.0

    def solve_path(
        self,
        columns: FloatArray,
        thresholds: FloatArray,
        ridges: FloatArray,
        residual_guesses: FloatArray,
        bounds: FloatArray | None,
    ) -> FloatArray:
        """Return the coefficients, settings × columns. The caller must check their optimality.

        `columns` is Zᵀ, columns × rows, and `residual_guesses` is settings × rows.
        """
        column_count, row_count = columns.shape
        self._active_signs = pad_with_zeros(self._active_signs, column_count - len(self._active_signs))
        path = np.zeros((len(thresholds), column_count))
        work = (
            np.empty((row_count, row_count)),
            np.empty((2, 64, row_count)),
            np.zeros((4, row_count)),
            np.zeros((2, column_count)),
        )
        _solve_dual_path(
            columns,
            self._y,
            thresholds,
            ridges,
            residual_guesses,
            bounds,
            path,
            self._active_signs,
            self._row_gram,
            *work,
        )
        return path


@inline_helper
def _apply_soft_threshold(gradient: float, threshold: float, ridge: float, bounds: Any, j: int) -> tuple[float, float]:
    """Return coefficient `j` multiplied by `ridge`, and its sign if it is active or else zero."""
    value = math.copysign(max(abs(gradient) - threshold, 0.0), gradient)
    if bounds is not None:
        low, high = ridge * bounds[LOWER, j], ridge * bounds[UPPER, j]
        if value <= low or value >= high:
            return min(max(value, low), high), 0.0
    return value, math.copysign(1.0, gradient) if value != 0 else 0.0


@inline_helper
def _update_row_gram(
    columns: FloatArray,
    gradient: FloatArray,
    threshold: float,
    ridge: float,
    bounds: Any,
    signs: FloatArray,
    row_gram: FloatArray,
    changed_columns: FloatArray,
) -> tuple[int, int]:
    """Update `row_gram` and `signs` to the new active set, and return the numbers of columns added and removed.

    `changed_columns[0]` buffers the added columns and `changed_columns[1]` the removed ones. They are complete on
    return only if they fit in the buffer.
    """
    entered_count = removed_count = 0
    for is_removal in range(2):
        buffered_count = as_int(0)
        for j in range(len(columns)):
            if (_apply_soft_threshold(gradient[j], threshold, ridge, bounds, j)[1] != 0) == (is_removal == 0) and (
                signs[j] == 0
            ) == (is_removal == 0):
                for i in range(columns.shape[1]):
                    changed_columns[is_removal, buffered_count, i] = columns[j, i]
                buffered_count, entered_count, removed_count = (
                    buffered_count + 1,
                    entered_count + 1 - is_removal,
                    removed_count + is_removal,
                )
            if buffered_count == changed_columns.shape[1] or (buffered_count and j == len(columns) - 1):
                add_row_gram(row_gram, 1.0 - 2 * is_removal, changed_columns[is_removal], buffered_count)
                buffered_count = 0
    for j in range(len(columns)):
        signs[j] = _apply_soft_threshold(gradient[j], threshold, ridge, bounds, j)[1]
    return entered_count, removed_count


@inline_helper
def _update_cholesky(cholesky: FloatArray, inverse_diagonal: FloatArray, sign: float, vector: FloatArray) -> None:
    """Update `cholesky` to the factor of its matrix plus `sign`·vvᵀ, where v is `vector`, which is overwritten."""
    for i in range(len(vector)):
        tangent = vector[i] * inverse_diagonal[i]
        scale = math.sqrt(1 + sign * tangent * tangent)
        row, vector_tail, inverse_scale = cholesky[i, i:], vector[i:], 1 / scale
        for j in range(len(row)):
            row[j] = (row[j] + sign * tangent * vector_tail[j]) * inverse_scale
            vector_tail[j] = scale * vector_tail[j] - tangent * row[j]
        inverse_diagonal[i] *= inverse_scale


@inline_helper
def _find_step_length(
    gradient: FloatArray,
    gradient_change: FloatArray,
    threshold: float,
    ridge: float,
    bounds: Any,
    slope: float,
    curvature: float,
) -> float:
    """Return the step length that minimises the objective, by Newton's method on its piecewise linear derivative.

    `slope` and `curvature` are the derivatives of the quadratic term along the step, at length zero.
    """
    low, high, step_length = 0.0, np.inf, 1.0
    for _ in range(20):
        first_derivative, second_derivative = slope + step_length * curvature, curvature
        for j in range(len(gradient)):
            scaled_coefficient, new_sign = _apply_soft_threshold(
                gradient[j] + step_length * gradient_change[j], threshold, ridge, bounds, j
            )
            first_derivative += scaled_coefficient * gradient_change[j]
            second_derivative += gradient_change[j] * gradient_change[j] * (new_sign != 0)
        low, high = (low, step_length) if first_derivative > 0 else (step_length, high)
        correction = first_derivative / second_derivative
        if not abs(correction) > 1e-3 * step_length:
            break
        step_length = step_length - correction if low < step_length - correction < high else (low + high) / 2
    return step_length


@kernel
def _solve_dual_path(
    columns: FloatArray, y: FloatArray, thresholds: FloatArray, ridges: FloatArray, residual_guesses: FloatArray,
    bounds: Any, path: FloatArray, signs: FloatArray, row_gram: FloatArray, cholesky: FloatArray,
    changed_columns: FloatArray, row_work: FloatArray, column_work: FloatArray,
) -> None:  # fmt: skip
    """Fill `path`, returning early if a Cholesky factorisation fails."""
    use_widest_vectors()
    column_count, row_count = columns.shape
    residual, step, inverse_diagonal, guess_error = row_work[0], row_work[1], row_work[2], row_work[3]
    gradient, gradient_change = column_work[0], column_work[1]
    for setting in range(len(thresholds)):
        threshold, ridge = thresholds[setting], ridges[setting]
        for i in range(row_count):
            residual[i] = residual_guesses[setting, i] + guess_error[i]
        for j in range(column_count):
            gradient[j] = compute_dot_product(columns[j], residual)
        for iteration in range(_MAX_ITERATIONS):
            entered_count, removed_count = _update_row_gram(
                columns, gradient, threshold, ridge, bounds, signs, row_gram, changed_columns
            )
            if iteration and entered_count + removed_count <= _MAX_RANK_ONE_UPDATES:
                for is_removal in range(2):
                    for index in range(removed_count if is_removal else entered_count):
                        _update_cholesky(
                            cholesky, inverse_diagonal, 1.0 - 2 * is_removal, changed_columns[is_removal, index]
                        )
            else:
                for i in range(row_count):
                    row, source = cholesky[i, i:], row_gram[i, i:]
                    for j in range(len(row)):
                        row[j] = source[j]
                    row[0] += ridge
                if not factorize_cholesky_in_place(cholesky, inverse_diagonal, row_count, np.float64(0.0)):
                    return
            for i in range(row_count):
                step[i] = ridge * (y[i] - residual[i])
            for j in range(column_count):
                scaled_coefficient, _ = _apply_soft_threshold(gradient[j], threshold, ridge, bounds, j)
                if scaled_coefficient != 0:
                    add_scaled_vector(step, -scaled_coefficient, columns[j])
            solve_forward(cholesky, inverse_diagonal, row_count, step)
            solve_backward(cholesky, inverse_diagonal, row_count, step)
            has_converged = True
            for j in range(column_count):
                gradient_change[j] = compute_dot_product(columns[j], step)
                new_value, new_sign = _apply_soft_threshold(
                    gradient[j] + gradient_change[j], threshold, ridge, bounds, j
                )
                old_value, _ = _apply_soft_threshold(gradient[j], threshold, ridge, bounds, j)
                has_converged &= (new_sign == signs[j]) & ((new_sign != 0) | (new_value == old_value))
            step_length = 1.0
            if not has_converged:
                slope = ridge * (compute_dot_product(residual, step) - compute_dot_product(y, step))
                step_length = _find_step_length(
                    gradient, gradient_change, threshold, ridge, bounds, slope, ridge * compute_dot_product(step, step)
                )
            add_scaled_vector(residual, step_length, step)
            add_scaled_vector(gradient, step_length, gradient_change)
            if has_converged:
                break
        for j in range(column_count):
            path[setting, j] = _apply_soft_threshold(gradient[j], threshold, ridge, bounds, j)[0] / ridge
        # The next setting's guess is likely to have a similar error.
        for i in range(row_count):
            guess_error[i] = residual[i] - residual_guesses[setting, i]
