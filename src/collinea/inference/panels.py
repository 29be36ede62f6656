"""Panel data: detecting the factors that identify units, and comparing the errors of several estimators."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from collinea.cached import set_cached_default
from collinea.core.arrays import BoolArray, FloatArray, IntArray, invert_nonzero
from collinea.core.labels import are_crossed, factorize_keys
from collinea.problem.dataset import Dataset
from collinea.problem.stores import InMemoryStore

_MIN_UNITS = 3
"""Fewest units for which clustering is possible."""
_MIN_UNITS_WITHOUT_TIME_EFFECTS = 10
"""From this many units on, the period means no longer show the autocorrelation within a unit."""
_SIGNIFICANCE_LEVEL = 0.05
_MIN_KNOWN_LEVEL_FRACTION = 0.75
"""The fraction of rows in which a factor's dummy columns must indicate exactly one level."""


class ContrastErrors(NamedTuple):
    """The standard error, up to a common scale, and the degrees of freedom of each contrast under one estimator."""

    se: FloatArray
    degrees_of_freedom: FloatArray

    @staticmethod
    def from_meat(meat: FloatArray, corrections: FloatArray, contrasts: FloatArray) -> ContrastErrors:
        """Compute the errors of `contrasts` under `meat`, with `corrections` as in `Covariance.corrections`."""
        variances = np.maximum((contrasts * (meat @ contrasts)).sum(axis=0), 0)
        return ContrastErrors(np.sqrt(variances) * corrections[1], 1 / corrections[0])

    @staticmethod
    def select_largest(candidates: Sequence[ContrastErrors]) -> ContrastErrors:
        """Return, for each contrast, the largest standard error among `candidates`, with its degrees of freedom."""
        stacked = np.array(candidates)
        return ContrastErrors(*stacked[stacked[:, 0].argmax(axis=0), :, np.arange(stacked.shape[2])].T)

    def is_significantly_larger(self, other: ContrastErrors) -> BoolArray:
        """Flag the contrasts whose variance exceeds that in `other`, by a one-sided F test."""
        from scipy.special import fdtri

        return (
            self.se**2 > fdtri(self.degrees_of_freedom, other.degrees_of_freedom, 1 - _SIGNIFICANCE_LEVEL) * other.se**2
        )

    def compute_corrections(self, meat: FloatArray, contrasts: FloatArray) -> FloatArray:
        """Return the `Covariance.corrections` that convert the errors under `meat` into these errors."""
        uncorrected = ContrastErrors.from_meat(meat, np.ones((2, 1)), contrasts)
        return np.array([1 / self.degrees_of_freedom, self.se * invert_nonzero(uncorrected.se)])


def compute_loewner_upper_bound(first: FloatArray, second: FloatArray) -> FloatArray:
    """Return a symmetric matrix that is at least as large as both `first` and `second` in every direction."""
    eigenvalues, eigenvectors = np.linalg.eigh(second - first)
    return first + (eigenvectors * np.maximum(eigenvalues, 0)) @ eigenvectors.T


def iter_candidate_panels(dataset: Dataset, has_time_effects: bool) -> Iterator[Dataset]:
    """Yield `dataset` grouped by each factor among the predictors whose levels are crossed with time.

    A factor with under `_MIN_UNITS_WITHOUT_TIME_EFFECTS` levels qualifies only if it has at most one row for each level
    and period, and the model has time effects, which remove the period means.
    """
    if not dataset.is_quick_to_scan:
        return
    min_level_count = _MIN_UNITS if has_time_effects else _MIN_UNITS_WITHOUT_TIME_EFFECTS
    for factor in dict.fromkeys(dataset.with_detected_variables.layout.variable_by_column.values()):
        if (
            factor.kind != "factor"
            or len(factor.columns) + 1 < min_level_count
            or not dataset.unabsorbed.loaded_rows[1]
        ):
            continue
        rows = dataset.unabsorbed.loaded_rows[0]
        dummies = rows.x[:, factor.columns]
        dummies = np.column_stack([1 - dummies.sum(axis=1), dummies])
        levels, unit_indices = factorize_keys(dummies.argmax(axis=1))
        # Values other than 0 and 1 come from an interaction with a numeric column, or from an imputed level.
        if not (is_known := np.abs(dummies.max(axis=1) - 1) < 1e-6).mean() > _MIN_KNOWN_LEVEL_FRACTION:
            continue
        times, period_indices = np.unique(np.asarray(rows.time), return_inverse=True)
        is_crossed = are_crossed(unit_indices, len(levels), period_indices, len(times))
        unit_period_keys = (unit_indices * len(times) + period_indices)[is_known]
        if is_crossed and (
            len(levels) >= _MIN_UNITS_WITHOUT_TIME_EFFECTS or len(np.unique(unit_period_keys)) == len(unit_period_keys)
        ):
            yield _group_dataset(dataset, unit_indices)


def _group_dataset(dataset: Dataset, unit_indices: IntArray) -> Dataset:
    """Return an in-memory copy of `dataset` whose groups are `unit_indices`. It shares the original's moments."""
    store, fixed_effects = InMemoryStore(replace(dataset.loaded_rows[0], groups=unit_indices)), dataset.fixed_effects
    grouped = replace(
        dataset,
        store=store,
        is_grouped=True,
        fixed_effects=fixed_effects and replace(fixed_effects, cluster_labels=unit_indices),
    )
    set_cached_default(grouped, "moment_batch", dataset.moment_batch)
    return grouped
