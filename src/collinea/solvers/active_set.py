"""Exact active-set solver for the lasso and the elastic net, given a Gram matrix.

The objective is ½·bᵀ(G + ridge·I)b − cᵀb + threshold·‖b‖₁, where G is `gram` and c is `xy`. Given the active columns
and their signs, it reduces to a linear system. Each step solves that system, moves toward its solution until a
coefficient reaches zero and leaves the active set, and then adds the columns that violate the optimality (KKT)
conditions. The iteration ends only when no column does.

Each new ridge term would need a new Cholesky factor. A large factor is reused for several ridge terms, and the
right-hand side is adjusted for the difference.

With `bounds`, an inactive coefficient is at zero or on a bound, and an active one leaves when it reaches either. When
`bounds` is None, numba removes those branches at compile time.

The kernels share this state:

- `active[:active_count]`: the indices of the active columns.
- `cholesky`: the upper triangular Cholesky factor of their Gram matrix plus the ridge term.
- `work`, `WORKSPACE_ROW_COUNT` × columns. Rows 0 to 2, in the order of `active`, hold the reciprocals of the factor's
  diagonal, the signs and the coefficients. Row 3 holds the column norms. Rows 4 to 7 are scratch space, and rows 8 to
  10 are named below.
"""

import math
from typing import Any

import numpy as np

from collinea.core.arrays import EPSILON, FloatArray, IntArray
from collinea.core.compiled import as_int, inline_helper, kernel, noninline_helper
from collinea.core.triangular import (
    add_scaled_vector,
    compute_dot_product,
    factorize_cholesky_in_place,
    solve_backward,
    solve_forward,
    subtract_rows,
)

ENTRY_TOLERANCE = 1e-11
"""A column enters when its gradient exceeds the threshold by this relative margin, plus rounding error."""
KKT_TOLERANCE = 1e-9
"""Every solution satisfies the KKT conditions to this fraction of the threshold, plus rounding error."""

# A column in the span of the active columns has a zero pivot. Raising the pivot to this value makes the next solve move
# along the dependency until a coefficient reaches zero, which exchanges that column for the new one.
_MIN_PIVOT = 1e-14

LOWER, UPPER, IS_PENALISED = range(3)
"""Row indices of a `bounds` array, 3 × columns."""
INACTIVE_VALUES, _ADJUSTED_RHS, _ASSUMED_SOLUTION, WORKSPACE_ROW_COUNT = 8, 9, 10, 11
"""Rows of `work`: the inactive coefficients, the adjusted right-hand side, and the solution that it assumes."""
_MAX_REFACTORED_COLUMNS, _RIDGE_REUSE_TOLERANCE = 120, 0.16
"""Above this active count, a factor is reused for ridge terms within this relative distance of its own."""
_CORRECTION_TOLERANCE, _MAX_CORRECTIONS = 1e-11, 30
"""Gradient error allowed with a reused factor, as a fraction of the threshold, and the iteration limit."""


def solve_paths(
    gram: FloatArray,
    xy: FloatArray,
    thresholds: FloatArray,
    ridges: FloatArray,
    start: FloatArray,
    max_terms: int,
    bounds: FloatArray | None = None,
    may_grow: bool = False,
) -> FloatArray:
    """Return the coefficient paths, training sets × settings × columns.

    `gram` is training sets × columns × columns, `xy` and `start` are training sets × columns, `thresholds` and `ridges`
    are training sets × settings, and `bounds` is training sets × 3 × columns. Each setting is warm-started from the
    previous one, and the first from `start`.

    A path stops at the first setting with more than `max_terms` active columns, and its first column is NaN from there
    on. Problems with few columns use a smaller kernel that compiles faster, unless the caller's problem `may_grow` and
    would then need both kernels.
    """
    training_set_count, column_count = xy.shape
    paths = np.zeros((training_set_count, thresholds.shape[1], column_count))
    work = (
        np.empty((column_count, column_count)),
        np.empty((WORKSPACE_ROW_COUNT, column_count)),
        np.empty(column_count, np.int64),
    )
    # With bounds, the kernel adds the ridge terms to the diagonal, since unpenalised columns have none.
    gram = gram if bounds is None else gram.copy()
    ridge_tolerance = (
        _RIDGE_REUSE_TOLERANCE if bounds is None and (may_grow or column_count > _MAX_REFACTORED_COLUMNS) else None
    )
    if not _solve_paths_kernel(gram, xy, thresholds, ridges, start, max_terms, bounds, ridge_tolerance, paths, *work):
        raise ArithmeticError("The active-set method could not meet the optimality conditions. Please report this.")
    return paths


