"""Cholesky factorisation, triangular solves and BLAS-like helpers for kernels.

A factor is stored row-major in `upper[:k, :k]`, with the reciprocals of its diagonal in `inverse_diagonal`.
"""

import math

import numpy as np

from collinea.core.arrays import BoolArray, FloatArray, IntArray
from collinea.core.compiled import dpotrf, dsyrk, inline_helper, kernel, noninline_helper, pass_by_reference, ssyrk

MIN_SAFE_EIGENVALUE_RATIO = 1e-6
"""A Gram matrix is used only above this eigenvalue ratio, where its relative error in a solution is about 1e-10."""

_MIN_LAPACK_SIZE = 24
# A row-major upper triangle is a lower triangle to Fortran.
_BLAS_LOWER, _BLAS_NO_TRANSPOSE, _BLAS_TRANSPOSE = ord("L"), ord("N"), ord("T")


@inline_helper
def compute_dot_product(a: FloatArray, b: FloatArray) -> float:
    total = 0.0
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


@inline_helper
def add_scaled_vector(target: FloatArray, multiplier: float, source: FloatArray) -> None:
    for i in range(len(target)):
        target[i] += multiplier * source[i]


@inline_helper
def subtract_four_rows(
    target: FloatArray, multipliers: FloatArray, a: FloatArray, b: FloatArray, c: FloatArray, d: FloatArray
) -> None:
    """Subtract a linear combination of four rows from `target`, in one pass over it."""
    p, q, r, s = multipliers[0], multipliers[1], multipliers[2], multipliers[3]
    for j in range(len(target)):
        target[j] -= p * a[j] + q * b[j] + r * c[j] + s * d[j]


@inline_helper
def subtract_rows(target: FloatArray, multipliers: FloatArray, matrix: FloatArray, rows: IntArray) -> None:
    """Compute `target -= multipliers @ matrix[rows]`."""
    unrolled_count = len(rows) // 4 * 4
    for i in range(0, unrolled_count, 4):
        a, b, c, d = matrix[rows[i]], matrix[rows[i + 1]], matrix[rows[i + 2]], matrix[rows[i + 3]]
        subtract_four_rows(target, multipliers[i:], a, b, c, d)
    for i in range(unrolled_count, len(rows)):
        add_scaled_vector(target, -multipliers[i], matrix[rows[i]])


@inline_helper
def add_row_gram(upper: FloatArray, sign: float, rows: FloatArray, row_count: int) -> None:
    """Add `sign · rows[:row_count]ᵀ rows[:row_count]` to the upper triangle."""
    width = pass_by_reference(np.int32(rows.shape[1]))
    dsyrk(
        pass_by_reference(np.uint8(_BLAS_LOWER)), pass_by_reference(np.uint8(_BLAS_NO_TRANSPOSE)), width,
        pass_by_reference(np.int32(row_count)), pass_by_reference(np.float64(sign)), rows.ctypes, width,
        pass_by_reference(np.float64(1.0)), upper.ctypes, width,
    )  # fmt: skip


@inline_helper
def compute_column_gram(upper: FloatArray, columns: FloatArray, row_count: int, is_float32: bool) -> None:
    """Set the upper triangle to the Gram matrix of `columns[:, :row_count]`, which stores one column per row."""
    width, stride = pass_by_reference(np.int32(len(columns))), pass_by_reference(np.int32(columns.shape[1]))
    rows, gram_stride = pass_by_reference(np.int32(row_count)), pass_by_reference(np.int32(len(upper)))
    lower, transpose = pass_by_reference(np.uint8(_BLAS_LOWER)), pass_by_reference(np.uint8(_BLAS_TRANSPOSE))
    if is_float32:
        one, zero = pass_by_reference(np.float32(1.0)), pass_by_reference(np.float32(0.0))
        ssyrk(lower, transpose, width, rows, one, columns.ctypes, stride, zero, upper.ctypes, gram_stride)
    else:
        one, zero = pass_by_reference(np.float64(1.0)), pass_by_reference(np.float64(0.0))
        dsyrk(lower, transpose, width, rows, one, columns.ctypes, stride, zero, upper.ctypes, gram_stride)


@inline_helper
def copy_upper_to_symmetric(upper: FloatArray, symmetric: FloatArray, size: int) -> None:
    """Fill `symmetric[:size, :size]` from the upper triangle of `upper`, which may be the same array."""
    for start in range(0, size, 8):  # a few columns at a time, which stay in the cache
        stop = min(start + 8, size)
        for j in range(stop):
            for k in range(max(j, start), stop):
                symmetric[j, k] = symmetric[k, j] = upper[j, k]


