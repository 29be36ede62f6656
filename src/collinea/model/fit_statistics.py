"""The statistics of a fit other than its coefficients, either stored or computed on demand from the data."""

from dataclasses import dataclass, field, fields

import numpy as np

from collinea.core.arrays import FloatArray
from collinea.core.rowspace import Estimability
from collinea.diagnosis.applicability_domain import ApplicabilityDomain
from collinea.diagnosis.dependencies import find_dependencies, is_identity_search_cheap
from collinea.diagnosis.dependency import Dependency
from collinea.diagnosis.domain_calibration import PredictionSensitivity, build_applicability_domain
from collinea.diagnosis.estimates import check_count_target
from collinea.diagnosis.ranking import deduplicate_dependencies, rank_dependencies
from collinea.errors import InputError
from collinea.formulas.expressions import Expression
from collinea.inference.covariance import Covariance
from collinea.inference.fit import LeastSquaresFit
from collinea.inference.likelihood import LikelihoodFit
from collinea.inference.posterior import compute_posterior_covariance
from collinea.model.components import Decomposition
from collinea.model.noise import NoiseModel, estimate_noise_model
from collinea.parallel import Resumable, restore_run_context, resumable_cached_property
from collinea.problem.base import FittedParameters, Problem
from collinea.problem.scores import Score
from collinea.remedies.base import FitResult, Remedy, Trait
from collinea.remedies.least_squares import LeastSquares
from collinea.text import format_list

_MAX_DEPENDENCY_SEARCH_COLUMNS = 2000
"""With more columns, the search for dependencies would make printing a model take minutes."""


@dataclass(frozen=True, eq=False)
class FitStatistics:
    """The stored statistics of a loaded or unpickled model."""

    train_score: Score
    mean_null_deviance: float
    """The mean deviance of a model with no slopes. Without an intercept, its linear predictor is zero, as in R."""
    weight_sum: float
    applicability_domain: ApplicabilityDomain
    estimability: Estimability
    covariance: Covariance | None = None
    notes: tuple[str, ...] = ()
    prior_share: FloatArray | None = None
    dispersion: float | None = None
    dependencies: tuple[Dependency, ...] = ()
    binding: dict[str, str] = field(default_factory=dict)
    noise: NoiseModel | None = None
    components: Decomposition | None = None
    group_count: int | None = None
    is_spectrum: bool = False
    original_target: str | None = None
    target_sd: float | None = None
    """The sd of a Gaussian target in a model without an intercept. With an intercept it is √`mean_null_deviance`."""

    @property
    def has_intercept(self) -> bool:
        return self.applicability_domain.has_intercept

    def get_covariance(self, kind: str) -> Covariance:
        raise InputError(f"A saved model does not keep {kind} errors unless they were its own. Fit again for them.")


