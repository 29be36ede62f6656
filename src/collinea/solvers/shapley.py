"""Shapley decomposition of R² from a Gram matrix, by enumerating all subsets or by sampling player orders.

Player `v` owns the columns from `starts[v]` up to `starts[v + 1]`. The target is the last column, and has variance 1.
"""

import math

import numpy as np

from collinea.core.arrays import BoolArray, FloatArray, IntArray
from collinea.core.compiled import as_int, inline_helper, kernel
from collinea.core.triangular import add_scaled_vector, subtract_four_rows

_ALIASING_TOLERANCE = 1e-13
"""A column is aliased, and contributes nothing, if its residual variance given the earlier columns is below this."""


def compute_shapley_weights(player_count: int) -> FloatArray:
    """Return, by subset size, the probability that a given subset is exactly a player's predecessors in a random order.

    A final zero is appended for the set of all players.
    """
    return np.array([1 / (player_count * math.comb(player_count - 1, size)) for size in range(player_count)] + [0.0])


def estimate_enumeration_cost(starts: IntArray) -> float:
    """Return the multiply-adds of `compute_exact_shapley_values`. The cost is lowest with the largest players first."""
    if len(starts) > 40:
        return math.inf
    return float(2.0 ** np.arange(len(starts) - 1) @ _estimate_elimination_work(starts))


def estimate_subset_work(starts: IntArray, membership: BoolArray) -> float:
    """Return the multiply-adds of `compute_subset_r2`."""
    is_past_shared_prefix = np.logical_or.accumulate(membership[1:] != membership[:-1], axis=1)
    elimination_counts = np.sum(membership[1:] & is_past_shared_prefix, axis=0)
    return float(elimination_counts @ _estimate_elimination_work(starts)) + membership.size


def _estimate_elimination_work(starts: IntArray) -> FloatArray:
    """Return the multiply-adds of eliminating each player's columns from the later ones."""
    return np.diff(starts) * (starts[-1] - starts[:-1] + 3.0) ** 2 / 2


def compute_subset_r2(gram: FloatArray, starts: IntArray, membership: BoolArray) -> FloatArray:
    """Return R² for each row of `membership`, subsets × players. Lexicographic order is the fastest."""
    r2, matrices = np.empty(len(membership)), np.empty((len(starts), *gram.shape))
    matrices[0] = gram
    _eliminate_subsets(matrices, starts, membership, r2, np.zeros(len(starts), np.int64))
    return r2


def compute_exact_shapley_values(gram: FloatArray, starts: IntArray) -> FloatArray:
    player_count = len(starts) - 1
    shapley_values, matrices = np.zeros(player_count), np.empty((player_count + 1, *gram.shape))
    matrices[0] = gram
    _enumerate_subsets(
        matrices,
        starts,
        compute_shapley_weights(player_count),
        shapley_values,
        np.zeros(player_count + 1, np.int64),
        np.zeros(player_count + 1),
    )
    return shapley_values


def compute_marginal_contributions(gram: FloatArray, starts: IntArray, orders: IntArray) -> FloatArray:
    """Return the increase in R² from each player given its predecessors in each of `orders`, orders × players."""
    contributions, size = np.zeros(orders.shape), len(gram)
    _accumulate_marginal_contributions(
        gram, starts, np.ascontiguousarray(orders), contributions, np.empty((size, size)), np.empty((2, size), np.int64)
    )
    return contributions


@inline_helper
def _eliminate_column(source: FloatArray, target: FloatArray, j: int) -> None:
    """Write to `target` the Schur complement of column `j` in the later columns of `source`.

    Only upper triangles are used, and `source` and `target` may be the same array.
    """
    size = len(source)
    inverse_pivot = 1 / source[j, j] if source[j, j] > _ALIASING_TOLERANCE else 0.0
    for i in range(j + 1, size):
        multiplier, target_row, source_row, pivot_row = source[j, i] * inverse_pivot, target[i], source[i], source[j]
        for k in range(i, size):
            target_row[k] = source_row[k] - multiplier * pivot_row[k]


