"""The sandwich meat for independent units: rows, groups or buckets. The formulas are in docs/mathematics.md."""

import math
import operator
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from collinea.core.arrays import FloatArray, IntArray, invert_nonzero
from collinea.core.compiled import strict_kernel
from collinea.core.labels import factorize_keys, hash_to_buckets
from collinea.core.rows import Rows
from collinea.core.rowspace import UNIT_LEVERAGE_TOLERANCE, compute_leverage
from collinea.core.sufficient_statistics import MAX_CHUNK_ELEMENTS
from collinea.inference.scores import RowSource, WhitenedFit, merge_keyed_sums, sum_by_key
from collinea.parallel import map_in_parallel, split_into_chunks
from collinea.problem.buckets import DEFAULT_BUCKET_COUNT

_DF_SAMPLE_ROWS = 2000
"""About this many ordinary-leverage rows are sampled for the degrees of freedom.

Sampling changes degrees of freedom that are in the hundreds by a few per cent.
"""
_HIGH_LEVERAGE_RATIO = 3.0
"""The conventional threshold for high leverage, as a multiple of the mean. Rows above it are never sampled out."""
_MAX_ROW_LEVEL_ELEMENTS = 2_000_000
"""In a table with more elements, each group is reduced to its sufficient statistics first."""
_MAX_SMALL_BLOCK_SIZE = 32
_MAX_LARGE_BLOCK_SERIES_NORM = 0.25
"""Below this norm, a large block H of the hat matrix gets (I − H)^(−1/2) from a series, with an error under 0.5%."""
_MAX_SMALL_BLOCK_SERIES_NORM = 0.01
"""The same threshold for small blocks, in tables too large for exact degrees of freedom. The error is under 1e-6."""
_MAX_SHARED_LEVERAGE = 0.25
"""A direction is a group's singleton if absorbed effects could supply the rest of its leverage, up to this much."""
_CHUNK_ELEMENTS = 1 << 17
_MAX_STREAMED_GROUPS = 5000
"""A stream's groups are pooled into this many, which bounds memory and changes a standard error by under 1%."""


class SandwichMeat(NamedTuple):
    """Sums over units: the meat, and the terms of each contrast's Satterthwaite degrees of freedom.

    The degrees of freedom are `expected_variance`² / `satterthwaite_denominator`.
    """

    unit_count: int
    matrix: FloatArray
    """The sum of the outer products of the units' scores, shape (coordinates, coordinates)."""
    singleton_projection: FloatArray
    """The projection on the directions that one unit alone determines, where its residuals are zero by construction."""
    expected_variance: FloatArray
    """The expectation of each contrast's estimated variance under the working model, shape (contrasts,)."""
    diagonal_df_terms: FloatArray
    """The part of `satterthwaite_denominator` that is a sum over single units, shape (contrasts,)."""
    cross_df_terms: FloatArray
    """Terms for the correlation between units' residuals, shape (contrasts, coordinates, coordinates).

    It is empty when a lower bound replaces the exact degrees of freedom.
    """

    @property
    def satterthwaite_denominator(self) -> FloatArray:
        """Half the variance of each contrast's estimated variance, under the working model."""
        return self.diagonal_df_terms + np.square(self.cross_df_terms).sum(axis=(1, 2))

    @property
    def singleton_rank(self) -> int:
        """The number of independent directions that single units determine."""
        return int(np.linalg.matrix_rank(self.singleton_projection, 1e-9, hermitian=True))

    @property
    def has_unit_effects(self) -> bool:
        """Whether there are three or more units, and enough singleton directions for each to have its own effect."""
        return self.singleton_rank >= self.unit_count > 2

    def compute_pooled_variance(self, contrasts: FloatArray) -> FloatArray:
        """Return each contrast's variance in the singleton directions, on the scale of `expected_variance`."""
        return (contrasts * (self.singleton_projection @ contrasts)).sum(axis=0)

    def compute_pooled_fraction(self, contrasts: FloatArray) -> FloatArray:
        """Return the fraction of each contrast's variance that lies in the singleton directions."""
        return (pooled_variance := self.compute_pooled_variance(contrasts)) * invert_nonzero(
            self.expected_variance + pooled_variance
        )

    def merge_sums(self, other: SandwichMeat) -> SandwichMeat:
        """Return the sums over the units of both `self` and `other`."""
        return SandwichMeat(*map(operator.add, self, other))


