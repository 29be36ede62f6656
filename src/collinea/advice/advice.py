"""The `Advice` result, and the findings and checks that all goals share."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from collinea.diagnosis.diagnosis import Diagnosis
from collinea.diagnosis.measures import HIGH_VIF
from collinea.limits import MIN_COMMON_LEVEL_ROWS
from collinea.remedies.base import Remedy
from collinea.resampling.study import MAX_EQUIVALENT_ERROR_RATIO
from collinea.result import Result
from collinea.studies.comparison import Comparison
from collinea.studies.cv_score import CrossValidationScore
from collinea.studies.shortlist import Shortlist
from collinea.text import (
    capitalise_first_letter,
    choose_plural_form,
    format_count,
    format_interval,
    format_list,
    format_number,
    format_percent,
)

_MAX_EQUIVALENT_ERROR_RATIO = 1.05
"""Cross-validated errors within 5% of the best are described as equal."""
_MIN_NOTABLE_VIF, _MIN_OUTLIER_ERROR_RATIO = 2.0, 3.0
_MIN_NOTABLE_ABSORBED_FRACTION = 1 - 1 / HIGH_VIF
"""Absorbing this fraction of a column's variance inflates its coefficient's variance as much as `HIGH_VIF` does."""


@dataclass(frozen=True, repr=False, eq=False)
class Advice(Result):
    """The recommendation for one goal.

    Attributes:
        headline, findings: The conclusion, and the findings that support it.
        limits, notices: The limitations of the advice, and the warnings to read before it.
        remedy: The remedy to fit, or None.
        step, call: The next step as text, and as code. `next_step` joins both.
        may_quote, may_not_quote: Columns, by whether their coefficients can be reported.
        shortlist: The selected variables, for the goal "select".

    Example:
        >>> import collinea as cl
        >>> advice = cl.analyze(cl.datasets.diabetes(), "target", "predict").advice
        >>> advice.call
        "cl.fit(data, 'target')"
    """

    goal: str
    headline: str
    remedy: Remedy | None
    """The remedy to fit, or None if no model is worth fitting."""
    step: str
    findings: tuple[str, ...] = ()
    limits: tuple[str, ...] = ()
    """Limitations that remain after following the advice."""
    notices: tuple[str, ...] = ()
    """Warnings that are shown before the headline."""
    may_quote: tuple[str, ...] = ()
    may_not_quote: tuple[str, ...] = ()
    shortlist: Shortlist | None = None
    option_overrides: Mapping[str, Any] = field(default_factory=dict)
    """Options to pass to `fit` together with `remedy`."""
    call: str = ""
    """The Python code or shell command that fits `remedy`."""

    @property
    def next_step(self) -> str:
        return f"{self.step} {self.call}".strip()

    def as_columns(self) -> Mapping[str, Any]:
        texts_by_kind = {"notice": self.notices, "headline": (self.headline,), "finding": self.findings}
        texts_by_kind |= {"next step": (self.next_step,), "limit": self.limits}
        kinds, texts = zip(*((kind, text) for kind, texts in texts_by_kind.items() for text in texts))
        return {"kind": kinds, "text": texts}

    def as_fields(self) -> Mapping[str, Any]:
        remedy_field = {"remedy": self.remedy and repr(self.remedy)}
        other_fields = self._get_fields("next_step call findings limits notices may_quote may_not_quote shortlist")
        return (
            self._get_fields("goal headline")
            | remedy_field
            | other_fields
            | {"method": self.remedy and self.remedy.name}
        )


def collect_notices(diagnosis: Diagnosis, goal: str = "explain") -> list[str]:
    """Return the warnings that could invalidate the conclusion.

    Cautions that concern only intervals are included if `goal` is "explain" or some column is unreliable.
    """
    notices = [str(entry) for entry in diagnosis.ledger if entry.urgency == "first"]
    if diagnosis.has_unmodelled_autocorrelation:
        notices.append(
            f"Residuals are autocorrelated in row order ({diagnosis.autocorrelation:.2f} from one row to the "
            "next). If the rows are in time order, give time=; if they come in groups, give groups=. Until then, "
            "intervals and errors are too optimistic."
        )
    notices += (
        diagnosis.cautions
        if goal == "explain" or diagnosis.get_columns_with_verdict("unreliable")
        else diagnosis.notices
    )
    return [*notices, diagnosis.separation] if diagnosis.separation and goal != "explain" else notices


def is_collinear(diagnosis: Diagnosis) -> bool:
    """Return whether the design is saturated, has a major dependency, or has an entangled column."""
    return diagnosis.is_saturated or bool(diagnosis.ties or diagnosis.get_columns_with_verdict("entangled"))


def format_column_names(diagnosis: Diagnosis, columns: Collection[str], max_names: int = 6) -> str:
    return format_list(diagnosis.get_display_names(columns), max_names)


def choose_singular_or_plural(diagnosis: Diagnosis, columns: Collection[str], singular: str, plural: str) -> str:
    """Return the form that agrees with the display names of `columns`. Several levels of one factor are plural."""
    display_names = diagnosis.get_display_names(columns)
    return plural if len(display_names) > 1 or " levels of " in display_names[0] else singular


def describe_collinearity(diagnosis: Diagnosis) -> str:
    """Summarise the design's collinearity, or its absence, for a headline."""
    shape = f"{format_count(len(diagnosis.columns), 'column')} and {format_count(diagnosis.rows, 'row')}"
    if diagnosis.is_saturated:
        return f"With {shape}, every column is tied to the others{diagnosis.within_suffix}."
    if not (dependencies := diagnosis.ties):
        if entangled := [
            name for name in diagnosis.get_columns_with_verdict("entangled") if name in diagnosis.major_unquotable
        ]:
            verb = choose_singular_or_plural(diagnosis, entangled, "is", "are")
            return (
                f"{format_column_names(diagnosis, entangled)} {verb} largely explained by many other columns together."
            )
        if diagnosis.crowded:
            return (
                f"There are too few rows: with {shape}, unrelated columns would have VIFs of about "
                f"{format_number(diagnosis.chance_vif, 2)} too. No dependency stands out."
            )
        minor_columns = {name for d in diagnosis.dependencies if d.standing == "minor" for name in d.columns}
        vifs = diagnosis.inflation.between_variables[diagnosis.estimable & ~diagnosis.layout.build_mask(minor_columns)]
        scope_clause = (
            " among different variables" if any(d.standing == "internal" for d in diagnosis.dependencies) else ""
        )
        vif_clause = (
            f": the largest VIF{scope_clause}{diagnosis.within_suffix} is {format_number(vifs.max(), 2)}"
            if len(vifs)
            else ""
        )
        return f"There is no collinearity to remedy{vif_clause}."
    if diagnosis.is_spectrum and not dependencies[0].is_identity:
        return (
            f"The {len(diagnosis.columns):,} columns are near-duplicates, with 95% of their variance in "
            f"{format_count(diagnosis.effective_rank, 'direction')}{diagnosis.within_suffix}."
        )
    unreportable = set(diagnosis.major_unquotable)
    main_dependency = next((d for d in dependencies if not unreportable.isdisjoint(d.columns)), dependencies[0])
    other_count = len(dependencies) - 1
    others_clause = (
        f", and there {'is' if other_count == 1 else 'are'} "
        f"{format_count(other_count, 'more dependency', 'more dependencies')}"
    )
    collinear_clause = (
        f"{format_list(main_dependency.variables)} are "
        f"tied{' exactly' if main_dependency.exact else ''}{diagnosis.within_suffix}"
    )
    statement = main_dependency.format_equation() if main_dependency.nested_names else collinear_clause
    return f"{statement}{others_clause if other_count > 0 else ''}."


