"""Preparation of dependencies for reporting: factor levels are collapsed, and the most important come first."""

import math
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from collinea.core.arrays import FloatArray
from collinea.diagnosis.dependencies import classify_dependency
from collinea.diagnosis.dependency import Dependency
from collinea.problem.dataset import Dataset

_MIN_COLLAPSED_LEVELS = 3
_MINOR_ROW_COUNT_THRESHOLD, _MAX_MINOR_ROW_FRACTION = 10, 0.1
"""A dependency is minor if its columns are off their medians in fewer rows than both max(count, √n) and fraction·n."""
_SPAN_TOLERANCE = 1e-7
_STANDING_ORDER = ("major", "internal", "minor")


def rank_dependencies(dependencies: list[Dependency], dataset: Dataset) -> list[Dependency]:
    """Assign each dependency its `standing`, and sort stably by standing, then by focus, with constants last."""
    if not dependencies:
        return []
    layout, non_median_counts, row_count = dataset.layout, _count_non_median_rows(dataset), dataset.row_count
    min_row_count = min(_MAX_MINOR_ROW_FRACTION * row_count, max(_MINOR_ROW_COUNT_THRESHOLD, math.sqrt(row_count)))
    focus = set(layout.focus)

    def classify_with_sort_key(dependency: Dependency) -> tuple[Any, Dependency]:
        if dependency.multiples and layout.variable_by_column:
            dependency = _collapse_factor_levels(_drop_missing_indicators(dependency, dataset), dataset)
        column_indices = [layout.index_by_name[name] for name in dependency.columns]
        if (
            dependency.multiples
            and not dependency.is_identity
            and len(set(layout.variable_first_column[column_indices])) == 1
        ):
            dependency = replace(dependency, standing="internal")
        elif focus.isdisjoint(dependency.columns) and (
            non_median_counts[column_indices].max() < min_row_count
            or set(column_indices) <= set(layout.missing_indicator_columns)
        ):
            dependency = replace(dependency, standing="minor")
        sort_key = (
            dependency.kind == "constant",
            _STANDING_ORDER.index(dependency.standing),
            focus.isdisjoint(dependency.columns),
        )
        return sort_key, dependency

    return [dependency for _, dependency in sorted(map(classify_with_sort_key, dependencies), key=lambda pair: pair[0])]


def deduplicate_dependencies(dependencies: list[Dependency]) -> list[Dependency]:
    """Keep one dependency per nested factor, which has an equation with the same text for each of its levels."""
    first_by_key: dict[Any, Dependency] = {}
    for index, dependency in enumerate(dependencies):
        first_by_key.setdefault(dependency.text if dependency.nested_names else index, dependency)
    return list(first_by_key.values())


def _count_non_median_rows(dataset: Dataset) -> FloatArray:
    """Estimate each column's count of rows that differ from its median. Without a dominant value, all rows count."""
    moment_batch, sample = dataset.unabsorbed.moment_batch, dataset.unabsorbed.get_sample_if_cheap()
    mean = moment_batch.mean[0, :-1]
    fractions = np.where(is_indicator := moment_batch.is_indicator[0], np.minimum(mean, 1 - mean), 1.0)
    if sample is not None:
        # A column's dominant value is likely to be the median of about nine evenly spaced rows.
        medians = np.median(sample.x[:: max(1, len(sample) // 9)], axis=0)
        sparse_indices = np.flatnonzero(
            ~is_indicator & (np.mean(sample.x[:: max(1, len(sample) // 30)] == medians, axis=0) > 0.5)
        )
        fractions[sparse_indices] = np.mean(sample.x[:, sparse_indices] != medians[sparse_indices], axis=0)
    return fractions * dataset.row_count


def _drop_missing_indicators(dependency: Dependency, dataset: Dataset) -> Dependency:
    """Remove the missing indicators from an exact dependency, which then holds "where observed".

    An indicator enters an identity only to compensate for an imputed value.
    """
    layout = dataset.layout
    indicator_names = [
        name for name in dependency.multiples if layout.index_by_name[name] in layout.missing_indicator_columns
    ]
    is_kept = [name not in indicator_names for name in dependency.columns]
    was_imputed = not dataset.design.imputation_means.keys().isdisjoint(dependency.columns)
    if not (dependency.exact and indicator_names and was_imputed and sum(is_kept) > 1):
        return dependency
    moments = np.vstack([dependency.mean, dependency.covariance_root])
    subject_index = dependency.columns.index(dependency.subject)
    for name in indicator_names:
        moments[:, subject_index] -= dependency.multiples[name] * moments[:, dependency.columns.index(name)]
    mean, *factor = map(tuple, moments[:, is_kept].tolist())
    dependency = replace(
        dependency, columns=tuple(name for name in dependency.columns if name not in indicator_names),
        holds="where observed",
        multiples={name: value for name, value in dependency.multiples.items() if name not in indicator_names},
        mean=mean, covariance_root=tuple(factor),
    )  # fmt: skip
    return replace(dependency, kind=classify_dependency(dependency, dataset.moment_batch, None))


def _collapse_factor_levels(dependency: Dependency, dataset: Dataset) -> Dependency:
    """Mark `dependency` as nested if a factor determines its other variable, or else collapse each factor's many
    levels.
    """
    layout = dataset.layout
    variables = layout.get_variables(layout.index_by_name[name] for name in dependency.columns)
    if dependency.exact and len(variables) == 2:
        inner, outer = sorted(variables, key=lambda variable: (len(variable.columns), variable.kind == "factor"))
        # For a copy of one of the user's dummies, the equation is more informative than the name of the dummy set.
        is_copy = len(dependency.columns) == 2 and len(inner.columns) == 1 and outer in layout.composite_variables
        is_nestable = outer.kind == "factor" and len(outer.columns) > 1 and not is_copy
        if is_nestable and _is_in_span(inner.columns, outer.columns, dataset):
            inner_names = layout.get_names(inner.columns)
            subject = (
                dependency.subject
                if dependency.subject in inner_names
                else min(set(inner_names) & set(dependency.columns))
            )
            factor_by_level = {name: outer.name for name in dependency.columns if name not in inner_names}
            return replace(
                dependency.solved_for(subject),
                kind="nested",
                factor_by_level=factor_by_level,
                nested_names=(inner.name, *inner_names),
            )
    subject_variable = layout.get_variable(layout.index_by_name[dependency.subject])
    variable_by_name = {name: layout.get_variable(layout.index_by_name[name]) for name in dependency.multiples}
    level_counts = Counter(
        owner for owner in variable_by_name.values() if owner.kind == "factor" and owner != subject_variable
    )
    return replace(
        dependency,
        factor_by_level={
            name: owner.name for name, owner in variable_by_name.items() if level_counts[owner] >= _MIN_COLLAPSED_LEVELS
        },
    )


def _is_in_span(inner: tuple[int, ...], outer: tuple[int, ...], dataset: Dataset) -> bool:
    """Return whether the columns with indices `inner` are linear combinations of those with indices `outer`."""
    inner_vectors, outer_vectors = (
        dataset.correlations.compute_unit_vectors(np.array(columns)).T for columns in (inner, outer)
    )
    return bool(
        np.abs(inner_vectors - outer_vectors @ np.linalg.lstsq(outer_vectors, inner_vectors, rcond=1e-10)[0]).max()
        < _SPAN_TOLERANCE
    )
