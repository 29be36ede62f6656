"""Numerical accuracy of sufficient statistics and decompositions."""

import numpy as np
import pytest
from support import (
    assert_close,
    compute_kkt_violation,
    compute_reference_cv_mse,
    make_correlated_data,
    standardise_data,
)

import collinea as cl
from collinea.core.arrays import compute_thin_svd
from collinea.solvers import in_cache_path


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("dependent", [False, True])
def test_fit_many_rows_in_chunks_matches_reference_cv(rng, order, dependent):
    x, y = make_correlated_data(rng, 250_000, 20)
    x[:, 5] = x[:, 3] - x[:, 4] if dependent else x[:, 5]
    x, fold = np.asarray(x + 1e4, order=order), np.arange(len(y)) % 3
    assert_close(
        cl.fit(x, y, cl.Ridge([0.01]), cv=fold).tuning.mse, compute_reference_cv_mse(x, y, fold, "ridge", [0.01])
    )
    assert cl.diagnose(x, y).rank == 20 - dependent


def test_fit_large_column_offset_preserves_accuracy(rng):
    x, y = make_correlated_data(rng, 200, 4)
    x, fold = np.round(x * 1024) / 1024, np.arange(200) % 5
    near, far = (cl.fit(data, y, cl.Ridge([1e-3, 1]), cv=fold) for data in (x, x + 2.0**30))
    assert_close(far.coef, near.coef, 1e-12)
    assert_close(far.tuning.mse, near.tuning.mse, 1e-12)


@pytest.mark.parametrize("shape", [(300, 8), (30, 2000), (30_000, 40)])
def test_compare_is_independent_of_thread_count(rng, shape):
    x, y = make_correlated_data(rng, *shape)
    resamples = 120 if shape[1] < 10 else 4
    one, many = (cl.compare(x, y, resamples=resamples, cv=3, repeats=2, threads=threads) for threads in (1, 3))
    assert one.to_dict() == many.to_dict()
    assert one["ridge"].rmse != cl.compare(x, y, ["ridge"], resamples=2, cv=3, repeats=2, seed=1)["ridge"].rmse


def test_fit_ill_conditioned_wide_data_matches_svd(rng):
    x = np.exp(-((np.linspace(0, 1, 200) - rng.uniform(size=(40, 1))) ** 2) / 0.05) * rng.uniform(1, 2, (40, 1))
    y = x[:, 50] + 0.1 * rng.standard_normal(40)
    z, centred = (x - x.mean(axis=0)) / x.std(axis=0), y - y.mean()
    u = np.linalg.svd(z, full_matrices=False)[0][:, :20]
    assert_close(cl.fit(x, y, cl.PCR(20)).train_rmse, (centred - u @ (u.T @ centred)).std(), 1e-4)
    assert cl.fit(x, y).train_rmse < cl.fit(x, y, cl.PLS(20)).train_rmse < y.std()


@pytest.mark.parametrize("seed", range(10))
def test_compare_near_duplicate_columns_with_missing_values_is_finite(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(8, 1)) + 1e-7 * rng.normal(size=(8, 7))
    y = x[:, 0] + x[:, 1]
    x[rng.random((8, 7)) < 0.1] = np.nan
    assert np.isfinite(cl.compare(x, y, ["lasso", "enet"], missing="impute", resamples=20, repeats=1)["lasso"].rmse)


def test_compute_thin_svd_linalg_error_uses_fallback(rng, monkeypatch):
    def raise_linalg_error(*_, **__):
        raise np.linalg.LinAlgError

    monkeypatch.setattr(np.linalg, "svd", raise_linalg_error)
    left, singular, right = compute_thin_svd(matrices := rng.standard_normal((2, 5, 3)))
    np.testing.assert_allclose(left * singular[:, None] @ right, matrices)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("room", [600, 12])
def test_fit_wide_lasso_and_elastic_net_satisfy_kkt(seed, room, monkeypatch):
    """Includes a working set that exceeds its capacity, duplicate columns and a constant column."""
    monkeypatch.setattr(in_cache_path, "_MAX_WORKING_SET_SIZE", room)
    rng = np.random.default_rng(seed)
    x, y = make_correlated_data(rng, int(rng.integers(8, 60)), 800)
    x[:, 7], x[:, 9] = x[:, 0], 3.0
    for share in (0.5, 0.02, 1e-4):
        lam = share * 2 * np.abs(standardise_data(x, y)[0].T @ y).max() / len(y)
        assert compute_kkt_violation(x, y, cl.fit(x, y, cl.Lasso(lam)).coef_std, lam / 2) < 1e-9
        assert compute_kkt_violation(x, y, cl.fit(x, y, cl.ElasticNet(lam, unit=1)).coef_std, lam / 4, lam / 2) < 1e-9