@kernel
def _enumerate_subsets(
    matrices: FloatArray,
    starts: IntArray,
    weights: FloatArray,
    shapley_values: FloatArray,
    next_player: IntArray,
    subtree_totals: FloatArray,
) -> None:
    """Accumulate `shapley_values` over all subsets, depth first, extending each subset only with later players.

    Each subset's weighted R² is credited to its own players, and a second multiple is deducted from all players. The
    credits are summed up the tree, so a subset costs a few operations regardless of the number of players.
    """
    player_count, last, depth, common_deduction = len(shapley_values), matrices.shape[1] - 1, as_int(0), 0.0
    while True:
        v = next_player[depth]
        if v == player_count:
            if depth == 0:
                break
            depth -= 1
            shapley_values[next_player[depth] - 1] += subtree_totals[depth + 1]
            subtree_totals[depth] += subtree_totals[depth + 1]
            continue
        next_player[depth] = v + 1
        # Three quarters of all subsets include one of the last two players. With one column each, they need no new
        # matrix.
        if v == player_count - 2 and starts[v] == last - 2:
            matrix, i, j = matrices[depth], last - 2, last - 1
            base_r2, inverse_pivot = (
                1 - matrix[last, last],
                1 / matrix[i, i] if matrix[i, i] > _ALIASING_TOLERANCE else 0.0,
            )
            partial_variance, partial_covariance = (
                matrix[j, j] - matrix[i, j] ** 2 * inverse_pivot,
                matrix[j, last] - matrix[i, j] * matrix[i, last] * inverse_pivot,
            )
            first_r2 = base_r2 + matrix[i, last] ** 2 * inverse_pivot
            second_r2 = base_r2 + (matrix[j, last] ** 2 / matrix[j, j] if matrix[j, j] > _ALIASING_TOLERANCE else 0.0)
            both_r2 = first_r2 + (
                partial_covariance**2 / partial_variance if partial_variance > _ALIASING_TOLERANCE else 0.0
            )
            single_weight, pair_weight = weights[depth] + weights[depth + 1], weights[depth + 1] + weights[depth + 2]
            shapley_values[v] += single_weight * first_r2 + pair_weight * both_r2
            shapley_values[v + 1] += single_weight * second_r2 + pair_weight * both_r2
            subtree_totals[depth] += single_weight * (first_r2 + second_r2) + pair_weight * both_r2
            common_deduction += weights[depth + 1] * (first_r2 + second_r2) + weights[depth + 2] * both_r2
            next_player[depth] = player_count
            continue
        for j in range(starts[v], starts[v + 1]):
            _eliminate_column(matrices[depth + (j > starts[v])], matrices[depth + 1], j)
        depth += 1
        r2 = 1 - matrices[depth, last, last]
        next_player[depth], subtree_totals[depth] = v + 1, (weights[depth - 1] + weights[depth]) * r2
        common_deduction += weights[depth] * r2
    for v in range(player_count):
        shapley_values[v] -= common_deduction


@kernel
def _eliminate_subsets(
    matrices: FloatArray, starts: IntArray, membership: BoolArray, r2: FloatArray, depths: IntArray
) -> None:
    """Each subset reuses the eliminations of the prefix that it shares with the previous one.

    `matrices[depths[v]]` is the Schur complement of the subset's players before player `v`.
    """
    player_count, target = membership.shape[1], matrices.shape[1] - 1
    for index in range(len(membership)):
        is_shared = index > 0
        for player in range(player_count):
            is_shared = is_shared and membership[index, player] == membership[index - 1, player]
            if is_shared:
                continue
            depth = depths[player]
            depths[player + 1] = depth + membership[index, player]
            if membership[index, player]:
                for column in range(starts[player], starts[player + 1]):
                    _eliminate_column(matrices[depth + (column > starts[player])], matrices[depth + 1], column)
        r2[index] = 1 - matrices[depths[player_count], target, target]


@kernel
def _accumulate_marginal_contributions(
    gram: FloatArray,
    starts: IntArray,
    orders: IntArray,
    contributions: FloatArray,
    cholesky: FloatArray,
    index_work: IntArray,
) -> None:
    """Fill `contributions` by a row-wise Cholesky factorisation in each order, subtracting four rows at a time."""
    size, column_order, player_by_position = len(gram), index_work[0], index_work[1]
    for sample in range(len(orders)):
        column_count = as_int(0)
        for v in orders[sample]:
            for j in range(starts[v], starts[v + 1]):
                column_order[column_count], player_by_position[column_count], column_count = j, v, column_count + 1
        column_order[column_count] = size - 1
        for i in range(column_count):
            row, source, later_columns = cholesky[i, i:], gram[column_order[i]], column_order[i:]
            for k in range(len(row)):
                row[k] = source[later_columns[k]]
            for first in range(0, i - 3, 4):
                a, b, c, d = (
                    cholesky[first, i:],
                    cholesky[first + 1, i:],
                    cholesky[first + 2, i:],
                    cholesky[first + 3, i:],
                )
                subtract_four_rows(row, cholesky[first:, i], a, b, c, d)
            for earlier in range(i - i % 4, i):
                add_scaled_vector(row, -cholesky[earlier, i], cholesky[earlier, i:])
            scale = 1 / math.sqrt(row[0]) if row[0] > _ALIASING_TOLERANCE else 0.0
            for k in range(len(row)):
                row[k] *= scale
            contributions[sample, player_by_position[i]] += row[-1] ** 2
