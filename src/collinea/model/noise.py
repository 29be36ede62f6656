"""The distribution of a Gaussian target's prediction errors, for prediction intervals and retransformation."""

import math
from dataclasses import dataclass, replace

import numpy as np

from collinea.core.arrays import FloatArray, invert_nonzero
from collinea.core.rows import Rows
from collinea.errors import InputError
from collinea.formulas.expressions import Expression
from collinea.inference.covariance import NORMAL_LIMIT_DF
from collinea.inference.fit import LeastSquaresFit
from collinea.inference.time_series import is_nonstationary
from collinea.problem.base import Problem
from collinea.problem.checksum import RowsLostError
from collinea.problem.dataset import Dataset
from collinea.problem.factory import create_problem
from collinea.problem.scores import Score
from collinea.remedies.base import FitResult, Remedy
from collinea.resampling.study import cross_validate_setting

_MAX_QUANTILE_KNOTS, _SMEARING_BIN_COUNT = 200, 100
_TUNING_PSEUDOCOUNT = 0.5
"""Added to n because the same rows chose the setting. Without it, 95% intervals from 40 rows covered 93%."""
_TAIL_DEGREES_OF_FREEDOM = 5
"""Beyond the largest residual, the tail is modelled as Student's t with these degrees of freedom."""


@dataclass(frozen=True)
class NoiseModel:
    """The scale and shape of a model's errors on new rows."""

    sd: float
    degrees_of_freedom: float = 0.0
    """Degrees of freedom of `sd` if the least-squares formula applies. If 0, `sd` is a cross-validated error."""
    residual_quantiles: FloatArray | None = None
    """Shape (2, knots): ascending probabilities, and the quantiles of the absolute out-of-fold residuals at them."""
    effect_variances: FloatArray | None = None
    """The variance of each absorbed effect, relative to the noise variance."""
    column_means: FloatArray | None = None
    """The columns' means before absorbing. Set only with absorbed effects and the least-squares formula."""
    max_level_distance: float = 0.0
    """The largest Mahalanobis distance of a sampled row's level means from `column_means`."""
    is_nonstationary: bool = False
    """Whether the out-of-fold residuals drift over time, so that they do not predict later errors."""
    smearing_residuals: FloatArray | None = None
    """For a transformed target, such as a logarithm: the mean residual in each of several equal-probability bins."""

    def compute_half_width(self, level: float) -> float:
        """Return the half-width of an interval with coverage `level`, before any adjustment for leverage."""
        from scipy.special import stdtrit

        if self.residual_quantiles is None:
            return self.sd * float(stdtrit(self.degrees_of_freedom or NORMAL_LIMIT_DF, (1 + level) / 2))
        probabilities, quantiles = self.residual_quantiles
        if level <= probabilities[-1]:
            return float(np.interp(level, np.append(0.0, probabilities), np.append(0.0, quantiles)))
        return float(
            quantiles[-1]
            * stdtrit(_TAIL_DEGREES_OF_FREEDOM, (1 + level) / 2)
            / stdtrit(_TAIL_DEGREES_OF_FREEDOM, (1 + probabilities[-1]) / 2)
        )

    def compute_smearing_estimate(self, linear_predictor: FloatArray, target: Expression) -> FloatArray:
        """Return Duan's smearing estimate of the mean on the original scale of `target`.

        Inverting a logarithm alone would give the median, which is lower.
        """
        assert self.smearing_residuals is not None
        return sum(
            (target.apply_inverse(linear_predictor + residual) for residual in self.smearing_residuals),
            0 * linear_predictor,
        ) / len(self.smearing_residuals)


