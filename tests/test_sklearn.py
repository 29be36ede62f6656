import numpy as np
import pytest
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.utils.estimator_checks import parametrize_with_checks
from support import assert_close, make_correlated_data

import collinea as cl
from collinea.sklearn import CollineaClassifier, CollineaRegressor, DropCollinear


@parametrize_with_checks(
    [
        CollineaRegressor(),
        CollineaRegressor("ols"),
        CollineaRegressor(cl.Lasso(0.01)),
        CollineaRegressor("pls", cv=3),
        CollineaRegressor(cl.Ridge(0.001), family="poisson"),
        CollineaClassifier(),
        CollineaClassifier("ols"),
        CollineaClassifier(cl.Lasso(0.01)),
        DropCollinear(),
    ]
)
def test_estimators_pass_sklearn_checks(estimator, check):
    check(estimator)


def test_estimators_work_in_pipeline_and_grid_search(diabetes):
    x, y = diabetes.drop("target").to_pandas(), diabetes["target"].to_numpy()
    pipeline = make_pipeline(DropCollinear(protect=["s1"]), CollineaRegressor(cl.Ridge(keep=["bmi"]))).set_output(
        transform="pandas"
    )
    assert cross_val_score(pipeline, x, y).mean() > 0.45
    search = GridSearchCV(pipeline, {"collinearegressor__remedy": [cl.PCR(1), "lasso"]}).fit(x, y)
    assert search.best_params_ == {"collinearegressor__remedy": "lasso"}
    assert "s2" not in search.best_estimator_[0].get_feature_names_out()
    assert "s1" in search.best_estimator_[1].model_.columns


def test_regressor_matches_library_fit(diabetes):
    weights = np.arange(442) % 3
    estimator = CollineaRegressor("enet", rule="1se").fit(
        diabetes.drop("target"), diabetes["target"], sample_weight=weights
    )
    model = cl.fit(diabetes, "target", "enet", rule="1se", freq_weights=weights)
    assert_close(estimator.predict(diabetes.drop("target")), model.predict(diabetes))
    assert estimator.model_.columns == model.columns


def test_set_params_updates_nested_remedy_parameters(diabetes):
    x, y = diabetes.drop("target").to_numpy(), diabetes["target"].to_numpy()
    for remedy, name in [("ridge", "remedy__lam"), (cl.Drop("x1", then="ridge"), "remedy__then__lam")]:
        estimator = CollineaRegressor(remedy)
        search = GridSearchCV(make_pipeline(estimator), {f"collinearegressor__{name}": [100, 0.01]}).fit(x, y)
        assert search.best_estimator_[0].model_.setting == 0.01
        assert estimator.remedy == remedy
    assert CollineaClassifier(cl.Lasso(2)).get_params()["remedy__lam"] == 2
    assert CollineaRegressor().set_params(remedy="pls", remedy__k=2).remedy == cl.PLS(2)
    with pytest.raises(ValueError, match="parameter of Ridge named 'alpha'"):
        CollineaRegressor().set_params(remedy__alpha=1)


@pytest.mark.parametrize("rows", [500, 40_000])
def test_pipeline_accepts_one_hot_encoded_input(rng, rows):
    labels = rng.integers(0, 40, (rows, 3))
    y = (labels[:, 0] < 20) + 0.3 * rng.standard_normal(rows)
    for steps, target in [([DropCollinear(), CollineaRegressor()], y), ([CollineaClassifier(cl.Ridge(0.01))], y > 0.5)]:
        pipeline = make_pipeline(OneHotEncoder(), *steps).fit(labels, target)
        assert pipeline.score(labels, target) > 0.65


def test_drop_collinear_wide_data_leaves_low_vif_columns(rng):
    x = make_correlated_data(rng, 40, 2000)[0]
    selector = DropCollinear(protect=["x7"]).fit(x)
    assert selector.get_support()[6]
    assert 10 < selector.get_support().sum() < 40
    vifs = np.linalg.inv(np.corrcoef(selector.transform(x).T)).diagonal()
    assert np.sort(vifs)[-2] <= 10
