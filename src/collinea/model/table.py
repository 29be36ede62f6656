"""Regression tables that show several models side by side."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from collinea.core.arrays import make_unit_vector
from collinea.errors import InputError, build_unknown_name_error, require_count, require_number
from collinea.io.read_options import PathLike
from collinea.model.model import Model
from collinea.parallel import open_run_context
from collinea.result import Result
from collinea.text import format_list

_DEFAULT_SIGNIFICANCE_LEVELS = (0.05, 0.01, 0.001)


@dataclass(frozen=True)
class CoefficientEntry:
    """One coefficient of one model. A statistic that does not exist is NaN."""

    model: str
    column: str
    estimate: float
    se: float = math.nan
    low: float = math.nan
    high: float = math.nan
    p_value: float = math.nan
    remark: str = ""


@dataclass(frozen=True, repr=False, eq=False)
class RegressionTable(Result):
    """The result of `table`. It can be printed, displayed in a notebook, and saved in five formats.

    `to_frame()` has its numbers unrounded, with one row for each coefficient of each model.

    Example:
        >>> import collinea as cl
        >>> regression_table = cl.table(cl.fit(cl.datasets.longley(), "TOTEMP ~ GNP"))
        >>> list(regression_table.to_frame()["column"])
        ['GNP', 'Intercept']
    """

    models: dict[str, Model]
    entries: tuple[CoefficientEntry, ...]
    labels: dict[str, str]
    intervals: bool
    ratios: bool
    digits: int
    stars: tuple[float, ...]
    intercept_name: str
    """The intercept's label: "Intercept", in parentheses if a column has that name."""

    def save(self, path: PathLike) -> None:
        """Write the table in the format that the suffix of `path` names: .tex, .docx, .xlsx, .md or .html."""
        self._call_display("save_table", path)

    def as_columns(self) -> Mapping[str, Any]:
        return {
            field.name: [getattr(entry, field.name) for entry in self.entries] for field in fields(CoefficientEntry)
        }

    def as_fields(self) -> Mapping[str, Any]:
        field_names = "label target event rows groups r2 errors setting"
        return {
            "models": {model_label: model._get_fields(field_names) for model_label, model in self.models.items()},
            "entries": self.entries,
        }


def table(
    models: Model | Sequence[Model] | Mapping[str, Any], *, labels: Mapping[str, str] | None = None,
    intervals: bool = False, ratios: bool = False, digits: int = 3,
    stars: Sequence[float] = _DEFAULT_SIGNIFICANCE_LEVELS,
) -> RegressionTable:  # fmt: skip
    """Build a regression table. It omits estimates that are not estimable, and stars where p-values are not valid.

    Args:
        models: One model, a list of them, a dict that names them, or a `Comparison`.
        labels: Display names for columns, factors or targets.
        intervals: Shows 95% intervals in place of standard errors.
        ratios: Shows odds ratios and rate ratios, with their intervals, for logistic and Poisson models.
        digits: Significant digits.
        stars: The p-value thresholds for one star, two, and so on. Pass () for none.

    Example:
        >>> import collinea as cl
        >>> data = cl.datasets.diabetes()
        >>> short, ridge = cl.fit(data, "target ~ bmi + bp"), cl.fit(data, "target", "ridge")
        >>> cl.table({"Short": short, "Ridge": ridge}, labels={"bp": "Blood pressure"}).save("table.md")
    """
    models_by_label = _label_models(models)
    if ratios and all(model.family.is_gaussian for model in models_by_label.values()):
        raise InputError("ratios is for logistic and Poisson models, and these are all linear.")
    if not isinstance(stars, Iterable) or not isinstance(labels or {}, Mapping):
        raise InputError(
            "stars takes p-values, as in (0.1, 0.05, 0.01), and labels a dict, as in {'educ': 'Schooling'}."
        )
    known_names = {name for m in models_by_label.values() for name in (*m.columns, *m.design.inputs, m.target)}
    known_names.add(
        intercept_name := next(
            name for k in itertools.count() if (name := "(" * k + "Intercept" + ")" * k) not in known_names
        )
    )
    for name in (labels or {}).keys() - known_names:
        raise build_unknown_name_error(name, sorted(known_names))
    levels = sorted((require_number("stars", level, 0, 1, strict=True) for level in stars), reverse=True)
    with open_run_context():
        entries = tuple(
            entry
            for model_label, model in models_by_label.items()
            for entry in _build_entries(model_label, model, ratios, intercept_name)
        )
    return RegressionTable(
        models_by_label, entries, {name: str(text) for name, text in (labels or {}).items()},
        intervals or ratios, ratios, require_count("digits", digits), tuple(levels), intercept_name,
        sources=tuple(source for m in models_by_label.values() for source in m.sources),
    )  # fmt: skip


