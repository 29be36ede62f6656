"""Text and tables for a `Diagnosis`."""

import math
from dataclasses import replace
from itertools import zip_longest

import numpy as np

from collinea.advice.advice import (
    choose_singular_or_plural,
    collect_notices,
    describe_absorbed_variance,
    describe_collinearity,
    describe_minor_dependencies,
    describe_small_sample,
    format_column_names,
)
from collinea.advice.coefficient_findings import (
    describe_curves,
    describe_focus_columns,
    describe_joint_tests,
    describe_skipped_diagnostics,
)
from collinea.diagnosis.combinations import CollinearGroup, Combination, describe_lag_sums
from collinea.diagnosis.dependency import Dependency
from collinea.diagnosis.diagnosis import Diagnosis
from collinea.diagnosis.measures import HIGH_VIF
from collinea.diagnosis.ranking import deduplicate_dependencies
from collinea.diagnosis.row_suggestions import RowSuggestion
from collinea.ledger import format_row_numbers
from collinea.problem.correlations import NEAR_DUPLICATE_CORRELATION
from collinea.report.blocks import (
    MAX_TABLE_ROWS,
    MAX_UNSORTED_COLUMNS,
    Abridged,
    Block,
    Bullets,
    Card,
    Collapsible,
    Paragraph,
    TextTable,
    build_section,
)
from collinea.report.fit_text import format_intervals, format_ratios, get_interval_heading
from collinea.text import (
    capitalise_first_letter,
    choose_plural_form,
    format_compact_number,
    format_count,
    format_linear_combination,
    format_list,
    format_number,
    format_p_value,
    format_percent,
)

_MAX_GROUPS = 30
_LINE_WIDTH = 98
_MAX_EQUATIONS = 5
_MIN_CONDITION_INDEX, _MIN_VARIANCE_PROPORTION = 30, 0.3
"""Belsley's threshold for a condition index, and the smallest variance proportion that his tables usually show."""
_KIND_DESCRIPTIONS = {
    "duplicate": "These are the same column twice.",
    "change of units": "These are one quantity in different units.",
    "total": "This is a total beside its parts.",
    "full set of dummies": "This is a full set of dummies: leave one out as the reference.",
    "shares": "These are shares of a whole: leave one out as the reference.",
}


def _describe_dependency(dependency: Dependency) -> str:
    remarks = [_KIND_DESCRIPTIONS.get(dependency.kind, "")]
    if dependency.vif_after_centring is not None:
        remarks.append(
            "This comes from powers or products of uncentred columns. After centring, the VIF is"
            f" {format_number(dependency.vif_after_centring, 2)}."
        )
    if dependency.exceptions:
        remarks.append(f"Check {format_row_numbers(dependency.exceptions)}: nothing else separates these columns.")
    if dependency.holds == "to rounding":
        remarks.append("Only rounding separates these columns.")
    return " ".join(filter(None, remarks))


def _build_group_card(group: CollinearGroup) -> Card:
    """Build a card with the equations of a collinear group and its well-determined linear combinations."""
    blocks: list[Block] = []
    for dependency in (dependencies := deduplicate_dependencies(list(group.dependencies)))[:_MAX_EQUATIONS]:
        blocks.append(Paragraph(dependency.text, "equation"))
        blocks += [Paragraph(remark)] if (remark := _describe_dependency(dependency)) else []
    if (omitted_count := len(dependencies) - _MAX_EQUATIONS) > 0:
        blocks.append(Paragraph(f"… and {omitted_count:,} more among these {len(group.columns):,} columns.", "aside"))
    return Card(
        blocks
        + [Paragraph(f"Well determined: {c.text}.") for c in group.combinations if _should_show_combination(c)][:4]
    )


def _should_show_combination(combination: Combination) -> bool:
    return combination.estimate is None or combination.is_precise


