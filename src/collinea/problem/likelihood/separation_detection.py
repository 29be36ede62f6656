"""Exact detection of separation, a direction along which the likelihood always increases, by linear programming."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from collinea.core.arrays import BoolArray, FloatArray, compute_r_factor, invert_nonzero
from collinea.problem.likelihood.coordinates import CoordinateSystem
from collinea.problem.likelihood.derivatives import LikelihoodBatch
from collinea.problem.likelihood.likelihood_data import LikelihoodData
from collinea.problem.separation import BOUNDARY_MARGIN_TOLERANCE, Separation
from collinea.solvers.separating_direction import ZERO_TOLERANCE, find_null_directions, find_separating_direction

_MIN_OVERLAP_RESIDUAL, _MAX_OVERLAP_STEP = 1e-3, 1e-2
"""A row is not separated if its residual exceeds the first and the last step moved its predictor less than the second.
"""
_MAX_LP_ROWS, _MAX_LP_ITERATIONS = 3000, 30
"""Rows added per linear program, and the number of programs. Rows that a solution violates join the next program."""


class _UnpenalisedSpace(NamedTuple):
    """The unpenalised coordinates of one training set: the first `dimension` of `coordinates`."""

    coordinates: CoordinateSystem
    dimension: int

    def transform_rows(self, batch: LikelihoodBatch) -> FloatArray:
        return self.coordinates.transform_rows(batch.x)[0, :, : self.dimension]


def detect_separation(
    likelihood_data: LikelihoodData,
    coordinates: CoordinateSystem,
    unpenalised_count: int,
    last_values: FloatArray,
    last_step: FloatArray,
    sd: FloatArray,
) -> tuple[Separation, FloatArray] | None:
    """Return the separation and its divergent directions in `coordinates`, or None if there is no separation.

    `last_values` and `last_step` are the final iterate and step of a fit that diverged. The separation's
    `finite_parameters` are a placeholder.
    """
    space = _UnpenalisedSpace(coordinates, unpenalised_count)
    mask_overlap = partial(
        _mask_overlap_rows,
        likelihood_data.linear_predictor_function,
        coordinates.to_parameters(np.array([[last_values, last_values - last_step]]))[0],
    )
    if not len(free_directions := _find_selected_rows_null_space(likelihood_data, space, mask_overlap)):
        return None
    free_parameters = coordinates.to_parameters(
        np.pad(free_directions, ((0, 0), (0, coordinates.dimension - unpenalised_count)))[None]
    )[0]
    coefficients: FloatArray = free_directions @ last_step[:unpenalised_count]
    constraints = np.empty((0, len(free_directions)))
    for _ in range(_MAX_LP_ITERATIONS):
        candidates = list(
            likelihood_data.scan_batches(
                partial(_find_candidate_constraints, space, mask_overlap, free_directions, coefficients)
            )
        )
        tightest_rows = _select_smallest_margin_rows(np.concatenate(candidates), coefficients)
        if len(constraints) and not _has_new_violations(tightest_rows, coefficients, constraints):
            break
        constraints = np.unique(np.concatenate([constraints, tightest_rows]), axis=0)
        if (
            not len(constraints)
            or (solution := find_separating_direction(constraints, coefficients, free_parameters[:, :-1] * sd)) is None
        ):
            return None
        coefficients = solution
    direction = coefficients @ free_parameters
    direction[:-1] *= np.abs(direction[:-1] * sd) > ZERO_TOLERANCE * np.abs(direction[:-1] * sd).max()
    separation = Separation(direction, direction[None], 0, direction)
    null_directions = _find_selected_rows_null_space(likelihood_data, space, partial(_mask_boundary_rows, separation))
    divergent_directions = coordinates.to_parameters(
        np.pad(null_directions, ((0, 0), (0, coordinates.dimension - unpenalised_count)))[None]
    )[0]
    divergent_directions = zero_rounding_errors(divergent_directions, sd, coordinates.mean[0])
    separated_row_count = sum(likelihood_data.scan_batches(partial(_count_separated_rows, separation)))
    return Separation(direction, divergent_directions, separated_row_count, direction), np.pad(
        null_directions, ((0, 0), (0, coordinates.dimension - unpenalised_count))
    )


def zero_rounding_errors(directions: FloatArray, sd: FloatArray, mean: FloatArray) -> FloatArray:
    """Return `directions` of the slopes and the intercept, with entries that are only rounding error set to zero."""
    magnitudes = np.abs(directions * np.append(sd, 1 / (1 + np.abs(mean * invert_nonzero(sd)).max())))
    return directions * (magnitudes > 100 * ZERO_TOLERANCE * magnitudes.max(initial=0))


def compute_outcome_signs(batch: LikelihoodBatch) -> FloatArray:
    """Return the sign in which each linear predictor can diverge with falling loss; 0 for an interior target."""
    lower_bound, upper_bound = batch.family.response_range
    return 1.0 * (batch.y == upper_bound) - (batch.y == lower_bound)


def _mask_overlap_rows(predict: Any, parameters: FloatArray, batch: LikelihoodBatch) -> BoolArray:
    """Return a mask of the rows that cannot be separated. `parameters` holds the last iterate and the one before."""
    current, previous = predict(batch, parameters)
    is_misfit = np.abs(batch.y - batch.family.apply_inverse_link(current)) > _MIN_OVERLAP_RESIDUAL
    return (compute_outcome_signs(batch) == 0) | (is_misfit & (np.abs(current - previous) < _MAX_OVERLAP_STEP))


def _mask_boundary_rows(separation: Separation, batch: LikelihoodBatch) -> BoolArray:
    return ~separation.compute_separated_mask(batch.rows)


def _count_separated_rows(separation: Separation, batch: LikelihoodBatch) -> int:
    return int((separation.compute_margin_signs(batch.rows) * compute_outcome_signs(batch) > 0).sum())


def _factorize_selected_rows(space: _UnpenalisedSpace, select_rows: Any, batch: LikelihoodBatch) -> FloatArray:
    return compute_r_factor(
        np.pad(space.transform_rows(batch)[select_rows(batch) & (batch.weight > 0)], ((0, 1), (0, 0)))
    )


def _find_selected_rows_null_space(
    likelihood_data: LikelihoodData, space: _UnpenalisedSpace, select_rows: Any
) -> FloatArray:
    """Return an orthonormal basis of the null space of the rows that `select_rows` marks."""
    return find_null_directions(
        np.concatenate(list(likelihood_data.scan_batches(partial(_factorize_selected_rows, space, select_rows))))
    )


def _find_candidate_constraints(
    space: _UnpenalisedSpace,
    mask_overlap: Any,
    free_directions: FloatArray,
    coefficients: FloatArray,
    batch: LikelihoodBatch,
) -> FloatArray:
    """Return the rows that could be separated, projected onto `free_directions`, signed and normalised to length 1."""
    is_candidate = (batch.weight > 0) & ~mask_overlap(batch)
    rows, signs = space.transform_rows(batch)[is_candidate], compute_outcome_signs(batch)[is_candidate]
    projected = rows @ free_directions.T
    length = np.linalg.norm(projected, axis=1)
    projected = (projected * (signs * invert_nonzero(length))[:, None])[
        length > 100 * ZERO_TOLERANCE * (1 + np.abs(rows).max(axis=1, initial=0))
    ]
    return _select_smallest_margin_rows(projected.round(13), coefficients)


def _select_smallest_margin_rows(rows: FloatArray, coefficients: FloatArray) -> FloatArray:
    """Return at most `_MAX_LP_ROWS` distinct rows, those with the smallest margins under `coefficients`."""
    unique_indices = np.unique(rows @ np.cos(np.arange(len(coefficients))), return_index=True)[1]
    return rows[unique_indices[np.argsort(rows[unique_indices] @ coefficients, kind="stable")[:_MAX_LP_ROWS]]]


def _has_new_violations(rows: FloatArray, coefficients: FloatArray, constraints: FloatArray) -> bool:
    """Return whether any row that is not yet in `constraints` is on the wrong side of the boundary, or on it."""
    is_known = np.isin(rows @ (probe := np.cos(np.arange(len(coefficients)))), constraints @ probe)
    return bool((~is_known & (rows @ coefficients <= BOUNDARY_MARGIN_TOLERANCE)).any())
