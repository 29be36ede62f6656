"""Separation with absorbed effects, compared with dummies and with a linear program on the explicit design matrix."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pytest
from scipy.linalg import null_space
from scipy.optimize import linprog
from support import apply_inverse_link, assert_close

import collinea as cl
from collinea.problem.likelihood import absorbed_separation

COLUMNS = ("a", "b", "c")
THRESHOLD_TABLE = {"a": np.arange(12.0), "t": np.arange(12) % 2, "y": 1 * (np.arange(12) > 7)}


@dataclass
class RandomPanel:
    table: dict
    factors: list
    options: dict

    @property
    def absorbed_formula(self):
        return f"y ~ {' + '.join(COLUMNS)} | {' + '.join(self.factors)}"

    @property
    def dummy_formula(self):
        return "y ~ " + " + ".join([*COLUMNS, *(f"C({name})" for name in self.factors)])

    @property
    def design_matrix(self):
        dummies = [self.table[name][:, None] == np.unique(self.table[name]) for name in self.factors]
        return np.column_stack([*(self.table[name] for name in COLUMNS), *dummies]).astype(float)


def generate_panel(seed, family, factor_count):
    rng = np.random.default_rng([seed, factor_count])
    sizes = rng.integers(2, 4 if family == "binomial" else 7, factor_count)
    row_count = max(14, int(sizes.sum() - factor_count) ** 2 * (family == "binomial"), 2 * sizes.sum())
    row_count += int(rng.integers(0, 14))
    table = {f"f{index}": rng.permutation(np.arange(row_count) % size) for index, size in enumerate(sizes)}
    factors = list(table)
    table["a"] = rng.standard_normal(row_count).round(2)
    table["b"] = 1000.0 * rng.integers(0, 4, row_count)
    table["c"] = 1.0 * rng.permutation(np.arange(row_count) < rng.integers(1, 6))
    effects = sum(rng.standard_normal(size)[table[name]] for name, size in zip(factors, sizes))
    link = rng.choice([0.3, 1.0, 4.0]) * (table["a"] + effects - table["c"])
    if family == "binomial":
        table["y"] = 1.0 * (rng.logistic(size=row_count) < link)
    else:
        table["y"] = 1.0 * rng.poisson(np.exp(np.minimum(link - 1, 3)))
    table["w"], table["shift"] = rng.integers(1, 5, row_count), rng.uniform(-1, 1, row_count)
    options = {"family": family} | [{}, {"weights": "w"}, {"freq_weights": "w"}][seed % 3]
    return RandomPanel(table, factors, options | ({"offset": "shift"} if seed % 2 else {}))


def solve_separation_oracle(panel):
    """Return the separated rows, and the columns that the other rows do not identify."""
    design, y = panel.design_matrix, panel.table["y"]
    design /= np.abs(design).max(axis=0)
    signs = np.where(y == 0, -1.0, 1.0 * (panel.options["family"] == "binomial"))
    # The dual of the library's program: a row is not separated if a balancing vector can be nonzero in it.
    # That vector is signs * (bounded + unbounded), and is unrestricted in rows with a positive count.
    signed = (design * np.where(signs == 0, 1, signs)[:, None]).T
    bounds = [(0, 1)] * len(y) + [(None if sign == 0 else 0, None) for sign in signs]
    cost = np.repeat([-1.0, 0.0], len(y))
    solution = linprog(cost, A_eq=np.hstack([signed, signed]), b_eq=np.zeros(len(signed)), bounds=bounds)
    is_separated = solution.x[: len(y)] < 0.5
    return is_separated, find_unidentified_columns(design[~is_separated])


def find_unidentified_columns(design):
    directions = null_space(np.vstack([design, np.zeros(design.shape[1])]), rcond=1e-10)
    return tuple(name for name, loadings in zip(COLUMNS, directions) if np.linalg.norm(loadings) > 1e-7)


def check_panel(panel):
    """Assert that absorbing agrees with dummies and the oracle, and return the kind of separation."""
    is_separated, expected_columns = solve_separation_oracle(panel)
    is_finite = np.array([name not in expected_columns for name in COLUMNS])
    options = panel.options | {"errors": "classical"}
    model = cl.fit(panel.table, panel.absorbed_formula, **options)
    diagnosis = cl.diagnose(panel.table, panel.absorbed_formula, **options)
    dummies = cl.diagnose(panel.table, panel.dummy_formula, **options)
    assert tuple(diagnosis.get_columns_with_verdict("separated")) == expected_columns
    assert tuple(name for name in dummies.get_columns_with_verdict("separated") if name in COLUMNS) == expected_columns
    assert np.array_equal(np.isfinite(model.coef), is_finite)
    predictions = model.predict(panel.table)
    assert_close(predictions, cl.fit(panel.table, panel.dummy_formula, **options).predict(panel.table), 1e-7)
    assert np.array_equal(predictions[is_separated], panel.table["y"][is_separated])
    if is_finite.any():
        scale = np.array([panel.table[name].std() for name in COLUMNS])
        np.testing.assert_allclose(model.coef * scale, dummies.coef[:3] * scale, rtol=1e-7, atol=1e-8)
        np.testing.assert_allclose(diagnosis.se[is_finite], dummies.se[:3][is_finite], rtol=1e-6)
    if expected_columns:
        assert model.separation.separated_row_count == is_separated.sum()
        return "complete" if is_separated.all() else "quasi-complete"
    return "effects only" if is_separated.any() else "none"


def is_valid_panel(panel):
    return np.ptp(panel.table["y"]) > 0 and not find_unidentified_columns(panel.design_matrix)


@pytest.mark.slow
@pytest.mark.parametrize("factor_count", [1, 2, 3])
@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_fit_random_panels_match_dummies_and_oracle(family, factor_count):
    panels = (generate_panel(seed, family, factor_count) for seed in range(18))
    kinds = Counter(map(check_panel, filter(is_valid_panel, panels)))
    assert kinds.total() >= 15
    assert min(kinds["none"] + kinds["effects only"], kinds["quasi-complete"]) >= 2
    assert kinds["complete"] >= 2 or family == "poisson"


@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_fit_rows_exceed_first_linear_program_matches_oracle(family, monkeypatch):
    monkeypatch.setattr(absorbed_separation, "_INITIAL_ROW_COUNT", 1)
    panels = (generate_panel(seed, family, 2) for seed in range(100, 108))
    assert "quasi-complete" in list(map(check_panel, filter(is_valid_panel, panels)))


@pytest.mark.parametrize(("family", "seed"), [("binomial", 34), ("binomial", 61), ("poisson", 38), ("poisson", 79)])
def test_fit_diverging_effects_of_three_factors_match_oracle(family, seed):
    assert check_panel(generate_panel(seed, family, 3)) != "none"


def test_analyze_threshold_beside_absorbed_effects_is_separated():
    analysis = cl.analyze(THRESHOLD_TABLE, "y ~ a | t", resamples=4, repeats=1, remedies=["ols", cl.Ridge(0.1)])
    assert analysis.diagnosis.verdicts == {"a": "separated"}
    assert analysis.diagnosis.separated_by == ("a",)
    assert "a, beside the effects of t, predicts y without error in all 12 rows" in str(analysis.advice.headline)


def test_fit_separated_model_predicts_same_after_loading(tmp_path):
    cl.fit(THRESHOLD_TABLE, "y ~ a | t").save(tmp_path / "model.json")
    model = cl.load(tmp_path / "model.json")
    assert np.isnan(model.coef).all()
    assert np.array_equal(model.predict(THRESHOLD_TABLE), THRESHOLD_TABLE["y"])


@pytest.mark.parametrize(
    "remedy",
    [cl.Prior({"a": (0, 1)}), cl.LeastSquares(upper={"a": 2}), cl.LeastSquares(lower={"a": -2}, upper={"a": 2})],
    ids=repr,
)
def test_fit_prior_or_bound_blocks_separation_is_finite(remedy):
    expected = cl.fit(THRESHOLD_TABLE, "y ~ a + C(t)", remedy).coef[:1]
    assert_close(cl.fit(THRESHOLD_TABLE, "y ~ a | t", remedy).coef, expected, 1e-7)


def test_fit_bound_allows_separation_is_refused():
    with pytest.raises(cl.InputError, match="Even within the bounds"):
        cl.fit(THRESHOLD_TABLE, "y ~ a | t", cl.LeastSquares(lower=0))


def test_fit_kept_column_separates_is_nan():
    table = THRESHOLD_TABLE | {"b": np.cos(np.arange(12))}
    assert np.isnan(cl.fit(table, "y ~ a + b | t", cl.Ridge(0.1, keep=["a"])).coef[0])


def test_fit_effects_alone_separate_rows_equals_fit_without_them(rng, tmp_path):
    # Two blocks of levels share no positive count, and all rows that link them are zeros.
    firm, market = np.divmod(np.arange(48) % 16, 4)
    is_linking, is_absent = (firm < 2) & (market >= 2), (firm >= 2) & (market < 2)
    x = rng.standard_normal(48)
    table = {"firm": firm, "market": market, "x": x, "y": (1 + rng.poisson(np.exp(x))) * ~is_linking}
    observed, rest = (
        {name: values[rows] for name, values in table.items()} for rows in (~is_absent, ~is_absent & ~is_linking)
    )
    options = {"family": "poisson", "errors": "hc1"}
    model, expected = (cl.fit(data, "y ~ x | firm + market", **options) for data in (observed, rest))
    assert_close([model.coef, model.se], [expected.coef, expected.se], 1e-8)
    assert not cl.diagnose(observed, "y ~ x | firm + market", **options).separation
    model.save(tmp_path / "model.json")
    assert np.array_equal(cl.load(tmp_path / "model.json").predict(observed) == 0, is_linking[~is_absent])


@pytest.mark.parametrize(("family", "firm_count"), [("binomial", 100), ("poisson", 2500)])
def test_fit_large_panel_without_separation_solves_no_linear_program(family, firm_count, rng, monkeypatch):
    monkeypatch.setattr(absorbed_separation, "find_separating_direction", lambda *_: pytest.fail("It was called."))
    firm, year, x = rng.integers(0, firm_count, 20_000), rng.integers(0, 8, 20_000), rng.standard_normal(20_000)
    means = apply_inverse_link(2 * x - 3 + 0.5 * rng.standard_normal(firm_count)[firm], family)
    y = rng.poisson(means) if family == "poisson" else rng.binomial(1, means)
    model = cl.fit({"firm": firm, "year": year, "x": x, "y": y}, "y ~ x | firm + year", family=family)
    assert model.separation is None
    assert abs(model.coef[0] - 2) < 4 * model.se[0]
