"""A formula written for R has R's meaning, or is refused."""

import json

import numpy as np
import pytest
from support import FIXTURES, assert_close

import collinea as cl
from collinea.formulas.formula import Formula
from collinea.formulas.syntax import quote_name

_rng = np.random.default_rng(5)
DATA = {name: _rng.integers(1, 6, 120) for name in ("z", "q", "firm", "year")}
DATA |= {"x": _rng.standard_normal(120), "y": _rng.standard_normal(120), "f": _rng.choice(["u", "v", "w"], 120)}


def test_parse_combined_operators_matches_r_terms():
    r_expansions = json.loads((FIXTURES / "r" / "formula_terms.json").read_text())
    accepted_count = 0
    for text, r_labels in r_expansions.items():
        try:
            formula = Formula.from_text(f"y ~ {text}", list("yabcd"), str, [])
        except cl.InputError as error:
            assert any(cause in str(error) for cause in ("removes", "by itself", "two signs")), text
            continue
        accepted_count += 1
        expected = {frozenset(label.split(":")) for label in r_labels.split()}
        assert {frozenset(piece.source for piece in term) for term in formula.terms} == expected, text
    assert accepted_count >= 230


def test_fit_nesting_inside_crossing_binds_tighter():
    assert cl.fit(DATA, "y ~ x * z %in% f").columns == cl.fit(DATA, "y ~ x + z:f + x:z:f").columns


def test_fit_plus_minus_one_removes_intercept():
    assert not cl.fit(DATA, "y ~ x + -1").has_intercept


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ x + z | q + z",
        "y ~ x + z | Z + q",
        "y ~ x + f | q + f",
        "y ~ x + C(z) | q + C(z)",
        "y ~ x + log(z) | q + log(z)",
        "y ~ x + z | . - x + q",
        "y ~ x*z | q*z",
        "y ~ x*z | q + z + q:z",
        "y ~ z | x | q",
        "y ~ z | x ~ q",
        "y ~ z | f | x ~ q",
        "y ~ z | f | (x ~ q) | firm",
        "y ~ 1 + z + [x ~ q]",
    ],
)
def test_fit_instrumental_variable_syntax_is_refused(formula):
    with pytest.raises(cl.InputError, match="instruments are not supported"):
        cl.fit(DATA, formula)


@pytest.mark.parametrize(
    ("formula", "with_dummies"),
    [
        ("y ~ x + x:f | f", "y ~ x + x:f + f"),
        ("y ~ x | firm + year", "y ~ x + C(firm) + C(year)"),
        ("y ~ x + f | f", "y ~ x + f"),
        ("y ~ x*f | f + year", "y ~ x*f + C(year)"),
        ("y ~ x + C(firm) | firm + year", "y ~ x + C(firm) + C(year)"),
        ("y ~ x + z | z:f + year", "y ~ x + C(z)*f + C(year)"),
    ],
)
def test_fit_absorbing_formula_equals_dummies(formula, with_dummies):
    assert_close(cl.fit(DATA, formula).predict(DATA), cl.fit(DATA, with_dummies).predict(DATA), 1e-7)


@pytest.mark.parametrize("name", ["a`b", "`a`", "``", 'it\'s "a"', "a\\"])
def test_quoted_name_with_quote_characters_round_trips(name):
    model = cl.fit({name: DATA["z"], "y": DATA["y"]}, f"y ~ log({quote_name(name)})")
    assert_close(model.coef, cl.fit(DATA, "y ~ log(z)").coef)


def test_fit_factor_target_takes_only_two_classes():
    data = DATA | {"k": np.where(DATA["z"] > 3, 10, 2)}
    assert_close(cl.fit(data, "C(k) ~ x").coef, cl.fit(data | {"k": DATA["z"] > 3}, "k ~ x", family="binomial").coef)
    for source in (data, iter([data | {"z": data["k"]}, data])):
        with pytest.raises(cl.InputError, match="more than two classes"):
            cl.fit(source, "C(z) ~ x")
