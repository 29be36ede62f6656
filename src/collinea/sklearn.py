"""Collinea as scikit-learn estimators. Needs the extra `collinea[sklearn]`."""

from dataclasses import fields
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.feature_selection import SelectorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

from collinea.api.call_context import CallContext
from collinea.api.verbs import fit
from collinea.core.arrays import BoolArray, FloatArray, to_dense
from collinea.core.column_elimination import select_spanning_columns
from collinea.design.arrays import NamedArray, are_values_bounded, is_plain_array
from collinea.errors import InputError
from collinea.families import FAMILIES
from collinea.limits import MIN_ROWS
from collinea.model.model import Model
from collinea.options import validate_option
from collinea.parallel import open_run_context
from collinea.remedies.base import Remedy
from collinea.remedies.reductions import Drop
from collinea.remedies.registry import REMEDIES_BY_NAME, resolve_remedy
from collinea.text import format_count, format_list

_MEAN_WEIGHT_TOLERANCE = 1e-6
"""The rounding error of weights that were scaled to a mean of 1, perhaps in single precision."""


def _attach_feature_names(estimator: Any, x: FloatArray) -> Any:
    """Return `x` with the estimator's feature names, if it has any. Unnamed columns are called x1, x2, and so on."""
    names = getattr(estimator, "feature_names_in_", None)
    return x if names is None else NamedArray(to_dense(x), tuple(names))


def _is_valid_float_array(values: Any, dimensions: int) -> bool:
    """Return whether `values` is a float64 array with `ndim == dimensions` that needs no further validation.

    The caller can then skip scikit-learn's `check_array`, which on small data costs as much as a fit.
    """
    return (
        is_plain_array(values, dimensions)
        and values.dtype == np.float64
        and values.size > 0
        and are_values_bounded(values)
    )


def _validate_sample_weight(sample_weight: Any, x: FloatArray) -> FloatArray | None:
    return None if sample_weight is None else _check_sample_weight(sample_weight, x, ensure_non_negative=True)


def _build_weight_options(sample_weight: Any, x: FloatArray) -> dict[str, Any]:
    """Return the keyword argument that passes `sample_weight` to `collinea.fit`, or {} if it is None.

    The key is "weights" if any weight is fractional and the positive ones have a mean of at most 1, as in boosting.
    Otherwise it is "freq_weights". `x` is used only to validate `sample_weight`.
    """
    if (weights := _validate_sample_weight(sample_weight, x)) is None:
        return {}
    is_normalised = (weights % 1).any() and weights[weights > 0].mean() <= 1 + _MEAN_WEIGHT_TOLERANCE
    return {"weights" if is_normalised else "freq_weights": weights}


class _SparseInputEstimator(BaseEstimator):  # type: ignore[misc]
    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


class _Estimator(_SparseInputEstimator):
    def __init__(
        self, remedy: Remedy | str = "ridge", cv: Any = 10, rule: Any = "min", scale: bool = True,
        intercept: bool = True, seed: int = 0, threads: int | None = None, na_values: Any = None,
    ) -> None:  # fmt: skip
        self.remedy, self.cv, self.rule, self.na_values = remedy, cv, rule, na_values
        self.scale, self.intercept, self.seed, self.threads = scale, intercept, seed, threads

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the parameters, including the remedy's, such as `remedy__lam`."""
        params = super().get_params(deep)
        remedy = REMEDIES_BY_NAME.get(self.remedy) if isinstance(self.remedy, str) else self.remedy
        names = [field.name for field in fields(remedy)] if deep and isinstance(remedy, Remedy) else []
        return params | {f"remedy__{name}": getattr(remedy, name) for name in names}

    def set_params(self, **params: Any) -> Self:
        """Set the parameters. Remedies are immutable, so one such as `remedy__lam` replaces the remedy with a copy."""
        remedy_params = {
            name.removeprefix("remedy__"): params.pop(name) for name in list(params) if name.startswith("remedy__")
        }
        super().set_params(**params)
        if remedy_params:
            updated_remedy = resolve_remedy(self.remedy).replace_parameters(**remedy_params)
            if updated_remedy != resolve_remedy(self.remedy):
                self.remedy = updated_remedy
        return self

    def _fit_model(self, x: FloatArray, y: FloatArray, family: Any, sample_weight: Any, groups: Any) -> Model:
        """Call `collinea.fit` on validated `x` and `y`. `family` is a family name; `groups` has one label per row."""
        return fit(
            _attach_feature_names(self, x), y, self.remedy, cv=self.cv, rule=self.rule,
            **_build_weight_options(sample_weight, x), groups=groups, scale=self.scale, intercept=self.intercept,
            seed=self.seed, threads=self.threads, na_values=self.na_values, family=family,
        )  # fmt: skip

    def _predict_means(self, X: Any) -> FloatArray:
        """Validate `X` and return each row's predicted mean response: the event probability for a classifier."""
        check_is_fitted(self)
        x = validate_data(self, X, dtype=np.float64, accept_sparse="csr", reset=False)
        return self.model_.predict(_attach_feature_names(self, x))


