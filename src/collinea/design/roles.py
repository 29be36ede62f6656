"""Assignment of column roles: target, numeric predictor, factor, absorbed factor, offset or unused."""

from dataclasses import dataclass, field, replace

import polars as pl

from collinea.design.absorbed_factors import (
    FactorColumns,
    describe_implied_factors,
    find_implied_factors,
    get_factor_columns,
)
from collinea.design.design import LevelType
from collinea.design.level_types import apply_level_types, count_text_labels, learn_level_types
from collinea.design.levels import describe_spellings, merge_spelling_counts, order_levels
from collinea.design.response import TargetMetadata, find_event_index
from collinea.errors import InputError
from collinea.formulas.expressions import Expression
from collinea.formulas.formula import Formula
from collinea.formulas.terms import Term, TermComponent, get_term_components
from collinea.io.columns import ColumnKind, infer_column_kind
from collinea.io.labels import get_level_order, read_labels
from collinea.io.table import Table
from collinea.io.times import read_times
from collinea.io.value_labels import assign_level_names
from collinea.ledger import LedgerEntry
from collinea.options import Options
from collinea.text import choose_plural_form, format_list


@dataclass(frozen=True)
class Roles:
    """The role of each used column of a table."""

    terms: tuple[str | Term, ...]
    """The predictor terms. A plain numeric column is represented by its name."""
    target: TermComponent | None
    """For a target with two labels, `level` is the label coded as 1."""
    non_event_level: str | None
    is_intercept_allowed: bool
    """False where the formula removes it."""
    ledger: tuple[LedgerEntry, ...]
    absorbed: FactorColumns = ()
    offset: TermComponent | None = None
    value_labels: dict[float, str] = field(default_factory=dict)
    """The label of each numeric target value."""
    level_orders: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The labels of each ordered factor."""
    level_types: dict[str, LevelType] = field(default_factory=dict)
    """For each column that is read as labels."""
    date_format: str | None = None
    """The format of the time column in a stream's first rows, which a later batch alone might not determine."""
    has_factor_target: bool = False
    """Whether the formula wraps the target in `C()`."""

    @property
    def target_metadata(self) -> TargetMetadata:
        if self.target is None or self.target.kind != "factor":
            name = self.target.label if self.target else ""
            return TargetMetadata(name, self.value_labels, is_categorical=self.has_factor_target)
        return TargetMetadata(self.target.source, {0.0: self.non_event_level or "", 1.0: self.target.level or ""}, True)

    def list_predictor_columns(self, factors: bool) -> list[str]:
        """Return the predictors' input columns that are read as labels if `factors`, and otherwise the numeric ones."""
        names: list[str] = []
        for term in self.terms:
            if isinstance(term, str):
                names += [] if factors else [term]
            else:
                names += [
                    name for component in term if (component.kind == "factor") == factors for name in component.columns
                ]
        return list(dict.fromkeys(names))

    @property
    def components(self) -> list[TermComponent]:
        """The components of the target, the offset, and every term that is not a plain numeric column."""
        return [
            *(component for term in self.terms if not isinstance(term, str) for component in term),
            *filter(None, [self.target, self.offset]),
        ]

    def has_intercept(self, options: Options) -> bool:
        """Return whether the model has an intercept. Absorbed effects always include one."""
        return bool(self.absorbed) or (self.is_intercept_allowed and options.intercept)

    @property
    def numeric_response_inputs(self) -> list[str]:
        """The numeric input columns of the target and the offset."""
        return [
            name
            for component in (self.target, self.offset)
            if component and component.kind != "factor"
            for name in component.columns
        ]