@kernel
def _solve_paths_kernel(
    gram: FloatArray, xy: FloatArray, thresholds: FloatArray, ridges: FloatArray, start: FloatArray, max_terms: int,
    bounds: Any, ridge_tolerance: Any, paths: FloatArray, cholesky: FloatArray, work: FloatArray, active: IntArray,
) -> bool:  # fmt: skip
    """Fill `paths` for each training set `m`, and return False if the KKT conditions cannot be met.

    `ridge_tolerance` is None to compile the kernel without factor reuse.
    """
    inverse_diagonal, signs, values, column_norms = work[0], work[1], work[2], work[3]
    for m in range(len(paths)):
        active_count, factored_ridge, jitter, max_norm = as_int(0), -1.0, 0.0, 0.0
        set_bounds: Any = None if bounds is None else bounds[m]
        for j in range(xy.shape[1]):
            column_norms[j] = math.sqrt(gram[m, j, j])
            max_norm = max(max_norm, column_norms[j])
            if bounds is not None:
                active_count = initialize_coefficient(set_bounds, j, start[m, j], active_count, active, work)
            elif start[m, j] != 0:
                active[active_count], values[active_count], signs[active_count] = (
                    j,
                    start[m, j],
                    math.copysign(1.0, start[m, j]),
                )
                active_count += 1
        solved_count = 0
        for setting in range(paths.shape[1]):
            if setting < solved_count:
                continue
            previous_active_count = active_count
            while True:
                ridge = ridges[m, setting] + jitter * max_norm**2
                ridge_excess = 0.0
                if ridge_tolerance is not None and active_count > _MAX_REFACTORED_COLUMNS and not jitter:
                    reusable_ridge = factored_ridge
                    if abs(reusable_ridge - ridge) > ridge_tolerance * ridge:
                        reusable_ridge = ridges[m, min(setting + 2, paths.shape[1] - 1)]
                    if abs(reusable_ridge - ridge) <= ridge_tolerance * ridge:
                        ridge, ridge_excess = reusable_ridge, reusable_ridge - ridge
                needs_factorization, factored_ridge = ridge != factored_ridge, ridge
                if bounds is not None:
                    for j in range(xy.shape[1]):
                        column_ridge = ridges[m, setting] * set_bounds[IS_PENALISED, j] + jitter * max_norm**2
                        gram[m, j, j] = column_norms[j] ** 2 + column_ridge
                    ridge = 0.0
                if needs_factorization:
                    factorize_active_set(gram[m], ridge, active_count, active, cholesky, inverse_diagonal)
                threshold, rhs = thresholds[m, setting], work[_ADJUSTED_RHS] if ridge_excess else xy[m]
                for _ in range(_MAX_CORRECTIONS):
                    if ridge_tolerance is not None and ridge_excess:
                        _adjust_rhs_for_ridge_excess(ridge_excess, xy[m], active_count, active, work)
                    active_count = solve_active_set(
                        gram[m], rhs, threshold, ridge, set_bounds, active_count, active, cholesky, work
                    )
                    if ridge_tolerance is None or active_count < 0 or not ridge_excess:
                        break
                    if _refine_for_ridge_excess(
                        ridge_excess, _CORRECTION_TOLERANCE * threshold, active_count, active, cholesky, work
                    ):
                        break
                else:
                    active_count = -1
                if active_count >= 0:
                    break
                # Columns that differ only in the last digit of the Gram matrix were active together, which made the
                # factor inaccurate. Restart with a ridge term at the level of rounding error to keep the pivots
                # positive.
                active_count, jitter = as_int(0), max(10 * jitter, 10 * _MIN_PIVOT)
                if jitter > KKT_TOLERANCE:
                    return False
                if bounds is not None:
                    for j in range(xy.shape[1]):
                        initialize_coefficient(set_bounds, j, 0.0, active_count, active, work)
            if active_count > max_terms:
                for later_setting in range(setting, paths.shape[1]):
                    paths[m, later_setting, 0] = np.nan
                break
            if bounds is not None:
                for j in range(xy.shape[1]):
                    paths[m, setting, j] = work[INACTIVE_VALUES, j]
            for a in range(active_count):
                paths[m, setting, active[a]] = values[a]
            if (
                bounds is None
                and ridge_tolerance is None
                and active_count == previous_active_count
                and not factored_ridge
            ):
                solved_count = setting + _extrapolate_to_next_knot(
                    gram[m], xy[m], thresholds[m, setting:], ridges[m, setting:],
                    paths[m, setting:], active_count, active, cholesky, work,
                )  # fmt: skip
    return True


