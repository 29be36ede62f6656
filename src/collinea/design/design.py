"""The mapping from input columns to model columns, stored so that new rows are encoded like the training rows."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple

from collinea.core.arrays import FloatArray
from collinea.design.imputer import Imputer
from collinea.design.response import Response
from collinea.design.time_step import TimeStep
from collinea.errors import InputError
from collinea.formulas.terms import Term, TermComponent, format_term_label, get_term_components
from collinea.limits import MAX_COLUMNS, check_level_count, require_supported_shape
from collinea.options import MissingCodes

MISSING_LEVEL = "missing"
_ESCAPED_LABEL = re.compile(r"(?:[^:\\]|\\.)+", re.DOTALL)
"""One label within a joined level, in which a backslash escapes colons and backslashes."""


@dataclass(frozen=True)
class AbsorbedFactor:
    """A factor whose effects are absorbed. With several columns, a level is their labels joined by colons."""

    columns: tuple[str, ...]
    levels: tuple[str, ...]

    @property
    def name(self) -> str:
        return ":".join(self.columns)

    def split_levels(self) -> list[tuple[str, ...]]:
        """Return the distinct labels of each of `columns`."""
        if len(self.columns) == 1:
            return [self.levels]
        escaped_labels = zip(*(_ESCAPED_LABEL.findall(level) for level in self.levels))
        return [tuple(re.sub(r"\\(.)", r"\1", label) for label in dict.fromkeys(labels)) for labels in escaped_labels]


@dataclass(frozen=True)
class LevelType:
    """How a label column was stored in training, which decides how later values are matched to its levels."""

    kind: Literal["text", "number", "code"] = "text"
    """`"code"` is a column with value labels, from a Stata, SPSS or SAS file."""
    names: dict[str, str] = field(default_factory=dict)
    """The level name of each code, or of each spelling variant."""

    @cached_property
    def ambiguous_codes(self) -> list[str]:
        """The codes that are also the name of another level, as where code 2 has the label "1"."""
        level_names = set(self.names.values())
        return [code for code, name in self.names.items() if code != name and code in level_names]


class TermColumns(NamedTuple):
    """The model columns of one term: the product of `numeric_components`, for each combination of factor levels."""

    factors: tuple[str, ...]
    numeric_components: tuple[TermComponent, ...]
    column_indices: dict[tuple[str | None, ...], int]
    """By the factors' levels. A combination that is absent, such as the reference, has no column."""


