"""Row diagnostics from one pass: influential rows, high leverage and residual autocorrelation."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from collinea.core.arrays import BoolArray, FloatArray, IntArray
from collinea.core.rows import Rows
from collinea.core.rowspace import UNIT_LEVERAGE_TOLERANCE, RowSpace
from collinea.inference.scores import ScoreTransform
from collinea.parallel import split_into_chunks
from collinea.problem.dataset import Dataset

_MAX_REPORTED_ROWS, _CHUNK_ELEMENTS = 5, 1 << 16
_MAX_UNCONDITIONAL_SEARCH_COST = 2e7
"""Multiply-adds (a few milliseconds) below which the search for outlier-masked dependencies always runs."""


@dataclass(frozen=True)
class Influence:
    """A row whose removal changes the coefficient of `column` by more than one standard error."""

    row: int
    column: str
    coefficient: float
    without: float
    """The coefficient when the row is left out."""
    standard_errors: float
    """The size of the change, in standard errors."""


@dataclass(frozen=True)
class RowDiagnostics:
    """The result of `compute_row_diagnostics`."""

    influential_rows: tuple[Influence, ...]
    autocorrelation: float
    """The lag-1 autocorrelation of the residuals, in row order; NaN for a perfect fit."""
    has_high_leverage_rows: bool
    """Whether a row's leverage could mask a linear dependency, or the search for one is cheap enough to run anyway."""


def compute_row_diagnostics(
    dataset: Dataset,
    score_transform: ScoreTransform,
    coefficients: FloatArray,
    se: FloatArray,
    estimable: BoolArray,
    leverages_and_residuals: tuple[FloatArray, FloatArray] | None,
) -> RowDiagnostics:
    """Scan `dataset` for the rows whose removal changes a slope most, and summarise its residuals and leverages.

    `coefficients`, `se` and `estimable` have one entry for each slope. Slopes that are not estimable, or whose standard
    error is negligible, are ignored. `leverages_and_residuals`, if already computed for in-memory rows, saves computing
    them again.
    """
    se = np.where(estimable & (se > 1e-10 * np.abs(coefficients)), se, np.inf)
    task = partial(_compute_batch_diagnostics, score_transform, coefficients, se, dataset.weight_sum)
    batch_results = (
        [task(dataset.store.get_rows("This"), leverages_and_residuals)]
        if leverages_and_residuals
        else dataset.scan_batches(task, "Examining rows")
    )
    batch_shifts, lag_products, residual_squares, max_leverages = zip(*batch_results)
    largest_shifts = sorted(
        (candidate for candidates in batch_shifts for candidate in candidates), key=lambda candidate: -candidate[0]
    )[:_MAX_REPORTED_ROWS]
    columns = dataset.layout.columns
    influential_rows = [
        Influence(
            row,
            columns[column_index],
            float(coefficients[column_index]),
            float(coefficients[column_index] + shift),
            shift_in_se,
        )
        for shift_in_se, row, column_index, shift in largest_shifts
    ]
    rank, row_count = len(score_transform.directions), dataset.row_count
    # For Gaussian rows, row_count × leverage is about χ² on `rank` degrees of freedom, and rarely 10 sd above its mean.
    leverage_threshold = min((rank + 10 * math.sqrt(2 * rank) + 40) / row_count, (3 + rank / row_count) / 4)
    has_high_leverage_rows = (
        max(max_leverages) > leverage_threshold or row_count * rank**2 < _MAX_UNCONDITIONAL_SEARCH_COST
    )
    has_residuals = sum(residual_squares) > 1e-20 * dataset.moment_batch.sd[0, -1] ** 2 * row_count
    return RowDiagnostics(
        tuple(influential_rows),
        sum(lag_products) / sum(residual_squares) if has_residuals else math.nan,
        has_high_leverage_rows,
    )


def _compute_batch_diagnostics(
    score_transform: ScoreTransform,
    coefficients: FloatArray,
    se: FloatArray,
    weight_sum: float,
    batch: Rows,
    leverages_and_residuals: tuple[FloatArray, FloatArray] | None = None,
) -> tuple[list[tuple[float, int, int, float]], float, float, float]:
    """Return the influential rows of `batch`, its residuals' lag-1 product and sum of squares, and its top leverage.

    Each influential row is (shift in standard errors, row number, column index, shift), for the slope that its removal
    changes most. `weight_sum` is the total weight of the dataset.
    """

    def compute_leverages_and_residuals(chunk: Rows) -> tuple[FloatArray, FloatArray]:
        coordinates, residuals = score_transform.compute_scores_and_residuals(chunk, coefficients)
        return score_transform.compute_leverage(coordinates, chunk, weight_sum), residuals

    chunks = map(batch.take_rows, split_into_chunks(len(batch), max(_CHUNK_ELEMENTS // batch.width, 512)))
    leverages, residuals = leverages_and_residuals or map(
        np.concatenate, zip(*map(compute_leverages_and_residuals, chunks))
    )
    deletion_factors = (
        residuals * batch.weight / weight_sum / np.where(leverages < 1 - UNIT_LEVERAGE_TOLERANCE, 1 - leverages, np.inf)
    )
    # An upper bound on each row's shift, in standard errors, rules out most rows before exact shifts are computed.
    sensitivity = (np.linalg.norm(score_transform.directions, axis=0) / se).max()
    candidate_indices = np.flatnonzero(
        np.abs(deletion_factors) * np.sqrt(leverages * weight_sum / batch.weight) * sensitivity > 1
    )
    coordinates = (batch.x[candidate_indices] - score_transform.centre[:-1]) @ score_transform.directions.T
    shifts = -(coordinates * deletion_factors[candidate_indices, None]) @ score_transform.directions
    shifts_in_se, column_indices = (np.abs(shifts) / se).max(axis=1), (np.abs(shifts) / se).argmax(axis=1)
    influential_shifts = [
        (
            float(shifts_in_se[i]),
            int(batch.row_numbers[candidate_indices[i]]),
            int(column_indices[i]),
            float(shifts[i, column_indices[i]]),
        )
        for i in np.flatnonzero(shifts_in_se > 1)
    ]
    residuals = (
        residuals if batch.original_weight is None else residuals * np.sqrt(batch.weight / batch.original_weight)
    )
    return (
        influential_shifts,
        float(residuals[1:] @ residuals[:-1]),
        float(residuals @ residuals),
        float(leverages.max(initial=0.0)),
    )


def sort_rows_by_sensitivity(dataset: Dataset) -> IntArray:
    """Return the row indices, in decreasing order of the response's effect on the standardised least-squares slopes."""
    row_space, centre = RowSpace.from_moment_batch(dataset.moment_batch), dataset.moment_batch.moments.mean[0, :-1]
    inverse_gram_root = (row_space.basis * row_space.inverse_scale / row_space.singular_values[:, None] ** 2).T
    sensitivities = dataset.scan_batches(
        lambda batch: np.linalg.norm((batch.x - centre) @ inverse_gram_root, axis=1) * batch.weight
    )
    return np.argsort(-np.concatenate(list(sensitivities)), kind="stable")
