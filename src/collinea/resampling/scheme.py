"""How a dataset is resampled: by rows, by whole groups, or forward in time.

Every random choice is a hash of the seed, its random stream and the sample's number. So all remedies share the same
folds and resamples, however the work is divided.
"""

import math
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np

from collinea.core.arrays import BoolArray, FloatArray, IntArray
from collinea.core.labels import hash_keys
from collinea.core.rows import Rows
from collinea.errors import InputError
from collinea.problem.base import Problem
from collinea.problem.dataset import Dataset
from collinea.problem.folds import Folds
from collinea.problem.sampling_design import SamplingDesign, UnitIndex
from collinea.resampling.reweighting import HIGH_DIMENSION_RATIO, compute_weights_at_quantiles

MAX_SPLITS = 5000
_PANEL_GROUP_FOLD_COUNT = 3


class RandomStream(IntEnum):
    """Identifies an independent sequence of random choices."""

    TUNING = 1
    RESAMPLE = 2
    RESAMPLE_INNER_CV = 3
    OUTER_CV = 4
    NESTED_INNER_CV = 5
    STABLE_RULE = 6
    HALF_SAMPLES = 7
    HOLDOUT = 8


@dataclass(frozen=True)
class ResamplingScheme:
    """Draws bootstrap counts and assigns folds, over the sampling units of a problem."""

    sampling_design: SamplingDesign
    seed: int
    dataset: Dataset

    @staticmethod
    def from_problem(problem: Problem) -> ResamplingScheme:
        return ResamplingScheme(problem.sampling_design, problem.seed, problem.dataset)

    @property
    def is_grouped(self) -> bool:
        return self.dataset.is_grouped

    @property
    def unit_description(self) -> str:
        """What a resample is drawn from, as text for the user."""
        return "reweighted " * bool(self._compute_reweighting_ratio(1.0)) + self.sampling_design.unit_description

    def _compute_reweighting_ratio(self, row_fraction: float) -> float:
        """Return columns over rows in `row_fraction` of the rows if that calls for reweighting, and otherwise zero."""
        dataset = self.dataset
        if (
            dataset.is_wide
            or self.sampling_design.has_frequency_resampling
            or not isinstance(self.sampling_design.sampling_units, Rows)
        ):
            return 0.0
        dimension_ratio = (int(dataset.moment_batch.rank[0]) + 1) / max(
            row_fraction * (dataset.row_count - dataset.nuisance_df), 1.0
        )
        return dimension_ratio if HIGH_DIMENSION_RATIO <= dimension_ratio < 1 else 0.0

    def _compute_hashes(self, sample_numbers: IntArray, keys: IntArray, random_stream: RandomStream) -> Any:
        """Return a 64-bit hash for each sample and key."""
        return hash_keys(
            hash_keys(sample_numbers, self.seed, random_stream)[:, None] + keys.astype(np.uint64), self.seed
        )

    def draw_random_ranks(
        self, is_present: BoolArray, units: UnitIndex, sample_numbers: IntArray, random_stream: RandomStream
    ) -> IntArray:
        """Return each unit's rank in a random order, samples × units. Units that are present come first.

        For a binary target, units with more of the minority class come first, so that cyclic assignment stratifies.
        """
        order = np.argsort(
            self._compute_hashes(sample_numbers, units.keys, random_stream)
            | (~is_present).astype(np.uint64) * np.uint64(2**64 - 1),
            axis=1,
        )
        if (class_weight_sums := self.sampling_design.class_weight_sums) is not None:
            # Single precision keeps the weights' last digits from breaking ties.
            minority_weights = np.where(is_present, units.sum_by_key(class_weight_sums[0]), -1.0).astype(np.float32)
            stratified_order = np.argsort(-np.take_along_axis(minority_weights, order, 1), axis=1, kind="stable")
            order = np.take_along_axis(order, stratified_order, 1)
        ranks = np.empty_like(order)
        np.put_along_axis(ranks, order, np.arange(len(units)), axis=1)
        return ranks

    def draw_bootstrap_counts(
        self, sample_numbers: IntArray, random_stream: RandomStream, parent_counts: FloatArray | None = None
    ) -> FloatArray:
        """Return how often each sampling unit occurs in each resample, samples × units.

        With `parent_counts`, the resamples are drawn from the sample that has those counts, and not from all units.
        """
        sampling_design = self.sampling_design
        parent_counts = sampling_design.full_sample_counts[0] if parent_counts is None else parent_counts
        if sampling_design.has_frequency_resampling:
            weight_sums = sampling_design.weight_sum * parent_counts
            rngs = (np.random.default_rng([self.seed, random_stream, int(sample)]) for sample in sample_numbers)
            return (
                np.array([rng.multinomial(round(weight_sums.sum()), weight_sums / weight_sums.sum()) for rng in rngs])
                / sampling_design.weight_sum
            )
        time_blocks = None if self.is_grouped else sampling_design.periods
        units = time_blocks or sampling_design.bootstrap_units
        present_indices = np.flatnonzero(units.compute_presence_mask(parent_counts[None])[0])
        unit_count = len(present_indices)
        # The circular block bootstrap, with the usual length T^(1/3).
        block_length = math.ceil(unit_count ** (1 / 3)) if time_blocks else 1
        hashes = self._compute_hashes(sample_numbers, np.arange(-(-unit_count // block_length)), random_stream)
        if unit_count > 2 * block_length and (
            dimension_ratio := self._compute_reweighting_ratio(float(np.mean(parent_counts > 0)))
        ):
            weights = np.zeros((len(sample_numbers), len(units)))
            weights[:, present_indices] = _compute_block_weights(hashes, dimension_ratio, unit_count, block_length)
            return units.expand_to_sampling_units(weights) * parent_counts
        drawn_indices = ((hashes >> np.uint64(32)) * np.uint64(unit_count) >> np.uint64(32)).view(np.int64)
        if block_length > 1:
            drawn_indices = (drawn_indices[:, :, None] + np.arange(block_length)).reshape(len(sample_numbers), -1)[
                :, :unit_count
            ] % unit_count
        flat_indices = present_indices[drawn_indices] + len(units) * np.arange(len(sample_numbers))[:, None]
        draw_counts = np.bincount(flat_indices.ravel(), minlength=len(sample_numbers) * len(units))
        counts = units.expand_to_sampling_units(draw_counts.reshape(len(sample_numbers), -1))
        return (
            counts
            if sampling_design.count_deviation_scale == 1
            else 1 + sampling_design.count_deviation_scale * (counts - 1)
        ) * parent_counts

    def resolve_fold_count(self, cv: int | str) -> int:
        """Return the number of folds for `cv`, at most the number of rows, groups or later periods."""
        periods = self.sampling_design.periods
        max_fold_count = len(self._get_fold_units(cv)) if periods is None else len(periods) // 2
        if periods is not None and max_fold_count < 2:
            raise InputError("Cross-validation needs at least 4 different times.")
        if max_fold_count < 2 or (self.is_grouped and len(self.sampling_design.bootstrap_units) < 2):
            raise InputError("Cross-validation needs at least 2 groups.")
        class_weight_sums, units = self.sampling_design.class_weight_sums, periods or self._get_fold_units(cv)
        if class_weight_sums is not None and np.count_nonzero(units.sum_by_key(class_weight_sums[0])) < 2:
            unit_name = "time" if periods else "group" if self.is_grouped else "row, or one bucket of rows,"
            raise InputError(
                f"Only one {unit_name} has the rarer outcome, so some training set would lack it, and cross-validation "
                "is impossible. Give the remedy a setting, or fit Firth()."
            )
        fold_count = max_fold_count if isinstance(cv, str) else min(cv, max_fold_count)
        if fold_count > MAX_SPLITS:
            raise InputError(
                f"Leaving out each of {max_fold_count:,} rows means as many refits, and the limit is {MAX_SPLITS:,}. "
                "Use cv=10; only ridge and least squares have a closed form."
            )
        return fold_count

    def build_folds(
        self, cv: int | str | Folds, counts: FloatArray, sample_numbers: IntArray, random_stream: RandomStream
    ) -> Folds:
        """Return folds for each sample in `counts`. Copies of a sampling unit share a fold."""
        if isinstance(cv, Folds):
            return Folds(np.repeat(cv.block_indices, len(sample_numbers), axis=0), cv.train_mask, cv.test_mask)
        fold_count = self.resolve_fold_count(cv)
        if self.sampling_design.periods is None:
            return Folds.from_test_blocks(
                self._assign_folds(self._get_fold_units(cv), fold_count, counts, sample_numbers, random_stream),
                fold_count,
            )
        # The first half of the time only trains. Each later block is predicted from all that came before it.
        is_present = self.sampling_design.periods.compute_presence_mask(counts)
        period_counts = is_present.sum(axis=1, keepdims=True)
        later_period_indices = np.cumsum(is_present, axis=1) - 1 - (period_counts + 1) // 2
        block_indices = self.sampling_design.periods.expand_to_sampling_units(
            np.where(
                later_period_indices < 0, 0, 1 + later_period_indices * fold_count // np.maximum(period_counts // 2, 1)
            )
        )
        train, test = np.tri(fold_count, fold_count + 1, dtype=bool), np.eye(fold_count, fold_count + 1, 1, dtype=bool)
        if not self.is_grouped:
            return Folds(block_indices, train, test)
        group_fold_count = min(_PANEL_GROUP_FOLD_COUNT, len(self.sampling_design.fold_units))
        is_test_group = np.eye(group_fold_count, dtype=bool)
        block_indices = block_indices * group_fold_count + self._assign_folds(
            self.sampling_design.fold_units, group_fold_count, counts, sample_numbers, random_stream
        )
        return Folds(block_indices, np.kron(train, ~is_test_group), np.kron(test, is_test_group))

    def _get_fold_units(self, cv: int | str) -> UnitIndex:
        return self.sampling_design.bootstrap_units if cv == "loo" else self.sampling_design.fold_units

    def _assign_folds(
        self,
        units: UnitIndex,
        fold_count: int,
        counts: FloatArray,
        sample_numbers: IntArray,
        random_stream: RandomStream,
    ) -> IntArray:
        """Return the fold index of each sampling unit, samples × units."""
        ranks = self.draw_random_ranks(units.compute_presence_mask(counts), units, sample_numbers, random_stream)
        if self.sampling_design.class_weight_sums is not None:
            # Each run of `fold_count` consecutive ranks starts at a random fold.
            rotations = self._compute_hashes(
                sample_numbers, np.arange(len(units) // fold_count + 1), random_stream
            ) % np.uint64(fold_count)
            ranks = ranks + np.take_along_axis(rotations.view(np.int64), ranks // fold_count, axis=1)
        return units.expand_to_sampling_units(ranks % fold_count)

    def draw_complementary_halves(self, pair_numbers: IntArray) -> IntArray:
        """Return each sampling unit's half in each pair: 0 or 1, or 2 for the odd unit that is left over."""
        units = self.sampling_design.bootstrap_units
        ranks = self.draw_random_ranks(
            np.ones((len(pair_numbers), len(units)), bool), units, pair_numbers, RandomStream.HALF_SAMPLES
        )
        if self.sampling_design.class_weight_sums is None:
            return units.expand_to_sampling_units(ranks // (len(units) // 2))
        half_indices = self._assign_folds(
            units, 2, np.ones((len(pair_numbers), len(self.sampling_design))), pair_numbers, RandomStream.HALF_SAMPLES
        )
        return np.where(units.expand_to_sampling_units(ranks) < len(units) // 2 * 2, half_indices, 2)

    def draw_holdout_mask(self, test_fraction: float) -> BoolArray:
        """Return a mask of a random `test_fraction` of the sampling units, stratified by class."""
        units = self.sampling_design.bootstrap_units
        ranks = self.draw_random_ranks(
            np.ones((1, len(units)), bool), units, np.zeros(1, np.int64), RandomStream.HOLDOUT
        )
        test_unit_count = max(1, round(len(units) * test_fraction))
        if self.sampling_design.class_weight_sums is None:
            return units.expand_to_sampling_units(ranks)[0] < test_unit_count
        return units.expand_to_sampling_units(
            (ranks * test_unit_count + len(units) // 2) % len(units) + test_unit_count >= len(units)
        )[0]


def _compute_block_weights(hashes: Any, dimension_ratio: float, unit_count: int, block_length: int) -> FloatArray:
    """Return weights for `unit_count` units, from one hash for each block. Blocks start anywhere and wrap around."""
    random_offsets = hash_keys(hashes[:, 0], 0)[:, None]
    quantiles = (np.argsort(hashes, axis=1) + (random_offsets >> np.uint64(11)) / 2.0**53) / hashes.shape[1]
    block_indices = (
        (np.arange(unit_count) + (random_offsets % np.uint64(unit_count)).view(np.int64)) % unit_count // block_length
    )
    return compute_weights_at_quantiles(np.take_along_axis(quantiles, block_indices, axis=1), dimension_ratio)
