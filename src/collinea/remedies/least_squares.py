"""Least squares."""

from dataclasses import dataclass

import numpy as np

from collinea.core.arrays import FloatArray
from collinea.core.moment_batch import MomentBatch
from collinea.core.penalty import Penalty
from collinea.core.spectrum import Spectrum
from collinea.remedies.base import FitResult, Smoother, Trait
from collinea.remedies.bounds import BoundableRemedy, BoundedFitResult


@dataclass(frozen=True, repr=False)
class LeastSquares(BoundableRemedy):
    """No penalty, which outside the Gaussian family is maximum likelihood.

    Where the answer is not unique, it is the one of minimum norm in standardised units. `lower` and `upper`
    bound the coefficients.

    Args:
        lower, upper: Bounds on the coefficients, in your units: one number for all, or a dict by column.

    Example:
        >>> import collinea as cl
        >>> model = cl.fit(cl.datasets.diabetes(), "target", cl.LeastSquares(lower=0))
        >>> model.selected
        ('bmi', 'bp', 's4', 's5', 's6')
    """

    name = "ols"
    title = "least squares"

    @property
    def traits(self) -> Trait:
        return Trait.NONE if self.is_bounded else Trait.HAS_VALID_P_VALUES

    def solve_path(self, moment_batch: MomentBatch, grid: FloatArray) -> FloatArray:
        fits = (
            bounds.solve_least_squares(moment_batch)
            if (bounds := self.build_bounds(moment_batch.layout))
            else solve_least_squares(moment_batch)
        )
        return np.repeat(fits[:, None], grid.shape[1], axis=1)

    def build_fit_result(self, moment_batch: MomentBatch, grid: FloatArray) -> FitResult:
        return (BoundedFitResult if self.is_bounded else _LeastSquaresFitResult)(self, moment_batch, grid)


class _LeastSquaresFitResult(FitResult):
    is_least_squares = True

    def _build_smoother(self) -> Smoother:
        return build_least_squares_smoother(self.moment_batch)

    @property
    def filter_factors(self) -> FloatArray:
        return np.repeat(
            (self.moment_batch.spectrum.singular_values > 0).astype(np.float64), self.grid.shape[1], axis=0
        )

    def _build_notes(self) -> list[str]:
        note = (
            "The unpenalised answer is not unique. Predictions use the one of minimum norm, "
            "and coefficients that are not estimable are left blank."
        )
        return [note] if self.moment_batch.rank < self.moment_batch.active_column_count else []


def build_least_squares_smoother(moment_batch: MomentBatch) -> Smoother:
    """Return the unpenalised smoother for a batch of one training set."""
    return build_smoother(
        moment_batch.spectrum if _needs_original_scaling(moment_batch)[0] else moment_batch.to_standardised().spectrum,
        False,
    )


def _needs_original_scaling(moment_batch: MomentBatch) -> np.ndarray:
    """Return a mask of the training sets that must be solved in the batch's own scaling.

    A unique solution is the same in any scaling, and is most accurate in standardised units. A minimum-norm solution
    depends on the scaling.
    """
    if moment_batch.is_standardised or moment_batch.is_wide:
        return np.ones(len(moment_batch), dtype=bool)
    return moment_batch.rank < moment_batch.active_column_count


def compute_estimable_directions(moment_batch: MomentBatch) -> FloatArray:
    """Return a basis of the row space, in which the unpenalised solution is unique, for each training set."""
    spectrum = (
        moment_batch.spectrum
        if _needs_original_scaling(moment_batch).any()
        else moment_batch.to_standardised().spectrum
    )
    return spectrum.compute_row_space_basis(True)


def solve_least_squares(moment_batch: MomentBatch) -> FloatArray:
    """Return the minimum-norm unpenalised solution, training sets × columns, then the intercept under a likelihood."""
    if moment_batch.likelihood:
        penalty = Penalty(unpenalised_directions=compute_estimable_directions(moment_batch))
        return moment_batch.likelihood.fit_path(moment_batch, penalty)[:, 0]

    def compute_coefficients(spectrum: Spectrum) -> FloatArray:
        return spectrum.compute_coefficients(spectrum.least_squares_coordinates[:, None])[:, 0]

    needs_original_scaling = _needs_original_scaling(moment_batch)
    if needs_original_scaling.all():
        return compute_coefficients(moment_batch.spectrum)
    standardised = compute_coefficients(moment_batch.to_standardised().spectrum)
    return (
        np.where(needs_original_scaling[:, None], compute_coefficients(moment_batch.spectrum), standardised)
        if needs_original_scaling.any()
        else standardised
    )


def build_smoother(spectrum: Spectrum, penalised: bool) -> Smoother:
    """Return the smoother for the first training set of `spectrum`.

    Unless `penalised`, its eigenvalues are infinite.
    """
    nonzero_indices = np.flatnonzero(spectrum.singular_values[0])
    singular_values = spectrum.singular_values[0, nonzero_indices]

    def compute_directions() -> FloatArray:
        coordinates = np.zeros((1, len(nonzero_indices), spectrum.singular_values.shape[1]))
        coordinates[0, np.arange(len(nonzero_indices)), nonzero_indices] = 1 / singular_values
        return spectrum.compute_coefficients(coordinates)[0]

    eigenvalues = singular_values**2 if penalised else np.full(len(nonzero_indices), np.inf)
    return Smoother(
        eigenvalues,
        compute_directions,
        None if spectrum.predictor_factor is None else spectrum.basis[0, nonzero_indices],
    )
