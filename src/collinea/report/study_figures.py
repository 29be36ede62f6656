"""Figures of resampling studies."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from collinea.advice.advice import describe_cv_errors
from collinea.remedies.base import Remedy
from collinea.report import style
from collinea.report.blocks import Figure
from collinea.report.column_figures import build_interval_plot
from collinea.report.fit_text import order_columns_for_display
from collinea.report.importance_text import SHARE_CAVEAT
from collinea.report.study_text import (
    StabilityByLabel,
    find_least_stable_columns,
    get_shared_columns,
    rank_groups_by_frequency,
)
from collinea.report.style import (
    GREY,
    PlotlySpec,
    build_axis,
    build_category_axis,
    build_figure_spec,
    build_line_trace,
    build_log_axis,
    build_scatter_trace,
    get_remedy_colour,
)
from collinea.studies.comparison import Comparison
from collinea.studies.importance import Importance
from collinea.studies.learning_curve import LearningCurve
from collinea.studies.perturbation import Perturbation
from collinea.studies.selection import ErrorByLength
from collinea.studies.simulation import Simulation
from collinea.studies.stability import SelectionFrequencies, Stability
from collinea.text import capitalise_first_letter, format_count, format_number, format_percent, format_within_clause

_MAX_BARS = 28


def build_error_figure(comparison: Comparison) -> Figure:
    """Plot each remedy's cross-validated error, with its range over repeats."""
    outcomes = [outcome for outcome in comparison.values() if outcome.error >= 0]
    # A baseline far above the remedies would compress their errors into a single point on the axis.
    shows_baseline = comparison.baseline.error < 1.15 * max((outcome.error for outcome in outcomes), default=np.inf)
    scores = [*outcomes, comparison.baseline] if shows_baseline else outcomes
    labels = [f"{score.label}{' (tie)' if score.tied and len(comparison.tied) > 1 else ''}" for score in scores]
    colours = [*(get_remedy_colour(outcome.remedy.name) for outcome in outcomes), GREY][: len(scores)]
    centres, error_ranges = (
        np.array([score.error for score in scores]),
        np.array([score.error_range for score in scores]),
    )
    title = f"Held-out {comparison.family.error_name}" + (
        ", with its range over repeats" if comparison.repeats > 1 else ""
    )
    plot = build_interval_plot(
        "errors", title, list(zip(labels, colours)), centres, error_ranges, comparison.family.error_long_name
    )
    margin = max(0.08 * np.ptp(error_ranges), 0.04 * centres.min())
    plot.spec["layout"]["xaxis"]["range"] = [float(error_ranges.min() - margin), float(error_ranges.max() + margin)]
    return Figure([plot], describe_cv_errors(comparison))


def build_calibration_figure(comparison: Comparison, remedy: Remedy | None = None) -> Figure | None:
    """Plot observed against out-of-fold predicted means by decile, for `remedy` if scored, otherwise for the best."""
    matching_outcomes = [o for o in comparison.values() if o.remedy == remedy and not o.separated]
    outcome = matching_outcomes[0] if matching_outcomes else comparison[comparison.best]
    if outcome.out_of_fold is None or (bins := outcome.out_of_fold.calibration) is None:
        return None
    predicted_label, observed_label = comparison.family.calibration_axis_names
    diagonal = style.compute_padded_range(
        [*bins.predicted, *bins.observed, *([] if comparison.family.is_gaussian else [0.0])]
    ).get("range", [])
    traces = [
        build_line_trace(diagonal, diagonal, GREY, line={"color": GREY, "dash": "dot", "width": 1}),
        build_line_trace(
            bins.predicted, bins.observed, get_remedy_colour(outcome.remedy.name), mode="lines+markers", hoverinfo="x+y"
        ),
    ]
    within_clause = format_within_clause(comparison.absorbed_factors) if comparison.family.is_gaussian else ""
    spec = build_figure_spec(
        traces, build_axis(f"predicted {predicted_label}, out of fold"), build_axis(f"observed {observed_label}"), 340
    )
    caption = (
        f"Each dot is a tenth of the rows, under {outcome.label}. In the highest tenth the predicted {predicted_label} "
        f"averages {format_number(bins.predicted[-1])}, and the observed {observed_label} is "
        f"{format_number(bins.observed[-1])}."
    )
    if comparison.absorbed_factors:
        caption += (
            f" Both are{within_clause}."
            if within_clause
            else " Predictions include the absorbed effects, which flatters them."
        )
    return Figure.from_spec("calibration", "Calibration", spec, caption)


def _fill_masked_with_nan(value: Any) -> float:
    return float(np.ma.filled(value, np.nan))


