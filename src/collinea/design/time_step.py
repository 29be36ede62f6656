"""The interval that `lag` and `diff` step by. It is learned once, from the training rows."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from collinea.core.arrays import FloatArray
from collinea.text import format_compact_number, format_count, format_list

type TimeUnit = Literal["number", "microsecond", "day", "month", "observation"]

EVERY_WEEKDAY, BUSINESS_DAYS = "1111111", "1111100"
MIN_TOLERANCE, MAX_TOLERANCE = 0.02, 0.45
"""Bounds on the distance between an earlier time and the time that a lag looks for, as fractions of one step."""
_MAX_RELATIVE_DEVIATION = 0.15
"""An interval this close to a whole number of steps is on the grid, as 28 to 31 days are, or rounded twelfths."""
_MIN_ON_GRID_FRACTION = 0.9
_MIN_ONE_STEP_FRACTION, _MIN_OCCUPANCY = 0.8, 0.55
"""Evenly spaced times have this fraction of intervals of one step, or else fill this fraction of their grid."""
_MICROSECONDS_PER_SECOND = 1e6
_WEEKDAY_NAMES = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")


@dataclass(frozen=True)
class TimeStep:
    unit: TimeUnit
    """`"observation"` is for unevenly spaced times, where one step leads to the previous time."""
    size: float = 1.0
    """The length of a step, in `unit`s."""
    tolerance: float = MIN_TOLERANCE
    """The allowed error of one step, as a fraction of `size`."""
    weekdays: str = EVERY_WEEKDAY
    """For the unit `"day"`: a digit for each of Monday to Sunday, which is 1 if that day counts."""
    schedule: tuple[float, ...] = ()
    """For the unit `"observation"`: the sorted times that the groups of a panel share. A group can miss one."""
    date_format: str | None = None
    """The format by which the training times were read from text or digits."""
    time_zone: str | None = None
    """The zone in which days and months are counted."""

    @property
    def is_valid(self) -> bool:
        """Whether a step that was loaded from a file can be used."""
        is_week = len(self.weekdays) == 7 and set(self.weekdays) in ({"1"}, {"0", "1"})
        return is_week and self.size > 0 and self.tolerance >= 0 and list(self.schedule) == sorted(self.schedule)

    def format_description(self, column: str) -> str:
        """Return the ledger's sentence on how lags step through the time `column`."""
        if self.unit == "observation":
            previous = "the groups' previous common time" if self.schedule else "the previous row in time order"
            return f"The times in {column} are unevenly spaced, so one step of lag and diff goes to {previous}."
        if self.unit == "number":
            length = format_compact_number(self.size, 6)
        elif self.unit == "microsecond":
            length = format_count(self.size / _MICROSECONDS_PER_SECOND, "second")
        else:
            length = format_count(self.size, self.unit if self.weekdays == EVERY_WEEKDAY else "business day")
            if self.weekdays not in (EVERY_WEEKDAY, BUSINESS_DAYS):
                day_names = [name for name, digit in zip(_WEEKDAY_NAMES, self.weekdays) if digit == "1"]
                length = f"{format_count(self.size, 'day')}, counting only {format_list(day_names, 7)},"
        return f"One step of lag and diff is {length} in {column}."


def estimate_step_size(intervals: FloatArray) -> tuple[float, float] | None:
    """Return the size and the tolerance of the step whose multiples the `intervals` are, or None if there is none."""
    if not len(intervals) or not intervals.min() > 0:
        return None
    short_interval = np.quantile(intervals, 1 - _MIN_ON_GRID_FRACTION, method="lower")
    is_one_step = np.abs(intervals / short_interval - 1) <= MAX_TOLERANCE
    size = float(np.median(intervals[is_one_step]))
    multiples = np.maximum(np.rint(intervals / size), 1)
    deviations = np.abs(intervals / size - multiples)
    is_on_grid = deviations <= _MAX_RELATIVE_DEVIATION
    is_dense = np.mean(multiples == 1) >= _MIN_ONE_STEP_FRACTION or 1 / multiples.mean() >= _MIN_OCCUPANCY
    if not is_dense or is_on_grid.mean() < _MIN_ON_GRID_FRACTION:
        return None
    size = float(intervals[(multiples == 1) & is_on_grid].mean())
    deviations = np.abs(intervals / size - 1)
    return size, min(MIN_TOLERANCE + float(deviations[deviations <= MAX_TOLERANCE].max()), MAX_TOLERANCE)
