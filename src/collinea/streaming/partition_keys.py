"""The types of Hive partition keys, whose values are only text in the names of directories."""

import json
import re
from collections.abc import Sequence

import polars as pl

from collinea.io.files import is_parquet, translate_read_errors
from collinea.io.numbers import find_numeric_cells
from collinea.io.read_options import ReadOptions
from collinea.io.table import Table
from collinea.ledger import LedgerEntry
from collinea.streaming.directories import PartitionFile
from collinea.text import normalize_name

_LEADING_ZERO = re.compile(r"0\d+")


def find_categorical_keys(
    files: Sequence[PartitionFile], read_options: ReadOptions
) -> tuple[frozenset[str], tuple[LedgerEntry, ...]]:
    """Return the keys that are factors although they may look numeric, and an entry for each type that was inferred."""
    categorical_keys, ledger = set(), []
    for key in dict.fromkeys(key for file in files for key in file.partition_keys):
        if normalize_name(key) in read_options.text_columns:
            continue
        values = {value for file in files if (value := file.partition_keys.get(key)) is not None}
        is_declared_categorical = _read_categorical_flags(
            next(file for file in files if key in file.partition_keys)
        ).get(key)
        padded_value = min(filter(_LEADING_ZERO.fullmatch, values), default=None)
        if is_declared_categorical or padded_value:
            categorical_keys.add(key)
        if padded_value and not is_declared_categorical:
            text = f"Read the partition key {key} as labels, because {padded_value!r} has a leading zero."
            ledger.append(LedgerEntry("read", text, (key,)))
        elif is_declared_categorical is None and len(values) > 2 and find_numeric_cells(values) == values:
            text = f"The files declare no type for the partition key {key}, which holds numbers."
            ledger.append(LedgerEntry("read", f"{text} If they are codes, give categorical={key!r}.", (key,)))
    return frozenset(categorical_keys), tuple(ledger)


def _read_categorical_flags(file: PartitionFile) -> dict[str, bool]:
    """Return whether each column is categorical, from the dataset's `_common_metadata` and the file's own metadata."""
    flags: dict[str, bool] = {}
    dataset_directory = file.path.absolute().parents[len(file.partition_keys)]
    for path in (dataset_directory / "_common_metadata", file.path):
        with translate_read_errors(path):
            if not (path.is_file() and is_parquet(path)):
                continue
            schema = pl.scan_parquet(path, glob=False, hive_partitioning=False).collect_schema()
            pandas_columns = json.loads(pl.read_parquet_metadata(path).get("pandas", "{}")).get("columns", ())
        declared = [(name, dtype in (pl.Categorical, pl.Enum)) for name, dtype in schema.items()]
        declared += [
            (column.get("field_name"), column.get("pandas_type") == "categorical") for column in pandas_columns
        ]
        for name, is_categorical in declared:
            flags[name] = is_categorical or flags.get(name, False)
    return flags


def add_key_columns(table: Table, keys: dict[str, str | None], categorical_keys: frozenset[str]) -> Table:
    """Add a constant column for each key. A column that the file stores itself keeps its values."""
    columns = {}
    for key, value in keys.items():
        if key not in table.columns:
            dtype = pl.Categorical if key in categorical_keys else pl.String
            columns[key] = pl.Series([value], dtype=dtype).new_from_index(0, len(table))
        elif key in categorical_keys and table.columns[key].dtype == pl.String:
            columns[key] = table.columns[key].cast(pl.Categorical)
    return table.assign_columns(columns)
