"""The small-sample corrections that several estimators share."""

import numpy as np

from collinea.core.arrays import FloatArray, invert_nonzero
from collinea.inference.covariance import Covariance
from collinea.inference.covariance_types import CovarianceInput
from collinea.inference.sandwich import SandwichMeat


def compute_adjusted_root(inputs: CovarianceInput, meat: FloatArray, unit_count: int, residual_df: float) -> FloatArray:
    """Return the covariance root of `meat` times G/(G − 1)·(n − 1)/(n − k), the factor of R's `sandwich`.

    G is `unit_count`, the number of groups or periods, and n − k is `residual_df`.
    """
    sample_size = inputs.informative_sample_size
    return inputs.compute_covariance_root(
        meat * unit_count / max(unit_count - 1, 1) * (sample_size - 1) / max(residual_df, 1)
    )


def build_low_df_cautions(degrees_of_freedom: float, min_df: float, unit_noun: str) -> tuple[str, ...]:
    """Return a caution that there are few `unit_noun` if `degrees_of_freedom` is below `min_df`; otherwise none."""
    caution = f"There are few {unit_noun}, so standard errors that allow for them are unreliable, and often too small."
    return (caution,) if degrees_of_freedom < min_df else ()


def build_satterthwaite_covariance(inputs: CovarianceInput, meat: SandwichMeat, robust_to: str) -> Covariance:
    """Return the robust covariance for independent units, with Satterthwaite degrees of freedom for each contrast.

    The degrees of freedom are clipped to [1, `residual_df`]. `robust_to` is "rows" or "groups".
    """
    pooled_variance = meat.compute_pooled_variance(inputs.whitened_fit.contrasts)
    inverse_df = (meat.satterthwaite_denominator + pooled_variance**2 / inputs.residual_df) * invert_nonzero(
        (meat.expected_variance + pooled_variance) ** 2
    )
    corrections = np.array([np.maximum(np.minimum(inverse_df, 1), 1 / inputs.residual_df), np.ones(len(inverse_df))])
    root = inputs.compute_covariance_root(inputs.adjust_meat(meat.matrix, meat.singleton_projection))
    return Covariance("robust", root, inputs.residual_df, robust_to, corrections)
