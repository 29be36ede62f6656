import itertools
import math
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DIABETES, assert_close, make_correlated_data, run_cli, run_cli_json, seeds, simulate_outcomes

import collinea as cl
from benchmarks.problems import simulate_block_columns
from collinea.studies import importance, shapley_values


def by_enumeration(explained, players):
    def compute_share(v):
        others = [player for player in range(players) if player != v]
        subsets = (subset for size in range(players) for subset in itertools.combinations(others, size))
        return sum((explained((*s, v)) - explained(s)) / players / math.comb(players - 1, len(s)) for s in subsets)

    return [compute_share(v) for v in range(players)]


def r2(x, y, weight=1.0):
    design, root = np.column_stack([np.ones(len(y)), x]), np.sqrt(weight * np.ones(len(y)))
    left = [
        np.square(root * (y - part @ np.linalg.lstsq(part * root[:, None], y * root)[0])).sum()
        for part in (design, design[:, :1])
    ]
    return 1 - left[0] / left[1]


@settings(max_examples=25)
@given(seeds, st.integers(1, 6), st.sampled_from([0, 0.9, 0.999]), st.booleans())
def test_shares_equal_plain_enumeration_in_any_order_and_units(seed, width, r, has_total):
    rng = np.random.default_rng(seed)
    (x, y), weight = make_correlated_data(rng, 40, width, r), rng.uniform(0.5, 2, 40)
    x = np.column_stack([x, x.sum(axis=1)]) if has_total else x
    expected, order = by_enumeration(lambda s: r2(x[:, s], y, weight), x.shape[1]), rng.permutation(x.shape[1])
    found = cl.importance(x[:, order] * 10.0 ** rng.integers(-4, 5, len(order)) + 3, 1e3 * y, weights=weight)
    names = [f"x{j + 1}" for j in np.argsort(order)]
    np.testing.assert_allclose([found.share[name] for name in names], expected, rtol=0, atol=1e-10)
    assert_close(sum(found.share.values()), r2(x, y, weight))
    alone = [r2(x, y, weight) - r2(np.delete(x, j, axis=1), y, weight) for j in range(x.shape[1])]
    np.testing.assert_allclose([found.alone[name] for name in names], alone, rtol=0, atol=1e-9)


def test_importance_with_factor_matches_enumeration_and_stream(houses):
    found, names = cl.importance(houses, "price"), houses.drop("price").columns
    expected = by_enumeration(
        lambda s: cl.fit(houses.select("price", *(names[j] for j in s)), "price").r2 if s else 0, 7
    )
    assert_close([found.share[name] for name in names], expected)
    assert_close(
        list(cl.importance(iter([houses[:100], houses[100:]]), "price").share.values()), list(found.share.values())
    )
    [pair] = (group for group in found.group_share if len(group) > 1)
    assert set(pair) == {"cars", "garage"}
    assert_close(found.group_alone[pair], found.r2 - cl.fit(houses.drop(pair), "price").r2)
    assert_close(sum(found.group_share.values()), found.r2)


def test_importance_with_fixed_effects_matches_enumeration(rng):
    (x, y), unit = make_correlated_data(rng, 120, 3), np.arange(120) // 6
    left = [values - (np.eye(20)[unit].T @ values / 6)[unit] for values in (x, y)]
    found = cl.importance(x + unit[:, None], y + unit, absorb=unit)
    assert_close([found.share[f"x{j}"] for j in (1, 2, 3)], by_enumeration(lambda s: r2(left[0][:, s], left[1]), 3))


@pytest.mark.parametrize("size", [1, 3])
def test_importance_sampled_shares_are_within_stated_error(rng, monkeypatch, size):
    x = simulate_block_columns(300, 12, 0.8, size, rng)
    x[:, 5] = x[:, 0]
    y = x @ rng.standard_normal(12) + rng.standard_normal(300)
    exact = cl.importance(x, y)
    monkeypatch.setattr(shapley_values, "_MAX_EXACT_COST", 0)
    samples = [cl.importance(x, y, seed=seed, tolerance=2e-3) for seed in range(20)]
    misses = [
        math.dist([sample.share[name] for name in exact.share], list(exact.share.values())) / sample.error
        for sample in samples
    ]
    assert exact.error == 0 < max(sample.error for sample in samples) <= 2e-3
    assert np.mean(np.greater(misses, 1)) <= 0.15
    assert samples[0].share["x1"] == samples[0].share["x6"]
    assert_close(exact.share["x1"], exact.share["x6"], 1e-12)
    assert_close(sum(samples[0].share.values()), exact.r2)


@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_importance_glm_deviance_shares_match_enumeration(rng, monkeypatch, family):
    x = make_correlated_data(rng, 400, 4, 0.7)[0]
    y, names = simulate_outcomes(rng, x, family), ["x1", "x2", "x3", "x4"]
    expected = by_enumeration(lambda s: cl.fit(x[:, s], y, family=family).r2 if s else 0, 4)
    exact = cl.importance(x, y, family=family)
    assert_close([exact.share[name] for name in names], expected, 1e-6)
    monkeypatch.setattr(importance, "_MAX_REFITTED_VARIABLES", 0)
    rough = cl.importance(x, y, family=family)
    assert_close([rough.share[name] for name in names], expected, 0.05)
    assert "every subset was fitted" in exact.method
    assert "approximation" in rough.method


@pytest.mark.slow
def test_importance_intervals_have_nominal_coverage(rng):
    coef, covariance = np.array([1, 0.5, 0.4]), np.array([[1, 0.8, 0], [0.8, 1, 0], [0, 0, 1]])
    cross_covariance, total = covariance @ coef, coef @ covariance @ coef + 1

    def compute_explained_fraction(s):
        return (
            cross_covariance[list(s)] @ np.linalg.solve(covariance[np.ix_(s, s)], cross_covariance[list(s)]) / total
            if s
            else 0
        )

    truth, covered = by_enumeration(compute_explained_fraction, 3), []
    for _ in range(150):
        x = rng.multivariate_normal(np.zeros(3), covariance, 200)
        interval = cl.importance(x, x @ coef + rng.standard_normal(200)).interval
        covered += [interval[f"x{j + 1}"][0] < truth[j] < interval[f"x{j + 1}"][1] for j in range(3)]
    assert 0.9 < np.mean(covered) < 0.99


def test_importance_renders_pickles_and_rejects_wide_data(rng, tmp_path):
    found = cl.importance(DIABETES, "target", focus="sex")
    assert next(iter(found.share)) == "sex"
    assert "not an effect" in str(found)
    assert found.plot().data
    assert pickle.loads(content := pickle.dumps(found)).interval == found.interval
    assert len(content) < 30_000
    assert_close(run_cli_json("importance", DIABETES, "-t", "target")["share"]["bmi"], found.share["bmi"])
    assert run_cli("importance", DIABETES, "-t", "target", "--html", tmp_path / "shares.html").exit_code == 0
    with pytest.raises(cl.InputError, match="cannot be shared out"):
        cl.importance(*make_correlated_data(rng, 20, 40))
