"""Array types, and arithmetic that is safe on empty folds and constant columns."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float64]
Float32Array = NDArray[np.float32]
IntArray = NDArray[np.signedinteger[Any]]
BoolArray = NDArray[np.bool_]

EPSILON = float(np.finfo(np.float64).eps)

# glibc's threshold for returning freed memory to the system grows to the largest block freed so far. Freeing this
# untouched block lets a study reuse its temporary arrays; page faults otherwise take a quarter of its time.
np.empty(31 << 20, dtype=np.uint8)


def compute_thin_svd(matrices: FloatArray) -> Any:
    """Return the thin SVD (U, s, Vᵀ) of a matrix or a batch of matrices.

    Falls back to LAPACK's slower `gesvd` when `gesdd` does not converge, as can happen on a rank-deficient matrix.
    """
    try:
        return np.linalg.svd(matrices, full_matrices=False)
    except np.linalg.LinAlgError:
        from scipy.linalg import svd

        decompositions = [
            svd(matrix, False, lapack_driver="gesvd") for matrix in matrices.reshape(-1, *matrices.shape[-2:])
        ]
        return tuple(np.reshape(factors, matrices.shape[:-2] + factors[0].shape) for factors in zip(*decompositions))


def invert_nonzero(values: FloatArray) -> FloatArray:
    """Return `1 / values`, with 0 where a value is 0."""
    return np.divide(1.0, values, out=np.zeros(values.shape), where=values != 0)


def convert_gram_to_correlations(gram: FloatArray) -> FloatArray:
    scale = invert_nonzero(np.sqrt(np.maximum(gram.diagonal(), 0)))
    return gram * scale * scale[:, None]


def compute_r_factor(rows: FloatArray) -> FloatArray:
    """Return R of the Householder QR factorisation of `rows`."""
    return np.asarray(np.linalg.qr(rows, mode="r"))


def compute_gram_root(gram: FloatArray) -> FloatArray:
    """Return F such that FᵀF = `gram`.

    Each column is accurate relative to its own norm; directions with small eigenvalues are not accurate.
    """
    column_norms = np.sqrt(np.maximum(gram.diagonal(), 0))
    eigenvalues, eigenvectors = np.linalg.eigh(
        gram * invert_nonzero(column_norms) * invert_nonzero(column_norms)[:, None]
    )
    return eigenvectors.T * np.sqrt(np.maximum(eigenvalues, 0))[:, None] * column_norms


def pad_with_zeros(values: NDArray[Any], count: int) -> NDArray[Any]:
    """Append `count` zeros along the last axis. `np.pad` takes ten times as long on a small array."""
    return np.concatenate([values, np.zeros((*values.shape[:-1], count), values.dtype)], axis=-1) if count else values


def make_unit_vector(length: int, index: int) -> FloatArray:
    return np.eye(1, length, index)[0]


def as_read_only(values: FloatArray) -> FloatArray:
    """Return a read-only, C-contiguous float64 view, so that kernels compile for one array type. Copies if needed."""
    view = np.ascontiguousarray(values, dtype=np.float64).view()
    view.flags.writeable = False
    return view


def is_sparse(values: object) -> bool:
    """Return whether `values` is a SciPy sparse matrix, without importing `scipy.sparse`."""
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(values)


def to_dense(values: Any) -> FloatArray:
    return values if isinstance(values, np.ndarray) else values.toarray()