@dataclass(frozen=True)
class Design:
    """The model columns, and everything learned in training that is needed to compute them from a table."""

    columns: tuple[str, ...]
    column_components: dict[str, Term] = field(default_factory=dict)
    """The components whose product is each model column. A column without an entry is the input of that name."""
    levels: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """Each factor's levels, the reference first."""
    centres: dict[str, float] = field(default_factory=dict)
    """The value subtracted from each input column in components that have `is_centred` set."""
    missing_policy: str = "drop"
    imputation_means: dict[str, float] = field(default_factory=dict)
    """The mean of each model column that had missing values. Only these are imputed, by `imputer` if there is one."""
    imputer: Imputer | None = None
    imputed_inputs: tuple[str, ...] | None = None
    """The input columns that had missing values. None before format version 3, where `imputation_means` decides."""
    units: dict[str, str] = field(default_factory=dict)
    """The unit or symbol, such as `%`, that accompanied the numbers of each input column."""
    na_values: MissingCodes | None = None
    has_decimal_comma: bool = False
    time_and_group_columns: tuple[str | None, str | None] = (None, None)
    """The columns of times and of groups, for `lag` and `diff`."""
    time_step: TimeStep | None = None
    """The interval that `lag` and `diff` step by. None without them, and in a model saved before format version 3."""
    level_types: dict[str, LevelType] = field(default_factory=dict)
    """By column, for the factors, the absorbed factors, and the groups that lags stay within."""
    response: Response = field(default_factory=Response)
    absorbed: tuple[AbsorbedFactor, ...] = ()
    null_space_effects: FloatArray | None = None
    """Absorbed effects that change no training prediction. A new row whose prediction they change is not estimable."""

    def select_columns(self, columns: Sequence[str]) -> Design:
        """Return the design restricted to the model `columns`, in that order."""
        column_components = {name: self.column_components[name] for name in columns if name in self.column_components}
        factors = {
            component.source
            for components in column_components.values()
            for component in components
            if component.kind == "factor"
        }
        levels = {name: factor_levels for name, factor_levels in self.levels.items() if name in factors}
        return replace(self, columns=tuple(columns), column_components=column_components, levels=levels)

    def get_ordered_inputs(self, subdesign: Design) -> list[str]:
        """Return the inputs of `subdesign`, which has a subset of the model columns, in this design's order."""
        required_inputs = set(subdesign.inputs)
        return [name for name in self.inputs if name in required_inputs]

    @property
    def predictor_design(self) -> Design:
        """The design without the absorbed factors and the offset."""
        return replace(self, absorbed=(), response=replace(self.response, offset=None))

    @cached_property
    def inputs(self) -> list[str]:
        """The names of the required input columns."""
        if not (self.column_components or self.absorbed or self.response.offset):
            return list(self.columns)
        components = [component for name in self.columns for component in self.get_components(name)]
        components += filter(None, [self.response.offset])
        lag_index_columns = filter(None, self.time_and_group_columns) if self.has_lags else ()
        return list(
            dict.fromkeys(
                [
                    *(name for component in components for name in component.columns),
                    *lag_index_columns,
                    *self.absorbed_inputs,
                ]
            )
        )

    @cached_property
    def has_lags(self) -> bool:
        components = (*itertools.chain(*self.column_components.values()), self.response.offset)
        return any(component and component.has_lags for component in components)

    @property
    def lag_column_sets(self) -> list[tuple[str, ...]]:
        """The sets of two or more columns that are one series at different times."""
        by_series: dict[str, list[str]] = {}
        for name in self.columns if self.has_lags else ():
            if len(components := self.get_components(name)) == 1:
                by_series.setdefault(components[0].unlagged_label, []).append(name)
        return [tuple(names) for names in by_series.values() if len(names) > 1]

    @property
    def absorbed_inputs(self) -> list[str]:
        """The input columns of the absorbed factors."""
        return [name for factor in self.absorbed for name in factor.columns]

    @cached_property
    def levels_by_column(self) -> dict[str, tuple[str, ...]]:
        """The labels that training saw in each input column of a factor or an absorbed factor."""
        levels: dict[str, tuple[str, ...]] = {}
        for factor in self.absorbed:
            levels |= dict(zip(factor.columns, factor.split_levels()))
        return levels | self.levels

    @cached_property
    def term_columns(self) -> list[TermColumns]:
        """The model columns, grouped by term."""
        terms: dict[tuple[tuple[str, ...], Term], dict[tuple[str | None, ...], int]] = {}
        for index, name in enumerate(self.columns):
            factors = [component for component in self.get_components(name) if component.kind == "factor"]
            numeric_components = tuple(
                component for component in self.get_components(name) if component.kind != "factor"
            )
            column_indices = terms.setdefault(
                (tuple(component.source for component in factors), numeric_components), {}
            )
            column_indices[tuple(component.level for component in factors)] = index
        return [TermColumns(*key, column_indices) for key, column_indices in terms.items()]

    @property
    def absorbed_level_count(self) -> int:
        return sum(len(factor.levels) for factor in self.absorbed)

    def filter_absorbed_levels(self, keep_mask: Iterable[bool]) -> Design:
        """Return the design with the absorbed levels that `keep_mask` selects. The mask spans all factors in order."""
        keep_flags = iter(keep_mask)
        absorbed = (
            replace(factor, levels=tuple(level for level in factor.levels if next(keep_flags)))
            for factor in self.absorbed
        )
        return replace(self, absorbed=tuple(absorbed))

    def get_components(self, column: str) -> Term:
        return self.column_components.get(column, (TermComponent("number", column),))

    def get_term_label(self, column: str) -> str:
        """Return the label of the term that the model `column` belongs to, without factor levels."""
        components = self.column_components.get(column)
        return (
            column
            if components is None
            else format_term_label(tuple(replace(component, level=None) for component in components))
        )

    @property
    def factor_column_indices(self) -> dict[str, tuple[int, ...]]:
        """The model column indices of each term that involves a factor, by term label."""
        terms: dict[str, list[int]] = {}
        for j, name in enumerate(self.columns if self.levels else ()):
            if any(component.kind == "factor" for component in self.column_components.get(name, ())):
                terms.setdefault(self.get_term_label(name), []).append(j)
        return {term: tuple(columns) for term, columns in terms.items()}


def find_unlagged_inputs(terms: Iterable[Term]) -> set[str]:
    """Return the input columns that `terms` use outside `lag` and `diff`. Only these can be imputed."""
    return {name for term in terms for component in term if not component.has_lags for name in component.columns}


def build_design(
    terms: Sequence[str | Term], levels: dict[str, tuple[str, ...]], intercept: bool, every_level: bool = False,
    absorbed: Sequence[tuple[str, ...]] = (),
) -> Design:  # fmt: skip
    """Build a design with one column per numeric term, and one per factor level other than the reference.

    A factor keeps its reference level only where no other term spans it: in `a:f` without `a`, or as the first factor
    of a model without an intercept. With `every_level`, all factors keep it.
    """
    for name, factor_levels in levels.items():
        check_level_count(name, len(factor_levels))
    spanned_terms = {frozenset(get_term_components(term)) for term in terms if levels}
    spanned_terms.update(frozenset(TermComponent("factor", name) for name in columns) for columns in absorbed)
    if intercept:
        spanned_terms.add(frozenset())
    columns, column_components = [], {}
    for term in terms:
        if isinstance(term, str):
            columns.append(term)
            continue
        component_choices = []
        for component in term:
            marginal_term = frozenset(term) - {component}
            first_level_index = int(marginal_term in spanned_terms and not every_level)
            if component.kind == "factor":
                component_choices.append(
                    [replace(component, level=level) for level in levels[component.source][first_level_index:]]
                )
                spanned_terms.add(marginal_term)
            else:
                component_choices.append([component])
        if (column_count := len(columns) + math.prod(map(len, component_choices))) > MAX_COLUMNS:
            require_supported_shape(1, column_count)
        for components in itertools.product(*component_choices):
            columns.append(format_term_label(components))
            column_components[format_term_label(components)] = components
    if len(set(columns)) < len(columns):
        duplicate_name = Counter(columns).most_common(1)[0][0]
        raise InputError(
            f"Two of the model's columns would be named {duplicate_name!r}. Rename or leave out one of them."
        )
    return Design(tuple(columns), column_components, levels)
