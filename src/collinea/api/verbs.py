"""The public verbs. Each takes `data`, a `target`, and the shared options that apply to it."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from pathlib import Path as FilePath
from typing import Any, Unpack

import numpy as np

from collinea.advice.analysis import Analysis, LazyStudies, build_analysis, choose_default_remedies
from collinea.advice.call import FitCall
from collinea.api.call_context import (
    CallContext,
    RemediesArgument,
    resolve_remedies,
    unwrap_statsmodels_input,
    wrap_verb,
)
from collinea.diagnosis.diagnosis import Diagnosis
from collinea.diagnosis.pipeline import diagnose_dataset
from collinea.errors import InputError, require_count, require_number
from collinea.families import FAMILIES
from collinea.io.read_options import PathLike
from collinea.model import serialization
from collinea.model.fitting import fit_model
from collinea.model.model import Model
from collinea.model.path import Path, compute_path
from collinea.options import (
    AllOptions,
    CovarianceType,
    FamilyName,
    Goal,
    InMemoryOptions,
    OnePassOptions,
    Options,
    RunOptions,
    TuningRule,
)
from collinea.problem.correlations import NEAR_DUPLICATE_CORRELATION
from collinea.remedies.base import Remedy
from collinea.remedies.registry import REMEDIES_BY_NAME, STANDARD_REMEDIES, resolve_remedy
from collinea.resampling.fitting import INNER_FOLD_COUNT, TuningOptions, tune_closed_form_loo, tune_remedies
from collinea.resampling.tuning import Tuning
from collinea.resampling.user_splits import is_row_level_cv, validate_cv, validate_resamples
from collinea.storage import FormatHeader, decode_record, require_supported_format, translate_load_errors
from collinea.streaming.table_summary import TableSummary, summarise_table
from collinea.studies.budget import choose_resampling_budget
from collinea.studies.comparison import Comparison, ResamplingConfig, compare_remedies
from collinea.studies.importance import Importance, SamplingLimits, compute_importance
from collinea.studies.learning_curve import LearningCurve, compute_learning_curve
from collinea.studies.perturbation import Perturbation, perturb_columns, perturb_response
from collinea.studies.selection import (
    ErrorByLength,
    StabilitySelection,
    build_length_tuned_remedy,
    compute_error_by_length,
    run_stability_selection,
)
from collinea.studies.simulation import DEFAULT_REMEDIES, Simulation, run_simulation
from collinea.studies.stability import Stability, compute_stabilities

_MAX_SHAPLEY_SAMPLING_COST = 1e11
"""In multiply-adds: some tens of seconds. If sampling stops here, the result reports the error that it reached."""


@wrap_verb
def analyze(
    data: Any, target: Any = None, goal: Goal = "explain", *, remedies: RemediesArgument = None, resamples: Any = None,
    cv: Any = None, repeats: int | None = None, rule: TuningRule = "min", test: Any = None, protect: Sequence[str] = (),
    max_terms: int | None = None, errors: CovarianceType = "robust", **options: Unpack[AllOptions],
) -> Analysis:  # fmt: skip
    """Identify the dependencies, compare the remedies, and advise for a goal.

    By default, `resamples`, `cv` and `repeats` are chosen from the table's shape.

    Example:
        >>> import collinea as cl
        >>> analysis = cl.analyze(cl.datasets.diabetes(), "target")
        >>> analysis.advice.may_not_quote
        ('s1', 's2', 's3', 's4')
    """
    remedies_by_key = None if remedies is None else resolve_remedies(remedies)
    with CallContext(data, target, {**options, "errors": errors}, test, cv, "evaluation") as context:
        diagnosis, layout = diagnose_dataset(context.dataset), context.dataset.layout
        protected = layout.get_names(np.flatnonzero(layout.build_mask(protect)))
        is_row_level = any(splits is not None and is_row_level_cv(splits) for splits in (cv, resamples))
        problem, test_set = context.get_problem(REMEDIES_BY_NAME["select"], True, is_row_level)
        budget = choose_resampling_budget(problem, bool(diagnosis.separation))
        remedies_by_key = remedies_by_key or choose_default_remedies(diagnosis, protected)
        config = ResamplingConfig(
            budget.resamples if resamples is None else resamples, budget.folds if cv is None else cv,
            repeats or budget.repeats, TuningOptions(rule=rule), budget.has_fixed_settings,
            budget.is_reduced and resamples is None,
        )  # fmt: skip
        explicit_options = {
            "cv": cv,
            "rule": None if rule == "min" else rule,
            "errors": None if errors == "robust" else errors,
        }
        call = FitCall.from_arguments(target, {**options, "test": test, **explicit_options})
        study_inputs = (diagnosis, _run_comparison(context, remedies_by_key, config), config, budget, protected, call)
        lazy_studies = LazyStudies(
            problem.copy_borrowed_rows(), test_set and test_set.copy_borrowed_rows(), *study_inputs
        )
        return build_analysis(lazy_studies, goal, max_terms)


@wrap_verb
def diagnose(
    data: Any, target: Any = None, *, errors: CovarianceType = "robust", **options: Unpack[AllOptions]
) -> Diagnosis:
    """Find the collinear columns and their equations and, given a target, which coefficients can be reported.

    Example:
        >>> import collinea as cl
        >>> diagnosis = cl.diagnose(cl.datasets.diabetes(), "target")
        >>> print(diagnosis.dependencies[0])
        s1 ≈ 0.961·s2 + 1.00·s3 + 26.3·s5 − 93.6 (R² 0.981)
        >>> diagnosis.verdicts["s1"]
        'entangled'
    """
    with CallContext(data, target, {**options, "errors": errors}) as context:
        return diagnose_dataset(context.dataset)


@wrap_verb
def fit(
    data: Any, target: Any = None, remedy: Remedy | str = "ols", *, cv: Any = 10, rule: TuningRule = "min",
    stable_factor: float = 2.0, test: Any = None, errors: CovarianceType = "robust", **options: Unpack[AllOptions],
) -> Model:  # fmt: skip
    """Fit one remedy, tuning it by cross-validation unless its setting is a number.

    `rule="stable"` takes the weakest setting at which no standardised coefficient's standard deviation over
    resamples exceeds `stable_factor`·σ/√n.

    Example:
        >>> import collinea as cl
        >>> model = cl.fit(cl.datasets.diabetes(), "target", "lasso", rule="1se")
        >>> model.selected
        ('bmi', 'bp', 's3', 's5')
    """
    remedy = resolve_remedy(remedy)
    with CallContext(
        data, target, {**options, "errors": errors}, test, cv, "tuning" if remedy.parameter.is_tuned else ""
    ) as context:
        problem, test_set = context.get_problem(remedy)
        if errors != "robust" and not problem.describe_fit(remedy).is_least_squares:
            raise InputError(f"errors does not apply to {remedy.label}: a biased fit has no standard errors.")
        return fit_model(problem, remedy, _tune_or_raise(context, remedy, cv, rule, stable_factor), test_set)


@wrap_verb
def path(data: Any, target: Any = None, remedy: Remedy | str = "ridge", **options: Unpack[OnePassOptions]) -> Path:
    """Compute the coefficients at every setting of a remedy's grid.

    Example:
        >>> import collinea as cl
        >>> path = cl.path(cl.datasets.diabetes(), "target", "ridge")
        >>> "s1" in path.sign_flips
        True
    """
    remedy = resolve_remedy(remedy)
    with CallContext(data, target, options) as context:
        return compute_path(context.get_problem(remedy)[0], remedy)


@wrap_verb
def stability(
    data: Any, target: Any = None, remedy: Remedy | str = "ols", resamples: Any = 500, *, cv: Any = INNER_FOLD_COUNT,
    rule: TuningRule = "min", stable_factor: float = 2.0, retune: bool = True,
    group_correlation: float = NEAR_DUPLICATE_CORRELATION, **options: Unpack[AllOptions],
) -> Stability:  # fmt: skip
    """Refit a remedy to bootstrap resamples, retuning it in each.

    With `retune=False` or `rule="stable"`, the setting is chosen once, on all rows.

    Example:
        >>> import collinea as cl
        >>> spread = cl.stability(cl.datasets.diabetes(), "target", "ols", resamples=100)
        >>> spread.columns[spread.sd.argmax()]
        's1'
    """
    remedy = resolve_remedy(remedy)
    with CallContext(
        data, target, options, cv=cv, resampling_purpose="" if is_row_level_cv(resamples) else "evaluation"
    ) as context:
        problem = context.get_problem(remedy, True, is_row_level_cv(cv) or is_row_level_cv(resamples))[0]
        tuning_options = TuningOptions(validate_cv(cv, context.dataset), rule, stable_factor)
        resamples = validate_resamples(resamples, context.dataset)
        tuning = _tune_or_raise(context, remedy, cv, rule, stable_factor) if rule == "stable" or not retune else None
        fixed_settings = [tuning.chosen if tuning else None]
        return compute_stabilities(problem, [remedy], resamples, tuning_options, fixed_settings, group_correlation)[0]


@wrap_verb
def compare(
    data: Any, target: Any = None, remedies: RemediesArgument = None, resamples: Any = 500, cv: Any = 10,
    repeats: int = 10, *, rule: TuningRule = "min", stable_factor: float = 2.0, retune: bool = True, test: Any = None,
    **options: Unpack[AllOptions],
) -> Comparison:  # fmt: skip
    """Compare remedies by nested cross-validated error and bootstrap standard deviation, with five inner folds.

    Example:
        >>> import collinea as cl
        >>> comparison = cl.compare(cl.datasets.diabetes(), "target", ["ols", "ridge"], resamples=50)
        >>> round(comparison["ridge"].rmse)
        55
    """
    remedies_by_key, repeats = resolve_remedies(remedies), require_count("repeats", repeats)
    with CallContext(data, target, options, test, cv, "evaluation") as context:
        return _run_comparison(
            context,
            remedies_by_key,
            ResamplingConfig(resamples, cv, repeats, TuningOptions(INNER_FOLD_COUNT, rule, stable_factor), not retune),
        )


@wrap_verb
def importance(
    data: Any, target: Any = None, *, resamples: int = 200, group_correlation: float = NEAR_DUPLICATE_CORRELATION,
    tolerance: float = 1e-3, **options: Unpack[OnePassOptions],
) -> Importance:  # fmt: skip
    """Compute Shapley shares of R² (LMG, or general dominance), by variable and by group of substitutes.

    They are exact up to about 25 variables. Above that, permutations are sampled until the error is `tolerance`.

    Args:
        tolerance: The error that sampled shares may have.

    Example:
        >>> import collinea as cl
        >>> shares = cl.importance(cl.datasets.diabetes(), "target")
        >>> round(shares.share["bmi"], 2)
        0.15
    """
    sampling_limits = SamplingLimits(require_number("tolerance", tolerance, 0, strict=True), _MAX_SHAPLEY_SAMPLING_COST)
    with CallContext(data, target, options, resampling_purpose="evaluation") as context:
        problem = context.get_problem(REMEDIES_BY_NAME["select"], has_many_samples=True)[0]
        return compute_importance(problem, require_count("resamples", resamples, 2), group_correlation, sampling_limits)


@wrap_verb
def learning_curve(
    data: Any, target: Any = None, remedies: RemediesArgument = None, sizes: Sequence[int] | None = None, *,
    repeats: int | None = None, rule: TuningRule = "min", **options: Unpack[OnePassOptions],
) -> LearningCurve:  # fmt: skip
    """Estimate the test error at several training sizes. `repeats` is 200 splits, or fewer for a large table.

    Args:
        sizes: The numbers of training rows. By default they are spread up to most of the table.

    Example:
        >>> import collinea as cl
        >>> curve = cl.learning_curve(cl.datasets.diabetes(), "target", ["ols", "ridge"], [20, 200])
        >>> bool(curve.rmse["ridge"][0] < curve.rmse["ols"][0])
        True
    """
    remedies_by_key = resolve_remedies(remedies)
    with CallContext(data, target, options, resampling_purpose="evaluation") as context:
        return compute_learning_curve(
            context.group_remedies(remedies_by_key, has_many_samples=sizes is None),
            sizes,
            repeats,
            TuningOptions(rule=rule),
        )


@wrap_verb
def perturb(
    data: Any, target: Any = None, remedies: RemediesArgument = None, *, row: int | None = None,
    by: float | None = None, errors: Mapping[str, float] | None = None, draws: int = 100,
    **options: Unpack[InMemoryOptions],
) -> Perturbation:  # fmt: skip
    """Measure how each remedy's fit changes when one response is shifted `by` an amount, or columns by their `errors`.

    By default the shift is one residual standard deviation, in the most influential row.

    Args:
        row: The zero-based index of the row whose response is changed.
        by: The size of that change.
        errors: Instead of `row` and `by`: the standard deviation of the noise to add to each named column.
        draws: How many times that noise is drawn.

    Example:
        >>> import collinea as cl
        >>> moves = cl.perturb(cl.datasets.longley(), "TOTEMP", ["ols", cl.Ridge(0.1)])
        >>> moves.shift["ols"] > moves.shift["ridge"]
        True
    """
    if errors is not None and (row is not None or by is not None):
        raise InputError("Give either row= and by=, to nudge one response, or errors=, to nudge columns.")
    remedies_by_key, fitted = resolve_remedies(remedies), {}
    # Among the default remedies, one that has no finite fit must not stop the others.
    tune = _tune_allowing_separation if remedies is None else _tune_or_raise
    with CallContext(data, target, {**options, "stream": False}) as context:
        for key, remedy in remedies_by_key.items():
            problem = context.get_problem(remedy)[0]
            fitted[key] = problem, fit_model(problem, remedy, tune(context, remedy, 10))
        return perturb_response(fitted, row, by) if errors is None else perturb_columns(fitted, errors, draws)


@wrap_verb
def simulate(
    correlation: float = 0.99, coef: Sequence[float] = (1.5, 0.5), n: int = 40, noise: float = 0.6, draws: int = 200,
    remedies: RemediesArgument = None, family: FamilyName = "gaussian", **options: Unpack[RunOptions],
) -> Simulation:  # fmt: skip
    """Fit remedies to repeated noise draws around known coefficients. `noise` applies to the Gaussian family only.

    Args:
        correlation: The correlation between any two columns.
        coef: The true coefficients.
        n: The number of rows.
        noise: The standard deviation of the noise.
        draws: How many times the noise is drawn.

    Example:
        >>> import collinea as cl
        >>> simulation = cl.simulate(0.99, remedies=["ols", cl.Ridge(0.1)])
        >>> simulation["ridge"].distance < simulation["ols"].distance
        True
    """
    remedies_by_key = resolve_remedies(DEFAULT_REMEDIES if remedies is None else remedies)
    return run_simulation(
        correlation, coef, n, noise, draws, remedies_by_key, FAMILIES[family or "gaussian"], Options(**options).seed
    )


@wrap_verb
def error_by_length(
    data: Any, target: Any = None, remedy: Remedy | str = "enet", *, cv: Any = 10, **options: Unpack[OnePassOptions]
) -> ErrorByLength:
    """Cross-validate the error by number of selected variables, refitting each selection without shrinkage.

    Example:
        >>> import collinea as cl
        >>> lengths = cl.error_by_length(cl.datasets.diabetes(), "target")
        >>> bool(lengths.rmse[3] < lengths.rmse[0])
        True
    """
    remedy = resolve_remedy(remedy)
    with CallContext(data, target, options, cv=cv, resampling_purpose="evaluation") as context:
        remedy = build_length_tuned_remedy(remedy, context.dataset)
        return compute_error_by_length(context.get_problem(remedy)[0], remedy, _tune_or_raise(context, remedy, cv))  # type: ignore[arg-type]


@wrap_verb
def stability_selection(
    data: Any, target: Any = None, *, terms: int | None = None, pairs: int = 50, cutoff: float = 0.75, mix: float = 0.5,
    group_correlation: float = NEAR_DUPLICATE_CORRELATION, **options: Unpack[OnePassOptions],
) -> StabilitySelection:  # fmt: skip
    """Find the columns that the elastic net selects in at least `cutoff` of complementary halves of the rows.

    Each half selects up to `terms` columns: by default, as many as keep the bound at one false selection.

    Args:
        terms: The maximum number of columns that a half selects.
        pairs: How many times the rows are halved.
        cutoff: The fraction of the halves that must select a column, above 0.5.
        mix: The weight of the lasso penalty in the elastic net.

    Example:
        >>> import collinea as cl
        >>> sorted(cl.stability_selection(cl.datasets.diabetes(), "target").selected)
        ['bmi', 's5']
    """
    cutoff, pairs = require_number("cutoff", cutoff, 0.5, 1, strict=True), require_count("pairs", pairs)
    terms = None if terms is None else require_count("terms", terms)
    with CallContext(data, target, options, resampling_purpose="evaluation") as context:
        problem = context.get_problem(STANDARD_REMEDIES["enet"], has_many_samples=True)[0]
        return run_stability_selection(problem, terms, mix, pairs, cutoff, group_correlation)


@wrap_verb
def summarize(
    source: Any, target: Any = None, executor: Executor | None = None, *, buckets: int | None = None,
    batch_rows: int | None = None, first_row: int = 0, **options: Unpack[InMemoryOptions],
) -> TableSummary:  # fmt: skip
    """Summarise any number of rows in one pass and bounded memory. The result is accepted wherever `data` is.

    `source` is a table, a file, a directory or glob, a polars LazyFrame, a Dask DataFrame, an iterator or list of
    tables, or a function that returns such an iterator. For a partition that will be merged with others,
    `first_row` is its position in the whole, which gives the same folds as summarising the whole at once.

    Args:
        source: The rows.
        buckets: The number of row buckets that folds and resamples draw from: 200, or fewer past about 600 columns.
        batch_rows: The number of rows read at once. It affects memory use, and never the result.
        first_row: The index of the first row of `source` in the whole table.

    Example:
        >>> import collinea as cl
        >>> summary = cl.summarize(cl.datasets.diabetes(), "target")
        >>> cl.fit(summary, remedy="ridge").rows
        442
    """
    buckets = None if buckets is None else require_count("buckets", buckets, 10)
    first_row = require_count("first_row", first_row, 0)
    batch_rows = None if batch_rows is None else require_count("batch_rows", batch_rows)
    source, target, unwrapped_options = unwrap_statsmodels_input(source, target, options)
    return summarise_table(
        source,
        Options.from_arguments(unwrapped_options, target=target, executor=executor),
        buckets,
        first_row,
        batch_rows,
    )


def load(path: PathLike) -> Model | TableSummary:
    """Load a file written by `Model.save` or `TableSummary.save`.

    Args:
        path: The file. Loading validates all of its contents, and runs no code.

    Example:
        >>> import collinea as cl
        >>> cl.fit(cl.datasets.diabetes(), "target ~ bmi + bp").save("model.json")
        >>> cl.load("model.json").predict({"bmi": 30, "bp": 90}).round()
        array([177.])
    """
    with translate_load_errors(path):
        content = FilePath(path).expanduser().read_bytes()
        if (header := decode_record(content, FormatHeader)).format == serialization.FORMAT:
            require_supported_format(header, serialization.FORMAT, serialization.VERSION)
            return Model(**serialization.decode_model_fields(content))
        from collinea.streaming.serialization import FORMAT, VERSION, decode_summary

        require_supported_format(header, FORMAT, VERSION)
        return TableSummary(*decode_summary(content))


def _run_comparison(context: CallContext, remedies: dict[str, Remedy], config: ResamplingConfig) -> Comparison:
    groups = context.group_remedies(remedies, True, is_row_level_cv(config.cv) or is_row_level_cv(config.resamples))
    return compare_remedies(groups, list(remedies), config)


def _tune_allowing_separation(
    context: CallContext, remedy: Remedy, cv: Any, rule: str = "min", stable_factor: float = 2.0
) -> Tuning | None:
    """Tune `remedy` by cross-validation, or return None if its setting is fixed."""
    folds = validate_cv(cv, context.dataset)
    if not remedy.parameter.is_tuned:
        return None
    tuning_options, has_many_samples = TuningOptions(folds, rule, stable_factor), rule == "stable"
    closed_form_tuning = (
        tune_closed_form_loo(context.get_problem(remedy, has_many_samples)[0], remedy, tuning_options)
        if folds == "loo"
        else None
    )
    return (
        closed_form_tuning
        or tune_remedies(
            context.get_problem(remedy, has_many_samples, is_row_level_cv(folds), True)[0], [remedy], tuning_options
        )[0]
    )


def _tune_or_raise(
    context: CallContext, remedy: Remedy, cv: Any, rule: str = "min", stable_factor: float = 2.0
) -> Tuning | None:
    """Tune `remedy`, and raise `InputError` if separation leaves no setting with a finite error."""
    tuning = _tune_allowing_separation(context, remedy, cv, rule, stable_factor)
    if tuning and tuning.separated and np.isinf(tuning.mse).all():
        raise InputError(
            "At every setting some fold is separated, and has no finite fit, so no setting can be chosen. Any column "
            "that separates needs a penalty: ridge, the lasso or the elastic net, without it in keep."
        )
    return tuning
