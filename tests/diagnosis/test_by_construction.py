"""Dependencies and VIFs that are known by construction."""

import itertools

import numpy as np
import polars as pl
import pytest
from support import HADAMARD, STANDARD_REMEDIES, assert_close, make_correlated_pair, stack_columns

import collinea as cl


def test_vif_is_shift_invariant():
    assert_close(
        list(cl.diagnose(make_correlated_pair(0.99) + np.array([100, 200])).vif.values()), [1 / (1 - 0.99**2)] * 2
    )


@pytest.mark.parametrize("scale", [True, False])
def test_fit_extreme_column_scales_preserves_accuracy(scale):
    model = cl.fit(
        stack_columns(HADAMARD[1], 1e-12 * HADAMARD[2], 1e8 * HADAMARD[3]),
        HADAMARD[1] + 2 * HADAMARD[2] + 3 * HADAMARD[3] + 0.5 * HADAMARD[4],
        "ols",
        scale=scale,
    )
    np.testing.assert_allclose(model.coef, [1, 2e12, 3e-8], rtol=1e-14)
    np.testing.assert_allclose(model.coef / model.se, [6.928, 13.856, 20.785], atol=1e-3)


def test_diagnose_shifted_copy_reports_exact_dependency(rng):
    u, y = rng.random(50), rng.standard_normal(50)
    diagnosis = cl.diagnose(stack_columns(u, u + 1e6), y)
    assert [(str(d), d.exact, d.kind) for d in diagnosis.dependencies] == [
        ("x2 = x1 + 1,000,000", True, "change of units")
    ]
    assert_close(cl.fit(stack_columns(u, u + 1e6), y).coef.sum(), cl.fit(stack_columns(u), y).coef[0], 1e-8)


def test_diagnose_full_dummy_set_reports_dependency():
    d = (HADAMARD[1] + 1) / 2
    x, y = stack_columns(d, 1 - d, HADAMARD[2]), 10 + HADAMARD[2] + 0.5 * HADAMARD[4]
    model, diagnosis = cl.fit(x, y), cl.diagnose(x, y)
    assert model.estimable.tolist() == [False, False, True]
    assert np.isnan([*model.p_value[:2], *model.se[:2], *diagnosis.coef[:2], *model.to_frame()["coef"][:2]]).all()
    np.testing.assert_allclose([model.coef[2], model.coef[2] / model.se[2]], [1, 7.211], atol=1e-3)
    assert [(str(d), d.kind) for d in diagnosis.dependencies] == [("x1 + x2 = 1", "full set of dummies")]


def test_vif_of_other_columns_is_unaffected_by_exact_dependency():
    table = pl.DataFrame(
        {
            "x1": HADAMARD[1],
            "x2": HADAMARD[2],
            "x3": HADAMARD[1] + HADAMARD[2],
            "x4": HADAMARD[3],
            "x5": HADAMARD[3] + HADAMARD[4],
        }
    )
    for order in itertools.permutations(table.columns):
        diagnosis = cl.diagnose(table.select(order))
        assert diagnosis.rank == 4
        np.testing.assert_allclose([diagnosis.vif[name] for name in table.columns], [np.inf] * 3 + [2, 2])
        assert [str(d) for d in diagnosis.dependencies] in (["x3 = x1 + x2"], ["x3 = x2 + x1"])


def test_gvif_is_independent_of_reference_level():
    for rare, first, second in itertools.permutations("abc"):
        diagnosis = cl.diagnose({"f": [rare] * 2 + [first] * 50 + [second] * 50, "x": [1, -1] * 51})
        assert_close(list(diagnosis.vif.values()), [1, 1])
        assert not diagnosis.dependencies


def test_centring_removes_quadratic_collinearity(rng):
    x = np.linspace(10, 20, 50)
    table = {"x": x, "y": x**2 / 50 + rng.standard_normal(50)}
    for diagnosis in (cl.diagnose(stack_columns(x, x**2)), cl.diagnose(table, "y ~ x + x^2")):
        np.testing.assert_allclose(list(diagnosis.vif.values()), 130.862, atol=1e-3)
        assert diagnosis.dependencies[0].kind == "powers or products"
        assert_close(diagnosis.dependencies[0].vif_after_centring, 1)
        assert "centring" in str(diagnosis)
    assert_close(list(cl.diagnose(table, "y ~ x + x^2", center=True).vif.values()), [1, 1])
    assert_close(
        cl.fit(table, "y ~ x + x^2", center=True).predict(table), cl.fit(table, "y ~ x + I(x**2)").predict(table)
    )
    assert "centre the columns" in cl.analyze(table, "y ~ x + x^2", resamples=20).advice.next_step


@pytest.mark.parametrize("remedy", STANDARD_REMEDIES)
def test_check_flags_rows_that_violate_dependency(remedy):
    exact = cl.fit(
        stack_columns(HADAMARD[1], HADAMARD[2], HADAMARD[1] + HADAMARD[2]), HADAMARD[1] + HADAMARD[4], remedy
    ).check(np.array([[1, 1, 0], [1, 1, 2]]))
    assert exact.flagged.tolist() == [True, False]
    assert [d and str(d) for d in exact.dependency] == ["x3 = x1 + x2", None]
    near = cl.fit(make_correlated_pair(0.99), HADAMARD[1] + HADAMARD[4], remedy).check(
        np.array([[1.5, -1.5], [1.5, 1.5]])
    )
    assert near.flagged.tolist() == [True, False]
    np.testing.assert_allclose(near.leverage, [28.19, 0.204], atol=3e-3)


@pytest.mark.parametrize("rows", [25, 300, 30_000])
def test_diagnose_rounded_total_reports_rounded_dependency(rng, rows):
    a, b, c = rng.uniform(5, 60, (3, rows))
    (found,) = cl.diagnose({"a": a, "total": np.round((a + b + c) / 2.54, 1), "b": b, "c": c}).dependencies
    assert (found.subject, found.holds, found.exact) == ("total", "to rounding", False)
    assert "to rounding" in str(found)
    assert_close(list(found.multiples.values()), [1 / 2.54] * 3, 5e-3)


@pytest.mark.parametrize("rows", [25, 300, 60_000])
@pytest.mark.parametrize("wrong_by", [0.5, 40, 1e6])
def test_diagnose_total_with_one_error_reports_exception_row(rng, rows, wrong_by):
    a, b, c, other = rng.uniform(5, 60, (4, rows))
    total = a + b + c + wrong_by * (np.arange(rows) == 11)
    (found,) = cl.diagnose({"a": a, "total": total, "b": b, "c": c, "other": other}).dependencies
    assert str(found) == "total = a + b + c (in all but one row: row 11)"
