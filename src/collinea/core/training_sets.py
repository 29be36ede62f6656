"""The sampling units (rows, or buckets of rows) in each training set, and their multiplicities."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from collinea.core.arrays import FloatArray, IntArray
from collinea.core.compiled import kernel


@dataclass(frozen=True)
class TrainingSets:
    """A sparse matrix of counts, training sets × sampling units, in CSR form.

    Training set `i` holds `unit_indices[start_offsets[i]:start_offsets[i + 1]]`, in ascending order. `unit_counts`
    gives the multiplicity of each.
    """

    start_offsets: IntArray
    unit_indices: IntArray
    unit_counts: FloatArray

    @classmethod
    def from_all_units(cls, unit_count: int) -> Self:
        return cls(np.array([0, unit_count]), np.arange(unit_count), np.ones(unit_count))

    @classmethod
    def from_counts(cls, counts: FloatArray) -> Self:
        """Build one training set from each row of `counts` (training sets × units)."""
        return cls.from_blocks(counts, np.zeros(counts.shape, dtype=np.int64), 1)

    @classmethod
    def from_blocks(cls, counts: FloatArray, block_indices: IntArray, block_count: int) -> Self:
        """Build `block_count` sets from each row of `counts`, with each unit in the block given by `block_indices`."""
        counts = np.ascontiguousarray(counts, dtype=np.float64)
        nonzero_count = np.count_nonzero(counts)
        start_offsets, unit_indices, unit_counts = (
            np.zeros(len(counts) * block_count + 2, np.int64),
            np.empty(nonzero_count, np.int64),
            np.empty(nonzero_count),
        )
        _sort_into_blocks(
            counts,
            np.require(block_indices, np.int64, ["C", "W"]),
            block_count,
            start_offsets,
            unit_indices,
            unit_counts,
        )
        return cls(start_offsets[:-1], unit_indices, unit_counts)

    def __len__(self) -> int:
        return len(self.start_offsets) - 1

    @property
    def sizes(self) -> IntArray:
        return self.start_offsets[1:] - self.start_offsets[:-1]

    def to_padded_arrays(
        self, set_indices: IntArray, start: int = 0, max_units: int | None = None
    ) -> tuple[IntArray, FloatArray]:
        """Return rectangular arrays of the unit indices and counts of the training sets `set_indices`.

        They hold at most `max_units` units of each set, from position `start` on. Padding has a count of zero.
        """
        sizes = self.sizes[set_indices, None]
        stop = int(sizes.max()) if max_units is None else min(int(sizes.max()), start + max_units)
        positions = np.arange(start, stop)
        flat_indices = np.minimum(self.start_offsets[set_indices, None] + positions, len(self.unit_indices) - 1)
        return self.unit_indices[flat_indices], np.where(positions < sizes, self.unit_counts[flat_indices], 0.0)

    def restrict_to_units(self, units: slice) -> TrainingSets:
        """Return the training sets restricted to the slice `units`, renumbered from its start."""
        runs = [
            slice(*(start + np.searchsorted(self.unit_indices[start:stop], (units.start, units.stop))))
            for start, stop in zip(self.start_offsets[:-1], self.start_offsets[1:])
        ]
        return TrainingSets(
            np.cumsum([0, *(run.stop - run.start for run in runs)]),
            np.concatenate([self.unit_indices[run] for run in runs]) - units.start,
            np.concatenate([self.unit_counts[run] for run in runs]),
        )


@kernel
def _sort_into_blocks(
    counts: FloatArray,
    block_indices: IntArray,
    block_count: int,
    start_offsets: IntArray,
    unit_indices: IntArray,
    unit_counts: FloatArray,
) -> None:
    """Fill the CSR arrays by counting sort. `start_offsets` must be zeroed, and has one extra trailing element."""
    sample_count, unit_count = counts.shape
    for sample in range(sample_count):
        for unit in range(unit_count):
            start_offsets[sample * block_count + block_indices[sample, unit] + 2] += counts[sample, unit] != 0
    for set_index in range(2, len(start_offsets)):
        start_offsets[set_index] += start_offsets[set_index - 1]
    for sample in range(sample_count):
        for unit in range(unit_count):
            if counts[sample, unit] != 0:
                set_index = sample * block_count + block_indices[sample, unit] + 1
                unit_indices[start_offsets[set_index]], unit_counts[start_offsets[set_index]] = (
                    unit,
                    counts[sample, unit],
                )
                start_offsets[set_index] += 1
