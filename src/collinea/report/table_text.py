"""Formatting of a regression table's cells and notes as text."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from collinea.formulas.terms import format_term_label
from collinea.model.model import Model
from collinea.model.table import CoefficientEntry, RegressionTable
from collinea.report.blocks import Block, Paragraph, TextTable
from collinea.report.fit_text import format_ratios
from collinea.text import (
    choose_plural_form,
    escape_control_characters,
    format_compact_number,
    format_count,
    format_list,
    format_number,
)

_FOOTNOTES = {
    "not estimable": ("–", "Not estimable: the column is in an exact dependency, or is absorbed."),
    "separated": ("∞", "Separated: no finite estimate exists."),
    "set by the remedy": ("†", "The data do not determine this coefficient, so it reflects the remedy's assumption."),
    "unreliable": ("‡", "No interval holds, because the series drift or the estimate rests on one group or time."),
}
_MAX_DEPENDENCIES = 3


class FormattedTable(NamedTuple):
    """The text of a regression table. Each row starts with its label; a coefficient cell may have two lines."""

    header: list[list[str]]
    coefficients: list[list[str]]
    summary_rows: list[list[str]]
    notes: list[str]

    @property
    def single_line_rows(self) -> list[list[str]]:
        """The coefficient rows, split into one row per line of text, followed by the summary rows."""
        rows = (zip_longest(*(cell.split("\n") for cell in row), fillvalue="") for row in self.coefficients)
        return [*(list(line) for lines in rows for line in lines), *self.summary_rows]


def format_regression_table(table: RegressionTable) -> FormattedTable:
    """Format the header, the coefficients (intercept last), the summary rows and the notes of `table`."""
    models, cells = table.models, {(cell.model, cell.column): cell for cell in table.entries}
    columns = sorted(dict.fromkeys(column for _, column in cells), key=lambda column: column == table.intercept_name)
    components_by_column = {
        name: components for model in models.values() for name, components in model.design.column_components.items()
    }

    def get_display_name(name: str) -> str:
        """Return the escaped label of `name`, applying `table.labels` to the whole name or else to its components."""
        if name in table.labels or name not in components_by_column:
            return escape_control_characters(table.labels.get(name, name))
        components = (
            replace(component, source=table.labels.get(component.source, component.source))
            if component.kind != "expression"
            else component
            for component in components_by_column[name]
        )
        return escape_control_characters(format_term_label(tuple(components)))

    targets = [
        get_display_name(model.target) + (f" = {escape_control_characters(model.event)}" if model.event else "")
        for model in models.values()
    ]
    coefficients = [
        [
            get_display_name(column),
            *(_format_cell(cells[key, column], table) if (key, column) in cells else "" for key in models),
        ]
        for column in columns
    ]
    summary_rows = [
        [name, *map(escape_control_characters, row)]
        for name, row in _build_summary_rows(table, get_display_name).items()
        if any(row)
    ]
    header = [["", *targets], ["", *map(escape_control_characters, models)]]
    return FormattedTable(
        header, coefficients, summary_rows, list(map(escape_control_characters, _build_notes(table, get_display_name)))
    )


def _format_cell(cell: CoefficientEntry, table: RegressionTable) -> str:
    """Format an estimate with its stars and footnote symbol, and any interval or standard error on a second line."""
    footnote_symbol = _FOOTNOTES[cell.remark][0] if cell.remark else ""
    if math.isnan(cell.estimate):
        return footnote_symbol
    is_ratio = table.ratios and not table.models[cell.model].family.is_gaussian

    def format_value(value: float) -> str:
        return (
            format_ratios(np.log([value + 1e-300]), table.digits)[0] if is_ratio else format_number(value, table.digits)
        )

    text = format_value(cell.estimate) + "*" * sum(cell.p_value < level for level in table.stars) + footnote_symbol
    if math.isnan(cell.low):
        return text
    return (
        f"{text}\n[{format_value(cell.low)}; {format_value(cell.high)}]"
        if table.intervals
        else f"{text}\n({format_value(cell.se)})"
    )


def _build_summary_rows(table: RegressionTable, get_display_name: Callable[[str], str]) -> dict[str, list[str]]:
    """Return the rows below the coefficients by label, with one cell per model. The caller omits blank rows."""
    models = list(table.models.values())
    absorbed = [[factor.name for factor in model.design.absorbed] for model in models]
    rows = {
        "Model": []
        if all(model.family.is_gaussian for model in models)
        else [model.family.model_name for model in models],
        "Method": [model.label.partition(", lam")[0].partition(", k ")[0] for model in models],
        "Penalty": [_format_setting(model, False) for model in models],
        "Size": [_format_setting(model, True) for model in models],
        **{
            f"{get_display_name(name)} effects": [
                "yes" if name in absorbed_names else "as dummies" if name in m.design.levels else "no"
                for m, absorbed_names in zip(models, absorbed)
            ]
            for name in dict.fromkeys(itertools.chain(*absorbed))
        },
        "Rows": [f"{model.rows:,}" for model in models],
        "Groups": [f"{model.groups:,}" if model.groups else "" for model in models],
    }
    for k, (model, absorbed_names) in enumerate(zip(models, absorbed)):
        r2_name = "R²" if model.fit_statistics.has_intercept else "R² uncentred"
        name = (r2_name if model.family.is_gaussian else "Deviance explained") + (" within" if absorbed_names else "")
        rows.setdefault(name, [""] * len(models))[k] = f"{model.r2:.3f}" if math.isfinite(model.r2) else ""
    return rows


def _format_setting(model: Model, is_count: bool) -> str:
    """Format the model's setting if it is of the requested kind (a count if `is_count`, else a penalty)."""
    if model.setting is None or isinstance(model.setting, int) != is_count:
        return ""
    return (
        format_count(model.setting, "variable" if model.method == "select" else "component")
        if is_count
        else format_compact_number(model.setting)
    )


