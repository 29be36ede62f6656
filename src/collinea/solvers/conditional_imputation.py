"""Imputation by the conditional mean given a row's observed values, under a Gaussian model fitted by EM."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from collinea.core.arrays import BoolArray, FloatArray, IntArray, invert_nonzero
from collinea.core.compiled import inline_helper, kernel
from collinea.core.spectrum import ROUNDING_TOLERANCE, compute_rank_tolerance
from collinea.core.triangular import factorize_cholesky_in_place, solve_backward, solve_forward
from collinea.parallel import map_in_parallel, split_into_chunks

CentringFunction = Callable[[FloatArray, FloatArray], FloatArray]
"""Callback `(columns, weight)` that returns the columns with their weighted mean or absorbed effects removed."""
_MIN_ROWS_PER_PREDICTOR = 3
"""With fewer rows per predictor, estimation error would add more than half to the error of an imputed value."""
_MAX_JOINT_COLUMNS, _MAX_SELECTED_PREDICTORS = 300, 30
"""Column limit for one joint model and, beyond it, the number of most correlated predictors used per column."""
_MIN_EIGENVALUE = 1e-8
"""Floor on the correlation eigenvalues, for invertibility. Exact linear identities are enforced separately."""
_EM_TOLERANCE, _STRICT_EM_TOLERANCE, _MAX_EM_ITERATIONS = 1e-7, 1e-14, 200


@dataclass(frozen=True)
class ImputationBlock:
    """A Gaussian model of a subset of the columns, in standardised units."""

    columns: tuple[int, ...]
    imputed_indices: tuple[int, ...]
    """Indices into `columns` of those that this block imputes. The others are only predictors."""
    precision: FloatArray
    identities: FloatArray
    """One row per orthonormal combination that is constant in all complete rows: its weights, then the constant."""
    centre: FloatArray

    def impute_missing(
        self, z: FloatArray, is_missing: BoolArray, weight: FloatArray | None = None
    ) -> tuple[FloatArray, FloatArray]:
        """Return `z` with its missing values imputed, and the weighted sum of the rows' error covariances.

        `z` and `is_missing` are rows × block columns. Without `weight`, the covariance sum is zero.
        """
        patterns = np.packbits(is_missing[rows := np.flatnonzero(is_missing.any(axis=1))], axis=1)
        rows, column_count = rows[np.lexsort(patterns.T)], len(self.columns)
        weight = np.zeros(len(z)) if weight is None else weight
        error_covariance = np.zeros((column_count, column_count))

        def compute_newton_step(gradient: FloatArray, precision: FloatArray, weight: FloatArray) -> FloatArray:
            work = np.empty(column_count, np.int64), np.empty((column_count, column_count)), np.empty((2, column_count))
            _solve_missing_values(
                gradient, np.ascontiguousarray(is_missing[rows]), precision, weight, error_covariance, *work
            )
            return gradient

        imputed_rows = np.where(is_missing[rows], self.centre, z[rows])
        imputed_rows -= compute_newton_step((imputed_rows - self.centre) @ self.precision, self.precision, weight[rows])
        if len(identity_directions := self.identities[:, :-1]):
            for _ in range(2):
                identity_gradient = (
                    imputed_rows @ identity_directions.T - self.identities[:, -1]
                ) @ identity_directions
                imputed_rows -= compute_newton_step(
                    identity_gradient,
                    identity_directions.T @ identity_directions + _MIN_EIGENVALUE * np.eye(column_count),
                    np.zeros(len(rows)),
                )
        z = z.copy()
        z[rows] = imputed_rows
        return z, error_covariance


@dataclass(frozen=True)
class ConditionalMeanModel:
    mean: FloatArray
    sd: FloatArray
    blocks: tuple[ImputationBlock, ...] = ()
    """A column that no block imputes is imputed with its mean."""

    def impute_missing(self, x: FloatArray) -> FloatArray:
        """Return a copy of `x` with each NaN replaced by its conditional mean."""
        is_missing, imputed = np.isnan(x), np.where(np.isnan(x), self.mean, x)
        for block in self.blocks:
            imputed_columns = (columns := np.array(block.columns))[list(block.imputed_indices)]
            if is_missing[:, imputed_columns].any():
                z = block.impute_missing(
                    (x[:, columns] - self.mean[columns]) / self.sd[columns], is_missing[:, columns]
                )[0]
                values = z[:, block.imputed_indices] * self.sd[imputed_columns] + self.mean[imputed_columns]
                imputed[:, imputed_columns] = np.where(is_missing[:, imputed_columns], values, x[:, imputed_columns])
        return imputed


@dataclass(frozen=True)
class ImputationFit:
    """A fitted imputation model, with the imputed training matrix and the variances of its errors."""

    model: ConditionalMeanModel
    imputed_matrix: FloatArray
    compute_error_variance: Callable[[FloatArray], float]
    """Maps slopes to the weighted sum, over rows, of the imputation variance of the fitted values."""
    column_error_variances: FloatArray
    """The weighted sum of the imputation variances in each column."""


def fit_imputation_model(
    x: FloatArray,
    weight: FloatArray,
    is_modelled: BoolArray,
    centring: CentringFunction | None = None,
    start: FloatArray | None = None,
) -> ImputationFit:
    """Fit a conditional-mean model to `x`, rows × columns with NaN for missing values.

    `is_modelled` marks the columns that may be predictors or be predicted; the others are imputed with their mean. With
    `centring`, `start` is a copy of `x` with initial values for the missing entries.
    """
    is_missing = np.isnan(x)
    inverse_observed_weight = invert_nonzero(weight @ ~is_missing)
    origin = np.nan_to_num(x[(~is_missing).argmax(axis=0), np.arange(x.shape[1])])
    mean = origin + weight @ np.where(is_missing, 0.0, x - origin) * inverse_observed_weight
    sd = np.sqrt(weight @ np.square(z := np.where(is_missing, 0.0, x - mean)) * inverse_observed_weight)
    sd[sd <= ROUNDING_TOLERANCE * np.abs(mean)] = 0.0
    z = (z if start is None else start - mean) * invert_nonzero(sd)
    block_specs = list(
        _iter_block_columns(centring(z, weight) if centring else z, is_missing, weight, is_modelled & (sd > 0))
    )

    def fit_block(block_spec: tuple[IntArray, IntArray]) -> tuple[ImputationBlock, FloatArray, FloatArray]:
        columns, imputed_indices = block_spec
        magnitudes = np.hypot(1, mean[columns] / sd[columns])
        block = ImputationBlock(
            tuple(columns.tolist()), tuple(imputed_indices.tolist()), np.empty(0), np.empty(0), np.empty(0)
        )
        return _fit_block_by_em(block, z[:, columns], is_missing[:, columns], weight, magnitudes, centring)

    imputed, variances = np.where(is_missing, mean if start is None else start, x), weight @ is_missing * sd**2
    blocks, covariances, mean_imputed_variances = [], [], variances.copy()
    for (columns, imputed_indices), (block, block_values, error_covariance) in zip(
        block_specs, map_in_parallel(fit_block, block_specs)
    ):
        imputed_columns = columns[imputed_indices]
        imputed[:, imputed_columns] = np.where(
            is_missing[:, imputed_columns],
            block_values[:, imputed_indices] * sd[imputed_columns] + mean[imputed_columns],
            x[:, imputed_columns],
        )
        covariances.append(
            (
                imputed_columns,
                error_covariance[np.ix_(imputed_indices, imputed_indices)]
                * sd[imputed_columns]
                * sd[imputed_columns, None],
            )
        )
        variances[imputed_columns], mean_imputed_variances[imputed_columns] = covariances[-1][1].diagonal(), 0.0
        blocks.append(block)

    def compute_error_variance(slopes: FloatArray) -> float:
        return float(
            mean_imputed_variances @ slopes**2
            + sum(
                slopes[imputed_columns] @ covariance @ slopes[imputed_columns]
                for imputed_columns, covariance in covariances
            )
        )

    return ImputationFit(ConditionalMeanModel(mean, sd, tuple(blocks)), imputed, compute_error_variance, variances)


def _iter_block_columns(
    z: FloatArray, is_missing: BoolArray, weight: FloatArray, is_usable: BoolArray
) -> Iterator[tuple[IntArray, IntArray]]:
    """Yield each block's columns, and the indices into them of the columns that it imputes."""
    observed_counts = len(z) - is_missing.sum(axis=0)
    max_predictors, is_pending = observed_counts // _MIN_ROWS_PER_PREDICTOR, is_usable & is_missing.any(axis=0)
    joint_columns = np.flatnonzero(is_usable & (max_predictors >= is_usable.sum() - 1))
    if 1 < len(joint_columns) <= _MAX_JOINT_COLUMNS:
        yield joint_columns, np.arange(len(joint_columns))
        is_pending[joint_columns] = False
    unit_columns = z * np.sqrt(weight)[:, None] * is_usable
    unit_columns *= invert_nonzero(np.linalg.norm(unit_columns, axis=0))
    # The largest of p null correlations is about this large.
    chance_correlation = np.sqrt(2 * math.log(max(int(is_usable.sum()), 2)) / np.maximum(observed_counts, 1)).clip(
        max=0.8
    )
    predictors_by_column: dict[int, IntArray] = {}
    for chunk in split_into_chunks(len(pending_columns := np.flatnonzero(is_pending)), 256):
        for j, correlations in zip(
            pending_columns[chunk].tolist(), np.abs(unit_columns[:, pending_columns[chunk]].T @ unit_columns).round(12)
        ):
            correlations[j] = 0.0
            candidates = np.flatnonzero(correlations > chance_correlation[j])
            predictors_by_column[j] = candidates[
                np.argsort(-correlations[candidates], kind="stable")[: min(max_predictors[j], _MAX_SELECTED_PREDICTORS)]
            ]
    for j, predictors in predictors_by_column.items():
        if is_pending[j] and len(predictors):
            columns = np.append(j, predictors)
            # The block also imputes each predictor whose five best predictors it contains, which saves a block.
            is_covered = [
                is_pending[k]
                and len(predictors_by_column[k]) > 0
                and np.isin(predictors_by_column[k][:5], columns).all()
                for k in columns
            ]
            imputed_indices = np.flatnonzero(np.array(is_covered) & (max_predictors[columns] >= len(predictors)))
            is_pending[columns[imputed_indices]] = False
            yield columns, imputed_indices


