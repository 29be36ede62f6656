"""The objective as a surface over the two most collinear coefficients."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from collinea.core.arrays import FloatArray, IntArray, invert_nonzero
from collinea.diagnosis.diagnosis import Diagnosis
from collinea.model.model import Model
from collinea.problem.base import FittedParameters, Problem
from collinea.remedies.base import FitResult
from collinea.studies.stability import Stability

_GRID_SIZE = 33
_MAX_PLOTTED_RESAMPLES, _MAX_PROFILED_COLUMNS = 300, 1000
_TIE_BREAKING_PENALTY, _CURVATURE_TOLERANCE = 1e-11, 1e-8
"""A ridge penalty that selects one of many minimisers; and the largest curvature that is due to that penalty alone."""
_LINE_DISTANCE_TOLERANCE, _DUPLICATE_FIT_TOLERANCE = 1e-6, 0.03
"""Fractions of the half-width of the view."""


class ResampledFit(NamedTuple):
    label: str
    model: Model
    stability: Stability


@dataclass(frozen=True)
class ObjectiveSurface:
    """One remedy's objective, with the other coefficients profiled out as far as the remedy allows."""

    label: str
    method: str
    minimum: FloatArray
    """The pair of standardised coefficients at the fit, and the objective there."""
    grid: FloatArray
    """Such triples over the view, with NaN outside any bounds. One row where the remedy allows only a line."""
    resample_points: FloatArray
    """Such triples for the bootstrap fits that lie on the grid."""
    curvatures: FloatArray
    """The curvatures of the objective's smooth part, along the flattest direction and across it."""
    flattest_direction: FloatArray
    is_unique: bool
    solution_line: FloatArray | None
    """The ends of a line along which the objective is constant, if there is one."""
    duplicate_label: str = ""
    """The label of an earlier surface that has nearly the same fit."""

    @property
    def is_one_dimensional(self) -> bool:
        return len(self.grid) == 1

    @property
    def resample_sds(self) -> FloatArray:
        """The standard deviations of the bootstrap fits, along the flattest direction and across it."""
        along, across = self.flattest_direction, self.flattest_direction[::-1] * [1, -1]
        return np.std(self.resample_points[:, :2] @ np.transpose([along, across]), axis=0)


@dataclass(frozen=True)
class Trough:
    columns: tuple[str, ...]
    correlation: float
    low: FloatArray
    high: FloatArray
    surfaces: tuple[ObjectiveSurface, ...]


def compute_trough(problem: Problem, diagnosis: Diagnosis, fits: Sequence[ResampledFit]) -> Trough | None:
    """Return the surface of each of `fits` over one shared view. None if no pair is collinear, or no fit has one."""
    fits = [fit for fit in fits if not (fit.stability.separated or fit.model.separation)]
    if not fits or (pair := _find_most_collinear_pair(diagnosis, fits)) is None:
        return None
    intervals = [np.quantile(fit.stability.coef_std[:, pair], [0.025, 0.975], axis=0) for fit in fits]
    points = np.vstack([*intervals, *(fit.model.coef_std[pair] for fit in fits)])
    view_centre, half_width = (points.max(axis=0) + points.min(axis=0)) / 2, 0.7 * np.ptp(points, axis=0).max()
    surfaces: list[ObjectiveSurface] = []
    for fit in fits if half_width > 0 else ():
        if surface := _compute_surface(problem, fit, pair, view_centre, half_width):
            comparable_surfaces = (
                s
                for s in surfaces
                if not s.duplicate_label
                and (s.is_unique, s.is_one_dimensional) == (surface.is_unique, surface.is_one_dimensional)
            )
            duplicate_label = next(
                (
                    s.label
                    for s in comparable_surfaces
                    if np.abs(s.minimum - surface.minimum)[:2].max() < _DUPLICATE_FIT_TOLERANCE * half_width
                ),
                "",
            )
            surfaces.append(replace(surface, duplicate_label=duplicate_label))
    correlation = float(diagnosis.correlation_matrix(np.array(pair))[0, 1])
    trough = Trough(
        diagnosis.layout.get_names(pair),
        correlation,
        view_centre - half_width,
        view_centre + half_width,
        tuple(surfaces),
    )
    return trough if surfaces else None


