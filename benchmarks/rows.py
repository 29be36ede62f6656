"""Benchmark definitions: workload, shape, peers and target speed ratio."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Row:
    name: str
    method: str
    shape: str
    collinea_adapter: str
    peers: dict[str, str]
    """A label for each adapter and its arguments. A label in brackets is shown, but excluded from ratios."""
    target_ratio: float
    over: dict[str, float] = field(default_factory=dict)
    """Higher target ratios for specific peers."""
    family: str = "gaussian"
    lower: float | None = None


_ABSORBERS = {"fixest": "R.fixest", "pyfixest, by LSMR": "others.pyfixest lsmr"}


def _build_sparse_row(method, shape, target_ratio):
    peers = {"scikit-learn": f"scikit.{method}", "glmnet": f"R.glmnet {method}", "adelie": f"others.adelie {method}"}
    if method == "lasso" and shape != "wide":
        peers["LassoLarsCV"] = "scikit.lasso_lars"
    if shape != "tall":
        peers["(glmnet at 1e-12)"] = f"R.glmnet {method} 1e-12"
    return Row(f"{method}-{shape}", method, shape, f"ours.{method}", peers, target_ratio)


def _build_glm_row(family, method, shape, target_ratio):
    peers = {"glmnet": f"R.glmnet_families {method} {family}"}
    if method != "ridge":
        peers["adelie"] = f"others.adelie {method} {family}"
    name = f"{'logistic' if family == 'binomial' else family}-{method}-{shape}"
    return Row(name, method, shape, f"ours.by_likelihood {method} {family}", peers, target_ratio, family=family)


def _build_logistic_row(name, method, shape, collinea_adapter, peers, target_ratio):
    return Row(f"logistic-{name}", method, shape, f"ours.{collinea_adapter}", peers, target_ratio, family="binomial")


ROWS = [
    Row(
        "study",
        "study",
        "diabetes",
        "ours.study",
        {"scikit-learn": "scikit.study", "glmnet and pls": "R.glmnet study"},
        260,
    ),
    *(
        _build_sparse_row(*row)
        for row in [("lasso", "tall", 30), ("enet", "tall", 40), ("lasso", "mid", 22), ("enet", "mid", 22)]
    ),
    *(_build_sparse_row(*row) for row in [("lasso", "wide", 4), ("enet", "wide", 4)]),
    *(
        Row(f"ridge-{shape}", "ridge", shape, "ours.ridge", {"RidgeCV": "scikit.ridge"}, target_ratio)
        for shape, target_ratio in [("tall", 20), ("mid", 10), ("wide", 2)]
    ),
    Row("pls-mid", "pls", "mid", "ours.pls", {"ikpls": "others.ikpls 1", "ikpls, 2 jobs": "others.ikpls 2"}, 2),
    Row("ols-tall", "ols", "tall", "ours.ols", {"LinearRegression": "scikit.ols"}, 5),
    *(
        Row(f"absorb-{shape}{suffix}", "absorb", shape, f"ours.absorbed {errors}", _ABSORBERS | more, 2, over)
        # On the firms, pyfixest's default method gives up after five minutes.
        for shape, more, over in [("years", {"pyfixest": "others.pyfixest map"}, {}), ("firms", {}, {"fixest": 10})]
        for suffix, errors in [("", "cluster"), ("-robust", "robust")]
    ),
    *(
        Row(f"shapley-{shape}", "shapley", shape, "ours.shapley", {"ls-spa": "others.ls_spa"}, target_ratio)
        for shape, target_ratio in [("items", 20), ("hundred", 100)]
    ),
    *(
        Row(f"bounded-{m}-mid", m, "mid", f"ours.bounded {m}", {"glmnet": f"R.glmnet bounded_{m}"}, 10, lower=0)
        for m in ("ols", "lasso")
    ),
    Row(
        "diagnosis",
        "vif",
        "diagnosis",
        "ours.diagnosis",
        {"statsmodels' VIFs": "others.statsmodels_vifs", "(inverse correlation matrix)": "others.inverse_correlation"},
        300,
    ),
    Row("analysis-tall", "lasso", "tall", "ours.analysis", {"one LassoCV": "scikit.lasso"}, 3),
    Row("analysis-mid", "lasso", "mid", "ours.analysis", {"one cv.glmnet": "R.glmnet lasso"}, 1 / 10),
    Row("analysis-wide", "lasso", "wide", "ours.analysis", {"one cv.glmnet": "R.glmnet lasso"}, 1 / 20),
    *(
        Row(
            f"small-{method}{suffix}",
            method,
            "diabetes",
            f"ours.{adapter} {method}",
            {"scikit-learn": f"scikit.small {method}"},
            1,
        )
        for method in ("ols", "ridge", "lasso", "enet")
        for suffix, adapter in [("", "small"), ("-adapter", "small_by_adapter")]
    ),
    *(
        _build_logistic_row(
            f"study-{m}", m, "cancer", f"logistic_study {m}", {"glmnet": f"R.glmnet_families {m} study"}, 12
        )
        for m in ("lasso", "enet", "ridge")
    ),
    _build_glm_row("binomial", "lasso", "fifth", 20),
    _build_glm_row("poisson", "lasso", "fifth", 15),
    *(
        _build_glm_row("binomial", method, shape, target_ratio)
        for method, target_ratios in [("lasso", (10, 2)), ("enet", (10, 2)), ("ridge", (4, 10))]
        for shape, target_ratio in zip(("mid", "wide"), target_ratios)
    ),
    _build_logistic_row("ml", "ols", "narrow", "ols", {"LogisticRegression": "scikit.logistic"}, 2),
    _build_logistic_row(
        "shortlist-wide", "lasso", "wide", "shortlist", {"one cv.glmnet": "R.glmnet_families lasso binomial"}, 1 / 10
    ),
    Row("one-row", "predict", "diabetes", "ours.one_row", {"a scikit-learn pipeline": "scikit.one_row"}, 5),
    Row("threads", "study", "diabetes", "ours.study", {"ours, on one thread": "ours.study_one_thread"}, 1.6),
    _build_logistic_row(
        "threads",
        "lasso",
        "cancer",
        "logistic_study lasso",
        {"ours, on one thread": "ours.logistic_study lasso 1"},
        1.6,
    ),
]
