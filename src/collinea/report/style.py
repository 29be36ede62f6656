"""Colour-blind-safe colours, the base layout, and builders of Plotly axes and traces for all figures."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from collinea.core.arrays import FloatArray
from collinea.report.labels import abbreviate_names, escape_label
from collinea.text import format_compact_number

FOREGROUND_COLOUR, GREY, LIGHT_GREY, GRID_COLOUR, SHADING_COLOUR, BACKGROUND_COLOUR = (
    "#22262b",
    "#8a9099",
    "#d3d7dc",
    "#eceef1",
    "#f1f4f7",
    "#ffffff",
)
HIGHLIGHT_COLOUR = "#c2185b"
"""Marks the chosen setting or fit. No remedy or column uses this colour."""
VERDICT_COLOURS = {"determined": "#00664a", "imprecise": "#5d646d", "entangled": "#a35200", "unreliable": "#8a1253"}
_REMEDY_COLOURS = {
    "ols": "#3b3f45", "ridge": "#0072b2", "pcr": "#009e73", "pls": "#56b4e9", "lasso": "#d55e00", "enet": "#e69f00",
    "drop": "#cc79a7", "combine": "#882255", "prior": "#332288", "tls": "#999933", "firth": "#117733",
}  # fmt: skip
COLUMN_COLOURS = ("#332288", "#cc6677", "#44aa99", "#aa4499", "#999933", "#117733")
DIVERGING_COLOUR_SCALE = [[0, "#b2182b"], [0.25, "#f4a582"], [0.5, "#f7f7f7"], [0.75, "#92c5de"], [1, "#2166ac"]]
SURFACE_STYLE = {
    "type": "surface", "colorscale": [[0, "#e9eef5"], [0.08, "#ccd7e6"], [0.4, "#a9bbd3"], [1, "#8299b8"]],
    "showscale": False, "opacity": 0.7, "hoverinfo": "skip",
    "lighting": {"ambient": 0.95, "diffuse": 0.1, "specular": 0},
}  # fmt: skip
DARK_MODE_COLOURS = {
    FOREGROUND_COLOUR: "#e4e7eb", LIGHT_GREY: "#4a515a", GRID_COLOUR: "#2b3037", SHADING_COLOUR: "#22272e",
    BACKGROUND_COLOUR: "#16191d", HIGHLIGHT_COLOUR: "#ff7ab2",
    "#3b3f45": "#c9ced6", "rgba(59, 63, 69, 0.6)": "#c9ced6", "#0072b2": "#3d86f0", "#56b4e9": "#b5e2fa",
    "#332288": "#9d8df1", "#882255": "#d9719f", "#117733": "#4cb871", "#00664a": "#4fd1a5", "#5d646d": "#a3aab4",
    "#a35200": "#ffab57", "#8a1253": "#f58cc0", "#f7f7f7": "#2b3037", "#f4a582": "#8f4a3c", "#92c5de": "#2f5f87",
    "#b2182b": "#ff7b6b", "#2166ac": "#6db7ff", "#e9eef5": "#2a3442", "#ccd7e6": "#39475b", "#a9bbd3": "#4b5f7b",
    "#8299b8": "#6580a6",
}  # fmt: skip
"""Dark-mode replacements for the colours that lack contrast on a dark background."""
FONT_FAMILY = "system-ui, -apple-system, 'Segoe UI', Helvetica, Arial, sans-serif"

_BASE_LAYOUT = {
    "margin": {"l": 12, "r": 14, "t": 10, "b": 12},
    "font": {"family": FONT_FAMILY, "size": 12, "color": FOREGROUND_COLOUR},
    "paper_bgcolor": BACKGROUND_COLOUR,
    "plot_bgcolor": BACKGROUND_COLOUR,
    "legend": {"orientation": "h", "x": 0, "y": 1.02, "yanchor": "bottom"}
    | {"font": {"size": 11}, "itemsizing": "constant"},
    "hovermode": "closest",
    "dragmode": False,
    "hoverlabel": {"namelength": -1},
}

PlotlySpec = dict[str, Any]


def get_remedy_colour(remedy_name: str, opacity: float = 1.0) -> str:
    """Return the remedy's colour (grey if unknown) as a hex code, or as rgba(...) if `opacity` is not 1."""
    hex_code = _REMEDY_COLOURS.get(remedy_name, GREY)
    return (
        hex_code
        if opacity == 1
        else f"rgba({', '.join(str(int(hex_code[i : i + 2], 16)) for i in (1, 3, 5))}, {opacity})"
    )


