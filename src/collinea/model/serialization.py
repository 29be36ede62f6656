"""Serialization of models in the format of docs/formats.md. Loading validates every field and executes no code."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, get_args

import msgspec
import numpy as np

from collinea.core.arrays import FloatArray
from collinea.core.rowspace import Estimability, RowSpace
from collinea.design.design import Design
from collinea.diagnosis.applicability_domain import ApplicabilityDomain
from collinea.diagnosis.dependency import Dependency
from collinea.families import FAMILIES, Family
from collinea.formulas.expressions import Expression
from collinea.formulas.terms import Term, TermComponent
from collinea.inference.covariance import Covariance
from collinea.ledger import LedgerEntry
from collinea.model.components import Decomposition
from collinea.model.fit_statistics import FitStatistics
from collinea.model.noise import NoiseModel
from collinea.model.predictor import mark_used_columns, restrict_design
from collinea.options import CovarianceType, MissingPolicy
from collinea.problem.scores import Score
from collinea.problem.separation import Separation
from collinea.resampling.tuning import Tuning
from collinea.storage import FormatHeader, decode_record, has_shape, require_consistency

FORMAT, VERSION = "collinea-model", 3
_MODEL_FIELDS = {
    **{name: name for name in ("method", "label", "target", "rows", "level_effects", "setting", "separation")},
    **{name: name for name in ("ledger", "focus")},
    "testable": "has_valid_p_values",
}
"""For each field of `ModelRecord` that is copied from the model unchanged, the model's attribute."""
_FIT_STATISTICS_FIELDS = {
    **{name: name for name in ("dispersion", "covariance", "notes", "prior_share", "binding", "noise", "components")},
    **{name: name for name in ("is_spectrum", "original_target", "target_sd")},
    "pattern": "applicability_domain",
    "ties": "dependencies",
    "groups": "group_count",
}
"""The same mapping for the fields that are copied from `FitStatistics`."""
_MAX_FULLY_LISTED_COLUMNS = 200
"""With more columns, `coef` and `sd` omit those that the model does not use, unless they are constant."""


@dataclass(frozen=True)
class TuningRecord:
    """The JSON schema of a `Tuning`."""

    parameter: str
    values: tuple[int | float, ...]
    mse: tuple[float, ...]
    se: tuple[float, ...]
    chosen: int | float
    rule: str
    folds: int
    spread: tuple[float, ...] | None
    spread_limit: float | None
    separated: int = 0
    skipped: int = 0

    def to_tuning(self) -> Tuning:
        lengths = {len(values) for values in (self.values, self.mse, self.se, self.spread or self.se)}
        require_consistency(len(lengths) == 1 and self.chosen in self.values and min(self.mse) >= 0)
        values, mse, se = np.array(self.values), np.array(self.mse), np.array(self.se)
        require_consistency((self.spread is None) == (self.spread_limit is None))
        spread = np.array(self.spread) if self.spread else None
        tuning = Tuning(self.parameter, values, mse, se, self.chosen, self.rule, self.folds, spread, self.spread_limit)
        return replace(tuning, separated=self.separated, skipped=self.skipped)


@dataclass(frozen=True)
class ModelRecord(FormatHeader):
    """The JSON schema of a saved model. Its field names are the keys of the file format."""

    method: str
    label: str
    target: str
    rows: int
    intercept: float
    coef: dict[str, float]
    sd: tuple[float, ...]
    setting: int | float | None
    train_rmse: float
    test_rmse: float | None
    prior_share: FloatArray | None
    notes: tuple[str, ...]
    ledger: tuple[LedgerEntry, ...]
    encoding: Design
    tuning: TuningRecord | None
    covariance: Covariance | None
    reduction: Estimability | None
    pattern: ApplicabilityDomain
    testable: bool = False
    level_effects: FloatArray | None = None
    separation: Separation | None = None
    train_deviance: float | None = None
    null_deviance: float | None = None
    test_deviance: float | None = None
    """The three deviances are means per unit of weight. An infinite one is saved as null."""
    test_auc: float | None = None
    dispersion: float | None = None
    focus: tuple[str, ...] = ()
    ties: tuple[Dependency, ...] = ()
    binding: dict[str, str] = field(default_factory=dict)
    noise: NoiseModel | None = None
    components: Decomposition | None = None
    groups: int | None = None
    is_spectrum: bool = False
    original_target: str | None = None
    target_sd: float | None = None
    unlisted: int = 0
    """The number of columns that `coef` omits."""


