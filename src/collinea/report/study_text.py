"""Text and tables for advice, comparisons and resampling studies."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from collinea.advice.advice import Advice, describe_cv_errors
from collinea.core.arrays import IntArray
from collinea.remedies.base import Trait
from collinea.report.blocks import MAX_TABLE_ROWS, Abridged, Block, Bullets, Paragraph, TextTable, build_section
from collinea.report.fit_text import get_focus_indices, order_columns_for_display, select_evenly_spaced_indices
from collinea.studies.comparison import Comparison, RemedyOutcome
from collinea.studies.learning_curve import LearningCurve
from collinea.studies.perturbation import Perturbation
from collinea.studies.selection import ErrorByLength, StabilitySelection
from collinea.studies.shortlist import Shortlist
from collinea.studies.simulation import Simulation
from collinea.studies.stability import SelectionFrequencies, Stability
from collinea.text import (
    capitalise_first_letter,
    format_compact_number,
    format_count,
    format_interval,
    format_list,
    format_number,
    format_percent,
    format_within_clause,
)


def build_advice_blocks(advice: Advice) -> list[Block]:
    return [
        *(Paragraph(notice, "notice") for notice in advice.notices),
        Paragraph(advice.headline, "lead"),
        *([Bullets(advice.findings, is_ranked=True)] if advice.findings else []),
        Bullets([advice.step], "Next step"),
        *([Paragraph(advice.call, "code")] if advice.call else []),
        *([Bullets(advice.limits, "What this will not give")] if advice.limits else []),
    ]


def build_error_table(comparison: Comparison, shortlist: Shortlist | None = None) -> TextTable:
    """Tabulate the errors and tuned settings of each remedy, of `shortlist` if given, and of the baseline."""

    def format_setting(outcome: RemedyOutcome) -> str:
        if (chosen := outcome.chosen) is None or outcome.model.setting is None:
            return ""
        range_text = f"{format_compact_number(chosen.low, 2)} to {format_compact_number(chosen.high, 2)}"
        return f"{outcome.remedy.parameter.name} {format_compact_number(outcome.model.setting, 2)} ({range_text})"

    shortlist_outcomes = (
        [replace(shortlist.outcome, label="the short list", tied=False, chosen=None)] if shortlist else []
    )
    outcomes = [*comparison.values(), *shortlist_outcomes]
    scores = [*outcomes, comparison.baseline]
    family, labels = comparison.family, [s.label for s in scores]
    cells = {"remedy": labels, "held out": [format_number(s.error) for s in scores]}
    cells["95% interval"] = [format_interval(*s.interval) for s in scores]
    if comparison.baseline.auc is not None:
        cells["AUC"] = ["–" if not (s.auc or 0) > 0 else f"{s.auc:.3f}" for s in scores[:-1]] + [""]
    training_errors = [family.convert_deviance_to_error(s.train.deviance) for s in scores]
    # An error that is negligible relative to the baseline's is rounding noise, and is shown as zero.
    cells["training"] = [format_number(error * (not error <= 1e-10 * training_errors[-1])) for error in training_errors]
    if comparison.baseline.test_rmse is not None:
        cells["test"] = [
            format_number(family.convert_deviance_to_error(s.test.deviance) if s.test else 0) for s in scores
        ]
    cells["tuned to (90% of refits)"] = [*map(format_setting, outcomes), ""]
    best_label = "tie" if sum(s.tied for s in scores) > 1 else "best"
    cells[""] = [best_label if score.tied else "" for score in scores]
    notes = [outcome.remedy.footnote for outcome in comparison.values() if outcome.remedy.footnote]
    notes += [
        f"{capitalise_first_letter(s.label)} has no finite fit in {s.separated:,} of the "
        f"{comparison.folds * comparison.repeats:,} folds" + (", which are left out." if s.error >= 0 else ".")
        for s in scores
        if s.separated
    ]
    target = comparison.target + format_within_clause(comparison.absorbed_factors)
    title = " ".join(
        [f"{capitalise_first_letter(family.error_long_name)} of {target}, on {comparison.splits}.", *notes]
    )
    return TextTable.from_columns(cells, "l" + "r" * (len(cells) - 3) + "ll", title)


StabilityByLabel = Mapping[str, Stability]
"""Each remedy's bootstrap coefficients, by remedy label."""


