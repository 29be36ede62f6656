"""The 3D plot of the objective over two entangled coefficients, with one view for each distinct remedy fit."""

from typing import Any

import numpy as np

from collinea.advice.analysis import Analysis
from collinea.core.arrays import FloatArray
from collinea.report import style
from collinea.report.blocks import Figure, Plot, TextTable, View
from collinea.report.labels import abbreviate_names, escape_label
from collinea.report.style import FOREGROUND_COLOUR, PlotlySpec, get_remedy_colour, to_rounded_list
from collinea.studies.trough import ObjectiveSurface, Trough
from collinea.text import capitalise_first_letter, format_compact_number, format_list, format_near_one, format_number

_LINE_WIDTH_FRACTION = 0.015
"""The half-width, as a fraction of the plotted range, of the ribbon that displays a one-dimensional surface."""


def build_trough_figure(analysis: Analysis) -> Figure | None:
    if (trough := analysis.trough) is None:
        return None
    surfaces = [surface for surface in trough.surfaces if not surface.duplicate_label]
    traces_by_surface = [_build_surface_traces(surface, trough) for surface in surfaces]
    surface_indices = [k for k, surface_traces in enumerate(traces_by_surface) for _ in surface_traces]
    views = [
        View(
            _format_surface_label(surface, analysis),
            [surface_index == k for surface_index in surface_indices],
            _describe_surface(surface, trough),
        )
        for k, surface in enumerate(surfaces)
    ]
    legend_text = "<br>".join(
        f"b{k}: {escape_label(name)}" for k, name in enumerate(abbreviate_names(trough.columns, 40), 1)
    )
    legend: PlotlySpec = {
        "text": legend_text,
        "x": 0,
        "y": 1,
        "xref": "paper",
        "yref": "paper",
        "showarrow": False,
        "align": "left",
    }
    has_negative_slope = (
        np.prod(next((s for s in surfaces if not s.is_one_dimensional), surfaces[0]).flattest_direction) < 0
    )
    data = [
        trace | {"visible": k == 0, "showlegend": False}
        for k, surface_traces in enumerate(traces_by_surface)
        for trace in surface_traces
    ]
    spec = style.build_scene_spec(
        data, ("b1", "b2", "objective"), (1.6, -0.6 if has_negative_slope else 0.6, 0.75), 440, annotations=[legend]
    )
    for axis, low, high in zip("xy", *to_rounded_list([trough.low, trough.high])):
        spec["layout"]["scene"][f"{axis}axis"]["range"] = [low, high]
    loss = "mean squared error" if analysis.family.is_gaussian else "mean deviance, as a quadratic about the fit,"
    caption = (
        f"b1 and b2 are the standardised coefficients of {format_list(trough.columns)}, whose correlation is "
        f"{format_near_one(trough.correlation)}. The height is the {loss} plus any penalty."
    )
    return Figure([Plot("trough", "The objective over the two most entangled coefficients", spec, views)], caption)


def _format_surface_label(surface: ObjectiveSurface, analysis: Analysis) -> str:
    return surface.label + (
        " (advised)" if analysis.advised_fit and analysis.advised_fit.label == surface.label else ""
    )