def _fit_block_by_em(
    block: ImputationBlock,
    z: FloatArray,
    is_missing: BoolArray,
    weight: FloatArray,
    magnitudes: FloatArray,
    centring: CentringFunction | None,
) -> tuple[ImputationBlock, FloatArray, FloatArray]:
    """Return the fitted block, the imputed `z`, and the weighted sum of the error covariances.

    `magnitudes` is each column's root mean square before centring, in standardised units, which determines its rounding
    error.
    """
    is_complete, weight_sum, column_count = ~is_missing.any(axis=1), weight.sum(), z.shape[1]
    block = replace(block, identities=np.empty((0, column_count + 1)))
    error_covariance: FloatArray = np.zeros((column_count, column_count))
    initial_weight = weight * is_complete if is_complete.sum() > column_count + 2 else weight
    if initial_weight is not weight:
        block = replace(
            block,
            identities=_find_linear_identities(
                centring(z, initial_weight) if centring else z, initial_weight, magnitudes
            ),
        )
    tolerance = _STRICT_EM_TOLERANCE if centring and len(block.identities) else _EM_TOLERANCE
    # Start from the complete rows if there are enough. If only one column is incomplete, that is the solution.
    moment_weight = initial_weight if is_complete.sum() >= _MIN_ROWS_PER_PREDICTOR * column_count else weight
    for iteration in range(_MAX_EM_ITERATIONS):
        centre = np.zeros(column_count) if centring else moment_weight @ z / moment_weight.sum()
        centred = centring(z, weight) if centring else z
        weighted_rows = (centred - centre) * np.sqrt(moment_weight / moment_weight.sum())[:, None]
        eigenvalues, eigenvectors = np.linalg.eigh(weighted_rows.T @ weighted_rows + error_covariance / weight_sum)
        block = replace(
            block, precision=eigenvectors / np.maximum(eigenvalues, _MIN_EIGENVALUE) @ eigenvectors.T, centre=centre
        )
        updated, error_covariance = block.impute_missing(centred, is_missing, weight)
        z, moment_weight = z + (change := updated - centred), weight
        if np.abs(change).max() <= tolerance * (iteration > 0 or is_complete.all()):
            break
    return block, z, error_covariance


