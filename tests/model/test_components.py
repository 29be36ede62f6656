"""PCR and PLS components, and spectral data."""

import json

import numpy as np
import pandas as pd
import pytest
from support import FIXTURES, assert_close, make_correlated_data

import collinea as cl

ANSWERS = json.loads((FIXTURES / "r" / "components.json").read_text())


@pytest.mark.parametrize("name", ANSWERS)
@pytest.mark.parametrize("remedy", [cl.PCR(3), cl.PLS(3)], ids=str)
def test_components_match_r(tmp_path, name, remedy):
    data, expected = FIXTURES / "r" / f"{name}.csv", ANSWERS[name][remedy.name]
    (model := cl.fit(data, "y", remedy)).save(tmp_path / "model.json")
    for actual in (model.components, cl.load(tmp_path / "model.json").components):
        signs = np.sign((actual.loadings * expected["loadings"]).sum(axis=0)) if remedy.name == "pcr" else 1
        assert_close(actual.loadings * signs, expected["loadings"], 1e-9)
        # R divides by a standard deviation with n − 1.
        assert_close(actual.scores(data) * signs * np.sqrt(1 - 1 / model.rows), expected["scores"], 1e-9)
        assert_close(100 * actual.explained_variance, expected["explained"], 1e-9)
        assert_close(actual.vip, expected.get("vip", actual.vip), 1e-9)
        assert_close(np.mean(actual.vip**2), 1)


@pytest.mark.parametrize("options", [{}, {"scale": False}, {"family": "poisson"}], ids=str)
@pytest.mark.parametrize("remedy", [cl.PCR(2), cl.Drop("x1", then=cl.PLS(2))], ids=str)
def test_fit_components_equals_unpenalised_fit_on_scores(rng, remedy, options):
    x, y = make_correlated_data(rng, 80, 8)[0], rng.poisson(3, 80)
    model = cl.fit(x, y, remedy, **options)
    scores = model.components.scores(x)
    assert_close(cl.fit(scores, y, **options).predict(scores), model.predict(x), 1e-8)
    assert "2 components" in str(model.components)
    assert cl.fit(x, y, "ridge").components is None


def test_fit_spectra_detects_wavelengths(rng, tmp_path):
    table = pd.DataFrame(rng.standard_normal((50, 130)).cumsum(axis=1)[:, 30:], columns=np.arange(900.0, 1100, 2))
    table["fat"] = table[950.0] - table[1000.0] + 0.1 * rng.standard_normal(50)
    cl.fit(table, "fat", cl.PLS(4)).save(tmp_path / "model.json")
    model = cl.load(tmp_path / "model.json")
    for figure in (model.plot(), model.components.plot(), cl.fit(table, "fat", "lasso").plot()):
        assert list(figure.data[0].x) == list(range(900, 1100, 2))
    as_typed = table.rename(columns=lambda name: str(name).removesuffix(".0"))
    assert_close(model.predict(as_typed), model.predict(table))
    assert_close(
        model.predict(table.iloc[0].rename(lambda name: name if name == "fat" else int(name))), model.predict(table[:1])
    )
    assert_close(cl.fit(as_typed, "fat", cl.PLS(4)).predict(table), model.predict(table))
    kept = cl.fit(table, "fat", cl.Lasso(1e9, keep=[950]), focus="1000", exclude=[900])
    assert kept.inputs == ["950.0", "1000.0"]
    assert cl.fit(rng.standard_normal((50, 30)), table["fat"], "pls").wavelengths is None
