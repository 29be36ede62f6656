"""Construction of a `Model` from a problem and a remedy."""

import numpy as np

from collinea.inference.fit import build_unpenalised_fit
from collinea.model.fit_statistics import LazyFitStatistics
from collinea.model.model import Model
from collinea.problem.base import Problem
from collinea.remedies.base import Remedy, Trait
from collinea.resampling.tuning import Tuning


def fit_model(problem: Problem, remedy: Remedy, tuning: Tuning | None = None, test: Problem | None = None) -> Model:
    """Fit `remedy` to all rows, at the setting that `tuning` chose or else at its own, and score it on `test`."""
    dataset, parameter = problem.dataset, remedy.parameter
    if Trait.HAS_VALID_P_VALUES in remedy.traits:
        dataset.prepare_bucket_covariance()
    fit_result = problem.describe_fit(
        remedy, problem.propose_grid(remedy) if tuning is None else np.array([[float(tuning.chosen)]])
    )
    fit = build_unpenalised_fit(problem, fit_result, fitted_parameters := problem.finalize_fit(fit_result))
    if fit and not dataset.fixed_effects:  # use the iteratively refined solution
        fitted_parameters = fitted_parameters._replace(coefficients=fit.coefficients, intercept=fit.intercept)
    fit_statistics = LazyFitStatistics(
        problem, fit_result, fitted_parameters, fit, remedy, tuning.rmse if tuning else 0.0
    )
    if not (dataset.family.is_gaussian or dataset.store.owns_rows):
        fit_statistics.compute_row_statistics()
    return Model(
        remedy.name,
        dataset.family.format_remedy_label(remedy.label),
        dataset.layout.target,
        dataset.unsplit_row_count or dataset.row_count,
        dataset.design,
        fitted_parameters.coefficients,
        fitted_parameters.intercept,
        sd=dataset.sd,
        fit_statistics=fit_statistics,
        setting=parameter.cast_values(fit_result.setting).item() if parameter.name else None,
        tuning=tuning,
        test=None if test is None else problem.score_fit(test, fitted_parameters),
        has_valid_p_values=bool((Trait.HAS_VALID_P_VALUES | Trait.REDUCES_BIAS) & remedy.traits),
        remedy=remedy,
        level_effects=fitted_parameters.effects,
        separation=fitted_parameters.unabsorbed_separation or fitted_parameters.separation,
        **dataset.provenance,
    )
