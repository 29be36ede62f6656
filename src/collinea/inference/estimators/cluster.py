"""Conventional cluster-robust standard errors (CR1)."""

from collinea.inference.covariance import Covariance
from collinea.inference.covariance_types import CovarianceInput
from collinea.inference.estimators.small_sample import build_low_df_cautions, compute_adjusted_root
from collinea.inference.sandwich import sum_scores_by_group

_MIN_RELIABLE_DF = 9
"""The degrees of freedom of ten groups. Fewer get a caution."""


class ClusterEstimator:
    """R's `vcovCL(type="HC1")`, with G − 1 degrees of freedom for G groups. With absorbed effects it follows fixest."""

    def estimate_covariance(self, inputs: CovarianceInput) -> Covariance:
        """Return the covariance from the outer products of each group's summed scores."""
        score_sums = sum_scores_by_group(inputs.row_source, inputs.whitened_fit)
        if fixed_effects := inputs.fixed_effects:
            # As in fixest, effects that are nested in the groups use no degrees of freedom.
            cluster_count, rank = fixed_effects.informative_cluster_count, len(inputs.score_transform.directions)
            residual_df = inputs.informative_sample_size - rank - 1 - fixed_effects.unnested_effect_count
        else:
            cluster_count, residual_df = len(score_sums), inputs.residual_df
        root = compute_adjusted_root(inputs, score_sums.T @ score_sums, cluster_count, residual_df)
        degrees_of_freedom = float(cluster_count - 1)
        cautions = build_low_df_cautions(degrees_of_freedom, _MIN_RELIABLE_DF, "groups")
        return Covariance("cluster", root, degrees_of_freedom, cautions=cautions)
