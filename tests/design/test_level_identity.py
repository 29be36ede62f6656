"""A level is identified by its value, in factors, groups, absorbed effects and new rows alike."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyreadstat
import pytest
from small_tables import PANEL, WITHIN_SLOPE
from support import assert_close, format_ledger

import collinea as cl
from collinea.io.frames import convert_columns_to_table
from collinea.io.labels import read_labels
from collinea.scalars import format_level

REGIONS = {1: "East", 2: "West", 3: "North", 4: "South"}
WRITERS = [pyreadstat.write_dta, pyreadstat.write_sav]


def write_labelled(path, value_labels, write=pyreadstat.write_dta, **columns):
    write(pd.DataFrame(PANEL | columns), path, variable_value_labels={"g": value_labels})
    return path


def assert_four_levels(data, **options):
    """`g` has the panel's four levels as dummies, as absorbed effects and as groups."""
    for formula in ("y ~ x + C(g)", "y ~ x | g"):
        if "|" not in formula or not options.get("stream"):
            model = cl.fit(data, formula, **options)
            assert (model.rows, model.coef[0]) == (12, pytest.approx(WITHIN_SLOPE, abs=1e-6))
            assert_close(model.predict(data), cl.fit(PANEL, formula).predict(PANEL))
    grouped = cl.fit(data, "y ~ x", groups="g", errors="cluster", **options)
    assert_close(grouped.se, cl.fit(PANEL, "y ~ x", groups="g", errors="cluster").se)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize(
    "value_labels",
    [
        {1: "Other", 2: "Other", 3: "North", 4: "South"},
        {1: "low", 2: " ", 3: " ", 4: "high"},
        {1: "other", 2: "Other", 3: "OTHER.", 4: "3"},
    ],
)
def test_fit_equal_or_blank_value_labels_keeps_codes_distinct(tmp_path, write, value_labels, stream):
    path = write_labelled(tmp_path / "panel", value_labels, write)
    assert_four_levels(path, stream=stream)
    assert len(cl.fit(path, "y ~ x + g").design.levels["g"]) == 4


def test_fit_equal_labels_of_text_codes_keeps_codes_distinct(tmp_path):
    codes = np.repeat(list("abcd"), 3)
    assert_four_levels(write_labelled(tmp_path / "panel", {"a": "Other", "b": "Other"}, pyreadstat.write_sav, g=codes))


@pytest.mark.parametrize("names", [("1.dta", "2.dta"), ("2.dta", "1.dta")])
def test_fit_directory_with_unlabelled_code_gives_one_factor(tmp_path, names):
    other_codes = [*PANEL["g"][:-1], 9]
    write_labelled(tmp_path / names[0], REGIONS)
    write_labelled(tmp_path / names[1], REGIONS, g=other_codes)
    model = cl.fit(tmp_path, "y ~ x + g")
    assert set(model.design.levels["g"]) == {*REGIONS.values(), "9"}
    stacked = pd.concat([pd.DataFrame(PANEL), pd.DataFrame(PANEL | {"g": other_codes})])
    assert_close(model.coef[0], cl.fit(stacked, "y ~ x + C(g)").coef[0])


@pytest.mark.parametrize("formula", ["y ~ x + g", "y ~ x | g"])
def test_predict_unlabelled_code_blocks_only_its_row(tmp_path, formula):
    cl.fit(write_labelled(tmp_path / "1.dta", REGIONS), formula).save(tmp_path / "model.json")
    model, expected = cl.load(tmp_path / "model.json"), cl.fit(PANEL, "y ~ x + C(g)").predict(PANEL)
    with pytest.warns(cl.UnpredictedRowsWarning, match="'9'"):
        predictions = model.predict(write_labelled(tmp_path / "2.dta", REGIONS, g=[*PANEL["g"][:-1], 9]))
    np.testing.assert_allclose(predictions, [*expected[:-1], np.nan])
    assert_close(model.predict(PANEL), expected)
    assert_close(model.predict({"x": 1, "g": 1}), expected[:1])
    assert_close(model.predict({"x": 1, "g": "East"}), expected[:1])


def test_fit_reference_and_effects_accept_a_code(tmp_path):
    path = write_labelled(tmp_path / "1.dta", REGIONS)
    assert cl.fit(path, "y ~ x + g", reference={"g": 3}).design.levels["g"][0] == "North"
    effects = cl.fit(path, "y ~ x | g").effects["g"]
    assert effects[3] == effects["North"]


