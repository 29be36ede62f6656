"""The HAC meat, its corrections under an AR(1) working model, and the statistics that `interval_checks` tests."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce

import numpy as np
from scipy.linalg import solveh_banded

from collinea.core.arrays import BoolArray, FloatArray, invert_nonzero
from collinea.core.rows import Rows
from collinea.core.rowspace import UNIT_LEVERAGE_TOLERANCE
from collinea.inference.scores import RowSource, WhitenedFit, merge_keyed_sums, sum_by_key
from collinea.problem.buckets import DEFAULT_BUCKET_COUNT, Buckets

MIN_PERIOD_COUNT = 3
"""Fewest periods for which the AR(1) corrections are computed and intervals are given."""
_MAX_PERIODS = 5000
"""With more distinct times, in-memory rows are pooled into buckets."""
_BANDWIDTH_FACTOR = 1.3
"""The bandwidth is this times √T for T periods: the rule of Lazarus, Lewis, Stock and Watson (2018)."""
_MAX_AUTOCORRELATION = 0.995
# The next two were set by simulation (benchmarks/calibration.py), so that reported intervals keep their coverage.
_MIN_EFFECTIVE_PERIODS = 15.0
"""Residuals are nonstationary if T·(1 − autocorrelation), about twice the effective sample size, is below this."""
_MAX_TREND_SHIFT = 0.6
"""The fraction of an interval's half-width by which adding a linear trend may shift the estimate."""
_MIN_NONSTATIONARY_AUTOCORRELATION = 0.6
MATERIAL_VARIANCE_FRACTION = 0.1
"""An estimate depends materially on any source that supplies more than this fraction of its variance."""
_TREND_COLLINEARITY_TOLERANCE = _ZERO_RESIDUAL_TOLERANCE = 1e-4
_MAX_COMMON_SHOCK_FRACTION = 0.25
"""Omitting this fraction of a variance would make a 95% interval miss 8% of the time."""
_SIGNIFICANCE_LEVEL = 0.1
"""The level of the test for common shocks."""


def is_nonstationary(autocorrelation: float, period_count: int) -> bool:
    """Return whether a lag-1 `autocorrelation` over `period_count` periods is too high for valid intervals."""
    return autocorrelation > max(_MIN_NONSTATIONARY_AUTOCORRELATION, 1 - _MIN_EFFECTIVE_PERIODS / period_count)


