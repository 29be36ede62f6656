"""The sequence of steps that builds a `Diagnosis` from a `Dataset`."""

import math
from dataclasses import replace

import numpy as np

from collinea.core.arrays import invert_nonzero
from collinea.core.moment_batch import MomentBatch, compute_sd_and_rms
from collinea.core.rowspace import Estimability, RowSpace
from collinea.diagnosis.combinations import compute_lag_sums, find_collinear_groups
from collinea.diagnosis.curves import estimate_curves
from collinea.diagnosis.dependencies import find_dependencies
from collinea.diagnosis.diagnosis import Diagnosis
from collinea.diagnosis.estimates import (
    UnpenalisedFit,
    add_estimates,
    add_row_diagnostics,
    check_binary_target,
    check_count_target,
)
from collinea.diagnosis.joint_testing import run_joint_tests
from collinea.diagnosis.lags import find_lag_sets
from collinea.diagnosis.measures import compute_belsley_diagnostics, compute_variance_inflation, find_weak_directions
from collinea.diagnosis.ranking import deduplicate_dependencies, rank_dependencies
from collinea.diagnosis.row_suggestions import suggest_rows
from collinea.diagnosis.verdicts import assign_verdicts
from collinea.problem.correlations import NEAR_DUPLICATE_CORRELATION
from collinea.problem.dataset import Dataset

_MAX_ALWAYS_CLUSTERED_COLUMNS, _MAX_CLUSTERED_COLUMNS = 2000, 200_000
"""Near-duplicates are not sought above the first count if each column has one by chance, nor ever above the second."""


def diagnose_dataset(dataset: Dataset) -> Diagnosis:
    if dataset.has_target:
        dataset.prepare_bucket_covariance()
    return dataset.retry_if_rows_lost(lambda: _build_diagnosis(dataset.with_detected_variables))


def _build_diagnosis(dataset: Dataset) -> Diagnosis:
    moment_batch, layout, space = dataset.moment_batch, dataset.layout, RowSpace.from_moment_batch(dataset.moment_batch)
    estimable = space.compute_estimable_mask()
    nan_values = np.full(len(layout.columns), np.nan)
    eigenvalues = space.singular_values**2
    diagnosis = Diagnosis(
        dataset.correlations,
        layout.target if dataset.has_target else None,
        dataset.row_count,
        space.rank,
        eigenvalues=np.sort(
            (moment_batch.to_standardised() if layout.is_scaled else moment_batch).spectrum.eigenvalues[0]
        )[::-1],
        condition_number=float(eigenvalues.max() / eigenvalues.min()) if space.is_full_rank else math.inf,
        estimable=estimable,
        inflation=compute_variance_inflation(
            moment_batch, space, estimable, moment_batch.centre_if_implicit_intercept().layout.has_intercept
        ),
        layout=layout,
        verdicts={},
        coef=nan_values,
        se=nan_values,
        interval=np.column_stack([nan_values, nan_values]),
        p_value=nan_values,
        sd=dataset.sd,
        errors=dataset.covariance_type,
        notices=(*check_count_target(dataset), *check_binary_target(dataset)) if dataset.has_target else (),
        event=dataset.design.response.event,
        events=dataset.minority_class_count if dataset.family.has_classes else None,
        rare=layout.get_names(np.flatnonzero(moment_batch.is_rare[0] & ~layout.build_mask(layout.focus))),
        is_saturated=dataset.is_saturated,
        constant_columns=dataset.constant_columns,
        absorbed_factors=layout.absorbed,
        absorbed_rank=dataset.fixed_effects.rank if dataset.fixed_effects else 0,
        absorbed=_compute_absorbed_fractions(moment_batch),
        **dataset.provenance,
    )
    if diagnosis.is_saturated:
        return assign_verdicts(replace(_add_near_duplicates(diagnosis, dataset), cautions=diagnosis.notices), dataset)
    diagnosis, fit = add_estimates(diagnosis, dataset) if dataset.has_target else (diagnosis, None)
    diagnosis = assign_verdicts(_add_dependencies(diagnosis, dataset, space, fit), dataset)
    if fit is None:
        return diagnosis
    return replace(diagnosis, joint_tests=run_joint_tests(diagnosis, space, fit.coefficients, fit.default_covariance))


