"""Column metadata for sufficient statistics, and the conventions under which the columns are fitted."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from collinea.core.arrays import BoolArray, IntArray
from collinea.errors import InputError, build_unknown_name_error
from collinea.text import normalize_numeric_name


class Variable(NamedTuple):
    """One user-level variable, which the model may encode as several columns."""

    name: str
    columns: tuple[int, ...]
    kind: Literal["number", "factor", "curve"] = "number"


@dataclass(frozen=True)
class Layout:
    """The names and roles of the model's columns. Sufficient statistics hold `columns`, followed by the target."""

    columns: tuple[str, ...]
    target: str = "y"
    is_scaled: bool = True
    has_intercept: bool = True
    factors: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """The column indices of each term that involves a factor."""
    absorbed: tuple[str, ...] = ()
    """The factors whose fixed effects have been removed from the columns and the target."""
    absorbed_df_fraction: float = 0.0
    """The degrees of freedom that those effects use beyond an intercept, as a fraction of the observations."""
    composite_variables: tuple[Variable, ...] = ()
    """Multi-column variables other than `factors`: user-made dummies, powers, and missing-value indicators."""
    missing_indicator_columns: tuple[int, ...] = ()
    """The indices of the columns that only indicate where a value was missing."""
    focus: tuple[str, ...] = ()
    """The columns that are never dropped or penalised."""

    @cached_property
    def index_by_name(self) -> dict[str, int]:
        return {name: j for j, name in enumerate(self.columns)}

    def describe_columns(self, columns: Collection[str]) -> list[str]:
        """Return display names for `columns`.

        A variable's name replaces the full set of its columns, and a count replaces three or more levels of a factor.
        """
        variables = [self.get_variable(self.index_by_name[name]) for name in columns]
        column_counts, descriptions = Counter(variables), []
        for name, variable in zip(columns, variables):
            if column_counts[variable] == len(variable.columns) > 1:
                name = variable.name
            elif column_counts[variable] > 2 and variable.kind == "factor":
                name = f"{column_counts[variable]:,} levels of {variable.name}"
            descriptions.append(name)
        return list(dict.fromkeys(descriptions))

    @cached_property
    def terms(self) -> dict[str, tuple[int, ...]]:
        """The column indices of each term, in column order. A column outside `factors` is a term by itself."""
        term_by_column = {j: term for term, columns in self.factors.items() for j in columns}
        return {
            term_by_column.get(j, name): self.factors[term_by_column[j]] if j in term_by_column else (j,)
            for j, name in enumerate(self.columns)
        }

    @cached_property
    def variable_by_column(self) -> dict[int, Variable]:
        """The factor or composite variable that each column belongs to, if any."""
        factors = (Variable(name, columns, "factor") for name, columns in self.factors.items())
        return {j: variable for variable in (*factors, *self.composite_variables) for j in variable.columns}

    def get_variable(self, column: int) -> Variable:
        return self.variable_by_column.get(column) or Variable(self.columns[column], (column,))

    def get_variables(self, columns: Iterable[int]) -> list[Variable]:
        """Return the distinct variables that `columns` belong to, in order of first occurrence."""
        return list(dict.fromkeys(self.get_variable(int(j)) for j in columns))

    @cached_property
    def variable_first_column(self) -> IntArray:
        """For each column, the first column of its variable."""
        first_columns = np.arange(len(self.columns))
        first_columns[list(self.variable_by_column)] = [
            variable.columns[0] for variable in self.variable_by_column.values()
        ]
        return first_columns

    @cached_property
    def is_factor_column(self) -> BoolArray:
        mask = np.zeros(len(self.columns), dtype=bool)
        mask[[j for j, variable in self.variable_by_column.items() if variable.kind == "factor"]] = True
        return mask

    def get_names(self, indices: Iterable[int]) -> tuple[str, ...]:
        return tuple(self.columns[j] for j in indices)

    def find_column_index(self, name: str) -> int:
        """Return the index of the column `name`. Numeric names match regardless of trailing decimal zeros."""
        if name in self.absorbed and name not in self.index_by_name:
            raise InputError(f"The effects of {name!r} are absorbed, so it has no coefficient. Read Model.effects.")
        if name in self.index_by_name:
            return self.index_by_name[name]
        matches = [
            j for j, column in enumerate(self.columns) if normalize_numeric_name(column) == normalize_numeric_name(name)
        ]
        if len(matches) != 1:
            raise build_unknown_name_error(name, [column for column in self.columns if column.strip()])
        return matches[0]

    def build_mask(self, names: Iterable[str]) -> BoolArray:
        """Return a mask of the named columns. A factor's name selects all of its columns."""
        mask = np.zeros(len(self.columns), dtype=bool)
        for name in names:
            mask[list(self.factors.get(name) or [self.find_column_index(name)])] = True
        return mask