def build_model_record(model: Mapping[str, Any]) -> ModelRecord:
    """Build the record to save from `model`, which maps the field names of a `Model` to their values."""
    fit_statistics, design, tuning = model["fit_statistics"], model["design"], model["tuning"]
    estimability, space = fit_statistics.estimability, fit_statistics.applicability_domain.space
    is_reduced = (
        estimability.columns is not None
        or estimability.composite_weights is not None
        or estimability.row_space.rank != space.rank
    )
    is_reduced |= not np.array_equal(estimability.row_space.inverse_scale, space.inverse_scale)
    test, separation = model["test"], model["separation"]
    finite_parameters = separation.finite_parameters if separation else np.append(model["coef"], model["intercept"])
    used_design = restrict_design(design, is_used := mark_used_columns(finite_parameters, separation))
    if is_reduced and not (
        is_used.all()
        or fit_statistics.covariance
        or estimability.composite_weights is not None
        or estimability.columns is not None
    ):
        estimability = estimability.restrict_to_columns(is_used)
    listed_indices = np.flatnonzero(is_used | (model["sd"] == 0) | (len(design.columns) <= _MAX_FULLY_LISTED_COLUMNS))
    record = ModelRecord(
        FORMAT,
        VERSION,
        **{key: model[name] for key, name in _MODEL_FIELDS.items()},
        **{key: getattr(fit_statistics, name) for key, name in _FIT_STATISTICS_FIELDS.items()},
        intercept=float(finite_parameters[-1]),
        coef={design.columns[j]: float(finite_parameters[j]) for j in listed_indices},
        train_rmse=fit_statistics.train_score.rmse,
        train_deviance=fit_statistics.train_score.deviance,
        null_deviance=fit_statistics.mean_null_deviance,
        test_rmse=test and test.rmse,
        test_deviance=test and test.deviance,
        test_auc=test and test.auc,
        sd=tuple(model["sd"][listed_indices].tolist()),
        unlisted=len(design.columns) - len(listed_indices),
        encoding=replace(design, imputation_means=used_design.imputation_means, imputer=used_design.imputer),
        tuning=tuning and msgspec.convert(tuning.to_dict(), TuningRecord),
        reduction=estimability if is_reduced else None,
    )
    return replace(record, ties=tuple(d for d in record.ties if not set(used_design.columns).isdisjoint(d.columns)))


def decode_model_fields(content: bytes) -> dict[str, Any]:
    """Decode and validate a saved model, and return the keyword arguments of `Model`."""
    record = decode_record(content, ModelRecord)
    record = _migrate_version_1(record) if record.version == 1 else record
    estimability = record.reduction or Estimability(record.pattern.space)
    if estimability.centre is None and estimability.composite_weights is None and estimability.columns is None:
        estimability = replace(estimability, centre=record.pattern.centre)
    _check_design(record.encoding)
    _check_shapes(record, estimability)
    _check_effects(record)
    _check_response(record)
    _check_optional_fields(record)
    family, columns, sds = FAMILIES[record.encoding.response.family], record.encoding.columns, iter(record.sd)
    finite_parameters = [*(record.coef.get(name, 0.0) for name in columns), record.intercept]
    reported_parameters = record.separation.reported_parameters if record.separation else np.array(finite_parameters)
    return {
        **{name: getattr(record, key) for key, name in _MODEL_FIELDS.items()},
        "fit_statistics": FitStatistics(
            _build_score(record.train_deviance, record.train_rmse, None, family),
            record.null_deviance or math.nan,
            record.pattern.weight_sum,
            estimability=estimability,
            **{name: getattr(record, key) for key, name in _FIT_STATISTICS_FIELDS.items()},
        ),
        "coef": reported_parameters[:-1],
        "intercept": float(reported_parameters[-1]),
        "family": family,
        "test": None
        if record.test_rmse is None
        else _build_score(record.test_deviance, record.test_rmse, record.test_auc, family),
        "sd": np.array([next(sds) if name in record.coef else math.nan for name in columns]),
        "design": record.encoding,
        "tuning": record.tuning and replace(record.tuning.to_tuning(), family=family),
    }


