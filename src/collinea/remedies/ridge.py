"""Ridge regression."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from collinea.core.arrays import FloatArray, invert_nonzero
from collinea.core.moment_batch import MomentBatch
from collinea.core.penalty import Penalty
from collinea.remedies.base import FitResult, Smoother, Trait
from collinea.remedies.bounds import BoundedFitResult
from collinea.remedies.least_squares import build_least_squares_smoother, build_smoother, solve_least_squares
from collinea.remedies.parameter import GRID_SIZE, build_geometric_grid
from collinea.remedies.penalised import PartialledProblem, PenalisedRemedy


@dataclass(frozen=True, repr=False)
class Ridge(PenalisedRemedy):
    """Minimises `MSE + lam·‖b‖²`, or the mean deviance in place of the MSE. Columns in `keep` are unpenalised.

    Args:
        lam: The penalty: a number, several to tune on, or None to tune on a grid made from the data.
        keep: Columns or factors that are not penalised.
        lower, upper: Bounds on the coefficients, in your units: one number for all, or a dict by column.

    Example:
        >>> import collinea as cl
        >>> model = cl.fit(cl.datasets.diabetes(), "target", cl.Ridge(0.1, keep=["bmi"]))
        >>> model.coef[:3].round(2)
        array([  0.  , -19.02,   6.05])
    """

    name = "ridge"
    title = "ridge"

    keep: Sequence[str] = ()

    @property
    def traits(self) -> Trait:
        return Trait.HAS_GROUPING_EFFECT if self.is_bounded else Trait.HAS_GROUPING_EFFECT | Trait.FILTERS_SPECTRUM

    def _build_penalty_grid(self, moment_batch: MomentBatch) -> FloatArray:
        return build_ridge_grid(moment_batch)

    def _solve_penalised_path(self, moment_batch: MomentBatch, grid: FloatArray) -> FloatArray:
        return (
            bounds.solve_path(moment_batch, 0 * grid, grid)
            if (bounds := self.build_bounds(moment_batch.layout))
            else solve_ridge_path(moment_batch, grid)
        )

    def build_fit_result(self, moment_batch: MomentBatch, grid: FloatArray) -> FitResult:
        return (_BoundedRidgeFitResult if self.is_bounded else _RidgeFitResult)(self, moment_batch, grid)


class _BaseRidgeFitResult(FitResult):
    @property
    def penalties(self) -> tuple[FloatArray, FloatArray]:
        return self.grid[0], 0 * self.grid[0]


class _BoundedRidgeFitResult(BoundedFitResult, _BaseRidgeFitResult):
    pass


class _RidgeFitResult(_BaseRidgeFitResult):
    @cached_property
    def _partialled_problem(self) -> PartialledProblem:
        return PartialledProblem.from_moment_batch(self.moment_batch, self.remedy)

    @property
    def filter_factors(self) -> FloatArray | None:
        if self.moment_batch.likelihood:
            return None
        eigenvalues = self._partialled_problem.residual_batch.spectrum.eigenvalues
        return _divide_by_shifted_eigenvalues(eigenvalues, eigenvalues, self.grid)[0]

    @property
    def degrees_of_freedom(self) -> FloatArray:
        return super().degrees_of_freedom + self._partialled_problem.rank

    def _build_smoother(self) -> Smoother:
        partialled = self._partialled_problem
        penalised_smoother = build_smoother(partialled.residual_batch.spectrum, True)
        if not partialled.is_partialled.any():
            return penalised_smoother
        unpenalised_smoother = build_least_squares_smoother(
            self.moment_batch.exclude_columns(~partialled.is_partialled)
        )
        return Smoother(
            np.concatenate([unpenalised_smoother.eigenvalues, penalised_smoother.eigenvalues]),
            lambda: np.concatenate(
                [
                    unpenalised_smoother.compute_directions(),
                    partialled.fill_unpenalised_coefficients(penalised_smoother.compute_directions()[None], False)[0],
                ]
            ),
        )


def build_ridge_grid(moment_batch: MomentBatch) -> FloatArray:
    """Return penalties from one that shrinks the leading direction 1000-fold to one that barely shrinks the last."""
    eigenvalues = moment_batch.spectrum.eigenvalues
    max_eigenvalue = eigenvalues.max(axis=1)
    min_eigenvalue = np.where(eigenvalues > 0, eigenvalues, max_eigenvalue[:, None]).min(axis=1)
    if moment_batch.likelihood is None:
        return build_geometric_grid(1e3 * max_eigenvalue, 1e-3 * min_eigenvalue, GRID_SIZE)
    # A penalty far below 1/n is a negligible prior, and is expensive to fit near separation.
    irls_weight = moment_batch.likelihood.null_irls_weight
    mean_variance = eigenvalues.sum(axis=1) / np.maximum(moment_batch.active_column_count, 1)
    min_penalty = np.maximum(
        1e-3 * irls_weight * min_eigenvalue,
        1e-2 * min(irls_weight, 1.0) * mean_variance * invert_nonzero(moment_batch.weight_sum),
    )
    return build_geometric_grid(1e3 * irls_weight * max_eigenvalue, min_penalty, GRID_SIZE)


def solve_ridge_path(moment_batch: MomentBatch, grid: FloatArray) -> FloatArray:
    """Return the unbounded ridge path with every column penalised, shaped as for `Remedy.solve_path`."""
    if moment_batch.likelihood:
        # The solution lies in the row space, which for wide data has fewer dimensions than there are columns.
        penalty = (
            Penalty(penalised_directions=moment_batch.spectrum.compute_row_space_basis(False))
            if moment_batch.is_wide
            else Penalty(column_scale=moment_batch.inverse_scale)
        )
        path = moment_batch.likelihood.fit_path(
            moment_batch, replace(penalty, l2_penalties=np.where(grid > 0, grid, 1.0))
        )
        return path if grid.all() else np.where(grid[:, :, None] > 0, path, solve_least_squares(moment_batch)[:, None])
    spectrum = moment_batch.spectrum
    return spectrum.compute_coefficients(
        _divide_by_shifted_eigenvalues(spectrum.singular_values * spectrum.projected_target, spectrum.eigenvalues, grid)
    )


def _divide_by_shifted_eigenvalues(numerators: FloatArray, eigenvalues: FloatArray, grid: FloatArray) -> FloatArray:
    """Return numerator / (eigenvalue + lam), training sets × settings × directions."""
    # Settings are the last axis in memory, which keeps NumPy's inner loops long even with few columns.
    shifted = np.where(eigenvalues > 0, eigenvalues, 1.0)[:, :, None] + grid[:, None]
    return np.divide(numerators[:, :, None], shifted, out=shifted).mT
