"""The two resampling studies: the bootstrap distribution of coefficients, and nested cross-validation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from collinea.core.arrays import FloatArray, IntArray
from collinea.core.rows import Rows
from collinea.errors import InputError
from collinea.parallel import map_in_parallel, split_into_chunks
from collinea.problem.base import Problem
from collinea.problem.folds import Folds
from collinea.problem.residuals import compute_held_out_residuals
from collinea.problem.scores import OutOfFoldResult
from collinea.remedies.base import Remedy
from collinea.remedies.parameter import PLACEHOLDER_GRID
from collinea.resampling.fitting import (
    SampleFits,
    SampleLosses,
    TuningOptions,
    fit_samples,
    map_sample_chunks,
    score_samples,
)
from collinea.resampling.scheme import RandomStream, ResamplingScheme

MAX_EQUIVALENT_ERROR_RATIO = 1.01
"""Errors within this ratio are treated as equal, since 1% is no reason to change remedy."""
_FOLD_COUNT_RANGE = (10, 100)
_MAX_INDISTINGUISHABLE_LOSS_RATIO = 4.0
"""A ratio of losses: twice the root mean square error."""


def fit_bootstrap_samples(
    problem: Problem,
    resamples: int | IntArray,
    remedies: Sequence[Remedy],
    tuning_options: TuningOptions,
    fixed_settings: Sequence[float | None] = (),
) -> SampleFits:
    """Tune and fit `remedies` on each resample. `resamples` is a count, or the row indices of each resample."""

    def fit_chunk(keys: IntArray) -> SampleFits:
        if isinstance(resamples, int):
            counts = ResamplingScheme.from_problem(problem).draw_bootstrap_counts(keys, RandomStream.RESAMPLE)
        else:
            counts = np.array(
                [
                    np.bincount(row_indices[row_indices >= 0], minlength=len(problem.sampling_design))
                    for row_indices in resamples[keys]
                ],
                float,
            )
            if not counts.any(axis=1).all():
                raise InputError("One of the given resamples has only rows that were dropped.")
        return fit_samples(
            problem, counts, keys, RandomStream.RESAMPLE_INNER_CV, remedies, tuning_options, fixed_settings
        )[0]

    resample_count = resamples if isinstance(resamples, int) else len(resamples)
    return map_sample_chunks(problem, resample_count, fit_chunk, "Resampling")


@dataclass(frozen=True)
class CrossValidationResult:
    """Summed test losses, remedies × repeats × folds. The null model is the last remedy."""

    losses: FloatArray
    weight_sums: FloatArray
    """The weight of each test fold, repeats × folds."""
    settings: FloatArray
    fold_count: int
    out_of_fold_predictions: list[OutOfFoldResult] | None = None

    def compute_mean_deviance(self, losses: FloatArray) -> FloatArray:
        """Return one remedy's mean deviance in each repeat, over the folds in which its fit is finite."""
        with np.errstate(invalid="ignore"):
            return np.nansum(losses, axis=1) / (self.weight_sums * ~np.isnan(losses)).sum(axis=1)

    def compute_log_half_width(self, losses: FloatArray, deviance_variation: float, sample_size: float) -> float:
        """Return the half-width of a 95% interval for the log of the mean deviance.

        It is the larger of two estimates. One treats rows as independent, with the coefficient of variation
        `deviance_variation`. The other, from the folds, also reflects groups and long tails, but is noisy.
        """
        from scipy.special import stdtrit

        weight_sums = self.weight_sums * ~np.isnan(losses)
        fold_counts, row_half_width = (
            np.count_nonzero(weight_sums, axis=1),
            1.96 * deviance_variation / math.sqrt(sample_size),
        )
        if fold_counts.min() < 2 or not (mean := np.nansum(losses) / weight_sums.sum()) > 0:
            return row_half_width
        deviations = (np.nan_to_num(losses) / mean - weight_sums) / weight_sums.sum(axis=1, keepdims=True)
        variance = float(np.mean(np.square(deviations).sum(axis=1) * fold_counts / (fold_counts - 1)))
        return max(row_half_width, float(stdtrit(fold_counts.sum() - len(fold_counts), 0.975)) * math.sqrt(variance))