def describe_small_sample(diagnosis: Diagnosis) -> list[str]:
    """Return a finding if a high p/n ratio alone inflates the VIFs, unless `describe_collinearity` already says so."""
    if (
        diagnosis.is_saturated
        or diagnosis.chance_vif < _MIN_NOTABLE_VIF
        or (diagnosis.crowded and not is_collinear(diagnosis))
    ):
        return []
    return [
        f"There are few rows: {diagnosis.rows:,} for {format_count(diagnosis.rank, 'column')}. That alone gives VIFs "
        f"of about {format_number(diagnosis.chance_vif, 2)}, and widens every interval."
    ]


def describe_minor_dependencies(diagnosis: Diagnosis) -> list[str]:
    """Return at most one finding, covering the dependencies and factor levels that involve only a few rows."""
    minor_dependencies = [d for d in diagnosis.dependencies if d.standing == "minor" and d.multiples]
    rare_levels = diagnosis.rare
    clauses = []
    if minor_dependencies:
        example = min(minor_dependencies, key=lambda dependency: (not dependency.exact, len(dependency.text)))
        clauses.append(
            f"{format_count(len(minor_dependencies), 'coincidence')} among rare values or gaps "
            f"({'as in ' if len(minor_dependencies) > 1 else ''}{example.text})"
        )
    if rare_levels:
        levels_text = format_list(rare_levels) if len(rare_levels) <= 2 else format_count(len(rare_levels), "level")
        clauses.append(
            f"{levels_text}, with under {MIN_COMMON_LEVEL_ROWS} rows{' each' if len(rare_levels) > 1 else ''}"
        )
    return [f"Set aside as slight: {'; and '.join(clauses)}."] if clauses else []


