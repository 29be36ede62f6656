"""Well-determined linear combinations of the coefficients of collinear columns."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np

from collinea.core.arrays import BoolArray, FloatArray, IntArray, make_unit_vector
from collinea.core.labels import group_indices_by_label, label_connected_components
from collinea.core.layout import Layout
from collinea.core.moment_batch import MomentBatch
from collinea.core.rowspace import RowSpace
from collinea.diagnosis.dependency import Dependency
from collinea.diagnosis.measures import HIGH_VIF, MAX_RELATIVE_HALF_WIDTH, compute_typical_changes, is_interval_too_wide
from collinea.formulas.syntax import quote_name
from collinea.inference.covariance import Covariance, Estimate
from collinea.text import (
    capitalise_first_letter,
    format_compact_number,
    format_interval,
    format_linear_combination,
    format_list,
    format_number,
    sanitize_for_stdout,
)

_MAX_COMBINATIONS_PER_GROUP = 6
_MAX_ADDED_COLUMNS = 2
_MAX_SD_RATIO = 3.0
"""Effects may be summed if the columns' standard deviations are within this factor, which suggests a common unit."""
_WEIGHT_ROUNDING_TOLERANCE = 0.05
"""Rounding may change a weight by this fraction, and the combination's standard error by twice this fraction."""


@dataclass(frozen=True)
class Combination:
    """A linear combination of coefficients: `weights` by column name, and its description in `words`."""

    weights: dict[str, float]
    words: str
    estimate: Estimate | None = None

    @property
    def expression(self) -> str:
        """The combination in the syntax of `Model.estimate`."""
        return _format_expression(self.weights)

    @property
    def text(self) -> str:
        """The description, followed by the estimate and its interval if there is a standard error."""
        if self.estimate is None or not self.estimate.se >= 0:
            return self.words
        value, interval = format_number(self.estimate.value), format_interval(*self.estimate.interval)
        return f"{self.words}: {value} (95% interval {interval})"

    @property
    def is_precise(self) -> bool:
        """Whether there is an estimate, with an interval half-width of at most `MAX_RELATIVE_HALF_WIDTH`·|value|."""
        estimate = self.estimate
        return estimate is not None and estimate.interval[1] - estimate.value <= MAX_RELATIVE_HALF_WIDTH * abs(
            estimate.value
        )

    def __str__(self) -> str:
        return sanitize_for_stdout(format_linear_combination(list(self.weights.items()), format_compact_number, 8))


@dataclass(frozen=True)
class CollinearGroup:
    """A connected component of the graph in which dependencies link columns."""

    columns: tuple[str, ...]
    dependencies: tuple[Dependency, ...]
    combinations: tuple[Combination, ...]


def compute_lag_sums(
    lag_sets: list[tuple[str, ...]], layout: Layout, is_estimable: Callable[[FloatArray], bool],
    fit: tuple[FloatArray, Covariance] | None,
) -> list[Combination]:  # fmt: skip
    """Return the sum of the coefficients of each set in `lag_sets`, where that sum is estimable.

    Each set holds the column names of one variable's lags. `is_estimable` takes a vector with one weight per column of
    `layout`. `fit` is the coefficients and their covariance. If it is None, the sums have no estimates.
    """
    sums = []
    for names in lag_sets:
        if is_estimable(weights := layout.build_mask(names).astype(float)):
            weights_by_name = dict.fromkeys(names, 1.0)
            description = f"the sum of the effects of {format_list(names, 4)}"
            sums.append(
                Combination(
                    weights_by_name,
                    description,
                    fit and fit[1].estimate_combination(_format_expression(weights_by_name), weights, fit[0]),
                )
            )
    return sums


def describe_lag_sums(sums: Sequence[Combination]) -> list[str]:
    """Return a sentence for each of the first few `sums` that has a standard error."""
    return [
        f"{capitalise_first_letter(lag_sum.text)}."
        for lag_sum in sums[:_MAX_COMBINATIONS_PER_GROUP]
        if lag_sum.estimate and lag_sum.estimate.se >= 0
    ]


