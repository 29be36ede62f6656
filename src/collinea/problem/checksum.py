"""Verification that re-read rows match those that were summarised, since a file or a caller's array can change."""

from dataclasses import dataclass

import numpy as np

from collinea.core.arrays import FloatArray
from collinea.core.rows import Rows
from collinea.core.sufficient_statistics import MAX_CHUNK_ELEMENTS, SufficientStatistics
from collinea.errors import InputError
from collinea.parallel import split_into_chunks

_CHECKSUM_TOLERANCE = 1e-10
"""In standard deviations. Summing the same rows in another order changes the result by about 1e-14."""


class RowsLostError(InputError):
    """The source was changed or removed after it was summarised."""


@dataclass(frozen=True)
class Checksum:
    """Checks rows against their statistics: the weight sum, the means, and the Gram matrix times a random vector."""

    origin: FloatArray
    offset: FloatArray
    inverse_sd: FloatArray
    direction: FloatArray
    expected_sums: FloatArray

    @staticmethod
    def from_statistics(statistics: SufficientStatistics) -> Checksum:
        weight_sum = statistics.weight_sum[0]
        sd = np.sqrt(statistics.sum_of_squares[0] / weight_sum)
        inverse_sd = 1 / np.where(sd > 0, sd, np.abs(statistics.mean[0]) + (statistics.mean[0] == 0))
        direction = np.random.default_rng(0).standard_normal(len(sd)) * inverse_sd / np.sqrt(len(sd))
        gram_product = (statistics.factor[0] @ direction) @ statistics.factor[0]
        expected = np.concatenate([[weight_sum], 0 * sd, gram_product * inverse_sd])
        return Checksum(statistics.origin[0], statistics.offset[0], inverse_sd, direction, expected)

    def compute_sums(self, rows: Rows) -> FloatArray:
        """Return the sums of `rows` to compare with `expected_sums`. They are additive across batches."""
        sums = np.zeros((2, rows.width))
        with np.errstate(all="ignore"):
            for chunk in split_into_chunks(len(rows), MAX_CHUNK_ELEMENTS // 4 // rows.width):
                x, y, weight = rows.x[chunk] - self.origin[:-1], rows.y[chunk] - self.origin[-1], rows.weight[chunk]
                x -= self.offset[:-1]
                y -= self.offset[-1]
                weights = np.array([weight, weight * (x @ self.direction[:-1] + y * self.direction[-1])])
                sums += np.column_stack([weights @ x, weights @ y])
            return np.append(rows.weight.sum(), sums * self.inverse_sd)

    def is_match(self, sums: FloatArray) -> bool:
        return bool((np.abs(sums - self.expected_sums) <= _CHECKSUM_TOLERANCE * self.expected_sums[0]).all())
