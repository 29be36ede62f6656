"""Rounding and optimality checks for bounded coefficients.

The first axis of `bounds` is indexed by `LOWER`, `UPPER` and `IS_PENALISED`.
"""

import numpy as np

from collinea.core.arrays import EPSILON, FloatArray
from collinea.solvers.active_set import IS_PENALISED, LOWER, UPPER


def round_to_bounds(coefficients: FloatArray, bounds: FloatArray) -> FloatArray:
    """Return `coefficients` with those within rounding error of a bound, as after rescaling, set exactly to it."""
    for bound in (bounds[LOWER], bounds[UPPER]):
        coefficients = np.where(np.abs(coefficients - bound) <= 8 * EPSILON * np.abs(coefficients), bound, coefficients)
    return coefficients


def compute_kkt_violations(
    gradients: FloatArray, coefficients: FloatArray, thresholds: FloatArray | float, bounds: FloatArray | None
) -> FloatArray:
    """Return the amount by which each gradient exceeds its L1 threshold in a feasible direction.

    `gradients` are those of the negated loss. A positive result is a violation of the KKT conditions.
    """
    thresholds = thresholds if bounds is None else thresholds * bounds[IS_PENALISED]
    upward_violation = gradients - np.where(coefficients < 0, -thresholds, thresholds)
    downward_violation = np.where(coefficients > 0, thresholds, -thresholds) - gradients
    if bounds is not None:
        upward_violation = np.where(coefficients < bounds[UPPER], upward_violation, -np.inf)
        downward_violation = np.where(coefficients > bounds[LOWER], downward_violation, -np.inf)
    return np.maximum(upward_violation, downward_violation)
