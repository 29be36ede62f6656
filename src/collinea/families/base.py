"""The interface of a GLM family."""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np

LEAST_SQUARES_NAME = "least squares"


class Family(str, ABC):
    """A response distribution with its link function. An instance is also its name as a string."""

    is_gaussian: ClassVar[bool] = False
    """Whether fits need only sufficient statistics, and no Newton iterations."""
    loss_code: ClassVar[int]
    """The compiled loss, from `loss_codes.py`. The Gaussian family has none."""
    response_range: ClassVar[tuple[float, float]]
    """The smallest and largest valid response. Separation can occur at a finite end."""
    link_sd: ClassVar[float]
    """The substitute for the target's standard deviation on the scale of the linear predictor."""
    has_classes: ClassVar[bool] = False
    """Whether the response is an event indicator or a proportion of events, as AUC and Firth's fit require."""
    has_counts: ClassVar[bool] = False
    """Whether the response is a count, whose variance may exceed `compute_variance` (overdispersion)."""
    has_known_dispersion: ClassVar[bool] = False
    """Whether `compute_variance` can be trusted without an estimate of the dispersion."""
    has_canonical_log_link: ClassVar[bool] = False
    """Whether an intercept or a fixed effect is fitted exactly by scaling the means to the observed total."""

    model_name: ClassVar[str]
    unpenalised_fit_name: ClassVar[str] = "maximum likelihood"
    error_name: ClassVar[str] = "mean deviance"
    error_long_name: ClassVar[str] = "mean deviance"
    ratio_name: ClassVar[str]
    """The name of an exponentiated coefficient, or "" if it has no meaning."""
    link_scale_name: ClassVar[str]
    """The name of the scale on which coefficients act."""
    response_description: ClassVar[str]
    """The valid responses, for the error about a value outside `response_range`."""
    calibration_axis_names: ClassVar[tuple[str, str]]
    """The names of a prediction and of the mean observed response."""
    separation_template: ClassVar[str]
    """The sentence that reports separation, with the fields `cause`, `verb`, `target` and `extent`."""

    @abstractmethod
    def apply_inverse_link(self, linear_predictor: Any) -> Any: ...

    @abstractmethod
    def apply_link(self, mean: Any) -> Any: ...

    @abstractmethod
    def compute_variance(self, mean: Any) -> Any:
        """Return the variance function at `mean`, for a dispersion of 1."""

    @abstractmethod
    def compute_deviances(self, y: Any, mean: Any) -> Any:
        """Return the unit deviance of each response in `y`."""

    @abstractmethod
    def draw_response(self, mean: Any, rng: np.random.Generator, noise_sd: float) -> Any:
        """Return one random response for each `mean`. `noise_sd` is ignored where the mean fixes the variance."""

    @property
    def has_upper_bound(self) -> bool:
        return math.isfinite(self.response_range[1])

    def is_out_of_range(self, y: Any) -> Any:
        """Return a mask of the values in `y` that are outside `response_range`."""
        return (y < self.response_range[0]) | (y > self.response_range[1])

    def compute_saturated_terms(self, y: Any) -> Any:
        """Return the per-row term of the loss that does not depend on the fit, in the form that the solvers take."""
        return np.zeros_like(y)

    def convert_deviance_to_error(self, mean_deviance: Any) -> Any:
        """Convert a mean deviance to the error that `error_name` names."""
        return mean_deviance

    def convert_error_to_root_deviance(self, error: Any) -> Any:
        return np.sqrt(error / self.convert_deviance_to_error(1.0))

    def format_remedy_label(self, label: str) -> str:
        """Return a remedy's `label`, with "least squares" replaced by this family's unpenalised estimator."""
        is_unpenalised = label.removeprefix("bounded ") == LEAST_SQUARES_NAME
        return label.replace(LEAST_SQUARES_NAME, self.unpenalised_fit_name) if is_unpenalised else label
