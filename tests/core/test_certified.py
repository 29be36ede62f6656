"""Least squares against certified and high-precision solutions."""

import json

import mpmath
import numpy as np
import pytest
from support import REFERENCE, needs_reference

import collinea as cl
from benchmarks.nist import count_correct_digits, load_problem

NAMES = ["Norris", "Pontius", "NoInt1", "NoInt2", "Filip", "Longley", *(f"Wampler{i}" for i in range(1, 6))]


@needs_reference
@pytest.mark.parametrize("name", NAMES)
def test_fit_ols_matches_nist_certified_values(name):
    certified = json.loads((REFERENCE / "nist" / "certified.json").read_text())[name]
    x, y = load_problem(REFERENCE / "nist", name, certified)
    model = cl.fit(x, y, "ols", errors="classical", family="gaussian", intercept=certified["intercept"])
    coefficients = [model.intercept] * certified["intercept"] + list(model.coef)
    assert count_correct_digits(coefficients, certified["coefficients"]) >= (7 if name == "Filip" else 13)
    assert model.estimable.all()
    if float(certified["residual_sd"]):
        assert count_correct_digits(model.se, certified["standard_errors"][certified["intercept"] :]) >= 6


@pytest.mark.parametrize("condition", [1e2, 1e6, 1e10])
@pytest.mark.parametrize("weighted", [False, True])
def test_fit_iterative_refinement_matches_high_precision_solution(rng, condition, weighted):
    u, v = np.linalg.qr(rng.standard_normal((40, 6)))[0], np.linalg.qr(rng.standard_normal((6, 6)))[0]
    x = (u * np.geomspace(1, 1 / condition, 6)) @ v + 3
    y, weights = rng.standard_normal(40), rng.uniform(0.5, 3, 40) if weighted else np.ones(40)
    with mpmath.workdps(80):
        design = mpmath.matrix(np.column_stack([np.ones(40), x]).tolist())
        weighed = design.T * mpmath.diag(weights.tolist())
        exact = [float(value) for value in mpmath.lu_solve(weighed * design, weighed * mpmath.matrix(y.tolist()))]
    model = cl.fit(x, y, "ols", weights=weights)
    np.testing.assert_allclose([model.intercept, *model.coef], exact, rtol=1e-14)
