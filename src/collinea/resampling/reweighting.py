"""Weights in place of the bootstrap's counts, where rows are few for the columns.

A bootstrap sample lacks over a third of the rows, and least squares then varies far more than it does between real
samples (El Karoui and Purdom, 2018). These weights have the same variance, which is what a heavy penalty responds to,
and leave out only so many rows that least squares varies as it should.
"""

import math
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from collinea.core.arrays import FloatArray

HIGH_DIMENSION_RATIO = 0.1
"""The ratio of columns to rows below which the bootstrap overstates a standard deviation by under 6%."""
_HIGH_WEIGHT_FRACTION = 0.2
"""The fraction of the rows with nonzero weight that get the larger of the two weights."""


def compute_weights_at_quantiles(quantiles: FloatArray, dimension_ratio: float) -> FloatArray:
    """Return the weight at each of `quantiles` (samples × units, uniform on 0 to 1). Each sample's weights average 1.

    `dimension_ratio` is the number of columns over the number of rows.
    """
    zero_fraction = _solve_zero_weight_fraction(dimension_ratio)
    low_weight, high_weight = _compute_two_point_weights(zero_fraction)
    weights = np.where(
        quantiles < zero_fraction,
        0.0,
        np.where(quantiles < 1 - _HIGH_WEIGHT_FRACTION * (1 - zero_fraction), low_weight, high_weight),
    )
    return weights / weights.mean(axis=1, keepdims=True)


def _compute_two_point_weights(zero_fraction: float) -> tuple[float, float]:
    """Return the low and the high nonzero weight, for a distribution that has the mass `zero_fraction` at zero."""
    sd, odds = math.sqrt(1 - 2 * zero_fraction), math.sqrt(_HIGH_WEIGHT_FRACTION / (1 - _HIGH_WEIGHT_FRACTION))
    return 1 - sd * odds, 1 + sd / odds


@lru_cache(maxsize=256)
def _solve_zero_weight_fraction(dimension_ratio: float) -> float:
    """Return the fraction of zero weights at which least squares varies as it does between independent samples.

    With κ = `dimension_ratio`, and c such that 1/(1 + cW) has mean 1 − κ, its square must have mean (1 − κ)/(1 + κ).
    """

    def compute_moment(zero_fraction: float, c: float, power: int) -> float:
        low_weight, high_weight = ((1 + c * weight) ** -power for weight in _compute_two_point_weights(zero_fraction))
        return zero_fraction + (1 - zero_fraction) * (
            (1 - _HIGH_WEIGHT_FRACTION) * low_weight + _HIGH_WEIGHT_FRACTION * high_weight
        )

    def is_fraction_too_large(zero_fraction: float) -> bool:
        c = math.exp(
            _find_root_by_bisection(
                lambda log: compute_moment(zero_fraction, math.exp(log), 1) < 1 - dimension_ratio, -10, 20
            )
        )
        return compute_moment(zero_fraction, c, 2) > (1 - dimension_ratio) / (1 + dimension_ratio)

    return _find_root_by_bisection(is_fraction_too_large, 0, min(0.5, 1 - dimension_ratio))


def _find_root_by_bisection(is_above_root: Callable[[float], bool], low: float, high: float) -> float:
    """Return the point between `low` and `high` at which `is_above_root` becomes true."""
    for _ in range(24):
        middle = (low + high) / 2
        low, high = (low, middle) if is_above_root(middle) else (middle, high)
    return (low + high) / 2
