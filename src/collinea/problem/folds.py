"""Cross-validation splits into training and test rows."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from collinea.core.arrays import BoolArray, IntArray


@dataclass(frozen=True)
class Folds:
    """An assignment of sampling units to fold blocks, and the training and test blocks of each split.

    The training and test blocks of a split need not be complements.
    """

    block_indices: IntArray
    """The block of each sampling unit, with shape (samples, sampling units)."""
    train_mask: BoolArray
    """Shape (splits, blocks), as is `test_mask`."""
    test_mask: BoolArray

    @staticmethod
    def from_test_blocks(block_indices: IntArray, block_count: int) -> Folds:
        """Return folds in which each split tests one block and trains on all others."""
        test_mask = np.eye(block_count, dtype=bool)
        return Folds(block_indices, ~test_mask, test_mask)

    def __len__(self) -> int:
        return len(self.train_mask)

    def iter_test_indices(self, sample: int, unit_indices: IntArray) -> Iterator[tuple[int, IntArray]]:
        """Yield each split that tests any of `unit_indices`, with the indices into `unit_indices` that it tests."""
        block_indices = self.block_indices[sample, unit_indices]
        return (
            (split, rows)
            for split, is_test_block in enumerate(self.test_mask)
            if len(rows := np.flatnonzero(is_test_block[block_indices]))
        )

    def get_unit_masks(self, samples: IntArray, splits: IntArray) -> tuple[BoolArray, BoolArray]:
        """Return the training and test masks, each (pairs, sampling units), of the pairs `(samples[i], splits[i])`."""
        block_indices = self.block_indices[samples]
        return np.take_along_axis(self.train_mask[splits], block_indices, 1), np.take_along_axis(
            self.test_mask[splits], block_indices, 1
        )
