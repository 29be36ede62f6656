"""Proximal Newton steps along a path of penalty settings, for one fit.

The caller evaluates the loss and its gradient at `vectors[PARAMETERS]`, and `take_newton_step` updates those
parameters. Each step minimises a quadratic model by the active-set method. Only the gradient must be exact: the Hessian
may be stale, in single precision or from a similar fit, and the state requests a better one when needed.

The parameters are the intercept, the other unpenalised ones, and from index `state.first_penalised_index` the penalised
ones. `state` is a record of `NEWTON_STATE_DTYPE`. See `collinea.solvers.active_set` for `cholesky`, `work`, `active`
and `bounds`.
"""

import math
from typing import Any

import numpy as np

from collinea.core.arrays import FloatArray, IntArray
from collinea.core.compiled import as_int, inline_helper, kernel
from collinea.core.triangular import add_scaled_vector, compute_dot_product, solve_forward
from collinea.solvers.active_set import (
    INACTIVE_VALUES,
    LOWER,
    UPPER,
    WORKSPACE_ROW_COUNT,
    factorize_active_set,
    initialize_coefficient,
    solve_active_set,
)

SHARED_HESSIAN, LOCAL_HESSIAN, FLOAT64_HESSIAN = 1, 2, 3
"""Hessian quality levels: from a similar fit; at this fit's parameters; and the latter in double precision."""
RUNNING, DONE, SEPARATED, TOO_MANY_TERMS, FAILED = range(5)
THRESHOLD, RIDGE, UNPENALISED_COUNT, PATH_POSITION = range(4)
"""Columns of a penalty schedule, which has one row per setting. Warm starts extrapolate in `PATH_POSITION`."""
_HISTORY_LENGTH = 4
(
    PARAMETERS,
    GRADIENT,
    STEP,
    _ACCEPTED_PARAMETERS,
    _HESSIAN_PRODUCT,
    _ANCHOR_PARAMETERS,
    _ANCHOR_PRODUCT,
    _RHS,
    _HISTORY_START,
) = range(9)
VECTOR_COUNT = _HISTORY_START + 2 * _HISTORY_LENGTH
"""Number of rows of `vectors`, the per-fit array that the constants above index.

A product is the quadratic model's matrix times the parameters. The anchor is where the Hessian was evaluated. The
history is a ring buffer of the latest solutions, each followed by its gradient.
"""

NEWTON_STATE_DTYPE = np.dtype(
    # Set once by the caller.
    [(name, np.int64) for name in ("first_penalised_index", "is_sparse", "max_terms", "detects_separation")]
    + [
        (name, np.float64)
        for name in (
            "tolerance",
            "hessian_refresh_interval",
            "reference_irls_weight",
            "min_contraction_rate",
            "row_count",
        )
    ]
    # Set by the caller at each evaluation.
    + [("loss", np.float64), ("mean_irls_weight", np.float64), ("supplied_hessian", np.int64)]
    # Read by the caller.
    + [(name, np.int64) for name in ("status", "setting_index", "requested_hessian")]
    # Solver state. The caller initialises `required_hessian`.
    + [
        (name, np.int64)
        for name in (
            "required_hessian",
            "current_hessian",
            "active_count",
            "unpenalised_count",
            "iteration_count",
            "hessian_age",
            "solved_count",
            "is_warm_start",
            "has_hessian_product",
        )
    ]
    + [(name, np.float64) for name in ("objective", "previous_step_norm", "contraction_rate", "hessian_ridge")]
)
"""The scalar state of one fit.

- `first_penalised_index`: index of the first penalised parameter.
- `is_sparse`: whether there is an L1 penalty.
- `max_terms`: maximum number of active penalised parameters.
- `detects_separation`: whether to detect separation.
- `tolerance`: convergence tolerance, for a held-out loss if `row_count` is nonzero and otherwise for the linear
  predictors.
- `hessian_refresh_interval`: number of evaluations after which the Hessian is refreshed.
- `reference_irls_weight`: reference IRLS weight, against which a direction is judged flat.
- `min_contraction_rate`: added to the estimated contraction rate. It is 1 if no Hessian is exact, so that convergence
  is only linear.
- `row_count`: row count for the held-out tolerance, or 0.
- `loss`, `mean_irls_weight`: mean loss and mean IRLS weight at the current parameters.
- `supplied_hessian`: quality level of the Hessian that this evaluation supplied, or 0 for none.
- `status`: `RUNNING`, or the reason for stopping.
- `setting_index`: index of the current row of the penalty schedule.
- `requested_hessian`: Hessian quality requested from the next evaluation, or 0 for none.
- `required_hessian`, `current_hessian`: Hessian quality required for convergence, and that of the Hessian in use.
- `active_count`, `unpenalised_count`: numbers of active parameters, and of unpenalised parameters in use.
- `iteration_count`: evaluations at the current setting.
- `hessian_age`: unconverged steps since the Hessian was refreshed.
- `solved_count`: number of settings solved, for the warm-start history.
- `is_warm_start`: whether the parameters are a warm start and not the result of a Newton step.
- `has_hessian_product`: whether `vectors[_HESSIAN_PRODUCT]` is current.
- `objective`: penalised objective at the last accepted parameters.
- `previous_step_norm`: norm of the previous step in the quadratic model, or 0 if it is not comparable.
- `contraction_rate`: last measured ratio of consecutive step norms.
- `hessian_ridge`: ridge term currently included in the Hessian's diagonal.
"""

