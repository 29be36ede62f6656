"""The default standard errors for groups, and for rows pooled into buckets: CR2 (Bell and McCaffrey, 2002)."""

from collinea.inference.covariance import Covariance
from collinea.inference.covariance_types import CovarianceInput
from collinea.inference.estimators.small_sample import build_satterthwaite_covariance
from collinea.inference.interval_checks import withhold_for_nickell_bias, withhold_for_single_cluster
from collinea.inference.sandwich import SandwichMeat, compute_bucket_meat, compute_cluster_meat


class RobustClusterEstimator:
    """CR2 by group, with Satterthwaite degrees of freedom."""

    def estimate_covariance(self, inputs: CovarianceInput) -> Covariance:
        """Return the covariance clustered by group, with invalid intervals withheld."""
        return build_cluster_covariance(inputs, compute_cluster_meat(inputs.row_source, inputs.whitened_fit))


class RobustBucketEstimator:
    """CR2 by bucket, for independent rows that are costly or impossible to scan again."""

    def estimate_covariance(self, inputs: CovarianceInput) -> Covariance:
        """Return the covariance from the buckets' sufficient statistics."""
        meat = compute_bucket_meat(inputs.row_source, inputs.whitened_fit)
        return build_satterthwaite_covariance(inputs, meat, "rows")


def build_cluster_covariance(inputs: CovarianceInput, meat: SandwichMeat) -> Covariance:
    """Return the covariance for the groups' CR2 `meat`, with invalid intervals withheld."""
    covariance = build_satterthwaite_covariance(inputs, meat, "groups")
    covariance = withhold_for_single_cluster(covariance, inputs, meat)
    return withhold_for_nickell_bias(covariance, inputs, meat)
