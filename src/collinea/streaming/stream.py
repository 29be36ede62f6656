"""Passes over a streamed source, run locally, on an executor or on Dask. Results arrive in a deterministic order."""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from dataclasses import replace
from functools import cached_property, partial, reduce
from typing import Any, NamedTuple

import numpy as np

from collinea.core.arrays import IntArray
from collinea.core.rows import Rows, is_wide
from collinea.design.design import LevelType
from collinea.design.encode import list_numeric_inputs
from collinea.design.encoding_statistics import EncodingStatistics
from collinea.design.imputer import compute_max_sample_rows, draw_sample_indices
from collinea.design.levels import describe_spellings
from collinea.design.roles import Roles, assign_roles
from collinea.errors import InputError, NeedsRowsError
from collinea.io.columns import infer_column_kind
from collinea.io.files import translate_read_errors
from collinea.io.labels import read_labels
from collinea.io.table import Table
from collinea.options import Options
from collinea.parallel import map_in_order, map_in_parallel, open_run_context, track_progress
from collinea.problem.buckets import DEFAULT_BUCKET_COUNT, choose_bucket_count
from collinea.spellings import find_spelling_variants
from collinea.streaming.batch_summary import BatchEncoder, BatchSummary, DesignAndWeightScale
from collinea.streaming.batching import (
    Batch,
    Batcher,
    collect_levels,
    compute_model_width,
    merge_levels,
    require_columns,
    run_on_batch,
)
from collinea.streaming.file_cache import FileCache
from collinea.streaming.sources import Partition, Source
from collinea.text import format_list

_ROLE_INFERENCE_ROWS = 20_000
_MAX_PARTITIONS_IN_FLIGHT = 64
_MAX_THREADS = 4
_NOT_REPEATABLE_MESSAGE = "The function must start the same batches anew at each call. Or pass an iterator."


def _summarise_batch(batch_encoder: BatchEncoder, batch: Batch) -> BatchSummary:
    if not len(batch.table):
        return BatchSummary(EncodingStatistics(batch.table.ledger))
    with translate_read_errors(batch.partition):
        return batch_encoder.summarise_batch(batch.table, batch.first_row)


class _TooManyBucketsError(Exception):
    """Levels that were absent from the first rows have made the model too wide for its bucket count."""


def _require_bucket_count(batch_encoder: BatchEncoder, model_width: int) -> None:
    if choose_bucket_count(model_width) < batch_encoder.bucket_count:
        raise _TooManyBucketsError


def _summarise_within_bucket_limit(batch_encoder: BatchEncoder, batch: Batch) -> BatchSummary:
    _require_bucket_count(
        batch_encoder, compute_model_width(batch_encoder.roles, collect_levels(batch_encoder.roles, batch))
    )
    return _summarise_batch(batch_encoder, batch)


def _apply_task(
    batch_encoder: BatchEncoder, design_and_scale: DesignAndWeightScale, task: Callable[[Rows], Any], batch: Batch
) -> list[Any]:
    """Return a list with the result of `task` on the encoded `batch`, or an empty list if it has no usable rows."""
    if not len(batch.table):
        return []
    with translate_read_errors(batch.partition):
        rows = batch_encoder.encode_rows(batch.table, batch.first_row, design_and_scale)
    return [task(rows)] if len(rows) else []


class _RowSample(NamedTuple):
    """A mergeable sample of rows. `positions` are their source offsets; `total_row_count` counts the rows seen."""

    max_rows: int
    total_row_count: int
    positions: IntArray
    tables: list[Table]

    @staticmethod
    def from_batch(max_rows: int, batch: Batch) -> _RowSample:
        row_count, table = len(batch.table), batch.table
        sample_indices = draw_sample_indices(positions := batch.first_row + np.arange(row_count), max_rows)
        sampled_table = table.take_rows(sample_indices)
        return _RowSample(max_rows, row_count, positions[sample_indices], [sampled_table] if row_count else [])

    def merge_sample(self, other: _RowSample) -> _RowSample:
        positions, tables = np.append(self.positions, other.positions), self.tables + other.tables
        merged = _RowSample(self.max_rows, self.total_row_count + other.total_row_count, positions, tables)
        return merged.trim_rows() if len(positions) > 2 * self.max_rows else merged

    def trim_rows(self) -> _RowSample:
        sample_indices = draw_sample_indices(self.positions, self.max_rows)
        return self._replace(
            positions=self.positions[sample_indices],
            tables=[Table.concatenate_tables(self.tables).take_rows(sample_indices)],
        )


