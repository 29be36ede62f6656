"""Errors in the columns as well as the target."""

import numpy as np
import pytest
from support import HADAMARD, assert_close, make_correlated_pair, stack_columns

import collinea as cl


def test_total_least_squares_corrects_attenuation(rng):
    truth, exact = rng.standard_normal((2, 20_000))
    x, y = (
        stack_columns(truth + 0.5 * rng.standard_normal(20_000), exact + truth),
        2 * truth + (exact + truth) + 0.3 * rng.standard_normal(20_000),
    )
    np.testing.assert_allclose(cl.fit(x, y, cl.TotalLeastSquares({"x1": 0.5, "y": 0.3})).coef, [2, 1], atol=0.05)
    assert cl.fit(x, y).coef[0] < 1.5
    assert_close(cl.fit(x, y, cl.TotalLeastSquares({"y": 0.3})).coef, cl.fit(x, y).coef)


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (stack_columns(HADAMARD[1]), HADAMARD[2]),
        (make_correlated_pair(0.999), 5 * HADAMARD[3]),
        (stack_columns(HADAMARD[1], HADAMARD[1]), HADAMARD[1] + HADAMARD[2]),
    ],
)
def test_total_least_squares_nonunique_solution_raises(x, y):
    with pytest.raises(cl.InputError, match="no unique solution"):
        cl.fit(x, y, cl.TotalLeastSquares({"y": 1} | {f"x{j + 1}": 1 for j in range(x.shape[1])}), family="gaussian")


def test_total_least_squares_without_target_error_adds_note(diabetes):
    assert "target has no stated error" in cl.fit(diabetes, "target", cl.TotalLeastSquares({"bp": 1e-6})).notes[1]
