"""Detection of near-duplicate rows, such as repeated scans of one sample.

If a test row has a duplicate among the training rows, a flexible fit memorises it and appears to predict it.
"""

import math
from dataclasses import replace

import numpy as np

from collinea.core.arrays import FloatArray, IntArray, invert_nonzero
from collinea.core.labels import label_connected_components
from collinea.ledger import MIN_NOTABLE_ROW_FRACTION, LedgerEntry
from collinea.parallel import map_in_parallel, split_into_chunks
from collinea.problem.dataset import Dataset
from collinea.text import format_count

MAX_ROWS_PER_COLUMN = 20
"""With more rows per column, a fit memorises too little for duplicates to change the selected setting."""
_MIN_SEARCH_ROWS, _MAX_SEARCH_ROWS = 12, 20_000
_PROJECTION_DIMENSIONS = 24
"""A random projection to this many dimensions preserves distances to about one sixth."""
_PROBE_COUNT, _NEIGHBOUR_COUNT = 64, 48
_MAX_DISTANCE_RATIO = 1 / 3
"""The maximum ratio of the distance between duplicates to the distance to the next nearest row."""
_MAX_CHANCE_PROBABILITY = 0.01
_MAX_CONTINUOUS_TIE_PROBABILITY = 0.1
"""Two rows share the value of a continuous measurement less often than this, unlike a code or a count."""


def group_near_duplicate_rows(dataset: Dataset) -> Dataset:
    """Return `dataset` with its near-duplicate rows labelled, so that each set shares a fold and a resample.

    Data with groups or time already define which rows belong together, and frequency weights are duplicates by design,
    so these are returned unchanged.
    """
    if dataset.is_grouped or dataset.has_time or dataset.has_frequency_weights or not dataset.has_dense_matrix:
        return dataset
    if (
        not _MIN_SEARCH_ROWS
        <= dataset.row_count
        <= max(_MAX_SEARCH_ROWS, MAX_ROWS_PER_COLUMN * len(dataset.layout.columns))
    ):
        return dataset
    rows = dataset.store.get_rows("This")
    if (labels := _label_confirmed_duplicates(rows.x)) is None or not (
        is_duplicate := np.bincount(labels)[labels] > 1
    ).any():
        return dataset
    labels_by_input_index = np.arange(rows.input_indices.max() + 1)
    labels_by_input_index[rows.input_indices] = rows.input_indices[labels]
    text = (
        f"{format_count(int(is_duplicate.sum()), 'row')} are near-copies of others, in "
        f"{format_count(len(set(labels[is_duplicate])), 'set')}. "
        "Each set shares a fold and a resample. If they are repeated measurements, intervals need groups= too."
    )
    urgency = "first" if is_duplicate.mean() >= MIN_NOTABLE_ROW_FRACTION else "routine"
    entry = LedgerEntry("read", text, rows=tuple(rows.row_numbers[is_duplicate].tolist()), urgency=urgency)  # type: ignore[arg-type]
    return replace(dataset, near_duplicate_labels=labels_by_input_index).with_ledger_entry(entry)


def _label_confirmed_duplicates(x: FloatArray) -> IntArray | None:
    """Return `_label_near_duplicates(x)`, keeping only duplicates that also agree in the non-binary columns.

    Rows that share a rare factor level are far from all other rows, and would otherwise be taken for duplicates.
    """
    if (labels := _label_near_duplicates(x)) is None:
        return None
    is_nonbinary = ((x != x.min(axis=0)) & (x != x.max(axis=0))).any(axis=0)
    if is_nonbinary.all() or not is_nonbinary.any():
        return labels
    if (nonbinary_labels := _label_near_duplicates(x[:, is_nonbinary])) is None:
        return None
    _, first_indices, set_indices = np.unique(
        labels * len(x) + nonbinary_labels, return_index=True, return_inverse=True
    )
    return first_indices[set_indices]


