"""Pickled and saved results hold no row, no exact cell and no source path."""

import operator
import pickle
from functools import partial, reduce

import numpy as np
import polars as pl
import pytest
from row_search import find_cells, find_columns, pickle_with_arrays, read_with_arrays
from support import assert_close

import collinea as cl
from collinea.result import Result

SOURCE_DIRECTORY = "confidential"
STUDY_OPTIONS = {"remedies": ["ols", "ridge"], "resamples": 4, "repeats": 1, "cv": 3}
VERBS = {
    "analyze": partial(cl.analyze, goal="select", **STUDY_OPTIONS),
    "compare": partial(cl.compare, **STUDY_OPTIONS),
    "diagnose": cl.diagnose,
    "error_by_length": partial(cl.error_by_length, cv=3),
    "fit": cl.fit,
    "fit_pls": partial(cl.fit, remedy="pls", cv=3),
    "importance": partial(cl.importance, resamples=4),
    "learning_curve": partial(cl.learning_curve, remedies=["ridge"], repeats=2),
    "path": cl.path,
    "path_lasso": partial(cl.path, remedy="lasso"),
    "perturb": partial(cl.perturb, remedies=["ridge"]),
    "stability": partial(cl.stability, resamples=4),
    "stability_selection": partial(cl.stability_selection, pairs=2),
    "summarize": cl.summarize,
}
SCENARIO_OPTIONS = {
    "tall": {},
    "wide": {},
    "logistic": {},
    "wide logistic": {},
    "poisson": {"family": "poisson"},
    "weighted": {"weights": "w"},
    "grouped": {"groups": "g"},
    "timed": {"time": "t"},
    "absorbed": {"absorb": "g"},
    "imputed": {"missing": "impute"},
    "streamed": {},
    "streamed logistic": {},
}
UNSUPPORTED_VERBS = {
    "wide": {"importance"},
    "wide logistic": {"importance", "error_by_length", "fit_pls"},
    "timed": {"stability_selection"},
    "absorbed": {"summarize"},
    "streamed": {"perturb"},
    "streamed logistic": {"perturb"},
}


def create_table(scenario, row_count=97):
    """Return a table whose continuous cells use all 52 bits of the mantissa, so that no match is a coincidence."""
    rng = np.random.default_rng(0)
    row_count, column_count = (23, 40) if "wide" in scenario else (row_count, 4)
    x = rng.normal(5, 1, (row_count, column_count))
    x[:, 1] = x[:, 0] + 0.1 * x[:, 1]
    y = x[:, 0] + rng.standard_normal(row_count)
    if "logistic" in scenario:
        y = 1.0 * (y > 5)
    if scenario == "poisson":
        y = 1.0 * rng.poisson(np.exp(y - 4))
    if scenario == "imputed":
        x[::7, 2] = np.nan
    sides = {"w": rng.uniform(0.5, 2, row_count), "g": np.arange(row_count) % 8, "t": np.arange(row_count)}
    used_sides = {name: values for name, values in sides.items() if name in SCENARIO_OPTIONS[scenario].values()}
    return pl.DataFrame(x).with_columns(y=y, **used_sides)


def write_source(table, directory, is_streamed):
    directory.mkdir()
    if not is_streamed:
        table.write_csv(directory / "table.csv")
        return directory / "table.csv"
    # The ledger names the empty partition and the file that is not a table.
    for index, partition in enumerate([table[:40], table[40:], table[:0]]):
        partition.write_csv(directory / f"{index}.csv")
    (directory / "notes.md").touch()
    return directory


def assert_holds_no_rows(table, content, arrays):
    values = table.select(pl.col(pl.Float64)).to_numpy()
    assert find_cells(content, values[values != np.rint(values)]) == []
    assert find_columns(arrays, values) == []
    assert SOURCE_DIRECTORY.encode() not in content


def collect_results(result, table):
    """Return the result and the public results that are derived from it."""
    if isinstance(result, cl.Analysis):  # it is documented to keep its rows, but its parts must not
        parts = [result.diagnosis, result.comparison, result.advice, result.advice.shortlist]
    elif isinstance(result, cl.Model):
        parts = [result, result.tuning, result.components, result.check(table), cl.table([result])]
    else:
        parts = [result]
    return [part for part in parts if part is not None]