def _reduce_partition(
    task: Callable[[Batch], Any],
    add: Callable[[Any, Any], Any],
    batcher: Batcher,
    partition_and_offset: tuple[Partition, int],
) -> Any:
    """Run `task` on each batch of one partition, on one thread, and combine the results with `add`."""
    with open_run_context(threads=1):
        return reduce(
            add,
            map(
                partial(run_on_batch, task, add),
                batcher.iter_batches([partition_and_offset[0]], partition_and_offset[1]),
            ),
        )


def _count_partition_rows(partition_and_offset: tuple[Partition, int]) -> int:
    return len(partition_and_offset[0])


def _read_partition_head(
    required_column: str | None,
    read_tables: Callable[[Partition], Iterable[Table]],
    partition_and_offset: tuple[Partition, int],
) -> list[Table]:
    """Return a partition's first rows or, given `required_column`, the first rows that have a value in it."""
    tables: list[Table] = []
    for table in filter(len, read_tables(partition_and_offset[0])):
        if required_column and required_column in table.columns:
            has_values = infer_column_kind(table, required_column) != "no values"
            table = table.take_rows(
                np.flatnonzero(read_labels(table, required_column).is_not_null()) if has_values else slice(0)
            )
        tables.append(table.take_rows(slice(_ROLE_INFERENCE_ROWS - sum(map(len, tables)))))
        if sum(map(len, tables)) == _ROLE_INFERENCE_ROWS:
            break
    return tables


def _run_with_content(
    task: Callable[[tuple[Partition, int]], Any], partition: Partition, first_row: int, content: Any
) -> Any:
    """Run `task` on `partition` with the `content` that Dask has computed for it."""
    return task((replace(partition, content=content), first_row))


