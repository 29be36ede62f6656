"""The bootstrap distribution of a remedy's coefficients, and its selection frequencies."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np

from collinea.core.arrays import BoolArray, FloatArray, IntArray
from collinea.errors import build_unknown_name_error
from collinea.parallel import restore_run_context, resumable_cached_property
from collinea.problem.base import Problem
from collinea.problem.correlations import NEAR_DUPLICATE_CORRELATION, Correlations
from collinea.remedies.base import Remedy, Trait
from collinea.resampling.fitting import TuningOptions
from collinea.resampling.scheme import ResamplingScheme
from collinea.resampling.study import fit_bootstrap_samples
from collinea.result import DataResult


@dataclass(frozen=True, repr=False, eq=False)
class SelectionFrequencies(DataResult):
    """Which columns, and which groups of substitutes, were selected in each of many fits."""

    correlations: Correlations
    selection_mask: BoolArray
    """Fits × columns."""
    group_correlation: float = field(default=NEAR_DUPLICATE_CORRELATION, kw_only=True)

    @property
    def columns(self) -> tuple[str, ...]:
        return self.correlations.columns

    @cached_property
    def selection_frequency(self) -> FloatArray:
        return self.selection_mask.mean(axis=0)

    @resumable_cached_property
    def group_frequency(self) -> dict[tuple[str, ...], float]:
        """The share of fits that select any column of each group. A column with no substitute is a group of one."""
        groups = self.correlations.find_clusters(self.group_correlation)
        starts = np.cumsum([0, *map(len, groups)])[:-1]
        shares = np.logical_or.reduceat(self.selection_mask[:, np.concatenate(groups)], starts, axis=1).mean(axis=0)
        return {tuple(self.columns[j] for j in group): share for group, share in zip(groups, shares.tolist())}

    @restore_run_context
    def substitutes(self, column: str) -> tuple[str, ...]:
        """Return the other columns in the group of `column`, the most correlated first."""
        if column not in self.columns:
            raise build_unknown_name_error(column, self.columns)
        j = self.columns.index(column)
        group = next(group for group in self.correlations.find_clusters(self.group_correlation) if j in group)
        unit_vectors = self.correlations.compute_unit_vectors(group)
        absolute_correlations = np.abs(unit_vectors @ unit_vectors[np.searchsorted(group, j)])
        return tuple(self.columns[k] for k in group[np.argsort(-absolute_correlations, kind="stable")] if k != j)

    def _serialize_groups(self) -> list[dict[str, Any]]:
        groups = self.group_frequency.items()
        return [{"columns": names, "frequency": share} for names, share in groups if len(names) > 1 and share]


@dataclass(frozen=True)
class QuantileRange:
    """The 5%, 50% and 95% quantiles of a tuned setting."""

    low: float
    median: float
    high: float

    @staticmethod
    def from_values(values: FloatArray) -> QuantileRange:
        return QuantileRange(*np.quantile(values, [0.05, 0.5, 0.95], method="nearest").tolist())


@dataclass(frozen=True, repr=False, eq=False)
class Stability(SelectionFrequencies):
    """`coef_std` is resamples × columns. The statistics are of its columns.

    Attributes:
        coef_std: Resamples × columns.
        mean, sd, interval: Of each standardised coefficient. The interval is the middle 95%.
        share_positive, share_zero, share_at_bound: Of the resamples.
        selection_frequency, group_frequency: How often each column is selected, and any of its substitutes.
        chosen: The setting in each resample.

    Example:
        >>> import collinea as cl
        >>> cl.stability(cl.datasets.diabetes(), "target", "lasso", resamples=50).coef_std.shape
        (50, 10)
    """

    remedy: Remedy
    coef_std: FloatArray
    chosen: FloatArray
    is_estimable: BoolArray
    """False where least squares is not unique, or where most resamples have no finite estimate."""
    drawn: str = "rows"
    is_retuned: bool = False
    share_at_bound: FloatArray | None = None
    """For a remedy with bounds: how often each coefficient lies on one."""

    @property
    def label(self) -> str:
        return self.family.format_remedy_label(self.remedy.label)

    @property
    def resamples(self) -> int:
        return len(self.coef_std)

    @property
    def separated(self) -> int:
        """The resamples in which some coefficient has no finite estimate. It is NaN, and left out of its statistics."""
        return int(np.isnan(self.coef_std).any(axis=1).sum())

    def _reduce_ignoring_nan(self, statistic: Callable[..., Any]) -> FloatArray:
        """Apply `statistic` to each column of `coef_std`, without its NaN values."""
        result = statistic(self.coef_std, axis=0)
        for j in np.flatnonzero(np.isnan(self.coef_std).any(axis=0)):
            finite_values = self.coef_std[~np.isnan(self.coef_std[:, j]), j]
            result[..., j] = statistic(finite_values, axis=0) if len(finite_values) else np.nan
        return result

    @cached_property
    def mean(self) -> FloatArray:
        return self._reduce_ignoring_nan(np.mean)

    @cached_property
    def sd(self) -> FloatArray:
        return self._reduce_ignoring_nan(np.std)

    @cached_property
    def interval(self) -> FloatArray:
        """The 2.5% and 97.5% quantiles, columns × 2. For a biased remedy they need not cover the true coefficient.

        They are NaN where the coefficient is not estimable.
        """
        return np.where(self.is_estimable, self._reduce_ignoring_nan(partial(np.quantile, q=[0.025, 0.975])), np.nan).T

    @property
    def share_positive(self) -> FloatArray:
        return self._reduce_ignoring_nan(lambda values, axis: (values > 0).mean(axis))

    @property
    def share_zero(self) -> FloatArray:
        return 1 - self.selection_frequency

    @property
    def chosen_range(self) -> QuantileRange | None:
        return QuantileRange.from_values(self.chosen) if self.is_retuned else None

    def as_columns(self) -> Mapping[str, Any]:
        low, high = self.interval.T
        table = {
            **self._get_fields("mean sd"),
            "low": low,
            "high": high,
            **self._get_non_null_fields("share_positive share_zero share_at_bound"),
        }
        return {"column": self.columns} | {
            key: np.where(self.is_estimable, values, np.nan) for key, values in table.items()
        }

    def as_fields(self) -> Mapping[str, Any]:
        common_fields = {
            "method": self.remedy.name,
            **self._get_fields("resamples drawn separated"),
            "chosen": self.chosen_range,
        }
        groups = {"groups": self._serialize_groups()} if Trait.SELECTS_COLUMNS in self.remedy.traits else {}
        return {**common_fields, **self.as_columns(), **groups, "ledger": self.ledger}


def compute_stabilities(
    problem: Problem, remedies: list[Remedy], resamples: int | IntArray, tuning_options: TuningOptions,
    fixed_settings: Sequence[float | None] = (),
    group_correlation: float = NEAR_DUPLICATE_CORRELATION,
) -> list[Stability]:  # fmt: skip
    """Bootstrap all `remedies` on the same resamples. One with an entry in `fixed_settings` is not tuned in them."""
    dataset, stabilities = problem.dataset, []
    fit_results = [problem.describe_fit(remedy) for remedy in remedies]
    fits = fit_bootstrap_samples(problem, resamples, remedies, tuning_options, fixed_settings)
    for i, (remedy, fit_result, chosen, coefficients) in enumerate(zip(remedies, fit_results, *fits)):
        selection_mask = (coefficients := problem.extract_slopes(coefficients)) != 0
        is_estimable = np.ones(selection_mask.shape[1], dtype=bool)
        if fit_result.is_least_squares:
            # A column that the remedy excludes is exactly zero in every resample, which is safe to show.
            is_excluded = (problem.moment_batch.inverse_scale[0] != 0) & ~selection_mask.any(axis=0)
            is_estimable = fit_result.estimability.compute_estimable_mask() | is_excluded
        is_estimable &= np.isnan(coefficients).mean(axis=0) < 0.5
        bounds = remedy.build_bound_array(dataset.layout)
        bound_frequencies = None if bounds is None else (coefficients[:, None] == bounds).any(axis=1).mean(axis=0)
        stability = Stability(
            dataset.correlations, selection_mask, remedy, coefficients * dataset.sd + 0.0, chosen, is_estimable,
            ResamplingScheme.from_problem(problem).unit_description if isinstance(resamples, int) else "the given rows",
            is_retuned=remedy.parameter.is_tuned and not (fixed_settings and fixed_settings[i] is not None),
            share_at_bound=bound_frequencies, group_correlation=group_correlation, **dataset.provenance,
        )  # fmt: skip
        stabilities.append(stability)
    return stabilities