@noninline_helper
def _extrapolate_to_next_knot(
    gram: FloatArray, xy: FloatArray, thresholds: FloatArray, ridges: FloatArray, path: FloatArray,
    active_count: int, active: IntArray, cholesky: FloatArray, work: FloatArray,
) -> int:  # fmt: skip
    """Fill the later rows of `path` by linear extrapolation from the solution at the first setting.

    Up to its next knot, a lasso solution is linear in the threshold. Return the index of the first setting at which the
    extrapolation is not optimal, or the number of settings if there is none.
    """
    signs, values, slope, gradient, gradient_slope = work[1], work[2], work[5], work[6, : len(xy)], work[7, : len(xy)]
    for a in range(active_count):
        slope[a] = signs[a]
    solve_forward(cholesky, work[0], active_count, slope)
    solve_backward(cholesky, work[0], active_count, slope)
    for j in range(len(xy)):
        gradient[j], gradient_slope[j] = xy[j], 0.0
    for a in range(active_count):
        add_scaled_vector(gradient, -values[a], gram[active[a]])
        add_scaled_vector(gradient_slope, -slope[a], gram[active[a]])
    for setting in range(1, len(thresholds)):
        threshold_decrease, max_gradient = (
            thresholds[0] - thresholds[setting],
            thresholds[setting] * (1 + ENTRY_TOLERANCE),
        )
        is_optimal, min_gradient = ridges[setting] == 0, thresholds[setting] * (1 - ENTRY_TOLERANCE)
        for j in range(len(xy)):
            is_optimal &= abs(gradient[j] + threshold_decrease * gradient_slope[j]) <= max_gradient
        for a in range(active_count):
            is_optimal &= (
                signs[a] * (gradient[active[a]] + threshold_decrease * gradient_slope[active[a]]) >= min_gradient
            )
            is_optimal &= signs[a] * (values[a] + threshold_decrease * slope[a]) > 0
        if not is_optimal:
            return setting
        for a in range(active_count):
            path[setting, active[a]] = values[a] + threshold_decrease * slope[a]
    return len(thresholds)


@inline_helper
def _adjust_rhs_for_ridge_excess(
    ridge_excess: float, xy: FloatArray, active_count: int, active: IntArray, work: FloatArray
) -> None:
    """Set the right-hand side that cancels `ridge_excess`, assuming that the current coefficients are the solution."""
    assumed_solution, rhs = work[_ASSUMED_SOLUTION], work[_ADJUSTED_RHS]
    for j in range(len(xy)):
        assumed_solution[j], rhs[j] = 0.0, xy[j]
    for a in range(active_count):
        assumed_solution[active[a]] = work[2, a]
        rhs[active[a]] += ridge_excess * work[2, a]


