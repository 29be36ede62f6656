"""Advice for the goal "explain": which coefficients can be reported, and what to do about the others."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from collinea.advice.advice import (
    Advice,
    choose_singular_or_plural,
    describe_collinearity,
    format_column_names,
    has_no_signal,
)
from collinea.advice.coefficient_findings import (
    describe_focus_columns,
    get_reportable_columns,
    iter_coefficient_findings,
)
from collinea.diagnosis.dependency import Dependency, select_columns_to_drop
from collinea.diagnosis.diagnosis import Diagnosis
from collinea.diagnosis.measures import SMALL_EFFECT
from collinea.ledger import format_row_numbers
from collinea.model.model import Model
from collinea.remedies.base import Remedy, Trait
from collinea.remedies.least_squares import LeastSquares
from collinea.remedies.reductions import Drop
from collinea.studies.comparison import Comparison
from collinea.text import (
    choose_plural_form,
    format_compact_number,
    format_count,
    format_list,
    format_number,
    format_percent,
)

_MIN_LARGE_ERROR_INCREASE, _MIN_DERIVED_COLUMN_R2 = 0.25, 0.95
_CAUSALITY_CAVEAT = "None of this shows cause: a coefficient describes these rows, with the other columns held fixed."
_NEW_ROWS_CAVEAT = "Only new rows in which the tied columns vary apart can separate their effects."


class _Recommendation(NamedTuple):
    """The next step: the remedy to fit (if any), its description, its limitations and the options that it needs."""

    remedy: Remedy | None
    text: str
    caveats: tuple[str, ...] = ()
    option_overrides: dict[str, Any] = {}  # noqa: RUF012


def build_explanation_advice(
    diagnosis: Diagnosis,
    comparison: Comparison,
    get_stable_ridge: Callable[[], Model | None],
    protected: tuple[str, ...],
) -> Advice:
    """Build the advice for the goal "explain".

    `get_stable_ridge` is a callback because that fit is expensive and not always needed. `protected` columns are never
    proposed for dropping.
    """
    headline, findings, recommendation = _build_conclusion(diagnosis, comparison, get_stable_ridge, protected)
    if diagnosis.focus:
        headline, findings = describe_focus_columns(diagnosis), [headline, *findings]
    reportable = {*get_reportable_columns(diagnosis, "determined"), *get_reportable_columns(diagnosis, "imprecise")}
    return Advice(
        "explain",
        headline,
        recommendation.remedy,
        recommendation.text,
        tuple(findings),
        (*recommendation.caveats, _CAUSALITY_CAVEAT),
        option_overrides=recommendation.option_overrides,
        may_quote=tuple(name for name in dict.fromkeys(diagnosis.focus + diagnosis.columns) if name in reportable),
        may_not_quote=diagnosis.unquotable + (diagnosis.constant_columns if diagnosis.absorbed else ()),
    )


def _build_conclusion(
    diagnosis: Diagnosis,
    comparison: Comparison,
    get_stable_ridge: Callable[[], Model | None],
    protected: tuple[str, ...],
) -> tuple[str, list[str], _Recommendation]:
    """Return the headline, the findings and the recommendation."""
    unreportable, collinearity_text = diagnosis.major_unquotable, describe_collinearity(diagnosis)
    without_interval = diagnosis.get_columns_with_verdict("separated") or diagnosis.get_columns_with_verdict(
        "unreliable"
    )
    if without_interval or diagnosis.separation:
        findings, other_unreportable = (
            list(iter_coefficient_findings(diagnosis)),
            [name for name in unreportable if name not in without_interval],
        )
        findings.insert(
            0 if other_unreportable else 1,
            f"{collinearity_text} Do not quote {format_column_names(diagnosis, other_unreportable)} either."
            if other_unreportable
            else collinearity_text,
        )
        if diagnosis.separation:
            return diagnosis.separation, findings, _recommend_for_separation(diagnosis, comparison, get_stable_ridge)
        headline = (
            f"Do not quote {format_column_names(diagnosis, without_interval, 8)}: no interval holds, and no remedy "
            "would give one."
        )
        return (
            headline,
            findings,
            _Recommendation(None, "Change the model or the data as the notice explains, and analyse again."),
        )
    if not unreportable:
        harmless_note = f" With {format_count(diagnosis.rows, 'row')}, every coefficient is still known well enough."
        return (
            collinearity_text + harmless_note if diagnosis.ties else collinearity_text,
            list(iter_coefficient_findings(diagnosis)),
            _recommend_unpenalised_fit(diagnosis, comparison),
        )

    secondary_findings = [*_describe_opposite_signs(diagnosis), *_describe_remedy_disagreement(diagnosis, comparison)]
    findings = list(iter_coefficient_findings(diagnosis, _describe_combinations(diagnosis), secondary_findings))
    names_text = (
        f"{format_column_names(diagnosis, unreportable, 8)} "
        f"{choose_singular_or_plural(diagnosis, unreportable, 'by itself', 'separately')}"
    )
    subject = (
        "any single coefficient"
        if len(unreportable) == len(diagnosis.columns) > 8 or diagnosis.is_saturated
        else names_text
    )
    headline = f"{collinearity_text} Do not quote {subject}: the data do not say how to divide the effect."
    if diagnosis.focus and set(diagnosis.focus).isdisjoint(unreportable):
        recommendation = _recommend_unpenalised_fit(diagnosis, comparison)
        only_controls_collinear = all(set(diagnosis.focus).isdisjoint(d.columns) for d in diagnosis.ties)
        prefix = "Ties among the controls do no harm. " if only_controls_collinear else ""
        return headline, findings, recommendation._replace(text=prefix + recommendation.text)
    # Without signal, the best ridge is stable only because it shrinks every coefficient to nearly zero.
    return (
        headline,
        findings,
        _recommend_remedy(diagnosis, (lambda: None) if has_no_signal(comparison) else get_stable_ridge, protected),
    )


def _recommend_unpenalised_fit(diagnosis: Diagnosis, comparison: Comparison) -> _Recommendation:
    """Recommend Firth's fit if it was compared, and otherwise the unpenalised fit."""
    if firth := _find_firth_remedy(comparison):
        return _Recommendation(firth, "With so few events, report Firth's fit, which has less bias:")
    if diagnosis.crowded:
        return _Recommendation(
            LeastSquares(), "Collect more rows, or use fewer columns. Until then, report the intervals:"
        )
    centred_vifs = [d.vif_after_centring for d in diagnosis.dependencies if d.vif_after_centring is not None]
    text = f"Report {diagnosis.family.unpenalised_fit_name} as it is"
    if centred_vifs:
        text += (
            ", or centre the columns first (center=True), which gives the same fit with a VIF of "
            f"{format_number(max(centred_vifs), 2)}"
        )
    return _Recommendation(LeastSquares(), f"{text}:")


