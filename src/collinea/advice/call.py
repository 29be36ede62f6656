"""Generation of the `cl.fit(...)` call that applies the advice with the user's data options."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any

import numpy as np

from collinea.options import PER_ROW_OPTIONS, MissingCodes
from collinea.remedies.base import Remedy, Trait
from collinea.remedies.least_squares import LeastSquares
from collinea.remedies.reductions import Drop

RUNTIME_OPTIONS = ("threads", "progress")


@dataclass(frozen=True)
class FitCall:
    """The user's target and options, as Python source code."""

    target: str
    """Empty if the data define their own target."""
    options: dict[str, str]
    """Source code by option name. An array of per-row values is represented by a variable named after the option."""

    @staticmethod
    def from_arguments(target: Any, options: Mapping[str, Any]) -> FitCall:
        given_options = {
            name: value for name, value in options.items() if value is not None and name not in RUNTIME_OPTIONS
        }
        return FitCall(
            "" if target is None else _format_argument("y", target),
            {name: _format_argument(name, value) for name, value in given_options.items()},
        )

    def format_code(self, remedy: Remedy, option_overrides: Mapping[str, Any]) -> str:
        """Return the source of a `cl.fit` call for `remedy`, with its applicable options and `option_overrides`."""
        options = {name: text for name, text in self.options.items() if is_option_applicable(remedy, name)}
        options |= {name: _format_literal(value) for name, value in option_overrides.items()}
        remedy_argument = ("" if self.target else "remedy=") + _format_literal(remedy)
        remedy_arguments = [] if remedy == LeastSquares() else [remedy_argument]
        arguments = ["data", *filter(None, [self.target]), *remedy_arguments, *(f"{k}={v}" for k, v in options.items())]
        return f"cl.fit({', '.join(arguments)})"


def is_option_applicable(remedy: Remedy, option: str) -> bool:
    """Return whether `option` applies to `remedy`. Only "errors", "cv" and "rule" depend on the remedy."""
    if option == "errors":
        return bool(remedy.traits & (Trait.HAS_VALID_P_VALUES | Trait.CHANGES_COLUMNS | Trait.REDUCES_BIAS))
    return option not in ("cv", "rule") or remedy.parameter.is_tuned


def get_changed_parameters(remedy: Remedy) -> dict[str, Any]:
    """Return the parameters that differ from their defaults, with the keyword-only ones last."""
    ordered_fields = sorted(fields(remedy), key=lambda field: field.kw_only is True)
    return {field.name: value for field in ordered_fields if (value := getattr(remedy, field.name)) != field.default}


def _format_literal(value: Any) -> str:
    """Return source code that evaluates to exactly `value`, and needs no import but `collinea as cl`."""
    match value:
        case Remedy():
            parameters = get_changed_parameters(value)
            arguments = list(map(_format_literal, parameters.pop("columns", ()) if isinstance(value, Drop) else ()))
            arguments += [f"{name}={_format_literal(parameter)}" for name, parameter in parameters.items()]
            prefix = "cl." if type(value).__module__.startswith("collinea.") else ""
            return f"{prefix}{type(value).__name__}({', '.join(arguments)})"
        case np.generic():
            return _format_literal(value.item())
        case os.PathLike():
            return repr(os.fspath(value))
        case float() if not math.isfinite(value):
            return f"float('{value}')"
        case Mapping():
            items = (f"{_format_literal(key)}: {_format_literal(item)}" for key, item in value.items())
            return f"{{{', '.join(items)}}}"
        case tuple() | list():
            return f"[{', '.join(map(_format_literal, value))}]"
    return repr(value)


def _format_argument(name: str, value: Any) -> str:
    """Return a literal for `value`, or `name` as a placeholder variable if `value` holds data such as an array."""
    if isinstance(value, MissingCodes):
        return _format_literal(value.codes_by_column or value.global_codes)
    is_name_list = (
        isinstance(value, tuple)
        and name not in ("y", *PER_ROW_OPTIONS)
        and all(isinstance(item, str) for item in value)
    )
    is_scalar = isinstance(value, str | Real | np.bool_ | os.PathLike)
    return _format_literal(value) if is_scalar or is_name_list or name == "reference" else name
