"""Conversion of the user's input to an in-memory `Dataset`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from collinea.core.arrays import FloatArray
from collinea.core.layout import Layout
from collinea.core.rows import Rows, is_wide
from collinea.design.arrays import NamedArray, is_plain_array, is_sparse_matrix, make_column_names
from collinea.design.design import Design, LevelType
from collinea.design.encoding_statistics import EncodingStatistics
from collinea.design.levels import describe_spellings, resolve_reference_factors
from collinea.design.response import Response, TargetMetadata, TargetValues, build_response, describe_response
from collinea.design.sentinel_values import compute_column_ranges, require_no_sentinels
from collinea.errors import InputError
from collinea.ledger import LedgerEntry
from collinea.limits import MAX_ABS_VALUE, MIN_ROWS, require_supported_shape
from collinea.options import Options
from collinea.problem.dataset import Dataset
from collinea.problem.stores import InMemoryStore, Store
from collinea.text import format_count

if TYPE_CHECKING:
    from collinea.design.roles import Roles
    from collinea.io.table import Table

_MAX_COPIED_BYTES = 1 << 24
"""Copying a larger array would take a noticeable fraction of the time of a fit."""


def prepare_dataset(data: Any, options: Options) -> Dataset:
    """Encode a table, an array or a sparse matrix as a dataset, and absorb any fixed effects."""
    if is_sparse_matrix(data):
        from collinea.design.sparse import should_stay_sparse

        if should_stay_sparse(data, options):
            return _prepare_from_sparse(data, options)
        data = data.toarray()
    if (dataset := _prepare_from_clean_arrays(data, options)) is None:
        from collinea.design.table_assembly import assemble_table

        dataset = _prepare_from_table(*assemble_table(data, options))
    if not dataset.design.absorbed:
        return dataset
    from collinea.problem.implied_groups import group_by_absorbed_factor

    return (
        dataset if dataset.is_grouped else group_by_absorbed_factor(dataset, options.errors == "cluster")
    ).absorb_effects()


def _prepare_from_clean_arrays(data: Any, options: Options) -> Dataset | None:
    """Take the fast path for finite arrays, which need no encoding and, if large, no copy. Otherwise return None."""
    data, names = (data.values, data.names) if isinstance(data, NamedArray) else (data, None)
    labels = (options.groups, *(options.absorb or ()))
    unsupported_options = (
        options.time,
        options.offset,
        options.reference,
        *options.exclude,
        *options.categorical,
        *options.derived,
    )
    unsupported_options += tuple(
        label_values
        for label_values in labels
        if not (is_plain_array(label_values, 1) and np.shape(label_values) == np.shape(data)[:1])
    )
    if not is_plain_array(data, 2) or not data.size or any(option is not None for option in unsupported_options):
        return None
    if options.na_values and (options.na_values.global_codes or options.na_values.codes_by_column):
        return None
    vectors: list[FloatArray] = []
    for values, default in ((options.target, 0.0), (options.weights, 1.0)):
        if values is not None and not (is_plain_array(values, 1) and len(values) == len(data)):
            return None
        vectors.append(np.full(len(data), default) if values is None else values.astype(np.float64))
    y, weight = vectors
    require_supported_shape(len(data), data.shape[1], in_memory=data.dtype == np.float64)
    is_borrowed = data.nbytes > _MAX_COPIED_BYTES and data.dtype == np.float64 and data.flags.forc
    x = data if is_borrowed else np.array(data, dtype=np.float64, order="C")
    columns, input_indices = names or make_column_names(x.shape[1]), np.arange(len(x))
    rows = Rows(x, y, weight, is_wide(*x.shape), input_indices, input_indices)
    column_ranges = compute_column_ranges(rows)
    if not (np.vdot(column_ranges, column_ranges) < MAX_ABS_VALUE**2 and column_ranges[0, -1] > 0):
        return None
    if options.na_values is None:
        require_no_sentinels(
            column_ranges,
            lambda j: x[:, j] if j < len(columns) else vectors[j - len(columns)],
            (*columns, "y", "weights"),
        )
    _require_enough_rows(len(x), float(weight.sum()) if options.has_frequency_weights else len(x), ())
    target = TargetMetadata("" if options.target is None else "y")
    is_plainly_gaussian = options.family is None and options.event is None and len(set(y[:8].tolist())) > 2
    response = Response() if is_plainly_gaussian else build_response(target, TargetValues.from_array(y), options, None)
    rows, design = _normalize_weights(rows, options), Design(columns, na_values=options.na_values, response=response)
    rows = rows if is_plainly_gaussian else replace(rows, outcome=response.encode_outcome(y, "y"))
    if options.groups is not None or options.absorb:
        if (labelled := _attach_groups_and_levels(rows, design, options)) is None:
            return None
        rows, design = labelled
    store = InMemoryStore(rows.to_row_major() if rows.is_wide else rows, is_borrowed)
    layout = Layout(columns, "y", options.scale, options.intercept or bool(design.absorbed))
    ledger = (*describe_response(target, response), *_describe_weights(options, len(x), weight.sum()))
    is_grouped = rows.groups is not None
    return Dataset(
        layout,
        design,
        store,
        ledger,
        len(x),
        options.target is not None,
        is_grouped=is_grouped,
        has_frequency_weights=options.has_frequency_weights,
    )


def _attach_groups_and_levels(rows: Rows, design: Design, options: Options) -> tuple[Rows, Design] | None:
    """Attach the groups and absorbed factors that were passed as arrays. Return None if any label is missing."""
    from collinea.design.absorbed_factors import LabelKeys
    from collinea.design.table_assembly import get_absorb_mapping
    from collinea.io.frames import convert_columns_to_table

    label_columns = get_absorb_mapping(options)
    factors = tuple((name,) for name in label_columns)
    label_columns |= {} if options.groups is None else {"groups": options.groups}
    label_keys = LabelKeys.from_table(
        convert_columns_to_table(label_columns), factors, "groups" if "groups" in label_columns else None
    )
    if any(is_missing.any() for _, is_missing in label_keys.keys.values()):
        return None
    absorbed, levels = label_keys.encode_levels(factors, slice(None))
    groups = label_keys.keys["groups"][0].copy() if "groups" in label_columns else None
    design = replace(design, absorbed=absorbed, level_types={name: LevelType("number") for (name,) in factors})
    return replace(rows, groups=groups, levels=levels if factors else None), design


def _prepare_from_table(table: Table, options: Options) -> Dataset:
    from collinea.design.encode import encode_table
    from collinea.design.imputation import impute_table
    from collinea.design.roles import assign_roles

    _require_enough_rows(len(table), len(table), table.ledger)
    roles = assign_roles(table, options)
    rows, design, encoding_statistics = impute_table(
        encode_table(table, roles, options), roles, options.has_frequency_weights, len(table.names)
    )
    # These arrays may be views of a data frame's memory, which its owner can modify later.
    x = np.array(rows.x, order="C") if rows.x.nbytes <= _MAX_COPIED_BYTES or rows.is_wide else rows.x
    rows = replace(rows, x=x, y=rows.y.copy(), weight=rows.weight.copy())
    ledger = build_ledger(roles, options, design, encoding_statistics, weight_sum := float(rows.weight.sum()))
    rows = _normalize_weights(rows, options)
    return build_dataset(
        roles,
        options,
        design,
        InMemoryStore(rows, table.is_typed and not x.flags.owndata),
        ledger,
        encoding_statistics,
        weight_sum,
    )


def _prepare_from_sparse(data: Any, options: Options) -> Dataset:
    """Prepare all but the predictors as a table, with one placeholder column, then substitute the sparse matrix."""
    from collinea.core.sparse_rows import SparseRows
    from collinea.design.sparse import build_placeholder_table, validate_sparse_matrix

    x = validate_sparse_matrix(data, options)
    dataset, columns = _prepare_from_table(*build_placeholder_table(x, options)), make_column_names(x.shape[1])
    rows = dataset.store.get_rows("This")
    require_supported_shape(len(rows), len(columns), in_memory=True)
    rows = SparseRows.from_rows(rows, x if len(rows) == x.shape[0] else x[rows.input_indices])
    layout, design = replace(dataset.layout, columns=columns), replace(dataset.design, columns=columns)
    roles = dataset.roles and replace(dataset.roles, terms=columns)
    store = InMemoryStore(replace(rows.to_dense(), is_wide=True) if is_wide(*rows.x.shape) else rows)
    return replace(dataset, layout=layout, design=design, roles=roles, store=store)


def _describe_reference_choice(encoding_statistics: EncodingStatistics, factor: str) -> str:
    counts = sorted(encoding_statistics.level_counts[factor].values())
    return "the first of the most frequent" if counts[-2:-1] == counts[-1:] else "the most frequent"


def build_ledger(
    roles: Roles, options: Options, design: Design, encoding_statistics: EncodingStatistics, weight_sum: float
) -> tuple[LedgerEntry, ...]:
    """Return the ledger once all rows have been read. Raise `InputError` if too few rows or columns remain."""
    row_counts = encoding_statistics.row_counts
    row_counts.require_enough_complete_rows(options.missing)
    ledger = [*encoding_statistics.entries, *roles.ledger, *describe_response(roles.target_metadata, design.response)]
    ledger += [
        *row_counts.build_ledger_entries(
            options.missing, design.levels, design.inputs if row_counts.incomplete_count else ()
        ),
        *_describe_weights(options, row_counts.kept_count, weight_sum),
    ]
    _require_enough_rows(
        row_counts.kept_count, weight_sum if options.has_frequency_weights else row_counts.kept_count, ledger
    )
    requested_references = resolve_reference_factors(design.levels, options.reference)
    for name, levels in design.levels.items():
        ledger += describe_spellings(
            name, encoding_statistics.level_counts[name], "row" if options.weights is None else "weighted row"
        )
        if len(levels) > 1:
            if name in requested_references:
                reason = "as asked"
            elif name in roles.level_orders:
                reason = "the first"
            else:
                reason = _describe_reference_choice(encoding_statistics, name)
            comma = "" if name in requested_references else ","
            text = f"{name} is a factor with {len(levels):,} levels; {reason}, {levels[0]!r}{comma} is the reference."
            is_default_reference = name not in requested_references and name not in roles.level_orders
            ledger.append(LedgerEntry("recoded", text, (name,), urgency="routine" if is_default_reference else ""))
        else:
            ledger.append(
                LedgerEntry("constant", f"{name} has the same value in every row and gets no slope.", (name,))
            )
    if not design.columns:
        raise InputError("Every predictor is constant, so there is nothing to work with.")
    return tuple(ledger)


def build_dataset(
    roles: Roles,
    options: Options,
    design: Design,
    store: Store,
    ledger: tuple[LedgerEntry, ...],
    encoding_statistics: EncodingStatistics,
    weight_sum: float,
) -> Dataset:
    """Assemble a dataset. `weight_sum` is the sum of the weights before normalisation."""
    target = (
        "y" if roles.target is None else roles.target_metadata.name if design.response.event else roles.target.label
    )
    layout = Layout(design.columns, target, options.scale, roles.has_intercept(options), design.factor_column_indices)
    imputation_variance = encoding_statistics.imputation_variance
    variance_root = imputation_variance.reindex_root(design.columns) / weight_sum if imputation_variance else None
    return Dataset(
        layout,
        design,
        store,
        ledger,
        encoding_statistics.row_counts.read_count,
        roles.target is not None,
        roles,
        is_grouped=options.groups is not None,
        has_time=options.time is not None,
        has_frequency_weights=options.has_frequency_weights,
        imputation_variance_root=variance_root,
    )


def _normalize_weights(rows: Rows, options: Options) -> Rows:
    """Rescale sampling or precision weights to mean 1, since their scale is arbitrary."""
    return (
        rows
        if options.weights is None or options.has_frequency_weights
        else replace(rows, weight=rows.weight / rows.weight.mean())
    )


def _describe_weights(options: Options, row_count: int, weight_sum: float) -> tuple[LedgerEntry, ...]:
    if options.weights is None:
        return ()
    text = "Weights are sampling or precision weights, so their scale changes nothing. For counts, give freq_weights."
    if options.has_frequency_weights:
        text = (
            f"Weights are frequencies, so the {format_count(row_count, 'row')} count as "
            f"{format_count(weight_sum, 'observation')}."
        )
    return (LedgerEntry("read", text),)


def _require_enough_rows(row_count: int, weight_sum: float, ledger: Sequence[LedgerEntry]) -> None:
    if row_count < MIN_ROWS:
        dropped = [str(entry) for entry in ledger if entry.action == "dropped rows"]
        raise InputError(" ".join([f"Too few rows: {row_count} usable, and at least {MIN_ROWS} are needed.", *dropped]))
    if weight_sum < MIN_ROWS:
        raise InputError(
            f"The weights add up to {weight_sum:g}, which counts as too few rows: a weight of 2 is the row twice. "
            "For sampling or precision weights, give weights in place of freq_weights."
        )
