"""Bounds on coefficients, for least squares, ridge, the lasso and the elastic net."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from collinea.core.arrays import BoolArray, FloatArray, invert_nonzero
from collinea.core.layout import Layout
from collinea.core.moment_batch import MomentBatch
from collinea.core.penalty import Penalty
from collinea.errors import InputError
from collinea.remedies.base import FitResult, Remedy
from collinea.solvers.active_set import KKT_TOLERANCE, solve_paths
from collinea.solvers.bound_constraints import compute_kkt_violations, round_to_bounds
from collinea.solvers.wide_path import MAX_UNSCREENED_COLUMNS, solve_wide_path
from collinea.solvers.working_set import WorkingSet
from collinea.text import format_list

Bound = float | Mapping[str, float] | None
"""One bound for all columns, or bounds by column or factor name, in the user's units."""
_MAX_DENSE_COLUMNS = 2000
"""Column limit for a likelihood with no L1 penalty, where most columns are active and a Newton step is cubic."""


class _HashableBoundDict(dict[str, float]):
    """A hashable dict of bounds. Remedies are used as keys, so it must not be mutated."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))


@dataclass(frozen=True, repr=False)
class BoundableRemedy(Remedy):
    """A remedy that accepts `lower` and `upper` bounds on its coefficients."""

    lower: Bound = field(default=None, kw_only=True)
    upper: Bound = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        self._set_fields(
            lower=_validate_bound("lower", self.lower, -math.inf), upper=_validate_bound("upper", self.upper, math.inf)
        )

    @property
    def is_bounded(self) -> bool:
        return self.lower is not None or self.upper is not None

    @property
    def label(self) -> str:
        return f"bounded {super().label}" if self.is_bounded else super().label

    def build_bounds(self, layout: Layout) -> Bounds | None:
        """Return the solver for this remedy's bounds, or None if it has none."""
        if (limits := self.build_bound_array(layout)) is None:
            return None
        # Partialling out an unpenalised column fixes its duplicates at zero, so their bounds must allow zero.
        stays_in_problem = np.isfinite(limits).any(axis=0) | excludes_zero(limits).any()
        return Bounds(limits, self.get_unpenalised_mask(layout) & stays_in_problem)

    def build_bound_array(self, layout: Layout) -> FloatArray | None:
        if not self.is_bounded:
            return None
        limits = np.array([[-np.inf], [np.inf]]).repeat(len(layout.columns), axis=1)
        for row, bound in zip(limits, (self.lower, self.upper)):
            # A bound on a single level overrides the bound on its factor, so it is applied last.
            named_bounds = (
                sorted(bound.items(), key=lambda item: item[0] in layout.index_by_name)
                if isinstance(bound, dict)
                else ()
            )
            row[:] = bound if isinstance(bound, float) else row
            for name, value in named_bounds:
                row[layout.build_mask([name])] = value
        if inverted_columns := layout.get_names(np.flatnonzero(limits[0] > limits[1])):
            raise InputError(f"The lower bound is above the upper one for {format_list(inverted_columns)}.")
        return limits


def excludes_zero(limits: FloatArray) -> BoolArray:
    """Return the columns whose `limits`, 2 × columns, do not allow a coefficient of zero."""
    return np.clip(0.0, *limits) != 0


def find_constant_columns(moment_batch: MomentBatch) -> BoolArray:
    """Return a mask, training sets × columns, of the columns that the intercept or the fixed effects absorb."""
    return (moment_batch.sd[:, :-1] == 0) & (moment_batch.inverse_scale == 0)


def require_slopes_for_bounds(limits: FloatArray, layout: Layout, constant_columns: Sequence[str]) -> None:
    """Raise if the `limits` of a column that gets no slope exclude zero."""
    if names := layout.get_names(np.flatnonzero(excludes_zero(limits) & layout.build_mask(constant_columns))):
        reason = f"absorbed whole by {format_list(layout.absorbed)}" if layout.absorbed else "constant"
        lower, upper = limits[:, layout.index_by_name[names[0]]]
        raise InputError(
            f"The bounds exclude zero for {format_list(names)} (lower={lower:g}, upper={upper:g} for {names[0]}), "
            f"but a column that is {reason} gets no slope. Remove the bound or the column."
        )


