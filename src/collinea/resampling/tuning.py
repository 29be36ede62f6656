"""Choosing a setting by cross-validated error, for many samples and remedies at once."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from collinea.core.arrays import FloatArray, IntArray, invert_nonzero
from collinea.families import GAUSSIAN, Family
from collinea.parallel import map_in_parallel, split_into_chunks
from collinea.problem.base import Problem
from collinea.remedies.base import Remedy
from collinea.remedies.parameter import Hyperparameter
from collinea.result import Result

_ROUNDING_TOLERANCE = 1e-12
_MAX_GRID_EXTENSIONS = 3
_MIN_RELATIVE_IMPROVEMENT = 1e-5
"""The grid is extended only if its last step reduces the error by this fraction."""
_MAX_INITIAL_GRID_ERROR_RATIO, _MAX_CONTINUATION_ERROR_RATIO = 1.15, 1.03
"""Ratios to the minimum error: above the first, a setting is deferred; below the second, deferred ones are scored."""


@dataclass(frozen=True, repr=False, eq=False)
class Tuning(Result):
    """Held-out error along a grid, and the setting chosen from it.

    Attributes:
        values, mse, se: The settings, with the mean held-out deviance at each, and its standard error.
        chosen, rule, best: The setting in use, how it was chosen, and the one with the least error.
        error, cost: At the chosen setting, and the share by which that exceeds the least.
        spread, spread_limit, steady: Under the stable rule.

    Example:
        >>> import collinea as cl
        >>> tuning = cl.fit(cl.datasets.diabetes(), "target", "lasso", rule="1se").tuning
        >>> tuning.chosen > tuning.best
        True
    """

    parameter: str
    values: FloatArray
    mse: FloatArray
    """The mean deviance over held-out rows, which for a Gaussian target is the mean squared error."""
    se: FloatArray
    """Across folds, as in cv.glmnet."""
    chosen: float
    rule: str
    folds: int
    spread: FloatArray | None = None
    """Under the stable rule: the largest bootstrap standard deviation of a standardised coefficient, at each value."""
    spread_limit: float | None = None
    family: Family = GAUSSIAN
    separated: int = 0
    """How many values are left out, since some fold has no finite fit at them."""
    skipped: int = 0
    """How many folds are left out, since their training rows have only one outcome."""

    @property
    def error(self) -> float:
        """At the chosen value, in the family's own measure."""
        return float(self.family.convert_deviance_to_error(self.rmse**2))

    def drop_nonfinite_settings(self) -> Tuning:
        """Return this tuning without the settings at which some fold has no finite fit."""
        if (is_kept := np.isfinite(self.mse)).all():
            return self
        is_kept[self.values == self.chosen] = True  # where none is finite, the simplest stands for them all
        arrays = {name: values[is_kept] for name, values in self._get_non_null_fields("values mse se spread").items()}
        return replace(self, separated=int(np.isinf(self.mse).sum()), **arrays)

    @property
    def is_count(self) -> bool:
        """Whether the values are numbers of components or terms, and not penalties."""
        return self.values.dtype.kind == "i"

    @property
    def best(self) -> float:
        """The value with the least error, whatever the rule."""
        return float(self.values[self.mse.argmin()])

    @property
    def rmse(self) -> float:
        """The RMSE at the chosen value. It is optimistic, since these rows chose it; `compare` is not."""
        return float(np.sqrt(self.mse[np.flatnonzero(self.values == self.chosen)[0]]))

    @property
    def steady(self) -> bool:
        """Whether the stable rule found an eligible value within `spread_limit`."""
        return self.spread is not None and bool(self.spread[self.values == self.chosen][0] <= self.spread_limit)

    @property
    def cost(self) -> float:
        """The fraction by which the chosen value's error exceeds the minimum."""
        min_error = float(self.family.convert_deviance_to_error(self.mse.min()))
        return self.error / min_error - 1 if 0 < min_error < np.inf else 0.0

    @property
    def has_visible_cost(self) -> bool:
        """Whether the cost would show as a percentage with one decimal."""
        return self.cost >= 0.001

    @property
    def one_se_threshold(self) -> float:
        """The minimum error plus its standard error."""
        return float(self.mse.min() * (1 + _ROUNDING_TOLERANCE) + self.se[self.mse.argmin()])

    @property
    def plausible_setting_count(self) -> int:
        """The length of the grid up to its last value with an error near the minimum, plus one more value."""
        return int(np.flatnonzero(self.mse <= _MAX_INITIAL_GRID_ERROR_RATIO * self.mse.min()).max(initial=0)) + 2

    def as_columns(self) -> Mapping[str, Any]:
        return {self.parameter: self.values, **self._get_non_null_fields("mse se spread")}

    def as_fields(self) -> Mapping[str, Any]:
        return self._get_fields(
            "parameter values mse se chosen rule folds spread spread_limit cost steady separated skipped"
        )