def _label_models(models: Any) -> dict[str, Model]:
    """Return the models by label, numbering them if they have no labels. Raise if any is not a `Model`."""
    if not isinstance(models, Mapping):
        models = {f"({k})": item for k, item in enumerate(models if isinstance(models, list | tuple) else [models], 1)}
    # The values of a `Comparison` are outcomes, each of which holds a model.
    models_by_label = {
        str(model_label): item.model if hasattr(item, "stability") else item for model_label, item in models.items()
    }
    invalid_types = [type(item).__name__ for item in models_by_label.values() if not isinstance(item, Model)]
    if invalid_types or not models_by_label:
        raise InputError(
            f"table takes one fitted model, or a list or a dict of them, not {format_list(invalid_types) or 'nothing'}."
        )
    return models_by_label


def _build_entries(model_label: str, model: Model, ratios: bool, intercept_name: str) -> list[CoefficientEntry]:
    """Return the entries of one model: focus columns first, and the intercept last."""
    model_columns, nan_values = model.as_columns(), np.full(len(model.columns), np.nan)
    statistics = {"estimate": model_columns["coef"]} | {
        name: model_columns.get(name, nan_values) for name in ("se", "low", "high", "p_value")
    }
    is_listed = (model.coef != 0) | (model.estimable & (model.se is not None))
    is_listed |= (model.sd == 0) & bool(model.design.absorbed)
    entries = [
        CoefficientEntry(
            model_label,
            model.columns[j],
            **{name: float(values[j]) for name, values in statistics.items()},
            remark=_get_remark(model, j),
        )
        for j in sorted(np.flatnonzero(is_listed).tolist(), key=lambda j: model.columns[j] not in model.focus)
    ]
    if model.has_intercept:
        entries.append(_build_intercept_entry(model_label, model, intercept_name))
    if ratios and not model.family.is_gaussian:
        with np.errstate(over="ignore"):
            exponentiated = (
                {name: float(np.exp(getattr(e, name))) for name in ("estimate", "low", "high")} for e in entries
            )
            entries = [replace(entry, **values, se=math.nan) for entry, values in zip(entries, exponentiated)]  # type: ignore[arg-type]
    return entries


def _get_remark(model: Model, j: int) -> str:
    covariance = model.fit_statistics.covariance
    if np.isnan(model.coef[j]):
        return "separated"
    if not model.estimable[j]:
        return "not estimable" if covariance or not model.coef[j] else "set by the remedy"
    return "unreliable" if covariance and j in covariance.withheld_indices else ""


def _build_intercept_entry(model_label: str, model: Model, name: str) -> CoefficientEntry:
    covariance, selector = model.fit_statistics.covariance, make_unit_vector(len(model.coef) + 1, len(model.coef))
    if math.isnan(model.intercept):
        return CoefficientEntry(model_label, name, math.nan, remark="separated")
    if not model.fit_statistics.estimability.is_intercept_estimable:
        return CoefficientEntry(
            model_label,
            name,
            math.nan if covariance else model.intercept,
            remark="not estimable" if covariance else "set by the remedy",
        )
    if covariance is None or covariance.withheld_indices:
        return CoefficientEntry(model_label, name, model.intercept, remark="unreliable" if covariance else "")
    estimate = covariance.estimate_combination(name, selector, selector * model.intercept)
    p_value = covariance.compute_p_values(selector * model.intercept)[-1] if model.has_valid_p_values else math.nan
    return CoefficientEntry(model_label, name, model.intercept, estimate.se, *estimate.interval, float(p_value))