@pytest.mark.filterwarnings("ignore::collinea.UnpredictedRowsWarning")
@pytest.mark.parametrize(
    ("scenario", "verb"),
    [(name, verb) for name in SCENARIO_OPTIONS for verb in VERBS if verb not in UNSUPPORTED_VERBS.get(name, ())],
)
def test_serialize_any_result_holds_no_rows_or_source_path(tmp_path, scenario, verb):
    table = create_table(scenario)
    source = write_source(table, tmp_path / SOURCE_DIRECTORY, "streamed" in scenario)
    result = VERBS[verb](source, "y", **SCENARIO_OPTIONS[scenario])
    printed = str(result)  # fills the caches, which a pickle would otherwise not contain
    content = pickle.dumps(result)
    assert SOURCE_DIRECTORY.encode() not in content
    assert str(pickle.loads(content)) == printed
    for part in collect_results(result, table):
        assert_holds_no_rows(table, *pickle_with_arrays(part))
    if hasattr(result, "save"):
        result.save(tmp_path / "result.json")
        assert_holds_no_rows(table, *read_with_arrays(tmp_path / "result.json"))


def test_collect_results_all_verbs_cover_every_public_result_type():
    table = create_table("tall")
    results = [verb(table, "y") for verb in VERBS.values()]
    covered = {type(part) for result in results for part in [result, *collect_results(result, table)]}
    exported = [getattr(cl, name) for name in cl.__all__]
    result_types = {member for member in exported if isinstance(member, type) and issubclass(member, Result)}
    assert result_types - covered == {cl.Simulation}  # it takes no data


def test_row_search_planted_rows_are_found(tmp_path):
    values = create_table("tall").to_numpy()
    cell = values[3, 2]
    for planted in (pickle.dumps(float(cell)), pickle.dumps(values[3, 2:3]), f"[{cell}]".encode()):
        assert find_cells(planted, values.ravel()) == [cell]
    _, arrays = pickle_with_arrays({"standardized": (values.T[None] - 5) / 3})
    assert find_columns(arrays, values) == [(1, 5, 97)]


@pytest.mark.parametrize("remedy", ["ridge", "lasso", "pls"])
@pytest.mark.parametrize("scenario", ["tall", "wide", "logistic"])
def test_pickle_path_before_any_access_keeps_all_attributes(tmp_path, scenario, remedy):
    table = create_table(scenario)
    copy = pickle.loads(pickle.dumps(cl.path(table, "y", remedy)))
    assert pickle.loads(pickle.dumps(copy)).to_dict() == cl.path(table, "y", remedy).to_dict()
    copy.save_html(tmp_path / "path.html")


def test_pickle_diagnosis_wide_keeps_correlations():
    diagnosis = cl.diagnose(create_table("wide"), "y")
    assert_close(pickle.loads(pickle.dumps(diagnosis)).correlation_matrix(), diagnosis.correlation_matrix(), 1e-13)


def test_pickle_summary_weights_given_as_values_holds_no_rows():
    table = create_table("weighted")
    summary = cl.summarize(table.drop("y", "w").to_numpy(), table["y"].to_numpy(), weights=table["w"].to_numpy())
    assert_holds_no_rows(table, *pickle_with_arrays(summary))


@pytest.mark.parametrize("scenario", ["tall", "weighted", "grouped", "timed"])
def test_merge_pickled_partitions_of_any_size_fits_like_the_table(scenario):
    table, options = create_table(scenario), SCENARIO_OPTIONS[scenario]
    partitions = [table[:1], table[1:4], table[4:40], table[40:]]
    copies = [pickle.loads(pickle.dumps(cl.summarize(partition, "y", **options))) for partition in partitions]
    assert [copy.batch_summary.buckets.row_counts.min() >= 10 for copy in copies] == [False, False, True, True]
    assert_close(cl.fit(reduce(operator.add, copies)).coef, cl.fit(table, "y", **options).coef)


def test_merge_many_pickled_partitions_with_groups_keeps_ten_folds(rng):
    table = create_table("tall", 20_000).with_columns(g=rng.integers(5000, size=20_000))
    summaries = [cl.summarize(partition, "y", groups="g") for partition in table.iter_slices(1000)]
    merged = reduce(operator.add, pickle.loads(pickle.dumps(summaries)))
    assert len(merged.batch_summary.buckets.row_counts) >= 10


def test_merge_pickled_continuous_target_with_two_valued_partition_stays_gaussian():
    table = create_table("tall")
    two_valued = table.with_columns(y=(pl.col("y") > 5).cast(pl.Float64))
    merged = pickle.loads(pickle.dumps(cl.summarize(table, "y"))).merge(cl.summarize(two_valued, "y"))
    assert_close(cl.fit(merged).coef, cl.fit(pl.concat([table, two_valued]), "y").coef)


def test_fit_pickled_summary_with_binary_target_is_not_silently_gaussian():
    copy = pickle.loads(pickle.dumps(cl.summarize(create_table("logistic"), "y")))
    with pytest.raises(cl.InputError, match="family='gaussian'"):
        cl.fit(copy)
