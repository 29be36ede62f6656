"""A short list of variables, with how often each is selected and what could stand in for it."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from collinea.core.arrays import BoolArray, IntArray
from collinea.core.layout import Layout, Variable
from collinea.model.fitting import fit_model
from collinea.model.model import Model
from collinea.options import MissingCodes, Options
from collinea.problem.base import Problem
from collinea.problem.dataset import Dataset
from collinea.problem.factory import create_problem
from collinea.problem.prepare import prepare_dataset
from collinea.remedies.base import Remedy
from collinea.remedies.least_squares import LeastSquares
from collinea.remedies.select import DEFAULT_MAX_TERMS, FAMILYWISE_ERROR_RATE, Select
from collinea.resampling.fitting import TuningOptions, tune_remedies
from collinea.resampling.user_splits import validate_cv
from collinea.result import Result
from collinea.studies.comparison import Comparison, RemedyGroup, RemedyOutcome, ResamplingConfig, compare_remedies
from collinea.studies.selection import ErrorByLength, build_length_tuned_remedy, compute_error_by_length
from collinea.studies.stability import Stability

_MAX_RESAMPLES = 200
_MIN_HETEROSKEDASTIC_VARIANCE_RATIO = 1.5
"""A ratio of robust to classical variance that homoskedastic noise would seldom give."""
_EXTRA_LENGTH_COUNT = 6
"""The error curve extends this many terms past the list's own length."""
_MIN_RESAMPLE_FRACTION, _MIN_SUBSTITUTION_SCORE, _MIN_RESAMPLE_COUNT = 0.05, 0.3, 5
"""The score that a substitute must exceed, and the resamples needed both with and without the variable."""


@dataclass(frozen=True)
class ShortlistEntry:
    column: str
    """The variable's name."""
    coef: float
    """NaN for a factor of several levels, or a curve."""
    frequency: float
    group_frequency: float
    substitutes: tuple[str, ...]
    columns: tuple[str, ...]


@dataclass(frozen=True, repr=False, eq=False)
class Shortlist(Result):
    remedy: Remedy
    entries: tuple[ShortlistEntry, ...]
    """Variables in focus first, and then by decreasing effect on the prediction."""
    selection_comparison: Comparison
    """The evaluation of the whole selection procedure, which is repeated in every fold and resample."""
    best_outcome: RemedyOutcome
    """The remedy that predicts best, with no limit on its columns."""
    error_by_length: ErrorByLength

    @property
    def outcome(self) -> RemedyOutcome:
        return self.selection_comparison[Select.name]

    @property
    def model(self) -> Model:
        return self.outcome.model

    @property
    def stability(self) -> Stability:
        return self.outcome.stability

    @property
    def variables(self) -> tuple[str, ...]:
        return tuple(entry.column for entry in self.entries)

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(name for entry in self.entries for name in entry.columns)

    @property
    def error(self) -> float:
        return self.outcome.error

    @property
    def rmse(self) -> float:
        return self.outcome.rmse

    @property
    def best_rmse(self) -> float:
        return self.best_outcome.rmse

    def as_columns(self) -> Mapping[str, Any]:
        table = {field.name: [getattr(entry, field.name) for entry in self.entries] for field in fields(ShortlistEntry)}
        return table | {name: list(map(", ".join, table[name])) for name in ("substitutes", "columns")}

    def as_fields(self) -> Mapping[str, Any]:
        errors = {"interval": self.outcome.interval, "best_error": self.best_outcome.error}
        return self._get_fields("entries rmse best_rmse error error_by_length") | errors


def build_shortlist(
    problem: Problem, test: Problem | None, config: ResamplingConfig, comparison: Comparison, max_terms: int | None
) -> Shortlist:
    """Select at most `max_terms` variables, and cross-validate and bootstrap that selection."""
    dataset, layout = problem.dataset, problem.dataset.layout
    remedy = selection_remedy = Select(max_terms=max_terms)
    length = len(
        selectable_variables := _get_selected_non_focus_variables(layout, initial_model := fit_model(problem, remedy))
    )
    # The tests of `Select` assume independent, homoskedastic rows. Otherwise cross-validation may shorten the list.
    if length and (
        len(problem.sampling_design.bootstrap_units) < len(problem.sampling_design)
        or dataset.has_time
        or dataset.has_weighting_design_effect
    ):
        selection_remedy = Select(range(length + 1))
    elif spurious_count := _count_spurious_selections(
        dataset, np.flatnonzero(initial_model.coef), selectable_variables
    ):
        remedy = selection_remedy = Select(max_terms=length - spurious_count) if length > spurious_count else Select(0)
        length -= spurious_count
    config = (
        replace(config, resamples=min(config.resamples, _MAX_RESAMPLES))
        if isinstance(config.resamples, int)
        else config
    )
    selection_comparison = compare_remedies(
        [RemedyGroup(problem, test, {Select.name: selection_remedy})], [Select.name], config
    )
    model, stability = selection_comparison[Select.name].model, selection_comparison[Select.name].stability
    if model.setting is not None and model.setting < length:
        remedy = Select(int(model.setting))

    def compute_effect_size(variable: Variable) -> float:
        column_indices = np.array(variable.columns)
        return float(
            np.linalg.norm(
                np.nan_to_num(model.coef_std[column_indices], nan=1e9)
                @ dataset.correlations.compute_unit_vectors(column_indices)
            )
        )

    selected_variables = sorted(
        layout.get_variables(np.flatnonzero(model.coef)), key=lambda candidate: -compute_effect_size(candidate)
    )
    selected_variables.sort(key=_get_selected_non_focus_variables(layout, model).__contains__)
    length_remedy = build_length_tuned_remedy(
        Select(), dataset, min(length + _EXTRA_LENGTH_COUNT, max(length, DEFAULT_MAX_TERMS))
    )
    [tuning] = tune_remedies(problem, [length_remedy], TuningOptions(validate_cv(config.cv, dataset)))
    entries = _build_entries(selected_variables, layout, model, stability)
    return Shortlist(
        remedy,
        entries,
        selection_comparison,
        comparison[comparison.best],
        compute_error_by_length(problem, length_remedy, tuning),
    )


