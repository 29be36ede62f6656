"""The forest plot: coefficients and their intervals, grouped by dependency and marked by verdict."""

from collections.abc import Sequence

import numpy as np

from collinea.core.arrays import FloatArray
from collinea.diagnosis.diagnosis import Diagnosis
from collinea.remedies.base import Trait
from collinea.report import style
from collinea.report.blocks import Figure
from collinea.report.diagnosis_text import rank_columns_for_display
from collinea.report.fit_text import get_focus_indices, order_columns_for_display
from collinea.report.labels import escape_label
from collinea.report.style import GREY, PlotlySpec, build_axis, build_category_axis, build_figure_spec, build_line_trace
from collinea.studies.trough import ResampledFit
from collinea.text import capitalise_first_letter

_MAX_ROWS = 24
_VERDICT_SYMBOLS = {"determined": "circle", "imprecise": "circle-open", "entangled": "diamond", "unreliable": "x"}
_MAX_AXIS_RANGE_RATIO = 4.0
"""The axis extends to at most this multiple of the largest interval limit of the columns that are not entangled."""
_MAX_LOG_RATIO = 12.0
ColumnSection = tuple[str, list[int]]
"""A heading and its column indices. The heading is empty for ungrouped columns."""


def build_verdict_figure(diagnosis: Diagnosis, advised_fit: ResampledFit | None = None) -> Figure | None:
    """Plot the unpenalised estimates, and mark those of `advised_fit` if it is another remedy on the same columns.

    Return None if there is no target or the design is saturated.
    """
    if not diagnosis.target or diagnosis.is_saturated:
        return None
    indices = rank_columns_for_display(diagnosis)[:_MAX_ROWS]
    groups = [group for group in diagnosis.groups if any(d.is_major for d in group.dependencies)]
    sections = _group_into_sections(diagnosis, indices, [group.columns for group in groups], "Tied together")
    verdicts = [diagnosis.verdicts[name] for name in diagnosis.columns]
    values = np.column_stack([diagnosis.coef, diagnosis.interval]) * diagnosis.sd[:, None]
    caption = (
        f"{capitalise_first_letter(diagnosis.family.unpenalised_fit_name)}{diagnosis.within_suffix}, with 95% intervals"
    )
    shows_advised_fit = (
        advised_fit
        and Trait.HAS_VALID_P_VALUES not in advised_fit.stability.remedy.traits
        and advised_fit.model.columns == diagnosis.columns
    )
    return _build_forest_plot(
        diagnosis, sections, values, verdicts, caption, advised_fit=advised_fit if shows_advised_fit else None
    )


def build_remedy_figure(diagnosis: Diagnosis, fit: ResampledFit) -> Figure:
    """Plot the estimates and bootstrap intervals of `fit`, for when the unpenalised fit determines no coefficient."""
    magnitudes = np.abs(np.nan_to_num(fit.model.coef_std))
    indices = [
        j
        for j in order_columns_for_display(magnitudes, _MAX_ROWS, get_focus_indices(diagnosis)).tolist()
        if magnitudes[j] or not magnitudes.any()
    ]
    names = set(diagnosis.layout.get_names(indices))
    near_duplicates = [
        shown_names for group in diagnosis.near_duplicates if len(shown_names := [n for n in group if n in names]) > 1
    ]
    sections = _group_into_sections(diagnosis, indices, near_duplicates, "Near-duplicates")
    values = np.column_stack([fit.model.coef_std, fit.stability.interval])
    caption = (
        f"The data determine no single coefficient, so these reflect the assumption of {fit.label}. Each bar is the "
        "middle 95% of its resamples"
    )
    return _build_forest_plot(diagnosis, sections, values, ["imprecise"] * len(magnitudes), caption, with_legend=False)


def _group_into_sections(
    diagnosis: Diagnosis, indices: list[int], groups: Sequence[Sequence[str]], heading: str
) -> list[ColumnSection]:
    """Partition the column `indices` by `groups`. Sections with a focus column come first, then titled ones."""
    group_by_name = {name: k for k, names in enumerate(groups, 1) for name in names}
    indices_by_group: dict[int, list[int]] = {}
    for j in indices:
        indices_by_group.setdefault(group_by_name.get(diagnosis.columns[j], 0), []).append(j)
    sections = [(heading if k else "", group_indices) for k, group_indices in indices_by_group.items()]
    return sorted(
        sections,
        key=lambda section: (set(diagnosis.focus).isdisjoint(diagnosis.layout.get_names(section[1])), not section[0]),
    )


