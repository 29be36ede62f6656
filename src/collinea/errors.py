"""The exceptions raised for invalid input, and the validators that all layers share."""

import difflib
import math
from collections.abc import Collection, Sequence
from numbers import Integral, Real

from collinea.text import format_list


class InputError(ValueError):
    """The data or an option cannot be used. The message names the cause and says what to try."""


class EmptyFileError(InputError):
    """A file with no rows, which is harmless as one partition among many."""


class NeedsRowsError(InputError):
    """The operation needs all rows in memory, and cannot run on a stream."""

    @staticmethod
    def from_reason(reason: str, alternative: str) -> NeedsRowsError:
        return NeedsRowsError(f"{reason}. Give one file, without stream=True, or a table in memory; or {alternative}.")


def build_unknown_name_error(name: object, known_names: Collection[str], noun: str = "column") -> InputError:
    """Return the error for an unknown `name`, which suggests the closest of `known_names` or lists them."""
    names_by_casefold = {candidate.casefold(): candidate for candidate in known_names}
    close_matches = difflib.get_close_matches(str(name).casefold(), names_by_casefold, n=1)
    hint = (
        f"Did you mean {names_by_casefold[close_matches[0]]!r}?"
        if close_matches
        else f"The choices are {format_list(list(known_names), 12)}."
    )
    return InputError(f"There is no {noun} named {name!r}. {hint}")


def require_choice(option: str, value: object, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{option} must be {format_list([repr(c) for c in choices], 12, 'or')}, not {value!r}.")


def require_count(option: str, value: object, minimum: int = 1) -> int:
    """Return `value` as an int, or raise `InputError` unless it is an integer of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"{option} must be a whole number of at least {minimum}, not {value!r}.")
    return int(value)


def require_number(
    option: str, value: object, low: float = -math.inf, high: float = math.inf, *, strict: bool = False
) -> float:
    """Return `value` as a float, or raise `InputError` unless it is finite and from `low` to `high`.

    `strict` excludes both bounds.
    """
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not (math.isfinite(number) and (low < number < high if strict else low <= number <= high)):
        if math.isfinite(high):
            bounds = f" between {low:g} and {high:g}"
        elif math.isfinite(low):
            bounds = f" above {low:g}" if strict else f" of at least {low:g}"
        else:
            bounds = ""
        raise InputError(f"{option} must be a finite number{bounds}, not {value!r}.")
    return number
