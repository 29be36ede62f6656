"""Detection of user-level variables among model columns: dummies of one factor, powers and logs of one column."""

import math
import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import takewhile

import numpy as np

from collinea.core.arrays import FloatArray, IntArray, invert_nonzero
from collinea.core.labels import group_indices_by_label, label_connected_components
from collinea.core.layout import Layout, Variable
from collinea.core.moment_batch import MomentBatch
from collinea.design.design import MISSING_LEVEL, Design

PROBE_ROW_COUNT, MAX_VERIFICATION_ROWS = 40, 2000
MIN_PARALLEL_COSINE = 1 - 1e-7
"""The cosine between a column and a product of columns that agree to four digits."""
_MAX_RESIDUAL_RATIO = 0.1
_MAX_SEARCH_COLUMNS = 2000
"""The search is quadratic in the column count, and wider tables are unlikely to have manually derived columns."""
_POWERS, _MIN_DISTINCT_VALUES = (2, 3, 4), 5
_MAX_CHANCE_PROBABILITY = 0.01
_STEM_PATTERN = re.compile(r".*\w(?=[_.:=\[ -])")


def detect_variables(layout: Layout, design: Design, moment_batch: MomentBatch, sample: FloatArray | None) -> Layout:
    """Return `layout` with its composite variables and missing-value indicators filled in.

    `moment_batch` and `sample` describe the original columns, before any effects were absorbed.
    """
    components_by_column = {layout.index_by_name[name]: term for name, term in design.column_components.items()}
    missing_indicators = [
        j
        for j, term in components_by_column.items()
        if any(p.kind == "missing" or p.level == MISSING_LEVEL for p in term)
    ]
    is_unassigned = ~layout.is_factor_column
    is_unassigned[missing_indicators] = False
    is_indicator = moment_batch.is_indicator[0]
    # A product such as `hol_a:x` does not make `hol_*` ambiguous, unless it is an indicator too.
    input_names = [
        name for j, name in enumerate(layout.columns) if name not in design.column_components or is_indicator[j]
    ]
    variables = _detect_dummy_sets(moment_batch, np.flatnonzero(is_unassigned & is_indicator), layout, input_names)
    is_unassigned[[j for variable in variables for j in variable.columns]] = False

    first_column_by_source: dict[str, int] = {}
    numeric_columns, edges = np.flatnonzero(is_unassigned & ~is_indicator), []
    if sample is not None and 1 < len(numeric_columns) <= _MAX_SEARCH_COLUMNS and len(sample) >= 5:
        edges = _find_power_pairs(sample, numeric_columns) + _find_logarithm_pairs(sample, numeric_columns)
    for j, (component, *other_components) in components_by_column.items():
        if not (other_components or layout.is_factor_column[j] or component.has_lags) and len(component.columns) == 1:
            first = first_column_by_source.setdefault(
                source := component.columns[0], layout.index_by_name.get(source, j)
            )
            edges += [(first, j)] if first != j and (is_unassigned[first] or first in missing_indicators) else []
    if edges:
        for columns in group_indices_by_label(label_connected_components(len(is_unassigned), *np.transpose(edges))):
            if len(columns) > 1:
                variables.append(_build_single_source_variable(columns.tolist(), missing_indicators, edges, layout))
    return (
        replace(layout, composite_variables=tuple(variables), missing_indicator_columns=tuple(missing_indicators))
        if variables or missing_indicators
        else layout
    )


def _build_single_source_variable(
    columns: list[int], missing_indicators: list[int], edges: list[tuple[int, int]], layout: Layout
) -> Variable:
    """Return the variable for `columns` that derive from one input. `edges` are (base, derived) column pairs."""
    value_columns, derived_columns = [j for j in columns if j not in missing_indicators], {j for _, j in edges}
    base = min(value_columns or columns, key=lambda j: (j in derived_columns, len(layout.columns[j])))
    return Variable(
        layout.columns[base], (base, *(j for j in columns if j != base)), "curve" if value_columns[1:] else "number"
    )


def _detect_dummy_sets(
    moment_batch: MomentBatch, columns: IntArray, layout: Layout, input_names: list[str]
) -> list[Variable]:
    """Return the sets of mutually exclusive indicators whose names or frequencies show that this is not by chance."""
    if not 1 < len(columns) <= _MAX_SEARCH_COLUMNS:
        return []
    factor, means, names = (
        moment_batch.statistics.factor[0][:, columns],
        moment_batch.mean[0, columns],
        layout.get_names(columns),
    )
    joint_means = factor.T @ factor / moment_batch.weight_sum[0] + np.outer(means, means)
    tolerance = 1e-9 * np.minimum.outer(means, means)
    is_exclusive = np.abs(joint_means) < tolerance
    is_identical = np.abs(joint_means - np.maximum.outer(means, means)) < tolerance
    # If identical columns share a stem, it is ambiguous which belongs to a set, so both are excluded.
    stems = np.array([_find_common_stem([name]) for name in names])
    has_copy = np.sum(is_identical & (stems[:, None] == stems), axis=0) > 1
    is_pending, variables = is_exclusive.any(axis=0) & ~has_copy, []

    def is_exclusive_by_design(j: int, dummy_indices: list[int]) -> bool:
        others_fraction = min(means[dummy_indices].sum() - means[j], 1 - 1e-12)
        chance_probability = math.exp(moment_batch.weight_sum[0] * means[j] * math.log1p(-others_fraction))
        return chance_probability * len(columns) < _MAX_CHANCE_PROBABILITY or any(
            _find_common_stem([names[j], names[k]]) for k in dummy_indices[:2] if k != j
        )

    for seed in sorted(np.flatnonzero(is_pending).tolist(), key=lambda j: (-round(means[j], 12), names[j])):
        dummy_indices, is_compatible = [seed], is_exclusive[seed] & is_pending & is_pending[seed]
        prefix_lengths = {
            j: len(_find_common_prefix([names[seed], names[j]])) for j in np.flatnonzero(is_compatible).tolist()
        }
        for j in sorted(prefix_lengths, key=lambda j: (-prefix_lengths[j], -round(means[j], 12), names[j])):
            if is_compatible[j]:
                dummy_indices.append(j)
                is_compatible &= is_exclusive[j]
        if len(dummy_indices := sorted(j for j in dummy_indices if is_exclusive_by_design(j, dummy_indices))) > 1:
            is_pending[dummy_indices] = False
            name = _abbreviate_names([names[j] for j in dummy_indices], input_names)
            variables.append(Variable(name, tuple(columns[dummy_indices].tolist()), "factor"))
    return variables