def build_bootstrap_figure(stabilities: StabilityByLabel, names: Sequence[str] = ()) -> Figure:
    """Plot each remedy's bootstrap interval for the four least stable columns, among `names` if given."""
    indices = find_least_stable_columns(stabilities, names, 4)
    columns = get_shared_columns(stabilities)
    plots = []
    for j in indices:
        estimable = {
            name: stability for name, stability in stabilities.items() if stability.is_estimable[j]
        } or stabilities
        centres, intervals = (
            np.array([s.mean[j] for s in estimable.values()]),
            np.array([s.interval[j] for s in estimable.values()]),
        )
        rows = [(label, get_remedy_colour(stability.remedy.name)) for label, stability in estimable.items()]
        plots.append(build_interval_plot(f"spread_{columns[j]}", columns[j], rows, centres, intervals))
    j = indices[0]
    sds = sorted((s.sd[j], label) for label, s in stabilities.items() if s.is_estimable[j] and s.sd[j] > 0)
    caption = "Each bar is the middle 95% of the resamples' answers"
    if sds:
        (min_sd, min_sd_label), (max_sd, max_sd_label) = sds[0], sds[-1]
        caption += (
            f"; the standard deviation of {columns[j]} runs from {format_number(min_sd, 2)} under {min_sd_label} "
            f"to {format_number(max_sd, 2)} under {max_sd_label}"
        )
    return Figure(plots, f"{caption}.")


def build_stability_figure(stability: Stability) -> Figure:
    indices = order_columns_for_display(stability.sd, 25)
    mean = stability.as_columns()["mean"]
    j = int(np.nan_to_num(stability.sd).argmax())
    rows = [(stability.columns[k], get_remedy_colour(stability.remedy.name)) for k in indices]
    plot = build_interval_plot(
        "spread", capitalise_first_letter(stability.label), rows, mean[indices], stability.interval[indices]
    )
    caption = f"{stability.columns[j]} varies most, with a standard deviation of {format_number(stability.sd[j], 2)}."
    return Figure([plot], caption)


def build_selection_figure(
    frequencies: SelectionFrequencies, method: str = "enet", title: str = "the elastic net"
) -> Figure | None:
    """Plot each group's selection frequency above those of its three most frequently selected columns.

    Return None if nothing is selected, or if every plotted frequency is 1.
    """
    frequency_by_name, groups = rank_groups_by_frequency(frequencies)
    bars: list[tuple[str, float, str]] = []
    shown_groups = []
    for share, names in groups:
        group_bars = (
            [(f"any of {len(names)} like {names[0]}", share, get_remedy_colour(method))] if len(names) > 1 else []
        )
        group_bars += [
            (name, frequency_by_name[name], get_remedy_colour(method, 0.4 if len(names) > 1 else 1.0))
            for name in names[:3]
        ]
        if len(bars) + len(group_bars) > _MAX_BARS:
            break
        bars += group_bars
        shown_groups.append((share, names))
    if not bars or all(share == 1 for _, share, _ in bars):
        return None
    labels, shares, colours = zip(*bars)
    trace = _build_bar_trace(shares, labels, marker={"color": colours})
    x_axis = build_axis("share of resamples", range=[0, 1.04], tickformat=".0%")
    spec = build_figure_spec([trace], x_axis, build_category_axis(labels), 70 + 20 * len(bars))
    share, (top_name, *others) = max(shown_groups, key=lambda group: group[0] - frequency_by_name[group[1][0]])
    frequent_count = sum(value >= 0.9 for value in frequency_by_name.values())
    caption = (
        f"{frequent_count:,} of {format_count(len(frequency_by_name), 'column')} are selected in at least 90% of "
        "resamples."
    )
    if share > frequency_by_name[top_name]:
        caption = f"{top_name} is selected in {format_percent(frequency_by_name[top_name])} of resamples, "
        caption += f"but at least one of its group of {len(others) + 1} in {format_percent(share)}."
    return Figure.from_spec("selection", f"How often {title} selects each column", spec, caption, labels)


def _build_bar_trace(values: Any, names: Sequence[str], **trace_options: Any) -> PlotlySpec:
    points = style.build_labelled_points(values, names, type="bar", orientation="h", **trace_options)
    return {key: value for key, value in points.items() if key != "mode"}


def build_error_by_length_figure(error_by_length: ErrorByLength, shortlist_length: int | None = None) -> Figure:
    """Plot cross-validated error by list length. The caption explains a `shortlist_length` below the optimum."""
    trace = build_line_trace(
        error_by_length.terms, error_by_length.error, get_remedy_colour("enet"), mode="lines+markers", hoverinfo="x+y"
    )
    best_index = int(error_by_length.rmse.argmin())
    spec = build_figure_spec(
        [trace],
        build_axis(f"{error_by_length.term_unit}s on the list"),
        build_axis(f"CV {error_by_length.family.error_name}"),
        300,
    )
    caption = (
        f"The error is least, {format_number(error_by_length.error[best_index])}, with "
        f"{format_count(error_by_length.terms[best_index], error_by_length.term_unit)}."
    )
    if shortlist_length is not None and shortlist_length < error_by_length.terms[best_index]:
        caption += (
            f" The short list stops at {shortlist_length:,}, since it takes only what clearly beats chance, within any "
            "limit that you set. The least of these errors flatters, having been picked from among them."
        )
    return Figure.from_spec("length", "Error against the length of the list", spec, caption)


