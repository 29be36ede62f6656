"""scikit-learn, at its default tolerances."""

import numpy as np
from sklearn import linear_model
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.model_selection import KFold, RepeatedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from benchmarks.problems import build_mixed_frame


def _fit_tuned_pcr(x, y):
    """Tune PCR with one decomposition per fold for all k, which is much faster than a grid search."""

    def compute_pcr_path(x, y):
        pca = PCA().fit(x)
        scores = pca.transform(x)
        return np.cumsum(pca.components_ * (y @ scores / np.square(scores).sum(axis=0))[:, None], axis=0)

    errors = sum(
        np.square(
            (x[test] - x[train].mean(axis=0)) @ compute_pcr_path(x[train], y[train]).T
            - (y[test] - y[train].mean())[:, None]
        ).sum(axis=0)
        for train, test in KFold(5).split(x)
    )
    return compute_pcr_path(x, y)[errors.argmin()]


def _fit_tuned_models(x, y):
    mean, sd = x.mean(axis=0), x.std(axis=0)
    z = (x - mean) / sd
    models = (
        linear_model.LinearRegression(),
        linear_model.RidgeCV(np.logspace(-3, 5, 100)),
        linear_model.LassoCV(cv=5),
        linear_model.ElasticNetCV(cv=5),
    )
    coef = [model.fit(z, y).coef_ for model in models]
    coef = np.array([*coef[:2], _fit_tuned_pcr(z, y), *coef[2:]]) / sd
    return coef, y.mean() - coef @ mean


def study(problem):
    x, y, rng, squares = problem.x, problem.y, np.random.default_rng(0), 0
    for _ in range(500):
        rows = rng.integers(0, len(y), len(y))
        _fit_tuned_models(x[rows], y[rows])
    for train, test in RepeatedKFold(n_splits=10, n_repeats=10, random_state=0).split(x):
        coef, intercept = _fit_tuned_models(x[train], y[train])
        squares += np.square(x[test] @ coef.T + intercept - y[test, None]).sum(axis=0)
    return {"rmse": np.sqrt(squares / (10 * len(y)))}


def lasso(problem):
    model = linear_model.LassoCV(alphas=problem.thresholds, cv=problem.splits).fit(problem.x, problem.y)
    return {"coef": model.coef_, "setting": model.alpha_}


def lasso_lars(problem):
    model = linear_model.LassoLarsCV(cv=problem.splits).fit(problem.x, problem.y)
    return {"coef": model.coef_, "setting": model.alpha_}


def enet(problem):
    model = linear_model.ElasticNetCV(alphas=2 * problem.thresholds, cv=problem.splits).fit(problem.x, problem.y)
    return {"coef": model.coef_, "setting": model.alpha_ / 2}


def ridge(problem):
    model = linear_model.RidgeCV(len(problem.y) * problem.ridges).fit(problem.x, problem.y)
    return {"coef": model.coef_, "setting": model.alpha_ / len(problem.y)}


def ols(problem):
    return {"coef": linear_model.LinearRegression().fit(problem.x, problem.y).coef_, "setting": 0}


def small(problem, method):
    model = {
        "ols": linear_model.LinearRegression,
        "ridge": lambda: linear_model.Ridge(0.1 * len(problem.y)),
        "lasso": lambda: linear_model.Lasso(0.5),
        "enet": lambda: linear_model.ElasticNet(0.75, l1_ratio=1 / 3),
    }[method]()
    return {"coef": model.fit(problem.x, problem.y).coef_}


def logistic(problem):
    model = linear_model.LogisticRegression(C=np.inf).fit(problem.x, problem.y)
    return {"coef": model.coef_, "intercept": model.intercept_, "setting": 0}


_DEPLOYED = []


def one_row(problem):
    """Predict one row. Converting the row to a frame is not timed."""
    if not _DEPLOYED:
        table, _ = build_mixed_frame(problem)
        steps = make_column_transformer(
            (OneHotEncoder(drop="first", sparse_output=False), list(table)[6:]), remainder="passthrough"
        )
        _DEPLOYED.extend([make_pipeline(steps, linear_model.LinearRegression()).fit(table, problem.y), table[:1]])
    pipeline, row = _DEPLOYED
    return {"prediction": pipeline.predict(row)}
