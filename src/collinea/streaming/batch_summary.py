"""Summaries of batches of rows. They can be added even if the batches have different levels and missing values."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from collinea.core.arrays import FloatArray
from collinea.core.rows import Rows, is_wide
from collinea.design.design import Design
from collinea.design.encode import EncodedTable, encode_table, finalize_design
from collinea.design.encoding_statistics import EncodingStatistics
from collinea.design.imputation import apply_imputer, fit_table_imputer
from collinea.design.imputer import ImputationVariance, Imputer, reindex_columns
from collinea.design.roles import Roles
from collinea.errors import InputError
from collinea.families import GAUSSIAN
from collinea.formulas.terms import TermComponent, format_term_label
from collinea.io.table import Table
from collinea.limits import require_memory
from collinea.options import MissingCodes, Options
from collinea.problem.buckets import Buckets
from collinea.problem.dataset import Dataset
from collinea.problem.prepare import build_dataset, build_ledger
from collinea.problem.stores import StreamedStore
from collinea.spellings import find_spelling_variants, match_levels

WIDE_BATCH_COLUMN_THRESHOLD = 500
"""One batch cannot show whether the whole source is wide, so it counts as wide only above this many columns."""


_MAX_UNSAMPLED_LEVEL_FRACTION = 0.002
"""Fraction of the rows. A sample may miss levels this rare, and imputation loses little by ignoring them."""


def _make_imputer_sample_error(message_start: str) -> InputError:
    """Return the error for an inadequate imputation sample. `message_start` begins its first sentence."""
    return InputError(
        f"{message_start} the rows from which filling in is learned. Give all rows together, as a table or as a list,"
        " a folder or a function that can be read again."
    )


DesignAndWeightScale = tuple[Design, float]
"""The design of the whole source, and the factor by which its weights are multiplied."""


@dataclass(frozen=True)
class BatchEncoder:
    """The state that a worker needs in order to encode a batch."""

    roles: Roles
    options: Options
    bucket_count: int
    seed: int
    imputer: Imputer | None = None

    def encode_rows(self, table: Table, first_row: int, design_and_scale: DesignAndWeightScale) -> Rows:
        """Encode `table` for a later pass, with the design and weight scale that the first pass determined."""
        design, weight_scale = design_and_scale
        rows = self._finalize_rows(encode_table(table, self.roles, self.options, design), first_row)
        return replace(rows, weight=rows.weight * weight_scale)

    def summarise_batch(self, table: Table, first_row: int) -> BatchSummary:
        """Encode and summarise `table` in the first pass. `first_row` is its offset in the whole source."""
        encoded = encode_table(table, self.roles, self.options, batch=True, imputer=self.imputer)
        rows = self._finalize_rows(encoded, first_row)
        if not rows.is_wide:
            description = f"Streaming {rows.width - 1:,} columns"
            require_memory(8 * 8.0 * self.bucket_count * rows.width**2, description, "Give fewer buckets=.")
        buckets = Buckets.from_rows(rows, self.bucket_count, self.seed).materialize_factors() if len(rows) else None
        return BatchSummary(encoded.encoding_statistics, encoded.design.columns, buckets)

    def _finalize_rows(self, encoded: EncodedTable, first_row: int) -> Rows:
        """Impute the rows of `encoded`, and make their input indices relative to the whole source."""
        rows = apply_imputer(self.imputer, encoded, self.roles)
        return replace(
            rows,
            is_wide=rows.is_wide and rows.width > WIDE_BATCH_COLUMN_THRESHOLD,
            input_indices=rows.input_indices + first_row,
        )

    def fit_imputer(self, sample: Table, is_whole: bool) -> tuple[BatchEncoder, ImputationVariance | None]:
        """Return a copy with an imputer fitted to `sample`, and the imputation variance.

        `is_whole` says whether `sample` holds every row of the source.
        """
        # Missing-value codes and the family are inferred from all rows, so their detection is disabled here.
        options = self.options.replace_options(
            na_values=self.options.na_values or MissingCodes(), family=GAUSSIAN, event=None
        )
        options = options.replace_options(reference=None)
        encoded = encode_table(sample, self.roles, options)
        if not len(encoded.rows):
            if is_whole:
                return self, None
            raise _make_imputer_sample_error("No row is usable among")
        for j in np.flatnonzero(np.isnan(encoded.rows.x).all(axis=0))[:1]:
            raise _make_imputer_sample_error(f"{encoded.design.columns[j]} has no value in")
        imputer, imputation_variance = fit_table_imputer(encoded, self.roles, self.options.has_frequency_weights)
        return replace(self, imputer=imputer), imputation_variance

    def require_sampled_levels(self, encoding_statistics: EncodingStatistics) -> None:
        """Raise if a factor with missing values has too many rows in levels that the imputer's sample lacked."""
        for name, levels in self.imputer.levels.items() if self.imputer and self.options.missing == "impute" else ():
            known_labels = match_levels(counts := encoding_statistics.level_counts[name], levels)
            unknown_labels = [
                label
                for label in counts
                if label not in known_labels and name in encoding_statistics.row_counts.imputed_counts
            ]
            if sum(map(counts.__getitem__, unknown_labels)) > _MAX_UNSAMPLED_LEVEL_FRACTION * sum(counts.values()):
                raise _make_imputer_sample_error(
                    f"{name} has gaps, and its level {max(unknown_labels, key=counts.__getitem__)!r} is not in"
                )


