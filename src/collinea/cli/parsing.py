"""Parsing of flag text into the library's option values."""

import re
from dataclasses import fields
from typing import Any

from collinea.errors import InputError, require_choice
from collinea.options import OPTION_DECLARATIONS, MissingCodes
from collinea.remedies.base import Remedy
from collinea.remedies.prior import Prior
from collinea.remedies.reductions import Combine, Drop
from collinea.remedies.registry import REMEDIES_BY_NAME
from collinea.remedies.total_least_squares import TotalLeastSquares

_METHODS = (*REMEDIES_BY_NAME, "drop", "combine", "prior", "tls")


def parse_names(flag_values: list[str] | None) -> list[str]:
    """Return the names in a repeated or comma-separated flag. Backticks quote a name that contains a comma."""
    items = [
        item[1:-1] if item.startswith("`") and item.endswith("`") else item.split(",") for item in flag_values or ()
    ]
    return [name.strip() for item in items for name in ([item] if isinstance(item, str) else item) if name.strip()]


def parse_missing_codes(flag_values: list[str]) -> MissingCodes:
    """Parse --na-values: `-999,n.d.` applies to every column, and `region=` or `age=0,99` to one."""
    global_codes: list[str] = []
    codes_by_column: dict[str, tuple[str, ...]] = {}
    for item in flag_values:
        name, separator, values = item.rpartition("=")
        if separator and name:
            codes_by_column[name.strip("` ")] = (*codes_by_column.get(name.strip("` "), ()), *parse_names([values]))
        else:
            global_codes += parse_names([item])
    return MissingCodes(tuple(global_codes), codes_by_column)


def parse_number_or_text(text: str | None) -> Any:
    for number_type in (int, float) if text is not None else ():
        try:
            return number_type(text)  # type: ignore[arg-type]
        except ValueError:
            continue
    return text


def parse_options(flags: dict[str, Any]) -> dict[str, Any]:
    """Convert the flags that were given to a verb's options. An option's metavar selects its parser."""
    parsers: dict[str | None, Any] = {
        "NAMES": parse_names, "[NAME=]VALUES": parse_missing_codes, "FOLDS": parse_number_or_text,
        "SHARE|FILE": parse_number_or_text, "NAME=LEVEL": _parse_reference_levels,
    }  # fmt: skip
    metavars = {name: OPTION_DECLARATIONS[name][1].metavar for name in flags.keys() & OPTION_DECLARATIONS.keys()}
    options = {name: parsers.get(metavars.get(name), lambda text: text)(value) for name, value in flags.items()}
    return {"errors" if name == "std_errors" else name: value for name, value in options.items()}


def _parse_reference_levels(flag_values: list[str]) -> dict[str, str]:
    """Parse NAME=LEVEL pairs at the first "=", since a level such as <=5 may contain one."""
    pairs = [item.partition("=") for item in flag_values]
    if not all(name and level for name, _, level in pairs):
        raise InputError("--reference takes a factor and a level, as in --reference region=west. Repeat it for more.")
    return {name.strip("` "): level.strip() for name, _, level in pairs}


def _parse_numbers(text: str) -> Any:
    values = [parse_number_or_text(part) for part in text.split(",")]
    return values if len(values) > 1 else values[0]


def _parse_bounds(flag_values: list[str]) -> Any:
    pairs = [item.strip().rpartition("=") for text in flag_values for item in re.findall("(?:`[^`]*`|[^,])+", text)]
    by_name = {name.strip("` "): parse_number_or_text(value) for name, _, value in pairs}
    if len(by_name) < len(pairs) or ("" in by_name and len(pairs) > 1) or str in map(type, by_name.values()):
        raise InputError("A bound is one number for all columns, or NAME=NUMBER once for each of some.")
    return by_name.get("", by_name)


def parse_assignments(flag: str, flag_values: list[str], example: str) -> dict[str, str]:
    pairs = [item.rpartition("=") for item in flag_values]
    if not pairs or not all(name and value for name, _, value in pairs):
        raise InputError(f"{flag} takes a name and a value, as in {flag} '{example}'. Repeat the flag for more.")
    return {name.strip(): value.strip() for name, _, value in pairs}


def parse_remedy(method: str, flags: dict[str, Any]) -> Remedy:
    """Build the remedy for --method, consuming `flags`. A flag that does not apply to the method is an error."""
    require_choice("--method", method, _METHODS)
    if method == "ols":  # the default, which these two flags override
        method = "prior" if "prior" in flags else "tls" if "errors" in flags else method
    remedy: Remedy
    if method == "prior":
        remedy = Prior(
            {
                name: _parse_numbers(text)
                for name, text in parse_assignments("--prior", flags.pop("prior", []), "a=1,0.5").items()
            }
        )
    elif method == "tls":
        errors = parse_assignments("--errors", parse_names(flags.pop("errors", [])), "a=0.1")
        remedy = TotalLeastSquares({name: parse_number_or_text(text) for name, text in errors.items()})
    else:
        remedy_type = type(REMEDIES_BY_NAME.get(method, REMEDIES_BY_NAME["ols"]))
        parsers = {
            "lam": _parse_numbers,
            "k": _parse_numbers,
            "keep": parse_names,
            "lower": _parse_bounds,
            "upper": _parse_bounds,
        }
        parameters = {field.name: flags.pop(field.name) for field in fields(remedy_type) if field.name in flags}
        remedy = remedy_type(
            **{name: parsers[name](value) if name in parsers else value for name, value in parameters.items()}  # type: ignore[operator]
        )
    if method == "combine" or "combine" in flags:
        remedy = Combine(parse_assignments("--combine", flags.pop("combine", []), "size=a+b"), then=remedy)
    if method == "drop" or flags.keys() & {"drop", "max_vif"}:
        columns, protect = parse_names(flags.pop("drop", None)), parse_names(flags.pop("protect", None))
        remedy = Drop(*columns, then=remedy, protect=protect, max_vif=flags.pop("max_vif", 10.0))
    for flag in flags:
        raise InputError(f"--{flag.replace('_', '-')} does not apply to --method {method}.")
    return remedy
