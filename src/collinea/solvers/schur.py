"""Solvers for the Schur complement system in the smaller factors' effects, after the largest is eliminated."""

from typing import Any

import numpy as np
from scipy import linalg

from collinea.core.arrays import BoolArray, FloatArray, IntArray, invert_nonzero
from collinea.errors import InputError

_PIVOT_TOLERANCE = 1e-11
"""A level is redundant if its indicator retains less than this fraction of its weight given the other levels."""
_MAX_BANDED_OPERATIONS, _MAX_BAND_ELEMENTS_PER_ROW = 2e10, 8
"""Limits on a banded factorisation's multiply-adds and elements per data row. Beyond them, iteration is cheaper."""
_CG_TOLERANCE = 1e-8
"""Relative error left by one solve. `Absorber.demean_rows` solves twice."""
_MAX_CG_ITERATIONS = 20_000


class PivotedSchurSolver:
    """Pivoted Cholesky solver for up to a few thousand levels. It finds the exact rank; redundant effects are zero."""

    def __init__(self, matrix: FloatArray, weight_sums: FloatArray) -> None:
        scale = invert_nonzero(np.sqrt(weight_sums))
        factor, order, rank, _ = linalg.lapack.dpstrf(matrix * scale * scale[:, None], tol=_PIVOT_TOLERANCE)
        # LAPACK accepts any positive first pivot, so the tolerance is applied again.
        self.rank = int(np.count_nonzero(factor.diagonal()[:rank] ** 2 > _PIVOT_TOLERANCE))
        self._pivot_indices = order[: self.rank] - 1
        self._cholesky_factor = np.asfortranarray(factor[: self.rank, : self.rank] / scale[self._pivot_indices])

    def solve_effects(self, level_sums: FloatArray, _rounding_floor: FloatArray | None = None) -> FloatArray:
        """Return the effects for the right-hand sides `level_sums`. Both are levels × columns."""
        effects = np.zeros(level_sums.shape)
        if self.rank:
            effects[self._pivot_indices] = linalg.lapack.dpotrs(self._cholesky_factor, level_sums[self._pivot_indices])[
                0
            ]
        return effects


class IterativeSchurSolver:
    """Conjugate-gradient solver, preconditioned by each factor's diagonal block.

    Levels connected in a chain would converge slowly, but their block has a narrow band and is factorised. If the
    levels are densely connected, the band is wide and the diagonal suffices.
    """

    def __init__(self, matrix: Any, factor_by_level: IntArray, is_free: BoolArray, row_count: int) -> None:
        """Prepare the sparse `matrix`. Levels outside `is_free` are fixed at zero, which makes each block definite."""
        from scipy.sparse import csgraph, triu

        self._free_indices = np.flatnonzero(is_free)
        self._matrix = matrix[self._free_indices][:, self._free_indices].tocsr()
        self._inverse_diagonal, self._banded_factors = invert_nonzero(self._matrix.diagonal())[:, None], []
        for factor in np.unique(factor_by_level[is_free]):
            block_indices = np.flatnonzero(factor_by_level[is_free] == factor)
            block_indices = block_indices[
                csgraph.reverse_cuthill_mckee(
                    self._matrix[block_indices][:, block_indices].tocsr(), symmetric_mode=True
                )
            ]
            upper = triu(self._matrix[block_indices][:, block_indices]).tocoo()
            bandwidth = int((upper.col - upper.row).max(initial=0))
            if (
                len(block_indices) * bandwidth**2 <= _MAX_BANDED_OPERATIONS
                and len(block_indices) * bandwidth <= _MAX_BAND_ELEMENTS_PER_ROW * row_count
            ):
                band = np.zeros((bandwidth + 1, len(block_indices)), order="F")
                band[upper.col - upper.row, upper.row] = upper.data
                # Inflate the diagonal so that rounding cannot make the block indefinite.
                band[0] *= 1 + 1e-12
                self._banded_factors.append((block_indices, linalg.cholesky_banded(band, True, True, False)))

    def _apply_preconditioner(self, residual: FloatArray) -> FloatArray:
        preconditioned = residual * self._inverse_diagonal
        for block_indices, band in self._banded_factors:
            preconditioned[block_indices] = linalg.cho_solve_banded(
                (band, True), residual[block_indices], check_finite=False
            )
        return preconditioned

    def solve_effects(self, level_sums: FloatArray, rounding_floor: FloatArray) -> FloatArray:
        """Return the effects for the right-hand sides `level_sums`, levels × columns, solving all columns together.

        `rounding_floor` is each column's sum of squared rounding errors, at which its iteration stops.
        """
        residual, solution = level_sums[self._free_indices], np.zeros((len(self._free_indices), level_sums.shape[1]))
        direction = self._apply_preconditioner(residual)
        squared_norm = np.einsum("lj,lj->j", residual, direction)
        squared_tolerance = np.maximum(_CG_TOLERANCE**2 * squared_norm, rounding_floor)
        effects = np.zeros(level_sums.shape)
        for _ in range(_MAX_CG_ITERATIONS):
            if not (is_unconverged := squared_norm > squared_tolerance).any():
                effects[self._free_indices] = solution
                return effects
            product = self._matrix @ direction
            step_length = is_unconverged * squared_norm * invert_nonzero(np.einsum("lj,lj->j", direction, product))
            solution += direction * step_length
            residual -= product * step_length
            preconditioned = self._apply_preconditioner(residual)
            squared_norm, previous_squared_norm = np.einsum("lj,lj->j", residual, preconditioned), squared_norm
            direction = preconditioned + direction * (squared_norm * invert_nonzero(previous_squared_norm))
        raise InputError("The absorbed factors' levels are too loosely linked for their effects to be told apart.")