def test_predict_labelled_file_after_training_on_codes_matches_codes(tmp_path):
    pl.DataFrame(PANEL).write_csv(tmp_path / "codes.csv")
    for training in (PANEL, tmp_path / "codes.csv"):
        model = cl.fit(training, "y ~ x + C(g)")
        assert_close(model.predict(write_labelled(tmp_path / "1.dta", REGIONS)), model.predict(PANEL))


def test_predict_relabelled_codes_matches_codes_and_warns(tmp_path):
    model = cl.fit(write_labelled(tmp_path / "1.dta", REGIONS), "y ~ x + g")
    with pytest.warns(UserWarning, match=r"code 3 \('Nord'\) as 'North'"):
        assert_close(model.predict(write_labelled(tmp_path / "2.dta", REGIONS | {3: "Nord"})), model.predict(PANEL))
    assert "code 3 ('Nord') as 'North'" in format_ledger(cl.fit(tmp_path, "y ~ x + g"))


def test_fit_files_that_number_labels_differently_matches_labels(tmp_path):
    first = write_labelled(tmp_path / "1.dta", REGIONS)
    renumbered_labels = {5 - code: label for code, label in REGIONS.items()}
    second = write_labelled(tmp_path / "2.dta", renumbered_labels, g=[5 - code for code in PANEL["g"]])
    model = cl.fit(first, "y ~ x + g")
    assert_close(model.predict(second), model.predict(first))
    assert_close(cl.fit(tmp_path, "y ~ x + g").coef, model.coef)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "labels",
    [
        [0.0, -0.0, 0.0, 1, 1, 1, 2, 2, 2, 3, 3, 3],
        [0.0, -0.0, 0.0, 0.5, 0.5, 0.5, 2, 2, 2, 3, 3, 3],
        ["0.0", "-0.0", "0", "1", "1.0", "1", "2", "2", "2", "3", "3", "3"],
        np.repeat(["kqzt", "Kqzt", "mwpd", "Mwpd"], 3),
        np.repeat(["1.1", "1.10", "01", "1"], 3),
        ["Texas", "texas", "Texas", "Ohio", "OHIO", "Ohio.", *np.repeat(["Iowa", "Utah"], 3)],
        pd.array(np.repeat(2**60 + np.arange(4), 3), dtype="Int64"),
    ],
)
def test_fit_labels_have_one_equality_in_every_role(labels, stream):
    assert_four_levels(pd.DataFrame(PANEL | {"g": labels}), stream=stream)


@pytest.mark.parametrize("options", [{"absorb": "g"}, {"groups": "g"}, {"groups": "g", "stream": True}, {}])
def test_fit_labels_that_differ_only_in_case_are_reported(options):
    columns = {"x": PANEL["x"], "y": PANEL["y"]}
    codes = cl.fit(columns | {"g": np.repeat(["kqzt", "Kqzt", "mwpd", "Mwpd"], 3)}, "y", **options)
    assert "4 labels differ from another only in case" in format_ledger(codes)
    words = cl.fit(columns | {"g": ["ohio", *np.repeat(["Ohio", "Iowa", "Utah", "Maine"], 3)[1:]]}, "y", **options)
    assert "'ohio' as 'Ohio' (1 row)" in format_ledger(words)


def test_fit_random_mixed_case_identifiers_are_never_merged(rng):
    identifiers = {"".join(rng.choice(list("abeABE"), 4)) for _ in range(400)} | {"abba", "Abba"}
    labels = np.repeat(sorted(identifiers), 2)
    data = {"g": labels, "x": rng.normal(size=len(labels)), "y": rng.normal(size=len(labels))}
    assert len(cl.fit(data, "y ~ x | g").effects["g"]) == cl.fit(data, "y ~ x", groups="g").groups == len(identifiers)


def build_fraction_columns():
    text = np.repeat(["0.20", "0.50", "0.70", "1.10"], 3)
    return {
        "float64": pl.Series(text).cast(pl.Float64),
        "float32": pl.Series(text).cast(pl.Float32),
        "widened float32": pl.Series(text).cast(pl.Float32).cast(pl.Float64),
        "decimal": pl.Series(list(map(Decimal, text))),
        "text": pl.Series(text),
    }


@pytest.mark.parametrize("formula", ["y ~ x + C(g)", "y ~ x | g", "y ~ x | g:k"])
@pytest.mark.parametrize("training_type", build_fraction_columns())
def test_predict_numeric_levels_match_across_types(formula, training_type):
    frames = {
        name: pl.DataFrame(PANEL).with_columns(g=g, k=pl.lit("a:b")) for name, g in build_fraction_columns().items()
    }
    model = cl.fit(frames[training_type], formula)
    expected = model.predict(frames[training_type])
    for frame in frames.values():
        assert_close(model.predict(frame), expected)
        assert_close(model.predict(frame.row(0, named=True)), expected[:1])
    assert_close(model.predict({"x": 1, "g": np.float32(0.2), "k": "a:b"}), expected[:1])


