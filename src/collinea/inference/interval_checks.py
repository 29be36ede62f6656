"""The conditions under which a robust confidence interval is invalid, and is withheld.

Each `withhold_*` function returns `covariance` with the affected slopes added to `withheld_indices` and an explanation
added to `cautions`, or unchanged if no slope is affected.
"""

from dataclasses import replace

import numpy as np

from collinea.core.arrays import BoolArray
from collinea.inference.covariance import Covariance
from collinea.inference.covariance_types import PERFECT_FIT_TOLERANCE, CovarianceInput
from collinea.inference.sandwich import SandwichMeat
from collinea.inference.time_series import MATERIAL_VARIANCE_FRACTION, MIN_PERIOD_COUNT, PeriodStatistics
from collinea.text import format_list

_MAX_BIAS_IN_SE = 0.5
"""Largest tolerated bias, in standard errors. Beyond it, a 95% interval would miss over 8% of the time."""
_SPURIOUS_REGRESSION_CLAUSE = "and unrelated series that drift look related"


def withhold_for_single_cluster(covariance: Covariance, inputs: CovarianceInput, meat: SandwichMeat) -> Covariance:
    """Withhold the intervals of slopes that one cluster determines, as with a single treated group.

    Their variance is the pooled one, which omits the noise between clusters. That is valid only for terms that every
    cluster has, such as its own effect.
    """
    if meat.has_unit_effects and meat.singleton_rank % meat.unit_count == 0:
        return covariance
    is_withheld = meat.compute_pooled_fraction(inputs.whitened_fit.contrasts) > MATERIAL_VARIANCE_FRACTION
    if meat.has_unit_effects:
        for variable in set(inputs.dataset.with_detected_variables.layout.variable_by_column.values()):
            is_withheld[list(variable.columns)] &= len(variable.columns) + 1 < meat.unit_count
    return _withhold_intervals(covariance, inputs, is_withheld, "One group cannot show how much groups vary by chance")


def withhold_for_nickell_bias(covariance: Covariance, inputs: CovarianceInput, meat: SandwichMeat) -> Covariance:
    """Withhold the intervals of slopes that are biased by a lagged target in a model with unit effects.

    A unit's estimated effect contains its later noise, so the demeaned lag is correlated with the noise (Nickell,
    1981). `meat` shows whether the predictors include unit effects.
    """
    fixed_effects, lag_columns = inputs.fixed_effects, inputs.dataset.target_lag_columns
    if not (lag_columns and (fixed_effects or meat.has_unit_effects)):
        return covariance
    unit_effect_count = max(
        fixed_effects.rank - fixed_effects.cross_cluster_effect_count if fixed_effects else 0,
        meat.unit_count if meat.has_unit_effects else 0,
    )
    effects_per_row = unit_effect_count / inputs.dataset.sample_size
    persistence = inputs.coefficients[lag_columns].sum()
    score_bias = inputs.sigma**2 * effects_per_row / max(1 - persistence, 2 * effects_per_row)
    directions = inputs.score_transform.directions
    slope_biases = score_bias * directions[:, lag_columns].sum(axis=1) @ directions
    return _withhold_intervals(
        covariance,
        inputs,
        np.abs(slope_biases) > _MAX_BIAS_IN_SE * covariance.se[:-1],
        "A lag of the target is biased beside the groups' own effects, unless each group has many more times",
        "It takes an estimator for dynamic panels, such as Arellano and Bond's.",
    )


def withhold_for_time_series(covariance: Covariance, inputs: CovarianceInput, periods: PeriodStatistics) -> Covariance:
    """Apply the first of these checks that flags a contrast: single period, nonstationary residuals, trend.

    The last two are skipped for a perfect fit, whose residuals are rounding error.
    """
    contrasts = inputs.whitened_fit.contrasts
    if (is_single := (len(periods) < MIN_PERIOD_COUNT) | periods.flag_single_period_contrasts(contrasts)).any():
        return withhold_for_single_period(covariance, inputs, is_single)
    if inputs.sigma < PERFECT_FIT_TOLERANCE * inputs.dataset.moment_batch.sd[0, -1]:
        return covariance
    if (is_nonstationary := periods.flag_nonstationary(contrasts)).any():
        return withhold_for_nonstationary_residuals(covariance, inputs, periods, is_nonstationary)
    return withhold_for_trend(covariance, inputs, periods)


def withhold_for_single_period(covariance: Covariance, inputs: CovarianceInput, is_flagged: BoolArray) -> Covariance:
    """Withhold the intervals of the contrasts in `is_flagged`, which single periods determine."""
    return _withhold_intervals(covariance, inputs, is_flagged, "One time cannot show how much times vary by chance")


