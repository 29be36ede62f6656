"""Storage of a dataset's rows: in memory, or streamed and retained as the sufficient statistics of buckets."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from collinea.cached import clear_cached_value
from collinea.core.arrays import FloatArray, IntArray, is_sparse
from collinea.core.labels import factorize_keys, hash_to_buckets
from collinea.core.rows import Rows, is_wide
from collinea.core.sufficient_statistics import SufficientStatistics
from collinea.errors import InputError
from collinea.parallel import map_in_parallel, split_into_chunks
from collinea.problem.buckets import DEFAULT_BUCKET_COUNT, Buckets, choose_bucket_count
from collinea.problem.checksum import Checksum, RowsLostError

SourceScanner = Callable[[Callable[[Rows], Any], str | None], Iterable[Any]]
"""Applies a function to each batch of a source. The second argument labels the progress bar."""

_SAMPLE_ROWS = 20_000
"""`Model.check` sets its limits at the top 0.5% of the sample, which is then 100 rows."""
_SCAN_BATCH_ELEMENTS = 1 << 18
_MAX_CACHED_ELEMENTS = 1 << 23


class Store(ABC):
    """Access to encoded rows, which have the same columns as `statistics`.

    Unlike a result, a store is mutable: `has_rows` becomes false if the rows are found to be changed or removed.
    """

    has_rows = True
    owns_rows = True
    """False if the rows can be modified externally: a source that is read again, or a caller's large array."""
    is_sparse = False
    _sample: Rows | None = None

    def __init__(self, row_count: int) -> None:
        self.row_count = row_count

    @cached_property
    def statistics(self) -> SufficientStatistics:
        """Return the sufficient statistics of all rows."""
        return self._compute_statistics()

    @abstractmethod
    def _compute_statistics(self) -> SufficientStatistics: ...

    @abstractmethod
    def get_rows(self, operation: str) -> Rows:
        """Return all rows, or raise an `InputError` saying that `operation` needs them."""

    @abstractmethod
    def get_buckets(self, seed: int) -> Buckets: ...

    @abstractmethod
    def scan_batches[Outcome](self, task: Callable[[Rows], Outcome], label: str | None) -> Iterator[Outcome]:
        """Apply `task` to each batch of rows, in order."""

    @abstractmethod
    def select_units(self, unit_indices: IntArray) -> Store:
        """Return a store with only the given rows or, for a stream, the given buckets."""

    @property
    def group_count(self) -> int | None:
        """Return the number of groups, or None if there are none or the rows were streamed."""
        return None

    def release_statistics(self) -> bool:
        """Free the statistics if they are large and can be recomputed. Return whether they were freed."""
        return False

    def release_borrowed_rows(self) -> None:  # noqa: B027
        """Stop relying on the caller's array. Call this when the public function that received it returns."""

    def get_sample(self) -> Rows:
        """Return all rows, or about `_SAMPLE_ROWS` rows drawn from across them."""
        if self._sample is None:
            self._sample = Rows.concatenate_batches(list(self.scan_batches(self._sampler, "Sampling rows")))
        return self._sample

    @property
    def _sampler(self) -> Callable[[Rows], Rows]:
        return partial(_sample_by_hash, -(-self.row_count // _SAMPLE_ROWS))

    def _mark_rows_lost(self, cause: str = "") -> RowsLostError:
        self.has_rows = False
        return RowsLostError(f"This needs the rows, and the data were changed or removed after they were read{cause}.")

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the statistics, and none of the rows."""
        keys, row_counts = np.zeros((1, 2)), np.array([self.row_count])
        return StreamedStore, (Buckets(self.statistics, keys, None, 1, row_counts), self.row_count)


class InMemoryStore(Store):
    """Rows in memory. Once borrowed rows are released, each access rebuilds them or verifies their checksum."""

    def __init__(self, rows: Rows, is_borrowed: bool = False) -> None:
        super().__init__(len(rows))
        self._rows, self.owns_rows, self._is_trusted = rows, not is_borrowed, True
        self.is_sparse = is_sparse(rows.x)
        self._buckets: dict[int, Buckets] = {}

    def _compute_statistics(self) -> SufficientStatistics:
        return self._rows.compute_statistics()

    def get_rows(self, operation: str) -> Rows:
        rows = self._rows
        if self._is_trusted:
            return rows
        if rows.is_wide:  # the factor of wide data is the rows themselves, centred and weighted
            centred = self.statistics.factor[0, :, :-1] / np.sqrt(rows.weight)[:, None]
            return replace(rows, x=centred + self.statistics.mean[0, :-1])
        checksum = Checksum.from_statistics(self.statistics)
        if not checksum.is_match(sum(_map_batches(rows, checksum.compute_sums, None), 0 * checksum.expected_sums)):
            raise self._mark_rows_lost()
        return rows

    def get_buckets(self, seed: int) -> Buckets:
        if seed not in self._buckets:
            self._buckets[seed] = Buckets.from_rows(
                rows := self.get_rows("This"),
                choose_bucket_count(rows.width) if self.is_sparse else DEFAULT_BUCKET_COUNT,
                seed,
            ).materialize_factors()
        return self._buckets[seed]

    def scan_batches[Outcome](self, task: Callable[[Rows], Outcome], label: str | None) -> Iterator[Outcome]:
        return _map_batches(self.get_rows("This"), task, label)

    def get_sample(self) -> Rows:
        uses_all_rows = self.row_count <= _SAMPLE_ROWS and (self._is_trusted or self._rows.is_wide)
        return self.get_rows("This").to_dense() if uses_all_rows else super().get_sample()

    def select_units(self, unit_indices: IntArray) -> Store:
        rows = replace(self._rows.take_rows(unit_indices), is_wide=is_wide(len(unit_indices), self._rows.width - 1))
        return InMemoryStore(rows.to_dense() if rows.is_wide else rows)

    @property
    def group_count(self) -> int | None:
        return None if self._rows.groups is None else len(factorize_keys(self._rows.groups)[0])

    def release_statistics(self) -> bool:
        if should_release := self._is_trusted and self._rows.is_wide and self._rows.x.size > _MAX_CACHED_ELEMENTS:
            clear_cached_value(self, "statistics")
        return should_release

    def release_borrowed_rows(self) -> None:
        if not self.owns_rows:
            _ = self.statistics.factor  # compute it now, because an ill-conditioned factor needs the rows
            self._is_trusted = False


class StreamedStore(Store):
    """Bucket statistics of a stream, with an optional function that scans the source again."""

    def __init__(self, buckets: Buckets, row_count: int, scan_source: SourceScanner | None = None) -> None:
        super().__init__(row_count)
        self._buckets, self._scan_source = buckets, scan_source
        self.has_rows, self.owns_rows = scan_source is not None, False

    def _compute_statistics(self) -> SufficientStatistics:
        return self._buckets.total_statistics

    def get_rows(self, operation: str) -> Rows:
        raise InputError(f"{operation} needs the rows in memory, and these were streamed. Give it a table or an array.")

    def get_buckets(self, seed: int) -> Buckets:
        return self._buckets

    def scan_batches[Outcome](self, task: Callable[[Rows], Outcome], label: str | None) -> Iterator[Outcome]:
        """Apply `task` to each batch, and verify the pass against the statistics.

        A pass is slow, so the first one also collects the sample.
        """
        assert self._scan_source is not None
        checksum, samples = Checksum.from_statistics(self.statistics), []
        sampler = self._sampler if self._sample is None else None
        total = np.zeros_like(checksum.expected_sums)
        try:
            for result, sums, sample in self._scan_source(partial(_run_with_checksum, task, checksum, sampler), label):
                total += sums
                samples.append(sample)
                yield result
        except Exception as error:  # a missing file, a closed cluster or a user's function can raise anything
            raise self._mark_rows_lost(f" ({error})") from error
        if not checksum.is_match(total):
            raise self._mark_rows_lost()
        self._sample = Rows.concatenate_batches(samples) if sampler else self._sample

    def select_units(self, unit_indices: IntArray) -> Store:
        buckets = self._buckets.take_buckets(unit_indices).materialize_factors()
        scan_source = (
            self._scan_source
            and buckets.seed is not None
            and partial(_scan_selected_buckets, self._scan_source, buckets.build_bucket_lookup())
        )
        return StreamedStore(buckets, int(buckets.row_counts.sum()), scan_source or None)


def _map_batches[Outcome](rows: Rows, task: Callable[[Rows], Outcome], label: str | None) -> Iterator[Outcome]:
    batches = split_into_chunks(
        len(rows),
        max(256, _SCAN_BATCH_ELEMENTS // rows.width, min(len(rows) // 256, 16 * _SCAN_BATCH_ELEMENTS // rows.width)),
    )
    return map_in_parallel(
        lambda batch: task(rows.take_rows(batch).to_dense()), batches, label if len(batches) > 64 else None
    )


def _scan_selected_buckets(
    scan_source: SourceScanner, find_bucket_indices: Callable[[Rows], IntArray], task: Any, label: str | None
) -> Iterator[Any]:
    return (
        result
        for results in scan_source(partial(_apply_to_bucketed_rows, find_bucket_indices, task), label)
        for result in results
    )


def _apply_to_bucketed_rows(
    find_bucket_indices: Callable[[Rows], IntArray], task: Callable[[Rows], Any], batch: Rows
) -> list[Any]:
    return (
        [task(batch.take_rows(row_indices))]
        if len(row_indices := np.flatnonzero(find_bucket_indices(batch) >= 0))
        else []
    )


def _sample_by_hash(step: int, batch: Rows) -> Rows:
    return batch.take_rows(np.flatnonzero(hash_to_buckets(batch.input_indices, step, 0) == 0))


def _run_with_checksum(
    task: Callable[[Rows], Any], checksum: Checksum, sampler: Callable[[Rows], Rows] | None, batch: Rows
) -> tuple[Any, FloatArray, Rows | None]:
    with np.errstate(all="ignore"):  # the source may have changed and hold invalid values
        return task(batch), checksum.compute_sums(batch), sampler(batch) if sampler else None
