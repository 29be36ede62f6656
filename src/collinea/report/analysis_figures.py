"""The figures of an `Analysis`, and the export of the data behind them."""

import html
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from collinea.advice.analysis import STABLE_RIDGE_LABEL, Analysis
from collinea.design.absorbed_factors import is_calendar
from collinea.model.model import Model
from collinea.remedies.base import Remedy, Trait
from collinea.report import column_figures, study_figures, study_text, style
from collinea.report.blocks import Figure, Plot
from collinea.report.fit_text import select_evenly_spaced_indices
from collinea.report.forest_plot import build_remedy_figure, build_verdict_figure
from collinea.report.labels import abbreviate_names, escape_label
from collinea.report.style import PlotlySpec, build_axis, build_figure_spec, build_vertical_marker, get_remedy_colour
from collinea.report.trough_figure import build_trough_figure
from collinea.studies.comparison import RemedyOutcome
from collinea.studies.trough import ResampledFit
from collinea.text import format_compact_number, format_count, format_interval, format_list, format_number


def get_lazy_study(analysis: Analysis, study_name: str) -> Any:
    """Return the attribute `study_name` of `analysis.lazy_studies`, or None if the analysis has no lazy studies."""
    return getattr(analysis.lazy_studies, study_name) if analysis.lazy_studies else None


def get_unreportable_collinear_columns(analysis: Analysis) -> tuple[str, ...]:
    collinear = {name for group in analysis.diagnosis.groups for name in group.columns}
    return tuple(name for name in analysis.diagnosis.major_unquotable if name in collinear)


def _get_matching_stable_ridge(analysis: Analysis, remedy: Remedy) -> Model | None:
    """Return the stable ridge if it differs from `remedy` only in its penalty, and otherwise None."""
    stable_ridge = get_lazy_study(analysis, "stable_ridge") if Trait.HAS_GROUPING_EFFECT in remedy.traits else None
    return stable_ridge if stable_ridge and stable_ridge.remedy.replace_parameters(lam=None) == remedy else None


def _build_setting_markers(analysis: Analysis, key: str) -> list[PlotlySpec]:
    """Return vertical markers at the tuned setting of remedy `key`, and at the stable penalty if that differs."""
    outcome = analysis.comparison[key]
    assert outcome.model.tuning
    values = outcome.model.tuning.values
    label = "to predict" if analysis.comparison.rule == "min" else "chosen"
    setting = outcome.model.setting or 0
    stable_ridge = _get_matching_stable_ridge(analysis, outcome.remedy)
    if stable_ridge is None or _is_same_penalty(stable_ridge, outcome.model):
        return [build_vertical_marker(setting, label + (", and stable" if stable_ridge else ""), values)]
    return [
        build_vertical_marker(setting, label, values),
        build_vertical_marker(stable_ridge.setting or 0, STABLE_RIDGE_LABEL, values, is_second=True),
    ]


def _is_same_penalty(model: Model, other_model: Model) -> bool:
    """Return whether the penalties are equal at the two significant digits that are printed."""
    return format_compact_number(model.setting or 0, 2) == format_compact_number(other_model.setting or 0, 2)


def _build_main_figure(analysis: Analysis) -> Figure | None:
    """Build the report's first figure: a coefficient curve for spectra without a shortlist, or else a forest plot."""
    diagnosis = analysis.diagnosis
    if (
        diagnosis.correlations.is_spectrum
        and not analysis.advice.shortlist
        and (curve := _build_coefficient_curve_figure(analysis))
    ):
        return curve
    best = analysis.comparison[analysis.comparison.best]
    if not diagnosis.is_saturated and np.isfinite(diagnosis.coef).any():
        return build_verdict_figure(diagnosis, analysis.advised_fit)
    fit = analysis.advised_fit or ResampledFit(best.label, best.model, best.stability)
    return build_remedy_figure(diagnosis, fit) if fit.model.columns == diagnosis.columns else None


def choose_fixed_effects_outcome(analysis: Analysis) -> RemedyOutcome | None:
    """Return the outcome whose fixed effects are shown, preferably the unpenalised fit. None if none are absorbed."""
    outcomes = sorted(
        analysis.comparison.values(), key=lambda outcome: Trait.HAS_VALID_P_VALUES not in outcome.remedy.traits
    )
    return outcomes[0] if analysis.diagnosis.absorbed_factors else None


