"""Limits of the applicability domain.

A new row is flagged only if it is more extreme than the training rows and the departure can change a prediction.
"""

import math
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from collinea.core.arrays import BoolArray, FloatArray
from collinea.core.labels import hash_keys
from collinea.core.layout import Layout
from collinea.core.moment_batch import MomentBatch
from collinea.core.rows import Rows
from collinea.core.rowspace import UNIT_LEVERAGE_TOLERANCE, RowSpace, compute_leverage
from collinea.diagnosis.applicability_domain import ApplicabilityDomain
from collinea.diagnosis.dependencies import find_dependencies, is_identity_search_cheap
from collinea.diagnosis.dependency import Dependency
from collinea.diagnosis.measures import compute_effective_rank
from collinea.parallel import map_in_parallel
from collinea.problem.dataset import Dataset

FALSE_POSITIVE_RATE = 0.004
"""Fraction of in-distribution rows that each test (of leverage or of the dependencies) may flag."""
_MAX_NEGLIGIBLE_SHIFT = 0.2
"""Negligible change in a prediction, as a fraction of the model's typical error. It adds 2% to the RMSE."""
_CALIBRATION_FOLDS = 10
_DISTANCE_TOLERANCE = 1e-5
"""In standard deviations: the distance that rounding new rows to six or seven digits can cause."""
_LEADING_VARIANCE_FRACTION, _LEADING_LIMIT_MULTIPLIER = 0.98, 2.0
"""The leading directions hold this fraction of the variance. They are best estimated, so their limit is doubled."""
# Multipliers of the Gaussian limits, as (leverage, dependencies). They were calibrated so that simulated skewed and
# heavy-tailed rows are flagged about as rarely as Gaussian rows.
_DEFAULT_LIMIT_MULTIPLIERS = (2.0, 1.5)
_MAX_LIMIT_MULTIPLIERS = (8.0, 12.0)
_SATURATED_LIMIT_MULTIPLIER = 1.25


@dataclass(frozen=True)
class PredictionSensitivity:
    """The sensitivity of a model's predictions to a departure from the applicability domain."""

    slopes: FloatArray
    """Standardised coefficients."""
    error_scale: float
    """The model's typical error, on the scale of the linear predictor."""
    is_shrunken: bool

    def compute_typical_slope(self, columns: Any, min_slope: float) -> float:
        """Return the root mean square of the slopes of `columns`, or `min_slope` if that is larger.

        A direction that the training rows do not cover could have an effect as large as the slopes or the target's sd.
        """
        return max(math.sqrt(np.mean(np.square(self.slopes[columns]))), min_slope)


def build_applicability_domain(dataset: Dataset, sensitivity: PredictionSensitivity) -> ApplicabilityDomain:
    """Build the domain of a model that was fitted to `dataset`.

    Leverage is measured on the unabsorbed columns, and dependencies within any absorbed levels.
    """
    is_constant, moment_batch = dataset.sd == 0, dataset.unabsorbed.moment_batch
    # If there are rare indicators, an all-zero column is treated as one more of them and not as a constant.
    if moment_batch.is_rare.any():
        is_constant &= moment_batch.column_rms[0] > 0
    dependencies = [] if dataset.is_saturated else _find_model_dependencies(dataset, sensitivity, is_constant)
    is_checked = (sensitivity.slopes != 0) | dataset.layout.build_mask(name for d in dependencies for name in d.columns)
    is_checked |= is_constant | (not is_checked.any())
    domain = replace(
        _build_distance_domain(dataset.unabsorbed, is_checked, sensitivity, dataset.effect_scale),
        dependencies=tuple(dependencies),
    )
    if not (dependencies and dataset.fixed_effects):
        return domain
    offsets = np.column_stack(
        [d.compute_residuals(dataset.fixed_effects.effects, dataset.layout.index_by_name) for d in dependencies]
    )
    return replace(domain, offsets=offsets)


def _find_model_dependencies(
    dataset: Dataset, sensitivity: PredictionSensitivity, is_constant: BoolArray
) -> list[Dependency]:
    """Return the dependencies that involve a model column or a constant column, with calibrated tolerances.

    Their other columns matter too, because the model column may be a proxy for them.
    """
    layout = dataset.layout
    dependencies = find_dependencies(dataset.moment_batch, dataset, is_identity_search_cheap(dataset))
    is_used, masks = is_constant | (sensitivity.slopes != 0), [layout.build_mask(d.columns) for d in dependencies]
    # Two copies of a third column may be written as one equation with it and one with each other, hence two passes.
    for mask in [mask for d, mask in zip(dependencies, masks) if len(d.columns) == 2] * 2:
        is_used = is_used | (mask & is_used[mask].any())
    dependencies = [d for d, mask in zip(dependencies, masks) if is_used[mask].any()]
    # The training rows of an absorbed level are closer to its mean than a new row will be.
    multiplier = math.sqrt((1 + layout.absorbed_df_fraction) / (1 - layout.absorbed_df_fraction))

    def compute_negligible_residual(dependency: Dependency) -> float:
        column_indices = [layout.index_by_name[name] for name in dependency.columns]
        normal = (
            np.array([dependency.multiples.get(name, -1.0) for name in dependency.columns]) * dataset.sd[column_indices]
        )
        norm = float(np.linalg.norm(normal))
        slope = max(
            abs(normal @ sensitivity.slopes[column_indices]) / (norm or 1.0),
            sensitivity.compute_typical_slope(column_indices, dataset.effect_scale),
        )
        return _MAX_NEGLIGIBLE_SHIFT * sensitivity.error_scale / slope * norm

    dependencies = _calibrate_tolerances(dependencies, dataset, dataset.get_sample())
    return [
        replace(d, tolerance=float(max(multiplier * d.tolerance, compute_negligible_residual(d)))) for d in dependencies
    ]


