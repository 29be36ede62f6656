"""The applicability domain of a model: the region of its training rows, and the test of new rows against it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np

from collinea.core.arrays import BoolArray, FloatArray, IntArray, invert_nonzero, to_dense
from collinea.core.moment_batch import MomentBatch
from collinea.core.rowspace import RowSpace
from collinea.diagnosis.dependency import Dependency
from collinea.parallel import map_in_parallel, split_into_chunks
from collinea.result import Result
from collinea.text import choose_plural_form, format_list

_MAX_BLOCK_ELEMENTS = 1 << 20
_MIN_VIOLATION_RATIO = 0.75
"""A flagged row is attributed to a dependency if its residual exceeds this fraction of the dependency's tolerance."""


@dataclass(frozen=True, repr=False, eq=False)
class Check(Result):
    """Extrapolation check with one entry per new row. A row that could not be encoded is flagged and has no leverage.

    Attributes:
        flagged, reason: Whether each row is outside the applicability domain, and why.
        dependency: The dependency that each row violates, or None.
        leverage, distance: Each row's leverage within the span of the training rows, and its distance from that span.
        unchecked: Collinear columns that the rows did not supply.

    Example:
        >>> import collinea as cl
        >>> model = cl.fit(cl.datasets.diabetes(), "target ~ s1 + s2")
        >>> model.check([{"s1": 250, "s2": 170}, {"s1": 120, "s2": 170}]).flagged
        array([False,  True])
    """

    rows: IntArray
    flagged: BoolArray
    leverage: FloatArray
    distance: FloatArray
    """Distance from the subspace of the training rows, in standard deviations."""
    dependency: list[Dependency | None]
    """The dependency that each flagged row violates, or None."""
    reason: list[str]
    unchecked: tuple[str, ...] = ()
    """Columns that are collinear with the model's columns and that the rows did not supply."""

    @property
    def unchecked_note(self) -> str:
        names = self.unchecked
        return (
            f"The rows have no usable values of {format_list(names)}, "
            f"so ties to {choose_plural_form(names, 'it', 'them')} are not checked."
        )

    def as_columns(self) -> Mapping[str, Any]:
        return {"row": self.rows, "flagged": self.flagged, "leverage": self.leverage, "reason": self.reason}

    def as_fields(self) -> Mapping[str, Any]:
        return {
            **self.as_columns(),
            **self._get_fields("distance unchecked"),
            "dependency": [d and d.text for d in self.dependency],
        }