def build_dependency_blocks(diagnosis: Diagnosis) -> list[Block]:
    """Build the section on dependencies: a card per major group, and a collapsible list of minor dependencies."""
    if diagnosis.is_saturated:
        return _build_saturated_blocks(diagnosis)
    major_groups = [group for group in diagnosis.groups if group.dependencies[0].standing != "minor"]
    minor_equations = [
        Paragraph(d.text, "equation") for g in diagnosis.groups if g not in major_groups for d in g.dependencies
    ]
    omitted_count = len(major_groups) - _MAX_GROUPS
    omitted_note = (
        Paragraph(f"… and {format_count(omitted_count, 'more group')} of tied columns.", "aside")
        if omitted_count > 0
        else None
    )
    minor_details = (
        Collapsible("Coincidences among rare values or gaps", minor_equations[:MAX_TABLE_ROWS])
        if minor_equations
        else None
    )
    return build_section(
        "Dependencies", *map(_build_group_card, major_groups[:_MAX_GROUPS]), omitted_note, minor_details
    )


def build_brief_dependency_blocks(diagnosis: Diagnosis) -> list[Block]:
    """Build the section on dependencies with equations only. A spectrum's are all similar, so only one is shown."""
    if diagnosis.is_saturated:
        return _build_saturated_blocks(diagnosis, 3)
    dependencies, line_count = diagnosis.ties, 0
    paragraphs: list[Block] = []
    for dependency in dependencies[: 1 if diagnosis.is_spectrum else None]:
        text = dependency.format_summary(6)
        if (line_count := line_count + 1 + len(text) // _LINE_WIDTH) > _MAX_EQUATIONS and paragraphs:
            break
        paragraphs.append(Paragraph(text, "equation"))
    if len(dependencies) > len(paragraphs):
        paragraphs.append(Paragraph(f"… and {len(dependencies) - len(paragraphs):,} more.", "aside"))
    return build_section("Dependencies", Card(paragraphs) if paragraphs else None)


def _build_saturated_blocks(diagnosis: Diagnosis, max_groups: int = 10) -> list[Block]:
    """Build the section for a saturated design: its rank, and up to `max_groups` groups of near-duplicate columns."""
    groups = diagnosis.near_duplicates
    summary = (
        "With as many columns as rows, a perfect training fit is guaranteed and means nothing, and VIFs are infinite."
        f" The rank is {diagnosis.rank:,}, and the effective rank (the directions that hold 95% of the variance) is"
        f" {diagnosis.effective_rank:,}."
    )
    if not groups:
        no_groups_text = f"No columns are near-duplicates (correlation {NEAR_DUPLICATE_CORRELATION} or more)."
        if diagnosis.not_computed:
            no_groups_text = "Near-duplicates were not sought, since the columns are so many for the rows."
        return build_section("More columns than rows", Paragraph(summary), Paragraph(no_groups_text))
    title = (
        f"{format_count(sum(map(len, groups)), 'column')} fall into {format_count(len(groups), 'group')} of "
        f"near-duplicates (average correlation {NEAR_DUPLICATE_CORRELATION} or more)."
    )
    rows = [[f"{len(group):,}", format_list(group, 5)] for group in groups[:max_groups]]
    table = TextTable(["size", "columns"], rows, "rl", title, len(groups))
    return build_section("More columns than rows", Paragraph(summary), table)


def _rank_by_significance(diagnosis: Diagnosis) -> list[int]:
    """Return column indices by decreasing significance with rare levels last, or by decreasing VIF without a target."""
    scores = (
        diagnosis.estimate_to_margin_ratio * ~diagnosis.layout.build_mask(diagnosis.rare)
        if diagnosis.target
        else diagnosis.column_vif
    )
    return np.argsort(-scores, kind="stable").tolist()


def rank_columns_for_display(diagnosis: Diagnosis) -> list[int]:
    """Return all column indices: the focus first, then unreportable and most significant columns alternately."""
    focus, unreportable = (
        [diagnosis.layout.index_by_name[name] for name in names]
        for names in (diagnosis.focus, diagnosis.major_unquotable)
    )
    interleaved = (
        j for pair in zip_longest(unreportable, _rank_by_significance(diagnosis)) for j in pair if j is not None
    )
    return list(dict.fromkeys([*focus, *interleaved]))


def build_coefficient_table(diagnosis: Diagnosis) -> TextTable:
    """Tabulate each column's VIF and, if there is a target, its coefficient, interval and verdict."""
    vif, columns, family = diagnosis.column_vif, diagnosis.columns, diagnosis.family
    is_sorted = len(columns) > MAX_UNSORTED_COLUMNS
    leading_names = (*diagnosis.focus, *(diagnosis.major_unquotable if is_sorted else ()))
    leading_indices = map(diagnosis.layout.find_column_index, leading_names)
    order = list(
        dict.fromkeys([*leading_indices, *(_rank_by_significance(diagnosis) if is_sorted else range(len(columns)))])
    )
    priority = np.argsort(order)[rank_columns_for_display(diagnosis)].tolist()
    cells = {"column": [columns[j] for j in order]}
    if diagnosis.target:
        cells["coefficient"] = list(map(format_number, diagnosis.coef[order]))
        cells |= {family.ratio_name: format_ratios(diagnosis.coef[order])} if family.ratio_name else {}
        cells[get_interval_heading(family)] = format_intervals(diagnosis.interval[order], family)
    cells |= {"VIF": list(map(format_number, vif[order])), "SE ×": [format_number(math.sqrt(vif[j]), 2) for j in order]}
    cells |= {"absorbed": [format_percent(diagnosis.absorbed[columns[j]]) for j in order]} if diagnosis.absorbed else {}
    align, title = "l" + "r" * (len(cells) - 1), ""
    if diagnosis.target:
        cells["verdict"], align = [diagnosis.verdicts[columns[j]] for j in order], align + "l"
        target = diagnosis.target_label + diagnosis.within_suffix
        target = target if family.is_gaussian else f"a {family.model_name} model of {target}"
        title = (
            f"{capitalise_first_letter(family.unpenalised_fit_name)} for {target}, per unit of each column, with "
            f"{diagnosis.errors_description}."
        )
        title += "" if diagnosis.dispersion is None else f" The dispersion is {format_number(diagnosis.dispersion)}."
    return replace(TextTable.from_columns(cells, align, title, len(columns)), priority=priority)


def _build_coefficient_notes(diagnosis: Diagnosis) -> list[str]:
    """Return notes on generalised VIFs, the largest VIF, sign reversals, influential rows and skipped diagnostics."""
    vif, columns, layout = diagnosis.inflation.between_variables, diagnosis.columns, diagnosis.layout
    generalised_vifs = sorted(
        ((value, term) for term, value in diagnosis.vif.items() if term not in layout.index_by_name), reverse=True
    )
    remarks = (
        [f"Generalised VIFs: {format_list([f'{term} {format_number(value)}' for value, term in generalised_vifs], 4)}."]
        if generalised_vifs
        else []
    )
    if layout.is_factor_column.any():
        remarks.append("A level's VIF is its variance here over its variance with its own factor alone.")
    is_separated = np.isin(columns, diagnosis.get_columns_with_verdict("separated"))
    if (high_vif_indices := np.flatnonzero(np.isfinite(vif) & (vif >= HIGH_VIF) & ~is_separated)).size:
        max_vif_index = high_vif_indices[vif[high_vif_indices].argmax()]
        remarks.append(
            f"The standard error of {columns[max_vif_index]} is {format_number(math.sqrt(vif[max_vif_index]), 2)} "
            "times what it would be if it were uncorrelated with the other variables."
        )
    if flipped := diagnosis.opposite_signs:
        remarks.append(
            f"{format_list(flipped)} {choose_plural_form(flipped, 'has a sign', 'have signs')} opposite to"
            f" {choose_plural_form(flipped, 'its', 'their')} own correlation with {diagnosis.target_label}."
        )
    remarks += [
        f"Row {influence.row} alone moves {influence.column} by {format_number(influence.standard_errors, 2)} standard "
        f"errors: without it, {format_number(influence.coefficient)} would be "
        f"{'' if diagnosis.family.is_gaussian else 'about '}{format_number(influence.without)}."
        for influence in diagnosis.influential_rows[:3]
    ]
    return remarks + describe_skipped_diagnostics(diagnosis)


def build_coefficient_blocks(diagnosis: Diagnosis, with_remarks: bool = True) -> list[Block]:
    if diagnosis.is_saturated:
        return []
    title = "Coefficients" if diagnosis.target else f"Variance inflation{diagnosis.within_suffix}"
    return build_section(
        title, build_coefficient_table(diagnosis), Bullets(_build_coefficient_notes(diagnosis) if with_remarks else ())
    )


def build_joint_test_blocks(diagnosis: Diagnosis) -> list[Block]:
    tests = diagnosis.joint_tests
    rows = [
        [
            format_column_names(diagnosis, columns),
            "{}, {:.0f}".format(*test.freedom),
            format_number(test.statistic),
            format_p_value(test.p_value) + (" (weak)" if test.tells_little else ""),
        ]
        for columns, test in tests.items()
    ]
    title = f"That all of their coefficients are zero, with {diagnosis.errors_description}."
    if diagnosis.layout.is_factor_column.any():
        title += " Rare levels are left out."
    if any(test.errors == "robust" and test.freedom[0] > 1 for test in tests.values()):
        title += " Where df are few, p is more cautious than an F table."
    if any(test.tells_little for test in tests.values()):
        title += " A weak test rests on too few rows, and can miss even a large effect."
    return build_section("Joint tests", TextTable(["columns", "df", "F", "p"], rows, "lrrr", title) if rows else None)


def build_weak_direction_blocks(diagnosis: Diagnosis, with_belsley: bool) -> list[Block]:
    """Build the section on eigenvectors with small eigenvalues. `with_belsley` adds Belsley's diagnostics."""
    if diagnosis.is_saturated:
        return []
    rows = [
        [
            format_number(direction.eigenvalue, 2),
            format_linear_combination(list(direction.loadings.items()), lambda value: f"{value:.2f}"),
        ]
        for direction in diagnosis.weak_directions[:5]
    ]
    title = "Combinations of the standardised columns that hardly vary. Uncorrelated columns give eigenvalues of 1."
    condition_paragraph = Paragraph(
        f"The correlation matrix has condition number {format_number(diagnosis.condition_number)} (largest eigenvalue "
        f"over smallest). Belsley's condition index is {format_number(diagnosis.condition_indices[-1])} (singular "
        "values "
        "of the uncentred, unit-length columns)."
    )
    if not rows and not with_belsley:
        return []
    direction_table = TextTable(["eigenvalue", "direction"], rows, "rl", title) if rows else None
    return build_section(
        "Weak directions",
        direction_table,
        condition_paragraph,
        _build_belsley_block(diagnosis) if with_belsley else None,
    )


def _build_belsley_block(diagnosis: Diagnosis) -> Block | None:
    """Tabulate the large condition indices with their variance-decomposition proportions, or return None."""
    terms = ("intercept", *diagnosis.columns)[-diagnosis.variance_proportions.shape[1] :]
    rows = []
    for condition_index, proportions in zip(
        diagnosis.condition_indices[::-1][:8], diagnosis.variance_proportions[::-1]
    ):
        large_proportions = [
            f"{terms[j]} {proportions[j]:.2f}"
            for j in np.argsort(-proportions)
            if proportions[j] >= _MIN_VARIANCE_PROPORTION
        ]
        if condition_index >= _MIN_CONDITION_INDEX and large_proportions:
            rows.append([format_number(condition_index), format_list(large_proportions, 8)])
    table = TextTable(["index", f"variance proportions of {_MIN_VARIANCE_PROPORTION} or more"], rows, "rl")
    return Collapsible(f"Belsley's indices of {_MIN_CONDITION_INDEX} or more", [table]) if rows else None


def _build_suggestion_table(suggestion: RowSuggestion) -> TextTable:
    """Tabulate two new rows that would break a dependency, with the standard errors before and after adding them."""
    dependency, se_now, se_after = suggestion.dependency, suggestion.se_now, suggestion.se_after
    rows = [
        [
            name,
            *(format_compact_number(row[name], 4) for row in suggestion.rows),
            format_number(se_now[name]),
            format_number(se_after[name]),
        ]
        for name in dependency.columns[:12]
    ]
    caveat = ", if such rows can exist" if dependency.is_identity else ""
    title = f"Two rows that break {dependency.format_equation(4)}{caveat}."
    headers = ["column", "first row", "second row", "SE now", "SE with them"]
    return TextTable(headers, rows, "lrrrr", title, len(dependency.columns))


def build_suggestion_blocks(diagnosis: Diagnosis, max_suggestions: int = 3) -> list[Block]:
    """Build the section on rows to collect. With a target, only dependencies of unreportable columns are covered."""
    unreportable = set(diagnosis.unquotable)
    suggestions = [
        s for s in diagnosis.suggestions if not diagnosis.target or not unreportable.isdisjoint(s.dependency.columns)
    ][:max_suggestions]
    if not suggestions:
        return []
    units_note = "" if diagnosis.target else " They are in units of it."
    introduction = (
        "New rows are the only remedy that adds information. Each value lies within its observed range, with other"
        f" columns at their means. These standard errors assume even, independent noise.{units_note}"
    )
    return build_section("What to collect", Paragraph(introduction), *map(_build_suggestion_table, suggestions))


def build_diagnosis_blocks(diagnosis: Diagnosis) -> list[Block]:
    headline = describe_collinearity(diagnosis)
    if diagnosis.target and not diagnosis.is_saturated and (unreportable := diagnosis.major_unquotable):
        qualifier = f" {choose_singular_or_plural(diagnosis, unreportable, 'by itself', 'separately')}"
        if diagnosis.get_columns_with_verdict("unreliable", "separated"):
            qualifier = ""
        headline += f" Do not quote {format_column_names(diagnosis, unreportable, 8)}{qualifier}."
    findings = [
        *describe_joint_tests(diagnosis),
        *describe_curves(diagnosis),
        *describe_lag_sums(diagnosis.lag_sums),
        *describe_absorbed_variance(diagnosis),
    ]
    findings += [*describe_small_sample(diagnosis), *describe_minor_dependencies(diagnosis)]
    dependency_blocks = build_dependency_blocks(diagnosis)
    line_count = sum(len(d.text) // _LINE_WIDTH + 2 for d in diagnosis.dependencies)
    return [
        *(Paragraph(notice, "notice") for notice in (*collect_notices(diagnosis), diagnosis.separation) if notice),
        *([Paragraph(describe_focus_columns(diagnosis), "lead")] if diagnosis.focus and diagnosis.target else []),
        Paragraph(headline, "lead"),
        *([Bullets(findings, is_ranked=True)] if findings else []),
        *(
            dependency_blocks
            if line_count <= 3 * _MAX_EQUATIONS
            else [Abridged(dependency_blocks, build_brief_dependency_blocks(diagnosis))]
        ),
        *build_coefficient_blocks(diagnosis),
        Abridged(
            [
                *build_joint_test_blocks(diagnosis),
                *build_weak_direction_blocks(diagnosis, with_belsley=True),
                *build_suggestion_blocks(diagnosis),
            ]
        ),
    ]
