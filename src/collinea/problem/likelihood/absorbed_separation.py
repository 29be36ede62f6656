"""Separation in a model with absorbed effects, which are variables of the linear program just as dummies would be.

The fit's residuals certify that most rows are not separated. Only directions that are zero in all certified rows can
separate the others, so a panel without separation needs no linear program.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from collinea.core.arrays import BoolArray, FloatArray, IntArray, compute_r_factor, invert_nonzero
from collinea.problem.likelihood.coordinates import CoordinateSystem
from collinea.problem.likelihood.profiled import ProfiledLikelihoodData
from collinea.problem.likelihood.separation_detection import compute_outcome_signs, zero_rounding_errors
from collinea.problem.separation import INFINITE_EFFECT_SENTINEL, Separation
from collinea.solvers.absorber import Absorber
from collinea.solvers.separating_direction import ZERO_TOLERANCE, find_null_directions, find_separating_direction

_MIN_CERTIFIED_RESIDUAL = 1e-6
"""Bounds the residual times the row's relative weight. The effects solver could lose a smaller weight to rounding."""
_MAX_RESIDUAL = 1e4
"""Larger residuals, as in a fit that has diverged, are clipped so that their rounding error cannot change a sign."""
_INITIAL_ROW_COUNT = 2000
"""Rows in the first linear program. Each later one adds at most as many as it already has."""


def find_absorbed_separation(
    profiled_data: ProfiledLikelihoodData,
    coordinates: CoordinateSystem,
    basis: FloatArray,
    last_values: FloatArray,
    sd: FloatArray,
) -> tuple[Separation, FloatArray] | None:
    """Return the separation along the effects and `basis`, and the directions that then have no finite estimate.

    `basis`, those directions and the fit's `last_values` are in `coordinates`. The separation's `finite_parameters` are
    a placeholder. The result is None if every slope is finite and only levels with a constant outcome are separated.
    """
    batch = profiled_data.batch
    weight, infinite_effects = profiled_data.exclude_divergent_levels(batch.weight)
    basis_parameters = coordinates.to_parameters(basis[None])[0]
    columns = batch.x @ basis_parameters[:, :-1].T
    residuals = batch.y - batch.family.apply_inverse_link(
        profiled_data.linear_predictor_function(batch, coordinates.to_parameters(last_values[None, None])[0])[0]
    )
    is_certified = _certify_overlap(profiled_data, columns, residuals, weight)

    # Rows with the largest residuals are nearest to the boundary, and so the most likely to bind.
    candidates = np.flatnonzero((weight > 0) & ~is_certified)
    candidates = candidates[np.argsort(-np.abs(residuals[candidates]), kind="stable")]
    null_slopes, demeaned, column_effects = _find_null_slopes(profiled_data, columns, is_certified)
    slope_weights, offsets = _separate_candidates(
        profiled_data,
        is_certified,
        candidates,
        demeaned[candidates] @ null_slopes.T,
        null_slopes @ basis_parameters[:, :-1] * sd,
    )
    if not (len(null_slopes) or offsets.any()):
        return None

    basis_weights = slope_weights @ null_slopes
    direction = np.append(basis_weights @ basis_parameters[:, :-1], 0.0)
    magnitudes = np.abs(direction[:-1] * sd)
    direction[:-1] *= magnitudes > ZERO_TOLERANCE * max(magnitudes.max(), 1.0)
    offsets = np.where(infinite_effects != 0, INFINITE_EFFECT_SENTINEL, offsets - column_effects @ basis_weights)
    separation = Separation(direction, np.zeros((1, len(direction))), 0, direction, offsets)
    is_on_boundary = (weight > 0) & ~separation.compute_separated_mask(batch.rows)
    divergent = _find_null_slopes(profiled_data, columns, is_on_boundary)[0]
    if len(divergent):
        divergent_parameters = zero_rounding_errors(divergent @ basis_parameters, sd, coordinates.mean[0])
        separation = replace(separation, divergent_directions=divergent_parameters)
    elif is_on_boundary.sum() == np.count_nonzero(weight):
        return None
    separated_row_count = int(np.count_nonzero(batch.weight) - is_on_boundary.sum())
    return replace(separation, separated_row_count=separated_row_count), divergent @ basis


