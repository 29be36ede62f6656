"""Frames, arrays, factors, formulas, missing values and limits."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from support import assert_close, make_correlated_data, stack_columns

import collinea as cl


def test_fit_all_dataframe_types_give_same_model(houses):
    expected = cl.fit(houses, "price", "ridge")
    pandas = houses.to_pandas()
    frames = [
        pandas,
        pandas.convert_dtypes(),
        pandas.convert_dtypes(dtype_backend="pyarrow"),
        pandas.astype({"kind": "category"}),
        pandas.astype({"kind": object}).set_index(np.arange(240)[::-1]),
        houses.to_arrow(),
        houses.cast({"kind": pl.Categorical}),
        houses.to_dict(),
    ]
    for frame in frames:
        model = cl.fit(frame, "price", "ridge")
        assert (
            model.columns
            == expected.columns
            == ("ground", "upper", "area", "cars", "garage", "kind[None]", "kind[flat]", "pool[True]")
        )
        assert np.array_equal(model.coef, expected.coef)
        assert np.array_equal(expected.predict(frame), expected.predict(houses))
    assert_close(cl.fit(pandas.drop(columns="price"), pandas["price"], "ridge").coef, expected.coef)


def test_fit_nullable_dtypes_drops_missing_rows(houses):
    frame = houses.to_pandas().convert_dtypes()
    frame.loc[3, "cars"] = frame.loc[5, "kind"] = frame.loc[8, "pool"] = frame.loc[9, "price"] = pd.NA
    model = cl.fit(frame, "price")
    assert model.ledger[0].rows == (3, 5, 8, 9)
    assert_close(model.coef, cl.fit(houses.filter(~pl.int_range(240).is_in([3, 5, 8, 9])), "price").coef)


def test_fit_all_array_types_leaves_input_unchanged(rng):
    x, y = rng.integers(0, 50, (40, 4)), rng.integers(0, 9, 40)
    expected, locked = cl.fit(x.astype(float), y.astype(float), "lasso").coef, x.astype(float)
    locked.flags.writeable = False
    for array in (
        x,
        x.astype(np.float32),
        np.asfortranarray(x, float),
        locked,
        x.repeat(2, axis=1)[:, ::2],
        x.tolist(),
        x.astype(object),
    ):
        assert np.array_equal(cl.fit(array, y, "lasso").coef, expected)
        assert np.array_equal(array, x)
    assert np.array_equal(cl.fit(x, y.reshape(-1, 1), "lasso").coef, expected)
    assert cl.fit(np.ma.masked_equal(x, x[0, 0]), y).rows == (x != x[0, 0]).all(axis=1).sum()


def test_estimate_after_input_mutation_is_unchanged_or_raises(rng):
    for rows in (50, 600_000):
        x, y = make_correlated_data(rng, rows, 4)
        model, expected = cl.fit(x, y), cl.fit(x, y).estimate("x1", "hc3").se
        x *= 2
        if rows == 50:
            assert model.estimate("x1", "hc3").se == expected
        else:
            with pytest.raises(cl.InputError, match="were changed"):
                model.estimate("x1", "hc3")


def test_fit_formula_builds_expected_columns(houses):
    model = cl.fit(houses, "log(price) ~ log(ground) + upper^2 + cars*pool + I(garage/area)")
    ground, upper, area, cars, garage, _, pool, price = (column.to_numpy() for column in houses)
    assert model.columns == ("log(ground)", "upper^2", "cars", "pool[True]", "cars:pool[True]", "garage / area")
    expected = cl.fit(stack_columns(np.log(ground), upper**2, cars, pool, cars * pool, garage / area), np.log(price))
    assert_close(model.coef_std, expected.coef_std)
    assert_close(model.estimate("cars + cars:pool[True]").se, expected.estimate("x3 + x5").se)
    assert cl.fit(houses, "price ~ . - area - kind").columns == ("ground", "upper", "cars", "garage", "pool[True]")
    assert cl.fit(houses, "price ~ 0 + kind").columns == ("kind[house]", "kind[None]", "kind[flat]")
    assert len(cl.fit(houses, "price ~ C(cars) + area:kind").columns) == 6


def test_fit_formula_accepts_special_characters_in_names(houses):
    table = houses.rename({"ground": "ground floor (m²)", "upper": "a.b", "price": "sale price"})
    model = cl.fit(table, "`sale price` ~ `ground floor (m²)` + log1p(a.b)")
    assert_close(model.estimate("2 * ground floor (m²)").value, 2 * model.coef[0])
    assert cl.fit(table, "sale price ~ ground floor (m²) + a.b").columns == ("ground floor (m²)", "a.b")


@pytest.mark.parametrize(
    "formula",
    [
        "price ~ __import__('os').getcwd()",
        "price ~ open(area)",
        "price ~ I(area.real)",
        "price ~ {[c for c in area]}",
        "price ~ a +",
        "price ~ log(upper - 500)",
        "price ~ aera",
        "price ~ price",
        "price + area ~ cars",
    ],
)
def test_fit_invalid_or_code_formula_raises(houses, formula):
    with pytest.raises(cl.InputError):
        cl.fit(houses, formula)


def test_compare_rare_level_keeps_rmse_bounded(houses):
    rare = houses.with_columns(houses["kind"].clone().scatter(0, "castle"))
    assert all(outcome.rmse < 25 for outcome in cl.compare(rare, "price", resamples=30, repeats=1).values())


def test_fit_missing_option_adds_level_imputes_or_raises(houses):
    incomplete = houses.with_columns(
        houses["kind"].clone().scatter(range(20), None), houses["garage"].clone().scatter(range(10, 40), None)
    )
    model = cl.fit(incomplete, "price", missing="level")
    by_hand = incomplete.with_columns(pl.col("kind").fill_null("missing"))
    garage = cl.fit(by_hand.drop("price"), "garage").predict(by_hand)
    by_hand = by_hand.with_columns(pl.col("garage").fill_null(pl.Series(garage)), gap=pl.col("garage").is_null())
    assert {"kind[missing]", "garage[missing]"} <= set(model.columns)
    assert_close(model.predict(incomplete), cl.fit(by_hand, "price").predict(by_hand))
    assert any(entry.action == "imputed" for entry in model.ledger)
    with pytest.raises(cl.InputError, match="missing values"):
        cl.fit(incomplete, "price", missing="error")


def test_predict_matches_columns_by_name_and_reports_invalid_rows(houses):
    model = cl.fit(houses, "price", "ridge")
    new = houses.head(4).with_columns(kind=pl.Series(["flat", "tent", "house", None]), cars=pl.Series([1, 1, None, 1]))
    with pytest.warns(cl.UnpredictedRowsWarning, match="not seen in training .'tent'. in 1 row: row 1"):
        assert np.isnan(model.predict(new.select(new.columns[::-1]))).tolist() == [False, True, True, True]
    assert model.check(new).reason[1:] == [
        "kind has a level not seen in training ('tent')",
        "cars is missing",
        "kind is missing",
    ]
    with pytest.raises(cl.InputError, match="'garage'"):
        model.predict(houses.drop("garage"))


def test_fit_exceeding_size_limits_raises():
    with pytest.raises(cl.InputError, match="limit is 10,000"):
        cl.fit(np.broadcast_to(1.0, (20_000, 20_000)), np.arange(20_000.0))
    with pytest.raises(cl.InputError, match="limit for a factor is 2,000"):
        cl.fit({"f": [f"level {i % 2500}" for i in range(50_000)], "y": np.arange(50_000)}, "y")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": -np.ones(240)}, "not negative"),
        ({"weights": np.ones(3)}, "3 values"),
        ({"freq_weights": np.full(240, 1 / 240)}, "add up to 1"),
        ({"cv": 1}, "at least 2"),
        ({"cv": "lo"}, "'loo'"),
        ({"cv": [1, 2]}, "2 fold labels"),
        ({"rule": "best"}, "'1se'"),
        ({"group": "kind"}, "Did you mean 'groups'"),
        ({"exclude": ["aera"]}, "Did you mean 'area'"),
        ({"missing": "zero"}, "'impute'"),
        ({"seed": -1}, "seed"),
        ({"threads": 0}, "threads"),
        ({"test": 1.5}, "between 0 and 1"),
        ({"groups": np.zeros(240)}, "2 groups"),
        ({"time": "kind"}, "not a number or a date"),
        ({"encoding": "klingon"}, "no encoding"),
    ],
)
def test_fit_invalid_option_error_names_cause(houses, options, message):
    with pytest.raises(cl.InputError, match=message):
        cl.fit(houses, "price", "ridge", **options)


def test_fit_series_argument_equals_column_name(houses):
    for frame in (houses, houses.to_pandas()):
        model, expected = cl.fit(frame, frame["price"], weights=frame["cars"]), cl.fit(frame, "price", weights="cars")
        assert model.to_dict() == expected.to_dict()
    with pytest.raises(cl.InputError, match="another order"):
        cl.fit(frame[["cars"]], frame["price"].sort_values())


def test_predict_different_measurement_unit_raises():
    model = cl.fit({"mass": ["1 kg", "2 kg", "4 kg"], "y": [2, 4, 8]}, "y")
    assert_close([*model.predict({"mass": ["5 kg"]}), *model.predict({"mass": [5]})], [10, 10])
    with pytest.raises(cl.InputError, match="'lb' here, but was in 'kg'"):
        model.predict({"mass": ["5 lb"]})