def find_collinear_groups(
    moment_batch: MomentBatch, space: RowSpace, dependencies: list[Dependency],
    fit: tuple[FloatArray, Covariance] | None, effect_scale: float = 1.0,
) -> list[CollinearGroup]:  # fmt: skip
    """Group the columns that `dependencies` link, in the order of `dependencies`, and find each group's combinations.

    `fit` is the least-squares coefficients and their covariance. `effect_scale` is the scale against which an effect
    counts as small: the target's standard deviation for a Gaussian model.
    """
    layout, dependencies = moment_batch.layout, [d for d in dependencies if d.multiples]
    if not dependencies:
        return []
    edges = [
        (layout.index_by_name[d.subject], layout.index_by_name[name]) for d in dependencies for name in d.multiples
    ]
    edges += [
        (layout.index_by_name[d.subject], layout.index_by_name[name])
        for d in dependencies
        for name in d.nested_names[1:]
    ]
    component_labels = label_connected_components(len(layout.columns), *np.array(edges, dtype=np.int64).T)
    columns_by_label = {int(columns[0]): columns for columns in group_indices_by_label(component_labels)}
    dependencies_by_label: dict[int, list[Dependency]] = {}
    for dependency in dependencies:
        dependencies_by_label.setdefault(int(component_labels[layout.index_by_name[dependency.subject]]), []).append(
            dependency
        )
    search = _CombinationSearch(moment_batch, space, fit, effect_scale)
    return [
        CollinearGroup(
            layout.get_names(columns_by_label[group_label]),
            tuple(group_dependencies),
            tuple(islice(search.iter_combinations(group_dependencies), _MAX_COMBINATIONS_PER_GROUP)),
        )
        for group_label, group_dependencies in dependencies_by_label.items()
    ]