def _certify_overlap(
    profiled_data: ProfiledLikelihoodData, columns: FloatArray, residuals: FloatArray, weight: FloatArray
) -> BoolArray:
    """Return rows that are provably not separated, whether or not the fit with these `residuals` has converged.

    By Stiemke's lemma, no row of a set is separated if some vector has the signs of the set's outcomes and is
    orthogonal to its columns and dummies. The weighted residuals of a maximum are such a vector. They are projected
    to make that exact, and rows whose sign the projection does not clearly preserve are removed.
    """
    if not weight.any():
        return weight > 0
    signs = compute_outcome_signs(profiled_data.batch)
    scale = np.where(signs == 0, 1.0, np.minimum(np.abs(residuals), 1.0))
    target = np.clip(residuals, -_MAX_RESIDUAL, _MAX_RESIDUAL) * invert_nonzero(scale)
    projection_weight = scale * weight / np.median(weight[weight > 0])
    is_certified = np.where(signs == 0, weight > 0, projection_weight > _MIN_CERTIFIED_RESIDUAL)
    while is_certified.any():
        demeaned = profiled_data.demean_columns(np.column_stack([columns, target]), projection_weight * is_certified)[0]
        r_factor = compute_r_factor(demeaned * np.sqrt(projection_weight * is_certified)[:, None])
        projected = demeaned[:, -1] - demeaned[:, :-1] @ np.linalg.lstsq(r_factor[:, :-1], r_factor[:, -1])[0]
        is_violated = is_certified & (signs != 0) & (signs * projected < 0.5 * np.abs(target))
        if not is_violated.any():
            break
        is_certified &= ~is_violated
    return is_certified


def _find_null_slopes(
    profiled_data: ProfiledLikelihoodData, columns: FloatArray, is_selected: BoolArray
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the directions of `columns` that the effects absorb in the selected rows.

    Also return `columns` demeaned by the effects fitted to those rows, and those effects.
    """
    demeaned, effects = profiled_data.demean_columns(columns, is_selected.astype(np.float64))
    return find_null_directions(demeaned[is_selected]), demeaned, effects


def _separate_candidates(
    profiled_data: ProfiledLikelihoodData,
    is_certified: BoolArray,
    candidates: IntArray,
    slope_margins: FloatArray,
    standardised_slopes: FloatArray,
) -> tuple[FloatArray, FloatArray]:
    """Return weights for the columns of `slope_margins`, and effects, that separate as many `candidates` as possible.

    Both are zero if none can be separated.
    """
    slope_count, levels = slope_margins.shape[1], np.asarray(profiled_data.rows.levels)
    if not len(candidates):
        return np.zeros(slope_count), np.zeros(sum(profiled_data.level_counts))
    from scipy import sparse

    absorber = Absorber(levels, profiled_data.level_counts, is_certified.astype(np.float64))
    null_effects = absorber.find_null_effects(levels[candidates])
    effect_margins: Any = sum(null_effects[factor_levels] for factor_levels in levels[candidates].T)
    effect_indices = np.unique(effect_margins.nonzero()[1])
    rows: Any = sparse.hstack([sparse.csr_array(slope_margins), effect_margins[:, effect_indices]], "csr")
    lengths = np.sqrt(rows.power(2).sum(axis=1))
    is_nonzero = lengths > 100 * ZERO_TOLERANCE
    scale = compute_outcome_signs(profiled_data.batch)[candidates] * invert_nonzero(lengths)
    direction = _solve_by_row_generation((sparse.diags_array(scale) @ rows)[is_nonzero], standardised_slopes)
    direction /= lengths[is_nonzero].min(initial=1.0)  # so that margins are at least 1 before rows are normalised
    return direction[:slope_count], null_effects[:, effect_indices] @ direction[slope_count:]


def _solve_by_row_generation(rows: Any, standardised_slopes: FloatArray) -> FloatArray:
    """Return a separating direction for all `rows`, or zeros. Rows join the program until the others are separated."""
    direction = np.zeros(rows.shape[1])
    is_active = np.zeros(rows.shape[0], dtype=bool)
    while len(pending := np.flatnonzero(~is_active & ((margins := rows @ direction) < 0.5))):
        added_count = max(_INITIAL_ROW_COUNT, int(is_active.sum()))
        is_active[pending[np.argsort(margins[pending], kind="stable")[:added_count]]] = True
        solution = find_separating_direction(rows[is_active], direction, standardised_slopes)
        direction = np.zeros(rows.shape[1]) if solution is None else solution
    return direction
