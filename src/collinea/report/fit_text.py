"""Text and tables for models, tuning results, paths, components, checks and table summaries."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from collinea.core.arrays import FloatArray, IntArray
from collinea.diagnosis.applicability_domain import Check
from collinea.diagnosis.combinations import describe_lag_sums
from collinea.families import Family
from collinea.model.components import Components
from collinea.model.model import Model
from collinea.model.path import Path
from collinea.report.blocks import MAX_TABLE_ROWS, MAX_UNSORTED_COLUMNS, Block, Bullets, Paragraph, TextTable
from collinea.resampling.tuning import Tuning
from collinea.streaming.table_summary import TableSummary
from collinea.text import (
    capitalise_first_letter,
    format_compact_number,
    format_count,
    format_interval,
    format_list,
    format_number,
    format_p_value,
    format_percent,
    format_within_clause,
)

_RULE_DESCRIPTIONS = {"min": "the least error", "1se": "the one-standard-error rule", "stable": "stability"}


def order_columns_for_display(
    magnitudes: FloatArray, max_columns: int = MAX_TABLE_ROWS, leading_indices: Sequence[int] = ()
) -> IntArray:
    """Return up to `max_columns` column indices, starting with `leading_indices`.

    The others follow in design order if there are few columns, and otherwise by decreasing `magnitudes`.
    """
    order = (
        np.arange(len(magnitudes))
        if len(magnitudes) <= min(MAX_UNSORTED_COLUMNS, max_columns)
        else np.argsort(-np.nan_to_num(magnitudes), kind="stable")
    )
    return np.append(np.array(leading_indices, dtype=np.int64), order[~np.isin(order, leading_indices)])[:max_columns]


def get_focus_indices(result: Any) -> list[int]:
    """Return the indices in `result.columns` of the columns selected by the `focus` option.

    `result` is any result with `columns` and `focus`, such as a `Model` or a `Path`.
    """
    return [result.columns.index(name) for name in result.focus]


def select_evenly_spaced_indices(length: int, max_count: int) -> IntArray:
    """Return up to `max_count` distinct, evenly spaced indices from 0 to `length - 1`."""
    return np.unique(np.linspace(0, length - 1, max_count if length else 0).round().astype(np.int64))


def describe_tuned_setting(tuning: Tuning, noun: str = "component") -> str:
    """Describe the chosen setting, its rule and its cross-validated error. `noun` names what a count setting counts."""
    setting_text = (
        format_count(tuning.chosen, noun) if tuning.is_count else f"The penalty {format_compact_number(tuning.chosen)}"
    )
    verb = "were" if tuning.is_count and tuning.chosen != 1 else "was"
    cost_clause = f", {format_percent(tuning.cost)} above the least" if tuning.has_visible_cost else ""
    text = (
        f"{setting_text} {verb} chosen for {_RULE_DESCRIPTIONS.get(tuning.rule, tuning.rule)} on "
        f"{format_count(tuning.folds, 'fold')}: CV {tuning.family.error_name} "
        f"{format_number(tuning.error)}{cost_clause}."
    )
    if tuning.separated:
        text += (
            f" {format_count(tuning.separated, 'setting is', 'settings are')} left out, having no finite fit in some "
            "fold."
        )
    if tuning.skipped:
        text += (
            f" {format_count(tuning.skipped, 'fold is', 'folds are')} left out, having only one outcome to train on."
        )
    if tuning.rule == "stable" and not tuning.steady:
        text += " No setting that still fits meets the limit on spread, so this is the steadiest."
    return text


def build_tuning_blocks(tuning: Tuning) -> list[Block]:
    indices = np.union1d(
        select_evenly_spaced_indices(len(tuning.values), 12), np.flatnonzero(tuning.values == tuning.chosen)[:1]
    )
    values, mse, se = tuning.values[indices], tuning.mse[indices], tuning.se[indices]
    rows = [
        [
            format_compact_number(value),
            format_number(mean_loss, 4),
            format_number(standard_error),
            "chosen" if value == tuning.chosen else "",
        ]
        for value, mean_loss, standard_error in zip(values, mse, se)
    ]
    title = f"{len(indices)} of {len(tuning.values)} values."
    table = TextTable(
        [tuning.parameter, "CV mean square" if tuning.family.is_gaussian else "CV deviance", "SE", ""],
        rows,
        "rrrl",
        title,
    )
    return [Paragraph(describe_tuned_setting(tuning), "lead"), table]


def format_ratios(coefficients: FloatArray, digits: int = 3) -> list[str]:
    """Format log-scale `coefficients` as odds ratios or rate ratios, to `digits` significant digits (more near 1)."""
    return [_format_ratio(log_ratio, digits) for log_ratio in coefficients]


def _format_ratio(log_ratio: float, digits: int) -> str:
    """Format exp(`log_ratio`), with extra digits near 1 to distinguish it from 1.

    A ratio above 1e9 or below 1e-9 is shown as a bound, since it reflects only the unit of the column.
    """
    if abs(log_ratio) > math.log(1e9):
        return ">1e9" if log_ratio > 0 else "<1e-9"
    first_nonzero_decimal = min(7, math.ceil(-math.log10(abs(log_ratio)))) if 0 < abs(log_ratio) < 0.1 else 1
    return format_number(
        math.exp(log_ratio), first_nonzero_decimal + digits - 1 - (first_nonzero_decimal > 1 and log_ratio < 0)
    )


def get_interval_heading(family: Family) -> str:
    """Return the interval column's heading. For a non-Gaussian `family`, "its" refers to the ratio column."""
    return "95% interval" if family.is_gaussian else "its 95% interval"


