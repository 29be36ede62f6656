"""Reports of a whole `Analysis`: a short one for terminals, and a long one with figures for HTML pages."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from collinea import __version__
from collinea.advice.analysis import Analysis
from collinea.diagnosis.measures import HIGH_VIF
from collinea.report import diagnosis_text, importance_text, ledger_text, study_text
from collinea.report.analysis_figures import FIGURE_BUILDERS, get_lazy_study, get_unreportable_collinear_columns
from collinea.report.blocks import (
    MAX_LIST_ITEMS,
    Abridged,
    Block,
    Bullets,
    Collapsible,
    Figure,
    Paragraph,
    TextTable,
    build_section,
)
from collinea.report.trough_figure import build_trough_table
from collinea.studies.comparison import Comparison
from collinea.text import format_count, format_list, format_number, format_percent

_MAX_INLINE_NAMES = 6
"""The number of names that a sentence lists before it truncates the list."""
_VERDICT_LEGEND = (
    "Not estimable: in an exact dependency, or absorbed whole, so the data allow any value.",
    "Separated: some rows are predicted without error, so the likelihood rises for ever and no estimate is finite.",
    "Unreliable: no interval holds, because the series drift or the estimate rests on one group or time.",
    f"Entangled: the VIF is {HIGH_VIF:g} or more, and the interval reaches more than half of the estimate each way.",
    "Imprecise: the interval includes zero, which for a ratio is 1.",
    "Determined: none of these.",
)


def _build_importance_section(analysis: Analysis, figure: Figure | None = None) -> list[Block]:
    if (importance := analysis.importance) is None:
        return []
    notes = Paragraph(f"{importance.method} {importance_text.SHARE_CAVEAT}", "aside")
    return build_section("Shares of R²", importance_text.build_share_table(importance), figure or notes)


def _build_coefficient_importance_section(analysis: Analysis) -> list[Block]:
    """Build the coefficient table with a column of R² shares in place of "SE ×", so that both fit on one screen."""
    diagnosis, importance = analysis.diagnosis, analysis.importance
    if importance is None:
        return diagnosis_text.build_coefficient_blocks(diagnosis, with_remarks=False)
    table, layout = diagnosis_text.build_coefficient_table(diagnosis), diagnosis.layout
    kept_indices = [k for k, header in enumerate(table.headers) if header != "SE ×"]

    def append_share_cell(row: Sequence[str]) -> list[str]:
        variable = layout.get_variable(layout.index_by_name[row[0]])
        interval_text = " to ".join(map(importance_text.format_percentage_points, importance.interval[variable.name]))
        share = importance_text.format_percentage_points(importance.share[variable.name])
        return [
            *(row[k] for k in kept_indices),
            f"{share}*" if len(variable.columns) > 1 else f"{share} ({interval_text})",
        ]

    rows = list(map(append_share_cell, table.rows))
    table = replace(
        table,
        headers=[*(table.headers[k] for k in kept_indices), "share of R², %"],
        rows=rows,
        align=table.align[:-2] + "lr",
    )
    footnote = " * is that of the whole variable." if any(row[-1].endswith("*") for row in rows) else ""
    note = (
        f"R²{diagnosis.within_suffix} is {format_percent(importance.r2)}. Its shares divide credit by a convention "
        f"(Shapley's), and are not effects.{footnote}"
    )
    return build_section("Coefficients", table, Paragraph(note, "aside"))


def build_short_report(analysis: Analysis) -> list[Block]:
    """Build the advice, followed by the tables relevant to its goal or, in the full form, by all tables."""
    diagnosis, comparison, advice = analysis.diagnosis, analysis.comparison, analysis.advice
    error_table = study_text.build_error_table(comparison, advice.shortlist)
    shortlist_blocks = study_text.build_shortlist_blocks(advice.shortlist) if advice.shortlist else []
    bootstrap_table = (
        study_text.build_bootstrap_table(analysis.stabilities, get_unreportable_collinear_columns(analysis))
        if analysis.is_collinear
        else None
    )
    full_blocks = [
        *shortlist_blocks,
        *diagnosis_text.build_dependency_blocks(diagnosis),
        *diagnosis_text.build_coefficient_blocks(diagnosis),
        *diagnosis_text.build_joint_test_blocks(diagnosis),
        *_build_importance_section(analysis),
        *diagnosis_text.build_weak_direction_blocks(diagnosis, with_belsley=analysis.is_collinear),
        *build_section("Remedies", error_table, bootstrap_table),
        Paragraph(" ".join(analysis.method), "aside"),
    ]
    goal_blocks = shortlist_blocks or build_section("Remedies", error_table)
    if advice.goal == "explain":
        goal_blocks = diagnosis_text.build_brief_dependency_blocks(diagnosis)
        if advice.may_quote or not diagnosis.is_spectrum:
            goal_blocks += _build_coefficient_importance_section(analysis)
    return [*study_text.build_advice_blocks(advice), Abridged(full_blocks, goal_blocks)]


def build_long_report(analysis: Analysis) -> list[Block]:
    """Build the blocks of the HTML report, with every applicable table and figure."""
    diagnosis, comparison, advice = analysis.diagnosis, analysis.comparison, analysis.advice
    figures = {name: build_figure(analysis) for name, build_figure in FIGURE_BUILDERS.items()}
    coefficient_blocks = diagnosis_text.build_coefficient_blocks(diagnosis)
    main_figure = figures["coefficients"]
    learning_curve = get_lazy_study(analysis, "learning_curve")
    details_title = "The same as numbers"
    bootstrap_details = figures["spread"] and Collapsible(
        details_title,
        [study_text.build_bootstrap_table(analysis.stabilities, get_unreportable_collinear_columns(analysis))],
    )
    learning_curve_details = learning_curve and Collapsible(
        details_title, study_text.build_learning_curve_blocks(learning_curve)
    )
    error_table = study_text.build_error_table(comparison, advice.shortlist)
    advice_blocks = study_text.build_advice_blocks(advice)
    headline_end = len(advice.notices) + 1
    return [
        *advice_blocks[:headline_end],
        *filter(None, [main_figure]),
        *advice_blocks[headline_end:],
        *_build_full_lists(analysis),
        *(study_text.build_shortlist_blocks(advice.shortlist)[:2] if advice.shortlist else ()),
        *diagnosis_text.build_dependency_blocks(diagnosis),
        *coefficient_blocks,
        *([Collapsible("What the verdicts mean", [Bullets(_VERDICT_LEGEND)])] if coefficient_blocks else ()),
        *diagnosis_text.build_joint_test_blocks(diagnosis),
        *_build_importance_section(analysis, figures["importance"]),
        *build_section("Absorbed effects", figures["effects"]),
        *build_section("Bounds", _build_bounds_table(comparison)),
        *build_section("How the columns move together", figures["correlation"], figures["spectrum"]),
        *diagnosis_text.build_weak_direction_blocks(diagnosis, with_belsley=analysis.is_collinear),
        *build_section(
            "What each remedy does", figures["filter_factors"], figures["path"],
            None if figures["curve"] == main_figure else figures["curve"],
        ),
        *build_section("Choosing the settings", figures["tuning"]),
        *build_section("The remedies side by side", error_table, figures["errors"], figures["calibration"]),
        *build_section("How far the coefficients move", figures["spread"], bootstrap_details),
        *build_section("Selection", figures["selection"], figures["length"]),
        *build_section("What more rows would do", figures["learning_curve"], learning_curve_details),
        *diagnosis_text.build_suggestion_blocks(diagnosis, max_suggestions=2),
        *build_section("The trough", figures["trough"], build_trough_table(analysis)),
        *_build_method_section(analysis),
    ]  # fmt: skip


def _build_full_lists(analysis: Analysis) -> list[Block]:
    """Build collapsible blocks with the complete lists of columns and rows that sentences truncate."""
    advice = analysis.advice
    names_by_status = {"may be quoted": advice.may_quote, "may not be quoted": advice.may_not_quote}
    return [
        *(
            Collapsible(
                f"All {len(names):,} columns that {status}", [Paragraph(format_list(names, MAX_LIST_ITEMS), "aside")]
            )
            for status, names in names_by_status.items()
            if _MAX_INLINE_NAMES < len(names) <= MAX_LIST_ITEMS
        ),
        *ledger_text.build_full_ledger_lists(analysis.ledger),
    ]


def _build_bounds_table(comparison: Comparison) -> TextTable | None:
    """Tabulate the coefficients that reach a bound in some bootstrap resample. Return None if there are none."""
    rows = []
    for outcome in comparison.values():
        model, share_at_bound = outcome.model, outcome.stability.share_at_bound
        for j in np.flatnonzero(share_at_bound) if share_at_bound is not None else ():
            binding_bound = model.binding.get(model.columns[j], "none")
            rows.append(
                [
                    model.columns[j],
                    outcome.label,
                    format_number(model.coef[j]),
                    format_percent(share_at_bound[j]),  # type: ignore[index]
                    binding_bound,
                ]
            )
    title = "Where a bound binds, the coefficient is your assumption, and the others adjust to it."
    headers = ["column", "remedy", "coefficient", "resamples at a bound", "bound that binds"]
    return TextTable(headers, rows, "llrrl", title) if rows else None


def _build_method_section(analysis: Analysis) -> list[Block]:
    row_count, column_count = analysis.diagnosis.rows, len(analysis.diagnosis.columns)
    size_text = (
        f"Used {row_count:,} of {format_count(analysis.input_rows, 'row')}, and {format_count(column_count, 'column')}."
    )
    steps = [*(["centred"] if analysis.is_centred else []), *(["scaled"] if analysis.is_scaled else [])]
    preprocessing = format_list(steps) or "used as they are"
    loss = "squared error" if analysis.family.is_gaussian else "deviance"
    conventions = (
        f"Penalised remedies minimise the mean {loss} plus lam times a measure of the coefficients' size. Columns "
        f"are {preprocessing} on each fit's training rows. A standardised coefficient is the change in "
        f"{analysis.family.link_scale_name} per standard deviation{analysis.diagnosis.within_suffix} (divisor n)."
    )
    method_items = [*analysis.method, conventions, f"Seed {analysis.comparison.seed}. Collinea {__version__}."]
    command = Paragraph(analysis.command, "code") if analysis.command else None
    rows_and_columns = Bullets([size_text, *map(str, analysis.ledger)], "Rows and columns")
    return build_section("How this was made", rows_and_columns, Bullets(method_items, "Method"), command)
