"""Assessing a selection: error against the number of terms, and stability selection."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from collinea.core.arrays import FloatArray, IntArray
from collinea.errors import InputError
from collinea.families import GAUSSIAN, Family
from collinea.parallel import map_in_parallel, split_into_chunks
from collinea.problem.base import Problem
from collinea.problem.dataset import Dataset
from collinea.remedies.base import Remedy, Trait
from collinea.remedies.elastic_net import ElasticNet, Lasso
from collinea.remedies.penalised import build_unpenalised_mask
from collinea.remedies.reductions import ColumnReduction
from collinea.remedies.select import DEFAULT_MAX_TERMS, Select
from collinea.resampling.scheme import ResamplingScheme
from collinea.resampling.tuning import Tuning
from collinea.result import Result
from collinea.studies.stability import SelectionFrequencies


@dataclass(frozen=True, repr=False, eq=False)
class ErrorByLength(Result):
    """For each length of list: the CV error of the refitted list, and the penalty that selects it, if one does.

    Attributes:
        terms: The length of each list.
        rmse, error: Its cross-validated error, once it is refitted.
        lam: The penalty that selects it.

    Example:
        >>> import collinea as cl
        >>> int(cl.error_by_length(cl.datasets.diabetes(), "target").terms.max())
        10
    """

    terms: IntArray
    lam: FloatArray | None
    rmse: FloatArray
    """The root of the mean deviance."""
    family: Family = GAUSSIAN

    @property
    def error(self) -> FloatArray:
        return self.family.convert_deviance_to_error(self.rmse**2)

    @property
    def term_unit(self) -> str:
        """What `terms` counts."""
        return "variable" if self.lam is None else "column"

    def as_columns(self) -> Mapping[str, Any]:
        return self._get_non_null_fields("terms lam rmse" + " error" * (not self.family.is_gaussian))


def build_length_tuned_remedy(remedy: Remedy, dataset: Dataset, max_length: int = DEFAULT_MAX_TERMS) -> Remedy:
    """Return the selection method of `remedy`, refitted and tuned over lists of every length."""
    if isinstance(remedy, ColumnReduction):
        return remedy.replace_inner_remedy(build_length_tuned_remedy(remedy.then, dataset))
    if isinstance(remedy, Select) and not remedy.parameter.is_tuned:
        layout = dataset.with_detected_variables.layout
        selectable_variables = np.setdiff1d(
            layout.variable_first_column, layout.variable_first_column[build_unpenalised_mask(layout, remedy.keep)]
        )
        return Select(
            range(min(remedy.max_terms or max_length, len(selectable_variables), dataset.row_count // 3) + 1),
            remedy.keep,
        )
    if Trait.SELECTS_COLUMNS not in remedy.traits or not remedy.parameter.is_tuned:
        raise InputError("error_by_length needs Select(), or a lasso or an elastic net whose penalty is tuned.")
    return replace(remedy, refit=True) if isinstance(remedy, Lasso | ElasticNet) else remedy


def compute_error_by_length(problem: Problem, remedy: Remedy, tuning: Tuning) -> ErrorByLength:
    """Return the lowest error in `tuning` for each number of selected terms."""
    common_fields: dict[str, Any] = {"family": problem.dataset.family, "sources": problem.dataset.sources}
    if tuning.is_count:
        return ErrorByLength(tuning.values.astype(np.int64), None, np.sqrt(tuning.mse), **common_fields)
    order = np.argsort(-tuning.values)
    values, mse = tuning.values[order], tuning.mse[order]
    terms = np.count_nonzero(problem.extract_slopes(problem.fit_remedy(remedy, values[None])[0]), axis=1)
    by_error = np.argsort(mse, kind="stable")
    lengths, first_indices = np.unique(terms[by_error], return_index=True)
    return ErrorByLength(
        lengths, values[by_error[first_indices]], np.sqrt(mse[by_error[first_indices]]), **common_fields
    )


@dataclass(frozen=True, repr=False, eq=False)
class StabilitySelection(SelectionFrequencies):
    """Complementary-pairs stability selection (Shah and Samworth, 2013).

    Each pair divides the rows into halves, and each half selects at most `terms` columns.

    Attributes:
        selected: The columns that pass the cutoff.
        bound: How many of those are expected to be false, at most.
        selection_frequency, group_frequency: How often each column is selected, and any of its substitutes.

    Example:
        >>> import collinea as cl
        >>> "bmi" in cl.stability_selection(cl.datasets.diabetes(), "target").selected
        True
    """

    terms: int
    cutoff: float

    @property
    def pairs(self) -> int:
        return len(self.selection_mask) // 2

    @property
    def selected(self) -> tuple[str, ...]:
        return tuple(self.columns[j] for j in np.flatnonzero(self.selection_frequency >= self.cutoff))

    @property
    def bound(self) -> float:
        """The bound on the expected number of selected columns that a half-sample selects only at the chance rate."""
        return self.terms**2 / ((2 * self.cutoff - 1) * len(self.columns))

    def as_columns(self) -> Mapping[str, Any]:
        frequency = self.selection_frequency
        return {"column": self.columns, "frequency": frequency, "selected": frequency >= self.cutoff}

    def as_fields(self) -> Mapping[str, Any]:
        frequencies = {
            "frequency": dict(zip(self.columns, self.selection_frequency)),
            "groups": self._serialize_groups(),
        }
        return self._get_fields("selected bound terms pairs cutoff ledger") | frequencies


def run_stability_selection(
    problem: Problem, terms: int | None, mix: float, pair_count: int, cutoff: float, group_correlation: float
) -> StabilitySelection:
    """Fit an elastic net of at most `terms` columns to both halves of `pair_count` random splits.

    By default, `terms` is the largest number for which at most one false selection is expected.
    """
    dataset, units, scheme = (
        problem.dataset,
        problem.sampling_design.bootstrap_units,
        ResamplingScheme.from_problem(problem),
    )
    terms = terms or max(1, math.isqrt(int((2 * cutoff - 1) * len(dataset.layout.columns))))
    remedy = ElasticNet(mix=mix, max_terms=terms)
    if dataset.has_time:
        raise InputError("Stability selection's bound needs independent halves, which a time series does not have.")
    if len(units) < 4:
        raise InputError("Stability selection needs at least 4 rows, or groups.")

    def select_on_subsamples(chunk: slice) -> np.ndarray:
        pair, half_index = np.divmod(np.arange(chunk.start, chunk.stop), 2)
        halves = problem.build_training_sets(
            (scheme.draw_complementary_halves(pair) == half_index[:, None]).astype(np.float64)
        )
        return (
            np.nan_to_num(halves.extract_slopes(halves.fit_remedy(remedy, halves.propose_grid(remedy)[:, -1:])[:, 0]))
            != 0
        )

    chunks = split_into_chunks(2 * pair_count, problem.compute_samples_per_chunk())
    selection_mask = np.concatenate(
        list(map_in_parallel(select_on_subsamples, chunks, "Selecting on halves", problem.max_threads))
    )
    return StabilitySelection(
        dataset.correlations, selection_mask, terms, cutoff, group_correlation=group_correlation, **dataset.provenance
    )
