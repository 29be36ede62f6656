"""An exposure that is given as the offset without its logarithm."""

import numpy as np
import pytest
from support import apply_inverse_link, assert_close

import collinea as cl

pytestmark = pytest.mark.parametrize("family", ["binomial", "poisson"])


def generate_table(rng, family, days, link=None):
    x = rng.standard_normal(len(days))
    means = apply_inverse_link(0.5 * x + (np.log(days / days.mean()) if link is None else link), family)
    y = rng.poisson(means) if family == "poisson" else rng.binomial(1, means)
    return {"y": y, "x": x, "days": days, "g": np.arange(len(days)) % 4}


def get_notices(result):
    return [str(entry) for entry in result.ledger if entry.urgency == "first"]


@pytest.mark.parametrize("max_days", [30, 365, 100_000])
def test_verbs_exposure_without_logarithm_is_refused(rng, family, max_days):
    table = generate_table(rng, family, rng.integers(1, max_days, 300))
    for verb, formula, options in [
        (cl.fit, "y ~ x", {"offset": "days"}),
        (cl.fit, "y ~ x | g", {"offset": "days", "remedy": "ridge"}),
        (cl.diagnose, "y ~ x + offset(days)", {}),
        (cl.analyze, "y ~ x", {"offset": "days"}),
        (cl.fit, "y ~ x", {"offset": "days", "stream": True}),
    ]:
        with pytest.raises(cl.InputError, match=r"offset 'days' .* offset='log\(days\)'"):
            verb(table, formula, family=family, **options)


def test_fit_small_fractional_exposure_gives_notice(rng, family):
    table = generate_table(rng, family, rng.uniform(0.5, 20, 400))
    [notice] = get_notices(cl.fit(table, "y ~ x", family=family, offset="days"))
    assert "offset='log(days)'" in notice


def test_fit_extreme_offset_with_negative_values_gives_notice(rng, family):
    table = generate_table(rng, family, rng.uniform(1, 60, 400))
    [notice] = get_notices(cl.fit(table, "y ~ x", family=family, offset="days - 30"))
    assert "offset 'days - 30'" in notice


def test_fit_no_convergence_names_offset(rng, family):
    table = generate_table(rng, family, rng.uniform(1, 1e40, 50))
    with pytest.raises(cl.InputError, match="offset '-days'"):
        cl.fit(table, "y ~ x", family=family, offset="-days")


@pytest.mark.parametrize("kind", ["log exposure", "integer score", "large constant", "wide range"])
def test_fit_valid_offset_is_accepted(rng, family, kind):
    link = {
        "log exposure": rng.normal(0, 1.5, 300),
        "integer score": rng.integers(-3, 4, 300),
        "large constant": np.zeros(300),
        "wide range": rng.uniform(-35, 5, 300),
    }[kind]
    table = generate_table(rng, family, link + 40.0, link)
    model = cl.fit(table, "y ~ x", family=family, offset="days")
    assert not get_notices(model)
    assert_close(model.coef, cl.fit(table, "y ~ x", family=family, offset=link).coef, 1e-7)


def test_fit_column_or_effects_cancel_offset_is_accepted(rng, family):
    table = generate_table(rng, family, 20.0 * (1 + np.arange(300) % 4))
    for formula, shift in (("y ~ x + days", [0, 1]), ("y ~ x | g", [0])):
        model = cl.fit(table, formula, family=family, offset="days")
        assert not get_notices(model)
        assert_close(model.coef + shift, cl.fit(table, formula, family=family).coef, 1e-7)


def test_fit_wide_offset_opposed_by_strong_slope_is_accepted(rng, family):
    x, noise = rng.standard_normal((2, 400))
    offset = 10 * x + (8 if family == "binomial" else 1) * noise
    means = apply_inverse_link(offset - 10 * x, family)
    y = rng.poisson(means) if family == "poisson" else rng.binomial(1, means)
    model = cl.fit(x[:, None], y, family=family, offset=offset + 100)
    assert not get_notices(model)
    assert abs(model.coef[0] + 10) < 4 * model.se[0]