def _build_score(deviance: float | None, rmse: float, auc: float | None, family: Family) -> Score:
    """Build a `Score`. A missing `deviance` is the squared RMSE for a Gaussian target, and otherwise infinite."""
    return Score(deviance if deviance is not None else rmse * rmse if family.is_gaussian else math.inf, rmse, auc)


def _check_response(record: ModelRecord) -> None:
    """Validate the family, the offset and the separation."""
    response = record.encoding.response
    separation = record.separation
    parameter_count = len(record.encoding.columns) + 1
    require_consistency(response.family in FAMILIES and response.coding_range > 0)
    require_consistency(
        response.offset is None or (response.offset.kind in ("number", "expression") and response.offset.columns)
    )
    require_consistency(
        separation is None
        or (
            has_shape(separation.direction, parameter_count)
            and has_shape(separation.finite_parameters, parameter_count)
            and has_shape(separation.divergent_directions, None, parameter_count)
            and record.notes
            and (
                separation.level_offsets is None
                or (
                    record.encoding.absorbed
                    and has_shape(separation.level_offsets, record.encoding.absorbed_level_count)
                )
            )
        )
    )


def _check_shapes(record: ModelRecord, estimability: Estimability) -> None:
    """Validate the column names, indices and array shapes against the model's column count."""
    names, domain = record.encoding.columns, record.pattern
    column_count = len(names)
    domain_column_count = column_count if domain.columns is None else len(domain.columns)

    estimability_column_count = column_count if estimability.columns is None else len(estimability.columns)

    def is_valid_space(space: RowSpace, column_count: int) -> bool:
        has_valid_shape = has_shape(space.singular_values, None) and has_shape(
            space.basis, space.singular_values.size, column_count
        )
        has_valid_shape = has_valid_shape and has_shape(space.inverse_scale, column_count)
        return bool(has_valid_shape and (space.singular_values > 0).all() and (np.abs(space.basis) < 1.1).all())

    require_consistency(
        column_count
        and len(set(names)) == column_count
        and record.coef.keys() <= set(names)
        and len(record.coef) == len(record.sd) == column_count - record.unlisted
        and all(_is_valid_dependency(dependency, names) for dependency in record.ties)
        and set(record.focus) <= set(names)
        and domain.weight_sum > 0
        and domain.damping >= 0
        and domain_column_count
        and all(0 <= j < column_count for j in domain.columns or ())
        and all(
            _is_valid_dependency(d, names if domain.columns is None else [names[j] for j in domain.columns])
            for d in domain.dependencies
        )
        and has_shape(domain.centre, domain_column_count)
        and is_valid_space(domain.space, domain_column_count)
        and is_valid_space(estimability.row_space, estimability_column_count)
        and (estimability.centre is None or has_shape(estimability.centre, estimability_column_count))
        and (
            estimability.columns is None
            or (estimability.total_column_count == column_count and record.covariance is None)
        )
        and all(0 <= j < column_count for j in estimability.columns or ())
        and all(0 <= index < column_count for index in estimability.composite_columns)
        and (
            estimability.composite_weights is None
            or has_shape(estimability.composite_weights, len(estimability.composite_columns), column_count)
        )
        and (record.prior_share is None or has_shape(record.prior_share, column_count))
        and (record.covariance is None or _is_valid_covariance(record.covariance, column_count))
    )


def _check_effects(record: ModelRecord) -> None:
    """Validate the absorbed factors and the arrays that have one entry per level."""
    design, effects, offsets = record.encoding, record.level_effects, record.pattern.offsets
    level_count, factor_count = design.absorbed_level_count, len(design.absorbed)
    require_consistency(
        all(
            factor.columns and factor.levels and len(set(factor.levels)) == len(factor.levels)
            for factor in design.absorbed
        )
        and (has_shape(effects, level_count) if effects is not None else not factor_count)
        and (effects is None or factor_count)
        and (offsets is None or (factor_count and has_shape(offsets, level_count, len(record.pattern.dependencies))))
        and (design.null_space_effects is None or has_shape(design.null_space_effects, level_count))
    )


