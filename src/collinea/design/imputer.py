"""Imputation of missing predictors from the other predictors, never the target, and the variance that it adds."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from collinea.core.arrays import BoolArray, FloatArray, IntArray, compute_gram_root, compute_r_factor, invert_nonzero
from collinea.core.labels import hash_keys
from collinea.core.layout import Layout
from collinea.core.moment_batch import MomentBatch
from collinea.core.rows import Rows
from collinea.core.rowspace import UNIT_LEVERAGE_TOLERANCE, RowSpace
from collinea.solvers.conditional_imputation import (
    ConditionalMeanModel,
    ImputationBlock,
    ImputationFit,
    fit_imputation_model,
)
from collinea.storage import has_shape

_MAX_SAMPLE_CELLS, _MIN_SAMPLE_ROWS = 1 << 22, 20_000
"""Size limits of the imputer's training set. A larger table is sampled, which the imputation variance reflects."""
_MIN_PATTERN_ROWS = 10
"""A missingness pattern with fewer rows uses the overall moments, since its own would disclose it in a summary."""
_MAX_OPERATION_COUNT = 3e10
_SINGULAR_VALUE_TOLERANCE = 1e-7
"""A direction with a smaller singular value is a linear dependency, which imputed values satisfy up to rounding."""


def reindex_columns(
    values: FloatArray, names: Sequence[str], requested_names: Sequence[str], fill_value: float = 0.0
) -> FloatArray:
    """Reorder the last axis of `values` from `names` to `requested_names`, with `fill_value` for absent names.

    Entries beyond `len(names)` stay at the end.
    """
    index_by_name = {name: j for j, name in enumerate(names)}
    source_indices = np.array(
        [*(index_by_name.get(name, -1) for name in requested_names), *range(len(names), values.shape[-1])],
        dtype=np.int64,
    )
    return (
        np.where(source_indices >= 0, values.take(source_indices, axis=-1), fill_value) if values.shape[-1] else values
    )


@dataclass(frozen=True)
class Imputer:
    """A conditional mean model with the names of its columns."""

    columns: tuple[str, ...]
    """Includes a dummy for every level of each factor, so that the choice of reference level has no effect."""
    conditional: ConditionalMeanModel
    levels: dict[str, tuple[str, ...]] = field(default_factory=dict)

    @property
    def is_valid(self) -> bool:
        """Whether the shapes and indices of an imputer loaded from a file are consistent."""
        column_count, (mean, sd, blocks) = len(self.columns), vars(self.conditional).values()
        return (
            has_shape(mean, column_count)
            and has_shape(sd, column_count)
            and all(_is_valid_block(block, sd) for block in blocks)
        )

    def restrict_to_columns(self, names: Collection[str]) -> Imputer:
        """Return an imputer with only the blocks and columns that are needed to impute the columns `names`."""
        mean, sd, blocks = vars(self.conditional).values()
        requested_indices = {j for j, name in enumerate(self.columns) if name in names}
        blocks = [
            block for block in blocks if requested_indices.intersection(block.columns[j] for j in block.imputed_indices)
        ]
        new_indices = {
            j: new_index
            for new_index, j in enumerate(sorted(requested_indices.union(*(block.columns for block in blocks))))
        }
        blocks = tuple(replace(block, columns=tuple(new_indices[j] for j in block.columns)) for block in blocks)
        conditional = ConditionalMeanModel(mean[list(new_indices)], sd[list(new_indices)], blocks)
        return replace(self, columns=tuple(self.columns[j] for j in new_indices), conditional=conditional)

    def impute_values(
        self, x: FloatArray, columns: Sequence[str], imputer_matrix: FloatArray | None = None
    ) -> FloatArray:
        """Return a copy of `x`, whose columns are `columns`, with its NaNs imputed.

        `imputer_matrix` holds the same rows in `self.columns`. Without it, columns that `x` lacks count as missing.
        """
        is_missing, x = np.isnan(x), np.array(x, order="K")
        if len(rows := np.flatnonzero(is_missing.any(axis=1))):
            imputer_matrix = (
                reindex_columns(x[rows], columns, self.columns, np.nan)
                if imputer_matrix is None
                else imputer_matrix[rows]
            )
            x[rows] = np.where(
                is_missing[rows],
                reindex_columns(self.conditional.impute_missing(imputer_matrix), self.columns, columns),
                x[rows],
            )
        return x