def _find_linear_identities(z: FloatArray, weight: FloatArray, magnitudes: FloatArray) -> FloatArray:
    """Return the combinations that are constant in all rows of positive weight, as `ImputationBlock.identities`."""
    centre = weight @ z / weight.sum()
    weighted_rows = (z - centre)[weight > 0] * np.sqrt(weight[weight > 0] / weight.sum())[:, None]
    if np.linalg.eigvalsh(weighted_rows.T @ weighted_rows)[0] > _MIN_EIGENVALUE:
        return np.empty((0, len(centre) + 1))
    _, singular_values, basis = np.linalg.svd(np.linalg.qr(weighted_rows, mode="r"))
    identity_directions = basis[
        singular_values
        <= compute_rank_tolerance(np.linalg.norm(basis * magnitudes, axis=1), singular_values[:1], len(centre))
    ]
    return np.column_stack([identity_directions, identity_directions @ centre])


@kernel
def _solve_missing_values(
    gradient: FloatArray, is_missing: BoolArray, precision: FloatArray, weight: FloatArray,
    error_covariance: FloatArray, missing_indices: IntArray, cholesky: FloatArray, work: FloatArray,
) -> None:  # fmt: skip
    """Overwrite each row of `gradient` with its Newton step in the missing coordinates, and zero elsewhere.

    Consecutive rows with the same missingness pattern share a Cholesky factor. Their weighted conditional covariances
    are added to `error_covariance`.
    """
    inverse_diagonal, vector, column_count, start = work[0], work[1], is_missing.shape[1], 0
    while start < len(is_missing):
        missing_count, stop, weight_sum = 0, start, 0.0
        for j in range(column_count):
            missing_indices[missing_count] = j
            missing_count += is_missing[start, j]
        for a in range(missing_count):
            for b in range(a, missing_count):
                cholesky[a, b] = precision[missing_indices[a], missing_indices[b]]
        factorize_cholesky_in_place(cholesky, inverse_diagonal, missing_count, np.float64(1e-15))
        while stop < len(is_missing) and _are_equal(is_missing[stop], is_missing[start]):
            for a in range(missing_count):
                vector[a] = gradient[stop, missing_indices[a]]
            solve_forward(cholesky, inverse_diagonal, missing_count, vector)
            solve_backward(cholesky, inverse_diagonal, missing_count, vector)
            for j in range(column_count):
                gradient[stop, j] = 0.0
            for a in range(missing_count):
                gradient[stop, missing_indices[a]] = vector[a]
            weight_sum += weight[stop]
            stop += 1
        for a in range(missing_count if weight_sum > 0 else 0):
            for b in range(missing_count):
                vector[b] = weight_sum * (a == b)
            solve_forward(cholesky, inverse_diagonal, missing_count, vector)
            solve_backward(cholesky, inverse_diagonal, missing_count, vector)
            for b in range(missing_count):
                error_covariance[missing_indices[a], missing_indices[b]] += vector[b]
        start = stop


@inline_helper
def _are_equal(first: BoolArray, second: BoolArray) -> bool:
    equal = True
    for j in range(len(first)):
        equal &= first[j] == second[j]
    return equal
