"""Every streaming source gives the same result as the in-memory table."""

import os
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest
from support import assert_close, make_correlated_data

import collinea as cl

RIDGE = cl.Ridge([1e-4, 1e-2, 1.0])


@pytest.fixture(scope="module")
def table():
    """Sorted by the target, offset by 1e9, with a level that only the last rows have."""
    rng = np.random.default_rng(1)
    x, y = make_correlated_data(rng, 6000, 6)
    shop = np.append(rng.choice(["north", "south", "east"], 5990, p=[0.2, 0.5, 0.3]), ["late"] * 10)
    order = np.argsort(y)
    return pl.DataFrame(x[order] + 1e9).with_columns(shop=pl.Series(shop), y=pl.Series(y[order]))


def split_table(table, cuts=(0, 0, 2, 3, 1000, 1000, 4321, 5995, 6000)):
    return [table[start:stop] for start, stop in zip(cuts, cuts[1:])]  # noqa: RUF007


@pytest.fixture(scope="module")
def parquet_directory(table, tmp_path_factory):
    parquet_directory = tmp_path_factory.mktemp("parts")
    for i, piece in enumerate(split_table(table)):
        piece.write_parquet(parquet_directory / f"part.{i * 2}.parquet")
        piece.write_csv(parquet_directory.parent / f"text.{i * 2}.csv")
    (parquet_directory / "_SUCCESS").touch()
    return parquet_directory


def assert_agrees(source, table, **options):
    actual, expected = (
        cl.fit(source, "y", RIDGE, **options),
        cl.fit(table, "y", RIDGE, **{k: v for k, v in options.items() if k != "executor"}),
    )
    assert actual.columns == expected.columns
    assert_close(actual.coef, expected.coef, 1e-9)
    np.testing.assert_allclose(
        [actual.tuning.mse, actual.tuning.se], [expected.tuning.mse, expected.tuning.se], rtol=1e-9
    )


@pytest.mark.parametrize(
    "route", ["folder", "glob", "csv", "lazy", "iterator", "pandas", "function", "small batches", "threads"]
)
def test_fit_all_source_types_match_in_memory(table, parquet_directory, route):
    with ThreadPoolExecutor(3) as threads:
        source = {
            "folder": lambda: parquet_directory,
            "glob": lambda: str(parquet_directory / "*.parquet"),
            "csv": lambda: str(parquet_directory.parent / "text.*.csv"),
            "lazy": table.lazy,
            "iterator": lambda: iter(split_table(table)),
            "pandas": lambda: (piece.to_pandas() for piece in split_table(table)),
            "function": lambda: lambda: iter(split_table(table)),
            "small batches": lambda: cl.summarize(parquet_directory, "y", batch_rows=97),
            "threads": lambda: cl.summarize(parquet_directory, "y", executor=threads),
        }[route]()
        assert_agrees(source, table)


def test_stream_with_uneven_missing_values_groups_and_weights_matches_in_memory(table):
    row = pl.int_range(pl.len())
    table = table.with_columns(pl.col("column_1") - 1e9, firm=row % 1500, w=row % 3).with_columns(
        pl.when((row < 4500) | (row % 5 > 0)).then("column_1").alias("column_1"),
        pl.when((row > 900) | (row % 9 > 1)).then("shop").alias("shop"),
    )
    for missing in ("drop", "impute", "level"):
        assert_agrees(iter(split_table(table)), table, missing=missing, groups="firm", weights="w")
    streamed, whole = (cl.fit(data, "y ~ column_1 * shop", missing="impute") for data in (split_table(table), table))
    assert_close(streamed.coef, whole.coef, 1e-9)
    assert cl.fit(split_table(table), "y").ledger[-2].rows == cl.fit(table, "y").ledger[-2].rows


