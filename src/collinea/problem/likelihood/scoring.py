"""Scoring of fits on rows: deviances, and metrics of the predicted means."""

import math
from functools import partial
from typing import Any

import numpy as np

from collinea.core.arrays import FloatArray
from collinea.parallel import split_into_chunks
from collinea.problem.folds import Folds
from collinea.problem.likelihood.derivatives import LikelihoodBatch
from collinea.problem.likelihood.likelihood_data import LikelihoodData
from collinea.problem.scores import (
    Calibration,
    OutOfFoldResult,
    Score,
    compute_auc,
    compute_coefficient_of_variation,
    scatter_to_input_rows,
)
from collinea.problem.separation import Separation
from collinea.solvers.glm_losses import accumulate_losses

_MAX_LINEAR_PREDICTOR_ELEMENTS = 1 << 17
_MIN_EVENTS_FOR_AUC = 10
"""With fewer events, a fold that tests one trains on noticeably fewer, and so ranks it below other folds' rows."""
_SATURATED_LINEAR_PREDICTOR = 700.0
"""A linear predictor whose mean is numerically at the end of its range."""


def compute_deviances(likelihood_data: LikelihoodData, unit_counts: FloatArray, parameters: FloatArray) -> FloatArray:
    """Return deviances with shape (sets, settings), each summed over the rows that `unit_counts` gives its set.

    `parameters` has shape (sets, settings, slopes + 1). A fit with a NaN intercept has a NaN deviance.
    """
    totals = sum(
        likelihood_data.scan_batches(
            partial(
                _compute_batch_deviances,
                likelihood_data.linear_predictor_function,
                unit_counts,
                np.nan_to_num(parameters),
            )
        ),
        np.zeros(()),
    )
    return np.where(np.isnan(parameters[..., -1]), np.nan, totals)


