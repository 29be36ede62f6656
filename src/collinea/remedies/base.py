"""The remedy interface: propose a grid for a `MomentBatch`, solve along the grid, and describe the fit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from enum import Flag, auto
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from collinea.core.arrays import BoolArray, FloatArray
from collinea.core.layout import Layout
from collinea.core.moment_batch import MomentBatch
from collinea.core.rowspace import Estimability, RowSpace
from collinea.errors import build_unknown_name_error
from collinea.remedies.parameter import NO_HYPERPARAMETER, Hyperparameter
from collinea.text import format_compact_number


class Trait(Flag):
    """Properties of a remedy, which advice and reports query."""

    NONE = 0
    HAS_VALID_P_VALUES = auto()
    """It applies no penalty and changes no columns, so its p-values are valid."""
    HAS_GROUPING_EFFECT = auto()
    """It divides an effect evenly among collinear columns."""
    SELECTS_COLUMNS = auto()
    """The target decides which coefficients are zero."""
    FILTERS_SPECTRUM = auto()
    """It scales the least-squares solution along each direction by a filter factor, and drops no column."""
    USES_COMPONENTS = auto()
    """It fits a few components."""
    CHANGES_COLUMNS = auto()
    """It drops or combines columns, which changes the meaning of the other coefficients."""
    REDUCES_BIAS = auto()
    """It removes the small-sample bias of maximum likelihood, and its intervals are valid."""
    SELECTS_WHOLE_VARIABLES = auto()
    """It selects all of a variable's columns or none, so the layout must map columns to variables."""


@dataclass(frozen=True, repr=False)
class Remedy:
    """A way of fitting. It is a value that never changes, and holds no data.

    Example:
        >>> import collinea as cl
        >>> cl.Ridge(keep=["a"]).replace_parameters(lam=0.1)
        Ridge(lam=0.1, keep=('a',))
        >>> isinstance(cl.PLS(), cl.Remedy)
        True
    """

    name: ClassVar[str]
    """Identifier used in dictionary keys, command-line flags and plot colours."""
    title: ClassVar[str]

    @property
    def traits(self) -> Trait:
        return Trait.NONE

    @property
    def parameter(self) -> Hyperparameter:
        return NO_HYPERPARAMETER

    @property
    def label(self) -> str:
        parameter = self.parameter
        if not parameter.name or not isinstance(parameter.value, int | float):
            return self.title
        return f"{self.title}, {parameter.name} {format_compact_number(float(parameter.value))}"

    @property
    def footnote(self) -> str:
        """Table footnote text for details that do not fit in `label`."""
        return ""

    def build_bound_array(self, layout: Layout) -> FloatArray | None:
        """Return the lower and upper coefficient bounds, 2 × columns, or None if there are none."""
        return None

    def get_unpenalised_mask(self, layout: Layout) -> BoolArray:
        """Return a mask of the columns that the penalty excludes."""
        return np.zeros(len(layout.columns), dtype=bool)

    def list_derived_columns(self, columns: Sequence[str]) -> tuple[tuple[str, str], ...]:
        """Return the (name, expression) of each extra column to compute before the rows are summarised."""
        return ()

    def propose_grid(self, moment_batch: MomentBatch) -> FloatArray:
        """Return the settings to try, training sets × settings, from the simplest fit to the most flexible."""
        parameter = self.parameter
        return (
            self._build_default_grid(moment_batch)
            if parameter.value is None
            else parameter.build_grid(len(moment_batch))
        )

    def _build_default_grid(self, moment_batch: MomentBatch) -> FloatArray:
        """Build the grid for a hyperparameter that the user left as None."""
        raise NotImplementedError

    def solve_path(self, moment_batch: MomentBatch, grid: FloatArray) -> FloatArray:
        """Return the coefficients in the user's units, training sets × settings × columns.

        If `moment_batch` has a `likelihood`, the intercept is appended as a last column.
        """
        raise NotImplementedError

    def build_fit_result(self, moment_batch: MomentBatch, grid: FloatArray) -> FitResult:
        """Return the result for a batch of one training set. Raise `InputError` if the fit would be meaningless."""
        return FitResult(self, moment_batch, grid)

    def __repr__(self) -> str:
        arguments = [
            f"{field.name}={getattr(self, field.name)!r}"
            for field in sorted(fields(self), key=lambda field: field.kw_only is True)
            if getattr(self, field.name) != field.default
        ]
        return f"{type(self).__name__}({', '.join(arguments)})"

    def replace_parameters(self, **changes: Any) -> Self:
        """Return a copy with some parameters changed. Those of a remedy in `then` are named like `then__lam`."""
        current = {field.name: getattr(self, field.name) for field in fields(self)}
        for name in changes.keys() - current.keys():
            if "then" not in current:
                raise build_unknown_name_error(name, current, f"parameter of {type(self).__name__}")
        inner_changes = {name.removeprefix("then__"): value for name, value in changes.items() if name not in current}
        changed = self._from_parameters(current | {name: value for name, value in changes.items() if name in current})
        return (
            changed.replace_parameters(then=changed.then.replace_parameters(**inner_changes))  # type: ignore[attr-defined]
            if inner_changes
            else changed
        )

    @classmethod
    def _from_parameters(cls, parameters: dict[str, Any]) -> Self:
        return cls(**parameters)

    def _set_fields(self, **values: Any) -> None:
        """Store validated values in the frozen dataclass during construction."""
        for name, value in values.items():
            object.__setattr__(self, name, value)