@noninline_helper
def _refine_for_ridge_excess(
    ridge_excess: float, tolerance: float, active_count: int, active: IntArray, cholesky: FloatArray, work: FloatArray
) -> bool:
    """Return whether the coefficients match those that the adjusted right-hand side assumed.

    If they do not, move them to the fixed point by conjugate gradients. `tolerance` applies to the gradient.
    """
    values, residual, direction, product, assumed_solution = (
        work[2, :active_count],
        work[7, :active_count],
        work[4, :active_count],
        work[5, :active_count],
        work[_ASSUMED_SOLUTION],
    )
    for a in range(active_count):
        direction[a] = residual[a] = values[a] - assumed_solution[active[a]]
        assumed_solution[active[a]] = 0.0
    squared_norm = compute_dot_product(residual, residual)
    squared_tolerance = (tolerance / ridge_excess) ** 2 + (16 * EPSILON) ** 2 * compute_dot_product(values, values)
    if squared_norm + compute_dot_product(assumed_solution, assumed_solution) <= 100 * squared_tolerance:
        return True
    add_scaled_vector(values, -1.0, residual)
    for _ in range(_MAX_CORRECTIONS):
        if squared_norm <= squared_tolerance:
            break
        for a in range(active_count):
            product[a] = -ridge_excess * direction[a]
        solve_forward(cholesky, work[0], active_count, product)
        solve_backward(cholesky, work[0], active_count, product)
        add_scaled_vector(product, 1.0, direction)
        step_length, previous_squared_norm = squared_norm / compute_dot_product(direction, product), squared_norm
        add_scaled_vector(values, step_length, direction)
        add_scaled_vector(residual, -step_length, product)
        squared_norm = compute_dot_product(residual, residual)
        for a in range(active_count):
            direction[a] = residual[a] + squared_norm / previous_squared_norm * direction[a]
    add_scaled_vector(values, 1.0, residual)
    return False


@inline_helper
def initialize_coefficient(
    bounds: FloatArray, j: int, value: float, active_count: int, active: IntArray, work: FloatArray
) -> int:
    """Set coefficient `j` to `value` clipped to its bounds, and return the new active count.

    The column is appended to the active set unless the clipped value is zero or on a bound.
    """
    value = min(max(value, bounds[LOWER, j]), bounds[UPPER, j])
    is_active = value != 0 and bounds[LOWER, j] < value < bounds[UPPER, j]
    work[INACTIVE_VALUES, j] = 0.0 if is_active else value
    if is_active:
        active[active_count], work[1, active_count], work[2, active_count] = (
            j,
            math.copysign(bounds[IS_PENALISED, j], value),
            value,
        )
    return active_count + is_active


@inline_helper
def factorize_active_set(
    gram: FloatArray,
    ridge: float,
    active_count: int,
    active: IntArray,
    cholesky: FloatArray,
    inverse_diagonal: FloatArray,
) -> None:
    """Compute the Cholesky factor for the active columns. On failure, retry with pivots floored at `_MIN_PIVOT`."""
    for attempt in range(2):
        for a in range(active_count):
            row, source, later_columns = cholesky[a, a:active_count], gram[active[a]], active[a:active_count]
            for b in range(len(row)):
                row[b] = source[later_columns[b]]
            row[0] += ridge
        if factorize_cholesky_in_place(cholesky, inverse_diagonal, active_count, attempt * _MIN_PIVOT):
            return


