"""Leave-one-out error in closed form, for ridge and least squares: residual / (1 − leverage)."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from collinea.core.arrays import FloatArray
from collinea.core.rows import Rows
from collinea.core.rowspace import compute_leverage
from collinea.problem.dataset import Dataset
from collinea.problem.stores import InMemoryStore
from collinea.remedies.base import Smoother

_UNIT_LEVERAGE_TOLERANCE = 1e-10
"""A row whose leverage is within this of 1 is fitted exactly by least squares."""


@dataclass(frozen=True)
class _LeaveOneOutFormula:
    """The leave-one-out residuals of a linear smoother, expressed in its principal directions."""

    shrinkage: FloatArray
    """The fraction of each least-squares coordinate that the penalty removes, with shape (directions, settings).

    Using it instead of the retained fraction avoids cancellation, as in 1 − 0.9999.
    """
    least_squares_coordinates: FloatArray
    """The least-squares coefficient along each direction."""
    weight_sum: float
    has_intercept: bool
    is_saturated: bool

    def compute_squared_errors(self, scores: FloatArray, y: FloatArray, weight: FloatArray) -> FloatArray:
        """Return squared leave-one-out errors with shape (rows, settings); NaN where the formula is undefined.

        `scores` has shape (rows, directions), and `y` is the centred target.
        """
        squared_scores = scores**2
        residuals = scores @ (self.shrinkage * self.least_squares_coordinates[:, None])
        denominators = squared_scores @ (self.shrinkage / self.weight_sum)
        if not self.is_saturated:
            leverage_complement = 1 / weight - compute_leverage(scores, self.weight_sum, self.has_intercept)
            has_unit_leverage = leverage_complement * weight < _UNIT_LEVERAGE_TOLERANCE
            residuals += np.where(has_unit_leverage, 0.0, y - scores @ self.least_squares_coordinates)[:, None]
            denominators += np.where(has_unit_leverage, 0.0, leverage_complement)[:, None]
        with np.errstate(invalid="ignore", divide="ignore"):
            residuals /= denominators
        residuals /= weight[:, None]
        return np.square(residuals, out=residuals)


def _compute_batch_error_moments(
    formula: _LeaveOneOutFormula, directions: FloatArray, centre: FloatArray, rows: Rows
) -> FloatArray:
    return _compute_error_moments(
        formula.compute_squared_errors((rows.x - centre[:-1]) @ directions.T, rows.y - centre[-1], rows.weight),
        rows.weight,
    )


def _compute_error_moments(errors: FloatArray, weight: FloatArray) -> FloatArray:
    """Return the weighted sums of `errors` and of their squares, with shape (2, settings). Overwrites `errors`."""
    return np.array([weight @ errors, weight @ np.square(errors, out=errors)])


def compute_null_error(dataset: Dataset, grid: FloatArray) -> tuple[FloatArray, FloatArray] | None:
    """Return `compute_smoother_error` for the null model, which is a smoother with no directions."""
    no_directions = Smoother(np.empty(0), lambda: np.empty((0, len(dataset.layout.columns))))
    with_intercept = replace(dataset, layout=replace(dataset.layout, has_intercept=True))
    return compute_smoother_error(with_intercept, no_directions, grid)


def compute_smoother_error(
    dataset: Dataset, smoother: Smoother, grid: FloatArray
) -> tuple[FloatArray, FloatArray] | None:
    """Return the leave-one-out MSE and its standard error at each setting of `grid`.

    Columns keep their full-sample scaling. Return None if a row with leverage 1 makes refitting necessary.
    """
    moment_batch, weight_sum = dataset.moment_batch, dataset.weight_sum
    centre, factor = moment_batch.moments.mean[0], moment_batch.moments.factor[0]
    shrinkage = grid[0] / (smoother.eigenvalues[:, None] + grid[0])
    is_saturated = len(smoother.eigenvalues) + dataset.layout.has_intercept >= dataset.row_count
    if smoother.scores is not None and isinstance(dataset.store, InMemoryStore) and len(factor) == dataset.row_count:
        rows = dataset.store.get_rows("This")
        formula = _LeaveOneOutFormula(
            shrinkage,
            smoother.scores @ factor[:, -1] / np.sqrt(weight_sum),
            weight_sum,
            dataset.layout.has_intercept,
            is_saturated,
        )
        scores = smoother.scores.T * np.sqrt(weight_sum / rows.weight)[:, None]
        error_sum, squared_error_sum = _compute_error_moments(
            formula.compute_squared_errors(scores, rows.y - centre[-1], rows.weight), rows.weight
        )
    else:
        directions = smoother.compute_directions()
        least_squares_coordinates = factor[:, -1] @ (factor[:, :-1] @ directions.T) / weight_sum
        formula = _LeaveOneOutFormula(
            shrinkage, least_squares_coordinates, weight_sum, dataset.layout.has_intercept, is_saturated
        )
        error_sum, squared_error_sum = np.sum(
            list(
                dataset.scan_batches(
                    partial(_compute_batch_error_moments, formula, directions, centre), "Leaving out each row"
                )
            ),
            axis=0,
        )
    if not np.isfinite(squared_error_sum).all():
        return None
    mse = error_sum / weight_sum
    return mse, np.sqrt(np.maximum(squared_error_sum / weight_sum - mse**2, 0) / (dataset.row_count - 1))
