"""Partial least squares, computed as conjugate directions with full reorthogonalisation."""

import math
from dataclasses import dataclass

import numpy as np

from collinea.core.arrays import EPSILON, FloatArray, IntArray, invert_nonzero
from collinea.core.compiled import kernel
from collinea.core.moment_batch import MomentBatch
from collinea.core.penalty import Penalty
from collinea.core.triangular import MIN_SAFE_EIGENVALUE_RATIO, add_scaled_vector, compute_dot_product
from collinea.remedies.base import FitResult
from collinea.remedies.pcr import ComponentRemedy, build_unused_component_notes, compute_max_components

_MAX_PROPOSED_COMPONENTS = 30
_MAX_SPECTRAL_COLUMNS = 64
"""Up to this many columns, the eigenbasis is always used instead of the Gram matrix."""


@dataclass(frozen=True, repr=False)
class PLS(ComponentRemedy):
    """The unpenalised fit on the first `k` partial-least-squares components.

    For a binomial or Poisson target the components are still those of linear PLS, as in Nguyen and Rocke (2002).

    Args:
        k: The number of components: a number, several to tune on, or None to tune it.

    Example:
        >>> import collinea as cl
        >>> model = cl.fit(cl.datasets.diabetes(), "target", cl.PLS(2))
        >>> model.columns[model.components.vip.argmax()]
        'bmi'
    """

    name = "pls"
    title = "PLS"

    def _build_default_grid(self, moment_batch: MomentBatch) -> FloatArray:
        return np.tile(
            np.arange(1.0, min(compute_max_components(moment_batch), _MAX_PROPOSED_COMPONENTS) + 1),
            (len(moment_batch), 1),
        )

    def solve_path(self, moment_batch: MomentBatch, grid: FloatArray) -> FloatArray:
        if moment_batch.likelihood:
            return moment_batch.likelihood.fit_path(
                moment_batch,
                Penalty(
                    unpenalised_directions=_compute_component_directions(moment_batch, int(grid.max())),
                    direction_counts=grid,
                ),
            )
        if not moment_batch.is_wide and moment_batch.target_covariance.shape[1] > _MAX_SPECTRAL_COLUMNS:
            path, _, min_variance_ratio = _solve_component_path(moment_batch.gram, moment_batch.target_covariance, grid)
            if (min_variance_ratio > 10 * MIN_SAFE_EIGENVALUE_RATIO).all():
                return path * moment_batch.inverse_scale[:, None]
        return moment_batch.spectrum.compute_coefficients(_solve_in_eigenbasis(moment_batch, grid)[0])

    def build_fit_result(self, moment_batch: MomentBatch, grid: FloatArray) -> FitResult:
        return _PLSFitResult(self, moment_batch, grid)


class _PLSFitResult(FitResult):
    @property
    def filter_factors(self) -> FloatArray | None:
        if self.moment_batch.likelihood:
            return None
        return _solve_in_eigenbasis(self.moment_batch, self.grid)[0][0] * invert_nonzero(
            self.moment_batch.spectrum.least_squares_coordinates
        )

    @property
    def degrees_of_freedom(self) -> FloatArray:
        # The filter factors depend on the target, so their sum is not the degrees of freedom.
        return np.full(self.grid.shape[1], np.nan)

    @property
    def components(self) -> FloatArray:
        directions = _compute_component_directions(self.moment_batch, int(self.setting))[0]
        return directions[directions.any(axis=1)][: self.moment_batch.spectrum.rank[0]]

    def _build_notes(self) -> list[str]:
        if self.moment_batch.likelihood:
            return build_unused_component_notes(self.setting, len(self.components))
        return build_unused_component_notes(
            self.setting, int(_solve_in_eigenbasis(self.moment_batch, self.grid[:, :1])[1][0])
        )


def _solve_in_eigenbasis(moment_batch: MomentBatch, grid: FloatArray) -> tuple[FloatArray, IntArray]:
    """Return the path in the spectrum's coordinates, and the number of components used in each training set.

    In this basis the Gram matrix is diagonal, so forming it loses no precision.
    """
    spectrum = moment_batch.spectrum
    path, component_counts, _ = _solve_component_path(
        spectrum.eigenvalues[:, None].copy(), spectrum.singular_values * spectrum.projected_target, grid
    )
    is_full_rank = (grid >= spectrum.rank[:, None])[:, :, None]
    return np.where(is_full_rank, spectrum.least_squares_coordinates[:, None], path), np.minimum(
        component_counts, spectrum.rank
    )