@noninline_helper
def solve_active_set(
    gram: FloatArray, xy: FloatArray, threshold: float, ridge: float, bounds: Any,
    active_count: int, active: IntArray, cholesky: FloatArray, work: FloatArray,
) -> int:  # fmt: skip
    """Iterate to the optimum at one setting. Return the number of active columns, or -1 on failure.

    `cholesky` must be current for `active` and `ridge`. An active column with sign 0 is unpenalised, and leaves only at
    a bound. With `bounds`, `ridge` must be 0.
    """
    inverse_diagonal, signs, values, column_norms = work[0], work[1], work[2], work[3]
    forward_solution, solution, gradient = work[4], work[5], work[6, : len(xy)]
    tolerance_factor, count_before_entry = 1.0, -1
    original_xy, inactive_values, inactive_magnitude = xy, work[INACTIVE_VALUES], 0.0
    for _ in range(1000 + 100 * len(xy)):
        if bounds is not None:
            xy, inactive_magnitude = work[_ADJUSTED_RHS], 0.0
            for j in range(len(xy)):
                xy[j] = original_xy[j]
            for j in range(len(xy)):
                if inactive_values[j] != 0:
                    inactive_magnitude += abs(inactive_values[j]) * column_norms[j]
                    add_scaled_vector(xy, -inactive_values[j], gram[j])
        for a in range(active_count):
            forward_solution[a] = xy[active[a]] - threshold * signs[a]
        solve_forward(cholesky, inverse_diagonal, active_count, forward_solution)
        for a in range(active_count):
            solution[a] = forward_solution[a]
        solve_backward(cholesky, inverse_diagonal, active_count, solution)

        step, leaving_index, leaving_value = 2.0, as_int(-1), 0.0
        for a in range(active_count):
            low, high = 0.0 if signs[a] > 0 else -np.inf, 0.0 if signs[a] < 0 else np.inf
            if bounds is not None:
                low, high = max(low, bounds[LOWER, active[a]]), min(high, bounds[UPPER, active[a]])
            if solution[a] <= low or solution[a] >= high:
                limit = low if solution[a] <= low else high
                is_inside = values[a] > low if solution[a] <= low else values[a] < high
                step_to_limit = (values[a] - limit) / (values[a] - solution[a]) if is_inside else 0.0
                if step_to_limit <= step:
                    step, leaving_index, leaving_value = step_to_limit, a, limit
        if leaving_index >= 0:
            for a in range(active_count):
                values[a] += step * (solution[a] - values[a])
            inactive_values[active[leaving_index]] = leaving_value
            remove_active_column(leaving_index, active_count, active, cholesky, work)
            active_count -= 1
            if step > 0:
                count_before_entry = -1
            elif active_count == count_before_entry:
                # Every column that entered left immediately, so the violations were rounding error.
                tolerance_factor *= 4
            continue

        magnitude = inactive_magnitude
        for j in range(len(xy)):
            gradient[j] = xy[j]
        for a in range(active_count):
            values[a] = solution[a]
            magnitude += abs(solution[a]) * column_norms[active[a]]
        subtract_rows(gradient, solution, gram, active[:active_count])
        rounding_error, is_optimal = 16 * EPSILON * magnitude, True
        for a in range(active_count):
            j = active[a]
            kkt_error = abs(gradient[j] - ridge * values[a] - threshold * signs[a])
            # If the ridge term dominates the Gram matrix, the rounding error scales with `xy`.
            is_optimal &= kkt_error <= KKT_TOLERANCE * threshold + 1024 * (
                rounding_error * column_norms[j] + EPSILON * abs(xy[j])
            )
            gradient[j] = 0.0
        count_before_entry = active_count
        entry_threshold, released_column, released_sign = threshold * (1 + tolerance_factor * ENTRY_TOLERANCE), -1, 0.0
        if bounds is not None:
            released_column, released_sign = _mask_gradients_at_bounds(
                bounds, threshold, tolerance_factor, rounding_error, work
            )
        active_count = _add_violating_columns(
            gram,
            xy,
            threshold,
            ridge,
            entry_threshold,
            tolerance_factor * rounding_error,
            active_count,
            active,
            cholesky,
            work,
        )
        if bounds is not None and released_column >= 0 and active_count > count_before_entry:
            values[active_count - 1], signs[active_count - 1], inactive_values[released_column] = (
                inactive_values[released_column],
                released_sign,
                0.0,
            )
        if active_count == count_before_entry:
            return active_count if is_optimal else -1
    return -1


@inline_helper
def _mask_gradients_at_bounds(
    bounds: FloatArray, threshold: float, tolerance_factor: float, rounding_error: float, work: FloatArray
) -> tuple[int, float]:
    """Zero the gradients of the columns that must not enter the active set in the usual way.

    These are columns that a bound blocks in the direction of their gradient, and inactive columns that are nonzero or
    unpenalised. If any of the latter violates the KKT conditions, only the worst is left eligible to enter. Return its
    index (-1 if there is none) and the sign of its penalty's derivative.
    """
    column_norms, gradient, inactive_values = work[3], work[6], work[INACTIVE_VALUES]
    released_column, released_sign, max_violation = -1, 0.0, 0.0
    for j in range(len(gradient)):
        if inactive_values[j] != 0 or not bounds[IS_PENALISED, j]:
            sign = math.copysign(bounds[IS_PENALISED, j], inactive_values[j])
            net_gradient = gradient[j] - threshold * sign
            violation = abs(net_gradient) - tolerance_factor * (
                ENTRY_TOLERANCE * threshold * abs(sign) + rounding_error * column_norms[j]
            )
            if violation > max_violation and (
                inactive_values[j] < bounds[UPPER, j] if net_gradient > 0 else inactive_values[j] > bounds[LOWER, j]
            ):
                released_column, released_sign, max_violation = j, sign, violation
            gradient[j] = 0.0
        elif not (bounds[UPPER, j] > 0 if gradient[j] > 0 else bounds[LOWER, j] < 0):
            gradient[j] = 0.0
    for j in range(len(gradient) if released_column >= 0 else 0):
        gradient[j] = 1e300 * (j == released_column)
    return released_column, released_sign


