"""Fast path for encoding a single record. Records that need parsing or imputation use `new_data` instead."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from collinea.core.arrays import FloatArray
from collinea.design.design import Design
from collinea.design.new_rows import NewRows
from collinea.formulas.expressions import Expression
from collinea.formulas.terms import TermComponent
from collinea.limits import MAX_ABS_VALUE
from collinea.options import expand_missing_code
from collinea.scalars import format_level, is_missing_value

_SINGLE_ROW_NUMBERS = np.zeros(1, dtype=np.int64)


class RecordEncoder:
    """An encoder of single records. Its helpers raise `KeyError` to reject a record for the fast path."""

    def __init__(self, design: Design) -> None:
        self._design = design
        self._missing_codes = set(design.na_values.all_codes if design.na_values else ())
        self._missing_code_values = {
            value for code in self._missing_codes for value in expand_missing_code(code, is_float32=True)
        }
        self._levels = {name: set(levels) for name, levels in design.levels.items()}
        level_counter = itertools.count()
        self._absorbed_level_indices = [
            (factor.name, dict(zip(factor.levels, level_counter))) for factor in design.absorbed
        ]
        has_ambiguous_codes = any(level_type.ambiguous_codes for level_type in design.level_types.values())
        self._is_supported = not (
            has_ambiguous_codes
            or design.has_lags
            or design.null_space_effects is not None
            or "%" in design.units.values()
        )

    def __call__(self, record: Mapping[Any, Any]) -> NewRows | None:
        """Encode `record`. Return None unless every number is finite and every label matches a level exactly."""
        if not self._is_supported:
            return None
        x, offset = np.zeros((1, len(self._design.columns))), self._design.response.offset
        try:
            labels = {name: self._match_label(record[name], levels) for name, levels in self._levels.items()}
            for factors, numeric_components, column_indices in self._design.term_columns:
                value = math.prod([self._evaluate_component(component, record) for component in numeric_components])
                if (j := column_indices.get(tuple([labels[name] for name in factors]))) is not None:
                    x[0, j] = _require_bounded_float(value)
            levels = [
                index_by_level[self._match_label(record[name], index_by_level)]
                for name, index_by_level in self._absorbed_level_indices
            ]
            offset_values = np.array([self._evaluate_component(offset, record)]) if offset else None
        except KeyError:
            return None
        return NewRows(
            x,
            _SINGLE_ROW_NUMBERS,
            _make_nan_columns,
            levels=np.array([levels]) if levels else None,
            offset=offset_values,
        )

    def _match_label(self, value: Any, levels: Collection[str]) -> str:
        if (label := format_level(value)) not in levels or label in self._missing_codes or is_missing_value(value):
            raise KeyError(value)
        if self._missing_code_values and not isinstance(value, str) and value in self._missing_code_values:
            raise KeyError(value)
        return label

    def _evaluate_component(self, component: TermComponent, record: Mapping[Any, Any]) -> float:
        def read_number(name: str) -> Any:
            if not isinstance(value := record[name], int | float | np.integer) or value in self._missing_code_values:
                raise KeyError(name)
            return _require_bounded_float(value) - (
                self._design.centres.get(name, 0.0) if component.is_centred else 0.0
            )

        if component.kind == "expression":
            return _require_bounded_float(Expression.from_text(component.source).compute_values(read_number))
        return read_number(component.source) * (component.kind == "number")


def _require_bounded_float(value: Any) -> float:
    if not -MAX_ABS_VALUE <= value <= MAX_ABS_VALUE:
        raise KeyError(value)
    return float(value)


def _make_nan_columns(names: Sequence[str]) -> FloatArray:
    return np.full((1, len(names)), np.nan)
