"""Figures of the design's columns and of single fits."""

from collections.abc import Sequence

import numpy as np

from collinea.advice.analysis import STABLE_RIDGE_LABEL
from collinea.core.arrays import FloatArray, IntArray
from collinea.diagnosis.applicability_domain import Check
from collinea.diagnosis.diagnosis import Diagnosis
from collinea.model.components import Components
from collinea.model.model import Model
from collinea.model.path import Path
from collinea.report import style
from collinea.report.blocks import Figure, Plot
from collinea.report.fit_text import (
    describe_tuned_setting,
    get_focus_indices,
    order_columns_for_display,
    select_evenly_spaced_indices,
)
from collinea.report.labels import escape_label
from collinea.report.style import (
    FOREGROUND_COLOUR,
    GREY,
    LIGHT_GREY,
    PlotlySpec,
    build_axis,
    build_category_axis,
    build_figure_spec,
    build_line_trace,
    build_log_axis,
    get_remedy_colour,
)
from collinea.resampling.tuning import Tuning
from collinea.studies.stability import Stability
from collinea.text import (
    capitalise_first_letter,
    format_count,
    format_list,
    format_near_one,
    format_number,
    format_percent,
)

_COEF_STD_AXIS_TITLE = "standardised coefficient"
_MAX_HEATMAP_COLUMNS = 24
_MAX_BACKGROUND_PATHS = 40


def build_correlation_figure(diagnosis: Diagnosis) -> Figure | None:
    """Build a heatmap of the correlations, or return None for fewer than two columns.

    A wide design is subsampled. Except for spectra, collinear columns are preferred and the order is from hierarchical
    clustering.
    """
    from scipy.cluster.hierarchy import leaves_list, linkage

    names, column_count = diagnosis.columns, len(diagnosis.columns)
    if column_count < 2:
        return None
    is_spectrum = diagnosis.correlations.is_spectrum
    indices = select_evenly_spaced_indices(column_count, _MAX_HEATMAP_COLUMNS)
    if column_count > _MAX_HEATMAP_COLUMNS and not is_spectrum:
        index_by_name = {name: j for j, name in enumerate(names)}
        groups = diagnosis.near_duplicates or [group.columns for group in diagnosis.groups]
        collinear_indices = [index_by_name[name] for group in groups[:_MAX_HEATMAP_COLUMNS] for name in group[:8]]
        indices = np.array(list(dict.fromkeys([*collinear_indices, *indices.tolist()]))[:_MAX_HEATMAP_COLUMNS])
    matrix = diagnosis.correlation_matrix(indices)
    if not is_spectrum:
        distances = np.clip(1 - np.abs(matrix), 0, 1)[np.triu_indices(len(indices), 1)]
        order = leaves_list(linkage(distances, "average", optimal_ordering=True))
        indices, matrix = indices[order], matrix[np.ix_(order, order)]
    labels = [names[j] for j in indices]
    heatmap = {
        "type": "heatmap",
        "z": style.to_rounded_list(matrix),
        "zmin": -1,
        "zmax": 1,
        "colorscale": style.DIVERGING_COLOUR_SCALE,
        "xgap": 1,
        "ygap": 1,
        "text": [[f"{escape_label(a)}<br>{escape_label(b)}" for b in labels] for a in labels],
        "hovertemplate": "%{text}: %{z:.3f}<extra></extra>",
        "colorbar": {"thickness": 8, "outlinewidth": 0, "len": 0.7, "xpad": 4, "tickvals": [-1, 0, 1]},
    }
    font = {"size": 12 if len(indices) < 16 else 8}
    x_axis = build_category_axis(
        labels, 18, range=[-0.5, len(indices) - 0.5], tickangle=-90, tickfont=font, constrain="domain"
    )
    y_axis = build_category_axis(labels, 18, tickfont=font, scaleanchor="x", constrain="domain")
    spec = build_figure_spec([heatmap], x_axis, y_axis, 400 if len(indices) < 16 else 480)
    a, b = np.unravel_index(np.abs(np.triu(matrix, 1)).argmax(), matrix.shape)
    subset_clause = "" if len(indices) == column_count else f"Among {len(indices)} of the {column_count:,} columns, "
    caption = (
        f"{subset_clause}the strongest correlation{diagnosis.within_suffix} is {format_near_one(matrix[a, b])}, "
        f"between {labels[a]} and {labels[b]}."
    )
    title = "Correlations" if is_spectrum else "Correlations, with like columns together"
    return Figure.from_spec("correlation", title, spec, capitalise_first_letter(caption), labels)


