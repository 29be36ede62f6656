"""Search for the best subset of variables of each size, by applying the sweep operator to a Gram matrix.

Backward elimination from the full set finds variables that matter only jointly. Forward selection from the empty set
steps back whenever that improves a smaller subset (floating search; Pudil, Novovičová and Kittler, 1994), and swaps two
columns whenever that improves the subset of the same size.
"""

import math
from typing import NamedTuple

import numpy as np

from collinea.core.arrays import BoolArray, FloatArray, IntArray, convert_gram_to_correlations
from collinea.core.compiled import as_int, kernel
from collinea.core.triangular import add_scaled_vector

_ALIASING_TOLERANCE = 1e-7
"""A column is aliased if its residual variance given the subset is below this. Repeated sweeps lose smaller values."""
_ROUND_TRIP_TOLERANCE = 1e-6
"""Allowed error in the empty subset's RSS. Sweeping many nearly dependent columns in and out can lose all precision."""
_MIN_RELATIVE_RSS = 1e-10
_SCORE_TOLERANCE = 1e-6
"""Subsets with the same span have equal scores. This margin keeps the first one found, regardless of rounding."""
_MAX_STEPS_PER_VARIABLE = 20
"""Iteration limit per variable. Every backward step improves a subset, so only rounding error could reach it."""


class BestSubsets(NamedTuple):
    """The best subset of each size, indexed by size from 0. A size that was not reached has an infinite score."""

    is_selected: BoolArray
    """Sizes × variables."""
    scores: FloatArray
    relative_rss: FloatArray
    """Residual sums of squares, as fractions of the total sum of squares."""


def find_best_subsets(
    gram: FloatArray,
    starts: IntArray,
    entry_penalties: FloatArray,
    sample_size: float,
    noise_sd: float | None,
    max_size: int,
) -> BestSubsets:
    """Return the best subsets found with up to `max_size` variables.

    `gram` is the Gram matrix of `[X y]`. Variable `v` starts at column `starts[v]`, and the columns before `starts[0]`
    are in every subset. A subset's score is its deviance plus, for each variable, the entry of `entry_penalties` for
    its column count. `noise_sd` is None if the noise variance must be estimated.
    """
    total_deviance = gram[-1, -1] / noise_sd**2 if noise_sd else 0.0
    subsets = BestSubsets(np.zeros((max_size + 1, len(starts) - 1), bool), *np.full((2, max_size + 1), np.inf))
    block_size = int(np.diff(starts).max(initial=0)) + 1
    for is_backward in (True, False) if 2 * len(gram) <= sample_size else (False,):
        workspace = np.zeros(len(gram), bool), np.zeros(len(starts) - 1, np.int64), np.empty((block_size, block_size))
        _search_subsets(
            convert_gram_to_correlations(gram),
            starts,
            entry_penalties,
            sample_size,
            total_deviance,
            is_backward,
            *subsets,
            *workspace,
        )
        if (
            is_backward
            and not abs(subsets.relative_rss[0] - _compute_relative_rss(gram, starts[0])) < _ROUND_TRIP_TOLERANCE
        ):
            subsets.scores[:] = subsets.relative_rss[:] = np.inf
    return subsets


def _compute_relative_rss(gram: FloatArray, column_count: int) -> float:
    """Return the fraction of the target's sum of squares that the first `column_count` columns leave unexplained."""
    correlations = convert_gram_to_correlations(gram[np.ix_(*[np.append(np.arange(column_count), -1)] * 2)])
    return float(
        correlations[-1, -1]
        - correlations[-1, :-1] @ np.linalg.lstsq(correlations[:-1, :-1], correlations[-1, :-1], rcond=1e-9)[0]
    )


@kernel
def _sweep_column(matrix: FloatArray, j: int, sign: float) -> None:
    """Regress column `j` out of the other columns in place or, with `sign` −1, reverse that sweep."""
    inverse_pivot = 1 / matrix[j, j]
    for i in range(len(matrix)):
        if i != j:
            multiplier = matrix[i, j] * inverse_pivot
            add_scaled_vector(matrix[i], -multiplier, matrix[j])
            matrix[i, j] = sign * multiplier
    for i in range(len(matrix)):
        matrix[j, i] = matrix[i, j]
    matrix[j, j] = -inverse_pivot