def get_stabilities(comparison: Comparison) -> StabilityByLabel:
    return {outcome.label: outcome.stability for outcome in comparison.values()}


def get_shared_columns(stabilities: StabilityByLabel) -> tuple[str, ...]:
    """Return the columns common to all remedies. A remedy that derives a ratio appends that column after these."""
    return min((stability.columns for stability in stabilities.values()), key=len)


def find_least_stable_columns(stabilities: StabilityByLabel, names: Sequence[str], max_columns: int) -> IntArray:
    """Return the indices of up to `max_columns` columns, among `names` if given, whose coefficients vary most.

    Variation is the range of the remedies' bootstrap means plus their largest bootstrap standard deviation.
    """
    columns = get_shared_columns(stabilities)
    means, sds = (np.array([getattr(s, name)[: len(columns)] for s in stabilities.values()]) for name in ("mean", "sd"))
    variation = np.nan_to_num(np.fmax.reduce(means) - np.fmin.reduce(means) + np.fmax.reduce(sds)) * (
        np.isin(columns, names) if names else 1
    )
    return np.argsort(-variation, kind="stable")[: min(max_columns, len(names) or max_columns)]


def build_bootstrap_table(stabilities: StabilityByLabel, names: Sequence[str] = ()) -> TextTable:
    """Tabulate each remedy's bootstrap mean ± sd for the five least stable columns, among `names` if given."""
    indices, columns = find_least_stable_columns(stabilities, names, 5), get_shared_columns(stabilities)

    def format_cell(stability: Stability, j: int) -> str:
        if not stability.is_estimable[j]:
            return "–"
        return (
            "0"
            if stability.share_zero[j] == 1
            else f"{format_number(stability.mean[j])} ± {format_number(stability.sd[j], 2)}"
        )

    rows = [[label, *(format_cell(stability, j) for j in indices)] for label, stability in stabilities.items()]
    resamples_text = format_count(next(iter(stabilities.values())).resamples, "resample")
    title = f"The least settled standardised coefficients: mean ± sd over {resamples_text}."
    if not all(stability.is_estimable[indices].all() for stability in stabilities.values()):
        title += " A dash is not estimable; other remedies' numbers for that column are their own assumptions."
    if separated := [
        f"{stability.separated:,} under {label}" for label, stability in stabilities.items() if stability.separated
    ]:
        title += f" Resamples with no finite estimate of a coefficient are left out of it: {format_list(separated)}."
    return TextTable(["remedy", *(columns[j] for j in indices)], rows, "l" + "r" * len(indices), title)


def build_comparison_blocks(comparison: Comparison) -> list[Block]:
    headline = Paragraph(describe_cv_errors(comparison), "lead")
    return [headline, build_error_table(comparison), build_bootstrap_table(get_stabilities(comparison))]


def rank_groups_by_frequency(
    frequencies: SelectionFrequencies,
) -> tuple[dict[str, float], list[tuple[float, list[str]]]]:
    """Return the selection frequency by column name, and (frequency, names) for each group that was ever selected.

    The groups, and the names within each, are sorted by decreasing frequency.
    """
    frequency_by_name = dict(zip(frequencies.columns, frequencies.selection_frequency.tolist()))
    groups = sorted(frequencies.group_frequency.items(), key=lambda group: -group[1])
    return frequency_by_name, [
        (frequency, sorted(names, key=lambda name: -frequency_by_name[name]))
        for names, frequency in groups
        if frequency
    ]


def _build_group_table(frequencies: SelectionFrequencies) -> list[Block]:
    """Return a table of the selection frequencies of groups with several columns, or [] if there are none."""
    frequency_by_name, groups = rank_groups_by_frequency(frequencies)
    groups = [
        (frequency, [f"{n} ({format_percent(frequency_by_name[n])})" for n in names])
        for frequency, names in groups
        if len(names) > 1
    ]
    rows = [[format_percent(frequency), format_list(names, 4)] for frequency, names in groups[:MAX_TABLE_ROWS]]
    return (
        [TextTable(["any selected", "group of substitutes"], rows, "rl", total_row_count=len(groups))] if rows else []
    )


