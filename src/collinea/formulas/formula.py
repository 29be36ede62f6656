"""Expansion of a formula into terms. Every part of a formula either affects the model or raises an error."""

import itertools
import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from collinea.errors import InputError
from collinea.formulas.expressions import Expression
from collinea.formulas.syntax import INSTRUMENTS_UNSUPPORTED, Node, parse_formula, quote_name
from collinea.formulas.terms import Term, TermComponent, format_term_label
from collinea.limits import MAX_FORMULA_TERMS

TermSet = dict[frozenset[TermComponent], Term]
"""Terms in the order written, keyed by their set of components, so that `a:b` and `b:a` are one term."""


@dataclass(frozen=True)
class Formula:
    """A parsed formula, with its right-hand side expanded into terms."""

    target: TermComponent | None
    terms: list[Term]
    """A plain column has the kind `"number"` until its values have been inspected."""
    has_intercept: bool
    explicit_columns: frozenset[str]
    """The columns named on the right-hand side, as opposed to those that `.` expands to."""
    nesting_components: tuple[TermComponent, ...]
    """The left operands of `/`. If one is not a factor, a ratio was probably intended."""
    expanded_powers: tuple[str, ...]
    """The sums that are raised to a power."""
    absorbed: tuple[tuple[str, ...], ...]
    """For each factor after the `|`, the columns whose combinations are its levels."""
    offsets: tuple[TermComponent, ...]
    has_factor_target: bool
    """Whether the target is written `C(name)`, so that its values are classes."""

    @staticmethod
    def from_text(
        text: str, columns: Sequence[str], resolve_name: Callable[[str], str], dot_columns: Sequence[str]
    ) -> Formula:
        """Parse and expand the formula `text` for a table with the given `columns`.

        `resolve_name` maps a name as written to its column. `.` expands to those `dot_columns` that are not used in the
        target, an offset or an absorbed factor.
        """
        # A column called a*b does not shadow the product of the columns a and b.
        column_set = set(columns)
        prefixes = (re.split(r"\s*[~+*:^|]", name)[0] for name in columns)
        known_names = [name for name, prefix in zip(columns, prefixes) if prefix == name or prefix not in column_set]
        left, right, absorbed_side = (
            side and side.rename_columns(resolve_name) for side in parse_formula(text, known_names)
        )
        assert right is not None
        offsets = (node for node in right.iter_nodes() if (node.kind, node.text) == ("call", "offset"))
        reserved_columns = {name for side in (left, absorbed_side, *offsets) if side for name in side.columns}
        expander = _TermExpander([name for name in dot_columns if name not in reserved_columns])
        terms = expander.expand_sum(right, is_outermost=True)
        absorbed = _parse_absorbed_factors(absorbed_side) if absorbed_side else ()
        if absorbed_side:
            _require_no_instruments(terms, absorbed_side)
        return Formula(
            _build_target_component(left.unwrapped) if left else None,
            list(terms.values()),
            expander.has_intercept,
            frozenset(right.columns),
            tuple(expander.nesting_components),
            tuple(expander.expanded_powers),
            absorbed,
            tuple(expander.offsets),
            left is not None and (left.unwrapped.kind, left.unwrapped.text) == ("call", "C"),
        )


def _parse_absorbed_factors(node: Node) -> tuple[tuple[str, ...], ...]:
    """Return the columns of each factor after `|`. `a:b`, or fixest's `a^b`, has a level for each pair of labels."""

    def list_factor_columns(factor_node: Node) -> tuple[str, ...]:
        if factor_node.kind == "name":
            return (factor_node.text,)
        if factor_node.kind in ("brackets", "power") or set(factor_node.operators) == {":"} or factor_node.text == "C":
            return tuple(dict.fromkeys(name for child in factor_node.children for name in list_factor_columns(child)))
        raise InputError(
            f"After |, a formula lists factors, as in 'y ~ x | firm + state:year', not {factor_node.to_text()!r}. "
            + INSTRUMENTS_UNSUPPORTED
        )

    return tuple(map(list_factor_columns, _split_summands(node)))


def _split_summands(node: Node) -> tuple[Node, ...]:
    node = node.unwrapped
    return node.children if set(node.operators) == {"+"} else (node,)


