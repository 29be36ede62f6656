"""A sparse matrix gives the same results as its dense equivalent."""

import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from support import assert_close, format_ledger

import collinea as cl
from collinea.core.rows import Rows
from collinea.core.sparse_rows import SparseRows
from collinea.core.training_sets import TrainingSets
from collinea.design import sparse as sparse_input
from collinea.problem import dataset

X = np.array([[0, 0, 3, 0, 1, 0], [2, 0, 0, 0, 4, 1]], dtype=float).T
Y = np.array([11, 10, 15, 9, 16, 12.0])


@pytest.fixture
def never_dense(monkeypatch):
    monkeypatch.setattr(sparse_input, "_MAX_DENSE_CELLS", 0)
    monkeypatch.setattr(sparse_input, "_MAX_DENSITY", 1.1)
    monkeypatch.setattr(dataset, "_MAX_LOADED_STREAM_ELEMENTS", 0)


@pytest.mark.parametrize("stays", [False, True])
@pytest.mark.parametrize("kind", [sparse.csr_matrix, sparse.csc_array, sparse.coo_array, sparse.lil_matrix])
def test_fit_sparse_with_weights_and_offset_column_matches_reference(request, kind, stays):
    if stays:
        request.getfixturevalue("never_dense")
    model = cl.fit(kind(X), Y, cl.Ridge(0.5), weights=np.array([1, 2, 1, 3, 1, 2]))
    assert_close([model.intercept, *model.coef], [10.181468, 1.203399, 0.796465], 1e-7)
    far = kind(np.column_stack([X, 1e9 + np.arange(1, 7)]))
    assert cl.fit(far, Y).coef[2] == pytest.approx(0.282702, abs=1e-6)
    assert_close(cl.path(far, Y, cl.Ridge([0.1])).coef, cl.path(far.toarray(), Y, cl.Ridge([0.1])).coef)


@given(st.integers(0, 2**32 - 1))
def test_summaries_are_those_of_the_dense_rows(seed):
    rng = np.random.default_rng(seed)
    x = (rng.standard_normal((30, 6)) + rng.choice([0, 1e9], 6)) * (
        rng.random((30, 6)) < rng.choice([0, 0.1, 0.4, 1], 6)
    )
    sides, members = (
        (1e6 + rng.standard_normal(30), rng.random(30), False),
        TrainingSets.from_counts(rng.poisson([[0], [0.1], [2]], (3, 30))),
    )
    ours, theirs = (
        SparseRows(sparse.csr_array(x), *sides).summarize_sets(members),
        Rows(x, *sides).summarize_sets(members),
    )
    scale = np.sqrt(theirs.sum_of_squares) + 1e-5
    assert np.allclose(ours.mean, theirs.mean, 1e-13, 1e-13)
    for cross in (ours.gram, ours.factor.mT @ ours.factor):
        assert np.abs((cross - theirs.gram) / scale[:, None] / scale[:, :, None]).max() < 1e-10


GROUPS = np.arange(400) // 8
CALLS = {
    "robust": lambda x, y: cl.fit(x, y, groups=GROUPS).se,
    "cluster": lambda x, y: cl.fit(x, y, groups=GROUPS, errors="cluster").se,
    "time": lambda x, y: cl.diagnose(x, y, time=np.arange(400)).se,
    "absorb": lambda x, y: cl.fit(x, y, absorb=GROUPS).coef,
    "loo": lambda x, y: cl.fit(x, y, "ridge", cv="loo").tuning.mse,
    "labels": lambda x, y: cl.fit(x, y, "lasso", cv=GROUPS % 3, test=0.2).test_rmse,
    "test": lambda x, y: cl.fit(x, y, test=(x[:50], y[:50])).test_rmse,
    "counted": lambda x, y: cl.fit(x, y, cl.Ridge(1), freq_weights=GROUPS % 3, offset=GROUPS / 9).coef,
    "logistic": lambda x, y: cl.fit(x, np.where(y > 1, "high", "low")).coef,
    "logistic ridge": lambda x, y: cl.fit(x, y > 1, cl.Ridge([0.1, 0.01])).coef,
    "analyze": lambda x, y: cl.analyze(x, y, resamples=5, repeats=1).comparison["pls"].predictions,
    "stability": lambda x, y: cl.stability(x, y, "enet", 5).coef_std,
    "importance": lambda x, y: list(cl.importance(x, y, resamples=5).share.values()),
    "learning_curve": lambda x, y: cl.learning_curve(x, y, "ridge", [100], repeats=2).rmse["ridge"],
    "selection": lambda x, y: cl.stability_selection(x, y, pairs=3).selection_frequency,
    "lengths": lambda x, y: cl.error_by_length(x, y).rmse,
    "perturb": lambda x, y: cl.perturb(x, y, "ols", errors={"x1": 0.1}, draws=2).change["ols"],
    "summarize": lambda x, y: cl.fit(cl.summarize(x, y, groups=GROUPS), remedy="ridge").coef,
    "predict": lambda x, y: pickle.loads(pickle.dumps(cl.fit(x, y, "select"))).predict_interval(x),
    "interval": lambda x, y: cl.fit(x, y).predict_interval(x),
    "check": lambda x, y: cl.fit(x, y, cl.Drop("x1")).check(x).leverage,
    "scores": lambda x, y: cl.fit(x, y, cl.PLS(2)).components.scores(x),
}


@pytest.mark.parametrize("name", CALLS)
def test_verbs_sparse_input_matches_dense(rng, never_dense, name):
    x = sparse.random_array((400, 8), density=0.2, rng=rng, format="csr")
    y = x @ np.arange(8.0) / 4 + rng.standard_normal(400)
    assert_close(CALLS[name](x, y), CALLS[name](x.toarray(), y), 1e-8)


def test_fit_sparse_drops_nan_and_rejects_invalid_values(rng, never_dense):
    x, y = sparse.random_array((200, 4), density=0.3, rng=rng, format="lil"), rng.standard_normal(200)
    x[3, 1], y[9] = np.nan, np.nan
    model = cl.fit(x, y)
    assert "Dropped 2 of 200 rows" in format_ledger(model)
    assert_close(model.coef, cl.fit(x.toarray(), y).coef)
    assert_close(cl.fit(x, y, missing="impute").coef, cl.fit(x.toarray(), y, missing="impute").coef)
    with pytest.warns(cl.UnpredictedRowsWarning, match="x2 is missing in 1 row: row 3"):
        model.predict(x)
    for value, message in [(np.inf, "'x3' has an infinite value in row 5"), (-999, "na_values")]:
        x[[5, 6], 2] = value
        with pytest.raises(cl.InputError, match=message):
            cl.fit(x, y)


def test_fit_tall_sparse_matrix_has_bounded_memory(rng):
    x = sparse.random_array((400_000, 250), density=0.01, rng=rng, format="csr")
    y = x[:, :5].sum(axis=1) + 0.1 * rng.standard_normal(400_000)
    tracemalloc.start()
    model = cl.fit(x, y, "lasso", threads=2)
    assert np.std(model.predict(x) - y) < 0.101
    assert "x1" in str(model)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 400_000 * 250 / 4


@pytest.mark.parametrize(("shape", "cause"), [((50_000, 900_000), "the limit is 10,000"), ((9000, 1_000_000), "GB")])
def test_fit_oversized_sparse_matrix_raises(shape, cause):
    with pytest.raises(cl.InputError, match=cause):
        cl.fit(sparse.eye_array(*shape), np.arange(shape[0]))
