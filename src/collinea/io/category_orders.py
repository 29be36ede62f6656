"""The order of pandas' ordered categoricals in a Parquet file, which polars does not read."""

import json
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import IO

import polars as pl

from collinea.io.table import Table
from collinea.ledger import LedgerEntry
from collinea.text import format_list


def read_category_orders(
    file: Path | IO[bytes], pandas_metadata: str | None
) -> tuple[dict[str, list[str]], list[LedgerEntry]]:
    """Return the categories of each ordered column from the lowest, and a ledger entry if any could not be read."""
    columns = json.loads(pandas_metadata or "{}").get("columns", ())
    names = tuple(column["field_name"] for column in columns if (column.get("metadata") or {}).get("ordered"))
    if not names:
        return {}, []
    if find_spec("pyarrow") is None:
        text = f"The order of the categories of {format_list(names)} is not used, because reading it needs pyarrow."
        return {}, [LedgerEntry("read", text, names, urgency="first")]
    from pyarrow.parquet import ParquetFile  # type: ignore[import-untyped]

    # The order is that of the dictionary page. Parquet keeps none for categories that are not text.
    first_batch = next(ParquetFile(file).iter_batches(batch_size=1, columns=list(names)), None)
    arrays = {} if first_batch is None else dict(zip(first_batch.column_names, first_batch.columns))
    return {name: array.dictionary.to_pylist() for name, array in arrays.items() if hasattr(array, "dictionary")}, []


def apply_category_orders(table: Table, category_orders: Mapping[str, Sequence[str]]) -> Table:
    """Return `table` with the columns in `category_orders` as ordered categoricals. Unlisted values come last."""
    ordered_columns = {}
    for name in category_orders.keys() & table.columns.keys():
        labels = table.get_column(name).cast(pl.String)
        categories = dict.fromkeys([*map(str, category_orders[name]), *labels.drop_nulls().unique().sort()])
        ordered_columns[name] = labels.cast(pl.Enum(list(categories)))
    return table.assign_columns(ordered_columns)
