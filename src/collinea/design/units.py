"""Consistency checks on the units and decimal marks of batches, or of training rows and new rows."""

from collections.abc import Mapping

from collinea.errors import InputError
from collinea.io.read_options import ASSUMED_DECIMAL_POINT


def merge_units(current: Mapping[str, str], previous: Mapping[str, str]) -> dict[str, str]:
    """Merge two mappings from column name to unit. Raise `InputError` if they conflict.

    The empty unit denotes plain numbers that cannot be percentages. It is compatible with every unit except `%`, which
    rescales the number.
    """
    for name in current.keys() & previous.keys():
        current_unit, previous_unit = current[name], previous[name]
        if current_unit != previous_unit and ((current_unit and previous_unit) or "%" in (current_unit, previous_unit)):
            current_text, previous_text = (
                f"is in {unit!r}" if unit else "has bare numbers" for unit in (current_unit, previous_unit)
            )
            previous_text = previous_text.replace("is in", "was in", 1).replace("has bare", "had bare", 1)
            advice = (
                "Write it the same way in both: 12% is read as 0.12."
                if "%" in (current_unit, previous_unit)
                else "Convert it."
            )
            raise InputError(f"Column {name!r} {current_text} here, but {previous_text} before. {advice}")
    return {name: current.get(name) or previous.get(name, "") for name in (*previous, *current)}


def merge_decimal_marks(current: Mapping[str, str], previous: Mapping[str, str]) -> dict[str, str]:
    """Merge two mappings from decimal mark to an example column. Raise if a comma conflicts with an assumed point."""
    marks = {**previous, **current}
    if "," in marks and ASSUMED_DECIMAL_POINT in marks:
        raise InputError(
            f"Column {marks[ASSUMED_DECIMAL_POINT]!r} has numbers like 1.500, and other rows have "
            "decimal commas, so the point "
            "could separate thousands. Say which is the decimal mark: --decimal . or --decimal , (decimal= in Python)."
        )
    return marks
