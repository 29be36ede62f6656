"""Dropping and combining columns."""

import numpy as np
import polars as pl
import pytest
from support import assert_close, make_correlated_data

import collinea as cl


def test_drop_matches_fit_without_column(diabetes):
    for then in ("ols", cl.Ridge([0.01, 1]), cl.PLS(2)):
        dropped, without = (
            cl.fit(diabetes, "target", cl.Drop("s2", then=then)),
            cl.fit(diabetes.drop("s2"), "target", then),
        )
        assert_close(dropped.coef, np.insert(without.coef, 5, 0))
    model = cl.fit(diabetes, "target", cl.Drop("s2"))
    assert_close(np.delete(model.se, 5), cl.fit(diabetes.drop("s2"), "target").se)
    assert model.p_value is None
    assert "change their meaning" in model.notes[0]


def test_drop_by_vif_matches_reference(rng):
    x, y = make_correlated_data(rng, 300, 40, 0.97)
    kept = list(range(40))
    while (vif := np.linalg.inv(np.corrcoef(x[:, kept].T)).diagonal()).max() > 10:
        kept.pop(int(np.argmax(vif * (1 + 1e-9 * np.array(kept)))))
    assert np.flatnonzero(cl.fit(x, y, cl.Drop()).coef).tolist() == kept


def test_drop_keeps_protected_columns(diabetes, houses):
    assert "Dropped s1." in cl.fit(diabetes, "target", cl.Drop()).notes[0]
    assert "Dropped s2" in cl.fit(diabetes, "target", cl.Drop(protect=["s1"])).notes[0]
    assert cl.fit(houses, "price", cl.Drop(max_vif=1000)).notes[0].startswith("Dropped area.")
    assert cl.fit(houses, "price", cl.Drop(max_vif=1000, protect=["area"])).estimable.sum() == 7


def test_drop_reselects_columns_per_resample(rng):
    x, y = make_correlated_data(rng, 60, 3, 0.96, size=3)
    shares = cl.stability(x, y, cl.Drop(), 100).share_zero
    assert ((shares > 0) & (shares < 1)).sum() >= 2


@pytest.mark.parametrize("then", ["ols", cl.Ridge([0.01, 1.0])])
def test_combine_matches_fit_on_index(diabetes, then):
    by_hand = diabetes.with_columns(s1=(pl.col("s1") + pl.col("s2")) / 2).drop("s2")
    model, expected = (
        cl.fit(diabetes, "target", cl.Combine({"lipids": "(s1 + s2) / 2"}, then)),
        cl.fit(by_hand, "target", then),
    )
    assert_close(model.predict(diabetes), expected.predict(by_hand))
    assert_close(model.coef[4:6], [expected.coef[4] / 2] * 2)
    if then == "ols":
        assert_close(model.estimate("s1 + s2").se, expected.se[4])


def test_combine_ratio_matches_fit_on_derived_column(diabetes):
    by_hand = diabetes.with_columns(ratio=pl.col("s1") / pl.col("s3"))
    remedy = cl.Combine({"ratio": "s1 / s3"})
    model, expected = cl.fit(diabetes, "target", remedy), cl.fit(by_hand.drop("s1", "s3"), "target")
    assert model.columns[-1] == "ratio"
    assert_close(model.predict(diabetes), expected.predict(by_hand))
    assert_close(model.predict(diabetes), model.intercept + by_hand.select(model.columns).to_numpy() @ model.coef)
    actual = cl.compare(diabetes, "target", ["ols", remedy], resamples=5, repeats=2)
    assert_close(
        actual["combine"].rmse,
        cl.compare(by_hand.drop("s1", "s3"), "target", ["ols"], resamples=5, repeats=2)["ols"].rmse,
    )


def test_combine_reusing_combined_column_raises(diabetes):
    for name in ("s1", "s2"):
        for remedy in (
            cl.Drop(name, then=cl.Combine({"i": "s1 + s2"})),
            cl.Combine({"i": "s1 + s2"}, cl.Prior({name: (5, 1)})),
        ):
            with pytest.raises(cl.InputError, match=name):
                cl.fit(diabetes, "target", remedy)
