"""Standard errors of a binomial or Poisson fit, from the weighted least squares of its last IRLS step."""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from collinea.core.arrays import FloatArray, compute_thin_svd
from collinea.core.moment_batch import compute_squared_error
from collinea.inference.covariance import Covariance
from collinea.inference.covariance_types import CovarianceInput
from collinea.inference.estimators.registry import estimate_covariance
from collinea.inference.scores import ScoreTransform
from collinea.options import validate_option
from collinea.problem.base import FittedParameters, Problem
from collinea.problem.dataset import Dataset
from collinea.remedies.base import Smoother
from collinea.text import format_compact_number, format_count, format_number

_SINGULAR_VALUE_TOLERANCE = 1e-9
MIN_EVENTS_PER_SLOPE = 10
"""The usual rule of thumb (Peduzzi and others, 1996). With fewer, maximum likelihood overstates effects."""
_OVERDISPERSION_THRESHOLD = 1.2
"""Smallest Pearson dispersion that gets a caution. It must also exceed 1 by three standard errors."""


class LikelihoodFit:
    """An unpenalised binomial or Poisson fit, with lazily computed covariances."""

    has_rows_at_fit = True

    def __init__(
        self, problem: Problem, smoother: Smoother, fitted_parameters: FittedParameters, is_firth: bool = False
    ) -> None:
        """Store the fit. `is_firth` says whether `fitted_parameters` come from Firth's bias-reduced likelihood."""
        self._problem, self._smoother, self.fitted_parameters, self._is_firth = (
            problem,
            smoother,
            fitted_parameters,
            is_firth,
        )
        self.coefficients, self.intercept, self.slopes = (
            fitted_parameters.coefficients,
            fitted_parameters.intercept,
            fitted_parameters.parameters[:-1],
        )
        if not problem.dataset.store.owns_rows and (
            self.working_dataset is None or self.working_dataset.needs_rows_for_covariance
        ):
            # Compute it now: it scans rows that the caller may change or free before it is first used.
            _ = self.default_covariance

    @cached_property
    def working_dataset(self) -> Dataset | None:
        """The weighted least-squares dataset of the last IRLS step; None if it cannot be built."""
        return self._problem.build_working_dataset(self.fitted_parameters)

    @cached_property
    def _covariance_input(self) -> CovarianceInput | None:
        """The estimators' input for `working_dataset`; None if there is none."""
        if (working_dataset := self.working_dataset) is None:
            return None
        moments, slopes, directions = (
            working_dataset.moment_batch.moments,
            self.slopes,
            self._smoother.compute_directions(),
        )
        # Orthonormalise the remedy's directions under the IRLS weights, dropping any that only separated rows span.
        _, singular_values, basis = compute_thin_svd(
            moments.factor[0, :, :-1] @ directions.T / math.sqrt(working_dataset.weight_sum)
        )
        is_kept = singular_values > _SINGULAR_VALUE_TOLERANCE
        score_transform = ScoreTransform(
            basis[is_kept] / singular_values[is_kept, None] @ directions,
            moments.mean[0],
            working_dataset.layout.has_intercept,
            working_dataset.fixed_effects,
        )
        residual_df = working_dataset.sample_size - int(is_kept.sum()) - working_dataset.nuisance_df
        residual_sum_of_squares = compute_squared_error(moments.factor, slopes[None, None])[0, 0]
        return CovarianceInput(
            working_dataset,
            score_transform,
            slopes,
            math.sqrt(residual_sum_of_squares / residual_df) if residual_df > 0 else math.nan,
            residual_df,
        )

    @property
    def score_transform(self) -> ScoreTransform | None:
        """The map from the rows of `working_dataset` to orthonormal coordinates."""
        return self._covariance_input.score_transform if self._covariance_input else None

    @property
    def leverages_and_residuals(self) -> tuple[FloatArray, FloatArray] | None:
        """Each row's leverage and working residual, if computing the standard errors has cached them."""
        return self._covariance_input.leverages_and_residuals if self._covariance_input else None

    @property
    def sigma(self) -> float:
        """The square root of the Pearson dispersion; NaN without a working dataset."""
        return (
            self._covariance_input.sigma * math.sqrt(self._problem.dataset.weight_scale)
            if self._covariance_input
            else math.nan
        )

    @cached_property
    def dispersion(self) -> float | None:
        """The Pearson dispersion of integer counts. None for any other target, where it would depend on the unit."""
        dataset = self._problem.dataset
        if not dataset.family.has_counts or not self.sigma >= 0:
            return None
        return None if np.any(np.asarray(dataset.loaded_rows[0].outcome) % 1) else self.sigma**2

    @cached_property
    def default_covariance(self) -> Covariance:
        """The covariance for the `errors` option that was given to the fit, with the family's cautions."""
        covariance = self.compute_covariance(self._problem.dataset.covariance_type)
        return replace(covariance, cautions=(*covariance.cautions, *self._build_cautions(covariance)))

    def compute_covariance(self, covariance_type: str) -> Covariance:
        """Return the covariance for `covariance_type`, a value of the `errors` option."""
        dataset, covariance_type = self._problem.dataset, validate_option("errors", covariance_type)
        if self._covariance_input is None:
            return Covariance.without_intervals(covariance_type, len(self.coefficients))
        # Firth's fit is used under near-separation, where the residuals carry no information about the variance.
        use_classical = self._is_firth and covariance_type == "robust" and not (dataset.is_grouped or dataset.has_time)
        return estimate_covariance(self._covariance_input, "classical" if use_classical else covariance_type)

    def _build_cautions(self, covariance: Covariance) -> list[str]:
        """Return a caution about overdispersed counts or too few events per slope, if either applies."""
        dataset, slope_count = self._problem.dataset, len(self._smoother.eigenvalues)
        if self._covariance_input is None:
            return []
        if dataset.family.has_counts:
            if not (self.dispersion or 0) > max(
                _OVERDISPERSION_THRESHOLD, 1 + 3 * math.sqrt(2 / max(self._covariance_input.residual_df, 1))
            ):
                return []
            interval_clause = (
                "do not allow for that, and are too narrow" if covariance.kind == "classical" else "allow for that"
            )
            return [
                f"The counts are overdispersed: their variance is {format_number(self.sigma**2)} times that of "
                f"Poisson counts. These intervals {interval_clause}."
            ]
        if (
            dataset.family.has_classes
            and not self._is_firth
            and (event_count := dataset.minority_class_count) < MIN_EVENTS_PER_SLOPE * slope_count
        ):
            return [
                f"There are too few events: the rarer outcome occurs {format_compact_number(event_count)} times, for "
                f"{format_count(slope_count, 'slope')}, where about {MIN_EVENTS_PER_SLOPE} for each are needed. "
                "Maximum likelihood then overstates effects, and Firth's fit or a penalty does better."
            ]
        return []
