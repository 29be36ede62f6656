import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import lsq_linear
from support import (
    DIABETES,
    FIXTURES,
    apply_inverse_link,
    assert_close,
    make_correlated_data,
    run_cli,
    run_cli_json,
    seeds,
    simulate_outcomes,
    stack_columns,
)

import collinea as cl


def gap(x, y, model, lower, upper, lasso=0.0, ridge=0.0, kept=()):
    """Return the maximum KKT violation, in standardised units."""
    assert ((model.coef >= lower) & (model.coef <= upper)).all()
    link = x @ model.coef + model.intercept
    residuals = y - (link if model.family == "gaussian" else apply_inverse_link(link, model.family))
    z, b, is_penalised = (x - x.mean(axis=0)) / x.std(axis=0), model.coef_std, ~np.isin(np.arange(x.shape[1]), kept)
    gradient, threshold = z.T @ residuals / len(y) - ridge * b * is_penalised, lasso / 2 * is_penalised
    up = np.where(model.coef < upper, gradient - np.where(b < 0, -threshold, threshold), 0)
    down = np.where(model.coef > lower, np.where(b > 0, threshold, -threshold) - gradient, 0)
    return max(up.max(), down.max(), abs(residuals.mean())) / (np.abs(z.T @ y).max() / len(y))


def bounds(rng, x):
    """Draw bounds of five kinds: unbounded, at zero, containing zero, excluding zero, and fixed."""
    ends = np.array(
        [[-np.inf, np.inf], [0, np.inf], [-np.inf, 0], [-0.2, 0.1], [0.02, 0.3], [-0.3, -0.01], [0.03, 0.03]]
    )
    odd = min(0.1, 1 / x.shape[1])
    lower, upper = (
        ends[rng.choice(7, x.shape[1], p=[0.2, 0.5 - 3 * odd, 0.15, 0.15, odd, odd, odd])] / x.std(axis=0)[:, None]
    ).T
    return lower, upper, {"lower": by_name(lower), "upper": by_name(upper)}


def by_name(values):
    return {f"x{j + 1}": value for j, value in enumerate(values)}


def test_fit_binding_bound_refits_other_coefficients():
    x, y = stack_columns(range(1, 7), [1, 3, 2, 5, 4, 7]), np.array([-3, -3, 0, -1, 3, 2.0])
    model = cl.fit(x, y, cl.LeastSquares(lower=0))
    assert_close([model.intercept, *model.coef], [-68 / 15, 1.2, 0])
    assert model.binding == {"x2": "lower"}
    assert model.interval is None
    assert "No bound binds" in cl.fit(x, y, cl.LeastSquares(lower=-100)).notes[0]


def test_path_bounded_lasso_grid_starts_at_first_feasible_entry():
    x, y = stack_columns(range(1, 7), [1, 0, 0, 1, 0, 1]), np.array([9, 6, 5, 6, 2, 3.0])
    assert_close(cl.path(x, y, cl.Lasso(lower=0)).values[0], 5 / 3)
    model = cl.fit(x, y, cl.Lasso(0.2, lower=0))
    assert_close([model.intercept, *model.coef], [4.43333, 0, 1.46667], 1e-5)


@given(seeds, st.sampled_from([(12, 3), (60, 12), (200, 40)]), st.sampled_from([0, 0.9, 0.999]))
def test_least_squares_matches_scipy(seed, shape, r):
    rng = np.random.default_rng(seed)
    x, y = make_correlated_data(rng, *shape, r)
    x *= 10.0 ** rng.integers(-2, 3, shape[1])
    lower, upper, named = bounds(rng, x)
    z = (x - x.mean(axis=0)) / x.std(axis=0)
    theirs, free = np.where(lower == upper, lower * x.std(axis=0), 0), lower < upper  # SciPy takes no fixed columns
    ends = (lower * x.std(axis=0))[free], (upper * x.std(axis=0))[free]
    if free.any():
        theirs[free] = lsq_linear(z[:, free], y - y.mean() - z @ theirs, ends, "bvls", tol=1e-14, max_iter=1000).x
    assert_close(cl.fit(x, y, cl.LeastSquares(**named)).coef_std, theirs, 1e-8)


