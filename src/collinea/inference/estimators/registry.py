"""The estimator for each value of the `errors` option.

To add one, implement `CovarianceEstimator` in a new module of this package and register it in `ESTIMATORS`. A new
`errors` name also needs an entry in `options.CovarianceType`, and a label in `covariance._COVARIANCE_DESCRIPTIONS`.
"""

from collections.abc import Mapping

from collinea.inference.covariance import Covariance
from collinea.inference.covariance_types import CovarianceEstimator, CovarianceInput
from collinea.inference.estimators.classical import ClassicalEstimator
from collinea.inference.estimators.cluster import ClusterEstimator
from collinea.inference.estimators.hac import HACEstimator
from collinea.inference.estimators.heteroskedastic import HC1Estimator, HC3Estimator
from collinea.inference.estimators.robust import RobustEstimator
from collinea.options import validate_option

ESTIMATORS: Mapping[str, CovarianceEstimator] = {
    "robust": RobustEstimator(),
    "classical": ClassicalEstimator(),
    "hc1": HC1Estimator(),
    "hc3": HC3Estimator(),
    "cluster": ClusterEstimator(),
    "hac": HACEstimator(),
}


def estimate_covariance(inputs: CovarianceInput, covariance_type: str) -> Covariance:
    """Validate `covariance_type`, a value of the `errors` option, and run its estimator on `inputs`.

    Without residual degrees of freedom the result has no intervals, except for classical errors in a family that fixes
    the variance. If the rows become unavailable during a scan, the estimator runs again without them.
    """
    covariance_type = validate_option("errors", covariance_type)
    inputs.dataset.validate_covariance_type(covariance_type)
    needs_residuals = covariance_type != "classical" or inputs.likelihood_information is None
    if inputs.residual_df <= 0 and needs_residuals:
        caution = "The fit passes through every row, so no residual is left to show the noise, and no interval holds."
        return Covariance.without_intervals(covariance_type, len(inputs.coefficients), cautions=(caution,))
    return inputs.dataset.retry_if_rows_lost(lambda: ESTIMATORS[covariance_type].estimate_covariance(inputs))
