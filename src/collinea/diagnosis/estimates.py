"""The parts of a diagnosis that come from the unpenalised fit."""

import math
from dataclasses import replace

import numpy as np

from collinea.core.arrays import FloatArray, invert_nonzero
from collinea.core.rowspace import RowSpace
from collinea.design.response import is_count_like
from collinea.diagnosis.diagnosis import Diagnosis
from collinea.diagnosis.measures import compute_variance_inflation
from collinea.inference.covariance_types import PERFECT_FIT_TOLERANCE
from collinea.inference.fit import LeastSquaresFit, build_unpenalised_fit
from collinea.inference.influence import compute_row_diagnostics
from collinea.inference.likelihood import LikelihoodFit
from collinea.inference.scores import ScoreTransform
from collinea.problem.base import FittedParameters, Problem
from collinea.problem.dataset import Dataset
from collinea.problem.factory import create_problem
from collinea.remedies.least_squares import LeastSquares, build_least_squares_smoother

UnpenalisedFit = LeastSquaresFit | LikelihoodFit
_NEAR_PERFECT_FIT_TOLERANCE = 0.02
"""Residual sd as a fraction of the target's sd. Other measurements rarely predict a measured target this closely."""
_CORRELATION_THRESHOLD_BOUNDS = (0.1, 0.5)
"""A correlation is clear beyond two standard errors, clipped to the range from Cohen's small to his large effect."""
_MAX_SORTED_OUTCOME_CHANGES = 3
"""Changes of outcome between consecutive rows in a file of cases followed by controls, or in two such files."""
_MIN_STRONG_AUTOCORRELATION = 0.3
"""At this autocorrelation, with an equally autocorrelated column, a variance is underestimated by about a fifth."""


def check_count_target(dataset: Dataset) -> list[str]:
    """Return a list with a notice if the target looks like a count and is Gaussian only by default."""
    response = dataset.design.response
    if response.is_family_explicit or not dataset.family.is_gaussian or not dataset.is_quick_to_scan:
        return []
    if (sample := dataset.unabsorbed.get_sample()) is None:
        return []
    if not is_count_like((sample.y + (0.0 if sample.offset is None else sample.offset)).round(9)):
        return []
    return [
        f"{dataset.layout.target} looks like a count, and a linear model can predict less than zero for it. "
        "If it counts events, use a Poisson model (family='poisson')."
    ]


def check_binary_target(dataset: Dataset) -> list[str]:
    """Return a list with a notice if a Gaussian target has only two distinct values."""
    sample = dataset.unabsorbed.get_sample() if dataset.family.is_gaussian and dataset.is_quick_to_scan else None
    if sample is None or len(np.unique(sample.y[:50])) > 2 or len(np.unique(sample.y)) != 2:
        return []
    return [
        f"{dataset.layout.target} takes only two values, so this model is linear in the probability. "
        "Its predictions can fall outside the range of those two, which a logistic model's cannot."
    ]


def add_estimates(diagnosis: Diagnosis, dataset: Dataset) -> tuple[Diagnosis, UnpenalisedFit]:
    """Fit the unpenalised model, and return `diagnosis` with its estimates, together with the fit."""
    problem = create_problem(dataset, 0)
    fitted_parameters = problem.finalize_fit(fit_result := problem.describe_fit(LeastSquares()))
    fit = build_unpenalised_fit(problem, fit_result, fitted_parameters)
    assert fit is not None
    covariance, get_names = fit.default_covariance, dataset.layout.get_names
    estimable = diagnosis.estimable & np.isfinite(fit.coefficients)
    coef = np.where(estimable, fit.coefficients, np.nan)
    interval = covariance.compute_intervals(fit.coefficients, estimable)
    notices = diagnosis.notices
    if dataset.family.is_gaussian and fit.sigma < _NEAR_PERFECT_FIT_TOLERANCE * dataset.moment_batch.sd[0, -1]:
        adverb = "exactly" if fit.sigma < PERFECT_FIT_TOLERANCE * dataset.moment_batch.sd[0, -1] else "almost exactly"
        notices += (f"The columns give {diagnosis.target} {adverb}. Check that it was not computed from them.",)
    correlation = _compute_target_correlations(problem)
    correlation_se = 1 / math.sqrt(dataset.moment_batch.sample_size[0])
    # A small correlation is also clear at three standard errors, if the coefficient's interval excludes zero.
    is_significant = (np.abs(correlation) > 3 * correlation_se) & (interval[:, 0] * interval[:, 1] > 0)
    is_clear = is_significant | (np.abs(correlation) > np.clip(2 * correlation_se, *_CORRELATION_THRESHOLD_BOUNDS))
    diagnosis = replace(
        diagnosis,
        coef=coef,
        se=np.where(estimable, covariance.se[:-1], np.nan),
        interval=interval,
        p_value=np.where(estimable, covariance.compute_p_values(fit.coefficients), np.nan),
        residual_sd=fit.sigma,
        errors=covariance.kind,
        errors_description=covariance.description,
        cautions=(*covariance.cautions, *notices),
        notices=notices,
        verdicts=dict.fromkeys(get_names(covariance.withheld_indices), "unreliable"),
        opposite_signs=get_names(np.flatnonzero(is_clear & (coef * correlation < 0))),
    )
    return diagnosis if dataset.family.is_gaussian else _add_likelihood_diagnostics(
        diagnosis, dataset, fit, fitted_parameters
    ), fit