def format_intervals(intervals: FloatArray, family: Family) -> list[str]:
    """Format `intervals`, of shape (n, 2). For a non-Gaussian family they are exponentiated to ratios."""
    if family.is_gaussian:
        return [format_interval(*interval) for interval in intervals]
    return ["–" if np.isnan(interval).any() else " to ".join(format_ratios(interval)) for interval in intervals]


def _describe_errors(model: Model) -> str:
    """Describe the training error, any test error, and R² or the fraction of deviance explained."""
    family, test = model.family, model.test
    text = (
        f"The training {family.error_name} is "
        f"{format_number(family.convert_deviance_to_error(model.fit_statistics.train_score.deviance))}"
    )
    text += (
        ""
        if test is None
        else f", and the test {family.error_name} {format_number(family.convert_deviance_to_error(test.deviance))}"
    )
    if family.is_gaussian:
        r2_name = "R²" if model.fit_statistics.has_intercept else "The uncentred R²"
        r2_text = (
            f" {r2_name} is "
            f"{format_number(model.r2)}{format_within_clause([factor.name for factor in model.design.absorbed])}."
        )
        return f"{text} (root mean square).{r2_text if math.isfinite(model.r2) else ''}"
    text += "" if test is None or test.auc is None else f", with an AUC of {test.auc:.3f}"
    return f"{text}. The fit explains {format_percent(model.r2)} of the deviance."


def _describe_dependencies(model: Model) -> list[str]:
    """Return one sentence on the first of `model.dependencies` and the count of the others, or [] if it has none."""
    if not (dependencies := model.dependencies):
        return []
    others_clause = (
        f", with {format_count(len(dependencies) - 1, 'more dependency', 'more dependencies')}"
        if len(dependencies) > 1
        else ""
    )
    consequence = (
        "the data hardly divide their effects"
        if model.interval is not None and model.prior_share is None
        else "the remedy divides their effects"
    )
    return [f"{dependencies[0].format_summary(5)}{others_clause}: {consequence}."]