def to_rounded_list(values: Any, digits: int = 5) -> Any:
    """Convert `values` to nested lists with `digits` significant digits, to keep pages small.

    Non-finite values become None, which Plotly does not draw.
    """
    array = np.asarray(values, dtype=np.float64)
    flat = [float(f"{value:.{digits}g}") if np.isfinite(value) else None for value in array.ravel().tolist()]
    return np.array(flat, dtype=object).reshape(array.shape).tolist()


def build_axis(title: str = "", **axis_options: Any) -> PlotlySpec:
    line_colours = {"gridcolor": GRID_COLOUR, "zerolinecolor": LIGHT_GREY}
    return {
        "title": {"text": title, "standoff": 8},
        **line_colours,
        "automargin": True,
        "tickformat": "~g",
        **axis_options,
    }


def compute_padded_range(values: Any, padding_fraction: float = 0.04) -> PlotlySpec:
    """Return an axis "range" over the finite `values`, padded at each end, or {} if they span no range."""
    finite = np.asarray(values, dtype=np.float64)[np.isfinite(values)]
    if not finite.size or not np.ptp(finite):
        return {}
    return {
        "range": [
            float(finite.min() - padding_fraction * np.ptp(finite)),
            float(finite.max() + padding_fraction * np.ptp(finite)),
        ]
    }


def build_log_axis(title: str, values: Any) -> PlotlySpec:
    """Build a logarithmic axis whose range and ticks cover the positive `values`."""
    logs = np.log10(np.asarray(values)[np.asarray(values) > 0])
    if not logs.size:
        return build_axis(title, type="log")
    decades = float(np.ptp(logs))
    # Plotly's default tick labels are written out in full and overlap.
    powers = np.arange(math.floor(logs.min()), math.ceil(logs.max()) + 1)
    mantissas = [1] if decades > 2 else [1, 2, 5] if decades > 0.7 else np.arange(1, 10, 1 if decades > 0.3 else 0.5)
    ticks = np.outer(10.0 ** powers[powers % max(1, math.ceil(decades / 5)) == 0], mantissas).ravel()
    tick_options = {
        "tickvals": to_rounded_list(ticks),
        "ticktext": [f"{tick:.4g}".replace("e-0", "e-") for tick in ticks],
    }
    return build_axis(title, type="log", **(tick_options if decades > 0.1 else {}), **compute_padded_range(logs, 0.07))


def build_category_axis(names: Sequence[str], max_label_length: int = 24, **axis_options: Any) -> PlotlySpec:
    """Build an axis with `names` at positions 0, 1, 2, ..., from the top down. An empty name gets no tick."""
    positions = [i for i, name in enumerate(names) if name]
    ticks: PlotlySpec = {
        "tickvals": positions,
        "ticktext": list(map(escape_label, abbreviate_names([names[i] for i in positions], max_label_length))),
    }
    ticks |= {"ticklabelstandoff": 6}
    return build_axis(
        **{"range": [len(names) - 0.5, -0.5], "showgrid": False, "zeroline": False, **ticks, **axis_options}
    )


def build_line_trace(x: Any, y: Any, colour: str, name: str = "", width: float = 2, **trace_options: Any) -> PlotlySpec:
    """Build a line trace. It has a legend entry and hover text only if `name` is given."""
    points = {"type": "scatter", "mode": "lines", "x": to_rounded_list(x), "y": to_rounded_list(y)}
    name_options = {"name": escape_label(name), "showlegend": bool(name), "hoverinfo": "x+y+name" if name else "skip"}
    return {**points, "line": {"color": colour, "width": width}, **name_options, **trace_options}


