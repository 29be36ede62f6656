"""Integer labels: hashing, renumbering, nesting checks and connected components."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from collinea.core.arrays import IntArray


def hash_keys(keys: ArrayLike, *seeds: int) -> NDArray[np.uint64]:
    """Hash `keys` to uniform 64-bit values by SplitMix64, so that a row's fold does not depend on its batch."""
    mixed = np.atleast_1d(keys).astype(np.uint64)
    mixed *= np.uint64(0x9E3779B97F4A7C15)
    mixed += np.random.SeedSequence(seeds).generate_state(1, np.uint64)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(multiplier)
    return mixed ^ (mixed >> np.uint64(31))


def hash_to_buckets(keys: ArrayLike, bucket_count: int, seed: int) -> NDArray[np.int64]:
    """Map each key to a pseudorandom bucket index in `range(bucket_count)`."""
    return ((hash_keys(keys, seed) >> np.uint64(32)) * np.uint64(bucket_count) >> np.uint64(32)).view(np.int64)


def factorize_keys(keys: IntArray) -> tuple[IntArray, IntArray]:
    """Return the sorted distinct keys, and each key's index among them. A narrow range of keys needs no sort."""
    if not len(keys) or int(keys.max()) - (min_key := int(keys.min())) > 4 * len(keys):
        return np.unique(keys, return_inverse=True)
    is_present = np.bincount(shifted_keys := keys - min_key) > 0
    return np.flatnonzero(is_present) + min_key, shifted_keys if is_present.all() else (np.cumsum(is_present) - 1)[
        shifted_keys
    ]


def find_representative_indices(labels: IntArray, label_count: int) -> IntArray:
    """Return, for each label in `range(label_count)`, an index at which it occurs in `labels`."""
    indices = np.zeros(label_count, dtype=np.int64)
    indices[labels] = np.arange(len(labels))
    return indices


def count_nesting_violations(labels: IntArray, label_count: int, other_labels: IntArray) -> IntArray:
    """Count, for each label, the rows whose `other_labels` value differs from that of a representative row.

    A count of 0 means that the label is nested in `other_labels`.
    """
    return np.bincount(
        labels[other_labels[find_representative_indices(labels, label_count)][labels] != other_labels],
        minlength=label_count,
    )


def are_crossed(first: IntArray, first_count: int, second: IntArray, second_count: int) -> bool:
    """Return whether neither array of labels is nested in the other."""
    return bool(
        count_nesting_violations(first, first_count, second).any()
        and count_nesting_violations(second, second_count, first).any()
    )


def label_connected_components(node_count: int, first: IntArray, second: IntArray) -> IntArray:
    """Return the smallest node index in each node's component, for the edges from `first[i]` to `second[i]`."""
    from scipy.sparse import coo_array, csgraph

    labels = csgraph.connected_components(
        coo_array((np.ones(len(first)), (first, second)), (node_count, node_count)), False
    )[1]
    return np.unique(labels, return_index=True)[1][labels]


def group_indices_by_label(labels: IntArray) -> list[IntArray]:
    """Return one array of indices for each distinct label, in ascending order of label."""
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