class Stream:
    """Runs passes over `source`. `first_row` is the offset of its first row among all rows that will be merged."""

    def __init__(self, source: Source, executor: Executor | None, first_row: int) -> None:
        if executor is not None and not isinstance(executor, Executor):
            raise InputError("executor must be a concurrent.futures.Executor, such as Dask's Client.get_executor().")
        if executor is not None and not source.is_rereadable:
            raise InputError("An iterator is read here, not on workers. Give the executor files, or a list of tables.")
        # The start method is not public API, so an executor that does not expose it is accepted.
        if getattr(getattr(executor, "_mp_context", None), "_name", None) == "fork":
            raise InputError(
                "This executor forks its workers, which would hang on the threads that read the data. Leave out its "
                "mp_context, or choose 'spawn'."
            )
        self.source, self._executor, self._first_row = source, executor, first_row
        self._batcher: Batcher
        self._file_cache = FileCache()
        self._started_partitions: Iterator[Partition] | None = None
        self._columns: frozenset[str] = frozenset()

    def _infer_roles(self, options: Options) -> tuple[Roles, Table, bool]:
        """Infer each column's role from its first values, independently of the batch boundaries.

        Return the roles, the rows that were examined, and whether those are all rows of the source.
        """
        consumed: list[Partition] = []
        partitions = iter(self.source.partitions)
        tables = self._read_first_rows((consumed.append(partition) or partition for partition in partitions), None)  # type: ignore[func-returns-value]
        # The first pass resumes this iterator, since even a function may return an iterator that cannot restart.
        self._started_partitions = itertools.chain(_drain_partitions(consumed), partitions)
        if not tables:
            raise InputError("The source has no rows.")
        first_rows, more_rows_follow = Table.concatenate_tables(tables), sum(map(len, tables)) >= _ROLE_INFERENCE_ROWS
        for name in first_rows.names if more_rows_follow and self.source.is_rereadable else ():
            if name not in options.exclude and infer_column_kind(first_rows, name) == "no values":
                self._started_partitions, reread_tables = None, self._read_first_rows(self.source.partitions, None)
                if not (reread_tables and reread_tables[0].frame.equals(tables[0].frame)):
                    raise InputError(_NOT_REPEATABLE_MESSAGE)
                first_rows = Table.concatenate_tables(
                    [first_rows, *self._read_first_rows(self.source.partitions, name)]
                )
        has_unread_rows = more_rows_follow and not self.source.is_rereadable
        roles = assign_roles(first_rows, options, False, has_unread_rows)
        if roles.absorbed:
            names = format_list([":".join(factor) for factor in roles.absorbed])
            reason = f"Absorbing {names} needs all rows in memory, since every row bears on the others' effects"
            raise NeedsRowsError.from_reason(reason, "fit dummies, with C(name) in a formula and absorb=[]")
        if any(component.has_lags for component in roles.components):
            raise NeedsRowsError.from_reason("lag and diff need all rows in memory", "make those columns beforehand")
        return roles, first_rows, not more_rows_follow

    def _take_partitions(self) -> Iterable[Partition]:
        """Return the partitions for one pass, resuming the iterator that role inference started if there is one."""
        started_partitions, self._started_partitions = self._started_partitions, None
        return started_partitions or self.source.partitions

    def _read_first_rows(self, partitions: Iterable[Partition], required_column: str | None) -> list[Table]:
        tables: list[Table] = []
        row_count = 0
        task = partial(
            _read_partition_head,
            required_column,
            Partition.iter_tables if self.source.is_dask else self._file_cache.read_tables,
        )
        for partition in partitions:
            for table in filter(
                len, next(self._run_on_workers(task, [(partition, 0)])) if self.source.is_dask else task((partition, 0))
            ):
                self._columns = self._columns or frozenset(table.names)
                require_columns(partition.name, table, self._columns)
                tables.append(table)
                row_count += len(table)
            if row_count >= _ROLE_INFERENCE_ROWS:
                break
        return tables

    def summarise_source(self, options: Options, buckets: int | None, seed: int) -> tuple[BatchEncoder, BatchSummary]:
        """Run the first pass, and return the encoder for later passes and the summary of all rows.

        `buckets` is the requested bucket count, or None to choose it from the model's width.
        """
        roles, sample, is_whole = self._infer_roles(options)
        width = compute_model_width(roles, collect_levels(roles, Batch("the first rows", sample, 0)))
        label_columns = {
            *roles.list_predictor_columns(factors=True),
            *(sample.resolve_name(name) for name in (options.groups, options.time) if name),
        }
        self._batcher = Batcher(
            self._columns, roles, frozenset(list_numeric_inputs(roles, options)) - label_columns, width
        )
        bucket_count = buckets or (
            DEFAULT_BUCKET_COUNT if is_wide(len(sample), width) and is_whole else choose_bucket_count(width)
        )
        batch_encoder = BatchEncoder(roles, options, bucket_count, seed)
        imputation_variance = None
        sampling_row_count = None
        if options.missing in ("impute", "level"):
            if self.source.is_rereadable and not is_whole:  # the first rows may not be representative
                samples = self._map_batches(
                    partial(_RowSample.from_batch, compute_max_sample_rows(len(sample.names))),
                    _RowSample.merge_sample,
                    "Sampling",
                )
                _, sampling_row_count, _, (sample,) = reduce(_RowSample.merge_sample, samples).trim_rows()
            batch_encoder, imputation_variance = batch_encoder.fit_imputer(sample, is_whole)
        # A function is not restarted here, because it may return the same exhausted iterator.
        can_restart = buckets is None and isinstance(self.source.partitions, list) and not is_whole
        try:
            total_summary = self._summarise_batches(batch_encoder, can_restart)
        except _TooManyBucketsError:
            batch_encoder = replace(batch_encoder, bucket_count=choose_bucket_count(self._measure_model_width(roles)))
            total_summary = self._summarise_batches(batch_encoder, False)
        if options.groups is not None:
            batch_encoder, total_summary = self._merge_group_spellings(
                batch_encoder, total_summary, sample.resolve_name(options.groups)
            )
        self._batcher = replace(self._batcher, model_width=max(width, len(total_summary.columns) + 1))
        batch_encoder.require_sampled_levels(total_summary.encoding_statistics)
        if sampling_row_count not in (None, total_summary.encoding_statistics.row_counts.read_count):
            raise InputError(_NOT_REPEATABLE_MESSAGE)
        return batch_encoder, replace(
            total_summary,
            encoding_statistics=replace(
                total_summary.encoding_statistics,
                imputation_variance=imputation_variance and imputation_variance.scale_root(total_summary.weight_sum),
            ),
        )

    def _summarise_batches(self, batch_encoder: BatchEncoder, can_restart: bool) -> BatchSummary:
        """Summarise every batch. If `can_restart`, raise `_TooManyBucketsError` once the model outgrows the buckets."""
        task = partial(_summarise_within_bucket_limit if can_restart else _summarise_batch, batch_encoder)
        total_summary = BatchSummary(EncodingStatistics(self.source.ledger))
        for summary in self._map_batches(task, operator.add, "Reading"):
            if can_restart:
                _require_bucket_count(batch_encoder, len({*total_summary.columns, *summary.columns}) + 1)
            total_summary += summary
        return total_summary

    def _merge_group_spellings(
        self, batch_encoder: BatchEncoder, total_summary: BatchSummary, groups: str
    ) -> tuple[BatchEncoder, BatchSummary]:
        """Summarise again, if possible, where later rows showed other spellings of `groups` than the first rows did."""
        level_types = batch_encoder.roles.level_types
        label_counts = total_summary.encoding_statistics.group_label_counts or {}
        if level_types[groups].kind != "text":
            return batch_encoder, replace(
                total_summary, encoding_statistics=replace(total_summary.encoding_statistics, group_label_counts=None)
            )
        variants = find_spelling_variants(label_counts)
        if variants != level_types[groups].names and isinstance(self.source.partitions, list):
            level_types = level_types | {groups: LevelType("text", variants)}
            batch_encoder = replace(batch_encoder, roles=replace(batch_encoder.roles, level_types=level_types))
            total_summary = self._summarise_batches(batch_encoder, can_restart=False)
        entries = (
            *total_summary.encoding_statistics.entries,
            *describe_spellings(groups, label_counts, variants=level_types[groups].names),
        )
        return batch_encoder, replace(
            total_summary,
            encoding_statistics=replace(total_summary.encoding_statistics, entries=entries, group_label_counts=None),
        )

    def _measure_model_width(self, roles: Roles) -> int:
        """Return the encoded column count, from a pass that collects the levels of every factor."""
        levels = reduce(
            merge_levels, self._map_batches(partial(collect_levels, roles), merge_levels, "Counting levels")
        )
        return compute_model_width(roles, levels)

    def rescan_rows(
        self,
        batch_encoder: BatchEncoder,
        design_and_scale: DesignAndWeightScale,
        task: Callable[[Rows], Any],
        label: str | None,
    ) -> Iterator[Any]:
        """Run another pass, and yield the result of `task` for the encoded rows of each batch."""
        return itertools.chain.from_iterable(
            self._map_batches(partial(_apply_task, batch_encoder, design_and_scale, task), operator.add, label)
        )

    def _map_batches(
        self, task: Callable[[Batch], Any], add: Callable[[Any, Any], Any], label: str | None
    ) -> Iterator[Any]:
        """Yield the result of `task` for each batch or, on workers, for each partition, combined with `add`."""
        if self._executor is None and not self.source.is_dask:
            batches = self._batcher.iter_batches(self._take_partitions(), self._first_row, self._file_cache.read_tables)
            return map_in_parallel(partial(run_on_batch, task, add), batches, label, _MAX_THREADS)
        results = self._run_on_workers(
            partial(_reduce_partition, task, add, self._batcher), self._partitions_with_offsets
        )
        return track_progress(results, label, len(self._partitions_with_offsets))

    @cached_property
    def _partitions_with_offsets(self) -> list[tuple[Partition, int]]:
        """Each partition with the offset of its first row, which determines the buckets of its rows."""
        partitions = list(self._take_partitions())
        counts = self._run_on_workers(_count_partition_rows, [(partition, 0) for partition in partitions])
        return list(zip(partitions, itertools.accumulate(counts, initial=self._first_row)))

    def _run_on_workers(
        self, task: Callable[[tuple[Partition, int]], Any], partitions_with_offsets: list[tuple[Partition, int]]
    ) -> Iterator[Any]:
        """Yield the result of `task` for each pair of a partition and its row offset, in order."""
        if self._executor is not None and not self.source.is_dask:
            yield from map_in_order(self._executor, task, partitions_with_offsets, _MAX_PARTITIONS_IN_FLIGHT)
            return
        import dask

        for start in range(0, len(partitions_with_offsets), _MAX_PARTITIONS_IN_FLIGHT):
            window = partitions_with_offsets[start : start + _MAX_PARTITIONS_IN_FLIGHT]
            calls = [
                partial(_run_with_content, task, replace(partition, content=None), first_row)
                for partition, first_row in window
            ]
            yield from dask.compute(
                *(dask.delayed(call)(partition.content) for call, (partition, _) in zip(calls, window))
            )


def _drain_partitions(items: list[Partition]) -> Iterator[Partition]:
    """Yield and remove each of `items`, so that its memory can be freed."""
    while items:
        yield items.pop(0)
