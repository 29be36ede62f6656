"""Shared base of ridge, the lasso and the elastic net: the penalty `lam` and the unpenalised columns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from collinea.core.arrays import BoolArray, FloatArray, invert_nonzero
from collinea.core.layout import Layout
from collinea.core.moment_batch import MomentBatch
from collinea.core.partial_regression import compute_partial_regression
from collinea.core.spectrum import compute_rank_tolerance
from collinea.errors import require_number
from collinea.options import parse_column_names
from collinea.remedies.bounds import BoundableRemedy
from collinea.remedies.least_squares import compute_estimable_directions
from collinea.remedies.parameter import Hyperparameter, Setting, validate_setting


def build_unpenalised_mask(layout: Layout, keep: Sequence[str]) -> BoolArray:
    """Return a mask of the columns in `keep` or in focus. Absorbed factors in `keep` are accepted and ignored."""
    return layout.build_mask([*(name for name in keep if name not in layout.absorbed), *layout.focus])


@dataclass(frozen=True)
class PartialledProblem:
    """The fully penalised problem that remains after the unpenalised columns are partialled out."""

    residual_batch: MomentBatch
    is_partialled: BoolArray
    slopes: FloatArray | None = None
    """Regression of `[X y]` on the partialled columns: training sets × partialled columns × (columns + 1)."""
    rank: int = 0
    """Rank of the partialled columns in the first training set."""

    @staticmethod
    def from_moment_batch(moment_batch: MomentBatch, remedy: PenalisedRemedy) -> PartialledProblem:
        is_partialled = remedy.get_unpenalised_mask(moment_batch.layout)
        bounds = remedy.build_bounds(moment_batch.layout)
        # Columns that stay in the bounded problem cannot be partialled out.
        is_partialled = is_partialled & ~bounds.is_unpenalised if bounds else is_partialled
        if not is_partialled.any():
            return PartialledProblem(moment_batch, is_partialled)
        partialled = compute_partial_regression(moment_batch, np.append(is_partialled, False))
        # A column in the span of the partialled ones leaves only rounding error, proportional to the terms subtracted.
        magnitudes = (
            moment_batch.column_rms
            + (moment_batch.column_rms[:, None, is_partialled] @ np.abs(partialled.slopes[..., :-1]))[:, 0]
        )
        residual_batch = replace(moment_batch.replace_factor(partialled.residual_factor), column_rms=magnitudes)
        residual_sd = np.sqrt(
            residual_batch.moments.sum_of_squares[:, :-1] * invert_nonzero(moment_batch.weight_sum)[:, None]
        )
        residual_batch = residual_batch.exclude_columns(
            is_partialled
            | (residual_sd <= compute_rank_tolerance(magnitudes, moment_batch.sd[:, :-1], int(is_partialled.sum())))
        )
        # A likelihood fits the unpenalised columns jointly with the others.
        if moment_batch.likelihood:
            residual_batch = replace(
                residual_batch,
                likelihood=moment_batch.likelihood.with_unpenalised_directions(
                    compute_estimable_directions(moment_batch.exclude_columns(~is_partialled))
                ),
            )
        return PartialledProblem(residual_batch, is_partialled, partialled.slopes, int(partialled.rank[0]))

    def fill_unpenalised_coefficients(self, coefficients: FloatArray, with_target: bool = True) -> FloatArray:
        """Set the unpenalised entries of `coefficients`, in place, to their least-squares values given the others.

        Pass `with_target=False` for directions, which have no contribution from the target.
        """
        if self.slopes is not None and not self.residual_batch.likelihood:
            target_slopes = self.slopes[:, None, :, -1] if with_target else 0.0
            coefficients[..., self.is_partialled] = target_slopes - coefficients @ self.slopes[..., :-1].mT
        return coefficients


@dataclass(frozen=True, repr=False)
class PenalisedRemedy(BoundableRemedy):
    """Base class that partials out the unpenalised columns. Subclasses solve the fully penalised remainder."""

    lam: Setting = None
    # Each subclass declares this field itself, to control its position in the signature.
    if TYPE_CHECKING:

        @property
        def keep(self) -> Sequence[str]: ...

    def __post_init__(self) -> None:
        super().__post_init__()
        lam = validate_setting("lam", self.lam, lambda value: require_number("lam", value, 0))
        self._set_fields(lam=lam, keep=parse_column_names("keep", self.keep))

    @property
    def parameter(self) -> Hyperparameter:
        return Hyperparameter("lam", self.lam)

    def get_unpenalised_mask(self, layout: Layout) -> BoolArray:
        return build_unpenalised_mask(layout, self.keep)

    def _build_default_grid(self, moment_batch: MomentBatch) -> FloatArray:
        return self._build_penalty_grid(PartialledProblem.from_moment_batch(moment_batch, self).residual_batch)

    def solve_path(self, moment_batch: MomentBatch, grid: FloatArray) -> FloatArray:
        partialled_problem = PartialledProblem.from_moment_batch(moment_batch, self)
        return partialled_problem.fill_unpenalised_coefficients(
            self._solve_penalised_path(partialled_problem.residual_batch, grid)
        )

    def _build_penalty_grid(self, moment_batch: MomentBatch) -> FloatArray:
        raise NotImplementedError

    def _solve_penalised_path(self, moment_batch: MomentBatch, grid: FloatArray) -> FloatArray:
        raise NotImplementedError
