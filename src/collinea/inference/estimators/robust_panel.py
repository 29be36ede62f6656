"""The default standard errors for a panel: rows that have both a group and a period."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np

from collinea.core.arrays import FloatArray
from collinea.inference.covariance import Covariance
from collinea.inference.covariance_types import CovarianceInput
from collinea.inference.estimators.robust_cluster import build_cluster_covariance
from collinea.inference.estimators.robust_time import RobustTimeEstimator
from collinea.inference.interval_checks import withhold_for_common_drift
from collinea.inference.panels import ContrastErrors, compute_loewner_upper_bound
from collinea.inference.sandwich import compute_cluster_meat
from collinea.inference.time_series import MATERIAL_VARIANCE_FRACTION, PeriodStatistics


class _ClusterEstimate(NamedTuple):
    """The CR2 estimate under one grouping of the rows."""

    covariance: Covariance
    meat: FloatArray
    """After `CovarianceInput.adjust_meat`."""
    errors: ContrastErrors
    pooled_fraction: FloatArray
    """For each contrast, the fraction of its variance that is pooled."""


@dataclass(frozen=True)
class RobustPanelEstimator:
    """CR2, which assumes independent groups. Where that is doubtful, a contrast takes its HAC error if it is larger."""

    periods: PeriodStatistics
    groupings: Sequence[CovarianceInput]
    """The same fit under each grouping of the rows. Each contrast takes the largest of its clustered errors."""
    has_declared_groups: bool
    """Whether the user gave `groups`. Otherwise the groupings were detected among the predictors."""

    def estimate_covariance(self, inputs: CovarianceInput) -> Covariance:
        """Return the combination of the clustered and HAC covariances, with invalid intervals withheld."""
        contrasts = inputs.whitened_fit.contrasts
        time_covariance = RobustTimeEstimator(self.periods).estimate_covariance(inputs)
        clustered = [_compute_cluster_estimate(grouping) for grouping in self.groupings]
        errors = ContrastErrors.select_largest([estimate.errors for estimate in clustered])
        meat = reduce(compute_loewner_upper_bound, [estimate.meat for estimate in clustered])
        has_common_shock = self.periods.flag_common_shocks(contrasts, inputs.sigma)
        # The pooled variance ignores autocorrelation, and detected groups were never declared to be independent.
        may_miss_common_shock = (clustered[0].pooled_fraction > MATERIAL_VARIANCE_FRACTION) | (
            not self.has_declared_groups
        )
        if not inputs.fixed_effects:  # Unabsorbed group effects inflate sigma, which can mask common shocks.
            may_miss_common_shock |= self.periods.compute_between_fraction(contrasts) > MATERIAL_VARIANCE_FRACTION
        if time_covariance.corrections is not None:
            time_meat = inputs.adjust_meat(self.periods.meat)
            time_errors = ContrastErrors.from_meat(time_meat, time_covariance.corrections, contrasts)
            has_common_shock |= time_errors.is_significantly_larger(errors)
            larger_errors = ContrastErrors.select_largest([errors, time_errors])
            min_df = np.minimum(errors.degrees_of_freedom, time_errors.degrees_of_freedom)
            errors_without_shock = np.where(may_miss_common_shock, larger_errors, errors)
            errors = ContrastErrors(*np.where(has_common_shock, (larger_errors.se, min_df), errors_without_shock))
            meat = compute_loewner_upper_bound(meat, time_meat)
        covariances = [estimate.covariance for estimate in clustered]
        if not (has_common_shock | may_miss_common_shock).any():
            return covariances[0]
        # `meat` bounds every estimator's meat, so the errors of linear combinations cover all of them too.
        covariance = Covariance(
            "robust",
            inputs.compute_covariance_root(meat),
            inputs.residual_df,
            robust_to="panel",
            corrections=errors.compute_corrections(meat, contrasts),
            withheld_indices=tuple(sorted({index for source in covariances for index in source.withheld_indices})),
            cautions=tuple(dict.fromkeys(caution for source in covariances for caution in source.cautions)),
        )
        return withhold_for_common_drift(
            covariance, inputs, self.periods, has_common_shock, time_covariance, covariances[0]
        )


def _compute_cluster_estimate(inputs: CovarianceInput) -> _ClusterEstimate:
    """Return the CR2 estimate for the groups of `inputs.row_source`."""
    meat, contrasts = compute_cluster_meat(inputs.row_source, inputs.whitened_fit), inputs.whitened_fit.contrasts
    covariance = build_cluster_covariance(inputs, meat)
    assert covariance.corrections is not None
    adjusted_meat = inputs.adjust_meat(meat.matrix, meat.singleton_projection)
    errors = ContrastErrors.from_meat(adjusted_meat, covariance.corrections, contrasts)
    return _ClusterEstimate(covariance, adjusted_meat, errors, meat.compute_pooled_fraction(contrasts))
