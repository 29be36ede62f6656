"""GLM fits satisfy the optimality conditions for every shape and solver, and CV matches a reference loop."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linprog
from support import (
    apply_inverse_link,
    assert_close,
    compute_unit_deviances,
    fit_reference_glm,
    make_correlated_data,
    seeds,
    simulate_outcomes,
    standardise_data,
)

import collinea as cl
from collinea.problem.likelihood import newton_states

families = st.sampled_from(["binomial", "poisson"])
correlations = st.sampled_from([0, 0.9, 0.99, 0.9999])
shapes = st.sampled_from([(30, 3), (80, 12), (400, 30), (40, 40), (25, 60), (50, 700), (9000, 32)])
bases = st.sampled_from([0, -1, -5])
PENALTIES = {"ridge": (cl.Ridge, 0, 1), "lasso": (cl.Lasso, 0.5, 0), "enet": (cl.ElasticNet, 0.25, 0.5)}


def drawn(seed, shape, r, family, base=0, duplicates=False):
    rng = np.random.default_rng(seed)
    x = (make_correlated_data(rng, *shape, r)[0] + rng.integers(-50, 50, shape[1])) * 10.0 ** rng.integers(
        -2, 3, shape[1]
    )
    if duplicates:
        x[:, -1] = 3 * x[:, 0]
    return x, simulate_outcomes(rng, standardise_data(x, x[:, 0])[0], family, base), rng


@given(seeds, shapes, correlations, families, bases, st.booleans(), st.sampled_from(list(PENALTIES)), st.floats(0.5, 3))
def test_optimality(seed, shape, r, family, base, duplicates, method, depth):
    x, y, rng = drawn(seed, shape, r, family, base, duplicates)
    (remedy, threshold, ridge), offset = PENALTIES[method], rng.normal(0, 0.5 * (seed % 2), len(y))
    z = standardise_data(x, y)[0]
    largest = np.abs(z.T @ y).max() / len(y)
    lam = largest * 10**-depth
    model = cl.fit(x, y, remedy(lam), family=family, offset=offset if seed % 2 else None)
    residual, b = y - apply_inverse_link(x @ model.coef + model.intercept + offset, family), model.coef_std
    gradient = z.T @ residual / len(y) - ridge * lam * b
    off = np.where(b == 0, np.abs(gradient) - threshold * lam, np.abs(gradient - threshold * lam * np.sign(b)))
    assert max(off.max(), abs(residual.mean())) < 1e-9 * (threshold * lam or largest)


@settings(max_examples=40)
@given(seeds, shapes, correlations, families, bases, st.booleans(), st.sampled_from(list(PENALTIES)))
def test_cv_equals_a_plain_loop(seed, shape, r, family, base, duplicates, method):
    x, y, _ = drawn(seed, shape, r, family, base, duplicates)
    fold, remedy = np.arange(len(y)) // 2 % 3, PENALTIES[method][0]
    tuning = cl.fit(x, y, method, family=family, cv=fold).tuning
    for i in np.flatnonzero(np.isfinite(tuning.mse))[[0, 7, len(tuning.values) // 3, -1]]:
        total = 0
        for k in range(3):
            model = cl.fit(x[fold != k], y[fold != k], remedy(tuning.values[i]), family=family)
            total += compute_unit_deviances(y[fold == k], x[fold == k] @ model.coef + model.intercept, family).sum()
        assert tuning.mse[i] == pytest.approx(total / len(y), rel=1e-6)


@settings(max_examples=30)
@given(seeds, st.sampled_from([(200, 4), (600, 12), (30_000, 12), (90_000, 4)]), correlations, families, st.booleans())
def test_maximum_likelihood_with_weights_and_an_offset(seed, shape, r, family, is_frequency):
    x, y, rng = drawn(seed, shape, r, family)
    weight, offset = rng.integers(1, 5, len(y)), rng.normal(0, 0.3, len(y))
    model = cl.fit(x, y, family=family, offset=offset, **{"freq_weights" if is_frequency else "weights": weight})
    z = standardise_data(x, y)[0]
    assert_close(model.coef * x.std(axis=0), fit_reference_glm(z, y, family, 0, offset, weight)[1:], 1e-8)


@pytest.mark.parametrize("family", ["binomial", "poisson"])
@pytest.mark.parametrize("shape", [(120, 8), (60, 70), (40_000, 8)])
def test_fit_glm_reduction_remedies_match_reference(family, shape):
    x, y, _ = drawn(6, shape, 0.9, family)
    z, sd = standardise_data(x, y)[0], x.std(axis=0)
    axes = np.linalg.svd(z, full_matrices=False)[2][:2].T
    assert_close(
        cl.fit(x, y, cl.PCR(2), family=family).coef_std, axes @ fit_reference_glm(z @ axes, y, family)[1:], 1e-8
    )
    first = z.T @ (y - y.mean())
    axes = np.linalg.qr(np.column_stack([first, z.T @ (z @ first)]))[0]
    assert_close(
        cl.fit(x, y, cl.PLS(2), family=family).coef_std, axes @ fit_reference_glm(z @ axes, y, family)[1:], 1e-7
    )
    ridge = np.append(0, np.full(shape[1] - 1, 0.1))
    assert_close(
        cl.fit(x, y, cl.Ridge(0.1, keep=["x1"]), family=family).coef_std,
        fit_reference_glm(z, y, family, ridge)[1:],
        1e-8,
    )
    dropped = cl.fit(x, y, cl.Drop("x1", then=cl.Ridge(0.1)), family=family)
    assert_close(dropped.coef_std, [0, *fit_reference_glm(z[:, 1:], y, family, 0.1)[1:]], 1e-8)
    if shape[0] > shape[1]:
        prior = cl.fit(x, y, cl.Prior({"x1": (2 / sd[0], 0.1 / sd[0])}), family=family)
        ridge = np.eye(shape[1])[0] / (0.01 * len(y))
        assert_close(prior.coef_std, fit_reference_glm(z, y, family, ridge, 2 * z[:, 0])[1:] + 2 * (ridge > 0), 1e-8)
        combined = cl.fit(x, y, cl.Combine({"index": "x1 + 2*x2"}), family=family)
        index = np.column_stack([x[:, :2] @ [1, 2], z[:, 2:]])
        point = fit_reference_glm(index, y, family)
        assert_close(combined.predict(x), apply_inverse_link(index @ point[1:] + point[0], family), 1e-8)


@pytest.mark.parametrize("family", ["binomial", "poisson"])
@pytest.mark.parametrize("remedy", ["ridge", "lasso", "enet", "pcr", "pls", cl.Lasso(keep=["x2"])])
def test_batched_newton_matches_separate_fits(family, remedy, monkeypatch):
    x, y, _ = drawn(1, (300, 10), 0.99, family)
    alone = cl.fit(x, y, remedy, family=family)
    monkeypatch.setattr(newton_states, "MAX_SEPARATE_SOLVE_ELEMENTS", 0)
    in_step = cl.fit(x, y, remedy, family=family)
    assert_close(in_step.tuning.mse, alone.tuning.mse, 1e-6)
    assert_close(in_step.coef, alone.coef, 1e-8)


def test_fit_glm_is_independent_of_thread_count():
    x, y, _ = drawn(3, (45_000, 50), 0.9, "binomial")
    one, two = (cl.fit(x, y, cl.Lasso([0.1, 0.01, 0.001]), threads=threads) for threads in (1, 2))
    assert np.array_equal(one.coef, two.coef) and np.array_equal(one.tuning.mse, two.tuning.mse)


@pytest.mark.parametrize("remedy", ["ols", "firth", cl.Ridge(0.01), cl.Lasso(0.01), cl.PCR(2)])
def test_fit_frequency_weights_and_proportions_match_repeated_rows(remedy, rng):
    x, y, _ = drawn(2, (100, 4), 0.9, "binomial")
    events, others = rng.integers(0, 3, 100) + y, rng.integers(0, 3, 100) + 1 - y
    long_x, long_y = (
        np.repeat([*x, *x], [*events.astype(int), *others.astype(int)], 0),
        np.repeat([1, 0], [int(events.sum()), int(others.sum())]),
    )
    expected = cl.fit(long_x, long_y, remedy)
    both = cl.fit(np.vstack([x, x]), np.repeat([1, 0], 100), remedy, freq_weights=np.append(events, others))
    shares = cl.fit(x, events / (events + others), remedy, family="binomial", freq_weights=events + others)
    for counted in (both, shares):
        assert_close(counted.coef, expected.coef, 1e-9)
        assert_close(counted.deviance, expected.deviance)
        if expected.se is not None:
            assert_close(counted.se, expected.se, 1e-7)


def separated_rows(x, y, family):
    """Return a mask of the separated rows, from one linear programme on all rows."""
    z, n = np.column_stack([np.ones(len(y)), x]), len(y)
    sign = np.where(y == 0, -1, 1 * (family == "binomial"))
    found = linprog(
        np.append(np.zeros(z.shape[1]), -np.ones(n)), np.hstack([-z * sign[:, None], np.eye(n)]), np.zeros(n),
        np.hstack([z * (sign == 0)[:, None], np.zeros((n, n))]), np.zeros(n),
        [(None, None)] * z.shape[1] + [(0, 1)] * n,
    )  # fmt: skip
    return found.x[z.shape[1] :] > 0.5


@settings(max_examples=150)
@given(seeds, st.integers(8, 45), st.integers(0, 3), st.integers(1, 4), families)
def test_separation_is_found_exactly(seed, rows, numbers, flags, family):
    rng = np.random.default_rng(seed)
    x = np.hstack([rng.standard_normal((rows, numbers)).round(seed % 3), rng.random((rows, flags)) < 0.15])
    x = x[:, x.std(axis=0) > 0]
    if not x.size or np.linalg.matrix_rank(x - x.mean(axis=0)) < x.shape[1]:
        return
    y = simulate_outcomes(rng, x, family, -1, 4)
    off, model = separated_rows(x, y, family), cl.fit(x, y, family=family)
    assert (model.separation.separated_row_count if model.separation else 0) == off.sum()
    predicted = model.predict(x)
    assert_close(np.append(predicted[off], 1), np.append(y[off], 1))
    z = np.column_stack([np.ones(rows), x])[~off]
    assert np.abs(z.T @ (y - predicted)[~off]).max(initial=0) < 1e-9
    is_lost = [
        np.linalg.matrix_rank(np.vstack([z, unit])) > (len(z) and np.linalg.matrix_rank(z))
        for unit in np.eye(z.shape[1])[1:]
    ]
    assert np.isnan(model.coef).tolist() == is_lost
    assert str(model) and str(cl.diagnose(x, y, family=family))


@pytest.mark.parametrize("rows", [400, 100_000])
def test_fit_steep_slope_is_not_reported_as_separation(rows):
    x = np.linspace(-1, 1, rows)
    y = 1.0 * (x > 0)
    assert cl.fit(x[:, None], y).separation.separated_row_count == rows
    y[rows // 2 - 1], y[rows // 2] = 1, 0
    model = cl.fit(x[:, None], y)
    assert model.separation is None and abs(x @ (y - model.predict(x[:, None]))) < 1e-12
