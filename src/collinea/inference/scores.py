"""Rows in whitened coordinates, where the Gram matrix is the identity and so the bread of the sandwich is trivial.

Array shapes throughout this package use these terms:

- columns: the predictor columns, one for each slope.
- coordinates: the fit's orthonormal directions (its rank), followed by the intercept if it has one.
- contrasts: each slope, the intercept, and then each coordinate. See `WhitenedFit.contrasts`.
- units: the independent sets of rows that a sandwich sums over: single rows, groups, periods or buckets.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from collinea.core.arrays import FloatArray, IntArray, invert_nonzero
from collinea.core.labels import factorize_keys
from collinea.core.moment_batch import MomentBatch
from collinea.core.rows import Rows
from collinea.core.rowspace import compute_leverage
from collinea.core.sufficient_statistics import SamplingUnits
from collinea.core.training_sets import TrainingSets
from collinea.problem.dataset import Dataset
from collinea.problem.fixed_effects import FixedEffects
from collinea.problem.stores import Store
from collinea.remedies.base import Smoother


class RowSource(Protocol):
    """The members of `Dataset` that are needed to sum scores over its rows or its buckets."""

    @property
    def store(self) -> Store: ...
    @property
    def moment_batch(self) -> MomentBatch: ...
    @property
    def row_count(self) -> int: ...
    @property
    def weight_sum(self) -> float: ...
    @property
    def observation_count(self) -> float | None: ...
    @property
    def has_rows(self) -> bool: ...
    @property
    def is_in_memory(self) -> bool: ...
    @property
    def has_dense_matrix(self) -> bool: ...
    @property
    def is_quick_to_scan(self) -> bool: ...
    def scan_batches[Outcome](self, task: Callable[[Rows], Outcome], label: str | None = None) -> Iterator[Outcome]: ...


@dataclass(frozen=True)
class ScoreTransform:
    """Maps rows to coordinates in which the fit's columns, and last its intercept, are orthonormal."""

    directions: FloatArray
    """Shape (rank, columns). A centred row times its transpose has unit weighted variance in each coordinate."""
    centre: FloatArray
    """The weighted means of the columns and, last, of the target."""
    has_intercept: bool
    fixed_effects: FixedEffects | None = None

    @staticmethod
    def from_smoother(dataset: Dataset, smoother: Smoother) -> ScoreTransform:
        """Build the transform for the directions that `smoother` fits on `dataset`."""
        return ScoreTransform(
            smoother.compute_directions(),
            dataset.moment_batch.moments.mean[0],
            dataset.layout.has_intercept,
            dataset.fixed_effects,
        )

    def compute_leverage(self, coordinates: FloatArray, rows: Rows, weight_sum: float) -> FloatArray:
        """Return the leverage of each of `rows`, including that of any absorbed effects.

        `coordinates` is from `compute_scores_and_residuals`, and `weight_sum` is the total weight of the dataset.
        """
        column_leverage = compute_leverage(coordinates, weight_sum) * rows.weight
        return (
            column_leverage + self.fixed_effects.compute_added_leverage(rows) if self.fixed_effects else column_leverage
        )

    def compute_scores_and_residuals(self, rows: Rows, coefficients: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the coordinates of `rows`, shape (rows, coordinates), and their residuals. Neither is weighted."""
        centred, coordinates = (
            rows.x - self.centre[:-1],
            np.empty((len(rows), len(self.directions) + self.has_intercept)),
        )
        np.matmul(centred, self.directions.T, out=coordinates[:, : len(self.directions)])
        coordinates[:, len(self.directions) :] = 1.0
        return coordinates, (rows.y - self.centre[-1]) - centred @ coefficients

    @property
    def column_map(self) -> FloatArray:
        """The map from the centred columns and a final column of ones to coordinates: (columns + 1, coordinates)."""
        mapping = np.pad(self.directions.T, ((0, 1), (0, int(self.has_intercept))))
        mapping[-1, len(self.directions) :] = 1.0
        return mapping

    @property
    def coefficient_map(self) -> FloatArray:
        """The map from coordinates to the slopes and the intercept, shape (coordinates, columns + 1)."""
        mapping = np.column_stack([self.directions, -self.directions @ self.centre[:-1]])
        return (
            np.vstack([mapping, np.eye(1, mapping.shape[1], mapping.shape[1] - 1)]) if self.has_intercept else mapping
        )


@dataclass(frozen=True)
class WhitenedFit:
    """The part of a fit that is sent to workers to whiten rows, so that their outer products sum to the identity."""

    score_transform: ScoreTransform
    coefficients: FloatArray
    weight_sum: float
    has_frequency_weights: bool
    """Whether each row's weight is a count of observations."""
    has_exact_df: bool
    """Whether to compute Satterthwaite degrees of freedom exactly, as opposed to a lower bound."""
    shared_leverage: float
    """The leverage that absorbed effects add, on average, along every direction within a group."""

    def whiten_rows(self, rows: Rows) -> tuple[FloatArray, FloatArray]:
        """Return the whitened `rows`, shape (rows, coordinates), and their residuals.

        Both are multiplied by the square root of each row's weight.
        """
        whitened_rows, residuals = self.score_transform.compute_scores_and_residuals(rows, self.coefficients)
        root_weight = np.sqrt(rows.weight)
        whitened_rows *= (root_weight / np.sqrt(self.weight_sum))[:, None]
        return whitened_rows, root_weight * residuals

    def whiten_unit_statistics(
        self, moment_batch: MomentBatch, sampling_units: SamplingUnits, unit_indices: IntArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return the equivalent of `whiten_rows` for pseudo-rows that have each unit's sufficient statistics.

        `unit_indices` assigns each of `sampling_units` to a unit, and `moment_batch` is that of the whole dataset. The
        results have shapes (units, pseudo-rows, coordinates) and (units, pseudo-rows). Each unit's last pseudo-row is
        its mean.
        """
        statistics = sampling_units.summarize_sets(
            TrainingSets.from_blocks(np.ones((1, len(unit_indices))), unit_indices[None], int(unit_indices.max()) + 1)
        )
        factor = moment_batch.build_test_factor(statistics)
        whitened_rows = np.pad(
            factor[..., :-1] @ self.score_transform.directions.T,
            ((0, 0), (0, 0), (0, int(self.score_transform.has_intercept))),
        )
        if self.score_transform.has_intercept:
            whitened_rows[:, -1, -1] = np.sqrt(statistics.weight_sum)
        return whitened_rows / np.sqrt(self.weight_sum), factor[..., -1] - factor[..., :-1] @ self.coefficients

    @cached_property
    def contrasts(self) -> FloatArray:
        """Unit vectors for each slope, the intercept and each coordinate, shape (coordinates, contrasts)."""
        coefficient_map = self.score_transform.coefficient_map
        return np.hstack(
            [coefficient_map * invert_nonzero(np.linalg.norm(coefficient_map, axis=0)), np.eye(len(coefficient_map))]
        )


def sum_by_key(keys: Any, values: FloatArray) -> tuple[Any, FloatArray]:
    """Return the distinct `keys`, in order, and for each the sum of its rows of `values`."""
    distinct_keys, key_indices = (
        factorize_keys(keys) if keys.dtype.kind == "i" else np.unique(keys, return_inverse=True)
    )
    row_counts = np.bincount(key_indices)
    return distinct_keys, np.add.reduceat(
        values[np.argsort(key_indices, kind="stable")], np.cumsum(row_counts) - row_counts
    )


def merge_keyed_sums(first: tuple[Any, FloatArray], second: tuple[Any, FloatArray]) -> tuple[Any, FloatArray]:
    """Merge two results of `sum_by_key`, adding the sums of keys that occur in both."""
    return sum_by_key(np.concatenate([first[0], second[0]]), np.concatenate([first[1], second[1]]))
