"""Formulas expand to the specified columns, or raise InputError."""

import formulaic
import numpy as np
import pytest
from acceptance import require_acceptance
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close, format_ledger

import collinea as cl

_rng = np.random.default_rng(11)
DATA = {name: _rng.uniform(1, 3, 90) for name in ("a", "b", "c", "x", "z", "floor area", "y")}
DATA |= {"f": _rng.choice(["p", "q", "r"], 90), "k": _rng.integers(1, 4, 90)}
a, b, x, z, y = (DATA[name] for name in "abxzy")


def design(formula, data=DATA, **options):
    model = cl.fit(data, formula, cl.Ridge(1.0), **options)
    return dict(zip(model.selected, model.encode(data).x.T, strict=True))


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        ("I((x - 15)^2)", {"(x - 15)^2": (x - 15) ** 2}),
        ("(x - 15)^2", {"(x - 15)^2": (x - 15) ** 2}),
        ("(x - 1)**2", {"(x - 1)^2": (x - 1) ** 2}),
        ("I((x/z)^2)", {"(x / z)^2": (x / z) ** 2}),
        ("I((x + z)^2)", {"(x + z)^2": (x + z) ** 2}),
        ("log(x) + log(x)^2", {"log(x)": np.log(x), "log(x)^2": np.log(x) ** 2}),
        ("abs(x)**2", {"abs(x)^2": x**2}),
        ("x^(1/2)", {"x^(1 / 2)": np.sqrt(x)}),
        ("x^-1 + 2^z", {"x^-1": 1 / x, "2^z": 2**z}),
        ("I(-x^2 + z^x^2)", {"-x^2 + z^x^2": -(x**2) + z ** (x**2)}),
        ("log(x + z)^2", {"log(x + z)^2": np.log(x + z) ** 2}),
        ("np.sqrt(floor area)", {"sqrt(floor area)": np.sqrt(DATA["floor area"])}),
        ("a %in% f", {f"a:f[{level}]": a * (DATA["f"] == level) for level in "pqr"}),
        ("(a + b)^2", {"a": a, "b": b, "a:b": a * b}),
        ("x:x^2", {"x:x^2": x**3}),
    ],
)
def test_formula_terms_expand_to_expected_columns(terms, expected):
    found = design(f"y ~ {terms}")
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        assert_close(found[name], values, 1e-14)


def test_formula_centred_square_fits_parabola():
    wide = 10 * x
    model = cl.fit({"x": wide, "y": (wide - 15) ** 2}, "y ~ I((x - 15)^2)")
    assert_close(model.coef, [1])
    assert model.train_rmse < 1e-12


@pytest.mark.parametrize(("left", "values"), [("log(y)^2", np.log(y) ** 2), ("y - a", y - a), ("100*y/a", 100 * y / a)])
def test_formula_target_expression_is_evaluated(left, values):
    assert_close(cl.fit(DATA, f"{left} ~ b").coef, cl.fit(b[:, None], values).coef)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ . - Typo", "no column named 'Typo'"),
        ("y ~ a - b", "removes b"),
        ("y ~ -a", "removes a"),
        ("y ~ (a - b)^2", "removes b"),
        ("y ~ (a*b)^2", "adds no product"),
        ("y ~ (a + b)^0.5", "whole number"),
        ("y ~ a/b", "I\\(a/b\\)"),
        ("y ~ a*a", "x\\^2"),
        ("y ~ 2*a", "no term"),
        ("y ~ (a + 1):b", "no term"),
        ("y ~ a + 3", "no term"),
        ("y + a ~ b", "one target"),
        ("y ~ a ~ b", "'~' is out of place"),
        ("y ~ a | f | b", "'\\|' is out of place"),
        ("y ~ a b", "'b' is out of place"),
        ("y ~ C(k, 2)", "',' is out of place"),
        ("y ~ C(k)^2", "may use only"),
        ("y ~ I(a:b)", "may use only"),
        ("y ~ a + y:b", "is the target"),
        ("y ~ " + "(" * 500 + "a" + ")" * 500, "nests more than"),
    ],
)
def test_invalid_formula_raises(formula, message):
    with pytest.raises(cl.InputError, match=message):
        cl.fit(DATA, formula)


