"""Parsing of formatted numbers, such as 1,234.5, 1.234,5, $12, 8%, (40) and 12 kg."""

import re
from collections.abc import Iterable
from functools import cache

import polars as pl

from collinea.io.read_options import MISSING_SPELLINGS

_MISSING_NUMBER_SPELLINGS = (
    *MISSING_SPELLINGS,
    "none",
    "nil",
    "missing",
    "n.a.",
    "nat",
    "-",
    "--",
    "–",
    "—",
    ".",
    "..",
    "?",
    ":",
)
MISSING_NUMBER_PATTERN = (
    rf"(?i)^(?:{'|'.join(map(re.escape, _MISSING_NUMBER_SPELLINGS))}|#[a-z/0_]+[!?]|#getting_data)?$"
)
"""The spellings of a missing number. A spreadsheet's errors, such as #DIV/0!, are among them."""

_CURRENCY_PATTERN = r"(?:US|R|[AC])?\p{Sc}"
_NUMBER_PREFIX_PATTERN = r"^\s*(?:[^A-Za-z\s]|[A-Z]{1,2}[^\w\s])"
"""A prefilter that rejects most text before the full number pattern is applied."""
_ACCOUNTING_ZERO_PATTERN = rf"^(?:({_CURRENCY_PATTERN}) *-|- *({_CURRENCY_PATTERN}))$"
_DIGIT_PATTERN, _PLAIN_NUMBER_PATTERN, _IDENTIFIER_PATTERN = map(
    re.compile, (r"\d", r"-?[0-9]+(\.[0-9]+)?", r"[A-Za-z]\w*$")
)
"""Prefilters that classify common cells without the full number pattern."""
_UNIT_SYMBOL_PATTERN = rf"^(?:%|{_CURRENCY_PATTERN})$"
_MANTISSA_PATTERNS = {
    ".": r"(?:\d+|[1-9]\d{0,2}(?:(?:,\d{2,3})*,\d{3}|(?:['’ ]\d{3})+))(?:\.\d*)?|\.\d+",
    ",": r"(?:\d+|[1-9]\d{0,2}(?:[.'’ ]\d{3})+)(?:,\d+)?|,\d+",
}
_NUMBER_PATTERNS = {
    mark: rf"^(?P<open>\()?(?P<sign>[-+−–])? ?(?P<currency>{_CURRENCY_PATTERN})? ?(?P<late_sign>[-+−–(])?"
    rf"(?P<digits>{digits})(?:[eE](?P<exponent>[-+]?\d+))? ?"
    rf"(?P<unit>%|{_CURRENCY_PATTERN}|[\p{{L}}°][\p{{L}}°/23.]{{0,7}})?(?P<end>[-)])?$"
    for mark, digits in _MANTISSA_PATTERNS.items()
}


def parse_numbers(text: pl.Series, decimal_mark: str) -> pl.DataFrame:
    """Parse `text` with `decimal_mark`, and return a frame with one row per cell.

    Its columns are `value` (null if the cell is not a number), `unit`, and `grouped` (has thousands separators).
    """
    value = (text if decimal_mark == "." else text.str.replace_many([",", "."], [".", "?"])).cast(
        pl.Float64, strict=False
    )
    parsed = {"value": value, "unit": pl.Series([None], dtype=pl.String), "grouped": pl.Series([False])}
    parsed |= {name: parsed[name].new_from_index(0, len(text)) for name in ("unit", "grouped")}
    if value.count() < text.count() and len(
        formatted_indices := (value.is_null() & text.str.contains(_NUMBER_PREFIX_PATTERN)).arg_true()
    ):
        fields = text.gather(formatted_indices).str.normalize("NFKC").str.strip_chars()
        fields = fields.str.replace(_ACCOUNTING_ZERO_PATTERN, "${1}0${2}").str.extract_groups(
            _NUMBER_PATTERNS[decimal_mark]
        )
        for column in fields.struct.unnest().select(**_build_number_expressions(decimal_mark)):
            parsed[column.name].scatter(formatted_indices, column)
    return pl.DataFrame(parsed)


@cache
def _build_number_expressions(decimal_mark: str) -> dict[str, pl.Expr]:
    digits, currency, unit = pl.col("digits"), pl.col("currency"), pl.col("unit")
    mantissa = digits.str.replace_all(rf"[^\d{decimal_mark}]", "").str.replace(",", ".", literal=True)
    # Shifting the exponent reads 12.3% as exactly the number 0.123.
    exponent = pl.col("exponent").fill_null("0").cast(pl.Int64, strict=False) - 2 * unit.eq_missing("%")
    magnitude = pl.format("{}e{}", mantissa, exponent).cast(pl.Float64, strict=False)
    signs = pl.concat_str("open", "sign", "late_sign", "end", ignore_nulls=True)
    value = pl.when(signs.is_in(["", "+"])).then(magnitude).when(signs.is_in(["-", "−", "–", "()"])).then(-magnitude)
    return {
        "value": pl.when(currency.is_null() | unit.is_null()).then(value),
        "unit": pl.coalesce(currency, unit),
        "grouped": digits.str.contains(rf"[^\d{decimal_mark}]"),
    }


def is_number(text: pl.Series, any_unit: bool = False) -> pl.Series:
    """Return a mask of the cells that parse as numbers with either decimal mark.

    Trailing letters count as a unit only if all numbers have the same ones, or with `any_unit`.
    """
    parsed = parse_numbers(text, ".")
    if parsed["value"].count() < text.count() and text.str.contains(",", literal=True).any():
        parsed = parsed.update(parse_numbers(text.set(parsed["value"].is_not_null(), None), ","))
    is_valid, unit = parsed["value"].is_not_null(), parsed["unit"]
    if any_unit or not unit.count() or unit.filter(is_valid).n_unique() == 1:
        return is_valid
    return is_valid & unit.str.contains(_UNIT_SYMBOL_PATTERN).fill_null(True)


def find_numeric_cells(cells: Iterable[str], any_unit: bool = False) -> set[str]:
    """Return the `cells` that are numbers and cannot be names. `inf` is excluded, as is `1A` unless `any_unit`."""
    candidates = {cell for cell in cells if _DIGIT_PATTERN.search(cell) and not _IDENTIFIER_PATTERN.match(cell)}
    plain_numbers = set(filter(_PLAIN_NUMBER_PATTERN.fullmatch, candidates))
    if plain_numbers == candidates:
        return plain_numbers
    text = pl.Series(["0", *candidates], dtype=pl.String)
    return set(text.filter(is_number(text, any_unit)))


def detect_decimal_marks(text: pl.Series) -> tuple[set[str], int | None]:
    """Return the decimal marks that some cell requires, and the index of the first ambiguous cell or None."""
    marked_indices = text.str.contains(r"\d[.,]|[.,]\d").fill_null(False).arg_true()
    if marked_indices.is_empty():
        return set(), None
    point_values, comma_values = (
        parse_numbers(text.gather(marked_indices), decimal_mark)["value"] for decimal_mark in ".,"
    )
    detected_marks = {
        decimal_mark
        for decimal_mark, values, other_values in ((".", point_values, comma_values), (",", comma_values, point_values))
        if other_values.filter(values.is_not_null()).has_nulls()
    }
    return detected_marks, next(iter(marked_indices.filter(point_values != comma_values)), None)
