"""Joint tests, combinations with a constant or the intercept, and posterior intervals."""

import numpy as np
import pytest
from scipy import stats
from support import assert_close, make_correlated_data

import collinea as cl
from benchmarks import calibration


def test_joint_test_classical_errors_matches_f_test(houses):
    whole = cl.fit(houses, "price", errors="classical")
    for terms, dropped in [(["cars", "garage"],) * 2, (["kind"],) * 2, (["ground", "upper", "area"],) * 2]:
        test, smaller = whole.joint_test(*terms), cl.fit(houses.drop(dropped), "price")
        f = (smaller.deviance - whole.deviance) / 2 / (whole.deviance / 232)
        assert test.freedom == (2, 232)
        assert_close(test.statistic, f, 1e-8)
        assert_close(np.log(test.p_value), stats.f.logsf(f, 2, 232), 1e-8)
    with pytest.raises(cl.InputError, match="nothing to test"):
        whole.joint_test("area")
    with pytest.raises(cl.InputError, match="cannot all be zero"):
        whole.joint_test("cars", "cars - 1")


def test_joint_test_constants_and_repeats_matches_wald_statistic(rng):
    x, y = make_correlated_data(rng, 80, 4)
    design = np.column_stack([x, np.ones(80)])
    bread, b = np.linalg.inv(design.T @ design), np.linalg.lstsq(design, y)[0]
    covariance = bread @ (design.T * (y - design @ b) ** 2 @ design) @ bread * 80 / 75
    rows, constants = np.array([[1, 0, 0, 0, 0], [0, 1, -2, 0, 0], [0, 0, 0, 3, 1]]), [-1, 0, 0.5]
    values, spread = rows @ b + constants, rows @ covariance @ rows.T
    model = cl.fit(x, y, errors="hc1")
    terms = ["x1 - 1", "x2 - 2*x3", "intercept + 3*x4 + 0.5"]
    for given in (terms, [*terms, "2*x1 - 2"]):
        assert_close(model.joint_test(*given).statistic, values @ np.linalg.solve(spread, values) / 3)
    assert_close([model.estimate(term).value for term in terms], values)
    assert_close([model.estimate(term).se for term in terms], np.sqrt(spread.diagonal()))


def test_joint_test_single_term_matches_p_value_after_loading(diabetes, tmp_path):
    model = cl.fit(diabetes, "target")
    model.save(tmp_path / "model.json")
    loaded = cl.load(tmp_path / "model.json")
    assert_close(model.joint_test("s1").p_value, model.p_value[4])
    assert_close(loaded.joint_test("s1", "s2").p_value, model.joint_test("s1", "s2").p_value)
    assert_close(loaded.estimate("intercept + 1e9").interval, np.add(model.estimate("intercept").interval, 1e9), 1e-14)


def test_estimate_intercept_with_full_dummy_set_raises(rng):
    d = 1.0 * (np.arange(40) % 2)
    model = cl.fit({"a": d, "b": 1 - d, "y": (y := rng.standard_normal(40))}, "y")
    assert_close(model.estimate("intercept + a").value, y[1::2].mean())
    with pytest.raises(cl.InputError, match="not estimable"):
        model.estimate("intercept")
    with pytest.raises(cl.InputError, match="unpenalised"):
        cl.fit({"a": d, "y": y}, "y", cl.Ridge(1)).joint_test("a")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["Gaussian noise, 30 rows", "Noise with sd \\|x₁\\|", "50 equal groups", "Time, autoregressive at 0.5", "Logistic"],
)
def test_joint_test_true_null_has_bounded_rejection_rate(name):
    p_values = calibration.compute_joint_p_values(calibration.ORDINARY[name], 300)
    assert np.isfinite(p_values).mean() >= calibration.MIN_OFFERED_FRACTION
    assert 0 < np.mean(p_values < 0.05) <= calibration.MAX_MISS_RATE


@pytest.mark.slow
def test_joint_test_small_levels_has_bounded_rejection_rate(rng):
    levels = np.repeat(list("abcdefghij"), [2, 2, 3, 3, 5, 8, 10, 20, 30, 40]).tolist()
    p = [cl.fit({"f": levels, "y": rng.standard_normal(123)}, "y").joint_test("f").p_value for _ in range(300)]
    assert np.mean(np.less(p, 0.05)) <= 0.08


def test_diagnose_runs_joint_tests_for_groups_and_factors(diabetes, houses):
    diagnosis = cl.diagnose(diabetes, "target")
    assert_close(
        diagnosis.joint_tests["s1", "s2", "s3", "s4"].p_value,
        cl.fit(diabetes, "target").joint_test("s1", "s2", "s3", "s4").p_value,
    )
    assert "s1, s2, s3 and s4 matter together (p < 0.001), although none can be singled out" in str(diagnosis)
    assert "Taking all levels together, kind (p < 0.001) matters" in str(cl.diagnose(houses, "price"))


def test_joint_test_low_power_is_reported(rng):
    x = rng.standard_normal((24, 1)) + 0.1 * rng.standard_normal((24, 16))
    diagnosis = cl.diagnose(x, x[:, 0] + 0.7 * rng.standard_normal(24))
    (test,) = diagnosis.joint_tests.values()
    assert test.p_value > 0.05
    assert "tells little" in repr(test)
    assert "(weak)" in diagnosis.full()
    ample = cl.fit(rng.standard_normal((500, 2)), rng.standard_normal(500)).joint_test("x1", "x2")
    assert (ample.p_value > 0.05, ample.tells_little) == (True, False)


def test_posterior_intervals_match_closed_form(rng):
    x, y = make_correlated_data(rng, 60, 3, 0.99)
    design = np.column_stack([x, np.ones(60)])
    noise = np.linalg.lstsq(design, y)[1][0] / 56
    prior = np.array([[1, 0, 0, 0], [0, 1, -1, 0]]) / [[0.2], [0.5]]
    covariance = np.linalg.inv(design.T @ design / noise + prior.T @ prior)
    model = cl.fit(x, y, cl.Prior({"x1": (1, 0.2), "x2 - x3": (0, 0.5)}))
    assert_close([*model.se, model.estimate("intercept").se], np.sqrt(covariance.diagonal()))
    assert_close(model.interval[:, 1] - model.coef, stats.t.ppf(0.975, 56) * model.se)
    assert model.p_value is None


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_posterior_intervals_have_nominal_coverage(rng, family):
    covered, group = [], np.arange(240) // 6
    for _ in range(200):
        x = make_correlated_data(rng, 240, 2, 0.9)[0] + rng.standard_normal(40)[group, None]
        link = x @ (truth := rng.normal(0.2, 0.3, 2))
        y = (
            link + rng.standard_normal(40)[group] + rng.standard_normal(240)
            if family == "gaussian"
            else 1.0 * (rng.logistic(size=240) < link)
        )
        model = cl.fit(
            x, y, cl.Prior({"x1": (0.2, 0.3), "x2": (0.2, 0.3)}), groups=group if family == "gaussian" else None
        )
        low, high = np.array([*model.interval, model.estimate("x1 + x2").interval]).T
        covered.append((low < [*truth, truth.sum()]) & (high > [*truth, truth.sum()]))
    assert 0.91 < np.mean(covered, axis=0).min() <= np.mean(covered) < 0.985
