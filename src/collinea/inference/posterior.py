"""The posterior covariance under Gaussian priors."""

import math

import numpy as np

from collinea.core.arrays import compute_r_factor
from collinea.inference.covariance import NORMAL_LIMIT_DF, Covariance
from collinea.inference.fit import build_unpenalised_fit
from collinea.inference.scores import ScoreTransform
from collinea.problem.base import Problem
from collinea.remedies.base import FitResult, expand_index_coefficients
from collinea.remedies.least_squares import LeastSquares


def compute_posterior_covariance(problem: Problem, fit_result: FitResult) -> Covariance | None:
    """Return the posterior covariance of `fit_result`, or None if its remedy has no posterior.

    Outside the Gaussian family it is the Laplace approximation. With groups, time, uneven sampling weights or counts,
    the likelihood's contribution is replaced by the unpenalised fit's robust covariance where that is available.
    """
    if (posterior := fit_result.posterior) is None or not np.isfinite(fit_result.reduced_solutions).all():
        return None
    dataset = problem.dataset
    directions = expand_index_coefficients(posterior.directions, fit_result.index_positions, fit_result.index_weights)
    working_dataset = problem.build_working_dataset(problem.finalize_fit(fit_result)) or dataset
    score_transform = ScoreTransform(
        directions, working_dataset.moment_batch.moments.mean[0], dataset.layout.has_intercept
    )
    root = score_transform.coefficient_map * (posterior.noise_sd / math.sqrt(dataset.weight_sum))
    root[len(directions) :] /= math.sqrt(working_dataset.weight_sum / dataset.weight_sum)
    residual_df = dataset.sample_size - int(fit_result.moment_batch.rank[0]) - dataset.nuisance_df
    model_covariance = Covariance(
        "posterior", root, residual_df if residual_df > 0 and dataset.family.is_gaussian else NORMAL_LIMIT_DF
    )
    needs_robust_errors = (
        dataset.is_grouped or dataset.has_time or dataset.has_weighting_design_effect or dataset.family.has_counts
    )
    if not needs_robust_errors or dataset.is_saturated or fit_result.column_change_formatters:
        return model_covariance

    # The posterior mean is a linear shrinkage of the unpenalised fit. Propagate that fit's robust covariance through
    # the shrinkage, and add the prior's contribution.
    unpenalised_result = problem.describe_fit(LeastSquares())
    unpenalised_fit = build_unpenalised_fit(problem, unpenalised_result, problem.finalize_fit(unpenalised_result))
    assert unpenalised_fit is not None
    robust_covariance = unpenalised_fit.default_covariance
    whitened_prior = posterior.prior_rows @ root[: len(directions), :-1].T / posterior.noise_sd
    prior_root = whitened_prior @ root[: len(directions)]
    shrinkage_map = (
        np.eye(root.shape[1]) - np.pad(posterior.prior_rows.T / posterior.noise_sd, ((0, 1), (0, 0))) @ prior_root
    )
    degrees_of_freedom = float(np.nanmin(np.append(robust_covariance.compute_se_and_df()[1][:-1], residual_df)))
    root = compute_r_factor(np.vstack([robust_covariance.root @ shrinkage_map, prior_root]))
    return Covariance(
        "posterior",
        root,
        degrees_of_freedom,
        withheld_indices=robust_covariance.withheld_indices,
        cautions=robust_covariance.cautions,
    )
