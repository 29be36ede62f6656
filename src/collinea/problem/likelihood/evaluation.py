"""Evaluation of many Newton states in one pass over the rows, with Hessians shared among similar states."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from collinea.core.arrays import FloatArray, IntArray, invert_nonzero
from collinea.core.moment_batch import MomentBatch
from collinea.problem.likelihood.coordinates import CoordinateSystem
from collinea.problem.likelihood.derivatives import HessianRequest, LikelihoodBatch, LossRequest
from collinea.problem.likelihood.likelihood_data import LikelihoodData
from collinea.solvers.newton import FLOAT64_HESSIAN, GRADIENT, LOCAL_HESSIAN, PARAMETERS, SHARED_HESSIAN

_MAX_SHARED_HESSIAN_DISTANCE = 0.35
"""Newton states whose linear predictors differ by less than this (root mean square) may share a Hessian."""
_PROBE_ROW_COUNT = 128
_MAX_UNCENTRED_MEAN_TO_SD = 30
"""Columns with a smaller mean-to-sd ratio lose under two digits if left uncentred, which avoids copying them."""


@dataclass(frozen=True, eq=False)
class SharedPassEvaluator:
    """The callback of `solve_batched_newton` that evaluates the likelihood for all active states in one pass."""

    likelihood_data: LikelihoodData
    moment_batch: MomentBatch
    coordinates: CoordinateSystem
    unit_counts: FloatArray
    """Shape (training sets, sampling units), normalised so that the row weights of each set sum to 1."""
    training_set_indices: IntArray
    """The training set of each Newton state."""
    hessian_dtype: type = np.float32

    @cached_property
    def _base_request(self) -> LossRequest:
        """Return a request template with the centre and the scale that all states share."""
        mean = np.median(self.moment_batch.moments.mean[:, :-1], axis=0)
        sd = np.median(self.moment_batch.sd[:, :-1], axis=0)
        centre = mean * (np.abs(mean) > _MAX_UNCENTRED_MEAN_TO_SD * sd).any()
        scale = invert_nonzero(np.hypot(self.moment_batch.sd[:, :-1].max(axis=0), mean - centre))
        return LossRequest(
            centre[None], self.training_set_indices, self.unit_counts, centre, scale, [], self.hessian_dtype
        )

    @cached_property
    def _probe_rows(self) -> FloatArray:
        x = self.likelihood_data.batch.x
        return x[:: max(1, len(x) // _PROBE_ROW_COUNT)] - self._base_request.centre

    def compute_gradients(self, parameters: FloatArray) -> FloatArray:
        """Return each column's covariance with the residuals, given one row of `parameters` per training set."""
        centre, all_indices = self._base_request.centre, np.arange(len(parameters))
        parameters = np.column_stack([parameters[:, :-1], parameters[:, -1] + parameters[:, :-1] @ centre])
        sums = self.likelihood_data.compute_derivatives(
            self._base_request._replace(parameters=parameters, training_set_indices=all_indices), all_indices
        ).gradients
        return sums[:, :-1] - sums[:, -1:] * (self.moment_batch.moments.mean[:, :-1] - centre)

    def __call__(self, active_indices: IntArray, newton_states: Any, vectors: FloatArray, gram: FloatArray) -> None:
        """Write the loss, the gradient and any requested Hessian of each active state into the arrays passed in."""
        loss_request, training_set_indices = self._base_request, self.training_set_indices[active_indices]
        coordinates = self.coordinates.take_sets(training_set_indices)
        parameters = coordinates.to_parameters(vectors[active_indices, PARAMETERS, None], loss_request.centre)[:, 0]
        requests, request_indices, hessian_kinds = self._build_hessian_requests(
            parameters,
            training_set_indices,
            newton_states["requested_hessian"][active_indices],
            newton_states["required_hessian"][active_indices],
        )
        derivatives = self.likelihood_data.compute_derivatives(
            loss_request._replace(
                parameters=parameters, training_set_indices=training_set_indices, hessian_requests=requests
            ),
            active_indices,
        )
        newton_states["loss"][active_indices], newton_states["mean_irls_weight"][active_indices] = (
            derivatives.loss_and_irls_weight_sums.T
        )
        newton_states["supplied_hessian"][active_indices] = hessian_kinds
        vectors[active_indices, GRADIENT] = coordinates.transform_sums(
            derivatives.gradients[:, None], loss_request.centre
        )[:, 0]
        inverse_scale = np.append(invert_nonzero(loss_request.scale), 1.0)
        for k, (request, hessian) in enumerate(zip(requests, derivatives.hessians)):
            hessian = hessian if request.coordinates else hessian * inverse_scale * inverse_scale[:, None]
            for i in np.flatnonzero(request_indices == k).tolist():
                if request.coordinates:
                    gram[active_indices[i]] = hessian
                else:
                    coordinates.take_sets(slice(i, i + 1)).set_hessian(
                        gram[active_indices[i]], hessian, loss_request.centre
                    )

    def _build_hessian_requests(
        self,
        parameters: FloatArray,
        training_set_indices: IntArray,
        requested_kinds: IntArray,
        required_kinds: IntArray,
    ) -> tuple[list[HessianRequest], IntArray, IntArray]:
        """Return the Hessian requests and, for each state, the index of its request (or −1) and the kind of Hessian."""
        requests: list[HessianRequest] = []
        request_indices, hessian_kinds = np.full(len(parameters), -1), np.zeros(len(parameters), dtype=np.int64)
        for i in np.flatnonzero(requested_kinds > SHARED_HESSIAN).tolist():
            exact_coordinates = (
                self.coordinates.take_sets(training_set_indices[i : i + 1])
                if requested_kinds[i] == FLOAT64_HESSIAN
                else None
            )
            request_indices[i], hessian_kinds[i] = len(requests), requested_kinds[i]
            requests.append(HessianRequest(parameters[i], self.unit_counts[training_set_indices[i]], exact_coordinates))
        linear_predictors = (
            parameters[:, :-1] @ self._probe_rows.T + parameters[:, -1:]
            if (requested_kinds == SHARED_HESSIAN).any()
            else parameters[:, :0]
        )
        while len(pending := np.flatnonzero((requested_kinds == SHARED_HESSIAN) & (request_indices < 0))):
            is_near = (
                np.square(linear_predictors - linear_predictors[pending[0]]).mean(axis=1)
                <= _MAX_SHARED_HESSIAN_DISTANCE**2
            )
            sharing_indices = np.union1d(
                np.flatnonzero(is_near & (request_indices < 0) & (required_kinds == SHARED_HESSIAN)), pending[:1]
            )
            request_indices[sharing_indices], hessian_kinds[sharing_indices] = (
                len(requests),
                SHARED_HESSIAN if len(sharing_indices) > 1 else LOCAL_HESSIAN,
            )
            requests.append(
                HessianRequest(
                    parameters[sharing_indices].mean(axis=0),
                    self.unit_counts[training_set_indices[sharing_indices]].mean(axis=0),
                    None,
                )
            )
        return requests, request_indices, hessian_kinds


