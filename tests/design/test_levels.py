"""Names and labels that differ only in case."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from support import assert_close, format_ledger, run_cli_json

import collinea as cl


@pytest.fixture
def people(rng):
    sex, grade = rng.choice(["Female", "Male"], 80), rng.choice(["A", "a", "B"], 80)
    sex[:2] = "Female", "Male"
    return pl.DataFrame({"sex": sex, "grade": grade, "Age": rng.random(80), "BALANCE": rng.random(80)})


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("target", ["Balance", "balance ~ sex*age + grade"])
def test_unique_case_insensitive_match_is_used(people, target, stream):
    typed = people.with_columns(people["sex"].clone().scatter([0, 1], ["female", "ＭＡＬＥ."]))
    model, clean = cl.fit(list(typed.iter_slices(9)) if stream else typed, target), cl.fit(people, target)
    assert (model.target, model.columns) == ("BALANCE", clean.columns)
    assert set(model.design.levels["grade"]) == {"A", "a", "B"}
    assert_close(model.coef, clean.coef)
    assert_close(model.se, clean.se)
    assert "to mean the column 'BALANCE'" in format_ledger(model)
    assert "'female' as 'Female'" in format_ledger(model)
    assert_close(clean.predict(typed.rename({"Age": "AGE"})), clean.predict(people))


def test_ambiguous_case_insensitive_match_raises(people):
    with pytest.raises(cl.InputError, match="no column named 'Balance'"):
        cl.fit(people.with_columns(balance=pl.col("Age") ** 2), "Balance")
    model = cl.fit(people.with_columns(age=pl.col("Age") ** 2), "BALANCE")
    with pytest.raises(cl.InputError, match="needs 'age'"):
        model.predict(people)


@pytest.mark.parametrize("labels", [["AA", "Aa", "aa"], ["AABB", "AaBb", "aabb"], ["mW", "MW"]])
def test_fit_case_significant_labels_stay_distinct(rng, labels):
    model = cl.fit({"type": np.resize(labels, 30), "y": rng.random(30)}, "y")
    assert set(model.design.levels["type"]) == set(labels)


def test_fit_binary_target_merges_case_variants(rng):
    answers, x = np.resize(["No", "Yes", "No", "no", "YES", "Yes"], 30), rng.random(30)
    assert_close(cl.fit({"x": x, "y": answers}, "y").coef, cl.fit(x[:, None], np.resize([0, 1, 0, 0, 1, 1], 30)).coef)


def test_fit_reference_option_sets_reference_level(houses, tmp_path):
    usual, asked = cl.fit(houses, "price ~ kind + C(cars)"), {"Kind": "Flat", "cars": 2}
    cl.summarize(houses, "price ~ kind + C(cars)", reference=asked).save(tmp_path / "summary.json")
    summary = cl.summarize(houses, "price ~ kind + C(cars)")
    for model in (
        cl.fit(houses, "price ~ kind + C(cars)", reference=asked),
        cl.fit(summary, reference=asked),
        cl.fit(cl.load(tmp_path / "summary.json")),
    ):
        assert not {"kind[flat]", "cars[2]"} & set(model.columns)
        assert_close(model.predict(houses), usual.predict(houses))
        assert "as asked, 'flat' is the reference" in format_ledger(model)
    houses.write_csv(path := tmp_path / "houses.csv")
    assert "kind[house]" in run_cli_json("fit", path, "-t", "price", "--reference", "kind=flat")["coef"]
    for wrong, message in [({"kind": "flt"}, "Did you mean 'flat'"), ({"cars": 1}, "categorical="), ("flat", "a dict")]:
        with pytest.raises(cl.InputError, match=message):
            cl.fit(houses, "price", reference=wrong)


def test_fit_ordered_categorical_uses_first_level_as_reference(rng):
    order = ["unused", "low", "mid", "high"]
    size = pd.Categorical(rng.choice([*order[1:], None], 90, p=[0.15, 0.6, 0.2, 0.05]), order, ordered=True)
    frame = pd.DataFrame({"size": size, "y": rng.standard_normal(90)})
    enum = pl.DataFrame(
        {"size": pl.Series(frame["size"].dropna().tolist(), dtype=pl.Enum(order)), "y": frame.dropna()["y"]}
    )
    for data in (frame, enum, pa.table(frame), cl.summarize(frame, "y")):
        assert cl.fit(data, "y").columns == ("size[mid]", "size[high]")
    assert cl.fit(frame, "y", reference={"size": "high"}).columns == ("size[low]", "size[mid]")
