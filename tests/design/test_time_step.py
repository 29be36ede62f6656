"""The step of `lag` and `diff`: learned from the calendar in training, and saved for new rows."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from small_tables import PANEL
from support import assert_close, format_ledger

import collinea as cl

pytestmark = pytest.mark.filterwarnings("ignore::collinea.UnpredictedRowsWarning")

STEPS_WITH_A_GAP = np.array([0, 1, 2, 3, 4, 6, 7, 8, 9, 10])
MONTHS = pd.date_range("2020-01-01", periods=11, freq="MS")
YEAR_CROSSING_MONTHS = pd.date_range("2020-09-01", periods=11, freq="MS")
HOURS = pd.date_range("2020-10-24 23:00", periods=11, freq="h", tz="Europe/Berlin")
TIME_AXES = {
    "integers": np.arange(11),
    "twelfths rounded": np.round(2020 + np.arange(11) / 12, 2),
    "month starts": MONTHS,
    "month ends": pd.date_range("2020-01-31", periods=11, freq="ME"),
    "last business days": pd.date_range("2020-01-31", periods=11, freq="BME"),
    "2020-01": MONTHS.strftime("%Y-%m"),
    "Jan 2020": MONTHS.strftime("%b %Y"),
    "2020M01": YEAR_CROSSING_MONTHS.strftime("%YM%m"),
    "202001": YEAR_CROSSING_MONTHS.strftime("%Y%m").astype(int),
    "month first": YEAR_CROSSING_MONTHS.strftime("%m/%d/%Y"),
    "day first": YEAR_CROSSING_MONTHS.strftime("%d/%m/%Y"),
    "monthly periods": pd.period_range("2020-09", periods=11, freq="M"),
    "quarterly periods": pd.period_range("2020Q3", periods=11, freq="Q"),
    "weekly periods": pd.period_range("2020-12-07", periods=11, freq="W-WED"),
    "20201": [10 * period.year + period.quarter for period in pd.period_range("2020Q3", periods=11, freq="Q")],
    "2020W50": pd.date_range("2020-12-07", periods=11, freq="7D").strftime("%GW%V"),
    "years as dates": pd.date_range("2000-01-01", periods=11, freq="YS"),
    "days": pd.date_range("2020-01-01", periods=11),
    "20200128": pd.date_range("2020-01-28", periods=11).strftime("%Y%m%d").astype(int),
    "business days": pd.bdate_range("2020-01-01", periods=11),
    "local midnights": pd.date_range("2020-10-22", periods=11, tz="Europe/London"),
    "hours across a clock change": HOURS,
    "durations": pd.to_timedelta(np.arange(11), unit="min"),
}


def build_series(times, rng):
    return pd.DataFrame({"t": times, "x": rng.normal(size=len(times)), "y": rng.normal(size=len(times))})


def iter_routes(frame, directory):
    yield frame
    yield pa.table(frame)
    frame.to_parquet(directory / "data.parquet")
    yield directory / "data.parquet"
    if frame["t"].dtype.kind != "m":
        frame.to_csv(directory / "data.csv", index=False)
        yield directory / "data.csv"


@pytest.mark.parametrize("axis", TIME_AXES)
def test_fit_lag_stops_at_a_missing_step_on_every_route(tmp_path, axis):
    frame = pd.DataFrame({"t": pd.Index(TIME_AXES[axis])[STEPS_WITH_A_GAP], "x": PANEL["x"][:10], "y": PANEL["y"][:10]})
    first_model = cl.fit(frame, "y ~ lag(x)", time="t")
    expected = first_model.intercept + first_model.coef * pd.Series(frame["x"]).shift().mask(frame.index == 5)
    for data in iter_routes(frame, tmp_path):
        model = cl.fit(data, "y ~ lag(x)", time="t")
        assert (model.rows, model.coef[0]) == (8, pytest.approx(-0.766017, abs=1e-6))
        np.testing.assert_allclose(first_model.predict(data), expected)


@pytest.mark.parametrize(
    ("years", "has_history"),
    [
        ([2044, 2045, 2047], [False, True, False]),
        ([2040, 2050], [False, False]),
        ([2040, 2042, 2044, 2046], [False] * 4),
        ([2044, 2044.5, 2045], [False, False, True]),
    ],
)
def test_predict_lag_uses_the_saved_step(tmp_path, rng, years, has_history):
    cl.fit(build_series(np.arange(2000, 2040), rng), "y ~ lag(x)", time="t").save(tmp_path / "model.json")
    predictions = cl.load(tmp_path / "model.json").predict(build_series(years, rng))
    assert np.isfinite(predictions).tolist() == has_history


def test_predict_lag_uses_the_saved_date_format_and_zone(rng):
    days = pd.date_range("2020-01-01", periods=40)
    model = cl.fit(build_series(days.strftime("%m/%d/%Y"), rng), "y ~ lag(x)", time="t")
    assert np.isfinite(model.predict(build_series(["03/01/2020", "03/02/2020"], rng))).tolist() == [False, True]
    business_days = pd.bdate_range("2020-01-01", periods=30, tz="Asia/Tokyo")
    model = cl.fit(frame := build_series(business_days, rng), "y ~ lag(x)", time="t")
    np.testing.assert_array_equal(model.predict(frame.assign(t=business_days.tz_convert("UTC"))), model.predict(frame))
    assert "1 business day in t" in format_ledger(model)


def test_predict_times_of_another_type_are_refused(rng):
    by_date, by_number = build_series(MONTHS, rng), build_series(np.arange(11), rng)
    for training, new_rows in ((by_date, by_number), (by_number, by_date)):
        with pytest.raises(cl.InputError, match="in training, but holds"):
            cl.fit(training, "y ~ lag(x)", time="t").predict(new_rows)


def test_fit_lag_stops_at_a_long_gap_and_crosses_closed_weekdays(rng):
    assert cl.fit(build_series([*range(1900, 1914), *range(1950, 1964)], rng), "y ~ lag(x)", time="t").rows == 26
    days = pd.date_range("2020-01-01", periods=35)
    assert cl.fit(build_series(days[days.day_of_week != 6], rng), "y ~ lag(x)", time="t").rows == 29


def test_fit_groups_with_their_own_start_days_share_a_step(rng):
    times = [day + pd.Timedelta(weeks=week) for day in pd.date_range("2020-01-01", periods=6) for week in range(5)]
    model = cl.fit(build_series(times, rng).assign(g=np.repeat(range(6), 5)), "y ~ lag(x)", time="t", groups="g")
    assert (model.rows, model.design.time_step.size) == (24, 7)


def test_predict_uneven_visits_do_not_depend_on_other_groups(rng):
    visits = build_series(np.tile([0, 7, 30, 90, 365], 12), rng).assign(g=np.repeat(range(12), 5))
    model = cl.fit(visits.drop(index=2), "y ~ lag(x)", time="t", groups="g")
    assert model.rows == 12 * 4 - 2
    new_rows = build_series([0, 30, 90, 365, 500, 400], rng).assign(g=[1, 1, 1, 1, 1, 2])
    assert np.isfinite(model.predict(new_rows)).tolist() == [False, False, True, True, True, False]
    np.testing.assert_array_equal(model.predict(new_rows[:5]), model.predict(new_rows)[:5])


@pytest.mark.parametrize("missing", ["impute", "level"])
@pytest.mark.parametrize("formula", ["y ~ lag(x)", "y ~ x + lag(x)", "y ~ x + x:lag(x)"])
def test_predict_missing_history_is_never_imputed(rng, formula, missing):
    frame = build_series(np.arange(2000, 2040), rng)
    frame.loc[5, "x"] = np.nan
    model, new_rows = cl.fit(frame, formula, time="t", missing=missing), build_series([2044, 2045], rng)
    assert np.isfinite(model.predict(new_rows)).tolist() == [False, True]
    assert np.isnan(model.predict_interval(new_rows)[0]).all()


def test_fit_column_used_only_through_its_lag_is_not_required_in_the_row(rng):
    frame = build_series(np.arange(40), rng)
    frame.loc[5, "x"] = np.nan
    model = cl.fit(frame, "y ~ lag(x)", time="t")
    assert_close(model.coef, cl.fit(frame.assign(x=frame["x"].shift()), "y ~ x").coef)
    assert np.isfinite(model.predict(pl.DataFrame({"t": [50, 51], "x": [1.0, None]}))).tolist() == [False, True]


def test_predict_imputes_only_inputs_that_training_imputed(rng):
    frame = build_series(np.arange(40.0), rng)
    frame.loc[5, "x"] = np.nan
    model = cl.fit(frame, "y ~ x + x:t", missing="impute")
    assert np.isfinite(model.predict({"x": [np.nan, 1.0], "t": [1.0, np.nan]})).tolist() == [True, False]


DAYS = pd.date_range("2020-01-06", periods=140)
COMPLETE_CALENDARS = {
    "1st and 15th": pd.date_range("2021-01-01", periods=48, freq="SMS"),
    "1st, 11th and 21st": [pd.Timestamp(2021, month, day) for month in range(1, 13) for day in (1, 11, 21)],
    "Mondays and Thursdays": DAYS[DAYS.day_of_week.isin([0, 3])],
    "Mondays, Wednesdays and Fridays": DAYS[DAYS.day_of_week.isin([0, 2, 4])],
    "52 weeks a year": [
        pd.Timestamp(year, 1, 1) + pd.Timedelta(weeks=week) for year in (2020, 2021) for week in range(52)
    ],
    "year and week as a number": [*range(202040, 202054), *range(202101, 202110)],
    "year and week as text": [*(f"2020-{week}" for week in range(40, 54)), *(f"2021-0{week}" for week in range(1, 10))],
    "semesters": [10 * year + semester for year in range(2000, 2020) for semester in (1, 2)],
    "two-digit years as numbers": pd.bdate_range("1980-01-02", periods=300).strftime("%y%m%d").astype(int),
    "uneven days": [152, 174, 201, 227, 258, 469, 496, 528, 556, 579, 613, 639, 674],
    "visits": [0, 3, 6, 12, 24, 36],
}


@pytest.mark.parametrize("calendar", COMPLETE_CALENDARS)
def test_fit_complete_calendar_loses_only_its_first_rows(rng, calendar):
    frame = build_series(COMPLETE_CALENDARS[calendar], rng)
    expected = cl.fit(frame.assign(x=frame["x"].shift(2)), "y ~ x")
    assert_close(cl.fit(frame, "y ~ lag(x, 2)", time="t").coef, expected.coef)
    assert cl.fit(frame, "y ~ lag(x)", time="t").rows == len(frame) - 1


def test_fit_many_missing_months_are_not_crossed(rng):
    assert cl.fit(build_series(MONTHS[[0, 1, 3, 4, 6, 8, 9]], rng), "y ~ lag(x)", time="t").rows == 3


def test_fit_one_saturday_leaves_business_days_as_the_step(rng):
    days = [*pd.bdate_range("2020-01-06", periods=40), pd.Timestamp("2020-02-29")]
    assert cl.fit(build_series(days, rng), "y ~ lag(x)", time="t").rows == 39


@pytest.mark.parametrize("frequency", ["28D", "30D"])
def test_predict_fixed_number_of_days_is_not_taken_for_months(rng, frequency):
    frame = build_series(pd.date_range("2020-03-30", periods=80, freq=frequency), rng)
    assert np.isfinite(cl.fit(frame[:9], "y ~ lag(x)", time="t").predict(frame)).sum() == 79


def test_fit_groups_with_their_own_uneven_times_use_their_previous_row(rng):
    times = np.concatenate([np.array([1.5, 2, 4, 10, 30, 100]) + rng.integers(5, size=6) / 100 for _ in range(20)])
    frame = build_series(times, rng).assign(g=np.repeat(range(20), 6))
    assert cl.fit(frame, "y ~ lag(x)", time="t", groups="g").rows == 100


def test_predict_few_periods_are_not_read_as_numbers_with_a_unit(rng):
    model = cl.fit(build_series(pd.period_range("1980Q1", periods=20, freq="Q"), rng), "y ~ lag(x)", time="t")
    assert np.isfinite(model.predict(build_series(["1990Q2", "1990Q3", "1991Q2"], rng))).tolist() == [
        False,
        True,
        False,
    ]
