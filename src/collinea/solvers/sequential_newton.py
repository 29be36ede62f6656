"""Newton's method for fits that each have their own small design matrix, run in one compiled loop."""

from typing import Any, NamedTuple

import numpy as np

from collinea.core.arrays import FloatArray, IntArray
from collinea.core.compiled import as_int, inline_helper, kernel
from collinea.core.triangular import (
    add_scaled_vector,
    compute_column_gram,
    compute_dot_product,
    copy_upper_to_symmetric,
)
from collinea.solvers.glm_losses import compute_loss_and_residuals
from collinea.solvers.newton import (
    FLOAT64_HESSIAN,
    GRADIENT,
    LOCAL_HESSIAN,
    PARAMETERS,
    RUNNING,
    STEP,
    UNPENALISED_COUNT,
    allocate_newton_workspace,
    initialize_newton_state,
    take_newton_step,
)


class ResponseArrays(NamedTuple):
    """Per-row data, each fits × rows. A fit's weights sum to 1, and its padding rows have weight 0."""

    y: FloatArray
    saturated_terms: FloatArray
    offset: FloatArray
    weight: FloatArray


def solve_sequential_newton(
    loss_code: int,
    columns: FloatArray,
    response: ResponseArrays,
    newton_states: Any,
    penalty_schedules: FloatArray,
    priors: FloatArray,
    starts: FloatArray,
    batch_bounds: FloatArray | None = None,
) -> tuple[FloatArray, FloatArray]:
    """Return each fit's path (fits × settings × parameters) and its last Newton step (fits × parameters).

    `columns` is fits × parameters × rows. See `collinea.solvers.newton` for the other per-fit arguments.
    """
    fit_count, parameter_count, max_row_count = columns.shape
    paths = np.zeros((fit_count, penalty_schedules.shape[1], parameter_count))
    last_steps = np.zeros((fit_count, parameter_count))
    row_counts = (response.weight > 0).cumsum(axis=1).argmax(axis=1) + 1
    work = [
        np.empty((2, max_row_count)),
        np.empty((parameter_count, max_row_count)),
        *(np.empty((parameter_count, n), np.float32) for n in (max_row_count, parameter_count)),
    ]
    workspace: list[Any] = [*(array[0] for array in allocate_newton_workspace(1, parameter_count)), *work]
    _solve_sequential_kernel(
        loss_code,
        columns,
        *response,
        row_counts,
        newton_states,
        penalty_schedules,
        priors,
        starts,
        batch_bounds,
        paths,
        last_steps,
        *workspace,
    )
    return paths, last_steps


@inline_helper
def _compute_hessian(
    columns: FloatArray,
    root_weights: FloatArray,
    scaled: FloatArray,
    upper_triangle: FloatArray,
    hessian: FloatArray,
    use_float32: bool,
) -> None:
    """Set `hessian` to the Gram matrix of `columns` times `root_weights`. `scaled` and `upper_triangle` are scratch."""
    for j in range(len(columns)):
        target, source = scaled[j], columns[j]
        for i in range(len(root_weights)):
            target[i] = source[i] * root_weights[i]
    compute_column_gram(upper_triangle, scaled[: len(columns)], len(root_weights), use_float32)
    copy_upper_to_symmetric(upper_triangle, hessian, len(columns))


@kernel
def _solve_sequential_kernel(
    loss_code: int, columns: FloatArray, y: FloatArray, saturated_terms: FloatArray, offset: FloatArray,
    weight: FloatArray, row_counts: IntArray, newton_states: Any, penalty_schedules: FloatArray, priors: FloatArray,
    starts: FloatArray, batch_bounds: Any, paths: FloatArray, last_steps: FloatArray, vectors: FloatArray,
    hessian: FloatArray, cholesky: FloatArray, work: FloatArray, active: IntArray, row_work: FloatArray,
    scaled: FloatArray, scaled_float32: FloatArray, hessian_float32: FloatArray,
) -> None:  # fmt: skip
    parameters, gradient = vectors[PARAMETERS], vectors[GRADIENT]
    for m in range(len(newton_states)):
        state, z, n = newton_states[m], columns[m], row_counts[m]
        linear_predictor, irls_weight = row_work[0, :n], row_work[1, :n]
        bounds = None if batch_bounds is None else batch_bounds[m]
        initialize_newton_state(state, vectors, starts[m], starts[m], np.inf, bounds)
        hessian_size = as_int(0)
        for j in range(len(parameters)):
            for k in range(len(parameters)):
                hessian[j, k] = 0.0
        while state.status == RUNNING:
            # A path over direction counts reads only the directions in use. The Hessian covers a few more, so that it
            # can be reused at the next settings.
            used_count = (
                int(penalty_schedules[m, state.setting_index, UNPENALISED_COUNT])
                if state.first_penalised_index == len(parameters)
                else len(parameters)
            )
            if used_count > hessian_size:
                hessian_size, state.requested_hessian = (
                    min(used_count + used_count // 4 + 4, len(parameters)),
                    state.required_hessian,
                )
            for i in range(n):
                linear_predictor[i] = offset[m, i]
            for j in range(len(parameters)):
                if parameters[j] != 0:
                    add_scaled_vector(linear_predictor, parameters[j], z[j, :n])
            state.loss, _, state.mean_irls_weight = compute_loss_and_residuals(
                loss_code, linear_predictor, y[m, :n], saturated_terms[m, :n], weight[m, :n], irls_weight
            )
            for j in range(len(parameters)):
                gradient[j] = compute_dot_product(linear_predictor, z[j, :n]) if j < used_count else 0.0
            state.supplied_hessian = state.requested_hessian and max(state.requested_hessian, LOCAL_HESSIAN)
            for i in range(n if state.supplied_hessian else 0):
                irls_weight[i] = np.sqrt(irls_weight[i]) if irls_weight[i] > 1e-24 * state.mean_irls_weight else 0.0
            if state.supplied_hessian == FLOAT64_HESSIAN:
                _compute_hessian(z[:hessian_size], irls_weight, scaled, hessian, hessian, False)
            elif state.supplied_hessian:
                _compute_hessian(z[:hessian_size], irls_weight, scaled_float32, hessian_float32, hessian, True)
            take_newton_step(
                state, vectors, hessian, cholesky, work, active, penalty_schedules[m], priors[m], bounds, paths[m]
            )
        for j in range(len(parameters)):
            last_steps[m, j] = vectors[STEP, j]
