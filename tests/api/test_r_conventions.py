"""The correspondences with R that docs/mathematics.md states."""

import numpy as np
import pytest
from support import assert_close, load_r_reference

import collinea as cl

ANSWERS = load_r_reference("conventions")[0]
X, TIME, WEIGHT = (np.array(ANSWERS[name]) for name in ("x", "time", "weight"))
ROW_COUNT, COLUMN_COUNT = X.shape

pytestmark = pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson"])


def get_target(family):
    return np.array(ANSWERS["targets"][family], dtype=float)


def convert_glmnet_penalty(glmnet_lambda, alpha, **parameters):
    lam = glmnet_lambda * (1 + alpha)
    if alpha == 0:
        return cl.Ridge(lam / parameters.pop("unit"), **parameters)
    return cl.ElasticNet(lam, mix=2 * alpha / (1 + alpha), **parameters)


def test_fit_without_intercept_matches_glmnet_with_root_mean_square(family):
    y = get_target(family)
    root_mean_square = np.sqrt(np.mean(y**2)) if family == "gaussian" else 1.0
    for alpha, expected in zip(ANSWERS["alpha"], ANSWERS[family]["no_intercept"]):
        remedy = convert_glmnet_penalty(ANSWERS["lambda"], alpha, unit=root_mean_square)
        assert_close(cl.fit(X, y, remedy, family=family, intercept=False).coef, expected, 1e-7)


def test_fit_with_keep_matches_glmnet_with_rescaled_penalty_factor(family):
    y = get_target(family)
    unit = y.std() if family == "gaussian" else 1.0
    rescaled_lambda = ANSWERS["lambda"] * COLUMN_COUNT / (COLUMN_COUNT - 1)
    for alpha, expected in zip(ANSWERS["alpha"], ANSWERS[family]["penalty_factor"]):
        remedy = convert_glmnet_penalty(rescaled_lambda, alpha, unit=unit, keep=["x1"])
        assert_close(cl.fit(X, y, remedy, family=family).coef, expected, 1e-7)


def test_fit_hac_with_repeated_times_matches_driscoll_kraay(family):
    time_count = len(np.unique(TIME))
    correction = time_count / (time_count - 1) * (ROW_COUNT - 1) / (ROW_COUNT - COLUMN_COUNT - 1)
    model = cl.fit(X, get_target(family), family=family, time=TIME, errors="hac")
    assert_close(model.se, np.sqrt(correction) * np.array(ANSWERS[family]["driscoll_kraay_se"]), 1e-6)


def test_fit_classical_with_weights_matches_glm_with_mean_weight_one(family):
    model = cl.fit(X, get_target(family), family=family, weights=WEIGHT, errors="classical")
    assert_close(model.se, ANSWERS[family]["normalised_weighted_se"], 1e-6)


def test_fit_classical_with_unscaled_weights_matches_glm(family):
    option = "weights" if family == "gaussian" else "freq_weights"
    model = cl.fit(X, get_target(family), family=family, errors="classical", **{option: WEIGHT})
    assert_close(model.se, ANSWERS[family]["weighted_se"], 1e-6)