def build_spectrum_figure(diagnosis: Diagnosis) -> Figure | None:
    """Plot the positive eigenvalues on a log axis, or return None for fewer than two columns."""
    eigenvalues = diagnosis.eigenvalues[diagnosis.eigenvalues > 0]
    if len(diagnosis.columns) < 2:
        return None
    indices = select_evenly_spaced_indices(len(eigenvalues), 400)
    marker = {"size": 7 if len(eigenvalues) < 40 else 3}
    trace = build_line_trace(
        indices + 1,
        eigenvalues[indices],
        FOREGROUND_COLOUR,
        width=1,
        mode="lines+markers",
        hoverinfo="x+y",
        marker=marker,
    )
    spec = build_figure_spec(
        [trace], _build_direction_axis(len(eigenvalues)), build_log_axis("eigenvalue", eigenvalues), 300
    )
    nullity = len(diagnosis.columns) - diagnosis.rank
    caption = f"Eigenvalues fall from {format_number(eigenvalues[0])} to {format_number(eigenvalues[-1], 2)}"
    caption += (
        f", and along {format_count(nullity, 'more direction')} the rows do not vary at all."
        if nullity
        else ": the smaller one is, the less the rows say about its direction."
    )
    return Figure.from_spec("spectrum", "The spectrum", spec, caption)


def _build_direction_axis(direction_count: int) -> PlotlySpec:
    return build_axis("direction, strongest first", zeroline=False, **({"dtick": 1} if direction_count <= 12 else {}))


def build_filter_factor_figure(factors: dict[str, tuple[str, FloatArray]]) -> Figure | None:
    """Plot filter factors by eigendirection. `factors` maps each label to a remedy name and its filter factors."""
    if not factors or (direction_count := max(len(values) for _, values in factors.values())) < 2:
        return None
    indices = select_evenly_spaced_indices(direction_count, 400)
    mode = "lines+markers" if direction_count < 40 else "lines"
    traces = [
        build_line_trace(indices + 1, values[indices], get_remedy_colour(name), label, mode=mode)
        for label, (name, values) in factors.items()
    ]
    for trace in traces:
        trace["line"]["dash"] = "dash" if trace["name"] == STABLE_RIDGE_LABEL else "solid"
    weakest = [f"{label} {format_percent(round(float(abs(values[-1])), 3))}" for label, (_, values) in factors.items()]
    spec = build_figure_spec(
        traces,
        _build_direction_axis(direction_count),
        build_axis("share of least squares kept", rangemode="tozero"),
        320,
    )
    caption = f"Of the least-squares answer along the weakest direction, these keep: {format_list(weakest)}."
    return Figure.from_spec("filter_factors", "Filter factors", spec, caption)


def _build_setting_axis(values: np.ndarray) -> PlotlySpec:
    """Build the axis of a tuning parameter: a component count if `values` are integers, and otherwise a penalty."""
    if values.dtype.kind == "i":
        return build_axis(
            "components",
            zeroline=False,
            **style.compute_padded_range(values, 0.07),
            **({"dtick": 1} if len(values) <= 12 else {}),
        )
    return build_log_axis("penalty", values) if values.min() > 0 else build_axis("penalty")


def build_path_plot(name: str, path: Path, highlighted: Sequence[int], markers: Sequence[PlotlySpec] = ()) -> Plot:
    """Plot standardised coefficients along `path`, with the `highlighted` column indices in colour and others grey."""
    order, coef = np.argsort(path.values), path.coef_std
    values, highlighted = path.values[order], list(highlighted)[: len(style.COLUMN_COLOURS)]
    background_indices = [
        j for j in order_columns_for_display(np.abs(coef).max(axis=0), _MAX_BACKGROUND_PATHS) if j not in highlighted
    ]
    mode = "lines" if len(values) > 1 else "markers"
    traces = [
        build_line_trace(values, coef[order, j], LIGHT_GREY, path.columns[j], 1, mode=mode, showlegend=False)
        for j in background_indices
    ]
    traces += [
        build_line_trace(values, coef[order, j], colour, path.columns[j], mode=mode)
        for j, colour in zip(highlighted, style.COLUMN_COLOURS)
    ]
    spec = build_figure_spec(
        traces, _build_setting_axis(values), build_axis(_COEF_STD_AXIS_TITLE), 280, shapes=list(markers)
    )
    return Plot(name, capitalise_first_letter(path.family.format_remedy_label(path.remedy.label)), spec)


