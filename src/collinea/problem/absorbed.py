"""The squared-error problem with absorbed fixed effects."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from collinea.core.arrays import FloatArray, IntArray
from collinea.core.moment_batch import MomentBatch
from collinea.core.rows import Rows
from collinea.core.sufficient_statistics import SufficientStatistics
from collinea.core.training_sets import TrainingSets
from collinea.problem.fixed_effects import FixedEffects
from collinea.problem.folds import Folds
from collinea.problem.gaussian import GaussianProblem
from collinea.solvers.absorber import Absorber

_LEAKAGE_TOLERANCE = 1e-4
"""The tolerated relative bias of a held-out MSE.

Effects fitted to all n rows reduce it by about 2·columns·(cross-cluster effects)/n².
"""
_ABSORB_OVERHEAD_OPERATIONS = 2e6
"""The Python overhead of refitting effects for one training set, in multiply-adds."""


@dataclass(frozen=True, eq=False)
class AbsorbedProblem(GaussianProblem):
    """A Gaussian problem whose sampling units are demeaned by the full-sample effects. Test sets keep that demeaning.

    A training set that refits its own effects is independent of such a test set. Effects nested within a group need no
    refitting, because groups are sampled whole.
    """

    _unabsorbed: GaussianProblem | None = None
    """The same training sets before demeaning, which determine the scale of each set."""

    @cached_property
    def unabsorbed(self) -> GaussianProblem:
        return self._unabsorbed or GaussianProblem(
            self.dataset.unabsorbed, self.seed, self.has_many_samples, self._needs_row_units
        )

    @property
    def _fixed_effects(self) -> FixedEffects:
        assert self.dataset.fixed_effects is not None
        return self.dataset.fixed_effects

    @property
    def _should_refit_effects(self) -> bool:
        """Return whether reusing the full-sample effects would bias held-out errors by more than the tolerance."""
        cross_cluster_count = self._fixed_effects.cross_cluster_effect_count
        residual_df = self.dataset.row_count - self._fixed_effects.rank + cross_cluster_count
        return (
            2 * min(len(self.dataset.layout.columns), residual_df) * cross_cluster_count
            > _LEAKAGE_TOLERANCE * residual_df**2
        )

    @property
    def _needs_row_units(self) -> bool:
        return self.needs_rows or self._should_refit_effects

    @cached_property
    def _training_moment_batch(self) -> MomentBatch:
        return MomentBatch.from_statistics(
            self.statistics, self.dataset.layout, self._target_scale, self.unabsorbed.statistics
        )

    def _attach_unabsorbed(self, problem: GaussianProblem, unabsorbed: GaussianProblem) -> AbsorbedProblem:
        return replace(problem, _unabsorbed=unabsorbed)  # type: ignore[call-arg, return-value]

    def _summarize_fold_blocks(
        self, counts: FloatArray, folds: Folds | None
    ) -> tuple[SufficientStatistics, SufficientStatistics] | None:
        return None if self._should_refit_effects else super()._summarize_fold_blocks(counts, folds)

    def _summarize_training_sets(self, training_sets: TrainingSets) -> SufficientStatistics:
        if not self._should_refit_effects:
            return super()._summarize_training_sets(training_sets)
        rows, level_counts = self.sampling_design.sampling_units, self._fixed_effects.absorber.level_counts
        assert isinstance(rows, Rows) and rows.levels is not None
        sd, selected = self.dataset.moment_batch.sd[0], rows.take_rows(training_sets.unit_indices)
        selected = replace(selected, weight=selected.weight * training_sets.unit_counts)
        for set_slice in map(slice, training_sets.start_offsets[:-1], training_sets.start_offsets[1:]):
            set_rows = selected.take_rows(set_slice)
            set_rows = Absorber(
                rows.levels[training_sets.unit_indices[set_slice]], level_counts, set_rows.weight
            ).demean_rows(set_rows, 0 * sd, sd)[0]
            selected.x[set_slice], selected.y[set_slice] = set_rows.x, set_rows.y
        return selected.summarize_sets(
            TrainingSets(training_sets.start_offsets, np.arange(len(selected)), np.ones(len(selected)))
        )

    def build_training_sets(
        self, counts: FloatArray, folds: Folds | None = None, share_target_scale: bool = False
    ) -> AbsorbedProblem:
        return self._attach_unabsorbed(
            super().build_training_sets(counts, folds, share_target_scale),
            self.unabsorbed.build_training_sets(counts, folds),
        )

    def attach_folds(self, folds: Folds) -> AbsorbedProblem:
        return self._attach_unabsorbed(super().attach_folds(folds), self.unabsorbed.attach_folds(folds))

    def split_train_test(
        self, training_set_indices: IntArray, splits: IntArray
    ) -> tuple[AbsorbedProblem, GaussianProblem]:
        train, test = super().split_train_test(training_set_indices, splits)
        return self._attach_unabsorbed(train, self.unabsorbed.split_train_test(training_set_indices, splits)[0]), test

    def build_test_set_from_rows(self, rows: Rows) -> GaussianProblem:
        return super().build_test_set_from_rows(self._fixed_effects.shift_by_effects(rows, -1))

    def replace_rows(self, rows: Rows) -> AbsorbedProblem:
        unabsorbed = self._fixed_effects.shift_by_effects(rows, 1)
        demeaned = FixedEffects.from_rows(
            unabsorbed, self._fixed_effects.absorber.level_counts, self.dataset.has_frequency_weights
        )[1]
        return self._attach_unabsorbed(
            super().build_test_set_from_rows(demeaned), self.unabsorbed.build_test_set_from_rows(unabsorbed)
        )

    def copy_borrowed_rows(self) -> AbsorbedProblem:
        return self._attach_unabsorbed(super().copy_borrowed_rows(), self.unabsorbed.copy_borrowed_rows())

    @property
    def estimated_operations(self) -> float:
        element_count = self.dataset.row_count * self.sampling_design.sampling_units.width
        return (
            1.5 * super().estimated_operations
            + 6 * (_ABSORB_OVERHEAD_OPERATIONS + 200 * element_count) * self._should_refit_effects
        )

    @property
    def _training_sets_per_chunk(self) -> int:
        elements_per_set = (
            len(self.sampling_design) * self.sampling_design.sampling_units.width if self._should_refit_effects else 1
        )
        return max(1, min(super()._training_sets_per_chunk, (1 << 21) // elements_per_set))