def estimate_noise_model(
    problem: Problem,
    remedy: Remedy,
    fit_result: FitResult,
    fit: LeastSquaresFit | None,
    train_score: Score,
    original_target: str | None,
) -> NoiseModel | None:
    """Estimate the noise model, or return None if there are too few rows, groups or times.

    `fit` is None for a penalised remedy. `original_target` is the expression of an invertibly transformed target.
    """
    dataset = problem.dataset
    analytic_noise = NoiseModel(fit.sigma, fit.residual_df) if fit and fit.residual_df >= 1 else None
    # The formula assumes independent rows. Absorbed effects account for correlation within groups, but not over time.
    if fit and analytic_noise and not dataset.has_time and (dataset.fixed_effects or not dataset.is_grouped):
        noise, residual_rows = analytic_noise, None
    else:
        try:  # build a new problem, since the rows may have changed since the fit
            mean_square, residual_rows = cross_validate_setting(
                create_problem(dataset, problem.seed), remedy, float(fit_result.grid[0, 0])
            )
        except RowsLostError:  # only a tall array loses its rows, and its training error is close to its test error
            sample_size, parameter_count = dataset.sample_size, len(dataset.layout.columns) + 1
            mean_square = train_score.deviance * (sample_size + parameter_count) / max(sample_size - parameter_count, 1)
            residual_rows = None
        except InputError:
            mean_square, residual_rows = math.nan, None
        residual_rows = residual_rows and residual_rows.take_rows(np.flatnonzero(np.isfinite(residual_rows.x[:, 0])))
        # Each row contributes to its own absorbed effects, which shrinks its residual.
        inflation = (1 - dataset.layout.absorbed_df_fraction) ** -0.5
        inflation *= _compute_satterthwaite_inflation(fit_result, dataset)
        noise = NoiseModel(
            inflation * math.sqrt(mean_square),
            residual_quantiles=_compute_residual_quantiles(residual_rows, dataset) * [[1], [inflation]]
            if residual_rows
            else None,
        )
        noise = replace(
            noise,
            is_nonstationary=bool(residual_rows)
            and not dataset.is_grouped
            and _are_residuals_nonstationary(residual_rows),  # type: ignore[arg-type]
        )
    if math.isnan(noise.sd):
        if analytic_noise is None:
            return None
        noise = analytic_noise
    if fixed_effects := dataset.fixed_effects:
        noise = replace(noise, effect_variances=invert_nonzero(fixed_effects.absorber.level_weight_sums))
        if noise.degrees_of_freedom and (sample := dataset.get_sample()) is not None:
            column_means = fixed_effects.unabsorbed_statistics.mean[0, :-1]
            distances = fit_result.estimability.compute_row_leverage(
                fixed_effects.effects[sample.levels, :-1].sum(axis=1) - column_means, 0.0
            )
            noise = replace(noise, column_means=column_means, max_level_distance=math.sqrt(distances.max()))
    if not original_target:
        return noise
    if not residual_rows and fit and (sample := dataset.get_sample()) is not None:
        residual_rows = replace(sample, x=(sample.y - sample.x @ fit.coefficients - fit.intercept)[:, None])
    return replace(noise, smearing_residuals=noise.sd * _compute_standardised_bin_means(residual_rows))


def _are_residuals_nonstationary(rows: Rows) -> bool:
    """Return whether the mean residual per period is nonstationary. The residuals are the first column of `rows.x`."""
    if rows.time is None:
        return False
    period = np.unique(rows.time, return_inverse=True)[1]
    means = np.bincount(period, rows.x[:, 0]) / np.bincount(period)
    return is_nonstationary(float(means[1:] @ means[:-1] / (means @ means or 1.0)), len(means))


def _compute_satterthwaite_inflation(fit_result: FitResult, dataset: Dataset) -> float:
    """Return the factor that widens the intervals of a ridge or least-squares fit that nearly interpolates.

    Its residuals lie along the weakest directions, so they count as fewer observations and the jackknife fails (Barber,
    Candès, Ramdas and Tibshirani, 2021). The factor is the ratio of Student's t quantiles at Satterthwaite's effective
    count and at the full count.
    """
    from scipy.special import stdtrit

    if not dataset.is_saturated or fit_result.smoother is None:
        return 1.0
    eigenvalues = fit_result.moment_batch.spectrum.eigenvalues[0]
    variance_weights = 1 / (eigenvalues[eigenvalues > 0] + fit_result.penalties[0][0])
    if not len(variance_weights):
        return 1.0
    return float(
        stdtrit(variance_weights.sum() ** 2 / (variance_weights @ variance_weights), 0.975)
        / stdtrit(len(variance_weights), 0.975)
    )


def _compute_residual_quantiles(rows: Rows, dataset: Dataset) -> FloatArray:
    """Return `NoiseModel.residual_quantiles` for the residuals in the first column of `rows.x`.

    As in conformal prediction, the kth smallest of n absolute residuals bounds a new one with probability k / (n + 1).
    """
    order = np.argsort(abs_residuals := np.abs(rows.x[:, 0]))
    cumulative_weight = np.cumsum(weight := rows.weight[order])
    new_row_weight = 1.0 if dataset.has_frequency_weights else weight @ weight / cumulative_weight[-1]
    probabilities = cumulative_weight / (cumulative_weight[-1] + (1 + _TUNING_PSEUDOCOUNT) * new_row_weight)
    knots = np.unique(
        np.searchsorted(
            probabilities, 1 - np.geomspace(1 - probabilities[0], 1 - probabilities[-1], _MAX_QUANTILE_KNOTS)
        ).clip(0, len(cumulative_weight) - 1)
    )
    return np.array([probabilities[knots], abs_residuals[order[knots]]])


def _compute_standardised_bin_means(rows: Rows | None) -> FloatArray:
    """Return the standardised means of equal-weight bins of the residuals, or without `rows` of a normal variable."""
    from scipy.special import ndtri

    if rows:
        order = np.argsort(rows.x[:, 0])
        sums = np.cumsum(np.pad([rows.weight[order], (rows.weight * rows.x[:, 0])[order]], ((0, 0), (1, 0))), axis=1)
        means = np.diff(np.interp(np.linspace(0, sums[0, -1], _SMEARING_BIN_COUNT + 1), *sums))
    else:
        means = ndtri((np.arange(_SMEARING_BIN_COUNT) + 0.5) / _SMEARING_BIN_COUNT)
    return (means - means.mean()) / (means.std() or 1.0)