@settings(max_examples=150)
@given(
    seeds,
    st.sampled_from([(40, 6), (150, 30), (30, 45), (40, 600), (5000, 60)]),
    st.sampled_from([0, 0.9, 0.9999, 1]),
    st.sampled_from(["gaussian", "gaussian", "binomial", "poisson"]),
    st.sampled_from(["ols", "ridge", "lasso", "enet"]),
    st.booleans(),
)
def test_the_optimality_conditions_hold(seed, shape, r, family, method, keeps):
    rng = np.random.default_rng(seed)
    x, y = make_correlated_data(rng, *shape, r)
    y = y if family == "gaussian" else simulate_outcomes(rng, x, family, strength=0.7)
    (lower, upper, named), lam = bounds(rng, x), float(10 ** rng.uniform(-2.5, 0))
    if method == "ols" and family != "gaussian" and shape[0] < 10 * shape[1]:  # it would be separated
        lower, upper = np.maximum(lower, -0.5), np.maximum(np.minimum(upper, 0.5), lower)
        named = {"lower": by_name(lower), "upper": by_name(upper)}
    named |= {"keep": ["x1", "x5"]} if keeps and method != "ols" else {}
    remedy, lasso, ridge = {
        "ols": lambda: (cl.LeastSquares(**named), 0, 0),
        "ridge": lambda: (cl.Ridge(lam, **named), 0, lam),
        "lasso": lambda: (cl.Lasso(lam, **named), lam, 0),
        "enet": lambda: (cl.ElasticNet(lam, unit=1, **named), lam / 2, lam / 2),
    }[method]()
    model = cl.fit(x, y, remedy, family=family)
    assert gap(x, y, model, lower, upper, lasso, ridge, (0, 4) if "keep" in named else ()) < 1e-9


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson"])
def test_fit_bounded_lasso_matches_r_glmnet(family):
    answers = json.loads((FIXTURES / "r" / "bounds.json").read_text())
    x, family_answers = np.array(answers["x"]), answers[family]
    limits = {side: by_name(answers[side]) for side in ("lower", "upper")}
    for lam, expected in zip(family_answers["lambda"], family_answers["lasso"]):
        model = cl.fit(x, np.array(family_answers["y"]), cl.Lasso(2 * lam, **limits), family=family)
        assert_close([model.intercept, *model.coef], expected, 1e-5)


@pytest.mark.parametrize(("family", "shape"), [("gaussian", (60, 8)), ("gaussian", (30, 530)), ("poisson", (80, 6))])
@pytest.mark.parametrize("kind", [cl.Ridge, cl.Lasso])
def test_bounded_cv_matches_refits(rng, family, shape, kind):
    x, y = make_correlated_data(rng, *shape)
    y, fold, grid = (
        y if family == "gaussian" else simulate_outcomes(rng, x, family),
        np.arange(len(y)) % 3,
        [1.0, 0.3, 0.05],
    )
    tuning, squares = cl.fit(x, y, kind(grid, lower=0, upper=0.4), cv=fold, family=family).tuning, np.zeros(3)
    for k in range(3):
        for i, lam in enumerate(grid):
            part = cl.fit(
                x[fold != k],
                y[fold != k],
                kind(lam, lower=0, upper=0.4),
                family=family,
                test=(x[fold == k], y[fold == k]),
            )
            squares[i] += part.test.deviance * (fold == k).sum()
    assert_close(tuning.mse, squares / len(y), 1e-6)


def test_stability_reports_share_at_bound(diabetes):
    stability = cl.stability(diabetes, "target", cl.LeastSquares(lower={"s1": 0, "bmi": 0}), 100)
    shares = dict(zip(stability.columns, stability.share_at_bound))
    assert shares["s1"] > 0.9
    assert shares["bmi"] == shares["age"] == 0
    assert "at a bound" in str(stability)


