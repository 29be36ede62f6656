"""Sources that may not fit in memory (files, lazy frames, iterators and Dask frames), as sequences of partitions."""

import io
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import FunctionType
from typing import TYPE_CHECKING, Any

import numpy as np

from collinea.errors import EmptyFileError, InputError
from collinea.io.read_options import ReadOptions
from collinea.ledger import LedgerEntry
from collinea.limits import can_fit_in_memory
from collinea.options import Options
from collinea.streaming.directories import find_table_files
from collinea.text import normalize_name

if TYPE_CHECKING:
    from collinea.io.table import Table

STREAMING_THRESHOLD_BYTES = 1_250_000_000
"""A file whose decompressed size exceeds this is streamed."""
_DEFAULT_BATCH_CELLS = 1 << 23


@dataclass(frozen=True)
class Partition:
    """An independently readable part of a source, such as one file."""

    name: str
    content: Any
    """A path, a lazy frame, or a table in memory."""
    read_options: ReadOptions
    batch_rows: int | None = None
    partition_keys: dict[str, str | None] = field(default_factory=dict)
    """Columns that have one value in the whole partition, and are not stored in it."""
    categorical_keys: frozenset[str] = frozenset()

    def iter_tables(self) -> Iterator[Table]:
        from collinea.streaming.partition_keys import add_key_columns

        for table in self._iter_stored_tables():
            yield add_key_columns(table, self.partition_keys, self.categorical_keys)

    def _iter_stored_tables(self) -> Iterator[Table]:
        from collinea.io.files import iter_lazy_batches, read_batches, translate_read_errors

        if isinstance(self.content, Path):
            try:
                yield from read_batches(self.content, self.read_options, self._get_batch_rows)
            except EmptyFileError:
                return
        elif _is_instance(self.content, "polars", "LazyFrame"):
            with translate_read_errors(self.name):
                yield from iter_lazy_batches(self.content, self.read_options, self._get_batch_rows)
        else:
            table = self.as_table()
            yield from table.iter_batches(self._get_batch_rows(len(table.names)))

    def as_table(self) -> Table:
        """Convert in-memory content to a table. The target of a pair (X, y) is named y."""
        from collinea.design.table_assembly import as_table, assemble_table
        from collinea.io.files import translate_read_errors

        with translate_read_errors(self.name):
            if not isinstance(self.content, tuple):
                return as_table(self.content, self.read_options)
            if len(self.content) != 2 or np.ndim(self.content[0]) != 2:
                raise InputError("A batch must be a table, a 2-D array, or a pair (X, y).")
            table, options = assemble_table(self.content[0], Options(target=self.content[1]), self.read_options)
            if options.target != "y" and "y" in table.columns:
                raise InputError("In a pair (X, y) the target is called y, so X may have no other column of that name.")
            return replace(table, names=tuple("y" if name == options.target else name for name in table.names))

    def _get_batch_rows(self, column_count: int) -> int:
        return self.batch_rows or max(1000, _DEFAULT_BATCH_CELLS // max(column_count, 1))

    def __len__(self) -> int:
        from collinea.io.files import read_parquet_shape

        shape = read_parquet_shape(self.content) if isinstance(self.content, Path) else None
        return shape[0] if shape else sum(map(len, self._iter_stored_tables()))


@dataclass(frozen=True)
class Source:
    partitions: Iterable[Partition]
    is_rereadable: bool
    is_dask: bool = False
    """Whether the partitions' contents are Dask's delayed frames."""
    paths: tuple[Path, ...] = ()
    ledger: tuple[LedgerEntry, ...] = ()


def _is_instance(value: object, module: str, name: str) -> bool:
    """Test `isinstance` against the class `name` of `module`, without importing the module."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def is_streamed(data: Any) -> bool:
    """Return whether `data` must be read in batches, because of its type or its size."""
    if isinstance(data, np.ndarray | io.IOBase):
        return False
    if isinstance(data, str | os.PathLike):
        path = Path(data).expanduser()
        if os.path.isfile(path):  # noqa: PTH113  (Path.is_file raises on a name that is too long)
            from collinea.io.files import estimate_loaded_size

            size = estimate_loaded_size(path, STREAMING_THRESHOLD_BYTES)
            return size > STREAMING_THRESHOLD_BYTES or not can_fit_in_memory(4 * size)
        return os.path.isdir(path) or (not os.path.exists(path) and any(wildcard in str(path) for wildcard in "*?["))  # noqa: PTH110, PTH112
    is_lazy = _is_instance(data, "polars", "LazyFrame") or _is_dask(data)
    return is_lazy or isinstance(data, Iterator | FunctionType) or _is_batch_sequence(data)


def _is_dask(data: Any) -> bool:
    return _is_instance(data, "dask.dataframe", "DataFrame")


def _is_batch_sequence(data: Any) -> bool:
    """Return whether `data` is a list or tuple of paths, tables or pairs (X, y), judging by its first item."""
    if not isinstance(data, list | tuple) or not data:
        return False
    is_pair = isinstance(data[0], tuple) and np.ndim(data[0][0]) == 2
    return is_pair or isinstance(data[0], str | os.PathLike) or hasattr(data[0], "columns")


@dataclass(frozen=True)
class _PartitionIterable:
    """Partitions from `batch_factory`, which is called again for each iteration."""

    batch_factory: Callable[[], Iterable[Any]]
    read_options: ReadOptions
    batch_rows: int | None
    should_copy: bool
    """Whether to copy each batch, because the next one may overwrite its memory while it is still queued."""

    def __iter__(self) -> Iterator[Partition]:
        for index, content in enumerate(self.batch_factory()):
            if isinstance(content, str | os.PathLike):
                yield from _build_file_source([content], self.read_options, self.batch_rows).partitions
                continue
            partition = Partition(f"batch {index}", content, self.read_options, self.batch_rows)
            if self.should_copy and not _is_instance(content, "polars", "LazyFrame"):
                partition = replace(partition, content=partition.as_table().copy_data())
            yield partition


def _build_file_source(patterns: Sequence[Any], read_options: ReadOptions, batch_rows: int | None) -> Source:
    from collinea.streaming.partition_keys import find_categorical_keys

    files, ledger = find_table_files(patterns)
    categorical_keys, key_ledger = find_categorical_keys(files, read_options)
    read_options = read_options.replace_options(
        text_columns=read_options.text_columns | set(map(normalize_name, categorical_keys))
    )
    # Partition names enter the ledger, which is saved, so they omit the directory that all files share.
    shared_depth = len(os.path.commonprefix([file.path.parent.parts for file in files]))  # noqa: RUF071
    names = [str(Path(*file.path.parts[shared_depth:])) for file in files]
    partitions = [
        Partition(name, file.path.resolve(), read_options, batch_rows, file.partition_keys, categorical_keys)
        for name, file in zip(names, files)
    ]
    return Source(partitions, True, paths=tuple(file.path for file in files), ledger=ledger + key_ledger)


def build_source(data: Any, read_options: ReadOptions, batch_rows: int | None = None) -> Source:
    """Wrap any streamable `data` as a `Source`. `batch_rows` overrides the default batch size."""
    items: Sequence[Any] = data if _is_batch_sequence(data) else [data]
    if all(isinstance(item, str | os.PathLike) and item != "-" for item in items):
        return _build_file_source(items, read_options, batch_rows)
    if _is_dask(data):
        partitions = [
            Partition(f"partition {i}", delayed_frame, read_options, batch_rows)
            for i, delayed_frame in enumerate(data.to_delayed())
        ]
        return Source(partitions, True, is_dask=True)
    if _is_batch_sequence(data):
        return Source(list(_PartitionIterable(lambda: data, read_options, batch_rows, False)), True)
    if isinstance(data, Iterator) and not isinstance(data, io.IOBase):
        return Source(iter(_PartitionIterable(lambda: data, read_options, batch_rows, True)), False)
    if callable(data):
        return Source(_PartitionIterable(data, read_options, batch_rows, True), True)
    partition = Partition("the data", data, read_options, batch_rows)
    return Source([replace(partition, content=partition.as_table()) if isinstance(data, str) else partition], True)