def _build_forest_plot(
    diagnosis: Diagnosis,
    sections: list[ColumnSection],
    values: FloatArray,
    verdicts: list[str],
    caption: str,
    with_legend: bool = True,
    advised_fit: ResampledFit | None = None,
) -> Figure:
    """Build a forest plot with one row per column of `sections`.

    `values` has shape (columns, 3): the standardised estimate and its lower and upper interval limits. `values` and
    `verdicts` cover all columns of the design.
    """
    family, has_headings = diagnosis.family, any(title for title, _ in sections)
    # Each row of the plot holds a column index, or -1 for a heading.
    heading_rows = [-1] if has_headings else []
    rows = [j for _, column_indices in sections for j in (*heading_rows, *column_indices)]
    shown_indices, names = [j for j in rows if j >= 0], [diagnosis.columns[j] if j >= 0 else "" for j in rows]
    non_entangled_magnitudes = np.abs(values[[j for j in shown_indices if verdicts[j] != "entangled"]])
    limit = min(
        _MAX_AXIS_RANGE_RATIO * np.fmax.reduce(non_entangled_magnitudes, axis=None, initial=0.0) or np.inf,
        np.inf if family.is_gaussian else _MAX_LOG_RATIO,
    )
    to_axis_scale: np.ufunc = np.positive if family.is_gaussian else np.exp
    traces = _build_interval_traces(rows, names, values, verdicts, limit, to_axis_scale, with_legend)
    plotted_values = [0.0, *np.clip(values[shown_indices], -limit, limit).ravel()]
    if advised_fit:
        advised_coef = advised_fit.model.as_columns()["coef_std"]
        row_indices = [i for i, j in enumerate(rows) if j >= 0 and abs(advised_coef[j]) <= limit]
        marked_values = [advised_coef[rows[i]] for i in row_indices]
        plotted_values += marked_values
        marker = {"symbol": "line-ns-open", "size": 12, "color": style.HIGHLIGHT_COLOUR, "line": {"width": 2}}
        trace_options = {"marker": marker, "name": escape_label(f"{advised_fit.label} (advised)"), "showlegend": True}
        traces.append(
            style.build_labelled_points(
                to_axis_scale(marked_values), [names[i] for i in row_indices], row_indices, **trace_options
            )
        )

    x_range = style.compute_padded_range(plotted_values).get("range", [-1, 1])
    if family.is_gaussian:
        x_axis = build_axis("standardised coefficient", zerolinecolor=GREY, range=x_range, nticks=6, tickangle=0)
    else:
        axis_title = f"{family.ratio_name} for one standard deviation"
        x_axis = style.build_log_axis(axis_title, np.exp(x_range)) | {"tickangle": 0}
    annotations = [
        _build_annotation(verdicts[j], i, style.VERDICT_COLOURS["unreliable"])
        for i, j in enumerate(rows)
        if j >= 0 and np.isnan(values[j, 0])
    ]
    null_line = {"type": "line", "x0": 1, "x1": 1, "y0": 0, "y1": 1, "yref": "paper"}
    shapes: list[PlotlySpec] = [] if family.is_gaussian else [null_line | {"line": {"color": GREY, "width": 1}}]
    for heading_row, (title, column_indices) in zip((i for i, j in enumerate(rows) if j < 0), sections):
        annotations.append(
            _build_annotation(title or "The other columns", heading_row, style.VERDICT_COLOURS["imprecise"])
        )
        background = {
            "type": "rect",
            "xref": "paper",
            "x0": 0,
            "x1": 1,
            "y0": heading_row - 0.45,
            "y1": heading_row + len(column_indices) + 0.45,
        }
        if title:
            shapes.append(background | {"fillcolor": style.SHADING_COLOUR, "line": {"width": 0}, "layer": "below"})

    caption += (
        f", for {len(shown_indices)} of the {len(verdicts):,} columns." if len(shown_indices) < len(verdicts) else "."
    )
    if (np.abs(values[shown_indices]) > limit).any():
        caption += " An arrow is an interval that runs off the figure."
    spec = build_figure_spec(
        traces, x_axis, build_category_axis(names), 64 + 22 * len(rows), shapes=shapes, annotations=annotations
    )
    title = "The coefficients, each with the other columns held fixed"
    return Figure.from_spec("coefficients", title, spec, caption, list(filter(None, names)))


def _build_interval_traces(
    rows: list[int],
    names: list[str],
    values: FloatArray,
    verdicts: list[str],
    limit: float,
    to_axis_scale: np.ufunc,
    with_legend: bool,
) -> list[PlotlySpec]:
    """Build each row's interval line, with an arrow where it exceeds ±`limit`, and its estimate's verdict marker."""
    traces, clipped_values = [], to_axis_scale(np.clip(values, -limit, limit))
    for verdict, symbol in _VERDICT_SYMBOLS.items():
        colour = style.VERDICT_COLOURS[verdict]
        row_indices = [i for i, j in enumerate(rows) if j >= 0 and verdicts[j] == verdict]
        arrows = {"symbol": ["triangle-left", "triangle-right"], "color": colour, "opacity": 1, "line": {"width": 0}}
        for i in row_indices:
            low, high = values[rows[i], 1:]
            arrow_markers = arrows | {"size": [9 * int(low < -limit), 9 * int(high > limit)]}
            traces.append(
                build_line_trace(
                    clipped_values[rows[i], 1:], [i, i], colour, mode="lines+markers", marker=arrow_markers
                )
            )
        if row_indices := [i for i in row_indices if abs(values[rows[i], 0]) <= limit]:
            trace_options = {
                "marker": {"color": colour, "size": 9, "symbol": symbol},
                "name": verdict,
                "showlegend": with_legend,
            }
            traces.append(
                style.build_labelled_points(
                    clipped_values[[rows[i] for i in row_indices], 0],
                    [names[i] for i in row_indices],
                    row_indices,
                    **trace_options,
                )
            )
    return traces


def _build_annotation(text: str, row: int, colour: str) -> PlotlySpec:
    position = {"x": 0.01, "xref": "paper", "xanchor": "left", "y": row}
    return position | {
        "text": f"<i>{text}</i>",
        "showarrow": False,
        "bgcolor": style.SHADING_COLOUR,
        "font": {"size": 11, "color": colour},
    }
