"""Dispatch from each result type to its text and figures. `Result` calls these functions by name."""

import os
from collections.abc import Callable
from typing import Any

from collinea.advice.advice import Advice
from collinea.advice.analysis import Analysis
from collinea.diagnosis.applicability_domain import Check
from collinea.diagnosis.diagnosis import Diagnosis
from collinea.errors import InputError, build_unknown_name_error
from collinea.model.components import Components
from collinea.model.model import Model
from collinea.model.path import Path
from collinea.model.table import RegressionTable
from collinea.report import (
    analysis_figures,
    analysis_report,
    column_figures,
    diagnosis_text,
    fit_text,
    importance_text,
    ledger_text,
    study_figures,
    study_text,
    terminal,
)
from collinea.report.blocks import Block, Figure, Paragraph, Plot
from collinea.report.forest_plot import build_verdict_figure
from collinea.report.labels import escape_label
from collinea.report.table_text import build_table_blocks
from collinea.resampling.tuning import Tuning
from collinea.result import Result
from collinea.storage import open_atomic_writer
from collinea.streaming.table_summary import TableSummary
from collinea.studies.comparison import Comparison
from collinea.studies.importance import Importance
from collinea.studies.learning_curve import LearningCurve
from collinea.studies.perturbation import Perturbation
from collinea.studies.selection import ErrorByLength, StabilitySelection
from collinea.studies.shortlist import Shortlist
from collinea.studies.simulation import Simulation
from collinea.studies.stability import Stability
from collinea.text import format_count

_GOAL_TITLES = {"explain": "Explaining", "predict": "Predicting", "select": "Choosing columns for"}
_BLOCK_BUILDERS: dict[type, Callable[[Any], list[Block]]] = {
    Advice: study_text.build_advice_blocks,
    Analysis: analysis_report.build_short_report,
    Check: fit_text.build_check_blocks,
    Comparison: study_text.build_comparison_blocks,
    Components: fit_text.build_component_blocks,
    Diagnosis: diagnosis_text.build_diagnosis_blocks,
    ErrorByLength: study_text.build_error_by_length_blocks,
    Importance: importance_text.build_importance_blocks,
    LearningCurve: study_text.build_learning_curve_blocks,
    Model: fit_text.build_model_blocks,
    Path: fit_text.build_path_blocks,
    Perturbation: study_text.build_perturbation_blocks,
    RegressionTable: build_table_blocks,
    Shortlist: study_text.build_shortlist_blocks,
    Simulation: study_text.build_simulation_blocks,
    Stability: study_text.build_stability_blocks,
    StabilitySelection: study_text.build_selection_blocks,
    TableSummary: fit_text.build_summary_blocks,
    Tuning: fit_text.build_tuning_blocks,
}
_FIGURE_BUILDERS: dict[type, dict[str, Callable[[Any], Figure | None]]] = {
    Analysis: analysis_figures.FIGURE_BUILDERS,
    Check: {"leverage": column_figures.build_leverage_figure},
    Comparison: {
        "errors": study_figures.build_error_figure,
        "calibration": study_figures.build_calibration_figure,
        "spread": lambda comparison: study_figures.build_bootstrap_figure(study_text.get_stabilities(comparison)),
    },
    Diagnosis: {
        "correlation": column_figures.build_correlation_figure,
        "spectrum": column_figures.build_spectrum_figure,
        "coefficients": build_verdict_figure,
    },
    ErrorByLength: {"length": study_figures.build_error_by_length_figure},
    Importance: {"importance": study_figures.build_importance_figure},
    LearningCurve: {"learning_curve": study_figures.build_learning_curve_figure},
    Components: {
        "loadings": lambda components: (
            column_figures.build_loading_figure(components) if components.loadings.size else None
        )
    },
    Model: {
        "curve": column_figures.build_coefficient_curve_figure,
        "coefficients": column_figures.build_coefficient_figure,
        "tuning": lambda model: (
            model.tuning and column_figures.build_tuning_figure(model.tuning, model.method, model.label)
        ),
    },
    Path: {"path": column_figures.build_path_figure},
    Perturbation: {"shift": study_figures.build_perturbation_figure},
    Shortlist: {"length": lambda shortlist: study_figures.build_error_by_length_figure(shortlist.error_by_length)},
    Simulation: {"answers": study_figures.build_simulation_figure},
    Stability: {
        "spread": study_figures.build_stability_figure,
        "selection": lambda s: study_figures.build_selection_figure(s, s.remedy.name, s.remedy.label),
    },
    StabilitySelection: {"selection": study_figures.build_selection_figure},
    Tuning: {"tuning": column_figures.build_tuning_figure},
}


