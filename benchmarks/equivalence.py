"""Records what every verb returns, so that a refactoring can be shown to change no result.

    PYTHONPATH=old/src python -m benchmarks.equivalence record before.json
    python -m benchmarks.equivalence record after.json
    python -m benchmarks.equivalence compare before.json after.json

It uses only the public interface, so it runs against any commit.
"""

import argparse
import fnmatch
import itertools
import json
import math
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import polars as pl
from scipy.special import expit

import collinea as cl

RELATIVE_TOLERANCE = 1e-12
FAMILIES = ("gaussian", "binomial", "poisson")
STUDY_OPTIONS = {"resamples": 6, "cv": 3, "repeats": 1}


def generate_table(family, row_count, column_count):
    """Return correlated predictors `x1`, `x2`, ..., a target `y`, and columns for weights, groups and time."""
    rng = np.random.default_rng([row_count, column_count])
    shared = rng.standard_normal((row_count, math.ceil(column_count / 3))).repeat(3, axis=1)[:, :column_count]
    x = shared + 0.25 * rng.standard_normal((row_count, column_count))
    linear_predictor = 0.6 * x[:, 0] - 0.4 * x[:, 3]
    targets = {
        "gaussian": linear_predictor + rng.standard_normal(row_count),
        "binomial": 1.0 * (rng.random(row_count) < expit(linear_predictor)),
        "poisson": 1.0 * rng.poisson(np.exp(linear_predictor)),
    }
    unit, period = np.divmod(np.arange(row_count), row_count // 12)
    table = pl.DataFrame(x, [f"x{index + 1}" for index in range(column_count)])
    return table.with_columns(y=targets[family], w=rng.integers(1, 4, row_count), unit=unit, period=period)


def iter_datasets(family):
    """Yield the name, table and options of each kind of data."""
    table = generate_table(family, 240, 6)
    plain_table = table.drop("w", "unit", "period")
    yield "tall", generate_table(family, 3000, 6).drop("w", "unit", "period"), {}
    yield "wide", generate_table(family, 36, 60).drop("w", "unit", "period"), {}
    yield "streamed", list(plain_table.iter_slices(100)), {}
    yield "weighted", plain_table.with_columns(table["w"]), {"weights": "w"}
    yield "frequencies", plain_table.with_columns(table["w"]), {"freq_weights": "w"}
    yield "grouped", plain_table.with_columns(table["unit"]), {"groups": "unit"}
    yield "timed", plain_table.with_row_index("t"), {"time": "t"}
    yield "panel", table.drop("w"), {"groups": "unit", "time": "period"}
    yield "absorbed", table.drop("w", "period"), {"absorb": "unit"}
    incomplete_table = plain_table.with_columns(plain_table["x2"].clone().scatter(range(0, 240, 11), None))
    yield "imputed", incomplete_table.with_columns(kind=np.resize(list("abc"), 240)), {"missing": "impute"}


def describe_model(model, data):
    """Return the model's fields, its predictions and checks, and the JSON that it saves."""
    new_rows = data[0] if isinstance(data, list) else data.head(20)
    with tempfile.TemporaryDirectory() as directory:
        model.save(path := Path(directory, "model.json"))
        saved_file, loaded_model = json.loads(path.read_text()), cl.load(path)
    outputs = {"predictions": loaded_model.predict(new_rows).tolist(), "check": model.check(new_rows).to_dict()}
    return describe_result(model) | outputs | {"saved": saved_file}


def describe_result(result):
    return {"fields": result.to_dict(), "text": result.full()}


def iter_calls(data, options):
    """Yield a name for each call of a verb, and a function that makes it."""

    def bind(verb, *arguments, describe=describe_result, **keywords):
        return lambda: describe(verb(data, "y", *arguments, **options, **keywords))

    remedies = {name: name for name in ("ols", "ridge", "pcr", "pls", "lasso", "enet")} | {
        "select": cl.Select(),
        "drop": cl.Drop(),
        "combine": cl.Combine({"both": "x1 + x2"}),
        "prior": cl.Prior({"x2": (0, 0.5)}),
        "bounded": cl.Ridge(0.01, lower={"x2": 0}),
        "firth": cl.Firth(),
    }
    for name, remedy in remedies.items():
        yield f"fit {name}", bind(cl.fit, remedy, cv=3, describe=lambda model: describe_model(model, data))
    for goal in ("explain", "predict", "select"):
        yield f"analyze {goal}", bind(cl.analyze, goal=goal, remedies=["ols", "ridge", "lasso"], **STUDY_OPTIONS)
    for errors in ("robust", "classical", "hc1", "hc3", "cluster", "hac"):
        yield f"diagnose {errors}", bind(cl.diagnose, errors=errors)
    yield "path", bind(cl.path, "lasso")
    yield "stability", bind(cl.stability, "ridge", resamples=6, cv=3)
    yield "compare", bind(cl.compare, **STUDY_OPTIONS)
    yield "importance", bind(cl.importance, resamples=4, tolerance=0.05)
    yield "learning_curve", bind(cl.learning_curve, ["ridge"], repeats=2)
    yield "perturb", bind(cl.perturb, ["ols", "ridge"])
    yield "error_by_length", bind(cl.error_by_length, cv=3)
    yield "stability_selection", bind(cl.stability_selection, pairs=4)
    yield "summarize", bind(cl.summarize)


def record_results(pattern):
    """Return the outcome of each call whose name matches `pattern`. A refusal is an outcome too."""
    warnings.simplefilter("ignore", cl.UnpredictedRowsWarning)
    outcomes = {}
    for family in FAMILIES:
        calls = {f"{family} simulate": lambda family=family: describe_result(cl.simulate(draws=10, family=family))}
        for kind, data, options in iter_datasets(family):
            calls |= {f"{family} {kind} {name}": call for name, call in iter_calls(data, options | {"family": family})}
        for name in fnmatch.filter(calls, pattern):
            try:
                outcomes[name] = calls[name]()
            except cl.InputError as error:
                outcomes[name] = {"refusal": True, "text": str(error)}
    return outcomes


def iter_differences(before, after, path):
    """Yield the path of each value that differs, with both values."""
    if isinstance(before, dict) and isinstance(after, dict):
        for key in before | after:
            yield from iter_differences(before.get(key, "(absent)"), after.get(key, "(absent)"), (*path, key))
    elif isinstance(before, list) and isinstance(after, list) and len(before) == len(after):
        for index, pair in enumerate(zip(before, after)):
            yield from iter_differences(*pair, (*path, index))
    elif isinstance(before, float) and isinstance(after, float):
        are_equal = math.isclose(before, after, rel_tol=RELATIVE_TOLERANCE, abs_tol=RELATIVE_TOLERANCE)
        if not (are_equal or (math.isnan(before) and math.isnan(after))):
            yield path, before, after
    elif before != after:
        yield path, before, after


def compare_records(before, after, ignored_keys):
    """Print the first differences of each call, and return the number of calls that differ."""
    changed_count = 0
    for name in after:
        differences = iter_differences(before.get(name), after[name], ())
        relevant = (difference for difference in differences if ignored_keys.isdisjoint(difference[0]))
        if first_differences := list(itertools.islice(relevant, 3)):
            changed_count += 1
            for path, old, new in first_differences:
                print(f"{name}: {'.'.join(map(str, path))}: {old!r:.200} became {new!r:.200}")
    refusal_count = sum("refusal" in outcome for outcome in after.values())
    print(f"{changed_count} of {len(after)} calls differ; {refusal_count} calls are refusals")
    return changed_count


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    record = commands.add_parser("record")
    record.add_argument("output", type=Path)
    record.add_argument("--only", default="*", help="a pattern for the calls, such as 'poisson * fit *'")
    compare = commands.add_parser("compare")
    compare.add_argument("records", type=Path, nargs=2)
    compare.add_argument("--ignore", nargs="*", default=[], help="keys that may differ, such as text or saved")
    arguments = parser.parse_args()
    if arguments.command == "record":
        arguments.output.write_text(json.dumps(record_results(arguments.only)))
    else:
        before, after = (json.loads(path.read_text()) for path in arguments.records)
        sys.exit(compare_records(before, after, set(arguments.ignore)) > 0)


if __name__ == "__main__":
    main()
