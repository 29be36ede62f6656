"""Remedies side by side, on the same folds and resamples."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from collinea.core.arrays import FloatArray
from collinea.errors import build_unknown_name_error
from collinea.model.fitting import fit_model
from collinea.model.model import Model
from collinea.problem.base import Problem
from collinea.problem.scores import GAUSSIAN_DEVIANCE_VARIATION, OutOfFoldResult, Score
from collinea.remedies.base import Remedy, Trait
from collinea.resampling.fitting import TuningOptions, tune_remedies
from collinea.resampling.study import (
    MAX_EQUIVALENT_ERROR_RATIO,
    CrossValidationResult,
    compute_closed_form_loo,
    is_indistinguishable_from_best,
    run_nested_cv,
)
from collinea.resampling.user_splits import validate_cv, validate_resamples
from collinea.result import DataResult
from collinea.studies.cv_score import CrossValidationScore
from collinea.studies.stability import QuantileRange, Stability, compute_stabilities
from collinea.text import deduplicate_labels, format_count

_INNER_STABLE_RESAMPLE_COUNT = 50
ERROR_TOLERANCE = 1e-9
"""A fraction of the target's sd. Smaller differences are rounding, even if a perfect fit leaves no others."""


class RemedyGroup(NamedTuple):
    """Remedies that need the same columns. One with a derived column has another problem, with the same folds."""

    problem: Problem
    test: Problem | None
    remedies: dict[str, Remedy]


@dataclass(frozen=True)
class ResamplingConfig:
    """The resamples, folds and tuning options of a comparison."""

    resamples: Any
    cv: Any
    repeats: int
    tuner: TuningOptions
    is_retuning_disabled: bool
    can_truncate_grid: bool = False
    """Whether folds and resamples may skip settings that were far too flexible for the whole dataset."""

    @property
    def has_fixed_settings(self) -> bool:
        """Whether resamples keep the setting that was tuned on all rows."""
        return self.is_retuning_disabled or self.tuner.rule == "stable"


@dataclass(frozen=True, repr=False, eq=False)
class RemedyOutcome(CrossValidationScore):
    """One remedy's cross-validated score, its model on all rows, and its bootstrap distribution."""

    remedy: Remedy
    model: Model
    stability: Stability
    chosen: QuantileRange | None
    """How the tuned setting varied: over resamples, or over outer folds where resamples held it fixed."""


@dataclass(frozen=True, repr=False, eq=False)
class Comparison(DataResult, Mapping[str, RemedyOutcome]):
    """A mapping from each remedy's name to its outcome. `baseline` is that of predicting the mean.

    Attributes:
        best, tied: The remedy with the least held-out error, and those that cannot be told apart from it.
        outcomes: By name. Each has its `error` with an `interval`, `rmse`, `deviance`, `auc`,
            out-of-fold `predictions`, `model` and `stability`.

    Example:
        >>> import collinea as cl
        >>> comparison = cl.compare(cl.datasets.diabetes(), "target", ["ols", "pls"], resamples=20)
        >>> comparison["pls"].predictions.shape
        (442,)
    """

    outcomes: dict[str, RemedyOutcome]
    baseline: CrossValidationScore
    columns: tuple[str, ...]
    target: str
    folds: int
    repeats: int
    splits: str
    """A description of the folds, for the user."""
    rule: str = "min"
    held: bool = False
    seed: int = 0
    absorbed_factors: tuple[str, ...] = ()

    def __getitem__(self, key: str | Remedy) -> RemedyOutcome:
        if isinstance(key, str) and key in self.outcomes:
            return self.outcomes[key]
        if key in ("mean", "baseline"):
            return self.baseline  # type: ignore[return-value]
        for outcome in self.outcomes.values():
            if key in (outcome.remedy, outcome.label, outcome.remedy.name):
                return outcome
        raise KeyError(str(build_unknown_name_error(key, self.outcomes, "remedy")))

    def __iter__(self) -> Iterator[str]:
        return iter(self.outcomes)

    def __len__(self) -> int:
        return len(self.outcomes)

    @property
    def shared_column_outcomes(self) -> dict[str, RemedyOutcome]:
        """The outcomes of remedies that add no column of their own, such as a ratio."""
        return {key: outcome for key, outcome in self.items() if outcome.model.columns == self.columns}

    @property
    def best(self) -> str:
        return min(self, key=lambda key: (self[key].separated > 0, np.nan_to_num(self[key].error, nan=np.inf)))

    @property
    def resamples(self) -> int:
        return next(iter(self.values())).stability.resamples

    @property
    def drawn(self) -> str:
        return next(iter(self.values())).stability.drawn

    @property
    def tied(self) -> tuple[str, ...]:
        """The best remedy, and all whose error is not significantly different."""
        return tuple(key for key, outcome in self.items() if outcome.tied)

    def as_columns(self) -> Mapping[str, Any]:
        scores = [*self.values(), self.baseline]
        low, high = zip(*(score.rmse_range for score in scores))
        table = {
            "remedy": [*self, "mean"],
            "rmse": [entry.rmse for entry in scores],
            "rmse_low": low,
            "rmse_high": high,
        }
        extra_names = ["deviance", *["auc"] * (self.baseline.auc is not None), "separated"] * (
            not self.family.is_gaussian
        )
        extra_names += ["train_rmse", *(["test_rmse"] if self.baseline.test_rmse is not None else []), "tied"]
        table |= dict(zip(("error_low", "error_high"), zip(*(score.interval for score in scores))))
        return table | {name: [getattr(score, name) for score in scores] for name in extra_names}

    def as_fields(self) -> Mapping[str, Any]:
        def serialize_outcome(outcome: RemedyOutcome) -> dict[str, Any]:
            model, stability = outcome.model, outcome.stability
            coef = dict(zip(model.columns, np.where(stability.is_estimable, model.coef, np.nan).tolist()))
            fit = {"setting": model.setting, "chosen": outcome.chosen, "intercept": model.intercept, "coef": coef}
            return (
                outcome.to_fields() | fit | {"stability": stability.as_columns(), **model._get_fields("notes binding")}
            )

        common_fields = "columns target family best tied resamples drawn held folds repeats splits rule seed ledger"
        return {
            "remedies": {key: serialize_outcome(outcome) for key, outcome in self.items()},
            "baseline": self.baseline.to_fields(),
            **self._get_fields(common_fields),
        }


