"""The Poisson family, with the log link."""

import math
from typing import Any

import numpy as np

from collinea.families.base import Family
from collinea.families.loss_codes import POISSON_LOSS

_MAX_SIMULATED_MEAN = 1e15
"""Keeps simulated counts within the range of NumPy's Poisson generator."""


def compute_poisson_deviances(y: Any, mean: Any) -> Any:
    return 2 * (y * (np.log(np.where(y > 0, y, 1.0)) - np.log(np.maximum(mean, 1e-300))) - (y - mean))


class Poisson(Family):
    loss_code = POISSON_LOSS
    response_range = (0.0, math.inf)
    link_sd = 1.0
    has_counts = True
    has_canonical_log_link = True

    model_name = "Poisson"
    ratio_name = "rate ratio"
    link_scale_name = "the log of the rate"
    response_description = "counts, which are never negative"
    calibration_axis_names = ("count", "mean count")
    separation_template = "The counts are separated: {cause} {verb} without error that {target} is zero in {extent}"

    def apply_inverse_link(self, linear_predictor: Any) -> Any:
        with np.errstate(over="ignore"):
            return np.exp(linear_predictor)

    def apply_link(self, mean: Any) -> Any:
        with np.errstate(divide="ignore"):
            return np.log(mean)

    def compute_variance(self, mean: Any) -> Any:
        return mean

    def compute_deviances(self, y: Any, mean: Any) -> Any:
        return compute_poisson_deviances(y, mean)

    def draw_response(self, mean: Any, rng: np.random.Generator, noise_sd: float) -> Any:
        return 1.0 * rng.poisson(np.minimum(mean, _MAX_SIMULATED_MEAN))

    def compute_saturated_terms(self, y: Any) -> Any:
        return np.log(np.where(y > 0, y, 1.0))