@noninline_helper
def factorize_cholesky_in_place(upper: FloatArray, inverse_diagonal: FloatArray, k: int, pivot_floor: float) -> bool:
    """Overwrite a symmetric matrix's upper triangle with its Cholesky factor.

    Each pivot is raised to at least `pivot_floor` times its diagonal entry. LAPACK is used for large matrices with a
    zero floor. Returns whether every pivot was positive.
    """
    is_positive = True
    if k >= _MIN_LAPACK_SIZE and pivot_floor == 0:
        dpotrf(
            pass_by_reference(np.uint8(_BLAS_LOWER)), pass_by_reference(np.int32(k)), upper.ctypes,
            pass_by_reference(np.int32(upper.shape[1])), pass_by_reference(np.int32(0)),
        )  # fmt: skip
        for i in range(k):
            is_positive &= upper[i, i] > 0  # LAPACK leaves the pivot on which it stopped
            inverse_diagonal[i] = 1.0 / upper[i, i]
        return is_positive
    for i in range(k):
        inverse_diagonal[i] = pivot_floor * upper[i, i]
    for i in range(k):
        pivot = max(upper[i, i], inverse_diagonal[i])
        is_positive &= pivot > 0
        upper[i, i] = math.sqrt(pivot)
        inverse_diagonal[i] = 1.0 / upper[i, i]
        row = upper[i, i + 1 : k]
        for j in range(len(row)):
            row[j] *= inverse_diagonal[i]
        for j in range(i + 1, k):
            add_scaled_vector(upper[j, j:k], -upper[i, j], upper[i, j:k])
    return is_positive


@inline_helper
def solve_forward(upper: FloatArray, inverse_diagonal: FloatArray, k: int, vector: FloatArray) -> None:
    """Solve Uᵀx = `vector[:k]` in place."""
    for start in range(0, k, 4):
        stop = min(start + 4, k)
        for i in range(start, stop):
            total = vector[i]
            for j in range(start, i):
                total -= upper[j, i] * vector[j]
            vector[i] = total * inverse_diagonal[i]
        if stop < k:
            a, b, c, d = upper[start, stop:], upper[start + 1, stop:], upper[start + 2, stop:], upper[start + 3, stop:]
            subtract_four_rows(vector[stop:k], vector[start:], a, b, c, d)


@inline_helper
def solve_backward(upper: FloatArray, inverse_diagonal: FloatArray, k: int, vector: FloatArray) -> None:
    """Solve Ux = `vector[:k]` in place."""
    for start in range((k - 1) // 4 * 4, -1, -4):
        stop = min(start + 4, k)
        if stop < k:
            a, b, c, d = upper[start, stop:], upper[start + 1, stop:], upper[start + 2, stop:], upper[start + 3, stop:]
            known, p, q, r, s = vector[stop:k], vector[start], vector[start + 1], vector[start + 2], vector[start + 3]
            for j in range(len(known)):
                p, q, r, s = p - a[j] * known[j], q - b[j] * known[j], r - c[j] * known[j], s - d[j] * known[j]
            vector[start], vector[start + 1], vector[start + 2], vector[start + 3] = p, q, r, s
        for i in range(stop - 1, start - 1, -1):
            total = vector[i]
            for j in range(i + 1, stop):
                total -= upper[i, j] * vector[j]
            vector[i] = total * inverse_diagonal[i]


@kernel
def _factorize_well_conditioned(
    gram: FloatArray, factors: FloatArray, is_accurate: BoolArray, work: FloatArray
) -> None:
    width = gram.shape[1]
    column_norms, inverse_diagonal, probe = work[0], work[1], work[2]
    for set_index in range(len(gram)):
        upper = factors[set_index]
        for i in range(width):
            column_norms[i] = math.sqrt(gram[set_index, i, i])
            probe[i] = 1.0 / column_norms[i] if column_norms[i] > 0 else 0.0
        for i in range(width):
            row, source, scaling = upper[i, i:], gram[set_index, i, i:], probe[i:]
            for j in range(len(row)):
                row[j] = source[j] * scaling[j] * scaling[0]
            row[0] = 1.0  # also for a constant column, which its zero norm clears later
        if not factorize_cholesky_in_place(upper, inverse_diagonal, width, np.float64(0.0)):
            continue
        # Inverse iteration finds the smallest eigenvalue. The pivots alone can miss it by orders of magnitude.
        for i in range(width):
            probe[i] = inverse_diagonal[i] * ((i + 1) * 0.6180339887498949 % 1.0 - 0.45)
        norm_before = norm_after = 1.0
        for _ in range(3):
            norm_before = compute_dot_product(probe, probe)
            solve_forward(upper, inverse_diagonal, width, probe)
            solve_backward(upper, inverse_diagonal, width, probe)
            norm_after = compute_dot_product(probe, probe)
        is_accurate[set_index] = math.sqrt(norm_before / norm_after) > 10 * MIN_SAFE_EIGENVALUE_RATIO
        for i in range(width):
            row, scaling = upper[i, i:], column_norms[i:]
            for j in range(len(row)):
                row[j] *= scaling[j]


def factorize_well_conditioned(gram: FloatArray) -> tuple[FloatArray, BoolArray]:
    """Return the Cholesky factors of a batch of Gram matrices, and a mask of those that are accurate."""
    factors, is_accurate = np.zeros(gram.shape), np.zeros(len(gram), dtype=bool)
    _factorize_well_conditioned(gram, factors, is_accurate, np.empty((3, gram.shape[1])))
    return factors, is_accurate
