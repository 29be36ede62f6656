"""Finding each row's earlier rows, for `lag` and `diff`."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import numpy as np
import polars as pl

from collinea.core.arrays import FloatArray, IntArray
from collinea.core.labels import factorize_keys, find_representative_indices
from collinea.design.time_step import (
    BUSINESS_DAYS,
    EVERY_WEEKDAY,
    MAX_TOLERANCE,
    MIN_TOLERANCE,
    TimeStep,
    estimate_step_size,
)
from collinea.errors import InputError
from collinea.formulas.expressions import LagFunction
from collinea.io.labels import compute_group_keys
from collinea.io.table import Table
from collinea.io.times import Times, read_times

_MIN_DAYS_FOR_CUSTOM_WEEK = 21
"""Over a shorter span, a weekday that never occurs is more likely missing than closed."""
_MIN_WEEKDAY_FREQUENCY = 0.25
"""A weekday counts if it occurs this often, relative to the most frequent one."""
_MIN_LAGGED_FRACTION, _MIN_ADJACENT_FRACTION = 0.25, 2 / 3
"""Of the groups' consecutive rows: those that must be one step apart, or adjacent in a schedule that groups share."""


def build_lag_function(
    table: Table, time: str | None, groups: str | None, step: TimeStep | None
) -> tuple[LagFunction, TimeStep]:
    """Return a function that shifts a column of `table` by a number of steps, and the step that it uses.

    Args:
        table: All rows that a lag may come from.
        time: The name of the time column.
        groups: The name of the column of groups that lags stay within, if there is one.
        step: The step that training learned, or None to learn it from `table`.
    """
    if time is None:
        raise InputError("lag and diff need time= (--time), to say which row comes before which.")
    times, time_zone = _read_times_in_zone(table, time, step)
    is_usable, group_keys = ~np.isnan(times.values), np.zeros(len(table), np.int64)
    if groups is not None:
        group_keys, has_no_group = compute_group_keys(table, groups)
        is_usable &= ~has_no_group
    rows = np.flatnonzero(is_usable)
    rows = rows[np.lexsort((times.values[rows], group_keys[rows]))]
    group_indices = factorize_keys(group_keys[rows])[1]
    _require_distinct_times(table, time, groups, rows, group_indices, times.values[rows])
    if step is None:
        step = _learn_time_step(times, rows, group_indices)
        step = replace(step, date_format=times.date_format, time_zone=time_zone)
    elif len(rows):
        _require_compatible_times(time, times, step)
    positions = _compute_positions(times, rows, group_indices, step)
    is_on_axis = ~np.isnan(positions)
    rows, group_indices, positions = rows[is_on_axis], group_indices[is_on_axis], positions[is_on_axis]
    _require_distinct_times(table, time, groups, rows, group_indices, positions)
    distinct_positions, ranks = _rank_values(positions)
    group_starts = group_indices * (len(distinct_positions) + 1)
    sorted_keys = group_starts + ranks

    @cache
    def find_earlier_rows(step_count: int) -> IntArray:
        """Return the index in `rows` of each row's predecessor `step_count` steps back, or -1."""
        tolerance = step.size * (MIN_TOLERANCE + step_count * (step.tolerance - MIN_TOLERANCE))
        if step_count > 1 and tolerance > MAX_TOLERANCE * step.size:
            # Inexact steps add up to an ambiguous distance, so they are taken one after another.
            first, second = find_earlier_rows(step_count // 2), find_earlier_rows(step_count - step_count // 2)
            return np.where(first >= 0, second[first], -1)
        targets = distinct_positions - step_count * step.size
        lowest_ranks = np.searchsorted(distinct_positions, targets - tolerance)
        # The first row of the same group at or after the target's lower bound. At the latest, that is the row itself.
        candidates = np.searchsorted(sorted_keys, group_starts + lowest_ranks[ranks])
        return np.where(positions[candidates] <= targets[ranks] + tolerance, candidates, -1)

    def shift_values(values: FloatArray, step_count: int) -> FloatArray:
        earlier_rows, shifted = find_earlier_rows(step_count), np.full(len(table), np.nan)
        shifted[rows[earlier_rows >= 0]] = values[rows[earlier_rows[earlier_rows >= 0]]]
        return shifted

    return shift_values, step


def _rank_values(values: FloatArray) -> tuple[FloatArray, IntArray]:
    """Return the sorted distinct `values`, and each value's index among them, without sorting all of them."""
    distinct_values = np.unique(values)
    return distinct_values, np.searchsorted(distinct_values, values)


def _read_times_in_zone(table: Table, time: str, step: TimeStep | None) -> tuple[Times, str | None]:
    """Return the times and their zone. Zone-aware new rows are converted to the zone of training."""
    column = table.get_column(time)
    time_zone = column.dtype.time_zone if isinstance(column.dtype, pl.Datetime) else None
    if time_zone and step and step.time_zone:
        try:
            table = table.assign_columns({table.resolve_name(time): column.dt.convert_time_zone(step.time_zone)})
        except pl.exceptions.PolarsError:
            raise InputError(f"The model's time zone, {step.time_zone!r}, is not known here.") from None
    return read_times(table, time, step.date_format if step else None), time_zone


def _require_distinct_times(
    table: Table, time: str, groups: str | None, rows: IntArray, group_indices: IntArray, positions: FloatArray
) -> None:
    for row in rows[1:][(np.diff(group_indices) == 0) & (np.diff(positions) == 0)][:1]:
        advice = "For a panel, give groups= too." if groups is None else f"Each group of {groups!r} may have it once."
        raise InputError(
            f"lag and diff need one row for each time, but {table.describe_cell(time, int(row))} repeats. {advice}"
        )


def _require_compatible_times(time: str, times: Times, step: TimeStep) -> None:
    if (step.unit in ("day", "month") and times.dates is None) or (step.unit == "microsecond" and times.is_numeric):
        raise InputError(f"The time column {time!r} held dates or durations in training, but holds plain numbers here.")
    if step.unit == "number" and not times.is_numeric:
        raise InputError(f"The time column {time!r} held plain numbers in training, but holds dates here.")


def _learn_time_step(times: Times, rows: IntArray, group_indices: IntArray) -> TimeStep:
    """Return the step that separates most consecutive `rows`, which are sorted by group and then by time."""
    distinct_times, ranks = _rank_values(times.values[rows])
    example_indices = find_representative_indices(ranks, len(distinct_times))
    is_same_group, best_score, best_step = np.diff(group_indices) == 0, (_MIN_LAGGED_FRACTION, False), None
    if not is_same_group.any():
        return TimeStep("observation")
    for axis in _iter_time_axes(times, rows):
        positions = _compute_positions(times, rows, group_indices, axis)
        intervals, pooled_intervals = np.diff(positions)[is_same_group], np.diff(positions[example_indices])
        # Groups can have their own phase. But a sparse panel shows its step only in the times of all groups together.
        estimates = (estimate_step_size(sample[~np.isnan(sample)]) for sample in (intervals, pooled_intervals))
        if estimate := next(filter(None, estimates), None):
            step = replace(axis, size=estimate[0], tolerance=estimate[1])
            lagged_fraction = float(np.mean(np.abs(intervals / step.size - 1) <= step.tolerance))
            if (score := (lagged_fraction, _is_exact_step(step, times, rows))) > best_score:
                best_score, best_step = score, step
    if best_step is not None:
        return best_step
    is_shared = 2 * len(distinct_times) <= len(rows)
    is_schedule = is_shared and np.mean(np.diff(ranks)[is_same_group] == 1) >= _MIN_ADJACENT_FRACTION
    return TimeStep("observation", schedule=tuple(distinct_times.tolist()) if is_schedule else ())


def _is_exact_step(step: TimeStep, times: Times, rows: IntArray) -> bool:
    """Return whether `step` fits with no error. Months do if the dates have one day of the month, or are its last."""
    if step.unit != "month" or times.dates is None:
        return step.tolerance <= MIN_TOLERANCE
    dates = times.dates.gather(rows).unique()
    return dates.dt.day().n_unique() == 1 or dates.equals(dates.dt.month_end())


def _iter_time_axes(times: Times, rows: IntArray) -> Iterator[TimeStep]:
    """Yield a unit step on each axis that the times could be evenly spaced on. An earlier one wins a tie."""
    if times.dates is not None:
        yield TimeStep("month")
        yield TimeStep("day")
        dates = times.dates.gather(rows).drop_nulls().unique()
        weekday_counts = np.bincount(dates.dt.weekday().to_numpy() - 1, minlength=7)
        is_counted = weekday_counts > _MIN_WEEKDAY_FREQUENCY * weekday_counts.max()
        if not is_counted[5:].any():
            yield TimeStep("day", weekdays=BUSINESS_DAYS)
        if np.ptp(dates.to_numpy()).astype(int) >= _MIN_DAYS_FOR_CUSTOM_WEEK:
            yield TimeStep("day", weekdays="".join(map(str, is_counted.astype(int))))
    if times.date_format != "period":  # the numbers of a period only order it
        yield TimeStep("number" if times.is_numeric else "microsecond")


def _compute_positions(times: Times, rows: IntArray, group_indices: IntArray, step: TimeStep) -> FloatArray:
    """Return the position of each of `rows` in the unit of `step`, or NaN for a day that the step does not count."""
    if step.unit == "observation":
        return _count_earlier_observations(times.values[rows], group_indices, np.array(step.schedule))
    if step.unit not in ("day", "month") or times.dates is None:
        return times.values[rows]
    dates = times.dates.gather(rows).to_numpy()
    is_valid = ~np.isnat(dates)
    if step.unit == "month":
        positions = dates.astype("datetime64[M]").astype(np.int64)
    elif step.weekdays == EVERY_WEEKDAY:
        positions = dates.astype(np.int64)
    else:
        is_valid &= np.is_busday(dates, weekmask=step.weekdays)
        origin = np.datetime64("0001-01-01")
        positions = np.busday_count(origin, np.where(is_valid, dates, origin), weekmask=step.weekdays)
    return np.where(is_valid, positions, np.nan)


def _count_earlier_observations(values: FloatArray, group_indices: IntArray, schedule: FloatArray) -> FloatArray:
    """Count the times before each of `values`: those in `schedule`, and its own group's others."""
    is_unscheduled = ~np.isin(values, schedule)
    earlier_unscheduled = np.cumsum(is_unscheduled) - is_unscheduled
    group_first_rows = np.searchsorted(group_indices, group_indices)
    return 1.0 * np.searchsorted(schedule, values) + earlier_unscheduled - earlier_unscheduled[group_first_rows]