def _validate_bound(side: str, bound: Any, unbounded_value: float) -> Bound:
    """Return `bound` as a float or a hashable dict, or None if it is empty or equals `unbounded_value` (±inf)."""

    def validate_number(value: Any) -> float:
        if value is None:
            return unbounded_value
        if isinstance(value, bool) or not isinstance(value, Real) or math.isnan(value) or value == -unbounded_value:
            raise InputError(f"{side} must be a number, or a dict of numbers by column, not {value!r}.")
        return float(value)

    if isinstance(bound, Mapping):
        return _HashableBoundDict({str(name): validate_number(value) for name, value in bound.items()}) or None
    return None if validate_number(bound) == unbounded_value else validate_number(bound)


@dataclass(frozen=True)
class Bounds:
    """Coefficient bounds, with the methods that solve penalised problems subject to them."""

    limits: FloatArray
    """Lower and upper, 2 × columns, in the user's units."""
    is_unpenalised: BoolArray
    """Unpenalised columns that stay in the bounded problem instead of being partialled out."""

    def standardise_limits(self, moment_batch: MomentBatch) -> FloatArray:
        """Return the standardised bounds for `solve_paths`, training sets × 3 × columns.

        Excluded columns get [0, 0].
        """
        is_in_use, scale = moment_batch.inverse_scale[:, None] != 0, invert_nonzero(moment_batch.inverse_scale)[:, None]
        limits = np.where(is_in_use, self.limits * np.where(is_in_use, scale, 1.0), 0.0)
        return np.concatenate([limits, np.tile(~self.is_unpenalised, (len(moment_batch), 1, 1))], axis=1)

    def solve_path(
        self, moment_batch: MomentBatch, thresholds: FloatArray, ridges: FloatArray, max_terms: int | None = None
    ) -> FloatArray:
        """Return the bounded path, as `Remedy.solve_path` does, for the penalties that `solve_paths` takes."""
        column_count, batch_bounds = len(self.is_unpenalised), self.standardise_limits(moment_batch)
        max_terms = (max_terms or column_count) + int(self.is_unpenalised.sum())
        if moment_batch.likelihood:
            path = moment_batch.likelihood.fit_path(
                moment_batch, self._build_penalty(moment_batch, batch_bounds, thresholds, ridges, max_terms)
            )
        elif moment_batch.is_wide and column_count > MAX_UNSCREENED_COLUMNS:
            path = np.empty((*thresholds.shape, column_count))
            for m, (rows, scaling) in enumerate(zip(moment_batch.moments.factor, moment_batch.factor_scaling)):
                working_set = WorkingSet(
                    rows, scaling, rows[:, -1] / math.sqrt(moment_batch.weight_sum[m]), batch_bounds[m]
                )
                path[m] = solve_wide_path(rows, scaling, 1.0, thresholds[m], ridges[m], max_terms, working_set)
            path *= moment_batch.inverse_scale[:, None]
        else:
            path = solve_paths(
                moment_batch.gram,
                moment_batch.target_covariance,
                thresholds,
                ridges,
                np.zeros(moment_batch.target_covariance.shape),
                max_terms,
                batch_bounds,
            )
            path *= moment_batch.inverse_scale[:, None]
        path[..., :column_count] = round_to_bounds(path[..., :column_count], self.limits)
        return self._bound_constant_columns(moment_batch, path) if excludes_zero(self.limits).any() else path

    def _bound_constant_columns(self, moment_batch: MomentBatch, path: FloatArray) -> FloatArray:
        """Give a column that is constant in a training set the allowed slope nearest zero. The intercept offsets it."""
        slopes = np.clip(0.0, *self.limits) * find_constant_columns(moment_batch)
        path[..., : slopes.shape[1]] += slopes[:, None]
        if moment_batch.likelihood:
            path[..., -1] -= (slopes * moment_batch.moments.mean[:, :-1]).sum(axis=1)[:, None]
        return path

    def _build_penalty(
        self,
        moment_batch: MomentBatch,
        batch_bounds: FloatArray,
        thresholds: FloatArray,
        ridges: FloatArray,
        max_terms: int,
    ) -> Penalty:
        """Build the likelihood penalty. Unpenalised columns become free parameters, checked for separation."""
        is_free = self.is_unpenalised | (not (thresholds.any() or ridges.any()))
        if moment_batch.is_wide and len(is_free) > _MAX_DENSE_COLUMNS and not thresholds.any():
            raise InputError(
                f"Outside the Gaussian family, bounds on over {_MAX_DENSE_COLUMNS:,} columns need a lasso or an "
                "elastic net."
            )
        free_directions = (np.flatnonzero(is_free)[:, None] == np.arange(len(is_free))) * moment_batch.inverse_scale[
            :, None
        ]
        bounds = np.concatenate([batch_bounds[:, :2, is_free], np.where(is_free, 0.0, batch_bounds[:, :2])], axis=2)
        scale = None if is_free.all() else moment_batch.inverse_scale * ~is_free
        return Penalty(
            free_directions,
            column_scale=scale,
            l1_penalties=thresholds,
            l2_penalties=ridges,
            max_terms=max_terms,
            bounds=bounds,
        )

    def solve_least_squares(self, moment_batch: MomentBatch) -> FloatArray:
        """Return the unpenalised bounded solution for each training set."""
        zero_penalty = np.zeros((len(moment_batch), 1))
        return self.solve_path(moment_batch.to_standardised(), zero_penalty, zero_penalty)[:, 0]

    def compute_projected_gradient(self, moment_batch: MomentBatch) -> FloatArray:
        """Return the magnitude of the projected gradient at the null solution, training sets × columns.

        In the null solution, each penalised coefficient has the allowed value nearest zero. Unpenalised columns get 0.
        """
        batch_bounds, gradients = self.standardise_limits(moment_batch), moment_batch.null_gradient
        if self.is_unpenalised.any() or excludes_zero(self.limits).any():
            null_bounds = Bounds(
                np.where(self.is_unpenalised, self.limits, np.clip(0.0, *self.limits)), self.is_unpenalised
            )
            ones = np.ones((len(moment_batch), 1))
            gradients = moment_batch.compute_gradient(
                np.nan_to_num(null_bounds.solve_path(moment_batch, ones, 0 * ones)[:, 0])
            )
        return (
            np.maximum(gradients * (batch_bounds[:, 1] > 0), -gradients * (batch_bounds[:, 0] < 0))
            * ~self.is_unpenalised
        )


