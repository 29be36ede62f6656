"""Classical standard errors, which assume independent noise with the variance that the model implies."""

import math
from dataclasses import dataclass

from collinea.inference.covariance import NORMAL_LIMIT_DF, Covariance
from collinea.inference.covariance_types import CovarianceInput


@dataclass(frozen=True)
class ClassicalEstimator:
    """R's `vcov`: the inverse information matrix. It reads no rows."""

    cautions: tuple[str, ...] = ()
    """Attached to the result, for when this estimator is a fallback."""

    def estimate_covariance(self, inputs: CovarianceInput) -> Covariance:
        """Scale the bread by the family's variance or, for a Gaussian fit, by the residual variance."""
        bread_root = inputs.score_transform.coefficient_map
        if (information := inputs.likelihood_information) is not None:
            return Covariance("classical", bread_root / math.sqrt(information), NORMAL_LIMIT_DF, cautions=self.cautions)
        root = bread_root * (inputs.sigma / math.sqrt(inputs.row_source.weight_sum))
        return Covariance("classical", root, inputs.residual_df, cautions=self.cautions)
