"""Encoding of one table, or one batch of a stream, as numeric training rows."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from collinea.core.arrays import BoolArray, FloatArray
from collinea.core.rows import Rows, is_wide
from collinea.design.absorbed_factors import LabelKeys
from collinea.design.arrays import are_values_bounded, require_bounded
from collinea.design.centring import centre_design
from collinea.design.design import MISSING_LEVEL, Design, LevelType, build_design, find_unlagged_inputs
from collinea.design.encoder import UNSEEN_INDEX, Encoder, compute_level_indices
from collinea.design.encoding_statistics import EncodingStatistics
from collinea.design.imputer import Imputer, reindex_columns
from collinea.design.level_types import (
    apply_level_types,
    count_text_labels,
    describe_relabelled_codes,
)
from collinea.design.levels import (
    merge_spelling_counts,
    move_reference_first,
    order_levels,
    rank_levels,
    resolve_reference_factors,
)
from collinea.design.response import Response, TargetValues, build_response
from collinea.design.roles import Roles
from collinea.design.units import merge_decimal_marks
from collinea.errors import InputError
from collinea.formulas.terms import TermComponent, get_term_components
from collinea.io.columns import read_numbers
from collinea.io.labels import count_coded_labels, read_labels
from collinea.io.table import Table
from collinea.io.times import read_times
from collinea.ledger import LedgerEntry, RowCounts
from collinea.limits import require_supported_shape
from collinea.options import Options


def list_numeric_inputs(roles: Roles, options: Options) -> list[str]:
    weights = [] if options.weights is None else [options.weights]
    return list(dict.fromkeys([*roles.list_predictor_columns(factors=False), *roles.numeric_response_inputs, *weights]))


class EncodedTable(NamedTuple):
    rows: Rows
    """Values that are still to be imputed are NaN."""
    design: Design
    encoding_statistics: EncodingStatistics
    encoder: Encoder


def encode_table(
    table: Table, roles: Roles, options: Options, design: Design | None = None, batch: bool = False,
    imputer: Imputer | None = None,
) -> EncodedTable:  # fmt: skip
    """Encode `table` as training rows, dropping those that cannot be used.

    If `design` is None, it is derived from `table`. With `batch`, the table is part of a stream, and a derived design
    has a column for every label, since the levels are known only once all batches have been counted.
    """
    table = apply_level_types(table, roles.level_types)
    factors, target = roles.list_predictor_columns(factors=True), roles.target
    encoder = Encoder(table, list_numeric_inputs(roles, options), factors, options.missing)
    extremes = encoder.compute_extremes() if options.na_values is None and design is None else None
    units = encoder.detect_units(encoder.numbers if batch else ())
    if extremes and not batch:  # checked first, since a function such as log can fail on a sentinel
        extremes.require_no_sentinels(list(encoder.numbers))
    missing_lag_masks = encoder.evaluate_lags(roles.components, options.time, options.groups)
    y = read_target(table, encoder, roles)
    weight = np.ones(len(table)) if options.weights is None else read_weights(table, options.weights)
    label_keys = LabelKeys.from_table(table, roles.absorbed, options.groups)
    time = None if options.time is None else read_times(table, options.time, roles.date_format).values

    missing_masks = encoder.find_missing_masks()
    if missing_masks:  # a column that enters only through its lags is not needed in the row itself
        predictors = find_unlagged_inputs(map(get_term_components, roles.terms))
        missing_masks = {name: mask for name, mask in missing_masks.items() if name in predictors}
    required_masks = {target.label if target else "": np.isnan(y), options.weights: np.isnan(weight)}
    offset = read_offset(encoder, roles.offset)
    required_masks |= missing_lag_masks | (
        {roles.offset.label: np.isnan(offset)} if roles.offset and offset is not None else {}
    )
    required_masks |= {
        name: mask
        for name, (_, mask) in label_keys.keys.items()
        if options.missing != "level" or name == options.groups
    }
    if time is not None:
        required_masks[options.time] = np.isnan(time)
    should_impute = options.missing in ("impute", "level")
    is_kept, row_counts = _select_usable_rows(
        table, required_masks if should_impute else missing_masks | required_masks, weight, encoder.is_lag_unavailable
    )
    row_counts = replace(
        row_counts,
        missing_tokens=encoder.missing_spellings,
        missing_code_counts=_count_missing_codes(table, encoder, roles, options),
    )
    if row_counts.kept_count < row_counts.read_count:
        encoder.filter_rows(is_kept)
        y, weight, offset = y[is_kept], weight[is_kept], offset if offset is None else offset[is_kept]
    level_counts = encoder.count_levels(weight)
    if should_impute:
        row_counts = replace(
            row_counts,
            imputed_counts=_count_imputed_values(encoder, missing_masks, is_kept, options.missing == "level"),
        )

    entries, decimal_marks = (*table.ledger, *encoder.ledger), merge_decimal_marks(encoder.decimal_marks, {})
    entries += tuple(
        LedgerEntry("recoded", text) for text in describe_relabelled_codes(table, roles.level_types, factors)
    )
    if encoder.time_step:
        entries += (LedgerEntry("read", encoder.time_step.format_description(options.time), (options.time,)),)
    encoding_statistics = EncodingStatistics(
        entries,
        row_counts,
        level_counts,
        units,
        decimal_marks,
        extremes if batch else None,
        target_values=TargetValues.from_array(y),
    )
    if batch and options.groups is not None:
        encoding_statistics = replace(encoding_statistics, group_label_counts=count_text_labels(table, options.groups))
    design = design or finalize_design(roles, options, encoding_statistics, batch, imputer)
    if options.time:
        design = replace(design, time_and_group_columns=(options.time, options.groups), time_step=encoder.time_step)
    if options.center and len(y):
        design, centring_entries = centre_design(
            design,
            roles.terms,
            roles.has_intercept(options),
            row_counts.imputed_counts,
            partial(_compute_weighted_mean, encoder, weight),
        )
        encoding_statistics = replace(encoding_statistics, entries=(*encoding_statistics.entries, *centring_entries))
    require_supported_shape(len(y), len(design.columns))
    x = encoder.build_matrix(design)
    if not are_values_bounded(x):
        require_bounded(x, design.columns, encoder.row_numbers)
    require_bounded(y[:, None], [target.label if target else "y"], encoder.row_numbers)
    groups_and_times = (
        options.groups and label_keys.keys[options.groups][0][is_kept],
        None if time is None else time[is_kept],
    )
    rows = Rows(x, y, weight, is_wide(*x.shape), encoder.row_numbers, np.flatnonzero(is_kept), *groups_and_times)
    rows = apply_response(rows, design.response, offset, roles.target_metadata.name)
    if roles.absorbed and len(rows):
        absorbed, levels = label_keys.encode_levels(roles.absorbed, rows.input_indices)
        rows, design = replace(rows, levels=levels), replace(design, absorbed=absorbed)
    return EncodedTable(rows, design, encoding_statistics, encoder)


def _count_missing_codes(table: Table, encoder: Encoder, roles: Roles, options: Options) -> dict[str, dict[str, int]]:
    """Return, for each entry of `na_values`, the number of cells that it matched in each column that is used."""
    if not (options.na_values and options.na_values.all_codes):
        return {}
    label_columns = [*roles.level_types, *filter(None, [options.time])]
    counts_by_column = {name: count_coded_labels(table, name) for name in label_columns} | encoder.missing_code_counts
    counts_by_code: dict[str, dict[str, int]] = {code: {} for code in options.na_values.all_codes}
    for name, code_counts in counts_by_column.items():
        for code, cell_count in code_counts.items():
            counts_by_code[code][name] = cell_count
    return counts_by_code


def _count_imputed_values(
    encoder: Encoder, missing_masks: dict[str, BoolArray], is_kept: BoolArray, is_missing_a_level: bool
) -> dict[str, int]:
    """Return the number of missing values in the kept rows, for each column that has any."""
    kept_masks = {name: mask[is_kept] for name, mask in missing_masks.items()}
    if is_missing_a_level:
        kept_masks |= {
            name: (labels == MISSING_LEVEL).to_numpy()
            for name, labels in encoder.labels.items()
            if name not in missing_masks
        }
    return {name: missing_count for name, mask in kept_masks.items() if (missing_count := int(mask.sum()))}


def _compute_weighted_mean(encoder: Encoder, weight: FloatArray, name: str) -> float:
    is_finite = np.isfinite(encoder.get_numeric_column(name))
    return float(np.average(encoder.get_numeric_column(name)[is_finite], weights=weight[is_finite]))


def finalize_design(
    roles: Roles,
    options: Options,
    encoding_statistics: EncodingStatistics,
    every_label: bool = False,
    imputer: Imputer | None = None,
) -> Design:
    """Build the design from `roles` and the statistics of the encoded rows.

    With `every_label`, the design is provisional: it has a column for every label, and no response or imputer.
    """
    terms = list(roles.terms)
    if options.missing == "level":
        terms += [
            (TermComponent("missing", name),)
            for name in roles.list_predictor_columns(factors=False)
            if name in encoding_statistics.row_counts.imputed_counts
        ]
    imputer_levels = imputer.levels if imputer else {}
    levels = {
        name: tuple(dict.fromkeys([*rank_levels(label_counts), *imputer_levels.get(name, ())]))
        if every_label
        else rank_levels(merge_spelling_counts(label_counts))
        for name, label_counts in encoding_statistics.level_counts.items()
    }
    if not every_label:
        references = resolve_reference_factors(levels, options.reference)
        for name in levels:
            ordered_levels = (
                order_levels(levels[name], roles.level_orders[name]) if name in roles.level_orders else levels[name]
            )
            level_names = roles.level_types.get(name, LevelType()).names
            levels[name] = move_reference_first(name, ordered_levels, references.get(name), level_names)
    design = build_design(terms, levels, roles.has_intercept(options), every_label, roles.absorbed)
    units = {name: unit for name, unit in encoding_statistics.units.items() if unit}
    design = replace(
        design,
        missing_policy=options.missing,
        units=units,
        na_values=options.na_values,
        has_decimal_comma="," in encoding_statistics.decimal_marks,
    )
    if every_label:
        return design
    label_inputs = {*levels, *(name for factor in roles.absorbed for name in factor)}
    if options.groups is not None and any(component.has_lags for component in roles.components):
        label_inputs.add(options.groups)
    level_types = {name: level_type for name, level_type in roles.level_types.items() if name in label_inputs}
    response = build_response(roles.target_metadata, encoding_statistics.target_values, options, roles.offset)
    design = replace(design, response=response, level_types=level_types)
    return attach_imputer(design, encoding_statistics, imputer) if imputer else design


def attach_imputer(design: Design, encoding_statistics: EncodingStatistics, imputer: Imputer) -> Design:
    """Return `design` with `imputer` and the means of the imputed columns, or unchanged if none is imputed."""
    means = reindex_columns(imputer.conditional.mean, imputer.columns, design.columns).tolist()
    imputation_means = {
        name: mean
        for name, mean in zip(design.columns, means)
        if not find_unlagged_inputs([design.get_components(name)]).isdisjoint(
            encoding_statistics.row_counts.imputed_counts
        )
    }
    return (
        replace(
            design,
            imputation_means=imputation_means,
            imputer=imputer,
            imputed_inputs=tuple(encoding_statistics.row_counts.imputed_counts),
        )
        if imputation_means
        else design
    )


def read_target(table: Table, encoder: Encoder, roles: Roles) -> FloatArray:
    """Return the target values, with NaN where missing. Two labels are coded 0 and 1; no target gives zeros."""
    target = roles.target
    if target is None:
        return np.zeros(len(table))
    if target.kind == "expression":
        return encoder.evaluate_expression(target.source, {})
    if target.kind == "number":
        return encoder.get_numeric_column(target.source)
    codes = compute_level_indices(read_labels(table, target.source), [roles.non_event_level or "", target.level or ""])
    for row in np.flatnonzero(codes == UNSEEN_INDEX)[:1]:
        raise InputError(
            f"The target {target.source!r} has a third label: {table.describe_cell(target.source, int(row))}."
        )
    return np.where(codes < 0, np.nan, codes)


def read_offset(encoder: Encoder, offset: TermComponent | None, strict: bool = True) -> FloatArray | None:
    """Return the values of `offset`, or None without one. An undefined value raises if `strict`, and is else NaN."""
    if offset is None:
        return None
    values = (
        encoder.get_numeric_column(offset.source)
        if offset.kind == "number"
        else encoder.evaluate_expression(offset.source, {}, strict)
    )
    require_bounded(values[:, None], [offset.label], encoder.row_numbers)
    return values


def apply_response(rows: Rows, response: Response, offset: FloatArray | None, target_name: str) -> Rows:
    """Return `rows` with `offset` subtracted from `y`, and with the outcome that the family's likelihood uses."""
    y = rows.y if offset is None else rows.y - offset
    return replace(
        rows,
        y=y,
        outcome=response.encode_outcome(rows.y, target_name),
        offset=None if offset is None else offset.copy(),
    )