def _build_fixed_effects_figure(analysis: Analysis) -> Figure | None:
    """Plot the fixed effects of each absorbed factor, in chronological order for dates and otherwise by value."""
    if (outcome := choose_fixed_effects_outcome(analysis)) is None:
        return None
    plots, ranges = [], []
    for name, effect_by_level in outcome.model.effects.items():
        levels = [level for level, value in effect_by_level.items() if math.isfinite(value)]
        levels = levels if is_calendar(levels) else sorted(levels, key=effect_by_level.__getitem__)
        if not (shown_levels := [levels[i] for i in select_evenly_spaced_indices(len(levels), 300)]):
            continue
        values, x_positions = (
            np.array([effect_by_level[level] for level in shown_levels]),
            np.linspace(0, 100, len(shown_levels)),
        )
        trace = style.build_scatter_trace(
            x_positions, values, "", get_remedy_colour(outcome.remedy.name), size=7 if len(shown_levels) < 100 else 3
        )
        trace |= {"hovertext": list(map(escape_label, shown_levels)), "hoverinfo": "y+text"}
        tick_indices = select_evenly_spaced_indices(len(shown_levels), 7)
        ticks = {
            "tickvals": style.to_rounded_list(x_positions[tick_indices]),
            "ticktext": list(map(escape_label, abbreviate_names([shown_levels[i] for i in tick_indices], 12))),
        }
        x_axis = build_axis("in order of time" if is_calendar(levels) else "in order of size", zeroline=False, **ticks)
        spec = build_figure_spec([trace], x_axis, build_axis(f"effect on {analysis.family.link_scale_name}"), 250)
        plots.append(Plot(f"effects_{name}", f"{name}, {format_count(len(effect_by_level), 'level')}", spec))
        ranges.append(f"{name} from {format_interval(values.min(), values.max())}")
    caption = (
        f"Under {outcome.label}, the effects run: {format_list(ranges)}. The first factor's hold the intercept, and "
        "each other's average zero. They have no intervals, and those of small levels are mostly noise."
    )
    return Figure(plots, caption) if plots else None


def _build_paths_figure(analysis: Analysis) -> Figure | None:
    """Plot the coefficient paths of up to four tuned remedies, highlighting the least stable columns."""
    paths = {key: path for key, path in (get_lazy_study(analysis, "paths") or {}).items() if len(path.values) > 1}
    if not paths or not analysis.is_collinear:
        return None
    columns = study_text.find_least_stable_columns(
        analysis.stabilities, get_unreportable_collinear_columns(analysis), 6
    ).tolist()
    remedy_traits = [path.remedy.traits for path in paths.values()]
    has_repeated_traits = {key: remedy_traits.index(remedy_traits[i]) < i for i, key in enumerate(paths)}
    shown_keys = sorted(paths, key=has_repeated_traits.__getitem__)[:4]  # Remedies with distinct traits come first.
    plots = [
        column_figures.build_path_plot(f"path_{key}", paths[key], columns, _build_setting_markers(analysis, key))
        for key in shown_keys
    ]
    values = np.concatenate([paths[key].coef_std[:, columns[0]] for key in shown_keys])
    name = analysis.diagnosis.columns[columns[0]]
    range_text = f"{format_number(np.fmin.reduce(values))} to {format_number(np.fmax.reduce(values))}"
    caption = f"Depending on the remedy and its setting, {name} runs from {range_text}"
    if stable_ridge := next(
        filter(None, (_get_matching_stable_ridge(analysis, paths[key].remedy) for key in shown_keys)), None
    ):
        caption += (
            f"; under the {STABLE_RIDGE_LABEL}, with a penalty of "
            f"{format_compact_number(stable_ridge.setting or 0, 2)}, it is"
        )
        caption += f" {format_number(stable_ridge.coef_std[columns[0]])}"
    return Figure(plots, f"{caption}.")


def _build_tunings_figure(analysis: Analysis) -> Figure | None:
    """Plot the cross-validation curve of each remedy that was tuned over several settings."""
    tuned = {key: (o, t) for key, o in analysis.comparison.items() if (t := o.model.tuning) and len(t.values) > 1}
    if not tuned:
        return None
    plots = [
        column_figures.build_tuning_plot(
            f"tuning_{key}", outcome.label, outcome.remedy.name, tuning, _build_setting_markers(analysis, key)
        )
        for key, (outcome, tuning) in tuned.items()
    ]
    outcome, tuning = next(iter(tuned.values()))
    within_one_se = tuning.values[tuning.mse <= tuning.one_se_threshold]
    caption = (
        f"For {outcome.label}, every setting from {format_compact_number(within_one_se.min(), 2)} to "
        f"{format_compact_number(within_one_se.max(), 2)} is within one"
    )
    return Figure(plots, f"{caption} standard error (the band) of the best.")


def _build_filter_factor_figure(analysis: Analysis) -> Figure | None:
    """Plot the filter factors of each spectral remedy at its tuned setting, for a collinear Gaussian problem."""
    factors, rank = {}, analysis.diagnosis.rank
    for key, path in (get_lazy_study(analysis, "paths") or {}).items() if analysis.is_collinear else ():
        if (
            analysis.family.is_gaussian
            and Trait.FILTERS_SPECTRUM in path.remedy.traits
            and path.filter_factors is not None
        ):
            chosen_index = int(np.argmax(path.values == analysis.comparison[key].model.setting))
            factors[analysis.comparison[key].label] = path.remedy.name, path.filter_factors[chosen_index, :rank]
            stable_ridge = _get_matching_stable_ridge(analysis, path.remedy)
            if stable_ridge and not _is_same_penalty(stable_ridge, analysis.comparison[key].model):
                factors[STABLE_RIDGE_LABEL] = "ridge", get_lazy_study(analysis, "stable_path").filter_factors[0, :rank]
    return column_figures.build_filter_factor_figure(factors)


