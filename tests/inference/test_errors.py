"""Standard errors, influential rows and dependence between rows."""

import numpy as np
import pytest
from support import assert_close, make_correlated_data, stack_columns

import collinea as cl


def test_diagnose_reports_influential_row_and_refit_coef(rng):
    x, y = make_correlated_data(rng, 50, 3, 0)
    x[9, 1], y[9] = 7, -25
    worst = cl.diagnose(x, y).influential_rows[0]
    assert (worst.row, worst.column) == (9, "x2")
    assert_close(worst.without, cl.fit(np.delete(x, 9, axis=0), np.delete(y, 9)).coef[1])


@pytest.mark.slow
def test_combination_intervals_have_nominal_coverage(rng):
    truth, covered = np.array([1.5, 0.5, -1.0, 2.0, 0.0, 0.3]), []
    for _ in range(500):
        x = make_correlated_data(rng, 40, 6, 0.98, size=3)[0] * [1, 220, 3, 1, 1, 0.1]
        groups = cl.diagnose(x, x @ truth + rng.standard_normal(40)).groups
        for combination in (combination for group in groups for combination in group.combinations):
            actual = sum(weight * truth[int(name[1:]) - 1] for name, weight in combination.weights.items())
            covered.append(combination.estimate.interval[0] <= actual <= combination.estimate.interval[1])
    assert len(covered) >= 950
    assert 0.93 < np.mean(covered) < 0.97


def test_robust_errors_match_sandwich_formula(rng):
    x, y = make_correlated_data(rng, 90, 3)
    y, groups = y + np.abs(x[:, 0]) * rng.standard_normal(90), np.arange(90) // 6
    design, c = stack_columns(np.ones(90), x), np.array([0, 1, 2, 0])
    bread, residuals = np.linalg.inv(design.T @ design), y - design @ np.linalg.lstsq(design, y)[0]
    influence = design @ bread @ c * residuals
    model = cl.fit(x, y, groups=groups)
    assert_close(
        model.estimate("x1 + 2*x2", "hc3").se, np.linalg.norm(influence / (1 - np.diag(design @ bread @ design.T)))
    )
    assert_close(
        model.estimate("x1 + 2*x2", "cluster").se,
        np.linalg.norm(np.bincount(groups, influence)) * np.sqrt(15 / 14 * 89 / 86),
    )
    assert_close(model.estimate("x1 + 2*x2", "classical").se, np.sqrt(c @ bread @ c * (residuals @ residuals) / 86))
    window = round(1.3 * np.sqrt(90))
    bartlett = np.maximum(0, 1 - np.abs(np.arange(90) - np.arange(90)[:, None]) / window)
    assert_close(
        cl.fit(x, y, time=np.arange(90)).estimate("x1 + 2*x2", "hac").se,
        np.sqrt(influence @ bartlett @ influence * 90 / 86),
    )


def test_fit_penalised_has_no_se_or_p_values(diabetes):
    for remedy in ("ridge", "lasso", "pcr"):
        model = cl.fit(diabetes, "target", remedy)
        assert model.se is None
        assert model.p_value is None
        assert np.isnan(model.estimate("s1 + s2").se)


def test_analyze_autocorrelated_residuals_starts_with_notice(rng):
    x, noise = np.cumsum(rng.standard_normal((200, 3)), axis=0), np.cumsum(rng.standard_normal(200))
    assert str(cl.analyze(x, x[:, 0] + noise, resamples=10, repeats=1)).startswith("Residuals are autocorrelated")
    assert not cl.diagnose(x, x[:, 0] + noise, time=np.arange(200)).has_unmodelled_autocorrelation
    assert not cl.diagnose(x, x[:, 0] + rng.standard_normal(200)).has_unmodelled_autocorrelation


def test_fit_fixed_effects_clustered_by_same_factor_matches_formula(rng):
    group, rejected = np.arange(300) % 10, []
    for _ in range(60):
        table = {"a": rng.standard_normal(300), "g": group, "y": rng.standard_normal(300)}
        model = cl.fit(table, "y ~ a + C(g)", groups="g", absorb=[])
        rejected.extend(model.p_value[1:] < 0.05)
    assert np.mean(rejected) < 0.07
    within, residuals = (
        v - (np.bincount(group, v) / 30)[group] for v in (table["a"], table["y"] - model.coef[0] * table["a"])
    )
    assert_close(
        model.estimate("a", "cluster").se,
        np.linalg.norm(np.bincount(group, within * residuals)) / (within @ within) * np.sqrt(10 / 9 * 299 / 289),
    )


def test_fit_few_groups_or_times_gives_nan_se_or_notice(rng):
    x, y = make_correlated_data(rng, 60, 3)
    assert np.isnan(cl.fit(x, y, time=np.zeros(60)).se).all()
    assert np.isnan(cl.fit(x, y, groups=np.zeros(60)).se).all()
    assert "few groups" in cl.fit(x, y, groups=np.arange(60) % 3, errors="cluster").notes[0]
    assert str(cl.diagnose(x, y, time=np.arange(60) % 3, errors="hac")).startswith("There are few times")
