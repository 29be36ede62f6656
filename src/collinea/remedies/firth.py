"""Firth's bias-reduced logistic regression."""

from dataclasses import dataclass

import numpy as np

from collinea.core.arrays import FloatArray
from collinea.core.moment_batch import MomentBatch
from collinea.core.penalty import Likelihood, Penalty
from collinea.errors import InputError
from collinea.remedies.base import FitResult, Remedy, Smoother, Trait
from collinea.remedies.least_squares import build_least_squares_smoother, compute_estimable_directions


@dataclass(frozen=True, repr=False)
class Firth(Remedy):
    """Logistic regression with Jeffreys' prior. It is finite under separation, and nearly unbiased with few events.

    Example:
        >>> import collinea as cl
        >>> separated = {"x": [1, 2, 3, 3, 4, 5], "y": [0, 0, 0, 1, 1, 1]}
        >>> cl.fit(separated, "y", cl.Firth()).coef.round(3)
        array([1.152])
    """

    name = "firth"
    title = "Firth's fit"
    traits = Trait.REDUCES_BIAS

    def solve_path(self, moment_batch: MomentBatch, grid: FloatArray) -> FloatArray:
        fit = _require_binomial_likelihood(moment_batch).fit_path(
            moment_batch, Penalty(unpenalised_directions=compute_estimable_directions(moment_batch), is_firth=True)
        )
        return np.repeat(fit, grid.shape[1], axis=1)

    def build_fit_result(self, moment_batch: MomentBatch, grid: FloatArray) -> FitResult:
        _require_binomial_likelihood(moment_batch)
        return _FirthFitResult(self, moment_batch, grid)


def _require_binomial_likelihood(moment_batch: MomentBatch) -> Likelihood:
    if moment_batch.likelihood is None or not moment_batch.likelihood.family.has_classes:
        raise InputError("Firth's fit is for a target with two values. For any other, try ridge.")
    if moment_batch.layout.absorbed:
        raise InputError("Firth's fit cannot absorb effects, which its penalty covers too. Write them as C(name).")
    return moment_batch.likelihood


class _FirthFitResult(FitResult):
    is_least_squares = True

    def _build_smoother(self) -> Smoother:
        return build_least_squares_smoother(self.moment_batch)