def _find_firth_remedy(comparison: Comparison) -> Remedy | None:
    return next(
        (outcome.remedy for outcome in comparison.values() if Trait.REDUCES_BIAS in outcome.remedy.traits), None
    )


def _recommend_for_separation(
    diagnosis: Diagnosis, comparison: Comparison, get_stable_ridge: Callable[[], Model | None]
) -> _Recommendation:
    """Recommend the first that applies: Firth's fit, the finite unpenalised coefficients, or the stable ridge."""
    separating_names = diagnosis.get_display_names(diagnosis.separated_by)
    text = f"Check that {format_list(separating_names)} did not follow from the target."
    if len(separating_names) > 2 or not set(diagnosis.rare).isdisjoint(diagnosis.separated_by):
        text = "Few rows are often separated by chance, by many columns or by rare levels."
    recommend = partial(
        _Recommendation, caveats=("Any finite number for a separated column comes from the remedy's assumption.",)
    )
    if firth := _find_firth_remedy(comparison):
        return recommend(firth, f"{text} For finite estimates with intervals, use Firth's fit:")
    if len(diagnosis.get_columns_with_verdict("separated", "not estimable")) < len(diagnosis.columns):
        return recommend(
            LeastSquares(), f"{text} Report the other coefficients as they are, and those rows by their count:"
        )
    if (model := get_stable_ridge()) and model.tuning:
        remedy, ridge_text = _describe_stable_ridge(model)
        return recommend(remedy, f"{text} If you need a number for each column, use {ridge_text}:")
    return recommend(None, text)


