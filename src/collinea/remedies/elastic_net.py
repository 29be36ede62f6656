"""The lasso and the elastic net."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from collinea.core.arrays import FloatArray, IntArray, invert_nonzero
from collinea.core.moment_batch import MomentBatch
from collinea.core.penalty import Penalty
from collinea.core.rowspace import RowSpace
from collinea.errors import InputError, require_count, require_number
from collinea.remedies.base import FitResult, Trait
from collinea.remedies.bounds import BoundedFitResult
from collinea.remedies.least_squares import solve_least_squares
from collinea.remedies.parameter import GRID_SIZE, Hyperparameter, build_geometric_grid
from collinea.remedies.penalised import PartialledProblem, PenalisedRemedy
from collinea.remedies.refitting import refit_selected_columns
from collinea.remedies.ridge import build_ridge_grid, solve_ridge_path
from collinea.solvers.active_set import solve_paths
from collinea.solvers.in_cache_path import MAX_IN_CACHE_ELEMENTS, solve_in_cache_paths
from collinea.solvers.wide_path import MAX_UNSCREENED_COLUMNS, solve_wide_path
from collinea.text import format_compact_number, format_count, format_list

_MIN_PENALTY_RATIO, _WIDE_MIN_PENALTY_RATIO = 1e-3, 1e-2
"""Smallest grid penalty as a fraction of the largest: scikit-learn's default, and glmnet's for wide data."""


@dataclass(frozen=True, repr=False)
class SparseRemedy(PenalisedRemedy):
    """Base class of the lasso and the elastic net. Subclasses define how `lam` divides between L1 and L2."""

    # Each subclass declares these fields itself, to control their position in its signature.
    if TYPE_CHECKING:

        @property
        def max_terms(self) -> int | None: ...

        @property
        def refit(self) -> bool: ...

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_terms is not None:
            self._set_fields(max_terms=require_count("max_terms", self.max_terms))
        if self.refit not in (True, False):
            raise InputError(f"refit must be True or False, not {self.refit!r}.")

    @property
    def label(self) -> str:
        return f"refitted {super().label}" if self.refit else super().label

    @property
    def parameter(self) -> Hyperparameter:
        return Hyperparameter("lam", self.lam, is_extendable=not (self.max_terms or self.refit))

    @property
    def _l1_ratio(self) -> float:
        return 1.0

    def _compute_ridge_multiplier(self, moment_batch: MomentBatch) -> FloatArray:
        """Return the ridge term per unit of `lam`, training sets × 1."""
        return np.zeros((len(moment_batch), 1))

    def _compute_max_penalty(self, moment_batch: MomentBatch) -> FloatArray:
        """Return, for each training set, the smallest penalty at which the fit is the null solution."""
        bounds = self.build_bounds(moment_batch.layout)
        gradients = bounds.compute_projected_gradient(moment_batch) if bounds else np.abs(moment_batch.null_gradient)
        return 2 * gradients.max(axis=1) / self._l1_ratio

    def _build_penalty_grid(self, moment_batch: MomentBatch) -> FloatArray:
        if not self._l1_ratio:
            return build_ridge_grid(moment_batch) * invert_nonzero(self._compute_ridge_multiplier(moment_batch))
        max_penalty = self._compute_max_penalty(moment_batch)
        grid_end = max_penalty * (_WIDE_MIN_PENALTY_RATIO if moment_batch.is_wide else _MIN_PENALTY_RATIO)
        if self.max_terms:
            min_penalty = self._find_min_penalty(moment_batch)
            grid_end = np.where(min_penalty > 1e-5 * max_penalty, min_penalty, grid_end)
        # Refitting more terms than a third of the rows would mostly fit noise.
        elif self.refit and moment_batch.is_wide:
            limited_remedy = replace(self, max_terms=max(1, moment_batch.moments.max_factor_rows // 3))  # type: ignore[call-arg]
            grid_end = np.maximum(grid_end, limited_remedy._find_min_penalty(moment_batch, rounds=1))
        return build_geometric_grid(max_penalty, grid_end, GRID_SIZE)

    def _solve_penalised_path(self, moment_batch: MomentBatch, grid: FloatArray) -> FloatArray:
        path = self._solve_without_refit(moment_batch, grid)
        if not self.refit:
            return path
        is_selected = np.nan_to_num(path[..., : len(moment_batch.layout.columns)]) != 0
        if bounds := self.build_bounds(moment_batch.layout):
            return np.stack(
                [
                    bounds.solve_least_squares(moment_batch.exclude_columns(~(support | bounds.is_unpenalised)))
                    for support in is_selected.swapaxes(0, 1)
                ],
                1,
            )
        return refit_selected_columns(moment_batch, is_selected)

    def _solve_without_refit(self, moment_batch: MomentBatch, grid: FloatArray) -> FloatArray:
        """Return the penalised path, using `_find_min_penalty` wherever `max_terms` would be exceeded."""
        if not self._l1_ratio and not self.is_bounded:
            return solve_ridge_path(moment_batch, grid * self._compute_ridge_multiplier(moment_batch))
        if not self.max_terms:
            return self._solve_without_term_limit(moment_batch, grid)
        min_penalty = self._find_min_penalty(moment_batch)[:, None]
        path = self._solve_without_term_limit(moment_batch, np.hstack([np.maximum(grid, min_penalty), min_penalty]))
        return np.where(self._count_terms(moment_batch, path)[:, :, None] > self.max_terms, path[:, -1:], path)[:, :-1]

    def _solve_without_term_limit(self, moment_batch: MomentBatch, grid: FloatArray) -> FloatArray:
        """Return the penalised path, with least squares wherever the penalty is zero."""
        if grid.all() or self.is_bounded:
            return self._dispatch_solver(moment_batch, grid)
        path = self._dispatch_solver(
            moment_batch, np.where(grid > 0, grid, 2 * self._compute_max_penalty(moment_batch)[:, None] + 1)
        )
        return np.where(grid[:, :, None] > 0, path, solve_least_squares(moment_batch)[:, None])

    def _dispatch_solver(self, moment_batch: MomentBatch, grid: FloatArray, max_terms: int | None = None) -> FloatArray:
        """Solve along `grid` with the solver for this problem. Settings past `max_terms` terms are marked with NaN."""
        thresholds, ridges = grid * self._l1_ratio / 2, grid * self._compute_ridge_multiplier(moment_batch)
        max_terms = max_terms or moment_batch.inverse_scale.shape[1]
        if bounds := self.build_bounds(moment_batch.layout):
            return bounds.solve_path(moment_batch, thresholds, ridges, max_terms)
        if moment_batch.likelihood:
            penalty = Penalty(
                column_scale=moment_batch.inverse_scale,
                l1_penalties=thresholds,
                l2_penalties=ridges,
                max_terms=max_terms,
            )
            return moment_batch.likelihood.fit_path(moment_batch, penalty)
        if moment_batch.is_wide and moment_batch.target_covariance.shape[1] > MAX_UNSCREENED_COLUMNS:
            path = _solve_wide_paths(moment_batch, thresholds, ridges, max_terms)
        else:
            path = solve_paths(
                moment_batch.gram,
                moment_batch.target_covariance,
                thresholds,
                ridges,
                np.zeros(moment_batch.target_covariance.shape),
                max_terms,
            )
        path *= moment_batch.inverse_scale[:, None]
        return path

    def _find_min_penalty(self, moment_batch: MomentBatch, rounds: int = 3) -> FloatArray:
        """Return, per training set, the smallest penalty that leaves at most `max_terms` terms, or 0 if all do.

        Terms can leave as well as enter, so the search continues until the path is well past the limit. Each of the
        `rounds` refines the bracket from the previous one.
        """
        max_terms, training_set_indices = self.max_terms or 0, np.arange(len(moment_batch))
        if (limits := self.build_bound_array(moment_batch.layout)) is not None and self.max_terms:
            forced_nonzero_count = np.count_nonzero(
                np.clip(0.0, *limits)[~self.get_unpenalised_mask(moment_batch.layout)]
            )
            if forced_nonzero_count > max_terms:
                raise InputError(
                    f"The bounds keep {forced_nonzero_count:,} coefficients from zero, which is more than max_terms."
                )
        high = self._compute_max_penalty(moment_batch)
        low, is_limited = 1e-6 * high, (high > 0) & (moment_batch.active_column_count > max_terms)
        for grid_size in (200, 40, 40)[:rounds]:
            grid = build_geometric_grid(high, low, grid_size)
            path = self._dispatch_solver(moment_batch, grid, max_terms + 5 + max_terms // 4)
            is_within_limit = (self._count_terms(moment_batch, path) <= max_terms) & ~np.isnan(path[:, :, 0])
            last_index = np.minimum(grid_size - 1 - is_within_limit[:, ::-1].argmax(axis=1), grid_size - 2)
            high, low = grid[training_set_indices, last_index], grid[training_set_indices, last_index + 1]
        return high * is_limited

    def build_fit_result(self, moment_batch: MomentBatch, grid: FloatArray) -> FitResult:
        return (_BoundedSparseFitResult if self.is_bounded else _SparseFitResult)(self, moment_batch, grid)

    def _count_terms(self, moment_batch: MomentBatch, path: FloatArray) -> IntArray:
        """Return the number of nonzero penalised coefficients, training sets × settings."""
        penalised = (moment_batch.inverse_scale != 0) & ~self.get_unpenalised_mask(moment_batch.layout)
        return np.count_nonzero((path[..., : len(moment_batch.layout.columns)] != 0) & penalised[:, None], axis=2)


def _solve_wide_paths(
    moment_batch: MomentBatch, thresholds: FloatArray, ridges: FloatArray, max_terms: int
) -> FloatArray:
    """Return the standardised paths for wide data, using the in-cache solver where the factor is small enough."""
    problem = (
        moment_batch.moments.factor,
        moment_batch.factor_scaling,
        np.sqrt(moment_batch.weight_sum),
        thresholds,
        ridges,
    )
    if moment_batch.moments.factor[0].size <= MAX_IN_CACHE_ELEMENTS:
        paths, is_solved = solve_in_cache_paths(*problem, max_terms)
        for m in np.flatnonzero(~is_solved):
            paths[m] = solve_wide_path(*(array[m] for array in problem), max_terms)  # type: ignore[call-arg]
        return paths
    path_list = [solve_wide_path(*arguments, max_terms) for arguments in zip(*problem)]
    return path_list[0][None] if len(path_list) == 1 else np.stack(path_list)


@dataclass(frozen=True, repr=False)
class Lasso(SparseRemedy):
    """Minimises `mean deviance + lam·‖b‖₁`. Columns in `keep` are unpenalised, and do not count toward `max_terms`.

    With `refit`, the penalty only selects, and the selected columns are fitted without it.

    Args:
        lam: The penalty: a number, several to tune on, or None to tune on a grid made from the data.
        keep: Columns or factors that are not penalised.
        max_terms: The most coefficients that may be other than zero, beside those in `keep`.
        refit: Fits the selected columns without the penalty.
        lower, upper: Bounds on the coefficients, in your units: one number for all, or a dict by column.

    Example:
        >>> import collinea as cl
        >>> model = cl.fit(cl.datasets.diabetes(), "target", cl.Lasso(max_terms=3))
        >>> model.selected
        ('bmi', 'bp', 's5')
    """

    name = "lasso"
    title = "lasso"
    traits = Trait.SELECTS_COLUMNS

    keep: Sequence[str] = ()
    max_terms: int | None = None
    refit: bool = False

    def build_fit_result(self, moment_batch: MomentBatch, grid: FloatArray) -> FitResult:
        return (_BoundedSparseFitResult if self.is_bounded else _LassoFitResult)(self, moment_batch, grid)


@dataclass(frozen=True, repr=False)
class ElasticNet(SparseRemedy):
    """Minimises `mean deviance + lam·(mix·‖b‖₁ + (1 − mix)·‖b‖² / unit)`.

    `unit` defaults to the target's standard deviation, which makes the fit independent of the target's units.
    For a binomial or Poisson target it is 1.

    Args:
        lam: The penalty: a number, several to tune on, or None to tune on a grid made from the data.
        mix: The lasso's share of the penalty, from 0 to 1.
        unit: Divides the ridge term. 1 gives the textbook formula.
        keep: Columns or factors that are not penalised.
        max_terms: The most coefficients that may be other than zero, beside those in `keep`.
        refit: Fits the selected columns without the penalty.
        lower, upper: Bounds on the coefficients, in your units: one number for all, or a dict by column.

    Example:
        >>> import collinea as cl
        >>> model = cl.fit(cl.datasets.diabetes(), "target", cl.ElasticNet(30, mix=0.9))
        >>> model.selected
        ('bmi', 'bp', 's3', 's5')
    """

    name = "enet"
    title = "elastic net"

    mix: float = 0.5
    unit: float | None = None
    keep: Sequence[str] = ()
    max_terms: int | None = None
    refit: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set_fields(mix=require_number("mix", self.mix, 0, 1))
        if self.unit is not None:
            self._set_fields(unit=require_number("unit", self.unit, 0, strict=True))
        if (self.max_terms or self.refit) and not self.mix:
            raise InputError("With mix=0 no coefficient is ever zero, so max_terms and refit have no use. Raise mix.")

    @property
    def traits(self) -> Trait:
        if self.refit:
            return Trait.SELECTS_COLUMNS
        return Trait.HAS_GROUPING_EFFECT | Trait.SELECTS_COLUMNS if self.mix else Trait.HAS_GROUPING_EFFECT

    @property
    def _l1_ratio(self) -> float:
        return self.mix

    def _compute_ridge_multiplier(self, moment_batch: MomentBatch) -> FloatArray:
        unit = (
            np.full(len(moment_batch), self.unit)
            if self.unit
            else np.where(moment_batch.target_scale > 0, moment_batch.target_scale, 1.0)
        )
        return (1 - self.mix) / unit[:, None]


class _SparseFitResult(FitResult):
    remedy: SparseRemedy

    @cached_property
    def _partialled_problem(self) -> PartialledProblem:
        return PartialledProblem.from_moment_batch(self.moment_batch, self.remedy)

    @property
    def penalties(self) -> tuple[FloatArray, FloatArray]:
        grid = self.grid * (not self.remedy.refit)
        return (grid * self.remedy._compute_ridge_multiplier(self.moment_batch))[0], grid[0] * self.remedy._l1_ratio

    @property
    def degrees_of_freedom(self) -> FloatArray:
        partialled, degrees_of_freedom = self._partialled_problem, []
        for ridge, slopes in zip(self.penalties[0], self.reduced_slopes):
            is_active = (slopes != 0) & ~partialled.is_partialled
            if ridge == 0 or not is_active.any():
                degrees_of_freedom.append(float(is_active.sum()))
                continue
            if self.moment_batch.likelihood:
                degrees_of_freedom.append(np.nan)
                continue
            z = (
                partialled.residual_batch.moments.factor[0][:, :-1][:, is_active]
                * partialled.residual_batch.factor_scaling[0, is_active]
            )
            eigenvalues = np.linalg.eigvalsh(z.T @ z if z.shape[0] > z.shape[1] else z @ z.T)
            degrees_of_freedom.append(float(np.sum(eigenvalues / (eigenvalues + ridge))))
        return np.array(degrees_of_freedom) + partialled.rank

    @cached_property
    def setting(self) -> float:
        remedy, requested = self.remedy, float(self.grid[0, 0])
        if not remedy.max_terms:
            return requested
        residual_batch = self._partialled_problem.residual_batch
        min_penalty = float(remedy._find_min_penalty(residual_batch)[0])
        if requested >= min_penalty:
            path = remedy._solve_without_term_limit(residual_batch, self.grid[:, :1])
            if remedy._count_terms(residual_batch, path).item() <= remedy.max_terms:
                return requested
        return min_penalty

    def _build_notes(self) -> list[str]:
        remedy, moment_batch, notes = self.remedy, self.moment_batch, []
        limit = format_count(remedy.max_terms or 0, "term")
        if self.setting != self.grid[0, 0]:
            notes.append(f"The penalty was changed to {format_compact_number(self.setting)}, to keep to {limit}.")
        if (
            remedy.max_terms
            and not self.reduced_slopes[0].any()
            and remedy._find_min_penalty(moment_batch) > 0.999 * remedy._compute_max_penalty(moment_batch)
        ):
            notes.append(
                f"More than {limit} would enter at once, since the strongest columns are copies of each other."
            )
        return notes


class _BoundedSparseFitResult(BoundedFitResult, _SparseFitResult):
    def _build_notes(self) -> list[str]:
        return _SparseFitResult._build_notes(self) + BoundedFitResult._build_notes(self)


class _LassoFitResult(_SparseFitResult):
    def _build_notes(self) -> list[str]:
        moment_batch, coefficients, notes = self.moment_batch, self.reduced_slopes[0], super()._build_notes()
        if self.remedy.refit:
            return notes
        gradient = np.abs(moment_batch.compute_gradient(self.reduced_solutions[:1])[0])
        # The solution is unique if the columns whose gradients are as large as the active ones' are independent.
        active_gradient = gradient[coefficients != 0].max(initial=0.0)
        is_equicorrelated = (coefficients != 0) | ((gradient >= (1 - 1e-9) * active_gradient) & (active_gradient > 0))
        if is_equicorrelated.sum() > np.count_nonzero(coefficients):
            non_unique_columns = np.flatnonzero(
                is_equicorrelated
                & ~RowSpace.from_moment_batch(moment_batch.exclude_columns(~is_equicorrelated)).compute_estimable_mask()
            )
            if len(non_unique_columns):
                notes.append(
                    f"The split among {format_list(moment_batch.layout.get_names(non_unique_columns))} is not unique: "
                    "others fit exactly as well. The elastic net shares it out evenly."
                )
        return notes

    @property
    def knots(self) -> FloatArray | None:
        # With a likelihood the path is not piecewise linear, so the knots have no closed form.
        if self.moment_batch.likelihood:
            return None
        moment_batch, lasso = self._partialled_problem.residual_batch, self.remedy
        z = moment_batch.moments.factor[0][:, :-1] * moment_batch.factor_scaling[0]
        y = moment_batch.moments.factor[0][:, -1] / np.sqrt(moment_batch.weight_sum)
        knots = [float(lasso._compute_max_penalty(moment_batch)[0])]
        min_penalty = max(1e-7 * knots[0], lasso._find_min_penalty(moment_batch)[0] if lasso.max_terms else 0.0)
        while knots[-1] > min_penalty:
            next_penalty = knots[-1] * (1 - 1e-7)
            signs = np.sign(lasso._dispatch_solver(moment_batch, np.array([[next_penalty]]))[0, 0])
            # Between knots, coefficients and gradients are linear in the penalty.
            q, r = np.linalg.qr(z[:, signs != 0])
            whitened_signs = np.linalg.solve(r.T, signs[signs != 0] / 2)
            unpenalised_slopes, shrinkage_rates = np.linalg.solve(r, np.column_stack([q.T @ y, whitened_signs])).T
            unpenalised_gradient, gradient_rate = np.stack([y - q @ (q.T @ y), q @ whitened_signs]) @ z[:, signs == 0]
            candidate_knots = np.concatenate(
                [
                    unpenalised_slopes * invert_nonzero(shrinkage_rates),
                    *(
                        unpenalised_gradient * invert_nonzero(signed_half - gradient_rate)
                        for signed_half in (0.5, -0.5)
                    ),
                ]
            )
            knots.append(float(candidate_knots[candidate_knots < next_penalty].max(initial=0.0)))
        return np.array(knots[:-1])
