"""Every kind of weights of a statsmodels model is honoured or refused."""

import numpy as np
import pytest
import statsmodels.api as sm
from support import assert_close

import collinea as cl

X = np.array([1, 3, 2, 5, 4, 8, 2, 7, 3, 6, 9, 4.0])
FAILURES = np.array([2, 1, 4, 3, 6, 2, 5, 5, 1, 7, 3, 4.0])
SUCCESSES = np.array([1, 2, 3, 1, 4, 2, 2, 1, 3, 5, 1, 2.0])
TRIALS = SUCCESSES + FAILURES
TWO_COLUMNS = np.column_stack([SUCCESSES, FAILURES])
FRACTIONAL_WEIGHTS = np.linspace(0.3, 7.1, 12)
BINOMIAL, POISSON = sm.families.Binomial(), sm.families.Poisson()


def fit_glm(endog, family, **weights):
    return sm.GLM(endog, sm.add_constant(X), family, **weights).fit(tol=1e-13)


def fit_proportions():
    return fit_glm(SUCCESSES / TRIALS, BINOMIAL, var_weights=TRIALS)


MODELS = {
    "proportions": fit_proportions,
    "binary outcome": lambda: fit_glm(SUCCESSES % 2, BINOMIAL, var_weights=FRACTIONAL_WEIGHTS),
    "constant weights": lambda: fit_glm(SUCCESSES / TRIALS, BINOMIAL, var_weights=np.full(12, 5.0)),
    "zero weights": lambda: fit_glm(SUCCESSES / TRIALS, BINOMIAL, var_weights=TRIALS * (X != 2)),
    "two columns": lambda: fit_glm(TWO_COLUMNS, BINOMIAL),
    "two columns and var_weights": lambda: fit_glm(TWO_COLUMNS, BINOMIAL, var_weights=FRACTIONAL_WEIGHTS),
    "two columns and freq_weights": lambda: fit_glm(TWO_COLUMNS, BINOMIAL, freq_weights=FAILURES),
    "rates": lambda: fit_glm(SUCCESSES / TRIALS, POISSON, var_weights=TRIALS),
    "exposure and var_weights": lambda: fit_glm(SUCCESSES, POISSON, exposure=TRIALS, var_weights=FRACTIONAL_WEIGHTS),
    "exposure and freq_weights": lambda: fit_glm(SUCCESSES, POISSON, exposure=TRIALS, freq_weights=FAILURES),
    "gaussian": lambda: fit_glm(SUCCESSES, sm.families.Gaussian(), var_weights=FRACTIONAL_WEIGHTS),
    "wls": lambda: sm.WLS(SUCCESSES, sm.add_constant(X), FRACTIONAL_WEIGHTS).fit(),
}


@pytest.mark.filterwarnings("ignore:divide by zero", "ignore:invalid value")
@pytest.mark.parametrize("name", MODELS)
def test_fit_classical_errors_match_statsmodels(name):
    results = MODELS[name]()
    for fitted in (cl.fit(results, errors="classical"), cl.diagnose(results, errors="classical")):
        np.testing.assert_allclose([fitted.coef[0], fitted.se[0]], [results.params[1], results.bse[1]], rtol=1e-6)


@pytest.mark.parametrize("stream", [False, True])
def test_fit_proportions_with_var_weights_has_known_standard_error(stream):
    assert cl.fit(fit_proportions(), errors="classical", stream=stream).se[0] == pytest.approx(0.112923, abs=5e-7)


@pytest.mark.parametrize("remedy", [cl.Firth(), cl.Prior({"x1": (0.3, 0.1)})], ids=repr)
def test_fit_prior_with_var_weights_matches_counted_trials(remedy):
    model, expected = cl.fit(fit_proportions(), remedy=remedy), cl.fit(MODELS["two columns"](), remedy=remedy)
    assert_close(model.coef, expected.coef, 1e-7)
    # Under unequal weights a Prior's errors are robust, so only equal ones can match those of counted trials.
    proportions = fit_glm(SUCCESSES / 8, BINOMIAL, var_weights=np.full(12, 8))
    counted = fit_glm(np.column_stack([SUCCESSES, 8 - SUCCESSES]), BINOMIAL)
    assert_close(cl.fit(proportions, remedy=remedy).se, cl.fit(counted, remedy=remedy).se, 1e-6)


def test_diagnose_var_weights_count_events_and_dispersion():
    assert cl.diagnose(fit_proportions()).events == SUCCESSES.sum()
    results = MODELS["exposure and var_weights"]()
    assert_close(cl.diagnose(results).dispersion, results.pearson_chi2 / results.df_resid, 1e-7)


def test_fit_robust_errors_ignore_scale_of_var_weights():
    expected = cl.fit(X[:, None], SUCCESSES / TRIALS, family="binomial", weights=TRIALS)
    assert_close(cl.fit(fit_proportions()).se, expected.se)


def test_fit_explicit_weights_replace_var_weights():
    expected = cl.fit(X[:, None], SUCCESSES / TRIALS, family="binomial", weights=FAILURES, errors="classical")
    assert_close(cl.fit(fit_proportions(), weights=FAILURES, errors="classical").se, expected.se)


def test_fit_var_weights_and_freq_weights_is_refused():
    with pytest.raises(cl.InputError, match="both var_weights and freq_weights"):
        cl.fit(fit_glm(SUCCESSES, POISSON, var_weights=FRACTIONAL_WEIGHTS, freq_weights=FAILURES))
