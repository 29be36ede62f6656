"""Validation of the folds and resamples that the user gives."""

from typing import Any

import numpy as np

from collinea.core.arrays import IntArray
from collinea.errors import InputError, require_count
from collinea.problem.dataset import Dataset
from collinea.problem.folds import Folds
from collinea.resampling.scheme import MAX_SPLITS
from collinea.text import format_count


def is_row_level_cv(cv: Any) -> bool:
    """Return whether `cv` refers to single rows, so that buckets cannot be the sampling units."""
    return isinstance(cv, str) or not np.isscalar(cv)


def validate_cv(cv: Any, dataset: Dataset) -> int | str | Folds:
    """Return `cv` as a count, as "loo", or as the user's own splits of the rows that were kept."""
    if isinstance(cv, str) and cv == "loo":
        return cv
    if isinstance(cv, str) or cv is None:
        raise InputError(f"cv must be a count of folds, 'loo', one fold label for each row, or a splitter, not {cv!r}.")
    if np.isscalar(cv):
        return require_count("cv", cv, 2)
    rows = dataset.store.get_rows("Giving folds row by row")
    if hasattr(cv, "split") and not hasattr(cv, "shape"):
        groups = () if rows.groups is None else (rows.groups,)
        try:
            pairs = list(cv.split(rows.x, rows.y, *groups))
        except ValueError as error:
            raise InputError(f"The splitter given as cv failed: {error}") from None
        # A splitter with splits of its own, such as PredefinedSplit, counts the rows that were dropped too.
        indexes_input_rows = any(np.max(indices, initial=0) >= len(rows) for pair in pairs for indices in pair)
        numbering = (dataset.input_row_count, rows.input_indices) if indexes_input_rows else (len(rows), None)
        folds = _build_folds_from_index_pairs(pairs, *numbering)
    elif isinstance(cv, list) and cv and all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in cv):
        folds = _build_folds_from_index_pairs(cv, dataset.input_row_count, rows.input_indices)
    else:
        labels = np.asarray(cv)
        if labels.shape != (dataset.input_row_count,):
            raise InputError(
                f"cv has {format_count(labels.size, 'fold label')}, "
                f"but the data have {format_count(dataset.input_row_count, 'row')}."
            )
        distinct_labels, block_indices = np.unique(
            labels[rows.input_indices].astype(str if labels.dtype == object else labels.dtype), return_inverse=True
        )
        if not 2 <= len(distinct_labels) <= MAX_SPLITS:
            raise InputError(
                f"cv must name between 2 and {MAX_SPLITS:,} different folds, not {len(distinct_labels):,}."
            )
        folds = Folds.from_test_blocks(block_indices[None], len(distinct_labels))
    for split in range(len(folds) if rows.groups is not None or rows.time is not None else 0):
        train, test = folds.train_mask[split, folds.block_indices[0]], folds.test_mask[split, folds.block_indices[0]]
        if rows.groups is not None and np.isin(rows.groups[test], rows.groups[train]).any():
            raise InputError("cv puts a group on both sides of a split. Give a count of folds, or leave out groups=.")
        if rows.time is not None and rows.time[train].max(initial=-np.inf) >= rows.time[test].min(initial=np.inf):
            raise InputError(
                "cv trains on rows that are not before those it tests. Give a count of folds, or leave out time=."
            )
    return folds


def _build_folds_from_index_pairs(pairs: list[Any], row_count: int, kept_indices: IntArray | None = None) -> Folds:
    """Build folds from (train, test) index `pairs`. Rows that have the same role in every split share a block."""
    if not 1 <= len(pairs) <= MAX_SPLITS:
        raise InputError(f"cv must give between 1 and {MAX_SPLITS:,} splits, not {len(pairs):,}.")
    row_roles = np.zeros((row_count, len(pairs)), dtype=np.int8)
    for split, (train, test) in enumerate(pairs):
        try:
            row_roles[train, split] += 1
            row_roles[test, split] += 2
        except IndexError:
            raise InputError(f"cv must give the positions of rows, from 0 to {row_count - 1:,}.") from None
    if (row_roles == 3).any():
        raise InputError("cv puts a row on both sides of a split.")
    block_roles, block_indices = np.unique(
        row_roles if kept_indices is None else row_roles[kept_indices], axis=0, return_inverse=True
    )
    return Folds(block_indices.reshape(1, -1), block_roles.T == 1, block_roles.T == 2)


def validate_resamples(resamples: Any, dataset: Dataset) -> int | IntArray:
    """Return a count or, for each resample, its indices among the kept rows, with -1 for a dropped row."""
    if np.isscalar(resamples) or resamples is None:
        return require_count("resamples", resamples, 2)
    input_indices = np.asarray(resamples)
    if (
        input_indices.ndim != 2
        or input_indices.dtype.kind not in "iu"
        or not input_indices.size
        or input_indices.min() < 0
        or input_indices.max() >= dataset.input_row_count
    ):
        raise InputError(
            f"resamples must be a count, or an array of row indices from 0 to {dataset.input_row_count - 1}, "
            "with one row for each resample."
        )
    kept_indices = np.full(dataset.input_row_count, -1)
    kept_indices[dataset.store.get_rows("Giving resamples row by row").input_indices] = np.arange(dataset.row_count)
    return kept_indices[input_indices]
