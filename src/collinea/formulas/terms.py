"""Model terms: products of columns, factors and expressions."""

from dataclasses import dataclass, replace
from typing import Literal

from collinea.formulas.expressions import Degrees, Expression
from collinea.formulas.syntax import Node, quote_name


@dataclass(frozen=True)
class TermComponent:
    """One multiplicand of a model column."""

    kind: Literal["number", "expression", "factor", "missing"]
    source: str
    """A column's name, or the text of an expression."""
    level: str | None = None
    name: str | None = None
    """The user's name for a derived expression."""
    is_centred: bool = False
    """Whether `Design.centres` are subtracted from its columns before evaluation."""

    @property
    def columns(self) -> list[str]:
        return Expression.from_text(self.source).columns if self.kind == "expression" else [self.source]

    @property
    def has_lags(self) -> bool:
        return self.kind == "expression" and Expression.from_text(self.source).has_lags

    @property
    def unlagged_label(self) -> str:
        """The label with `lag` calls removed, which is shared by all lags of one series."""
        if self.kind != "expression":
            return self.label
        tree = Expression.from_text(self.source).tree
        # With several columns, only a lag of the whole expression shifts the same series.
        should_recurse = sum(node.kind == "name" for node in tree.iter_nodes()) == 1
        return _strip_lags(tree, should_recurse).to_text()

    @property
    def label(self) -> str:
        if self.name:
            return self.name
        if self.kind == "expression":
            return Expression.from_text(self.source).label
        if self.kind == "missing":
            return f"{self.source}[missing]"
        return self.source if self.level is None else f"{self.source}[{self.level}]"


Term = tuple[TermComponent, ...]


def _strip_lags(node: Node, should_recurse: bool) -> Node:
    if node.kind == "call" and node.text in ("lag", "I"):
        return _strip_lags(node.children[0].unwrapped, should_recurse)
    return (
        replace(node, children=tuple(_strip_lags(child, True) for child in node.children)) if should_recurse else node
    )


def format_term_label(term: Term) -> str:
    return ":".join(component.label for component in term)


def compute_degrees(term: Term) -> Degrees:
    """Return the term's degrees as a polynomial. All levels of a factor are one indeterminate."""

    def compute_component_degrees(component: TermComponent) -> Degrees:
        if component.kind == "expression":
            return Expression.from_text(component.source).degrees
        name = quote_name(component.source)
        return Degrees.from_indeterminate(name if component.kind == "number" else f"{component.kind}({name})")

    return Degrees.from_product((compute_component_degrees(component), 1) for component in term)


def get_term_components(term: str | Term) -> Term:
    """Return the components of `term`. A string is the name of a plain numeric column."""
    return (TermComponent("number", term),) if isinstance(term, str) else term


def format_differenced_term(term: Term) -> str:
    """Return `term` in formula syntax, with the product of its numeric components wrapped in `diff`."""
    source_texts = {
        component: component.source if component.kind == "expression" else quote_name(component.source)
        for component in term
    }
    numeric_product = " * ".join(text for component, text in source_texts.items() if component.kind != "factor")
    differences = [f"diff({numeric_product})"] if numeric_product else []
    factors = [f"C({text})" for component, text in source_texts.items() if component.kind == "factor"]
    return ":".join(differences + factors)
