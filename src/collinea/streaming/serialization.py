"""Serialization of table summaries in the format of docs/formats.md."""

from dataclasses import dataclass, field, replace

import numpy as np

from collinea.core.arrays import FloatArray, invert_nonzero
from collinea.core.sufficient_statistics import SufficientStatistics
from collinea.design.design import build_design
from collinea.design.encode import list_numeric_inputs
from collinea.design.encoding_statistics import EncodingStatistics
from collinea.design.imputer import ImputationVariance, Imputer
from collinea.design.response import TargetValues
from collinea.design.roles import Roles
from collinea.errors import InputError
from collinea.ledger import LedgerEntry, RowCounts
from collinea.options import PER_ROW_OPTIONS, MissingCodes, Options, validate_option
from collinea.problem.buckets import Buckets
from collinea.solvers.conditional_imputation import ConditionalMeanModel
from collinea.storage import FormatHeader, decode_record, has_shape, require_consistency
from collinea.streaming.batch_summary import WIDE_BATCH_COLUMN_THRESHOLD, BatchEncoder, BatchSummary

FORMAT, VERSION = "collinea-summary", 3
FIXED_OPTIONS = (*PER_ROW_OPTIONS, "missing")
"""The options that are fixed in a summary. Two summaries must agree on them to be merged."""
MIN_BUCKET_ROWS = 10
"""Minimum rows in a saved or pickled bucket: statistical offices' usual threshold for publishing a table cell."""


@dataclass(frozen=True)
class SummaryRecord(FormatHeader):
    """The JSON schema of a saved summary. `saved_keys.py` lists the keys that differ from these field names."""

    roles: Roles
    options: dict[str, str | None]
    scale: bool
    seed: int
    bucket_count: int
    max_bucket_count: int
    first_row: int
    level_counts: dict[str, dict[str, float]]
    row_counts: RowCounts
    ledger: tuple[LedgerEntry, ...]
    time_step: float | None
    keys: FloatArray
    weight_sums: FloatArray
    origin: FloatArray
    offset: FloatArray
    factor: FloatArray
    bucket_row_counts: tuple[int, ...] = ()
    pooled_ranges: tuple[tuple[int, float, float], ...] = ()
    units: dict[str, str] = field(default_factory=dict)
    decimal_marks: dict[str, str] = field(default_factory=dict)
    na_values: MissingCodes | None = None
    intercept: bool = True
    has_frequency_weights: bool = False
    columns: tuple[str, ...] = ()
    imputer: Imputer | None = None
    imputation_variance: ImputationVariance | None = None
    target_values: TargetValues = field(default_factory=TargetValues)
    family: str | None = None
    event: str | None = None
    reference: dict[str, str] | None = None


def anonymize_summary(batch_encoder: BatchEncoder, batch_summary: BatchSummary) -> BatchSummary:
    """Return a summary with the same total moments, whose buckets and encoding statistics reveal no row or cell."""
    encoding_statistics = replace(
        batch_summary.encoding_statistics,
        target_values=batch_summary.encoding_statistics.target_values.drop_continuous_values(),
    )
    if batch_summary.buckets is None:
        return replace(batch_summary, encoding_statistics=encoding_statistics)
    buckets = batch_summary.buckets.pool_small_buckets(MIN_BUCKET_ROWS)
    # Randomly assigned rows may go to any bucket later, but a group or a time must go to its pooled bucket.
    pools = tuple(pool for pool in buckets.pooled_ranges if pool[0] == 0 or batch_encoder.options.groups is not None)
    return replace(
        batch_summary,
        encoding_statistics=encoding_statistics,
        buckets=replace(buckets, statistics=buckets.statistics.remove_row_information(), pooled_ranges=pools),
    )


