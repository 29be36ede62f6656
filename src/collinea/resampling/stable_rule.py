"""The stable rule: the weakest setting at which coefficients vary little more than uncorrelated columns' would."""

from dataclasses import dataclass

import numpy as np

from collinea.core.arrays import BoolArray, FloatArray
from collinea.core.compiled import kernel
from collinea.limits import MAX_ABS_VALUE
from collinea.parallel import map_in_parallel, split_into_chunks
from collinea.problem.base import Problem
from collinea.remedies.base import Remedy
from collinea.resampling.scheme import RandomStream, ResamplingScheme
from collinea.resampling.tuning import ValidationCurves

_MAX_EXPLAINED_VARIANCE_LOSS = 0.1
"""The fraction of the explained variance that a stable setting may lose."""


@dataclass(frozen=True)
class StableRuleResult:
    max_sd: FloatArray
    """The largest standard deviation of a standardised coefficient, at each setting."""
    sd_limit: float
    is_eligible: BoolArray
    """The settings that still fit the data. Shrinking every coefficient to zero would be trivially stable."""

    @property
    def chosen_index(self) -> int:
        """The weakest eligible setting within `sd_limit`; if there is none, the one with the smallest `max_sd`."""
        stable_indices = np.flatnonzero(self.is_eligible & (self.max_sd <= self.sd_limit))
        return int(
            stable_indices[-1] if len(stable_indices) else np.where(self.is_eligible, self.max_sd, np.inf).argmin()
        )


def apply_stable_rule(
    sample: Problem,
    unit_counts: FloatArray,
    remedy: Remedy,
    curves: ValidationCurves,
    resample_count: int,
    stable_factor: float,
) -> StableRuleResult:
    """Bootstrap `remedy` along the grid of `curves`, on the one `sample` that has the counts `unit_counts`.

    The limit is `stable_factor` times the standard deviation that an uncorrelated column's coefficient would have.
    """
    grid, mse, best_index, scheme = (
        curves.grid,
        curves.mse[0],
        int(curves.mse.argmin()),
        ResamplingScheme.from_problem(sample),
    )
    sample_slopes = np.ascontiguousarray(sample.extract_slopes(sample.fit_remedy(remedy, grid)[0]))

    def fit_resamples(chunk: slice) -> FloatArray:
        counts = scheme.draw_bootstrap_counts(np.arange(chunk.start, chunk.stop), RandomStream.STABLE_RULE, unit_counts)
        resampled = sample.build_training_sets(counts, share_target_scale=True)
        slopes = np.ascontiguousarray(
            sample.extract_slopes(resampled.fit_remedy(remedy, grid.repeat(len(counts), axis=0)))
        )
        slopes[~resampled.can_be_fitted] = sample_slopes
        return slopes

    chunks, (deviation_sums, squared_deviation_sums) = (
        split_into_chunks(resample_count, sample.compute_samples_per_chunk()),
        np.zeros((2, *sample_slopes.shape)),
    )
    for slopes in map_in_parallel(fit_resamples, chunks, "Finding a stable penalty", sample.max_threads):
        _accumulate_deviations(
            slopes.reshape(len(slopes), -1),
            sample_slopes.ravel(),
            deviation_sums.ravel(),
            squared_deviation_sums.ravel(),
        )
    variances = np.maximum(squared_deviation_sums - deviation_sums**2 / resample_count, 0) / resample_count
    max_sds = (np.sqrt(variances) * sample.moment_batch.sd[0, :-1]).max(axis=1)
    max_sds = np.nan_to_num(max_sds, nan=MAX_ABS_VALUE)  # a setting at which some resample has no finite fit
    is_eligible = mse <= mse[best_index] + max(
        _MAX_EXPLAINED_VARIANCE_LOSS * (sample.null_loss - mse[best_index]), curves.se[0, best_index]
    )
    return StableRuleResult(max_sds, stable_factor * sample.estimate_uncorrelated_sd(mse[best_index]), is_eligible)


@kernel
def _accumulate_deviations(fits: FloatArray, centre: FloatArray, sums: FloatArray, squares: FloatArray) -> None:
    """Add each fit's deviations from `centre` to `sums` and `squares`, in one pass: a wide fit exceeds the cache."""
    for fit in fits:
        for j in range(len(fit)):
            deviation = fit[j] - centre[j]
            sums[j] += deviation
            squares[j] += deviation * deviation
