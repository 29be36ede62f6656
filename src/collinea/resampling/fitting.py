"""Tuning and fitting remedies on many training sets: the step that every resampling study repeats."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from collinea.core.arrays import BoolArray, FloatArray, IntArray
from collinea.errors import InputError
from collinea.parallel import map_in_parallel, split_into_chunks
from collinea.problem.base import Problem
from collinea.problem.folds import Folds
from collinea.remedies.base import Remedy
from collinea.resampling.scheme import RandomStream, ResamplingScheme
from collinea.resampling.stable_rule import apply_stable_rule
from collinea.resampling.tuning import Tuning, ValidationCurves, cross_validate, extend_grid_while_improving

INNER_FOLD_COUNT = 5


@dataclass(frozen=True)
class TuningOptions:
    """How a remedy's hyperparameter is chosen within one fit."""

    cv: int | str | Folds = INNER_FOLD_COUNT
    rule: str = "min"
    stable_factor: float = 2.0
    stable_resamples: int = 200
    initial_grid_sizes: Mapping[Remedy, int] = field(default_factory=dict)
    """By remedy, the number of grid values that `cross_validate` scores first."""


class SampleFits(NamedTuple):
    """The chosen `settings` (remedies × samples) and the `coefficients` (remedies × samples × parameters)."""

    settings: FloatArray
    coefficients: FloatArray


class SampleLosses(NamedTuple):
    """Test losses, remedies × samples. `losses` has a last, extra row for the null model."""

    settings: FloatArray
    losses: FloatArray
    test_weight_sums: FloatArray
    parameters: FloatArray
    """Slopes and intercepts, also with the null model's row, for the samples whose predictions were requested."""


def tune_remedies(problem: Problem, remedies: Sequence[Remedy], tuning_options: TuningOptions) -> list[Tuning]:
    """Tune each of `remedies` on all rows. They share the folds, with their sufficient statistics and spectra."""
    folds = ResamplingScheme.from_problem(problem).build_folds(
        tuning_options.cv, problem.sampling_design.full_sample_counts, np.zeros(1, np.int64), RandomStream.TUNING
    )
    skipped_fold_count, curves = (
        _count_single_outcome_folds(problem, folds),
        cross_validate(problem.attach_folds(folds), remedies, "Tuning"),
    )
    tunings = (
        _build_tuning(problem, remedy, remedy_curves, tuning_options, len(folds))
        for remedy, remedy_curves in zip(remedies, curves)
    )
    return [
        replace(tuning, family=problem.dataset.family, skipped=skipped_fold_count).drop_nonfinite_settings()
        for tuning in tunings
    ]


def _count_single_outcome_folds(problem: Problem, folds: Folds) -> int:
    """Return the number of `folds` whose training rows have only one class.

    That is allowed only for the earliest folds of a time series, which are then skipped. Otherwise it raises.
    """
    if (class_weight_sums := problem.sampling_design.class_weight_sums) is None:
        return 0
    block_weights = [
        np.bincount(folds.block_indices[0], class_weights, folds.train_mask.shape[1])
        for class_weights in class_weight_sums
    ]
    fold_count = int((folds.train_mask @ np.transpose(block_weights) == 0).any(axis=1).sum())
    if fold_count == len(folds) or (fold_count and not problem.dataset.has_time):
        raise InputError(
            f"In {fold_count:,} of the {len(folds):,} splits the training rows have only one outcome, so nothing can "
            "be fitted to them. Give a count of folds, which are stratified, or give the remedy a setting."
        )
    return fold_count


def tune_closed_form_loo(problem: Problem, remedy: Remedy, tuning_options: TuningOptions) -> Tuning | None:
    """Tune `remedy` by leave-one-out error without refitting. Return None if the problem has no closed form."""
    if (evaluator := problem.build_leave_one_out_evaluator(remedy)) is None:
        return None

    def compute_curves(grid: FloatArray) -> ValidationCurves | None:
        errors = evaluator(grid)
        return None if errors is None else ValidationCurves(grid, errors[0][None], errors[1][None])

    if (curves := compute_curves(problem.propose_grid(remedy))) is None:
        return None
    curves = extend_grid_while_improving(curves, remedy.parameter, 0, lambda _, grid: compute_curves(grid))
    return _build_tuning(problem, remedy, curves, tuning_options, problem.dataset.row_count)


def _build_tuning(
    problem: Problem, remedy: Remedy, curves: ValidationCurves, tuning_options: TuningOptions, fold_count: int
) -> Tuning:
    """Choose a setting from `curves` by the rule in `tuning_options`."""
    if tuning_options.rule != "stable":
        return curves.to_tuning(
            remedy.parameter, int(curves.choose_indices(tuning_options.rule)[0]), tuning_options.rule, fold_count
        )
    unit_counts = problem.sampling_design.full_sample_counts[0]
    stable_result = apply_stable_rule(
        problem, unit_counts, remedy, curves, tuning_options.stable_resamples, tuning_options.stable_factor
    )
    max_sds = stable_result.max_sd[remedy.parameter.compute_input_order(len(stable_result.max_sd))]
    return replace(
        curves.to_tuning(remedy.parameter, stable_result.chosen_index, "stable", fold_count),
        spread=max_sds,
        spread_limit=stable_result.sd_limit,
    )


