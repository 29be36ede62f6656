"""The default standard errors for a time series."""

from dataclasses import dataclass

import numpy as np

from collinea.inference.covariance import Covariance
from collinea.inference.covariance_types import CovarianceInput
from collinea.inference.interval_checks import withhold_for_time_series
from collinea.inference.time_series import MIN_PERIOD_COUNT, PeriodStatistics


@dataclass(frozen=True)
class RobustTimeEstimator:
    """A Bartlett-weighted HAC sandwich, with its bias and degrees of freedom derived under AR(1) noise."""

    periods: PeriodStatistics
    """The fit's statistics by period, which selecting the estimator has already computed."""

    def estimate_covariance(self, inputs: CovarianceInput) -> Covariance:
        """Return the covariance with invalid intervals withheld. With too few periods, it has no `corrections`."""
        root = inputs.compute_covariance_root(inputs.adjust_meat(self.periods.meat))
        corrections = None
        if len(self.periods) >= MIN_PERIOD_COUNT:
            corrections = self.periods.compute_corrections(inputs.whitened_fit.contrasts)
            corrections[0] = np.maximum(corrections[0], 1 / inputs.residual_df)
        covariance = Covariance("robust", root, inputs.residual_df, "time", corrections)
        return withhold_for_time_series(covariance, inputs, self.periods)
