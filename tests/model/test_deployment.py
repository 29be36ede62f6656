"""Deployment: required inputs, single-row prediction and saved model size."""

import io
import pickle
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest
from acceptance import require_acceptance
from hypothesis import given
from hypothesis import strategies as st
from support import assert_close, make_correlated_data, run_cli

import collinea as cl

SHORT = cl.Drop("area", "garage", "pool")


def make_model_copies(model, directory):
    model.save(directory / "model.json")
    return model, cl.load(directory / "model.json"), pickle.loads(pickle.dumps(model))


def test_predict_requires_only_model_inputs(houses, tmp_path):
    for model in make_model_copies(cl.fit(houses, "price", SHORT), tmp_path):
        assert model.inputs == ["ground", "upper", "cars", "kind"]
        expected = cl.fit(houses, "price ~ ground + upper + cars + kind").predict(houses)
        spoilt = houses.with_columns(area=None, garage=pl.lit("unknown"), pool=pl.lit("indoor"))
        for data in (houses, houses[model.inputs], spoilt, houses[model.inputs].to_numpy()):
            assert_close(model.predict(data), expected)
            assert not model.check(data).flagged[:20].any()
        with pytest.raises(cl.InputError, match="needs 'cars', which"):
            model.predict(houses.drop("cars", "area"))


def test_inputs_include_fixed_effects_and_offset(houses):
    model = cl.fit(houses, "price ~ log(ground) + upper + offset(cars) | kind", cl.Lasso(1e9, keep=["log(ground)"]))
    assert model.inputs == ["ground", "cars", "kind"]
    nothing = cl.fit(houses, "price", cl.Lasso(1e9))
    assert nothing.inputs == []
    assert_close(nothing.predict(houses[:3]), [houses["price"].mean()] * 3)
    assert_close(nothing.predict({"colour": "red"}), [houses["price"].mean()])


def test_check_uses_non_input_columns_if_present(houses):
    model, new = cl.fit(houses, "price", SHORT), houses.with_columns(houses["area"].clone().scatter([5, 6], [10, None]))
    assert model.check(new).flagged[4:7].tolist() == [False, True, False]
    assert "area" in model.check(new).reason[5]
    alone = model.check(new[model.inputs])
    assert not alone.flagged[5]
    assert set(alone.unchecked) == {"area", "garage"}
    assert "not checked" in " ".join(str(alone).split())
    assert model.check(new[model.inputs].with_columns(ground=9000)).flagged.all()


def test_check_without_dropped_columns_uses_marginal_leverage(rng):
    x, y = make_correlated_data(rng, 80, 4, 0.99)
    new, centred = rng.standard_normal((5, 2)), x[:, [0, 2]] - x[:, [0, 2]].mean(axis=0)
    deviations = new - x[:, [0, 2]].mean(axis=0)
    expected = 1 / 80 + np.einsum("ij,ij->i", deviations, np.linalg.solve(centred.T @ centred, deviations.T).T)
    assert_close(cl.fit(x, y, cl.Drop("x2", "x4")).check(new).leverage, expected, 1e-8)


def test_predict_imputes_from_available_columns(rng, tmp_path):
    x, _ = make_correlated_data(rng, 400, 4, 0.98)
    table = pd.DataFrame(x, columns=list("abcd")).assign(y=x[:, 0] + 0.1 * rng.standard_normal(400))
    table.loc[:40, "a"] = np.nan
    for model in make_model_copies(cl.fit(table, "y", cl.Drop("b", "c", "d"), missing="impute"), tmp_path):
        assert np.corrcoef(model.predict(table[:40]), x[:40, 0])[0, 1] > 0.95
        assert np.ptp(model.predict(table[:40][["a"]])) == 0


@pytest.mark.parametrize("remedy", [cl.Lasso(max_terms=17), "select"], ids=str)
def test_save_sparse_wide_model_writes_small_file(rng, tmp_path, remedy):
    x = rng.standard_normal((200, 5000))
    table = pd.DataFrame(x, columns=[f"gene_{j}" for j in range(5000)])
    model, loaded, _ = make_model_copies(
        cl.fit(table, x[:, :8].sum(axis=1) + rng.standard_normal(200), remedy), tmp_path
    )
    assert (tmp_path / "model.json").stat().st_size < 80_000
    assert loaded.to_dict() == model.to_dict()
    for data in (x, table[model.inputs], x[:, np.flatnonzero(model.coef)]):
        assert_close(loaded.predict(data), x @ model.coef + model.intercept)
    loaded.save(tmp_path / "again.json")
    assert (tmp_path / "again.json").read_bytes() == (tmp_path / "model.json").read_bytes()


def test_loaded_lasso_preserves_estimability(houses, tmp_path):
    for model in make_model_copies(cl.fit(houses, "price", cl.Lasso(12.0)), tmp_path):
        assert not model.coef.all()
        assert model.estimable.tolist() == [False] * 3 + [True] * 5
        for expression in ("ground + area", "ground - upper + cars", "intercept"):
            assert np.isfinite(model.estimate(expression).value)
        with pytest.raises(cl.InputError, match="not estimable"):
            model.estimate("ground + upper")