_MAX_ITERATIONS = 300
_MAX_HESSIAN_REUSE_STEP = 0.1
"""A step that changes the linear predictors by more than this (weighted RMS) requires a new Hessian."""
_MAX_CONTRACTION_RATE = 0.35
_MAX_REFACTORED_COLUMNS, _RIDGE_REUSE_TOLERANCE = 64, 0.15
"""Above this active count, a factor is reused until the relative error of its ridge term exceeds this tolerance."""
_SEPARATION_CURVATURE_RATIO = 1e-10
"""Curvature along a long step, relative to `reference_irls_weight`, below which the fit is separated."""
_EXTRAPOLATION_CURVATURE_RATIO, _EXTRAPOLATION_STEPS = 0.02, 5.0
"""Relative curvature along a step below which, if it is still falling, this many extra steps are taken at once."""
_UNREACHABLE_THRESHOLD = 1e100


@inline_helper
def _add_prior(
    prior: FloatArray, parameters: FloatArray, gradient: FloatArray, hessian: FloatArray, update_hessian: bool
) -> float:
    """Add the Gaussian priors to `gradient` and optionally `hessian`, and return half their sum of squares.

    Each row of `prior` holds the weights of a linear combination of the parameters, followed by its target value.
    """
    parameter_count, loss = len(parameters), 0.0
    for row in prior:
        residual = row[parameter_count] - compute_dot_product(row[:parameter_count], parameters)
        loss += residual * residual / 2
        add_scaled_vector(gradient, residual, row[:parameter_count])
        for j in range(parameter_count if update_hessian else 0):
            add_scaled_vector(hessian[j], row[j], row[:parameter_count])
    return loss


@inline_helper
def _compute_penalty(penalised_parameters: FloatArray, setting: FloatArray) -> float:
    total = 0.0
    for j in range(len(penalised_parameters)):
        total += abs(penalised_parameters[j]) * (setting[THRESHOLD] + setting[RIDGE] / 2 * abs(penalised_parameters[j]))
    return total


@inline_helper
def _copy_vector(target: FloatArray, source: FloatArray) -> None:
    for j in range(len(target)):
        target[j] = source[j]


@inline_helper
def _multiply_by_hessian(hessian: FloatArray, parameters: FloatArray, product: FloatArray) -> None:
    for j in range(len(parameters)):
        product[j] = 0.0
    for j in range(len(parameters)):
        if parameters[j] != 0:
            add_scaled_vector(product, parameters[j], hessian[j])


