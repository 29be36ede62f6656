"""A dataset's rows in the form that Newton's method needs, in memory or by passes over a stream."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from typing import Any

import numpy as np

from collinea.core.arrays import FloatArray, IntArray, as_read_only
from collinea.core.rows import Rows
from collinea.families import Family
from collinea.parallel import map_in_parallel, split_into_chunks
from collinea.problem.likelihood.derivatives import (
    LikelihoodBatch,
    LossDerivatives,
    LossRequest,
    compute_batch_derivatives,
)

StreamScanner = Callable[[Callable[[Rows], Any], str | None], Iterator[Any]]
_CHUNK_ELEMENTS, _MAX_CHUNKS = 1 << 21, 16
_CACHE_LINE_ELEMENTS = 8
"""Elements in a cache line. If under one column in this many has a slope, gathering those beats reading all."""


@dataclass(frozen=True)
class BatchBuilder:
    """A picklable function that converts `Rows` to a `LikelihoodBatch`."""

    family: Family
    find_unit_indices: Callable[[Rows], IntArray] | None = None
    """Returns each row's sampling unit. If None, all rows are in unit 0."""
    transform: Callable[[FloatArray], FloatArray] | None = None
    mask_ignored_rows: Callable[[Rows], Any] | None = None
    """Returns a mask of the rows that get zero weight."""

    def __call__(self, rows: Rows) -> LikelihoodBatch:
        assert rows.outcome is not None
        rows = replace(rows, x=as_read_only(self.transform(rows.x) if self.transform else rows.x))
        weight = rows.weight * ~self.mask_ignored_rows(rows) if self.mask_ignored_rows else rows.weight
        offset = np.zeros(len(rows)) if rows.offset is None else rows.offset
        y, offset, weight = (np.require(values, np.float64, ["C", "W"]) for values in (rows.outcome, offset, weight))
        unit_indices = self.find_unit_indices(rows) if self.find_unit_indices else np.zeros(len(rows), dtype=np.int64)
        return LikelihoodBatch(
            self.family, rows.x, y, self.family.compute_saturated_terms(y), offset, weight, unit_indices, rows
        )


@dataclass(frozen=True, eq=False)
class LikelihoodData:
    """The rows on which a likelihood is evaluated."""

    batch_builder: BatchBuilder
    rows: Rows
    """All rows or, if `stream_scanner` is set, a sample."""
    stream_scanner: StreamScanner | None = None

    @property
    def family(self) -> Family:
        return self.batch_builder.family

    def replace_builder_options(self, **changes: Any) -> LikelihoodData:
        return replace(self, batch_builder=replace(self.batch_builder, **changes))

    @cached_property
    def batch(self) -> LikelihoodBatch:
        """Return the in-memory `rows` as one batch."""
        return self.batch_builder(self.rows)

    @cached_property
    def _chunks(self) -> list[LikelihoodBatch]:
        row_count = len(self.rows)
        # A power of two divides evenly among 2, 4 or 8 threads.
        chunk_count = min(_MAX_CHUNKS, 1 << (row_count * self.rows.width // _CHUNK_ELEMENTS).bit_length())
        return list(map(self.batch.take_rows, split_into_chunks(row_count, -(-row_count // chunk_count))))

    def scan_batches[Outcome](self, task: Callable[[LikelihoodBatch], Outcome]) -> Iterator[Outcome]:
        if self.stream_scanner:
            return self.stream_scanner(partial(_run_on_built_batch, self.batch_builder, task), "Fitting by passes")
        return map_in_parallel(task, self._chunks)

    def compute_derivatives(self, loss_request: LossRequest, state_indices: IntArray) -> LossDerivatives:
        """Sum the derivatives over all rows.

        `state_indices` gives the Newton state of each parameter vector, so that a subclass can warm-start each state
        from its previous evaluation.
        """
        return reduce(
            LossDerivatives.add_derivatives, self.scan_batches(partial(compute_batch_derivatives, loss_request))
        )

    def reset_warm_starts(self) -> LikelihoodData:
        return self

    @property
    def linear_predictor_function(self) -> Callable[[LikelihoodBatch, FloatArray], FloatArray]:
        """Return a function from a batch and parameter vectors to linear predictors with shape (fits, rows)."""
        return compute_linear_predictors

    @cached_property
    def approximate_null_fit(self) -> tuple[float, float, float]:
        """Approximate the null model's intercept, IRLS weight and mean loss. They only initialise and scale fits."""
        batch = (
            self.batch
            if len(self.rows) < _CHUNK_ELEMENTS
            else self.batch.take_rows(slice(None, None, len(self.rows) // _CHUNK_ELEMENTS + 1))
        )
        weight, family = batch.weight / batch.weight.sum(), self.family
        (lower_bound, upper_bound), margin = family.response_range, 0.5 / len(weight)
        mean = np.clip(weight @ batch.y, lower_bound + margin, upper_bound - margin)
        max_offset = batch.offset.max()
        shift = (
            max_offset + np.log(weight @ np.exp(batch.offset - max_offset))
            if family.has_canonical_log_link
            else weight @ batch.offset
        )
        intercept = float(family.apply_link(mean) - shift)
        return (
            intercept,
            float(family.compute_variance(mean)),
            batch.compute_residuals_in_place(batch.offset + intercept, weight)[0],
        )


def _run_on_built_batch[Outcome](
    batch_builder: BatchBuilder, task: Callable[[LikelihoodBatch], Outcome], rows: Rows
) -> Outcome:
    return task(batch_builder(rows))


def compute_linear_predictors(batch: LikelihoodBatch, parameters: FloatArray) -> FloatArray:
    """Return linear predictors (fits, rows), with the offset, for `parameters` of shape (fits, slopes + 1)."""
    used_columns = np.flatnonzero(parameters[:, :-1].any(axis=0))
    linear_predictors = (
        parameters[:, used_columns] @ batch.x[:, used_columns].T
        if _CACHE_LINE_ELEMENTS * len(used_columns) < batch.x.shape[1]
        else parameters[:, :-1] @ batch.x.T
    )
    linear_predictors += parameters[:, -1:] + batch.offset
    return linear_predictors
