"""The coefficients of a fit, and inference on them."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from collinea.core.arrays import BoolArray, FloatArray
from collinea.core.layout import Layout
from collinea.design.design import Design, LevelType
from collinea.diagnosis.combinations import Combination, compute_lag_sums
from collinea.diagnosis.dependency import Dependency
from collinea.diagnosis.measures import is_interval_too_wide
from collinea.errors import InputError, require_number
from collinea.formulas.expressions import parse_affine_weights
from collinea.inference.covariance import Covariance, Estimate
from collinea.inference.joint import JointTest, compute_joint_test
from collinea.limits import MAX_ABS_VALUE
from collinea.model.fit_statistics import FitStatistics, LazyFitStatistics
from collinea.parallel import restore_run_context, resumable_cached_property
from collinea.problem.scores import Score
from collinea.problem.separation import Separation
from collinea.remedies.base import Remedy
from collinea.resampling.tuning import Tuning
from collinea.result import DataResult
from collinea.scalars import format_level
from collinea.spellings import match_levels
from collinea.text import format_list


class _EffectsByLevel(dict[str, float]):
    """Effects by level name. A level can also be looked up by its value: 2024 finds "2024", and a code its label."""

    def __init__(self, effects: Iterable[tuple[str, float]] = (), level_names: Mapping[str, str] | None = None) -> None:
        super().__init__(effects)
        self._level_names = level_names or {}

    def _resolve_name(self, level: object) -> str:
        """Return the key that matches `level`, or its name as text if there is none."""
        text = format_level(level)
        if super().__contains__(text):
            return text
        text, names = self._level_names.get(text, text), list(self)
        index = match_levels([text], names, compare_numbers=not isinstance(level, str)).get(text)
        return text if index is None else names[index]

    def __getitem__(self, level: object) -> float:
        return super().__getitem__(self._resolve_name(level))

    def __contains__(self, level: object) -> bool:
        return super().__contains__(self._resolve_name(level))

    def get(self, level: object, default: Any = None) -> Any:
        return super().get(self._resolve_name(level), default)


@dataclass(frozen=True, repr=False, eq=False)
class Coefficients(DataResult):
    """The base class of `Model`: its coefficients and inference, without prediction."""

    method: str
    label: str
    target: str
    rows: int
    design: Design
    coef: FloatArray
    intercept: float
    sd: FloatArray
    """Each column's standard deviation. A loaded model with many columns has NaN for those that it does not use."""
    fit_statistics: FitStatistics | LazyFitStatistics
    setting: float | None = None
    """The penalty or the number of components in use."""
    tuning: Tuning | None = None
    test: Score | None = None
    has_valid_p_values: bool = False
    """Whether p-values are valid. They are not after shrinkage, selection or a transformation of the columns."""
    remedy: Remedy | None = None
    """None in a loaded model."""
    level_effects: FloatArray | None = None
    """The effect of each level, concatenated over all absorbed factors."""
    separation: Separation | None = None

    @property
    def event(self) -> str | None:
        """For a binomial target, the value whose probability is modelled."""
        return self.design.response.event

    @property
    def ratio(self) -> FloatArray | None:
        """Odds ratios or rate ratios per unit of each column. None for a Gaussian target."""
        with np.errstate(over="ignore"):
            return None if self.family.is_gaussian else np.exp(self.coef)

    @cached_property
    def effects(self) -> dict[str, dict[str, float]]:
        """Effects by absorbed factor and level. The first factor's include the intercept; each other's average zero."""
        effects = np.empty(0) if self.level_effects is None else self.level_effects
        values = iter(np.where(np.abs(effects) < MAX_ABS_VALUE**0.5, effects, np.copysign(np.inf, effects)).tolist())
        return {
            factor.name: _EffectsByLevel(
                zip(factor.levels, values), self.design.level_types.get(factor.name, LevelType()).names
            )
            for factor in self.design.absorbed
        }

    @property
    def columns(self) -> tuple[str, ...]:
        return self.design.columns

    @property
    def coef_std(self) -> FloatArray:
        """The coefficients per standard deviation of each column."""
        return np.where(self.coef == 0, 0.0, self.coef * self.sd)

    @property
    def selected(self) -> tuple[str, ...]:
        """The columns whose coefficients are not zero."""
        return self._layout.get_names(np.flatnonzero(self.coef))

    @cached_property
    def _layout(self) -> Layout:
        return Layout(self.columns, absorbed=tuple(factor.name for factor in self.design.absorbed))

    @resumable_cached_property
    def estimable(self) -> BoolArray:
        """Whether each coefficient is determined by the data, and not only by the remedy's assumption."""
        return self.fit_statistics.estimability.compute_estimable_mask() & np.isfinite(self.coef)

    @property
    def se(self) -> FloatArray | None:
        """Standard errors, with NaN where a coefficient is not estimable. None for a penalised fit."""
        covariance = self.fit_statistics.covariance
        return np.where(self.estimable, covariance.se[:-1], np.nan) if covariance else None

    @property
    def interval(self) -> FloatArray | None:
        """95% intervals, with shape (columns, 2). Under `Prior` they are posterior intervals."""
        covariance = self.fit_statistics.covariance
        return covariance.compute_intervals(self.coef, self.estimable) if covariance else None

    @property
    def p_value(self) -> FloatArray | None:
        """P-values, with NaN where a coefficient is not estimable. None unless `has_valid_p_values`."""
        covariance = self.fit_statistics.covariance if self.has_valid_p_values else None
        return np.where(self.estimable, covariance.compute_p_values(self.coef), np.nan) if covariance else None

    @property
    def errors(self) -> str | None:
        """The covariance type of the standard errors, or None if there are none."""
        return covariance.kind if (covariance := self.fit_statistics.covariance) else None

    @property
    def notes(self) -> tuple[str, ...]:
        return self.fit_statistics.notes

    @resumable_cached_property
    def dependencies(self) -> tuple[Dependency, ...]:
        """The dependencies that make a coefficient too imprecise to report, or that the remedy has resolved."""
        index_by_name, interval, is_used = self._layout.index_by_name, self.interval, self.coef != 0
        if interval is None or self.prior_share is not None:
            return tuple(
                d
                for d in self.fit_statistics.dependencies
                if is_used[[index_by_name[name] for name in d.columns]].any()
            )
        effect_scale = (
            self.family.link_sd or self.fit_statistics.target_sd or math.sqrt(self.fit_statistics.mean_null_deviance)
        )
        is_too_wide = is_interval_too_wide(self.coef, interval, self.sd / effect_scale)
        among_used = (
            d for d in self.fit_statistics.dependencies if is_used[[index_by_name[name] for name in d.columns]].all()
        )
        return tuple(
            d for d in among_used if d.is_identity or is_too_wide[[index_by_name[name] for name in d.columns]].any()
        )

    @property
    def train_rmse(self) -> float:
        return self.fit_statistics.train_score.rmse

    @property
    def test_rmse(self) -> float | None:
        return self.test and self.test.rmse

    @property
    def deviance(self) -> float:
        """The deviance summed over the training rows. For a Gaussian target it is the residual sum of squares."""
        return self.fit_statistics.train_score.deviance * self.fit_statistics.weight_sum

    @property
    def null_deviance(self) -> float:
        """The deviance of a model with no slopes, but with the offset and any absorbed effects."""
        return self.fit_statistics.mean_null_deviance * self.fit_statistics.weight_sum

    @property
    def r2(self) -> float:
        """The fraction of the null deviance that is explained. Without an intercept it is uncentred, as in R."""
        return (
            1 - self.fit_statistics.train_score.deviance / self.fit_statistics.mean_null_deviance
            if self.fit_statistics.mean_null_deviance
            else math.nan
        )

    @property
    def dispersion(self) -> float | None:
        """Pearson's dispersion, for an unpenalised Poisson fit. Its expected value is 1 for Poisson counts."""
        return self.fit_statistics.dispersion

    @property
    def binding(self) -> dict[str, str]:
        """The coefficients whose bound is active, each mapped to "lower" or "upper"."""
        return self.fit_statistics.binding

    @property
    def prior_share(self) -> FloatArray | None:
        """For `Prior`: the fraction of each coefficient that comes from the prior, from 0 to 1."""
        return self.fit_statistics.prior_share

    @property
    def intercept_se(self) -> float | None:
        """The intercept's standard error. None for a penalised fit or without an intercept; NaN if not estimable."""
        if not (self.has_intercept and (covariance := self.fit_statistics.covariance)):
            return None
        is_estimable = self.fit_statistics.estimability.is_intercept_estimable
        return (
            float(covariance.se[-1])
            if is_estimable and math.isfinite(self.intercept) and not covariance.withheld_indices
            else math.nan
        )

    @property
    def has_intercept(self) -> bool:
        """Whether the model has an intercept. Absorbed effects replace it."""
        return self.fit_statistics.has_intercept and not self.design.absorbed

    @property
    def groups(self) -> int | None:
        """The number of groups. None if there are none, or if the rows were streamed."""
        return self.fit_statistics.group_count

    @property
    def _parameters(self) -> FloatArray:
        """The slopes and the intercept; under separation, those for the rows that are not separated."""
        return self.separation.finite_parameters if self.separation else np.append(self.coef, self.intercept)

    def _parse_combination(self, expression: str) -> tuple[FloatArray, float]:
        """Return the weights of `expression` on the slopes and the intercept (last), and its constant term."""
        weights, constant = parse_affine_weights(expression, self._layout)
        if weights[-1] and not self.has_intercept:
            reason = ", since the effects hold it" if self.design.absorbed else ""
            raise InputError(f"This model has no intercept{reason}.")
        if self.separation and not self.separation.is_estimable(weights):
            raise InputError(f"{expression} has no finite estimate. {self.notes[0]}")
        return weights, constant

    def _get_covariance(self, errors: str | None) -> Covariance | None:
        """Return the covariance of type `errors`, by default the fit's own. Return None if the fit has none."""
        covariance = self.fit_statistics.covariance
        if covariance is None or errors is None or (kind := str(errors).lower()) == covariance.kind:
            return covariance
        return self.fit_statistics.get_covariance(kind)

    @restore_run_context
    def estimate(self, expression: str, errors: str | None = None, level: float = 0.95) -> Estimate:
        """Estimate a linear combination of coefficients, such as "a + 2*b", "a + b - 1" or "intercept + 30*age".

        `errors` is a covariance type that `fit` accepts, by default that of the fit. `level` is the confidence level.
        """
        level = require_number("level", level, 0, 1, strict=True)
        weights, constant = self._parse_combination(expression)
        if not self.fit_statistics.estimability.is_estimable(weights):
            raise InputError(
                f"The data do not determine {expression}: it is not estimable, because it involves a column that "
                "is in an exact dependency, constant or dropped. diagnose() lists combinations that are."
            )
        if (covariance := self._get_covariance(errors)) is None:
            value, reason = float(weights @ self._parameters) + constant, "a biased fit has no standard error"
            return Estimate(expression, value, math.nan, (math.nan, math.nan), reason)
        return covariance.estimate_combination(expression, weights, self._parameters, level, constant)

    @restore_run_context
    def joint_test(self, *expressions: str, errors: str | None = None) -> JointTest:
        """Test the hypothesis that all `expressions` are zero, as in `joint_test("a", "b - c", "d - 1")`.

        A factor's name stands for all of its levels. For columns in an exact dependency, only the estimable part of the
        hypothesis is tested.
        """
        factors, covariance = self.design.factor_column_indices, self._get_covariance(errors)
        if not expressions or not all(isinstance(text, str) for text in expressions):
            raise InputError("joint_test takes one or more columns or combinations, as in joint_test('a', 'b - c').")
        if covariance is None or covariance.kind == "posterior":
            raise InputError(f"A joint test needs an unpenalised fit, and this is {self.label}.")
        expanded_expressions = [
            name for text in expressions for name in (self._layout.get_names(factors.get(text, ())) or [text])
        ]
        weights, constants = map(np.array, zip(*map(self._parse_combination, expanded_expressions)))
        if not np.allclose(
            weights @ np.linalg.lstsq(weights, constants)[0], constants, 1e-6, 1e-9 * abs(constants).max()
        ):
            raise InputError(f"{format_list(expressions)} cannot all be zero, whatever the coefficients.")
        values = weights @ self._parameters + constants
        test = compute_joint_test(expressions, weights, values, covariance, self.fit_statistics.estimability)
        if not test.freedom[0]:
            raise InputError(f"The data determine nothing of {format_list(expressions)}, so there is nothing to test.")
        return test

    @resumable_cached_property
    def lag_sums(self) -> list[Combination]:
        """For each series that the formula has at several lags, the sum of its coefficients."""
        fit = (self.coef, covariance) if (covariance := self.fit_statistics.covariance) else None
        return compute_lag_sums(
            self.design.lag_column_sets, self._layout, self.fit_statistics.estimability.is_estimable, fit
        )

    def as_columns(self) -> Mapping[str, Any]:
        is_shown = self.estimable | (self.coef == 0) | (self.se is None)
        is_shown &= (self.sd != 0) | (not self.design.absorbed)
        table = {name: np.where(is_shown, values, np.nan) for name, values in self._get_fields("coef coef_std").items()}
        if (ratio := self.ratio) is not None:
            table[self.family.ratio_name.replace(" ", "_")] = np.where(is_shown, ratio, np.nan)
        interval_columns = (
            {} if (interval := self.interval) is None else {"low": interval[:, 0], "high": interval[:, 1]}
        )
        return {
            "column": self.columns,
            **table,
            **self._get_non_null_fields("se p_value prior_share estimable"),
            **interval_columns,
        }