def read_weights(table: Table, name: str) -> FloatArray:
    weight = read_numbers(table, name).values.to_numpy()
    for row in np.flatnonzero((weight < 0) | np.isinf(weight))[:1]:
        raise InputError(
            f"weights must be finite and not negative, but there is {table.describe_cell(name, int(row))}."
        )
    return weight


def _select_usable_rows(
    table: Table, missing_masks: dict[str, BoolArray], weight: FloatArray, is_lag_unavailable: BoolArray
) -> tuple[BoolArray, RowCounts]:
    """Return a mask of the complete rows with nonzero weight and available lags, and counts of the other rows."""
    has_zero_weight, is_incomplete = weight == 0, np.zeros(len(table), dtype=bool)
    is_excluded, missing_counts = has_zero_weight | is_lag_unavailable, {}
    for name, mask in missing_masks.items():
        if (is_dropped := mask & ~is_excluded).any():
            is_incomplete |= is_dropped
            missing_counts[name] = int(is_dropped.sum())
    incomplete_rows, zero_weight_rows, missing_lag_rows = (
        tuple(table.row_numbers[row_mask].tolist())
        for row_mask in (is_incomplete, has_zero_weight, is_lag_unavailable & ~has_zero_weight)
    )
    row_counts = RowCounts(
        len(table),
        len(incomplete_rows),
        incomplete_rows,
        missing_counts,
        len(zero_weight_rows),
        zero_weight_rows,
        missing_lag_rows=missing_lag_rows,
    )
    return ~(is_incomplete | is_excluded), row_counts