@inline_helper
def _add_violating_columns(
    gram: FloatArray, xy: FloatArray, threshold: float, ridge: float, entry_threshold: float, rounding_error: float,
    active_count: int, active: IntArray, cholesky: FloatArray, work: FloatArray,
) -> int:  # fmt: skip
    """Add the columns whose gradients exceed `entry_threshold`, worst first, and return the new active count.

    After the first, a column is added only if it still violates the threshold given those added before it.
    """
    inverse_diagonal, signs, values, column_norms = work[0], work[1], work[2], work[3]
    forward_solution, gradient, column = work[4], work[6], work[7]
    initial_count, rejected_count = active_count, 0
    while rejected_count <= 1 + active_count - initial_count:
        j, max_violation = -1, 0.0
        for candidate in range(len(xy)):
            violation = abs(gradient[candidate]) - entry_threshold - rounding_error * column_norms[candidate]
            if violation > max_violation:
                j, max_violation = candidate, violation
        if j < 0:
            break
        direction = math.copysign(1.0, gradient[j])
        gradient[j] = 0.0
        for a in range(active_count):
            column[a] = gram[j, active[a]]
        solve_forward(cholesky, inverse_diagonal, active_count, column)
        partial_gradient = xy[j] - compute_dot_product(column[:active_count], forward_solution[:active_count])
        pivot, min_pivot = (
            gram[j, j] + ridge - compute_dot_product(column[:active_count], column[:active_count]),
            _MIN_PIVOT * gram[j, j],
        )
        is_dependent = pivot < 1e4 * min_pivot
        if active_count > initial_count and (
            is_dependent or partial_gradient * direction <= entry_threshold + rounding_error * column_norms[j]
        ):
            rejected_count += 1
            continue
        for a in range(active_count):
            cholesky[a, active_count] = column[a]
        cholesky[active_count, active_count] = math.sqrt(max(pivot, min_pivot))
        inverse_diagonal[active_count] = 1.0 / cholesky[active_count, active_count]
        forward_solution[active_count] = (partial_gradient - threshold * direction) * inverse_diagonal[active_count]
        active[active_count], signs[active_count], values[active_count] = j, direction, 0.0
        active_count += 1
        if is_dependent:
            break
    return active_count


@inline_helper
def remove_active_column(
    leaving_index: int, active_count: int, active: IntArray, cholesky: FloatArray, work: FloatArray
) -> None:
    """Remove entry `leaving_index` of the active set, and restore the triangular factor by Givens rotations."""
    inverse_diagonal, signs, values = work[0], work[1], work[2]
    for i in range(leaving_index + 1):
        row = cholesky[i, leaving_index:active_count]
        for j in range(len(row) - 1):
            row[j] = row[j + 1]
    for i in range(leaving_index, active_count - 1):
        active[i], signs[i], values[i] = active[i + 1], signs[i + 1], values[i + 1]
        upper_row, lower_row = cholesky[i, i : active_count - 1], cholesky[i + 1, i:active_count]
        inverse_diagonal[i] = 1.0 / math.sqrt(upper_row[0] * upper_row[0] + lower_row[1] * lower_row[1])
        cosine, sine = upper_row[0] * inverse_diagonal[i], lower_row[1] * inverse_diagonal[i]
        for j in range(len(upper_row)):
            upper_entry, lower_entry = upper_row[j], lower_row[j + 1]
            upper_row[j], lower_row[j] = (
                cosine * upper_entry + sine * lower_entry,
                cosine * lower_entry - sine * upper_entry,
            )
