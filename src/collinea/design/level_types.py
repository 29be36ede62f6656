"""Learning how a label column's values map to levels, and applying that mapping to other tables."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

import polars as pl

from collinea.design.design import LevelType
from collinea.errors import InputError
from collinea.io.labels import convert_to_labels, is_labelled, read_labels, require_label_dtype
from collinea.io.table import Table
from collinea.io.value_labels import ValueLabels, are_codes_consistent, assign_level_names, remove_code_suffix
from collinea.spellings import MAX_RESPELLED_LABELS, compute_spelling_key, find_spelling_variants, match_levels
from collinea.text import format_list

type LabelCounts = dict[str, int] | None
"""The row count of each label of a column; None where labels are compared exactly, so that none need counting."""


def learn_level_types(
    table: Table, names: Iterable[str], label_counts: Mapping[str, LabelCounts] | None = None
) -> dict[str, LevelType]:
    """Return the `LevelType` of each of the label columns `names` in the training `table`.

    The columns in `label_counts` (groups and absorbed factors) also get their spelling variants. Those of other
    factors are merged later, once the levels of all batches have been counted.
    """
    table, label_counts = replace(table, level_names={}), label_counts or {}
    level_types = {}
    for name in names:
        if is_labelled(table, name):
            present_codes = read_labels(table, name).drop_nulls().unique().sort()
            level_types[name] = LevelType("code", assign_level_names(table.value_labels[name], present_codes))
        elif table.get_column(name).dtype.is_numeric():
            level_types[name] = LevelType("number")
        else:
            level_types[name] = LevelType("text", find_spelling_variants(label_counts.get(name) or {}))
    return level_types


def count_text_labels(table: Table, name: str) -> LabelCounts:
    """Return the row count of each label in column `name`, before spelling variants are merged."""
    column = table.get_column(name)
    if column.dtype.is_numeric() or is_labelled(table, name):
        return None
    require_label_dtype(name, column)
    values, row_counts = column.drop_nulls().value_counts().get_columns()
    if len(values) > MAX_RESPELLED_LABELS:
        return None
    labels = convert_to_labels(replace(table, level_names={}), name, values)
    label_counts = pl.DataFrame({"label": labels, "rows": row_counts}).drop_nulls().group_by("label").sum()
    return dict(zip(*(column.to_list() for column in label_counts)))


def apply_level_types(
    table: Table, level_types: Mapping[str, LevelType], known_levels: Mapping[str, Collection[str]] | None = None
) -> Table:
    """Return `table` set up so that `read_labels` gives the level names that training chose.

    Args:
        table: Training rows, a later batch, or new rows.
        level_types: What `learn_level_types` returned in training.
        known_levels: The levels of a fitted model by column, if `table` holds new rows.
    """
    known_levels, level_names = known_levels or {}, {}
    for name in level_types.keys() | known_levels.keys():
        if (column_name := table.match_name(name)) is not None:
            level_type, value_labels = level_types.get(name, LevelType()), table.value_labels.get(column_name, {})
            if not value_labels and level_type.ambiguous_codes:
                _require_level_names(table, column_name, level_type)
            elif names := _resolve_level_names(level_type, value_labels, known_levels.get(name)):
                level_names[column_name] = names
    return replace(table, level_names=level_names) if level_names or table.level_names else table


def _require_level_names(table: Table, name: str, level_type: LevelType) -> None:
    """Where a value could be a code or another code's label, accept only text that holds no code but such labels."""
    other_codes = list(level_type.names.keys() - set(level_type.names.values()))
    labels = read_labels(replace(table, level_names={}), name)
    if labels.count() and (table.get_column(name).dtype.is_numeric() or labels.is_in(other_codes).any()):
        code = level_type.ambiguous_codes[0]
        raise InputError(
            f"In column {name!r}, {code} could be the label {code!r} or the code of {level_type.names[code]!r}. "
            "Give the labels as text, or a Stata, SPSS or SAS file with its value labels."
        )


def _resolve_level_names(
    level_type: LevelType, value_labels: ValueLabels, levels: Collection[str] | None
) -> dict[str, str]:
    """Map the values of a column with the given `value_labels` to the names of the training `levels`."""
    if level_type.kind == "number":
        return {}
    if not value_labels:
        return level_type.names
    declared_names = assign_level_names(value_labels)
    if level_type.kind == "code":
        training_labels = {code: remove_code_suffix(name, code) for code, name in level_type.names.items()}
        is_consistent = are_codes_consistent(training_labels, value_labels)
        return declared_names | level_type.names if is_consistent else declared_names
    if levels is None:
        return declared_names
    # Training had no codes, so its levels are either this file's labels or its codes as text.
    training_levels = set(levels)
    if training_levels.isdisjoint([*declared_names.values(), *value_labels.values()]):
        return {code: name for code, name in declared_names.items() if code not in training_levels}
    return {
        code: name if name in training_levels else value_labels[code] or code for code, name in declared_names.items()
    }


def has_numeric_levels(table: Table, name: str, level_type: LevelType | None) -> bool:
    """Return whether column `name` was stored as numbers in training or in `table`, so that levels match by value."""
    return (level_type is not None and level_type.kind == "number") or table.get_column(name).dtype.is_numeric()


def describe_relabelled_codes(table: Table, level_types: Mapping[str, LevelType], names: Iterable[str]) -> list[str]:
    """Return a warning for each of the columns `names` in which a code was matched despite having a new label."""
    warnings = []
    for name in names if table.value_labels else ():
        column_name, training_names = table.match_name(name) or name, level_types.get(name, LevelType()).names
        applied_names = table.level_names.get(column_name, {})
        changes = [
            f"{code} ({label!r}) as {training_names[code]!r}"
            for code, label in table.value_labels.get(column_name, {}).items()
            if code in training_names
            and applied_names.get(code) == training_names[code]
            and remove_code_suffix(training_names[code], code) not in (code, label)
        ]
        if changes:
            warnings.append(
                f"The value labels of {name} differ from those first seen. Read code {format_list(changes)}."
            )
    return warnings


def are_levels_named_alike(
    first_type: LevelType, first_levels: Collection[str], second_type: LevelType, second_levels: Collection[str]
) -> bool:
    """Return whether two summaries give each level that they share one name, or spellings of one name."""
    for level_type, other_levels in ((first_type, second_levels), (second_type, first_levels)):
        for code, name in level_type.names.items() if level_type.kind == "code" else ():
            label = remove_code_suffix(name, code)
            if name != label and label in other_levels:  # the other side has the label without a suffix
                return False
            if code in other_levels and code not in level_type.names.values():  # the other side has the bare code
                return False
    first_labels, second_labels = (
        {code: remove_code_suffix(name, code) for code, name in level_type.names.items()}
        for level_type in (first_type, second_type)
    )
    is_relabelled = any(first_labels.get(code, label) != label for code, label in second_labels.items())
    if first_type.kind == second_type.kind == "code" and is_relabelled:
        return not are_codes_consistent(first_labels, second_labels)
    known_levels = list(first_levels)
    matches = match_levels(second_levels, known_levels, "number" in (first_type.kind, second_type.kind))
    return all(compute_spelling_key(label) == compute_spelling_key(known_levels[i]) for label, i in matches.items())
