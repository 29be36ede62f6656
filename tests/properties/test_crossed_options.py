"""Invariants that hold for every combination of verb, family, remedy, options and input route."""

import os
import pickle

import numpy as np
import pytest
from scenarios import choose_remedy, generate_scenario, run_fit_command, write_routes

import collinea as cl

pytestmark = [
    pytest.mark.filterwarnings("ignore::collinea.UnpredictedRowsWarning"),
    pytest.mark.parametrize("seed", range(*map(int, os.environ.get("COLLINEA_TEST_SEEDS", "0:27").split(":")))),
]


def assert_equal_numbers(actual, expected, route="", tolerance=1e-7):
    actual, expected = np.asarray(actual, dtype=float), np.asarray(expected, dtype=float)
    assert np.isfinite(expected).any()
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, err_msg=route)


def summarize_diagnosis(diagnosis):
    is_determined = [verdict == "determined" for verdict in diagnosis.verdicts.values()]
    return np.concatenate([list(diagnosis.vif.values()), diagnosis.coef, diagnosis.se, is_determined])


def run_compare(data, formula, remedy, options):
    comparison = cl.compare(data, formula, {"remedy": remedy}, resamples=4, cv=3, repeats=1, **options)
    return [comparison["remedy"].error, *comparison["remedy"].model.coef]


def run_analyze(data, formula, remedy, options):
    analysis = cl.analyze(data, formula, remedies=["ols", "ridge"], resamples=4, cv=3, repeats=1, **options)
    return [
        *summarize_diagnosis(analysis.diagnosis),
        analysis.comparison["ridge"].error,
        len(analysis.advice.may_quote),
    ]


VERBS = {
    "fit": lambda data, formula, remedy, options: cl.fit(data, formula, remedy, cv=4, **options).coef,
    "diagnose": lambda data, formula, _, options: summarize_diagnosis(cl.diagnose(data, formula, **options)),
    "path": lambda data, formula, _, options: cl.path(data, formula, "lasso", **options).coef,
    "stability": lambda data, formula, remedy, options: (
        cl.stability(data, formula, remedy, 4, cv=3, **options).coef_std
    ),
    "importance": lambda data, formula, _, options: list(
        cl.importance(data, formula, resamples=4, **options).share.values()
    ),
    "compare": run_compare,
    "analyze": run_analyze,
}


def test_verb_every_route_in_memory_gives_one_answer(tmp_path, seed):
    scenario, verb = generate_scenario(seed), VERBS[list(VERBS)[seed % len(VERBS)]]
    formula = scenario.absorbed_formula if seed % 2 else scenario.dummy_formula
    arguments = formula, choose_remedy(seed, is_tuned=True), scenario.options
    routes = write_routes(scenario, tmp_path)[0]
    expected = verb(routes.pop("pandas"), *arguments)
    for route, data in routes.items():
        assert_equal_numbers(np.sort(verb(data, *arguments), axis=None), np.sort(expected, axis=None), route)


def test_predict_every_route_and_saved_copy_gives_one_answer(tmp_path, seed):
    scenario, remedy = generate_scenario(seed), choose_remedy(seed, is_tuned=False)
    formula = scenario.dummy_formula if seed % 4 else scenario.absorbed_formula
    in_memory, streamed = write_routes(scenario, tmp_path)
    model = cl.fit(scenario.frame, formula, remedy, **scenario.options)
    expected = model.predict(scenario.frame)
    assert np.isfinite(expected).mean() > 0.6
    model.save(tmp_path / "model.json")
    for copy in (cl.load(tmp_path / "model.json"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(copy.predict(scenario.frame), expected)
    can_stream = seed % 4 and not scenario.has_lag
    for route, data in (in_memory | streamed).items():
        assert_equal_numbers(model.predict(data), expected, f"new rows by {route}")
        if can_stream or route in in_memory:
            cl.fit(data, formula, remedy, **scenario.options).save(tmp_path / "model.json")
            assert_equal_numbers(cl.load(tmp_path / "model.json").predict(scenario.frame), expected, f"fit by {route}")
    printed = run_fit_command(in_memory["csv"], formula, scenario.options)
    assert_equal_numbers(list(printed["coef"].values()), cl.fit(scenario.frame, formula, **scenario.options).coef)


def test_predict_one_row_equals_its_row_in_the_batch(tmp_path, seed):
    scenario = generate_scenario(seed)
    formula = scenario.absorbed_formula if seed % 2 else scenario.dummy_formula
    model = cl.fit(scenario.frame, formula, choose_remedy(seed, is_tuned=False), **scenario.options)
    expected, records = model.predict(scenario.frame), write_routes(scenario, tmp_path)[0]["records"]
    incomplete_rows = np.flatnonzero(scenario.frame.isna().any(axis=1) | (scenario.frame["b"] < -900))
    rows = [*incomplete_rows, *range(12)]
    if scenario.has_lag:  # a row needs the row before it, and the unrelated row changes nothing
        predictions = [model.predict([records[row - 1], records[row], records[row - 30]])[1] for row in rows]
    else:
        predictions = [model.predict(records[row])[0] for row in rows]
    assert_equal_numbers(predictions, expected[rows], tolerance=1e-10)


@pytest.mark.parametrize("is_separated", [False, True])
def test_fit_absorbing_equals_dummies(seed, is_separated):
    scenario = generate_scenario(seed)
    # Imputation draws on absorbed effects in another way than on dummies, which the documentation states.
    frame, options = scenario.frame, scenario.options | {"missing": "drop"}
    if is_separated:  # y is 0 wherever s is positive
        frame = frame.assign(s=np.where((frame["y"] == 0) & (frame.index % 3 == 0), 1 + frame.index % 5, 0))
        frame.loc[:2, ["y", "s"]] = 0, 1
    absorbed, dummies = (
        cl.fit(frame, formula.replace("~", "~ s +") if is_separated else formula, absorb=[], **options)
        for formula in (scenario.absorbed_formula, scenario.dummy_formula)
    )
    slope_count = len(absorbed.columns)
    assert (absorbed.separation is not None) == (is_separated and options["family"] != "gaussian")
    assert_equal_numbers(absorbed.coef, dummies.coef[:slope_count], tolerance=1e-6)
    if not {"groups", "time"} & options.keys():
        assert_equal_numbers(absorbed.interval, dummies.interval[:slope_count], tolerance=1e-6)
    assert_equal_numbers(absorbed.predict(frame), dummies.predict(frame), tolerance=1e-6)