def _require_no_instruments(regressors: TermSet, absorbed_side: Node) -> None:
    """Raise on ivreg's `y ~ x + z | q + z`, which repeats the exogenous z beside the excluded instrument q.

    In `y ~ x*f | f + g`, f is repeated only as the main effect of an interaction, so it is an absorbed factor.
    ivreg would also have a product of f among its instruments.
    """
    absorbed_terms = [_list_factor_components(summand) for summand in _split_summands(absorbed_side)]
    if all(components in regressors for components in absorbed_terms):
        return
    interacted = {component for components in regressors if len(components) > 1 for component in components}
    interacted -= {component for components in absorbed_terms if len(components) > 1 for component in components}
    for components in absorbed_terms:
        if components in regressors and not components <= interacted:
            name = format_term_label(regressors[components])
            raise InputError(
                f"The formula has {name} on both sides of |, as an instrumental-variable formula does, and "
                f"instruments are not supported. To absorb the effects of {name}, list it only after the |."
            )


def _list_factor_components(node: Node) -> frozenset[TermComponent]:
    """Return the multiplicands of one absorbed factor, as they would be parsed before the `|`."""
    if node.kind in ("name", "call") and len(node.columns) == 1:
        return frozenset([TermComponent("factor" if node.kind == "call" else "number", node.columns[0])])
    return frozenset(component for child in node.children for component in _list_factor_components(child))


def _build_target_component(node: Node) -> TermComponent:
    if _is_sum_of_terms(node):
        raise InputError(
            f"A formula has one target. Fit each by itself, or for their sum write I({node.to_text(quote_name)})."
        )
    return (
        TermComponent("number", _build_component(node).source)
        if node.text == "C" and node.kind == "call"
        else _build_component(node)
    )


def _build_component(node: Node) -> TermComponent:
    if node.kind == "name":
        return TermComponent("number", node.text)
    if (node.kind, node.text) == ("call", "C") and node.children[0].unwrapped.kind == "name":
        return TermComponent("factor", node.children[0].unwrapped.text)
    return TermComponent("expression", Expression(node).text)


def _make_formula_error(node: Node, reason: str) -> InputError:
    return InputError(
        f"In the formula, {node.to_text(quote_name)[:200]!r} {reason}. For arithmetic, put it inside I(...)."
    )


def _build_term_set(terms: Iterable[Iterable[TermComponent]]) -> TermSet:
    distinct: TermSet = {}
    for components in terms:
        term = tuple(dict.fromkeys(components))
        distinct.setdefault(frozenset(term), term)
    return distinct


def _check_term_count(term_count: int) -> None:
    if term_count > MAX_FORMULA_TERMS:
        raise InputError(f"The formula's products expand to more than {MAX_FORMULA_TERMS:,} terms, which is the limit.")