class _RoleAssigner:
    """Resolves the options and the formula against a table, and records its decisions for the ledger."""

    def __init__(self, table: Table, options: Options, more_rows_follow: bool) -> None:
        self._table, self._has_more_rows = table, more_rows_follow
        self._resolved_names: dict[str, str] = {}
        self._unusable_columns: dict[ColumnKind, dict[str, None]] = {}
        self._notes: list[LedgerEntry] = []
        for name in options.na_values.codes_by_column if options.na_values else ():
            self.resolve_name(name)
        self._excluded = tuple(map(self.resolve_name, options.exclude))
        self._categorical = set(map(self.resolve_name, options.categorical))
        self.absorbed = tuple(map(self._parse_factor, options.absorb or ()))
        self.offset, self._event = self._parse_offset(options.offset), options.event
        role_columns = (name for name in (options.weights, options.groups, options.time) if name is not None)
        reserved = {
            *map(self.resolve_name, role_columns),
            *self._excluded,
            *(name for factor in self.absorbed for name in factor),
        }
        reserved.update(self.offset.columns if self.offset else ())
        self._available = [name for name in table.names if name not in reserved]

    def resolve_name(self, given_name: str) -> str:
        if (name := self._table.resolve_name(given_name)) != given_name:
            self._resolved_names[given_name] = name
        return name

    def _parse_offset(self, specification: str | None) -> TermComponent | None:
        if specification is None or self._table.match_name(specification):
            return None if specification is None else TermComponent("number", self.resolve_name(specification))
        return TermComponent(
            "expression",
            Expression(
                Expression.from_text(specification, self._table.names).tree.rename_columns(self.resolve_name)
            ).text,
        )

    def _parse_factor(self, specification: str) -> tuple[str, ...]:
        return tuple(
            map(
                self.resolve_name,
                [specification] if self._table.match_name(specification) else map(str.strip, specification.split(":")),
            )
        )

    def infer_kind(self, name: str, is_explicit: bool = False) -> ColumnKind:
        """Infer the kind of column `name`. If `is_explicit`, a numeric column is never treated as dates or an index."""
        if name in self._categorical:
            return "factor"
        table = self._table
        kind = infer_column_kind(
            replace(table, index_columns=()) if is_explicit and name in table.index_columns else table, name
        )
        if kind == "no values" and self._has_more_rows:
            has_label_dtype = table.is_typed and table.get_column(name).dtype in (
                pl.String,
                pl.Categorical,
                pl.Enum,
                pl.Boolean,
            )
            return "factor" if has_label_dtype else "number"
        return "number" if is_explicit and kind == "dates" and table.get_column(name).dtype.is_numeric() else kind

    def build_default_terms(self, target: str | None) -> list[str | Term]:
        """Return a term for each usable column that is neither `target` nor reserved for another role."""
        terms: list[str | Term] = []
        for name in self._available:
            if name == target:
                continue
            if (kind := self.infer_kind(name)) in ("number", "factor"):
                terms.append(name if kind == "number" else (TermComponent("factor", name),))
            else:
                self._unusable_columns.setdefault(kind, {})[name] = None
        return terms

    def resolve_formula(self, text: str) -> tuple[Formula, list[str | Term]]:
        """Parse the formula `text`, and return it with its usable terms, in which label columns are factors."""
        formula = Formula.from_text(text, self._table.names, self.resolve_name, self._available)
        self.absorbed = formula.absorbed + self.absorbed
        if len(offsets := [*formula.offsets, *filter(None, [self.offset])]) > 1:
            raise InputError("A model has one offset. Write their sum, as in offset(log(a) + log(b)).")
        self.offset = offsets[0] if offsets else None
        plain_columns = dict.fromkeys(
            component.source for term in formula.terms for component in term if component.kind == "number"
        )
        kinds = {name: self.infer_kind(name, name in formula.explicit_columns) for name in plain_columns}
        for name, kind in kinds.items():
            if kind not in ("number", "factor"):
                if name in formula.explicit_columns:
                    raise InputError(
                        f"The formula uses {name!r}, which holds {kind}. To make a factor of it, write C({name})."
                    )
                self._unusable_columns.setdefault(kind, {})[name] = None
        for component in formula.nesting_components:
            if component.kind != "factor" and kinds.get(component.source) != "factor":
                raise InputError(
                    f"In a formula, / nests within a factor, and {component.label} is none. For a ratio, write I(a/b)."
                )
        used_columns = {name for term in formula.terms for component in term for name in component.columns}.union(
            *formula.absorbed
        )
        if conflicting_names := [name for name in self._excluded if name in used_columns]:
            raise InputError(
                f"The formula uses {conflicting_names[0]!r}, which exclude leaves out. Take it out of one of the two."
            )
        self._notes += [
            LedgerEntry(
                "read", f"{power} is multiplied out into terms and their products. For one column, write I({power})."
            )
            for power in formula.expanded_powers
            if power.lstrip("(")[:1] != "."
        ]
        terms: list[str | Term] = []
        for term in formula.terms:
            component_kinds = [
                kinds[component.source] if component.kind == "number" else component.kind for component in term
            ]
            if component_kinds == ["number"]:
                terms.append(term[0].source)
            elif set(component_kinds) <= {"number", "factor", "expression"}:
                terms.append(
                    tuple(
                        replace(component, kind="factor") if kind == "factor" else component
                        for component, kind in zip(term, component_kinds)
                    )
                )
        return formula, terms

    def encode_target(self, target: TermComponent | None) -> tuple[TermComponent | None, str | None]:
        """Return the target component and, for a target with two labels, the label that is coded as 0."""
        table = self._table
        if target is None or target.kind != "number" or table.get_column(target.source).dtype == pl.Boolean:
            return target, None
        name = target.source
        has_numeric_codes = name in table.value_labels and table.get_column(name).dtype.is_numeric()
        kind = "number" if has_numeric_codes else self.infer_kind(name, True)
        if kind == "number":
            return target, None
        if kind != "factor":
            raise InputError(f"The target {name!r} must hold numbers, but it holds {kind}.")
        table = apply_level_types(table, learn_level_types(table, [name]))
        counts = dict(read_labels(table, name).drop_nulls().value_counts().iter_rows())
        alphabetical_levels = sorted(merge_spelling_counts(counts), key=lambda level: (level.casefold(), level))
        levels = list(order_levels(alphabetical_levels, get_level_order(table, name)))
        if len(levels) != 2:
            level_list = format_list(list(map(repr, levels)), 3)
            message = f"The target {name!r} must hold numbers or two labels, but it holds {level_list}."
            if len(levels) > 2:
                message += " A logistic model has one event and one non-event: merge labels, or keep the rows of two."
            raise InputError(message)
        if self._event is not None and not find_event_index(levels, self._event, name):
            levels.reverse()
        text = f"The target {name} is coded 1 for {levels[1]!r} and 0 for {levels[0]!r}."
        self._notes.append(LedgerEntry("recoded", text, (name,)))
        self._notes += describe_spellings(name, counts)
        return TermComponent("factor", name, levels[1]), levels[0]

    def build_ledger(self) -> list[LedgerEntry]:
        ledger = [
            LedgerEntry("read", f"Took {given_name!r} to mean the column {name!r}.", (name,))
            for given_name, name in self._resolved_names.items()
        ]
        for kind, columns in self._unusable_columns.items():
            names = tuple(columns)
            text = f"Set aside {format_list(names)}, which {choose_plural_form(names, 'holds', 'hold')} {kind}."
            ledger.append(LedgerEntry("set aside", text, names))
        if self._excluded:
            ledger.append(
                LedgerEntry("set aside", f"Left out {format_list(self._excluded)}, as asked.", self._excluded)
            )
        return ledger + self._notes


