"""Collinea, through its public interface."""

import collinea as cl
from benchmarks.problems import build_mixed_frame


def study(problem, threads=None):
    comparison = cl.compare(problem.x, problem.y, ["ols", "ridge", "pcr", "lasso", "enet"], threads=threads)
    return {"rmse": [outcome.rmse for outcome in comparison.values()]}


def study_one_thread(problem):
    return study(problem, threads=1)


def lasso(problem):
    model = cl.fit(problem.x, problem.y, cl.Lasso(2 * problem.thresholds), cv=problem.fold)
    return {"coef": model.coef, "setting": model.setting / 2}


def enet(problem):
    model = cl.fit(problem.x, problem.y, cl.ElasticNet(3 * problem.thresholds, mix=2 / 3, unit=1), cv=problem.fold)
    return {"coef": model.coef, "setting": model.setting / 3}


def ridge(problem):
    model = cl.fit(problem.x, problem.y, cl.Ridge(problem.ridges), cv="loo")
    return {"coef": model.coef, "setting": model.setting}


def pls(problem):
    return {"mse": cl.fit(problem.x, problem.y, cl.PLS(range(1, 31)), cv=problem.fold).tuning.mse}


def ols(problem):
    model = cl.fit(problem.x, problem.y, "ols")
    return {"coef": model.coef, "intercept": model.intercept, "setting": 0}


def by_likelihood(problem, method, family):
    remedy, factor = {
        "lasso": (cl.Lasso(2 * problem.thresholds), 2),
        "enet": (cl.ElasticNet(3 * problem.thresholds, mix=2 / 3), 3),
        "ridge": (cl.Ridge(1000 * problem.thresholds), 1),
    }[method]
    model = cl.fit(problem.x, problem.y, remedy, cv=problem.fold, family=family)
    return {"coef": model.coef, "intercept": model.intercept, "setting": model.setting / factor}


def logistic_study(problem, method, threads=0):
    stability = cl.stability(problem.x, problem.y, method, resamples=100, threads=int(threads) or None)
    return {"spread": stability.sd.mean()}


def shortlist(problem):
    analysis = cl.analyze(problem.x, problem.y, "select", test=0.25, remedies=["enet"], resamples=100, repeats=1)
    return {"coef": analysis.comparison["enet"].model.coef}


def absorbed(problem, errors):
    model = cl.fit(problem.x, problem.y, absorb=list(problem.factors), errors=errors)
    return {"coef": model.coef, "se": model.se}


def bounded(problem, method):
    remedy = cl.LeastSquares(lower=0) if method == "ols" else cl.Lasso(2 * problem.thresholds, lower=0)
    model = cl.fit(problem.x, problem.y, remedy, cv=problem.fold)
    return {"coef": model.coef, "setting": (model.setting or 0) / 2}


def shapley(problem):
    shares = cl.importance(problem.x, problem.y).share
    return {"shares": [shares[f"x{j + 1}"] for j in range(len(shares))]}


def diagnosis(problem):
    return {"vif": list(cl.diagnose(problem.x, problem.y).vif.values())}


def analysis(problem):
    return {"rmse": [outcome.rmse for outcome in cl.analyze(problem.x, problem.y).comparison.values()]}


SMALL = {"ols": cl.LeastSquares(), "ridge": cl.Ridge(0.1), "lasso": cl.Lasso(1.0), "enet": cl.ElasticNet(1.0, unit=1)}


def small(problem, method):
    return {"coef": cl.fit(problem.x, problem.y, SMALL[method]).coef}


def small_by_adapter(problem, method):
    from collinea.sklearn import CollineaRegressor

    return {"coef": CollineaRegressor(SMALL[method]).fit(problem.x, problem.y).coef_}


_DEPLOYED = []


def one_row(problem):
    if not _DEPLOYED:
        table, row = build_mixed_frame(problem)
        _DEPLOYED.extend([cl.fit(table, problem.y), row])
    model, row = _DEPLOYED
    return {"prediction": model.predict(row)}