def build_path_figure(path: Path) -> Figure:
    """Plot `path`, highlighting the coefficients that vary most, among the collinear columns if there are any."""
    collinear = {name for group in path.combinations for name in group.columns}
    coefficient_ranges = np.ptp(np.nan_to_num(path.coef_std), axis=0) * (
        np.isin(path.columns, list(collinear)) if collinear else 1
    )
    highlighted = np.argsort(-coefficient_ranges, kind="stable")[: len(collinear) or None]
    caption = (
        f"Along the path, {format_count(len(path.sign_flips), 'coefficient')} of {len(path.columns):,} change sign."
    )
    return Figure([build_path_plot("path", path, highlighted.tolist())], caption)


def build_tuning_plot(name: str, title: str, method: str, tuning: Tuning, markers: Sequence[PlotlySpec] = ()) -> Plot:
    """Plot cross-validated error with a band of one standard error. `markers` defaults to the chosen setting."""
    order = np.argsort(tuning.values)
    values, mse, se = tuning.values[order], tuning.mse[order], tuning.se[order]
    to_error = tuning.family.convert_deviance_to_error
    traces = [
        style.build_band_trace(
            values, to_error(np.maximum(mse - se, 0)), to_error(mse + se), get_remedy_colour(method, 0.18)
        )
    ]
    mode = "lines" if len(values) > 15 else "lines+markers"
    traces.append(build_line_trace(values, to_error(mse), get_remedy_colour(method), hoverinfo="x+y", mode=mode))
    markers = markers or [style.build_vertical_marker(tuning.chosen, "chosen", values)]
    spec = build_figure_spec(
        traces, _build_setting_axis(values), build_axis(f"CV {tuning.family.error_name}"), 220, shapes=list(markers)
    )
    return Plot(name, capitalise_first_letter(title), spec)


def build_tuning_figure(tuning: Tuning, method: str = "ols", title: str = "cross-validation") -> Figure:
    return Figure([build_tuning_plot("tuning", title, method, tuning)], describe_tuned_setting(tuning))


def build_interval_plot(
    name: str,
    title: str,
    rows: Sequence[tuple[str, str]],
    centres: FloatArray,
    intervals: FloatArray | None,
    axis_title: str = _COEF_STD_AXIS_TITLE,
) -> Plot:
    """Plot one point per row, with an optional horizontal interval.

    `rows` holds n (label, colour) pairs. `centres` has shape (n,) and `intervals` has shape (n, 2).
    """
    labels, colours = zip(*rows)
    traces = [
        build_line_trace(interval, [i, i], colours[i], width=2.5)
        for i, interval in enumerate(() if intervals is None else intervals)
    ]
    traces.append(style.build_labelled_points(centres, labels, marker={"color": list(colours), "size": 9}))
    x_axis = build_axis(
        axis_title,
        zerolinecolor=GREY,
        nticks=5,
        tickangle=0,
        **style.compute_padded_range(centres if intervals is None else intervals),
    )
    return Plot(
        name, title, build_figure_spec(traces, x_axis, build_category_axis(labels), 70 + 24 * len(rows)), names=labels
    )


def build_coefficient_figure(model: Model) -> Figure:
    indices = order_columns_for_display(np.abs(model.coef_std), 25, get_focus_indices(model))
    values = model.as_columns()["coef_std"]
    intervals = None if model.interval is None else (model.interval * model.sd[:, None])[indices]
    rows = [(model.columns[j], get_remedy_colour(model.method)) for j in indices]
    plot = build_interval_plot("coefficients", capitalise_first_letter(model.label), rows, values[indices], intervals)
    truncation_note = f" The {len(indices)} largest are drawn." if len(indices) < len(model.columns) else ""
    return Figure(
        [plot],
        f"{len(model.selected):,} of {format_count(len(model.columns), 'coefficient')} are not zero.{truncation_note}",
    )


