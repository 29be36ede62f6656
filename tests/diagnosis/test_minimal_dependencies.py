"""A dependency names the columns that matter to it, and no others."""

import numpy as np
import pytest

import collinea as cl

X = np.array([1, 3, 2, 5, 4, 8, 2, 7, 3, 6, 9, 4])
Z = np.array([2, 1, 4, 3, 6, 2, 5, 5, 1, 7, 3, 4])
Y = np.array([2, 5, 3, 9, 6, 14, 1, 9, 4, 8, 15, 7])
W = np.array([1, 2, 3, 1, 4, 2, 2, 1, 3, 5, 1, 2])
T = np.tile([1, 2, 3], 4)


def make_dummies(levels_by_name, row_count=12):
    table = {name: 1.0 * (np.arange(row_count) % 6 == level) for name, level in levels_by_name.items()}
    return table | {"y": np.resize(Y[:11], row_count)}


def list_equations(table):
    return sorted(str(dependency) for dependency in cl.diagnose(table, "y").dependencies)


@pytest.mark.parametrize("row_count", [12, 600])
@pytest.mark.parametrize("stem", ["hol_", "hol"])
def test_diagnose_identical_dummy_pairs_are_named_duplicates(stem, row_count):
    table = make_dummies({stem + letter: index // 2 for index, letter in enumerate("abcdef")}, row_count)
    diagnosis = cl.diagnose(table, "y")
    assert [(dependency.kind, str(dependency)) for dependency in diagnosis.dependencies] == [
        ("duplicate", f"{stem}{later} = {stem}{earlier}") for earlier, later in ("ab", "cd", "ef")
    ]
    assert "*" not in str(diagnosis)


@pytest.mark.parametrize("copy_name", ["hol_d", "hol_a_copy", "xmas"])
def test_diagnose_copy_of_one_dummy_is_a_duplicate(copy_name):
    table = make_dummies({"hol_a": 0, "hol_b": 1, "hol_c": 2, copy_name: 0}, 60)
    assert list_equations(table) == [f"{copy_name} = hol_a"]


def test_diagnose_total_with_same_stem_avoids_wildcard():
    table = make_dummies({"hol_a": 0, "hol_b": 1, "hol_c": 2}, 60)
    table["hol_score"] = table["hol_a"] + 2 * table["hol_b"] + 3 * table["hol_c"]
    assert list_equations(table) == ["hol_score is determined by hol_a/hol_b/…"]


def test_diagnose_copies_with_distinct_stems_keep_wildcards():
    table = make_dummies({f"{stem}_{level}": level for stem in ("region", "zone") for level in range(3)}, 60)
    [equation] = list_equations(table)
    assert set(equation.split(" is determined by ")) == {"region_*", "zone_*"}


def test_importance_two_sets_with_one_stem_have_separate_shares():
    rng = np.random.default_rng(0)
    first, second = rng.integers(0, 3, (2, 300))
    table = {"q_a": first == 1, "q_b": first == 2, "q_c": second == 1, "q_d": second == 2}
    table = {name: 1.0 * values for name, values in table.items()}
    result = cl.importance(table, first + second + rng.standard_normal(300))
    assert result.share.keys() == {"q_a/q_b", "q_c/q_d"}
    assert sum(result.share.values()) == pytest.approx(result.r2)


def test_diagnose_factor_in_rounding_residual_is_omitted():
    hi, lo = X / 7 + 290, Z / 3 + 275
    table = {"hi": hi, "lo": lo, "span": hi - lo + 1e-5 * (T - 2) + 1e-7 * W, "t": T, "y": Y}
    [dependency] = cl.diagnose(table, "y ~ hi + lo + span + C(t)").dependencies
    assert set(dependency.columns) == {"hi", "lo", "span"}
    assert str(dependency.solved_for("span")) == "span ≈ hi − lo (to rounding)"


@pytest.mark.parametrize("seed", range(40))
def test_diagnose_rounding_size_terms_are_omitted_and_larger_kept(seed):
    rng = np.random.default_rng(seed)
    row_count, unit = rng.choice([30, 300]), 10.0 ** rng.integers(-3, 4)
    hi, lo = unit * (rng.standard_normal((2, row_count)) + rng.choice([0, 300]))
    levels, covariate = np.arange(row_count) % rng.integers(2, 6), rng.standard_normal(row_count)
    has_factor = rng.random() < 0.7
    effect = levels / levels.std() if has_factor else covariate
    table = {"hi": hi, "lo": lo, "t": levels, "covariate": covariate, "y": rng.standard_normal(row_count)}
    for size, extra_names in ((10 ** rng.uniform(-8, -4.5), set()), (0.02, {"t" if has_factor else "covariate"})):
        table["span"] = hi - lo + unit * size * (effect + 0.01 * rng.standard_normal(row_count))
        for data in (table, iter([table])):
            [dependency] = cl.diagnose(data, "y ~ hi + lo + span + C(t) + covariate").dependencies
            assert {name.partition("[")[0] for name in dependency.columns} == {"hi", "lo", "span", *extra_names}


def test_diagnose_factor_within_decimal_rounding_is_omitted():
    rng = np.random.default_rng(0)
    hi, lo = rng.standard_normal((2, 200)).round(2)
    levels = np.arange(200) % 3
    table = {"hi": hi, "lo": lo, "t": levels, "span": hi - lo + 0.003 * levels + 1e-5 * rng.standard_normal(200)}
    [dependency] = cl.diagnose(table, categorical="t").dependencies
    assert (set(dependency.columns), dependency.holds) == ({"hi", "lo", "span"}, "to rounding")


def test_diagnose_tiny_part_of_total_is_kept():
    rng = np.random.default_rng(0)
    salary, fee = rng.uniform(1e6, 9e6, 100), rng.uniform(0, 30, 100)
    table = {"salary": salary.round(2), "fee": fee.round(2), "total": (salary + fee).round(2)}
    [dependency] = cl.diagnose(table).dependencies
    assert str(dependency) == "total ≈ salary + fee (to rounding)"