def _compute_batch_deviances(
    compute_predictors: Any, unit_counts: FloatArray, parameters: FloatArray, batch: LikelihoodBatch
) -> FloatArray:
    losses = np.zeros(parameters.shape[:2])
    for set_parameters, set_counts, set_losses in zip(parameters, unit_counts, losses):
        used_indices = np.flatnonzero(weight := batch.compute_weights(set_counts))
        chunk_size = (
            len(used_indices)
            if batch.rows.levels is not None
            else max(256, _MAX_LINEAR_PREDICTOR_ELEMENTS // len(set_parameters))
        )
        for row_indices in (
            used_indices[chunk] for chunk in split_into_chunks(len(used_indices), chunk_size) if len(used_indices)
        ):
            chunk_batch = batch if len(row_indices) == len(weight) else batch.take_rows(row_indices)
            accumulate_losses(
                batch.family.loss_code,
                compute_predictors(chunk_batch, set_parameters),
                chunk_batch.y,
                chunk_batch.saturated_terms,
                weight[row_indices],
                np.empty(len(row_indices)),
                set_losses,
            )
    return 2 * losses


def compute_score(
    likelihood_data: LikelihoodData,
    unit_counts: FloatArray,
    parameters: FloatArray,
    separation: Separation | None,
    with_auc: bool,
) -> Score:
    """Return the score of one fit. For a long stream, the AUC is computed on its sample."""
    compute_predictors = (
        likelihood_data.replace_builder_options(
            mask_ignored_rows=separation.compute_separated_mask
        ).linear_predictor_function
        if separation
        else likelihood_data.linear_predictor_function
    )
    predict = partial(_compute_limiting_predictor, compute_predictors, parameters, separation)
    loss, squared_error_sum, weight_sum = np.sum(
        list(likelihood_data.scan_batches(partial(_compute_score_sums, predict, unit_counts))), axis=0
    )
    batch, auc = likelihood_data.batch, None
    if with_auc and batch.family.has_classes:
        auc = compute_auc(predict(batch), batch.y, batch.compute_weights(unit_counts))
    return Score(float(2 * loss / weight_sum), math.sqrt(squared_error_sum / weight_sum), auc)


def _compute_limiting_predictor(
    compute_predictors: Any, parameters: FloatArray, separation: Separation | None, batch: LikelihoodBatch
) -> FloatArray:
    """Return the linear predictor of one fit, saturated in the rows that `separation` separates."""
    linear_predictor = compute_predictors(batch, parameters[None])[0]
    return (
        np.where(
            margin_signs := separation.compute_margin_signs(batch.rows),
            margin_signs * _SATURATED_LINEAR_PREDICTOR,
            linear_predictor,
        )
        if separation
        else linear_predictor
    )


def _compute_score_sums(predict: Any, unit_counts: FloatArray, batch: LikelihoodBatch) -> tuple[float, float, float]:
    """Return the weighted sums of the losses and of the squared errors, and the weight sum."""
    linear_predictor, weight = predict(batch), batch.compute_weights(unit_counts)
    residuals = batch.y - batch.family.apply_inverse_link(np.minimum(linear_predictor, _SATURATED_LINEAR_PREDICTOR / 4))
    # A row on the wrong side of a separation has predicted probability zero.
    is_impossible = (
        (np.abs(linear_predictor) >= _SATURATED_LINEAR_PREDICTOR) & (np.abs(residuals) > 1e-50) & (weight > 0)
    )
    loss = (
        np.inf
        if is_impossible.any()
        else batch.compute_residuals_in_place(
            linear_predictor, weight * (np.abs(linear_predictor) < _SATURATED_LINEAR_PREDICTOR)
        )[0]
    )
    return loss, weight @ residuals**2, weight.sum()


def score_out_of_fold(
    likelihood_data: LikelihoodData, folds: Folds, fits: FloatArray, input_row_count: int
) -> list[OutOfFoldResult]:
    """Return each remedy's out-of-fold result. `fits` has shape (remedies, repeats * splits, slopes + 1)."""
    fits = fits.reshape(len(fits), len(folds.block_indices), len(folds), -1)
    predict = partial(_predict_held_out_means, likelihood_data.linear_predictor_function, folds)
    squared_error_sum, weight_sum = np.sum(
        list(likelihood_data.scan_batches(partial(_sum_held_out_squared_errors, predict, fits))), axis=0
    )
    with np.errstate(invalid="ignore"):
        rmse = np.sqrt(squared_error_sum / weight_sum)
    batch, results = likelihood_data.batch, []
    for repeat_rmse, means in zip(rmse, predict(fits[:, 0], 0, batch)):
        is_predicted = np.isfinite(means)
        predictions = (
            None
            if likelihood_data.stream_scanner
            else scatter_to_input_rows(means, batch.rows.input_indices, input_row_count)
        )
        scored_values = (means[is_predicted], batch.y[is_predicted], batch.weight[is_predicted])
        auc = (
            compute_auc(*scored_values)
            if batch.family.has_classes and _count_minority_class(*scored_values[1:]) >= _MIN_EVENTS_FOR_AUC
            else None
        )
        calibration = Calibration.from_predictions(*scored_values) if is_predicted.any() else None
        deviance_variation = compute_coefficient_of_variation(
            batch.family.compute_deviances(scored_values[1], scored_values[0]), scored_values[2]
        )
        results.append(OutOfFoldResult(predictions, calibration, repeat_rmse, auc, deviance_variation))
    return results


def _count_minority_class(y: FloatArray, weight: FloatArray) -> float:
    return min(float(np.maximum(weight, 1) @ indicator) for indicator in (y, 1 - y))


def _predict_held_out_means(
    compute_predictors: Any, folds: Folds, fits: FloatArray, repeat: int, batch: LikelihoodBatch
) -> FloatArray:
    """Return held-out means with shape (remedies, rows). A row that several splits test gets the last prediction."""
    means = np.full((len(fits), len(batch.y)), np.nan)
    for split, rows in folds.iter_test_indices(repeat, batch.unit_indices):
        linear_predictor = np.minimum(
            compute_predictors(batch.take_rows(rows), np.nan_to_num(fits[:, split])), _SATURATED_LINEAR_PREDICTOR / 4
        )
        means[:, rows] = np.where(
            np.isnan(fits[:, split, -1:]), np.nan, batch.family.apply_inverse_link(linear_predictor)
        )
    return means


def _sum_held_out_squared_errors(predict: Any, fits: FloatArray, batch: LikelihoodBatch) -> FloatArray:
    """Return the weighted sum of squared errors and the predicted rows' weight, with shape (2, remedies, repeats)."""
    sums = np.empty((2, *fits.shape[:2]))
    for repeat in range(fits.shape[1]):
        residuals = predict(fits[:, repeat], repeat, batch) - batch.y
        sums[:, :, repeat] = np.nan_to_num(residuals**2) @ batch.weight, np.isfinite(residuals) @ batch.weight
    return sums