def fit_samples(
    problem: Problem,
    counts: FloatArray,
    keys: IntArray,
    random_stream: RandomStream,
    remedies: Sequence[Remedy],
    tuning_options: TuningOptions,
    fixed_settings: Sequence[float | None] = (),
) -> tuple[SampleFits, Problem]:
    """Tune and fit every remedy on every sample, using only that sample's rows.

    Args:
        problem: The data.
        counts: Samples × sampling units: how often each unit occurs in each sample.
        keys: Each sample's number, which seeds its inner folds.
        random_stream: Separates these folds from those of other studies.
        remedies: The remedies to fit.
        tuning_options: How settings are chosen.
        fixed_settings: For each remedy, a setting that replaces tuning, or None.

    Returns:
        The fits, and a problem whose training sets are the samples.
    """
    fixed_settings = fixed_settings or [None] * len(remedies)
    tuned = [remedy for remedy, value in zip(remedies, fixed_settings) if remedy.parameter.is_tuned and value is None]
    samples = problem.build_training_sets(
        counts,
        ResamplingScheme.from_problem(problem).build_folds(tuning_options.cv, counts, keys, random_stream)
        if tuned
        else None,
    )
    curves = iter(cross_validate(samples, tuned, None, tuning_options.initial_grid_sizes) if tuned else ())

    def choose_setting(remedy: Remedy, value: float | None) -> FloatArray:
        if value is not None or not remedy.parameter.is_tuned:
            return samples.propose_grid(remedy) if value is None else np.full((len(counts), 1), float(value))
        if tuning_options.rule == "stable":
            return _choose_stable_settings(problem, counts, remedy, next(curves), tuning_options)
        return next(curves).choose_settings(tuning_options.rule)

    settings = np.array(list(map(choose_setting, remedies, fixed_settings)))
    coefficients = np.array([samples.fit_remedy(remedy, grid)[:, 0] for remedy, grid in zip(remedies, settings)])
    return SampleFits(settings[:, :, 0], coefficients), samples


def score_samples(
    problem: Problem,
    train: BoolArray,
    test: BoolArray,
    keys: IntArray,
    remedies: Sequence[Remedy],
    tuning_options: TuningOptions,
    predicted_sample_count: int = 0,
) -> SampleLosses:
    """Tune and fit on each mask in `train`, and return the losses on the matching mask in `test`.

    Parameters are kept for the samples whose key is below `predicted_sample_count`.
    """
    fits, samples = fit_samples(
        problem, train.astype(np.float64), keys, RandomStream.NESTED_INNER_CV, remedies, tuning_options
    )
    test_sets, can_be_fitted = problem.build_test_sets(test.astype(np.float64)), samples.can_be_fitted
    [losses] = samples.compute_losses(test_sets, [fits.coefficients.swapaxes(0, 1)])
    losses = np.where(can_be_fitted, np.vstack([losses.T, samples.compute_null_losses(test_sets)]), 0.0)
    parameters = np.concatenate(
        [
            samples.append_intercepts(fits.coefficients.swapaxes(0, 1)).swapaxes(0, 1),
            samples.compute_null_parameters()[None],
        ]
    )
    parameters = np.where(can_be_fitted[:, None], parameters, np.nan)[:, keys < predicted_sample_count]
    return SampleLosses(fits.settings, losses, (test_sets.weight_sum * can_be_fitted)[None], parameters)


def _choose_stable_settings(
    problem: Problem, counts: FloatArray, remedy: Remedy, curves: ValidationCurves, tuning_options: TuningOptions
) -> FloatArray:
    """Return the setting that the stable rule chooses for each sample in `counts`, as a column."""
    settings = np.empty((len(counts), 1))
    for i, unit_counts in enumerate(counts):
        sample_curves, sample = curves.select_sample(i), problem.build_training_sets(unit_counts[None])
        stable_result = apply_stable_rule(
            sample, unit_counts, remedy, sample_curves, tuning_options.stable_resamples, tuning_options.stable_factor
        )
        settings[i] = sample_curves.grid[0, stable_result.chosen_index]
    return settings


def map_sample_chunks[Outcome: (SampleFits, SampleLosses)](
    problem: Problem, sample_count: int, task: Callable[[IntArray], Outcome], label: str
) -> Outcome:
    """Run `task` on the sample numbers in chunks of bounded memory, and concatenate the outcomes by sample."""
    chunk_count = len(split_into_chunks(sample_count, problem.compute_samples_per_chunk(INNER_FOLD_COUNT)))
    # An even number of chunks keeps a thread from standing idle through the last one.
    chunks = np.array_split(np.arange(sample_count), min(sample_count, chunk_count + chunk_count % 2))
    outcomes = list(map_in_parallel(task, chunks, label, problem.max_threads))
    return type(outcomes[0])(*(np.concatenate(arrays, axis=1) for arrays in zip(*outcomes)))
