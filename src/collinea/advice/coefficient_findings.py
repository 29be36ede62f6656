"""Findings on which coefficients can be reported, as sentences."""

from collections.abc import Iterator, Sequence

import numpy as np

from collinea.advice.advice import (
    choose_singular_or_plural,
    describe_absorbed_variance,
    describe_minor_dependencies,
    describe_small_sample,
    format_column_names,
)
from collinea.diagnosis.combinations import describe_lag_sums
from collinea.diagnosis.curves import Curve
from collinea.diagnosis.diagnosis import Diagnosis
from collinea.diagnosis.measures import HIGH_VIF
from collinea.inference.joint import SIGNIFICANCE_LEVEL
from collinea.text import choose_plural_form, format_count, format_interval, format_list, format_number, format_percent

_MULTIPLE_TESTING_THRESHOLD = 20


def get_reportable_columns(diagnosis: Diagnosis, verdict: str) -> list[str]:
    """Return the reportable columns with `verdict`: focus columns first, then by decreasing significance."""
    margin_ratios = diagnosis.estimate_to_margin_ratio
    index_by_name = diagnosis.layout.index_by_name
    unreportable = set(diagnosis.unquotable)
    reportable = [name for name in diagnosis.get_columns_with_verdict(verdict) if name not in unreportable]
    return sorted(reportable, key=lambda name: (name not in diagnosis.focus, -margin_ratios[index_by_name[name]]))


def iter_coefficient_findings(
    diagnosis: Diagnosis, combination_findings: Sequence[str] = (), secondary_findings: Sequence[str] = ()
) -> Iterator[str]:
    """Yield findings in decreasing order of importance.

    `combination_findings` describe the linear combinations to report in place of single coefficients.
    `secondary_findings` are yielded near the end.
    """
    reported_separately = {*(name for curve in diagnosis.curves for name in curve.columns), *diagnosis.rare}
    determined, imprecise = (
        [name for name in get_reportable_columns(diagnosis, verdict) if name not in reported_separately]
        for verdict in ("determined", "imprecise")
    )
    chance_rejections = _estimate_chance_rejections(diagnosis)
    if determined:
        text = (
            f"Quote {format_column_names(diagnosis, determined)}, with "
            f"{choose_singular_or_plural(diagnosis, determined, 'its interval', 'their intervals')}."
        )
        if chance_rejections:
            text += f" But among so many columns, about {chance_rejections:.0f} intervals exclude zero by chance."
        yield text
    for influence in diagnosis.influential_rows[:1]:
        qualifier = "" if diagnosis.family.is_gaussian else "about "
        exceeds_rounding = abs(influence.without) > 1e-9 * abs(influence.coefficient)
        change_text = (
            f"from {qualifier}{format_number(influence.without * exceeds_rounding)} to "
            f"{format_number(influence.coefficient)}"
        )
        yield f"Row {influence.row} alone moves {influence.column} {change_text}. Check it before quoting."
    yield from (
        *combination_findings,
        *describe_lag_sums(diagnosis.lag_sums),
        *_describe_precise_collinear_columns(diagnosis, determined),
    )
    entangled = [name for name in diagnosis.major_unquotable if diagnosis.verdicts[name] == "entangled"]
    if not chance_rejections:
        yield from _describe_significant_signs(
            diagnosis, [*entangled, *_filter_high_vif_columns(diagnosis, determined)]
        )
    yield from describe_joint_tests(diagnosis)
    if imprecise:
        interval_clause = choose_singular_or_plural(
            diagnosis, imprecise, "its interval includes", "their intervals include"
        )
        ratio_clause = "" if diagnosis.family.is_gaussian else " (a ratio of 1)"
        yield f"{format_column_names(diagnosis, imprecise, 4)} may be quoted, but {interval_clause} zero{ratio_clause}."
    yield from describe_curves(diagnosis)
    yield from (
        *describe_absorbed_variance(diagnosis),
        *describe_small_sample(diagnosis),
        *_describe_sign_reversals(diagnosis, determined),
        *secondary_findings,
    )
    yield from describe_minor_dependencies(diagnosis)
    yield from describe_skipped_diagnostics(diagnosis)


def describe_skipped_diagnostics(diagnosis: Diagnosis) -> list[str]:
    text = f"Not computed, since the rows could not be read a second time: {format_list(diagnosis.not_computed)}."
    return [text] if diagnosis.not_computed and diagnosis.target and not diagnosis.is_saturated else []


def _estimate_chance_rejections(diagnosis: Diagnosis) -> float:
    """Return the expected number of intervals that exclude zero by chance, if chance could explain all that do.

    Return zero if there are few tests, if the strongest estimate survives a Bonferroni correction, or if clearly more
    intervals exclude zero than expected.
    """
    from scipy.special import ndtr

    test_count, margin_ratios = int(np.isfinite(diagnosis.interval[:, 0]).sum()), diagnosis.estimate_to_margin_ratio
    expected = SIGNIFICANCE_LEVEL * test_count
    bonferroni_p_value = 2 * ndtr(-1.96 * margin_ratios.max()) * test_count
    exceeds_chance = bonferroni_p_value < 0.01 or (margin_ratios > 1).sum() > expected + 2 * np.sqrt(expected)
    return 0.0 if test_count < _MULTIPLE_TESTING_THRESHOLD or exceeds_chance else expected


