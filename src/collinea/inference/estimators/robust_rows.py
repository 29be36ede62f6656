"""The default standard errors for independent rows."""

from collinea.inference.covariance import Covariance
from collinea.inference.covariance_types import CovarianceInput
from collinea.inference.estimators.small_sample import build_satterthwaite_covariance
from collinea.inference.sandwich import compute_row_meat


class RobustRowEstimator:
    """HC3 times (n − k)/n, with Satterthwaite degrees of freedom."""

    def estimate_covariance(self, inputs: CovarianceInput) -> Covariance:
        """Return the covariance from one pass over the rows, and cache `inputs.leverages_and_residuals`."""
        meat, inputs.leverages_and_residuals = compute_row_meat(
            inputs.row_source, inputs.whitened_fit, leverage_power=1, with_df=True
        )
        # HC3 divides by (1 − leverage)², which overstates the variance by about the mean leverage, k/n.
        unbiased_meat = meat._replace(matrix=meat.matrix * inputs.residual_df / inputs.informative_sample_size)
        return build_satterthwaite_covariance(inputs, unbiased_meat, "rows")