def _is_valid_block(block: ImputationBlock, sd: FloatArray) -> bool:
    column_count = len(block.columns)
    has_valid_indices = all(0 <= j < len(sd) and sd[j] > 0 for j in block.columns) and all(
        0 <= j < column_count for j in block.imputed_indices
    )
    has_valid_shapes = has_shape(block.precision, column_count, column_count) and has_shape(
        block.identities, None, column_count + 1
    )
    return (
        has_valid_indices and has_valid_shapes and has_shape(block.centre, column_count) and bool(block.imputed_indices)
    )


@dataclass(frozen=True)
class ImputationVariance:
    """The variance RᵀR, with R = `root`, that the imputer's estimation error adds to Σ weight·residual·[columns, 1]."""

    columns: tuple[str, ...]
    root: FloatArray

    def reindex_root(self, columns: Sequence[str]) -> FloatArray:
        return reindex_columns(self.root, self.columns, columns)

    def __add__(self, other: ImputationVariance) -> ImputationVariance:
        columns = tuple(dict.fromkeys(self.columns + other.columns))
        return ImputationVariance(
            columns, compute_r_factor(np.vstack([self.reindex_root(columns), other.reindex_root(columns)]))
        )

    def scale_root(self, factor: float) -> ImputationVariance:
        return replace(self, root=self.root * factor)