def build_coefficient_curve_figure(model: Model, stability: Stability | None = None) -> Figure | None:
    """Plot coefficients against wavelength, with a bootstrap band if given. None if columns are not wavelengths."""
    if (wavelengths := model.wavelengths) is None:
        return None
    indices, colour = _select_extrema_indices(model.coef_std), get_remedy_colour(model.method)
    traces = [build_line_trace(wavelengths[indices], model.coef_std[indices], colour, width=1.5, hoverinfo="x+y")]
    peak_column = model.columns[int(np.abs(np.nan_to_num(model.coef_std)).argmax())]
    caption = f"Under {model.label} the curve is furthest from zero at {peak_column}"
    if stability:
        low, high = stability.interval.T
        traces.insert(
            0,
            style.build_band_trace(
                wavelengths[indices], low[indices], high[indices], get_remedy_colour(model.method, 0.25)
            ),
        )
        nonzero_percent = format_percent(float(np.mean((low > 0) | (high < 0))))
        caption += f", and the middle 95% of resamples (the band) is clear of zero in {nonzero_percent} of columns"
    spec = build_figure_spec(traces, _build_wavelength_axis(), build_axis(_COEF_STD_AXIS_TITLE))
    return Figure.from_spec("curve", "Coefficients over the spectrum", spec, f"{caption}.")


def _build_wavelength_axis() -> PlotlySpec:
    return build_axis("wavelength, as the columns are named", zeroline=False)


def _select_extrema_indices(values: FloatArray, max_points: int = 2000) -> IntArray:
    """Downsample to at most `max_points` sorted indices, keeping the minimum and maximum of each segment."""
    segments = np.array_split(np.arange(len(values)), min(len(values), max_points // 2))
    filled_values = np.nan_to_num(values)
    return np.unique(
        [segment[[filled_values[segment].argmin(), filled_values[segment].argmax()]] for segment in segments]
    )


def build_loading_figure(components: Components) -> Figure:
    """Plot the loadings of the first four components: as curves for spectra, otherwise as one dot plot each."""
    numbered_loadings = list(enumerate(components.loadings.T[:4], 1))
    shares = format_list([format_percent(share) for share in components.explained_variance[:4]]) or "none"
    caption = f"The components that are drawn hold {shares} of the columns' variance."
    if (wavelengths := components.wavelengths) is None:
        indices = order_columns_for_display(components.vip, 25)
        rows = [(components.columns[j], FOREGROUND_COLOUR) for j in indices]
        plots = [
            build_interval_plot(f"loadings_{k}", f"Component {k}", rows, loadings[indices], None, "loading")
            for k, loadings in numbered_loadings
        ]
        return Figure(plots, caption)
    traces = [
        build_line_trace(wavelengths[indices], loadings[indices], colour, f"component {k}", 1.5)
        for (k, loadings), colour in zip(numbered_loadings, style.COLUMN_COLOURS)
        for indices in [_select_extrema_indices(loadings)]
    ]
    return Figure.from_spec(
        "loadings",
        "Loadings over the spectrum",
        build_figure_spec(traces, _build_wavelength_axis(), build_axis("loading")),
        caption,
    )


def build_leverage_figure(check: Check) -> Figure:
    """Plot leverage by row, for up to 3,000 evenly spaced rows and the first 3,000 flagged rows."""
    indices = np.union1d(select_evenly_spaced_indices(len(check.rows), 3000), np.flatnonzero(check.flagged)[:3000])
    series = (
        ("ordinary", GREY, indices[~check.flagged[indices]]),
        ("flagged", get_remedy_colour("lasso"), indices[check.flagged[indices]]),
    )
    traces = [
        style.build_scatter_trace(check.rows[rows], check.leverage[rows], name, colour) for name, colour, rows in series
    ]
    spec = build_figure_spec(traces, build_axis("row"), build_log_axis("leverage", check.leverage))
    caption = f"{check.flagged.sum():,} of {format_count(len(check.rows), 'row')} are flagged."
    return Figure.from_spec("leverage", "Leverage of the new rows", spec, caption)
