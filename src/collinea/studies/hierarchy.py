"""The orders in which variables may enter a model: a product or a power only after its lower-order terms.

The admissible orders are the linear extensions of that partial order, and all are equally likely. An admissible
subset is a prefix of some admissible order.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from collinea.core.arrays import BoolArray, FloatArray, IntArray
from collinea.core.labels import hash_keys
from collinea.formulas.expressions import Degrees
from collinea.solvers.entry_times import Adjacency, resample_times

_MAX_MASK_BITS = 62
_PILOT_CHAIN_COUNT, _COUPLING_TOLERANCE = 16, 1e-4
"""The burn-in ends when that many pairs of Gibbs chains, started at 0 and at 1, agree to this tolerance."""


@dataclass(frozen=True, eq=False)
class AdmissibleSubsets:
    membership: BoolArray
    """Subsets × variables, in lexicographic order: the empty set is first and the full set last."""
    weights: FloatArray
    """Variables × subsets. Its product with the subsets' R² values is the Shapley shares."""

    def find_index(self, is_included: BoolArray) -> int:
        return int((self.membership == is_included).all(axis=1).argmax())


@dataclass(frozen=True, eq=False)
class Hierarchy:
    precedes: BoolArray
    """`precedes[u, v]` is true where variable u must enter before variable v. It is transitive."""

    @staticmethod
    def from_degrees(variables: Sequence[Sequence[Degrees]]) -> Hierarchy:
        """`variables` has the degrees of each column of each variable."""
        min_totals = [min(degrees.total for degrees in columns) for columns in variables]
        columns_by_indeterminate = defaultdict(list)
        for index, columns in enumerate(variables):
            for degrees in columns:
                columns_by_indeterminate[min(degrees.by_indeterminate)].append((index, degrees))
        precedes = np.zeros((len(variables), len(variables)), dtype=bool)
        for later in np.argsort(min_totals, kind="stable").tolist():
            for product in variables[later]:
                candidates = itertools.chain(*(columns_by_indeterminate[name] for name in product.by_indeterminate))
                for earlier, degrees in candidates:
                    # Comparing `min_totals` rules out a cycle between variables of several columns.
                    if min_totals[earlier] < min_totals[later] and degrees.is_marginal_to(product):
                        precedes[:, later] |= precedes[:, earlier]
                        precedes[earlier, later] = True
        return Hierarchy(precedes)

    def __len__(self) -> int:
        return len(self.precedes)

    @cached_property
    def has_predecessor(self) -> BoolArray:
        return np.asarray(self.precedes.any(axis=0))

    @cached_property
    def is_constrained(self) -> BoolArray:
        return np.asarray(self.has_predecessor | self.precedes.any(axis=1))

    @cached_property
    def equivalence_class(self) -> IntArray:
        """A label that variables share if they have the same predecessors and successors, and so can be swapped."""
        relations = np.packbits(np.hstack([self.precedes, self.precedes.T]), axis=1)
        return np.unique(relations, axis=0, return_inverse=True)[1]

    def find_baseline(self, variables: Sequence[int]) -> BoolArray:
        """Mark every variable that can enter before all of `variables`."""
        is_baseline = ~self.precedes[list(variables)].any(axis=0)
        is_baseline[list(variables)] = False
        return np.asarray(is_baseline)

    def enumerate_subsets(self, max_count: int) -> AdmissibleSubsets | None:
        """Return the admissible subsets and their Shapley weights, or None if there are more than `max_count`."""
        if len(self) > _MAX_MASK_BITS or 2 ** int(np.sum(~self.has_predecessor)) > max_count:
            return None
        bits = 1 << np.arange(len(self), dtype=np.int64)[::-1]
        required = bits @ self.precedes
        masks_by_size, prefix_counts, transitions = [np.zeros(1, dtype=np.int64)], [np.ones(1)], []
        for _ in range(len(self)):
            masks = masks_by_size[-1]
            source, variable = np.nonzero(masks[:, None] & (bits | required) == required)
            larger_masks, destination = np.unique(masks[source] | bits[variable], return_inverse=True)
            masks_by_size.append(larger_masks)
            if sum(map(len, masks_by_size)) > max_count:
                return None
            prefix_counts.append(np.bincount(destination, prefix_counts[-1][source]))
            transitions.append((source, variable, destination))

        # The orders that add a variable to a subset number the subset's orders times those of the remaining variables.
        sorted_masks = np.sort(np.concatenate(masks_by_size))
        weights, suffix_counts = np.zeros((len(self), len(sorted_masks))), np.ones(1)
        for size, (source, variable, destination) in reversed(list(enumerate(transitions))):
            probability = prefix_counts[size][source] * suffix_counts[destination] / prefix_counts[-1][0]
            weights[variable, np.searchsorted(sorted_masks, masks_by_size[size + 1])[destination]] = probability
            weights[variable, np.searchsorted(sorted_masks, masks_by_size[size])[source]] = -probability
            suffix_counts = np.bincount(source, suffix_counts[destination])
        return AdmissibleSubsets(sorted_masks[:, None] & bits != 0, weights)

    def sample_orders(self, draw_indices: IntArray, seed: int) -> IntArray:
        """Return 2 × draws × variables: an admissible order for each draw, and its antithetic order.

        Uniform entry times in [0, 1] that respect the hierarchy give uniform orders. A Gibbs sampler draws them.
        Without constraints, the antithetic order is the reverse.
        """
        states = self._seed_states(draw_indices, seed)
        states = np.hstack([states, -states])
        times = np.zeros(states.shape)
        resample_times(times, states, *self._adjacencies, self._burn_in_sweep_count + 1)
        return np.argsort(times.T).reshape(2, len(draw_indices), len(self))

    @property
    def sampling_work(self) -> float:
        """The approximate cost of sampling one order, in multiply-adds."""
        edge_count = sum(len(adjacency.indices) for adjacency in self._adjacencies)
        return self._burn_in_sweep_count * (edge_count + 4.0 * len(self))

    def _seed_states(self, draw_indices: IntArray, seed: int) -> NDArray[np.uint64]:
        """Return variables × draws odd generator states, which depend only on the draw's index and `seed`."""
        return hash_keys(np.arange(len(self), dtype=np.uint64)[:, None] + hash_keys(draw_indices, seed), 0) | np.uint64(
            1
        )

    @cached_property
    def _adjacencies(self) -> tuple[Adjacency, Adjacency]:
        """The immediate predecessors and the immediate successors. The other constraints follow from them."""
        is_immediate = self.precedes.copy()
        for middle in np.flatnonzero(self.has_predecessor):
            is_immediate[np.ix_(self.precedes[:, middle], self.precedes[middle])] = False
        return Adjacency.from_matrix(is_immediate.T), Adjacency.from_matrix(is_immediate)

    @cached_property
    def _burn_in_sweep_count(self) -> int:
        """A sweep is monotone in the times, so once chains from both extremes meet, the start has no influence."""
        states = np.tile(self._seed_states(np.arange(_PILOT_CHAIN_COUNT), 0), 2)
        times, sweep_count = np.zeros(states.shape), 0
        from_zero, from_one = np.hsplit(times, 2)
        from_one[:] = 1.0
        while (from_one - from_zero)[self.is_constrained].max(initial=0) > _COUPLING_TOLERANCE:
            resample_times(times, states, *self._adjacencies, 1)
            sweep_count += 1
        return sweep_count