def build_learning_curve_figure(curve: LearningCurve) -> Figure:
    labels = curve.labels
    traces = [
        build_line_trace(
            curve.sizes, curve.error[key], get_remedy_colour(remedy.name), labels[key], mode="lines+markers"
        )
        for key, remedy in curve.remedies.items()
    ]
    errors = np.ma.masked_invalid(list(curve.error.values()))
    if curve.baseline.min() < 1.5 * errors.max():
        dotted_line = {"color": GREY, "dash": "dot", "width": 1}
        traces.append(build_line_trace(curve.sizes, curve.baseline, GREY, "no slopes", line=dotted_line))
    title = f"median held-out {curve.family.error_name}"
    ticks = curve.sizes.tolist()
    x_axis = build_axis("training rows", type="log", tickvals=ticks, ticktext=[f"{size:,}" for size in ticks])
    spec = build_figure_spec(
        traces,
        x_axis,
        build_log_axis(title, errors.compressed()) if errors.max() > 10 * errors.min() > 0 else build_axis(title),
        380,
    )
    smallest, largest = int(curve.sizes.argmin()), int(curve.sizes.argmax())
    caption = (
        f"With {format_count(curve.sizes[smallest], 'row')} the errors run from "
        f"{format_number(_fill_masked_with_nan(errors[:, smallest].min()))} to "
        f"{format_number(_fill_masked_with_nan(errors[:, smallest].max()))}, and with {curve.sizes[largest]:,} from "
        f"{format_number(_fill_masked_with_nan(errors[:, largest].min()))} to "
        f"{format_number(_fill_masked_with_nan(errors[:, largest].max()))}."
    )
    return Figure.from_spec("learning_curve", "Error against training rows", spec, caption)


def build_perturbation_figure(perturbation: Perturbation) -> Figure:
    rows = [(model.label, get_remedy_colour(model.method)) for model in perturbation.models.values()]
    shifts = np.nan_to_num(list(perturbation.shift.values()))
    plot = build_interval_plot(
        "shift", "How far the coefficients move", rows, shifts, np.outer(shifts, [0, 1]), "distance"
    )
    return Figure(
        [plot], f"{capitalise_first_letter(rows[shifts.argmax()][0])} moves most, by {format_number(shifts.max())}."
    )


def build_simulation_figure(simulation: Simulation) -> Figure:
    """Plot the first two coefficients of up to 500 draws per remedy, and their true values."""
    remedy_fits, truth = list(simulation.values()), simulation.truth
    traces = [
        build_scatter_trace(
            fits.coef[:500, 0], fits.coef[:500, 1], fits.remedy.label, get_remedy_colour(fits.remedy.name, 0.55), size=5
        )
        for fits in remedy_fits
    ]
    traces.append(build_scatter_trace(truth[:1], truth[1:2], "truth", style.FOREGROUND_COLOUR, symbol="x", size=12))
    nearest = min(remedy_fits, key=lambda fits: fits.distance)
    spec = build_figure_spec(traces, build_axis("b1"), build_axis("b2", scaleanchor="x"), 460)
    caption = (
        f"{capitalise_first_letter(nearest.remedy.label)} lands nearest to the truth, at "
        f"{format_number(nearest.distance, 2)}."
    )
    return Figure.from_spec("answers", "Each draw's answer", spec, caption)


def build_importance_figure(importance: Importance) -> Figure:
    """Plot each variable's Shapley share of R² with its interval, and its unique contribution."""
    names = list(importance.share)[:_MAX_BARS]
    shares, unique_contributions, intervals = (
        100 * np.array([values_by_name[name] for name in names])
        for values_by_name in (importance.share, importance.alone, importance.interval)
    )
    traces = [
        _build_bar_trace(shares, names, name="share", marker={"color": get_remedy_colour("ridge", 0.35)}),
        _build_bar_trace(
            unique_contributions, names, name="alone", marker={"color": get_remedy_colour("ridge")}, width=0.4
        ),
        *(
            build_line_trace(interval, [i + 0.3, i + 0.3], style.FOREGROUND_COLOUR, width=1.2)
            for i, interval in enumerate(intervals)
        ),
    ]
    spec = build_figure_spec(
        traces,
        build_axis("points of R²", rangemode="tozero"),
        build_category_axis(names),
        70 + 26 * len(names),
        barmode="overlay",
    )
    title = "Each variable's share" if len(names) == len(importance.share) else f"The {len(names)} largest shares of R²"
    caption = (
        f"Pale bars are shares, lines their 95% intervals, and dark bars what each adds to all the rest. {SHARE_CAVEAT}"
    )
    return Figure.from_spec("importance", title, spec, caption, names)
