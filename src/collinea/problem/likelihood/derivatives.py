"""Losses, gradients and Hessians over one batch of rows, for many fits at once. All are picklable for workers."""

from typing import NamedTuple

import numpy as np

from collinea.core.arrays import FloatArray, IntArray, as_read_only
from collinea.core.compiled import kernel, strict_kernel
from collinea.core.rows import Rows
from collinea.core.thin_product import THIN_MATRIX_WIDTH, add_thin_product
from collinea.core.triangular import add_scaled_vector, compute_dot_product
from collinea.families import Family
from collinea.parallel import split_into_chunks
from collinea.problem.likelihood.coordinates import CoordinateSystem
from collinea.solvers.glm_losses import compute_loss_and_residuals

_TILE_ELEMENTS = 1 << 12
"""Elements in one tile of rows. A tile and its linear predictors fit in the L1 cache."""
_HESSIAN_TILE_ELEMENTS = 1 << 18


class LikelihoodBatch(NamedTuple):
    """A batch of rows as contiguous arrays for the likelihood kernels. `y` is the outcome."""

    family: Family
    x: FloatArray
    y: FloatArray
    saturated_terms: FloatArray
    offset: FloatArray
    weight: FloatArray
    unit_indices: IntArray
    """Each row's sampling unit, as an index into a training set's counts."""
    rows: Rows

    def take_rows(self, row_indices: slice | IntArray) -> LikelihoodBatch:
        rows = self.rows.take_rows(row_indices)
        return LikelihoodBatch._make((self.family, rows.x, *(values[row_indices] for values in self[2:-1]), rows))

    def compute_weights(self, counts: FloatArray) -> FloatArray:
        """Return row weights (..., rows) for unit `counts` of shape (..., sampling units)."""
        return counts[..., self.unit_indices] * self.weight

    def compute_residuals_in_place(self, linear_predictor: FloatArray, weight: FloatArray) -> tuple[float, FloatArray]:
        """Overwrite `linear_predictor` with the weighted residuals. Return the total loss and the IRLS weights."""
        irls_weight = np.empty(len(linear_predictor))
        return compute_loss_and_residuals(
            self.family.loss_code, linear_predictor, self.y, self.saturated_terms, weight, irls_weight
        )[0], irls_weight


class HessianRequest(NamedTuple):
    """A request for the Hessian at `parameters`.

    Without `coordinates` it is approximate, for the scaled columns and a column of ones. With `coordinates` it is
    computed in float64 in those coordinates.
    """

    parameters: FloatArray
    unit_counts: FloatArray
    coordinates: CoordinateSystem | None


class LossRequest(NamedTuple):
    """A request for the loss and the gradient at each row of `parameters`, whose intercepts are defined at `centre`.

    `training_set_indices` selects a row of `unit_counts` for each. The counts make each set's row weights sum to 1.
    """

    parameters: FloatArray
    training_set_indices: IntArray
    unit_counts: FloatArray
    centre: FloatArray
    scale: FloatArray
    hessian_requests: list[HessianRequest]
    hessian_dtype: type = np.float32
    """The precision of approximate Hessians."""


class LossDerivatives(NamedTuple):
    """The response to a `LossRequest`. It is additive across batches."""

    loss_and_irls_weight_sums: FloatArray
    """The loss and the sum of the IRLS weights, with shape (fits, 2)."""
    gradients: FloatArray
    """Residual-weighted sums of the columns minus the centre and, last, of ones, with shape (fits, columns + 1)."""
    hessians: list[FloatArray]

    def add_derivatives(self, other: LossDerivatives) -> LossDerivatives:
        hessians: list[FloatArray] = [left + right for left, right in zip(self.hessians, other.hessians)]
        return LossDerivatives(
            self.loss_and_irls_weight_sums + other.loss_and_irls_weight_sums, self.gradients + other.gradients, hessians
        )