def _compute_component_directions(moment_batch: MomentBatch, max_components: int) -> FloatArray:
    """Return the components in the user's units, with orthonormal scores, training sets × components × columns.

    A component that adds nothing is all zeros.
    """
    spectrum = moment_batch.spectrum
    coordinates = spectrum.project_onto_row_space(moment_batch.null_gradient)
    increments = _compute_coefficient_increments(spectrum.eigenvalues[:, None].copy(), coordinates, max_components)[0][
        :, 1:
    ]
    return spectrum.compute_coefficients(
        increments * invert_nonzero(np.linalg.norm(increments * spectrum.singular_values[:, None], axis=2))[..., None]
    )


def _compute_coefficient_increments(
    gram: FloatArray, xy: FloatArray, max_components: int
) -> tuple[FloatArray, IntArray, FloatArray]:
    """Return each component's increment to the coefficients, training sets × (1 + components) × columns.

    The first increment is zero. The other two results are as for `_solve_component_path`.
    """
    training_set_count, column_count = xy.shape
    max_components = min(max_components, column_count)
    increments = np.zeros((training_set_count, max_components + 1, column_count))
    component_counts = np.zeros(training_set_count, np.int64)
    min_variance_ratio = np.ones(training_set_count)
    _run_conjugate_directions(
        gram, xy, increments, component_counts, min_variance_ratio, np.empty((2, max_components + 1, column_count))
    )
    return increments, component_counts, min_variance_ratio


def _solve_component_path(
    gram: FloatArray, xy: FloatArray, grid: FloatArray
) -> tuple[FloatArray, IntArray, FloatArray]:
    """Return the coefficients along `grid`, the component counts, and the smallest-to-largest variance ratios.

    The last two have one entry per training set. Variances are those of components scaled to unit norm.
    """
    increments, component_counts, min_variance_ratio = _compute_coefficient_increments(gram, xy, int(grid.max()))
    return (
        increments.cumsum(axis=1)[
            np.arange(len(xy))[:, None], np.minimum(grid, component_counts[:, None]).astype(np.int64)
        ],
        component_counts,
        min_variance_ratio,
    )


@kernel
def _run_conjugate_directions(
    gram: FloatArray,
    xy: FloatArray,
    increments: FloatArray,
    component_counts: IntArray,
    min_variance_ratio: FloatArray,
    work: FloatArray,
) -> None:
    """Fill the three outputs. `gram` holds full matrices, or single rows that are the diagonals of diagonal ones."""
    column_count, max_components = xy.shape[1], increments.shape[1] - 1
    directions, gram_products, gradient = work[0], work[1], work[0, max_components]
    for m in range(len(xy)):
        for j in range(column_count):
            gradient[j] = xy[m, j]
        squared_tolerance, max_rayleigh_quotient = (32 * EPSILON) ** 2 * compute_dot_product(gradient, gradient), 0.0
        for k in range(max_components):
            if compute_dot_product(gradient, gradient) <= squared_tolerance:
                break
            direction, gram_product = directions[k], gram_products[k]
            for j in range(column_count):
                direction[j] = gradient[j]
            # Two passes make the direction conjugate to working precision.
            for _ in range(2):
                for earlier in range(k):
                    add_scaled_vector(
                        direction, -compute_dot_product(gram_products[earlier], direction), directions[earlier]
                    )
            for j in range(column_count):
                gram_product[j] = (
                    gram[m, 0, j] * direction[j] if gram.shape[1] == 1 else compute_dot_product(gram[m, j], direction)
                )
            variance = compute_dot_product(direction, gram_product)
            if variance <= 0:
                break
            rayleigh_quotient = variance / compute_dot_product(direction, direction)
            max_rayleigh_quotient = max(max_rayleigh_quotient, rayleigh_quotient)
            min_variance_ratio[m] = min(min_variance_ratio[m], rayleigh_quotient / max_rayleigh_quotient)
            for j in range(column_count):
                direction[j] /= math.sqrt(variance)
                gram_product[j] /= math.sqrt(variance)
            step_length = compute_dot_product(direction, gradient)
            for j in range(column_count):
                increments[m, k + 1, j] = step_length * direction[j]
                gradient[j] -= step_length * gram_product[j]
            component_counts[m] = k + 1