def build_stability_blocks(stability: Stability) -> list[Block]:
    remedy = stability.remedy
    indices = order_columns_for_display(np.abs(stability.mean), leading_indices=get_focus_indices(stability))
    title = "Standardised coefficients."
    names, mean, sd, low, high, positive, zero, *at_bound = (
        [values[j] for j in indices] for values in stability.as_columns().values()
    )
    cells = {
        "column": names,
        "mean": map(format_number, mean),
        "sd": map(format_number, sd),
        "middle 95%": map(format_interval, low, high),
    }
    cells |= {"positive": map(format_percent, positive), "zero": map(format_percent, zero)}
    cells |= {"at a bound": map(format_percent, at_bound[0])} if at_bound else {}
    if chosen := stability.chosen_range:
        range_text = f"{format_compact_number(chosen.low, 2)} to {format_compact_number(chosen.high, 2)}"
        title += f" The tuned {remedy.parameter.name} ran from {range_text} in 90% of them."
    if stability.separated:
        title += f" In {stability.separated:,} of them some coefficient has no finite estimate, and is left out."
    headline = (
        f"{capitalise_first_letter(stability.label)} over {format_count(stability.resamples, 'resample')} of "
        f"{stability.drawn}."
    )
    group_blocks = _build_group_table(stability) if Trait.SELECTS_COLUMNS in remedy.traits else ()
    return [
        Paragraph(headline, "lead"),
        TextTable.from_columns(cells, "lrrrrrr", title, len(stability.columns)),
        *group_blocks,
    ]


def build_selection_blocks(selection: StabilitySelection) -> list[Block]:
    names, frequencies = selection.columns, selection.selection_frequency
    order = [j for j in np.argsort(-frequencies, kind="stable")[:15] if frequencies[j]]
    rows = [[names[j], format_percent(frequencies[j]), format_list(selection.substitutes(names[j]), 4)] for j in order]
    error_bound_text = (
        f"Each of {2 * selection.pairs} halves picked up to {format_count(selection.terms, 'column')}. Of the columns "
        f"that a half picks no more often than chance would, at most {format_number(selection.bound, 2)} are expected "
        "on "
        "this list."
    )
    selected = format_list(selection.selected, 12) or "no column"
    headline = f"Selected in at least {format_percent(selection.cutoff)} of halves: {selected}."
    table = TextTable(["column", "selected", "substitutes"], rows, "lrl")
    return [Paragraph(headline, "lead"), Paragraph(error_bound_text), table, *_build_group_table(selection)]


def build_error_by_length_blocks(error_by_length: ErrorByLength) -> list[Block]:
    indices = select_evenly_spaced_indices(len(error_by_length.terms), 15)
    cells = {f"{error_by_length.term_unit}s": list(map(str, error_by_length.terms[indices]))}
    cells |= (
        {}
        if error_by_length.lam is None
        else {"penalty": list(map(format_compact_number, error_by_length.lam[indices]))}
    )
    cells[f"CV {error_by_length.family.error_name}"] = list(map(format_number, error_by_length.error[indices]))
    return [TextTable.from_columns(cells, "r" * len(cells), "Error against the length of the list, which is refitted.")]


def build_shortlist_blocks(shortlist: Shortlist) -> list[Block]:
    entries, error_by_length = shortlist.entries, shortlist.error_by_length
    cells = {
        "variable": [entry.column for entry in entries],
        "coefficient": [
            format_number(e.coef) if len(e.columns) == 1 or abs(e.coef) > 0 else f"{len(e.columns):,} columns"
            for e in entries
        ],
        "selected": [format_percent(entry.frequency) for entry in entries],
    }
    if any(entry.substitutes for entry in entries):
        cells["it or a substitute"] = [format_percent(entry.group_frequency) for entry in entries]
        cells["substitutes"] = [format_list(entry.substitutes, 2) for entry in entries]
    title = f"Refitted, and chosen anew in each of {format_count(shortlist.stability.resamples, 'resample')}."
    table = TextTable.from_columns(cells, "lrrrl", title, len(shortlist.entries))
    indices = select_evenly_spaced_indices(len(error_by_length.terms), 7)
    errors_text = format_list(
        [f"{format_number(error_by_length.error[i])} with {error_by_length.terms[i]}" for i in indices], 7
    )
    focus_clause = " beside the focus" if shortlist.model.focus else ""
    summary = Paragraph(
        f"The {error_by_length.family.error_name} of the best list, by its length{focus_clause}: {errors_text}."
    )
    return build_section(
        "The short list",
        table,
        Abridged(build_error_by_length_blocks(error_by_length), [summary] if len(indices) > 1 else []),
    )


