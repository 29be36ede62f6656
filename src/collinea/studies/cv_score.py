"""One remedy's cross-validated error."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from collinea.core.arrays import FloatArray
from collinea.families import Family
from collinea.problem.scores import OutOfFoldResult, Score


@dataclass(frozen=True, repr=False, eq=False)
class CrossValidationScore:
    """Cross-validated error, as the mean over repeats. Each range is over those repeats."""

    label: str
    family: Family
    deviances: FloatArray
    """The mean deviance in each repeat."""
    out_of_fold: OutOfFoldResult | None
    train: Score
    test: Score | None
    tied: bool
    """Whether the error is not significantly different from the best remedy's."""
    separated: int
    """The number of folds with no finite fit. They are left out of the error, and the remedy cannot be the best."""
    log_half_width: float
    """The half-width of `interval`, for the log of the mean deviance."""

    @property
    def deviance(self) -> float:
        return _compute_nanmean(self.deviances)

    @property
    def error(self) -> float:
        """In the family's own measure: the root mean square, the log loss, or the mean deviance."""
        return _compute_nanmean(self.family.convert_deviance_to_error(self.deviances))

    @property
    def interval(self) -> tuple[float, float]:
        """A 95% interval for the `error` on new rows from the same distribution."""
        low, high = (
            self.error
            * self.family.convert_deviance_to_error(np.exp([-self.log_half_width, self.log_half_width]))
            / self.family.convert_deviance_to_error(1.0)
        )
        return float(low), float(high)

    @property
    def error_range(self) -> tuple[float, float]:
        return _compute_range(self.family.convert_deviance_to_error(self.deviances))

    @property
    def _rmses(self) -> FloatArray:
        return (
            np.sqrt(self.deviances)
            if self.out_of_fold is None or self.out_of_fold.rmse is None
            else self.out_of_fold.rmse
        )

    @property
    def rmse(self) -> float:
        """The root mean square error of the predicted mean."""
        return _compute_nanmean(self._rmses)

    @property
    def rmse_range(self) -> tuple[float, float]:
        return _compute_range(self._rmses)

    @property
    def train_rmse(self) -> float:
        return self.train.rmse

    @property
    def test_rmse(self) -> float | None:
        return self.test and self.test.rmse

    @property
    def auc(self) -> float | None:
        return self.out_of_fold.auc if self.out_of_fold else None

    @property
    def predictions(self) -> FloatArray | None:
        """The first repeat's out-of-fold prediction for each input row. None for a long stream."""
        return self.out_of_fold.predictions if self.out_of_fold else None

    def to_fields(self) -> dict[str, Any]:
        names = "label error interval rmse rmse_range deviance auc train_rmse test_rmse tied separated"
        extra_fields = {"train_error": self.family.convert_deviance_to_error(self.train.deviance)}
        extra_fields |= (
            {"test": self.test._asdict(), "test_error": self.family.convert_deviance_to_error(self.test.deviance)}
            if self.test
            else {}
        )
        return {name: getattr(self, name) for name in names.split()} | extra_fields

    def __repr__(self) -> str:
        return f"<{self.label}: {'rmse' if self.family.is_gaussian else self.family.error_name} {self.error:.4g}>"


def _compute_nanmean(values: FloatArray) -> float:
    return float(finite_values.mean()) if len(finite_values := values[~np.isnan(values)]) else math.nan


def _compute_range(values: FloatArray) -> tuple[float, float]:
    return float(np.fmin.reduce(values)), float(np.fmax.reduce(values))