class CollineaRegressor(RegressorMixin, _Estimator):  # type: ignore[misc]
    """A regressor for any remedy, tuned as by `collinea.fit`. The fitted model is `model_`.

    Args:
        remedy: A remedy or its name. A search can set its parameters, as in `remedy__lam`.
        cv, rule: The cross-validation and the rule that tune a setting that is not given.
        scale, intercept, seed, threads, na_values: As for `collinea.fit`.
        family: "gaussian", or "poisson" for counts.

    Example:
        >>> from collinea.sklearn import CollineaRegressor
        >>> CollineaRegressor("ols").fit([[0], [1], [2]], [1, 3, 5]).coef_
        array([2.])
    """

    def __init__(
        self, remedy: Remedy | str = "ridge", cv: Any = 10, rule: Any = "min", scale: bool = True,
        intercept: bool = True, seed: int = 0, threads: int | None = None, na_values: Any = None,
        family: str = "gaussian",
    ) -> None:  # fmt: skip
        super().__init__(remedy, cv, rule, scale, intercept, seed, threads, na_values)
        self.family = family

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit the model and return `self`.

        A `sample_weight` of 2 counts a row twice; fractional weights with mean ≤ 1 are relative. `groups` has one label
        per row, as for `collinea.fit`.
        """
        is_valid = _is_valid_float_array(X, 2) and _is_valid_float_array(y, 1) and len(X) == len(y) >= MIN_ROWS
        full_checks = {"dtype": np.float64, "accept_sparse": "csr", "y_numeric": True, "ensure_min_samples": MIN_ROWS}
        checks = {"skip_check_array": True} if is_valid else full_checks
        x, y = validate_data(self, X, y, **checks)
        self.model_ = self._fit_model(x, y, self.family, sample_weight, groups)
        self.coef_, self.intercept_ = self.model_.coef, self.model_.intercept
        return self

    def predict(self, X: Any) -> FloatArray:
        return self._predict_means(X)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = any(
            self.family == name and family.response_range[0] >= 0 for name, family in FAMILIES.items()
        )
        return tags


class CollineaClassifier(ClassifierMixin, _Estimator):  # type: ignore[misc]
    """Logistic regression for two classes, under any remedy. The event is `classes_[1]`, and the model `model_`.

    Args:
        remedy, cv, rule, scale, intercept, seed, threads, na_values: As for `CollineaRegressor`.

    Example:
        >>> import collinea as cl
        >>> from collinea.sklearn import CollineaClassifier
        >>> CollineaClassifier(cl.Ridge(0.1)).fit([[0], [1], [2], [3]], list("aabb")).predict([[5]]).tolist()
        ['b']
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit the model and return `self`.

        A `sample_weight` of 2 counts a row twice; fractional weights with mean ≤ 1 are relative. `groups` has one label
        per row, as for `collinea.fit`.
        """
        x, y = validate_data(self, X, y, dtype=np.float64, accept_sparse="csr", ensure_min_samples=MIN_ROWS)
        check_classification_targets(y)
        self.classes_, events = np.unique(y, return_inverse=True)
        if len(self.classes_) > 2:
            raise InputError(f"Only binary classification is supported, and y has {len(self.classes_):,} classes.")
        weights = _validate_sample_weight(sample_weight, x)
        if len(np.unique(events if weights is None else events[weights > 0])) < 2:
            raise InputError("y has only one class, so there is nothing to tell apart.")
        self.model_ = self._fit_model(x, events.astype(np.float64), "binomial", sample_weight, groups)
        self.coef_, self.intercept_ = self.model_.coef[None], np.array([self.model_.intercept])
        return self

    def predict_proba(self, X: Any) -> FloatArray:
        probabilities = self._predict_means(X)
        return np.column_stack([1 - probabilities, probabilities])

    def predict(self, X: Any) -> Any:
        probabilities = self._predict_means(X)
        if len(indices := np.flatnonzero(np.isnan(probabilities))):
            raise InputError(
                f"X has {format_count(len(indices), 'row')} with no predicted probability, and so no class, at index "
                f"{format_list(indices.tolist(), 5)}. Remove or impute missing values (na_values={self.na_values!r}), "
                "or call predict_proba, which returns NaN for such rows."
            )
        return self.classes_[(probabilities > 0.5).astype(np.int64)]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags


class DropCollinear(SelectorMixin, _SparseInputEstimator):  # type: ignore[misc]
    """Drops constant columns, and then the most redundant one until no VIF is above `max_vif`.

    Args:
        max_vif: The highest VIF that a retained column may have.
        protect: Columns that are never dropped.
        na_values: As for `collinea.fit`.

    Example:
        >>> from collinea.sklearn import DropCollinear
        >>> int(DropCollinear().fit([[1, 2, 1], [2, 4, 0], [3, 6, 0], [4, 8, 1]]).get_support().sum())
        2
    """

    def __init__(self, max_vif: float = 10.0, protect: Any = (), na_values: Any = None) -> None:
        self.max_vif, self.protect, self.na_values = max_vif, protect, na_values

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Set `support_`, the mask of the retained columns of `X`, and return `self`. `y` is ignored.

        `sample_weight` is interpreted as in `CollineaRegressor.fit`.
        """
        x = validate_data(self, X, dtype=np.float64, accept_sparse="csr", ensure_min_samples=MIN_ROWS)
        options = _build_weight_options(sample_weight, x) | {"na_values": validate_option("na_values", self.na_values)}
        remedy = Drop(max_vif=self.max_vif, protect=self.protect)
        with open_run_context(), CallContext(_attach_feature_names(self, x), None, options) as context:
            moment_batch, columns = context.dataset.moment_batch, np.arange(x.shape[1])
            self.support_ = moment_batch.layout.build_mask(remedy.protect)
            if moment_batch.is_wide:
                columns = select_spanning_columns(moment_batch, self.support_)
                moment_batch = moment_batch.select_columns(columns, context.dataset.row_count)
            self.support_[columns] |= (
                moment_batch.exclude_columns(remedy.compute_dropped_mask(moment_batch)).inverse_scale[0] != 0
            )
        return self

    def _get_support_mask(self) -> BoolArray:
        check_is_fitted(self)
        return self.support_
