"""Sample weights and missing predictions in the scikit-learn adapters."""

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.ensemble import AdaBoostClassifier, AdaBoostRegressor
from support import assert_close

import collinea as cl
from collinea.sklearn import CollineaClassifier, CollineaRegressor, DropCollinear


@pytest.fixture
def data(rng):
    x = rng.standard_normal((120, 3))
    return x, x @ [2, -1, 0] + rng.standard_normal(120), rng.integers(0, 4, 120)


@pytest.mark.parametrize("adapter", [CollineaRegressor, CollineaClassifier])
def test_fit_integer_or_normalised_weights_equal_repeated_rows(data, adapter):
    x, y, counts = data
    y, estimator = y > 0 if adapter is CollineaClassifier else y, adapter(cl.Ridge(0.05))
    expected = clone(estimator).fit(x.repeat(counts, axis=0), y.repeat(counts))
    for weights in (counts, counts / counts.sum()):
        assert_close(estimator.fit(x, y, sample_weight=weights).coef_, expected.coef_, 1e-8)


def test_fit_tuned_with_normalised_weights_equals_sampling_weights(data):
    x, y, counts = data
    weights = (counts + 0.5) / (counts + 0.5).sum()
    expected = cl.fit(x, y, "lasso", weights=weights)
    for total in (1, 10, len(y)):
        assert_close(CollineaRegressor("lasso").fit(x, y, sample_weight=total * weights).coef_, expected.coef)


def test_fit_fractional_weights_with_mean_above_one_are_frequencies(data):
    x, y, counts = data
    expected = cl.fit(x, y, "ols", freq_weights=counts + 0.5)
    assert_close(CollineaRegressor("ols").fit(x, y, sample_weight=counts + 0.5).model_.se, expected.se)


def test_drop_collinear_normalised_weights_drops_duplicate(data):
    x = data[0][:, [0, 1, 2, 2]]
    assert DropCollinear().fit(x, sample_weight=np.full(120, 1 / 120)).get_support().sum() == 3


@pytest.mark.parametrize("remedy", ["ols", "ridge"])
def test_adaboost_with_adapters_fits(data, remedy):
    x, y, _ = data
    regressor = AdaBoostRegressor(CollineaRegressor(remedy), n_estimators=4, random_state=0).fit(x, y)
    classifier = AdaBoostClassifier(CollineaClassifier(remedy), n_estimators=4, random_state=0).fit(x, y > 0)
    assert min(len(regressor.estimators_), len(classifier.estimators_)) > 1
    assert min(regressor.score(x, y), classifier.score(x, y > 0)) > 0.75


def test_classifier_predict_nan_probability_raises(data):
    x, y, _ = data
    classifier = CollineaClassifier(cl.Ridge(0.1), na_values=[-999]).fit(x, y > 0)
    new_rows = np.array([[1.0, 0, 0], [-999, 0, 0]])
    with (
        pytest.warns(cl.UnpredictedRowsWarning),
        pytest.raises(cl.InputError, match=r"1 row with no predicted .* index 1"),
    ):
        classifier.predict(new_rows)
    with pytest.warns(cl.UnpredictedRowsWarning):
        assert np.isnan(classifier.predict_proba(new_rows)).tolist() == [[False, False], [True, True]]
