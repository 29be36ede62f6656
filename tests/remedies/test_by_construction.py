"""Small inputs with closed-form solutions that are numerically difficult."""

import numpy as np
import pytest
from support import HADAMARD, STANDARD_REMEDIES, assert_close, make_correlated_data, make_correlated_pair, stack_columns

import collinea as cl


def test_lasso_highly_correlated_pair_matches_closed_form():
    x = make_correlated_pair(0.9999)
    y = x @ [1.5, 0.5] + 0.6 * HADAMARD[3]
    expected = np.array([1.5, 0.5]) - 0.005 / 1.9999
    assert_close(cl.fit(x, y, cl.Lasso(0.01)).coef, expected)
    assert_close(cl.fit(x[:, ::-1], y, cl.Lasso(0.01)).coef, expected[::-1])


def test_lasso_duplicate_columns_notes_nonunique_solution():
    x, y = stack_columns(HADAMARD[1], HADAMARD[1], HADAMARD[2]), 3 * HADAMARD[1] + HADAMARD[2] + 0.5 * HADAMARD[3]
    lasso = cl.fit(x, y, cl.Lasso(1))
    assert_close([lasso.coef[:2].sum(), lasso.coef[2]], [2.5, 0.5])
    assert "x1 and x2 is not unique" in lasso.notes[0]
    assert_close(cl.fit(x, y, cl.ElasticNet(1, unit=1)).coef, [1.1, 1.1, 0.5])


@pytest.mark.parametrize(
    ("remedy", "slope"), [(cl.Ridge(1), 1.5), (cl.Lasso(1), 2.5), (cl.ElasticNet(1, unit=1), 11 / 6)]
)
def test_penalty_scale_matches_closed_form(remedy, slope):
    model = cl.fit(stack_columns(HADAMARD[1], HADAMARD[3]), 3 * HADAMARD[1] + 4 * HADAMARD[2], remedy)
    assert_close(model.coef, [slope, 0])
    assert not model.notes


@pytest.mark.parametrize("remedy", [cl.Ridge, cl.Lasso, cl.ElasticNet])
def test_keep_leaves_column_unpenalised(remedy):
    model = cl.fit(make_correlated_pair(0.6), 100 + make_correlated_pair(0.6) @ [2, 1], remedy(1e12, keep=["x1"]))
    np.testing.assert_allclose([model.intercept, *model.coef], [100, 2.6, 0], atol=1e-11)


@pytest.mark.parametrize("width", [6, 60])
def test_compare_constant_column_does_not_change_results(rng, width):
    x, y = make_correlated_data(rng, 40, width)
    x = stack_columns(x, np.eye(40)[7])
    with_constant = stack_columns(x, np.full(40, 0.1))
    actual, without = (cl.compare(data, y, resamples=40, repeats=2) for data in (with_constant, x))
    for name in STANDARD_REMEDIES:
        assert actual[name].model.coef[-1] == 0
        assert np.isfinite(actual[name].stability.coef_std).all()
        assert_close(actual[name].model.coef[:-1], without[name].model.coef, 1e-8)
        assert_close(actual[name].rmse, without[name].rmse, 1e-8)
    assert "constant" in str(actual.ledger[-1])


@pytest.mark.parametrize("k", [1, 2, 3])
def test_pls_excess_components_adds_note(k):
    model = cl.fit(
        stack_columns(HADAMARD[1], HADAMARD[2], HADAMARD[1] + HADAMARD[2]),
        HADAMARD[1] + HADAMARD[2] + 0.5 * HADAMARD[4],
        cl.PLS(k),
    )
    assert_close(model.coef, [0.5, 0.5, 0.5])
    assert k == 1 or "Only 1 component" in model.notes[0]


def test_total_least_squares_matches_closed_form():
    x, y = 2 * HADAMARD[1] + HADAMARD[2], HADAMARD[1] + HADAMARD[4]
    equal = cl.TotalLeastSquares({"x1": 1, "y": 1})
    assert_close(
        [
            cl.fit(stack_columns(x), y, equal).coef[0],
            cl.fit(stack_columns(y), x, equal).coef[0],
            cl.fit(stack_columns(x), y).coef[0],
        ],
        [0.5, 2, 0.4],
    )


@pytest.mark.parametrize("factor", [1000, 1e-6])
@pytest.mark.parametrize("remedy", STANDARD_REMEDIES)
@pytest.mark.parametrize("width", [8, 90])
def test_fit_is_equivariant_to_target_scale(rng, factor, remedy, width):
    x, y = make_correlated_data(rng, 50, width)
    plain, scaled = cl.fit(x, y, remedy), cl.fit(x, y * factor, remedy)
    assert_close(scaled.coef / factor, plain.coef, 1e-9)
    assert scaled.selected == plain.selected