@dataclass(frozen=True, eq=False)
class LazyFitStatistics(Resumable):
    """The attributes of `FitStatistics`, computed on first access.

    Together they cost many times as much as a small fit, and most callers need none of them.
    """

    problem: Problem
    fit_result: FitResult
    fitted_parameters: FittedParameters
    unpenalised_fit: LeastSquaresFit | LikelihoodFit | None
    remedy: Remedy
    cv_rmse: float = 0.0

    def compute_row_statistics(self) -> None:
        """Compute and cache the statistics that need the rows, before the caller can modify those rows."""
        _ = (
            self.train_score,
            self.mean_null_deviance,
            self.prior_share,
            self._fit_notes,
            self.binding,
            self._posterior,
            self.components,
        )

    @resumable_cached_property
    def train_score(self) -> Score:
        return self.problem.score_fit(self.problem, self.fitted_parameters)

    @resumable_cached_property
    def mean_null_deviance(self) -> float:
        if self.target_sd is None:
            return self.problem.null_loss
        return self.problem.null_loss + float(self.problem.moment_batch.mean[0, -1]) ** 2

    @resumable_cached_property
    def target_sd(self) -> float | None:
        dataset = self.problem.dataset
        return dataset.effect_scale if dataset.family.is_gaussian and not self.has_intercept else None

    @property
    def weight_sum(self) -> float:
        return self.problem.dataset.weight_sum

    @resumable_cached_property
    def dispersion(self) -> float | None:
        return self.unpenalised_fit.dispersion if isinstance(self.unpenalised_fit, LikelihoodFit) else None

    @resumable_cached_property
    def _fit_notes(self) -> list[str]:
        dataset, notes = self.problem.dataset, self.fit_result.notes
        if separation := self.fitted_parameters.separation:
            notes.insert(0, separation.format_description(dataset.layout, dataset.family, dataset.row_count))
        elif Trait.REDUCES_BIAS in self.fit_result.remedy.traits:
            unpenalised_coefficients = self.problem.finalize_fit(self.problem.describe_fit(LeastSquares())).coefficients
            if separated_names := format_list(
                dataset.layout.get_names(np.flatnonzero(np.isnan(unpenalised_coefficients))), 8
            ):
                notes.append(
                    f"The classes are separated, so the size of {separated_names} comes from Firth's penalty alone."
                )
        return notes

    @resumable_cached_property
    def applicability_domain(self) -> ApplicabilityDomain:
        dataset = self.problem.dataset
        error_scale = (
            max(self.train_score.rmse, self.cv_rmse) if dataset.family.is_gaussian else dataset.effect_scale / 2
        )
        sensitivity = PredictionSensitivity(
            self.fitted_parameters.parameters[:-1] * dataset.sd, error_scale, self.unpenalised_fit is None
        )
        return dataset.retry_if_rows_lost(lambda: build_applicability_domain(dataset, sensitivity))

    @resumable_cached_property
    def dependencies(self) -> tuple[Dependency, ...]:
        dataset = self.problem.dataset
        if dataset.is_saturated or len(dataset.layout.columns) > _MAX_DEPENDENCY_SEARCH_COLUMNS:
            return ()

        def search_dependencies() -> list[Dependency]:
            variable_dataset = dataset.with_detected_variables
            row_source = variable_dataset if dataset.is_quick_to_scan else None
            return rank_dependencies(
                find_dependencies(variable_dataset.moment_batch, row_source, is_identity_search_cheap(dataset)),
                variable_dataset,
            )

        return tuple(d for d in deduplicate_dependencies(dataset.retry_if_rows_lost(search_dependencies)) if d.is_major)

    @property
    @restore_run_context
    def estimability(self) -> Estimability:
        return self.fit_result.estimability

    @property
    @restore_run_context
    def covariance(self) -> Covariance | None:
        return self.unpenalised_fit.default_covariance if self.unpenalised_fit else self._posterior

    @resumable_cached_property
    def _posterior(self) -> Covariance | None:
        return compute_posterior_covariance(self.problem, self.fit_result)

    @resumable_cached_property
    def binding(self) -> dict[str, str]:
        return self.fit_result.binding

    @resumable_cached_property
    def notes(self) -> tuple[str, ...]:
        notes, fit = [*self._fit_notes, *check_count_target(self.problem.dataset)], self.unpenalised_fit
        if fit and not fit.has_rows_at_fit:
            notes.append("Refinement was not computed: the rows could not be read a second time.")
        return (*notes, *(fit.default_covariance.cautions if fit else ()))

    @resumable_cached_property
    def prior_share(self) -> FloatArray | None:
        return self.fit_result.prior_share

    @resumable_cached_property
    def noise(self) -> NoiseModel | None:
        if isinstance(fit := self.unpenalised_fit, LikelihoodFit) or not self.problem.dataset.family.is_gaussian:
            return None
        return estimate_noise_model(
            self.problem, self.remedy, self.fit_result, fit, self.train_score, self.original_target
        )

    @property
    def original_target(self) -> str | None:
        """The expression of a transformed Gaussian target, if it is invertible."""
        dataset = self.problem.dataset
        if not (dataset.family.is_gaussian and dataset.roles and (component := dataset.roles.target)):
            return None
        return (
            component.source
            if component.kind == "expression" and Expression.from_text(component.source).is_invertible
            else None
        )

    @resumable_cached_property
    def components(self) -> Decomposition | None:
        directions = self.fit_result.components if self.fit_result.index_weights is None else None
        return None if directions is None else Decomposition.from_directions(self.fit_result.moment_batch, directions)

    @property
    def has_intercept(self) -> bool:
        return self.problem.dataset.layout.has_intercept

    @property
    def group_count(self) -> int | None:
        return self.problem.dataset.store.group_count

    @resumable_cached_property
    def is_spectrum(self) -> bool:
        return self.problem.dataset.correlations.is_spectrum

    @restore_run_context
    def get_covariance(self, kind: str) -> Covariance:
        if self.unpenalised_fit is None:
            raise InputError("errors does not apply to a posterior.")
        return self.unpenalised_fit.compute_covariance(kind)

    def __reduce__(self) -> tuple[type[FitStatistics], tuple[object, ...]]:
        """Pickle as a `FitStatistics`, which holds what a saved model holds and none of the training rows."""
        return FitStatistics, tuple(getattr(self, field.name) for field in fields(FitStatistics))