def compare_remedies(
    remedy_groups: Sequence[RemedyGroup], remedy_names: Sequence[str], config: ResamplingConfig
) -> Comparison:
    """Tune, cross-validate and bootstrap every remedy on shared folds. The result lists them as `remedy_names` does."""
    fits: dict[str, Any] = {}
    losses: dict[str, FloatArray] = {}
    out_of_fold_results: dict[str, OutOfFoldResult] = {}
    for problem, test, remedies in remedy_groups:
        group_fits, cv_result = _evaluate_remedies(
            problem, test, list(remedies.values()), config, is_only_remedy=len(remedy_names) == 1
        )
        fits |= dict(zip(remedies, group_fits))
        losses |= dict(zip(remedies, cv_result.losses))
        out_of_fold_results |= dict(zip(remedies, cv_result.out_of_fold_predictions or ()))
    problem, test, remedies = min(
        remedy_groups, key=lambda remedy_group: len(remedy_group.problem.dataset.layout.columns)
    )
    dataset, loss_floor = problem.dataset, ERROR_TOLERANCE**2 * problem.null_loss * cv_result.weight_sums
    finite_losses = [losses[key] for key in remedy_names if not np.isnan(losses[key]).any()] or [cv_result.losses[-1]]
    best_losses = min(
        finite_losses,
        key=lambda candidate_losses: dataset.family.convert_deviance_to_error(
            cv_result.compute_mean_deviance(candidate_losses)
        ).mean(),
    )

    def compute_mean_error(remedy_losses: FloatArray) -> float:
        return (
            math.inf
            if np.isnan(remedy_losses).any()
            else float(
                dataset.family.convert_deviance_to_error(
                    cv_result.compute_mean_deviance(remedy_losses + loss_floor)
                ).mean()
            )
        )

    # A remedy with less error than an equivalent one is equivalent too. The baseline must pass the test itself.
    equivalent_errors = [
        compute_mean_error(remedy_losses)
        for remedy_losses in losses.values()
        if is_indistinguishable_from_best(remedy_losses + loss_floor, best_losses + loss_floor, cv_result.weight_sums)
    ]
    threshold = max([*equivalent_errors, MAX_EQUIVALENT_ERROR_RATIO * compute_mean_error(best_losses)])
    sample_size = dataset.effective_sample_size * float(cv_result.weight_sums[0].sum()) / dataset.weight_sum
    sample_size = (
        min(sample_size, len(problem.sampling_design.bootstrap_units))
        if dataset.near_duplicate_labels is not None
        else sample_size
    )

    def build_cv_score(
        label: str, remedy_losses: FloatArray, out_of_fold: OutOfFoldResult | None, train: Score, test: Score | None
    ) -> CrossValidationScore:
        is_baseline = not any(remedy_losses is candidate_losses for candidate_losses in losses.values())
        tied = (
            is_indistinguishable_from_best(remedy_losses + loss_floor, best_losses + loss_floor, cv_result.weight_sums)
            if is_baseline
            else compute_mean_error(remedy_losses) <= threshold
        )
        log_half_width = cv_result.compute_log_half_width(
            remedy_losses, out_of_fold.deviance_variation if out_of_fold else GAUSSIAN_DEVIANCE_VARIATION, sample_size
        )
        deviances = cv_result.compute_mean_deviance(remedy_losses)
        # The more a fit overfits, the more the folds' errors are correlated (Bates, Hastie and Tibshirani).
        optimism = (
            1 - train.deviance / test_deviance if (test_deviance := np.fmax.reduce(deviances)) > train.deviance else 0.0
        )
        log_half_width *= 1 + optimism / 2
        return CrossValidationScore(
            label,
            dataset.family,
            deviances,
            out_of_fold,
            train,
            test,
            tied,
            int(np.isnan(remedy_losses).sum()),
            log_half_width,
        )

    labels = deduplicate_labels({key: model.label for key, (model, *_) in fits.items()})

    def build_outcome(key: str, model: Model, stability: Stability, chosen: QuantileRange | None) -> RemedyOutcome:
        cv_score = build_cv_score(
            labels[key], losses[key], out_of_fold_results.get(key), model.fit_statistics.train_score, model.test
        )
        return RemedyOutcome(**vars(cv_score), remedy=stability.remedy, model=model, stability=stability, chosen=chosen)

    baseline = build_cv_score(
        f"the {'effects' if dataset.fixed_effects else 'offset' if dataset.design.response.offset else 'mean'} alone",
        cv_result.losses[-1], cv_result.out_of_fold_predictions[-1] if cv_result.out_of_fold_predictions else None,
        Score.from_mse(problem.null_loss) if dataset.family.is_gaussian else problem.score_fit(problem, None),
        None if test is None else problem.score_fit(test, None),
    )  # fmt: skip
    repeats, columns = len(cv_result.weight_sums), dataset.layout.columns
    derived_columns = {name for remedy in remedies.values() for name, _ in remedy.list_derived_columns(columns)}
    return Comparison(
        {key: build_outcome(key, *fits[key]) for key in remedy_names},
        baseline,
        tuple(name for name in columns if name not in derived_columns),
        dataset.layout.target,
        cv_result.fold_count,
        repeats,
        _describe_splits(problem, cv_result.fold_count, repeats),
        config.tuner.rule,
        config.has_fixed_settings,
        problem.seed,
        dataset.layout.absorbed,
        **dataset.provenance,
    )