def _add_likelihood_diagnostics(
    diagnosis: Diagnosis, dataset: Dataset, fit: UnpenalisedFit, fitted_parameters: FittedParameters
) -> Diagnosis:
    """Add the dispersion, the separation and the VIFs of the Fisher information to `diagnosis`.

    A separated column has no such VIF, and keeps that of the unweighted columns.
    """
    diagnosis = replace(diagnosis, dispersion=fit.dispersion if isinstance(fit, LikelihoodFit) else None)
    if (working_dataset := fit.working_dataset) is not None:
        space = RowSpace.from_moment_batch(working_dataset.moment_batch)
        vif = compute_variance_inflation(
            working_dataset.moment_batch,
            space,
            space.compute_estimable_mask(),
            dataset.moment_batch.centre_if_implicit_intercept().layout.has_intercept,
        )
        diagnosis = replace(diagnosis, inflation=vif.replace_infinite(diagnosis.inflation))
    separation, layout = fitted_parameters.separation, dataset.layout
    # Separation by absorbed effects alone, as in a level with a constant outcome, leaves every verdict valid.
    if separation is None or (layout.absorbed and not separation.is_divergent_column.any()):
        return diagnosis
    separated_columns = layout.get_names(np.flatnonzero(separation.is_divergent_column))
    return replace(
        diagnosis,
        verdicts=diagnosis.verdicts | dict.fromkeys(separated_columns, "separated"),
        separated_by=layout.get_names(np.flatnonzero(separation.direction[:-1])) or separated_columns,
        separation=separation.format_description(layout, dataset.family, dataset.row_count),
    )


def add_row_diagnostics(diagnosis: Diagnosis, dataset: Dataset, fit: UnpenalisedFit | None) -> tuple[Diagnosis, bool]:
    """Return `diagnosis` with influence and autocorrelation, and whether a high-leverage row could mask an identity."""
    working_dataset, score_transform = (
        (fit.working_dataset, fit.score_transform)
        if fit
        else (dataset, ScoreTransform.from_smoother(dataset, build_least_squares_smoother(dataset.moment_batch)))
    )
    if working_dataset is None or score_transform is None or not working_dataset.has_rows:
        return diagnosis, False
    slopes = np.zeros(len(diagnosis.columns)) if fit is None else fit.slopes
    se = np.nan_to_num(diagnosis.se, nan=np.inf)
    row_diagnostics = compute_row_diagnostics(
        working_dataset, score_transform, slopes, se, diagnosis.estimable, fit.leverages_and_residuals if fit else None
    )
    # 3/√n is three standard errors of the sample autocorrelation of independent residuals.
    is_strong = row_diagnostics.autocorrelation > max(_MIN_STRONG_AUTOCORRELATION, 3 / math.sqrt(dataset.row_count))
    is_unmodelled = is_strong and not (dataset.has_time or dataset.is_grouped or _is_sorted_by_target(dataset))
    diagnosis = replace(
        diagnosis,
        influential_rows=row_diagnostics.influential_rows,
        autocorrelation=row_diagnostics.autocorrelation,
        has_unmodelled_autocorrelation=is_unmodelled,
    )
    return diagnosis, row_diagnostics.has_high_leverage_rows


def _is_sorted_by_target(dataset: Dataset) -> bool:
    """Return whether the rows are sorted by the target, which by itself makes the residuals autocorrelated.

    A monotonic series that changes in most rows does not count as sorted.
    """
    if (sample := dataset.get_sample()) is None:
        return False
    steps = np.diff(sample.y if sample.outcome is None else sample.outcome)
    if dataset.family.has_classes:
        return bool(np.count_nonzero(steps) <= _MAX_SORTED_OUTCOME_CHANGES)
    return bool(((steps >= 0).all() or (steps <= 0).all()) and np.count_nonzero(steps) < len(steps) / 2)


def _compute_target_correlations(problem: Problem) -> FloatArray:
    """Return each column's correlation with the residuals of the null model."""
    moment_batch = problem.moment_batch
    if moment_batch.likelihood is None:
        return (
            moment_batch.statistics.gram[0, -1]
            * invert_nonzero(moment_batch.sd[0] * moment_batch.sd[0, -1] * moment_batch.weight_sum)
        )[:-1]
    return moment_batch.null_gradient[0] * invert_nonzero(
        moment_batch.inverse_scale[0] * moment_batch.sd[0, :-1] * problem.score_fit(problem, None).rmse
    )