def _build_surface_traces(surface: ObjectiveSurface, trough: Trough) -> list[PlotlySpec]:
    """Build the traces of `surface`, with its minimum and bootstrap points or, if not unique, its line of solutions."""

    def build_point_trace(name: str, points: FloatArray, **trace_options: Any) -> PlotlySpec:
        coordinates = dict(zip("xyz", to_rounded_list(np.reshape(points, (-1, 3)).T, 7)))
        return (
            {"type": "scatter3d", "mode": "markers", "name": name, "hoverinfo": "x+y+z+name"}
            | coordinates
            | trace_options
        )

    def build_labelled_trace(name: str, points: FloatArray, **trace_options: Any) -> PlotlySpec:
        return build_point_trace(
            name, points, textposition="top center", textfont={"size": 13, "color": FOREGROUND_COLOUR}, **trace_options
        )

    grid = surface.grid
    if surface.is_one_dimensional:
        ribbon_offset = _LINE_WIDTH_FRACTION * np.append(
            surface.flattest_direction[::-1] * [1, -1] * (trough.high - trough.low), 0.0
        )
        grid = np.concatenate([grid - ribbon_offset, grid + ribbon_offset])
        x, y = grid[..., 0], grid[..., 1]
    else:
        x, y = grid[0, :, 0], grid[:, 0, 1]
    traces = [
        style.SURFACE_STYLE | {"x": to_rounded_list(x), "y": to_rounded_list(y), "z": to_rounded_list(grid[..., 2], 7)}
    ]
    if surface.is_unique:
        traces.append(
            build_point_trace(
                "a resample",
                surface.resample_points,
                marker={"size": 2.2, "color": get_remedy_colour(surface.method, 0.6)},
            )
        )
        # Raise the label on a vertical line, so that it does not overlap the bootstrap points.
        label_point, line = surface.minimum.copy(), {"color": style.HIGHLIGHT_COLOUR, "width": 3}
        label_point[2] += 0.45 * (np.nanmax(grid[..., 2]) - label_point[2])
        traces.append(
            build_labelled_trace(
                "",
                np.array([surface.minimum, label_point]),
                mode="lines+text",
                text=["", "the fit"],
                line=line,
                hoverinfo="skip",
            )
        )
        traces.append(
            build_point_trace(
                "the fit", surface.minimum, marker={"size": 6, "color": style.HIGHLIGHT_COLOUR, "symbol": "diamond"}
            )
        )
    elif (endpoints := surface.solution_line) is not None:
        line = {"color": style.HIGHLIGHT_COLOUR, "width": 6}
        endpoint_labels = ["equal answers" if b1 == endpoints[:, 0].min() else "" for b1 in endpoints[:, 0]]
        traces.append(
            build_labelled_trace("equal answers", endpoints, mode="lines+text", text=endpoint_labels, line=line)
        )
    return traces


def _describe_surface(surface: ObjectiveSurface, trough: Trough) -> str:
    """Return the caption of the view that shows `surface`."""
    duplicate_labels = [other.label for other in trough.surfaces if other.duplicate_label == surface.label]
    duplicates_note = f" Nearly the same fit: {'; '.join(duplicate_labels)}." if duplicate_labels else ""
    if not surface.is_unique:
        location = "on the marked line" if surface.solution_line is not None else "of the surface"
        return f"Every point {location} fits exactly as well, so {surface.label} has no single answer."
    points_text = "Each dot is a resample's answer"
    if surface.is_one_dimensional:
        text = f"{capitalise_first_letter(surface.label)} allows only one line, and the fit is its lowest point."
        return text + (f" {points_text}." if len(surface.resample_points) else "") + duplicates_note
    text = f"The diamond is the fit of {surface.label}, at the lowest point."
    if (curvature_ratio := surface.curvatures[1] / surface.curvatures[0]) >= 2:
        text += (
            f" The surface curves {format_compact_number(curvature_ratio, 2)} times as sharply across the trough as "
            "along it."
        )
    if len(surface.resample_points) > 1:
        sd_along, sd_across = surface.resample_sds
        is_elongated = curvature_ratio >= 2 and sd_along >= 1.5 * sd_across > 0
        text += f" {points_text}" + (
            f", and they spread {format_compact_number(sd_along / sd_across, 2)} times as far along it."
            if is_elongated
            else "."
        )
    return text + duplicates_note


def build_trough_table(analysis: Analysis) -> TextTable | None:
    """Tabulate the two coefficients and the objective at each remedy's minimum."""
    if (trough := analysis.trough) is None:
        return None
    rows = [
        [
            _format_surface_label(surface, analysis),
            *(format_number(value) if surface.is_unique else "–" for value in surface.minimum[:2]),
            format_number(surface.minimum[2], 4),
        ]
        for surface in trough.surfaces
    ]
    headers = ["remedy", *(f"b{k}: {name}" for k, name in enumerate(trough.columns, 1)), "objective"]
    return TextTable(headers, rows, "lrrr", "Where each fit lies. A dash is not estimable.")