def build_learning_curve_blocks(curve: LearningCurve) -> list[Block]:
    rows = [
        [f"{size:,}", *(format_number(errors[i]) for errors in (*curve.error.values(), curve.baseline))]
        for i, size in enumerate(curve.sizes)
    ]
    headers = ["rows", *curve.labels.values(), "no slopes"]
    title = f"Median held-out {curve.family.error_name} of {curve.target}, over {format_count(curve.repeats, 'split')}."
    return [TextTable(headers, rows, "r" * len(headers), title)]


def build_perturbation_blocks(perturbation: Perturbation) -> list[Block]:
    description = f"one response changes by {format_compact_number(perturbation.by or 0)}"
    if perturbation.errors is not None:
        description = f"{format_list(list(perturbation.errors))} vary within their errors"
    rows = []
    for key, shift in perturbation.shift.items():
        change = perturbation.change[key][: len(perturbation.columns)]
        j = int(np.nan_to_num(np.abs(change * perturbation.models[key].sd[: len(change)])).argmax())
        row_cells = [str(perturbation.row[key])] if perturbation.row else []
        cells = [format_number(shift), f"{perturbation.columns[j]} by {format_number(change[j])}", *row_cells]
        rows.append(
            [perturbation.models[key].label, *(cells if shift >= 0 else ["–", "no finite fit", *[""] * len(row_cells)])]
        )
    headers = ["remedy", "distance moved", "largest move", *(["row"] if perturbation.row else [])]
    units = "standardised" if perturbation.is_scaled else "the columns’ own"
    title = f"Distances are in {units} units, and moves in the columns’ own."
    headline = Paragraph(f"How far the coefficients move when {description}.", "lead")
    return [headline, TextTable(headers, rows, "lrlr"[: len(headers)], title)]


def build_simulation_blocks(simulation: Simulation) -> list[Block]:
    def format_vector(values: Sequence[float] | np.ndarray) -> str:
        return f"({', '.join(f'{value:.2f}' for value in values[:3])}{', …' if len(values) > 3 else ''})"

    remedy_fits = simulation.values()
    cells = {
        "remedy": [simulation.family.format_remedy_label(fits.remedy.label) for fits in remedy_fits],
        "mean answer": [format_vector(fits.mean) for fits in remedy_fits],
        "sd of b1": [format_number(fits.sd[0], 2) for fits in remedy_fits],
        "distance": [format_number(fits.distance, 2) for fits in remedy_fits],
        "drops": [" / ".join(map(format_percent, fits.drops[:2] / len(fits.coef))) for fits in remedy_fits],
        "error along": [format_number(fits.along.rmse, 2) for fits in remedy_fits],
        "error across": [format_number(fits.across.rmse, 2) for fits in remedy_fits],
    }
    headline = (
        f"{format_count(simulation.draws, 'draw')} of {simulation.n} rows at correlation "
        f"{format_compact_number(simulation.correlation, 6)}, with the truth {format_vector(simulation.truth)}."
    )
    title = (
        "Distance is from the truth. The errors are of predictions where the columns agree (along) and disagree"
        " (across)."
    )
    if not simulation.family.is_gaussian:
        title += f" They are of {simulation.family.link_scale_name}. Draws with no finite fit are left out."
        cells["left out"] = [str(fits.separated) for fits in remedy_fits]
    return [Paragraph(headline, "lead"), TextTable.from_columns(cells, "l" + "r" * (len(cells) - 1), title)]
