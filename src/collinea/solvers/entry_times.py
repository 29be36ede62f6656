"""A Gibbs sampler for times in [0, 1] that are uniform subject to a partial order."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from collinea.core.arrays import BoolArray, FloatArray, IntArray
from collinea.core.compiled import strict_kernel

_MULTIPLIER = np.uint64(6364136223846793005)
"""Multiplier of a congruential generator modulo 2^64. States are odd; negating one yields 1 − u for each u."""


class Adjacency(NamedTuple):
    """Variable `v` has the neighbours `indices[offsets[v] : offsets[v + 1]]`."""

    indices: IntArray
    offsets: IntArray

    @staticmethod
    def from_matrix(is_adjacent: BoolArray) -> Adjacency:
        indices = np.ascontiguousarray(np.nonzero(is_adjacent)[1])
        return Adjacency(indices, np.cumsum([0, *is_adjacent.sum(axis=1)]))


def resample_times(
    times: FloatArray, states: NDArray[np.uint64], predecessors: Adjacency, successors: Adjacency, sweep_count: int
) -> None:
    """Advance `times` and the generator `states`, both variables × chains, in place by `sweep_count` sweeps."""
    _run_sweeps(times, states, *predecessors, *successors, sweep_count, np.empty((2, times.shape[1])))


@strict_kernel
def _run_sweeps(
    times: FloatArray, states: NDArray[np.uint64], predecessors: IntArray, predecessor_offsets: IntArray,
    successors: IntArray, successor_offsets: IntArray, sweep_count: int, bounds: FloatArray,
) -> None:  # fmt: skip
    """Draw each time uniformly between those of its latest predecessor and its earliest successor."""
    lower, upper = bounds[0], bounds[1]
    for _ in range(sweep_count):
        for variable in range(len(times)):
            for chain in range(len(lower)):
                lower[chain], upper[chain] = 0.0, 1.0
            for edge in range(predecessor_offsets[variable], predecessor_offsets[variable + 1]):
                neighbour_times = times[predecessors[edge]]
                for chain in range(len(lower)):
                    lower[chain] = max(lower[chain], neighbour_times[chain])
            for edge in range(successor_offsets[variable], successor_offsets[variable + 1]):
                neighbour_times = times[successors[edge]]
                for chain in range(len(upper)):
                    upper[chain] = min(upper[chain], neighbour_times[chain])
            for chain in range(len(lower)):
                state = states[variable, chain]
                times[variable, chain] = lower[chain] + (upper[chain] - lower[chain]) * (state * 2.0**-64)
                states[variable, chain] = state * _MULTIPLIER
