"""Formatting of numbers, lists and names for display."""

import math
import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby

_CONTROL_CHARACTER_PATTERN = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_DECIMAL_PATTERN = re.compile(r"-?\d+\.\d+")
_ASCII_FALLBACKS = str.maketrans("−–≈·×─━═│…√σ²≤≥", "--~*x--=|_vs2<>")


def format_number(value: float, digits: int = 3) -> str:
    """Format `value` to `digits` significant digits, without rounding its integer part below 1e10."""
    if math.isnan(value):
        return "–"
    if math.isinf(value):
        return "inf" if value > 0 else "-inf"
    if value == 0:
        return "0"
    magnitude = math.floor(math.log10(abs(float(f"{value:.{digits - 1}e}"))))
    if not -5 < magnitude < 10:
        return f"{value:.{digits - 1}e}"
    return f"{value:,.{max(0, digits - 1 - magnitude)}f}"


def format_compact_number(value: float, digits: int = 3) -> str:
    """Format like `format_number`, without trailing zeros. Use for exact or user-chosen values."""
    mantissa, separator, exponent = format_number(value, digits).partition("e")
    return (mantissa.rstrip("0").rstrip(".") if "." in mantissa else mantissa) + separator + exponent


def format_interval(low: float, high: float, digits: int = 3) -> str:
    """Format an interval, with enough digits (up to 8) to distinguish its endpoints."""
    if math.isnan(low) or math.isnan(high):
        return "–"
    while (
        digits < 8
        and not math.isclose(low, high, rel_tol=1e-12)
        and format_number(low, digits) == format_number(high, digits)
    ):
        digits += 1
    return f"{format_number(low, digits)} to {format_number(high, digits)}"


def format_percent(fraction: float) -> str:
    if math.isnan(fraction):
        return "–"
    return f"{fraction:.1%}" if 0 < abs(fraction) < 0.01 or 0.99 < fraction < 1 else f"{fraction:.0%}"


def format_count(count: float, noun: str, plural: str = "") -> str:
    return f"{format_compact_number(count, 6)} {noun if count == 1 else plural or noun + 's'}"


def format_list(items: Sequence[object], max_items: int = 6, conjunction: str = "and") -> str:
    """Join `items` as "a, b and c". Two or more items beyond `max_items` are replaced by their count."""
    words = [str(item) for item in items[: max_items + 1]]
    if len(items) > max_items + 1:
        words[max_items:] = [f"{len(items) - max_items:,} more"]
    return "".join(words) if len(words) < 2 else f"{', '.join(words[:-1])} {conjunction} {words[-1]}"


def format_within_clause(factors: Sequence[str]) -> str:
    """Return " within a and b" for the absorbed `factors`, or "" if there are none."""
    return f" within {format_list(factors)}" if factors else ""


def capitalise_first_letter(text: str) -> str:
    return text[:1].upper() + text[1:]


def choose_plural_form(items: Sequence[object], singular: str, plural: str) -> str:
    """Return the word form that agrees in number with `items`."""
    return singular if len(items) == 1 else plural


def escape_control_characters(text: str) -> str:
    """Escape control and bidirectional characters, so that a terminal does not interpret them."""
    return _CONTROL_CHARACTER_PATTERN.sub(lambda match: match.group().encode("unicode_escape").decode(), text)


def sanitize_for_stdout(text: str) -> str:
    """Replace the characters that standard output's encoding, such as cp1252, cannot represent."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    if encoding.lower().startswith("utf"):
        return text
    replacements = {
        ord(character): _ASCII_FALLBACKS.get(ord(character), character)
        for character in set(text)
        if not character.encode(encoding, "ignore")
    }
    return text.translate(replacements).encode(encoding, "backslashreplace").decode(encoding)


def format_linear_combination(
    terms: Sequence[tuple[str, float]], format_value: Callable[[float], str], max_terms: int = 12, constant: float = 0.0
) -> str:
    """Format (name, coefficient) `terms` as an expression such as `a − 2·b + 5`."""
    parts = [
        (value, name if abs(value) == 1 else f"{format_value(abs(value))}·{name}") for name, value in terms[:max_terms]
    ]
    if len(terms) > max_terms:
        parts.append((1.0, f"({format_count(len(terms) - max_terms, 'more term')})"))
    if constant or not parts:
        parts.append((constant, format_value(abs(constant))))
    text = " ".join(f"{'−' if value < 0 else '+'} {part}" for value, part in parts)
    return text[2:] if text[0] == "+" else "−" + text[2:]


def format_p_value(value: float) -> str:
    return "<0.001" if value < 0.001 else format_number(value, 2)


def normalize_numeric_name(name: str) -> str:
    """Strip trailing decimal zeros from a numeric name, so that the wavelength "900.0" becomes "900"."""
    return name.rstrip("0").removesuffix(".") if name[-1:] == "0" and _DECIMAL_PATTERN.fullmatch(name) else name


def normalize_name(name: str) -> str:
    """Return a key for `name` that ignores case, Unicode composition, outer spaces and trailing decimal zeros."""
    return normalize_numeric_name(unicodedata.normalize("NFC", name).strip().casefold())


def format_near_one(value: float, digits: int = 3) -> str:
    """Format a correlation or an R² with enough decimals to show that it is not 1."""
    digits = next((decimals for decimals in range(digits, 12) if abs(round(value, decimals)) < 1), 0)
    return f"{value:.{digits}f}"


def format_integer_ranges(numbers: Sequence[int]) -> str:
    """Format `numbers` with consecutive runs collapsed, as in "3, 7–12, 15"."""
    runs = ([number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return ", ".join(f"{run[0]}–{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs)


def deduplicate_labels(labels: Mapping[str, str]) -> dict[str, str]:
    """Return `labels`, with each duplicated label replaced by its key."""
    label_counts = Counter(labels.values())
    return {key: key if label_counts[label] > 1 else label for key, label in labels.items()}