def _abbreviate_names(dummy_names: list[str], input_names: list[str]) -> str:
    """Return `stem*` if that pattern matches no other input column, and otherwise the first dummy names."""
    stem = _find_common_stem(dummy_names)
    if stem and {name for name in input_names if name.startswith(stem)} <= set(dummy_names):
        return f"{stem}*"
    return "/".join(dummy_names if len(dummy_names) <= 2 else [*dummy_names[:2], "…"])


def _find_common_prefix(names: list[str]) -> str:
    return "".join(characters[0] for characters in takewhile(lambda letters: len(set(letters)) == 1, zip(*names)))


def _find_common_stem(names: list[str]) -> str:
    """Return the common prefix of `names` up to and including its last separator, or "" if it has none."""
    match = _STEM_PATTERN.match(prefix := _find_common_prefix(names))
    return prefix[: match.end() + 1] if match else ""


def _find_power_pairs(x: FloatArray, columns: IntArray) -> list[tuple[int, int]]:
    """Return the pairs (base, derived) of `columns` where the derived column is a multiple of a power of the base."""
    probe = normalize_columns(x[:: max(1, len(x) // PROBE_ROW_COUNT), columns])
    edges, powers = [], probe
    for power in _POWERS:
        powers = normalize_columns(powers * probe)
        for a, j in columns[np.argwhere(np.abs(powers.T @ probe) > MIN_PARALLEL_COSINE)[:PROBE_ROW_COUNT]].tolist():
            base = x[:MAX_VERIFICATION_ROWS, a] / (np.abs(x[:MAX_VERIFICATION_ROWS, a]).max() or 1.0)
            if a != j and is_product(x[:MAX_VERIFICATION_ROWS, j], base, base ** (power - 1)):
                edges.append((a, j))
    return edges


def _find_logarithm_pairs(x: FloatArray, columns: IntArray) -> list[tuple[int, int]]:
    """Return the pairs (base, derived) of `columns` in which the derived column is affine in log(base)."""
    probe = x[:: max(1, len(x) // PROBE_ROW_COUNT), columns]
    if not (is_positive := (probe > 0).all(axis=0)).any():
        return []
    logs = np.log(probe[:, is_positive])
    cosines = normalize_columns(logs - logs.mean(axis=0)).T @ normalize_columns(probe - probe.mean(axis=0))
    pairs = [
        (int(columns[is_positive][a]), int(columns[j])) for a, j in np.argwhere(np.abs(cosines) > MIN_PARALLEL_COSINE)
    ]
    return [
        (a, j)
        for a, j in pairs[:PROBE_ROW_COUNT]
        if a != j and estimate_log_coefficient(*x[:MAX_VERIFICATION_ROWS, [a, j]].T)
    ]


def estimate_log_coefficient(base: FloatArray, column: FloatArray) -> float:
    """Return `b` if `column` is `a + b * log(base)` and a linear function fits far worse; otherwise return zero."""
    if base.min() <= 0 or len(np.unique(base)) < _MIN_DISTINCT_VALUES:
        return 0.0
    fits = [np.polynomial.Polynomial.fit(regressor, column, 1) for regressor in (np.log(base), base)]
    log_residual_sd, linear_residual_sd = np.std(fits[0](np.log(base)) - column), np.std(fits[1](base) - column)
    return float(fits[0].deriv()(0)) * bool(
        log_residual_sd < min(_MAX_RESIDUAL_RATIO * linear_residual_sd, 1e-3 * column.std())
    )


def normalize_columns(x: FloatArray) -> FloatArray:
    return x * invert_nonzero(np.linalg.norm(x, axis=0))


def is_product(column: FloatArray, a: FloatArray, b: FloatArray) -> bool:
    """Return whether `column` is a multiple of `a * b`.

    Far from zero any product is nearly linear, so the product must fit much better than the best linear combination.
    """
    product = a * b
    coefficient = product @ column / (product @ product or 1.0)
    linear = np.column_stack([a - a.mean(), b - b.mean()])
    linear_residuals = column - column.mean() - linear @ np.linalg.lstsq(linear, column - column.mean())[0]
    return bool(np.linalg.norm(column - coefficient * product) < _MAX_RESIDUAL_RATIO * np.linalg.norm(linear_residuals))


def resolve_focus_columns(layout: Layout, design: Design, names: Iterable[str]) -> Layout:
    """Return `layout` with `names` as its focus.

    A name selects its model column or factor, and every column derived from the input column of that name.
    """
    focus: dict[str, None] = {}
    for name in names:
        columns = [
            column
            for column, term in design.column_components.items()
            if any(name in component.columns for component in term)
        ]
        if not columns or name in layout.index_by_name or name in layout.factors or name in layout.absorbed:
            columns = [*layout.get_names(np.flatnonzero(layout.build_mask([name]))), *columns]
        focus |= dict.fromkeys(columns)
    return replace(layout, focus=tuple(focus))