def test_formula_dot_excludes_unusable_columns():
    data = {"id": [f"station {i}" for i in range(90)], "wind": a, "humidity": y, "g": DATA["k"]}
    model = cl.fit(data, "humidity ~ . - g", groups="g")
    assert model.columns == ("wind",)
    assert "Set aside id" in format_ledger(model)
    with pytest.raises(cl.InputError, match="which exclude leaves out"):
        cl.fit(data, "humidity ~ wind", exclude="wind")


def test_large_formula_expands_or_raises_at_term_limit(rng):
    data = {f"v{j}": rng.standard_normal(20) for j in range(3000)} | {"y": rng.standard_normal(20)}
    names = list(data)[:-1]
    model = cl.fit(data, f"y ~ ({' + '.join(names[:10])})^7", cl.Ridge(1.0))
    assert len(model.columns) == 967
    assert "is multiplied out" in format_ledger(model)
    assert len(cl.fit(data, f"y ~ {' + '.join(names)}", cl.Ridge(1.0)).columns) == 3000
    for terms in (".^3", f"({' + '.join(names[:40])})^1000000000000", ".*."):
        with pytest.raises(cl.InputError, match="more than 100,000 terms"):
            cl.fit(data, f"y ~ {terms}")


def test_formula_column_name_with_operators_is_resolved():
    data = {"a*b": x, "a": a, "b": b, "m^2": z, "y": y}
    assert list(design("y ~ a*b + m^2", data)) == ["a", "b", "a:b", "m^2"]
    assert_close(design("y ~ `a*b`", data)["a*b"], x)


COLUMNS = st.sampled_from(["a", "b", "x", "floor area"]).map(lambda name: (f"`{name}`", DATA[name], 5))
NUMBERS = st.sampled_from(["2", "0.5", "1e-1", "15"]).map(lambda text: (text, float(text), 5))
BINARY = {"+": (np.add, 1), "-": (np.subtract, 1), "*": (np.multiply, 2), "/": (np.divide, 2), "^": (np.power, 4)}
FUNCTIONS = ["abs", "cos", "exp", "log", "log1p", "log2", "log10", "sin", "sqrt"]


def parenthesize_operand(part, binding):
    """Return the text of `part`, in parentheses only if its precedence is below `binding`."""
    return part[0] if part[2] >= binding else f"({part[0]})"


@np.errstate(all="ignore")
def build_binary_expression(left, sign, right, gap):
    operation, binding = BINARY[sign]
    sides = parenthesize_operand(left, binding + (sign == "^")), parenthesize_operand(right, binding + (sign != "^"))
    return f"{gap}{'**' if sign == '^' and gap else sign}{gap}".join(sides), operation(left[1], right[1]), binding


@np.errstate(all="ignore")
def build_unary_expression(name, part):
    if name == "-":
        return f"-{parenthesize_operand(part, 3)}", -part[1], 3
    return f"{name}({part[0]})", getattr(np, name)(part[1]), 5


ARITHMETIC = st.recursive(
    COLUMNS | NUMBERS,
    lambda inner: (
        st.builds(build_binary_expression, inner, st.sampled_from(list(BINARY)), inner, st.sampled_from(["", " "]))
        | st.builds(build_unary_expression, st.sampled_from(["-", *FUNCTIONS]), inner)
    ),
    max_leaves=6,
).filter(
    lambda part: (
        np.ndim(part[1]) and np.abs(part[1]).max() < 1e20 and np.ptp(part[1]) > 1e-6 * np.abs(part[1]).max() > 1e-20
    )
)


@require_acceptance(0.65)
@settings(max_examples=300)
@given(st.lists(ARITHMETIC, min_size=1, max_size=3), st.sampled_from("+:*"))
def test_each_column_is_what_numpy_makes_of_it(parts, operator):
    texts = [f"I({text})" for text, _, _ in parts]
    labels = [next(iter(design(f"y ~ {text}"))) for text in texts]
    if len(set(labels)) < len(labels):
        return False
    sets = {"+": [[i] for i in range(len(parts))], ":": [range(len(parts))]}.get(operator)
    sets = sets or [[i for i in range(len(parts)) if bits >> i & 1] for bits in range(1, 2 ** len(parts))]
    found = design(f"y ~ {operator.join(texts)} + z")
    assert len(found) == len(sets) + 1
    for members in sets:
        assert_close(
            found[":".join(labels[i] for i in members)], np.prod([parts[i][1] for i in members], axis=0), 1e-13
        )
    return True


