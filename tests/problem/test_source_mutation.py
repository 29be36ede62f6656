"""Results stay consistent when the source data are modified or removed after the fit."""

import gc
import pickle
from functools import lru_cache

import numpy as np
import polars as pl
import pytest
from support import assert_close, make_correlated_data

import collinea as cl
from collinea.problem.dataset import Dataset


def write_linear_csv(path, slope, rng):
    x = rng.standard_normal(500)
    table = pl.DataFrame({"x": x, "y": slope * x + rng.standard_normal(500), "g": np.arange(500) // 10})
    table.write_csv(path)
    return table


def test_results_are_unaffected_by_overwritten_or_removed_file(tmp_path, rng):
    path, tables, summaries = tmp_path / "d.csv", [], []
    for slope in (1, 3):
        tables.append(write_linear_csv(path, slope, rng))
        summaries.append(cl.summarize(path, "y ~ x"))
    model = cl.fit(summaries[0].merge(summaries[1]))
    assert_close(model.coef, cl.fit(pl.concat(tables), "y ~ x").coef)
    assert "could not be read a second time" in str(model)
    assert not cl.fit(summaries[1]).notes
    path.unlink()
    assert_close(cl.fit(summaries[1]).coef, cl.fit(tables[1], "y ~ x").coef)
    assert "influential rows" in cl.analyze(summaries[1], resamples=20).diagnosis.not_computed


def test_fit_nondeterministic_source_uses_first_pass(rng):
    given = []

    def generate_batches():
        given.append(make_correlated_data(rng, 300, 3))
        yield given[-1]

    assert_close(cl.fit(generate_batches, "y").coef, cl.fit(*given[0]).coef)


@pytest.mark.parametrize("options", [{}, {"groups": "g"}, {"time": "g"}])
def test_streamed_model_works_after_file_removal(tmp_path, rng, options):
    table = write_linear_csv(path := tmp_path / "d.csv", 1, rng)
    model, reference = (cl.fit(path, "y ~ x", stream=True, **options) for _ in range(2))
    expected = str(reference)
    path.unlink()
    model.save(tmp_path / "model.json")
    for copy in (model, cl.load(tmp_path / "model.json"), pickle.loads(pickle.dumps(model))):
        assert str(copy) == expected
        assert np.array_equal(copy.predict(table), reference.predict(table))


def mutate_few_cells(x):
    x[5::100, 1] += 0.01


def mutate_one_cell(x):
    x[7, 1] += 0.1


def centre_columns(x):
    x -= x.mean(axis=0)


def swap_two_rows(x):
    x[[1, 2]] = x[[2, 1]]


@lru_cache(maxsize=1)
def fit_unmodified_data(shape, remedy):
    x, y = make_correlated_data(np.random.default_rng(0), *shape)
    x[:, 0] = x[:, 1] + 1e-7 * x[:, 0]  # ill-conditioned, so that the factor must be computed from the rows
    return x, y, cl.fit(x, y, remedy)


@pytest.mark.slow
@pytest.mark.parametrize("change", [mutate_few_cells, mutate_one_cell, centre_columns, swap_two_rows])
@pytest.mark.parametrize("shape", [(30_000, 80), (3_000, 700), (60, 40_000)], ids=str)
def test_model_after_large_array_mutation_is_unchanged_or_raises(tmp_path, rng, change, shape):
    remedy = "ols" if change is mutate_few_cells else cl.Ridge(0.1)
    untouched, y, reference = fit_unmodified_data(shape, remedy)
    model, original = cl.fit(x := untouched.copy(), y, remedy), untouched[:200]
    change(x)
    assert model.to_dict() == reference.to_dict()
    model.save(tmp_path / "model.json")
    loaded = cl.load(tmp_path / "model.json")
    assert np.array_equal(loaded.predict(original), reference.predict(original))
    assert_close(loaded.check(original).leverage, reference.check(original).leverage)
    assert loaded.check(original[:5] + 30 * rng.standard_normal(shape[1])).flagged.all()
    if remedy == "ols" and shape[0] > shape[1]:
        with pytest.raises(cl.InputError, match="changed"):
            model.estimate("x3", "hc3")


@pytest.mark.slow
def test_analysis_is_unaffected_by_array_mutation(rng):
    for shape in [(300_000, 8), (60, 40_000)]:
        x, y = make_correlated_data(rng, *shape)
        actual, reference = (
            cl.analyze(a, y, "predict", remedies=["ridge"], resamples=4, cv=2, repeats=1) for a in (x, x.copy())
        )
        x[::2] = 0
        assert str(actual) == str(reference)
        assert actual.lazy_studies.learning_curve.to_dict() == reference.lazy_studies.learning_curve.to_dict()


VERBS = {
    "analyze": lambda data: cl.analyze(data, "price", resamples=20, repeats=1),
    "select": lambda data: cl.analyze(data, "price", "select", resamples=20, repeats=1).advice,
    "diagnose": lambda data: cl.diagnose(data, "price"),
    "fit": lambda data: cl.fit(data, "price", "lasso"),
    "check": lambda data: cl.fit(data, "price").check(pl.concat(data) if isinstance(data, list) else data),
    "path": lambda data: cl.path(data, "price", cl.Drop("cars", then="lasso")),
    "stability": lambda data: cl.stability(data, "price", "lasso", 20),
    "compare": lambda data: cl.compare(data, "price", resamples=10, repeats=1),
    "learning_curve": lambda data: cl.learning_curve(data, "price", ["ridge"], repeats=3),
    "perturb": lambda data: cl.perturb(pl.concat(data) if isinstance(data, list) else data, "price", ["ridge"]),
    "error_by_length": lambda data: cl.error_by_length(data, "price"),
    "stability_selection": lambda data: cl.stability_selection(data, "price", pairs=5),
    "summarize": lambda data: cl.summarize(data, "price"),
    "simulate": lambda data: cl.simulate(draws=5),
}


@pytest.mark.parametrize("verb", VERBS)
@pytest.mark.parametrize("stream", [False, True])
def test_results_round_trip_through_pickle(houses, tmp_path, verb, stream):
    result = VERBS[verb]([houses[:100], houses[100:]] if stream else houses)
    copy = pickle.loads(pickle.dumps(result))
    assert str(copy) == str(result)
    assert copy.to_dict() == result.to_dict()
    copy.save_html(tmp_path / "page.html")
    if verb == "analyze":
        assert copy.advise("select").headline == result.advise("select").headline


@pytest.mark.parametrize("verb", ["analyze", "diagnose", "fit"])
def test_released_result_frees_dataset_without_gc(houses, verb):
    gc.collect()
    before = sum(isinstance(instance, Dataset) for instance in gc.get_objects())
    gc.disable()
    try:
        str(VERBS[verb](houses))
        assert sum(isinstance(instance, Dataset) for instance in gc.get_objects()) == before
    finally:
        gc.enable()