def can_compute_exact_df(row_count: int, coordinate_count: int) -> bool:
    """Return whether exact degrees of freedom take only milliseconds. The lower bound is loose only with few rows."""
    return row_count <= _DF_SAMPLE_ROWS and row_count * coordinate_count**3 <= 5e7


def compute_row_meat(
    row_source: RowSource, fit: WhitenedFit, leverage_power: int, with_df: bool
) -> tuple[SandwichMeat, tuple[FloatArray, FloatArray] | None]:
    """Return the meat with each row as a unit and, for in-memory rows only, their leverages and residuals.

    Each residual is divided by (1 − leverage) to `leverage_power`: 0 for HC1, and 1 for HC3. The terms for
    Satterthwaite degrees of freedom are computed only if `with_df` is true.
    """
    sampling_step = math.ceil(row_source.row_count / _DF_SAMPLE_ROWS) if with_df else 0
    leverage_threshold = _HIGH_LEVERAGE_RATIO * len(fit.contrasts) / row_source.row_count
    task = partial(_compute_batch_meat, fit, leverage_power, sampling_step, leverage_threshold)
    total_meat, batch_diagnostics = None, []
    for batch_meat, diagnostics in row_source.scan_batches(task, "Robust errors"):
        total_meat = total_meat.merge_sums(batch_meat) if total_meat else batch_meat
        if row_source.is_in_memory:
            batch_diagnostics.append(diagnostics)
    assert total_meat is not None
    return total_meat, tuple(np.concatenate(batch_diagnostics, axis=1)) if batch_diagnostics else None


def _compute_batch_meat(
    fit: WhitenedFit, leverage_power: int, sampling_step: int, leverage_threshold: float, batch: Rows
) -> tuple[SandwichMeat, FloatArray]:
    """Return the meat of `batch`, and its leverages and residuals as an array of shape (2, rows).

    The degrees of freedom use every row above `leverage_threshold`, and one in `sampling_step` of the others. A
    `sampling_step` of 0 skips them.
    """
    whitened_rows, residuals = fit.whiten_rows(batch)
    frequencies, variance = (
        (batch.user_weight, 1.0) if fit.has_frequency_weights else (np.ones(len(batch)), batch.user_weight)
    )
    fixed_effects = fit.score_transform.fixed_effects
    absorbed_leverages = fixed_effects.compute_added_leverage(batch) if fixed_effects else 0.0
    leverages = (compute_leverage(whitened_rows, 1.0) + absorbed_leverages) / frequencies
    is_singleton = leverages > 1 - UNIT_LEVERAGE_TOLERANCE
    leverage_complements = np.where(is_singleton, np.inf, 1 - leverages)
    if sampling_step:
        is_sampled = batch.input_indices % sampling_step == 0
        sampling_weights = np.where(
            leverages * variance > leverage_threshold, 1, np.where(is_sampled, sampling_step, 0)
        )
    else:
        sampling_weights = 0 * leverages
    sampled_indices = np.flatnonzero(sampling_weights)
    variance_terms = (
        np.square(whitened_rows[sampled_indices] @ fit.contrasts)
        * (variance / leverage_complements)[sampled_indices, None]
    )
    diagonal_df_terms = (sampling_weights / frequencies / leverage_complements)[sampled_indices] @ variance_terms**2
    cross_df_terms = np.empty((variance_terms.shape[1], 0, 0))
    if fit.has_exact_df and sampling_step:
        diagonal_df_terms = ((1 - (leverages / leverage_complements) ** 2) / frequencies) @ variance_terms**2
        basis = whitened_rows
        if fixed_effects:  # the hat matrix spans the absorbed effects, which include the intercept
            effect_basis = fixed_effects.absorber.compute_effect_basis()[
                np.searchsorted(fixed_effects.input_indices, batch.input_indices)
            ]
            basis = np.hstack([whitened_rows[:, :-1], effect_basis])
        cross_df_terms = basis.T * (variance_terms.T / frequencies / leverage_complements)[:, None] @ basis
    singleton_rows = whitened_rows[is_singleton] * np.sqrt(batch.user_weight / frequencies)[is_singleton, None]
    whitened_rows *= (residuals / leverage_complements**leverage_power / np.sqrt(frequencies))[:, None]
    meat = SandwichMeat(
        len(batch),
        whitened_rows.T @ whitened_rows,
        singleton_rows.T @ singleton_rows,
        sampling_weights[sampled_indices] @ variance_terms,
        diagonal_df_terms,
        cross_df_terms,
    )
    return meat, np.array([leverages * frequencies, residuals / np.sqrt(batch.weight)])