def _build_distance_domain(
    dataset: Dataset, is_checked: BoolArray, sensitivity: PredictionSensitivity, effect_scale: float
) -> ApplicabilityDomain:
    """Build the domain's leverage and distance limits for the columns in the mask `is_checked`."""
    moment_batch, rows, columns = dataset.moment_batch, dataset.get_sample(), None
    if not is_checked.all():
        moment_batch = moment_batch.select_columns(columns := np.flatnonzero(is_checked), dataset.row_count)
        rows = rows and replace(rows, x=rows.x[:, columns], is_wide=moment_batch.is_wide)
    space = RowSpace.from_moment_batch(moment_batch)
    weight_sum = float(moment_batch.weight_sum[0])
    slope = sensitivity.compute_typical_slope(is_checked, effect_scale)
    leading_count = compute_effective_rank(np.sort(space.singular_values)[::-1] ** 2, _LEADING_VARIANCE_FRACTION)
    domain = ApplicabilityDomain(
        moment_batch.moments.mean[0, :-1], space, weight_sum, moment_batch.layout.has_intercept,
        columns=None if columns is None else tuple(columns.tolist()),
        damping=sensitivity.is_shrunken * float(sensitivity.error_scale / slope) ** 2 / weight_sum,
        leading_direction_count=leading_count * (3 * leading_count <= space.rank),
    )  # fmt: skip
    if moment_batch.is_wide or moment_batch.active_column_count[0] >= dataset.row_count:
        if rows is None:
            return domain
        damped_limit, leading_limit, distance_limit = _cross_validate_limits(domain, rows, moment_batch.layout)
    else:
        damped_limit, leading_limit = _compute_leverage_limits(domain, rows)
        distance_limit = _DISTANCE_TOLERANCE + 100 * space.rank_tolerance
    return replace(
        domain,
        leverage_limit=damped_limit,
        leading_leverage_limit=_LEADING_LIMIT_MULTIPLIER * leading_limit if domain.leading_direction_count else None,
        distance_limit=float(max(distance_limit, _MAX_NEGLIGIBLE_SHIFT * sensitivity.error_scale / slope)),
    )


