"""Remedies that drop or combine columns and then delegate to another remedy."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from collinea.core.arrays import BoolArray, FloatArray
from collinea.core.column_elimination import iter_redundant_columns
from collinea.core.layout import Layout
from collinea.core.moment_batch import MomentBatch
from collinea.errors import InputError, require_number
from collinea.formulas.expressions import Expression
from collinea.options import parse_column_names
from collinea.remedies.base import FitResult, Remedy, Trait, expand_index_coefficients
from collinea.remedies.bounds import excludes_zero, find_constant_columns, require_slopes_for_bounds
from collinea.remedies.least_squares import LeastSquares
from collinea.remedies.parameter import Hyperparameter
from collinea.remedies.registry import resolve_remedy
from collinea.text import choose_plural_form, format_list

_LEAST_SQUARES = LeastSquares()
_MAX_WIDE_COLUMNS = 200


@dataclass(frozen=True, repr=False)
class ColumnReduction(Remedy):
    """Base class of the remedies that transform the columns of a batch before the remedy `then` fits them."""

    # Each subclass declares this field itself, to control its position in the signature.
    if TYPE_CHECKING:

        @property
        def then(self) -> Any: ...

    @property
    def traits(self) -> Trait:
        return Trait.CHANGES_COLUMNS | (self.then.traits & (Trait.SELECTS_COLUMNS | Trait.SELECTS_WHOLE_VARIABLES))

    @property
    def parameter(self) -> Hyperparameter:
        return self.then.parameter

    def replace_inner_remedy(self, then: Remedy) -> ColumnReduction:
        """Return a copy with the same column transformation and `then` as its inner remedy."""
        changed = copy(self)
        changed._set_fields(then=then)
        return changed

    def _format_label(self, action: str) -> str:
        return action if self.then == _LEAST_SQUARES else f"{action}, then {self.then.label}"

    def _transform_columns(self, moment_batch: MomentBatch) -> tuple[MomentBatch, tuple[int, ...], FloatArray | None]:
        """Return the transformed batch, with the `index_positions` and `index_weights` of its `Estimability`."""
        raise NotImplementedError

    def _build_default_grid(self, moment_batch: MomentBatch) -> FloatArray:
        return self.then.propose_grid(self._transform_columns(moment_batch)[0])

    def solve_path(self, moment_batch: MomentBatch, grid: FloatArray) -> FloatArray:
        transformed_batch, index_positions, index_weights = self._transform_columns(moment_batch)
        return expand_index_coefficients(self.then.solve_path(transformed_batch, grid), index_positions, index_weights)


@dataclass(frozen=True, init=False, repr=False)
class Drop(ColumnReduction):
    """Removes the named columns.

    With no names, removes the most redundant column until no VIF is above `max_vif`, sparing those in
    `protect`. That choice is made anew in every fold and resample.

    Args:
        columns: The columns or factors to remove.
        then: The remedy that fits the rest.
        protect: Columns that are never removed.
        max_vif: The highest VIF that may stay.

    Example:
        >>> import collinea as cl
        >>> model = cl.fit(cl.datasets.diabetes(), "target", cl.Drop(max_vif=10))
        >>> set(model.columns) - set(model.selected)
        {'s1'}
    """

    name = "drop"
    title = "drop"

    columns: tuple[str, ...] = ()
    then: Remedy = _LEAST_SQUARES
    protect: tuple[str, ...] = ()
    max_vif: float = 10.0

    def __init__(
        self,
        *columns: str | Sequence[str],
        then: Remedy | str = _LEAST_SQUARES,
        protect: Sequence[str] = (),
        max_vif: float = 10.0,
    ) -> None:
        self._set_fields(
            columns=tuple(name for argument in columns for name in parse_column_names("Drop", argument)),
            then=resolve_remedy(then),
            protect=parse_column_names("protect", protect),
            max_vif=require_number("max_vif", max_vif, 1, strict=True),
        )
        if conflicts := [name for name in self.columns if name in self.protect]:
            raise InputError(f"{format_list(conflicts)} cannot be both dropped and protected.")

    @classmethod
    def _from_parameters(cls, parameters: dict[str, Any]) -> Self:
        return cls(parameters.pop("columns"), **parameters)

    @property
    def label(self) -> str:
        names = format_list(self.columns)
        is_short = len(self.columns) == 1 or len(names) <= 10
        return self._format_label(f"drop {names or 'by VIF'}" if is_short else f"drop {len(self.columns)} columns")

    def __repr__(self) -> str:
        """Return the constructor call, with `columns` as positional arguments."""
        return super().__repr__().replace(f"columns={self.columns!r}", ", ".join(map(repr, self.columns)), 1)

    @property
    def footnote(self) -> str:
        label_omits_columns = self.columns and self.columns[-1] not in self.label
        return f"The dropped columns are {format_list(self.columns)}." if label_omits_columns else ""

    def compute_dropped_mask(self, moment_batch: MomentBatch) -> BoolArray:
        """Return a mask of the dropped columns, training sets × columns."""
        if self.columns:
            return np.tile(
                _mask_non_focus_columns(moment_batch.layout, self.columns, "dropped"), (len(moment_batch), 1)
            )
        if moment_batch.is_wide:
            if moment_batch.moments.width > _MAX_WIDE_COLUMNS:
                raise InputError(
                    "With far more columns than rows every VIF is infinite. Name the columns to drop, or use a lasso."
                )
            moment_batch = replace(moment_batch, moments=replace(moment_batch.moments, is_wide=False))
        is_protected = moment_batch.layout.build_mask([*self.protect, *moment_batch.layout.focus])
        if (limits := self.build_bound_array(moment_batch.layout)) is not None:
            is_protected |= excludes_zero(limits)
        is_dropped = np.zeros(moment_batch.inverse_scale.shape, dtype=bool)
        for columns in iter_redundant_columns(moment_batch, self.max_vif, is_protected):
            training_set_indices = np.flatnonzero(columns >= 0)
            is_dropped[training_set_indices, columns[training_set_indices]] = True
        return is_dropped

    def list_derived_columns(self, columns: Sequence[str]) -> tuple[tuple[str, str], ...]:
        return self.then.list_derived_columns(columns)

    def build_bound_array(self, layout: Layout) -> FloatArray | None:
        """Return the bounds of `then`, with the columns that are dropped by name left unbounded."""
        if (limits := self.then.build_bound_array(layout)) is None:
            return None
        is_dropped = layout.build_mask(self.columns)
        if conflicts := layout.get_names(np.flatnonzero(is_dropped & excludes_zero(limits))):
            raise InputError(f"{format_list(conflicts)} cannot be both dropped and bounded away from zero.")
        return np.where(is_dropped, [[-np.inf], [np.inf]], limits)

    def _transform_columns(self, moment_batch: MomentBatch) -> tuple[MomentBatch, tuple[int, ...], None]:
        return moment_batch.exclude_columns(self.compute_dropped_mask(moment_batch)), (), None

    def build_fit_result(self, moment_batch: MomentBatch, grid: FloatArray) -> FitResult:
        is_dropped = self.compute_dropped_mask(moment_batch)
        self.build_bound_array(moment_batch.layout)  # raises if a dropped column is bounded away from zero
        fit_result = self.then.build_fit_result(moment_batch.exclude_columns(is_dropped), grid)
        format_note = partial(
            _format_drop_note, moment_batch.layout.get_names(np.flatnonzero(is_dropped[0])), self.max_vif
        )
        is_data_dependent = fit_result.has_data_dependent_columns or not self.columns
        return replace(
            fit_result,
            column_change_formatters=(format_note, *fit_result.column_change_formatters),
            has_data_dependent_columns=is_data_dependent,
        )


def _mask_non_focus_columns(layout: Layout, names: Sequence[str], action: str) -> BoolArray:
    """Return a mask of the columns in `names`. Raise, naming `action`, if any of them is in focus."""
    mask = layout.build_mask(names)
    if conflicts := layout.get_names(np.flatnonzero(mask & layout.build_mask(layout.focus))):
        raise InputError(f"{format_list(conflicts)} cannot be both {action} and in focus.")
    return mask


def _format_drop_note(names: tuple[str, ...], max_vif: float, _: FitResult) -> str:
    if not names:
        return f"Nothing was dropped: no column that may be dropped has a VIF above {max_vif:g}."
    phrase = choose_plural_form(names, "it absorb its", "them absorb their")
    return (
        f"Dropped {format_list(names)}. The columns tied to {phrase} effect, "
        "so their coefficients change their meaning."
    )


@dataclass(frozen=True, repr=False)
class Combine(ColumnReduction):
    """Replaces each group of columns with one index: a sum, an average, a ratio, or other arithmetic.

    A linear index's coefficient is shared out among its columns. Any other index becomes an extra column.

    Args:
        indices: Each index's name, with its arithmetic.
        then: The remedy that fits the indices and the other columns.

    Example:
        >>> import collinea as cl
        >>> model = cl.fit(cl.datasets.diabetes(), "target", cl.Combine({"lipids": "s1 + s2"}))
        >>> model.coef[4:6].round(3)
        array([-0.136, -0.136])
    """

    name = "combine"
    title = "combine"

    indices: Mapping[str, str]
    then: Any = _LEAST_SQUARES
    """A remedy, or the name of one."""

    def __post_init__(self) -> None:
        if not isinstance(self.indices, Mapping) or not self.indices:
            raise InputError("Combine takes names with their arithmetic, such as Combine({'size': 'a + b'}).")
        self._set_fields(indices=dict(self.indices), then=resolve_remedy(self.then))
        inner = self.then
        while isinstance(inner, Drop):
            inner = inner.then
        if isinstance(inner, Combine):
            raise InputError("Give all the indices to one Combine.")

    def __hash__(self) -> int:
        return hash((tuple(self.indices.items()), self.then))

    @property
    def label(self) -> str:
        return self._format_label(f"combine into {format_list(list(self.indices), 2)}")

    def list_derived_columns(self, columns: Sequence[str]) -> tuple[tuple[str, str], ...]:
        expressions = {name: Expression.from_text(text, columns) for name, text in self.indices.items()}
        return tuple((name, expression.text) for name, expression in expressions.items() if expression.degree != 1)

    def _transform_columns(self, moment_batch: MomentBatch) -> tuple[MomentBatch, tuple[int, ...], FloatArray]:
        layout, index_positions, weight_rows = moment_batch.layout, [], []
        names, is_replaced = list(layout.columns), np.zeros(len(layout.columns), dtype=bool)
        for name, text in self.indices.items():
            expression = Expression.from_text(text, layout.columns)
            is_replaced |= _mask_non_focus_columns(
                layout, [column for column in expression.columns if column in layout.index_by_name], "combined"
            )
            if expression.degree != 1:
                continue
            weight_rows.append(expression.compute_linear_weights(layout))
            available_positions = [int(j) for j in np.flatnonzero(weight_rows[-1]) if j not in index_positions]
            if not available_positions:
                raise InputError(f"Index {name!r} makes more indices than they have columns.")
            index_positions.append(available_positions[0])
            names[available_positions[0]] = name
        if conflicts := layout.get_names(
            np.flatnonzero(
                is_replaced & ((moment_batch.inverse_scale == 0) & (moment_batch.sd[:, :-1] > 0)).any(axis=0)
            )
        ):
            raise InputError(
                f"{format_list(conflicts)} cannot be both dropped and combined. Put the Drop in Combine's then=."
            )
        # Give the replaced columns unique blank names, so that `then` cannot refer to them.
        for j in np.setdiff1d(np.flatnonzero(is_replaced), index_positions):
            names[j] = " " * (j + 1)
        index_weights = np.reshape(weight_rows, (len(index_positions), len(names)))

        insert_indices = partial(_insert_index_columns, index_positions, index_weights)
        is_excluded = is_replaced | (moment_batch.inverse_scale == 0)
        is_excluded[:, index_positions] = False
        renamed_layout = replace(layout, columns=tuple(names))
        unabsorbed_statistics = (
            moment_batch.unabsorbed_statistics and moment_batch.unabsorbed_statistics.transform_columns(insert_indices)
        )
        combined = MomentBatch.from_statistics(
            moment_batch.statistics.transform_columns(insert_indices),
            renamed_layout,
            moment_batch.target_scale,
            unabsorbed_statistics,
        )
        likelihood = moment_batch.likelihood and moment_batch.likelihood.transform_columns(insert_indices)
        return (
            replace(combined, likelihood=likelihood, known_noise_sd=moment_batch.known_noise_sd).exclude_columns(
                is_excluded
            ),
            tuple(index_positions),
            index_weights,
        )

    def build_fit_result(self, moment_batch: MomentBatch, grid: FloatArray) -> FitResult:
        combined, index_positions, index_weights = self._transform_columns(moment_batch)
        fit_result = self.then.build_fit_result(combined, grid)
        note_formatters: list[Callable[[FitResult], str]] = [
            partial(_format_index_note, name, text) for name, text in self.indices.items()
        ]
        if (limits := self.then.build_bound_array(combined.layout)) is not None:
            constant_columns = combined.layout.get_names(np.flatnonzero(find_constant_columns(combined)[0]))
            require_slopes_for_bounds(limits, combined.layout, [name for name in constant_columns if name.strip()])
            note_formatters.append(_format_bounds_note)
        return replace(
            fit_result,
            index_positions=index_positions,
            index_weights=index_weights,
            column_change_formatters=(*note_formatters, *fit_result.column_change_formatters),
        )


def _format_bounds_note(_: FitResult) -> str:
    return "Bounds hold for each index, and not for the columns that it is shared out among."


def _insert_index_columns(index_positions: list[int], index_weights: FloatArray, rows: FloatArray) -> FloatArray:
    """Return a copy of `rows` with the indices' values in the columns `index_positions`."""
    combined = rows.copy()
    combined[..., index_positions] = rows[..., : index_weights.shape[1]] @ index_weights.T
    return combined


def _format_index_note(name: str, text: str, fit_result: FitResult) -> str:
    coefficient = fit_result.reduced_slopes[0, fit_result.moment_batch.layout.find_column_index(name)]
    return (
        f"{name} = {text} stands in for its columns. Its coefficient is "
        f"{coefficient:.4g}; how it divides among them is assumed, not estimated."
    )
