"""The Prior remedy."""

import numpy as np
from support import HADAMARD, assert_close, make_correlated_data, stack_columns

import collinea as cl


def test_prior_matches_posterior_mean(rng):
    x, y = make_correlated_data(rng, 40, 3, 0.99)
    x = x * [1, 10, 0.1]
    model = cl.fit(x, y, cl.Prior({"x1": (1.0, 0.2), "x2 - 2*x3": (0.0, 0.5)}))
    centred, variance = x - x.mean(axis=0), cl.diagnose(x, y).residual_sd ** 2
    rows = np.array([[1 / 0.2, 0, 0], [0, 1 / 0.5, -2 / 0.5]])
    posterior = np.linalg.inv(centred.T @ centred / variance + rows.T @ rows)
    assert_close(model.coef, posterior @ (centred.T @ y / variance + rows.T @ [1 / 0.2, 0]))
    assert_close(model.prior_share, np.diag(posterior @ rows.T @ rows @ posterior) / np.diag(posterior))
    assert "The prior supplies" in model.notes[0]


def test_prior_identifies_duplicate_columns():
    model = cl.fit(
        stack_columns(HADAMARD[1], HADAMARD[1], HADAMARD[2]),
        3 * HADAMARD[1] + HADAMARD[2] + 0.5 * HADAMARD[3],
        cl.Prior({"x1": (1, 10)}),
    )
    assert_close(model.coef, [1, 2, 1])
    np.testing.assert_allclose(model.prior_share, [1, 1, 0], atol=1e-3)
