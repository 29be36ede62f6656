"""The weighted least-squares problem of a fit's last IRLS step, from which its standard errors are computed."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from collinea.core.arrays import FloatArray
from collinea.core.moment_batch import MomentBatch
from collinea.core.rows import Rows
from collinea.core.sparse_rows import SparseRows
from collinea.problem.buckets import Buckets, choose_bucket_count
from collinea.problem.dataset import Dataset
from collinea.problem.likelihood.derivatives import LikelihoodBatch
from collinea.problem.likelihood.likelihood_data import LikelihoodData
from collinea.problem.stores import InMemoryStore, Store, StreamedStore

_MIN_RELATIVE_VARIANCE = 1e-12
"""A floor on the variance, relative to the absolute residual. It bounds the working target of an improbable row."""
_MAX_ABS_LINEAR_PREDICTOR = 699


def compute_working_rows(
    compute_predictors: Callable[[LikelihoodBatch, FloatArray], FloatArray],
    fit: FloatArray,
    batch: LikelihoodBatch,
    keep_all: bool = False,
) -> Rows:
    """Return the rows with the IRLS working target and weights at `fit`.

    Unless `keep_all` is set, rows with zero weight or an infinite absorbed effect are dropped.
    """
    linear_predictor = compute_predictors(batch, fit[None])[0]
    weight, residuals = batch.weight * (np.abs(linear_predictor) < _MAX_ABS_LINEAR_PREDICTOR), linear_predictor.copy()
    variance = np.maximum(
        batch.compute_residuals_in_place(residuals, np.ones(len(linear_predictor)))[1],
        _MIN_RELATIVE_VARIANCE * np.abs(residuals) + 1e-200,
    )
    rows = replace(
        batch.rows,
        y=linear_predictor - batch.offset + residuals / variance,
        weight=weight * variance,
        original_weight=weight,
    )
    return rows if keep_all or weight.all() else rows.take_rows(np.flatnonzero(weight))


def _compute_working_rows_by_trial(
    compute_predictors: Callable[[LikelihoodBatch, FloatArray], FloatArray], fit: FloatArray, batch: LikelihoodBatch
) -> Rows:
    """Return working rows with each proportion split into events and non-events, whose residuals differ from its."""
    if (is_proportion := (batch.y > 0) & (batch.y < 1)).any():
        batch = batch.take_rows(source_indices := np.arange(len(is_proportion)).repeat(1 + is_proportion))
        y = np.where(is_proportion[source_indices], np.diff(source_indices, prepend=-1), batch.y)
        batch = batch._replace(y=y, weight=batch.weight * (1 - np.abs(y - batch.y)))
    return compute_working_rows(compute_predictors, fit, batch)


def compute_working_dataset(dataset: Dataset, likelihood_data: LikelihoodData, fit: FloatArray) -> Dataset | None:
    """Return the working dataset at `fit`, or None if no row remains or no column varies in those that do."""
    build_working_rows = partial(
        _compute_working_rows_by_trial
        if dataset.has_frequency_weights and dataset.family.has_classes
        else compute_working_rows,
        likelihood_data.linear_predictor_function,
        fit,
    )
    store: Store
    if likelihood_data.stream_scanner and dataset.store.is_sparse:
        task = partial(_run_on_working_rows, build_working_rows, _drop_predictors)
        if not (batches := [result for result in likelihood_data.scan_batches(task) if result]):
            return None
        rows, all_rows = Rows.concatenate_batches(batches), dataset.store.get_rows("This")
        rows = SparseRows.from_rows(rows, all_rows.x[np.searchsorted(all_rows.input_indices, rows.input_indices)])
        store, observation_count = InMemoryStore(rows), rows.user_weight.sum()
    elif likelihood_data.stream_scanner:
        bucket_results = [
            result
            for result in likelihood_data.scan_batches(
                partial(_run_on_working_rows, build_working_rows, _summarize_in_buckets)
            )
            if result
        ]
        if not bucket_results:
            return None
        buckets, observation_count = (reduce(operator.add, values) for values in zip(*bucket_results))
        store = StreamedStore(
            buckets, int(buckets.row_counts.sum()), partial(_scan_working_rows, likelihood_data, build_working_rows)
        )
    else:
        if not len(rows := build_working_rows(likelihood_data.batch)):
            return None
        store, observation_count = (
            InMemoryStore(rows, dataset.is_in_memory and not dataset.store.owns_rows),
            rows.user_weight.sum(),
        )
    working = replace(
        dataset, store=store, has_target=False, observation_count=float(observation_count), fixed_effects=None
    )
    working = working.absorb_effects() if dataset.fixed_effects else working
    working.prepare_bucket_covariance()
    moment_batch = MomentBatch.from_statistics(
        working.store.statistics,
        working.layout,
        unabsorbed_statistics=working.fixed_effects.unabsorbed_statistics if working.fixed_effects else None,
    )
    if not moment_batch.inverse_scale.any():
        return None
    # A linear model's slopes are about these slopes times the variance, so the imputation variance of its sum of
    # scores applies here too.
    variance_root = (
        None
        if dataset.imputation_variance_root is None
        else dataset.imputation_variance_root
        * dataset.weight_sum
        / moment_batch.weight_sum[0]
        / dataset.design.response.coding_range
    )
    return replace(working, imputation_variance_root=variance_root)


def _drop_predictors(rows: Rows) -> Rows:
    return replace(rows, x=np.empty((len(rows), 0)))


def _summarize_in_buckets(rows: Rows) -> tuple[Buckets, float]:
    buckets = Buckets.from_rows(rows, choose_bucket_count(rows.width), 0).materialize_factors()
    return buckets, float(rows.user_weight.sum())


def _run_on_working_rows(
    build_working_rows: Callable[[LikelihoodBatch], Rows], task: Callable[[Rows], Any], batch: LikelihoodBatch
) -> Any:
    return task(rows) if len(rows := build_working_rows(batch)) else None


def _scan_working_rows(
    likelihood_data: LikelihoodData, build_working_rows: Any, task: Callable[[Rows], Any], _label: str | None
) -> Iterator[Any]:
    return (
        outcome
        for outcome in likelihood_data.scan_batches(partial(_run_on_working_rows, build_working_rows, task))
        if outcome is not None
    )