def _recommend_remedy(
    diagnosis: Diagnosis, get_stable_ridge: Callable[[], Model | None], protected: tuple[str, ...]
) -> _Recommendation:
    """Recommend how to handle unreportable collinear columns.

    In order of preference: drop redundant columns, centre polynomial terms, keep the unpenalised fit if there are focus
    columns, or use the stable ridge.
    """
    columns_of_interest = set(diagnosis.focus) & set(diagnosis.major_unquotable) or set(diagnosis.major_unquotable)
    dependencies = [
        d
        for group in diagnosis.groups
        for d in group.dependencies
        if d.is_major and columns_of_interest & set(d.columns)
    ]
    if redundant_columns := select_columns_to_drop(
        [d for d in dependencies if d.is_identity], (*protected, *diagnosis.focus)
    ):
        return _recommend_dropping(diagnosis, dependencies, redundant_columns)
    if polynomial_dependencies := [d for d in dependencies if d.kind == "powers or products"]:
        centred_vif = max(d.vif_after_centring or 1.0 for d in polynomial_dependencies)
        text = (
            "Centre the columns before forming their powers and products, and their VIF falls to "
            f"{format_number(centred_vif, 2)}."
        )
        if len(polynomial_dependencies) < len(dependencies):
            text += " Then analyse again."
        text += " With a formula, center=True does it:"
        caveat = "After centring, a lower-order coefficient is the slope at the mean, and no longer at zero."
        return _Recommendation(LeastSquares(), text, (caveat,), {"center": True})
    preamble = "Quote the combination. " if _describe_combinations(diagnosis) or diagnosis.lag_sums else ""
    if diagnosis.is_spectrum:
        preamble += "They can still predict together (goal='predict'). "
    elif diagnosis.is_saturated:
        preamble += "Ask for a short list (goal='select'). "
    if (
        any(2 < len(d.columns) <= 5 and d.r2 > _MIN_DERIVED_COLUMN_R2 and not d.factor_by_level for d in dependencies)
        and not diagnosis.is_spectrum
    ):
        preamble += "If one column is computed from the others, drop it. "
    if diagnosis.focus:  # Penalising only the columns collinear with a focus column would shift their effect to it.
        return _Recommendation(
            LeastSquares(),
            (
                f"{preamble}Dropping or shrinking its partners would credit it with their effect, so report its "
                "whole interval:"
            ),
            (_NEW_ROWS_CAVEAT,),
        )
    if not ((model := get_stable_ridge()) and model.tuning and model.tuning.steady):
        text = f"{preamble}No ridge penalty steadies the single coefficients without spoiling the fit."
        if diagnosis.is_saturated or diagnosis.is_spectrum:
            return _Recommendation(None, text, (_NEW_ROWS_CAVEAT,))
        return _Recommendation(
            LeastSquares(),
            f"{text} Report {diagnosis.family.unpenalised_fit_name}, with its wide intervals:",
            (_NEW_ROWS_CAVEAT,),
        )
    remedy, ridge_text = _describe_stable_ridge(model)
    bias_caveat = "A stabilised coefficient is biased: it reflects an assumption, and stable remedies can disagree."
    return _Recommendation(
        remedy, f"{preamble}If you need a number for each column, use {ridge_text}:", (bias_caveat, _NEW_ROWS_CAVEAT)
    )


def _recommend_dropping(
    diagnosis: Diagnosis, dependencies: list[Dependency], redundant_columns: list[str]
) -> _Recommendation:
    text = (
        f"{format_column_names(diagnosis, redundant_columns)} can be computed from other columns. Drop "
        f"{choose_singular_or_plural(diagnosis, redundant_columns, 'it', 'them')}, or combine the parts into one index:"
    )
    if exception_rows := sorted({row for d in dependencies for row in d.exceptions}):
        text = (
            f"Correct {format_row_numbers(exception_rows)} first, if "
            f"{'it is a slip' if len(exception_rows) == 1 else 'they are slips'}. {text}"
        )
    caveat = "The remaining coefficients absorb the dropped column's effect, and so change their meaning."
    return _Recommendation(Drop(*redundant_columns), text, (caveat,))