def describe_joint_tests(diagnosis: Diagnosis) -> list[str]:
    """Return findings for up to two groups of entangled columns, significant ones first, then one for all factors."""
    significant_findings, null_findings, factor_tests = [], [], {}
    for columns, test in diagnosis.joint_tests.items():
        variables = diagnosis.layout.get_variables(map(diagnosis.layout.find_column_index, columns))
        names_text = format_column_names(diagnosis, columns)
        if len(variables) == 1:
            if variables[0].kind == "factor" and not test.tells_little:
                factor_tests[variables[0].name] = test
        elif test.p_value < SIGNIFICANCE_LEVEL:
            subject = "none can" if set(columns).isdisjoint(diagnosis.sure_signs) else "no size can"
            significant_findings.append(
                f"{names_text} matter together ({test.p_value_text}), although {subject} be singled out."
            )
        elif test.tells_little:
            null_findings.append(
                f"There are too few rows for a robust test of {names_text} together to tell much ({test.p_value_text})."
            )
        else:
            null_findings.append(f"{names_text} show no clear effect even together ({test.p_value_text}).")
    significant_factors = sorted(
        (name for name in factor_tests if factor_tests[name].p_value < SIGNIFICANCE_LEVEL),
        key=lambda n: factor_tests[n].p_value,
    )
    other_factors = [name for name in factor_tests if factor_tests[name].p_value >= SIGNIFICANCE_LEVEL]
    clauses = [
        f"{format_list([f'{name} ({factor_tests[name].p_value_text})' for name in names], 2)} "
        f"{choose_plural_form(names, singular, plural)}"
        for names, singular, plural in (
            (significant_factors, "matters", "matter"),
            (other_factors, "shows no clear effect", "show no clear effect"),
        )
        if names
    ]
    return [*significant_findings, *null_findings][:2] + (
        [f"Taking all levels together, {'; '.join(clauses)}."] if clauses else []
    )


def describe_curves(diagnosis: Diagnosis) -> list[str]:
    """Return a finding for each of the two leading curves (focus first), and one that names the remaining curves."""
    scale_note = f" That is in {diagnosis.family.link_scale_name}." if not diagnosis.family.is_gaussian else ""
    index_by_name, margin_ratios = diagnosis.layout.index_by_name, diagnosis.estimate_to_margin_ratio

    def get_sort_key(curve: Curve) -> tuple[bool, float]:
        return curve.columns[0] not in diagnosis.focus, -max(
            margin_ratios[index_by_name[name]] for name in curve.columns
        )

    curves = sorted(diagnosis.curves, key=get_sort_key)
    other_names = [curve.columns[0] for curve in curves[2:]]
    others_finding = (
        f"{format_list(other_names)} {choose_plural_form(other_names, 'enters as a curve', 'enter as curves')} too. "
        "Quote slopes, not terms."
    )
    return [curve.text + scale_note for curve in curves[:2]] + ([others_finding] if other_names else [])


def describe_estimate(diagnosis: Diagnosis, name: str) -> str:
    """Format the coefficient of column `name` with its 95% interval.

    For a non-Gaussian family it is exponentiated to a ratio, unless an interval limit exceeds 20 in magnitude.
    """
    j, family = diagnosis.layout.index_by_name[name], diagnosis.family
    if family.is_gaussian or abs(diagnosis.interval[j]).max() > 20:
        return f"{format_number(diagnosis.coef[j])} (95% interval {format_interval(*diagnosis.interval[j])})"
    ratio, ratio_interval = np.exp(diagnosis.coef[j]), np.exp(diagnosis.interval[j])
    digits = 3 + int(np.clip(-np.log10(abs(ratio - 1) + 1e-9), 0, 6))
    return (
        f"{'an' if family.ratio_name[0] == 'o' else 'a'} {family.ratio_name} of {format_number(ratio, digits)} (95% "
        f"interval {format_interval(ratio_interval[0], ratio_interval[1], digits)})"
    )


def _filter_high_vif_columns(diagnosis: Diagnosis, columns: list[str]) -> list[str]:
    return [
        name
        for name in columns
        if diagnosis.inflation.between_variables[diagnosis.layout.index_by_name[name]] >= HIGH_VIF
    ]


