"""Remedies as values, kept columns, and limits on terms."""

import numpy as np
import pytest
from support import assert_close, make_correlated_data, stack_columns

import collinea as cl


@pytest.mark.parametrize("shape", [(100, 20), (30, 200), (30, 600)])
@pytest.mark.parametrize("remedy", [cl.Lasso, cl.ElasticNet])
def test_max_terms_limits_selected_columns(rng, shape, remedy):
    x, y = make_correlated_data(rng, *shape)
    y += 10 * x[:, 0]
    assert 0 < len(cl.fit(x, y, remedy(max_terms=3)).selected) <= 3
    assert (cl.stability(x, y, remedy(max_terms=3), 10).coef_std != 0).sum(axis=1).max() <= 3
    fixed = cl.fit(x, y, remedy(1e-3, max_terms=3))
    assert len(fixed.selected) == 3
    assert cl.fit(x, y, remedy(fixed.setting)).selected == fixed.selected
    assert "to keep to 3 terms" in fixed.notes[0]


def test_keep_matches_normal_equations(rng):
    x, y = make_correlated_data(rng, 30, 6)
    z = (x - x.mean(axis=0)) / x.std(axis=0)
    expected = np.linalg.solve(z.T @ z / 30 + np.diag([0.5, 0, 0.5, 0.5, 0, 0.5]), z.T @ y / 30)
    assert_close(cl.fit(x, y, cl.Ridge(0.5, keep=["x2", "x5"])).coef_std, expected)


@pytest.mark.parametrize(
    "make",
    [
        lambda: cl.Ridge(-1),
        lambda: cl.Ridge([]),
        lambda: cl.Lasso(float("nan")),
        lambda: cl.PCR(1.5),
        lambda: cl.ElasticNet(mix=2),
        lambda: cl.Lasso(max_terms=0),
        lambda: cl.Prior({"a": 1}),
        lambda: cl.Prior({"a": (1, 0)}),
        lambda: cl.Combine({}),
        lambda: cl.Drop("a", protect=["a"]),
        lambda: cl.TotalLeastSquares({"a": 0}),
        lambda: cl.Ridge("big"),
    ],
)
def test_remedy_invalid_arguments_raise_at_construction(make):
    with pytest.raises(cl.InputError):
        make()


def test_remedies_are_immutable_and_hashable():
    assert cl.Ridge(np.array([1.0, 2.0])) == cl.Ridge([1, 2])
    assert len({cl.Drop("a"), cl.Drop("a"), cl.Combine({"s": "a + b"}), cl.Prior({"a": (0, 1)})}) == 3
    assert repr(cl.ElasticNet(0.1, unit=1)) == "ElasticNet(lam=0.1, unit=1.0)"
    with pytest.raises(AttributeError):
        cl.Ridge(1).lam = 2


@pytest.mark.parametrize("remedy", [cl.Ridge, cl.Lasso, cl.ElasticNet])
@pytest.mark.parametrize("seed", range(5))
def test_column_in_span_of_kept_columns_has_zero_coef(remedy, seed):
    x, y = make_correlated_data(np.random.default_rng(seed), 60, 2)
    x[:, 0] += 1e6
    model = cl.fit(stack_columns(x, x[:, 0] + x[:, 1] - 1e6), y, remedy(keep=["x1", "x2"]))
    assert_close(model.coef, [*cl.fit(x, y).coef, 0], 1e-8)