@kernel
def _factorize_hessian(
    state: Any,
    parameters: FloatArray,
    hessian: FloatArray,
    cholesky: FloatArray,
    work: FloatArray,
    active: IntArray,
    bounds: Any,
) -> None:
    """Rebuild the active set from `parameters` and factorise its Hessian. Small pivots request a float64 Hessian."""
    inverse_diagonal, signs, values, column_norms, active_count = work[0], work[1], work[2], work[3], as_int(0)
    for j in range(len(parameters)):
        column_norms[j], is_penalised = math.sqrt(hessian[j, j]), j >= state.first_penalised_index
        if bounds is not None:
            active_count = initialize_coefficient(bounds, j, parameters[j], active_count, active, work)
        elif j < state.unpenalised_count or (is_penalised and (parameters[j] != 0 or not state.is_sparse)):
            active[active_count], values[active_count] = j, parameters[j]
            signs[active_count] = math.copysign(1.0, parameters[j]) if is_penalised and state.is_sparse else 0.0
            active_count += 1
    factorize_active_set(hessian, np.float64(0.0), active_count, active, cholesky, inverse_diagonal)
    for a in range(active_count):
        if not inverse_diagonal[a] * column_norms[active[a]] < 100:
            state.required_hessian = FLOAT64_HESSIAN
    state.active_count = active_count


@kernel
def _minimize_quadratic_model(
    state: Any,
    vectors: FloatArray,
    hessian: FloatArray,
    cholesky: FloatArray,
    work: FloatArray,
    active: IntArray,
    setting: FloatArray,
    bounds: Any,
) -> float:
    """Move the parameters to the quadratic model's minimum, and update the gradient to the model's gradient there.

    Return the squared norm of the step under the model's matrix, which is left multiplied by the step in
    `vectors[_RHS]`.
    """
    parameters, gradient, step, product, rhs = (
        vectors[PARAMETERS],
        vectors[GRADIENT],
        vectors[STEP],
        vectors[_HESSIAN_PRODUCT],
        vectors[_RHS],
    )
    if not state.has_hessian_product:
        _multiply_by_hessian(hessian, parameters, product)
    state.has_hessian_product = 1
    for j in range(len(parameters)):
        rhs[j] = (
            gradient[j] + product[j] - (setting[RIDGE] * parameters[j] if j >= state.first_penalised_index else 0.0)
        )
    threshold, jitter = setting[THRESHOLD] if state.is_sparse else _UNREACHABLE_THRESHOLD, 1e-12
    while True:
        active_count = solve_active_set(
            hessian, rhs, threshold, np.float64(0.0), bounds, state.active_count, active, cholesky, work
        )
        if active_count >= 0:
            break
        # Nearly duplicate columns made the factor inaccurate. Damping changes the steps but not their fixed point.
        if jitter > 1:
            state.status = FAILED
            return 0.0
        for j in range(len(parameters)):
            damping = jitter * hessian[j, j]
            hessian[j, j], product[j], rhs[j] = (
                hessian[j, j] + damping,
                product[j] + damping * parameters[j],
                rhs[j] + damping * parameters[j],
            )
        _factorize_hessian(state, parameters, hessian, cholesky, work, active, bounds)
        jitter *= 100
    state.active_count, squared_norm = active_count, 0.0
    for j in range(len(parameters)):
        inactive_value = 0.0 if bounds is None else work[INACTIVE_VALUES, j]
        step[j], parameters[j] = inactive_value - parameters[j], inactive_value
    for a in range(active_count):
        parameters[active[a]] = work[2, a]
        step[active[a]] += work[2, a]
    _multiply_by_hessian(hessian, step, rhs)
    for j in range(len(parameters)):
        squared_norm += step[j] * rhs[j]
        product[j] += rhs[j]
        gradient[j] -= rhs[j] - (state.hessian_ridge * step[j] if j >= state.first_penalised_index else 0.0)
    return max(squared_norm, 0.0)