def compute_max_sample_rows(column_count: int) -> int:
    return max(_MIN_SAMPLE_ROWS, _MAX_SAMPLE_CELLS // max(column_count, 1))


def draw_sample_indices(positions: IntArray, max_count: int) -> IntArray:
    """Return the sorted indices of a pseudorandom sample of `positions`. It does not depend on batch boundaries."""
    return np.sort(np.argsort(hash_keys(positions, 0), kind="stable")[:max_count])


def fit_imputer(
    rows: Rows, columns: tuple[str, ...], predictor_mask: BoolArray, has_frequency_weights: bool
) -> tuple[Imputer, ImputationVariance | None]:
    """Fit an imputer to `rows`, and return it with its imputation variance for a weight sum of 1.

    `predictor_mask` selects the columns that may predict missing values.
    """
    imputation_fit = fit_imputation_model(rows.x, rows.weight, predictor_mask)
    imputation_variance = _compute_imputation_variance(
        replace(rows, x=imputation_fit.imputed_matrix), np.isnan(rows.x), imputation_fit, columns, has_frequency_weights
    )
    return Imputer(columns, imputation_fit.model), imputation_variance


def impute_with_fixed_effects(
    rows: Rows,
    columns: tuple[str, ...],
    predictor_mask: BoolArray,
    level_counts: Sequence[int],
    has_frequency_weights: bool,
) -> tuple[FloatArray, ImputationVariance | None]:
    """Impute `rows.x` with the absorbed effects as additional predictors.

    `level_counts` has the number of levels of each absorbed factor. Return the imputed matrix, and the imputation
    variance of the demeaned rows.
    """
    from collinea.solvers.absorber import Absorber

    def absorb_effects(input_rows: Rows) -> tuple[Rows, FloatArray]:
        assert input_rows.levels is not None
        mean, sd = np.append(input_rows.x.mean(axis=0), 0.0), np.append(input_rows.x.std(axis=0), input_rows.y.std())
        return Absorber(input_rows.levels, level_counts, input_rows.weight).demean_rows(input_rows, mean, sd)

    def demean_columns(x: FloatArray, weight: FloatArray) -> FloatArray:
        return absorb_effects(replace(rows, x=x, weight=weight))[0].x

    is_missing = np.isnan(rows.x)
    initial_x = np.where(
        is_missing, np.nansum(rows.x, axis=0) * invert_nonzero((~is_missing).sum(axis=0) * 1.0), rows.x
    )
    # Start from the fixed effects alone, which is exact for a column that they absorb completely.
    for column_indices in _group_by_missing_pattern(is_missing):
        initial_x[:, column_indices] -= is_missing[:, column_indices] * demean_columns(
            initial_x[:, column_indices], rows.weight * ~is_missing[:, column_indices[0]]
        )
    imputation_fit = fit_imputation_model(rows.x, rows.weight, predictor_mask, demean_columns, initial_x)
    return imputation_fit.imputed_matrix, _compute_imputation_variance(
        absorb_effects(replace(rows, x=imputation_fit.imputed_matrix))[0],
        is_missing,
        imputation_fit,
        columns,
        has_frequency_weights,
    )


def _group_by_missing_pattern(is_missing: BoolArray) -> list[list[int]]:
    """Group the indices of the columns that have missing values by the rows in which they have them."""
    column_groups: dict[bytes, list[int]] = {}
    for j in np.flatnonzero(is_missing.any(axis=0)).tolist():
        column_groups.setdefault(np.packbits(is_missing[:, j]).tobytes(), []).append(j)
    return list(column_groups.values())


def _compute_imputation_variance(
    rows: Rows,
    is_missing: BoolArray,
    imputation_fit: ImputationFit,
    columns: tuple[str, ...],
    has_frequency_weights: bool,
) -> ImputationVariance | None:
    """Compute the two-step variance (Murphy and Topel, 1985); see docs/mathematics.md.

    The target affects only its magnitude. Return None if nothing is missing or there are too few rows.
    """
    if len(rows) <= rows.width or not is_missing.any():
        return None
    moment_batch = MomentBatch.from_statistics(replace(rows, is_wide=False).compute_statistics(), Layout(columns))
    row_space = RowSpace.from_moment_batch(moment_batch)
    weight_sum, mean = float(moment_batch.weight_sum[0]), moment_batch.mean[0, :-1]
    row_space = replace(
        row_space,
        basis=row_space.basis[row_space.singular_values > _SINGULAR_VALUE_TOLERANCE],
        singular_values=row_space.singular_values[row_space.singular_values > _SINGULAR_VALUE_TOLERANCE],
    )
    slopes = moment_batch.spectrum.apply_filter_factors(
        (moment_batch.spectrum.singular_values > _SINGULAR_VALUE_TOLERANCE)[:, None].astype(float)
    )[0, 0]
    variance_shares = slopes**2 * imputation_fit.column_error_variances
    variance_shares *= max(imputation_fit.compute_error_variance(slopes), 0.0) / max(variance_shares.sum(), 1e-300)
    directions = row_space.basis * row_space.inverse_scale / row_space.singular_values[:, None]
    column_groups = _group_by_missing_pattern(is_missing)
    variance = np.zeros((row_space.rank + 1, row_space.rank + 1))
    for column_indices in column_groups:
        row_indices = np.flatnonzero(is_missing[:, column_indices[0]])
        weight = rows.weight[row_indices] / weight_sum
        if len(row_indices) < _MIN_PATTERN_ROWS or len(column_groups) * row_space.rank**3 > _MAX_OPERATION_COUNT:
            eigenvalues, eigenvectors = np.full(len(variance), weight.sum()), np.eye(len(variance))
        else:
            coordinates = np.column_stack([(rows.x[row_indices] - mean) @ directions.T, np.ones(len(row_indices))])
            eigenvalues, eigenvectors = np.linalg.eigh(coordinates.T * weight @ coordinates)
        inflation = eigenvalues**2 / np.where(eigenvalues < 1 - 1e3 * UNIT_LEVERAGE_TOLERANCE, 1 - eigenvalues, np.inf)
        variance += (
            variance_shares[column_indices].sum()
            / (weight_sum * weight.sum())
            * (eigenvectors * inflation)
            @ eigenvectors.T
        )
    loadings = np.vstack([row_space.basis * row_space.singular_values[:, None] * moment_batch.sd[0, :-1], mean])
    to_columns = np.column_stack([loadings, np.arange(len(loadings)) == row_space.rank])
    effective_row_count = weight_sum if has_frequency_weights else weight_sum**2 / (rows.weight @ rows.weight)
    return ImputationVariance(columns, compute_gram_root(variance / effective_row_count) @ to_columns)
