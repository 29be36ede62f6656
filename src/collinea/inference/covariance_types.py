"""The types that all covariance estimators share: the `CovarianceEstimator` protocol and its input."""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from collinea.core.arrays import FloatArray
from collinea.inference.covariance import Covariance
from collinea.inference.sandwich import can_compute_exact_df
from collinea.inference.scores import RowSource, ScoreTransform, WhitenedFit
from collinea.problem.dataset import Dataset
from collinea.problem.fixed_effects import FixedEffects

PERFECT_FIT_TOLERANCE = 1e-9
"""Residual sd, as a fraction of the target's sd, below which the residuals are only rounding error."""


class CovarianceEstimator(Protocol):
    """One method of computing standard errors. `estimators/registry.py` maps each `errors` name to one."""

    def estimate_covariance(self, inputs: CovarianceInput) -> Covariance:
        """Return the covariance of the slopes and the intercept of the fit that `inputs` describes."""


@dataclass(eq=False)
class CovarianceInput:
    """A least-squares fit, or the weighted least squares at a likelihood fit's last step.

    An estimator passes `row_source` and `whitened_fit` to a function that sums the scores into a sandwich meat, and
    passes the meat to `compute_covariance_root`, which applies the bread.
    """

    dataset: Dataset
    """For selecting an estimator and for `interval_checks`. Estimators use `row_source` and the other members."""
    score_transform: ScoreTransform
    coefficients: FloatArray
    """The slopes, shape (columns,)."""
    sigma: float
    """The residual standard deviation."""
    residual_df: float
    leverages_and_residuals: tuple[FloatArray, FloatArray] | None = None
    """Cached by the robust row estimator for in-memory data, so that influence diagnostics need no second pass."""

    @property
    def row_source(self) -> RowSource:
        """The rows to scan."""
        return self.dataset

    @property
    def fixed_effects(self) -> FixedEffects | None:
        """The absorbed effects, if any."""
        return self.dataset.fixed_effects

    @property
    def likelihood_information(self) -> float | None:
        """The Fisher information of each whitened coordinate if the family fixes the variance; None if Gaussian."""
        return None if self.dataset.family.is_gaussian else self.dataset.weight_sum * self.dataset.weight_scale

    @property
    def informative_sample_size(self) -> float:
        """The sample size, excluding rows that are the only one in an absorbed level."""
        singleton_count = self.fixed_effects.is_singleton.sum() if self.fixed_effects else 0
        return self.dataset.sample_size - singleton_count

    @cached_property
    def whitened_fit(self) -> WhitenedFit:
        """The picklable part of the fit, which computes the scores of a batch of rows."""
        dataset = self.dataset
        nuisance_count = max(dataset.nuisance_df, 1) if self._has_row_units else 1
        has_exact_df = can_compute_exact_df(dataset.row_count, len(self.score_transform.directions) + nuisance_count)
        return WhitenedFit(
            self.score_transform,
            self.coefficients,
            dataset.weight_sum,
            dataset.has_frequency_weights,
            has_exact_df,
            self._shared_effects_per_df / (1 + self._shared_effects_per_df),
        )

    def compute_covariance_root(self, meat: FloatArray) -> FloatArray:
        """Apply the bread to `meat`, shape (coordinates, coordinates), and return a `Covariance.root`.

        The symmetric square root is used because its rows stay closest to the coordinate axes, for which
        `Covariance.corrections` are computed.
        """
        eigenvalues, eigenvectors = np.linalg.eigh(meat / self.dataset.weight_sum)
        symmetric_root = (eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))) @ eigenvectors.T
        return symmetric_root @ self.score_transform.coefficient_map

    def adjust_meat(self, meat: FloatArray, singleton_projection: FloatArray | float = 0.0) -> FloatArray:
        """Return a robust `meat` plus the variance that the residuals do not show.

        That variance comes from absorbed effects that span clusters, from imputation, and from the directions in
        `singleton_projection` (see `SandwichMeat`), which take the pooled variance.
        """
        transform = self.score_transform
        meat = meat * (1 + self._shared_effects_per_df)
        if (imputation_root := self.dataset.imputation_variance_root) is not None:
            centred_root = imputation_root - np.outer(imputation_root[:, -1], np.append(transform.centre[:-1], 0.0))
            whitened_root = centred_root @ transform.column_map
            meat = meat + self.dataset.weight_sum * whitened_root.T @ whitened_root
        return meat + self.sigma**2 * singleton_projection

    @property
    def _has_row_units(self) -> bool:
        """Whether the robust sandwich sums over single rows, as opposed to groups, periods or buckets."""
        return not (self.dataset.is_grouped or self.dataset.has_time or self.dataset.has_bucket_covariance)

    @property
    def _shared_effects_per_df(self) -> float:
        """Absorbed effects that span clusters, per residual degree of freedom. Like columns, they shrink residuals."""
        # Errors by row need no such correction: each row's leverage includes that of the absorbed effects.
        if not self.fixed_effects or self._has_row_units:
            return 0.0
        return self.fixed_effects.cross_cluster_effect_count / self.residual_df
