"""Selection of the absorbed factor that serves as `groups` when none are given."""

from dataclasses import replace

import numpy as np

from collinea.core.arrays import FloatArray, IntArray
from collinea.core.labels import are_crossed
from collinea.design.absorbed_factors import is_calendar
from collinea.errors import InputError
from collinea.ledger import LedgerEntry
from collinea.problem.dataset import Dataset
from collinea.problem.stores import InMemoryStore

MIN_CLUSTER_COUNT = 10
"""A factor with fewer levels is treated as a covariate, such as a region, and not as a sample of units."""
MIN_PANEL_UNIT_COUNT = 3
"""This many levels suffice as panel units if each level has at most one row per time."""


def group_by_absorbed_factor(dataset: Dataset, is_clustering_requested: bool) -> Dataset:
    """Return `dataset` grouped by the first absorbed factor that marks a panel's units, if one does.

    Years and dates are chosen only where no other factor is absorbed. With `is_clustering_requested`, as under
    `errors="cluster"`, a factor is chosen however few levels it has.
    """
    rows, factors = dataset.store.get_rows("This"), dataset.design.absorbed
    assert rows.levels is not None
    candidates, levels = list(range(len(factors))), rows.levels.T
    if rows.time is not None:
        times, time_indices = np.unique(rows.time, return_inverse=True)
        level_count = dataset.design.absorbed_level_count
        candidates = [k for k in candidates if are_crossed(levels[k], level_count, time_indices, len(times))]
    unit_candidates = [k for k in candidates if not is_calendar(factors[k].levels)]
    if not (candidates := unit_candidates or candidates):
        return dataset
    if len((first_factor := factors[candidates[0]]).levels) < 2:
        raise InputError(f"{first_factor.name} has one level, so there is nothing to absorb and nothing to group by.")
    if not is_clustering_requested:
        candidates = [k for k in candidates if _has_enough_units(levels[k], rows.time)]
    if not candidates:
        text = (
            f"{first_factor.name} has too few levels of two or more rows to cluster by, so rows are not "
            "grouped. If the same units recur, name them in groups=, or intervals can be too narrow."
        )
        return dataset.with_ledger_entry(LedgerEntry("read", text, first_factor.columns))
    factor = factors[candidates[0]]
    text = f"Rows are grouped by {factor.name}, for standard errors, folds and resamples."
    if not unit_candidates:
        text += " If the same units recur over time, name them in groups=, or intervals will be too narrow."
    store = InMemoryStore(replace(rows, groups=levels[candidates[0]].copy()))
    entry = LedgerEntry("read", text, factor.columns)
    return replace(dataset, store=store, is_grouped=True).with_ledger_entry(entry)


def _has_enough_units(level_indices: IntArray, times: FloatArray | None) -> bool:
    """Return whether a factor has enough levels to cluster by. Singleton levels are fitted exactly and not counted."""
    level_count = np.count_nonzero(np.bincount(level_indices) > 1)
    if level_count >= MIN_CLUSTER_COUNT:
        return True
    if times is None or level_count < MIN_PANEL_UNIT_COUNT:
        return False
    return len(np.unique(np.column_stack([level_indices, times]), axis=0)) == len(times)
