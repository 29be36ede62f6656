"""The singular value decomposition of standardised columns, and the criterion for numerical rank."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from collinea.core.arrays import EPSILON, FloatArray, IntArray, compute_thin_svd, invert_nonzero
from collinea.core.sufficient_statistics import MAX_CHUNK_ELEMENTS, SufficientStatistics
from collinea.core.triangular import MIN_SAFE_EIGENVALUE_RATIO
from collinea.parallel import map_in_parallel, split_into_chunks

ROUNDING_TOLERANCE = 32 * EPSILON
"""Relative error allowed in each stored value. It covers files written with 15 digits."""
_MIN_COSTLY_SVD_COLUMNS = 100


def compute_rank_tolerance(
    uncentred_norms: FloatArray, max_singular_value: FloatArray, column_count: int
) -> FloatArray:
    """Return the singular value at or below which a direction contains only rounding error.

    Values were rounded before centring, at the magnitude `uncentred_norms`, so a direction through a column near 1e6 is
    allowed more error than one through a column near 1, whatever their units. The decomposition adds its own error, in
    proportion to `max_singular_value`.
    """
    return ROUNDING_TOLERANCE * (uncentred_norms + max_singular_value * np.sqrt(column_count))


@dataclass(frozen=True)
class Spectrum:
    """Z = U·diag(singular_values)·Vᵀ for each training set, where Z is the scaled columns divided by √n.

    Singular values are in descending order, and are exactly zero where they do not exceed `rank_tolerance`.
    """

    singular_values: FloatArray
    projected_target: FloatArray
    """Uᵀy / √n."""
    rank_tolerance: FloatArray
    """The rounding level of each direction."""
    inverse_scale: FloatArray
    basis: FloatArray
    """Vᵀ, (training sets, directions, columns). For well-conditioned wide data it is Uᵀ: V is as large as the data."""
    predictor_factor: FloatArray | None = None
    """The factor's predictor columns. Set only when `basis` is Uᵀ."""
    sqrt_weight_sum: FloatArray | None = None

    @property
    def eigenvalues(self) -> FloatArray:
        return self.singular_values**2

    @property
    def rank(self) -> IntArray:
        return np.count_nonzero(self.singular_values, axis=1)

    @property
    def least_squares_coordinates(self) -> FloatArray:
        """The coordinates of the minimum-norm least-squares solution along each direction."""
        return self.projected_target * invert_nonzero(self.singular_values)

    def compute_coefficients(self, coordinates: FloatArray) -> FloatArray:
        """Convert `coordinates` (training sets, settings, directions) to coefficients in original units."""
        if self.predictor_factor is None or self.sqrt_weight_sum is None:
            return coordinates @ (self.basis * self.inverse_scale[:, None])
        row_coordinates = (
            coordinates * invert_nonzero(self.singular_values * self.sqrt_weight_sum)[:, None]
        ) @ self.basis
        if coordinates.shape[1] > self.predictor_factor.shape[1]:  # scale whichever is smaller
            return row_coordinates @ (self.predictor_factor * self.inverse_scale[:, None] ** 2)
        coefficients = row_coordinates @ self.predictor_factor
        coefficients *= self.inverse_scale[:, None] ** 2
        return coefficients

    def apply_filter_factors(self, factors: FloatArray) -> FloatArray:
        """Return the coefficients whose least-squares coordinates are multiplied by the filter `factors`."""
        return self.compute_coefficients(factors * self.least_squares_coordinates[:, None])

    def project_onto_row_space(self, standardised: FloatArray) -> FloatArray:
        """Return the coordinates of each training set's `standardised` vector in its row space."""
        if self.predictor_factor is None or self.sqrt_weight_sum is None:
            return (self.basis @ standardised[:, :, None])[:, :, 0] * (self.singular_values > 0)
        row_coordinates = self.predictor_factor @ (standardised * self.inverse_scale)[:, :, None]
        return (self.basis @ row_coordinates)[:, :, 0] * invert_nonzero(self.singular_values * self.sqrt_weight_sum)

    def compute_row_space_basis(self, whitened: bool) -> FloatArray:
        """Return a row-space basis in original units, by descending singular value and zero-padded to the top rank.

        If `whitened`, the fitted values of the vectors are orthonormal; otherwise the standardised vectors are.
        """
        order = np.argsort(self.singular_values == 0, axis=1, kind="stable")[:, : self.rank.max(), None]
        lengths = invert_nonzero(self.singular_values) if whitened else 1.0 * (self.singular_values > 0)
        if self.predictor_factor is None:
            return np.take_along_axis(self.basis * lengths[:, :, None], order, axis=1) * self.inverse_scale[:, None]
        return self.compute_coefficients((order == np.arange(lengths.shape[1])) * lengths[:, None])

    def compute_right_singular_vectors(self) -> FloatArray:
        """Return Vᵀ. For wide data, its rows beyond the rank are zero."""
        if self.predictor_factor is None:
            return self.basis
        identity = np.eye(self.singular_values.shape[1])[None]
        return self.compute_coefficients(identity) * invert_nonzero(self.inverse_scale)[:, None]


