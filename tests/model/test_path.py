"""Coefficients along a grid."""

import numpy as np
from support import assert_close, make_correlated_data

import collinea as cl


def test_path_reports_filter_factors_sign_flips_and_combinations(diabetes):
    ridge = cl.path(diabetes, "target", "ridge")
    eigenvalues = cl.diagnose(diabetes, "target").eigenvalues
    assert_close(ridge.filter_factors, eigenvalues / (eigenvalues + ridge.values[:, None]))
    assert_close(ridge.degrees_of_freedom, ridge.filter_factors.sum(axis=1))
    assert_close(ridge.condition_number, (eigenvalues[0] + ridge.values) / (eigenvalues[-1] + ridge.values))
    for name, weights in ridge.sign_flips.items():
        assert abs(cl.fit(diabetes, "target", cl.Ridge(weights[0])).coef_std[ridge.columns.index(name)]) < 1e-8
    assert {"s1", "s2", "s3"} <= ridge.sign_flips.keys()
    (group,) = ridge.combinations
    mild = ridge.values < 0.1
    assert np.ptp(group.determined[mild]) < 0.05 * np.ptp(group.weak[mild])


def test_path_wide_lasso_knots_match_sklearn(rng):
    x, y = make_correlated_data(rng, 15, 40)
    from sklearn.linear_model import lars_path

    alphas = lars_path((x - x.mean(axis=0)) / x.std(axis=0), y - y.mean(), method="lasso")[0]
    assert_close(cl.path(x, y, "lasso").knots, 2 * alphas[:-1], 1e-8)
