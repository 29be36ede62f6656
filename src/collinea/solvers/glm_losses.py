"""Binomial and Poisson losses (half the deviance) over many rows, in loops that the compiler can vectorise."""

import math
from typing import Any

import numpy as np

from collinea.core.arrays import FloatArray
from collinea.core.compiled import compute_power_of_two, fused_multiply_add, inline_helper, kernel, use_widest_vectors
from collinea.families.loss_codes import POISSON_LOSS

_LOG_2_HIGH, _LOG_2_LOW = 0.6931471805599453, 2.3190468138462996e-17
_EXP_SERIES = tuple(1 / math.factorial(k) for k in range(14))
_LOG_SERIES = tuple(2 / k for k in range(1, 22, 2))
_MAX_EXPONENT = 600.0
"""Clip on exponents, low enough that sums cannot overflow. A Newton step that reaches it is rejected anyway."""


@inline_helper
def _evaluate_polynomial(coefficients: Any, x: float) -> float:
    """Evaluate a polynomial whose `coefficients` start with the constant term.

    Horner's rule is split into two independent chains of alternate terms, for instruction-level parallelism.
    """
    square, leading_chain, trailing_chain = x * x, coefficients[-1], coefficients[-2]
    for k in range(len(coefficients) - 3, 1, -1):
        leading_chain, trailing_chain = trailing_chain, fused_multiply_add(leading_chain, square, coefficients[k])
    return fused_multiply_add(
        x, fused_multiply_add(x, fused_multiply_add(leading_chain, x, trailing_chain), coefficients[1]), coefficients[0]
    )


@inline_helper
def _compute_exp(x: Any) -> float:
    x = min(max(x, -_MAX_EXPONENT), _MAX_EXPONENT)
    exponent = np.rint(x * (1 / _LOG_2_HIGH))
    remainder = fused_multiply_add(exponent, -_LOG_2_LOW, fused_multiply_add(exponent, -_LOG_2_HIGH, x))
    return _evaluate_polynomial(_EXP_SERIES, remainder) * compute_power_of_two(np.int32(exponent))


@inline_helper
def _compute_log1p(x: float) -> float:
    """Return log(1 + x) for x in [0, 1] by the atanh series. Above √2 − 1, 1 + x is halved first."""
    halved = 1.0 if x > math.sqrt(2) - 1 else 0.0
    ratio = (x - halved) / (x + 2 + halved)
    return _evaluate_polynomial(_LOG_SERIES, ratio * ratio) * ratio + halved * _LOG_2_HIGH


@kernel
def compute_loss_and_residuals(
    loss_code: int,
    linear_predictor: FloatArray,
    y: FloatArray,
    saturated_terms: FloatArray,
    weight: FloatArray,
    irls_weight: FloatArray,
) -> tuple[float, float, float]:
    """Overwrite `linear_predictor` with the weighted residuals, and fill `irls_weight`, including the row weights.

    `loss_code` is `Family.loss_code`, and `saturated_terms` comes from `Family.compute_saturated_terms`. Return
    the total loss, the sum of the weighted residuals and the sum of the IRLS weights.
    """
    use_widest_vectors()
    loss = residual_sum = irls_weight_sum = 0.0
    if loss_code == POISSON_LOSS:
        for i in range(len(linear_predictor)):
            mean = _compute_exp(linear_predictor[i])
            loss += weight[i] * fused_multiply_add(y[i], saturated_terms[i] - linear_predictor[i], mean - y[i])
            linear_predictor[i], irls_weight[i] = weight[i] * (y[i] - mean), weight[i] * mean
            residual_sum, irls_weight_sum = residual_sum + linear_predictor[i], irls_weight_sum + irls_weight[i]
        return loss, residual_sum, irls_weight_sum
    # A separate loop lets the processor pipeline more rows.
    for i in range(len(linear_predictor)):
        irls_weight[i] = _compute_exp(-abs(linear_predictor[i]))
    for i in range(len(linear_predictor)):
        odds = irls_weight[i]
        larger_probability, is_likely = 1 / (1 + odds), linear_predictor[i] >= 0
        smaller_probability, unlikely_outcome = odds * larger_probability, 1 - y[i] if is_likely else y[i]
        loss += weight[i] * (_compute_log1p(odds) + unlikely_outcome * abs(linear_predictor[i]))
        linear_predictor[i] = weight[i] * (
            smaller_probability - unlikely_outcome if is_likely else unlikely_outcome - smaller_probability
        )
        irls_weight[i] = weight[i] * larger_probability * smaller_probability
        residual_sum, irls_weight_sum = residual_sum + linear_predictor[i], irls_weight_sum + irls_weight[i]
    return loss, residual_sum, irls_weight_sum


@kernel
def accumulate_losses(
    loss_code: int,
    linear_predictors: FloatArray,
    y: FloatArray,
    saturated_terms: FloatArray,
    weight: FloatArray,
    work: FloatArray,
    losses: FloatArray,
) -> None:
    """Add the total loss of each row of `linear_predictors` (fits × rows, overwritten) to `losses`."""
    for k in range(len(linear_predictors)):
        losses[k] += compute_loss_and_residuals(loss_code, linear_predictors[k], y, saturated_terms, weight, work)[0]
