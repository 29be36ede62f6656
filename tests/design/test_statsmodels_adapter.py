"""A fitted statsmodels model as the `data` argument."""

import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from support import assert_close, format_ledger

import collinea as cl

RIGHT = "np.log(ground) + upper + C(kind)"


@pytest.fixture(scope="module")
def table(houses):
    return houses.to_pandas().astype({"pool": int}).assign(w=np.arange(240) % 3 + 1, misses=2)


MODELS = {
    "ols": lambda t: smf.ols(f"price ~ {RIGHT}", t),
    "a linear probability": lambda t: smf.ols(f"pool ~ {RIGHT}", t),
    "wls": lambda t: smf.wls(f"np.log(price) ~ {RIGHT}", t, weights=t["w"]),
    "no constant": lambda t: sm.OLS(t["price"], t[["ground", "upper"]]),
    "every level": lambda t: smf.ols("price ~ 0 + kind + ground", t),
    "arrays": lambda t: sm.OLS(t["price"].to_numpy(), sm.add_constant(t[["ground", "cars"]].to_numpy(), prepend=False)),
    "logit": lambda t: smf.logit(f"pool ~ {RIGHT}", t),
    "poisson": lambda t: smf.poisson(f"cars ~ {RIGHT}", t, exposure=t["w"], offset=t["upper"] / 900),
    "counted": lambda t: smf.glm(f"cars ~ {RIGHT}", t, family=sm.families.Poisson(), freq_weights=t["w"]),
    "trials": lambda t: smf.glm(f"cars + misses ~ {RIGHT}", t, family=sm.families.Binomial()),
}


@pytest.mark.parametrize("name", MODELS)
def test_diagnose_statsmodels_result_matches_coef_and_se(table, name):
    fitted = MODELS[name](table).fit()
    diagnosis = cl.diagnose(fitted, errors="classical")
    slope_indices = [j for j, name in enumerate(fitted.model.exog_names) if name not in ("Intercept", "const")]
    assert list(diagnosis.columns) == [fitted.model.exog_names[j] for j in slope_indices]
    assert not diagnosis.get_columns_with_verdict("not estimable")
    for actual, expected in [(diagnosis.coef, fitted.params), (diagnosis.se, fitted.bse)]:
        np.testing.assert_allclose(
            actual, np.asarray(expected)[slope_indices], 1e-4 if name in ("counted", "trials") else 1e-7
        )


def test_statsmodels_cluster_groups_are_preserved(table):
    data = smf.ols("price ~ ground + upper + area", table).fit(
        cov_type="cluster", cov_kwds={"groups": table.index // 6}
    )
    analysis = cl.analyze(data, resamples=10, repeats=1)
    assert str(analysis.diagnosis.dependencies[0]) == "area = ground + upper"
    assert "Intercept for its intercept" in format_ledger(analysis)
    assert eval(analysis.advice.call).groups == 40
    full = smf.ols("price ~ ground", table).fit(cov_type="cluster", cov_kwds={"groups": table.index // 6})
    assert_close(cl.fit(full, errors="cluster").se, full.bse[1:])


def test_unsupported_statsmodels_models_raise(table):
    gamma = smf.glm("price ~ upper", table, family=sm.families.Gamma(sm.families.links.Log()))
    for model, name in [
        (smf.probit("pool ~ upper", table), "Probit"),
        (gamma, "Gamma, Log"),
        (smf.quantreg("price ~ upper", table), "QuantReg"),
    ]:
        with pytest.raises(cl.InputError, match=f"not (GLM, )?{name}"):
            cl.diagnose(model.fit())
    two_ways = {"groups": table[["cars", "w"]].to_numpy()}
    with pytest.raises(cl.InputError, match="clustered in two ways"):
        cl.diagnose(smf.ols("price ~ upper", table).fit(cov_type="cluster", cov_kwds=two_ways))
    assert "not taken over" in format_ledger(cl.summarize(smf.ols("price ~ upper", table).fit_regularized(alpha=1)))
    with pytest.raises(cl.InputError, match="goal="):
        cl.analyze(smf.ols("price ~ upper", table).fit(), "predict")
