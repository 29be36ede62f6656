"""The result of `analyze`: a diagnosis, a comparison of remedies, and advice."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from collinea.advice.advice import Advice, collect_notices, is_collinear
from collinea.advice.call import FitCall
from collinea.advice.explain import build_explanation_advice
from collinea.advice.predict import build_prediction_advice
from collinea.advice.select import build_selection_advice
from collinea.diagnosis.dependency import select_columns_to_drop
from collinea.diagnosis.diagnosis import Diagnosis
from collinea.errors import InputError
from collinea.inference.likelihood import MIN_EVENTS_PER_SLOPE
from collinea.model.fitting import fit_model
from collinea.model.model import Model
from collinea.model.path import Path, compute_path
from collinea.options import validate_option
from collinea.parallel import Resumable, restore_run_context, resumable_cached_property
from collinea.problem.base import Problem
from collinea.problem.correlations import NEAR_DUPLICATE_CORRELATION
from collinea.remedies.base import Remedy, Trait
from collinea.remedies.firth import Firth
from collinea.remedies.reductions import Drop
from collinea.remedies.registry import STANDARD_REMEDIES
from collinea.remedies.ridge import Ridge
from collinea.resampling.fitting import TuningOptions, tune_remedies
from collinea.result import DataResult
from collinea.studies.budget import ResamplingBudget
from collinea.studies.comparison import Comparison, RemedyGroup, ResamplingConfig
from collinea.studies.importance import Importance, SamplingLimits, compute_importance
from collinea.studies.learning_curve import LearningCurve, compute_learning_curve
from collinea.studies.shortlist import build_shortlist
from collinea.studies.stability import Stability, compute_stabilities
from collinea.studies.trough import ResampledFit, Trough, compute_trough
from collinea.text import format_count

_MIN_STRONG_R2 = 0.9
"""The R² that corresponds to a VIF of 10, the more lenient of the two usual thresholds."""
STABLE_RIDGE_LABEL = "stable ridge"
_MIN_LEARNING_CURVE_ROWS = 12
_MAX_IMPORTANCE_COLUMNS, _MAX_IMPORTANCE_RESAMPLES, _IMPORTANCE_SAMPLING_LIMITS = 500, 200, SamplingLimits(5e-3, 1e9)
_MAX_FIRTH_COLUMNS = 25
"""With more columns, Firth's fit converges slowly and a penalised fit performs better."""
_REDUCED_BUDGET_NOTE = (
    "The effort was reduced to suit the table, and settings that were far too flexible for all rows were tried "
    "again only where they might win. To set it, give resamples=, cv= and repeats=."
)


