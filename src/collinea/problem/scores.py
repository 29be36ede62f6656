"""Measures of the predictive performance of one fit."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from collinea.core.arrays import FloatArray, IntArray

_CALIBRATION_BIN_COUNT = 10
GAUSSIAN_DEVIANCE_VARIATION = math.sqrt(2)


class Score(NamedTuple):
    deviance: float
    """The mean deviance. For a Gaussian target it is the mean squared error."""
    rmse: float
    """The root mean squared error of the predicted mean."""
    auc: float | None = None

    @staticmethod
    def from_mse(mse: float) -> Score:
        return Score(float(mse), math.sqrt(mse))


@dataclass(frozen=True)
class Calibration:
    """The mean prediction, the mean target and the weight sum in each weighted decile of the predictions."""

    predicted: FloatArray
    observed: FloatArray
    weight: FloatArray

    @staticmethod
    def from_predictions(predicted: FloatArray, y: FloatArray, weight: FloatArray) -> Calibration:
        order = np.argsort(predicted, kind="stable")
        bins = (_CALIBRATION_BIN_COUNT * (np.cumsum(weight[order]) - weight[order] / 2) / weight.sum()).astype(np.int64)
        weight_sum: FloatArray = np.bincount(bins, weight[order]).astype(np.float64)
        means = (
            np.bincount(bins, (weight * values)[order])[weight_sum > 0] / weight_sum[weight_sum > 0]
            for values in (predicted, y)
        )
        return Calibration(next(means), next(means), weight_sum[weight_sum > 0])


@dataclass(frozen=True)
class OutOfFoldResult:
    """The held-out predictions of one remedy and their metrics. All fields but `rmse` are from the first repeat."""

    predictions: FloatArray | None
    """One per input row, and NaN for a row that was never predicted. None for a long stream."""
    calibration: Calibration | None
    rmse: FloatArray | None = None
    """One per repeat. None if the losses already determine it."""
    auc: float | None = None
    deviance_variation: float = GAUSSIAN_DEVIANCE_VARIATION
    """The coefficient of variation of the per-row deviances."""


def scatter_to_input_rows(values: FloatArray, input_indices: IntArray, input_row_count: int) -> FloatArray:
    """Return one value per input row, with NaN for rows not in `input_indices`.

    The indices of a partial summary start at its `first_row`, and are shifted back if they exceed the row count.
    """
    scattered = np.full(input_row_count, np.nan)
    scattered[input_indices - input_indices[0] * (input_indices[-1] >= input_row_count)] = values
    return scattered


def compute_coefficient_of_variation(deviances: FloatArray, weight: FloatArray) -> float:
    if not (mean := float(weight @ deviances / (weight.sum() or 1.0))) > 0:
        return 0.0
    return math.sqrt(np.average(np.square(deviances / mean - 1), weights=weight))


def compute_auc(predicted: FloatArray, y: FloatArray, weight: FloatArray) -> float:
    """Return the probability that an event is ranked above a non-event. Equal predictions count as one half."""
    ranks = np.unique(predicted, return_inverse=True)[1]
    events, non_events = np.bincount(ranks, weight * y), np.bincount(ranks, weight * (1 - y))
    pair_weight = events.sum() * non_events.sum()
    return float(events @ (np.cumsum(non_events) - non_events / 2) / pair_weight) if pair_weight else math.nan
