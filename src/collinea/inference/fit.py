"""Unpenalised fits with standard errors, and the iterative refinement of least squares."""

import math
from functools import cached_property, partial

from collinea.core.arrays import FloatArray
from collinea.core.moment_batch import compute_squared_error
from collinea.core.refinement import compute_rounding_error_bound, refine_least_squares
from collinea.inference.covariance import Covariance
from collinea.inference.covariance_types import CovarianceInput
from collinea.inference.estimators.registry import estimate_covariance
from collinea.inference.likelihood import LikelihoodFit
from collinea.inference.scores import ScoreTransform
from collinea.problem.base import FittedParameters, Problem
from collinea.problem.dataset import Dataset
from collinea.remedies.base import FitResult, Smoother, Trait

_MAX_ALWAYS_REFINED_ROWS = 1_000_000
_MAX_UNREFINED_ERROR = 1e-8
"""Bound on the relative rounding error above which even a long stream or an absorbed fit is refined."""


def build_unpenalised_fit(
    problem: Problem, fit_result: FitResult, fitted_parameters: FittedParameters
) -> LeastSquaresFit | LikelihoodFit | None:
    """Wrap `fit_result` in the class that computes its standard errors; return None if its remedy has none valid."""
    dataset = problem.dataset
    if not fit_result.is_least_squares or (smoother := fit_result.smoother) is None:
        return None
    if not dataset.family.is_gaussian:
        return LikelihoodFit(problem, smoother, fitted_parameters, Trait.REDUCES_BIAS in fit_result.remedy.traits)
    return dataset.retry_if_rows_lost(partial(LeastSquaresFit, dataset, smoother, fitted_parameters.coefficients))


class LeastSquaresFit:
    """A Gaussian least-squares fit, with refined coefficients and lazily computed covariances."""

    def __init__(self, dataset: Dataset, smoother: Smoother, coefficients: FloatArray) -> None:
        """Refine `coefficients`, the solver's slopes, against the rows of `dataset` if they are available."""
        self.dataset, self._smoother, moment_batch = dataset, smoother, dataset.moment_batch
        self.coefficients = coefficients
        self.intercept = float(moment_batch.compute_intercepts(coefficients[None, None])[0, 0])
        self.residual_df = dataset.sample_size - len(smoother.eigenvalues) - dataset.nuisance_df
        self.has_rows_at_fit = dataset.has_rows
        if dataset.has_rows and not dataset.is_wide and len(smoother.eigenvalues) and self._should_refine():
            self.coefficients, self.intercept = refine_least_squares(
                moment_batch,
                self.score_transform.directions,
                coefficients,
                partial(dataset.scan_batches, label="Refining"),
            )
        if not dataset.store.owns_rows and dataset.needs_rows_for_covariance:
            # Compute it now: it scans rows that the caller may change or free before it is first used.
            _ = self.default_covariance

    @property
    def slopes(self) -> FloatArray:
        """The same as `coefficients`, for the interface shared with `LikelihoodFit`."""
        return self.coefficients

    @property
    def working_dataset(self) -> Dataset:
        """The same as `dataset`, for the interface shared with `LikelihoodFit`."""
        return self.dataset

    def _should_refine(self) -> bool:
        """Return whether iterative refinement is worth more passes over the rows.

        Rereading a long stream is slow, and a well-conditioned fit already has about 12 correct digits.
        """
        is_long_stream = not self.dataset.is_in_memory and self.dataset.row_count > _MAX_ALWAYS_REFINED_ROWS
        # Absorbing effects has rounded the rows, so refinement cannot recover the last digits.
        return (
            not (is_long_stream or self.dataset.fixed_effects)
            or compute_rounding_error_bound(self.dataset.moment_batch, self.score_transform.directions)
            > _MAX_UNREFINED_ERROR
        )

    @cached_property
    def score_transform(self) -> ScoreTransform:
        """The map from rows to this fit's orthonormal coordinates."""
        return ScoreTransform.from_smoother(self.dataset, self._smoother)

    @cached_property
    def sigma(self) -> float:
        """The residual standard deviation; NaN without residual degrees of freedom."""
        residual_sum_of_squares = compute_squared_error(
            self.dataset.moment_batch.moments.factor, self.coefficients[None, None]
        )[0, 0]
        return math.sqrt(residual_sum_of_squares / self.residual_df) if self.residual_df > 0 else math.nan

    @cached_property
    def default_covariance(self) -> Covariance:
        """The covariance for the `errors` option that was given to the fit."""
        return self.compute_covariance(self.dataset.covariance_type)

    def compute_covariance(self, covariance_type: str) -> Covariance:
        """Return the covariance for `covariance_type`, a value of the `errors` option."""
        return estimate_covariance(self._covariance_input, covariance_type)

    @cached_property
    def _covariance_input(self) -> CovarianceInput:
        """The estimators' input, cached because it keeps the leverages and residuals."""
        return CovarianceInput(self.dataset, self.score_transform, self.coefficients, self.sigma, self.residual_df)

    @property
    def leverages_and_residuals(self) -> tuple[FloatArray, FloatArray] | None:
        """Each row's leverage and residual, if computing the standard errors has cached them."""
        return self._covariance_input.leverages_and_residuals