def build_summary_record(batch_encoder: BatchEncoder, batch_summary: BatchSummary, first_row: int) -> SummaryRecord:
    options, batch_summary = batch_encoder.options, anonymize_summary(batch_encoder, batch_summary)
    if batch_summary.buckets is None or batch_summary.encoding_statistics.row_counts.kept_count < MIN_BUCKET_ROWS:
        raise InputError(
            f"This summary has {batch_summary.encoding_statistics.row_counts.kept_count} rows, "
            "which could be read from its file. "
            f"Merge it with others to make {MIN_BUCKET_ROWS} or more, or pickle it."
        )
    buckets, statistics = batch_summary.buckets, batch_summary.buckets.statistics
    return SummaryRecord(
        FORMAT,
        VERSION,
        roles=batch_encoder.roles,
        options={name: getattr(options, name) for name in FIXED_OPTIONS},
        scale=options.scale,
        intercept=options.intercept,
        has_frequency_weights=options.has_frequency_weights,
        na_values=options.na_values,
        seed=batch_encoder.seed,
        bucket_count=batch_encoder.bucket_count,
        max_bucket_count=buckets.max_count,
        first_row=first_row,
        columns=batch_summary.columns,
        imputer=batch_encoder.imputer if batch_summary.encoding_statistics.row_counts.imputed_counts else None,
        imputation_variance=batch_summary.encoding_statistics.imputation_variance,
        target_values=batch_summary.encoding_statistics.target_values,
        family=options.family,
        reference=options.reference,
        event=None if options.event is None else str(options.event),
        level_counts=batch_summary.encoding_statistics.level_counts,
        units=batch_summary.encoding_statistics.units,
        decimal_marks=batch_summary.encoding_statistics.decimal_marks,
        row_counts=batch_summary.encoding_statistics.row_counts,
        ledger=batch_summary.encoding_statistics.entries,
        time_step=buckets.time_step,
        bucket_row_counts=tuple(buckets.row_counts.tolist()),
        pooled_ranges=buckets.pooled_ranges,
        keys=buckets.keys,
        weight_sums=statistics.weight_sum,
        origin=statistics.origin,
        offset=statistics.offset,
        factor=statistics.factor,
    )


def decode_summary(content: bytes) -> tuple[BatchEncoder, BatchSummary, int]:
    """Decode and validate a saved summary. Return its encoder, its summary and the offset of its first row."""
    record = decode_record(content, SummaryRecord)
    record = _migrate_version_1(record, content) if record.version == 1 else record
    weight = record.weight_sums
    bucket_count, width = weight.size, len(record.columns) + 1
    keys, factor = record.keys, record.factor
    require_consistency(
        has_shape(weight, bucket_count)
        and has_shape(keys, bucket_count, 2)
        and has_shape(factor, bucket_count, None, width)
        and record.origin.shape == record.offset.shape == (bucket_count, width)
        and bucket_count == len(record.bucket_row_counts)
        and factor.size
        and (weight > 0).all()
        and all(0 < row_count < 2**62 for row_count in record.bucket_row_counts)
        and record.options.keys() == set(FIXED_OPTIONS)
        and min(record.seed, record.first_row, record.max_bucket_count - 1) >= 0
        and ((keys[:, 1] >= 0) & (keys[:, 1] < max(record.bucket_count, record.max_bucket_count))).all()
        and all(axis == 0 or (axis == 1 and first >= 0) for axis, first, _ in record.pooled_ranges)
        and (record.options["time"] is not None) == ((record.time_step or 0) > 0)
        and record.level_counts.keys() == set(record.roles.list_predictor_columns(factors=True))
        and (record.imputer is None or record.imputer.is_valid)
        and (
            record.imputation_variance is None
            or has_shape(record.imputation_variance.root, None, len(record.imputation_variance.columns) + 1)
        )
    )
    statistics = SufficientStatistics.from_factor(
        weight,
        record.origin,
        record.offset,
        factor,
        width > max(record.row_counts.kept_count, WIDE_BATCH_COLUMN_THRESHOLD),
    )
    buckets = Buckets(
        statistics,
        keys,
        record.time_step,
        record.max_bucket_count,
        np.array(record.bucket_row_counts),
        record.pooled_ranges,
    )
    encoding_statistics = EncodingStatistics(
        record.ledger,
        record.row_counts,
        record.level_counts,
        record.units,
        record.decimal_marks,
        imputation_variance=record.imputation_variance,
        target_values=record.target_values,
    )
    batch_summary = BatchSummary(encoding_statistics, record.columns, buckets)
    fixed_options = {name: validate_option(name, value) for name, value in record.options.items()}
    options = Options(**fixed_options, scale=record.scale, intercept=record.intercept, na_values=record.na_values)
    options = options.replace_options(
        has_frequency_weights=record.has_frequency_weights,
        family=validate_option("family", record.family),
        event=record.event,
    )
    options = options.replace_options(reference=record.reference)
    return (
        BatchEncoder(record.roles, options, record.bucket_count, record.seed, record.imputer),
        batch_summary,
        record.first_row,
    )


