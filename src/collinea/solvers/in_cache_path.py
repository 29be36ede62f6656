"""Lasso and elastic-net paths for wide data that fit in the CPU cache, where Python overhead would dominate.

Columns that violate the KKT conditions join a working set that only grows, and the active-set method runs on it.
"""

import math

import numpy as np

from collinea.core.arrays import BoolArray, FloatArray, IntArray, invert_nonzero
from collinea.core.compiled import as_int, inline_helper, kernel
from collinea.core.triangular import add_scaled_vector, compute_dot_product
from collinea.solvers.active_set import ENTRY_TOLERANCE, WORKSPACE_ROW_COUNT, factorize_active_set, solve_active_set

MAX_IN_CACHE_ELEMENTS = 1 << 18
"""Maximum number of elements in one training set's factor."""
_MAX_WORKING_SET_SIZE, _MIN_ENTRY_GRADIENT_RATIO = 600, 0.9


def solve_in_cache_paths(
    factor: FloatArray,
    scaling: FloatArray,
    root_weight: FloatArray,
    thresholds: FloatArray,
    ridges: FloatArray,
    max_terms: int,
) -> tuple[FloatArray, BoolArray]:
    """Return the paths as `solve_paths` does, but from factors of `[X y]`, with a mask of the solved training sets.

    `factor` is training sets × rows × (columns + 1). `scaling` standardises X, and `root_weight`, the square root of
    the weight sum, scales y. A training set is unsolved if its working set overflowed or the active-set method failed.
    """
    (training_set_count, row_count, _), column_count, capacity = factor.shape, scaling.shape[1], _MAX_WORKING_SET_SIZE
    z, y = factor[..., :-1] * scaling[:, None], factor[..., -1] * invert_nonzero(root_weight)[:, None]
    paths = np.zeros((training_set_count, thresholds.shape[1], column_count))
    is_solved = np.zeros(training_set_count, dtype=bool)
    working_set_buffers = (
        np.empty((capacity, row_count)),
        np.empty((capacity, capacity)),
        np.empty(capacity),
        np.empty(capacity, np.int64),
    )
    work = np.empty((capacity, capacity)), np.empty((WORKSPACE_ROW_COUNT, capacity)), np.empty(capacity, np.int64)
    gradient_buffers = np.empty((2, column_count)), np.empty(row_count)
    for m in range(training_set_count):
        is_solved[m] = _solve_path_kernel(
            z[m], y[m], thresholds[m], ridges[m], max_terms, paths[m], *working_set_buffers, *work, *gradient_buffers
        )
    return paths, is_solved


@inline_helper
def _compute_max_excluded_gradient(
    z: FloatArray, residual: FloatArray, is_excluded: FloatArray, gradient: FloatArray
) -> float:
    """Set `gradient` to the gradient magnitudes outside the working set and zero inside it. Return the maximum."""
    for j in range(len(gradient)):
        gradient[j] = 0.0
    for i in range(len(z)):
        add_scaled_vector(gradient, residual[i], z[i])
    max_gradient = 0.0
    for j in range(len(gradient)):
        gradient[j] = abs(gradient[j]) * is_excluded[j]
        if gradient[j] > max_gradient:
            max_gradient = gradient[j]
    return max_gradient


@kernel
def _solve_path_kernel(
    z: FloatArray, y: FloatArray, thresholds: FloatArray, ridges: FloatArray, max_terms: int, path: FloatArray,
    columns: FloatArray, gram: FloatArray, xy: FloatArray, column_indices: IntArray,
    cholesky: FloatArray, work: FloatArray, active: IntArray, column_work: FloatArray, residual: FloatArray,
) -> bool:  # fmt: skip
    """Fill `path` for one training set. Return False if the working set overflows or the active-set method fails."""
    is_excluded, gradient, values, column_norms = column_work[0], column_work[1], work[2], work[3]
    for j in range(len(is_excluded)):
        is_excluded[j] = 1.0
    working_set_size, active_count, factored_ridge, max_gradient = (
        as_int(0),
        as_int(0),
        -1.0,
        _compute_max_excluded_gradient(z, y, is_excluded, gradient),
    )
    for setting in range(len(path)):
        threshold, ridge = thresholds[setting], ridges[setting]
        if ridge != factored_ridge:
            factorize_active_set(gram, ridge, active_count, active, cholesky, work[0])
        entry_threshold, factored_ridge = threshold * (1 + ENTRY_TOLERANCE), ridge
        while True:
            min_entry_gradient = max(entry_threshold, _MIN_ENTRY_GRADIENT_RATIO * max_gradient)
            for j in range(len(gradient) if max_gradient > entry_threshold else 0):
                if gradient[j] > min_entry_gradient:
                    if working_set_size == len(column_indices):
                        return False
                    for i in range(len(z)):
                        columns[working_set_size, i] = z[i, j]
                    for other in range(working_set_size + 1):
                        gram[working_set_size, other] = gram[other, working_set_size] = compute_dot_product(
                            columns[working_set_size], columns[other]
                        )
                    column_indices[working_set_size], is_excluded[j], xy[working_set_size] = (
                        j,
                        0.0,
                        compute_dot_product(columns[working_set_size], y),
                    )
                    column_norms[working_set_size] = math.sqrt(gram[working_set_size, working_set_size])
                    working_set_size += 1
            active_count = solve_active_set(
                gram, xy[:working_set_size], threshold, ridge, None, active_count, active, cholesky, work
            )
            if active_count < 0:
                return False
            for i in range(len(y)):
                residual[i] = y[i]
            for a in range(active_count):
                add_scaled_vector(residual, -values[a], columns[active[a]])
            max_gradient = _compute_max_excluded_gradient(z, residual, is_excluded, gradient)
            if max_gradient <= entry_threshold:
                break
        if active_count > max_terms:
            for later_setting in range(setting, len(path)):
                path[later_setting, 0] = np.nan
            break
        for a in range(active_count):
            path[setting, column_indices[active[a]]] = values[a]
    return True
