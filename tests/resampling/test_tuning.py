"""Hyperparameter tuning."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    HADAMARD,
    build_test_problem,
    compute_reference_cv_mse,
    correlations,
    make_correlated_data,
    make_correlated_pair,
    seeds,
    stack_columns,
)

import collinea as cl
from collinea.resampling.scheme import RandomStream, ResamplingScheme
from collinea.resampling.tuning import ValidationCurves, cross_validate


@pytest.mark.parametrize("row", [0, 17])
@pytest.mark.parametrize(
    ("remedy", "values"), [(cl.Ridge, [1e-6, 0.1]), (cl.PCR, [2, 6]), (cl.PLS, [1, 3]), (cl.Lasso, [0.01, 0.5])]
)
def test_cv_extreme_outlier_matches_reference(rng, row, remedy, values):
    x, y = make_correlated_data(rng, 60, 6)
    x[row, 2] = 1e9
    fold = np.arange(60) % 5
    np.testing.assert_allclose(
        cl.fit(x, y, remedy(values), cv=fold).tuning.mse,
        compute_reference_cv_mse(x, y, fold, remedy.name, values),
        rtol=1e-8,
    )


def test_inner_cv_assigns_duplicate_rows_to_same_fold(rng):
    y = rng.standard_normal(16)
    problem, keys = build_test_problem(rng.standard_normal((16, 15)), y), np.arange(200)
    scheme = ResamplingScheme.from_problem(problem)
    counts = scheme.draw_bootstrap_counts(keys, RandomStream.RESAMPLE)
    samples = problem.build_training_sets(counts, scheme.build_folds(5, counts, keys, RandomStream.RESAMPLE_INNER_CV))
    least = cross_validate(samples, [cl.Ridge()])[0].mse.min(axis=1) / y.var()
    assert 0.6 < np.median(least) < 1.5
    assert least.min() > 0.05


def test_tuning_retains_signal_in_low_variance_direction():
    x, y = make_correlated_pair(0.9999), HADAMARD[2] + 0.01 * HADAMARD[3]
    assert 1 - cl.fit(x, y, "ridge").train_rmse ** 2 / y.var() > 0.99
    assert cl.fit(x, y, "pcr").tuning.chosen == 2


def test_choose_settings_1se_is_independent_of_grid_order():
    errors = {0.01: 1.09, 0.1: 1.0, 1: 1.05, 10: 1.5}
    for order in itertools.permutations(errors):
        grid = cl.Ridge(order).parameter.build_grid(1)
        curves = ValidationCurves(grid, np.array([[errors[value] for value in grid[0]]]), np.full((1, 4), 0.1))
        assert (curves.choose_settings("1se").item(), curves.choose_settings("min").item()) == (1, 0.1)


@pytest.mark.parametrize("remedy", [cl.PCR, cl.PLS])
def test_rule_1se_chooses_fewest_components_within_one_se(diabetes, remedy):
    tuning = cl.fit(diabetes, "target", remedy([9, 2, 7, 1, 4]), rule="1se").tuning
    assert tuning.values.tolist() == [9, 2, 7, 1, 4]
    assert (
        tuning.chosen
        == tuning.values[tuning.mse <= tuning.mse.min() + tuning.se[tuning.mse.argmin()]].min()
        < tuning.best
    )


@given(
    seeds,
    st.sampled_from([(30, 4), (60, 12), (24, 22), (20, 45), (16, 520), (120, 70)]),
    correlations,
    st.sampled_from([cl.Ridge, cl.PCR, cl.PLS, cl.Lasso, cl.ElasticNet]),
)
def test_cv_equals_a_plain_refitting_loop(seed, shape, r, remedy):
    rng = np.random.default_rng(seed)
    x, y = make_correlated_data(rng, *shape, r)
    x, fold = x * 10 ** rng.uniform(-3, 3, shape[1]) + 5, rng.permutation(shape[0]) % 4
    values = [1, 2, 3] if remedy in (cl.PCR, cl.PLS) else [1.0, 0.2, 0.03]
    np.testing.assert_allclose(
        cl.fit(x, y, remedy(values), cv=fold).tuning.mse,
        compute_reference_cv_mse(x, y, fold, remedy.name, values),
        rtol=1e-8,
    )


@pytest.mark.parametrize("shape", [(25, 5), (12, 40), (12, 11)])
@pytest.mark.parametrize("keep", [[], ["x2"]])
@pytest.mark.parametrize("intercept", [True, False])
def test_ridge_loo_matches_refits_at_fixed_scaling(rng, shape, keep, intercept):
    x, y = make_correlated_data(rng, *shape)
    weights, values = rng.uniform(0.5, 2, len(y)), [1e-4, 0.1, 3.0]
    centred = x - np.average(x, axis=0, weights=weights)
    design = stack_columns(
        x / np.sqrt(np.average(centred**2, axis=0, weights=weights)), np.ones((len(y), int(intercept)))
    )
    penalised = np.array([f"x{j + 1}" not in keep for j in range(shape[1])] + [False] * intercept)
    expected = []
    for value in values:
        errors = []
        for i in range(len(y)):
            rest = design.T * np.where(np.arange(len(y)) == i, 0, weights)
            errors.append(
                y[i] - design[i] @ np.linalg.solve(rest @ design + np.diag(weights.sum() * value * penalised), rest @ y)
            )
        expected.append(np.average(np.square(errors), weights=weights))
    tuning = cl.fit(x, y, cl.Ridge(values, keep=keep), cv="loo", weights=weights, intercept=intercept).tuning
    np.testing.assert_allclose(tuning.mse, expected, rtol=1e-8)


@pytest.mark.parametrize("remedy", ["ridge", "lasso", "enet"])
def test_tuning_optimum_at_boundary_extends_grid(rng, remedy):
    x, _ = make_correlated_data(rng, 80, 4, 0.999)
    y = 30 * (x[:, 0] - x[:, 1]) + x[:, 2] + 1e-4 * rng.standard_normal(80)
    tuning = cl.fit(x, y, remedy).tuning
    assert len(tuning.values) > 100
    assert tuning.rmse < 2e-4
