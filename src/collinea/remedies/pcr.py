"""Principal components regression, and what it shares with partial least squares."""

from dataclasses import dataclass

import numpy as np

from collinea.core.arrays import FloatArray, invert_nonzero
from collinea.core.moment_batch import MomentBatch
from collinea.core.penalty import Penalty
from collinea.errors import require_count
from collinea.remedies.base import FitResult, Remedy, Trait
from collinea.remedies.parameter import GRID_SIZE, Hyperparameter, Setting, validate_setting
from collinea.text import format_count

_LIKELIHOOD_CONSECUTIVE_COUNTS = 20
"""Consecutive counts to try before as many geometrically spaced ones. With a likelihood, each needs its own fit."""


@dataclass(frozen=True, repr=False)
class ComponentRemedy(Remedy):
    """Base class of the remedies that fit the first `k` components."""

    traits = Trait.USES_COMPONENTS | Trait.FILTERS_SPECTRUM

    k: Setting = None

    def __post_init__(self) -> None:
        self._set_fields(k=validate_setting("k", self.k, lambda value: require_count("k", value, 0)))

    @property
    def parameter(self) -> Hyperparameter:
        return Hyperparameter("k", self.k, is_count=True)


def compute_max_components(moment_batch: MomentBatch) -> int:
    """Return an upper bound, at least 1, on the rank of every training set, without a decomposition."""
    column_count = int(moment_batch.active_column_count.max())
    return max(1, min(column_count, moment_batch.moments.max_factor_rows - moment_batch.layout.has_intercept))


def build_unused_component_notes(requested_count: float, used_count: int) -> list[str]:
    if used_count >= requested_count:
        return []
    verb = "was" if used_count == 1 else "were"
    return [
        f"Only {format_count(used_count, 'component')} of the {requested_count:g} asked for {verb} used: "
        "more add nothing."
    ]


@dataclass(frozen=True, repr=False)
class PCR(ComponentRemedy):
    """The unpenalised fit on the first `k` principal components.

    Args:
        k: The number of components: a number, several to tune on, or None to tune it.

    Example:
        >>> import collinea as cl
        >>> model = cl.fit(cl.datasets.diabetes(), "target", cl.PCR(4))
        >>> model.components.explained_variance.round(2)
        array([0.4 , 0.15, 0.12, 0.1 ])
    """

    name = "pcr"
    title = "PCR"

    @property
    def parameter(self) -> Hyperparameter:
        # The default grid already reaches the rank.
        return super().parameter._replace(is_extendable=False)

    def _build_default_grid(self, moment_batch: MomentBatch) -> FloatArray:
        max_components = compute_max_components(moment_batch)
        consecutive_count = _LIKELIHOOD_CONSECUTIVE_COUNTS if moment_batch.likelihood else GRID_SIZE
        counts = np.arange(1.0, min(max_components, 2 * consecutive_count) + 1)
        if max_components > 2 * consecutive_count:
            counts = np.unique(
                np.append(
                    counts[:consecutive_count],
                    np.geomspace(consecutive_count + 1, max_components, consecutive_count).round(),
                )
            )
        return np.tile(counts, (len(moment_batch), 1))

    def solve_path(self, moment_batch: MomentBatch, grid: FloatArray) -> FloatArray:
        if moment_batch.likelihood:
            directions = moment_batch.spectrum.compute_row_space_basis(True)[:, : int(grid.max())]
            return moment_batch.likelihood.fit_path(
                moment_batch, Penalty(unpenalised_directions=directions, direction_counts=grid)
            )
        return moment_batch.spectrum.apply_filter_factors(_compute_filter_factors(moment_batch, grid))

    def build_fit_result(self, moment_batch: MomentBatch, grid: FloatArray) -> FitResult:
        return _PCRFitResult(self, moment_batch, grid)


def _compute_filter_factors(moment_batch: MomentBatch, grid: FloatArray) -> FloatArray:
    """Return 1 for each retained component and 0 for the others, training sets × settings × directions."""
    is_nonzero = moment_batch.spectrum.singular_values > 0
    component_numbers = np.where(is_nonzero, np.cumsum(is_nonzero, axis=1), np.inf)
    return (component_numbers[:, None] <= grid[:, :, None]).astype(np.float64)


class _PCRFitResult(FitResult):
    @property
    def filter_factors(self) -> FloatArray:
        return _compute_filter_factors(self.moment_batch, self.grid)[0]

    @property
    def components(self) -> FloatArray:
        """The components, each signed so that its largest standardised loading is positive."""
        components = self.moment_batch.spectrum.compute_row_space_basis(True)[0, : int(self.setting)]
        largest_indices = np.abs(components * invert_nonzero(self.moment_batch.inverse_scale[0])).argmax(axis=1)
        return components * np.sign(components[np.arange(len(components)), largest_indices])[:, None]

    def _get_min_eigenvalue(self, eigenvalues: FloatArray) -> FloatArray:
        return eigenvalues[np.clip(self.grid[0].astype(np.int64), 1, np.count_nonzero(eigenvalues)) - 1]

    def _build_notes(self) -> list[str]:
        singular_values = self.moment_batch.spectrum.singular_values[0]
        singular_values, k = singular_values[singular_values > 0], int(self.setting)
        if 0 < k < len(singular_values) and singular_values[k] > (1 - 1e-9) * singular_values[k - 1]:
            return [f"Components {k} and {k + 1} are equally strong, so the first {k} are not unique."]
        return build_unused_component_notes(k, len(singular_values))
