"""Cross-validation folds, bootstrap resamples and the statistics computed from them."""

import numpy as np
import pytest
from sklearn.model_selection import GroupKFold, KFold, ShuffleSplit, TimeSeriesSplit
from support import (
    assert_close,
    build_test_problem,
    fit_reference_model,
    make_correlated_data,
    simulate_outcomes,
    stack_columns,
)

import collinea as cl
from collinea.problem.folds import Folds
from collinea.resampling.fitting import TuningOptions
from collinea.resampling.scheme import RandomStream, ResamplingScheme
from collinea.resampling.tuning import cross_validate
from collinea.studies.comparison import RemedyGroup, ResamplingConfig, compare_remedies


class Spy(cl.Ridge):
    """Records the mean target of every training set. With y = 2^row, that mean encodes the row indices."""

    seen = []  # noqa: RUF012

    def solve_path(self, stack, grid):
        self.seen.extend(np.round(stack.mean[:, -1] * stack.weight_sum).astype(int).tolist())
        return super().solve_path(stack, grid)


def decode_row_mask(total, rows):
    return (total >> np.arange(rows)) & 1 == 1


def all_splits(x, y, **options):
    """Yield the outer splits, and the inner splits of each outer training set and of some resamples."""
    scheme, numbers = ResamplingScheme.from_problem(build_test_problem(x, y, **options)), np.arange(20)
    outer = scheme.build_folds(10, scheme.sampling_design.full_sample_counts, numbers[:1], RandomStream.OUTER_CV)
    train, test = outer.get_unit_masks(np.zeros(len(outer), int), np.arange(len(outer)))
    yield from zip(train, test)
    for counts in (train[:20].astype(float), scheme.draw_bootstrap_counts(numbers, RandomStream.RESAMPLE)):
        inner = scheme.build_folds(5, counts, numbers[: len(counts)], RandomStream.NESTED_INNER_CV)
        samples, splits = np.divmod(np.arange(len(counts) * len(inner)), len(inner))
        yield from zip(*(mask & (counts[samples] > 0) for mask in inner.get_unit_masks(samples, splits)))