def _add_near_duplicates(diagnosis: Diagnosis, dataset: Dataset) -> Diagnosis:
    """Return `diagnosis` with the clusters of near-duplicate columns, largest first, unless that is too costly."""
    from scipy.special import betainc

    column_count, degrees_of_freedom = len(diagnosis.columns), max(dataset.row_count - 2, 1)
    expected_matches = column_count * betainc(degrees_of_freedom / 2, 0.5, 1 - NEAR_DUPLICATE_CORRELATION**2)
    if column_count > _MAX_CLUSTERED_COLUMNS or (expected_matches > 1 and column_count > _MAX_ALWAYS_CLUSTERED_COLUMNS):
        return replace(diagnosis, not_computed=("near-duplicates",))
    groups = sorted(dataset.correlations.find_clusters(NEAR_DUPLICATE_CORRELATION), key=len, reverse=True)
    return replace(diagnosis, near_duplicates=[dataset.layout.get_names(group) for group in groups if len(group) > 1])


def _compute_absorbed_fractions(moment_batch: MomentBatch) -> dict[str, float]:
    """Return the fraction of each column's variance that the absorbed effects explain. Empty if there are none."""
    if moment_batch.unabsorbed_statistics is None:
        return {}
    remaining_fraction = np.square(
        moment_batch.sd * invert_nonzero(compute_sd_and_rms(moment_batch.unabsorbed_statistics)[0])
    )[0, :-1]
    return dict(zip(moment_batch.layout.columns, np.maximum(1 - remaining_fraction, 0).round(12).tolist()))


def _add_dependencies(diagnosis: Diagnosis, dataset: Dataset, space: RowSpace, fit: UnpenalisedFit | None) -> Diagnosis:
    """Return `diagnosis` with the dependencies and all findings that derive from them or from the rows."""
    moment_batch = dataset.moment_batch
    diagnosis, has_high_leverage_rows = add_row_diagnostics(diagnosis, dataset, fit)
    dependencies = rank_dependencies(find_dependencies(moment_batch, dataset, has_high_leverage_rows), dataset)
    estimates = (fit.coefficients, fit.default_covariance) if fit else None
    lag_sets = find_lag_sets(dataset, dependencies)
    # Otherwise a new row's information would depend on its absorbed effects or on its predicted value.
    can_suggest = dataset.family.is_gaussian and not dataset.fixed_effects
    # For a series and its lags, the sum of the coefficients is more informative than the group's combinations.
    groups = [
        replace(group, combinations=()) if any(set(group.columns) <= set(lag_set) for lag_set in lag_sets) else group
        for group in find_collinear_groups(moment_batch, space, dependencies, estimates, dataset.effect_scale)
    ]
    condition_indices, proportions = compute_belsley_diagnostics(moment_batch, space.rank)
    return replace(
        diagnosis,
        dependencies=deduplicate_dependencies(dependencies),
        curves=estimate_curves(dataset, diagnosis.estimable, *estimates) if estimates else [],
        groups=groups,
        lag_sums=compute_lag_sums(lag_sets, dataset.layout, Estimability(space).is_estimable, estimates),
        suggestions=suggest_rows(dataset, space, [d for d in dependencies if d.is_major], diagnosis.residual_sd)
        if can_suggest
        else [],
        weak_directions=find_weak_directions(moment_batch),
        condition_indices=condition_indices,
        variance_proportions=proportions,
        not_computed=() if dataset.has_rows else ("influential rows", "autocorrelation", "refinement"),
    )
