"""Splitting of frequency-weighted rows, so that folds divide a contingency table as they would its observations."""

from dataclasses import replace

import numpy as np

from collinea.problem.dataset import Dataset
from collinea.problem.stores import InMemoryStore

_TARGET_SPLIT_ROW_COUNT = 2000


def split_high_frequency_rows(dataset: Dataset) -> Dataset:
    """Split high-frequency rows into rows of lower weight, if most weight is in rows that share their predictors.

    Otherwise a fold could test on the non-events of a covariate pattern after training on its events, and every model
    would appear worse than the null model.
    """
    if (
        not (dataset.has_frequency_weights and dataset.has_dense_matrix)
        or dataset.is_grouped
        or dataset.has_time
        or dataset.is_wide
    ):
        return dataset
    rows = dataset.store.get_rows("This")
    split_counts = np.maximum(rows.weight / max(1.0, rows.weight.sum() / _TARGET_SPLIT_ROW_COUNT), 1).astype(np.int64)
    if split_counts.max() == 1:
        return dataset
    _, pattern_indices, pattern_counts = np.unique(rows.x, axis=0, return_inverse=True, return_counts=True)
    if np.average(pattern_counts[pattern_indices] > 1, weights=rows.weight) < 0.5:
        return dataset
    source_indices = np.arange(len(rows)).repeat(split_counts)
    rows = replace(rows.take_rows(source_indices), weight=(rows.weight / split_counts)[source_indices])
    return replace(dataset, store=InMemoryStore(rows), unsplit_row_count=dataset.row_count)


def merge_split_rows(dataset: Dataset) -> Dataset:
    """Reverse `split_high_frequency_rows`."""
    if dataset.unsplit_row_count is None:
        return dataset
    rows = dataset.store.get_rows("This")
    _, first_indices, merged_indices = np.unique(rows.input_indices, return_index=True, return_inverse=True)
    rows = replace(rows.take_rows(first_indices), weight=np.bincount(merged_indices, rows.weight) + 0.0)
    return replace(dataset, store=InMemoryStore(rows), unsplit_row_count=None)
