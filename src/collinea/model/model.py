"""The fitted model: predictions, prediction intervals and extrapolation checks."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from collinea.core.arrays import FloatArray, to_dense
from collinea.design.new_rows import NewRows
from collinea.diagnosis.applicability_domain import Check
from collinea.errors import InputError, require_number
from collinea.formulas.expressions import Expression
from collinea.io.read_options import PathLike
from collinea.model.coefficients import Coefficients
from collinea.model.components import Components
from collinea.model.noise import NoiseModel
from collinea.model.predictor import Predictor
from collinea.model.serialization import build_model_record
from collinea.parallel import open_run_context, restore_run_context, split_into_chunks
from collinea.problem.correlations import parse_wavelengths
from collinea.storage import save_record

_MAX_CHUNK_CELLS = 1 << 20


@dataclass(frozen=True, repr=False, eq=False)
class Model(Coefficients):
    """A fitted model. Its linear predictor is `intercept + X @ coef`, plus any offset and absorbed `effects`.

    Arrays are in the order of `columns`. A coefficient with no finite estimate is NaN, and `separation` says why.

    Attributes:
        columns: The names of the model columns, with one for each level of a factor but its reference.
        coef, intercept: In your units. `coef_std` is for one standard deviation of each column.
        se, interval, p_value, intercept_se: For an unpenalised fit, and otherwise None.
        estimable: Whether the data determine each coefficient.
        inputs: The columns that `predict` needs.
        r2, rows, groups, train_rmse, test_rmse: The goodness of fit and the size of the training data.
        setting, tuning: The penalty or the number of components, and how it was chosen.
        effects: The effects of absorbed factors, by level.
        components: For PCR and PLS.
        notes, ledger: Notes on the fit, and the record of how each row and column was handled.

    Example:
        >>> import collinea as cl
        >>> model = cl.fit(cl.datasets.diabetes(), "target ~ bmi + bp")
        >>> round(model.r2, 2)
        0.4
        >>> model.predict_interval({"bmi": 30, "bp": 90}).round()
        array([[ 58., 295.]])
        >>> model.estimate("bmi + bp").value > 0
        True
    """

    @property
    def wavelengths(self) -> FloatArray | None:
        """The numbers in the columns' names, if the columns are a spectrum."""
        return parse_wavelengths(self.columns) if self.fit_statistics.is_spectrum else None

    @property
    def components(self) -> Components | None:
        """The components of a PCR or PLS model, and otherwise None."""
        if (decomposition := self.fit_statistics.components) is None:
            return None
        return Components(self.label, self.columns, decomposition, self._predictor, self.wavelengths)

    @cached_property
    def _predictor(self) -> Predictor:
        return Predictor(self.design, self._parameters, self.level_effects, self.separation)

    @property
    def inputs(self) -> list[str]:
        """The input columns that `predict` needs: those of a nonzero coefficient, an absorbed effect or the offset."""
        return self.design.get_ordered_inputs(self._predictor.design)

    @property
    def original_target(self) -> str | None:
        """For a target such as `log(price)`: the column that `original_scale` predicts."""
        return Expression.from_text(source).columns[0] if (source := self.fit_statistics.original_target) else None

    def encode(self, data: Any, offset: Any = None, **reading: Any) -> NewRows:
        """Encode `data` once in the columns that the model uses, so that several calls can share the result."""
        return self._predictor.encode_rows(data, offset, reading)

    def iter_encoded(self, data: Any) -> Iterator[NewRows]:
        """Yield `data` encoded as by `encode`, in batches whose size is bounded by the model's column count."""
        return self._predictor.iter_batches(data, None, {}, len(self.columns))

    def predict(self, data: Any, offset: Any = None, *, original_scale: bool = False, **reading: Any) -> FloatArray:
        """Predict the mean of each row: the event's probability for a binomial target, the count for a Poisson one.

        A row with a missing value or an unseen level gets NaN, and a warning says why.

        Args:
            data: A table, a file or directory, an array, records, or one row as a dict or a Series, with the `inputs`.
            offset: The offset's values, in place of its columns.
            original_scale: For a target such as `log(price)`, gives the mean of `price` itself.
            reading: The options for reading a file, such as `sheet`.
        """
        if not original_scale:
            return self.family.apply_inverse_link(self._predictor.predict_linear(data, offset, reading))
        target = self._get_target_transform()
        return self._noise.compute_smearing_estimate(self._predictor.predict_linear(data, offset, reading), target)

    def predict_interval(
        self, data: Any, level: float = 0.95, offset: Any = None, *, original_scale: bool = False, **reading: Any
    ) -> FloatArray:
        """Return prediction intervals for a Gaussian target, with shape (rows, 2), for rows like the training rows.

        Least squares uses the analytic formula. Any other remedy takes the width from its out-of-fold residuals.

        Args:
            level: The fraction of new observations that the intervals should cover.
            data, offset, original_scale, reading: As for `predict`.
        """
        level, noise = require_number("level", level, 0, 1, strict=True), self._noise
        target = original_scale and self._get_target_transform()
        if noise.is_nonstationary:
            raise InputError(
                "This model's held-out errors drift over time, so past ones say nothing of later ones, and no interval "
                "holds. Model the changes from one time to the next, with diff() in the formula."
            )

        def compute_bounds(rows: NewRows) -> FloatArray:
            half_widths = noise.compute_half_width(level) * np.sqrt(1 + self._compute_leverage(rows))
            return self._predictor.compute_linear_predictor(rows)[:, None] + np.outer(half_widths, [-1, 1])

        column_count = len(self.columns if noise.degrees_of_freedom else self._predictor.design.columns)
        with open_run_context(self.threads):
            batches = self._predictor.map_batches(compute_bounds, data, offset, reading, column_count, stacklevel=2)
        bounds = np.concatenate(batches)
        return np.sort(target.apply_inverse(bounds)) if target else bounds

    @property
    def _noise(self) -> NoiseModel:
        if not self.family.is_gaussian:
            raise InputError(
                f"Prediction intervals are for a Gaussian target. A {self.family.model_name} model's prediction "
                "says how likely each outcome is."
            )
        if (noise := self.fit_statistics.noise) is None:
            raise InputError(
                "This model does not know its error on new rows: it has too few rows, groups or times to hold any "
                "out, or was saved at format version 1. Fit it again, with more if need be."
            )
        return noise

    def _get_target_transform(self) -> Expression:
        if (source := self.fit_statistics.original_target) is None:
            raise InputError(
                f"original_scale is for a Gaussian target that a formula makes from one column by logarithms, roots "
                f"and constants, such as log(price). This one is {self.target!r}."
            )
        return Expression.from_text(source)

    def _compute_leverage(self, rows: NewRows) -> FloatArray:
        """Return each prediction's variance relative to the noise variance, excluding what the noise model includes."""
        noise, estimability, weight_sum = self._noise, self.fit_statistics.estimability, self.fit_statistics.weight_sum
        leverage = np.zeros(len(rows))
        if noise.degrees_of_freedom and (noise.column_means is not None or noise.effect_variances is None):
            x = self._predictor.get_columns(rows, self.columns)
            leverage = np.concatenate(
                [
                    self._compute_predictor_leverage(to_dense(x[row_slice]))
                    for row_slice in split_into_chunks(len(rows), _MAX_CHUNK_CELLS // x.shape[1])
                ]
            )
        if noise.effect_variances is None:
            return (leverage + (self.has_intercept and noise.degrees_of_freedom > 0)) / weight_sum
        # A row's distance from its levels' means is unknown. Use the typical one, or its distance beyond all levels.
        leverage = np.maximum(
            np.maximum(np.sqrt(leverage) - noise.max_level_distance, 0) ** 2,
            estimability.row_space.rank * (noise.degrees_of_freedom > 0),
        )
        return noise.effect_variances[rows.levels].sum(axis=1) + (leverage + 1 - len(self.design.absorbed)) / weight_sum

    def _compute_predictor_leverage(self, x: FloatArray) -> FloatArray:
        """Return the leverage of each row of `x` times the weight sum, without the intercept's term.

        It is infinite for a row that differs in a column that was constant in an unpenalised fit.
        """
        estimability, column_means = self.fit_statistics.estimability, self._noise.column_means
        if column_means is not None:
            return estimability.compute_row_leverage(np.nan_to_num(x - column_means), 0.0)
        assert estimability.centre is not None
        x = np.where(np.isnan(x), estimability.centre, x)
        is_constant = (self.sd == 0) & self.has_valid_p_values & (self.coef == 0)
        has_unseen_value = ~np.isclose(x[:, is_constant], estimability.centre[is_constant], 1e-6, 0).all(axis=1)
        return np.where(has_unseen_value, np.inf, estimability.compute_row_leverage(x))

    @restore_run_context
    def check(self, data: Any, offset: Any = None, **reading: Any) -> Check:
        """Flag rows that depart from the training rows by enough to change this model's prediction.

        Besides `inputs`, it checks any columns of `data` that were collinear with them in training. The arguments are
        those of `predict`.
        """
        checked_columns = self.fit_statistics.applicability_domain.columns or self.columns
        checks = self._predictor.map_batches(
            self._check_batch, data, offset, reading, len(checked_columns), stacklevel=None
        )
        return _concatenate_checks(checks)

    def _check_batch(self, rows: NewRows) -> Check:
        domain = self.fit_statistics.applicability_domain
        column_indices = list(range(len(self.columns)) if domain.columns is None else domain.columns)
        names, is_model_column = self._layout.get_names(column_indices), self._predictor.is_used[column_indices]
        check = domain.check_rows(
            self._predictor.get_columns(rows, names), names, is_model_column, rows.row_numbers, rows.levels
        )
        for row_error in rows.row_errors:
            check.flagged[row_error.row_mask] = True
            for row in np.flatnonzero(row_error.row_mask).tolist():
                check.dependency[row], check.reason[row] = None, row_error.cause
        return check

    def save(self, path: PathLike) -> None:
        """Write the model to `path` as JSON that `collinea.load` reads."""
        save_record(build_model_record(vars(self)), path, self.sources)

    def __getstate__(self) -> dict[str, Any]:
        """Return the state to pickle, without the cached predictor and the paths of the training data."""
        return {name: value for name, value in vars(self).items() if name != "_predictor"} | {"sources": ()}

    def as_fields(self) -> Mapping[str, Any]:
        by_column = self._get_non_null_fields("coef coef_std ratio estimable se interval p_value prior_share")
        return {
            **self._get_fields("method label target family event rows groups inputs setting intercept intercept_se"),
            **{name: dict(zip(self.columns, values.tolist())) for name, values in by_column.items()},
            **({"effects": self.effects} if self.design.absorbed else {}),
            **self._get_fields("errors train_rmse test_rmse deviance null_deviance r2 dispersion"),
            **({"test": self.test._asdict()} if self.test else {}),
            "dependencies": [dependency.to_dict() for dependency in self.dependencies],
            **self._get_fields("binding tuning notes ledger"),
        }


def _concatenate_checks(checks: Sequence[Check]) -> Check:
    """Join the `checks` of consecutive batches. A column is unchecked only if no batch supplied it."""
    if len(checks) == 1:
        return checks[0]
    arrays: dict[str, Any] = {
        name: np.concatenate([getattr(check, name) for check in checks])
        for name in ("rows", "flagged", "leverage", "distance")
    }
    return Check(
        **arrays,
        dependency=[dependency for check in checks for dependency in check.dependency],
        reason=[reason for check in checks for reason in check.reason],
        unchecked=tuple(name for name in checks[0].unchecked if all(name in check.unchecked for check in checks)),
    )