def test_predict_text_level_does_not_match_another_spelling_of_its_number():
    model = cl.fit(PANEL | {"g": np.repeat(["1.1", "1.2", "1.3", "1.4"], 3)}, "y ~ x + C(g)")
    with pytest.warns(cl.UnpredictedRowsWarning):
        assert np.isnan(model.predict({"x": 1, "g": "1.10"})).all()


def test_predict_instants_match_across_zones_units_and_files(tmp_path):
    instants = pd.date_range("2020-10-25 01:00", periods=4, freq="h", tz="Europe/Berlin").repeat(3)
    frame = pd.DataFrame(PANEL | {"g": instants})
    frame.to_csv(tmp_path / "pandas.csv", index=False)
    pl.from_pandas(frame).write_csv(tmp_path / "polars.csv")
    routes = [
        frame,
        frame.assign(g=instants.tz_convert("UTC").as_unit("ns")),
        frame.assign(g=instants.tz_convert(datetime.timezone(datetime.timedelta(hours=5.5)))),
        frame.assign(g=pd.Categorical(instants)),
        pa.table(frame),
        frame.to_dict("records"),
        *tmp_path.iterdir(),
    ]
    model = cl.fit(frame, "y ~ x | g")
    for data in routes:
        assert_four_levels(data)
        assert_close(model.predict(data), model.predict(frame))


@pytest.mark.parametrize("missing_value", [np.nan, pd.NA, None, pd.NaT])
@pytest.mark.parametrize("container", [list, lambda cells: np.array(cells, dtype=object), pd.Series])
def test_fit_missing_value_in_a_sequence_drops_its_row(container, missing_value):
    labels, numbers = [missing_value, *"aabbbcccddd"], [*PANEL["x"][:-1], missing_value]
    model = cl.fit(PANEL | {"g": container(labels), "x": container(numbers)}, "y ~ x + g")
    assert (model.rows, set(model.design.levels["g"])) == (10, set("abcd"))
    assert cl.fit(PANEL, "y ~ x", groups=container(labels)).rows == 11
    assert cl.fit([list(row) for row in zip(PANEL["x"], labels)], PANEL["y"]).rows == 11


def test_fit_two_labels_event_ignores_case_and_follows_order(tmp_path):
    model = cl.fit(PANEL | {"e": np.where(PANEL["e"], "Yes", "no")}, "e ~ x")
    assert (model.event, model.coef[0]) == ("Yes", pytest.approx(0.475871, abs=1e-6))
    status = pd.Categorical(np.where(PANEL["e"], "case", "control"), ["control", "case"], ordered=True)
    frame = pd.DataFrame(PANEL | {"e": status})
    frame.to_parquet(tmp_path / "ordered.parquet")
    for data in (frame, pa.table(frame), convert_to_enum_frame(frame), tmp_path / "ordered.parquet"):
        for stream in (False, True):
            model = cl.fit(data, "e ~ x", stream=stream)
            assert (model.event, model.coef[0]) == ("case", pytest.approx(0.475871, abs=1e-6))


def convert_to_enum_frame(frame):
    return pl.from_pandas(frame).with_columns(pl.col("e").cast(pl.String).cast(pl.Enum(["control", "case"])))


@pytest.mark.parametrize(
    "values",
    [
        [0.0, -0.0, 3.0, 1e15, -7.0],
        [0.1, -0.0, 1e-5, 1e-7, 1e20, 2.0, 123456.789],
        np.array([0.2, 16777216, 1e-5], dtype=np.float32),
        [Decimal("0.50"), Decimal("100.00"), Decimal("-0.00")],
        [True, False],
        [datetime.date(2020, 1, 31)],
        [datetime.datetime(2020, 1, 31), datetime.datetime(2020, 1, 31, 3, 4, 5, 600)],
        [datetime.datetime(2020, 1, 31, tzinfo=datetime.UTC)],
    ],
)
def test_read_labels_typed_column_equals_format_level(values):
    assert read_labels(convert_columns_to_table({"g": pl.Series(values)}), "g").to_list() == list(
        map(format_level, values)
    )