@dataclass(frozen=True)
class PeriodStatistics:
    """A fit's scores and residuals, aggregated by period, in time order."""

    score_sums: FloatArray
    """Each period's sum of whitened row times residual, shape (periods, coordinates)."""
    whitened_means: FloatArray
    """Each period's mean row, whitened as one row with the period's total weight: (periods, coordinates)."""
    residuals: FloatArray
    """Each period's mean residual, times the square root of its total weight."""
    weight_sums: FloatArray

    @staticmethod
    def from_fit(row_source: RowSource, fit: WhitenedFit) -> PeriodStatistics:
        """Aggregate the rows by period. A long stream, or a table with over `_MAX_PERIODS` times, uses its buckets."""
        if row_source.is_quick_to_scan and not (
            row_source.is_in_memory and _has_many_times(row_source.store.get_rows("This"))
        ):
            period_sums = reduce(merge_keyed_sums, row_source.scan_batches(partial(_sum_by_period, fit)))[1]
            score_sums, whitened_rows = np.split(period_sums[:, :-2], 2, axis=1)
            root_weights = np.sqrt(period_sums[:, -1])
            return PeriodStatistics(
                score_sums, whitened_rows / root_weights[:, None], period_sums[:, -2] / root_weights, period_sums[:, -1]
            )
        in_memory_buckets = row_source.is_in_memory and Buckets.from_rows(
            replace(row_source.store.get_rows("This"), groups=None), DEFAULT_BUCKET_COUNT, 0
        )
        buckets = in_memory_buckets or row_source.store.get_buckets(0)
        period_indices = buckets.compute_key_indices(0)
        whitened_rows, residuals = fit.whiten_unit_statistics(
            row_source.moment_batch, buckets.statistics, period_indices
        )
        score_sums = np.einsum("urk,ur->uk", whitened_rows, residuals)
        return PeriodStatistics(
            score_sums,
            whitened_rows[:, -1],
            residuals[:, -1],
            sum_by_key(period_indices, buckets.statistics.weight_sum[:, None])[1][:, 0],
        )

    def __len__(self) -> int:
        """Return the number of periods."""
        return len(self.score_sums)

    @property
    def bandwidth(self) -> int:
        """The width of the Bartlett kernel, in periods."""
        return round(_BANDWIDTH_FACTOR * math.sqrt(len(self)))

    @property
    def _residual_df(self) -> float:
        """The degrees of freedom of the periods' mean residuals. Columns that vary only within periods take none."""
        return len(self) - float(np.square(self.whitened_means).sum())

    @property
    def meat(self) -> FloatArray:
        """The Bartlett-weighted meat, computed from the outer products of the score sums of all sliding windows."""
        window_sums = _compute_window_sums(self.score_sums, self.bandwidth, self.bandwidth)
        return window_sums.T @ window_sums / self.bandwidth

    def _compute_residual_covariance(
        self, autocorrelation: float, lag_count: int
    ) -> tuple[list[FloatArray], FloatArray]:
        """Return the covariances of the residuals and of the coordinates, under AR(1) noise of unit variance.

        The first result has one array for each lag below `lag_count`: each residual's covariance with the one that many
        periods later. The second has shape (coordinates, coordinates).
        """
        diagonal = np.pad(np.full(len(self) - 2, 1 + autocorrelation**2), 1, constant_values=1.0)
        precision = np.array([np.full(len(self), -autocorrelation), diagonal]) / (1 - autocorrelation**2)
        means, correlated_means = self.whitened_means, solveh_banded(precision, self.whitened_means)
        coordinate_covariance = means.T @ correlated_means
        projection_terms = correlated_means - means @ coordinate_covariance / 2
        lag_slices = ((lag, slice(len(self) - lag), slice(lag, None)) for lag in range(min(lag_count, len(self))))
        return [
            autocorrelation**lag
            - (means[earlier] * projection_terms[later] + projection_terms[earlier] * means[later]).sum(axis=1)
            for lag, earlier, later in lag_slices
        ], coordinate_covariance

    @cached_property
    def autocorrelation(self) -> float:
        """The AR(1) coefficient of the noise.

        Fitting lowers the residuals' autocorrelation, so this is the value at which its expectation equals the observed
        one, found by fixed-point iteration.
        """
        sum_of_squares, estimate = self.residuals @ self.residuals, 0.0
        if not sum_of_squares > 0 or self._residual_df < 2.5:
            return 0.0
        observed = self.residuals[1:] @ self.residuals[:-1] / sum_of_squares
        for _ in range(12):
            (variances, lag_covariances), _ = self._compute_residual_covariance(estimate, 2)
            # The expectation of the ratio is lower than the ratio of expectations by a factor of 1 − 2/T.
            expected = lag_covariances.sum() / variances.sum() * (1 - 2 / len(self))
            estimate = float(np.clip(estimate + observed - expected, 0.0, _MAX_AUTOCORRELATION))
        return estimate

    def compute_corrections(self, contrasts: FloatArray) -> FloatArray:
        """Return each contrast's reciprocal degrees of freedom, and the factor that unbiases its standard error.

        The shape is (2, contrasts), as in `Covariance.corrections`.
        """
        period_count, bandwidth, loadings = len(self), self.bandwidth, self.whitened_means @ contrasts
        bands, coordinate_covariance = self._compute_residual_covariance(self.autocorrelation, bandwidth)
        window_variances = sum(
            (2 if lag else 1)
            * _compute_window_sums(
                loadings[: period_count - lag] * loadings[lag:] * band[:, None], bandwidth - lag, bandwidth
            )
            for lag, band in enumerate(bands)
        )
        expected_variance, between_fraction = np.sum(window_variances, axis=0), np.square(loadings).sum(axis=0)
        bias_ratio = (
            expected_variance
            / bandwidth
            * invert_nonzero((contrasts * (coordinate_covariance @ contrasts)).sum(axis=0))
        )
        inverse_df = (
            (2 * bandwidth / 3 + 1 / (3 * bandwidth))
            * np.square(window_variances).sum(axis=0)
            * invert_nonzero(expected_variance**2)
        )
        # The within-period part of a contrast behaves like independent score sums, centred on their mean.
        bandwidth_fraction = min(bandwidth / period_count, 1.0)
        bias_ratio = between_fraction * bias_ratio + (1 - between_fraction) * (
            1 - bandwidth_fraction + bandwidth_fraction**2 / 3
        )
        inverse_df = between_fraction * inverse_df + (1 - between_fraction) * bandwidth_fraction / 1.5
        return np.array(
            [np.clip(inverse_df, 1 / period_count, 1.0), np.sqrt(invert_nonzero(np.maximum(bias_ratio, 0)))]
        )

    def compute_between_fraction(self, contrasts: FloatArray) -> FloatArray:
        """Return the fraction of each contrast's variance that comes from the period means."""
        return np.square(self.whitened_means @ contrasts).sum(axis=0)

    def has_time_effects(self, sigma: float) -> bool:
        """Return whether the model fits every period's mean, relative to the residual standard deviation `sigma`."""
        return bool(np.linalg.norm(self.residuals) <= _ZERO_RESIDUAL_TOLERANCE * sigma)

    def flag_common_shocks(self, contrasts: FloatArray, sigma: float) -> BoolArray:
        """Flag the contrasts that depend on the period means, if those vary more than independent groups explain."""
        from scipy.special import chdtri

        if not sigma > 0 or self.has_time_effects(sigma):
            return np.zeros(contrasts.shape[1], dtype=bool)
        # Let M be the periods' block of the residual-maker matrix. The sum of squares has expectation tr M
        # (`residual_df`), plus tr M² (`squared_trace`) for each unit of common-shock variance.
        sum_of_squares = self.residuals @ self.residuals / sigma**2
        residual_df = max(self._residual_df, _ZERO_RESIDUAL_TOLERANCE)
        squared_trace = max(
            2 * residual_df - len(self) + np.square(self.whitened_means.T @ self.whitened_means).sum(),
            residual_df**2 / len(self),
        )
        is_significant = sum_of_squares * residual_df / squared_trace > chdtri(
            residual_df**2 / squared_trace, _SIGNIFICANCE_LEVEL
        )
        return is_significant & (
            self.compute_between_fraction(contrasts) * (sum_of_squares - residual_df) / squared_trace
            > _MAX_COMMON_SHOCK_FRACTION
        )

    def flag_single_period_contrasts(self, contrasts: FloatArray) -> BoolArray:
        """Flag the contrasts that depend on periods with their own effects, if most periods have one.

        Too few other periods then remain to estimate the variance.
        """
        is_singleton = np.square(self.whitened_means).sum(axis=1) > 1 - UNIT_LEVERAGE_TOLERANCE
        return (2 * is_singleton.sum() > len(self)) & (
            np.square(self.whitened_means[is_singleton] @ contrasts).sum(axis=0) > MATERIAL_VARIANCE_FRACTION
        )

    def flag_nonstationary(self, contrasts: FloatArray) -> BoolArray:
        """Flag the contrasts that depend on the period means, if the residuals are nonstationary."""
        return is_nonstationary(self.autocorrelation, len(self)) & (
            self.compute_between_fraction(contrasts) > MATERIAL_VARIANCE_FRACTION
        )

    def flag_trend_sensitive(self, slope_map: FloatArray, half_widths: FloatArray) -> BoolArray:
        """Flag the slopes that adding a linear trend would shift by over `_MAX_TREND_SHIFT` of their `half_widths`.

        `slope_map` maps coordinates to slopes, shape (coordinates, columns). Nothing is flagged if the model already
        spans the trend.
        """
        trend = np.arange(len(self)) - np.average(np.arange(len(self)), weights=self.weight_sums)
        trend *= np.sqrt(self.weight_sums / (self.weight_sums @ trend**2))
        explained = trend @ self.whitened_means
        if (unexplained_fraction := 1 - explained @ explained) < _TREND_COLLINEARITY_TOLERANCE:
            return np.zeros(len(half_widths), dtype=bool)
        shifts = (
            explained @ slope_map * (trend @ self.residuals) / unexplained_fraction / math.sqrt(self.weight_sums.sum())
        )
        return np.abs(shifts) > _MAX_TREND_SHIFT * half_widths


def _has_many_times(rows: Rows) -> bool:
    """Return whether `rows` has more than `_MAX_PERIODS` distinct times."""
    return len(rows) > _MAX_PERIODS and len(np.unique(np.asarray(rows.time))) > _MAX_PERIODS


def _sum_by_period(fit: WhitenedFit, batch: Rows) -> tuple[FloatArray, FloatArray]:
    """Return the distinct times of `batch`, and each one's sums of scores, weighted rows, residuals and weights."""
    (whitened_rows, residuals), root_weights = fit.whiten_rows(batch), np.sqrt(batch.weight)
    columns = [
        whitened_rows * residuals[:, None],
        whitened_rows * root_weights[:, None],
        residuals * root_weights,
        batch.weight,
    ]
    return sum_by_key(np.asarray(batch.time), np.column_stack(columns))


def _compute_window_sums(values: FloatArray, length: int, bandwidth: int) -> FloatArray:
    """Sum the first `length` rows of each window of `bandwidth` periods that overlaps `values`, padded with zeros."""
    cumulative_sums = np.cumsum(np.pad(values, ((bandwidth, bandwidth - 1), (0, 0))), axis=0)
    return cumulative_sums[length:] - cumulative_sums[:-length]