@dataclass(frozen=True)
class BatchSummary:
    """The encoding statistics and bucketed moments of one or more batches. `buckets` is None without usable rows."""

    encoding_statistics: EncodingStatistics
    columns: tuple[str, ...] = ()
    buckets: Buckets | None = None

    @property
    def weight_sum(self) -> float:
        return float(self.buckets.statistics.weight_sum.sum()) if self.buckets else 0.0

    def _reindex_buckets(
        self, columns: tuple[str, ...], column_aliases: Mapping[str, str] | None = None
    ) -> Buckets | None:
        """Return the buckets with the given `columns`, using zeros for those that this summary lacks.

        `column_aliases` maps a column of this summary to the column to which its values are added.
        """
        if self.buckets is None or columns == self.columns:
            return self.buckets

        def reindex_values(rows: FloatArray) -> FloatArray:
            reindexed = reindex_columns(rows, self.columns, columns)
            for name, canonical_name in (column_aliases or {}).items():
                if name in self.columns and canonical_name in columns:
                    reindexed[..., columns.index(canonical_name)] += rows[..., self.columns.index(name)]
            return reindexed

        return replace(self.buckets, statistics=self.buckets.statistics.transform_columns(reindex_values))

    def __add__(self, other: BatchSummary) -> BatchSummary:
        encoding_statistics = self.encoding_statistics + other.encoding_statistics
        columns = tuple(dict.fromkeys(self.columns + other.columns))
        left_buckets, right_buckets = self._reindex_buckets(columns), other._reindex_buckets(columns)
        return BatchSummary(
            encoding_statistics,
            columns,
            left_buckets + right_buckets if left_buckets and right_buckets else left_buckets or right_buckets,
        )

    def build_dataset(self, batch_encoder: BatchEncoder, rescan: Callable[..., Any] | None) -> Dataset:
        """Build the dataset of all summarised rows.

        `rescan` takes a `DesignAndWeightScale`, a task and a progress label, and runs another pass. It is None if the
        source cannot be read again.
        """
        roles = batch_encoder.roles
        options = batch_encoder.options
        row_count = self.encoding_statistics.row_counts.kept_count
        design = finalize_design(roles, options, self.encoding_statistics, imputer=batch_encoder.imputer)
        ledger = build_ledger(roles, options, design, self.encoding_statistics, self.weight_sum)
        buckets = self._reindex_buckets(design.columns, self._map_variant_columns(roles, options))
        assert buckets is not None
        statistics, weight_scale = replace(buckets.statistics, is_wide=is_wide(row_count, len(design.columns))), 1.0
        if options.weights is not None and not options.has_frequency_weights:  # normalise to a mean weight of 1
            weight_scale = row_count / self.weight_sum
            statistics = replace(statistics, weight_sum=statistics.weight_sum * weight_scale).replace_factor(
                statistics.factor * math.sqrt(weight_scale)
            )
        store = StreamedStore(
            replace(buckets, statistics=statistics).materialize_factors(),
            row_count,
            rescan and partial(rescan, (design, weight_scale)),
        )
        return build_dataset(roles, options, design, store, ledger, self.encoding_statistics, self.weight_sum)

    def _map_variant_columns(self, roles: Roles, options: Options) -> dict[str, str]:
        """Map each column of a rarer spelling of a level to the column of its most frequent spelling."""
        variants_by_factor = {
            name: find_spelling_variants(counts) for name, counts in self.encoding_statistics.level_counts.items()
        }
        if not any(variants_by_factor.values()):
            return {}

        def normalize_level(component: TermComponent) -> TermComponent:
            return (
                replace(component, level=variants_by_factor[component.source].get(component.level, component.level))
                if component.level
                else component
            )

        column_components = finalize_design(
            roles, options, self.encoding_statistics, every_label=True
        ).column_components
        return {
            name: canonical_name
            for name, term in column_components.items()
            if (canonical_name := format_term_label(tuple(map(normalize_level, term)))) != name
        }