def describe_absorbed_variance(diagnosis: Diagnosis) -> list[str]:
    """Return findings on columns whose variance the fixed effects mostly or fully absorb. No remedy can restore it."""
    if not diagnosis.absorbed:
        return []
    subject = f"The effects of {format_list(diagnosis.absorbed_factors)}"
    fully_absorbed = diagnosis.constant_columns
    findings = []
    if fully_absorbed:
        slope_clause = choose_plural_form(fully_absorbed, "its slope is", "their slopes are")
        findings.append(f"{subject} absorb {format_list(fully_absorbed, 8)} whole, so {slope_clause} not estimable.")
    mostly_absorbed = [
        name
        for name in diagnosis.get_columns_with_verdict("imprecise", "entangled")
        if diagnosis.absorbed[name] >= _MIN_NOTABLE_ABSORBED_FRACTION
    ]
    if mostly_absorbed := sorted(mostly_absorbed, key=lambda name: -diagnosis.absorbed[name]):
        fractions_text = format_list(
            [f"{format_percent(diagnosis.absorbed[name])} of {name}" for name in mostly_absorbed], 4
        )
        findings.append(
            f"{'They also take' if fully_absorbed else f'{subject} take'} most of the variance: {fractions_text}. Only "
            "the rest can show a slope, which widens "
            f"{choose_plural_form(mostly_absorbed, 'that interval', 'those intervals')}."
        )
    return findings


def describe_cv_errors(comparison: Comparison) -> str:
    """Summarise which remedies have the lowest cross-validated error, and how that compares with the baseline's."""
    best, baseline = comparison[comparison.best], comparison.baseline
    if best.separated:
        return f"No remedy has a finite fit in every fold, so none can be scored against {baseline.label}."
    baseline_clause = f"against {format_number(baseline.error)} for {baseline.label}"
    if aucs := [outcome.auc for outcome in comparison.values() if outcome.auc and (outcome.tied or outcome is best)]:
        baseline_clause += f", with an AUC of {'up to ' if len(aucs) > 1 else ''}{max(aucs):.3f}"
    min_error_clause = f"least held-out {baseline.family.error_name} is {format_number(best.error)}, {baseline_clause}"
    if is_error_outlier_dominated(comparison):
        return (
            f"Some held-out row is predicted wildly: the {min_error_clause}, although the fit to all rows is good. "
            "That row must lie far from all others in some column."
        )
    if has_no_signal(comparison):
        return f"No remedy predicts clearly better than {baseline.label}: the {min_error_clause}."
    if baseline.tied:
        return f"The {min_error_clause}, but the folds vary too much to be sure of the gain."
    tied_outcomes = [comparison[key] for key in comparison.tied]
    low, high = (format_number(extreme(outcome.error for outcome in tied_outcomes)) for extreme in (min, max))
    error_clause = (
        f"held-out {best.family.error_name} is {low if low == high else f'{low} to {high}'}, {baseline_clause}"
    )
    if len(tied_outcomes) == 1:
        return f"{capitalise_first_letter(best.label)} predicts best: its {error_clause}."
    if len(tied_outcomes) == len(comparison):
        are_equivalent = max(outcome.error for outcome in tied_outcomes) <= _MAX_EQUIVALENT_ERROR_RATIO * best.error
        verdict = "All remedies predict equally well" if are_equivalent else "These rows cannot tell the remedies apart"
        return f"{verdict}: {error_clause}."
    return (
        f"{capitalise_first_letter(format_list([outcome.label for outcome in tied_outcomes]))} tie for best: "
        f"{error_clause}."
    )


def format_error_with_interval(score: CrossValidationScore) -> str:
    return f"{format_number(score.error)} (95% interval {format_interval(*score.interval)})"


def is_error_outlier_dominated(comparison: Comparison) -> bool:
    """Return whether an extreme held-out row appears to dominate the cross-validated error.

    A tuned remedy can always shrink to about the baseline's error. If the best error is far above that despite a good
    training fit, some held-out row must lie far outside the training data.
    """
    best, baseline = comparison[comparison.best], comparison.baseline
    is_tuned = any(outcome.model.tuning for outcome in comparison.values())
    return (
        is_tuned
        and best.error > _MIN_OUTLIER_ERROR_RATIO * baseline.error
        and best.train.deviance < baseline.train.deviance
    )


def describe_step_without_model(comparison: Comparison) -> str:
    """Return the next step for when no model can be recommended."""
    if is_error_outlier_dominated(comparison):
        return "Look for an extreme value. Correct it, or take that column's logarithm, and analyse again."
    return "Collect more rows or other columns before relying on any model."


def has_no_signal(comparison: Comparison) -> bool:
    """Return whether no remedy predicts clearly better than the baseline, which has no slopes.

    The baseline is the simplest remedy and, like any other, is preferred if its error is within 1% of the best.
    """
    best, baseline = comparison[comparison.best], comparison.baseline
    is_gain_uncertain = baseline.tied or is_error_outlier_dominated(comparison)
    return is_gain_uncertain and not MAX_EQUIVALENT_ERROR_RATIO * best.error < baseline.error