@dataclass(frozen=True, eq=False)
class FirthEvaluator:
    """Evaluates the log-likelihood plus half the log determinant of the information (Firth, 1993), in two passes."""

    likelihood_data: LikelihoodData
    coordinates: CoordinateSystem
    unit_counts: FloatArray
    weight_sum: FloatArray

    def __call__(self, active_indices: IntArray, newton_states: Any, vectors: FloatArray, gram: FloatArray) -> None:
        state_arguments = (
            self.coordinates.take_sets(active_indices),
            self.unit_counts[active_indices],
            vectors[active_indices, PARAMETERS],
        )
        information = sum(
            self.likelihood_data.scan_batches(partial(_compute_fisher_information, *state_arguments)), np.zeros(())
        )
        eigenvalues, eigenvectors = np.linalg.eigh(information + _build_padding_diagonal(information))
        eigenvalues = np.maximum(eigenvalues, 1e-300)
        inverse_root = eigenvectors / np.sqrt(eigenvalues * self.weight_sum[active_indices, None])[:, None]
        loss, irls_weight_sums, gradient, hessian = map(
            sum,
            zip(
                *self.likelihood_data.scan_batches(partial(_compute_firth_derivatives, *state_arguments, inverse_root))
            ),
        )
        newton_states["loss"][active_indices] = loss - np.log(eigenvalues).sum(axis=1) / (
            2 * self.weight_sum[active_indices]
        )
        newton_states["mean_irls_weight"][active_indices], newton_states["supplied_hessian"][active_indices] = (
            irls_weight_sums,
            FLOAT64_HESSIAN,
        )
        vectors[active_indices, GRADIENT], gram[active_indices] = gradient, hessian


def _build_padding_diagonal(information: FloatArray) -> FloatArray:
    """Return diagonal matrices with ones for the coordinates that are only padding in a training set."""
    return np.eye(information.shape[1]) * (information.diagonal(axis1=1, axis2=2) == 0)[:, None]


def _evaluate_batch(
    coordinates: CoordinateSystem, unit_counts: FloatArray, values: FloatArray, batch: LikelihoodBatch
) -> tuple[FloatArray, ...]:
    """Return the rows in `coordinates`, the fitted means, the losses, the weighted residuals and the IRLS weights."""
    rows = coordinates.transform_rows(batch.x)
    linear_predictors = (rows @ values[:, :, None])[..., 0] + batch.offset
    means = batch.family.apply_inverse_link(linear_predictors)
    losses, irls_weights = map(
        np.array, zip(*map(batch.compute_residuals_in_place, linear_predictors, batch.compute_weights(unit_counts)))
    )
    # `compute_residuals_in_place` has overwritten the linear predictors with the weighted residuals.
    return rows, means, losses, linear_predictors, irls_weights


def _compute_fisher_information(
    coordinates: CoordinateSystem, unit_counts: FloatArray, values: FloatArray, batch: LikelihoodBatch
) -> FloatArray:
    rows, *_, irls_weights = _evaluate_batch(coordinates, unit_counts, values, batch)
    return rows.mT * irls_weights[:, None] @ rows


def _compute_firth_derivatives(
    coordinates: CoordinateSystem,
    unit_counts: FloatArray,
    values: FloatArray,
    inverse_root: FloatArray,
    batch: LikelihoodBatch,
) -> tuple[FloatArray, ...]:
    """Return the losses, the IRLS weight sums, the gradients and the Hessians for one batch.

    Each row also counts as half an event and half a non-event, weighted by its leverage.
    """
    rows, means, losses, residuals, irls_weights = _evaluate_batch(coordinates, unit_counts, values, batch)
    leverage = np.square(rows @ inverse_root).sum(axis=2) * irls_weights
    gradient = ((residuals + leverage * (0.5 - means))[:, None] @ rows)[:, 0]
    return (
        losses,
        irls_weights.sum(axis=1),
        gradient,
        rows.mT * (irls_weights + leverage * means * (1 - means))[:, None] @ rows,
    )
