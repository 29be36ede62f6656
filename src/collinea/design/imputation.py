"""Imputation of the missing predictor values of an encoded table."""

from dataclasses import replace

import numpy as np

from collinea.core.arrays import BoolArray, FloatArray
from collinea.core.rows import Rows
from collinea.design.centring import apply_centres
from collinea.design.design import Design, build_design
from collinea.design.encode import EncodedTable, attach_imputer
from collinea.design.encoding_statistics import EncodingStatistics
from collinea.design.imputer import (
    ImputationVariance,
    Imputer,
    compute_max_sample_rows,
    draw_sample_indices,
    fit_imputer,
    impute_with_fixed_effects,
    reindex_columns,
)
from collinea.design.roles import Roles


def _encode_all_levels(
    encoded: EncodedTable, roles: Roles, levels: dict[str, tuple[str, ...]]
) -> tuple[FloatArray, tuple[str, ...]]:
    """Return the matrix with a dummy for each of `levels`, then the missingness indicators, and its column names."""
    x, design = encoded.rows.x, encoded.design
    if not levels:
        return x, design.columns
    full_design = apply_centres(build_design(roles.terms, levels, True, every_level=True), design.centres)
    indicator_mask = ~_mark_imputation_predictors(design, design.columns)
    names = (
        *full_design.columns,
        *(name for name, is_indicator in zip(design.columns, indicator_mask) if is_indicator),
    )
    return np.column_stack([encoded.encoder.build_matrix(full_design), x[:, indicator_mask]]), names


def _mark_imputation_predictors(design: Design, columns: tuple[str, ...]) -> BoolArray:
    """Return a mask of the `columns` that can predict missing values.

    Missingness indicators cannot, since they are constant in the rows where their column is observed.
    """
    return np.array([design.get_components(name)[0].kind != "missing" for name in columns], dtype=bool)


def fit_table_imputer(
    encoded: EncodedTable, roles: Roles, has_frequency_weights: bool, max_rows: int | None = None
) -> tuple[Imputer, ImputationVariance | None]:
    """Fit an imputer, and return it with its imputation variance for a weight sum of 1.

    The fit uses the kept rows among a sample of `max_rows` input rows. It uses all rows if `max_rows` is None, or if a
    column has no observed value in the sample.
    """
    rows, levels = encoded.rows, encoded.design.levels
    x, columns = _encode_all_levels(encoded, roles, levels)
    rows = replace(rows, x=x)
    read_count = encoded.encoding_statistics.row_counts.read_count
    if max_rows is not None and max_rows < read_count:
        sample = rows.take_rows(
            np.flatnonzero(np.isin(rows.input_indices, draw_sample_indices(np.arange(read_count), max_rows)))
        )
        rows = rows if np.isnan(sample.x).all(axis=0).any() else sample
    imputer, imputation_variance = fit_imputer(
        rows, columns, _mark_imputation_predictors(encoded.design, columns), has_frequency_weights
    )
    return replace(imputer, levels=levels), imputation_variance


def apply_imputer(imputer: Imputer | None, encoded: EncodedTable, roles: Roles) -> Rows:
    """Return the rows of `encoded` with their missing values imputed."""
    rows = encoded.rows
    if imputer is None or not encoded.encoding_statistics.row_counts.imputed_counts:
        return rows
    imputer_matrix = reindex_columns(*_encode_all_levels(encoded, roles, imputer.levels), imputer.columns)
    return replace(rows, x=imputer.impute_values(rows.x, encoded.design.columns, imputer_matrix))


def impute_table(
    encoded: EncodedTable, roles: Roles, has_frequency_weights: bool, table_width: int
) -> tuple[Rows, Design, EncodingStatistics]:
    """Fit an imputer to a whole table, and return the imputed rows with the updated design and statistics.

    Absorbed effects contribute to the imputation of these rows, but not to that of new rows.
    """
    rows, design, encoding_statistics, _ = encoded
    if not (encoding_statistics.row_counts.imputed_counts and np.isnan(rows.x).any()):
        return rows, design, encoding_statistics
    imputer, imputation_variance = fit_table_imputer(
        encoded, roles, has_frequency_weights, compute_max_sample_rows(table_width)
    )
    if design.absorbed:
        level_counts = [len(factor.levels) for factor in design.absorbed]
        x, imputation_variance = impute_with_fixed_effects(
            rows,
            design.columns,
            _mark_imputation_predictors(design, design.columns),
            level_counts,
            has_frequency_weights,
        )
        rows = replace(rows, x=x)
    else:
        rows = apply_imputer(imputer, encoded, roles)
    return (
        rows,
        attach_imputer(design, encoding_statistics, imputer),
        replace(
            encoding_statistics,
            imputation_variance=imputation_variance and imputation_variance.scale_root(rows.weight.sum()),
        ),
    )
