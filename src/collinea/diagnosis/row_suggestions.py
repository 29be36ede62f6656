"""Suggestions for data collection: rows within the observed ranges that would break each dependency."""

from dataclasses import dataclass

import numpy as np

from collinea.core.arrays import FloatArray
from collinea.core.rowspace import RowSpace
from collinea.core.sufficient_statistics import compress_factor
from collinea.diagnosis.dependency import Dependency
from collinea.problem.dataset import Dataset

_MAX_DEPENDENCIES = 3


@dataclass(frozen=True)
class RowSuggestion:
    """Rows that would break `dependency`. Columns that a row omits are at their means."""

    dependency: Dependency
    rows: tuple[dict[str, float], ...]
    se_now: dict[str, float]
    se_after: dict[str, float]
    """Classical standard errors after adding `rows`. Without a target, they are in units of the residual sd."""


def suggest_rows(
    dataset: Dataset, space: RowSpace, dependencies: list[Dependency], residual_sd: float
) -> list[RowSuggestion]:
    """Suggest two opposite corners of the observed ranges for each of the first few dependencies.

    Dependencies with computed columns are skipped, since a power or product cannot vary apart from its factors.
    """
    layout, moment_batch, residual_sd = dataset.layout, dataset.moment_batch, residual_sd if residual_sd > 0 else 1.0
    se_now = residual_sd * _compute_unit_se(space, dataset)
    computed_columns = {
        name for name, term in dataset.design.column_components.items() if len(term) > 1 or term[0].kind != "factor"
    }
    breakable = [
        d
        for d in dependencies
        if d.multiples and d.kind != "powers or products" and computed_columns.isdisjoint(d.columns)
    ]
    suggestions = []
    for dependency in breakable[:_MAX_DEPENDENCIES]:
        column_indices = [layout.index_by_name[name] for name in dependency.columns]
        mean = moment_batch.mean[0, column_indices]
        # For any distribution, the range extends at least one standard deviation from the mean on at least one side.
        low, high = mean - dataset.sd[column_indices], mean + dataset.sd[column_indices]
        if (sample := dataset.get_sample()) is not None:
            low, high = _round_range_inwards(
                sample.x[:, column_indices].min(axis=0), sample.x[:, column_indices].max(axis=0)
            )
        raises_residual = np.array([dependency.multiples.get(name, -1.0) < 0 for name in dependency.columns])
        corners = np.array([np.where(raises_residual, high, low), np.where(raises_residual, low, high)])
        for columns in layout.factors.values():  # a row has one level of a factor
            level_indices = np.flatnonzero(np.isin(column_indices, columns))
            corners[:, level_indices] *= np.cumsum(corners[:, level_indices] != 0, axis=1) <= 1
        se_after = residual_sd * _compute_augmented_se(dataset, column_indices, corners)[column_indices]
        rows = tuple(dict(zip(dependency.columns, corner)) for corner in corners.tolist())
        before, after = (
            dict(zip(dependency.columns, values.tolist())) for values in (se_now[column_indices], se_after)
        )
        suggestions.append(RowSuggestion(dependency, rows, before, after))
    return suggestions


def _round_range_inwards(low: FloatArray, high: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Round each range to three digits of its width, so that a suggestion does not copy a cell at full precision."""
    scale = 10 ** (2 - np.floor(np.log10(np.where(high > low, high - low, 1.0))))
    return np.ceil(low * scale) / scale, np.floor(high * scale) / scale


def _compute_augmented_se(dataset: Dataset, column_indices: list[int], corners: FloatArray) -> FloatArray:
    """Return `_compute_unit_se` after adding the rows `corners`, whose columns are `column_indices`."""
    moment_batch, added_row_count = dataset.moment_batch, len(corners)
    deviations = np.tile(moment_batch.mean[0] - moment_batch.moments.mean[0], (added_row_count, 1))
    deviations[:, column_indices] = corners - moment_batch.moments.mean[0, column_indices]
    if dataset.layout.has_intercept:  # the new rows also move the mean
        deviations -= deviations.mean(axis=0) * (
            1 - np.sqrt(dataset.weight_sum / (dataset.weight_sum + added_row_count))
        )
    space = RowSpace.from_moment_batch(
        moment_batch.replace_factor(
            compress_factor(np.concatenate([moment_batch.moments.factor, deviations[None]], axis=1))
        )
    )
    return _compute_unit_se(space, dataset)


def _compute_unit_se(space: RowSpace, dataset: Dataset) -> FloatArray:
    """Return the classical standard errors for a residual sd of 1. They are infinite where not estimable."""
    se = (
        np.linalg.norm(space.basis / space.singular_values[:, None], axis=0)
        * space.inverse_scale
        / np.sqrt(dataset.weight_sum)
    )
    return np.where(space.compute_estimable_mask(), se, np.inf)
