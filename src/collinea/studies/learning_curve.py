"""Test error against the number of training rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from collinea.core.arrays import FloatArray, IntArray
from collinea.errors import InputError, require_count
from collinea.limits import MAX_ABS_VALUE, MIN_ROWS
from collinea.problem.base import Problem
from collinea.remedies.base import Remedy
from collinea.resampling.fitting import SampleLosses, TuningOptions, map_sample_chunks, score_samples
from collinea.result import DataResult
from collinea.studies.budget import MAX_RESAMPLING_COST
from collinea.studies.comparison import RemedyGroup
from collinea.text import deduplicate_labels

_MAX_TRAINING_FRACTION = 0.8  # of the rows, so that a fifth is left to score on
_MAX_SPLITS = 200


@dataclass(frozen=True, repr=False, eq=False)
class LearningCurve(DataResult):
    """`error[name]` is the median over splits at each of `sizes`, and `errors[name]` is sizes × splits.

    They are in the family's own measure. `rmse` is the root of the mean deviance, the same for a Gaussian target.

    Split `s` trains on the first rows (or groups) of `default_rng(seed + s).permutation` and tests on the rest.
    With `time=` there is one split: the latest fifth is the test, and the rows just before it train.

    Attributes:
        sizes: The numbers of training rows.
        rmse, error: By remedy, the median at each size. `error` is in the family's own measure.
        errors: By remedy, sizes × splits.
        baseline: For a model with no slopes.

    Example:
        >>> import collinea as cl
        >>> cl.learning_curve(cl.datasets.diabetes(), "target", "ridge", [30, 300]).rmse["ridge"].round()
        array([61., 56.])
    """

    target: str
    sizes: IntArray
    remedies: dict[str, Remedy]
    errors: dict[str, FloatArray]
    baseline: FloatArray

    @property
    def rmse(self) -> dict[str, FloatArray]:
        return {key: self.family.convert_error_to_root_deviance(error) for key, error in self.error.items()}

    @property
    def error(self) -> dict[str, FloatArray]:
        return {key: _compute_split_quantile(errors) for key, errors in self.errors.items()}

    @property
    def repeats(self) -> int:
        return next(iter(self.errors.values())).shape[1]

    def as_columns(self) -> Mapping[str, Any]:
        return {"rows": self.sizes, **self.error, "mean": self.baseline}

    @property
    def labels(self) -> dict[str, str]:
        return deduplicate_labels(
            {key: self.family.format_remedy_label(remedy.label) for key, remedy in self.remedies.items()}
        )

    def as_fields(self) -> Mapping[str, Any]:
        ranges = {
            key: np.column_stack([_compute_split_quantile(errors, probability) for probability in (0.05, 0.95)])
            for key, errors in self.errors.items()
        }
        return {**self._get_fields("sizes repeats rmse error"), "range": ranges, **self._get_fields("baseline ledger")}


def compute_learning_curve(
    remedy_groups: Sequence[RemedyGroup],
    sizes: Any,
    repeats: int | None,
    tuning_options: TuningOptions,
    paired: bool = False,
) -> LearningCurve:
    """Score every remedy at each training size.

    If `paired`, all sizes of a split share their test rows, so that a few splits show the shape of the curve.
    """
    errors: dict[str, FloatArray] = {}
    for problem, _, remedies in remedy_groups:
        dataset, valid_sizes = problem.dataset, _resolve_sizes(sizes, problem.dataset.row_count)
        split_count = (
            1
            if dataset.has_time
            else repeats
            or int(np.clip(MAX_RESAMPLING_COST / problem.estimated_operations // len(valid_sizes), 3, _MAX_SPLITS))
        )
        group_errors = _compute_test_errors(
            problem, list(remedies.values()), valid_sizes, split_count, tuning_options, paired
        )
        errors |= dict(zip(remedies, group_errors))
    remedies_by_name = {key: remedy for remedy_group in remedy_groups for key, remedy in remedy_group.remedies.items()}
    return LearningCurve(
        dataset.layout.target,
        valid_sizes,
        remedies_by_name,
        errors,
        _compute_split_quantile(group_errors[-1]),
        **dataset.provenance,
    )


def _compute_test_errors(
    problem: Problem,
    remedies: list[Remedy],
    sizes: IntArray,
    split_count: int,
    tuning_options: TuningOptions,
    paired: bool,
) -> FloatArray:
    """Return errors as remedies × sizes × splits, with the null model as the last remedy."""

    def score_splits(keys: IntArray) -> SampleLosses:
        mask_pairs = [
            _split_train_test(problem, int(sizes[size]), int(split))
            for size, split in zip(*np.divmod(keys, split_count))
        ]
        train, test = map(np.array, zip(*mask_pairs))
        if paired:
            test = np.array(
                [_split_train_test(problem, int(sizes.max()), int(split))[1] for split in keys % split_count]
            )
        return score_samples(problem, train, test, keys, remedies, tuning_options)

    scored = map_sample_chunks(problem, len(sizes) * split_count, score_splits, "Learning curve")
    if not scored.test_weight_sums.all() and problem.dataset.family.is_gaussian:
        raise InputError("Some size leaves no rows to test on. Give smaller sizes.")
    mean = scored.losses / np.where(scored.test_weight_sums > 0, scored.test_weight_sums, np.nan)
    return problem.dataset.family.convert_deviance_to_error(mean).reshape(-1, len(sizes), split_count)


def _compute_split_quantile(errors: FloatArray, probability: float = 0.5) -> FloatArray:
    """Return a quantile over splits for each size. A split with no finite fit ranks last, and gives NaN if selected."""
    quantiles = np.quantile(np.nan_to_num(errors, nan=MAX_ABS_VALUE), probability, axis=1)
    return np.where(quantiles < MAX_ABS_VALUE**0.5, quantiles, np.nan)


def _split_train_test(problem: Problem, training_size: int, split_number: int) -> tuple[np.ndarray, np.ndarray]:
    """Return train and test masks of the sampling units, with at most about `training_size` training rows."""
    periods, row_counts = problem.sampling_design.periods, problem.sampling_design.rows_per_unit
    units = periods or problem.sampling_design.bootstrap_units
    row_counts = (
        row_counts if units.key_indices is None else np.bincount(units.key_indices, row_counts).astype(np.float64)
    )
    if periods:
        order = np.arange(min(len(units) - 1, round(_MAX_TRAINING_FRACTION * len(units))))[::-1]
    else:
        order = np.random.default_rng(problem.seed + split_number).permutation(len(units))[:-1]
    train = np.zeros(len(units), dtype=bool)
    train[order[: max(1, np.searchsorted(np.cumsum(row_counts[order]), training_size, side="right"))]] = True
    test = np.arange(len(units)) >= len(order) if periods else ~train
    return units.expand_to_sampling_units(train[None])[0], units.expand_to_sampling_units(test[None])[0]


def _resolve_sizes(sizes: Any, row_count: int) -> IntArray:
    """Return the validated `sizes`, or by default up to six geometrically spaced ones."""
    if sizes is None:
        smallest = max(MIN_ROWS, min(20, row_count // 2), row_count // 20)
        return np.unique(
            np.geomspace(smallest, max(smallest, min(_MAX_TRAINING_FRACTION * row_count, row_count - 1)), 6).astype(
                np.int64
            )
        )
    valid_sizes = np.array([require_count("Each of sizes", size, MIN_ROWS) for size in np.atleast_1d(sizes).tolist()])
    if not len(valid_sizes) or valid_sizes.max() >= row_count:
        raise InputError(
            f"sizes must be numbers of training rows below {row_count:,}, so that some are left to test on."
        )
    return valid_sizes