def compute_tall_spectrum(
    gram: FloatArray,
    target_covariance: FloatArray,
    moments: SufficientStatistics,
    inverse_scale: FloatArray,
    column_rms: FloatArray,
) -> Spectrum:
    """Compute the spectrum from `gram` where it is well conditioned, and otherwise by an SVD of the factor."""
    column_count = gram.shape[1]
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    basis = np.ascontiguousarray(eigenvectors.mT[:, ::-1])
    in_use = np.arange(column_count) < np.count_nonzero(inverse_scale, axis=1)[:, None]
    eigenvalues = eigenvalues[:, ::-1] * in_use
    is_ill_conditioned = (in_use & (eigenvalues <= MIN_SAFE_EIGENVALUE_RATIO * eigenvalues[:, :1])).any(axis=1)
    singular_values = np.sqrt(np.abs(eigenvalues))
    projected_target = (basis @ target_covariance[:, :, None])[:, :, 0] * invert_nonzero(singular_values)
    if is_ill_conditioned.any():
        set_indices = np.flatnonzero(is_ill_conditioned)
        factor = moments.factor if is_ill_conditioned.all() else moments.take_sets(set_indices).factor
        factor = factor * invert_nonzero(np.sqrt(moments.weight_sum[set_indices]))[:, None, None]
        factor = np.pad(factor, ((0, 0), (0, max(0, column_count - factor.shape[1])), (0, 0)))
        z, y = factor[..., :-1] * inverse_scale[set_indices, None], factor[..., -1]
        if column_count >= _MIN_COSTLY_SVD_COLUMNS:
            needs_svd = [
                not _refine_exact_null_space(set_z, singular_values[i], basis[i]) for set_z, i in zip(z, set_indices)
            ]
            z, y, set_indices = z[needs_svd], y[needs_svd], set_indices[needs_svd]
        left, singular_values[set_indices], basis[set_indices] = compute_thin_svd(z)
        projected_target[set_indices] = (y[:, None] @ left)[:, 0]
    uncentred_norms = np.sqrt((basis**2 @ ((column_rms * inverse_scale) ** 2)[:, :, None])[:, :, 0])
    tolerance = compute_rank_tolerance(uncentred_norms, singular_values[:, :1], column_count)
    is_nonzero = in_use & (singular_values > tolerance)
    return Spectrum(singular_values * is_nonzero, projected_target * is_nonzero, tolerance, inverse_scale, basis)


def _refine_exact_null_space(z: FloatArray, singular_values: FloatArray, basis: FloatArray) -> bool:
    """Refine the null space in place, if the Gram matrix's only ill-conditioned directions are exactly null.

    Returns False, with nothing modified, if a full SVD is needed.
    """
    rank = np.count_nonzero(singular_values**2 > MIN_SAFE_EIGENVALUE_RATIO * singular_values[0] ** 2)
    if singular_values[rank] ** 2 > 1e3 * EPSILON * singular_values[0] ** 2:
        return False
    row_basis, null_basis = basis[:rank], basis[rank:]
    null_basis = null_basis - (null_basis @ z.T @ z @ row_basis.T / singular_values[:rank] ** 2) @ row_basis
    if np.linalg.norm(null_basis @ z.T, 2) > compute_rank_tolerance(
        np.zeros(()), singular_values[0], len(singular_values)
    ):
        return False
    basis[:rank], basis[rank:], singular_values[rank:] = (
        row_basis - row_basis @ null_basis.T @ null_basis,
        null_basis,
        0.0,
    )
    return True


