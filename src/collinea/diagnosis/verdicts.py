"""Assignment of a verdict to each coefficient."""

import math
from dataclasses import replace

import numpy as np

from collinea.core.arrays import BoolArray, FloatArray
from collinea.diagnosis.diagnosis import Diagnosis
from collinea.diagnosis.measures import HIGH_VIF, compute_typical_changes, is_interval_too_wide
from collinea.problem.dataset import Dataset

_FAMILYWISE_ERROR_RATE = 0.01
"""Probability that any of a table's independent columns has a VIF that is attributed to collinearity."""


def assign_verdicts(diagnosis: Diagnosis, dataset: Dataset) -> Diagnosis:
    """Return `diagnosis` with its `verdicts` and `crowded` columns. "separated" and "unreliable" verdicts are kept."""
    is_chance_inflated = _is_inflated_by_chance(diagnosis, dataset)
    layout = dataset.layout
    is_too_wide = is_interval_too_wide(
        diagnosis.coef, diagnosis.interval, compute_typical_changes(dataset.moment_batch) / dataset.effect_scale
    )
    is_entangled = (diagnosis.inflation.between_variables >= HIGH_VIF) & ~is_chance_inflated & is_too_wide
    # If a column is entangled with a factor, so is each of the factor's levels whose interval is too wide.
    is_entangled |= is_too_wide & layout.build_mask(
        name
        for d in diagnosis.ties
        if not d.exact and is_entangled[layout.index_by_name[d.subject]]
        for name in d.factor_by_level
    )
    low, high = diagnosis.interval.T
    existing_verdicts = np.array([diagnosis.verdicts.get(name, "") for name in diagnosis.columns])
    verdicts = np.select(
        [~diagnosis.estimable, existing_verdicts != "", is_entangled, ~((low > 0) | (high < 0))],
        ["not estimable", existing_verdicts, "entangled", "imprecise"],
        "determined",
    )
    # Only an exact dependency can be judged without a target.
    verdict_pairs = zip(diagnosis.columns, verdicts.tolist())
    return replace(
        diagnosis,
        verdicts={name: verdict for name, verdict in verdict_pairs if diagnosis.target or verdict == "not estimable"},
        crowded=dataset.layout.get_names(np.flatnonzero(is_chance_inflated)),
    )


def _is_inflated_by_chance(diagnosis: Diagnosis, dataset: Dataset) -> BoolArray:
    """Return a mask of the high VIFs that no dependency explains and that the small row count does."""
    from scipy.special import betaincinv

    vif: FloatArray = diagnosis.inflation.between_variables
    rank, residual_df = diagnosis.rank, dataset.sample_size - dataset.nuisance_df - diagnosis.rank + 1
    if diagnosis.is_saturated or rank < 2 or not (vif >= HIGH_VIF).any():
        return np.zeros(len(vif), dtype=bool)
    # The tolerance (1/VIF) of an independent Gaussian column has a beta distribution.
    min_tolerance = betaincinv(residual_df / 2, (rank - 1) / 2, _FAMILYWISE_ERROR_RATE / rank)
    is_collinear = dataset.layout.build_mask(
        name for dependency in diagnosis.dependencies for name in dependency.columns
    )
    return (vif >= HIGH_VIF) & (vif < (1 / min_tolerance if min_tolerance > 0 else math.inf)) & ~is_collinear