def _build_selection_figure(analysis: Analysis) -> Figure | None:
    """Plot the selection frequencies of the shortlist, or else of the first remedy that selects columns."""
    if shortlist := analysis.advice.shortlist:
        return study_figures.build_selection_figure(shortlist.stability, "select", "the short list")
    outcome = next((o for o in analysis.comparison.values() if Trait.SELECTS_COLUMNS in o.remedy.traits), None)
    if outcome is None:
        return None
    return study_figures.build_selection_figure(outcome.stability, outcome.remedy.name, f"the {outcome.label}")


def _build_error_by_length_figure(analysis: Analysis) -> Figure | None:
    shortlist = analysis.advice.shortlist
    return (
        study_figures.build_error_by_length_figure(shortlist.error_by_length, len(shortlist.variables))
        if shortlist
        else None
    )


def _build_coefficient_curve_figure(analysis: Analysis) -> Figure | None:
    """Plot coefficients against wavelength for the advised spectral remedy, or else the one with the lowest error."""
    correlations = analysis.diagnosis.correlations
    spectral_outcomes = [o for o in analysis.comparison.values() if Trait.FILTERS_SPECTRUM in o.remedy.traits]
    if not (correlations.is_spectrum and spectral_outcomes):
        return None
    outcome = min(spectral_outcomes, key=lambda outcome: (outcome.remedy != analysis.advice.remedy, outcome.error))
    return column_figures.build_coefficient_curve_figure(outcome.model, outcome.stability)


FIGURE_BUILDERS: dict[str, Callable[[Analysis], Figure | None]] = {
    "errors": lambda a: study_figures.build_error_figure(a.comparison),
    "calibration": lambda a: study_figures.build_calibration_figure(a.comparison, a.advice.remedy),
    "importance": lambda a: study_figures.build_importance_figure(a.importance) if a.importance else None,
    "spread": lambda a: (
        study_figures.build_bootstrap_figure(a.stabilities, get_unreportable_collinear_columns(a))
        if a.is_collinear
        else None
    ),
    "correlation": lambda a: column_figures.build_correlation_figure(a.diagnosis),
    "spectrum": lambda a: column_figures.build_spectrum_figure(a.diagnosis),
    "filter_factors": _build_filter_factor_figure,
    "path": _build_paths_figure,
    "tuning": _build_tunings_figure,
    "selection": _build_selection_figure,
    "length": _build_error_by_length_figure,
    "learning_curve": lambda a: (
        study_figures.build_learning_curve_figure(c) if (c := get_lazy_study(a, "learning_curve")) else None
    ),
    "curve": _build_coefficient_curve_figure,
    "trough": build_trough_figure,
    "coefficients": _build_main_figure,
    "effects": _build_fixed_effects_figure,
}
"""Builders by figure name. Each returns None if its figure does not apply to the analysis."""


def collect_report_data(analysis: Analysis) -> dict[str, Any]:
    """Return the data that only the HTML report shows, including the plotted points of every figure."""
    stable_ridge = get_lazy_study(analysis, "stable_ridge")
    trough = analysis.trough
    fixed_effects_outcome = choose_fixed_effects_outcome(analysis)
    ridge_stability = analysis.stabilities.get(STABLE_RIDGE_LABEL)
    figures = {name: figure for name, build_figure in FIGURE_BUILDERS.items() if (figure := build_figure(analysis))}
    return {
        "input_rows": analysis.input_rows,
        "stable_ridge": stable_ridge
        and stable_ridge._get_fields("setting tuning")
        | {"stability": ridge_stability and ridge_stability.as_columns()},
        "learning_curve": get_lazy_study(analysis, "learning_curve"),
        "effects": fixed_effects_outcome and fixed_effects_outcome.model.effects,
        "trough": trough
        and {
            "columns": trough.columns,
            "fits": {
                surface.label: style.to_rounded_list(
                    surface.minimum if surface.is_unique else surface.minimum * [np.nan, np.nan, 1], 10
                )
                for surface in trough.surfaces
            },
        },
        "figures": {
            name: {"caption": figure.caption, "plots": {plot.name: _serialize_plot(plot) for plot in figure.plots}}
            for name, figure in figures.items()
        },
    }


def _serialize_plot(plot: Plot) -> dict[str, Any]:
    """Return the titles, views and trace coordinates of `plot`, without styling."""
    traces = [{key: trace[key] for key in ("name", "x", "y", "z") if trace.get(key)} for trace in plot.spec["data"]]
    for trace in traces:
        trace |= {"name": html.unescape(trace["name"])} if "name" in trace else {}
    return {
        "title": plot.title,
        "names": plot.names,
        "traces": traces,
        "views": [view._asdict() for view in plot.views],
    }
