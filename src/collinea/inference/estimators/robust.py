"""The default, `errors="robust"`, which selects an estimator from the design."""

from dataclasses import replace

from collinea.inference.covariance import Covariance
from collinea.inference.covariance_types import CovarianceEstimator, CovarianceInput
from collinea.inference.estimators.classical import ClassicalEstimator
from collinea.inference.estimators.robust_cluster import RobustBucketEstimator, RobustClusterEstimator
from collinea.inference.estimators.robust_panel import RobustPanelEstimator
from collinea.inference.estimators.robust_rows import RobustRowEstimator
from collinea.inference.estimators.robust_time import RobustTimeEstimator
from collinea.inference.panels import iter_candidate_panels
from collinea.inference.time_series import PeriodStatistics


class RobustEstimator:
    """The estimator that `select_robust_estimator` chooses."""

    def estimate_covariance(self, inputs: CovarianceInput) -> Covariance:
        """Select the estimator for the design of `inputs`, and return its covariance."""
        return select_robust_estimator(inputs).estimate_covariance(inputs)


def select_robust_estimator(inputs: CovarianceInput) -> CovarianceEstimator:
    """Return the robust estimator for the dataset's periods, groups and storage.

    A dataset with `time` may be scanned, since detecting a panel depends on whether the model has time effects.
    """
    dataset = inputs.dataset
    if dataset.has_time:
        periods = PeriodStatistics.from_fit(dataset, inputs.whitened_fit)
        if dataset.is_grouped:
            return RobustPanelEstimator(periods, [inputs], has_declared_groups=True)
        panels = iter_candidate_panels(dataset, periods.has_time_effects(inputs.sigma))
        if groupings := [replace(inputs, dataset=panel) for panel in panels]:
            return RobustPanelEstimator(periods, groupings, has_declared_groups=False)
        return RobustTimeEstimator(periods)
    if dataset.is_grouped:
        return RobustClusterEstimator()
    if dataset.has_bucket_covariance:
        return RobustBucketEstimator()
    if dataset.is_quick_to_scan or (dataset.has_frequency_weights and dataset.has_rows):
        return RobustRowEstimator()
    # Buckets cannot serve frequency weights: they would treat all copies of a row as one observation.
    if dataset.is_in_memory or dataset.has_frequency_weights or len(dataset.store.get_buckets(0).keys) < 2:
        caution = "Robust errors need the rows, which were changed or not kept. These errors assume even noise."
        return ClassicalEstimator(cautions=(caution,))
    return RobustBucketEstimator()
