"""Correlations among columns, and groups of near-duplicates: average-linkage clusters of the absolute correlation."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile
from typing import Any

import numpy as np

from collinea.core.arrays import FloatArray, IntArray, invert_nonzero
from collinea.core.labels import group_indices_by_label, label_connected_components
from collinea.core.moment_batch import MomentBatch
from collinea.core.sufficient_statistics import rotate_rows
from collinea.parallel import map_in_parallel, split_into_chunks

NEAR_DUPLICATE_CORRELATION = 0.9
"""The correlation above which the VIF of a pair of columns exceeds 5."""
_MIN_WAVELENGTHS, _MIN_NEIGHBOUR_CORRELATION, _MIN_CORRELATED_NEIGHBOUR_FRACTION = 20, 0.7, 0.97
"""In a spectrum nearly all adjacent columns are this correlated. The values are heuristic and only select a plot."""
_BLOCK_COLUMNS = 1024
_MAX_LINKAGE_COLUMNS = 2000
"""The largest column count whose distance matrix (32 MB) is still fast to cluster."""
_FLOAT32_TOLERANCE = 1e-4


@dataclass(frozen=True, eq=False)
class Correlations:
    """A factored correlation matrix, never formed in full: FᵀF, where F is `factor` with columns times `scaling`."""

    columns: tuple[str, ...]
    factor: FloatArray
    scaling: FloatArray
    _cluster_cache: dict[float, list[IntArray]] = field(default_factory=dict, repr=False)

    @staticmethod
    def from_moment_batch(moment_batch: MomentBatch) -> Correlations:
        """Return the correlations among the predictors of a batch with one training set."""
        scaling = invert_nonzero(moment_batch.sd[0, :-1] * np.sqrt(moment_batch.weight_sum))
        return Correlations(moment_batch.layout.columns, moment_batch.statistics.factor[0][:, :-1], scaling)

    def __getstate__(self) -> dict[str, Any]:
        """Rotate a non-triangular factor before pickling, because it may consist of the centred data rows."""
        is_triangular = not np.tril(self.factor, -1).any()
        return vars(self) | {"factor": self.factor if is_triangular else rotate_rows(self.factor[None])[0]}

    def compute_unit_vectors(self, column_indices: slice | IntArray) -> FloatArray:
        """Return one unit vector (a row) per selected column, such that inner products are correlations."""
        return self.factor[:, column_indices].T * self.scaling[column_indices, None]

    def compute_matrix(self, column_indices: slice | IntArray) -> FloatArray:
        unit_vectors = self.compute_unit_vectors(column_indices)
        return unit_vectors @ unit_vectors.T

    @cached_property
    def is_spectrum(self) -> bool:
        """Return whether there are many columns, named by monotonic numbers, each correlated with the next."""
        if len(self.columns) < _MIN_WAVELENGTHS or parse_wavelengths(self.columns) is None:
            return False
        sampled_columns = np.random.default_rng(0).integers(0, len(self.columns) - 1, 200)
        similarity = np.einsum(
            "ij,ij->i", self.compute_unit_vectors(sampled_columns), self.compute_unit_vectors(sampled_columns + 1)
        )
        return bool(np.mean(similarity > _MIN_NEIGHBOUR_CORRELATION) > _MIN_CORRELATED_NEIGHBOUR_FRACTION)

    def find_clusters(self, correlation: float) -> list[IntArray]:
        """Partition the column indices into clusters at the threshold `correlation`, ordered by first column.

        The result is cached, because on wide data it costs more than a fit.
        """
        if correlation not in self._cluster_cache:
            components = self._find_connected_components(correlation)
            groups = [
                group for columns in components for group in self._cluster_by_average_linkage(columns, correlation)
            ]
            self._cluster_cache[correlation] = sorted(groups, key=lambda group: group[0])
        return self._cluster_cache[correlation]

    def _find_connected_components(self, correlation: float) -> list[IntArray]:
        """Return the components of the graph that joins columns whose absolute correlation reaches `correlation`.

        No average-linkage cluster spans two components. Correlations are computed one block of columns at a time.
        """
        column_count = len(self.columns)
        blocks = split_into_chunks(column_count, _BLOCK_COLUMNS)
        unit_vectors = [np.ascontiguousarray(self.compute_unit_vectors(block), dtype=np.float32) for block in blocks]

        def label_block_components(i: int) -> IntArray:
            labels, pending_edges = np.arange(column_count), []
            for other_block, other_vectors in zip(blocks[i:], unit_vectors[i:]):
                correlations = unit_vectors[i] @ other_vectors.T
                flat_indices = np.flatnonzero(
                    np.abs(correlations, out=correlations) >= correlation - _FLOAT32_TOLERANCE
                )
                pending_edges.append(
                    np.divmod(flat_indices, len(other_vectors)) + np.array([[blocks[i].start], [other_block.start]])
                )
                if other_block is blocks[-1] or sum(edges.size for edges in pending_edges) > _BLOCK_COLUMNS**2:
                    labels = label_connected_components(column_count, *labels[np.hstack(pending_edges)])[labels]
                    pending_edges = []
            return labels

        labels = np.arange(column_count)
        progress_label = "Grouping columns" if len(blocks) > 20 else None
        for block_labels in map_in_parallel(label_block_components, range(len(blocks)), progress_label):
            labels = label_connected_components(column_count, labels, labels[block_labels])[labels]
        return group_indices_by_label(labels)

    def _cluster_by_average_linkage(self, columns: IntArray, correlation: float) -> list[IntArray]:
        if len(columns) == 1:
            return [columns]
        if len(columns) > _MAX_LINKAGE_COLUMNS:  # bisect by similarity to the most outlying column
            unit_vectors = self.compute_unit_vectors(columns)
            similarity = np.abs(unit_vectors @ unit_vectors[np.abs(unit_vectors @ unit_vectors.sum(axis=0)).argmin()])
            halves = np.array_split(columns[np.argsort(similarity, kind="stable")], 2)
            return [group for half in halves for group in self._cluster_by_average_linkage(np.sort(half), correlation)]
        distance, max_distance = np.clip(1 - np.abs(self.compute_matrix(columns)), 0, 1), 1 - correlation + 1e-12
        if distance.max() <= max_distance:
            return [columns]
        from scipy.cluster.hierarchy import fcluster, linkage

        labels = fcluster(linkage(distance[np.triu_indices(len(columns), 1)], "average"), max_distance, "distance")
        return [columns[indices] for indices in group_indices_by_label(labels)]


def parse_wavelengths(names: Sequence[str]) -> FloatArray | None:
    """Return the number in each name, or None unless every name has one and they are strictly monotonic."""
    matches = list(takewhile(bool, (re.fullmatch(r"\D*(\d+(?:\.\d+)?)\D*", name) for name in names)))
    wavelengths = np.array([float(match[1]) for match in matches if match])
    steps = np.diff(wavelengths)
    return wavelengths if len(matches) == len(names) and ((steps > 0).all() or (steps < 0).all()) else None