def _describe_stable_ridge(model: Model) -> tuple[Remedy, str]:
    """Return the stable ridge's remedy, and a phrase with its penalty and its cost in cross-validated error."""
    assert model.tuning and model.remedy and model.setting
    tuning, remedy = model.tuning, model.remedy
    ridge_text = f"{remedy.replace_parameters(lam=None).label} with a penalty of {format_compact_number(model.setting)}"
    if tuning.best >= tuning.chosen:
        return remedy, f"{ridge_text}, which is stable and also predicts best"
    cost_text = f"{format_percent(tuning.cost)} more" if tuning.has_visible_cost else "no more"
    high_cost_clause = ", a heavy price" if tuning.cost > _MIN_LARGE_ERROR_INCREASE else ""
    return (
        remedy,
        f"{ridge_text}, which is stable and costs {cost_text} held-out {tuning.family.error_name}{high_cost_clause}",
    )


def _find_near_collinear_columns(diagnosis: Diagnosis) -> list[str]:
    """Return the entangled columns that are in no identity, so that their coefficients reflect more than rounding."""
    identity_columns = {name for dependency in diagnosis.ties if dependency.is_identity for name in dependency.columns}
    return [
        name
        for name in diagnosis.major_unquotable
        if diagnosis.verdicts[name] == "entangled" and name not in identity_columns
    ]


def _describe_opposite_signs(diagnosis: Diagnosis) -> list[str]:
    if diagnosis.is_spectrum or not (
        flipped := [name for name in _find_near_collinear_columns(diagnosis) if name in diagnosis.opposite_signs]
    ):
        return []
    sign_clause = choose_plural_form(flipped, "has a sign opposite to its", "have signs opposite to their")
    return [
        f"{format_list(flipped, 3)} {sign_clause} own correlation. If you know a sign or a size, bounds (lower=, "
        "upper=) or a prior bring that knowledge in."
    ]


def _describe_combinations(diagnosis: Diagnosis) -> list[str]:
    """Return findings for up to two precisely estimated linear combinations of unreportable columns, focus first."""
    unreportable, focus = set(diagnosis.major_unquotable), set(diagnosis.focus)
    precise_combinations = [
        c for group in diagnosis.groups for c in group.combinations if c.is_precise and unreportable & c.weights.keys()
    ]
    return [
        f"The data do determine {c.text}."
        for c in sorted(precise_combinations, key=lambda c: focus.isdisjoint(c.weights))[:2]
    ]


def _describe_remedy_disagreement(diagnosis: Diagnosis, comparison: Comparison) -> list[str]:
    """Report the collinear coefficient on which the best remedies disagree most, if substantially."""
    column_indices = [diagnosis.layout.index_by_name[name] for name in _find_near_collinear_columns(diagnosis)]
    outcomes = [
        outcome
        for outcome in comparison.values()
        if outcome.tied and Trait.CHANGES_COLUMNS not in outcome.remedy.traits
    ]
    outcomes = [outcome for outcome in outcomes if not outcome.stability.separated]
    if not column_indices or len(outcomes) < 2 or diagnosis.focus:
        return []
    bootstrap_means = np.array([outcome.stability.mean[column_indices] for outcome in outcomes])
    k = int(np.ptp(bootstrap_means, axis=0).argmax())
    low, high = outcomes[bootstrap_means[:, k].argmin()], outcomes[bootstrap_means[:, k].argmax()]
    if np.ptp(bootstrap_means[:, k]) < SMALL_EFFECT * (diagnosis.family.link_sd or comparison.baseline.train_rmse):
        return []
    j = column_indices[k]
    extremes = (
        f"{format_number(outcome.stability.mean[j] / outcome.model.sd[j])} under {outcome.label}"
        for outcome in (low, high)
    )
    return [
        f"Remedies that predict equally well disagree on {diagnosis.columns[j]}: it averages {' and '.join(extremes)}."
    ]
