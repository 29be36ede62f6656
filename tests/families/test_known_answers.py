"""Logistic and Poisson fits against R, and against small tables with known solutions."""

import json
import math
import tracemalloc

import numpy as np
import polars as pl
import pytest
from support import FIXTURES, assert_close, format_ledger

import collinea as cl

R = json.loads((FIXTURES / "r" / "families.json").read_text())
BLOCKS = pl.read_csv(FIXTURES / "r" / "blocks.csv").drop("y")
LABELS = {name: np.array(values) for name, values in R["labels"].items()}
FEW = BLOCKS[:, :4]


def format_case_id(answer):
    return "-".join(
        f"{key}={answer[key]}" for key in ("family", "weighted", "alpha", "offset", "absorb") if key in answer
    )


def build_options(answer):
    options = {"family": answer["family"]} | ({"offset": np.log(LABELS["exposure"])} if answer["offset"] else {})
    return options | ({"weights": LABELS["weight"]} if answer.get("weighted") else {})


@pytest.mark.parametrize("answer", R["plain"], ids=format_case_id)
def test_fit_matches_r_glm(answer):
    y, options = LABELS[answer["family"]], build_options(answer)
    assert_close(cl.fit(FEW, y, errors="hc1", **options).se, answer["hc1"], 1e-6)
    assert_close(cl.fit(FEW, y, errors="cluster", groups=LABELS["unit"], **options).se, answer["cluster"], 1e-6)
    if answer["weighted"]:  # R's weights count as trials
        options["freq_weights"] = options.pop("weights")
    model = cl.fit(FEW, y, errors="classical", **options)
    assert_close([model.intercept, *model.coef], answer["coef"], 1e-10)
    assert_close([model.deviance, model.null_deviance], [answer["deviance"], answer["null_deviance"]], 1e-10)
    assert_close(model.se, answer["classical"], 1e-7)
    if answer["family"] == "poisson" and not answer["weighted"]:
        assert_close(model.dispersion, answer["dispersion"], 1e-7)


@pytest.mark.parametrize("answer", R["penalised"], ids=format_case_id)
def test_fit_matches_r_glmnet(answer):
    alpha, lambdas = answer["alpha"], np.array(answer["lambda"])

    def build_remedy(lam):
        mixed = cl.ElasticNet(lam * (1 + alpha), mix=2 * alpha / (1 + alpha) if alpha else 1)
        return {0: cl.Ridge(lam), 1: cl.Lasso(2 * lam)}.get(alpha, mixed)

    y, options = LABELS[answer["family"]], build_options(answer)
    for lam, expected in zip(lambdas, answer["coef"]):
        model = cl.fit(BLOCKS, y, build_remedy(lam), **options)
        assert_close([model.intercept, *model.coef], expected, 1e-6)
    assert_close(cl.fit(BLOCKS, y, build_remedy(lambdas), cv=LABELS["fold"], **options).tuning.mse, answer["cv"], 1e-6)


def test_fit_firth_matches_r_logistf():
    model = cl.fit(BLOCKS, LABELS["binomial"], "firth")
    assert_close([model.intercept, *model.coef], R["firth"], 1e-8)


@pytest.mark.parametrize("answer", R["absorbed"], ids=format_case_id)
def test_fit_poisson_fixed_effects_matches_r_fixest(answer):
    table = FEW.with_columns(**{name: LABELS[name] for name in ("poisson", "exposure", *answer["absorb"])})
    model = cl.fit(
        table, "poisson", family="poisson", offset="log(exposure)", absorb=answer["absorb"], errors="cluster"
    )
    assert_close(model.coef, answer["coef"], 1e-8)
    assert_close(model.se, answer["cluster"], 1e-6)
    assert_close(model.predict(table), answer["predictions"], 1e-7)


def test_fit_quasi_separation_gives_nan_slope():
    table = {"x": [1, 2, 3, 3, 4, 5], "y": [0, 0, 0, 1, 1, 1]}
    model = cl.fit(table, "y")
    assert np.isnan(model.coef[0]) and cl.diagnose(table, "y").verdicts["x"] == "separated"
    assert_close(model.predict({"x": [0, 2.9, 3, 3.1]}), [0, 0, 0.5, 1])
    assert "separated" in str(model)
    assert cl.fit(table, "y", "firth").coef[0] == pytest.approx(1.15249, abs=1e-5)


def test_cv_two_events_skips_no_fold():
    table = {"x": range(1, 11), "y": [0, 0, 0, 1, 0, 0, 0, 0, 1, 0]}
    model = cl.fit(table, "y")
    assert [model.intercept, *model.coef] == pytest.approx([-2.30748, 0.156597], abs=5e-6)
    for seed in range(10):
        tuning = cl.fit(table, "y", "ridge", cv=2, seed=seed).tuning
        assert not tuning.skipped and np.isfinite(tuning.mse).all()


def test_cv_single_event_raises():
    with pytest.raises(cl.InputError, match=r"event|outcome"):
        cl.fit({"x": range(10), "y": [0, 0, 0, 1, 0, 0, 0, 0, 0, 0]}, "y", "ridge")


