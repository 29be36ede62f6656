"""The interface between remedies and non-Gaussian likelihoods: a coefficient subspace and its penalty."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from collinea.core.arrays import FloatArray, IntArray
from collinea.families import Family


@dataclass(frozen=True)
class Penalty:
    """A penalised problem, computed once from the columns under the user's weights.

    The first axis of each array indexes training sets. The objective is half the mean deviance, plus
    `l1_penalties`·‖b‖₁ + `l2_penalties`·‖b‖²/2 over the penalised coordinates b.
    """

    unpenalised_directions: FloatArray | None = None
    """Unpenalised directions × columns, in original units. Their fitted values are approximately orthonormal."""
    direction_counts: FloatArray | None = None
    """For each setting, the number of `unpenalised_directions` in use. Non-decreasing."""
    column_scale: FloatArray | None = None
    """Each column's slope is its penalised coordinate times this."""
    penalised_directions: FloatArray | None = None
    """Penalised directions × columns; an alternative to `column_scale`."""
    l1_penalties: FloatArray | None = None
    l2_penalties: FloatArray | None = None
    max_terms: int | None = None
    """The fit is NaN from the first setting that has more terms than this."""
    prior_rows: FloatArray | None = None
    """Pseudo-observations: multipliers of the slopes, then a target. Half their squared error is added to the loss."""
    is_firth: bool = False
    bounds: FloatArray | None = None
    """Lower and upper bounds, 2 × coordinates: those of `unpenalised_directions`, then those of `column_scale`.

    Requires `l1_penalties`, which may be zero.
    """


class Likelihood(Protocol):
    """The row-level data and loss behind a `MomentBatch`, for a binomial or Poisson target."""

    @property
    def family(self) -> Family: ...

    @property
    def null_irls_weight(self) -> float:
        """The target's variance under a model with no slopes, which scales the Gram matrix into a Hessian."""

    def fit_path(self, moment_batch: Any, penalty: Penalty) -> FloatArray:
        """Return fits of shape (training sets, settings, slopes + intercept); NaN where no finite estimate exists."""

    def compute_gradient(self, moment_batch: Any, fits: FloatArray | None = None) -> FloatArray:
        """Return each standardised column's covariance with the residuals of `fits` (default: the null fit)."""

    def build_quadratic_approximation(self, moment_batch: Any, fit: FloatArray) -> Any:
        """Return a Gaussian batch of one, with the same scaling, whose MSE is the mean deviance near `fit`."""

    def compute_working_grams(
        self, moment_batch: Any, fits: FloatArray, set_indices: IntArray, columns: list[IntArray]
    ) -> list[FloatArray]:
        """Return, for each of `set_indices`, the IRLS-weighted Gram matrix of its `columns` at its fit."""

    def with_unpenalised_directions(self, directions: FloatArray) -> Likelihood:
        """Return a copy in which every fit includes `directions`, unpenalised."""

    def transform_columns(self, transform: Callable[[FloatArray], FloatArray]) -> Likelihood:
        """Return a copy with transformed columns. `transform` must be linear along the last axis, and picklable."""