def run_nested_cv(
    problem: Problem, cv: int | str | Folds, repeats: int, remedies: Sequence[Remedy], tuning_options: TuningOptions
) -> CrossValidationResult:
    """Cross-validate `remedies`, each tuned and scaled on the outer training rows alone."""
    if not isinstance(cv, int) or (problem.sampling_design.periods is not None and not problem.dataset.is_grouped):
        repeats = 1  # nothing random to repeat
    elif problem.sampling_design.periods is None and ResamplingScheme.from_problem(problem).resolve_fold_count(
        cv
    ) == len(problem.sampling_design.bootstrap_units):
        repeats = 1
    outer_folds = ResamplingScheme.from_problem(problem).build_folds(
        cv,
        problem.sampling_design.full_sample_counts.repeat(repeats, axis=0),
        np.arange(repeats),
        RandomStream.OUTER_CV,
    )

    def score_chunk(keys: IntArray) -> SampleLosses:
        train, test = outer_folds.get_unit_masks(*np.divmod(keys, len(outer_folds)))
        # Squared errors follow from the losses, so one repeat's predictions will do.
        predicted_sample_count = len(outer_folds) * (1 if problem.dataset.family.is_gaussian else repeats)
        return score_samples(problem, train, test, keys, remedies, tuning_options, predicted_sample_count)

    fits = map_sample_chunks(problem, repeats * len(outer_folds), score_chunk, "Cross-validating")
    weight_sums = fits.test_weight_sums.reshape(repeats, -1)
    if not weight_sums.any(axis=1).all():
        raise InputError("No split has both test rows and training rows that can be fitted. Check cv, groups and time.")
    losses, settings = (values.reshape(-1, *weight_sums.shape) for values in (fits.losses, fits.settings))
    return CrossValidationResult(
        losses, weight_sums, settings, len(outer_folds), problem.predict_out_of_fold(outer_folds, fits.parameters)
    )


def is_indistinguishable_from_best(losses: FloatArray, best_losses: FloatArray, weight_sums: FloatArray) -> bool:
    """Return whether `losses` (repeats × folds) are not significantly larger than `best_losses`.

    Folds share training rows, so the paired t-test rejects too often. This applies Nadeau and Bengio's correction.
    """
    from scipy.special import stdtrit

    is_scored = weight_sums > 0
    if np.isnan(losses).any():  # the folds that separate are the ones that it would have predicted worst
        return False
    if (
        not best_losses.sum() < losses.sum() < _MAX_INDISTINGUISHABLE_LOSS_RATIO * best_losses.sum()
        or is_scored.sum() < 2
    ):
        return bool(losses.sum() <= best_losses.sum())
    differences, fold_count = (
        (losses - best_losses)[is_scored] / weight_sums[is_scored],
        max(2.0, is_scored.sum() / len(weight_sums)),
    )
    mean = np.average(differences, weights=weight_sums[is_scored])
    variance = (
        np.average((differences - mean) ** 2, weights=weight_sums[is_scored])
        * len(differences)
        / (len(differences) - 1)
    )
    return bool(
        mean <= stdtrit(len(differences) - 1, 0.975) * np.sqrt(variance * (1 / len(differences) + 1 / (fold_count - 1)))
    )


def compute_closed_form_loo(problem: Problem, remedy: Remedy) -> CrossValidationResult | None:
    """Return the leave-one-out error of an untuned `remedy`, without refits or losses by fold; None if unavailable."""
    evaluators = problem.build_leave_one_out_evaluator(remedy), problem.build_leave_one_out_evaluator(None)
    means = [errors[0] for evaluator in evaluators if evaluator and (errors := evaluator(PLACEHOLDER_GRID))]
    if len(means) < 2:
        return None
    weight_sums = problem.weight_sum[None]
    return CrossValidationResult(
        np.reshape(means, (2, 1, 1)) * weight_sums, weight_sums, np.zeros((1, 1, 1)), problem.dataset.row_count
    )


def cross_validate_setting(problem: Problem, remedy: Remedy, setting: float) -> tuple[float, Rows | None]:
    """Return the cross-validated mean squared error of a Gaussian fit at `setting`, and its residuals if available.

    The folds are independent of those that chose the setting.
    """
    # The error of a light penalty peaks where rows equal columns, so a fold must be small beside the gap between them.
    row_count, column_count = problem.dataset.row_count, len(problem.dataset.layout.columns)
    fold_count = int(
        np.clip(
            10 * row_count // max(column_count - row_count, 1) * (column_count >= row_count - 1), *_FOLD_COUNT_RANGE
        )
    )
    folds = ResamplingScheme.from_problem(problem).build_folds(
        fold_count, problem.sampling_design.full_sample_counts, np.zeros(1, np.int64), RandomStream.OUTER_CV
    )
    folded_problem = problem.attach_folds(folds)

    def score_chunk(chunk: slice) -> tuple[FloatArray, FloatArray, FloatArray]:
        splits = np.arange(chunk.start, chunk.stop)
        train, test = folded_problem.split_train_test(0 * splits, splits)
        fits, can_be_fitted = train.fit_remedy(remedy, np.full((len(splits), 1), setting)), train.can_be_fitted
        parameters = np.where(can_be_fitted[:, None], train.append_intercepts(fits)[:, 0], np.nan)
        return train.compute_losses(test, [fits])[0][:, 0] * can_be_fitted, test.weight_sum * can_be_fitted, parameters

    chunks = map_in_parallel(
        score_chunk,
        split_into_chunks(len(folds), folded_problem.splits_per_chunk),
        "Cross-validating",
        folded_problem.max_threads,
    )
    losses, weight_sums, parameters = map(np.concatenate, zip(*chunks))
    residuals = compute_held_out_residuals(
        problem.dataset, problem.sampling_design, problem.seed, folds, parameters[None]
    )
    return float(losses.sum() / weight_sums.sum()) if weight_sums.any() else math.nan, residuals