def compute_batch_derivatives(loss_request: LossRequest, batch: LikelihoodBatch) -> LossDerivatives:
    parameters, (row_count, column_count) = loss_request.parameters, batch.x.shape
    centre = loss_request.centre if loss_request.centre.any() else loss_request.centre[:0]
    fit_count, tile_rows = (
        len(parameters),
        min(row_count, max(64, _TILE_ELEMENTS // (column_count + 2 * THIN_MATRIX_WIDTH) // 16 * 16)),
    )
    group_size = THIN_MATRIX_WIDTH if fit_count > 1 else 1
    slopes = np.concatenate([parameters[:, :-1], np.zeros((-fit_count % group_size, column_count))])
    slopes = slopes.reshape(-1, group_size, column_count).mT.copy()
    totals, gradients = np.zeros((fit_count, 3)), np.zeros(slopes.shape)
    _accumulate_loss_and_gradients(
        batch.family.loss_code, as_read_only(batch.x), *batch[2:-1], centre, slopes, parameters[:, -1].copy(),
        loss_request.training_set_indices, loss_request.unit_counts, totals, gradients, slopes.ravel(),
        gradients.ravel(), np.empty((tile_rows, group_size)), np.empty((tile_rows, len(centre))),
        np.empty((3, tile_rows)),
    )  # fmt: skip
    gradients = gradients.mT.reshape(-1, column_count)[:fit_count]
    hessians = [_compute_hessian(loss_request, request, batch) for request in loss_request.hessian_requests]
    return LossDerivatives(totals[:, [0, 2]], np.column_stack([gradients, totals[:, 1]]), hessians)


def _compute_hessian(loss_request: LossRequest, request: HessianRequest, batch: LikelihoodBatch) -> FloatArray:
    total, centre = np.zeros(()), loss_request.centre
    for tile in map(batch.take_rows, split_into_chunks(len(batch.y), max(512, _HESSIAN_TILE_ELEMENTS // len(centre)))):
        linear_predictor = (
            (tile.x - centre if centre.any() else tile.x) @ request.parameters[:-1]
            + request.parameters[-1]
            + tile.offset
        )
        total = total + compute_weighted_gram(
            loss_request,
            request,
            tile.x,
            tile.compute_residuals_in_place(linear_predictor, tile.compute_weights(request.unit_counts))[1],
        )
    return total


def compute_weighted_gram(
    loss_request: LossRequest, request: HessianRequest, x: FloatArray, weight: FloatArray
) -> FloatArray:
    """Return the weighted Gram matrix of `x`, in the basis and the precision that `request` specifies."""
    # The limits keep float32 in range. A step whose weights exceed the upper limit is rejected anyway.
    used_indices = np.flatnonzero(weight > 1e-30)
    roots = np.sqrt(np.minimum(weight[used_indices], 1e25))
    if request.coordinates:
        rows = request.coordinates.transform_rows(x[used_indices])[0]
        rows *= roots[:, None]
    else:
        rows = np.empty((len(used_indices), x.shape[1] + 1), loss_request.hessian_dtype)
        _scale_rows(as_read_only(x), used_indices, loss_request.centre, loss_request.scale, roots, rows)
    return rows.T @ rows


@strict_kernel
def _scale_rows(
    x: FloatArray, used_indices: IntArray, centre: FloatArray, scale: FloatArray, roots: FloatArray, rows: FloatArray
) -> None:
    for i in range(len(used_indices)):
        source, row, root = x[used_indices[i]], rows[i], roots[i]
        for j in range(len(source)):
            row[j] = (source[j] - centre[j]) * scale[j] * root
        row[len(source)] = root


@kernel
def _accumulate_loss_and_gradients(
    loss_code: int, x: FloatArray, y: FloatArray, saturated_terms: FloatArray, offset: FloatArray,
    weight: FloatArray, unit_indices: IntArray, centre: FloatArray, slopes: FloatArray, intercepts: FloatArray,
    training_set_indices: IntArray, unit_counts: FloatArray, totals: FloatArray, gradients: FloatArray,
    flat_slopes: FloatArray, flat_gradients: FloatArray, products: FloatArray, centred: FloatArray, work: FloatArray,
) -> None:  # fmt: skip
    """Add each fit's loss, residual sum and IRLS weight sum to `totals`, and its gradient to `gradients`.

    `slopes` and `gradients` have shape (groups, columns, group size). The group size is `THIN_MATRIX_WIDTH`, or 1 for a
    single fit, which uses the flat views `flat_slopes` and `flat_gradients`. An empty `centre` disables centring.
    `products`, `centred` and `work` are scratch arrays for one tile of rows.
    """
    for start in range(0, len(y), len(products)):
        stop = min(start + len(products), len(y))
        rows, row_count, group_size = x[start:stop], stop - start, products.shape[1]
        linear_predictor, weights, irls_weight = work[0, :row_count], work[1, :row_count], work[2, :row_count]
        tile_offset, tile_weight, tile_units = offset[start:stop], weight[start:stop], unit_indices[start:stop]
        if len(centre):
            for i in range(row_count):
                for j in range(len(centre)):
                    centred[i, j] = rows[i, j] - centre[j]
            rows = centred[:row_count]
        for group in range(len(slopes)):
            for i in range(row_count):
                for slot in range(group_size):
                    products[i, slot] = 0.0
            if group_size > 1:
                add_thin_product(products, rows, slopes[group])
            for i in range(row_count if group_size == 1 else 0):
                products[i, 0] = compute_dot_product(rows[i], flat_slopes)
            for fit in range(group * group_size, min((group + 1) * group_size, len(training_set_indices))):
                set_counts, slot = unit_counts[training_set_indices[fit]], fit - group * group_size
                for i in range(row_count):
                    linear_predictor[i] = products[i, slot] + intercepts[fit] + tile_offset[i]
                for i in range(
                    row_count if fit == 0 or training_set_indices[fit] != training_set_indices[fit - 1] else 0
                ):
                    weights[i] = tile_weight[i] * set_counts[np.uint64(tile_units[i])]
                loss, residual_sum, irls_weight_sum = compute_loss_and_residuals(
                    loss_code, linear_predictor, y[start:stop], saturated_terms[start:stop], weights, irls_weight
                )
                totals[fit, 0], totals[fit, 1], totals[fit, 2] = (
                    totals[fit, 0] + loss,
                    totals[fit, 1] + residual_sum,
                    totals[fit, 2] + irls_weight_sum,
                )
                for i in range(row_count):
                    products[i, slot] = linear_predictor[i]
            if group_size > 1:
                add_thin_product(gradients[group], rows.T, products)
            for i in range(row_count if group_size == 1 else 0):
                add_scaled_vector(flat_gradients, linear_predictor[i], rows[i])