def _build_notes(table: RegressionTable, get_display_name: Callable[[str], str]) -> list[str]:
    """Return the notes on scale, standard errors, stars, footnote symbols, dependencies and reference levels."""
    models = table.models

    def format_model_scope(keys: Sequence[str]) -> str:
        """Return a clause such as " in models a and b", or "" if `keys` covers all models."""
        return (
            ""
            if len(keys) == len(models)
            else f" in {choose_plural_form(keys, 'model', 'models')} {format_list(keys, len(keys))}"
        )

    def group_models_by_text(get_texts: Callable[[Model], Iterable[str]]) -> dict[str, str]:
        """Map each text that `get_texts` returns to the scope clause of the models that it applies to."""
        keys_by_text: dict[str, list[str]] = {}
        for key, model in models.items():
            for text in get_texts(model):
                keys_by_text.setdefault(text, []).append(key)
        return {text: format_model_scope(keys) for text, keys in keys_by_text.items()}

    notes = []
    for name, scope in group_models_by_text(lambda m: [] if m.family.is_gaussian else [m.family.ratio_name]).items():
        notes.append(f"Coefficients{scope} are {'' if table.ratios else 'log '}{name}s.")
    if covariance_scopes := group_models_by_text(
        lambda m: (
            ["the posterior's" if c.kind == "posterior" else c.description]
            if (c := m.fit_statistics.covariance)
            else []
        )
    ):
        uncertainty_text = "95% intervals are in brackets" if table.intervals else "Standard errors are in parentheses"
        notes.append(f"{uncertainty_text}: {'; '.join(text + scope for text, scope in covariance_scopes.items())}.")
    if table.stars and any(cell.p_value >= 0 for cell in table.entries):
        notes.append(", ".join(f"{'*' * k} p < {level:g}" for k, level in enumerate(table.stars, 1)) + ".")
    if untested := [key for key, model in models.items() if not model.has_valid_p_values]:
        notes.append(
            f"No p-values hold{format_model_scope(untested)}, after a penalty, a selection or a change of columns."
        )
    notes += [
        f"{mark} {text}"
        for remark, (mark, text) in _FOOTNOTES.items()
        if any(c.remark == remark for c in table.entries)
    ]
    dependency_scopes = group_models_by_text(
        lambda model: [
            dependency.rename_columns(get_display_name).format_summary(5)
            for dependency in model.dependencies[:_MAX_DEPENDENCIES]
        ]
    )
    notes += [
        f"Tied{scope}, so that the data hardly divide their effects: {text}."
        for text, scope in dependency_scopes.items()
    ]
    references = {
        key: [
            f"{get_display_name(name)} = {levels[0]}"
            for name, levels in model.design.levels.items()
            if name in model.inputs and f"{name}[{levels[0]}]" not in model.columns
        ]
        for key, model in models.items()
    }
    reference_texts = list(dict.fromkeys(itertools.chain(*references.values())))
    reference_counts = Counter(text.rpartition(" = ")[0] for text in reference_texts)
    # Name the models only where they use different reference levels for the same factor.
    reference_texts = [
        text + format_model_scope([key for key in models if text in references[key]])
        if reference_counts[text.rpartition(" = ")[0]] > 1
        else text
        for text in reference_texts
    ]
    return (
        [*notes, f"Reference levels: {format_list(reference_texts, len(reference_texts))}."]
        if reference_texts
        else notes
    )


def build_table_blocks(table: RegressionTable) -> list[Block]:
    """Return the display blocks for `table`: a text table with one column per model, and a paragraph of notes."""
    formatted = format_regression_table(table)
    targets, keys = formatted.header
    text_table = TextTable(
        keys,
        [["Target", *targets[1:]], *formatted.single_line_rows],
        "l" + "r" * len(table.models),
        is_always_complete=True,
    )
    return [text_table, Paragraph(" ".join(formatted.notes), "aside")]
