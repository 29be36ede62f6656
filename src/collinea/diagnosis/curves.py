"""The powers and logarithm of one column, treated as one curve: its slopes at the quartiles and its turning points."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.polynomial import Polynomial

from collinea.core.arrays import BoolArray, FloatArray
from collinea.core.layout import Variable
from collinea.inference.covariance import Covariance, Estimate
from collinea.problem.dataset import Dataset
from collinea.problem.variables import MAX_VERIFICATION_ROWS, estimate_log_coefficient
from collinea.text import format_compact_number, format_interval, format_list, format_number

_SLOPE_QUANTILES = (0.25, 0.5, 0.75)
_MAX_DEGREE = 6
_POLYNOMIAL_TOLERANCE = 1e-4
"""Largest residual sd of a polynomial fit, as a fraction of the column's sd, that rounding of a power can explain."""


@dataclass(frozen=True)
class TurningPoint:
    """A local maximum or minimum of a curve, where the base column equals `at`."""

    at: float
    interval: tuple[float, float]
    """Fieller's interval: the values at which the slope is not significantly different from zero."""
    is_peak: bool


@dataclass(frozen=True)
class Curve:
    """The fitted effect of one variable. The first of `columns` is the base from which the others are computed."""

    columns: tuple[str, ...]
    slopes: tuple[tuple[float, Estimate], ...]
    """Pairs of a quartile of the base column and the slope there."""
    turns: tuple[TurningPoint, ...]
    """The turning points within the observed range that have a significant slope on both sides."""

    @property
    def text(self) -> str:
        slopes = [
            f"{format_number(slope.value)} ({format_interval(*slope.interval)}) at {format_compact_number(location)}"
            for location, slope in self.slopes
        ]
        text = f"{format_list(self.columns)} are one curve. Its slope, with a 95% interval, is {format_list(slopes)}."
        for turn in self.turns:
            verb = "peaks" if turn.is_peak else "is lowest"
            text += f" It {verb} at {format_number(turn.at)} ({format_interval(*turn.interval)})."
        return text if self.turns else text + " It has no clear turning point within the data."


def estimate_curves(
    dataset: Dataset, estimable: BoolArray, coefficients: FloatArray, covariance: Covariance
) -> list[Curve]:
    """Estimate the curve of each variable whose powers or logarithm are in the model.

    A variable that also enters an interaction is skipped, since its curve depends on the other variable.
    """
    curve_variables = [variable for variable in dataset.layout.composite_variables if variable.kind == "curve"]
    if not curve_variables or (sample := dataset.unabsorbed.get_sample()) is None:
        return []
    design, curves = dataset.design, []
    interaction_columns = {
        name
        for term in design.column_components.values()
        if len(term) > 1
        for component in term
        for name in component.columns
    }
    for variable in curve_variables:
        curve_variable = variable._replace(
            columns=tuple(j for j in variable.columns if j not in dataset.layout.missing_indicator_columns)
        )
        if (
            interaction_columns.isdisjoint(design.get_components(variable.name)[0].columns)
            and estimable[list(curve_variable.columns)].all()
        ):
            curves += _estimate_curve(
                curve_variable, dataset, sample.x[:, curve_variable.columns], coefficients, covariance
            )
    return curves


def _estimate_curve(
    variable: Variable, dataset: Dataset, x: FloatArray, coefficients: FloatArray, covariance: Covariance
) -> list[Curve]:
    """Return a list with the curve of `variable`, or an empty list if it cannot be estimated.

    `x` holds sample rows of the variable's columns, with the base column first.
    """
    base, columns, subsample = x[:, 0], list(variable.columns), x[:: max(1, len(x) // MAX_VERIFICATION_ROWS)]
    log_coefficients = [estimate_log_coefficient(subsample[:, 0], column) for column in subsample.T]
    identity = _fit_polynomial(subsample[:, 0], subsample[:, 0])
    if identity is None:
        return []
    # The derivative of a logarithm also becomes a polynomial when all derivatives are multiplied by the base.
    multiplier = identity if any(log_coefficients) else identity**0
    polynomials = [
        None if log_coefficient else _fit_polynomial(subsample[:, 0], column)
        for log_coefficient, column in zip(log_coefficients, subsample.T)
    ]
    derivatives = [
        0 * multiplier + log_coefficient if polynomial is None else polynomial.deriv() * multiplier
        for log_coefficient, polynomial in zip(log_coefficients, polynomials)
        if log_coefficient or polynomial is not None
    ]
    if len(derivatives) < len(columns) or not np.isfinite(coefficients[columns]).all():
        return []

    def compute_slope_weights(location: float) -> FloatArray:
        return np.bincount(
            columns, [derivative(location) / multiplier(location) for derivative in derivatives], len(coefficients)
        ).astype(np.float64)

    def estimate_slope(location: float) -> Estimate:
        return covariance.estimate_combination(
            f"the slope of {variable.name} at {format_compact_number(location)}",
            compute_slope_weights(location),
            coefficients,
        )

    quartiles = sorted({float(f"{value:.3g}") for value in np.quantile(base, _SLOPE_QUANTILES, method="nearest")})
    slopes = tuple((location, estimate_slope(location)) for location in quartiles)
    if not all(slope.se >= 0 for _, slope in slopes):
        return []
    derivative, turns = sum((term * b for term, b in zip(derivatives, coefficients[columns])), 0 * derivatives[0]), []
    term_covariance = covariance.root[:, columns].T @ covariance.root[:, columns]
    variance = sum(
        (a * b * term_covariance[i, j] for i, a in enumerate(derivatives) for j, b in enumerate(derivatives)),
        0 * derivative,
    )
    for location in _find_real_roots(derivative, base.min(), base.max()):
        t_squared = (estimate_slope(location).interval[1] * multiplier(location)) ** 2 / (
            variance(location) or math.inf
        )
        interval_bounds = _find_real_roots(derivative**2 - variance * t_squared, base.min(), base.max())
        if (below := interval_bounds[interval_bounds < location]).size and (
            above := interval_bounds[interval_bounds > location]
        ).size:
            turns.append(
                TurningPoint(
                    float(location), (float(below[-1]), float(above[0])), bool(derivative.deriv()(location) < 0)
                )
            )
    return [Curve(dataset.layout.get_names(columns), slopes, tuple(turns))]


def _fit_polynomial(base: FloatArray, column: FloatArray) -> Polynomial | None:
    """Return the polynomial in `base` of the lowest degree that reproduces `column`, or None if there is none."""
    for degree in range(1, min(_MAX_DEGREE + 1, len(np.unique(base)))):
        polynomial = Polynomial.fit(base, column, degree)
        if np.std(polynomial(base) - column) <= _POLYNOMIAL_TOLERANCE * column.std():
            return polynomial
    return None


def _find_real_roots(polynomial: Polynomial, low: float, high: float) -> FloatArray:
    """Return the real roots strictly between `low` and `high`, in ascending order."""
    roots = polynomial.roots()
    return np.sort(roots.real[(roots.imag == 0) & (roots.real > low) & (roots.real < high)])