@kernel
def _sweep_variable(matrix: FloatArray, start: int, stop: int, is_swept: BoolArray, is_entering: bool) -> int:
    """Sweep the columns from `start` up to `stop` in or out, and return the change in the number of swept columns."""
    count_change = as_int(0)
    for j in range(start, stop):
        if is_swept[j] != is_entering and (matrix[j, j] > _ALIASING_TOLERANCE or not is_entering):
            _sweep_column(matrix, j, 1.0 if is_entering else -1.0)
            is_swept[j], count_change = is_entering, count_change + (1 if is_entering else -1)
    return count_change


@kernel
def _evaluate_variable_sweep(
    matrix: FloatArray, start: int, stop: int, is_swept: BoolArray, is_entering: bool, work: FloatArray
) -> tuple[float, int]:
    """Return the change in RSS that `_sweep_variable` would cause, and the number of columns that it would sweep."""
    column_count, moved_count = stop - start, as_int(0)
    for i in range(column_count):
        for j in range(i, column_count):
            work[i, j] = matrix[start + i, start + j]
        work[i, column_count] = matrix[start + i, -1]
    rss_change = 0.0
    for i in range(column_count):
        if is_swept[start + i] != is_entering and (work[i, i] > _ALIASING_TOLERANCE if is_entering else work[i, i] < 0):
            rss_change, moved_count = rss_change - work[i, column_count] ** 2 / work[i, i], moved_count + 1
            for j in range(i + 1, column_count):
                add_scaled_vector(
                    work[j, j : column_count + 1], -work[i, j] / work[i, i], work[i, j : column_count + 1]
                )
    return rss_change, moved_count


@kernel
def _find_best_swap(matrix: FloatArray, starts: IntArray, swept_counts: IntArray) -> tuple[int, int]:
    """Return the single-column variables (outgoing, incoming) whose swap most reduces the RSS, or (−1, −1) if none."""
    outgoing, incoming, best_rss = -1, -1, matrix[-1, -1] * (1 - 1e-6) - _MIN_RELATIVE_RSS
    for v in range(len(swept_counts)):
        j = starts[v]
        for other in range(len(swept_counts) if swept_counts[v] and starts[v + 1] == j + 1 else 0):
            i = starts[other]
            multiplier = matrix[j, i] / matrix[j, j]
            if (
                swept_counts[other] == 0
                and starts[other + 1] == i + 1
                and matrix[i, i] - multiplier * matrix[j, i] > _ALIASING_TOLERANCE
            ):
                gain = (matrix[-1, i] - multiplier * matrix[j, -1]) ** 2 / (matrix[i, i] - multiplier * matrix[j, i])
                new_rss = matrix[-1, -1] - matrix[j, -1] ** 2 / matrix[j, j] - gain
                if new_rss < best_rss:
                    outgoing, incoming, best_rss = v, other, new_rss * (1 - 1e-9)
    return outgoing, incoming


@kernel
def _score_subset(
    relative_rss: float, penalty: float, column_count: int, sample_size: float, total_deviance: float
) -> float:
    """Return the deviance plus `penalty`, which grows as the residual degrees of freedom fall, like a t quantile.

    `total_deviance` is 0 if the noise variance is unknown, and the deviance is then the profile deviance.
    """
    deviance = (
        total_deviance * relative_rss
        if total_deviance
        else sample_size * math.log(max(relative_rss, _MIN_RELATIVE_RSS))
    )
    return deviance + penalty * sample_size / max(sample_size - 1 - column_count, 1e-3)