ODD = [None, np.nan, "7", "1,5", -999, 0, 1e200, True, "flat", "FLAT", "igloo", 2.0, np.float32(3), np.int64(2), pd.NA]


@pytest.fixture(scope="module")
def models(houses):
    formulas = [
        "price ~ . + C(cars):log(ground) + kind:pool + upper^2 - cars",
        "price ~ ground + offset(sqrt(area)) | cars",
    ]
    fitted = [cl.fit(houses, formula, center=True, na_values=[-999]) for formula in formulas]
    gappy = houses.with_columns(houses["garage"].clone().scatter([2, 9], None), houses["kind"].clone().scatter(3, None))
    return [*fitted, cl.fit(gappy, "pool", "lasso", missing="level"), cl.fit(gappy, "price", missing="impute")]


@require_acceptance(0.8)
@given(st.integers(0, 239), st.integers(0, 3), st.dictionaries(st.integers(0, 6), st.sampled_from(ODD), max_size=2))
def test_one_row_is_predicted_as_it_is_in_a_list(houses, models, row, which, changes):
    record = houses.row(row, named=True) | {houses.columns[j]: value for j, value in changes.items()}

    def predict_or_get_error(data):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                return models[which].predict(data).round(8).astype(str).tolist(), [str(w.message) for w in caught]
            except cl.InputError as error:
                return str(error)

    assert predict_or_get_error(record) == predict_or_get_error([record]) == predict_or_get_error(pd.Series(record))
    if not changes:
        assert predict_or_get_error(record) == predict_or_get_error(houses[row])
        assert models[which]._predictor._record_encoder(record)
    return not isinstance(predict_or_get_error(record), str)


def test_predict_record_with_missing_key_warns(houses):
    model = cl.fit(houses.to_dicts(), "price ~ ground + kind")
    with pytest.warns(cl.UnpredictedRowsWarning, match="kind is missing in 1 row: row 1") as caught:
        predictions = model.predict([{"ground": 900, "kind": "flat"}, {"ground": 800}])
    assert np.isnan(predictions).tolist() == [False, True]
    assert caught[0].filename == __file__


def test_predict_command_accepts_file_with_only_inputs(houses, tmp_path):
    model = cl.fit(houses, "log(price) ~ .", SHORT)
    model.save(tmp_path / "model.json")
    houses[model.inputs].write_csv(tmp_path / "new.csv")
    for flags, original in [((), False), (("--original-scale",), True)]:
        result = run_cli("predict", tmp_path / "model.json", tmp_path / "new.csv", "--interval", 0.9, *flags)
        written = pl.read_csv(io.StringIO(result.stdout))
        assert_close(written["prediction"], model.predict(houses, original_scale=original))
        assert_close(written["low", "high"].to_numpy(), model.predict_interval(houses, 0.9, original_scale=original))
        assert ("the mean of price" if original else "Predictions are of log(price)") in result.stderr


@pytest.mark.parametrize("name", ["table.xlsx", "model.CSV", "model.pkl", "table.tex"])
def test_save_mismatched_suffix_raises(houses, tmp_path, name):
    houses.write_csv(data := tmp_path / "houses.csv")
    result = run_cli("fit", data, "-t", "price", "--save", tmp_path / name)
    assert result.exit_code == 2
    assert "would hold JSON" in result.stderr
    assert ("collinea table" in result.stderr) == name.startswith("table")
    for write in (cl.summarize(houses, "price").save, cl.diagnose(houses).save_html):
        with pytest.raises(cl.InputError, match="what its name promises"):
            write(tmp_path / name)
    assert list(tmp_path.iterdir()) == [data]


def test_predict_array_uses_input_order(houses):
    for target, dropped in [
        ("price ~ ground + upper + ground:upper", "ground"),
        ("price ~ ground + upper + offset(cars)", "upper"),
    ]:
        model = cl.fit(houses, target, cl.Drop(dropped))
        rows, expected = houses[model.inputs].to_numpy()[:2], model.predict(houses[:2])
        assert_close(
            [*model.predict(rows), *model.predict(rows.tolist()), *model.predict(rows[0])],
            [*expected, *expected, expected[0]],
        )
        assert_close(
            model.predict(houses.row(0, named=True) | {"kind": ["a", "b"], "cars": np.array(houses["cars"][0])}),
            expected[:1],
        )
    with pytest.raises(cl.InputError, match="the model that encoded them"):
        cl.fit(houses, "price").predict(model.encode(houses))
    nothing = cl.fit(houses, "price", cl.Lasso(1e9))
    assert len(nothing.predict(houses.to_pandas()[[]])) == 240
    assert len(nothing.predict_interval([{}, {}])) == 2


def test_check_flags_each_dropped_near_duplicate_column(rng):
    a, b, c = rng.standard_normal((3, 120))
    model = cl.fit(
        {"a": a, "u": a + 0.01 * b, "v": a + 0.01 * c, "y": a + rng.standard_normal(120)}, "y", cl.Drop("u", "v")
    )
    assert model.check(np.array([[0, 0, 0], [0, 3, 0], [0, 0, 3]])).flagged.tolist() == [False, True, True]
