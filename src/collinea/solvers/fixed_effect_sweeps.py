"""Fixed effects of a GLM, fitted one factor at a time for a given linear predictor.

`levels` is factors × rows, and is unsigned so that indexing needs no negative-index check. Each sweep function updates
`effects` in place, leaves the weighted residuals in `work[0]` and the IRLS weights in `work[1]`, and returns the loss
and whether the effects converged. `sums` is scratch space with one column per level.
"""

import math

from collinea.core.arrays import FloatArray, IntArray
from collinea.core.compiled import inline_helper, kernel
from collinea.solvers.glm_losses import compute_loss_and_residuals

MAX_EFFECT_STEP = 2.0
_STEP_TOLERANCE = 1e-12
_MAX_SWEEPS = 25
_MIN_SCALING_RATIO = 1e-9
_MAX_TOTAL_STEP = 100.0
"""Effects that move further than this may have started from overflowed means, and do not count as converged."""


@kernel
def sweep_effects_by_newton(
    loss_code: int,
    linear_predictor: FloatArray,
    y: FloatArray,
    saturated_terms: FloatArray,
    weight: FloatArray,
    levels: IntArray,
    effects: FloatArray,
    work: FloatArray,
    sums: FloatArray,
) -> tuple[float, bool]:
    """Fit the effects by a clipped Newton step for each level."""
    converged_factor_count, loss = (
        0,
        _evaluate_loss(loss_code, linear_predictor, y, saturated_terms, weight, levels, effects, work),
    )
    for iteration in range(_MAX_SWEEPS * len(levels)):
        for k in range(2):
            _clear_totals(sums[k])
            _add_by_level(sums[k], work[k], levels[iteration % len(levels)])
        max_step = 0.0
        for level in range(len(effects)):
            if sums[1, level] > 0:
                step = min(max(sums[0, level] / sums[1, level], -MAX_EFFECT_STEP), MAX_EFFECT_STEP)
                effects[level], max_step = effects[level] + step, max(max_step, abs(step))
        loss, converged_factor_count = (
            _evaluate_loss(loss_code, linear_predictor, y, saturated_terms, weight, levels, effects, work),
            (converged_factor_count + 1) * (max_step <= _STEP_TOLERANCE),
        )
        if converged_factor_count == len(levels):
            break
    return loss, converged_factor_count == len(levels)


@kernel
def sweep_effects_by_scaling(
    loss_code: int,
    linear_predictor: FloatArray,
    y: FloatArray,
    saturated_terms: FloatArray,
    weight: FloatArray,
    levels: IntArray,
    effects: FloatArray,
    work: FloatArray,
    sums: FloatArray,
) -> tuple[float, bool]:
    """Fit the effects by iterative proportional fitting, which scales each level's means to its total count."""
    counts, means, observed_totals, ratios, fitted_totals = work[0], work[1], sums[0], sums[1], sums[2]
    _evaluate_loss(loss_code, linear_predictor, y, saturated_terms, weight, levels, effects, work)
    for i in range(len(y)):
        counts[i] = weight[i] * y[i]
    for k in range(3):
        _clear_totals(sums[k])
    for factor_levels in levels:
        _add_by_level(observed_totals, counts, factor_levels)
    _add_by_level(fitted_totals, means, levels[0])
    converged_factor_count, total_step = 0, 0.0
    for iteration in range(_MAX_SWEEPS * len(levels)):
        max_step = 0.0
        for level in range(len(effects)):
            if fitted_totals[level] > 0:
                ratios[level], fitted_totals[level] = (
                    max(observed_totals[level] / fitted_totals[level], _MIN_SCALING_RATIO),
                    0.0,
                )
                step = math.log(ratios[level])
                effects[level], max_step = effects[level] + step, max(max_step, abs(step))
        # An unclipped update fits a factor exactly, and it stays converged until another factor changes.
        converged_factor_count = (
            converged_factor_count + 1
            if max_step <= _STEP_TOLERANCE
            else 1 * (max_step < -math.log(_MIN_SCALING_RATIO))
        )
        total_step += max_step
        if converged_factor_count == len(levels):
            break
        current_levels, next_levels = levels[iteration % len(levels)], levels[(iteration + 1) % len(levels)]
        for i in range(len(means)):
            means[i] *= ratios[current_levels[i]]
            fitted_totals[next_levels[i]] += means[i]
    loss = _evaluate_loss(loss_code, linear_predictor, y, saturated_terms, weight, levels, effects, work)
    return loss, converged_factor_count == len(levels) and total_step < _MAX_TOTAL_STEP


@inline_helper
def _evaluate_loss(
    loss_code: int, linear_predictor: FloatArray, y: FloatArray, saturated_terms: FloatArray, weight: FloatArray,
    levels: IntArray, effects: FloatArray, work: FloatArray,
) -> float:  # fmt: skip
    """Return the loss with `effects` added to the linear predictor. Store residuals and IRLS weights in `work`."""
    full_predictor = work[0]
    for i in range(len(linear_predictor)):
        full_predictor[i] = linear_predictor[i]
    for factor_levels in levels:
        for i in range(len(linear_predictor)):
            full_predictor[i] += effects[factor_levels[i]]
    return compute_loss_and_residuals(loss_code, full_predictor, y, saturated_terms, weight, work[1])[0]


@inline_helper
def _clear_totals(totals: FloatArray) -> None:
    for level in range(len(totals)):
        totals[level] = 0.0


@inline_helper
def _add_by_level(totals: FloatArray, values: FloatArray, factor_levels: IntArray) -> None:
    for i in range(len(values)):
        totals[factor_levels[i]] += values[i]
