"""statsmodels, ikpls, adelie, pyfixest, ls-spa, and the bare inverse of the correlation matrix."""

import numpy as np


def statsmodels_vifs(problem):
    from statsmodels.stats.outliers_influence import variance_inflation_factor

    design = np.column_stack([problem.x, np.ones(len(problem.x))])
    return {"vif": [variance_inflation_factor(design, j) for j in range(problem.x.shape[1])]}


def inverse_correlation(problem):
    return {"vif": np.linalg.inv(np.corrcoef(problem.x, rowvar=False)).diagonal()}


def ikpls(problem, jobs="1"):
    from ikpls.fast_cross_validation.numpy import PLS

    def compute_squared_errors(y, predicted):
        return np.square(predicted - y).sum(axis=(1, 2))

    folds = PLS(algorithm=2).cross_validate(
        problem.x, problem.y, 30, problem.fold, compute_squared_errors, n_jobs=int(jobs), verbose=0
    )
    return {"mse": sum(folds.values()) / len(problem.y)}


def ls_spa(problem):
    from ls_spa import ls_spa

    y = problem.y - problem.y.mean()
    return {"shares": ls_spa(problem.x, problem.x, y, y, tolerance=1e-3).attribution}


def adelie(problem, method, family="gaussian"):
    """Cross-validate in an explicit loop, since adelie's CV accepts neither folds nor a grid."""
    import adelie as ad

    mix = 1.0 if method == "lasso" else 0.5

    def fit_path(rows):
        x, glm = np.asfortranarray(problem.x[rows]), getattr(ad.glm, family)(problem.y[rows])
        return ad.grpnet(x, glm, alpha=mix, lmda_path=problem.thresholds / mix, early_exit=False, progress_bar=False)

    losses, cumulant = 0, {"gaussian": lambda t: t * t / 2, "binomial": lambda t: np.logaddexp(0, t), "poisson": np.exp}
    for train, test in problem.splits:
        fit = fit_path(train)
        links = fit.betas @ problem.x[test].T + fit.intercepts[:, None]
        losses += (cumulant[family](links) - links * problem.y[test]).sum(axis=1)
    best, fit = int(losses.argmin()), fit_path(slice(None))
    coef = fit.betas[best].toarray().ravel()
    return {"coef": coef, "intercept": fit.intercepts[best], "setting": problem.thresholds[best]}


def pyfixest(problem, method):
    import pandas as pd
    import pyfixest as pf

    names = [f"x{j}" for j in range(problem.x.shape[1])]
    data = pd.DataFrame(problem.x, columns=names, copy=False)
    data["y"], data["unit"], data["other"] = problem.y, *problem.factors
    demeaner = pf.LsmrDemeaner() if method == "lsmr" else pf.MapDemeaner()
    formula = f"y ~ {' + '.join(names)} | unit + other"
    fit = pf.feols(formula, data, {"CRV1": "unit"}, demeaner=demeaner, copy_data=False, lean=True)
    return {"coef": fit.coef().to_numpy(), "se": fit.se().to_numpy()}