def _estimate_tail_quantile(values: FloatArray) -> float:
    """Estimate the value that a fraction `FALSE_POSITIVE_RATE` of new draws will exceed.

    Beyond the largest of `values`, a power-law tail is assumed.
    """
    if len(values) * FALSE_POSITIVE_RATE >= 1:
        return float(np.quantile(values, 1 - FALSE_POSITIVE_RATE, method="higher"))
    if len(values) < 2:
        return 0.0
    log_tail = np.log(np.sort(values)[-min(6, len(values) // 2 + 1) :] + _DISTANCE_TOLERANCE)
    return math.exp(
        log_tail[-1] - min(log_tail[1:].mean() - log_tail[0], 2.0) * math.log(len(values) * FALSE_POSITIVE_RATE)
    )


def _compute_leverage_limits(domain: ApplicabilityDomain, rows: Rows | None) -> list[float]:
    """Return the limits of the damped and the leading-direction leverage.

    Each is the limit for Gaussian rows, raised if `rows` have heavier tails.
    """
    from scipy.special import fdtri

    weight_sum, limits = domain.weight_sum, []
    for direction_weights, leverages in zip(
        domain.leverage_weights[1:], (None, None) if rows is None else domain.measure_rows(rows.x)[1:]
    ):
        effective_rank = max(float(direction_weights.sum()), 1e-9)
        # Satterthwaite's approximation.
        degrees_of_freedom = max(effective_rank**2 / max(direction_weights @ direction_weights, 1e-18), 1.0)
        residual_df = max(weight_sum - effective_rank, 1.0)
        gaussian_limit = 1 / weight_sum + (weight_sum + 1) / weight_sum * effective_rank / residual_df * float(
            fdtri(degrees_of_freedom, residual_df, 1 - FALSE_POSITIVE_RATE)
        )
        if leverages is None:
            limits.append(_DEFAULT_LIMIT_MULTIPLIERS[0] * gaussian_limit)
            continue
        # Leave-one-out leverages. A level that occurs once adds 1 to the leverage of its next row.
        loo_leverages = np.where(
            leverages < 1 - UNIT_LEVERAGE_TOLERANCE,
            leverages / np.maximum(1 - leverages, UNIT_LEVERAGE_TOLERANCE),
            1 + gaussian_limit,
        )
        # The cap prevents one or two outliers from masking all others.
        max_limit = max(
            _MAX_LIMIT_MULTIPLIERS[0] * gaussian_limit, _MAX_LIMIT_MULTIPLIERS[1] * np.sort(loo_leverages)[-3:][0], 1.5
        )
        limits.append(float(max(gaussian_limit, min(_estimate_tail_quantile(loo_leverages), max_limit))))
    return limits


def _calibrate_tolerances(dependencies: list[Dependency], dataset: Dataset, rows: Rows | None) -> list[Dependency]:
    """Set each near dependency's tolerance to its Gaussian limit, times a common multiplier for heavy-tailed `rows`."""
    from scipy.special import stdtrit

    sample_size = dataset.sample_size
    near_dependencies = [dependency for dependency in dependencies if not dependency.is_identity]

    def compute_gaussian_limit(dependency: Dependency) -> float:
        term_count = len(dependency.columns)
        residual_df = max(sample_size - term_count, 1.0)
        # The terms were selected on these rows, so the equation fits new rows less well.
        optimism = math.sqrt((sample_size + term_count) / residual_df) * len(dataset.layout.columns) ** (
            (term_count - 1) / sample_size
        )
        return (
            float(stdtrit(residual_df, 1 - FALSE_POSITIVE_RATE / len(near_dependencies) / 2))
            * dependency.residual_sd
            * optimism
        )

    limits = {id(dependency): compute_gaussian_limit(dependency) for dependency in near_dependencies}
    multiplier = _DEFAULT_LIMIT_MULTIPLIERS[1]
    if rows is not None and near_dependencies:
        residual_ratios = (np.abs(_compute_loo_residuals(d, rows, dataset)) / limits[id(d)] for d in near_dependencies)
        multiplier = float(
            np.clip(
                _estimate_tail_quantile(reduce(np.maximum, residual_ratios))
                * (1 + len(near_dependencies) / sample_size),
                1,
                _MAX_LIMIT_MULTIPLIERS[1],
            )
        )
    return [d if d.is_identity else replace(d, tolerance=multiplier * limits[id(d)]) for d in dependencies]


def _compute_loo_residuals(dependency: Dependency, rows: Rows, dataset: Dataset) -> FloatArray:
    """Return the leave-one-out residual of `dependency` for each of `rows`."""
    index_by_name = dataset.layout.index_by_name
    is_predictor = [name != dependency.subject for name in dependency.columns]
    centred = (
        rows.x[:, [index_by_name[name] for name in dependency.multiples]] - np.array(dependency.mean)[is_predictor]
    )
    scores = centred @ np.linalg.pinv(np.array(dependency.covariance_root)[:, is_predictor])
    return dependency.compute_residuals(rows.x, index_by_name) / np.maximum(
        1 - compute_leverage(scores, dataset.weight_sum, True), 0.05
    )


def _cross_validate_limits(domain: ApplicabilityDomain, rows: Rows, layout: Layout) -> tuple[float, float, float]:
    """Return the damped-leverage, leading-leverage and distance limits for wide data.

    With more columns than rows every new row is off the span of the training rows, so the limits are based on
    cross-validated values.
    """
    from scipy.special import stdtrit

    fold_count = min(_CALIBRATION_FOLDS, len(rows))
    fold_labels = np.argsort(hash_keys(np.arange(len(rows)), 0)) % fold_count

    def measure_fold(fold_index: int) -> FloatArray:
        moment_batch = MomentBatch.from_statistics(
            rows.take_rows(np.flatnonzero(fold_labels != fold_index)).compute_statistics(), layout
        )
        return domain.replace_moments(moment_batch).measure_rows(rows.x[fold_labels == fold_index])[1:]

    def estimate_limit(values: FloatArray) -> float:
        log_values = np.log(np.maximum(values, _DISTANCE_TOLERANCE))
        t_multiplier = float(stdtrit(len(log_values) - 1, 1 - FALSE_POSITIVE_RATE)) * math.sqrt(1 + 1 / len(log_values))
        return max(math.exp(log_values.mean() + t_multiplier * log_values.std(ddof=1)), _estimate_tail_quantile(values))

    damped, _, distance = np.concatenate(
        list(map_in_parallel(measure_fold, range(fold_count), "Calibrating", 2)), axis=1
    )
    # As the rank approaches the column count, a new row's leverage grows without bound, so the limit is raised.
    column_count = len(layout.columns)
    multiplier = (column_count - domain.space.rank * (1 - 1 / fold_count) + 1) / max(
        column_count - domain.space.rank, 0.1
    )
    analytic_limit, leading_limit = _compute_leverage_limits(domain, rows)
    min_limit = analytic_limit if column_count <= len(rows) else 0.0
    return (
        max(estimate_limit(damped) * _SATURATED_LIMIT_MULTIPLIER * multiplier, min_limit),
        leading_limit,
        estimate_limit(distance),
    )