@dataclass(frozen=True)
class _Version1Roles:
    units: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class _Version1Slots:
    values: tuple[str, ...]
    indicators: tuple[str, ...]


@dataclass(frozen=True)
class _Version1Summary:
    roles: _Version1Roles
    slots: _Version1Slots


def _migrate_version_1(record: SummaryRecord, content: bytes) -> SummaryRecord:
    """Upgrade a record of format version 1.

    That version stored the units and `intercept` among the roles, had no row counts per bucket, and supported only
    frequency weights.
    """
    weight, roles = record.weight_sums, record.roles
    row_counts = np.maximum(1, np.rint(weight * min(record.row_counts.kept_count, 2**53) / max(weight.sum(), 1e-300)))
    empty_units = dict.fromkeys(list_numeric_inputs(roles, Options()), "")
    if "~" not in (record.options.get("target") or ""):
        record = replace(record, roles=replace(roles, is_intercept_allowed=True), intercept=roles.is_intercept_allowed)
    record = replace(
        record,
        has_frequency_weights=record.options.get("weights") is not None,
        options=record.options | {"offset": None},
    )
    version_1_record = decode_record(content, _Version1Summary)
    record = replace(
        record,
        bucket_row_counts=tuple(map(int, row_counts.ravel())),
        units=empty_units | version_1_record.roles.units,
        columns=version_1_record.slots.values,
    )
    return (
        _migrate_mean_imputation(record, version_1_record.slots.indicators)
        if version_1_record.slots.indicators
        else record
    )


def _migrate_mean_imputation(record: SummaryRecord, indicators: tuple[str, ...]) -> SummaryRecord:
    """Convert the moments of a version 1 summary with missing values to those of mean-imputed columns.

    That version stored zero for each missing value and an indicator for each affected term, and its fits imputed means.
    """
    columns, column_count = record.columns, len(record.columns)
    moment_arrays = (record.origin, record.offset, record.factor)
    require_consistency(all(array.shape[-1:] == (column_count + len(indicators) + 1,) for array in moment_arrays))
    require_consistency(
        has_shape(record.weight_sums, len(record.origin)) and record.origin.shape == record.offset.shape
    )
    levels = {name: tuple(counts) for name, counts in record.level_counts.items()}
    require_consistency(levels.keys() == set(record.roles.list_predictor_columns(factors=True)))
    design = build_design(record.roles.terms, levels, True, every_level=True)
    mean = record.weight_sums @ (record.origin + record.offset) / max(record.weight_sums.sum(), 1e-300)
    indicator_matrix = 1.0 * (np.array(indicators)[:, None] == [design.get_term_label(name) for name in columns])
    indicator_matrix *= invert_nonzero(
        indicator_matrix.sum(axis=0)
    )  # an indicator may repeat for each level of a factor
    imputed_means = mean[:column_count] * invert_nonzero(1 - mean[column_count:-1] @ indicator_matrix)
    origin, offset, factor = (
        np.concatenate(
            [
                array[..., :column_count] + array[..., column_count:-1] @ indicator_matrix * imputed_means,
                array[..., -1:],
            ],
            -1,
        )
        for array in moment_arrays
    )
    text = "This summary is from version 1, which filled in means and so biased the slopes. Summarise the rows again."
    imputer = Imputer(columns, ConditionalMeanModel(imputed_means, 0 * imputed_means))
    ledger = (*record.ledger, LedgerEntry("imputed", text))
    return replace(record, origin=origin, offset=offset, factor=factor, imputer=imputer, ledger=ledger)