def build_scatter_trace(x: Any, y: Any, name: str, colour: str, **marker: Any) -> PlotlySpec:
    return build_line_trace(x, y, colour, name, mode="markers", marker={"color": colour, **marker})


def build_band_trace(x: Any, low: Any, high: Any, colour: str) -> PlotlySpec:
    """Build a filled band between the curves `low` and `high`."""
    return build_line_trace(
        np.concatenate([x, x[::-1]]),
        np.concatenate([low, high[::-1]]),
        colour,
        width=0,
        fill="toself",
        fillcolor=colour,
    )


def build_vertical_marker(x: float, name: str, values: FloatArray, is_second: bool = False) -> PlotlySpec:
    """Build a labelled vertical line at `x`, with the label on the side facing the median of the settings `values`.

    `is_second` changes the dash pattern and lowers the label, so that two markers remain distinct.
    """
    label: PlotlySpec = {
        "text": f"{name}: {format_compact_number(x, 2)}",
        "textangle": 0,
        "textposition": "end",
        "font": {"size": 11, "color": HIGHLIGHT_COLOUR},
    }
    label |= {"xanchor": "left" if x <= np.median(values) else "right", "yanchor": "top" if is_second else "bottom"}
    line = {"color": HIGHLIGHT_COLOUR, "width": 1.5, "dash": "dot" if is_second else "dash"}
    return {
        "type": "line",
        "x0": x,
        "x1": x,
        "y0": 0,
        "y1": 1,
        "yref": "paper",
        "line": line,
        "label": label | {"padding": 3},
    }


def build_labelled_points(
    x: Any, names: Sequence[str], row_indices: Iterable[int] | None = None, **trace_options: Any
) -> PlotlySpec:
    """Build a trace with one point per name, at `row_indices` (default 0, 1, ...). Hovering shows the full name."""
    coordinates = {
        "x": to_rounded_list(x),
        "y": list(range(len(names)) if row_indices is None else row_indices),
        "showlegend": False,
    }
    return {
        "type": "scatter",
        "mode": "markers",
        **coordinates,
        "hovertext": list(map(escape_label, names)),
        "hoverinfo": "x+text",
        **trace_options,
    }


def build_figure_spec(
    data: Sequence[PlotlySpec], xaxis: PlotlySpec, yaxis: PlotlySpec, height: int = 340, **layout: Any
) -> PlotlySpec:
    """Combine traces and axes with the base layout, widening the top margin if a shape has a label."""
    if any("label" in shape for shape in layout.get("shapes", ())):
        layout["margin"] = _BASE_LAYOUT["margin"] | {"t": 22}  # type: ignore[operator]
    return {"data": list(data), "layout": {"height": height, "xaxis": xaxis, "yaxis": yaxis, **_BASE_LAYOUT, **layout}}


def build_scene_spec(
    data: Sequence[PlotlySpec], titles: Sequence[str], eye: Sequence[float], height: int, **layout: Any
) -> PlotlySpec:
    """Build a 3D figure with the camera at `eye`. Axis `titles` cannot be escaped, so must never hold user input."""
    axis_style = {"gridcolor": LIGHT_GREY, "showspikes": False, "nticks": 5, "tickfont": {"size": 10}}
    scene: PlotlySpec = {
        f"{name}axis": {"title": {"text": title, "font": {"size": 12}}, **axis_style}
        for name, title in zip("xyz", titles)
    }
    scene["camera"] = {"eye": dict(zip("xyz", eye)), "center": {"x": 0, "y": 0, "z": -0.17}}
    scene |= {"aspectmode": "manual", "aspectratio": {"x": 1, "y": 1, "z": 0.6}, "dragmode": "turntable"}
    hidden_axis, margin = {"visible": False}, dict.fromkeys("lrtb", 0)
    return build_figure_spec(
        data, hidden_axis, hidden_axis, height, margin=margin, scene=scene, **layout, uirevision="still"
    )