def _count_spurious_selections(dataset: Dataset, columns: IntArray, selected_variables: list[Variable]) -> int:
    """Return how many of `selected_variables` pass their test only under the assumption of homoskedasticity."""
    from scipy.special import fdtrc

    if not (selected_variables and dataset.family.is_gaussian) or (rows := dataset.get_sample()) is None:
        return 0
    options = Options(target=rows.y, weights=rows.weight, family="gaussian", na_values=MissingCodes())
    options = options.replace_options(
        has_frequency_weights=dataset.has_frequency_weights, intercept=dataset.layout.has_intercept
    )
    model = fit_model(create_problem(prepare_dataset(rows.x[:, columns], options), 0), LeastSquares())
    threshold, spurious_count = FAMILYWISE_ERROR_RATE / len(np.unique(dataset.layout.variable_first_column)), 0
    for variable in selected_variables:
        if names := [model.columns[j] for j in np.flatnonzero(np.isin(columns, variable.columns) & model.estimable)]:
            robust, classical = (model.joint_test(*names, errors=kind) for kind in ("robust", "classical"))
            p_value = fdtrc(*robust.freedom, robust.statistic * dataset.row_count / len(rows))
            spurious_count += bool(
                classical.statistic > _MIN_HETEROSKEDASTIC_VARIANCE_RATIO * robust.statistic and p_value > threshold
            )
    return spurious_count


def _get_selected_non_focus_variables(layout: Layout, model: Model) -> list[Variable]:
    """Return the variables that `model` selected, apart from those that `focus` forces in."""
    in_focus = layout.get_variables(map(layout.find_column_index, layout.focus))
    return [variable for variable in layout.get_variables(np.flatnonzero(model.coef)) if variable not in in_focus]


def _build_entries(
    selected_variables: list[Variable], layout: Layout, model: Model, stability: Stability
) -> tuple[ShortlistEntry, ...]:
    """Return each variable's selection frequency, and the variables that replace it or correlate with it."""
    ever_selected = layout.get_variables(np.flatnonzero(stability.selection_mask.any(axis=0)))
    selection_masks = {
        candidate: np.asarray(stability.selection_mask[:, candidate.columns].any(axis=1))
        for candidate in (*ever_selected, *selected_variables)
    }
    never_selected = np.zeros(stability.resamples, dtype=bool)

    def build_entry(variable: Variable) -> ShortlistEntry:
        is_selected, is_single = selection_masks[variable], len(variable.columns) == 1 or variable.kind == "number"
        correlated_columns = stability.substitutes(layout.columns[variable.columns[0]]) if is_single else ()
        substitution_scores = {
            other: _compute_substitution_score(is_selected, selection_masks[other]) for other in ever_selected
        }
        others = sorted(
            (other for other in ever_selected if substitution_scores[other] > _MIN_SUBSTITUTION_SCORE),
            key=lambda o: -substitution_scores[o],
        )
        others += layout.get_variables(map(layout.find_column_index, correlated_columns))
        others = [other for other in dict.fromkeys(others) if other not in selected_variables]
        return ShortlistEntry(
            variable.name,
            float(model.coef[variable.columns[0]]) if is_single else np.nan,
            float(is_selected.mean()),
            float(
                np.any([is_selected, *(selection_masks.get(other, never_selected) for other in others)], axis=0).mean()
            ),
            tuple(other.name for other in others),
            layout.get_names(variable.columns),
        )

    return tuple(map(build_entry, selected_variables))


def _compute_substitution_score(is_selected: BoolArray, is_other_selected: BoolArray) -> float:
    """Return the rise in the other's selection frequency where this variable is absent, less two SEs."""
    absent_count = int((~is_selected).sum())
    if min(absent_count, len(is_selected) - absent_count) < max(
        _MIN_RESAMPLE_COUNT, _MIN_RESAMPLE_FRACTION * len(is_selected)
    ):
        return 0.0
    margin = 2 * float(is_other_selected.std()) * np.sqrt(1 / absent_count + 1 / (len(is_selected) - absent_count))
    return float(is_other_selected[~is_selected].mean() - is_other_selected[is_selected].mean() - margin)