def test_cv_batched_wide_folds_match_reference(rng):
    x, y = make_correlated_data(rng, 23, 600)
    fold, penalties = np.arange(23) % 4, [1.0, 0.3, 0.05]
    for method, remedy in (("lasso", cl.Lasso(penalties)), ("ridge", cl.Ridge(penalties)), ("pls", cl.PLS([1, 3]))):
        tuning = cl.fit(x, y, remedy, cv=fold).tuning
        assert_close(tuning.mse, compute_reference_cv_mse(x, y, fold, method, tuning.values), 1e-8)


@pytest.mark.parametrize("blur", [0, 1e-9, 1e-4])
def test_diagnose_many_columns_distinguishes_exact_from_near_dependencies(rng, blur):
    x, y = make_correlated_data(rng, 400, 120)
    x[:, 5], x[:, 50] = x[:, 3] - x[:, 40], x[:, 60] + x[:, 70] + blur * rng.standard_normal(400)
    diagnosis = cl.diagnose(x, y)
    assert diagnosis.rank == 118 + (blur > 0)
    assert set(diagnosis.get_columns_with_verdict("not estimable")) == {
        "x4",
        "x6",
        "x41",
        *["x51", "x61", "x71"] * (blur == 0),
    }
    if not blur:
        z, centred = standardise_data(x, y)
        assert_close(
            cl.fit(x, y).predict(x + 1), (x + 1 - x.mean(0)) / x.std(0) @ np.linalg.pinv(z, 1e-10) @ centred + y.mean()
        )


def test_stability_sparse_columns_match_shifted_dense_columns(rng):
    x = np.column_stack([np.eye(120)[rng.integers(0, 120, 1500)][:, 1:], rng.standard_normal((1500, 2)) + 1e5])
    y = x[:, :9].sum(axis=1) + x[:, -1] + rng.standard_normal(1500)
    sparse, dense = (cl.stability(data, y, cl.Ridge(0.1), 6, categorical=[]) for data in (x, x + 0.5))
    assert_close(sparse.mean, dense.mean, 1e-9)


@pytest.mark.parametrize("shape", [(600, 300), (150, 3000)])
def test_path_elastic_net_large_active_set_satisfies_kkt(shape, rng):
    x = make_correlated_data(rng, *shape, 0.9, 5)[0]
    y = x @ rng.standard_normal(shape[1]) + rng.standard_normal(shape[0])
    path = cl.path(x, y, cl.ElasticNet(mix=0.5, unit=1))
    assert path.terms.max() > 200
    assert max(compute_kkt_violation(x, y, b, lam / 4, lam / 2) for lam, b in zip(path.values, path.coef_std)) < 1e-9


@pytest.mark.parametrize("method", ["ridge", "pcr", "pls", "lasso"])
def test_cv_wide_folds_of_tall_table_match_reference(method, rng):
    x, y = make_correlated_data(rng, 130, 120)
    values, fold = [1, 5, 20] if method[0] == "p" else [3.0, 0.3, 0.03], np.arange(130) % 4
    remedy = {"ridge": cl.Ridge, "pcr": cl.PCR, "pls": cl.PLS, "lasso": cl.Lasso}[method](values)
    assert_close(cl.fit(x, y, remedy, cv=fold).tuning.mse, compute_reference_cv_mse(x, y, fold, method, values), 1e-7)


def test_stability_drop_with_rank_deficient_resamples_matches_refits(rng):
    x, y = make_correlated_data(rng, 130, 120)
    rows, remedy = rng.integers(0, 130, (2, 130)), cl.Drop(then=cl.Ridge(0.1))
    expected = [cl.fit(x[row_indices], y[row_indices], remedy).coef * x.std(axis=0) for row_indices in rows]
    assert_close(cl.stability(x, y, remedy, rows).coef_std, np.array(expected), 1e-6)


def test_lazy_studies_respect_thread_limit(monkeypatch, diabetes):
    analysis = cl.analyze(diabetes, "target", resamples=20, repeats=1, threads=1)
    monkeypatch.setattr("collinea.parallel.count_available_cores", lambda: 4)
    monkeypatch.setattr("collinea.parallel.ThreadPoolExecutor", None)
    assert analysis.to_dict()["comparison"]["figures"] and analysis.advise("select").shortlist
