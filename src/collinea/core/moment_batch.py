"""Moment matrices of a batch of training sets, each standardised on its own rows."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from collinea.core.arrays import BoolArray, FloatArray, IntArray, invert_nonzero
from collinea.core.compiled import kernel
from collinea.core.layout import Layout
from collinea.core.penalty import Likelihood
from collinea.core.rows import is_wide
from collinea.core.spectrum import ROUNDING_TOLERANCE, Spectrum, compute_tall_spectrum, compute_wide_spectrum
from collinea.core.sufficient_statistics import SufficientStatistics
from collinea.limits import MIN_COMMON_LEVEL_ROWS

_MAX_RARE_FRACTION = 0.03


@dataclass(frozen=True)
class MomentBatch:
    """The input to a remedy. The first axis of every array indexes training sets; a single fit is a batch of one."""

    layout: Layout
    statistics: SufficientStatistics
    """The sufficient statistics of `[X y]`."""
    moments: SufficientStatistics
    """The statistics about the fit's centre: the mean, or zero if there is no intercept."""
    mean: FloatArray
    sd: FloatArray
    column_rms: FloatArray
    """Each predictor's root mean square, which sets the magnitude of its rounding error."""
    inverse_scale: FloatArray
    """The multiplier that standardises each predictor. Zero for a constant or excluded predictor."""
    target_scale: FloatArray
    """The target's standard deviation over the rows given to the fit, which inner folds inherit."""
    unabsorbed_statistics: SufficientStatistics | None = None
    """The statistics before fixed effects were absorbed. They set the scale, as in a fit with explicit dummies."""
    likelihood: Likelihood | None = None
    """Set for a non-Gaussian target. The moments then only describe the columns, and remedies pass it a `Penalty`."""
    known_noise_sd: float | None = None
    """The noise standard deviation of a row of weight 1, if the family fixes it."""
    has_wide_training_sets: bool = False
    """Whether training sets have fewer rows than columns although the table does not. They use the wide spectrum."""

    @staticmethod
    def from_statistics(
        statistics: SufficientStatistics,
        layout: Layout,
        target_scale: FloatArray | None = None,
        unabsorbed_statistics: SufficientStatistics | None = None,
    ) -> MomentBatch:
        """Standardise `statistics`. `target_scale` defaults to the target's standard deviation before absorption."""
        mean, (sd, rms) = statistics.mean, compute_sd_and_rms(statistics)
        unabsorbed_sd = sd
        if unabsorbed_statistics is not None:
            unabsorbed_sd, unabsorbed_rms = compute_sd_and_rms(unabsorbed_statistics)
            rms = np.hypot(rms, unabsorbed_rms)
            sd[(sd <= ROUNDING_TOLERANCE * rms) | (unabsorbed_sd == 0)] = 0.0
        # With no intercept, a constant column is the user's own intercept and is kept.
        scale = (unabsorbed_sd * (sd > 0) if layout.has_intercept else np.where(sd > 0, sd, rms))[:, :-1]
        inverse_scale = invert_nonzero(scale) if layout.is_scaled else (scale > 0).astype(np.float64)
        moments = statistics if layout.has_intercept else statistics.to_uncentred()
        target_scale = unabsorbed_sd[:, -1] if target_scale is None else target_scale
        return MomentBatch(
            layout, statistics, moments, mean, sd, rms[:, :-1], inverse_scale, target_scale, unabsorbed_statistics
        )

    def __len__(self) -> int:
        return len(self.mean)

    @property
    def weight_sum(self) -> FloatArray:
        return self.moments.weight_sum

    @property
    def sample_size(self) -> FloatArray:
        """The observation count less the absorbed degrees of freedom.

        Weights are frequencies or have mean 1, so `weight_sum` counts the observations.
        """
        absorbed_fraction = self.layout.absorbed_df_fraction
        return np.round(self.weight_sum * (1 - absorbed_fraction), 6) if absorbed_fraction else self.weight_sum

    @property
    def is_wide(self) -> bool:
        return self.moments.is_wide

    @cached_property
    def factor_scaling(self) -> FloatArray:
        """The multipliers that convert the factor's predictor columns to Z, the standardised columns over √n."""
        return self.inverse_scale * invert_nonzero(np.sqrt(self.weight_sum))[:, None]

    @cached_property
    def gram(self) -> FloatArray:
        """ZᵀZ: by default, the correlation matrix. Not for wide data."""
        gram: FloatArray = np.multiply(self.moments.gram[:, :-1, :-1], self.factor_scaling[:, None])
        return np.multiply(gram, self.factor_scaling[:, :, None], out=gram)

    @cached_property
    def target_covariance(self) -> FloatArray:
        """Each standardised column's covariance with the target."""
        product: FloatArray
        if self.is_wide:
            product = (self.moments.factor[:, None, :, -1] @ self.moments.factor)[:, 0, :-1]
        else:
            product = self.moments.gram[:, -1, :-1]
        return product * self.inverse_scale * invert_nonzero(self.weight_sum)[:, None]

    @cached_property
    def null_gradient(self) -> FloatArray:
        """The gradient at the null solution, where every penalised coefficient is zero."""
        return self.likelihood.compute_gradient(self) if self.likelihood else self.target_covariance

    def compute_gradient(self, fits: FloatArray) -> FloatArray:
        """Return each standardised column's covariance with the residuals of each training set's fit."""
        if self.likelihood:
            return self.likelihood.compute_gradient(self, fits)
        factor = self.moments.factor
        residuals = factor[..., -1:] - factor[..., :-1] @ fits[..., None]
        return (residuals.mT @ factor)[:, 0, :-1] * self.inverse_scale * invert_nonzero(self.weight_sum)[:, None]

    def compute_subset_grams(
        self, fits: FloatArray, set_indices: IntArray, columns: list[IntArray]
    ) -> list[FloatArray]:
        """Return, for each of `set_indices`, the Gram matrix of its `columns` and the target.

        For a non-Gaussian family, these are the IRLS working Gram matrices at `fits`.
        """
        if self.likelihood:
            return self.likelihood.compute_working_grams(self, fits, set_indices, columns)
        if not self.is_wide:
            return [
                self.moments.gram[i][np.ix_(*[np.append(subset, -1)] * 2)] for i, subset in zip(set_indices, columns)
            ]
        factors = (
            self.moments.factor[set_index][:, np.append(subset, -1)] for set_index, subset in zip(set_indices, columns)
        )
        return [factor.T @ factor for factor in factors]

    @cached_property
    def spectrum(self) -> Spectrum:
        if self.is_wide or self.has_wide_training_sets:
            return compute_wide_spectrum(self.moments, self.inverse_scale, self.column_rms, self.layout.has_intercept)
        return compute_tall_spectrum(
            self.gram, self.target_covariance, self.moments, self.inverse_scale, self.column_rms
        )

    @cached_property
    def _standardised_batch(self) -> MomentBatch:
        scale = np.where(self.sd[:, :-1] > 0, self.sd[:, :-1], self.column_rms)
        inverse_scale = invert_nonzero(scale) * (self.inverse_scale != 0)
        return replace(
            self, layout=replace(self.layout, is_scaled=True), inverse_scale=inverse_scale, unabsorbed_statistics=None
        )

    @property
    def is_standardised(self) -> bool:
        return self.layout.is_scaled and self.unabsorbed_statistics is None

    def to_standardised(self) -> MomentBatch:
        """Return the batch with columns of variance 1, even under `scale=False` or with absorbed effects."""
        return self if self.is_standardised else self._standardised_batch

    @cached_property
    def _centred_batch(self) -> MomentBatch:
        return MomentBatch.from_statistics(self.statistics, replace(self.layout, has_intercept=True))

    def centre_if_implicit_intercept(self) -> MomentBatch:
        """Return this batch of one centred, if its columns span an intercept (such as a column of ones)."""
        if self.layout.has_intercept or self.is_wide:
            return self
        return self._centred_batch if self._centred_batch.rank < self.rank else self

    @property
    def rank(self) -> IntArray:
        return self.to_standardised().spectrum.rank

    @property
    def active_column_count(self) -> IntArray:
        """The number of columns that are neither constant nor excluded."""
        return np.count_nonzero(self.inverse_scale, axis=1)

    @cached_property
    def is_indicator(self) -> BoolArray:
        """Mask (training sets, columns) of the 0/1 columns, before any effects were absorbed."""
        statistics = self.unabsorbed_statistics or self.statistics
        mean, sd = statistics.mean[:, :-1], compute_sd_and_rms(statistics)[0][:, :-1]
        return (sd > 0) & (np.abs(sd**2 - mean * (1 - mean)) <= 1e-9 * sd**2)

    @property
    def is_rare(self) -> BoolArray:
        """Mask of the indicators that distinguish only a few rows, and so mostly fit the noise of those rows."""
        mean = (self.unabsorbed_statistics or self.statistics).mean[:, :-1]
        minority_fraction = np.minimum(mean, 1 - mean)
        return (
            self.is_indicator
            & (minority_fraction * self.weight_sum[:, None] < MIN_COMMON_LEVEL_ROWS - 0.5)
            & (minority_fraction < _MAX_RARE_FRACTION)
        )

    def exclude_columns(self, columns: BoolArray) -> MomentBatch:
        """Return the batch with the masked columns' coefficients fixed at zero. The mask may vary by training set."""
        return replace(self, inverse_scale=self.inverse_scale * ~columns)

    def select_columns(self, columns: IntArray, row_count: int) -> MomentBatch:
        """Return a batch of only `columns`. Requires one training set, of `row_count` rows, and no absorbed effects."""
        layout = Layout(self.layout.get_names(columns), has_intercept=self.layout.has_intercept)
        statistics = self.statistics.transform_columns(lambda values: values[..., np.append(columns, -1)])
        return MomentBatch.from_statistics(replace(statistics, is_wide=is_wide(row_count, len(columns))), layout)

    def replace_factor(self, factor: FloatArray) -> MomentBatch:
        return replace(self, moments=self.moments.replace_factor(factor))

    def compute_intercepts(self, coefficients: FloatArray) -> FloatArray:
        """Return the intercepts for `coefficients` of shape (training sets, settings, columns)."""
        centre = self.moments.mean
        return centre[:, -1:] - (coefficients @ centre[:, :-1, None])[..., 0]

    def build_test_factor(self, test: SufficientStatistics) -> FloatArray:
        """Return rows whose squared residuals sum to those of `test`, under a fit to the matching training set."""
        mean_difference = (test.origin - self.moments.origin) + (test.offset - self.moments.offset)
        return np.concatenate([test.factor, (np.sqrt(test.weight_sum)[:, None] * mean_difference)[:, None]], axis=1)

    def compute_null_squared_error(self, test: SufficientStatistics) -> FloatArray:
        """Return the sum of squared errors on `test` of predicting each training set's mean."""
        return test.sum_of_squares[:, -1] + test.weight_sum * (test.mean[:, -1] - self.mean[:, -1]) ** 2

    def compute_residual_sd(self) -> FloatArray:
        """Return the least-squares residual standard deviation, or NaN with no residual degrees of freedom."""
        if self.known_noise_sd is not None:
            return np.full(len(self), self.known_noise_sd)
        spectrum = self.to_standardised().spectrum
        coefficients = spectrum.compute_coefficients(spectrum.least_squares_coordinates[:, None])
        residual_df = self.sample_size - spectrum.rank - self.layout.has_intercept
        return np.sqrt(
            compute_squared_error(self.moments.factor, coefficients)[:, 0]
            / np.where(residual_df > 0, residual_df, np.nan)
        )


def compute_sd_and_rms(statistics: SufficientStatistics) -> tuple[FloatArray, FloatArray]:
    """Return each column's standard deviation (zero if within rounding error) and root mean square."""
    variance = statistics.sum_of_squares * invert_nonzero(statistics.weight_sum)[:, None]
    sd, rms = np.sqrt(variance), np.sqrt(variance + statistics.mean**2)
    sd[sd <= ROUNDING_TOLERANCE * rms] = 0.0
    return sd, rms


def compute_squared_error(rows: FloatArray, coefficients: FloatArray) -> FloatArray:
    """Return the sum of squared residuals on `rows` of `[X y]`, with shape (training sets, settings)."""
    fitted = rows[..., :-1] @ coefficients.mT
    total = np.zeros(coefficients.shape[:2])
    _add_squared_residuals(fitted, rows[..., -1].copy(), total)
    return total


@kernel
def _add_squared_residuals(fitted: FloatArray, y: FloatArray, total: FloatArray) -> None:
    for set_index in range(len(total)):
        sums = total[set_index]
        for row in range(y.shape[1]):
            values, observed = fitted[set_index, row], y[set_index, row]
            for setting in range(len(sums)):
                sums[setting] += (values[setting] - observed) * (values[setting] - observed)
