"""The Gaussian family, with the identity link."""

import math
from typing import Any

import numpy as np

from collinea.families.base import LEAST_SQUARES_NAME, Family


class Gaussian(Family):
    is_gaussian = True
    response_range = (-math.inf, math.inf)
    link_sd = 0.0

    model_name = "linear"
    unpenalised_fit_name = LEAST_SQUARES_NAME
    error_name = "error"
    error_long_name = "root mean square error"
    ratio_name = ""
    link_scale_name = "the target"
    calibration_axis_names = ("value", "mean")

    def apply_inverse_link(self, linear_predictor: Any) -> Any:
        return linear_predictor

    def apply_link(self, mean: Any) -> Any:
        return mean

    def compute_variance(self, mean: Any) -> Any:
        return np.ones_like(mean)

    def compute_deviances(self, y: Any, mean: Any) -> Any:
        return np.square(y - mean)

    def draw_response(self, mean: Any, rng: np.random.Generator, noise_sd: float) -> Any:
        return mean + noise_sd * rng.standard_normal(mean.shape)

    def convert_deviance_to_error(self, mean_deviance: Any) -> Any:
        return np.sqrt(mean_deviance)

    def convert_error_to_root_deviance(self, error: Any) -> Any:
        return error