def _check_optional_fields(record: ModelRecord) -> None:
    """Validate the group count, the target transform, the noise model and the components."""
    noise = record.noise
    decomposition = record.components
    design = record.encoding
    column_count = len(record.encoding.columns)
    original_target = record.original_target
    require_consistency(record.groups is None or record.groups > 0)
    require_consistency(original_target is None or Expression.from_text(original_target).is_invertible)
    if noise is not None:
        require_consistency(
            min(noise.sd, noise.degrees_of_freedom) >= 0 and (record.covariance or not noise.degrees_of_freedom)
        )
        require_consistency(
            noise.residual_quantiles is None
            or (has_shape(noise.residual_quantiles, 2, None) and noise.residual_quantiles.size)
        )
        require_consistency(
            noise.residual_quantiles is None
            or ((np.diff(noise.residual_quantiles, prepend=0) >= 0).all() and noise.residual_quantiles[0, -1] < 1)
        )
        require_consistency(
            noise.column_means is None or (noise.degrees_of_freedom and has_shape(noise.column_means, column_count))
        )
        require_consistency(
            noise.effect_variances is None
            or (design.absorbed and has_shape(noise.effect_variances, design.absorbed_level_count))
        )
        require_consistency(
            not original_target
            or (
                noise.smearing_residuals is not None
                and noise.smearing_residuals.ndim == 1
                and noise.smearing_residuals.size
            )
        )
    if decomposition is not None:
        require_consistency(
            has_shape(decomposition.explained_variance, None)
            and decomposition.centre.shape == decomposition.vip.shape == (column_count,)
        )
        require_consistency(
            decomposition.loadings.shape
            == decomposition.projection.shape
            == (len(decomposition.explained_variance), column_count)
        )


def _is_valid_covariance(covariance: Covariance, column_count: int) -> bool:
    root, corrections = covariance.root, covariance.corrections
    has_valid_type = covariance.kind in (*get_args(CovarianceType), "posterior") and covariance.robust_to in (
        "",
        "rows",
        "groups",
        "time",
        "panel",
    )
    has_valid_shape = has_shape(root, None, column_count + 1) and all(
        0 <= j < column_count for j in covariance.withheld_indices
    )
    return bool(
        has_valid_type
        and has_valid_shape
        and (corrections is None or (has_shape(corrections, 2, sum(root.shape)) and (corrections[0] > 0).all()))
    )


def _is_valid_dependency(dependency: Dependency, columns: Sequence[str]) -> bool:
    column_count = len(dependency.columns)
    has_valid_names = sorted([dependency.subject, *dependency.multiples]) == sorted(dependency.columns)
    has_valid_names &= set(dependency.columns) <= set(columns)
    factor = dependency.covariance_root
    has_valid_shape = column_count == 1 or (
        factor and all(len(row) == column_count for row in factor) and np.any(factor, axis=0).all()
    )
    return bool(has_valid_names and len(dependency.mean) == column_count and has_valid_shape)


def _check_design(design: Design) -> None:
    require_consistency(
        design.missing_policy in get_args(MissingPolicy) and (design.imputer is None or design.imputer.is_valid)
    )
    require_consistency(
        all(design.column_components.values()) and design.column_components.keys() <= set(design.columns)
    )
    require_consistency(all(len(set(levels)) == len(levels) for levels in design.levels.values()))
    require_consistency(design.time_step is None or design.time_step.is_valid)
    require_consistency(all(len(factor.split_levels()) == len(factor.columns) for factor in design.absorbed))
    for component in (component for term in design.column_components.values() for component in term):
        require_consistency(component.columns)  # parses an expression, which rejects any function that is not allowed
        require_consistency(component.kind != "factor" or component.level in design.levels.get(component.source, ()))


def _migrate_version_1(record: ModelRecord) -> ModelRecord:
    """Upgrade a record of format version 1.

    That version centred every polynomial and every column in a product without recording it, and had p-values only for
    "ols".
    """

    def is_centred(component: TermComponent, term: Term) -> bool:
        if component.kind == "expression":
            return 1 < Expression.from_text(component.source).degree < math.inf
        return component.kind == "number" and len(term) > 1

    column_components = {
        name: tuple(replace(component, is_centred=is_centred(component, term)) for component in term)
        for name, term in record.encoding.column_components.items()
    }
    return replace(
        record, encoding=replace(record.encoding, column_components=column_components), testable=record.method == "ols"
    )
