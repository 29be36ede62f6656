"""Conventional heteroskedasticity- and autocorrelation-consistent (HAC) standard errors."""

from collinea.inference.covariance import Covariance
from collinea.inference.covariance_types import CovarianceInput
from collinea.inference.estimators.small_sample import build_low_df_cautions, compute_adjusted_root
from collinea.inference.time_series import PeriodStatistics

_MIN_RELIABLE_DF = 4
"""The degrees of freedom of about a dozen periods. Fewer get a caution."""


class HACEstimator:
    """Newey and West's estimator; or Driscoll and Kraay's, if several rows share a period."""

    def estimate_covariance(self, inputs: CovarianceInput) -> Covariance:
        """Return the Bartlett-weighted covariance, with up to 1.5·periods/bandwidth degrees of freedom."""
        periods = PeriodStatistics.from_fit(inputs.row_source, inputs.whitened_fit)
        period_count = len(periods)
        root = compute_adjusted_root(inputs, periods.meat, period_count, inputs.residual_df)
        degrees_of_freedom = float(min(inputs.residual_df, 1.5 * period_count / periods.bandwidth, period_count - 1))
        cautions = build_low_df_cautions(degrees_of_freedom, _MIN_RELIABLE_DF, "times")
        return Covariance("hac", root, degrees_of_freedom, cautions=cautions)
