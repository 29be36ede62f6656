"""The row space of the design matrix, and the linear combinations of coefficients that are estimable."""

from dataclasses import dataclass

import numpy as np

from collinea.core.arrays import BoolArray, FloatArray, compute_thin_svd, invert_nonzero, make_unit_vector
from collinea.core.moment_batch import MomentBatch

UNIT_LEVERAGE_TOLERANCE = 1e-9
"""A row whose leverage is within this of 1 alone determines some direction. Rounding error is far smaller."""
_SUBSPACE_TOLERANCE = 1e-7
"""A unit vector lies in the span of some coordinates if its norm on them is within this of 1."""
_MAX_DISTANCE_FROM_SPAN = 1e-2
"""In standard deviations: more than rounding a row to three digits would cause."""


@dataclass(frozen=True)
class RowSpace:
    """The row space of one training set's standardised predictors."""

    inverse_scale: FloatArray
    basis: FloatArray
    """Orthonormal, rank × columns, in standardised units."""
    singular_values: FloatArray
    rank_tolerance: float
    """The rounding level of the null-space directions."""

    @staticmethod
    def from_moment_batch(moment_batch: MomentBatch) -> RowSpace:
        """Return the row space of a batch of one training set."""
        spectrum = moment_batch.to_standardised().spectrum
        is_nonzero = spectrum.singular_values[0] > 0
        tolerance = float(spectrum.rank_tolerance[0, ~is_nonzero].max(initial=spectrum.rank_tolerance[0].min()))
        return RowSpace(
            spectrum.inverse_scale[0],
            spectrum.compute_right_singular_vectors()[0][is_nonzero],
            spectrum.singular_values[0, is_nonzero],
            tolerance,
        )

    @property
    def rank(self) -> int:
        return len(self.singular_values)

    @property
    def is_full_rank(self) -> bool:
        return self.rank == np.count_nonzero(self.inverse_scale)

    def are_estimable(self, combinations: FloatArray) -> BoolArray:
        """Return whether each row of `combinations` (coefficient multipliers, in original units) is estimable."""
        uses_only_active: BoolArray = ~np.asarray(combinations[:, self.inverse_scale == 0].any(axis=1))
        if self.is_full_rank:
            return uses_only_active
        standardised = combinations * self.inverse_scale
        coordinates = standardised @ self.basis.T
        distance = np.linalg.norm(standardised - coordinates @ self.basis, axis=1)
        # Rounding rotates the null space mostly toward the directions with small singular values.
        tolerance = self.rank_tolerance * np.linalg.norm(
            coordinates / self.singular_values, axis=1
        ) + 1e-12 * np.linalg.norm(coordinates, axis=1)
        return uses_only_active & (distance <= tolerance)

    def compute_estimable_mask(self) -> BoolArray:
        """Return whether each individual coefficient is estimable."""
        if self.is_full_rank:
            return self.inverse_scale != 0
        estimable = np.einsum("kj,kj->j", self.basis, self.basis) > 0.999
        columns = np.flatnonzero(estimable)
        estimable[columns] = self.are_estimable((columns[:, None] == np.arange(len(estimable))).astype(np.float64))
        return estimable


