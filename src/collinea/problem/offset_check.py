"""Detection of an exposure that is given as the offset without its logarithm."""

from dataclasses import replace

import numpy as np

from collinea.core.arrays import FloatArray
from collinea.core.moment_batch import MomentBatch
from collinea.errors import InputError
from collinea.ledger import LedgerEntry
from collinea.problem.dataset import Dataset
from collinea.problem.factory import create_problem
from collinea.problem.likelihood.likelihood_data import BatchBuilder, LikelihoodData
from collinea.problem.likelihood.offset_advice import describe_offset_scale, is_logarithm
from collinea.remedies.least_squares import solve_least_squares
from collinea.remedies.ridge import Ridge

_NOTICE_DEVIANCE_RATIO, _ERROR_DEVIANCE_RATIO = 1.25, 2.0
"""Thresholds on the deviance with the offset as given, divided by the deviance with the alternative offset."""
_SIGNIFICANT_DIFFERENCE, _DECISIVE_DIFFERENCE = 4.0, 20.0
"""Thresholds on the difference between those two deviances, in units of the dispersion."""
_MAX_LOG_EXPOSURE_RANGE = 30.0
"""Logarithms with a larger range would mean exposures that differ by a factor of 1e13."""
_MAX_FITTED_RANGE = 200.0
"""An offset with a larger range dominates the fit, which then converges slowly if at all."""
_RIDGE_PENALTY = 1e-6
"""Keeps the fits finite under separation, and hardly changes their deviance."""


def check_offset_scale(dataset: Dataset) -> Dataset:
    """Return `dataset`, with a ledger entry if the logarithm of its offset fits far better than the offset does.

    That is an error if the offset's values cannot be logarithms either: they are all integers, or span too much.
    An offset with negative values is compared with no offset, and is never an error.
    """
    offset = dataset.design.response.offset
    if offset is None or is_logarithm(offset):
        return dataset
    values = np.asarray(dataset.loaded_rows[0].offset)
    has_logarithm, has_extreme_range = values.min() >= 0, np.ptp(values) > _MAX_LOG_EXPOSURE_RANGE
    if np.ptp(values) == 0 or not (has_logarithm or has_extreme_range):
        return dataset
    is_implausible = has_extreme_range or not (values % 1).any()
    alternative = np.log(np.maximum(values, values[values > 0].min())) if has_logarithm else np.zeros(len(values))
    min_difference = _SIGNIFICANT_DIFFERENCE if is_implausible else _DECISIVE_DIFFERENCE
    # Null models are cheap and accept nearly every valid offset. Columns or effects may cancel the other offsets.
    for compute_deviance in (_compute_null_deviance, _compute_fitted_deviance)[: 1 if dataset.is_saturated else 2]:
        deviance, alternative_deviance = compute_deviance(dataset, values), compute_deviance(dataset, alternative)
        difference = (deviance - alternative_deviance) * dataset.effective_sample_size / max(alternative_deviance, 1.0)
        if not (deviance > _NOTICE_DEVIANCE_RATIO * alternative_deviance and difference > min_difference):
            return dataset
    message = (
        f"{describe_offset_scale(offset)} It ranges from {values.min():g} to {values.max():g}, and the model fits far "
        f"better {'with its logarithm' if has_logarithm else 'without it'}."
    )
    is_decisive = deviance > _ERROR_DEVIANCE_RATIO * alternative_deviance and difference > _DECISIVE_DIFFERENCE
    if has_logarithm and is_implausible and is_decisive:
        raise InputError(message)
    entry = LedgerEntry("read", message, tuple(offset.columns), urgency="first")
    return dataset.with_ledger_entry(entry)


def _compute_null_deviance(dataset: Dataset, offset: FloatArray) -> float:
    """Return the mean deviance of the offset and an intercept."""
    likelihood_data = LikelihoodData(BatchBuilder(dataset.family), replace(dataset.loaded_rows[0], offset=offset))
    batch, intercept = likelihood_data.batch, likelihood_data.approximate_null_fit[0]
    weight = batch.weight / batch.weight.sum()
    if not dataset.family.has_canonical_log_link:  # The starting intercept is then only approximate.
        from scipy.optimize import brentq

        def compute_score(candidate: float) -> float:
            return float(weight @ (batch.y - dataset.family.apply_inverse_link(offset + candidate)))

        half_width = float(np.ptp(offset)) + _MAX_LOG_EXPOSURE_RANGE
        if compute_score(intercept - half_width) > 0 > compute_score(intercept + half_width):
            intercept = brentq(compute_score, intercept - half_width, intercept + half_width, xtol=1e-3, disp=False)
    return 2 * batch.compute_residuals_in_place(offset + intercept, weight)[0]


def _compute_fitted_deviance(dataset: Dataset, offset: FloatArray) -> float:
    """Return the mean deviance with all columns and effects, which is infinite if the fit does not converge."""
    offset = _residualise_offset(dataset, offset)
    if np.ptp(offset) > _MAX_FITTED_RANGE:
        return _compute_null_deviance(dataset, offset)
    problem = create_problem(dataset, 0).replace_rows(replace(dataset.loaded_rows[0], offset=offset))
    fits = problem.fit_remedy(Ridge(), np.array([[_RIDGE_PENALTY]]))
    deviance = float(problem.compute_losses(problem, [fits])[0][0, 0] / problem.weight_sum[0])
    return deviance if np.isfinite(deviance) else np.inf


def _residualise_offset(dataset: Dataset, offset: FloatArray) -> FloatArray:
    """Return the part of `offset` that the intercept, the effects and the slopes cannot cancel."""
    rows = replace(dataset.loaded_rows[0], y=offset)
    if dataset.fixed_effects:
        rows = dataset.fixed_effects.absorber.demean_rows(rows, np.zeros(rows.width), np.zeros(rows.width))[0]
    moment_batch = MomentBatch.from_statistics(rows.compute_statistics(), dataset.layout)
    slopes = solve_least_squares(moment_batch)
    return rows.y - rows.x @ slopes[0] - moment_batch.compute_intercepts(slopes[None])[0]