@dataclass(frozen=True, eq=False)
class _CombinationSearch:
    """Search for combinations that are simple enough to report: a sum, or one column with one or two others."""

    moment_batch: MomentBatch
    space: RowSpace
    fit: tuple[FloatArray, Covariance] | None
    effect_scale: float

    @cached_property
    def _covariance_root(self) -> FloatArray:
        """R, where RᵀR is the coefficients' covariance, scaled so that an uncorrelated column's variance is 1/sd²."""
        return self.space.basis * self.space.inverse_scale / self.space.singular_values[:, None]

    @cached_property
    def _typical_changes(self) -> FloatArray:
        """Each column's standard deviation, or 0.5 for an indicator."""
        return compute_typical_changes(self.moment_batch)

    @cached_property
    def _has_wide_interval(self) -> BoolArray:
        """Mask of the columns for which `is_interval_too_wide` is true. All True if `fit` is None."""
        if self.fit is None:
            return np.ones(len(self._typical_changes), dtype=bool)
        coefficients, covariance = self.fit
        interval = covariance.compute_intervals(coefficients, self.space.compute_estimable_mask())
        return is_interval_too_wide(coefficients, interval, self._typical_changes / self.effect_scale)

    @cached_property
    def _can_vary_freely(self) -> BoolArray:
        """Mask of the estimable numeric columns. A level cannot change by a fraction, nor a power without its base."""
        layout = self.moment_batch.layout
        constrained_indices = [j for j, variable in layout.variable_by_column.items() if variable.kind != "number"]
        return self.space.compute_estimable_mask() & ~np.isin(
            np.arange(len(layout.columns)), [*constrained_indices, *layout.missing_indicator_columns]
        )

    def iter_combinations(self, dependencies: list[Dependency]) -> Iterator[Combination]:
        """Yield well-determined combinations for one group: those of its identities first, then of its near
        dependencies.
        """
        layout = self.moment_batch.layout
        dependencies = [
            d for d in dependencies if d.is_major and not d.factor_by_level and d.kind != "powers or products"
        ]
        identities = [d for d in dependencies if d.is_identity]
        yield from filter(None, map(self._try_build_combination, self._iter_identity_directions(identities)))
        near_indices = [
            layout.index_by_name[name] for d in dependencies if not d.is_identity for name in d.rank_columns()
        ]
        columns = np.array([j for j in dict.fromkeys(near_indices) if self._can_vary_freely[j]], dtype=np.int64)
        if len(columns) < 2:
            return
        sd = self.moment_batch.sd[0, columns]
        covered: set[str] = set()
        sum_weights = layout.build_mask(layout.get_names(columns)).astype(float)
        if sd.max() <= _MAX_SD_RATIO * sd.min() and (combination := self._try_build_combination(sum_weights)):
            yield combination
            return
        # In a pair, the column with the coarser unit (the smaller sd) leads, so that a change of 1 in it is natural.
        lead_indices = columns[np.argsort(sd, kind="stable")] if len(columns) == 2 else columns
        is_candidate = self._has_wide_interval[lead_indices] | ~self._has_wide_interval[lead_indices].any()
        for lead_index in lead_indices[is_candidate][:_MAX_COMBINATIONS_PER_GROUP]:
            directions = (
                () if layout.columns[lead_index] in covered else self._iter_greedy_directions(int(lead_index), columns)
            )
            if combination := max(
                filter(None, map(self._try_build_combination, directions)),
                key=lambda candidate: candidate.is_precise,
                default=None,
            ):
                covered |= combination.weights.keys()
                yield combination

    def _iter_identity_directions(self, identities: list[Dependency]) -> Iterator[FloatArray]:
        """Yield a weight vector for each right-hand column of `identities` that is not a subject (left-hand column).

        That column has weight 1, and each subject's weight is the change that the equations then imply for it.
        """
        index_by_name, subjects = self.moment_batch.layout.index_by_name, {d.subject for d in identities}
        source_names = [
            name for name in dict.fromkeys(name for d in identities for name in d.multiples) if name not in subjects
        ]
        for source_name in source_names[: 2 * _MAX_COMBINATIONS_PER_GROUP]:
            weights = make_unit_vector(len(index_by_name), index_by_name[source_name])
            for d in identities[::-1]:
                weights[index_by_name[d.subject]] += sum(
                    value * weights[index_by_name[name]] for name, value in d.multiples.items()
                )
            yield weights * (
                np.abs(weights) * self.moment_batch.sd[0, index_by_name[source_name]]
                > 1e-9 * self.moment_batch.sd[0, :-1]
            )

    def _iter_greedy_directions(self, lead_index: int, columns: IntArray) -> Iterator[FloatArray]:
        """Yield directions that pair `lead_index` with one, then two, of `columns`.

        Forward selection picks the columns, and their weights minimise the variance of the combination.
        """
        others = columns[(columns != lead_index) & ~self.moment_batch.is_indicator[0][columns]]
        residual_root = self._covariance_root[:, np.append(others, lead_index)]
        chosen: list[int] = []
        for _ in range(min(_MAX_ADDED_COLUMNS, len(others))):
            squared_norms = np.square(residual_root[:, :-1]).sum(axis=0)
            squared_norms[chosen] = np.inf
            chosen.append(
                best_index := int(np.argmax((residual_root[:, -1] @ residual_root[:, :-1]) ** 2 / squared_norms))
            )
            residual_root = residual_root - np.outer(
                residual_root[:, best_index], residual_root[:, best_index] @ residual_root / squared_norms[best_index]
            )
            weights = make_unit_vector(len(self.moment_batch.layout.columns), lead_index)
            weights[others[chosen]] = -np.linalg.lstsq(
                self._covariance_root[:, others[chosen]], self._covariance_root[:, lead_index]
            )[0]
            yield weights

    def _try_build_combination(self, weights: FloatArray) -> Combination | None:
        """Return the combination with rounded `weights`, or None if it is too long, not estimable or too imprecise."""
        nonzero_indices = np.flatnonzero(weights)
        if len(nonzero_indices) > 1 + _MAX_ADDED_COLUMNS and not np.allclose(weights[nonzero_indices], 1):
            return None
        # Precision is judged at the largest step that moves no column by more than its typical change.
        step = float((self._typical_changes[nonzero_indices] / np.abs(weights[nonzero_indices])).min())
        is_inflated = (
            np.square(self._covariance_root[:, nonzero_indices] @ weights[nonzero_indices] * step).sum() >= HIGH_VIF
        )
        if is_inflated and not self.fit:
            return None
        if not self.space.are_estimable((weights := _round_weights(weights, self.space))[None])[0]:
            return None
        weights_by_name = _label_weights(weights, self.moment_batch.layout)
        estimate = self.fit and self.fit[1].estimate_combination(
            _format_expression(weights_by_name), weights, self.fit[0]
        )
        if (
            is_inflated
            and estimate
            and is_interval_too_wide(
                np.array(estimate.value), np.array(estimate.interval), np.array(step / self.effect_scale)
            )
        ):
            return None
        return Combination(weights_by_name, _describe_combination(weights_by_name), estimate)


