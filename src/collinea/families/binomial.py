"""The binomial family, with the logit link."""

from typing import Any

import numpy as np

from collinea.families.base import Family
from collinea.families.loss_codes import LOGISTIC_LOSS
from collinea.families.poisson import compute_poisson_deviances


class Binomial(Family):
    loss_code = LOGISTIC_LOSS
    response_range = (0.0, 1.0)
    link_sd = np.pi / 3**0.5
    has_classes = True
    has_known_dispersion = True

    model_name = "logistic"
    error_name = error_long_name = "log loss"
    ratio_name = "odds ratio"
    link_scale_name = "the log odds"
    response_description = "two values, or shares from 0 to 1"
    calibration_axis_names = ("probability", "share of events")
    separation_template = "The classes are separated: {cause} {verb} {target} without error in {extent}"

    def apply_inverse_link(self, linear_predictor: Any) -> Any:
        from scipy.special import expit

        return expit(linear_predictor)

    def apply_link(self, mean: Any) -> Any:
        with np.errstate(divide="ignore"):
            return np.log(mean) - np.log1p(-mean)

    def compute_variance(self, mean: Any) -> Any:
        return mean * (1 - mean)

    def compute_deviances(self, y: Any, mean: Any) -> Any:
        return compute_poisson_deviances(y, mean) + compute_poisson_deviances(1 - y, 1 - mean)

    def draw_response(self, mean: Any, rng: np.random.Generator, noise_sd: float) -> Any:
        return 1.0 * (rng.random(mean.shape) < mean)

    def convert_deviance_to_error(self, mean_deviance: Any) -> Any:
        return mean_deviance / 2