@pytest.mark.parametrize("scale", [1, 0.25])
def test_fit_absorbed_numeric_levels_give_the_same_folds_from_a_file(tmp_path, rng, scale):
    frame = pl.DataFrame(rng.normal(size=(90, 3)), ["a", "b", "y"]).with_columns(g=scale * (np.arange(90) % 30))
    frame.write_csv(tmp_path / "data.csv")
    from_frame, from_file = (cl.fit(data, "y ~ a + b | g", "ridge") for data in (frame, tmp_path / "data.csv"))
    assert_close(from_file.tuning.mse, from_frame.tuning.mse)


def test_fit_stream_merges_group_spellings_that_first_appear_late(monkeypatch):
    monkeypatch.setattr("collinea.streaming.stream._ROLE_INFERENCE_ROWS", 6)
    frame = pl.DataFrame(PANEL | {"g": [*np.repeat(["Ohio", "Iowa", "Utah", "Maine"], 3)[:-1], "MAINE"]})
    model = cl.fit(list(frame.iter_slices(6)), "y ~ x", groups="g", errors="cluster")
    assert_close(model.se, cl.fit(PANEL, "y ~ x", groups="g", errors="cluster").se)
    assert "'MAINE' as 'Maine' (1 row)" in format_ledger(model)
    assert "are separate levels: 'MAINE' and 'Maine'" in format_ledger(
        cl.fit(frame.iter_slices(6), "y ~ x", groups="g")
    )


@pytest.mark.parametrize(
    "declarations",
    [
        ({1: "Ohio", 2: "Utah"}, {1: "Iowa", 2: "Texas"}),
        ({1: "Utah", 2: "Ohio"}, {1: "Texas", 2: "Iowa"}),
        ({1: "Iowa", 2: "Ohio", 3: "Wyoming"}, {1: "Texas", 2: "Utah", 3: "Wyoming"}),
    ],
)
def test_fit_files_encoded_separately_keep_their_labels_apart(tmp_path, declarations):
    frame = pd.DataFrame(PANEL | {"g": [1, 1, 1, 2, 2, 2] * 2})
    paths = [tmp_path / "1.dta", tmp_path / "2.dta"]
    for path, value_labels, rows in zip(paths, declarations, (frame[:6], frame[6:])):
        pyreadstat.write_dta(rows, path, variable_value_labels={"g": value_labels})
    for data in (paths, cl.summarize(paths[0], "y ~ x + g").merge(cl.summarize(paths[1], "y ~ x + g"))):
        assert cl.fit(data, "y ~ x + g").coef[0] == pytest.approx(WITHIN_SLOPE, abs=1e-6)
    with pytest.warns(cl.UnpredictedRowsWarning):
        assert np.isnan(cl.fit(paths[0], "y ~ x + g").predict(paths[1])).all()


def test_predict_number_that_is_both_code_and_label_is_refused(tmp_path):
    value_labels = {1: "0", 2: "1", 3: "2", 4: "3+"}
    model = cl.fit(path := write_labelled(tmp_path / "1.dta", value_labels), "y ~ x + g")
    assert_close(model.predict(PANEL | {"g": [value_labels[code] for code in PANEL["g"]]}), model.predict(path))
    pl.DataFrame(PANEL).write_csv(tmp_path / "codes.csv")
    for data in (PANEL, {"x": 1, "g": 1}, tmp_path / "codes.csv"):
        with pytest.raises(cl.InputError, match="could be the label '1' or the code of '0'"):
            model.predict(data)


def test_merge_summaries_that_name_one_level_differently_is_refused(tmp_path):
    instants = pd.date_range("2020-01-01 09:00", periods=4, freq="h").repeat(3)
    pairs = [
        [write_labelled(tmp_path / f"{name}.dta", REGIONS | {4: name}) for name in ("South", "East")],
        [write_labelled(tmp_path / "labelled.dta", REGIONS), PANEL],
        [pd.DataFrame(PANEL | {"g": times}) for times in (instants, instants.tz_localize("Europe/Berlin"))],
    ]
    for pair in pairs:
        first, second = (cl.summarize(data, "y ~ x + C(g)") for data in pair)
        assert first.merge(first).rows == second.merge(second).rows == 24
        with pytest.raises(cl.InputError, match="how they name the levels of g"):
            first.merge(second)


def test_fit_equal_numbers_kept_apart_as_text_are_reported():
    model = cl.fit(PANEL | {"g": np.repeat(["0.5", "0.50", "1", "2"], 3)}, "y ~ x + C(g)")
    assert "equal numbers are separate levels: '0.5' and '0.50'" in format_ledger(model)


def test_fit_large_identifiers_in_a_list_with_nan_stay_distinct():
    assert cl.fit(PANEL, "y ~ x", groups=[np.nan, *(2**60 + code for code in PANEL["g"][1:])]).groups == 4