def _describe_precise_collinear_columns(diagnosis: Diagnosis, determined: list[str]) -> Iterator[str]:
    """Yield a finding on the `determined` columns that are precisely estimated despite a high VIF."""
    index_by_name = diagnosis.layout.index_by_name
    vif = diagnosis.inflation.between_variables
    sign_only = set(diagnosis.sure_signs)
    collinear = {name for dependency in diagnosis.ties for name in dependency.columns}
    if not (
        precise := [
            name
            for name in _filter_high_vif_columns(diagnosis, determined)
            if name in collinear and name not in sign_only
        ]
    ):
        return
    indices = [index_by_name[name] for name in precise]
    low, high = (format_number(np.sqrt(extreme_vif), 2) for extreme_vif in (vif[indices].min(), vif[indices].max()))
    precision_clause = choose_singular_or_plural(
        diagnosis, precise, "its sign is sure and its size", "their signs are sure and their sizes"
    )
    yield (
        f"Ties make the {choose_singular_or_plural(diagnosis, precise, 'interval', 'intervals')} of "
        f"{format_column_names(diagnosis, precise, 4)} {low if low == high else f'{low} to {high}'} times as wide, but "
        f"{precision_clause} known to within "
        f"{format_percent(1 / diagnosis.estimate_to_margin_ratio[indices].min())}."
    )


def _describe_significant_signs(diagnosis: Diagnosis, candidates: list[str]) -> Iterator[str]:
    """Yield a finding on the `candidates` whose intervals exclude zero but are too wide to determine a magnitude."""
    sign_only = set(diagnosis.sure_signs).difference(diagnosis.rare)
    if len(candidates) > _MULTIPLE_TESTING_THRESHOLD:
        sign_only.difference_update(diagnosis.layout.get_names(np.flatnonzero(diagnosis.layout.is_factor_column)))
    if not (names := [name for name in candidates if name in sign_only]):
        return
    signs = {
        name: "positive" if diagnosis.coef[diagnosis.layout.index_by_name[name]] > 0 else "negative" for name in names
    }
    signs_text = format_list([f"{name} ({sign})" for name, sign in signs.items()], 3)
    yield f"The sign is sure, although the size is not, for {signs_text}."


def _describe_sign_reversals(diagnosis: Diagnosis, determined: list[str]) -> Iterator[str]:
    """Yield a finding on the `determined` columns whose coefficient and marginal correlation have opposite signs.

    Multi-column variables are skipped: a level's marginal correlation contrasts it with all other levels, whereas its
    coefficient contrasts it with the reference level only.
    """
    layout, opposite = diagnosis.layout, set(diagnosis.opposite_signs)
    flipped = [
        name
        for name in determined
        if name in opposite and len(layout.get_variable(layout.index_by_name[name]).columns) == 1
    ]
    for name in flipped[:1]:
        directions = ("higher", "lower")[:: 1 if diagnosis.coef[layout.index_by_name[name]] < 0 else -1]
        verb = "does that" if len(flipped) == 2 else "do those"
        chance_prefix = "" if diagnosis.events is None else "chance of "
        others_text = f" So {verb} of {format_list(flipped[1:], 3)}." if flipped[1:] else ""
        yield (
            f"By itself {name} goes with a {directions[0]} {chance_prefix}{diagnosis.target_label}, "
            f"but with the other columns held fixed it goes with a {directions[1]} one: its sign flips.{others_text}"
        )


def describe_focus_columns(diagnosis: Diagnosis) -> str:
    """State whether each focus column can be reported, with its estimate or the reason why not."""
    focus, unreportable = diagnosis.focus, set(diagnosis.unquotable) | set(diagnosis.constant_columns)
    curves = [
        curve for curve in diagnosis.curves if curve.columns[0] in focus and unreportable.isdisjoint(curve.columns)
    ]
    reportable = [
        name for name in focus if name not in unreportable and all(name not in curve.columns for curve in curves)
    ]
    sentences = [f"{format_list(curve.columns)} can be quoted, as one curve." for curve in curves]
    for name in reportable if len(reportable) <= 3 else ():
        verdict = "can be quoted" if diagnosis.verdicts[name] == "determined" else "has no clear effect"
        sentences.append(f"{name} {verdict}: {describe_estimate(diagnosis, name)}.")
    if len(reportable) > 3:
        significant_count_text = format_count(
            sum(diagnosis.verdicts[name] == "determined" for name in reportable),
            "interval excludes",
            "intervals exclude",
        )
        sentences.append(
            f"{format_column_names(diagnosis, reportable)} can be quoted: {significant_count_text} zero, of "
            f"{len(reportable):,}."
        )
    if unreportable_focus := [name for name in focus if name in unreportable]:
        collinear_columns = [
            name
            for d in diagnosis.ties
            if set(d.columns) & set(unreportable_focus)
            for name in d.columns
            if name not in focus
        ]
        reason = (
            f"tied to {format_column_names(diagnosis, dict.fromkeys(collinear_columns), 4)}"
            if collinear_columns
            else diagnosis.verdicts[unreportable_focus[0]]
        )
        sentences.append(
            f"Do not quote {format_column_names(diagnosis, unreportable_focus)}: "
            f"{choose_singular_or_plural(diagnosis, unreportable_focus, 'it is', 'they are')} {reason}."
        )
    return " ".join(sentences)