def _build_coefficient_table(model: Model) -> TextTable:
    """Tabulate the coefficients with any inference, and mark those that the data do not determine."""
    table, interval, family = model.as_columns(), model.interval, model.family
    order = order_columns_for_display(np.abs(model.coef_std), leading_indices=get_focus_indices(model))
    hides_zeros = len(model.columns) > MAX_UNSORTED_COLUMNS or model.method == "select"
    order = order[model.coef[order] != 0] if hides_zeros and model.coef.any() else order
    cells = {
        "column": [model.columns[j] for j in order],
        "coefficient": [format_number(v, 4) for v in table["coef"][order]],
    }
    cells["standardised"] = [format_number(value) for value in table["coef_std"][order]]
    if interval is not None:
        cells["SE"] = [format_number(se) for se in table["se"][order]]
    if not family.is_gaussian:
        cells[family.ratio_name] = format_ratios(table["coef"][order])
    if interval is not None:
        cells[get_interval_heading(family)] = format_intervals(interval[order], family)
    if "p_value" in table:
        cells["p"] = list(map(format_p_value, table["p_value"][order]))
    if "prior_share" in table:
        cells["from the prior"] = [format_percent(share) for share in table["prior_share"][order]]
    align = "l" + "r" * (len(cells) - 1)
    if (model.estimable.any() or model.separation) and not model.estimable.all():
        undetermined_label = "not estimable" if interval is not None else "set by the remedy"
        zero_labels = ["absorbed" if model.design.absorbed and not sd else "left out" for sd in model.sd]
        cells[""] = [
            "" if model.estimable[j] else zero_labels[j] if model.coef[j] == 0 else undetermined_label for j in order
        ]
        cells[""] = ["separated" if np.isnan(model.coef[j]) else mark for j, mark in zip(order, cells[""])]
        align += "l"
    is_unique = interval is None or np.isfinite(table["coef"]).all()
    absorbed = model.design.absorbed
    se_text = f" (SE {format_number(model.intercept_se or 0)})" if (model.intercept_se or 0) > 0 else ""
    title = (
        f"Intercept {format_number(model.intercept, 4)}{se_text}. "
        if is_unique and np.isfinite(model.intercept)
        else ""
    )
    if absorbed:
        title = f"Absorbing {format_list([f'{factor.name} ({len(factor.levels):,} levels)' for factor in absorbed])}. "
    title += f"With {covariance.description}." if (covariance := model.fit_statistics.covariance) else ""
    title += "" if model.dispersion is None else f" The dispersion is {format_number(model.dispersion)}."
    priority = np.argsort(
        -np.where(np.isin(order, get_focus_indices(model)), np.inf, np.nan_to_num(np.abs(model.coef_std[order])))
    )
    return replace(TextTable.from_columns(cells, align, title.strip(), len(model.selected)), priority=priority.tolist())


def _iter_model_notes(model: Model) -> Iterator[str]:
    if model.tuning:
        yield describe_tuned_setting(model.tuning, "variable" if model.method == "select" else "component")
    if model.interval is None and not model.estimable.any() and not model.separation:
        yield "The data determine no single coefficient: these reflect the remedy's assumption too."
    if len(model.selected) < len(model.columns):
        yield f"{len(model.selected):,} of {format_count(len(model.columns), 'coefficient')} are not zero."
    yield from _describe_dependencies(model)
    yield from describe_lag_sums(model.lag_sums)
    yield _describe_errors(model)
    if original := model.original_target:
        yield f"Predictions are of {model.target}. For {original} itself, predict with original_scale=True."
    yield from model.notes


def build_model_blocks(model: Model) -> list[Block]:
    groups_clause = f" in {format_count(model.groups, 'group')}" if model.groups else ""
    target = f"{model.target} = {model.event}" if model.event else model.target
    target = target if model.family.is_gaussian else f"a {model.family.model_name} model of {target}"
    headline = (
        f"{capitalise_first_letter(model.label)} for {target}, on {format_count(model.rows, 'row')}{groups_clause}."
    )
    return [Paragraph(headline, "lead"), _build_coefficient_table(model), Bullets(list(_iter_model_notes(model)))]


