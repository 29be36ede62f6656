"""Detection of columns that are lags of one series."""

import numpy as np

from collinea.core.labels import group_indices_by_label, label_connected_components
from collinea.diagnosis.dependency import Dependency
from collinea.problem.dataset import Dataset

_MAX_SAMPLE_ROWS, _MAX_COLUMNS, _MIN_VALUE_CHANGES = 500, 100, 10
_MIN_MATCH_FRACTION = 0.75
"""A precomputed lag differs from its series' previous row only where a new group of a panel starts."""


def find_lag_sets(dataset: Dataset, dependencies: list[Dependency]) -> list[tuple[str, ...]]:
    """Return the sets of columns that are lags of one series: from the formula, and detected among `dependencies`."""
    layout, formula_sets = dataset.layout, dataset.design.lag_column_sets
    candidates = dict.fromkeys(
        name for d in dependencies for name in d.columns if all(name not in lag_set for lag_set in formula_sets)
    )
    if len(candidates) < 2 or (sample := dataset.unabsorbed.get_sample()) is None:
        return formula_sets
    columns = np.sort([layout.index_by_name[name] for name in candidates])[:_MAX_COLUMNS]
    x = sample.x[:_MAX_SAMPLE_ROWS, columns]
    # A cheap test on the first rows rules out most tables.
    if not (x[1:_MIN_VALUE_CHANGES, :, None] == x[:-1][: _MIN_VALUE_CHANGES - 1, None]).any():
        return formula_sets
    is_changed = x[1:] != x[:-1]
    # Columns with few distinct values, such as the dummies of successive years, match as lags by construction.
    is_varied = (is_changed.sum(axis=0) >= _MIN_VALUE_CHANGES) & (
        np.count_nonzero(np.diff(np.sort(x, axis=0), axis=0), 0) > 2
    )
    match_counts = ((x[1:, :, None] == x[:-1, None]) & is_changed[:, :, None]).sum(axis=0)
    is_lag = is_varied[:, None] & (match_counts > _MIN_MATCH_FRACTION * is_changed.sum(axis=0)[:, None])
    components = group_indices_by_label(label_connected_components(len(columns), *np.nonzero(is_lag)))
    return [*formula_sets, *(layout.get_names(columns[lag_set]) for lag_set in components if len(lag_set) > 1)]