@inline_helper
def _update_quadratic_model(
    state: Any,
    vectors: FloatArray,
    hessian: FloatArray,
    cholesky: FloatArray,
    work: FloatArray,
    active: IntArray,
    setting: FloatArray,
    bounds: Any,
) -> float:
    """Update the model for a new Hessian or setting, and return the remaining relative error of its ridge term."""
    ridge, anchor = setting[RIDGE], vectors[_ANCHOR_PARAMETERS]
    if state.supplied_hessian:
        # Inflate the diagonal, since rounding could make the matrix indefinite. An all-zero column gets a unit
        # diagonal, which leaves its parameter unchanged.
        for j in range(len(hessian)):
            hessian[j, j] = (
                hessian[j, j] * (1 + (1e-13 if state.supplied_hessian == FLOAT64_HESSIAN else 1e-6))
                if hessian[j, j] > 0
                else 1.0
            )
        state.current_hessian, state.hessian_age, state.hessian_ridge, state.contraction_rate = (
            state.supplied_hessian,
            0,
            0.0,
            0.1 * (state.supplied_hessian == SHARED_HESSIAN),
        )
    ridge_error = abs(ridge - state.hessian_ridge) / max(state.hessian_ridge, 1e-300)
    if not (
        state.supplied_hessian
        or state.unpenalised_count != setting[UNPENALISED_COUNT]
        or ridge_error > _RIDGE_REUSE_TOLERANCE * (state.active_count > _MAX_REFACTORED_COLUMNS)
    ):
        return ridge_error
    for j in range(state.first_penalised_index, len(hessian)):
        hessian[j, j] += ridge - state.hessian_ridge
        vectors[_ANCHOR_PRODUCT, j] += (ridge - state.hessian_ridge) * anchor[j]
    state.hessian_ridge, state.unpenalised_count, state.has_hessian_product = ridge, int(setting[UNPENALISED_COUNT]), 0
    _factorize_hessian(state, vectors[PARAMETERS], hessian, cholesky, work, active, bounds)
    return 0.0


@inline_helper
def _compute_hessian_drift(state: Any, vectors: FloatArray) -> float:
    """Return the weighted RMS change in the linear predictors since the anchor, about the Hessian's relative error."""
    total = 0.0
    for j in range(vectors.shape[1]):
        displacement = vectors[PARAMETERS, j] - vectors[_ANCHOR_PARAMETERS, j]
        total += displacement * (
            vectors[_HESSIAN_PRODUCT, j]
            - vectors[_ANCHOR_PRODUCT, j]
            - state.hessian_ridge * displacement * (j >= state.first_penalised_index)
        )
    return math.sqrt(max(total, 0.0) / state.mean_irls_weight)


@inline_helper
def _extrapolate_warm_start(state: Any, vectors: FloatArray, penalty_schedule: FloatArray) -> bool:
    """Set the parameters and gradient by Lagrange extrapolation of the latest solutions to the current setting.

    Return whether more than one solution was used.
    """
    current, order, state.has_hessian_product = state.setting_index, as_int(1), 0
    spacing = penalty_schedule[current, PATH_POSITION] - penalty_schedule[current - 1, PATH_POSITION]
    # A sparse path has a knot wherever a column enters or leaves, which a high-degree polynomial would amplify.
    while order < min(state.solved_count, _HISTORY_LENGTH - state.is_sparse):
        if (
            not 0.4
            < (penalty_schedule[current - order, PATH_POSITION] - penalty_schedule[current - order - 1, PATH_POSITION])
            / spacing
            < 2.5
        ):
            break
        order += 1
    for j in range(vectors.shape[1]):
        vectors[PARAMETERS, j] = vectors[GRADIENT, j] = 0.0
    for past in range(current - order, current):
        weight = 1.0
        for other in range(current - order, current):
            if other != past:
                weight *= (penalty_schedule[current, PATH_POSITION] - penalty_schedule[other, PATH_POSITION]) / (
                    penalty_schedule[past, PATH_POSITION] - penalty_schedule[other, PATH_POSITION]
                )
        add_scaled_vector(vectors[PARAMETERS], weight, vectors[_HISTORY_START + 2 * (past % _HISTORY_LENGTH)])
        add_scaled_vector(vectors[GRADIENT], weight, vectors[_HISTORY_START + 2 * (past % _HISTORY_LENGTH) + 1])
    return order > 1


