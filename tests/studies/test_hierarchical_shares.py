"""Shapley shares in which a product enters only after its lower-order terms."""

import itertools
import math
from collections import Counter
from functools import cache

import numpy as np
import pytest
from scipy.stats import chisquare
from support import assert_close, simulate_outcomes

import collinea as cl
from collinea.studies import importance, shapley_values
from collinea.studies.hierarchy import Hierarchy

PREDECESSORS = {
    "x*z + w": {"x": "", "z": "", "w": "", "x:z": "x z"},
    "x*f + x*z": {"x": "", "f": "", "z": "", "x:f": "x f", "x:z": "x z"},
    "x*z*w": {"x": "", "z": "", "w": "", "x:z": "x z", "x:w": "x w", "z:w": "z w", "x:z:w": "x:z x:w z:w"},
}


def make_table(family="gaussian"):
    rng = np.random.default_rng(4)
    x, z, w = rng.standard_normal((3, 300)) + rng.standard_normal(300)
    f = rng.choice(["p", "q", "r"], 300)
    signal = 0.5 * x + 0.3 * w + 0.3 * x * z + x * (f == "q") + 0.05 * x * z * w
    y = (
        signal + rng.standard_normal(300)
        if family == "gaussian"
        else simulate_outcomes(rng, signal[:, None], family, strength=1)
    )
    return {"x": x, "z": z, "w": w, "f": f, "y": y}


def list_admissible_orders(predecessors):
    return [
        order
        for order in itertools.permutations(predecessors)
        if all(set(predecessors[term].split()) <= set(order[:index]) for index, term in enumerate(order))
    ]


def enumerate_shares(table, predecessors, family="gaussian"):
    @cache
    def fit_r2(terms):
        return cl.fit(table, f"y ~ {' + '.join(sorted(terms))}", family=family).r2 if terms else 0.0

    orders, totals = list_admissible_orders(predecessors), dict.fromkeys(predecessors, 0.0)
    for order in orders:
        for index, term in enumerate(order):
            totals[term] += fit_r2(frozenset(order[: index + 1])) - fit_r2(frozenset(order[:index]))
    return {term: total / len(orders) for term, total in totals.items()}


@pytest.mark.parametrize("origin", [0, 100])
def test_importance_two_way_product_gives_known_shares(origin):
    table = {
        "x": origin + np.array([1, 3, 2, 5, 4, 8, 2, 7, 3, 6, 9, 4]),
        "z": [2, 1, 4, 3, 6, 2, 5, 5, 1, 7, 3, 4],
        "y": [2, 5, 3, 9, 6, 14, 1, 9, 4, 8, 15, 7],
    }
    expected = {"x": 0.941618, "z": 0.013388, "x:z": 0.005194}
    assert cl.importance(table, "y ~ x*z").share == pytest.approx(expected, abs=5e-7)


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson"])
@pytest.mark.parametrize("terms", PREDECESSORS)
def test_importance_products_match_enumerated_orders(terms, family):
    table = make_table(family)
    result = cl.importance(table, f"y ~ {terms}", family=family)
    assert result.share == pytest.approx(enumerate_shares(table, PREDECESSORS[terms], family), abs=1e-8)


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_importance_alone_excludes_higher_order_terms(family):
    table = make_table(family)
    r2 = {terms: cl.fit(table, f"y ~ {terms}").r2 for terms in ("z + w", "x + z + w", "x*z", "x*z + w")}
    alone = cl.importance(table, "y ~ x*z + w").alone
    assert_close(alone["x"], r2["x + z + w"] - r2["z + w"], 1e-6)
    assert_close(alone["w"], r2["x*z + w"] - r2["x*z"], 1e-6)
    assert_close(alone["x:z"], r2["x*z + w"] - r2["x + z + w"], 1e-6)


@pytest.mark.parametrize("terms", PREDECESSORS)
def test_importance_sampled_orders_stay_within_stated_error(monkeypatch, terms):
    table = make_table()
    table["w"] = table["x"] + 0.2 * table["w"]
    expected = enumerate_shares(table, PREDECESSORS[terms])
    monkeypatch.setattr(shapley_values, "_MAX_EXACT_COST", 0)
    results = [cl.importance(table, f"y ~ {terms}", seed=seed, tolerance=3e-3) for seed in range(20)]
    errors = [math.dist([result.share[term] for term in expected], list(expected.values())) for result in results]
    assert all(0 < result.error <= 3e-3 for result in results)
    assert sum(error > result.error for error, result in zip(errors, results)) <= 3


@pytest.mark.parametrize(
    ("family", "route"), [("gaussian", "exact"), ("gaussian", "sampled"), ("binomial", "exact"), ("poisson", "sampled")]
)
@pytest.mark.parametrize(
    "terms", ["x*f + x*z", "x*z*w", "x + z + I(x*z/10)", "(x + I(x^2))*z", "x + z + I((x + z)^2)", "f/x + w"]
)
def test_importance_shifted_columns_give_same_results(monkeypatch, terms, family, route):
    if route == "sampled":
        monkeypatch.setattr(shapley_values, "_MAX_EXACT_COST", 0)
        monkeypatch.setattr(importance, "_MAX_REFITTED_VARIABLES", 0)
    table = make_table(family)
    shifted_table = table | {"x": table["x"] + 30, "z": table["z"] - 10}
    original, shifted = (
        cl.importance(data, f"y ~ {terms}", family=family, tolerance=0.02, resamples=4)
        for data in (table, shifted_table)
    )
    assert shifted.share == pytest.approx(original.share, abs=1e-6)
    assert shifted.group_alone == pytest.approx(original.group_alone, abs=1e-6)
    for term, interval in original.interval.items():
        assert shifted.interval[term] == pytest.approx(interval, abs=1e-5)


def test_sample_orders_three_way_hierarchy_is_uniform():
    predecessors = PREDECESSORS["x*z*w"]
    terms = list(predecessors)
    parts = [set(term.split(":")) for term in terms]
    hierarchy = Hierarchy(np.array([[earlier < later for later in parts] for earlier in parts]))
    for orders in hierarchy.sample_orders(np.arange(10_000), 0):
        counts = Counter(tuple(terms[index] for index in order) for order in orders.tolist())
        assert counts.keys() == set(list_admissible_orders(predecessors))
        assert chisquare(list(counts.values())).pvalue > 0.001
