"""Without an intercept, R² compares the fit with predicting zero, as in R."""

import pickle

import numpy as np
import pytest
from support import assert_close

import collinea as cl

X = np.array([1, 3, 2, 5, 4, 8, 2, 7, 3, 6, 9, 4])
Y = np.array([2, 5, 3, 9, 6, 14, 1, 9, 4, 8, 15, 7])
WEIGHTS = np.array([1, 2, 3, 1, 4, 2, 2, 1, 3, 5, 1, 2])
DATA = {"x": X, "y": Y, "w": WEIGHTS}


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize(("formula", "intercept"), [("y ~ 0 + x", True), ("y ~ x", False)])
def test_r2_without_intercept_is_uncentred(tmp_path, formula, intercept, weights):
    weight = WEIGHTS if weights else 1
    expected = np.sum(weight * X * Y) ** 2 / np.sum(weight * X * X) / np.sum(weight * Y * Y)
    options = {"intercept": intercept, "weights": weights}
    model = cl.fit(DATA, formula, **options)
    model.save(tmp_path / "model.json")
    copies = cl.load(tmp_path / "model.json"), pickle.loads(pickle.dumps(model))
    for result in (model, *copies, cl.fit(iter([DATA]), formula, **options), cl.importance(DATA, formula, **options)):
        assert_close(result.r2, expected)
        assert_close(result.to_dict()["r2"], expected)
    assert f"The uncentred R² is {expected:.3f}" in " ".join(str(model).split())
    assert f"R² uncentred {expected:.3f}" in " ".join(str(cl.table(model)).split())


def test_r2_with_absorbed_effects_stays_centred():
    assert_close(cl.fit(DATA, "y ~ 0 + x | w").r2, cl.fit(DATA, "y ~ x | w").r2)
    assert "uncentred" not in str(cl.fit(DATA, "y ~ 0 + x | w"))


def test_dependencies_without_intercept_use_the_target_sd(tmp_path):
    rng = np.random.default_rng(0)
    a, difference, noise = rng.standard_normal((3, 50))
    data = {"one": np.ones(50), "a": a, "b": a + 0.05 * difference, "y": 1000 + a + noise}
    cl.fit(data, "y", intercept=False).save(tmp_path / "model.json")
    assert [dependency.columns for dependency in cl.load(tmp_path / "model.json").dependencies] == [("a", "b")]