@kernel
def _search_subsets(
    matrix: FloatArray, starts: IntArray, entry_penalties: FloatArray, sample_size: float, total_deviance: float,
    is_backward: bool, is_selected: BoolArray, scores: FloatArray, relative_rss: FloatArray, is_swept: BoolArray,
    swept_counts: IntArray, work: FloatArray,
) -> None:  # fmt: skip
    """Run one backward or forward search, updating `is_selected`, `scores` and `relative_rss` where it improves them.

    `swept_counts` holds the number of each variable's columns that are in the current subset.
    """
    forced_count = _sweep_variable(matrix, as_int(0), starts[0], is_swept, sample_size > 0)
    for v in range(len(swept_counts) if is_backward else 0):
        swept_counts[v] = _sweep_variable(matrix, starts[v], starts[v + 1], is_swept, is_backward)
    for _ in range(_MAX_STEPS_PER_VARIABLE * (len(swept_counts) + 1)):
        subset_size, column_count, penalty = 0, forced_count, 0.0
        for v in range(len(swept_counts)):
            subset_size, column_count, penalty = (
                subset_size + (swept_counts[v] > 0),
                column_count + swept_counts[v],
                penalty + entry_penalties[swept_counts[v]],
            )
        score = _score_subset(matrix[-1, -1], penalty, column_count, sample_size, total_deviance)
        if subset_size < len(scores) and score < scores[subset_size] - _SCORE_TOLERANCE:
            scores[subset_size], relative_rss[subset_size] = score, matrix[-1, -1]
            for v in range(len(swept_counts)):
                is_selected[subset_size, v] = swept_counts[v] > 0

        outgoing, incoming = (-1, -1) if is_backward else _find_best_swap(matrix, starts, swept_counts)
        if outgoing >= 0:
            swept_counts[outgoing] += _sweep_variable(
                matrix, starts[outgoing], starts[outgoing + 1], is_swept, is_backward
            )
            swept_counts[incoming] += _sweep_variable(
                matrix, starts[incoming], starts[incoming + 1], is_swept, not is_backward
            )
            continue

        best_removal_score, best_addition_score = np.inf, np.inf
        for v in range(len(swept_counts)):
            is_entering = swept_counts[v] == 0
            rss_change, moved_count = _evaluate_variable_sweep(
                matrix, starts[v], starts[v + 1], is_swept, is_entering, work
            )
            sign = 1 if is_entering else -1
            new_score = _score_subset(
                matrix[-1, -1] + rss_change,
                penalty + sign * entry_penalties[moved_count],
                column_count + sign * moved_count,
                sample_size,
                total_deviance,
            )
            if (
                is_entering
                and moved_count
                and new_score < best_addition_score - _SCORE_TOLERANCE
                and 2 * (column_count + moved_count - forced_count) <= sample_size - forced_count
            ):
                incoming, best_addition_score = v, new_score
            elif not is_entering and new_score < best_removal_score - _SCORE_TOLERANCE:
                outgoing, best_removal_score = v, new_score
        is_entering = not (
            outgoing >= 0 and (is_backward or best_removal_score < scores[subset_size - 1] - _SCORE_TOLERANCE)
        )
        if is_entering and (is_backward or incoming < 0 or subset_size + 1 >= len(scores)):
            return
        v = incoming if is_entering else outgoing
        swept_counts[v] += _sweep_variable(matrix, starts[v], starts[v + 1], is_swept, is_entering)
        for other in range(len(swept_counts)):
            if not is_entering and swept_counts[other]:
                # Sweep in any columns that were aliased with the removed variable.
                swept_counts[other] += _sweep_variable(
                    matrix, starts[other], starts[other + 1], is_swept, not is_entering
                )
            elif is_entering and other != v and 0 < swept_counts[other] <= starts[v + 1] - starts[v] - swept_counts[v]:
                # `other` may be nested in the added variable, as regions are in a factor of towns.
                _sweep_variable(matrix, starts[other], starts[other + 1], is_swept, not is_entering)
                swept_counts[v] += _sweep_variable(matrix, starts[v], starts[v + 1], is_swept, is_entering)
                swept_counts[other] = _sweep_variable(matrix, starts[other], starts[other + 1], is_swept, is_entering)