@dataclass(frozen=True)
class ApplicabilityDomain:
    """The centre, row space and dependencies of the training rows, and the limits for flagging a new row."""

    centre: FloatArray
    space: RowSpace
    weight_sum: float
    """Total weight of the training rows."""
    has_intercept: bool
    leverage_limit: float | None = None
    distance_limit: float | None = None
    dependencies: tuple[Dependency, ...] = ()
    offsets: FloatArray | None = None
    """Shape (absorbed levels, dependencies): each level's contribution to each equation."""
    columns: tuple[int, ...] | None = None
    """Indices of the columns that `centre` and `space` cover: the model's and those collinear with them. None for all.
    """
    damping: float = 0.0
    """Added to each eigenvalue for the damped leverage, since a shrunken fit barely depends on the weakest directions.
    """
    leading_direction_count: int = 0
    leading_leverage_limit: float | None = None
    """Limit on the leverage in the leading directions (Hotelling's T²), which the many weak ones would otherwise mask.
    """

    def replace_moments(self, moment_batch: MomentBatch) -> ApplicabilityDomain:
        """Return a copy with the centre, row space and weight sum of `moment_batch`, and the same limits."""
        return replace(
            self,
            centre=moment_batch.moments.mean[0, :-1],
            space=RowSpace.from_moment_batch(moment_batch),
            weight_sum=float(moment_batch.weight_sum[0]),
        )

    @property
    def leverage_weights(self) -> FloatArray:
        """Shape (3, rank): each direction's weight in the full, the damped and the leading-direction leverage."""
        eigenvalues = self.space.singular_values**2
        is_leading = np.argsort(np.argsort(-eigenvalues)) < self.leading_direction_count
        return np.array([np.ones(len(eigenvalues)), eigenvalues / (eigenvalues + self.damping), is_leading])

    def measure_rows(self, x: FloatArray) -> FloatArray:
        """Return shape (4, rows): the three leverages of `leverage_weights`, then the distance from the row space."""
        space, leverage_weights = self.space, self.leverage_weights

        def measure_block(row_slice: slice) -> FloatArray:
            z = (x[row_slice] - self.centre) * space.inverse_scale
            scores = z @ space.basis.T
            distance = np.zeros(len(z)) if space.is_full_rank else np.linalg.norm(z - scores @ space.basis, axis=1)
            return np.vstack(
                [
                    (self.has_intercept + leverage_weights @ np.square(scores / space.singular_values).T)
                    / self.weight_sum,
                    distance,
                ]
            )

        return np.concatenate(
            list(map_in_parallel(measure_block, split_into_chunks(len(x), _MAX_BLOCK_ELEMENTS // x.shape[1]))), axis=1
        )

    def check_rows(
        self,
        x: FloatArray,
        names: Sequence[str],
        is_model_column: BoolArray,
        row_numbers: IntArray,
        levels: IntArray | None,
    ) -> Check:
        """Flag the rows of `x` that are outside the domain.

        `x` has the domain's columns, named by `names`. Those outside `is_model_column` are NaN where they were not
        supplied. `levels` has shape (rows, absorbed factors) and holds level indices.
        """
        index_by_name = {name: j for j, name in enumerate(names)}
        get_imputation_slopes = cache(partial(self._compute_imputation_slopes, is_model_column))

        def check_block(row_slice: slice) -> tuple[FloatArray, Any]:
            rows = to_dense(x[row_slice])
            max_ratio = np.zeros(len(rows))
            worst_index = np.zeros(len(rows))
            is_missing = np.isnan(rows[:, ~is_model_column])
            for i, dependency in enumerate(self.dependencies):
                offset = (
                    0.0 if self.offsets is None or levels is None else self.offsets[levels[row_slice], i].sum(axis=1)
                )
                ratio = np.abs(dependency.compute_residuals(rows, index_by_name) - offset) / max(
                    dependency.tolerance, 1e-150
                )
                worst_index[ratio > max_ratio], max_ratio = i, np.fmax(max_ratio, ratio)
            if (is_incomplete := is_missing.any(axis=1)).any():  # imputed so that only the model's columns add leverage
                rows = rows.copy()
                imputed = (
                    self.centre[~is_model_column]
                    + (rows[is_incomplete][:, is_model_column] - self.centre[is_model_column]) @ get_imputation_slopes()
                )
                rows[np.ix_(is_incomplete, ~is_model_column)] = imputed
            return np.vstack([self.measure_rows(rows), max_ratio, worst_index]), is_missing.all(axis=0)

        measures, is_absent = zip(
            *map_in_parallel(check_block, split_into_chunks(len(row_numbers), _MAX_BLOCK_ELEMENTS // len(names)))
        )
        leverage, damped, leading, distance, max_ratio, worst_index = np.concatenate(measures, axis=1)
        unchecked = tuple(np.array(names, dtype=object)[~is_model_column][np.all(is_absent, axis=0)])
        off_subspace = distance > (self.distance_limit or math.inf)
        flagged = (max_ratio > 1) | off_subspace | (damped > (self.leverage_limit or math.inf))
        flagged |= leading > (self.leading_leverage_limit or math.inf)
        violated: list[Dependency | None] = [None] * len(row_numbers)
        reason = [""] * len(row_numbers)
        violation_messages = [f"breaks {dependency.text}" for dependency in self.dependencies]
        for row in np.flatnonzero(flagged).tolist():
            if max_ratio[row] > _MIN_VIOLATION_RATIO:
                violated[row], reason[row] = (
                    self.dependencies[int(worst_index[row])],
                    violation_messages[int(worst_index[row])],
                )
            else:
                reason[row] = (
                    "lies off the training rows' subspace" if off_subspace[row] else "lies far from the training rows"
                )
        return Check(row_numbers, flagged, leverage, distance, violated, reason, unchecked)

    def _compute_imputation_slopes(self, is_model_column: BoolArray) -> FloatArray:
        """Return the slopes of the regression of the other columns on the model's, with shape (model, other columns).

        A row that is imputed with these slopes has the leverage of the model's columns alone.
        """
        space = self.space
        factor = space.basis * space.singular_values[:, None]
        slopes = np.linalg.lstsq(factor[:, is_model_column], factor[:, ~is_model_column], rcond=1e-12)[0]
        return (
            space.inverse_scale[is_model_column, None] * slopes * invert_nonzero(space.inverse_scale[~is_model_column])
        )
