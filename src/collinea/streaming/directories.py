"""Discovery of the table files in a directory or glob, and of the partition keys in their paths."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from collinea.errors import InputError
from collinea.io.read_options import PathLike
from collinea.ledger import LedgerEntry
from collinea.streaming.table_formats import require_no_transaction_log
from collinea.text import format_count, format_list

_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".dat", ".data", ".gz", ".bz2", ".xz", ".parquet", ".pq", ".parq", ".xlsx",
             ".xls", ".dta", ".sav", ".zsav", ".por", ".sas7bdat", ".xpt")  # fmt: skip
_NON_TABLE_NAME_PATTERN = re.compile(r"(?i)_|(read.?me|licen[cs]e)\b")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True)
class PartitionFile:
    path: Path
    partition_keys: dict[str, str | None]
    """Parsed from its parent directories named `key=value`, as pandas, Spark and Hive write them."""


def find_table_files(patterns: Sequence[PathLike]) -> tuple[list[PartitionFile], tuple[LedgerEntry, ...]]:
    """Return the table files that `patterns` match, in natural order, and a ledger entry that lists skipped files."""
    files: list[PartitionFile] = []
    skipped_names: list[str] = []
    for pattern in patterns:
        path, previous_count = Path(pattern).expanduser(), len(files)
        matches = [path] if os.path.exists(path) else map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH110, PTH207
        root_by_file = {file: root for match in matches for file, root in _walk_files(match)}
        for file in sorted(root_by_file, key=_compute_natural_sort_key):
            parts = file.relative_to(root_by_file[file]).parts if path.is_dir() and len(patterns) == 1 else file.parts
            if file == path or _is_table(file, root_by_file[file]):
                files.append(PartitionFile(file, _parse_partition_keys(parts[:-1])))
            elif not _is_metadata_file(file, root_by_file[file]):
                skipped_names.append(str(Path(*_get_relative_parts(file, root_by_file[file]))))
        if len(files) == previous_count:
            raise InputError(f"{pattern}: there is no {'table in this folder' if path.is_dir() else 'such file'}.")
    if [file.path for file in files] != [Path(patterns[0]).expanduser()]:  # a single named file is read as it is
        require_no_transaction_log(file.path for file in files)
    skipped_count, skipped_list = format_count(len(skipped_names), "file"), format_list(skipped_names, 20)
    text = f"Did not read {skipped_count}, named with _ or not like tables: {skipped_list}."
    return files, (LedgerEntry("set aside", text),) if skipped_names else ()


def _walk_files(match: Path) -> Iterator[tuple[Path, Path]]:
    """Yield (path, `match`) for every file and symlink under `match`, or for `match` itself if it is no directory."""
    if not match.is_dir():
        yield match, match
    for path in match.rglob("*") if match.is_dir() else ():
        if path.is_symlink() or not path.is_dir():
            yield path, match


def _get_relative_parts(file: Path, root: Path) -> tuple[str, ...]:
    return file.relative_to(root).parts or (file.name,)


def _is_metadata_file(file: Path, root: Path) -> bool:
    """Return whether `file` is hidden, an Excel lock file, or Spark or Dask metadata such as _SUCCESS."""
    *directories, name = _get_relative_parts(file, root)
    is_in_hidden_directory = any(directory[0] in "._" and "=" not in directory for directory in directories)
    return (
        is_in_hidden_directory
        or name.startswith((".", "~$"))
        or (name[0] == "_" and file.suffix.lower() not in _SUFFIXES)
    )


def _is_table(file: Path, root: Path) -> bool:
    is_part = file.name.startswith("part") and not file.suffix.strip(".0123456789")
    has_table_name = file == root or file.suffix.lower() in _SUFFIXES or is_part
    return (
        has_table_name
        and file.is_file()
        and not _is_metadata_file(file, root)
        and not _NON_TABLE_NAME_PATTERN.match(file.name)
    )


def _parse_partition_keys(directories: Iterable[str]) -> dict[str, str | None]:
    pairs = (directory.partition("=") for directory in directories)
    return {
        unquote(key): None if value == _HIVE_NULL else unquote(value)
        for key, separator, value in pairs
        if key and separator
    }


def _compute_natural_sort_key(path: Path) -> list[tuple[int, str]]:
    """Return a sort key that compares digits numerically, so that part.2 precedes part.10."""
    return [(int(digits or -1), text) for digits, text in re.findall(r"(\d*)(\D*)", str(path))]
