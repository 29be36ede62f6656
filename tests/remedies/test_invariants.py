"""Seeded properties of the remedies, against optimality conditions and reference loops."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    STANDARD_REMEDIES,
    assert_close,
    compute_kkt_violation,
    correlations,
    fit_reference_model,
    make_correlated_data,
    seeds,
    shapes,
    stack_columns,
)

import collinea as cl


@given(seeds, shapes, correlations, st.sampled_from([1.0, 0.999, 0.5, 0.05]), st.booleans())
def test_optimality_conditions_hold_along_the_path(seed, shape, r, mix, with_identities):
    rng = np.random.default_rng(seed)
    x, y = make_correlated_data(rng, *shape, r)
    if with_identities:
        x[:, 1], x[:, -1] = -2 * x[:, 0], x[:, 0] + x[:, shape[1] // 2]
    x = x * 10 ** rng.uniform(-3, 3, shape[1])
    path = cl.path(x, y, cl.Lasso() if mix == 1 else cl.ElasticNet(mix=mix))
    assert not path.coef[0].any()
    for lam, coef in zip(path.values, path.coef_std):
        assert compute_kkt_violation(x, y, coef, lam * mix / 2, lam * (1 - mix) / y.std()) < 1e-9
    alone = cl.fit(x, y, cl.ElasticNet(path.values[-1], mix=mix))
    assert (
        compute_kkt_violation(x, y, alone.coef_std, path.values[-1] * mix / 2, path.values[-1] * (1 - mix) / y.std())
        < 1e-9
    )


@given(seeds, st.sampled_from([(30, 5), (14, 40)]), st.sampled_from(STANDARD_REMEDIES), st.booleans(), st.booleans())
def test_a_weight_of_two_is_the_row_twice(seed, shape, remedy, scale, intercept):
    rng = np.random.default_rng(seed)
    x, y = make_correlated_data(rng, *shape)
    weights, fold = np.append(rng.integers(0, 4, len(y) - 8), np.ones(8, int)), np.arange(len(y)) % 3
    remedy = {
        "lasso": cl.Lasso([0.05, 0.5]),
        "enet": cl.ElasticNet([0.05, 0.5]),
        "ridge": cl.Ridge([0.01, 1]),
        "pcr": cl.PCR([1, 3]),
        "pls": cl.PLS([1, 3]),
    }.get(remedy, remedy)
    options = {"scale": scale, "intercept": intercept}
    weighted = cl.fit(x + 1, y, remedy, freq_weights=weights, cv=fold, **options)
    repeated = cl.fit((x + 1).repeat(weights, axis=0), y.repeat(weights), remedy, cv=fold.repeat(weights), **options)
    assert_close(weighted.coef, repeated.coef, 1e-8)
    if weighted.tuning:
        assert_close(weighted.tuning.mse, repeated.tuning.mse, 1e-8)


@given(seeds, st.sampled_from([(40, 6), (20, 50)]), st.sampled_from(STANDARD_REMEDIES))
def test_units_and_order_of_columns_change_nothing(seed, shape, remedy):
    rng = np.random.default_rng(seed)
    x, y = make_correlated_data(rng, *shape)
    units, order = 10 ** rng.uniform(-6, 6, shape[1]), rng.permutation(shape[1])
    plain, changed = cl.fit(x, y, remedy), cl.fit(((x + 7) * units)[:, order], y, remedy)
    assert_close(changed.coef_std, plain.coef_std[order], 1e-7)
    assert_close(plain.predict(x), plain.intercept + x @ plain.coef, 1e-14)


@pytest.mark.parametrize("shape", [(40, 5), (15, 40)])
def test_fit_without_scaling_or_intercept_matches_closed_form(rng, shape):
    x, y = make_correlated_data(rng, *shape)
    x = x * rng.uniform(1, 9, shape[1]) + 2
    n, p = shape
    model = cl.fit(x, y, cl.Ridge(0.3), scale=False, intercept=False)
    assert model.intercept == 0
    assert_close(model.coef, np.linalg.solve(x.T @ x + n * 0.3 * np.eye(p), x.T @ y))
    assert_close(cl.fit(x, y, "ols", scale=False).coef, np.linalg.pinv(x - x.mean(axis=0), 1e-12) @ y)


def test_fit_column_of_ones_matches_intercept(rng):
    x, y = make_correlated_data(rng, 30, 3)
    explicit, usual = cl.fit(stack_columns(np.ones(30), x), y, intercept=False), cl.fit(x, y)
    assert_close(explicit.coef, [usual.intercept, *usual.coef])


def test_fit_components_above_rank_matches_ols(rng):
    x, y = make_correlated_data(rng, 10, 30)
    for remedy in (cl.PCR(25), cl.PLS(25)):
        model = cl.fit(x, y, remedy)
        assert_close(model.coef, cl.fit(x, y).coef)
        assert "more add nothing" in model.notes[0]


@pytest.mark.parametrize("r", [0.9, 1 - 1e-9])
def test_pls_many_columns_matches_reference(rng, r):
    x, y = make_correlated_data(rng, 300, 80, r)
    assert_close(cl.fit(x, y, cl.PLS(8)).coef, fit_reference_model(x, y, "pls", 8)[1], 1e-8)
    assert_close(cl.fit(x, y, cl.PLS(80)).predict(x), cl.fit(x, y).predict(x), 1e-8)


def test_fit_zero_penalty_or_mix_reduces_to_ols_or_ridge(rng):
    x, y = make_correlated_data(rng, 30, 5)
    for remedy in (cl.Lasso(0), cl.ElasticNet(0), cl.Ridge(0)):
        assert_close(cl.fit(x, y, remedy).coef, cl.fit(x, y).coef)
    assert_close(cl.fit(x, y, cl.ElasticNet(0.2, mix=0, unit=1)).coef, cl.fit(x, y, cl.Ridge(0.2)).coef)
