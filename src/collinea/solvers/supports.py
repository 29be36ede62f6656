"""Least squares on a sequence of supports (column subsets), from a Gram matrix, by updating one Cholesky factor."""

import math

import numpy as np

from collinea.core.arrays import BoolArray, FloatArray, IntArray
from collinea.core.compiled import as_int, kernel
from collinea.core.triangular import compute_dot_product, solve_backward, solve_forward
from collinea.solvers.active_set import remove_active_column

_MIN_RELATIVE_PIVOT = 1e-5
"""Minimum fraction of a column's variance left by the others. Below it, the Gram matrix loses too much precision."""


def solve_supports(gram: FloatArray, xy: FloatArray, is_selected: BoolArray) -> tuple[FloatArray, BoolArray]:
    """Return the coefficients for each support, and a mask (training sets × settings) of the accurate solutions.

    `is_selected` and the coefficients are training sets × settings × columns.
    """
    coefficients = np.zeros(is_selected.shape)
    is_accurate = np.zeros(is_selected.shape[:2], dtype=bool)
    column_count = xy.shape[1]
    work = (
        np.empty((column_count, column_count)),
        np.zeros((4, column_count)),
        np.empty(column_count, np.int64),
        np.empty(column_count, bool),
    )
    _solve_supports_kernel(gram, xy, np.ascontiguousarray(is_selected), coefficients, is_accurate, *work)
    return coefficients, is_accurate


@kernel
def _solve_supports_kernel(
    gram: FloatArray, xy: FloatArray, is_selected: BoolArray, coefficients: FloatArray, is_accurate: BoolArray,
    cholesky: FloatArray, work: FloatArray, active: IntArray, is_active: BoolArray,
) -> None:  # fmt: skip
    inverse_diagonal, vector = work[0], work[3]
    for m in range(len(is_selected)):
        active_count = as_int(0)
        for j in range(len(is_active)):
            is_active[j] = False
        for setting in range(is_selected.shape[1]):
            support, has_safe_pivots = is_selected[m, setting], True
            for a in range(active_count - 1, -1, -1):
                if not support[active[a]]:
                    is_active[active[a]] = False
                    remove_active_column(a, active_count, active, cholesky, work)
                    active_count -= 1
            for j in range(len(support)):
                if has_safe_pivots and support[j] and not is_active[j]:
                    for a in range(active_count):
                        vector[a] = gram[m, j, active[a]]
                    solve_forward(cholesky, inverse_diagonal, active_count, vector)
                    pivot = gram[m, j, j] - compute_dot_product(vector[:active_count], vector[:active_count])
                    has_safe_pivots = pivot > _MIN_RELATIVE_PIVOT * gram[m, j, j]
                    if has_safe_pivots:
                        for a in range(active_count):
                            cholesky[a, active_count] = vector[a]
                        cholesky[active_count, active_count] = math.sqrt(pivot)
                        inverse_diagonal[active_count], active[active_count], is_active[j] = (
                            1 / cholesky[active_count, active_count],
                            j,
                            True,
                        )
                        active_count += 1
            for a in range(active_count):
                vector[a] = xy[m, active[a]]
            solve_forward(cholesky, inverse_diagonal, active_count, vector)
            solve_backward(cholesky, inverse_diagonal, active_count, vector)
            for a in range(active_count):
                coefficients[m, setting, active[a]] = vector[a]
            is_accurate[m, setting] = has_safe_pivots