def _label_near_duplicates(x: FloatArray) -> IntArray | None:
    """Return the index of the first row of each row's set of near-duplicates, or None if none are detected."""
    probes = np.unique(np.linspace(0, len(x) - 1, _PROBE_COUNT).astype(np.int64))
    if _can_coincide_by_chance(sample := x[:: max(1, len(x) // 200)], len(x)):
        return None
    scale = invert_nonzero(sample.std(axis=0))
    if len(scale) > _PROJECTION_DIMENSIONS:
        z = x @ (np.random.default_rng(0).standard_normal((len(scale), _PROJECTION_DIMENSIONS)) * scale[:, None])
    else:
        z = x * scale
    z -= np.median(z[probes], axis=0)
    if (radius := _estimate_duplicate_radius(_find_nearest_neighbours(z, probes)[0], len(z))) is None:
        return None
    chunk_results = map_in_parallel(
        lambda chunk: _find_nearest_neighbours(z, np.arange(len(z))[chunk]),
        split_into_chunks(len(z), (1 << 20) // len(z)),
    )
    distances, neighbour = map(np.concatenate, zip(*chunk_results))
    is_near = distances <= radius
    # A row whose neighbours are all within the radius has a common value, and is not a repeated measurement.
    row, neighbour_rank = np.nonzero(is_near & ~is_near[:, -1:])
    labels = label_connected_components(len(z), row, neighbour[row, neighbour_rank])
    return np.where(np.bincount(labels)[labels] <= distances.shape[1], labels, np.arange(len(z)))


def _can_coincide_by_chance(sample: FloatArray, row_count: int) -> bool:
    """Return whether some of `row_count` rows may be equal by chance, as rows of a few codes or counts are."""
    sorted_values = np.sort(sample[:, :: max(1, sample.shape[1] // _PROBE_COUNT)], axis=0)
    value_ranks = np.cumsum(np.diff(sorted_values, axis=0, prepend=sorted_values[:1]) != 0, axis=0)
    tie_probabilities = np.array([np.square(np.bincount(column) / len(sample)).sum() for column in value_ranks.T])
    # Discrete columns are dependent, so they coincide far more often than the product of probabilities implies.
    return bool(
        row_count**2
        * np.prod(tie_probabilities) ** (1.0 if tie_probabilities.min() < _MAX_CONTINUOUS_TIE_PROBABILITY else 0.25)
        > _MAX_CHANCE_PROBABILITY
    )


def _find_nearest_neighbours(z: FloatArray, row_indices: IntArray) -> tuple[FloatArray, IntArray]:
    """Return the ascending distances from each of `row_indices` to its nearest other rows, and their indices."""
    squared_norms = np.einsum("ij,ij->i", z, z)
    squared_distances = squared_norms[row_indices, None] + squared_norms - 2 * z[row_indices] @ z.T
    squared_distances[np.arange(len(row_indices)), row_indices] = np.inf
    neighbour_indices = np.argpartition(
        squared_distances, (neighbour_count := min(_NEIGHBOUR_COUNT, len(z) // 2)), axis=1
    )[:, :neighbour_count]
    distances = np.sqrt(np.maximum(np.take_along_axis(squared_distances, neighbour_indices, 1), 1e-12 * z.shape[1]))
    order = np.argsort(distances, axis=1)
    return np.take_along_axis(distances, order, 1), np.take_along_axis(neighbour_indices, order, 1)


def _estimate_duplicate_radius(distances: FloatArray, row_count: int) -> float | None:
    """Return the distance within which rows are duplicates, or None if no neighbour is far nearer than by chance.

    `distances` has shape (probe rows, neighbours). For data of intrinsic dimension d, the ratio of one neighbour
    distance to the next is below g with probability at most gᵈ.
    """
    half = distances.shape[1] // 2
    dimensions = math.log(2) / max(float(np.median(np.log(distances[:, -1] / distances[:, half - 1]))), 1e-3)
    is_jump = distances[:, :half] / distances[:, 1 : half + 1] < min(
        _MAX_DISTANCE_RATIO, (_MAX_CHANCE_PROBABILITY / row_count) ** (1 / dimensions)
    )
    if not (has_jump := is_jump.any(axis=1)).any():
        return None
    return 2 * float(np.median((distances[:, :half] * is_jump).max(axis=1)[has_jump]))