@dataclass(frozen=True)
class Smoother:
    """A linear fit to one training set, with filter factor `eigenvalue / (eigenvalue + lam)` along each direction."""

    eigenvalues: FloatArray
    """Infinite along a direction that is not penalised."""
    compute_directions: Callable[[], FloatArray]
    """Returns directions × columns, in the user's units, scaled so that their fitted values have mean square 1."""
    scores: FloatArray | None = None
    """For wide data, if available: those fitted values divided by √n, directions × rows of the factor."""


@dataclass(frozen=True, eq=False)
class FitResult:
    """Lazily computed properties of a remedy's fits along a grid, for one training set. Remedies subclass it."""

    remedy: Any
    """The remedy that solves the problem, after any columns were dropped or combined."""
    moment_batch: MomentBatch
    """The batch that `remedy` receives, after those changes."""
    grid: FloatArray
    index_positions: tuple[int, ...] = ()
    index_weights: FloatArray | None = None
    """After `Combine`: indices × original columns. `index_positions` gives the column that holds each index."""
    column_change_formatters: tuple[Callable[[FitResult], str], ...] = ()
    """One function per column change, which formats its note."""
    has_data_dependent_columns: bool = False
    """Whether the dropped columns depend on the data, so that leaving out a row requires a refit."""

    is_least_squares: ClassVar[bool] = False
    """Whether standard errors are valid, conditional on the columns."""

    @cached_property
    def reduced_slopes(self) -> FloatArray:
        """The slopes, settings × columns of `moment_batch`."""
        return self.reduced_solutions[:, : len(self.moment_batch.layout.columns)]

    @cached_property
    def reduced_solutions(self) -> FloatArray:
        """`reduced_slopes`, followed by the intercept if there is a likelihood, as `Remedy.solve_path` returns them."""
        return self.remedy.solve_path(self.moment_batch, self.grid)[0]

    @property
    def solutions(self) -> FloatArray:
        """`reduced_solutions` in the original columns, as `Problem.compute_losses` takes them."""
        return expand_index_coefficients(self.reduced_solutions, self.index_positions, self.index_weights)

    @property
    def intercepts(self) -> FloatArray:
        return (
            self.reduced_solutions[:, -1]
            if self.moment_batch.likelihood
            else self.moment_batch.compute_intercepts(self.reduced_slopes[None])[0]
        )

    @property
    def coefficients(self) -> FloatArray:
        """The slopes, settings × original columns."""
        slopes = expand_index_coefficients(self.reduced_slopes, self.index_positions, self.index_weights)
        return slopes + 0.0  # adding zero turns −0 into 0

    def replace_grid(self, grid: FloatArray) -> FitResult:
        return replace(self, grid=grid)

    @cached_property
    def estimability(self) -> Estimability:
        return Estimability(
            RowSpace.from_moment_batch(self.moment_batch),
            self.index_positions,
            self.index_weights,
            self.moment_batch.moments.mean[0, :-1],
        )

    @property
    def setting(self) -> float:
        """The effective setting of the first fit, which may differ from the requested one."""
        return float(self.grid[0, 0])

    @property
    def notes(self) -> list[str]:
        """Notes for the user about the first fit."""
        return [*(format_note(self) for format_note in self.column_change_formatters), *self._build_notes()]

    def _build_notes(self) -> list[str]:
        return []

    @property
    def smoother(self) -> Smoother | None:
        reduced_smoother = self._build_smoother()
        if reduced_smoother is None or self.index_weights is None:
            return reduced_smoother
        return Smoother(
            reduced_smoother.eigenvalues,
            lambda: expand_index_coefficients(
                reduced_smoother.compute_directions(), self.index_positions, self.index_weights
            ),
        )

    def _build_smoother(self) -> Smoother | None:
        return None

    @property
    def filter_factors(self) -> FloatArray | None:
        """Settings × directions: the fraction of the least-squares solution retained, or None if that is undefined."""
        return None

    @property
    def degrees_of_freedom(self) -> FloatArray:
        """The effective degrees of freedom at each setting, excluding the intercept. NaN where undefined."""
        factors = self.filter_factors
        return np.full(self.grid.shape[1], np.nan) if factors is None else factors.sum(axis=1)

    @property
    def penalties(self) -> tuple[FloatArray, FloatArray]:
        """The multipliers of ‖b‖² and of ‖b‖₁ in the objective, at each setting."""
        return 0 * self.grid[0], 0 * self.grid[0]

    @property
    def condition_number(self) -> FloatArray:
        """The ratio of the largest to the smallest eigenvalue of the matrix that each fit inverts."""
        # With a likelihood, it would require a Hessian for each setting.
        if self.moment_batch.likelihood:
            return np.full(self.grid.shape[1], np.nan)
        eigenvalues, ridges = np.sort(self.moment_batch.spectrum.eigenvalues[0])[::-1], self.penalties[0]
        with np.errstate(divide="ignore", invalid="ignore"):
            return (eigenvalues[0] + ridges) / (self._get_min_eigenvalue(eigenvalues) + ridges)

    def _get_min_eigenvalue(self, eigenvalues: FloatArray) -> Any:
        return (
            eigenvalues[self.moment_batch.active_column_count[0] - 1]
            if self.moment_batch.active_column_count[0] <= len(eigenvalues)
            else 0.0
        )

    @property
    def knots(self) -> FloatArray | None:
        """The exact settings at which a column enters or leaves, starting from the simplest fit."""
        return None

    @property
    def components(self) -> FloatArray | None:
        """The first fit's components, components × columns, scaled so that their scores are orthonormal."""
        return None

    @property
    def prior_share(self) -> FloatArray | None:
        return None

    @property
    def posterior(self) -> Posterior | None:
        return None

    @property
    def binding(self) -> dict[str, str]:
        """The columns whose bounds are binding in the first fit, each mapped to "lower" or "upper"."""
        return {}


class Posterior(NamedTuple):
    """The quantities from which the posterior covariance of a `Prior` fit is computed."""

    directions: FloatArray
    """Directions × columns, orthonormal under the combined per-row information of the data and the priors."""
    noise_sd: float
    prior_rows: FloatArray
    """Priors × columns: each prior's weights on the slopes, times `noise_sd` divided by the prior's sd."""


def expand_index_coefficients(
    coefficients: FloatArray, index_positions: tuple[int, ...], index_weights: FloatArray | None
) -> FloatArray:
    """Convert coefficients of indices and other columns to coefficients of the original columns.

    `index_weights` is indices × columns, and `index_positions` gives the column that holds each index. A NaN
    index coefficient propagates only to the columns in that index.
    """
    if index_weights is None:
        return coefficients
    expanded, index_coefficients = coefficients.copy(), coefficients[..., index_positions]
    expanded[..., index_positions] = 0.0
    expanded[..., : index_weights.shape[1]] += np.where(
        np.isnan(index_coefficients) @ (index_weights != 0), np.nan, np.nan_to_num(index_coefficients) @ index_weights
    )
    return expanded
