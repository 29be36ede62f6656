"""The response specification: the family, the event of a binary target, and the offset."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from collinea.core.arrays import FloatArray
from collinea.errors import InputError
from collinea.families import FAMILIES, infer_family
from collinea.formulas.terms import TermComponent
from collinea.ledger import LedgerEntry
from collinea.text import format_list

_MAX_LOWEST_COUNT, _MIN_COUNT_SKEWNESS = 5, 0.15
"""Event counts have a small minimum and are right-skewed. Prices, ages and most scores do not meet both criteria."""


@dataclass(frozen=True)
class TargetValues:
    """Up to three distinct target values, which identify a constant or binary target. Batches merge with `+`."""

    values: tuple[float, ...] = ()
    """All distinct values in ascending order if there are at most two; else the minimum, one other and the maximum."""

    @staticmethod
    def from_array(y: FloatArray) -> TargetValues:
        if not len(y):
            return TargetValues()
        low, high = float(y.min()), float(y.max())
        candidates = next((sample for sample in (y[:8], y) if ((sample > low) & (sample < high)).any()), y[:0])
        return TargetValues(
            tuple(dict.fromkeys([low, *candidates[(candidates > low) & (candidates < high)][:1].tolist(), high]))
        )

    def __add__(self, other: TargetValues) -> TargetValues:
        return TargetValues.from_array(np.array(self.values + other.values))

    def drop_continuous_values(self) -> TargetValues:
        """Keep the two classes of a binary target. Three values are cells of single rows, and are dropped.

        A target without recorded values is treated as continuous, also after a merge.
        """
        return self if len(self.values) <= 2 else TargetValues()


@dataclass(frozen=True)
class Response:
    family: str = "gaussian"
    event: str | None = None
    """The label of the event of a binary target."""
    coding: tuple[float, float] = (0.0, 1.0)
    """The target values that are coded as 0 and as 1."""
    offset: TermComponent | None = None
    is_family_explicit: bool = False
    """Whether the user named the family."""

    @property
    def coding_range(self) -> float:
        return abs(self.coding[1] - self.coding[0])

    @property
    def is_untransformed(self) -> bool:
        return self.offset is None and self.coding == (0, 1)

    def encode_outcome(self, y: FloatArray, target_name: str) -> FloatArray | None:
        """Return `y` on the scale of the likelihood, or None for the Gaussian family. Raise on a value out of range."""
        family = FAMILIES[self.family]
        if family.is_gaussian:
            return None
        outcome = (y - self.coding[0]) / (self.coding[1] - self.coding[0]) + 0.0
        for value in y[family.is_out_of_range(outcome) | ((self.coding != (0, 1)) & (outcome > 0) & (outcome < 1))][:1]:
            raise InputError(
                f"The {family} family takes {family.response_description}, "
                f"but the target {target_name!r} has {value:g}."
            )
        return outcome


@dataclass(frozen=True)
class TargetMetadata:
    """The target's name and labelling, as declared by the table or the formula."""

    name: str
    labels: dict[float, str] = field(default_factory=dict)
    """The label of each numeric target value."""
    is_binary_encoded: bool = False
    """Whether the target had two labels and is already coded with the event as 1."""
    is_categorical: bool = False
    """Whether its numbers were declared to be classes, by `C(name)`."""


def build_response(
    target: TargetMetadata, target_values: TargetValues, options: Any, offset: TermComponent | None
) -> Response:
    return (
        replace(
            _resolve_family_and_coding(target, target_values, options),
            offset=offset,
            is_family_explicit=options.family is not None,
        )
        if target.name
        else Response()
    )


def _resolve_family_and_coding(target: TargetMetadata, target_values: TargetValues, options: Any) -> Response:
    """Return the requested or inferred family, with the event and the 0/1 coding of a binary target."""
    values, requested_family = target_values.values, options.family
    if target.is_categorical and len(values) > 2:
        raise InputError(
            f"The target {target.name!r} is a factor with more than two classes, and a logistic model takes two. "
            "Merge classes, or keep the rows of two."
        )
    family = FAMILIES[requested_family] if requested_family else infer_family(len(values))
    if options.event is not None and not target.is_binary_encoded and (not family.has_classes or len(values) != 2):
        raise InputError(f"event is for a binomial target with two values, and {target.name!r} is not modelled as one.")
    if family.is_gaussian or not values:
        return Response(str(family))
    if len(values) == 1 and (family.has_classes or options.offset is None or not values[0]):
        raise InputError(
            f"The target {target.name!r} is constant ({values[0]:g} in every row), so there is nothing to explain."
        )
    if not family.has_classes or len(values) > 2:
        Response(str(family)).encode_outcome(np.array(values), target.name)
        return Response(str(family))
    if 0 < values[0] < values[1] < 1 and requested_family and options.event is None:  # two shares
        return Response(str(family))
    names = [target.labels.get(value, f"{value:.15g}") for value in values]
    event_index = (
        1
        if options.event is None or target.is_binary_encoded
        else find_event_index(names, options.event, target.name, values)
    )
    return Response(str(family), names[event_index], (values[1 - event_index], values[event_index]))


def find_event_index(names: list[str], event: Any, target_name: str, values: tuple[float, ...] = ()) -> int:
    """Return the index of `event` among the labels `names` or, failing that, among the numeric `values`."""
    text = str(event).strip()
    for normalize in (str, str.casefold, lambda name: name.removesuffix(".0")):
        if len(matches := [i for i, name in enumerate(names) if normalize(name) == normalize(text)]) == 1:
            return matches[0]
    number_text = {"true": "1", "false": "0"}.get(text.casefold(), text.removesuffix(".0"))
    if matches := [i for i, value in enumerate(values) if f"{value:.15g}" == number_text]:
        return matches[0]
    raise InputError(
        f"event must be {format_list(list(map(repr, names)), 2, 'or')}, which {target_name!r} holds, not {event!r}."
    )


def describe_response(target: TargetMetadata, response: Response) -> list[LedgerEntry]:
    entries = []
    if response.event is not None:
        text = f"The event is {target.name} = {response.event}."
        if not response.is_family_explicit:
            text += " With two values the model is logistic; for a linear one, give family='gaussian'."
        entries.append(LedgerEntry("recoded", text, (target.name,)))
    if response.offset:
        entries.append(LedgerEntry("read", f"The offset is {response.offset.label}.", tuple(response.offset.columns)))
    return entries


def is_count_like(y: FloatArray) -> bool:
    """Return whether `y` resembles counts: right-skewed non-negative integers with a small minimum, and not binary."""
    if (
        y.min() < 0
        or y.min() > _MAX_LOWEST_COUNT
        or (y != np.rint(y)).any()
        or len(TargetValues.from_array(y).values) < 3
    ):
        return False
    return bool(np.mean((y - y.mean()) ** 3) > _MIN_COUNT_SKEWNESS * y.std() ** 3)
