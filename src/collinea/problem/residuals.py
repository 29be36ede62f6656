"""Out-of-fold residuals of Gaussian fits."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from collinea.core.arrays import FloatArray, IntArray
from collinea.core.rows import Rows
from collinea.parallel import map_in_parallel, split_into_chunks
from collinea.problem.dataset import Dataset
from collinea.problem.folds import Folds
from collinea.problem.sampling_design import SamplingDesign
from collinea.problem.scores import Calibration, OutOfFoldResult, scatter_to_input_rows

_CHUNK_ELEMENTS = 1 << 18
_MAX_CALIBRATION_ROWS = 20_000
"""Enough rows to estimate the means of ten calibration bins."""


def compute_held_out_residuals(
    dataset: Dataset, sampling_design: SamplingDesign, seed: int, folds: Folds, parameters: FloatArray
) -> Rows | None:
    """Return the rows with `x` replaced by one column of residuals per remedy, or None if they are unavailable.

    `parameters` has shape (remedies, splits, slopes + 1), with the intercept last.
    """
    if isinstance(sampling_units := sampling_design.sampling_units, Rows):

        def compute_chunk_residuals(chunk: slice) -> Rows:
            return _compute_batch_residuals(
                folds,
                parameters,
                lambda _: np.arange(chunk.start, chunk.stop),
                sampling_units.take_rows(chunk).to_dense(),
            )

        return Rows.concatenate_batches(
            list(
                map_in_parallel(
                    compute_chunk_residuals,
                    split_into_chunks(len(sampling_units), max(_CHUNK_ELEMENTS // sampling_units.width, 256)),
                )
            )
        )
    if not dataset.is_quick_to_scan or (buckets := dataset.store.get_buckets(seed)).seed is None:
        return None
    task = partial(_compute_batch_residuals, folds, parameters, buckets.build_bucket_lookup())
    return dataset.retry_if_rows_lost(
        lambda: Rows.concatenate_batches(list(dataset.scan_batches(task))) if dataset.has_rows else None
    )


def _compute_batch_residuals(
    folds: Folds, parameters: FloatArray, find_unit_indices: Callable[[Rows], IntArray], batch: Rows
) -> Rows:
    residuals = np.full((len(batch), len(parameters)), np.nan)
    for split, rows in folds.iter_test_indices(0, find_unit_indices(batch)):
        residuals[rows] = batch.y[rows, None] - parameters[:, split, -1] - batch.x[rows] @ parameters[:, split, :-1].T
    return replace(batch, x=residuals)


def convert_residuals_to_predictions(residuals: Rows, dataset: Dataset) -> list[OutOfFoldResult]:
    """Return each remedy's out-of-fold predictions on the scale of the target, and their calibration.

    Absorbed effects were fitted to all rows, so they are excluded from the calibration.
    """
    y, results = residuals.y + (0.0 if residuals.offset is None else residuals.offset), []
    effects = dataset.fixed_effects.effects[residuals.levels, -1].sum(axis=1) if dataset.fixed_effects else 0.0
    for remedy_residuals in residuals.x.T:
        predicted, finite_indices = y - remedy_residuals, np.flatnonzero(np.isfinite(remedy_residuals))
        finite_indices = finite_indices[:: 1 + len(finite_indices) // _MAX_CALIBRATION_ROWS]
        calibration = (
            Calibration.from_predictions(predicted[finite_indices], y[finite_indices], residuals.weight[finite_indices])
            if len(finite_indices)
            else None
        )
        results.append(
            OutOfFoldResult(
                scatter_to_input_rows(predicted + effects, residuals.input_indices, dataset.input_row_count),
                calibration,
            )
        )
    return results