@dataclass(frozen=True)
class ValidationCurves:
    """Samples × settings, simplest first. The error is infinite past a sample's grid, or where no fit is finite."""

    grid: FloatArray
    mse: FloatArray
    se: FloatArray

    @staticmethod
    def from_fold_losses(grid: FloatArray, losses: FloatArray, weight_sums: FloatArray) -> ValidationCurves:
        """Build curves from summed `losses` (samples × folds × settings) and the test folds' `weight_sums`."""
        inverse_total = invert_nonzero(weight_sums.sum(axis=1))[:, None]
        mse = losses.sum(axis=1) * inverse_total
        deviations = losses * invert_nonzero(weight_sums)[:, :, None] - mse[:, None]
        degrees_of_freedom = np.maximum(np.count_nonzero(weight_sums, axis=1) - 1, 1)[:, None]
        se = np.sqrt(
            (weight_sums[:, None] @ np.minimum(np.abs(deviations), 1e150) ** 2)[:, 0]
            * inverse_total
            / degrees_of_freedom
        )
        return ValidationCurves(grid, np.where(np.isnan(mse), np.inf, mse), np.nan_to_num(se))

    def choose_indices(self, rule: str) -> IntArray:
        """Return each sample's simplest setting at the minimum error or, under "1se", within one SE of it."""
        samples, best = np.arange(len(self.mse)), self.mse.argmin(axis=1)
        threshold = self.mse[samples, best] * (1 + _ROUNDING_TOLERANCE) + (
            self.se[samples, best] if rule == "1se" else 0.0
        )
        return (self.mse <= threshold[:, None]).argmax(axis=1)

    def choose_settings(self, rule: str) -> FloatArray:
        return np.take_along_axis(self.grid, self.choose_indices(rule)[:, None], axis=1)

    def select_sample(self, sample: int) -> ValidationCurves:
        """Return the curve of one `sample`, without its infinite errors."""
        is_finite = np.isfinite(self.mse[sample])
        return ValidationCurves(
            self.grid[None, sample, is_finite], self.mse[None, sample, is_finite], self.se[None, sample, is_finite]
        )

    def find_improving_samples(self) -> IntArray:
        """Return the indices of the samples whose error is still falling at the most flexible setting."""
        if self.grid.shape[1] < 2:
            return np.empty(0, dtype=np.int64)
        return np.flatnonzero(self.mse[:, -1] < self.mse[:, :-1].min(axis=1) * (1 - _MIN_RELATIVE_IMPROVEMENT))

    def append_settings(self, samples: IntArray, extension: ValidationCurves) -> ValidationCurves:
        """Return these curves with the settings of `extension`, which covers only the given `samples`."""

        def append_columns(old: FloatArray, new: FloatArray, padding: float) -> FloatArray:
            block = np.full((len(old), new.shape[1]), padding)
            block[samples] = new
            return np.concatenate([old, block], axis=1)

        return ValidationCurves(
            append_columns(self.grid, extension.grid, np.nan),
            append_columns(self.mse, extension.mse, np.inf),
            append_columns(self.se, extension.se, 0.0),
        )

    def to_tuning(self, parameter: Hyperparameter, index: int, rule: str, fold_count: int) -> Tuning:
        """Return the first sample's curve as a `Tuning` whose chosen setting is at `index`."""
        order, values = parameter.compute_input_order(self.grid.shape[1]), parameter.cast_values(self.grid[0])
        return Tuning(
            parameter.name, values[order], self.mse[0, order], self.se[0, order], values[index].item(), rule, fold_count
        )


