"""The option `center=True`: centring columns inside powers and products without changing the fitted values."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from collinea.design.design import Design
from collinea.formulas.expressions import Expression
from collinea.formulas.terms import Term, TermComponent, get_term_components
from collinea.ledger import LedgerEntry
from collinea.text import choose_plural_form, format_compact_number, format_list

Monomial = Counter[str | TermComponent]
"""The exponent of each numeric column in a term. Any other component is a single indeterminate."""


def _get_exponents(component: TermComponent) -> Counter[str] | None:
    """Return the exponent of each column in `component`, or None if it is named or is not a monomial."""
    if component.kind == "number":
        return Counter([component.source])
    return (
        Expression.from_text(component.source).exponents
        if component.kind == "expression" and not component.name
        else None
    )


def _build_monomial(term: Term) -> Monomial:
    monomial: Monomial = Counter()
    for component in term:
        monomial.update(_get_exponents(component) or [component])
    return monomial


def centre_design(
    design: Design,
    terms: Sequence[str | Term],
    has_intercept: bool,
    imputed_columns: Collection[str],
    compute_mean: Callable[[str], float],
) -> tuple[Design, list[LedgerEntry]]:
    """Return `design` with its powers and products centred where possible, and ledger entries on the outcome.

    Centring x at c turns x·z into x·z − c·z, so the model is unchanged only if it has every such lower-order term.
    `compute_mean` returns the centre of an input column, given its name.
    """
    monomials = [_build_monomial(get_term_components(term)) for term in terms]
    constant_monomials = [_build_monomial(())] if has_intercept else []
    model_monomials = {frozenset(monomial.items()) for monomial in [*monomials, *constant_monomials]}
    candidates = {
        name: None for monomial in monomials if monomial.total() > 1 for name in monomial if isinstance(name, str)
    }

    def can_centre(name: str) -> bool:
        containing_monomials = [monomial for monomial in monomials if name in monomial]
        # An imputed product does not vary with its other multiplicand as the lower-order term does.
        has_imputed_product = name in imputed_columns and any(len(monomial) > 1 for monomial in containing_monomials)
        return not has_imputed_product and all(
            frozenset((monomial - Counter([name])).items()) in model_monomials for monomial in containing_monomials
        )

    centres = {name: compute_mean(name) for name in candidates if can_centre(name)}
    ledger = []
    if centres:
        centre_list = format_list([f"{name} at {format_compact_number(centre, 6)}" for name, centre in centres.items()])
        ledger.append(
            LedgerEntry("recoded", f"Powers and products are formed after centring {centre_list}.", tuple(centres))
        )
    if uncentred := tuple(name for name in candidates if name not in centres):
        text = (
            f"{format_list(uncentred)} {choose_plural_form(uncentred, 'is', 'are')} not centred, "
            "which would change the fit: the formula lacks a lower-order term, or gaps in a product are filled in."
        )
        ledger.append(LedgerEntry("read", text, uncentred))
    return apply_centres(design, centres), ledger


def apply_centres(design: Design, centres: dict[str, float]) -> Design:
    """Return `design` with `centres` subtracted from their input columns in each term of degree above 1."""
    column_components = {
        column: tuple(
            replace(component, is_centred=not centres.keys().isdisjoint(_get_exponents(component) or ()))
            for component in components
        )
        for column, components in design.column_components.items()
        if centres and _build_monomial(components).total() > 1
    }
    return replace(design, centres=centres, column_components=design.column_components | column_components)