@dataclass(frozen=True)
class Estimability:
    """Decides which combinations of coefficients are estimable, after a remedy has dropped or combined columns."""

    row_space: RowSpace
    composite_columns: tuple[int, ...] = ()
    """The column that each composite index replaces."""
    composite_weights: FloatArray | None = None
    """The weight of each column in each composite index, with shape (composites, columns)."""
    centre: FloatArray | None = None
    """The means of the remedy's reduced columns."""
    columns: tuple[int, ...] | None = None
    """The indices of the columns that `row_space` and `centre` describe, or None for all."""
    total_column_count: int = 0
    """The number of columns in the full model, if `columns` is set."""
    are_other_columns_estimable: bool = False
    """Whether the coefficients outside `columns` are estimable, if `columns` is set."""

    def restrict_to_columns(self, used: BoolArray) -> Estimability:
        """Return a compact copy, for a model that uses few columns.

        For a wide table, combinations that involve discarded columns are no longer reported as estimable.
        """
        space, estimable = self.row_space, self.compute_estimable_mask()
        is_wide = 2 * space.rank < np.count_nonzero(space.inverse_scale)
        kept = np.flatnonzero(used | estimable if is_wide else ~estimable)
        _, singular_values, basis = compute_thin_svd(space.basis[:, kept])
        basis = basis[singular_values > 1 - _SUBSPACE_TOLERANCE]
        restricted_space = RowSpace(
            space.inverse_scale[kept], basis, np.full(len(basis), space.singular_values.min()), space.rank_tolerance
        )
        centre = None if self.centre is None else self.centre[kept]
        if is_wide and centre is not None and not self.is_intercept_estimable:
            centre = None
        return Estimability(
            restricted_space,
            centre=centre,
            columns=tuple(kept.tolist()),
            total_column_count=len(used),
            are_other_columns_estimable=not is_wide,
        )

    def _to_reduced_slope_contrasts(self, contrasts: FloatArray) -> FloatArray:
        """Express `contrasts` in the reduced columns. An optional last entry is the intercept, ȳ − centre·slopes."""
        column_count = len(self.row_space.inverse_scale)
        slopes = contrasts[:, :column_count]
        if self.composite_weights is not None:
            composite_contrasts = slopes @ self.composite_weights.T
            slopes = slopes * ~self.composite_weights.any(axis=0)
            slopes[:, list(self.composite_columns)] = composite_contrasts
        if self.centre is None or not contrasts[:, column_count:].any():
            return slopes
        return slopes - contrasts[:, column_count:] * self.centre * (self.row_space.inverse_scale != 0)

    def is_estimable(self, contrast: FloatArray) -> bool:
        """Return whether `contrast`, over the slopes and optionally the intercept, is estimable."""
        if self.columns is not None:
            column_count, column_indices = self.total_column_count, list(self.columns)
            if not self.are_other_columns_estimable and (
                np.delete(contrast[:column_count], column_indices).any()
                or (self.centre is None and contrast[column_count:].any())
            ):
                return False
            contrast = np.append(contrast[column_indices], contrast[column_count:])
        return bool(self.row_space.are_estimable(self._to_reduced_slope_contrasts(contrast[None]))[0])

    @property
    def is_intercept_estimable(self) -> bool:
        column_count = len(self.row_space.inverse_scale) if self.columns is None else self.total_column_count
        return self.is_estimable(make_unit_vector(column_count + 1, column_count))

    def compute_row_leverage(self, x: FloatArray, outside_span_leverage: float = np.inf) -> FloatArray:
        """Return the leverage of new rows `x`, times the training weight sum and without the intercept's term.

        `outside_span_leverage` is added for rows outside the row space.
        """
        space = self.row_space
        z = self._to_reduced_slope_contrasts(np.column_stack([x, np.ones(len(x))])) * space.inverse_scale
        coordinates = z @ space.basis.T
        is_outside = (
            not space.is_full_rank and np.linalg.norm(z - coordinates @ space.basis, axis=1) > _MAX_DISTANCE_FROM_SPAN
        )
        return compute_leverage(coordinates / space.singular_values, 1.0) + np.where(
            is_outside, outside_span_leverage, 0.0
        )

    def decompose_contrasts(self, contrasts: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Decompose `contrasts` of the slopes and the intercept.

        Returns the multiplier that normalises each contrast and, for the normalised contrasts, a root of their
        classical covariance and their components outside the row space.
        """
        space, slopes = self.row_space, self._to_reduced_slope_contrasts(contrasts)
        standardised = slopes * np.where(space.inverse_scale != 0, space.inverse_scale, 1.0)
        normaliser = invert_nonzero(np.hypot(np.linalg.norm(standardised, axis=1), contrasts[:, -1]))[:, None]
        coordinates = standardised * normaliser @ space.basis.T
        null_components = (
            standardised * normaliser * (space.inverse_scale == 0)
            if space.is_full_rank
            else standardised * normaliser - coordinates @ space.basis
        )
        return (
            normaliser[:, 0],
            np.hstack([coordinates / space.singular_values, contrasts[:, -1:] * normaliser]),
            null_components,
        )

    def compute_estimable_mask(self) -> BoolArray:
        if self.columns is not None:
            estimable = np.full(self.total_column_count, self.are_other_columns_estimable)
            estimable[list(self.columns)] = self.row_space.compute_estimable_mask()
            return estimable
        estimable = self.row_space.compute_estimable_mask()
        for j in np.flatnonzero(self.composite_weights.any(axis=0)) if self.composite_weights is not None else ():
            estimable[j] = self.is_estimable(make_unit_vector(len(estimable), int(j)))
        return estimable


def compute_leverage(coordinates: FloatArray, weight_sum: float, intercept: bool = False) -> FloatArray:
    """Return the leverage of rows of weight 1, from coordinates along directions with orthonormal fitted values."""
    return (intercept + np.einsum("ik,ik->i", coordinates, coordinates)) / weight_sum