def extend_grid_while_improving(
    curves: ValidationCurves,
    parameter: Hyperparameter,
    column_count: int,
    score: Callable[[IntArray, FloatArray], ValidationCurves | None],
    max_extensions: int = _MAX_GRID_EXTENSIONS,
) -> ValidationCurves:
    """Extend the grid of each sample whose error is still falling, at most `max_extensions` times.

    `score(sample_indices, grid)` returns the curves of those samples on the extra settings.
    """
    for _ in range(max_extensions):
        samples = curves.find_improving_samples()
        extra_grid = parameter.build_grid_extension(curves.grid[samples], column_count) if len(samples) else None
        if extra_grid is None or (extra_curves := score(samples, extra_grid)) is None:
            break
        curves = curves.append_settings(samples, extra_curves)
    return curves


def cross_validate(
    samples: Problem,
    remedies: Sequence[Remedy],
    label: str | None = None,
    initial_grid_sizes: Mapping[Remedy, int] = {},
) -> list[ValidationCurves]:
    """Return the validation curves of each remedy. Each training set of `samples` has its own grid.

    Each fold is standardised on its own training rows. Beyond a remedy's entry in `initial_grid_sizes`, a sample is
    scored only if its error is still near its minimum.
    """
    grids, column_count = [samples.propose_grid(remedy) for remedy in remedies], len(samples.dataset.layout.columns)

    def score_extra_settings(remedy: Remedy, sample_indices: IntArray, grid: FloatArray) -> ValidationCurves:
        return _compute_validation_curves(samples, sample_indices, [remedy], [grid], label)[0]

    def score_remaining_settings(remedy: Remedy, curves: ValidationCurves, grid: FloatArray) -> ValidationCurves:
        if not (remaining_grid := grid[:, curves.grid.shape[1] :]).size:
            return curves
        sample_indices = np.flatnonzero(curves.mse[:, -1] < _MAX_CONTINUATION_ERROR_RATIO * curves.mse.min(axis=1))
        if not len(sample_indices):
            return curves
        return curves.append_settings(
            sample_indices, score_extra_settings(remedy, sample_indices, remaining_grid[sample_indices])
        )

    initial_grids = [grid[:, : initial_grid_sizes.get(remedy)] for remedy, grid in zip(remedies, grids)]
    full_grid_curves = map(
        score_remaining_settings,
        remedies,
        _compute_validation_curves(samples, np.arange(len(grids[0])), remedies, initial_grids, label),
        grids,
    )
    # Where the classes are separated, the error falls for ever as a penalty vanishes.
    extension_limits = [
        1 if samples.dataset.family.has_classes and not r.parameter.is_count else _MAX_GRID_EXTENSIONS for r in remedies
    ]
    return [
        extend_grid_while_improving(curves, r.parameter, column_count, partial(score_extra_settings, r), max_extensions)
        for r, curves, max_extensions in zip(remedies, full_grid_curves, extension_limits)
    ]


def _compute_validation_curves(
    samples: Problem,
    sample_indices: IntArray,
    remedies: Sequence[Remedy],
    grids: Sequence[FloatArray],
    label: str | None,
) -> list[ValidationCurves]:
    """Score each remedy's grid, which has one row for each of `sample_indices`, on every fold of those samples."""
    fold_count = len(samples.folds or ())
    sample_positions, fold_indices = np.divmod(np.arange(len(sample_indices) * fold_count), fold_count)

    def score_chunk(chunk: slice) -> list[FloatArray]:
        train, test = samples.split_train_test(sample_indices[sample_positions[chunk]], fold_indices[chunk])
        fits = (train.fit_remedy(remedy, grid[sample_positions[chunk]]) for remedy, grid in zip(remedies, grids))
        can_be_fitted = train.can_be_fitted
        return [
            test.weight_sum * can_be_fitted,
            *(np.where(can_be_fitted[:, None], losses, 0.0) for losses in train.compute_losses(test, fits)),
        ]

    scored = map_in_parallel(
        score_chunk, split_into_chunks(len(sample_positions), samples.splits_per_chunk), label, samples.max_threads
    )
    weight_sums, *losses = map(np.concatenate, zip(*scored))
    weight_sums = weight_sums.reshape(len(sample_indices), fold_count)
    return [
        ValidationCurves.from_fold_losses(grid, remedy_losses.reshape(len(sample_indices), fold_count, -1), weight_sums)
        for grid, remedy_losses in zip(grids, losses)
    ]