def build_result_blocks(result: Result, with_ledger: bool = True) -> list[Block]:
    """Build the blocks of `result`: urgent ledger notices, its content and, if `with_ledger`, the other entries."""
    ledger = getattr(result, "ledger", ())
    # An analysis or a diagnosis includes the urgent entries among its own notices.
    urgent_entries = (
        [] if isinstance(result, Analysis | Diagnosis) else [entry for entry in ledger if entry.urgency == "first"]
    )
    notices: list[Block] = [Paragraph(str(entry), "notice") for entry in urgent_entries]
    return (
        notices + _BLOCK_BUILDERS[type(result)](result) + ledger_text.build_ledger_blocks(ledger if with_ledger else ())
    )


def to_text(result: Result, full: bool) -> str:
    return terminal.render_text(build_result_blocks(result), full=full)


def collect_report_data(analysis: Analysis) -> dict[str, Any]:
    return analysis_figures.collect_report_data(analysis)


def to_html(result: Result) -> str:
    """Render `result` as an HTML fragment for a notebook."""
    from collinea.report import pages

    return pages.render_fragment(build_result_blocks(result))


def save_html(result: Result, path: str | os.PathLike[str]) -> None:
    """Write `result` and its figures to `path` as a self-contained HTML page."""
    from collinea.report import pages

    with open_atomic_writer(path, "HTML", result.sources) as file:
        if isinstance(result, Analysis):
            diagnosis = result.diagnosis
            title = f"{_GOAL_TITLES[result.advice.goal]} {diagnosis.target_label}"
            shape = format_count(diagnosis.rows, "row"), format_count(len(diagnosis.columns), "column")
            subtitle = " · ".join([*(source.name for source in result.sources[:1]), *shape])
            file.write(pages.render_page(title, subtitle, analysis_report.build_long_report(result)).encode())
        else:
            figures = [
                figure
                for build_figure in _FIGURE_BUILDERS.get(type(result), {}).values()
                if (figure := build_figure(result))
            ]
            file.write(pages.render_page(type(result).__name__, "", [*build_result_blocks(result), *figures]).encode())


def save_table(table: RegressionTable, path: str | os.PathLike[str]) -> None:
    from collinea.report import table_files

    table_files.save_table(table, path)


def plot_result(result: Result, name: str | None) -> Any:
    """Return the Plotly figure `name` of `result`, or its first available figure if `name` is None.

    For a figure with several plots, return the first, unless `name` identifies one, as in "path_lasso".
    """
    from plotly.graph_objects import Figure as PlotlyFigure

    builders = _FIGURE_BUILDERS.get(type(result), {})
    figure_names = [
        figure_name
        for figure_name in builders
        if name is None or name == figure_name or name.startswith(f"{figure_name}_")
    ]
    if name and not figure_names:
        raise build_unknown_name_error(name, builders, "figure")
    figure = next(filter(None, (builders[figure_name](result) for figure_name in figure_names)), None)
    if figure is None:
        raise InputError(f"This {type(result).__name__} has nothing to show{f' as {name!r}' if name else ''}.")
    plots = {plot.name: plot for plot in figure.plots}
    if name not in (None, *figure_names, *plots):
        raise build_unknown_name_error(name, plots, "figure")
    return PlotlyFigure(_build_standalone_spec(plots.get(name or "", figure.plots[0])))


def _build_standalone_spec(plot: Plot) -> dict[str, Any]:
    """Return the spec of `plot` with the title and view selector that an HTML page would otherwise provide."""

    layout = plot.spec["layout"]
    title = {"text": escape_label(plot.title), "x": 0.01, "y": 0.99, "yanchor": "top", "yref": "container"}
    layout = layout | {"title": title | {"font": {"size": 14}}, "dragmode": "zoom", "template": "none"}
    layout |= {"height": layout["height"] + 70, "margin": layout["margin"] | {"t": 80}}
    if plot.views:
        buttons = [
            {"label": escape_label(name), "method": "restyle", "args": ["visible", list(visible)]}
            for name, visible, _ in plot.views
        ]
        layout["updatemenus"] = [{"buttons": buttons, "x": 1, "xanchor": "right", "y": 1}]
    return {"data": plot.spec["data"], "layout": layout}
