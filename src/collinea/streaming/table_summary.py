"""The summary of a whole table: computed in one pass, saved, merged, and accepted in place of data."""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from collinea.core.labels import hash_to_buckets
from collinea.core.rows import Rows
from collinea.design.arrays import is_sparse_matrix
from collinea.design.design import LevelType
from collinea.design.encode import list_numeric_inputs
from collinea.design.level_types import are_levels_named_alike
from collinea.design.table_assembly import assemble_table, collect_array_options
from collinea.errors import InputError
from collinea.formulas.terms import get_term_components
from collinea.io.read_options import PathLike, ReadOptions
from collinea.ledger import LedgerEntry
from collinea.options import PER_ROW_OPTIONS, ColumnOptions, Options, ReadingOptions
from collinea.parallel import restore_run_context, resumable_cached_property
from collinea.problem.dataset import Dataset
from collinea.result import Result
from collinea.storage import save_record
from collinea.streaming.batch_summary import BatchEncoder, BatchSummary, DesignAndWeightScale
from collinea.streaming.serialization import FIXED_OPTIONS, anonymize_summary, build_summary_record
from collinea.streaming.sources import build_source, is_streamed
from collinea.streaming.stream import Stream
from collinea.text import format_list, normalize_name


@dataclass(frozen=True, repr=False, eq=False)
class TableSummary(Result):
    """Sufficient statistics per bucket of rows. Groups, time, weights and the missing-value policy are fixed in it.

    Attributes:
        rows, columns, target: The row count, the column names and the target's name.
        ledger: The record of how each row and column was handled.

    Example:
        >>> import collinea as cl
        >>> summary = cl.summarize(cl.datasets.diabetes(), "target")
        >>> summary.merge(summary).rows
        884
    """

    batch_encoder: BatchEncoder
    batch_summary: BatchSummary
    first_row: int
    streams: tuple[tuple[Stream, BatchEncoder], ...] | None = None
    """The stream and encoder of every merged source. None unless all of them can be read again."""

    @property
    def rows(self) -> int:
        return self.batch_summary.encoding_statistics.row_counts.kept_count

    @property
    def columns(self) -> tuple[str, ...]:
        return self._dataset.layout.columns

    @property
    def target(self) -> str | None:
        return self._dataset.layout.target if self._dataset.has_target else None

    @property
    def ledger(self) -> tuple[LedgerEntry, ...]:
        return self._dataset.provenance["ledger"]

    @resumable_cached_property
    def _dataset(self) -> Dataset:
        return self.build_dataset(Options())

    def build_dataset(self, requested: Options) -> Dataset:
        """Build the dataset for a call with the options `requested`. Raise if they conflict with the fixed options."""
        summary_options, overrides = self.batch_encoder.options, {}
        target_options = {
            "target": summary_options.target if requested.target is None else requested.target,
            "derived": requested.derived or summary_options.derived,
        }
        for name, value in (requested.select_groups(ReadingOptions, ColumnOptions) | target_options).items():
            if name in ("scale", "intercept", "family", "reference"):
                overrides[name] = value
            elif not _is_same_option(name, value, getattr(summary_options, name)):
                option_name = "A ratio" if name == "derived" else name
                raise InputError(
                    f"{option_name} is fixed when rows are summarised. Give it to summarize(), in a formula if need be."
                )
        if requested.weights is not None and requested.has_frequency_weights != summary_options.has_frequency_weights:
            prefix = "freq_" if summary_options.has_frequency_weights else ""
            raise InputError(f"This summary's weights are {prefix}weights, which is fixed in it.")
        if overrides.get("intercept") and not self.batch_encoder.roles.is_intercept_allowed:
            raise InputError("The summary's formula has no intercept. Summarise the rows again with one that has.")
        rescan = partial(_rescan_streams, self.streams) if self.streams and requested.second_pass else None
        return replace(
            self.batch_summary.build_dataset(
                replace(self.batch_encoder, options=summary_options.replace_options(**overrides)), rescan
            ),
            sources=self.sources,
        )

    @restore_run_context
    def merge(self, *others: TableSummary) -> TableSummary:
        """Return the summary of the rows of this summary and of `others`."""
        merged = self
        for other in others:
            if not isinstance(other, TableSummary):
                raise InputError(f"Only a summary can be merged with a summary, not {type(other).__name__}.")
            if difference := _describe_differences(merged.batch_encoder, other.batch_encoder) or _find_renamed_levels(
                merged, other
            ):
                raise InputError(f"These summaries cannot be merged: they differ in {difference}.")
            streams = merged.streams + other.streams if merged.streams and other.streams else None
            batch_summary = merged.batch_summary + other._shift_bucket_keys(merged)
            first_row = min(merged.first_row, other.first_row)
            batch_encoder = replace(
                merged.batch_encoder, imputer=merged.batch_encoder.imputer or other.batch_encoder.imputer
            )
            merged = TableSummary(
                batch_encoder, batch_summary, first_row, streams, sources=merged.sources + other.sources
            )
        return merged

    __add__ = merge

    def _shift_bucket_keys(self, other: TableSummary) -> BatchSummary:
        """Return the batch summary, with its bucket keys shifted if `other` starts at the same row offset.

        Summaries that each number their rows from zero would otherwise all fill the same few buckets.
        """
        batch_encoder, buckets = self.batch_encoder, self.batch_summary.buckets
        if (
            self.first_row != other.first_row
            or buckets is None
            or batch_encoder.options.groups
            or batch_encoder.options.time
        ):
            return self.batch_summary
        shift = hash_to_buckets(
            other.batch_summary.encoding_statistics.row_counts.read_count,
            batch_encoder.bucket_count,
            batch_encoder.seed,
        ) * np.array([0, 1])
        return replace(
            self.batch_summary,
            buckets=replace(buckets, keys=(buckets.keys + shift) % batch_encoder.bucket_count, seed=None),
        )

    @restore_run_context
    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only what a saved file holds: pooled moments, and no sources."""
        state = {}
        with suppress(InputError):  # a partition that is too small to fit can still be merged
            state["_column_statistics"] = self._column_statistics  # pooling would change their last digits
        return (
            TableSummary,
            (self.batch_encoder, anonymize_summary(self.batch_encoder, self.batch_summary), self.first_row),
            state,
        )

    @restore_run_context
    def save(self, path: PathLike) -> None:
        """Write JSON that `collinea.load` reads, with small buckets pooled so that no row can be recovered."""
        save_record(build_summary_record(self.batch_encoder, self.batch_summary, self.first_row), path, self.sources)

    @resumable_cached_property
    def _column_statistics(self) -> dict[str, Any]:
        return {"column": self.columns, "mean": self._dataset.moment_batch.mean[0, :-1], "sd": self._dataset.sd}

    def as_columns(self) -> Mapping[str, Any]:
        return dict(self._column_statistics)

    def as_fields(self) -> Mapping[str, Any]:
        return {"rows": self.rows, "target": self.target, **self.as_columns(), "ledger": self.ledger}


def summarise_table(
    data: Any, requested: Options, buckets: int | None = None, first_row: int = 0, batch_rows: int | None = None
) -> TableSummary:
    """Summarise `data` with the `requested` options. `first_row` is its offset among all rows that will be merged."""
    # These options are sent to workers, so they exclude the run's own settings, such as the executor.
    options = Options(
        **requested.select_groups(ReadingOptions, ColumnOptions), target=requested.target, derived=requested.derived
    )
    options = options.replace_options(has_frequency_weights=requested.has_frequency_weights)
    if options.center:
        raise InputError(
            "center=True needs the rows in memory. Write the centre into the formula, as in I((x - 15)^2)."
        )
    if is_sparse_matrix(data):
        from collinea.design.sparse import stream_sparse_matrix

        data, options = stream_sparse_matrix(data, options)
    if array_options := list(collect_array_options(options)):
        if is_streamed(data):
            raise InputError(f"For a streamed source, {array_options[0]} must be the name of a column.")
        data, options = assemble_table(data, options)
    source = build_source(data, ReadOptions.from_options(options), batch_rows)
    stream = Stream(source, requested.executor, first_row)
    batch_encoder, batch_summary = stream.summarise_source(options, buckets, requested.seed)
    if batch_summary.encoding_statistics.extremes:
        batch_summary.encoding_statistics.extremes.require_no_sentinels(
            list_numeric_inputs(batch_encoder.roles, options)
        )
    batch_summary = replace(
        batch_summary, encoding_statistics=replace(batch_summary.encoding_statistics, extremes=None)
    )
    return TableSummary(
        batch_encoder,
        batch_summary,
        first_row,
        ((stream, batch_encoder),) if source.is_rereadable else None,
        sources=source.paths,
    )


def _rescan_streams(
    streams: tuple[tuple[Stream, BatchEncoder], ...],
    design_and_scale: DesignAndWeightScale,
    task: Callable[[Rows], Any],
    label: str | None,
) -> Iterator[Any]:
    return itertools.chain.from_iterable(
        stream.rescan_rows(batch_encoder, design_and_scale, task, label) for stream, batch_encoder in streams
    )


def _is_same_option(option: str, requested: Any, stored: Any) -> bool:
    if option in PER_ROW_OPTIONS and requested is not None:
        return isinstance(requested, str) and stored is not None and normalize_name(requested) == normalize_name(stored)
    return bool(requested == stored)


def _find_renamed_levels(first: TableSummary, second: TableSummary) -> str:
    """Describe the factors that have a level under two names, which a merge would split. Empty if there are none."""

    def get_levels(summary: TableSummary, name: str) -> tuple[LevelType, Collection[str]]:
        level_type = summary.batch_encoder.roles.level_types.get(name, LevelType())
        return level_type, summary.batch_summary.encoding_statistics.level_counts.get(name, {})

    names = [
        name
        for name in first.batch_summary.encoding_statistics.level_counts
        if not are_levels_named_alike(*get_levels(first, name), *get_levels(second, name))
    ]
    return f"how they name the levels of {format_list(names)} (summarise their rows together)" if names else ""


def _describe_differences(first: BatchEncoder, second: BatchEncoder) -> str:
    """Describe the differences that prevent merging summaries from the two encoders. Empty if there are none."""
    first_terms, second_terms = (
        {tuple((component.kind, component.label) for component in get_term_components(term)) for term in roles.terms}
        for roles in (first.roles, second.roles)
    )
    if terms := first_terms ^ second_terms:
        names = sorted({term[0][1] for term in terms})
        return f"the columns {format_list(names)}, or in whether those are factors (name factors in categorical=)"
    differing = [
        name
        for name in FIXED_OPTIONS
        if not _is_same_option(name, getattr(first.options, name), getattr(second.options, name))
    ]
    if not differing and first.options.has_frequency_weights != second.options.has_frequency_weights:
        differing.append("the kind of weights")
    if first.bucket_count != second.bucket_count:
        differing.append("buckets")
    if first.seed != second.seed:
        differing.append("seed")
    if first.options.reference != second.options.reference:
        differing.append("reference")
    codings = {
        (roles.target and (roles.target.label.casefold(), normalize_name(roles.non_event_level or "")))
        for roles in (first.roles, second.roles)
    }
    if not differing and first.roles.offset != second.roles.offset:
        differing.append("the offset")
    if not differing and len(codings) > 1:
        differing.append("the target's coding")
    return format_list(differing)