def assign_roles(table: Table, options: Options, whole: bool = True, more_rows_follow: bool = False) -> Roles:
    """Assign a role to each column of `table`.

    In `options`, the target, weights, groups, time and absorbed factors must be given by name (see `assemble_table`).
    `whole` is False for the first rows of a stream. With `more_rows_follow`, a column without values is kept.
    """
    assigner, target_text = _RoleAssigner(table, options, more_rows_follow), options.target
    if target_text is not None and "~" in target_text and table.match_name(target_text) is None:
        formula, terms = assigner.resolve_formula(target_text)
        target, intercept, has_factor_target = formula.target, formula.has_intercept, formula.has_factor_target
    else:
        target, intercept = (
            None if target_text is None else TermComponent("number", assigner.resolve_name(target_text)),
            True,
        )
        terms, has_factor_target = assigner.build_default_terms(target.source if target else None), False
    absorbed = {frozenset(factor): factor for factor in assigner.absorbed}
    terms = [term for term in terms if frozenset(get_factor_columns(term)) not in absorbed]
    groups = [] if options.groups is None else [table.resolve_name(options.groups)]
    identifiers = [*(name for factor in absorbed.values() for name in factor), *groups]
    factor_columns = [
        component.source for term in terms for component in get_term_components(term) if component.kind == "factor"
    ]
    label_counts = {name: count_text_labels(table, name) for name in identifiers}
    level_types = learn_level_types(table, dict.fromkeys([*factor_columns, *identifiers]), label_counts)
    table = apply_level_types(table, level_types)
    implied_factors = () if options.absorb == () else find_implied_factors(table, options, terms, whole)
    implied_factors = (
        implied_factors if len(implied_factors) < len(terms) else ()
    )  # keep them if they are the only predictors
    terms = [term for term in terms if get_factor_columns(term) not in implied_factors]
    implied_counts = {name: count_text_labels(table, name) for (name,) in implied_factors if name not in identifiers}
    level_types |= learn_level_types(table, implied_counts, implied_counts)
    terms += [(TermComponent("expression", source, name=name),) for name, source in options.derived]
    if target and any(target.label in factor for factor in absorbed):
        raise InputError(f"{target.label!r} is the target, so it cannot be absorbed too.")
    if not terms:
        raise InputError(" ".join(["No predictor is left to work with.", *map(str, assigner.build_ledger())]))
    if target and any(
        term == target.label if isinstance(term, str) else any(component.label == target.label for component in term)
        for term in terms
    ):
        raise InputError(f"{target.label!r} is the target, so it cannot be a predictor too.")
    target, non_event_level = assigner.encode_target(target)
    if target and target.kind == "factor":
        level_types |= learn_level_types(table, [target.source])
    ledger = (
        *assigner.build_ledger(),
        *_describe_partly_labelled(table, terms),
        *describe_implied_factors(implied_factors),
    )
    roles = Roles(
        tuple(terms), target, non_event_level, intercept, ledger, (*absorbed.values(), *implied_factors),
        assigner.offset, _get_target_labels(table, target), level_types=level_types,
        has_factor_target=has_factor_target,
        date_format=None if whole or options.time is None else read_times(table, options.time).date_format,
    )  # fmt: skip
    # The spellings of a factor with dummies, and of a stream's groups, are reported once all batches are counted.
    for name, counts in (label_counts | implied_counts).items() if whole else ():
        if counts and name not in roles.list_predictor_columns(factors=True):
            entries = describe_spellings(name, counts, variants=level_types[name].names)
            roles = replace(roles, ledger=(*roles.ledger, *entries))
    orders = {name: get_level_order(table, name) for name in roles.list_predictor_columns(factors=True)}
    return replace(roles, level_orders={name: order for name, order in orders.items() if order})


def _get_target_labels(table: Table, target: TermComponent | None) -> dict[float, str]:
    """Return the names of a numeric or boolean target's values."""
    if target is None or target.kind != "number":
        return {}
    if table.get_column(target.source).dtype == pl.Boolean:
        return {0.0: "False", 1.0: "True"}
    return {float(code): name for code, name in assign_level_names(table.value_labels.get(target.source, {})).items()}


def _describe_partly_labelled(table: Table, terms: list[str | Term]) -> list[LedgerEntry]:
    """Return a ledger entry on the numeric predictors that have value labels, but too few to be factors."""
    components = (component for term in terms for component in get_term_components(term)) if table.value_labels else ()
    sources = dict.fromkeys(component.source for component in components if component.kind == "number")
    if not (names := tuple(name for name in sources if name in table.value_labels)):
        return []
    return [
        LedgerEntry(
            "read", f"Only some values of {format_list(names)} have labels, so they are read as numbers.", names
        )
    ]