def _describe_splits(problem: Problem, fold_count: int, repeats: int) -> str:
    qualifier = " of whole groups" if problem.dataset.is_grouped else ""
    if problem.dataset.has_time:
        qualifier = " going forward in time" + (", on unseen groups" if problem.dataset.is_grouped else "")
    return format_count(fold_count, "fold") + qualifier + (f", repeated {repeats} times" if repeats > 1 else "")


def _evaluate_remedies(
    problem: Problem, test: Problem | None, remedies: list[Remedy], config: ResamplingConfig, is_only_remedy: bool
) -> tuple[list[tuple[Model, Stability, QuantileRange | None]], CrossValidationResult]:
    """Return each remedy's model, stability and range of settings, and their cross-validated losses."""
    cv, resamples = validate_cv(config.cv, problem.dataset), validate_resamples(config.resamples, problem.dataset)
    tuned = [remedy for remedy in remedies if remedy.parameter.is_tuned]
    tunings = dict(zip(tuned, tune_remedies(problem, tuned, config.tuner) if tuned else ()))
    models = [fit_model(problem, remedy, tunings.get(remedy), test) for remedy in remedies]
    # The formula gives no error for each fold, so it cannot be set beside another remedy's.
    closed_form_result = (
        is_only_remedy
        and cv == "loo"
        and Trait.HAS_VALID_P_VALUES in remedies[0].traits
        and compute_closed_form_loo(problem, remedies[0])
    )
    if config.can_truncate_grid and config.tuner.rule != "stable":
        # For iterative solvers the weakest penalties cost most. The other remedies get a path from one spectrum.
        iterative_remedies = (
            r for r in tuned if Trait.SELECTS_COLUMNS in r.traits or not problem.dataset.family.is_gaussian
        )
        initial_grid_sizes = {
            remedy: tunings[remedy].plausible_setting_count
            for remedy in iterative_remedies
            if remedy.parameter.value is None
        }
        config = replace(config, tuner=replace(config.tuner, initial_grid_sizes=initial_grid_sizes))
    inner_options = replace(config.tuner, stable_resamples=_INNER_STABLE_RESAMPLE_COUNT)
    cv_result = closed_form_result or run_nested_cv(problem, cv, config.repeats, remedies, inner_options)
    fixed_settings = [model.setting for model in models] if config.has_fixed_settings else []
    stabilities = compute_stabilities(problem, remedies, resamples, config.tuner, fixed_settings)
    settings = cv_result.settings if config.has_fixed_settings else [stability.chosen for stability in stabilities]
    chosen = [
        QuantileRange.from_values(values) if remedy in tuned else None for remedy, values in zip(remedies, settings)
    ]
    return list(zip(models, stabilities, chosen)), cv_result
