"""Options and hints for reading a table."""

import os
import re
from typing import Any

from collinea.options import Options, ReadingOptions, require_accepted_options, validate_option
from collinea.text import normalize_name

PathLike = str | os.PathLike[str]
MISSING_SPELLINGS = ("na", "n/a", "#n/a", "nan", "null", "<na>", "\\n")
"""The default spellings of a missing value in any column of a file, in lower case."""
ASSUMED_DECIMAL_POINT = "?"
"""The decimal mark of a column of cells like 1.500, where nothing in its table shows which is meant."""


class ReadOptions(Options):
    """The `ReadingOptions`, and what the other options imply."""

    expected_columns: frozenset[str] = frozenset()
    """Normalised names expected in the header. They distinguish it from a title, and the data sheet from others."""
    text_columns: frozenset[str] = frozenset()
    """Normalised names of the columns to read as text, so that 007 stays 007."""
    should_keep_rows = False
    """Whether to keep every row that could be data, so that predictions align with the input rows."""

    @staticmethod
    def from_options(options: Options) -> ReadOptions:
        # These are only hints. A formula is parsed once the table's names are known.
        target = options.target if isinstance(options.target, str) else ""
        left_side = target.partition("~")[0] if "~" in target else ""
        expected_names = (target, left_side.strip("` "), *re.findall(r"[^\W\d][\w.]*", left_side))
        label_columns = [*options.categorical, *re.findall(r"\bC\(\s*`?(.*?)`?\s*\)", target)]
        absorbed = [*(options.absorb or ()), *re.split(r"[+^]", target.partition("|")[2])]
        for name in (name for name in (options.groups, *absorbed) if isinstance(name, str) and name):
            label_columns += [name, *(part.strip("` ()") for part in name.split(":"))]
        return ReadOptions(
            **options.select_groups(ReadingOptions),
            expected_columns=frozenset(map(normalize_name, filter(None, expected_names))),
            text_columns=frozenset(map(normalize_name, label_columns)),
        )

    @staticmethod
    def from_keywords(keywords: dict[str, Any]) -> ReadOptions:
        require_accepted_options(keywords, ReadingOptions.__annotations__, "Reading new rows")
        return ReadOptions(**{name: validate_option(name, value) for name, value in keywords.items()})
