"""Advice for the goal "predict"."""

from dataclasses import replace

import numpy as np

from collinea.advice.advice import (
    Advice,
    describe_collinearity,
    describe_cv_errors,
    describe_step_without_model,
    format_error_with_interval,
    has_no_signal,
    is_collinear,
    is_error_outlier_dominated,
)
from collinea.diagnosis.diagnosis import Diagnosis
from collinea.model.model import Model
from collinea.remedies.base import Trait
from collinea.remedies.reductions import ColumnReduction
from collinea.resampling.study import MAX_EQUIVALENT_ERROR_RATIO
from collinea.studies.comparison import ERROR_TOLERANCE, Comparison, RemedyOutcome
from collinea.text import capitalise_first_letter, format_compact_number, format_count, format_number, format_percent

_MIN_UNPENALISED_ROWS_PER_COLUMN = 10
"""The usual rule of thumb. The prediction error of least squares is then at most 5% above the minimum possible."""


def build_prediction_advice(diagnosis: Diagnosis, comparison: Comparison) -> Advice:
    """Build the advice for the goal "predict", with a caveat on out-of-sample error if fixed effects are absorbed."""
    advice = _build_base_advice(diagnosis, comparison)
    if not diagnosis.absorbed:
        return advice
    absorbed_fraction = diagnosis.absorbed_rank / diagnosis.rows
    error_inflation = ((1 + absorbed_fraction) / (1 - absorbed_fraction)) ** (
        0.5 if diagnosis.family.is_gaussian else 1
    )
    caveat = (
        f"Errors are those{diagnosis.within_suffix}, with each effect fitted to the same rows. For a new row of a "
        f"known level, expect about {error_inflation:.2f} times as much. A new level gets no prediction."
    )
    return replace(advice, limits=(caveat, *advice.limits))


def _is_within_error_margin(outcome: RemedyOutcome, reference: RemedyOutcome, comparison: Comparison) -> bool:
    """Return whether the error of `outcome` is at most 1% above that of `reference`, or is zero up to rounding."""
    rounding_error = (
        comparison.family.convert_deviance_to_error(np.array(ERROR_TOLERANCE**2)) * comparison.baseline.error
    )
    return bool(outcome.error <= max(MAX_EQUIVALENT_ERROR_RATIO * reference.error, rounding_error))


def _choose_simplest_near_best(diagnosis: Diagnosis, comparison: Comparison) -> RemedyOutcome:
    """Return the simplest remedy whose error is equivalent to the best.

    The order of preference is the unpenalised fit (given enough rows), component methods (for spectra), ridge, other
    remedies with a grouping effect, and then the rest.
    """
    # For a binary target, the count of the rarer outcome determines the information.
    effective_rows = diagnosis.rows if diagnosis.events is None else diagnosis.events
    has_enough_rows = effective_rows - diagnosis.absorbed_rank >= _MIN_UNPENALISED_ROWS_PER_COLUMN * diagnosis.rank
    preferred_traits = [Trait.HAS_VALID_P_VALUES] if has_enough_rows else []
    if diagnosis.is_spectrum:
        preferred_traits.append(Trait.USES_COMPONENTS)
    preferred_traits += [Trait.HAS_GROUPING_EFFECT | Trait.FILTERS_SPECTRUM, Trait.HAS_GROUPING_EFFECT, Trait.NONE]
    best = comparison[comparison.best]
    near_best = [
        outcome
        for outcome in comparison.values()
        if not outcome.separated and _is_within_error_margin(outcome, best, comparison)
    ] or [best]
    return min(
        near_best,
        key=lambda outcome: (
            [traits in outcome.remedy.traits for traits in preferred_traits].index(True),
            outcome.error,
        ),
    )


