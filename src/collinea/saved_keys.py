"""The JSON keys of saved fields whose names in the code differ. A key never changes within a format version."""

import dataclasses
import types
from collections.abc import Iterator
from functools import cache
from typing import Any, get_args, get_origin, get_type_hints

SAVED_KEYS: dict[str, dict[str, str]] = {
    "ApplicabilityDomain": {
        "weight_sum": "weight",
        "has_intercept": "intercept",
        "leading_direction_count": "strong",
        "leading_leverage_limit": "strong_limit",
    },
    "Covariance": {"degrees_of_freedom": "freedom", "robust_to": "allows_for", "withheld_indices": "withheld"},
    "Decomposition": {"explained_variance": "explained"},
    "Dependency": {"covariance_root": "factor", "factor_by_level": "effects", "nested_names": "nested"},
    "Design": {
        "column_components": "recipes",
        "missing_policy": "missing",
        "imputation_means": "fill",
        "imputer": "filler",
        "has_decimal_comma": "decimal_comma",
        "time_and_group_columns": "clock",
        "null_space_effects": "free_effects",
    },
    "Estimability": {
        "row_space": "space",
        "composite_columns": "slots",
        "composite_weights": "indices",
        "total_column_count": "width",
        "are_other_columns_estimable": "rest_is_known",
    },
    "ImputationBlock": {"imputed_indices": "served"},
    "MissingCodes": {"global_codes": "everywhere", "codes_by_column": "by_column"},
    "NoiseModel": {
        "degrees_of_freedom": "freedom",
        "residual_quantiles": "sizes",
        "effect_variances": "by_level",
        "column_means": "middle",
        "max_level_distance": "radius",
        "is_nonstationary": "wander",
        "smearing_residuals": "residuals",
    },
    "Response": {"is_family_explicit": "was_asked"},
    "Roles": {"non_event_level": "other_level", "is_intercept_allowed": "intercept", "level_orders": "orders"},
    "RowCounts": {
        "read_count": "read",
        "incomplete_count": "incomplete",
        "missing_counts": "missing",
        "zero_weight_count": "weightless",
        "zero_weight_rows": "weightless_rows",
        "imputed_counts": "filled",
        "missing_tokens": "spelled",
        "missing_lag_rows": "early_rows",
        "missing_code_counts": "coded",
    },
    "RowSpace": {"singular_values": "singular", "rank_tolerance": "noise"},
    "Separation": {
        "divergent_directions": "endless",
        "separated_row_count": "rows",
        "finite_parameters": "finite",
        "level_offsets": "offsets",
    },
    "SummaryRecord": {
        "bucket_count": "most_buckets",
        "max_bucket_count": "most_in_use",
        "row_counts": "tally",
        "weight_sums": "weight",
        "bucket_row_counts": "rows",
        "pooled_ranges": "pools",
        "decimal_marks": "marks",
        "has_frequency_weights": "counted",
        "imputer": "filler",
        "imputation_variance": "doubt",
        "target_values": "seen",
    },
    "TermComponent": {"is_centred": "centred"},
}
"""By dataclass name: the key of each field that is not saved under its own name."""


def iter_saved_classes(annotation: Any) -> Iterator[type]:
    """Yield each dataclass that a value of the type `annotation` can contain, at any depth."""
    if isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
        yield annotation
        nested_annotations = tuple(_get_field_types(annotation).values())
    else:
        nested_annotations = get_args(annotation)
    for nested in nested_annotations:
        yield from iter_saved_classes(nested)


@cache
def _get_field_types(dataclass: type) -> dict[str, Any]:
    hints = get_type_hints(dataclass)
    return {field.name: hints[field.name] for field in dataclasses.fields(dataclass)}


@cache
def _has_renamed_fields(annotation: Any) -> bool:
    return any(dataclass.__name__ in SAVED_KEYS for dataclass in iter_saved_classes(annotation))


def translate_keys(value: Any, annotation: Any, is_loading: bool) -> Any:
    """Return the plain JSON `value` of the type `annotation` with its keys renamed.

    Field names become saved keys or, if `is_loading`, the reverse. A value of the wrong shape is returned unchanged,
    for msgspec to reject.
    """
    if not _has_renamed_fields(annotation):
        return value
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is types.UnionType:
        [alternative] = filter(_has_renamed_fields, arguments)
        return translate_keys(value, alternative, is_loading)
    if origin is tuple and isinstance(value, list | tuple):
        return [translate_keys(item, arguments[0], is_loading) for item in value]
    if origin is tuple or not isinstance(value, dict):
        return value
    if origin is dict:
        return {key: translate_keys(item, arguments[1], is_loading) for key, item in value.items()}
    saved_keys, translated = SAVED_KEYS.get(annotation.__name__, {}), {}
    for name, field_type in _get_field_types(annotation).items():
        key = saved_keys.get(name, name)
        source_key, target_key = (key, name) if is_loading else (name, key)
        if source_key in value:
            translated[target_key] = translate_keys(value[source_key], field_type, is_loading)
    return translated
