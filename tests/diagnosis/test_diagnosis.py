import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import HADAMARD, assert_close, make_correlated_data, make_correlated_pair, stack_columns

import collinea as cl


@given(
    st.integers(0, 2**32 - 1), st.integers(1, 5), st.sampled_from([30, 80, 200]), st.sampled_from([0, 1e-3, 0.03, None])
)
def test_planted_dependencies_are_recovered(seed, planted, width, noise):
    rng = np.random.default_rng(seed)
    x, free, truth = rng.standard_normal((600, width)), list(range(width)), []
    shared = free.pop()
    for _ in range(planted):
        subject, *parts = (free.pop() for _ in range(rng.integers(3, 6)))
        parts[0] = shared if rng.random() < 0.6 else parts[0]
        own_noise = rng.choice([0, 1e-3, 0.03]) if noise is None else noise
        x[:, subject] = x[:, parts] @ (
            rng.uniform(0.5, 2, len(parts)) * rng.choice([-1, 1], len(parts))
        ) + own_noise * rng.standard_normal(600)
        truth.append((frozenset(f"c{j}" for j in (subject, *parts)), own_noise == 0))
    x = (x + rng.uniform(-20, 20, width)) * 10 ** rng.uniform(-4, 4, width)
    found = cl.diagnose({f"c{j}": x[:, j] for j in rng.permutation(width)}).dependencies
    assert {(frozenset(d.columns), d.exact) for d in found} == set(truth)
    assert len(found) == planted


def test_diagnose_diabetes_finds_dependencies_in_any_column_order(diabetes):
    diagnosis = cl.diagnose(diabetes, "target")
    first = diagnosis.dependencies[0]
    assert first.columns == ("s1", "s2", "s3", "s5")
    assert str(first.solved_for("s2")) == "s2 ≈ 1.01·s1 − 1.02·s3 − 26.0·s5 + 96.0 (R² 0.974)"
    assert [diagnosis.verdicts[name] for name in ("age", "bmi", "s1")] == ["imprecise", "determined", "entangled"]
    assert "s1" in diagnosis.opposite_signs
    assert "The standard error of s1 is 7.7 times" in str(diagnosis)
    reordered = cl.diagnose(diabetes.select(diabetes.columns[::-1]), "target")
    assert [set(d.columns) for d in reordered.dependencies] == [set(d.columns) for d in diagnosis.dependencies]


def test_diagnose_classifies_dependency_kinds(rng):
    a, b, c, d = rng.uniform(1, 9, (4, 80))
    shares = rng.dirichlet([2, 2, 2], 80)
    table = {
        "a": a,
        "copy": a,
        "celsius": b,
        "fahrenheit": 1.8 * b + 32,
        "c": c,
        "d": d,
        "whole": c + d,
        "flat": np.full(80, 4.5),
    }
    table |= {f"p{j}": 100 * shares[:, j] for j in range(3)}
    assert {str(d): d.kind for d in cl.diagnose(table).dependencies} == {
        "copy = a": "duplicate", "fahrenheit = 1.8·celsius + 32": "change of units", "whole = c + d": "total",
        "p0 + p1 + p2 = 100": "shares", "flat = 4.5": "constant",
    }  # fmt: skip


def test_diagnose_rounded_and_float32_data_reports_rounded_dependency(rng):
    (shares,) = cl.diagnose(rng.dirichlet([2] * 5, 200).round(3)).dependencies
    assert (str(shares), shares.kind) == ("x1 + x2 + x3 + x4 + x5 ≈ 1 (to rounding)", "shares")
    a, b = rng.uniform(1, 9, (2, 200))
    assert (
        str(cl.diagnose(stack_columns(a, b, a + b).astype(np.float32)).dependencies[0]) == "x3 ≈ x1 + x2 (to rounding)"
    )


def test_diagnose_lists_exception_rows_of_different_magnitudes(rng):
    a, b = rng.uniform(1, 9, (2, 400)).round(2)
    total = a + b
    total[[3, 50, 77]] += [9999, 1, -0.2]
    assert cl.diagnose({"a": a, "b": b, "total": total}).dependencies[0].exceptions == (3, 50, 77)


def test_diagnose_uncentred_product_reports_vif_after_centring(rng):
    a, b = rng.normal(20, 2, (2, 200))
    (found,) = cl.diagnose({"a": a, "b": b, "ab": a * b}).dependencies
    assert found.kind == "powers or products"
    assert found.vif_after_centring < 1.2


@pytest.mark.parametrize("shape", [(200, 10), (40, 30), (12, 3)])
def test_diagnose_independent_columns_reports_no_dependency(shape):
    assert (
        sum(len(cl.diagnose(np.random.default_rng(seed).standard_normal(shape)).dependencies) for seed in range(10))
        == 0
    )


def test_diagnose_sparse_columns_reports_no_false_dependency(rng):
    x = rng.standard_normal((300, 30)) * (rng.random((300, 30)) < 0.02)
    assert not [d for d in cl.diagnose(x).dependencies if d.exceptions]


def test_diagnose_high_vif_with_many_rows_is_determined(rng):
    x, _ = make_correlated_data(rng, 100_000, 2, 0.98)
    diagnosis = cl.diagnose(x, x @ [1, 2] + rng.standard_normal(len(x)))
    assert min(diagnosis.vif.values()) > 20
    assert set(diagnosis.verdicts.values()) == {"determined"}