def _build_base_advice(diagnosis: Diagnosis, comparison: Comparison) -> Advice:
    """Build the prediction advice without the caveat on fixed effects."""
    best, baseline, collinearity_text = (
        comparison[comparison.best],
        comparison.baseline,
        describe_collinearity(diagnosis),
    )
    if best.separated:
        return Advice("predict", describe_cv_errors(comparison), None, "Compare a penalised remedy, such as ridge.")
    if has_no_signal(comparison):
        prefix = "" if is_error_outlier_dominated(comparison) else "Nothing predicts. "
        headline = prefix + describe_cv_errors(comparison)
        return Advice("predict", headline, None, describe_step_without_model(comparison), (collinearity_text,))
    outcome = _choose_simplest_near_best(diagnosis, comparison)
    instruction, pronoun = f"Use {_format_label_with_setting(outcome.model)},", "it"
    if isinstance(outcome.remedy, ColumnReduction):  # Its label is already an imperative.
        instruction, pronoun = f"{capitalise_first_letter(_format_label_with_setting(outcome.model))},", "doing so"
    elif Trait.HAS_VALID_P_VALUES in outcome.remedy.traits:
        instruction = f"Do nothing: use {outcome.label},"
    reason = f"{pronoun} predicts best" if outcome is best else "no remedy predicts more than 1% better"
    if outcome.error > MAX_EQUIVALENT_ERROR_RATIO * best.error:
        reason = f"{pronoun} predicts exactly, but for rounding"
    auc_clause = f", with an AUC of {outcome.auc:.3f}" if outcome.auc else ""
    headline = (
        f"{instruction} since {reason}. Its held-out {diagnosis.family.error_name} is "
        f"{format_error_with_interval(outcome)}{auc_clause}, against {format_number(baseline.error)} for "
        f"{baseline.label}."
    )
    findings = [f"The folds vary too much to be sure of any gain over {baseline.label}."] if baseline.tied else []
    if outcome.test is not None:
        findings.append(
            f"On the test set it is {format_number(diagnosis.family.convert_deviance_to_error(outcome.test.deviance))}."
        )
    findings += _describe_conventional_remedy(diagnosis, comparison, outcome)
    if not is_collinear(diagnosis):
        return Advice("predict", headline, outcome.remedy, "Fit it:", (*findings, collinearity_text))
    has_example_dependency = diagnosis.ties and not diagnosis.is_spectrum
    domain_clause = (
        f"keep the pattern, such as {diagnosis.ties[0].format_equation(5)}"
        if has_example_dependency
        else "are like these"
    )
    limits = (
        (f"The error holds only for rows that {domain_clause}. For others, only new data of their kind will do."),
        "Predicting well does not make single coefficients of tied columns meaningful.",
    )
    step = "Fit it, and screen new rows with Model.check:"
    return Advice("predict", headline, outcome.remedy, step, (*findings, collinearity_text), limits)


def _describe_conventional_remedy(diagnosis: Diagnosis, comparison: Comparison, advised: RemedyOutcome) -> list[str]:
    """Compare `advised` with the conventional choice: a component method for spectra, otherwise the unpenalised fit."""
    trait = Trait.USES_COMPONENTS if diagnosis.is_spectrum else Trait.HAS_VALID_P_VALUES
    conventional = [
        candidate for candidate in comparison.values() if trait in candidate.remedy.traits and not candidate.separated
    ]
    if not conventional or trait in advised.remedy.traits or not advised.error > 0:
        return []
    outcome = min(conventional, key=lambda candidate: candidate.error)
    if _is_within_error_margin(outcome, advised, comparison):
        return [f"{capitalise_first_letter(_format_label_with_setting(outcome.model))} does as well here."]
    error_ratio = outcome.error / advised.error
    increase_text = (
        f"{format_percent(error_ratio - 1)} more" if error_ratio < 2 else f"{format_number(error_ratio, 2)} times the"
    )
    uncertainty_clause = ", though these rows cannot make that sure" if outcome.tied else ""
    return [
        f"{capitalise_first_letter(_format_label_with_setting(outcome.model))} has {increase_text} "
        f"{diagnosis.family.error_name}{uncertainty_clause}."
    ]


def _format_label_with_setting(model: Model) -> str:
    if model.setting is None or not model.tuning:
        return model.label
    if model.tuning.is_count:
        return (
            f"{model.label} with {format_count(model.setting, 'variable' if model.method == 'select' else 'component')}"
        )
    return f"{model.label} with a penalty of {format_compact_number(model.setting, 2)}"
