"""Standard collinearity measures: variance inflation factors, weak directions and Belsley's diagnostics."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from collinea.core.arrays import EPSILON, BoolArray, FloatArray, compute_thin_svd
from collinea.core.moment_batch import MomentBatch
from collinea.core.rowspace import RowSpace

HIGH_VIF = 5.0
"""The stricter of the two usual rules of thumb, 5 and 10: an R² of 0.8 on the other columns."""
SMALL_EFFECT = 0.1
"""Cohen's small effect: the change in the target, in standard deviations, per standard deviation of a column."""
MAX_RELATIVE_HALF_WIDTH = 0.5
"""An estimate is precise if its interval's half-width is at most this fraction of its magnitude."""
_MAX_WEAK_EIGENVALUE = 0.1
"""The smaller eigenvalue of a pair of columns whose VIF is about `HIGH_VIF`."""
_MIN_RELATIVE_LOADING = 0.2


class VarianceInflation(NamedTuple):
    by_term: dict[str, float]
    """Each term's VIF, generalised for a factor as by Fox and Monette."""
    by_column: FloatArray
    """Each column's VIF. A level has its `between_variables` value, since levels are correlated by construction."""
    between_variables: FloatArray
    """Each coefficient's variance, relative to a model with only the columns of its own variable."""

    def replace_infinite(self, other: VarianceInflation) -> VarianceInflation:
        """Return a copy in which each infinite VIF is replaced by the corresponding value of `other`."""
        by_term = {term: vif if vif < np.inf else other.by_term[term] for term, vif in self.by_term.items()}
        return VarianceInflation(
            by_term, *(np.where(values < np.inf, values, fallbacks) for values, fallbacks in zip(self[1:], other[1:]))
        )


def compute_variance_inflation(
    moment_batch: MomentBatch, space: RowSpace, estimable: BoolArray, centred: bool
) -> VarianceInflation:
    """Return the VIFs, which are infinite for columns outside the mask `estimable`.

    The pseudo-inverse gives the correct variance of every estimable coefficient, so an exact dependency does not affect
    the other columns. `centred` requests centred VIFs even if the layout has no intercept.
    """
    layout = moment_batch.layout
    if not estimable.any():
        return VarianceInflation(dict.fromkeys(layout.terms, np.inf), *np.full((2, len(estimable)), np.inf))
    gram_root, inverse_root = space.basis * space.singular_values[:, None], space.basis / space.singular_values[:, None]
    column_root, variance = gram_root, np.where(estimable, np.square(inverse_root).sum(axis=0), np.inf)
    if centred and not layout.has_intercept:
        column_root = moment_batch.statistics.factor[0, :, :-1] * moment_batch.to_standardised().factor_scaling[0]
    column_vif = np.maximum(np.where(estimable, np.square(column_root).sum(axis=0), 1.0) * variance, 1.0)
    between_variables = column_vif.copy()
    for variable in dict.fromkeys(layout.variable_by_column.values()):
        if len(variable_columns := list(variable.columns)) > 1:
            isolated_variance = np.square(np.linalg.pinv(gram_root[:, variable_columns], rcond=1e-12)).sum(axis=1)
            between_variables[variable_columns] = np.maximum(
                variance[variable_columns] / np.where(isolated_variance > 0, isolated_variance, 1.0), 1.0
            )
    by_column = np.where(layout.is_factor_column, between_variables, column_vif)

    def compute_term_vif(columns: tuple[int, ...]) -> float:
        if len(columns) == 1 or not estimable[list(columns)].all():
            return float(by_column[list(columns)].max())
        log_volume = sum(
            np.log(np.linalg.svd(root[:, columns], compute_uv=False) + 1e-300).sum()
            for root in (column_root, inverse_root)
        )
        return max(1.0, float(np.exp(min(2 * log_volume, 700))))

    return VarianceInflation(
        {term: compute_term_vif(columns) for term, columns in layout.terms.items()}, by_column, between_variables
    )


