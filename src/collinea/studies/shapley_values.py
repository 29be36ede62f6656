"""Shapley shares of what a fit explains: exact where the subsets are few enough, and otherwise sampled."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from collinea.core.arrays import FloatArray, IntArray
from collinea.core.labels import group_indices_by_label, label_connected_components
from collinea.parallel import map_in_parallel, split_into_chunks
from collinea.solvers.shapley import (
    compute_exact_shapley_values,
    compute_marginal_contributions,
    compute_subset_r2,
    estimate_enumeration_cost,
    estimate_subset_work,
)
from collinea.studies.hierarchy import AdmissibleSubsets, Hierarchy

_MAX_EXACT_COST = 6e8
"""In multiply-adds: about 25 columns, and under a second."""
_MAX_ADMISSIBLE_SUBSETS = 2**18
"""Bounds the memory of the exact weights under a hierarchy, to about 50 MB."""
_INITIAL_DRAW_COUNT, _MAX_CHUNK_COST, _MAX_ROTATIONS = 32, 2e7, 8
_MIN_DUPLICATE_CORRELATION = 1 - 1e-12


class ShapleyValues(NamedTuple):
    values: FloatArray
    error: float = 0.0
    """For sampled orders, a 95% bound on the Euclidean distance from the exact values."""
    permutation_count: int = 0


@dataclass(frozen=True)
class ShapleyGame:
    """A game whose players are variables. Its methods take the correlations of all columns, with the target last."""

    column_offsets: IntArray
    seed: int
    exchangeable_groups: list[list[int]]
    """Sets of highly correlated players, whose positions are rotated to reduce the sampling error."""
    hierarchy: Hierarchy
    _orders_by_draw_count: dict[int, IntArray] = field(default_factory=dict, repr=False)

    def __len__(self) -> int:
        return len(self.column_offsets) - 1

    @cached_property
    def _rotations(self) -> IntArray:
        """Permutations of the players that cycle each exchangeable group through its positions."""
        # Renaming keeps an order admissible only among players that the hierarchy treats alike.
        swappable = [
            np.array(players)[indices]
            for players in self.exchangeable_groups
            for indices in group_indices_by_label(self.hierarchy.equivalence_class[players])
        ]
        permutations = np.tile(np.arange(len(self)), (min(max(map(len, swappable)), _MAX_ROTATIONS), 1))
        for player_indices in swappable:
            permutations[:, player_indices] = [
                np.roll(player_indices, step * -(-len(player_indices) // len(permutations)))
                for step in range(len(permutations))
            ]
        return permutations

    @property
    def cost_per_draw(self) -> float:
        return (
            2 * len(self._rotations) * (float(self.column_offsets[-1]) ** 3 / 6 + 30.0 * self.column_offsets[-1] ** 2)
        )

    @cached_property
    def _subsets(self) -> AdmissibleSubsets | None:
        return self.hierarchy.enumerate_subsets(_MAX_ADMISSIBLE_SUBSETS)

    @cached_property
    def _exact_work(self) -> float:
        if not self.hierarchy.is_constrained.any():
            return estimate_enumeration_cost(self.column_offsets)
        return estimate_subset_work(self.column_offsets, self._subsets.membership) if self._subsets else math.inf

    def _compute_exact_shares(self, correlation_matrix: FloatArray) -> FloatArray:
        if self.hierarchy.is_constrained.any() and self._subsets:
            return self._subsets.weights @ compute_subset_r2(
                correlation_matrix, self.column_offsets, self._subsets.membership
            )
        return compute_exact_shapley_values(correlation_matrix, self.column_offsets)

    def compute_shares(self, correlation_matrix: FloatArray, tolerance: float, max_cost: float) -> ShapleyValues:
        """Return exact values if affordable; else sample orders until `tolerance` or `max_cost` is reached."""
        if self._exact_work <= _MAX_EXACT_COST:
            return ShapleyValues(self._compute_exact_shares(correlation_matrix))
        draws, sums, requested_draws = 0, np.zeros((2, len(self))), _INITIAL_DRAW_COUNT
        max_draws = max(_INITIAL_DRAW_COUNT, int(max_cost / (self.cost_per_draw + 2 * self.hierarchy.sampling_work)))

        def sum_chunk_draws(chunk: slice) -> Any:
            orders = self.hierarchy.sample_orders(np.arange(draws + chunk.start, draws + chunk.stop), self.seed)
            gains = self._average_gains(correlation_matrix, orders)
            return np.array([gains.sum(axis=0), np.square(gains).sum(axis=0)])

        while requested_draws > draws:
            chunks = split_into_chunks(requested_draws - draws, int(_MAX_CHUNK_COST / self.cost_per_draw))
            sums, draws = (
                sum(map_in_parallel(sum_chunk_draws, chunks, "Sampling orders" if len(chunks) > 50 else None), sums),
                requested_draws,
            )
            variance = np.maximum(sums[1] - sums[0] ** 2 / draws, 0) / (draws - 1) / draws
            # The squared distance is a sum of squares with these variances.
            error = math.sqrt(variance.sum() + 2 * math.sqrt(2 * np.square(variance).sum()))
            requested_draws = (
                min(max_draws, math.ceil(1.02 * draws * (error / tolerance) ** 2)) if error > tolerance else draws
            )
        return ShapleyValues(
            self._average_over_duplicates(sums[0] / draws, correlation_matrix), error, 2 * len(self._rotations) * draws
        )

    def approximate_shares(self, correlation_matrix: FloatArray, draws: int) -> FloatArray:
        """Return shares from the same `draws` orders at every call, so that errors cancel in a difference."""
        if self._exact_work <= draws * self.cost_per_draw:
            return self._compute_exact_shares(correlation_matrix)
        if draws not in self._orders_by_draw_count:
            self._orders_by_draw_count[draws] = self.hierarchy.sample_orders(np.arange(draws), self.seed)
        return self._average_over_duplicates(
            self._average_gains(correlation_matrix, self._orders_by_draw_count[draws]).mean(axis=0), correlation_matrix
        )

    def compute_unique_contributions(self, correlation_matrix: FloatArray, player_sets: list[list[int]]) -> FloatArray:
        """Return the R² that each of `player_sets` adds to all other players but its own products."""
        entry_stages = np.full((len(player_sets), len(self)), 2)
        for stages, players in zip(entry_stages, player_sets):
            stages[self.hierarchy.find_baseline(players)], stages[players] = 0, 1
        orders = np.argsort(entry_stages, kind="stable")
        return np.array(
            [
                row[player_set].sum()
                for row, player_set in zip(
                    compute_marginal_contributions(correlation_matrix, self.column_offsets, orders), player_sets
                )
            ]
        )

    def _average_gains(self, correlation_matrix: FloatArray, order_pairs: IntArray) -> FloatArray:
        """Return draws × players: the mean gain over each draw's antithetic pair of orders and their renamings."""
        orders = self._rotations[:, order_pairs].reshape(-1, len(self))
        return (
            compute_marginal_contributions(correlation_matrix, self.column_offsets, orders)
            .reshape(-1, *order_pairs.shape[1:])
            .mean(axis=0)
        )

    def _average_over_duplicates(self, shares: FloatArray, correlation_matrix: FloatArray) -> FloatArray:
        """Give duplicate columns their mean share, which removes the sampling error between them."""
        single_column_players = np.flatnonzero(np.diff(self.column_offsets) == 1)
        first, second = np.nonzero(
            np.abs(
                correlation_matrix[
                    np.ix_(self.column_offsets[single_column_players], self.column_offsets[single_column_players])
                ]
            )
            >= _MIN_DUPLICATE_CORRELATION
        )
        classes = self.hierarchy.equivalence_class[single_column_players]
        is_swappable = classes[first] == classes[second]
        component_labels = label_connected_components(
            len(self), single_column_players[first[is_swappable]], single_column_players[second[is_swappable]]
        )
        return np.bincount(component_labels, shares)[component_labels] / np.bincount(component_labels)[component_labels]
