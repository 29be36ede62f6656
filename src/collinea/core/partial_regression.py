"""Partialling out columns, which leaves them unpenalised or treats them as free of measurement error."""

from dataclasses import dataclass

import numpy as np

from collinea.core.arrays import BoolArray, FloatArray, IntArray, compute_thin_svd, invert_nonzero
from collinea.core.moment_batch import MomentBatch
from collinea.core.spectrum import compute_rank_tolerance


@dataclass(frozen=True)
class PartialRegression:
    residual_factor: FloatArray
    """The factor of `[X y]` minus its regression on the selected columns."""
    slopes: FloatArray
    """The regression coefficients in original units, with shape (training sets, selected columns, all columns)."""
    rank: IntArray
    """The rank of the selected columns."""


def compute_orthonormal_basis(moment_batch: MomentBatch, column_mask: BoolArray) -> tuple[FloatArray, FloatArray]:
    """Return an orthonormal basis of the masked columns of the factor of `[X y]`, and its coefficients on them.

    The shapes are (training sets, rows, vectors) and (training sets, vectors, selected columns). Vectors beyond a
    training set's rank are zero.
    """
    inverse_scale = np.column_stack(
        [moment_batch.to_standardised().inverse_scale, invert_nonzero(moment_batch.sd[:, -1])]
    )[:, column_mask]
    rms = np.column_stack([moment_batch.column_rms, np.hypot(moment_batch.mean[:, -1], moment_batch.sd[:, -1])])[
        :, column_mask
    ]
    scaling = inverse_scale * invert_nonzero(np.sqrt(moment_batch.weight_sum))[:, None]
    left_vectors, singular_values, basis = compute_thin_svd(
        moment_batch.moments.factor[..., column_mask] * scaling[:, None]
    )
    uncentred_norms = np.linalg.norm(basis * (rms * inverse_scale)[:, None], axis=2)
    singular_values = singular_values * (
        singular_values > compute_rank_tolerance(uncentred_norms, singular_values[:, :1], int(column_mask.sum()))
    )
    return left_vectors * (singular_values > 0)[:, None], basis * invert_nonzero(singular_values)[:, :, None] * scaling[
        :, None
    ]


def compute_partial_regression(moment_batch: MomentBatch, column_mask: BoolArray) -> PartialRegression:
    """Regress all columns of `[X y]` on those in `column_mask`."""
    (left_vectors, coefficients), factor = (
        compute_orthonormal_basis(moment_batch, column_mask),
        moment_batch.moments.factor,
    )
    coordinates = left_vectors.mT @ factor
    return PartialRegression(
        factor - left_vectors @ coordinates,
        coefficients.mT @ coordinates,
        np.count_nonzero(coefficients.any(axis=2), axis=1),
    )