def test_time_buckets_are_independent_of_batching(table, rng):
    timed = table.with_columns(day=pl.Series(rng.integers(-300, 900, 6000) * 0.5))
    one, other = (
        cl.fit(iter(batches), "y", RIDGE, time="day")
        for batches in (split_table(timed), split_table(timed.sort("day"), (0, 10, 3000, 6000)))
    )
    assert_close(one.tuning.mse, other.tuning.mse, 1e-9)
    np.testing.assert_allclose(one.tuning.mse, cl.fit(timed, "y", RIDGE, time="day").tuning.mse, rtol=0.03)
    in_stretches = timed.with_columns(pl.col("day") // 4)
    assert_close(cl.fit(iter(split_table(timed)), "y", time="day").se, cl.fit(in_stretches, "y", time="day").se, 1e-5)


@pytest.mark.parametrize("rereadable", [False, True])
def test_fit_ill_conditioned_stream_matches_in_memory(rng, rereadable):
    u, v = np.linalg.qr(rng.standard_normal((5000, 6)))[0], np.linalg.qr(rng.standard_normal((6, 6)))[0]
    x, truth = (u * np.geomspace(1, 1e-8, 6)) @ v, rng.standard_normal(6)
    batches = [(x[at : at + 333], x[at : at + 333] @ truth) for at in range(0, 5000, 333)]
    assert_close(
        cl.fit(batches if rereadable else iter(batches), "y").coef,
        cl.fit(x, x @ truth).coef,
        1e-14 if rereadable else 1e8 * 2.3e-16,
    )


def test_row_level_statistics_use_second_pass_or_are_not_computed(houses):
    halves = [houses[:100], houses[100:]]
    assert str(cl.diagnose(halves, "price")) == str(cl.diagnose(houses, "price"))
    assert_close(cl.fit(halves, "price").estimate("cars", "hc3").se, cl.fit(houses, "price").estimate("cars", "hc3").se)
    assert cl.diagnose(halves, "price", second_pass=False).not_computed
    once = cl.analyze(iter(halves), "price", resamples=20, test=0.2)
    assert "influential rows" in once.diagnosis.not_computed
    assert str(once.diagnosis.dependencies[0]) == "area = ground + upper"
    assert "Not computed" in str(once)
    with pytest.raises(cl.InputError, match="not computed"):
        once.comparison["ols"].model.estimate("cars", "hc3")


def test_summaries_round_trip_and_merge(table, tmp_path):
    first, second = cl.summarize(table[:5000], "y"), cl.summarize(table[5000:], "y", first_row=5000)
    first.save(tmp_path / "first.json")
    for copy in (cl.load(tmp_path / "first.json"), pickle.loads(pickle.dumps(first))):
        assert_agrees(copy.merge(second), table)
    assert not cl.diagnose(first + second).not_computed
    with pytest.raises(cl.InputError, match="differ in the columns shop"):
        first.merge(cl.summarize(table.drop("shop"), "y"))
    with pytest.raises(cl.InputError, match="groups is fixed"):
        cl.fit(first, "y", groups="shop")


def test_summarize_wide_arrays_matches_in_memory(rng):
    for shape in [(30, 80), (30, 700)]:
        x, y = make_correlated_data(rng, *shape)
        for remedy in (cl.Ridge(0.1), cl.Lasso(0.1), cl.PLS(3), "ols"):
            assert_close(cl.fit(cl.summarize(x, y, batch_rows=7), remedy=remedy).coef, cl.fit(x, y, remedy).coef, 1e-9)


@pytest.mark.parametrize("on_workers", [False, True])
def test_summarize_invalid_partition_error_names_file(table, tmp_path, on_workers):
    big = pl.concat([table] * 4)
    big.write_parquet(tmp_path / "a.parquet")
    with ThreadPoolExecutor(2) as threads:
        for write, message in (
            (
                table.rename({"shop": "store"}).write_parquet,
                "b.parquet has other columns.*lacks 'shop' and adds 'store'",
            ),
            (
                lambda path: path.write_bytes((tmp_path / "a.parquet").read_bytes()[:999]),
                "b.parquet: the file is damaged",
            ),
            (table.with_columns(y=pl.lit(np.inf)).write_parquet, "b.parquet: Column 'y' has an infinite value"),
        ):
            write(tmp_path / "b.parquet")
            with pytest.raises(cl.InputError, match=message):
                cl.summarize(tmp_path, "y", executor=threads if on_workers else None)


def test_summarize_peak_memory_is_independent_of_batch_count():
    def measure_peak_memory(batches):
        tracemalloc.start()
        cl.summarize(
            (make_correlated_data(np.random.default_rng(i), 20_000, 10) for i in range(batches)), "y", threads=1
        )
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    measure_peak_memory(2)
    assert measure_peak_memory(40) < 1.2 * measure_peak_memory(4)


@pytest.fixture(scope="module")
def client():
    from distributed import Client, LocalCluster

    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, processes=True, host="127.0.0.1", dashboard_address="127.0.0.1:0"
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


@pytest.mark.slow
def test_dask_sources_match_in_memory(client, table, parquet_directory):
    import dask.dataframe as dd

    assert_agrees(parquet_directory, table, executor=client.get_executor())
    frame = dd.from_pandas(table.to_pandas(), npartitions=5)
    assert_agrees(frame, table)
    assert str(cl.diagnose(frame, "y").dependencies) == str(cl.diagnose(table, "y").dependencies)


def test_dask_multi_pass_logistic_fit_matches_in_memory(client, table, tmp_path, monkeypatch):
    import dask.dataframe as dd

    monkeypatch.setattr("collinea.problem.dataset._MAX_LOADED_STREAM_ELEMENTS", 0)
    table = table.with_columns(y=pl.col("y") + 3 * np.random.default_rng(0).logistic(size=len(table)) > 0)
    for i in range(2):
        table[3000 * i : 3000 * (i + 1)].write_parquet(tmp_path / f"part.{i}.parquet")
    expected = cl.fit(table, "y", cl.Ridge(0.01))
    assert_close(cl.fit(tmp_path, "y", cl.Ridge(0.01), executor=client.get_executor()).coef, expected.coef, 1e-7)
    tuned = cl.fit(dd.from_pandas(table.to_pandas(), npartitions=2), "y", RIDGE)
    assert_close(tuned.coef, cl.fit(table, "y", cl.Ridge(tuned.setting)).coef, 1e-7)


def test_model_saves_after_dask_client_closes(client, table, parquet_directory, tmp_path):
    from distributed import Client

    with Client(client.scheduler.address, set_as_default=False) as temporary_client:
        model = cl.fit(parquet_directory, "y", executor=temporary_client.get_executor())
    model.save(tmp_path / "model.json")
    assert_close(cl.load(tmp_path / "model.json").predict(table), cl.fit(table, "y").predict(table))


def test_fit_command_scheduler_flag_matches_in_memory(client, table, parquet_directory):
    from support import run_cli_json

    assert_close(
        list(
            run_cli_json("fit", parquet_directory, "-t", "y", "--scheduler", client.scheduler.address)["coef"].values()
        ),
        cl.fit(table, "y").coef,
        1e-9,
    )


def test_dask_worker_failure_does_not_change_result(client, table, tmp_path):
    import dask.dataframe as dd

    def kill_worker_on_last_read(piece, log=str(tmp_path / "readings"), last=table["y"][-1]):
        if len(piece) and piece["y"].iloc[-1] == last:
            with open(log, "a") as file:  # noqa: PTH123
                file.write("x")
            if os.path.getsize(log) == 3:  # after its head and its count  # noqa: PTH202
                os._exit(1)
        return piece

    frame = dd.from_pandas(table.to_pandas(), npartitions=6)
    survived = cl.summarize(frame.map_partitions(kill_worker_on_last_read, meta=frame._meta), "y")
    assert (tmp_path / "readings").stat().st_size > 3
    actual, expected = (cl.fit(summary, remedy=RIDGE) for summary in (survived, cl.summarize(frame, "y")))
    assert np.array_equal(actual.coef, expected.coef)
    assert np.array_equal(actual.tuning.mse, expected.tuning.mse)


def test_streamed_panel_approximates_clustered_errors(rng):
    firm, effects = np.arange(600) // 20, rng.standard_normal((30, 2))
    a, y = (effects[firm] + 0.5 * rng.standard_normal((600, 2))).T
    panel, options = (
        pl.DataFrame({"a": a, "y": y, "firm": firm, "t": np.arange(600) % 20}),
        {"groups": "firm", "time": "t"},
    )
    expected = cl.fit(panel, "y", **options).se
    assert_close(cl.fit([panel[:250], panel[250:]], "y", **options).se, expected)
    np.testing.assert_allclose(cl.fit(iter([panel]), "y", **options).se, expected, rtol=0.4)
    np.testing.assert_allclose(cl.stability([panel], "y", **options).sd / a.std(), expected, rtol=0.4)


def test_merged_small_summaries_approximate_bootstrap_sd(houses):
    first, *rest = (cl.summarize(houses[at : at + 4], "price ~ cars + ground") for at in range(0, 240, 4))
    np.testing.assert_allclose(
        cl.stability(first.merge(*rest)).sd, cl.stability(houses, "price ~ cars + ground").sd, rtol=0.2
    )
