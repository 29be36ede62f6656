"""A lazy query gives the same numbers whatever order polars returns its rows in."""

import numpy as np
import polars as pl
import pytest
from support import assert_close

import collinea as cl
from collinea.io.row_order import iter_reproducible_batches

FRAME = pl.DataFrame(np.random.default_rng(0).normal(size=(3000, 3)), ["x", "*", "y"]).with_row_index("id")
FRAME = FRAME.with_columns(day=pl.col("id") % 7, kind=(pl.col("id") % 3).cast(pl.String).cast(pl.Categorical))
IDS = FRAME.select("id").lazy()
UNORDERED_QUERIES = {
    "join": lambda query: query.join(IDS, on="id"),
    "group_by": lambda query: query.group_by("id").agg(pl.col("x", "y").sum()),
    "unique": lambda query: query.unique("id"),
    "union": lambda query: pl.union([query, query]),
    "expression": lambda query: query.select(pl.struct("id", "x", "y").unique()).unnest("id"),
    "opaque": lambda query: query.join(IDS, on="id").map_batches(lambda frame: frame),
    "sort with ties": lambda query: query.join(IDS, on="id").sort("day"),
    "sort by a dropped column": lambda query: query.join(IDS, on="id").sort("day").drop("day"),
    "sort by an expression": lambda query: query.join(IDS, on="id").sort(pl.col("x") > 0),
}


def collect_rows(query, batch_rows=10_000):
    return pl.concat(iter_reproducible_batches(query, batch_rows))


@pytest.mark.parametrize("name", UNORDERED_QUERIES)
def test_iter_reproducible_batches_unordered_query_ignores_input_order(name):
    make_query = UNORDERED_QUERIES[name]
    expected = collect_rows(make_query(FRAME.lazy()))
    assert collect_rows(make_query(FRAME.reverse().lazy()), 700).equals(expected)
    assert expected.sort("id").equals(make_query(FRAME.lazy()).collect().sort("id"))


@pytest.mark.parametrize(
    "query",
    [
        FRAME.lazy().filter(pl.col("x") > 0),
        FRAME.lazy().join(IDS, on="id", maintain_order="left"),
        FRAME.lazy().join(IDS, on="id").sort("id", descending=True).with_columns(z=1),
        FRAME.lazy().unique("id", maintain_order=True),
        FRAME.lazy().group_by("id", maintain_order=True).agg(pl.col("x").sum()),
    ],
)
def test_iter_reproducible_batches_ordered_query_keeps_its_order(query):
    assert collect_rows(query, 700).equals(query.collect())


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_fit_order_that_changes_in_every_pass_gives_same_numbers(family):
    rng = np.random.default_rng(1)
    frame = FRAME.select("id", "x", y=(pl.col("x") + pl.col("y") > 0).cast(pl.Float64))
    shuffled = pl.defer(lambda: frame[rng.permutation(len(frame))], schema=frame.schema)
    first, second = (cl.fit(shuffled.join(IDS, on="id"), "y ~ x", "ridge", family=family, seed=3) for _ in range(2))
    np.testing.assert_array_equal(first.coef, second.coef)
    np.testing.assert_array_equal(first.tuning.mse, second.tuning.mse)
    assert_close(
        cl.fit(shuffled.join(IDS, on="id"), "y ~ x", family=family).se, cl.fit(frame, "y ~ x", family=family).se
    )
