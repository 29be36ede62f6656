"""Advice for the goal "select"."""

from collinea.advice.advice import (
    Advice,
    describe_collinearity,
    describe_cv_errors,
    describe_step_without_model,
    format_error_with_interval,
    has_no_signal,
)
from collinea.diagnosis.diagnosis import Diagnosis
from collinea.studies.comparison import Comparison
from collinea.studies.shortlist import Shortlist
from collinea.text import choose_plural_form, format_count, format_list, format_number, format_percent

_MIN_STABLE_FREQUENCY = 0.8
"""Within the range, 0.6 to 0.9, that Meinshausen and Bühlmann suggest for stability selection."""
_CAVEATS = (
    "A variable left off the list has not been shown to be irrelevant: its effect may be small, or a substitute may be "
    "standing in for it.",
    "The same rows chose the list, so its coefficients lean high, and p-values for them would mislead.",
)


def build_selection_advice(diagnosis: Diagnosis, comparison: Comparison, shortlist: Shortlist) -> Advice:
    """Build the advice for the goal "select": the shortlist, its cross-validated error and selection frequencies."""
    names, outcome, best = shortlist.variables, shortlist.outcome, shortlist.best_outcome
    if comparison.baseline.tied and has_no_signal(shortlist.selection_comparison if names else comparison):
        headline = f"No list can be recommended. {describe_cv_errors(comparison)}"
        return Advice("select", headline, None, describe_step_without_model(comparison), limits=_CAVEATS[:1])
    if not names:
        headline = (
            "No list can be recommended: no variable does more by itself than the best of so many would by chance."
        )
        step = "To use them all together, ask for goal='predict'. To pick among them, collect more rows."
        return Advice("select", headline, None, step, (describe_cv_errors(comparison),), _CAVEATS[:1])
    error_name = diagnosis.family.error_name
    fold_count = shortlist.selection_comparison.folds * shortlist.selection_comparison.repeats
    error_finding = (
        f"The list's held-out {error_name} is {format_error_with_interval(outcome)}, with the list chosen anew in each "
        f"fold. That of {best.label} is {format_number(best.error)}, and that of {comparison.baseline.label} "
        f"{format_number(comparison.baseline.error)}."
    )
    # If half or more of the folds are separated, the remaining ones are not representative.
    findings = [error_finding] if outcome.error >= 0 and 2 * outcome.separated < fold_count else []
    if outcome.separated:
        findings.append(
            f"In {outcome.separated:,} of {fold_count:,} folds the list separates some rows and has no finite fit, so "
            "they are left out. To predict from these variables, fit them with ridge."
        )
    if (test := outcome.test) is not None:
        auc_clause = "" if test.auc is None else f", and its AUC {test.auc:.3f}"
        findings.append(
            f"On the test set its {error_name} is "
            f"{format_number(diagnosis.family.convert_deviance_to_error(test.deviance))}{auc_clause}."
        )
    example = min(shortlist.entries, key=lambda entry: entry.frequency - entry.group_frequency)
    if example.frequency < min(_MIN_STABLE_FREQUENCY, example.group_frequency):
        findings.append(
            f"{example.column} is selected in {format_percent(example.frequency)} of resamples, and it or a substitute "
            f"({format_list(example.substitutes, 3)}) in {format_percent(example.group_frequency)}."
        )
    if unstable := [entry.column for entry in shortlist.entries if entry.group_frequency < _MIN_STABLE_FREQUENCY]:
        frequency_clause = (
            f"selected in under {format_percent(_MIN_STABLE_FREQUENCY)} of resamples, substitutes included"
        )
        findings.append(f"{format_list(unstable)} {choose_plural_form(unstable, 'is', 'are')} {frequency_clause}.")
    headline = f"A short list of {format_count(len(names), 'variable')}: {format_list(names, 12)}."
    substitutes_clause = " and substitutes" if any(entry.substitutes for entry in shortlist.entries) else ""
    step = f"Fit it, and report each variable with its frequency{substitutes_clause}:"
    findings.append(describe_collinearity(diagnosis))
    return Advice("select", headline, shortlist.remedy, step, tuple(findings), _CAVEATS, shortlist=shortlist)
