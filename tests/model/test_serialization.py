import json
import pickle

import numpy as np
import polars as pl
import pytest
from acceptance import require_acceptance
from hypothesis import given, settings
from hypothesis import strategies as st
from support import FIXTURES, assert_close, corrupt_bytes, make_correlated_data

import collinea as cl

REMEDIES = [
    "ols",
    "ridge",
    "pcr",
    "pls",
    "lasso",
    "enet",
    cl.Drop(),
    cl.Drop("cars", then="ridge"),
    cl.Combine({"both": "ground + upper", "each": "garage / ground"}),
    cl.Prior({"ground": (0.1, 0.05)}),
    cl.Drop("area", then=cl.TotalLeastSquares({"garage": 5, "price": 20})),
]


@pytest.mark.parametrize("remedy", REMEDIES, ids=str)
@pytest.mark.parametrize("target", ["price", "price ~ . + cars:kind + log(area) + garage^2"])
def test_save_and_load_round_trips_exactly(tmp_path, houses, remedy, target):
    incomplete = houses.with_columns(houses["garage"].clone().scatter([2, 9], None))
    model = cl.fit(incomplete, target, remedy, missing="impute", center=True)
    model.save(tmp_path / "model.json")
    new = incomplete.with_columns(houses["area"].clone().scatter(5, 10))
    for copy in (cl.load(tmp_path / "model.json"), pickle.loads(pickle.dumps(model))):
        assert np.array_equal(copy.predict(new), model.predict(new))
        assert copy.check(new).to_dict() == model.check(new).to_dict()
        assert copy.check(new).flagged[5]
        assert copy.to_dict() == model.to_dict()
        assert str(copy) == str(model)


def test_load_wide_model_preserves_check(tmp_path, rng):
    x, y = make_correlated_data(rng, 30, 200)
    model = cl.fit(x[:20], y[:20], "pls")
    model.save(tmp_path / "model.json")
    assert cl.load(tmp_path / "model.json").check(x).to_dict() == model.check(x).to_dict()


def test_load_version_1_model_and_summary_succeeds(houses):
    model, summary = cl.load(FIXTURES / "model-1.json"), cl.load(FIXTURES / "summary-1.json")
    expected = pl.read_csv(FIXTURES / "model-1-predictions.csv")
    assert_close(model.predict(expected), expected["prediction"], 1e-14)
    assert model.check(expected).flagged.tolist() == expected["flagged"].to_list()
    assert model.estimate("cars + 220*garage").se > 0
    assert_close(cl.fit(summary, remedy=cl.Ridge(0.1)).coef, cl.fit(houses, "price", cl.Ridge(0.1)).coef)


def test_load_version_1_preserves_centring_and_formulas(houses):
    model, expected = (
        read(FIXTURES / name)
        for read, name in [(cl.load, "model-1-centred.json"), (pl.read_csv, "model-1-centred-predictions.csv")]
    )
    assert np.array_equal(model.predict(expected), expected["prediction"])
    summary = cl.load(FIXTURES / "summary-1-formula.json")
    assert summary.columns[:3] == ("ground / area", "log(I(ground^2))", "I(garage^2) / 1000.0 + upper")
    assert_close(
        cl.fit(summary, remedy=cl.Ridge(0.1)).coef[:3],
        [-26.47673804024585, 45.89362054294285, 0.04907365446129014],
        1e-12,
    )
    assert_close(cl.fit(summary, errors="cluster").se[:2], [30.429678963470472, 3.5575732708857672], 1e-12)


def test_version_1_summary_merges_and_round_trips(houses, tmp_path):
    merged = cl.load(FIXTURES / "summary-1.json").merge(cl.summarize(houses[:50], "price", buckets=10))
    merged.save(tmp_path / "merged.json")
    assert_close(
        cl.fit(cl.load(tmp_path / "merged.json"), remedy=cl.Ridge(0.1)).coef,
        cl.fit(pl.concat([houses, houses[:50]]), "price", cl.Ridge(0.1)).coef,
    )


def test_load_version_2_model_and_summary_succeeds(houses):
    model, summary = cl.load(FIXTURES / "model-2.json"), cl.load(FIXTURES / "summary-2.json")
    assert_close(model.predict(houses), cl.fit(houses, "price ~ cars*kind + garage", center=True).predict(houses))
    assert_close(cl.fit(summary, remedy=cl.Ridge(0.1)).coef, cl.fit(houses, "price", cl.Ridge(0.1)).coef)


def write_edited_model(tmp_path, change):
    record = json.loads((FIXTURES / "model-1.json").read_text())
    change(record)
    (tmp_path / "model.json").write_text(json.dumps(record))
    return tmp_path / "model.json"


def test_load_newer_version_raises(tmp_path):
    with pytest.raises(cl.InputError, match="newer Collinea"):
        cl.load(write_edited_model(tmp_path, lambda record: record.update(version=99, coef=None)))


def test_load_does_not_execute_code(tmp_path):
    attack = f"__import__('pathlib').Path({str(tmp_path / 'ran')!r}).touch()"
    with pytest.raises(cl.InputError):
        cl.load(
            write_edited_model(
                tmp_path, lambda record: record["encoding"]["recipes"]["log(area)"][0].update(source=attack)
            )
        )
    assert not (tmp_path / "ran").exists()


def test_save_is_atomic_and_never_overwrites_input(tmp_path, houses, monkeypatch):
    houses.write_csv(data := tmp_path / "houses.csv")
    model = cl.fit(data, "price")
    (tmp_path / "link.json").symlink_to(data)
    for path in (data, tmp_path / "link.json"):
        with pytest.raises(cl.InputError, match="never overwritten"):
            model.save(path)
    (old := tmp_path / "model.json").write_text("old")
    monkeypatch.setattr("msgspec.json.format", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.save(old)
    assert old.read_text() == "old"
    assert len(list(tmp_path.iterdir())) == 3


def replace_random_field(content, rng):
    record = node = json.loads(content)
    while True:
        key = rng.choice(list(node)) if isinstance(node, dict) else int(rng.integers(len(node)))
        if not isinstance(node[key], dict | list) or not node[key] or rng.random() < 0.2:
            node[key] = [None, -1, 0, 1e308, "", "x", [], {}, [0], True][rng.integers(10)]
            return json.dumps(record).encode()
        node = node[key]


@require_acceptance(0.03)
@pytest.mark.filterwarnings("ignore")
@settings(max_examples=600)
@given(
    st.integers(0, 2**32 - 1),
    st.sampled_from(["model-1", "summary-1", "summary-1-gaps", "model-2", "summary-2"]),
    st.sampled_from([corrupt_bytes, replace_random_field]),
)
def test_damaged_files_give_a_result_or_an_input_error(tmp_path_factory, houses, seed, kind, damage):
    path = tmp_path_factory.getbasetemp() / "damaged.json"
    path.write_bytes(damage((FIXTURES / f"{kind}.json").read_bytes(), np.random.default_rng(seed)))
    try:
        loaded = cl.load(path)
        model = loaded if kind.startswith("model") else cl.fit(loaded, remedy="ridge")
        assert len(model.predict(houses)) == len(model.check(houses).flagged) == 240
        assert str(loaded)
    except cl.InputError as error:
        assert str(error)
        return False
    return True
