"""Least squares with Gaussian priors."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from collinea.core.arrays import FloatArray, invert_nonzero
from collinea.core.moment_batch import MomentBatch
from collinea.core.penalty import Penalty
from collinea.core.rowspace import Estimability, RowSpace
from collinea.core.sufficient_statistics import compress_factor
from collinea.errors import InputError, require_number
from collinea.formulas.expressions import parse_linear_weights
from collinea.remedies.base import FitResult, Posterior, Remedy
from collinea.remedies.least_squares import LeastSquares, build_least_squares_smoother, compute_estimable_directions
from collinea.text import format_list, format_percent


@dataclass(frozen=True, repr=False)
class Prior(Remedy):
    """Gaussian priors, as (mean, sd) in the user's units, on coefficients or on combinations such as "b - c".

    The answer is the posterior mean, with the noise taken from the residuals of least squares. For a binomial or
    Poisson target it is the posterior mode.

    Args:
        priors: A mean and a standard deviation for each of some columns or combinations.

    Example:
        >>> import collinea as cl
        >>> model = cl.fit(cl.datasets.diabetes(), "target", cl.Prior({"s1": (0, 0.1)}))
        >>> round(float(model.prior_share[4]), 2)
        0.97
    """

    name = "prior"
    title = "prior"

    priors: Mapping[str, tuple[float, float]]

    def __post_init__(self) -> None:
        has_pairs = isinstance(self.priors, Mapping) and all(np.shape(pair) == (2,) for pair in self.priors.values())
        if not has_pairs or not self.priors:
            raise InputError("Prior takes a mean and an sd for each name, such as Prior({'a': (1.0, 0.5)}).")
        validated = {
            name: (
                require_number(f"The prior mean of {name}", mean),
                require_number(f"The prior sd of {name}", sd, 0, strict=True),
            )
            for name, (mean, sd) in self.priors.items()
        }
        self._set_fields(priors=validated)

    def __hash__(self) -> int:
        return hash(tuple(self.priors.items()))

    def _build_prior_rows(self, moment_batch: MomentBatch) -> FloatArray:
        """Return one pseudo-observation of `[X y]` per prior, weighted by the noise sd divided by the prior's sd.

        The shape is training sets × priors × (columns + 1).
        """
        rows = np.array(
            [
                np.append(parse_linear_weights(text, moment_batch.layout), mean) / sd
                for text, (mean, sd) in self.priors.items()
            ]
        )
        return _estimate_noise_sd(moment_batch)[:, None, None] * rows

    def _augment_with_priors(self, moment_batch: MomentBatch) -> MomentBatch:
        """Return the standardised batch with the priors' pseudo-observations added to its factor."""
        factor = compress_factor(
            np.concatenate([self._build_prior_rows(moment_batch), moment_batch.moments.factor], axis=1)
        )
        return moment_batch.to_standardised().replace_factor(factor)

    def solve_path(self, moment_batch: MomentBatch, grid: FloatArray) -> FloatArray:
        if moment_batch.likelihood is None:
            return LeastSquares().solve_path(self._augment_with_priors(moment_batch), grid)
        prior_rows = (
            self._build_prior_rows(moment_batch) * invert_nonzero(np.sqrt(moment_batch.weight_sum))[:, None, None]
        )
        fit = moment_batch.likelihood.fit_path(
            moment_batch,
            Penalty(
                unpenalised_directions=compute_estimable_directions(self._augment_with_priors(moment_batch)),
                prior_rows=prior_rows,
            ),
        )
        return np.repeat(fit, grid.shape[1], axis=1)

    def build_fit_result(self, moment_batch: MomentBatch, grid: FloatArray) -> FitResult:
        return _PriorFitResult(self, moment_batch, grid)


def _estimate_noise_sd(moment_batch: MomentBatch) -> FloatArray:
    """Return each training set's residual sd, or the target's sd if there are no residual degrees of freedom.

    An estimated sd is floored above zero, so that the prior keeps some weight in a perfect fit.
    """
    noise_sd = moment_batch.compute_residual_sd()
    return np.where(
        np.isnan(noise_sd),
        moment_batch.sd[:, -1],
        np.maximum(noise_sd, 1e-7 * moment_batch.sd[:, -1] * (moment_batch.known_noise_sd is None)),
    )


class _PriorFitResult(FitResult):
    @cached_property
    def posterior(self) -> Posterior:
        moment_batch = (
            self.moment_batch.likelihood.build_quadratic_approximation(self.moment_batch, self.reduced_solutions[0])
            if self.moment_batch.likelihood
            else self.moment_batch
        )
        directions = build_least_squares_smoother(self.remedy._augment_with_priors(moment_batch)).compute_directions()
        return Posterior(
            directions,
            float(_estimate_noise_sd(moment_batch)[0]),
            self.remedy._build_prior_rows(moment_batch)[0, :, :-1],
        )

    @cached_property
    def estimability(self) -> Estimability:
        return Estimability(
            RowSpace.from_moment_batch(self.remedy._augment_with_priors(self.moment_batch)),
            self.index_positions,
            self.index_weights,
            self.moment_batch.moments.mean[0, :-1],
        )

    @property
    def prior_share(self) -> FloatArray:
        """The share of each coefficient's posterior variance that the prior supplies."""
        directions, _, prior_rows = self.posterior
        prior_contributions = (prior_rows @ directions.T) @ directions
        shares = (
            np.square(prior_contributions).sum(axis=0)
            / self.moment_batch.weight_sum[0]
            * invert_nonzero(np.square(directions).sum(axis=0))
        )
        return np.clip(shares, 0.0, 1.0)

    def _build_notes(self) -> list[str]:
        shares, columns = self.prior_share, self.moment_batch.layout.columns
        share_list = format_list(
            [f"{format_percent(shares[j])} of {columns[j]}" for j in np.argsort(-shares) if shares[j] >= 0.01]
        )
        return [f"The prior supplies {share_list or 'under 1% of every coefficient'}; the data supply the rest."]