def _round_weights(weights: FloatArray, space: RowSpace) -> FloatArray:
    """Round `weights` to the fewest digits that keep the combination estimable and about as precise."""
    nonzero_indices = np.flatnonzero(weights)
    basis = space.basis[:, nonzero_indices] * space.inverse_scale[nonzero_indices] / space.singular_values[:, None]
    for digits in range(12):
        rounded = np.zeros_like(weights)
        rounded[nonzero_indices] = [float(f"{value:.{digits}e}") for value in weights[nonzero_indices]]
        is_close = np.allclose(rounded, weights, rtol=_WEIGHT_ROUNDING_TOLERANCE, atol=0)
        if (
            is_close
            and np.linalg.norm(basis @ rounded[nonzero_indices])
            <= (1 + 2 * _WEIGHT_ROUNDING_TOLERANCE) * np.linalg.norm(basis @ weights[nonzero_indices])
            and space.are_estimable(rounded[None])[0]
        ):
            return rounded
    return weights


def _label_weights(weights: FloatArray, layout: Layout) -> dict[str, float]:
    """Return the nonzero `weights` by column name, starting with one that equals 1 if there is any."""
    nonzero_indices = np.flatnonzero(weights).tolist()
    lead_index = next((j for j in nonzero_indices if weights[j] == 1), nonzero_indices[0])
    return {layout.columns[j]: float(weights[j]) for j in sorted(nonzero_indices, key=lambda j: j != lead_index)}


def _format_expression(weights: dict[str, float]) -> str:
    """Format `weights`, keyed by column name, at full precision in the syntax of `Model.estimate`."""
    # The names are inserted last, since they may contain the typographic signs that are replaced.
    terms = [("{}", weight) for weight in weights.values()]
    template = format_linear_combination(terms, lambda value: repr(value).removesuffix(".0"), len(terms))
    return template.replace("·", "*").replace("−", "-").format(*map(quote_name, weights))


def _describe_combination(weights: dict[str, float]) -> str:
    """Describe the combination in prose. `weights` is keyed by column name, and its first value is taken as 1."""
    lead_name, *other_names = weights
    if set(weights.values()) == {1.0}:
        return f"the sum of the effects of {format_list(list(weights))}"
    if list(weights.values()) == [1.0, -1.0]:
        return f"the effect of {lead_name} less that of {other_names[0]}"
    other_changes = [
        f"{format_compact_number(abs(weights[name]), 12)} {'more' if weights[name] > 0 else 'less'} {name}"
        for name in other_names
    ]
    return f"the effect of one more {lead_name} together with {format_list(other_changes)}"