def withhold_for_nonstationary_residuals(
    covariance: Covariance, inputs: CovarianceInput, periods: PeriodStatistics, is_flagged: BoolArray
) -> Covariance:
    """Withhold the intervals of the contrasts in `is_flagged`, which depend on nonstationary period means."""
    reason = f"The residuals wander (their autocorrelation is about {min(periods.autocorrelation, 0.99):.2f})"
    advice = _build_drift_advice(inputs, periods)
    return _withhold_intervals(covariance, inputs, is_flagged, f"{reason}, {_SPURIOUS_REGRESSION_CLAUSE}", advice)


def withhold_for_trend(covariance: Covariance, inputs: CovarianceInput, periods: PeriodStatistics) -> Covariance:
    """Withhold the intervals of slopes that would change materially if a linear trend were added to the model."""
    return _withhold_intervals(
        covariance,
        inputs,
        _flag_trend_sensitive(covariance, inputs, periods),
        f"Allowing for a trend over time would change the estimates, {_SPURIOUS_REGRESSION_CLAUSE}",
        _build_drift_advice(inputs, periods),
    )


def withhold_for_common_drift(
    covariance: Covariance,
    inputs: CovarianceInput,
    periods: PeriodStatistics,
    has_common_shock: BoolArray,
    time_covariance: Covariance,
    cluster_covariance: Covariance,
) -> Covariance:
    """Withhold the intervals of a panel's slopes that depend on a drift common to the groups.

    Only contrasts flagged in `has_common_shock` are candidates. `time_covariance` and `cluster_covariance` are the two
    estimates that `covariance` combines, each after its own checks.
    """
    slope_count = len(inputs.coefficients)
    is_withheld_over_time = np.isin(np.arange(slope_count), time_covariance.withheld_indices)
    between_fraction = periods.compute_between_fraction(inputs.whitened_fit.contrasts[:, :slope_count])
    varies_only_by_period = between_fraction > 1 - MATERIAL_VARIANCE_FRACTION
    # Where time effects would remove a trend's bias, compare that bias with the narrower, clustered interval.
    is_trend_sensitive = ~varies_only_by_period & _flag_trend_sensitive(cluster_covariance, inputs, periods)
    is_drifting = has_common_shock[:slope_count] & (is_withheld_over_time | is_trend_sensitive)
    reason = f"The groups move together over time, {_SPURIOUS_REGRESSION_CLAUSE}"
    advice = "Absorb the times' effects too, to compare the groups with each other."
    covariance = _withhold_intervals(covariance, inputs, is_drifting & ~varies_only_by_period, reason, advice)
    advice = "If only these times matter, as in an experiment, give groups= without time=."
    return _withhold_intervals(covariance, inputs, is_drifting & varies_only_by_period, reason, advice)


def _flag_trend_sensitive(covariance: Covariance, inputs: CovarianceInput, periods: PeriodStatistics) -> BoolArray:
    """Flag the slopes that a linear trend would shift materially, relative to their intervals under `covariance`."""
    is_estimable = np.ones(len(inputs.coefficients), dtype=bool)
    half_widths = covariance.compute_intervals(0 * inputs.coefficients, is_estimable)[:, 1]
    return periods.flag_trend_sensitive(inputs.score_transform.coefficient_map[:, :-1], half_widths)


def _build_drift_advice(inputs: CovarianceInput, periods: PeriodStatistics) -> str:
    """Return a sentence that suggests how to respecify a model whose series drift."""
    dataset = inputs.dataset
    if not dataset.family.is_gaussian:
        return "Add the time, or the target's own lag, as a predictor."
    if len(periods) == dataset.row_count or not dataset.is_quick_to_scan:
        is_column_used = np.count_nonzero(inputs.score_transform.directions, axis=0) > 0
        return f"Fit the changes from one time to the next: {dataset.build_differenced_formula(is_column_used)}"
    return "For a panel, give groups= too."


def _withhold_intervals(
    covariance: Covariance, inputs: CovarianceInput, is_withheld: BoolArray, reason: str, advice: str = ""
) -> Covariance:
    """Withhold the slopes flagged in `is_withheld`, and add a caution made of `reason` and `advice`.

    `is_withheld` may have one entry for each contrast; entries after the slopes are ignored.
    """
    indices = np.flatnonzero(is_withheld[: len(inputs.coefficients)]).tolist()
    if not indices:
        return covariance
    caution = f"{reason}, so no interval holds for {format_list(inputs.dataset.layout.get_names(indices), 8)}."
    return replace(
        covariance,
        withheld_indices=tuple(sorted({*covariance.withheld_indices, *indices})),
        cautions=(*covariance.cautions, f"{caution} {advice}" if advice else caution),
    )
