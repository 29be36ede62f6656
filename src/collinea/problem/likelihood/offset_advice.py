"""Advice on the scale of an offset, for error messages."""

import re

from collinea.formulas.syntax import quote_name
from collinea.formulas.terms import TermComponent


def is_logarithm(offset: TermComponent) -> bool:
    return offset.kind == "expression" and re.search(r"\b(log\w*|ln)\(", offset.source) is not None


def describe_offset_scale(offset: TermComponent) -> str:
    """Return advice for a fit that fails or is implausible with this offset."""
    advice = f"The offset {offset.label!r} is added to the linear predictor as it is"
    if is_logarithm(offset):
        return f"{advice}, so check it for extreme values."
    expression = offset.source if offset.kind == "expression" else quote_name(offset.source)
    return f"{advice}. If it is an exposure, give its logarithm, as in offset={f'log({expression})'!r}."


def append_offset_advice(message: str, offset: TermComponent | None) -> str:
    return message if offset is None else f"{message} {describe_offset_scale(offset)}"
