"""Unpenalised refitting of the columns that another method has selected."""

import numpy as np

from collinea.core.arrays import BoolArray, FloatArray
from collinea.core.moment_batch import MomentBatch
from collinea.core.partial_regression import compute_orthonormal_basis
from collinea.core.penalty import Penalty
from collinea.solvers.supports import solve_supports


def refit_selected_columns(moment_batch: MomentBatch, is_selected: BoolArray) -> FloatArray:
    """Return the unpenalised fit on each support in `is_selected`, training sets × settings × columns.

    The result is shaped as for `Remedy.solve_path`. Dependent columns get the minimum-norm solution.
    """
    is_selected = is_selected & (moment_batch.inverse_scale != 0)[:, None]
    fits: FloatArray
    if moment_batch.likelihood:
        fits = np.zeros((*is_selected.shape[:2], is_selected.shape[2] + 1))
        is_accurate = np.zeros(is_selected.shape[:2], dtype=bool)
    else:
        fits, is_accurate = _refit_from_gram(moment_batch, is_selected)
    for setting in np.flatnonzero(~is_accurate.all(axis=0)):
        is_repeat = setting and np.array_equal(is_selected[:, setting], is_selected[:, setting - 1])
        stable_fits = fits[:, setting - 1] if is_repeat else _refit_from_factor(moment_batch, is_selected[:, setting])
        fits[:, setting] = np.where(is_accurate[:, setting, None], fits[:, setting], stable_fits)
    return fits


def _refit_from_gram(moment_batch: MomentBatch, is_selected: BoolArray) -> tuple[FloatArray, BoolArray]:
    """Return the fits computed from the Gram matrix, and a mask (training sets × settings) of the accurate ones."""
    used_columns, fits = np.flatnonzero(is_selected.any(axis=(0, 1))), np.zeros(is_selected.shape)
    gram: FloatArray
    if moment_batch.is_wide:
        z = moment_batch.moments.factor[:, :, used_columns] * moment_batch.factor_scaling[:, None, used_columns]
        gram = z.mT @ z
    else:
        gram = moment_batch.gram[:, used_columns[:, None], used_columns]
    gram, xy = np.ascontiguousarray(gram), np.ascontiguousarray(moment_batch.target_covariance[:, used_columns])
    coefficients, is_accurate = solve_supports(gram, xy, is_selected[..., used_columns])
    fits[..., used_columns] = coefficients * moment_batch.inverse_scale[:, None, used_columns]
    return fits, is_accurate


def _refit_from_factor(moment_batch: MomentBatch, is_selected: BoolArray) -> FloatArray:
    """Return one setting's fits, computed stably from the factor. `is_selected` is training sets × columns."""
    is_used, directions = np.asarray(is_selected.any(axis=0)), np.zeros((len(moment_batch), 0, is_selected.shape[1]))
    coordinates = np.zeros((len(moment_batch), 1, 0))
    if is_used.any():
        basis, basis_weights = compute_orthonormal_basis(
            moment_batch.exclude_columns(~is_selected), np.append(is_used, False)
        )
        max_selected_count = int(is_selected.sum(axis=1).max())
        coordinates = moment_batch.moments.factor[:, None, :, -1] @ basis[..., :max_selected_count]
        directions = np.zeros((len(moment_batch), coordinates.shape[2], len(is_used)))
        directions[..., is_used] = basis_weights[:, :max_selected_count] * is_selected[:, None, is_used]
    if moment_batch.likelihood:
        return moment_batch.likelihood.fit_path(
            moment_batch, Penalty(unpenalised_directions=directions * np.sqrt(moment_batch.weight_sum)[:, None, None])
        )[:, 0]
    return (coordinates @ directions)[:, 0]
