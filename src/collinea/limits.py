"""The documented size limits, checked before any large array is allocated."""

from collinea.cgroups import read_available_memory
from collinea.errors import InputError

MAX_COLUMNS = 1_000_000
MAX_LEVELS = 2_000
MAX_RANK = 10_000
"""The limit on min(rows, columns). The time of a decomposition is cubic in it."""
MIN_COMMON_LEVEL_ROWS = 5
"""A level with fewer rows than this is rare."""
MIN_ROWS = 3
MAX_ABS_VALUE = 1e100
"""Sums of squares of anything larger could overflow."""
MAX_ROW_LENGTH = 1 << 26
"""Characters in one row of a text file: enough for `MAX_COLUMNS` values at full precision."""
MAX_FORMULA_TERMS = 100_000
"""The number of terms that a formula's products and powers may expand to."""

_MAX_UNCHECKED_BYTES = 1 << 28


def can_fit_in_memory(byte_count: float) -> bool:
    if byte_count <= _MAX_UNCHECKED_BYTES:
        return True
    import psutil

    return byte_count <= min(psutil.virtual_memory().available, read_available_memory())


def require_memory(byte_count: float, subject: str, advice: str) -> None:
    if not can_fit_in_memory(byte_count):
        raise InputError(
            f"{subject} needs about {byte_count / 1e9:,.1f} GB of memory, which is more than is free. {advice}"
        )


def require_supported_shape(row_count: int, column_count: int, in_memory: bool = False) -> None:
    """Raise `InputError` if the shape exceeds a limit or the available memory.

    `in_memory` means that the design matrix is already allocated, so only working memory is counted.
    """
    if column_count > MAX_COLUMNS:
        raise InputError(f"The model has {column_count:,} columns, and the limit is {MAX_COLUMNS:,}. Leave some out.")
    if min(row_count, column_count) > MAX_RANK:
        raise InputError(
            f"The table has {row_count:,} rows and {column_count:,} columns, and the limit is {MAX_RANK:,} on the "
            "smaller of the two. Leave out some columns, or factors with many levels."
        )
    working_elements = 3 * row_count * column_count if column_count > row_count else 30 * column_count**2
    require_memory(
        8.0 * (working_elements + (0 if in_memory else row_count * column_count)),
        f"A table of {row_count:,} rows and {column_count:,} columns",
        "Leave out some columns, or stream the rows with summarize().",
    )


def check_row_length[Text: (bytes, str)](text: Text) -> Text:
    if len(text) > MAX_ROW_LENGTH:
        raise InputError(
            f"A row is longer than {MAX_ROW_LENGTH:,} characters, which is the limit. Is this file a table?"
        )
    return text


def check_level_count(name: str, level_count: int) -> None:
    if level_count > MAX_LEVELS:
        raise InputError(
            f"Column {name!r} has {level_count:,} different values, and the limit for a factor is {MAX_LEVELS:,}. "
            "Leave it out (exclude=, --exclude), absorb it (absorb=, --absorb), or group the rows by it (groups=)."
        )