class _TermExpander:
    """Expands a right-hand side into terms, and records its intercept, offsets, nestings and powers."""

    def __init__(self, dot_columns: list[str]) -> None:
        self._dot_columns, self.has_intercept = dot_columns, True
        self.nesting_components: list[TermComponent] = []
        self.expanded_powers: list[str] = []
        self.offsets: list[TermComponent] = []

    def expand_sum(self, node: Node, is_outermost: bool = False) -> TermSet:
        """Expand a sum or difference of terms. The intercept and offsets are allowed only if `is_outermost`."""
        node = node.unwrapped
        is_sum = node.kind == "chain" and node.operators[0] in "+-"
        terms: TermSet = {}
        has_dot = False
        for sign, child in zip(("+", *node.operators), node.children) if is_sum else [("+", node)]:
            has_unary_minus = False
            while child.kind == "sign":
                has_unary_minus |= child.text == "-"
                sign, child = "+" if sign == child.text else "-", child.children[0]
            if is_outermost and child.kind == "number" and child.text in ("0", "1"):
                self.has_intercept = (child.text == "1") == (sign == "+")
                continue
            if has_unary_minus and (terms or sign == "+"):
                # R ignores the `-b` of `a + -b` and of `a - -b`; Python's formula libraries multiply the signs.
                raise _make_formula_error(node, f"has two signs before {child.to_text(quote_name)}. Write one, + or -")
            if is_outermost and sign == "+" and (child.kind, child.text) == ("call", "offset"):
                self.offsets.append(_build_component(child.children[0].unwrapped))
                continue
            child_terms = self._expand_product(child)
            has_dot |= any(descendant.kind == "dot" for descendant in child.iter_nodes())
            if sign == "+":
                terms |= {key: term for key, term in child_terms.items() if key not in terms}
                continue
            for key, term in child_terms.items():
                # Removing a column that `.` omits anyway, such as the groups, is not an error.
                is_already_omitted = (
                    has_dot and len(term) == 1 and term[0].kind == "number" and term[0].source not in self._dot_columns
                )
                if terms.pop(key, None) is None and not is_already_omitted:
                    raise _make_formula_error(
                        node, f"removes {format_term_label(term)}, which is not among the terms before it"
                    )
        return terms

    def _expand_product(self, node: Node) -> TermSet:
        if node.kind in ("brackets", "sign"):
            return self.expand_sum(node)
        if node.kind == "dot":
            return _build_term_set([TermComponent("number", name)] for name in self._dot_columns)
        if node.kind == "number":
            raise _make_formula_error(node, "is a number, and no term. A column of that name needs `backticks`")
        if node.kind == "power" and not _is_arithmetic(node):
            return self._expand_power(node)
        if node.kind != "chain":
            return _build_term_set([[_build_component(node)]])
        terms = self._expand_product(node.children[0])
        for operator, child in zip(node.operators, node.children[1:]):
            right_terms = self._expand_product(child)
            if not (terms and right_terms):
                raise _make_formula_error(node, "multiplies by no term")
            if len(terms) == len(right_terms) == 1 and not next(iter(terms)).isdisjoint(next(iter(right_terms))):
                raise _make_formula_error(
                    node, "multiplies a term by itself, which adds nothing. A square is written x^2"
                )
            terms = self._apply_operator(terms, operator, right_terms)
        return terms

    def _apply_operator(self, left: TermSet, operator: str, right: TermSet) -> TermSet:
        """Combine two term sets as R does: `a*b` is `a + b + a:b`, `a/b` is `a + a:b`, and `a %in% f` is `a:f`."""
        _check_term_count(len(left) * len(right))
        left_terms, right_terms = list(left.values()), list(right.values())
        if operator == "/":
            left_terms = [tuple(itertools.chain(*left_terms))]
            self.nesting_components += left_terms[0]
        elif operator == "%in%":
            right_terms = [tuple(itertools.chain(*right_terms))]
        main_terms = {"*": [*left.values(), *right_terms], "/": list(left.values())}.get(operator, [])
        return _build_term_set([*main_terms, *(first + second for first in left_terms for second in right_terms)])

    def _expand_power(self, node: Node) -> TermSet:
        """Expand a power of a sum into its terms and their interactions up to that order."""
        base, exponent = self.expand_sum(node.children[0]), node.children[1].unwrapped
        if exponent.kind != "number" or not exponent.text.isdecimal() or exponent.text == "0":
            raise _make_formula_error(node, "raises several terms to a power that is not a whole number above zero")
        orders = range(1, int(min(float(exponent.text), len(base))) + 1)
        for term_count in itertools.accumulate(math.comb(len(base), order) for order in orders):
            _check_term_count(term_count)
        products = _build_term_set(
            itertools.chain(*combination) for k in orders for combination in itertools.combinations(base.values(), k)
        )
        if len(products) == len(base):
            raise _make_formula_error(node, "adds no product to its terms")
        self.expanded_powers.append(node.to_text())
        return products


def _is_arithmetic(power: Node) -> bool:
    """Return whether the base of `power` is one column or one function call, and not a set of terms."""
    base = power.children[0].unwrapped
    has_dot = any(node.kind == "dot" for node in base.iter_nodes())
    return not has_dot and (base.kind == "call" or len(base.columns) < 2) and not _is_sum_of_terms(base)


def _is_sum_of_terms(node: Node) -> bool:
    return node.kind == "chain" and set(node.operators) == {"+"} and all(child.columns for child in node.children)
