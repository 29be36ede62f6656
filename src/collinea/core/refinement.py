"""Iterative refinement of a least-squares fit, with residuals of the original rows in double-double.

Centring and scaling round the data. Correcting against the rows as given removes that error too, and ends at
the float64 numbers nearest to the exact answer.
"""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from collinea.core.arrays import EPSILON, FloatArray
from collinea.core.compiled import fused_multiply_add, strict_inline_helper, strict_kernel, use_widest_vectors
from collinea.core.moment_batch import MomentBatch
from collinea.core.rows import Rows

RowScanner = Callable[[Callable[[Rows], FloatArray]], Iterable[FloatArray]]
"""Applies a function to every batch of rows, and returns the results."""

ArrayScalar = Any
"""An array's element, which NumPy's stubs cannot tell from an array."""

_MAX_REFINEMENT_STEPS = 6
_TILE_ROWS = 32


def compute_rounding_error_bound(moment_batch: MomentBatch, directions: FloatArray) -> float:
    """Return a conservative bound on the relative rounding error of a solution or of a refinement step."""
    return min(1.0, 100 * EPSILON * directions.shape[1] * float(np.square(directions * moment_batch.sd[0, :-1]).sum()))


def refine_least_squares(
    moment_batch: MomentBatch, directions: FloatArray, coefficients: FloatArray, scan_rows: RowScanner
) -> tuple[FloatArray, float]:
    """Return the refined coefficients and intercept for a batch of one training set.

    `directions` span the feasible coefficients, and their fitted values are orthonormal.
    """
    weight_sum, centre = float(moment_batch.weight_sum[0]), moment_batch.moments.mean[0, :-1]
    contraction = compute_rounding_error_bound(moment_batch, directions)
    # The intercept and slopes are double-double too: rounding them would perturb the ill-conditioned directions.
    solution = np.zeros((2, len(centre) + 1))
    solution[0] = np.append(coefficients, moment_batch.compute_intercepts(coefficients[None, None]))
    previous_step_size = math.inf
    for _ in range(_MAX_REFINEMENT_STEPS):
        gradient = _compute_gradient(scan_rows, solution, centre)
        step = (directions @ gradient[:-1] / weight_sum) @ directions
        step_size = float(np.abs(step * moment_batch.column_rms[0]).max())
        if step_size > previous_step_size:
            break
        change = solution[1] + np.append(
            step, (gradient[-1] / weight_sum - centre @ step) * moment_batch.layout.has_intercept
        )
        rounded = solution[0] + change
        solution, previous_step_size = np.array([rounded, change - (rounded - solution[0])]), step_size
        terms = np.abs(rounded[:-1] * moment_batch.column_rms[0])
        if step_size * contraction <= EPSILON * terms.min(where=terms > 0, initial=math.inf):
            break
    return solution[0, :-1], float(solution[0, -1])


def _compute_gradient(scan_rows: RowScanner, solution: FloatArray, centre: FloatArray) -> FloatArray:
    """Return (X − centre)ᵀ·residuals, followed by the sum of the residuals."""
    sums = np.concatenate(list(scan_rows(partial(_compute_batch_gradient, solution, centre))))
    return np.array([math.fsum(column) for column in sums.T.tolist()])


def _compute_batch_gradient(solution: FloatArray, centre: FloatArray, rows: Rows) -> FloatArray:
    sums = np.zeros((2, rows.width))
    _add_gradient(*rows.get_kernel_arrays(), solution, centre, sums[0], sums[1], np.zeros((rows.width + 1, _TILE_ROWS)))
    return sums


@strict_inline_helper
def _add_product(high: ArrayScalar, low: ArrayScalar, a: ArrayScalar, b: ArrayScalar) -> tuple[float, float]:
    """Return the double-double sum (high, low) + a·b, with every rounding error collected in the low part."""
    product = a * b
    total = high + product
    absorbed = total - high
    return total, low + (((high - (total - absorbed)) + (product - absorbed)) + fused_multiply_add(a, b, -product))


@strict_kernel
def _add_gradient(
    x: FloatArray, y: FloatArray, weight: FloatArray, solution: FloatArray, centre: FloatArray,
    high: FloatArray, low: FloatArray, work: FloatArray,
) -> None:  # fmt: skip
    """Add the weighted gradient to the double-double accumulator (`high`, `low`).

    `solution` has shape (2, columns + 1): the high and low parts of the slopes, followed by the intercept.
    """
    use_widest_vectors()
    column_count = x.shape[1]
    residual_high, residual_low, by_column = work[0], work[1], work[2:]
    for start in range(0, len(y), _TILE_ROWS):
        # A tile of rows gives independent sums, which the processor vectorises.
        tile_rows = min(_TILE_ROWS, len(y) - start)
        for i in range(tile_rows):
            row = x[start + i]
            for j in range(column_count):
                by_column[j, i] = row[j]
            residual_high[i], residual_low[i] = _add_product(
                y[start + i], -solution[1, column_count], solution[0, column_count], -1.0
            )
        for j in range(column_count):
            slope, slope_low, column = -solution[0, j], -solution[1, j], by_column[j]
            for i in range(tile_rows):
                residual_high[i], residual_low[i] = _add_product(
                    residual_high[i], residual_low[i] + column[i] * slope_low, column[i], slope
                )
        for i in range(tile_rows):
            row, row_weight = x[start + i], weight[start + i]
            weighted_high, weighted_low = _add_product(residual_high[i], 0.0, residual_low[i], 1.0)
            weighted_high, weighted_low = _add_product(0.0, weighted_low * row_weight, weighted_high, row_weight)
            for j in range(column_count):
                high[j], low[j] = _add_product(high[j], low[j] + row[j] * weighted_low, row[j], weighted_high)
            high[column_count], low[column_count] = _add_product(
                high[column_count], low[column_count] + weighted_low, 1.0, weighted_high
            )
    for j in range(column_count):
        high[j], low[j] = _add_product(high[j], low[j] - centre[j] * low[column_count], -centre[j], high[column_count])
