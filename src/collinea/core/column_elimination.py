"""Backward elimination of the most redundant column, repeated until no VIF exceeds a threshold."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from collinea.core.arrays import BoolArray, FloatArray, IntArray, invert_nonzero
from collinea.core.moment_batch import MomentBatch

_PROJECTION_BLOCK_SIZE = 16


def iter_redundant_columns(moment_batch: MomentBatch, max_vif: float, protected: BoolArray) -> Iterator[IntArray]:
    """Yield, at each step, the index of the column that each training set drops, or -1 if it has finished.

    `moment_batch` must not be wide. Columns marked in `protected` are never dropped. Exact dependencies are removed
    first. Ties keep a factor's column, and then the name that sorts first, so the result does not depend on column
    order. A factor's columns are never dropped for a near dependency, since their VIFs depend on the reference level.
    """
    moment_batch = (
        replace(moment_batch, has_wide_training_sets=False) if moment_batch.has_wide_training_sets else moment_batch
    ).to_standardised()
    layout = moment_batch.layout
    is_factor_column = layout.is_factor_column
    drop_priority = np.where(is_factor_column, 1e-3, 1.0) * _compute_name_tiebreakers(moment_batch) * ~protected

    # Each null-space direction is an exact dependency. A column's score is its squared norm in the null space.
    spectrum = moment_batch.spectrum
    null_space = (
        spectrum.basis * (spectrum.singular_values == 0)[:, :, None] * (moment_batch.inverse_scale != 0)[:, None]
    )
    is_dropped = np.zeros(moment_batch.inverse_scale.shape, dtype=bool)
    for columns in _eliminate_columns(null_space, drop_priority, 1e-9):
        is_dropped[columns >= 0, columns[columns >= 0]] = True
        yield columns

    # VIFs are the squared column norms of V/s. Recompute the spectrum without the columns dropped above.
    spectrum = moment_batch.exclude_columns(is_dropped).spectrum if is_dropped.any() else spectrum
    roots = spectrum.basis * invert_nonzero(spectrum.singular_values)[:, :, None]
    yield from _eliminate_columns(roots, drop_priority * ~is_factor_column, max_vif * (1 - 1e-9))


def _eliminate_columns(roots: FloatArray, drop_priority: FloatArray, threshold: float) -> Iterator[IntArray]:
    """Yield the column that each training set drops, until no eligible squared column norm exceeds `threshold`.

    `roots` has shape (training sets, directions, columns). Removing a column from a regression projects all other
    columns of `roots` onto the orthogonal complement of that column. `drop_priority` multiplies each column's score; 0
    protects the column.
    """
    set_indices = np.arange(len(roots))
    squared_norms = np.einsum("mkj,mkj->mj", roots, roots)
    reference_norms = squared_norms.max(axis=1)
    pending, pending_count = np.zeros((len(roots), _PROJECTION_BLOCK_SIZE, roots.shape[1])), 0
    while True:
        scores = squared_norms * drop_priority * (squared_norms > threshold)
        columns = scores.argmax(axis=1)
        is_active = scores[set_indices, columns] > 0
        if not is_active.any():
            return
        yield np.where(is_active, columns, -1)
        direction = roots[set_indices, :, columns] * is_active[:, None]
        direction -= ((pending @ direction[:, :, None]).mT @ pending)[:, 0]
        direction *= invert_nonzero(np.linalg.norm(direction, axis=1))[:, None]
        pending[:, pending_count], pending_count = direction, pending_count + 1
        squared_norms -= (direction[:, None] @ roots)[:, 0] ** 2
        # Projections are deferred and applied as one matrix product, unless the downdated norms have lost precision.
        if pending_count == _PROJECTION_BLOCK_SIZE or (squared_norms.max(axis=1) < 1e-4 * reference_norms).any():
            roots = roots - pending.mT @ (pending @ roots)
            squared_norms = np.einsum("mkj,mkj->mj", roots, roots)
            reference_norms, pending, pending_count = squared_norms.max(axis=1), 0 * pending, 0


def select_spanning_columns(moment_batch: MomentBatch, protected: BoolArray) -> IntArray:
    """Return the sorted indices of columns that span a wide batch with one training set.

    Pivoted QR takes the `protected` columns first, and then the column least explained by those already taken.
    """
    from scipy.linalg import qr

    moment_batch = moment_batch.to_standardised()
    z = moment_batch.moments.factor[0, :, :-1] * (
        moment_batch.factor_scaling[0] * np.where(protected, 1e6, 1.0) * _compute_name_tiebreakers(moment_batch)
    )
    return np.sort(qr(z, mode="r", pivoting=True)[1][: max(int(moment_batch.rank[0]), int(protected.sum()))])


def _compute_name_tiebreakers(moment_batch: MomentBatch) -> FloatArray:
    """Return multipliers just above 1 that break ties by column name, independently of column order."""
    names = moment_batch.layout.columns
    return 1 + 1e-6 * np.argsort(np.argsort(names, kind="stable")) / len(names)