def build_component_blocks(components: Components) -> list[Block]:
    shares, vip = components.explained_variance, components.vip
    headline = (
        f"{format_count(len(shares), 'component')} of {components.label}, with {format_percent(shares.sum())} of the "
        "columns' variance."
    )
    cells = {"component": list(map(str, range(1, len(shares) + 1))), "share, %": list(map(format_number, 100 * shares))}
    top_vip_text = format_list([f"{components.columns[j]} ({format_number(vip[j])})" for j in np.argsort(-vip)[:5]])
    return [
        Paragraph(headline, "lead"),
        TextTable.from_columns(cells | {"so far": [format_number(share, 5) for share in 100 * shares.cumsum()]}, "rrr"),
        Paragraph(
            f"{format_count(int((vip > 1).sum()), 'column has', 'columns have')} a VIP above 1. The highest are "
            f"{top_vip_text}."
        ),
    ]


def build_path_blocks(path: Path) -> list[Block]:
    """Build a table of up to 12 settings and 6 columns of `path`, with findings on sign changes and combinations."""
    setting_indices = select_evenly_spaced_indices(len(path.values), 12)
    column_indices = order_columns_for_display(np.ptp(np.nan_to_num(path.coef_std), axis=0), 6, get_focus_indices(path))
    values, degrees_of_freedom, coef = path.values, path.degrees_of_freedom, path.coef_std[:, column_indices]
    rows = [
        [
            format_compact_number(values[i]),
            str(path.terms[i]),
            format_number(degrees_of_freedom[i]),
            *map(format_number, coef[i]),
        ]
        for i in setting_indices
    ]
    headers = [path.remedy.parameter.name, "terms", "df", *(path.columns[j] for j in column_indices)]
    subset_clause = (
        "" if len(column_indices) == len(path.columns) else f", for the {len(column_indices)} columns that move most"
    )
    sign_flips = [
        f"{name} at {format_list([format_compact_number(value) for value in flip_settings], 3)}"
        for name, flip_settings in path.sign_flips.items()
    ]
    findings = [f"Signs flip: {format_list(sign_flips)}."] if sign_flips else []
    if separated_count := int(np.isnan(path.coef).any(axis=1).sum()):
        findings.append(
            f"At {format_count(separated_count, 'value')} the classes or counts are separated, and no finite fit "
            "exists."
        )
    findings += [
        f"Along the path, {group.determined_label} runs from "
        f"{format_interval(group.determined[0], group.determined[-1])}, and the weak {group.weak_label} from "
        f"{format_interval(group.weak[0], group.weak[-1])}."
        for group in path.combinations[:3]
    ]
    return [
        Paragraph(
            f"The path of {path.family.format_remedy_label(path.remedy.label)}, over "
            f"{format_count(len(path.values), 'value')}.",
            "lead",
        ),
        TextTable(headers, rows, "r" * len(headers), f"Standardised coefficients{subset_clause}."),
        Bullets(findings),
    ]


def build_check_blocks(check: Check) -> list[Block]:
    """Return the display blocks for an extrapolation check: the flagged rows, and any unchecked columns."""
    flagged = np.flatnonzero(check.flagged)
    headline = Paragraph(f"{len(flagged):,} of {format_count(len(check.flagged), 'row')} flagged.", "lead")
    rows = [[str(check.rows[i]), format_number(check.leverage[i]), check.reason[i]] for i in flagged[:MAX_TABLE_ROWS]]
    table = TextTable(["row", "leverage", "reason"], rows, "rrl", total_row_count=len(flagged))
    return [
        headline,
        *([table] if rows else []),
        *([Paragraph(check.unchecked_note, "aside")] if check.unchecked else []),
    ]


def build_summary_blocks(summary: TableSummary) -> list[Block]:
    table = summary.as_columns()
    rows = [
        [name, format_number(mean, 4), format_number(sd, 4)]
        for name, mean, sd in zip(table["column"][:MAX_TABLE_ROWS], table["mean"], table["sd"])
    ]
    target_clause = f", with the target {summary.target}" if summary.target else ""
    headline = (
        f"A summary of {format_count(summary.rows, 'row')} and "
        f"{format_count(len(summary.columns), 'column')}{target_clause}."
    )
    return [
        Paragraph(headline, "lead"),
        TextTable(["column", "mean", "sd"], rows, "lrr", total_row_count=len(summary.columns)),
    ]
