"""Agreement with R on three generated and five public tables, to the precision that each block states."""

import numpy as np
import polars as pl
import pytest
from support import assert_close, load_r_reference, needs_reference

import collinea as cl

TALL = [
    "blocks",
    "offset",
    *(pytest.param(name, marks=needs_reference) for name in ("cement", "diabetes", "longley", "prestige")),
]
ALL = [*TALL, "wide", pytest.param("gasoline", marks=needs_reference)]


@pytest.mark.parametrize("name", TALL)
def test_fit_ols_matches_r_lm(name):
    answers, path = load_r_reference(name)
    lm, model = answers["lm"], cl.fit(path, answers["target"], "ols", errors="classical")
    np.testing.assert_allclose([model.intercept, *model.coef], lm["coef"], rtol=1e-10)
    np.testing.assert_allclose(model.se, lm["se"][1:], rtol=1e-10)
    assert_close(model.predict(path)[:5], lm["fitted_first5"])
    assert_close(model.train_rmse**2 * answers["n"], lm["rss"])
    assert_close(cl.diagnose(path, answers["target"]).residual_sd, lm["sigma"])


@pytest.mark.parametrize("name", TALL)
@pytest.mark.parametrize("remedies", [["ols"], ["ols", cl.Ridge(1.0)]], ids=["by formula", "by refitting"])
def test_compare_loo_rmse_matches_r(name, remedies):
    answers, path = load_r_reference(name)
    comparison = cl.compare(path, answers["target"], remedies, resamples=2, cv="loo")
    assert_close(comparison["ols"].rmse, answers["lm"]["loo_rmse"])
    assert_close(comparison.baseline.rmse, answers["pcr"]["scaled"]["loo_rmsep_0"])


@pytest.mark.parametrize("name", TALL)
def test_diagnose_vif_and_belsley_match_r(name):
    answers, path = load_r_reference(name)
    diagnosis = cl.diagnose(path, answers["target"])
    assert list(diagnosis.vif) == answers["vif"]["terms"]
    np.testing.assert_allclose(list(diagnosis.vif.values()), answers["vif"]["gvif"], rtol=1e-10)
    np.testing.assert_allclose(list(diagnosis.se_inflation.values()), answers["vif"]["gvif_adj"], rtol=1e-10)
    np.testing.assert_allclose(diagnosis.condition_indices, answers["belsley"]["condition_index"], rtol=1e-10)
    assert_close(diagnosis.variance_proportions, answers["belsley"]["proportions"])
    assert_close(diagnosis.eigenvalues, answers["correlation_eigenvalues"])


@pytest.mark.parametrize("name", ALL)
def test_path_ridge_matches_r(name):
    answers, path = load_r_reference(name)
    actual = cl.path(path, answers["target"], cl.Ridge(answers["ridge"]["lambda"]))
    for coef, expected in zip(actual.coef, answers["ridge"]["coef"], strict=True):
        assert_close(coef, expected)
    assert_close(actual.intercept, answers["ridge"]["intercept"])


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("remedy", [cl.PCR, cl.PLS])
@pytest.mark.parametrize("scale", [True, False])
def test_path_pcr_and_pls_match_r(name, remedy, scale):
    answers, path = load_r_reference(name)
    block = answers[remedy.name]["scaled" if scale else "unscaled"]
    actual = cl.path(path, answers["target"], remedy(block["ncomp"]), scale=scale)
    for coef, expected in zip(actual.coef, block["coef"], strict=True):
        assert_close(coef, expected)
    tuning = cl.fit(path, answers["target"], remedy(block["ncomp"]), cv="loo", scale=scale).tuning
    np.testing.assert_allclose(np.sqrt(tuning.mse), block["loo_rmsep"], rtol=1e-9)


@pytest.mark.parametrize("name", ALL)
def test_path_lasso_matches_r(name):
    answers, path = load_r_reference(name)
    block, weights = answers["lasso"], 2 * np.array(answers["lasso"]["lambda"])
    actual = cl.path(path, answers["target"], cl.Lasso(weights))
    sd = cl.fit(path, answers["target"], cl.Lasso(1.0)).sd
    assert_close(actual.coef_std, np.array(block["coef"]) * sd, 1e-7)
    assert actual.terms.tolist() == block["nonzero"]
    assert_close(cl.path(path, answers["target"], "lasso").values[0], 2 * block["lambda_max"])


@pytest.mark.parametrize("name", ALL)
def test_fit_cv_lasso_matches_r(name):
    answers, path = load_r_reference(name)
    block = answers["cv_lasso"]
    for rule in ("min", "1se"):
        tuning = cl.fit(
            path, answers["target"], cl.Lasso(2 * np.array(block["lambda"])), cv=block["foldid"], rule=rule
        ).tuning
        assert tuning.chosen == 2 * block[f"lambda_{rule}"]
    np.testing.assert_allclose(tuning.mse, block["cvm"], rtol=1e-6)
    assert_close(tuning.se, block["cvsd"], 1e-6)


@pytest.mark.parametrize("name", TALL)
def test_path_lasso_knots_match_r_lars(name):
    answers, path = load_r_reference(name)
    np.testing.assert_allclose(
        cl.path(path, answers["target"], "lasso").knots, 2 * np.array(answers["lars"]["lambda"][:-1]), rtol=1e-8
    )


@needs_reference
def test_datasets_equal_r_reference_data():
    for name in ("diabetes", "longley"):
        actual, reference = (
            pl.read_csv(path, infer_schema_length=None)
            for path in (getattr(cl.datasets, name)(), load_r_reference(name)[1])
        )
        assert actual.equals(reference)
