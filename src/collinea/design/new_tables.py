"""A table of new rows, encoded in batches. Its columns are read, matched and lagged once, for all batches."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np
import polars as pl

from collinea.core.arrays import BoolArray, FloatArray, IntArray
from collinea.design.absorbed_factors import join_labels, read_absorbed_labels
from collinea.design.design import MISSING_LEVEL, AbsorbedFactor, Design, find_unlagged_inputs
from collinea.design.encode import read_offset
from collinea.design.encoder import MISSING_INDEX, UNSEEN_INDEX, Encoder, compute_level_indices
from collinea.design.level_types import apply_level_types, describe_relabelled_codes, has_numeric_levels
from collinea.design.new_rows import NewRows, RowError, impute_or_flag_missing
from collinea.errors import InputError
from collinea.io.read_options import ReadOptions
from collinea.io.table import Table
from collinea.text import format_list


def iter_table_batches(
    table: Table, design: Design, used_design: Design, read_options: ReadOptions, batch_slices: Sequence[slice]
) -> Iterator[NewRows]:
    """Yield the rows of `table` in each of `batch_slices`, in the model columns of `used_design`."""
    input_names = set(design.inputs)
    _require_inputs(table, used_design, input_names)
    required_names = set(used_design.inputs)
    level_types = {
        name: level_type
        for name, level_type in design.level_types.items()
        if name in required_names or not level_type.ambiguous_codes
    }
    table = apply_level_types(table, level_types, design.levels_by_column)
    encoder, missing_lags = _build_encoder(table, used_design)
    missing_masks = _find_missing_inputs(encoder, used_design)
    imputed_inputs = missing_masks if design.imputed_inputs is None else design.imputed_inputs
    required_masks = missing_lags | {name: mask for name, mask in missing_masks.items() if name not in imputed_inputs}
    missing_masks = {name: mask for name, mask in missing_masks.items() if name in imputed_inputs}
    row_errors = [
        _build_unseen_level_error(name, encoder.labels[name], encoder.find_level_indices(name, used_design))
        for name in used_design.levels
    ]
    row_errors += [RowError(f"{name} is missing", mask) for name, mask in required_masks.items()]
    level_indices, level_errors = _match_absorbed_levels(table, used_design)
    offset_component = used_design.response.offset
    offset = read_offset(encoder, offset_component, strict=False)
    warnings = describe_relabelled_codes(table, design.level_types, used_design.inputs)
    if not (read_options.na_values or used_design.na_values):
        warnings.append(encoder.compute_extremes().describe_sentinels(list(encoder.numbers)))
    dropped_rows = tuple(entry for entry in table.ledger if entry.action == "dropped rows")
    optional_columns = _OptionalColumns(table, design.predictor_design, input_names)

    for batch in batch_slices:
        batch_encoder = encoder if len(batch_slices) == 1 else encoder.slice_rows(batch)
        rows = NewRows(
            batch_encoder.build_matrix(used_design, strict=False),
            batch_encoder.row_numbers,
            partial(optional_columns.encode_batch, batch),
            levels=None if level_indices is None else level_indices[batch],
        )
        if not batch.start:
            rows = replace(rows, dropped_row_entries=dropped_rows, warning=" ".join(filter(None, warnings)))
        batch_masks = {name: mask[batch] for name, mask in missing_masks.items()}
        rows = impute_or_flag_missing(rows, used_design, _slice_row_errors(row_errors, batch), batch_masks)
        if offset_component and offset is not None:
            rows = rows.add_offset(offset[batch], f"The offset {offset_component.label} has no value")
        yield _flag_disconnected_levels(rows.add_row_errors(*_slice_row_errors(level_errors, batch)), used_design)


def _slice_row_errors(row_errors: Sequence[RowError], batch: slice) -> list[RowError]:
    return [replace(row_error, row_mask=row_error.row_mask[batch]) for row_error in row_errors]


def _require_inputs(table: Table, design: Design, input_names: Collection[str]) -> None:
    if not (missing_names := [name for name in design.inputs if not _has_column(table, name, input_names)]):
        return
    message = f"The model needs {format_list([repr(name) for name in missing_names])}, which the new rows lack."
    if design.response.offset is not None and design.response.offset.source in missing_names:
        message += " Give the offset in a column of that name, or as offset= to predict."
    raise InputError(message)


def _has_column(table: Table, name: str, input_names: Collection[str]) -> bool:
    """Return whether `table` has column `name`. An inexact match does not count if it is itself in `input_names`."""
    return (matched_name := table.match_name(name)) is not None and (
        matched_name == name or matched_name not in input_names
    )


def _build_encoder(table: Table, design: Design) -> tuple[Encoder, dict[str, BoolArray]]:
    """Return an encoder for the inputs of `design`, and a mask of the missing values of each lag."""
    components = [component for term in design.column_components.values() for component in term]
    components += filter(None, [design.response.offset])
    numeric_names = {name for component in components if component.kind != "factor" for name in component.columns}
    numeric_names.update(name for name in design.columns if name not in design.column_components)
    encoder = Encoder(
        table, [name for name in design.inputs if name in numeric_names], design.levels, design.missing_policy
    )
    encoder.require_matching_number_format(design)
    return encoder, encoder.evaluate_lags(components, *design.time_and_group_columns, design.time_step)


def _find_missing_inputs(encoder: Encoder, design: Design) -> dict[str, BoolArray]:
    """Return a mask of the missing values of each input that the model columns need in the row itself."""
    if not (masks := encoder.find_missing_masks()):
        return {}
    unlagged_inputs = find_unlagged_inputs(map(design.get_components, design.columns))
    return {name: mask for name, mask in masks.items() if name in unlagged_inputs}


class _OptionalColumns:
    """Model columns that no prediction needs, but that checks and imputation use where the table supplies them."""

    def __init__(self, table: Table, design: Design, input_names: Collection[str]) -> None:
        self._table, self._design, self._input_names = table, design, input_names
        self._get_encoders = cache(self._build_encoders)

    def encode_batch(self, batch: slice, names: Sequence[str]) -> FloatArray:
        """Return the model columns `names` for a `batch` of the rows, with NaN wherever they cannot be read."""
        x = np.full((batch.stop - batch.start, len(names)), np.nan, order="F")
        column_indices = {name: index for index, name in enumerate(names)}
        for subdesign, encoder in self._get_encoders(tuple(names)):
            x[:, [column_indices[name] for name in subdesign.columns]] = encoder.slice_rows(batch).build_matrix(
                subdesign, strict=False
            )
        return x

    def _build_encoders(self, names: Sequence[str]) -> list[tuple[Design, Encoder]]:
        """Return encoders for as many of `names` as can be read. A set that fails is halved."""
        names = [name for name in names if self._is_supplied(name)]
        if not names:
            return []
        subdesign = self._design.select_columns(names)
        try:
            encoder = _build_encoder(self._table, subdesign)[0]
        except InputError:
            middle = len(names) // 2
            return self._build_encoders(names[:middle]) + self._build_encoders(names[middle:]) if middle else []
        for factor in subdesign.levels:
            encoder.find_level_indices(factor, subdesign)
        return [(subdesign, encoder)]

    def _is_supplied(self, name: str) -> bool:
        sources = (source for component in self._design.get_components(name) for source in component.columns)
        return all(_has_column(self._table, source, self._input_names) for source in sources)


def _build_unseen_level_error(name: str, labels: pl.Series, level_indices: IntArray) -> RowError:
    is_unseen = level_indices == UNSEEN_INDEX
    unseen_labels = labels.filter(is_unseen).unique(maintain_order=True).to_list()
    descriptions = ["a missing value" if label == MISSING_LEVEL else repr(label) for label in unseen_labels]
    return RowError(f"{name} has a level not seen in training ({format_list(descriptions, 3)})", is_unseen)


def _match_absorbed_levels(table: Table, design: Design) -> tuple[IntArray | None, list[RowError]]:
    """Return each row's level indices, numbered through all absorbed factors, and the rows that have none."""
    columns, row_errors, first_index = [], [], 0
    for factor in design.absorbed:
        labels, indices = _match_factor_levels(table, design, factor)
        row_errors.append(_build_unseen_level_error(factor.name, labels, indices))
        row_errors.append(RowError(f"{factor.name} is missing", indices == MISSING_INDEX))
        columns.append(np.maximum(indices, 0) + first_index)
        first_index += len(factor.levels)
    return np.column_stack(columns) if columns else None, row_errors