@dataclass(frozen=True)
class WeakDirection:
    """An eigenvector of the standardised columns with a small, nonzero eigenvalue."""

    eigenvalue: float
    loadings: dict[str, float]
    """The largest loadings, by column name."""


def find_weak_directions(moment_batch: MomentBatch, max_count: int = 10) -> list[WeakDirection]:
    """Return up to `max_count` weak directions, weakest first. Exact dependencies (zero eigenvalues) are omitted."""
    spectrum = moment_batch.to_standardised().spectrum
    eigenvalues = spectrum.eigenvalues[0]
    directions = []
    for k in np.flatnonzero((eigenvalues > 0) & (eigenvalues < _MAX_WEAK_EIGENVALUE))[::-1][:max_count]:
        vector = spectrum.basis[0, k]
        main_indices = [
            j for j in np.argsort(-np.abs(vector))[:8] if abs(vector[j]) >= _MIN_RELATIVE_LOADING * np.abs(vector).max()
        ]
        loadings = {
            moment_batch.layout.columns[j]: float(vector[j] * np.sign(vector[main_indices[0]])) for j in main_indices
        }
        directions.append(WeakDirection(float(eigenvalues[k]), loadings))
    return directions


def compute_belsley_diagnostics(moment_batch: MomentBatch, rank: int) -> tuple[FloatArray, FloatArray]:
    """Return the ascending condition indices and the variance-decomposition proportions.

    The proportions have one row per index, and one column for the intercept, if any, and for each predictor.
    """
    design = moment_batch.statistics.factor[0, :, :-1] * (moment_batch.sd[0, :-1] > 0)
    design = np.vstack([np.sqrt(moment_batch.weight_sum) * moment_batch.mean[0, :-1], design])
    if moment_batch.layout.has_intercept:
        design = np.column_stack([np.sqrt(moment_batch.weight_sum) * np.eye(len(design), 1), design])
    norms = np.linalg.norm(design, axis=0)
    design = np.pad(design / np.where(norms > 0, norms, 1.0), ((0, max(0, len(norms) - len(design))), (0, 0)))
    _, singular_values, basis = compute_thin_svd(design)
    is_exact = np.arange(len(singular_values)) >= rank + moment_batch.layout.has_intercept
    singular_values = np.maximum(singular_values, EPSILON * singular_values[0])
    # A column in an exact dependency has all of its variance attributed to it, and any other column has none.
    is_involved = np.square(basis[is_exact]).sum(axis=0) > 1e-16
    proportions = np.square(basis) * np.where(is_involved, is_exact[:, None], (~is_exact / singular_values**2)[:, None])
    return np.where(is_exact, np.inf, singular_values[0] / singular_values), proportions / proportions.sum(axis=0)


def compute_effective_rank(eigenvalues: FloatArray, variance_fraction: float = 0.95) -> int:
    """Return the number of leading `eigenvalues` (in descending order) that hold `variance_fraction` of their sum."""
    return int(np.searchsorted(np.cumsum(eigenvalues), variance_fraction * eigenvalues.sum() * (1 - 1e-12))) + 1


def is_interval_too_wide(value: FloatArray, interval: FloatArray, step: FloatArray) -> BoolArray:
    """Return whether each interval is wide relative to both its estimate and a small effect.

    `step` is a typical change in the column, divided by the target's sd.
    """
    half_width = interval[..., 1] - value
    return ~((half_width <= MAX_RELATIVE_HALF_WIDTH * np.abs(value)) | (half_width * step <= SMALL_EFFECT))


def compute_typical_changes(moment_batch: MomentBatch) -> FloatArray:
    """Return each column's sd, or for an indicator 0.5: it changes by 1 however rare it is, like a balanced one."""
    return np.where(moment_batch.is_indicator[0], 0.5, moment_batch.sd[0, :-1])