def compute_cluster_meat(row_source: RowSource, fit: WhitenedFit) -> SandwichMeat:
    """Return Bell and McCaffrey's CR2 meat, with each group as a unit.

    Unions of independent groups are independent too, so the groups of large data are pooled into buckets.
    """
    width = len(fit.contrasts) + 1
    if row_source.is_quick_to_scan and row_source.row_count * width <= _MAX_ROW_LEVEL_ELEMENTS:
        whitened_rows, residuals, weight, groups = map(
            np.concatenate, zip(*row_source.scan_batches(partial(_whiten_with_groups, fit)))
        )
        return _compute_meat_by_size_class(
            fit, np.column_stack([whitened_rows, residuals]), weight, factorize_keys(groups)[1]
        )
    if not row_source.is_in_memory:
        return compute_bucket_meat(row_source, fit)
    rows = row_source.store.get_rows("This")
    unit_indices = factorize_keys(np.asarray(rows.groups))[1]
    if unit_indices.max() >= (max_unit_count := max(DEFAULT_BUCKET_COUNT, _MAX_ROW_LEVEL_ELEMENTS // width**2)):
        unit_indices = factorize_keys(hash_to_buckets(np.asarray(rows.groups), max_unit_count, 0))[1]
    return _compute_unit_meat(
        fit,
        *fit.whiten_unit_statistics(row_source.moment_batch, rows, unit_indices),
        _compute_mean_weights(fit, rows.user_weight, unit_indices),
    )


def compute_bucket_meat(row_source: RowSource, fit: WhitenedFit) -> SandwichMeat:
    """Return the CR2 meat with each bucket as a unit, which needs no pass over the rows."""
    buckets = row_source.store.get_buckets(0)
    unit_indices = buckets.compute_key_indices(1)
    weight = (
        buckets.row_counts
        if fit.has_frequency_weights or row_source.observation_count
        else buckets.statistics.weight_sum
    )
    variance = np.bincount(unit_indices, weight) / np.bincount(unit_indices, buckets.row_counts)
    return _compute_unit_meat(
        fit, *fit.whiten_unit_statistics(row_source.moment_batch, buckets.statistics, unit_indices), variance
    )


def _whiten_with_groups(fit: WhitenedFit, batch: Rows) -> tuple[FloatArray, FloatArray, FloatArray, IntArray]:
    """Return the whitened rows, weighted residuals, user weights and group keys of `batch`."""
    return *fit.whiten_rows(batch), batch.user_weight, np.asarray(batch.groups)


def _compute_mean_weights(fit: WhitenedFit, weight: FloatArray, unit_indices: IntArray) -> FloatArray:
    """Return the working variance of each unit: Σw²/Σw for sampling weights, and 1 for frequency weights."""
    return np.bincount(unit_indices, weight if fit.has_frequency_weights else weight**2) / np.bincount(
        unit_indices, weight
    )


def _compute_meat_by_size_class(
    fit: WhitenedFit, rows: FloatArray, weight: FloatArray, unit_indices: IntArray
) -> SandwichMeat:
    """Return the CR2 meat, batching units whose sizes are within a factor of 2 and padding them with zero rows.

    `rows` has shape (rows, coordinates + 1): the whitened rows, with the weighted residuals as the last column.
    """
    unit_sizes = np.bincount(unit_indices)
    variance = _compute_mean_weights(fit, weight, unit_indices)
    order = np.argsort(unit_indices, kind="stable")
    starts, size_classes, meats = np.cumsum(unit_sizes) - unit_sizes, np.ceil(np.log2(unit_sizes)), []
    for class_units in (np.flatnonzero(size_classes == size_class) for size_class in np.unique(size_classes)):
        row_offsets = np.minimum(np.arange(unit_sizes[class_units].max()), unit_sizes[class_units, None])
        padded = (
            rows[order.take(starts[class_units, None] + row_offsets, mode="clip")]
            * (row_offsets < unit_sizes[class_units, None])[..., None]
        )
        compressed: Any = np.linalg.qr(padded, mode="r") if padded.shape[1] > padded.shape[2] else padded
        meats.append(_compute_unit_meat(fit, compressed[..., :-1], compressed[..., -1], variance[class_units]))
    return reduce(SandwichMeat.merge_sums, meats)


def _compute_unit_meat(
    fit: WhitenedFit, whitened_rows: FloatArray, residuals: FloatArray, variance: FloatArray
) -> SandwichMeat:
    """Return the CR2 meat, computed in parallel over chunks of units.

    `whitened_rows` has shape (units, rows, coordinates), and `residuals` (units, rows). `variance` is that of each
    unit's weighted residuals, up to a common factor.
    """
    chunks = split_into_chunks(len(whitened_rows), _CHUNK_ELEMENTS // whitened_rows[0].size)
    return reduce(
        SandwichMeat.merge_sums,
        map_in_parallel(
            lambda chunk: _compute_cr2_meat(fit, whitened_rows[chunk], residuals[chunk], variance[chunk]), chunks
        ),
    )


def _compute_cr2_meat(
    fit: WhitenedFit, whitened_rows: FloatArray, residuals: FloatArray, variance: FloatArray
) -> SandwichMeat:
    """Return the CR2 meat of one chunk of units, with the arguments of `_compute_unit_meat`.

    Each unit's rows are multiplied by (I − H)^(−1/2), where H is its block of the hat matrix. That matrix comes from a
    second-order series if H is small, and otherwise from an eigendecomposition that omits singleton directions.
    """
    hat_blocks = whitened_rows @ whitened_rows.mT
    adjustments = np.eye(hat_blocks.shape[1]) + hat_blocks / 2 + 3 / 8 * hat_blocks @ hat_blocks
    if hat_blocks.shape[1] > _MAX_SMALL_BLOCK_SIZE:
        max_series_norm = _MAX_LARGE_BLOCK_SERIES_NORM
    else:
        max_series_norm = 0.0 if fit.has_exact_df else _MAX_SMALL_BLOCK_SERIES_NORM
    exact_indices = np.flatnonzero(np.linalg.norm(hat_blocks, axis=(1, 2)) >= max_series_norm)
    eigenvalues, eigenvectors = np.linalg.eigh(hat_blocks[exact_indices])
    is_singleton = eigenvalues > 1 - max(UNIT_LEVERAGE_TOLERANCE, min(2 * fit.shared_leverage, _MAX_SHARED_LEVERAGE))
    adjustments[exact_indices] = (
        eigenvectors / np.sqrt(np.where(is_singleton, np.inf, 1 - eigenvalues))[:, None] @ eigenvectors.mT
    )
    singleton_rows = eigenvectors.mT @ whitened_rows[exact_indices] * np.sqrt(variance[exact_indices, None, None])
    adjusted_rows = adjustments @ whitened_rows
    score_sums, loadings = np.einsum("ur,urk->uk", residuals, adjusted_rows), adjusted_rows @ fit.contrasts
    squared_norms = np.einsum("urc,urc->uc", loadings, loadings) * variance[:, None]
    variance_terms = squared_norms - np.einsum("urc,urc->uc", loadings, hat_blocks @ loadings) * variance[:, None]
    diagonal_df_terms = variance_terms * squared_norms
    cross_df_terms = np.empty((variance_terms.shape[1], 0, 0))
    if fit.has_exact_df:
        projected_loadings = (whitened_rows.mT @ loadings * np.sqrt(variance)[:, None, None]).T
        diagonal_df_terms = variance_terms**2 - (squared_norms - variance_terms) ** 2
        cross_df_terms = projected_loadings @ projected_loadings.mT
    return SandwichMeat(
        len(score_sums),
        score_sums.T @ score_sums,
        singleton_rows[is_singleton].T @ singleton_rows[is_singleton],
        variance_terms.sum(axis=0),
        diagonal_df_terms.sum(axis=0),
        cross_df_terms,
    )


def sum_scores_by_group(row_source: RowSource, fit: WhitenedFit) -> FloatArray:
    """Return each group's sum of whitened row times residual, shape (groups, coordinates).

    Groups are pooled into buckets if the rows cannot be read again, or if a stream has over `_MAX_STREAMED_GROUPS`.
    """
    if not row_source.has_rows:
        buckets = row_source.store.get_buckets(0)
        unit_indices = buckets.compute_key_indices(1)
        return np.einsum(
            "urk,ur->uk", *fit.whiten_unit_statistics(row_source.moment_batch, buckets.statistics, unit_indices)
        )
    if row_source.has_dense_matrix:
        return _sum_scores_in_memory(fit, row_source.store.get_rows("This"))
    total_sums, is_pooled = None, False
    for keys, sums in row_source.scan_batches(partial(_sum_batch_scores, fit), "Clustered errors"):
        batch_sums = (hash_to_buckets(keys, _MAX_STREAMED_GROUPS, 0) if is_pooled else keys), sums
        total_sums = batch_sums if total_sums is None else merge_keyed_sums(total_sums, batch_sums)
        if not is_pooled and len(total_sums[0]) > _MAX_STREAMED_GROUPS:
            total_sums, is_pooled = (
                sum_by_key(hash_to_buckets(total_sums[0], _MAX_STREAMED_GROUPS, 0), total_sums[1]),
                True,
            )
    assert total_sums is not None
    return total_sums[1]


def _sum_scores_in_memory(fit: WhitenedFit, rows: Rows) -> FloatArray:
    """Return `sum_scores_by_group` for dense `rows`. Summing before whitening leaves one row per group to whiten."""
    keys, group_indices = factorize_keys(np.asarray(rows.groups))

    def sum_chunk(chunk: slice) -> FloatArray:
        sums = np.zeros((len(keys), rows.width))
        _add_scores(
            *rows.take_rows(chunk).get_kernel_arrays(),
            group_indices[chunk],
            fit.score_transform.centre,
            fit.coefficients,
            sums,
        )
        return sums

    sums = reduce(
        operator.iadd, map_in_parallel(sum_chunk, split_into_chunks(len(rows), max(MAX_CHUNK_ELEMENTS, 4 * len(keys))))
    )
    return sums @ fit.score_transform.column_map / np.sqrt(fit.weight_sum)


@strict_kernel
def _add_scores(
    x: FloatArray,
    y: FloatArray,
    weight: FloatArray,
    group_indices: IntArray,
    centre: FloatArray,
    coefficients: FloatArray,
    sums: FloatArray,
) -> None:
    """Add weight × residual × (centred row, 1) to each row's group in `sums`, shape (groups, columns + 1)."""
    column_count = x.shape[1]
    for i in range(len(y)):
        row, group_sums, residual = x[i], sums[group_indices[i]], y[i] - centre[column_count]
        for j in range(column_count):
            residual -= (row[j] - centre[j]) * coefficients[j]
        for j in range(column_count):
            group_sums[j] += weight[i] * residual * (row[j] - centre[j])
        group_sums[column_count] += weight[i] * residual


def _sum_batch_scores(fit: WhitenedFit, batch: Rows) -> tuple[FloatArray, FloatArray]:
    """Return the distinct group keys of `batch`, and each group's sum of whitened row times residual."""
    whitened_rows, residuals = fit.whiten_rows(batch)
    return sum_by_key(np.asarray(batch.groups), whitened_rows * residuals[:, None])