class BoundedFitResult(FitResult):
    """The result of a bounded fit, which has no closed form for its degrees of freedom, smoother or knots."""

    @property
    def degrees_of_freedom(self) -> FloatArray:
        return np.full(self.grid.shape[1], np.nan)

    @cached_property
    def binding(self) -> dict[str, str]:
        moment_batch, slopes = self.moment_batch, self.reduced_slopes[0]
        limits = self.remedy.build_bound_array(moment_batch.layout)
        is_unpenalised = self.remedy.get_unpenalised_mask(moment_batch.layout)
        l2_penalties, l1_penalties = (penalty[0] * ~is_unpenalised for penalty in self.penalties)
        standardised = slopes * invert_nonzero(moment_batch.inverse_scale[0])
        gradients = moment_batch.compute_gradient(self.reduced_solutions[:1])[0] - l2_penalties * standardised
        is_binding = (
            compute_kkt_violations(gradients, standardised, l1_penalties / 2, None)
            > KKT_TOLERANCE * np.abs(moment_batch.null_gradient).max()
        )
        is_binding &= (moment_batch.inverse_scale[0] != 0) & ((slopes == limits[0]) | (slopes == limits[1]))
        is_lower = (slopes == limits[0]) & ((slopes != limits[1]) | (gradients < 0))
        return {moment_batch.layout.columns[j]: "lower" if is_lower[j] else "upper" for j in np.flatnonzero(is_binding)}

    def _build_notes(self) -> list[str]:
        columns_by_side = {
            side: [name for name, binding_side in self.binding.items() if binding_side == side]
            for side in ("lower", "upper")
        }
        sentences = [
            f"The {side} bound binds for {format_list(names)}." for side, names in columns_by_side.items() if names
        ]
        if not sentences:
            return ["No bound binds at this penalty." if self.remedy.parameter.name else "No bound binds."]
        return [f"{' '.join(sentences)} Those values are your assumption, and the other coefficients adjust to them."]
