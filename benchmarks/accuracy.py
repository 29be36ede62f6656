"""Accuracy measures for benchmark results, computed from the data alone where possible."""

import numpy as np
from scipy.special import expit

_MEANS = {"gaussian": np.asarray, "binomial": expit, "poisson": np.exp}


def compute_kkt_violation(problem, row, coef, intercept, setting):
    """Return the maximum KKT violation, relative to the L1 threshold or to the largest gradient."""
    x, y, method = problem.x, problem.y, row.method
    gradient = (y - _MEANS[row.family](x @ coef + intercept)) @ x / len(y) - (
        setting * coef if method in ("ridge", "enet") else 0
    )
    if row.lower is not None:
        gradient = np.where(coef > row.lower, gradient, np.maximum(gradient, 0))
    if method in ("ols", "ridge"):
        return np.abs(gradient).max() / np.abs(y @ x / len(y)).max()
    off = np.where(coef == 0, np.abs(gradient) - setting, np.abs(gradient - setting * np.sign(coef)))
    return max(off.max(), 0) / setting


def describe_accuracy(problem, row, answer, expected):
    method = row.method
    answer = {key: np.array(values) for key, values in answer.items()}
    if "rmse" in answer:
        return f"RMSE {answer['rmse'].min():.4g} to {answer['rmse'].max():.4g}"
    if "spread" in answer:
        return f"mean sd {answer['spread'][0]:.2g}"
    if "setting" not in answer:
        key = next(iter(answer))
        gap = np.abs(answer[key] - expected[key]).max() / np.abs(expected[key]).max()
        return "the reference" if np.array_equal(answer[key], expected[key]) else f"{gap:.0e} from ours"
    coef, setting = answer["coef"], answer["setting"][0]
    violation = compute_kkt_violation(problem, row, coef, answer.get("intercept", problem.y.mean()), setting)
    text = f"optimality {violation:.0e}"
    if method in ("lasso", "enet") and not np.array_equal(coef, expected["coef"]):
        import collinea as cl

        remedy = cl.Lasso(2 * setting, lower=row.lower)
        remedy = remedy if method == "lasso" else cl.ElasticNet(3 * setting, mix=2 / 3, unit=1)
        exact = cl.fit(problem.x, problem.y, remedy, family=row.family).coef
        text += (
            f"; {np.linalg.norm(coef - exact) / np.linalg.norm(exact):.1%} off, {((coef == 0) != (exact == 0)).sum()}"
            " columns differ"
        )
    return text