def _find_most_collinear_pair(diagnosis: Diagnosis, fits: Sequence[ResampledFit]) -> list[int] | None:
    """Return two column indices: from the leading dependency, or else the most variable near-duplicates."""
    index_by_name = diagnosis.layout.index_by_name
    if dependencies := diagnosis.ties or [d for group in diagnosis.groups for d in group.dependencies if d.multiples]:
        return [index_by_name[name] for name in dependencies[0].rank_columns()[:2]]
    if not diagnosis.near_duplicates:
        return None
    max_sds = np.fmax.reduce([fit.stability.sd for fit in fits])
    candidate_pairs = [
        sorted((index_by_name[name] for name in group), key=lambda j: -max_sds[j])[:2]
        for group in diagnosis.near_duplicates
    ]
    return max(candidate_pairs, key=lambda pair: max_sds[pair[1]])


class _Objective(NamedTuple):
    """The penalised objective as a function of steps from the fit, over the free columns, in the units of the fit."""

    design_factor: FloatArray
    residual: FloatArray
    coefficients: FloatArray
    l2_penalties: FloatArray
    l1_penalties: FloatArray
    value_at_fit: float

    def __call__(self, moves: FloatArray) -> FloatArray:
        def evaluate_objective(steps: Any) -> FloatArray:
            b = self.coefficients + steps
            return (
                np.square(self.residual - steps @ self.design_factor.T).sum(axis=-1)
                + b**2 @ self.l2_penalties
                + np.abs(b) @ self.l1_penalties
            )

        return self.value_at_fit + evaluate_objective(moves) - evaluate_objective(0 * self.coefficients)


def _compute_surface(
    problem: Problem, fitted: ResampledFit, pair: list[int], view_centre: FloatArray, half_width: float
) -> ObjectiveSurface | None:
    """Return the surface of one fit; None if the fit is not its minimum, as for a remedy with another objective."""
    label, model, stability = fitted
    assert model.remedy
    fit_result = problem.describe_fit(model.remedy, np.array([[float(model.setting or 0)]]))
    moment_batch, bounds = (
        problem.build_quadratic_approximation(FittedParameters(model.coef, model.intercept)),
        model.remedy.build_bound_array(fit_result.moment_batch.layout),
    )
    scale, factor = moment_batch.inverse_scale[0], moment_batch.moments.factor[0]
    z, fit = factor[:, :-1] * moment_batch.factor_scaling[0], model.coef * invert_nonzero(scale)
    l2_penalties, l1_penalties = (
        each[0] * ~fit_result.remedy.get_unpenalised_mask(moment_batch.layout) for each in fit_result.penalties
    )
    free_columns, directions = _find_feasible_directions(fit_result, model, pair, bounds, len(z))
    if not len(directions) or (
        fit_result.is_least_squares and len(free_columns) == 2 < len(fit) and not model.estimable[pair].all()
    ):
        return None
    value_at_fit = model.fit_statistics.train_score.deviance + l2_penalties @ fit**2 + l1_penalties @ np.abs(fit)
    residual = factor[:, -1] / np.sqrt(moment_batch.weight_sum) - z @ fit
    objective = _Objective(
        z[:, free_columns],
        residual,
        fit[free_columns],
        l2_penalties[free_columns],
        l1_penalties[free_columns],
        float(value_at_fit),
    )

    tie_break = _TIE_BREAKING_PENALTY * (not model.estimable[free_columns].all())
    if (profile := _profile_objective(objective, directions, (scale * model.sd)[pair], tie_break)) is None:
        return None
    (curvatures, axes, moves), fitted_pair = profile, model.coef_std[pair]
    is_one_dimensional = not curvatures[1]

    def append_objective_values(points: FloatArray) -> FloatArray:
        is_inside = (np.abs(np.clip(points, *pair_bounds) - points) <= 1e-9 * half_width).all(axis=-1)
        heights = np.where(is_inside, objective((points - fitted_pair) @ moves), np.nan)
        return np.concatenate([points, heights[..., None]], axis=-1)

    line = _sample_clipped_line(fitted_pair, axes[:, 1], view_centre, half_width)
    pair_bounds = np.array([[-np.inf], [np.inf]]) if bounds is None else bounds[:, pair] * model.sd[pair]
    axis_values = np.linspace(
        *np.clip([view_centre - half_width, view_centre + half_width], *pair_bounds), _GRID_SIZE
    ).T  # type: ignore[call-overload]
    grid = append_objective_values(line[None] if is_one_dimensional else np.stack(np.meshgrid(*axis_values), axis=-1))
    steps = 1e-2 * half_width * axes.T[int(is_one_dimensional) :]
    neighbours = append_objective_values(fitted_pair + np.vstack([steps, -steps]))
    if np.fmin.reduce(np.append(grid[..., 2], neighbours[:, 2])) < value_at_fit - 1e-9 * (
        abs(value_at_fit) + half_width**2
    ):
        return None
    is_unique = bool(
        curvatures[0] > _CURVATURE_TOLERANCE or model.estimable[pair].all() or l2_penalties.any() or l1_penalties.any()
    )
    resample_points = stability.coef_std[: _MAX_PLOTTED_RESAMPLES * is_unique, pair]
    is_shown = (np.abs(resample_points - view_centre) <= half_width).all(axis=1)
    is_shown &= (np.abs((resample_points - fitted_pair) @ axes[:, 0]) < _LINE_DISTANCE_TOLERANCE * half_width) | (
        not is_one_dimensional
    )
    solution_line = (
        None if is_unique or 0 < curvatures[1] <= _CURVATURE_TOLERANCE else append_objective_values(line[[0, -1]])
    )
    minimum, resample_points = np.append(fitted_pair, value_at_fit), append_objective_values(resample_points[is_shown])
    return ObjectiveSurface(
        label, model.method, minimum, grid, resample_points, curvatures, axes[:, 1], is_unique, solution_line
    )