def _match_factor_levels(table: Table, design: Design, factor: AbsorbedFactor) -> tuple[pl.Series, IntArray]:
    """Return each row's label and index among the levels of `factor`, whose columns are matched one by one."""
    training_labels = []
    for name, levels in zip(factor.columns, factor.split_levels()):
        labels = read_absorbed_labels(table, name, design.missing_policy)
        indices = compute_level_indices(labels, levels, has_numeric_levels(table, name, design.level_types.get(name)))
        if len(factor.columns) == 1:
            return labels, indices
        training_labels.append(
            pl.Series(levels).gather(np.maximum(indices, 0)).zip_with(pl.Series(indices >= 0), labels)
        )
    joined_labels = join_labels(training_labels)
    return joined_labels, compute_level_indices(joined_labels, factor.levels)


def _flag_disconnected_levels(rows: NewRows, design: Design) -> NewRows:
    """Flag the rows whose combination of absorbed levels is not estimable from the training rows."""
    if design.null_space_effects is None:
        return rows
    from collinea.solvers.absorber import NULL_EFFECT_TOLERANCE

    is_unlinked = np.abs(design.null_space_effects[rows.levels].sum(axis=1)) > NULL_EFFECT_TOLERANCE
    cause = "No training rows link its levels of the absorbed factors"
    return rows.add_row_errors(RowError(cause, is_unlinked & ~rows.has_error))