@kernel
def take_newton_step(
    state: Any, vectors: FloatArray, hessian: FloatArray, cholesky: FloatArray, work: FloatArray, active: IntArray,
    penalty_schedule: FloatArray, prior: FloatArray, bounds: Any, path: FloatArray,
) -> None:  # fmt: skip
    """Take one Newton step from the caller's evaluation, or backtrack if the objective increased.

    `vectors[GRADIENT]` must hold the gradient of the negated mean loss, and `state.mean_irls_weight` the mean IRLS
    weight. A converged solution, or the last parameters of a separated fit, is stored in `path` (settings ×
    parameters).
    """
    parameters, accepted_parameters, setting = (
        vectors[PARAMETERS],
        vectors[_ACCEPTED_PARAMETERS],
        penalty_schedule[state.setting_index],
    )
    loss = state.loss + _add_prior(prior, parameters, vectors[GRADIENT], hessian, state.supplied_hessian > 0)
    objective = loss + _compute_penalty(parameters[state.first_penalised_index :], setting)
    state.iteration_count, state.mean_irls_weight = state.iteration_count + 1, max(state.mean_irls_weight, 1e-300)
    if state.iteration_count > _MAX_ITERATIONS:
        state.status = FAILED
        return
    rounding_error = (1e-11 + 1e-8 * state.min_contraction_rate) * abs(state.objective)
    if not objective <= state.objective + rounding_error + 1e-13 * min(
        state.mean_irls_weight, 100 * state.reference_irls_weight
    ):
        backtrack_fraction = 0.0 if state.is_warm_start else 0.5 if objective < 10 * abs(state.objective) else 0.1
        for j in range(len(parameters)):
            parameters[j] = accepted_parameters[j] + backtrack_fraction * (parameters[j] - accepted_parameters[j])
        state.objective = np.inf if state.is_warm_start else state.objective
        state.requested_hessian, state.is_warm_start, state.previous_step_norm, state.has_hessian_product = (
            max(state.required_hessian, LOCAL_HESSIAN),
            0,
            0.0,
            0,
        )
        return
    _copy_vector(accepted_parameters, parameters)
    state.objective, state.is_warm_start = objective, 0
    ridge_error = _update_quadratic_model(state, vectors, hessian, cholesky, work, active, setting, bounds)
    step_norm = math.sqrt(_minimize_quadratic_model(state, vectors, hessian, cholesky, work, active, setting, bounds))
    for j in range(len(parameters) if state.supplied_hessian else 0):
        vectors[_ANCHOR_PARAMETERS, j], vectors[_ANCHOR_PRODUCT, j] = (
            accepted_parameters[j],
            vectors[_HESSIAN_PRODUCT, j] - vectors[_RHS, j],
        )
    step_tolerance = _compute_step_tolerance(state, vectors, step_norm, cholesky, work, active)
    if state.status == FAILED or not _check_convergence(state, vectors, step_norm, ridge_error, step_tolerance):
        if state.status == SEPARATED:
            _copy_vector(path[state.setting_index], parameters)
        return

    _copy_vector(path[state.setting_index], parameters)
    _copy_vector(vectors[_HISTORY_START + 2 * (state.setting_index % _HISTORY_LENGTH)], parameters)
    _copy_vector(vectors[_HISTORY_START + 2 * (state.setting_index % _HISTORY_LENGTH) + 1], vectors[GRADIENT])
    if state.is_sparse and state.active_count - state.unpenalised_count > state.max_terms:
        state.status = TOO_MANY_TERMS
        return
    state.setting_index, state.solved_count, state.iteration_count, state.previous_step_norm = (
        state.setting_index + 1,
        state.solved_count + 1,
        0,
        0.0,
    )
    if state.setting_index == len(penalty_schedule):
        state.status = DONE
        return
    setting = penalty_schedule[state.setting_index]
    state.objective, state.is_warm_start = (
        loss + _compute_penalty(accepted_parameters[state.first_penalised_index :], setting),
        1,
    )
    # Minimising the model from the extrapolated parameters finds the correct active set even beyond a knot.
    if (
        not _extrapolate_warm_start(state, vectors, penalty_schedule) or state.is_sparse
    ) and state.unpenalised_count == setting[UNPENALISED_COUNT]:
        _minimize_quadratic_model(state, vectors, hessian, cholesky, work, active, setting, bounds)
    state.requested_hessian = (
        state.required_hessian
        if state.hessian_age + 1 >= state.hessian_refresh_interval or state.current_hessian < state.required_hessian
        else 0
    )


