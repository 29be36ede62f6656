"""The coefficient path of a remedy over its grid of settings."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from collinea.core.arrays import FloatArray
from collinea.core.moment_batch import MomentBatch
from collinea.core.rowspace import RowSpace
from collinea.diagnosis.combinations import find_collinear_groups
from collinea.diagnosis.dependencies import find_dependencies
from collinea.parallel import resumable_cached_property
from collinea.problem.base import Problem
from collinea.problem.correlations import Correlations
from collinea.remedies.base import FitResult, Remedy
from collinea.result import DataResult
from collinea.text import format_compact_number, format_linear_combination

_MAX_REFINED_SIGN_FLIPS = 200
_BISECTION_STEPS = 40


@dataclass(frozen=True)
class GroupPath:
    """Two linear combinations of a collinear group's standardised coefficients, at each value of a path."""

    columns: tuple[str, ...]
    determined_label: str
    determined: FloatArray
    """The combination along the group's strongest direction. It barely changes until the penalty is large."""
    weak_label: str
    weak: FloatArray
    """The combination along the group's weakest direction, which the remedy determines."""


@dataclass(frozen=True, repr=False, eq=False)
class Path(DataResult):
    """A remedy's fits along its grid. `coef` and `coef_std` have shape (values, columns).

    Attributes:
        values: The settings.
        coef, coef_std, intercept, terms: The fit at each setting, and its count of nonzero coefficients.
        degrees_of_freedom, condition_number, filter_factors: The amount of shrinkage at each setting.
        knots: For the lasso, where columns enter and leave.
        sign_flips: Where each coefficient changes sign.
        combinations: The best and the worst determined combination of each collinear group.

    Example:
        >>> import collinea as cl
        >>> cl.path(cl.datasets.diabetes(), "target", cl.PCR([1, 5])).coef.shape
        (2, 10)
    """

    remedy: Remedy
    moment_batch: MomentBatch
    """The moments of all rows, from which attributes are computed on demand. A pickle omits it and `fit_result`."""
    fit_result: FitResult
    is_saturated: bool = False

    def __getstate__(self) -> dict[str, Any]:
        """Return every cached property in place of `moment_batch` and `fit_result`, which refer to the rows."""
        names = [name for name, attribute in vars(Path).items() if isinstance(attribute, cached_property)]
        computed = {name: getattr(self, name) for name in names}
        return super().__getstate__() | computed | {"moment_batch": None, "fit_result": None}

    @cached_property
    def columns(self) -> tuple[str, ...]:
        return self.moment_batch.layout.columns

    def _restore_grid_order(self, grid_values: Any) -> Any:
        """Reorder `grid_values` from the solver's order to the order in which the user gave the settings."""
        return None if grid_values is None else grid_values[self.remedy.parameter.compute_input_order(len(grid_values))]

    @cached_property
    def values(self) -> FloatArray:
        return self.remedy.parameter.cast_values(self._restore_grid_order(self.fit_result.grid[0]))

    @resumable_cached_property
    def coef(self) -> FloatArray:
        return self._restore_grid_order(self.fit_result.coefficients)

    @cached_property
    def coef_std(self) -> FloatArray:
        return self.coef * self.moment_batch.sd[0, :-1]

    @resumable_cached_property
    def intercept(self) -> FloatArray:
        return self._restore_grid_order(self.fit_result.intercepts) * (not self.moment_batch.layout.absorbed)

    @property
    def terms(self) -> np.ndarray:
        """The number of nonzero coefficients at each value."""
        return np.count_nonzero(self.coef, axis=1)

    @resumable_cached_property
    def filter_factors(self) -> FloatArray | None:
        """The fraction of least squares kept, with shape (values, directions), strongest first. None for the lasso."""
        return self._restore_grid_order(self.fit_result.filter_factors)

    @resumable_cached_property
    def degrees_of_freedom(self) -> FloatArray:
        """The effective degrees of freedom at each value, excluding the intercept."""
        return self._restore_grid_order(self.fit_result.degrees_of_freedom)

    @resumable_cached_property
    def condition_number(self) -> FloatArray:
        """The ratio of the extreme eigenvalues of the matrix that the fit inverts, including the penalty."""
        return self._restore_grid_order(self.fit_result.condition_number)

    @resumable_cached_property
    def knots(self) -> FloatArray | None:
        """For the lasso: the exact penalties at which a column enters or leaves, in descending order."""
        return self.fit_result.knots

    @resumable_cached_property
    def sign_flips(self) -> dict[str, list[float]]:
        """For each coefficient that changes sign, the values at which it takes the new sign as shrinkage decreases."""
        signs, grid = np.sign(np.nan_to_num(self.fit_result.coefficients)), self.fit_result.grid[0]
        last_nonzero_index = np.maximum.accumulate(np.where(signs != 0, np.arange(len(grid))[:, None], 0), axis=0)
        steps, columns = np.nonzero(signs[1:] * np.take_along_axis(signs, last_nonzero_index, axis=0)[:-1] < 0)
        before, after = grid[steps], grid[steps + 1]
        can_bisect = (
            not self.remedy.parameter.is_count
            and 0 < len(steps) <= _MAX_REFINED_SIGN_FLIPS
            and not self.moment_batch.is_wide
        )
        can_bisect = can_bisect and self.moment_batch.likelihood is None  # a likelihood's rows may be gone
        for _ in range(_BISECTION_STEPS if can_bisect else 0):
            midpoints = (before + after) / 2
            order = np.argsort(-midpoints)
            coefficients = self.fit_result.replace_grid(midpoints[None, order]).coefficients
            has_flipped = np.sign(coefficients[np.argsort(order), columns]) == signs[steps + 1, columns]
            before, after = np.where(has_flipped, before, midpoints), np.where(has_flipped, midpoints, after)
        flips: dict[str, list[float]] = {}
        for j, value in zip(columns.tolist(), after.tolist()):
            flips.setdefault(self.columns[j], []).append(value)
        return flips

    @resumable_cached_property
    def combinations(self) -> list[GroupPath]:
        """For each collinear group, the paths of its best and its worst determined combination."""
        moment_batch, paths = self.moment_batch, []
        dependencies = [] if self.is_saturated else find_dependencies(moment_batch)
        for group in (
            find_collinear_groups(moment_batch, RowSpace.from_moment_batch(moment_batch), dependencies, None)
            if dependencies
            else ()
        ):
            column_indices = np.array([moment_batch.layout.index_by_name[name] for name in group.columns])
            vectors = np.linalg.eigh(Correlations.from_moment_batch(moment_batch).compute_matrix(column_indices))[1].T[
                [-1, 0]
            ]
            vectors = np.round(vectors / vectors[[0, 1], np.abs(vectors).round(9).argmax(axis=1), None], 2)
            labels = [
                format_linear_combination(
                    [term for term in zip(group.columns, vector) if term[1]], format_compact_number, 6
                )
                for vector in vectors
            ]
            determined, weak = vectors @ self.coef_std[:, column_indices].T
            paths.append(GroupPath(group.columns, labels[0], determined, labels[1], weak))
        return paths

    def as_columns(self) -> Mapping[str, Any]:
        name = self.remedy.parameter.name or "value"
        return {f"({name})" if name in self.columns else name: self.values, **dict(zip(self.columns, self.coef.T))}

    def as_fields(self) -> Mapping[str, Any]:
        return {
            "method": self.remedy.name,
            **self._get_fields("columns values intercept coef coef_std terms degrees_of_freedom condition_number"),
            **self._get_fields("filter_factors knots sign_flips combinations ledger"),
        }


def compute_path(problem: Problem, remedy: Remedy, grid: FloatArray | None = None) -> Path:
    """Fit `remedy` at each setting of `grid`, which has shape (1, values) and defaults to the proposed grid."""
    fit_result = problem.describe_fit(remedy, problem.propose_grid(remedy) if grid is None else grid)
    dataset = problem.dataset
    _ = fit_result.reduced_slopes  # solve now, while the caller's thread and progress settings apply
    return Path(remedy, problem.moment_batch, fit_result, dataset.is_saturated, **dataset.provenance)