def _profile_objective(
    objective: _Objective, directions: FloatArray, pair_scales: FloatArray, tie_break: float
) -> tuple[FloatArray, ...] | None:
    """Return the curvatures over the pair, their axes, and the steps of all columns that minimise the smooth part.

    The second curvature is zero where the pair can move only along a line.
    """
    effects, to_pair = directions @ objective.design_factor.T, directions[:, :2] * pair_scales
    hessian = effects @ effects.T + directions * (objective.l2_penalties + tie_break) @ directions.T
    responses = np.linalg.lstsq(hessian, to_pair, rcond=1e-16)[0]
    variances, axes = np.linalg.eigh(to_pair.T @ responses)
    if not variances[1] > 0:
        return None
    is_one_dimensional = np.linalg.matrix_rank(to_pair, 1e-9) < 2
    curvatures = np.array([1 / variances[1], 0.0 if is_one_dimensional else 1 / max(variances[0], 1e-300)])
    return curvatures, axes, (axes[:, ::-1] * curvatures) @ axes[:, ::-1].T @ responses.T @ directions


def _find_feasible_directions(
    fit_result: FitResult, model: Model, pair: list[int], bounds: FloatArray | None, row_count: int
) -> tuple[IntArray, FloatArray]:
    """Return the free columns, with the `pair` first, and the directions among them that the remedy allows."""
    scale, others = fit_result.moment_batch.inverse_scale[0], np.setdiff1d(np.flatnonzero(model.coef), pair)
    if (components := fit_result.components) is not None:
        free_columns = np.append(pair, others)
        directions = (components * invert_nonzero(scale))[:, free_columns]
        return free_columns, directions * invert_nonzero(np.linalg.norm(directions, axis=1))[:, None]
    if bounds is not None:
        others = others[np.isinf(bounds[:, others]).all(axis=0)]
    if len(others) >= min(row_count if fit_result.moment_batch.is_wide else math.inf, _MAX_PROFILED_COLUMNS) - 1:
        others = others[:0]  # they could make up for any move
    # A coefficient that a penalty or a bound holds at zero could move. One that was left out cannot.
    can_move = (scale[pair] != 0) & ((model.coef[pair] != 0) | (fit_result.penalties[1][0] > 0) | (bounds is not None))
    return np.append(pair, others), np.eye(2 + len(others))[np.append(can_move, np.ones(len(others), dtype=bool))]


def _sample_clipped_line(
    point: FloatArray, direction: FloatArray, view_centre: FloatArray, half_width: float
) -> FloatArray:
    """Return points on the line through `point` along `direction`, from one edge of the view to the other."""
    is_varying = np.abs(direction) > 1e-9
    steps = np.sort(
        ((view_centre + np.array([[-half_width], [half_width]]) - point)[:, is_varying] / direction[is_varying]), axis=0
    )
    return point + np.outer(np.linspace(steps[0].max(), steps[1].min(), _GRID_SIZE), direction)