def test_diagnose_reports_estimable_combinations(houses):
    diagnosis, model = cl.diagnose(houses, "price"), cl.fit(houses, "price")
    total, garage = diagnosis.groups
    assert [str(c) for c in total.combinations] == ["ground + area", "upper + area"]
    assert "one more cars together with 220 more garage" in garage.combinations[0].words
    for combination in (*total.combinations, *garage.combinations):
        assert_close(model.estimate(combination.expression).interval, combination.estimate.interval)
    assert_close(model.estimate("ground + area").value, cl.fit(houses.drop("area"), "price").coef[0])
    with pytest.raises(cl.InputError, match="not estimable"):
        model.estimate("ground")


@pytest.mark.parametrize("shape", [(30, 4), (400, 12), (100, 60), (40, 39), (40, 41), (40, 300), (100, 2000)])
@pytest.mark.parametrize("tails", ["normal", "long"])
def test_check_in_distribution_rows_has_low_flag_rate(shape, tails):
    shares = []
    for seed in range(6):
        x, y = make_correlated_data(np.random.default_rng(seed), shape[0] + 500, shape[1], 0.97)
        x = np.exp(x / 2) if tails == "long" else x
        model, new = cl.fit(x[: shape[0]], y[: shape[0]], cl.Ridge(1.0)), x[shape[0] :].copy()
        shares.append(model.check(new).flagged.mean())

    assert np.mean(shares) <= 0.025


def test_check_wide_model_flags_out_of_distribution_row(rng):
    scores, loadings = rng.standard_normal((80, 3)), rng.standard_normal((3, 300))
    x = scores @ loadings + 0.05 * rng.standard_normal((80, 300))
    check = cl.fit(x[:60], scores[:60, 0], "pls").check(np.vstack([x[60:], x[60] + 0.5 * np.sin(np.arange(300))]))
    assert check.flagged.tolist() == [False] * 20 + [True]


def test_suggested_rows_achieve_stated_standard_errors(diabetes):
    diagnosis = cl.diagnose(diabetes, "target")
    suggestion, x = diagnosis.suggestions[0], diabetes.drop("target")
    added = np.array([[row.get(name, x[name].mean()) for name in x.columns] for row in suggestion.rows])
    assert ((added >= x.min().to_numpy()) & (added <= x.max().to_numpy())).all()
    design = stack_columns(np.ones(444), np.vstack([x.to_numpy(), added]))
    se = dict(zip(x.columns, diagnosis.residual_sd * np.sqrt(np.linalg.inv(design.T @ design).diagonal()[1:])))
    assert_close(list(suggestion.se_after.values()), [se[name] for name in suggestion.se_after], 1e-8)
    assert suggestion.se_after["s1"] < suggestion.se_now["s1"] / 2


def test_diagnose_wide_data_reports_near_duplicates_concisely(rng):
    x, y = make_correlated_data(rng, 200, 3000, 0.97, size=10)
    diagnosis = cl.diagnose(x, y)
    assert sorted(diagnosis.near_duplicates) == sorted(
        tuple(f"x{j + 1}" for j in range(at, at + 10)) for at in range(0, 3000, 10)
    )
    assert diagnosis.rank == 199
    assert "means nothing" in str(diagnosis)
    assert len(str(diagnosis).splitlines()) < 40


def test_stability_groups_match_average_linkage_clusters(rng):
    from scipy.cluster.hierarchy import fcluster, linkage

    x = np.cumsum(rng.standard_normal((50, 1300)), axis=1) * rng.choice([-1, 1], 1300)
    labels = fcluster(linkage(1 - np.abs(np.corrcoef(x.T))[np.triu_indices(1300, 1)], "average"), 0.1, "distance")
    expected = {tuple(f"x{j + 1}" for j in np.flatnonzero(labels == label)) for label in labels}
    assert cl.stability(x, x[:, 5], cl.Ridge(1), 2).group_frequency.keys() == expected


def test_diagnose_condition_number_and_indices_match_closed_form():
    diagnosis = cl.diagnose(make_correlated_pair(0.99), HADAMARD[3])
    assert_close([diagnosis.condition_number, diagnosis.condition_indices[-1]], [199, np.sqrt(199)])


def test_diagnose_with_imputation_finds_exact_dependency(houses):
    incomplete = houses.with_columns(pl.when(pl.int_range(pl.len()) % 7 > 0).then("area").alias("area"))
    assert str(cl.diagnose(incomplete, "price", missing="impute").dependencies[0]) == "area = ground + upper"


def test_diagnose_explicit_intercept_reports_no_dependency(rng):
    x = rng.standard_normal((60, 3)) + np.array([10, 20, 30])
    y, kind = x.sum(axis=1) + rng.standard_normal(60), rng.choice(["a", "b"], 60)
    diagnosis = cl.diagnose(stack_columns(np.ones(60), x), y, intercept=False)
    assert_close(list(diagnosis.vif.values())[1:], list(cl.diagnose(x, y).vif.values()))
    assert not diagnosis.dependencies
    assert not cl.diagnose({"u": x[:, 0], "v": x[:, 1], "kind": kind, "y": y}, "y ~ 0 + kind + u + v").dependencies


def test_diagnose_too_few_rows_skips_near_duplicate_search(rng):
    diagnosis = cl.diagnose(rng.standard_normal((8, 3000)))
    assert not diagnosis.near_duplicates and "were not sought" in str(diagnosis)
    x = rng.standard_normal((40, 3000))
    x[:, 1] = x[:, 0] + 0.1 * x[:, 1]
    assert cl.diagnose(x).near_duplicates == [("x1", "x2")]