@inline_helper
def _compute_step_tolerance(
    state: Any, vectors: FloatArray, step_norm: float, cholesky: FloatArray, work: FloatArray, active: IntArray
) -> float:
    """Return the convergence tolerance for a step, in the quadratic model's norm.

    If `state.row_count` is set, the tolerance limits the error of a held-out loss. That error is the parameter error
    times the held-out gradient, which is estimated as the training gradient plus sampling noise.
    """
    if not state.row_count:
        return state.tolerance * math.sqrt(
            min(state.mean_irls_weight, max(abs(state.loss), 1e-3 * state.mean_irls_weight))
        )
    whitened_gradient = work[7, : state.active_count]
    for a in range(state.active_count):
        whitened_gradient[a] = vectors[GRADIENT, active[a]]
    solve_forward(cholesky, work[0], state.active_count, whitened_gradient)
    # Held-out rows also vary in directions where the training rows have little curvature, and the step lies there.
    out_of_sample_factor = (
        compute_dot_product(vectors[STEP], vectors[STEP])
        / max(step_norm * step_norm, 1e-300)
        * (state.active_count / state.row_count) ** 2
    )
    leverage = max(
        1.0,
        state.active_count / (state.row_count * min(state.mean_irls_weight, 1.0)),
        out_of_sample_factor * state.row_count,
    )
    gradient_norm = math.sqrt(
        compute_dot_product(whitened_gradient, whitened_gradient)
        + max(1.0, 2 * state.loss) * leverage * 10 / state.row_count
    )
    # With few rows, one outlying row can account for most of the loss.
    gradient_norm *= 1 + (300 / state.row_count) ** 3
    # Noise adds about 0.5 to the loss, however large the counts are.
    loss = abs(state.loss) + 0.1 * min(state.reference_irls_weight, 1.0)
    return state.tolerance * min(loss / gradient_norm, 50 * math.sqrt(state.mean_irls_weight))