def compute_wide_spectrum(
    moments: SufficientStatistics, inverse_scale: FloatArray, column_rms: FloatArray, is_centred: bool
) -> Spectrum:
    """Compute the spectrum from the rows × rows Gram matrix if it is well conditioned, and otherwise by QR.

    No columns × columns matrix is formed.
    """
    rows, y = moments.factor[..., :-1], moments.factor[..., -1]
    set_count, row_count, column_count = rows.shape
    sqrt_weight_sum = np.sqrt(moments.weight_sum)[:, None]
    scaling = inverse_scale * invert_nonzero(sqrt_weight_sum)
    chunk_slices = split_into_chunks(column_count, max(MAX_CHUNK_ELEMENTS // row_count, 2 * row_count))

    def scale_columns(chunk: slice) -> FloatArray:
        return rows[..., chunk] * scaling[:, None, chunk]

    def compute_row_gram(chunk: slice) -> FloatArray:
        scaled = scale_columns(chunk)
        return scaled @ scaled.mT

    eigenvalues, eigenvectors = np.linalg.eigh(
        sum(map_in_parallel(compute_row_gram, chunk_slices), np.zeros((set_count, row_count, row_count)))
    )
    # Centring removes one direction, and zero padding rows add none.
    in_use = np.arange(row_count) < (moments.factor.any(axis=2).sum(axis=1) - is_centred)[:, None]
    eigenvalues, left = eigenvalues[:, ::-1], np.ascontiguousarray(eigenvectors.mT[:, ::-1])
    singular_values, right = np.sqrt(np.abs(eigenvalues)), None
    is_accurate = eigenvalues > MIN_SAFE_EIGENVALUE_RATIO * eigenvalues[:, :1]
    if (in_use & ~is_accurate).any():
        left, singular_values, right = _compute_chunked_svd(
            scale_columns, chunk_slices, (set_count, row_count, column_count)
        )
        is_accurate = singular_values > 0
    uncentred_norms = np.linalg.norm(column_rms * inverse_scale, axis=1, keepdims=True) / np.sqrt(row_count)
    tolerance = np.broadcast_to(
        compute_rank_tolerance(uncentred_norms, singular_values[:, :1], row_count), singular_values.shape
    )
    is_nonzero = is_accurate & (singular_values > tolerance)
    projected_target = (left @ y[:, :, None])[:, :, 0] * invert_nonzero(sqrt_weight_sum)
    if right is not None:  # rebuilt from U, V would carry the square of the condition number
        return Spectrum(singular_values * is_nonzero, projected_target * is_nonzero, tolerance, inverse_scale, right)
    return Spectrum(
        singular_values * is_nonzero,
        projected_target * is_nonzero,
        tolerance,
        inverse_scale,
        left,
        rows,
        sqrt_weight_sum,
    )


def _compute_chunked_svd(
    scale_columns: Callable[[slice], FloatArray], chunk_slices: list[slice], shape: tuple[int, int, int]
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return Uᵀ, the singular values and Vᵀ by QR of column chunks, in no more memory than Vᵀ takes."""
    right = np.zeros(shape)

    def factorize_chunk(chunk: slice) -> FloatArray:
        q, r = np.linalg.qr(scale_columns(chunk).mT)
        right[:, : q.shape[2], chunk] = q.mT
        return np.pad(r, ((0, 0), (0, shape[1] - r.shape[1]), (0, 0)))

    rotations, singular_values, left = compute_thin_svd(
        np.concatenate(list(map_in_parallel(factorize_chunk, chunk_slices)), axis=1)
    )
    for chunk, rotation in zip(chunk_slices, np.split(rotations, len(chunk_slices), axis=1)):
        right[..., chunk] = rotation.mT @ right[..., chunk]
    return left, singular_values, right