TERMS = st.recursive(
    st.sampled_from(["a", "b", "c", "x", "log(z)"]),
    lambda inner: (
        st.builds("({} {} {})".format, inner, st.sampled_from("+-:*"), inner)
        | st.builds("{} {} {}".format, inner, st.sampled_from("+:*"), inner)
        | st.builds("({} + {})^{}".format, inner, inner, st.sampled_from("23"))
    ),
    max_leaves=7,
)


@require_acceptance(0.3)
@settings(max_examples=300)
@given(TERMS, st.sampled_from(["", " - 1", " + 0", " + 1"]))
def test_the_algebra_of_terms_agrees_with_formulaic(terms, ending):
    try:
        model = cl.fit(DATA, f"y ~ {terms}{ending}", cl.Ridge(1.0))
    except cl.InputError as error:
        assert any(cause in str(error) for cause in ("removes", "by itself", "adds no", "by no term", "No predictor"))
        return False
    theirs = {frozenset(map(str, term.factors)) for term in formulaic.Formula(f"y ~ {terms}{ending}").rhs}
    assert (model.intercept != 0) == (frozenset("1") in theirs)
    if not any("^" in name for name in model.columns):  # (a + a)^2 and the like are arithmetic here
        assert {frozenset(name.split(":")) for name in model.columns} == theirs - {frozenset("1")}
    return True


@require_acceptance(0.05)
@settings(max_examples=600)
@given(st.integers(0, 2**32 - 1))
def test_a_changed_formula_is_fitted_as_labelled_or_refused(seed):
    rng = np.random.default_rng(seed)
    text = list(rng.choice(["y ~ a + b*c + log(x)^2", "log(y) ~ I((x - 15)^2) + a:b - 1", "y ~ (a + b + c)^2 + x^2"]))
    for _ in range(rng.integers(1, 4)):
        at = rng.integers(len(text) + 1)
        text[at : at + rng.integers(2)] = rng.choice([*"+-*/:^()~`.|,' 0129abzI\\\n\0é", "**", "%in%", "1e999", ""])
    try:
        found = design("".join(text))
    except cl.InputError:
        found = {}
    scope = {**DATA, "area": DATA["floor area"], "I": np.positive, "log": np.log, "log2": np.log2, "log10": np.log10}
    for name, values in found.items():
        if "[" not in name and name not in DATA:
            assert_close(
                values,
                np.prod(
                    [eval(part.replace("^", "**").replace("floor area", "area"), scope) for part in name.split(":")],
                    axis=0,
                ),
                1e-12,
            )
    return bool(found)


@pytest.mark.parametrize(
    ("terms", "centred"),
    [
        ("x + x^2 + I(x^3/10)", {"x"}),
        ("x*z", {"x", "z"}),
        ("x*f + log(x)", {"x"}),
        ("I((x - 15)**2)", set()),
        ("x + x^2 + I((x - 15)^3)", {"x"}),
        ("x:z", set()),
        ("x + x:z", {"z"}),
        ("x + x^3", set()),
        ("x + z + I(x*z)", {"x", "z"}),
        ("x*z - 1", set()),
        ("x + x:f", set()),
    ],
)
@pytest.mark.parametrize("gaps", [False, True])
def test_centring_preserves_fitted_values(terms, centred, gaps):
    data = DATA | {"z": np.where(np.arange(90) % 9, z, np.nan)} if gaps else DATA
    actual, plain = (cl.fit(data, f"y ~ {terms}", center=center, missing="impute") for center in (True, False))
    assert_close(actual.predict(data), plain.predict(data))
    assert set(actual.design.centres) == centred - ({"z"} if gaps else set())
    if "(x - 15)^3" in actual.columns:
        assert_close(actual.encode(data).x[:, -1], (x - 15) ** 3)
