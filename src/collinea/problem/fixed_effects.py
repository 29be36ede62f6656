"""The fixed effects that were absorbed from a dataset's rows, and the degrees of freedom that they use."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from collinea.core.arrays import BoolArray, FloatArray, IntArray, compute_gram_root, invert_nonzero
from collinea.core.labels import count_nesting_violations, factorize_keys
from collinea.core.moment_batch import compute_sd_and_rms
from collinea.core.rows import Rows
from collinea.core.spectrum import ROUNDING_TOLERANCE
from collinea.core.sufficient_statistics import SufficientStatistics
from collinea.limits import MAX_ABS_VALUE
from collinea.solvers.absorber import Absorber


@dataclass(frozen=True, eq=False)
class FixedEffects:
    absorber: Absorber
    effects: FloatArray
    """The effect of each level on each column and on the target, with shape (levels, columns + 1)."""
    unabsorbed_statistics: SufficientStatistics
    """The statistics of the rows before demeaning. They are accurate enough for scales, but not for fitting."""
    is_singleton: BoolArray
    """Marks the rows that are the only ones in a level, and so are fitted exactly."""
    cluster_labels: IntArray
    """Each row's cluster: its group, or else its time index, or else its row index."""
    input_indices: IntArray

    @staticmethod
    def from_rows(rows: Rows, level_counts: Sequence[int], has_frequency_weights: bool) -> tuple[FixedEffects, Rows]:
        """Return the fixed effects and the demeaned `rows`. `level_counts` has one entry per factor."""
        assert rows.levels is not None
        absorber, statistics = Absorber(rows.levels, level_counts, rows.weight), rows.compute_statistics()
        demeaned, effects = absorber.demean_rows(rows, statistics.mean[0], compute_sd_and_rms(statistics)[0][0])
        # Replacing the factor releases the reference to the rows.
        statistics = statistics.replace_factor(
            statistics.factor if statistics.is_wide else compute_gram_root(statistics.gram[0])[None]
        )
        if (cluster_labels := rows.groups) is None:
            cluster_labels = np.arange(len(rows)) if rows.time is None else np.unique(rows.time, return_inverse=True)[1]
        is_singleton = absorber.find_singletons(has_frequency_weights & (rows.user_weight > 1))
        return FixedEffects(absorber, effects, statistics, is_singleton, cluster_labels, rows.input_indices), demeaned

    @property
    def rank(self) -> int:
        return self.absorber.rank

    def shift_by_effects(self, rows: Rows, sign: float) -> Rows:
        """Return `rows` with the effects of their levels added (`sign=1`) or subtracted (`sign=-1`)."""
        assert rows.levels is not None
        x, y = np.array(rows.x, order="C"), rows.y.copy()
        for levels in rows.levels.T:
            x += (sign * self.effects[:, :-1])[levels]
            y += sign * self.effects[levels, -1]
        # Restore exact zeros: a column that is zero in a training set would otherwise be scaled up from rounding error.
        x[np.abs(x) <= ROUNDING_TOLERANCE * compute_sd_and_rms(self.unabsorbed_statistics)[1][0, :-1]] = 0.0
        return replace(rows, x=x, y=y)

    def compute_target_effects(self, slopes: FloatArray) -> FloatArray:
        """Return each level's normalised effect on the target, given the `slopes`."""
        return self.normalize_effects(self.effects[:, -1] - self.effects[:, :-1] @ slopes)

    def normalize_effects(self, effects: FloatArray) -> FloatArray:
        """Shift `effects` so that the first factor's include the intercept and other factors' finite ones average 0."""
        factor_by_level = self.absorber.factor_by_level
        level_weights = self.absorber.level_weight_sums * (np.abs(effects) < MAX_ABS_VALUE**0.5)
        means = np.bincount(factor_by_level, level_weights * effects) * invert_nonzero(
            np.bincount(factor_by_level, level_weights) + 0.0
        )
        means[0] = -means[1:].sum()
        return effects - means[factor_by_level]

    def compute_added_leverage(self, rows: Rows) -> FloatArray:
        """Return the leverage that the effects give each row beyond that of an intercept."""
        return (
            self.absorber.leverage[np.searchsorted(self.input_indices, rows.input_indices)]
            - rows.weight / self.unabsorbed_statistics.weight_sum[0]
        )

    @cached_property
    def _nonsingleton_labels(self) -> tuple[IntArray, IntArray]:
        """Return the levels and the cluster labels of the non-singleton rows."""
        selection = np.flatnonzero(~self.is_singleton) if self.is_singleton.any() else slice(None)
        return self.absorber.levels[selection], self.cluster_labels[selection]

    @cached_property
    def _level_counts_by_nesting(self) -> IntArray:
        """Return (factors, 2) counts of the non-singleton levels within one cluster, and of those spanning several."""
        (levels, cluster_labels), level_count, counts = (
            self._nonsingleton_labels,
            len(self.absorber.level_weight_sums),
            [],
        )
        for factor_levels in levels.T:
            crossing_count = np.count_nonzero(count_nesting_violations(factor_levels, level_count, cluster_labels))
            counts.append((np.count_nonzero(np.bincount(factor_levels)) - crossing_count, crossing_count))
        return np.array(counts)

    @property
    def cross_cluster_effect_count(self) -> int:
        """Return the number of effects that correlate residuals across clusters. Nested effects do not count."""
        return max(0, self.rank - int(self.is_singleton.sum()) - max(1, int(self._level_counts_by_nesting[:, 0].max())))

    @property
    def unnested_effect_count(self) -> int:
        """Return that number as fixest counts it: all levels but one of each factor that is not fully nested."""
        return int(
            sum(
                nested_count + crossing_count - 1
                for nested_count, crossing_count in self._level_counts_by_nesting
                if crossing_count
            )
        )

    @property
    def informative_cluster_count(self) -> int:
        """Return the number of clusters that have a non-singleton row."""
        return len(factorize_keys(self._nonsingleton_labels[1])[0])