@dataclass(frozen=True, eq=False)
class LazyStudies(Resumable):
    """Studies that only some goals, or only the HTML report, require. Each is computed on first access."""

    problem: Problem
    test: Problem | None
    diagnosis: Diagnosis
    comparison: Comparison
    resampling_config: ResamplingConfig
    budget: ResamplingBudget
    protected: tuple[str, ...]
    """Columns that the advice must not propose to drop."""
    call: FitCall

    @restore_run_context
    def build_advice(self, goal: str, max_terms: int | None) -> Advice:
        """Build the advice for `goal`, with its notices and `fit` call. `max_terms` applies only to "select"."""
        diagnosis, comparison = self.diagnosis, self.comparison
        if goal == "predict":
            advice = build_prediction_advice(diagnosis, comparison)
        elif goal == "explain":
            advice = build_explanation_advice(diagnosis, comparison, lambda: self.stable_ridge, self.protected)
        else:
            shortlist = build_shortlist(self.problem, self.test, self.resampling_config, comparison, max_terms)
            advice = build_selection_advice(diagnosis, comparison, shortlist)
        call = self.call.format_code(advice.remedy, advice.option_overrides) if advice.remedy else ""
        return replace(advice, notices=tuple(collect_notices(diagnosis, goal)), call=call, sources=diagnosis.sources)

    @resumable_cached_property
    def stable_ridge(self) -> Model | None:
        """A ridge fit with stable coefficients, or None if there is neither collinearity nor separation.

        It keeps any bounds of the user's ridge, and its penalty is rounded to two significant digits. The "stable" rule
        gives the weakest sufficient penalty; a stronger one is preferred if it also predicts better.
        """
        if not (is_collinear(self.diagnosis) or self.diagnosis.separation):
            return None
        resamples = min(
            TuningOptions.stable_resamples, self.budget.resamples // (2 if self.budget.has_fixed_settings else 1)
        )
        ridge_outcome = next(
            (outcome for outcome in self.comparison.values() if isinstance(outcome.remedy, Ridge)), None
        )
        ridge = Ridge() if ridge_outcome is None else ridge_outcome.remedy.replace_parameters(lam=None)
        assert isinstance(ridge, Ridge)
        if (
            self.resampling_config.can_truncate_grid
            and ridge_outcome
            and ridge_outcome.remedy == ridge
            and (compared_tuning := ridge_outcome.model.tuning)
        ):
            # A penalty below the one with the lowest error is never advised, so the grid can be truncated.
            ridge = replace(ridge, lam=compared_tuning.values[: compared_tuning.plausible_setting_count])
        [tuning] = tune_remedies(self.problem, [ridge], TuningOptions(rule="stable", stable_resamples=resamples))
        advised_ridge = replace(ridge, lam=float(f"{max(tuning.chosen, tuning.best):.2g}"))
        return replace(fit_model(self.problem, advised_ridge), tuning=tuning)

    def bootstrap_remedy(self, remedy: Remedy) -> ResampledFit:
        """Return the fit and bootstrap distribution of an advised `remedy` that has no parameter to tune."""
        [stability] = compute_stabilities(self.problem, [remedy], self.comparison.resamples, TuningOptions())
        if Trait.HAS_GROUPING_EFFECT in remedy.traits and (model := self.stable_ridge):
            return ResampledFit(STABLE_RIDGE_LABEL, model, stability)
        return ResampledFit((model := fit_model(self.problem, remedy)).label, model, stability)

    @resumable_cached_property
    def stable_path(self) -> Path | None:
        """The path of `stable_ridge`, evaluated only at its own penalty."""
        return compute_path(self.problem, model.remedy) if (model := self.stable_ridge) and model.remedy else None

    @resumable_cached_property
    def importance(self) -> Importance | None:
        """Shapley shares of R², if at least two collinear columns are unreportable.

        None also for spectra, for too many columns to read, and if any column is unreliable or separated.
        """
        diagnosis = self.diagnosis
        collinear = {name for dependency in diagnosis.ties for name in dependency.columns}
        unreportable_collinear = collinear.intersection(diagnosis.major_unquotable)
        if (
            len(unreportable_collinear) < 2
            or diagnosis.is_spectrum
            or len(diagnosis.columns) > _MAX_IMPORTANCE_COLUMNS
            or diagnosis.get_columns_with_verdict("unreliable", "separated")
        ):
            return None
        return compute_importance(
            self.problem,
            min(self.budget.resamples, _MAX_IMPORTANCE_RESAMPLES),
            NEAR_DUPLICATE_CORRELATION,
            _IMPORTANCE_SAMPLING_LIMITS,
        )

    @resumable_cached_property
    def paths(self) -> dict[str, Path]:
        """The coefficient path of each tuned remedy over its tuning grid, by remedy key."""
        outcomes = self.comparison.shared_column_outcomes.items()
        return {
            key: compute_path(
                self.problem, outcome.remedy, None if outcome.remedy.parameter.value else 1.0 * tuning.values[None]
            )
            for key, outcome in outcomes
            if (tuning := outcome.model.tuning)
        }

    @resumable_cached_property
    def learning_curve(self) -> LearningCurve | None:
        """The learning curve of the remedies that share the design's columns, or None if there are none or too few
        rows.
        """
        remedies = {key: outcome.remedy for key, outcome in self.comparison.shared_column_outcomes.items()}
        if self.diagnosis.rows < _MIN_LEARNING_CURVE_ROWS or not remedies:
            return None
        repeats = (
            1 if self.budget.has_fixed_settings else max(2, min(self.budget.resamples, self.comparison.resamples) // 10)
        )
        return compute_learning_curve(
            [RemedyGroup(self.problem, None, remedies)], None, repeats, TuningOptions(), paired=True
        )


@dataclass(frozen=True, repr=False, eq=False)
class Analysis(DataResult):
    """A `diagnosis`, a `comparison` and `advice`. `method` describes the resampling, and any reduction of it.

    Attributes:
        diagnosis: Which columns are collinear, and which coefficients can be reported.
        comparison: Each remedy's cross-validated error and bootstrap distribution.
        advice: The advice for the requested goal. `advise` returns that for another goal.
        importance: Shapley shares of R², if collinear columns cannot be reported separately.

    Example:
        >>> import collinea as cl
        >>> analysis = cl.analyze(cl.datasets.diabetes(), "target")
        >>> analysis.advise("predict").remedy
        LeastSquares()
        >>> analysis.save_html("report.html")
    """

    diagnosis: Diagnosis
    comparison: Comparison
    advice: Advice
    input_rows: int
    is_scaled: bool = True
    is_centred: bool = True
    has_reduced_budget: bool = False
    lazy_studies: LazyStudies | None = None
    """If None, the report omits the figures that need further fits."""
    command: str | None = None
    """The command line that produced the analysis, shown in the report."""

    def __getstate__(self) -> Any:
        """Compute `importance` before pickling: a copy of the rows would reproduce it only up to rounding."""
        _ = self.importance
        return super().__getstate__()

    def advise(self, goal: str, max_terms: int | None = None) -> Advice:
        """Return the advice for `goal`, reusing the diagnosis and the comparison."""
        if self.lazy_studies is None:
            raise InputError("This analysis was made without its follow-up, so it has advice for one goal only.")
        return self.lazy_studies.build_advice(validate_option("goal", goal), validate_option("max_terms", max_terms))

    @property
    def importance(self) -> Importance | None:
        """Shapley shares of R², if the goal is "explain" and there is a group of entangled columns."""
        return self.lazy_studies.importance if self.lazy_studies and self.advice.goal == "explain" else None

    @property
    def is_collinear(self) -> bool:
        return is_collinear(self.diagnosis)

    @resumable_cached_property
    def stabilities(self) -> dict[str, Stability]:
        """Each remedy's bootstrap coefficients by label, followed by those of the stable ridge if it was advised."""
        stabilities = {outcome.label: outcome.stability for outcome in self.comparison.values()}
        is_stable_ridge_advised = (
            self.advice.goal == "explain"
            and self.advice.remedy
            and Trait.HAS_GROUPING_EFFECT in self.advice.remedy.traits
        )
        return stabilities | (
            {self.advised_fit.label: self.advised_fit.stability} if is_stable_ridge_advised and self.advised_fit else {}
        )

    @resumable_cached_property
    def advised_fit(self) -> ResampledFit | None:
        """The advised remedy's fit and bootstrap distribution.

        None if no remedy is advised, or if it was not compared and needs tuning or derives new columns.
        """
        remedy, studies = self.advice.remedy, self.lazy_studies
        if shortlist := self.advice.shortlist:
            return ResampledFit(shortlist.model.label, shortlist.model, shortlist.stability) if remedy else None
        if matching_fits := [fit for fit in self._compared_fits if fit.model.remedy == remedy]:
            return matching_fits[0]
        can_bootstrap = remedy and not (
            remedy.parameter.is_tuned or remedy.list_derived_columns(self.diagnosis.columns)
        )
        return studies.bootstrap_remedy(remedy) if studies and remedy and can_bootstrap else None

    @property
    def _compared_fits(self) -> list[ResampledFit]:
        return [
            ResampledFit(outcome.label, outcome.model, outcome.stability)
            for outcome in self.comparison.shared_column_outcomes.values()
        ]

    @resumable_cached_property
    def trough(self) -> Trough | None:
        """The remedies' objective surfaces over the two most entangled coefficients, with the advised fit first."""
        fits = {fit.label: fit for fit in (*filter(None, [self.advised_fit]), *self._compared_fits)}
        return (
            compute_trough(self.lazy_studies.problem, self.diagnosis, list(fits.values()))
            if self.lazy_studies
            else None
        )

    @property
    def method(self) -> tuple[str, ...]:
        """Sentences that describe the cross-validation and the bootstrap."""
        comparison = self.comparison
        return (
            f"Held-out error: {comparison.splits}, with scaling and tuning redone inside each.",
            f"Spread: {format_count(comparison.resamples, 'resample')} of {comparison.drawn}, "
            + ("each keeping the settings tuned on all rows." if comparison.held else "each tuned anew."),
            *([_REDUCED_BUDGET_NOTE] if self.has_reduced_budget else []),
        )

    def as_columns(self) -> Mapping[str, Any]:
        remedy_models = {
            key: outcome.model
            for key, outcome in self.comparison.items()
            if Trait.HAS_VALID_P_VALUES not in outcome.remedy.traits
        }
        coefficients = {
            f"coef_{key}": model.coef[: len(self.diagnosis.columns)] for key, model in remedy_models.items()
        }
        return {**self.diagnosis.as_columns(), **coefficients}

    def as_fields(self) -> Mapping[str, Any]:
        comparison = self.comparison.to_dict() | {"method": self.method} | self._call_display("collect_report_data")
        advice = self.advice.to_dict() | {"importance": self.importance}
        return {"diagnosis": self.diagnosis, "comparison": comparison, "advice": advice}


def choose_default_remedies(diagnosis: Diagnosis, protected: Sequence[str]) -> dict[str, Remedy]:
    """Return the remedies to compare by default, by key.

    These are the six standard remedies; Firth's fit, for few events or separation; and dropping one redundant column of
    each strong dependency, other than `protected` and focus columns.
    """
    dependencies = [d for group in diagnosis.groups for d in group.dependencies if d.standing != "internal"]
    strong_dependencies = [d for d in dependencies if d.is_identity or d.r2 >= _MIN_STRONG_R2] or dependencies[:1]
    dropped_columns = select_columns_to_drop(strong_dependencies, (*protected, *diagnosis.focus))
    has_few_events = diagnosis.events is not None and diagnosis.events < MIN_EVENTS_PER_SLOPE * diagnosis.rank
    suits_firth = diagnosis.events is not None and diagnosis.rank <= min(_MAX_FIRTH_COLUMNS, diagnosis.rows / 3)
    includes_firth = suits_firth and (has_few_events or diagnosis.separation) and not diagnosis.absorbed
    return (
        STANDARD_REMEDIES
        | ({"firth": Firth()} if includes_firth else {})
        | ({"drop": Drop(*dropped_columns)} if dropped_columns else {})
    )


def build_analysis(studies: LazyStudies, goal: str, max_terms: int | None) -> Analysis:
    dataset = studies.problem.dataset
    return Analysis(
        studies.diagnosis,
        studies.comparison,
        studies.build_advice(goal, max_terms),
        dataset.input_row_count,
        dataset.layout.is_scaled,
        dataset.layout.has_intercept,
        studies.resampling_config.can_truncate_grid,
        studies,
        **dataset.provenance,
    )