@pytest.mark.parametrize("given", ["groups", "time", "both"])
@pytest.mark.parametrize("firms", [12, 1500])
def test_no_group_and_no_future_row_reaches_a_training_fold(rng, given, firms):
    order = rng.permutation(firms * 20)
    firm, year = (order // 20).astype(str), 2000 + order % 20
    options = {name: values for name, values in (("groups", firm), ("time", year)) if given in (name, "both")}
    tested = 0
    for train, test in all_splits(*make_correlated_data(rng, len(order), 2), **options):
        tested += test.any()
        assert given == "time" or not set(firm[train]) & set(firm[test])
        assert given == "groups" or not test.any() or year[train].max(initial=0) < year[test].min()
    assert tested > 100


def test_cv_training_sets_contain_whole_groups_and_earlier_times(rng):
    x, y = rng.standard_normal((24, 2)), 2.0 ** np.arange(24)
    label = rng.permutation(24) // 2
    for option in ("groups", "time"):
        Spy.seen.clear()
        cl.fit(x, y, Spy([1.0, 2.0]), cv=4, **{option: label})
        assert len(set(Spy.seen)) == 5
        for used in (decode_row_mask(total, 24) for total in Spy.seen):
            assert not set(label[used]) & set(label[~used])
            assert option == "groups" or label[used].max() < label[~used].min(initial=99)


def test_bootstrap_draws_whole_groups_and_time_blocks(rng):
    x, y = make_correlated_data(rng, 300, 2)
    label = np.arange(300) // 3
    for option, least_likeness in (("groups", -0.1), ("time", 0.6)):
        counts = ResamplingScheme.from_problem(build_test_problem(x, y, **{option: label})).draw_bootstrap_counts(
            np.arange(200), RandomStream.RESAMPLE
        )
        assert (counts.reshape(200, 100, 3).std(axis=2) == 0).all()
        assert (counts.sum(axis=1) == 300).all()
        assert least_likeness < np.corrcoef(counts[:, :-3].ravel(), counts[:, 3:].ravel())[0, 1] < least_likeness + 0.3


def test_nested_cv_error_matches_tuned_refits(rng):
    x, y = make_correlated_data(rng, 60, 5)
    outer, scheme = np.arange(60) % 4, ResamplingScheme.from_problem(build_test_problem(x, y))
    comparison = cl.compare(x, y, resamples=2, cv=outer)
    for name, outcome in comparison.items():
        squares = 0
        for k in range(4):
            train = outer != k
            inner = scheme.build_folds(
                5, train[None].astype(float), np.array([k]), RandomStream.NESTED_INNER_CV
            ).block_indices[0, train]
            squares += np.square(cl.fit(x[train], y[train], name, cv=inner).predict(x[~train]) - y[~train]).sum()
        assert_close(outcome.rmse, np.sqrt(squares / 60), 1e-9)


def test_stability_explicit_resamples_match_refits(rng):
    x, y = make_correlated_data(rng, 40, 4)
    drawn = rng.integers(0, 40, (25, 40))
    stability = cl.stability(x, y, cl.Lasso(0.3), drawn)
    expected = np.array([fit_reference_model(x[rows], y[rows], "lasso", 0.3)[1] for rows in drawn]) * x.std(axis=0)
    assert_close(stability.coef_std, expected, 1e-9)
    assert_close([stability.mean, stability.sd], [expected.mean(axis=0), expected.std(axis=0)], 1e-9)
    assert_close(
        [stability.share_zero, stability.share_positive],
        [(abs(expected) < 1e-12).mean(axis=0), (expected > 1e-12).mean(axis=0)],
    )


def test_stability_frequency_weights_sd_approximates_repeated_rows(rng):
    x, y = make_correlated_data(rng, 50, 2, 0.5)
    weighted = cl.stability(x, y, "ols", 2000, freq_weights=np.full(50, 4)).sd
    np.testing.assert_allclose(weighted, cl.stability(x.repeat(4, axis=0), y.repeat(4), "ols", 2000).sd, rtol=0.08)


@pytest.mark.parametrize(
    "splitter", [KFold(4), TimeSeriesSplit(3, gap=2), ShuffleSplit(9, test_size=0.2, train_size=0.5, random_state=0)]
)
def test_cv_non_complementary_splits_match_reference(rng, splitter):
    x, y = make_correlated_data(rng, 150, 4)
    errors = []
    for train, test in splitter.split(x):
        intercept, coef = fit_reference_model(x[train], y[train], "ridge", 0.1)
        errors.extend(y[test] - intercept - x[test] @ coef)
    assert_close(cl.fit(x, y, cl.Ridge([0.1]), cv=splitter).tuning.mse, [np.mean(np.square(errors))])


def test_cv_splits_conflicting_with_groups_or_time_raise(rng):
    x, y = make_correlated_data(rng, 40, 2)
    assert cl.fit(x, y, "ridge", cv=GroupKFold(4), groups=np.arange(40) % 8).tuning.folds == 4
    for option, message in (("groups", "both sides"), ("time", "not before")):
        with pytest.raises(cl.InputError, match=message):
            cl.fit(x, y, "ridge", cv=KFold(4), **{option: np.arange(40) % 8})


def test_cv_fold_count_is_capped_by_rows_and_groups(rng):
    x, y = make_correlated_data(rng, 12, 2)
    assert cl.fit(x[:6], y[:6], "ridge").tuning.folds == 6
    assert cl.fit(x, y, "ridge", groups=np.arange(12) % 3).tuning.folds == 3


def test_stable_rule_meets_stability_limit_at_low_cost(diabetes):
    model = cl.fit(diabetes, "target", "ridge", rule="stable")
    assert 0.02 < model.tuning.chosen < 0.045
    assert 0 <= model.tuning.cost < 0.01
    limit = 2 * cl.diagnose(diabetes, "target").residual_sd / np.sqrt(442)
    assert_close(model.tuning.spread_limit, limit)
    assert cl.stability(diabetes, "target", "ridge", rule="stable").sd.max() < 1.12 * limit
    assert cl.fit(diabetes, "target", "ridge", rule="stable", stable_factor=3).setting < model.setting
    assert 54 < cl.compare(diabetes, "target", ["ridge"], resamples=10, repeats=1, rule="stable")["ridge"].rmse < 56


def test_test_set_is_scored_and_does_not_affect_tuning(diabetes):
    train, test = diabetes[:300], diabetes[300:]
    model, blind = cl.fit(train, "target", "lasso", test=test), cl.fit(train, "target", "lasso")
    assert np.array_equal(model.coef, blind.coef)
    assert_close(model.test_rmse, np.sqrt(np.mean((blind.predict(test) - test["target"].to_numpy()) ** 2)))
    shared = cl.fit(diabetes, "target", "lasso", test=0.25)
    held = np.isin(np.arange(442), shared.ledger[0].rows)
    assert held.sum() == 110
    assert_close(
        shared.test_rmse, cl.fit(diabetes.filter(~held), "target", "lasso", test=diabetes.filter(held)).test_rmse
    )
    assert "test" in str(cl.analyze(diabetes, "target", test=0.25, resamples=10, repeats=1))


def test_test_fraction_respects_time_and_groups(diabetes):
    label = np.arange(442) % 20
    assert set(label[list(cl.fit(diabetes, "target", test=0.2, time=label).ledger[0].rows)]) == {16, 17, 18, 19}
    assert len(set(label[list(cl.fit(diabetes, "target", test=0.2, groups=label).ledger[0].rows)])) == 4


def test_stability_bucket_resampling_approximates_row_resampling(rng):
    x, y = make_correlated_data(rng, 40_000, 6)
    x, y = x[np.argsort(y)], np.sort(y)
    by_bucket, by_row = (
        cl.stability(x, y, "ols", 400),
        cl.stability(x, y, "ols", rng.integers(0, 40_000, (200, 40_000))),
    )
    assert "buckets" in by_bucket.drawn
    np.testing.assert_allclose(by_bucket.sd, by_row.sd, rtol=0.25)
    np.testing.assert_allclose(by_bucket.sd, cl.fit(x, y).se * x.std(axis=0), rtol=0.2)


@pytest.mark.parametrize("noise", [0.001, 0.02, 1])
def test_stable_rule_does_not_overshrink_strong_signal(rng, noise):
    a, b, c = rng.standard_normal((3, 200))
    x = stack_columns(a, a + 0.1 * b, c)
    y = x.sum(axis=1) + noise * rng.standard_normal(200)
    np.testing.assert_allclose(cl.fit(x, y, "ridge", rule="stable").coef, 1, atol=0.3)
    shortlist = cl.analyze(x, y, "select", resamples=50, repeats=1).advice.shortlist
    assert "x3" in shortlist.columns
    assert shortlist.rmse < 1.2 * shortlist.best_rmse


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_deferring_implausible_settings_preserves_selection(family, rng):
    x, y = make_correlated_data(rng, 60, 40)
    problem = build_test_problem(
        x, y + 3 * rng.standard_normal(60) if family == "gaussian" else simulate_outcomes(rng, x, family)
    )
    line_up = [RemedyGroup(problem, None, {"lasso": cl.Lasso()})]
    whole, deferred = (
        compare_remedies(line_up, ["lasso"], ResamplingConfig(20, 5, 1, TuningOptions(), False, defers_settings))[
            "lasso"
        ]
        for defers_settings in (False, True)
    )
    assert whole.model.tuning.plausible_setting_count < 90
    assert np.array_equal(deferred.stability.chosen, whole.stability.chosen)
    assert_close(deferred.error, whole.error, 1e-5)


def test_cross_validate_extends_settings_while_error_decreases(rng):
    problem = build_test_problem(*make_correlated_data(rng, 100, 8))
    samples = problem.attach_folds(Folds.from_test_blocks(np.arange(100)[None] % 5, 5))
    [whole], [deferred] = (cross_validate(samples, [cl.Lasso()], None, first) for first in ({}, {cl.Lasso(): 5}))
    assert_close(deferred.mse, whole.mse)


def test_stability_streamed_frequency_weights_approximates_in_memory(rng):
    x, y = make_correlated_data(rng, 3000, 4)
    table = {**dict(zip("abcd", x.T)), "y": y, "seen": rng.integers(1, 100, 3000)}
    whole, streamed = (cl.stability(table, "y", freq_weights="seen", stream=stream).sd for stream in (False, True))
    assert np.allclose(streamed, whole, rtol=0.2)