def test_diagnose_logistic_vif_uses_information_matrix():
    table = {"a": range(1, 11), "b": [2, 1, 4, 3, 7, 5, 6, 10, 8, 9], "y": [0, 0, 1, 0, 0, 1, 0, 1, 1, 1]}
    assert cl.fit(table, "y").coef == pytest.approx([0.290858, 0.283737], abs=1e-6)
    assert cl.diagnose(table, "y").vif["a"] == pytest.approx(3.63048, abs=1e-5)


def test_offset_applies_to_null_model_and_predictions():
    table = {"y": [2, 3, 10, 20], "x": [0, 0, 1, 1], "exposure": [1, 4, 2, 8]}
    for target, options in [("y", {"offset": "log(exposure)"}), ("y ~ x + offset(log(exposure))", {})]:
        model = cl.fit(table, target, family="poisson", **options)
        assert_close(model.coef, [math.log(3)])
        assert model.null_deviance == pytest.approx(10.576, abs=1e-3)
        assert_close(model.predict({"x": [1], "exposure": [5]}), [15])


def test_fit_overdispersion_inflates_se_and_is_reported():
    model = cl.fit({"y": [0, 1, 2, 13, 1, 3, 6, 30], "x": [0] * 4 + [1] * 4}, "y", family="poisson")
    assert [model.coef[0], model.dispersion] == pytest.approx([0.916291, 13.683], rel=1e-4)
    assert 0.85 < model.se[0] < 1.2 and "overdispersed" in str(model)


def test_fit_poisson_separation_preserves_other_slope():
    table = {"y": [0, 0, 1, 2, 2, 5], "z": [1, 1, 0, 0, 0, 0], "x": [1, 2, 1, 2, 3, 4]}
    model = cl.fit(table, "y", family="poisson")
    assert np.isnan(model.coef[0]) and model.coef[1] == pytest.approx(0.515189, abs=1e-6)
    assert cl.diagnose(table, "y", family="poisson").verdicts["z"] == "separated"


def test_fit_event_option_selects_positive_class():
    table = {"x": range(8), "y": ["ill", "well", "ill", "ill", "well", "ill", "well", "well"]}
    model, other = cl.fit(table, "y"), cl.fit(table, "y", event="ill")
    assert (
        (model.event, other.event) == ("well", "ill") and "y = ill" in str(other) and "y = ill" in format_ledger(other)
    )
    assert_close(other.coef, -model.coef)
    assert_close(cl.fit({"x": range(8), "y": [2, 1, 2, 2, 1, 2, 1, 1]}, "y", event=1).coef, model.coef)


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (list("abcabcab"), {}, "two labels"),
        ([0, 1, 2, 0, 1, 2, 0, 1], {"family": "binomial"}, "two values"),
        ([0, 1, -2, 0, 1, 2, 0, 1], {"family": "poisson"}, "never negative"),
        ([0] * 8, {"family": "poisson"}, "constant"),
        ([0, 1] * 4, {"event": "yes"}, "event must be"),
        ([0, 1] * 4, {"family": "logit"}, "binomial"),
        ([0, 1] * 4, {"remedy": cl.TotalLeastSquares({"x": 1, "y": 1})}, "Gaussian"),
        (range(8), {"remedy": "firth"}, "two values"),
    ],
)
def test_fit_invalid_target_or_family_options_raises(y, options, message):
    with pytest.raises(cl.InputError, match=message):
        cl.fit({"x": range(8), "y": y}, "y", **options)


def test_fit_pls_separated_wide_data_has_bounded_memory(rng):
    x = rng.standard_normal((30, 6000))
    tracemalloc.start()
    model = cl.fit(x, np.arange(30) % 2, cl.PLS(2))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert model.separation.separated_row_count == 30 and peak < 2e8


@pytest.mark.parametrize("level", [7, 15, 25])
def test_compare_huge_counts_cv_deviance_matches_reference(rng, level):
    x, folds = rng.standard_normal((300, 8)), np.arange(300) % 10
    y = rng.poisson(np.exp(level + x[:, :5] @ [0.5, 0.3, 0.2, 0.1, 0.1])).astype(float)
    means = np.empty(len(y))
    for fold in range(10):
        means[folds == fold] = cl.fit(x[folds != fold], y[folds != fold], family="poisson").predict(x[folds == fold])
    expected = 2 * np.mean(y * np.log1p((y - means) / means) - (y - means))
    assert_close(cl.compare(x, y, ["ols"], family="poisson", cv=folds, resamples=2)["ols"].deviance, expected, 1e-4)


def test_analyze_huge_counts_advises_least_squares(rng):
    x = rng.standard_normal((60, 8))
    y = rng.poisson(np.exp(25 + x[:, :5] @ [0.5, 0.3, 0.2, 0.1, 0.1]))
    analysis = cl.analyze(x, y, "predict", family="poisson", remedies=["ols", cl.Ridge(3e5)], resamples=5, repeats=1)
    assert analysis.advice.remedy == cl.LeastSquares()
