"""Table formats with a transaction log. Their data files keep deleted rows, so they are not the table."""

import re
from collections.abc import Iterable
from pathlib import Path

from collinea.errors import InputError

_FORMATS_BY_LOG_DIRECTORY = {
    "_delta_log": ("a Delta Lake table", "polars.scan_delta({path!r})"),
    ".hoodie": ("an Apache Hudi table", "a snapshot that Hudi has read or exported"),
    "_spark_metadata": ("the output of a Spark streaming query", "a copy that Spark has read and written"),
}
_ICEBERG = ("an Apache Iceberg table", "polars.scan_iceberg() of its current metadata file")
_ICEBERG_METADATA = re.compile(r"(v\d+|\d+-[\w-]+)(\.gz)?\.metadata\.json(\.gz)?")


def require_no_transaction_log(files: Iterable[Path]) -> None:
    """Raise if any of `files` lies, at any depth, in the directory of such a table."""
    parents = {parent.resolve() for parent in {file.parent for file in files}}
    for directory in sorted({ancestor for parent in parents for ancestor in (parent, *parent.parents)}):
        if table_format := _detect_table_format(directory):
            description, alternative = table_format
            raise InputError(
                f"{directory} is {description}, whose files can hold deleted, replaced or uncommitted rows. "
                f"Pass {alternative.format(path=str(directory))} as data, or export the table to Parquet."
            )


def _detect_table_format(directory: Path) -> tuple[str, str] | None:
    for log_directory, table_format in _FORMATS_BY_LOG_DIRECTORY.items():
        if (directory / log_directory).is_dir():
            return table_format
    is_iceberg = any(_ICEBERG_METADATA.fullmatch(path.name) for path in directory.glob("metadata/*.json*"))
    return _ICEBERG if is_iceberg else None