@inline_helper
def _check_convergence(
    state: Any, vectors: FloatArray, step_norm: float, ridge_error: float, step_tolerance: float
) -> bool:
    """Return whether the error remaining after the last step is within `step_tolerance`.

    If not, detect separation, accelerate slowly converging steps, and set the Hessian request in
    `state.requested_hessian`.
    """
    unpenalised_step_squared = compute_dot_product(
        vectors[STEP, : state.first_penalised_index], vectors[STEP, : state.first_penalised_index]
    )
    flat_curvature, predictor_change = (
        _SEPARATION_CURVATURE_RATIO * state.reference_irls_weight,
        step_norm / math.sqrt(state.mean_irls_weight),
    )
    measured_rate, state.previous_step_norm = (
        step_norm / state.previous_step_norm if state.previous_step_norm else 0.0,
        step_norm,
    )
    if measured_rate and not state.supplied_hessian:
        state.contraction_rate = measured_rate
    rate = (
        2 * measured_rate
        if measured_rate and not state.supplied_hessian
        else max(2 * state.contraction_rate, 3 * _compute_hessian_drift(state, vectors) + ridge_error)
    )
    # Under separation, the steps stay long while the curvature along them vanishes.
    if (
        is_flat := state.detects_separation > 0
        and step_norm * step_norm < 1e5 * flat_curvature * unpenalised_step_squared
        and unpenalised_step_squared > 1e-14
    ):
        state.required_hessian = FLOAT64_HESSIAN
        if (
            state.supplied_hessian == FLOAT64_HESSIAN
            and step_norm * step_norm < flat_curvature * unpenalised_step_squared
        ):
            state.status = SEPARATED
            return False
    has_stalled = measured_rate > 0.95 and state.supplied_hessian == FLOAT64_HESSIAN and predictor_change < 1e-8
    if state.current_hessian >= state.required_hessian and (
        has_stalled or (step_norm * min(rate + state.min_contraction_rate, 10.0) <= step_tolerance and not is_flat)
    ):
        return True
    state.hessian_age += 1
    if state.min_contraction_rate and 0.5 < measured_rate < 1.1 and predictor_change < _MAX_HESSIAN_REUSE_STEP / 20:
        # Aitken extrapolation to the limit of a linearly converging sequence.
        add_scaled_vector(vectors[PARAMETERS], measured_rate / max(1 - measured_rate, 0.05), vectors[STEP])
        state.previous_step_norm = 0.0
    elif (
        state.detects_separation
        and state.supplied_hessian
        and 0.5 < measured_rate < 0.7
        and step_norm * step_norm
        < _EXTRAPOLATION_CURVATURE_RATIO * state.reference_irls_weight * unpenalised_step_squared
    ):
        # Each Newton step moves the linear predictors of separated rows by 1, which divides the step norm by √e.
        add_scaled_vector(vectors[PARAMETERS], _EXTRAPOLATION_STEPS, vectors[STEP])
        state.previous_step_norm, state.has_hessian_product = 0.0, 0
    if (
        measured_rate > _MAX_CONTRACTION_RATE
        and state.hessian_age <= 2
        and predictor_change < _MAX_HESSIAN_REUSE_STEP / 10
    ):
        # Even a fresh Hessian of this quality converges too slowly.
        state.required_hessian = min(state.current_hessian + 1, FLOAT64_HESSIAN)
    needs_refresh = (
        measured_rate > _MAX_CONTRACTION_RATE
        or predictor_change > _MAX_HESSIAN_REUSE_STEP
        or state.hessian_age >= state.hessian_refresh_interval
        or state.current_hessian < state.required_hessian
        or is_flat
    )
    state.requested_hessian = state.required_hessian if needs_refresh else 0
    return False


def allocate_newton_workspace(
    fit_count: int, parameter_count: int
) -> tuple[FloatArray, FloatArray, FloatArray, FloatArray, IntArray]:
    """Return the `vectors`, `hessian`, `cholesky`, `work` and `active` of `take_newton_step`, one per fit."""
    hessian = np.empty((fit_count, parameter_count, parameter_count))
    cholesky = np.empty((fit_count, parameter_count, parameter_count))
    active = np.empty((fit_count, parameter_count), np.int64)
    return (
        np.zeros((fit_count, VECTOR_COUNT, parameter_count)),
        hessian,
        cholesky,
        np.empty((fit_count, WORKSPACE_ROW_COUNT, parameter_count)),
        active,
    )


@kernel
def initialize_newton_state(
    state: Any, vectors: FloatArray, start: FloatArray, fallback: FloatArray, max_start_objective: float, bounds: Any
) -> None:
    """Reset `state` to the first setting, with the parameters at `start` clipped to `bounds`.

    If the objective there exceeds `max_start_objective`, the first step restarts from `fallback`.
    """
    _copy_vector(vectors[PARAMETERS], start)
    _copy_vector(vectors[_ACCEPTED_PARAMETERS], fallback)
    if bounds is not None:
        for vector_index in (PARAMETERS, _ACCEPTED_PARAMETERS):
            for j in range(len(start)):
                vectors[vector_index, j] = min(max(vectors[vector_index, j], bounds[LOWER, j]), bounds[UPPER, j])
    state.status = state.setting_index = state.current_hessian = state.active_count = state.iteration_count = (
        state.solved_count
    ) = 0
    state.objective, state.is_warm_start, state.previous_step_norm, state.requested_hessian = (
        max_start_objective,
        1,
        0.0,
        state.required_hessian,
    )
