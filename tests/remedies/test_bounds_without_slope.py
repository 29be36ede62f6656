"""A bound on a column that the data do not identify holds or is refused."""

import numpy as np
import pytest
from support import assert_close, build_test_problem, simulate_outcomes

import collinea as cl

FAMILIES = ["gaussian", "binomial", "poisson"]
REMEDIES = {
    "ols": cl.LeastSquares,
    "ridge": lambda **bounds: cl.Ridge(0.1, **bounds),
    "ridge with keep": lambda **bounds: cl.Ridge(0.1, keep=["a"], **bounds),
    "lasso with refit": lambda **bounds: cl.Lasso(0.1, refit=True, **bounds),
    "elastic net": lambda **bounds: cl.ElasticNet(0.1, **bounds),
    "drop by VIF": lambda **bounds: cl.Drop(then=cl.LeastSquares(**bounds)),
    "combine": lambda **bounds: cl.Combine({"index": "b + c"}, then=cl.LeastSquares(**bounds)),
}


def generate_table(rng, family):
    x = rng.standard_normal((60, 3))
    y = x[:, 0] + rng.standard_normal(60) if family == "gaussian" else simulate_outcomes(rng, x, family)
    return dict(zip("abc", x.T)) | {"g": np.arange(60) % 4, "y": y}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("name", REMEDIES)
def test_fit_bound_excludes_zero_for_column_without_slope_is_refused(rng, name, family):
    table = generate_table(rng, family)
    with pytest.raises(cl.InputError, match=r"exclude zero for s \(lower=1, .* is constant"):
        cl.fit(table | {"s": np.full(60, 2.0)}, "y ~ a + b + c + s", REMEDIES[name](lower={"s": 1}), family=family)
    with pytest.raises(cl.InputError, match=r"exclude zero for s .*upper=-1 .* absorbed whole by g"):
        cl.fit(table | {"s": table["g"] / 2}, "y ~ a + b + c + s | g", REMEDIES[name](upper={"s": -1}), family=family)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("name", REMEDIES)
def test_fit_bound_on_duplicate_column_holds(rng, name, family):
    table = generate_table(rng, family)
    for column, index in (("a", 0), ("s", 3)):
        remedy = REMEDIES[name](lower={column: 3})
        assert cl.fit(table | {"s": table["a"]}, "y ~ a + b + c + s", remedy, family=family).coef[index] >= 3


def test_fit_bound_allows_zero_for_constant_column_is_accepted(rng):
    table = generate_table(rng, "gaussian") | {"s": np.full(60, 2.0)}
    assert cl.fit(table, "y ~ a + s", cl.LeastSquares(lower=0)).coef[1] == 0


@pytest.mark.parametrize("family", FAMILIES)
def test_problem_fit_column_constant_in_resample_holds_bound(rng, family):
    table = generate_table(rng, family)
    is_sampled = np.arange(60) >= 3
    problem = build_test_problem(table | {"s": 1.0 + is_sampled}, "y ~ a + s", family=family)
    resample = problem.build_training_sets(1.0 * is_sampled[None])
    bounded, unbounded = (
        resample.fit_remedy(remedy, np.zeros((1, 1))) for remedy in (cl.LeastSquares(lower={"s": 1}), cl.LeastSquares())
    )
    assert bounded[0, 0, 1] == 1
    assert_close(*resample.compute_losses(resample, [bounded, unbounded]), 1e-6)
