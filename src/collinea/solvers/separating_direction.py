"""Linear programs for a direction that has a positive margin in as many rows as possible, and a negative one in none.

Rows are signed by their outcome and have length 1. Their first variables are directions of the slopes. Any further
ones are directions of absorbed effects, which is why the rows may be a sparse matrix.
"""

from typing import Any

import numpy as np

from collinea.core.arrays import BoolArray, FloatArray, compute_r_factor, compute_thin_svd

ZERO_TOLERANCE = 1e-9
_MAX_LEADING_COLUMNS = 3
_CONSTRAINTS_PER_ROUND = 200
_MAX_NAMED_COLUMNS = 50
"""A sparse direction is sought among this many columns with the largest slopes. More would take many seconds."""


def find_null_directions(rows: FloatArray, reference_norm: float = 1.0) -> FloatArray:
    """Return orthonormal directions in which `rows` are negligible relative to their norm or to `reference_norm`."""
    _, singular_values, basis = compute_thin_svd(compute_r_factor(np.pad(rows, ((0, rows.shape[1]), (0, 0)))))
    return basis[singular_values <= ZERO_TOLERANCE * singular_values.max(initial=reference_norm)]


def find_separating_direction(
    rows: Any, candidate_direction: FloatArray, standardised: FloatArray
) -> FloatArray | None:
    """Return a direction with a margin of at least 1 in every separable row, or None if no row is separable.

    `standardised` maps the slope variables to standardised coefficients, of which the direction uses few.
    """
    from scipy import sparse

    rows = sparse.csr_array(rows)
    margins = rows @ candidate_direction
    if margins.min() > ZERO_TOLERANCE * margins.max() > 0:
        direction, is_separable = candidate_direction / margins.min(), margins > 0
    else:
        direction, is_separable = _maximise_separated_rows(rows)
    if not is_separable.any():
        return None
    if not len(standardised):
        return direction
    slope_basis: FloatArray = np.eye(len(standardised))
    if standardised.shape[1] > _MAX_NAMED_COLUMNS:
        order = np.argsort(-np.abs(direction[: len(standardised)] @ standardised), kind="stable")
        leading, other_columns = np.split(order, [_MAX_NAMED_COLUMNS])
        slope_basis = find_null_directions(standardised[:, other_columns].T, float(np.abs(standardised).max()))
        standardised = slope_basis @ standardised[:, leading]
    if not len(slope_basis):
        return direction
    basis = sparse.block_diag([slope_basis, sparse.eye_array(rows.shape[1] - slope_basis.shape[1])], "csr")
    sparsest = _minimise_l1_norm(rows @ basis.T, is_separable, rows @ direction, standardised)
    return direction if sparsest is None else sparsest @ basis


def _maximise_separated_rows(rows: Any) -> tuple[FloatArray, BoolArray]:
    """Return a direction, and the rows in which its margin is at least 1. It is 0 in the others."""
    from scipy import sparse
    from scipy.optimize import linprog

    row_count, variable_count = rows.shape
    solution: Any = linprog(
        np.append(np.zeros(variable_count), -np.ones(row_count)),
        sparse.hstack([-rows, sparse.eye_array(row_count)]),
        np.zeros(row_count),
        bounds=[(None, None)] * variable_count + [(0, 1)] * row_count,
    )
    values = solution.x if solution.success else np.zeros(variable_count + row_count)
    return values[:variable_count], values[variable_count:] > 0.5


def _minimise_l1_norm(
    rows: Any, is_separable: BoolArray, margins: FloatArray, standardised: FloatArray
) -> FloatArray | None:
    """Return the direction that separates the same rows with the least L1 norm of standardised coefficients."""
    from scipy import sparse

    variable_count, column_count = rows.shape[1], standardised.shape[1]
    to_coefficients = sparse.csr_array(np.pad(standardised.T, ((0, 0), (0, variable_count - len(standardised)))))
    identity = sparse.eye_array(column_count)
    blocks: Any = [[-rows, None], [to_coefficients, -identity], [-to_coefficients, -identity]]
    constraints = sparse.block_array(blocks, format="csr")
    cost = np.append(np.zeros(variable_count), np.ones(column_count))
    upper_limits = np.pad(-is_separable.astype(np.float64), (0, 2 * column_count))
    has_small_margin = np.argsort(np.argsort(margins)) < _CONSTRAINTS_PER_ROUND + variable_count
    is_active = np.append(has_small_margin, np.ones(2 * column_count, bool))
    min_norm_solution = _solve_by_constraint_generation(cost, constraints, upper_limits, (None, None), is_active)
    if not min_norm_solution.success:
        return None
    # The minimum-norm direction includes columns that only widen the margin. Its leading columns may suffice.
    magnitudes = min_norm_solution.x[variable_count:]
    nonzero_count = int(np.sum(magnitudes > ZERO_TOLERANCE * magnitudes.max()))
    for leading_count in range(1, min(_MAX_LEADING_COLUMNS + 1, nonzero_count)):
        threshold = np.sort(magnitudes)[-leading_count]
        bounds = [(None, None)] * variable_count + [
            (0, None if magnitude >= threshold else 0) for magnitude in magnitudes
        ]
        restricted = _solve_by_constraint_generation(cost, constraints, upper_limits, bounds, is_active)
        if restricted.success:
            return restricted.x[:variable_count]
    return min_norm_solution.x[:variable_count]


def _solve_by_constraint_generation(
    cost: FloatArray, constraints: Any, upper_limits: FloatArray, bounds: Any, is_active: BoolArray
) -> Any:
    """Solve a linear program in which few constraints bind, adding each to `is_active` once a solution violates it."""
    from scipy.optimize import linprog

    while True:
        solution: Any = linprog(cost, constraints[is_active], upper_limits[is_active], bounds=bounds)
        if not solution.success:
            return solution
        violations = (constraints @ solution.x - upper_limits) * ~is_active
        if not (violated_count := np.count_nonzero(violations > ZERO_TOLERANCE)):
            return solution
        is_active[np.argsort(-violations)[: min(_CONSTRAINTS_PER_ROUND, violated_count)]] = True