def test_lasso_refit_and_max_terms_respect_bounds(diabetes):
    model = cl.fit(diabetes, "target", cl.Lasso(lower=0, max_terms=3, refit=True))
    assert model.selected == ("bmi", "bp", "s5")
    assert_close(model.coef[model.coef != 0], cl.fit(diabetes, "target ~ bmi + bp + s5").coef)


def test_bounded_fixed_effects_match_dummies(rng):
    x, y = make_correlated_data(rng, 90, 4)
    table = {**dict(zip("abcd", x.T)), "g": np.arange(90) % 6, "y": y - 2 * x[:, 1]}
    limits = {"lower": dict.fromkeys("abcd", 0)}
    absorbed = cl.fit(table, "y ~ a + b + c + d | g", cl.LeastSquares(**limits))
    assert_close(absorbed.coef, cl.fit(table, "y ~ a + b + c + d + C(g)", cl.LeastSquares(**limits)).coef[:4])
    assert absorbed.binding


def test_fit_separation_within_bounds_raises():
    x, y = np.arange(8.0)[:, None], 1.0 * (np.arange(8) > 3)
    with pytest.raises(cl.InputError, match="no finite fit"):
        cl.fit(x, y, cl.LeastSquares(lower=0))
    assert cl.fit(x, y, cl.LeastSquares(upper=2)).coef[0] == 2


@pytest.mark.parametrize(
    ("limits", "cause"),
    [
        ({"lower": 1, "upper": 0}, "above the upper"),
        ({"lower": {"bmo": 0}}, "bmi"),
        ({"lower": "0"}, "must be a number"),
    ],
)
def test_fit_invalid_bounds_raises(diabetes, limits, cause):
    with pytest.raises(cl.InputError, match=cause):
        cl.fit(diabetes, "target", cl.Ridge(1, **limits))


def test_fit_command_bounds_match_library_and_saved_model(diabetes, tmp_path):
    flags = ("fit", DIABETES, "-t", "target", "--lower", "s1=0,s2=0", "--upper", "20", "--save", tmp_path / "m.json")
    model = cl.fit(diabetes, "target", cl.LeastSquares(lower={"s1": 0, "s2": 0}, upper=20))
    assert run_cli_json(*flags)["binding"] == cl.load(tmp_path / "m.json").binding == model.binding
    assert "upper bound binds for s5" in run_cli(*flags).stdout


@pytest.mark.parametrize(
    ("remedy", "cause"),
    [
        (cl.Lasso(lower={"s1": 1, "s2": 1, "s3": 1}, max_terms=2), "more than max_terms"),
        (cl.Drop("s1", then=cl.LeastSquares(lower={"s1": 1})), "dropped and bounded"),
    ],
)
def test_fit_bounds_conflicting_with_remedy_raises(diabetes, remedy, cause):
    with pytest.raises(cl.InputError, match=cause):
        cl.fit(diabetes, "target", remedy)


def test_fit_command_bound_accepts_name_with_comma(diabetes, tmp_path):
    diabetes.rename({"s1": "s1, total"}).write_csv(tmp_path / "d.csv")
    assert run_cli_json("fit", tmp_path / "d.csv", "-t", "target", "--lower", "`s1, total`=0,bp=0")["binding"] == {
        "s1, total": "lower"
    }


@pytest.mark.parametrize("width", [1, 3, 600])
def test_bounded_ridge_huge_penalty_satisfies_kkt(rng, width):
    x = rng.standard_normal((30, width))
    y = x.sum(axis=1) + rng.standard_normal(30)
    for lam in np.geomspace(1e3, 1e12, 40):
        assert gap(x, y, cl.fit(x, y, cl.Ridge(lam, lower=0)), 0, np.inf, ridge=lam) < 1e-9
