"""A cache of parsed small files between passes. The fixed cost of parsing a file far exceeds that of a few rows."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

from collinea.io.files import translate_read_errors
from collinea.io.table import Table
from collinea.streaming.sources import Partition

_MAX_FILE_BYTES = 1 << 16
_MAX_CACHE_BYTES = 1 << 26
_COLUMN_OVERHEAD_BYTES = 1000


class FileCache:
    """Entries are keyed on content, so a file that changes between passes is parsed again."""

    def __init__(self) -> None:
        self._tables: dict[tuple[str, bytes], list[Table]] = {}
        self._byte_count = 0

    def read_tables(self, partition: Partition) -> Iterator[Table]:
        """Yield the tables of `partition`, from the cache if its name and content digest match an entry.

        A file of at most `_MAX_FILE_BYTES` is cached once fully read, if the cache stays within `_MAX_CACHE_BYTES`.
        Entries are never evicted.
        """
        if (digest := _hash_small_file(partition)) is None:
            yield from partition.iter_tables()
            return
        if (key := (partition.name, digest)) in self._tables:
            yield from self._tables[key]
            return
        tables, byte_count = [], 0
        for table in partition.iter_tables():
            byte_count += int(table.frame.estimated_size()) + _COLUMN_OVERHEAD_BYTES * len(table.names)
            if self._byte_count + byte_count <= _MAX_CACHE_BYTES:  # a compressed file can expand without limit
                tables.append(table)
            yield table
        if self._byte_count + byte_count <= _MAX_CACHE_BYTES:
            self._tables[key] = tables
            self._byte_count += byte_count


def _hash_small_file(partition: Partition) -> bytes | None:
    """Return the digest of the partition's file, or None if it is not a small regular file."""
    if not isinstance(path := partition.content, Path):
        return None
    with translate_read_errors(path):
        is_small = path.is_file() and path.stat().st_size <= _MAX_FILE_BYTES
        return hashlib.blake2b(path.read_bytes()).digest() if is_small else None
