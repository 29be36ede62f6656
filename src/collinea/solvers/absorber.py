"""Least squares on the indicator columns of absorbed factors (fixed effects), without forming those columns."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from collinea.core.arrays import (
    EPSILON,
    BoolArray,
    FloatArray,
    IntArray,
    as_read_only,
    compute_thin_svd,
    invert_nonzero,
)
from collinea.core.compiled import strict_kernel
from collinea.core.labels import label_connected_components
from collinea.core.rows import Rows
from collinea.core.spectrum import ROUNDING_TOLERANCE
from collinea.parallel import map_in_parallel, split_into_chunks
from collinea.solvers.schur import IterativeSchurSolver, PivotedSchurSolver

_MAX_DENSE_TABLE_CELLS = 1 << 22
"""Maximum size of a dense cross-tabulation of the largest factor's levels by the other factors' levels."""
_MAX_PIVOTED_LEVELS = 2000
_MIN_CHUNK_ROWS = 1 << 18
NULL_EFFECT_TOLERANCE = 1e-7
"""Sums of null effects, whose magnitude is about 1, count as rounding error up to this value."""


class Absorber:
    """Weighted least-squares projection onto the level indicators of one or more factors.

    `levels` is rows × factors. Level indices run consecutively through all factors, and `level_counts` gives the number
    in each. The largest factor is eliminated in closed form, and the others are solved from the Schur complement.
    """

    def __init__(self, levels: IntArray, level_counts: Sequence[int], weight: FloatArray) -> None:
        self.levels, self.level_counts, self._weight = np.ascontiguousarray(levels), level_counts, weight
        self.factor_by_level = np.repeat(np.arange(len(level_counts)), level_counts)
        self.level_weight_sums = self._sum_by_level(weight)
        self._largest_factor = int(np.argmax(level_counts))
        self._is_in_largest_factor = self.factor_by_level == self._largest_factor
        self._inverse_weight_sums = invert_nonzero(self.level_weight_sums[self._is_in_largest_factor])[:, None]
        self._other_factors = [factor for factor in range(len(level_counts)) if factor != self._largest_factor]

    def compute_effect_basis(self) -> FloatArray:
        """Return an orthonormal basis of the weighted level indicators, as a dense rows × `rank` matrix."""
        indicators = np.zeros((len(self.levels), len(self.factor_by_level)))
        np.put_along_axis(indicators, self.levels, np.sqrt(self._weight)[:, None], axis=1)
        return compute_thin_svd(indicators * invert_nonzero(np.sqrt(self.level_weight_sums)))[0][:, : self.rank]

    def _sum_by_level(self, values: FloatArray) -> FloatArray:
        return np.sum(
            [np.bincount(factor_levels, values, len(self.factor_by_level)) for factor_levels in self.levels.T], axis=0
        )

    def _compute_level_indices(self, factor: int) -> IntArray:
        """Return each row's level of `factor`, indexed within the largest factor or across all the other factors."""
        offset = sum(self.level_counts[:factor]) if factor == self._largest_factor else 0
        return (
            self.levels[:, factor] - offset - self.level_counts[self._largest_factor] * (factor > self._largest_factor)
        )

    @property
    def _is_dense(self) -> bool:
        """Whether the cross-tabulations are small enough to store as dense arrays."""
        largest_level_count = self.level_counts[self._largest_factor]
        other_level_count = sum(self.level_counts[factor] for factor in self._other_factors)
        return (
            other_level_count <= _MAX_PIVOTED_LEVELS
            and largest_level_count * other_level_count <= _MAX_DENSE_TABLE_CELLS
        )

    def _build_crosstab(self, row_factor: int, column_factor: int) -> Any:
        """Return the weight sum of each pair of levels, dense or sparse. `column_factor` is never the largest."""
        other_level_count = len(self.level_weight_sums) - len(self._inverse_weight_sums)
        shape = (
            len(self._inverse_weight_sums) if row_factor == self._largest_factor else other_level_count,
            other_level_count,
        )
        if self._is_dense:
            flat_indices = self._compute_level_indices(row_factor) * other_level_count + self._compute_level_indices(
                column_factor
            )
            return np.bincount(flat_indices, self._weight, math.prod(shape)).reshape(shape)
        from scipy.sparse import csr_array

        return csr_array(
            (self._weight, (self._compute_level_indices(row_factor), self._compute_level_indices(column_factor))), shape
        )

    @cached_property
    def _largest_factor_crosstab(self) -> Any:
        return sum(self._build_crosstab(self._largest_factor, factor) for factor in self._other_factors)

    @cached_property
    def _schur_solver(self) -> PivotedSchurSolver | IterativeSchurSolver:
        """The solver for the other factors' effects, after the largest factor is eliminated."""
        crosstab, weight_sums = self._largest_factor_crosstab, self.level_weight_sums[~self._is_in_largest_factor]
        schur_complement = sum(
            itertools.starmap(self._build_crosstab, itertools.product(self._other_factors, repeat=2))
        )
        schur_complement = schur_complement - crosstab.T @ (crosstab * self._inverse_weight_sums)
        if len(weight_sums) <= _MAX_PIVOTED_LEVELS:
            return PivotedSchurSolver(schur_complement if self._is_dense else schur_complement.toarray(), weight_sums)
        is_free = np.ones(len(self.level_weight_sums), dtype=bool)
        for factor in self._other_factors:
            factor_levels = np.flatnonzero(self.factor_by_level == factor)
            components = self._find_connected_components(self._largest_factor, factor)[factor_levels]
            # Fix the first level of each connected component at zero, as its reference level.
            is_free[factor_levels[np.unique(components, return_index=True)[1]]] = False
        return IterativeSchurSolver(
            schur_complement,
            self.factor_by_level[~self._is_in_largest_factor],
            is_free[~self._is_in_largest_factor],
            len(self.levels),
        )

    def _find_connected_components(self, first_factor: int, second_factor: int) -> IntArray:
        """Label each level with its component in the graph where rows of positive weight link the two factors."""
        if (pair := (min(first_factor, second_factor), max(first_factor, second_factor))) not in self._component_cache:
            self._component_cache[pair] = label_connected_components(
                len(self.level_weight_sums), *self.levels[:, pair][self._weight > 0].T
            )
        return self._component_cache[pair]

    @cached_property
    def _component_cache(self) -> dict[tuple[int, int], IntArray]:
        return {}

    def draw_null_effects(self) -> FloatArray | None:
        """Draw random level effects that sum to zero in every row of positive weight.

        A combination of levels whose null effects do not sum to zero is not estimable from the rows. Return None if
        there is no such combination, because the null effects are constant within each factor.
        """
        if len(self.level_counts) < 3 and self.rank > len(self.level_weight_sums) - len(self.level_counts):
            return None
        null_effects = self._project_on_null_space(
            np.random.default_rng(0).standard_normal(len(self.level_weight_sums))
        )
        return (
            null_effects
            if any(
                np.ptp(factor_effects) > NULL_EFFECT_TOLERANCE
                for factor_effects in np.split(null_effects, np.cumsum(self.level_counts)[:-1])
            )
            else None
        )

    def _project_on_null_space(self, effects: FloatArray) -> FloatArray:
        """Return `effects` minus those fitted to their row sums. The result sums to zero in every weighted row."""
        rows = Rows(np.empty((len(self.levels), 0)), effects[self.levels].sum(axis=1), self._weight, False)
        return effects - self.demean_rows(rows, np.zeros(1), np.ones(1))[1][:, 0]

    def find_null_effects(self, new_levels: IntArray) -> Any:
        """Return a sparse matrix, levels × directions, of effects that sum to zero in every row of positive weight.

        The directions span all the sums that such effects can have in rows with `new_levels`.
        """
        from scipy import sparse

        level_count = len(self.level_weight_sums)
        # Within a connected component, a constant can be added to one factor and subtracted from the other.
        if len(self.level_counts) == 2:
            signs = np.where(self.factor_by_level == 0, 1.0, -1.0)
            return sparse.csr_array(
                (signs, (np.arange(level_count), self._find_connected_components(0, 1))), (level_count, level_count)
            )
        directions: list[Any] = [sparse.diags_array((self.level_weight_sums == 0).astype(np.float64))]
        rng, orthonormal_sums = np.random.default_rng(0), np.empty((0, len(new_levels)))
        while self._other_factors:  # a random direction adds nothing only once the span is complete
            effects = self._project_on_null_space(rng.standard_normal(level_count) * (self.level_weight_sums > 0))
            sums = effects[new_levels].sum(axis=1)
            for _ in range(2):  # the second pass removes the rounding error of the first
                sums -= (orthonormal_sums @ sums) @ orthonormal_sums
            if np.abs(sums).max(initial=0) <= NULL_EFFECT_TOLERANCE:
                break
            orthonormal_sums = np.vstack([orthonormal_sums, sums / np.linalg.norm(sums)])
            directions.append(sparse.csr_array(effects[:, None]))
        return sparse.hstack(directions, "csr")

    @cached_property
    def rank(self) -> int:
        """The rank of the indicator matrix.

        It can be overestimated only with three or more factors, two of which have thousands of levels.
        """
        rank, counted_factors = int(np.count_nonzero(self._inverse_weight_sums)), [self._largest_factor]
        if self._other_factors and isinstance(self._schur_solver, PivotedSchurSolver):
            return rank + self._schur_solver.rank
        for factor in sorted(self._other_factors, key=lambda factor: -self.level_counts[factor]):
            is_in_factor = self.factor_by_level == factor
            rank += self.level_counts[factor] - max(
                len(np.unique(self._find_connected_components(counted_factor, factor)[is_in_factor]))
                for counted_factor in counted_factors
            )
            counted_factors.append(factor)
        return rank

    def _solve_effects(self, level_sums: FloatArray, rounding_floor: FloatArray) -> FloatArray:
        """Solve the normal equations for the effects, given weighted sums by level. Both are levels × columns.

        `rounding_floor` is each column's sum of squared rounding errors, at which an iterative solver may stop.
        """
        effects = level_sums * invert_nonzero(self.level_weight_sums)[:, None]
        if self._other_factors:
            start = sum(self.level_counts[: self._largest_factor])
            largest_slice = slice(start, start + self.level_counts[self._largest_factor])
            other_effects = self._schur_solver.solve_effects(
                level_sums[~self._is_in_largest_factor] - self._largest_factor_crosstab.T @ effects[largest_slice],
                rounding_floor,
            )
            effects[~self._is_in_largest_factor] = other_effects
            effects[largest_slice] -= (self._largest_factor_crosstab @ other_effects) * self._inverse_weight_sums
        return effects

    def demean_rows(self, rows: Rows, mean: FloatArray, sd: FloatArray) -> tuple[Rows, FloatArray]:
        """Return the residuals of `[X y]` on the indicators, and the fitted effects (levels × columns).

        A predictor whose residuals are only rounding error is set to zero. `mean` and `sd`, which cover the columns of
        `[X y]`, may be approximate.
        """
        x, y, weight = np.empty(rows.x.shape), rows.y - mean[-1], as_read_only(self._weight)
        chunk_slices = split_into_chunks(len(y), max(_MIN_CHUNK_ROWS, 4 * len(self.level_weight_sums)))
        sums_shape = (len(self.level_weight_sums), rows.width)

        def sweep_chunk(chunk: slice, step: FloatArray | None, is_last_sweep: bool) -> FloatArray:
            if step is None:
                np.subtract(rows.x[chunk], mean[:-1], out=x[chunk])
            sums = np.zeros((0, 0) if is_last_sweep else sums_shape)
            _subtract_effects_and_sum(
                x[chunk], y[chunk], weight[chunk], self.levels[chunk], np.empty((0, 0)) if step is None else step, sums
            )
            return sums

        def sweep_all_chunks(step: FloatArray | None, is_last_sweep: bool = False) -> FloatArray:
            total, *remaining_sums = map_in_parallel(
                lambda chunk: sweep_chunk(chunk, step, is_last_sweep), chunk_slices
            )
            for sums in remaining_sums:
                total += sums
            return total

        # The second solve removes the first one's rounding error, so that fully absorbed columns can be detected.
        rounding_floor = np.square(EPSILON * sd) * weight.sum()
        effects = self._solve_effects(sweep_all_chunks(None), rounding_floor)
        step = self._solve_effects(sweep_all_chunks(effects), rounding_floor)
        sweep_all_chunks(step, is_last_sweep=True)
        effects += step
        rounding_error = ROUNDING_TOLERANCE * np.hypot(mean, sd)[:-1]
        # The first 100 rows rule out most columns without a full pass.
        for j in np.flatnonzero(np.abs(x[:100]).max(axis=0, initial=0) <= 100 * rounding_error):
            if weight @ np.square(x[:, j]) <= rounding_error[j] ** 2 * weight.sum():
                x[weight > 0, j] = 0.0
        effects[: self.level_counts[0]] += mean
        return replace(rows, x=x, y=y), effects

    @property
    def has_exact_leverage(self) -> bool:
        return self._is_dense or not self._other_factors

    @cached_property
    def leverage(self) -> FloatArray:
        """Each row's leverage on the indicators alone.

        Unless `has_exact_leverage`, the leverage due to the smaller factors is spread evenly over all rows.
        """
        largest_indices = self._compute_level_indices(self._largest_factor)
        largest_leverage = self._inverse_weight_sums[largest_indices, 0] * self._weight
        if not (self._other_factors and self._is_dense):
            residual_df = len(largest_indices) - (used_level_count := np.count_nonzero(self._inverse_weight_sums))
            return largest_leverage + (1 - largest_leverage) * (self.rank - used_level_count) / max(residual_df, 1)
        level_proportions = self._largest_factor_crosstab * self._inverse_weight_sums
        other_indices = list(map(self._compute_level_indices, self._other_factors))
        inverse = self._schur_solver.solve_effects(
            np.eye(level_proportions.shape[1]), np.zeros(level_proportions.shape[1])
        )
        proportions_by_inverse = level_proportions @ inverse
        cross_terms = np.einsum("gl,gl->g", proportions_by_inverse, level_proportions)[largest_indices] - 2 * sum(
            proportions_by_inverse[largest_indices, indices] for indices in other_indices
        )
        return largest_leverage + self._weight * (
            cross_terms + sum(inverse[pair] for pair in itertools.product(other_indices, repeat=2))
        )

    def find_singletons(self, is_repeated: BoolArray) -> BoolArray:
        """Return a mask of the rows that are alone in a level, or become so as such rows are removed.

        A row marked in `is_repeated` stands for several observations, so it is never a singleton.
        """
        is_singleton, multiplicity = np.zeros(len(self.levels), dtype=bool), np.where(is_repeated, 2.0, 1.0)
        remaining_counts = self._sum_by_level(multiplicity)
        if not len(singleton_levels := np.flatnonzero(remaining_counts == 1)):
            return is_singleton
        # Once a level has one row left, the sum of its row indices is the index of that row.
        row_index_sums = self._sum_by_level(np.arange(float(len(is_singleton))) * multiplicity)
        while len(singleton_levels):
            rows = np.unique(row_index_sums[singleton_levels].astype(np.int64))
            is_singleton[rows], removed_levels = True, self.levels[rows]
            np.subtract.at(remaining_counts, removed_levels, 1)
            np.subtract.at(row_index_sums, removed_levels, rows[:, None])
            singleton_levels = removed_levels[remaining_counts[removed_levels] == 1]
        return is_singleton


@strict_kernel
def _subtract_effects_and_sum(
    x: FloatArray, y: FloatArray, weight: FloatArray, levels: IntArray, effects: FloatArray, sums: FloatArray
) -> None:
    """Subtract `effects` from `x` and `y` in place, then add the weighted residuals to `sums` by level.

    Both `effects` and `sums` are levels × (columns + 1). An empty array skips the corresponding step.
    """
    column_count = x.shape[1]
    for i in range(len(y)):
        row = x[i]
        for factor in range(levels.shape[1] if len(effects) else 0):
            level_values = effects[levels[i, factor]]
            for j in range(column_count):
                row[j] -= level_values[j]
            y[i] -= level_values[column_count]
        for factor in range(levels.shape[1] if len(sums) else 0):
            level_values, row_weight = sums[levels[i, factor]], weight[i]
            for j in range(column_count):
                level_values[j] += row_weight * row[j]
            level_values[column_count] += row_weight * y[i]
