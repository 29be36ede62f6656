"""How far coefficients change when one target value or the columns are perturbed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from collinea.core.arrays import FloatArray, IntArray, invert_nonzero
from collinea.core.rows import Rows
from collinea.errors import InputError, require_count, require_number
from collinea.inference.influence import sort_rows_by_sensitivity
from collinea.model.model import Model
from collinea.parallel import map_in_parallel
from collinea.problem.base import Problem
from collinea.problem.dataset import Dataset
from collinea.remedies.total_least_squares import build_error_sd_vector, validate_error_sds
from collinea.result import DataResult

_MAX_CANDIDATE_COST = 2e9
"""The multiply-adds that the search for the most sensitive row may take: about a second."""
_PERFECT_FIT_SHIFT_FRACTION = 0.1
"""After a perfect fit, the default shift of a response is this fraction of the target's sd."""


@dataclass(frozen=True, repr=False, eq=False)
class Perturbation(DataResult):
    """`change[name]` is the move of each coefficient, in the user's units, and `shift[name]` the move's length.

    Lengths are in the units of the fit: standardised, unless `scale=False`. Each remedy keeps its tuned setting.
    With `errors`, both are root mean squares over the draws.

    Attributes:
        change: By remedy, how each coefficient moved.
        shift: By remedy, the length of that move.
        row, by: The row that was nudged, and by how much.

    Example:
        >>> import collinea as cl
        >>> cl.perturb(cl.datasets.longley(), "TOTEMP", "ols", row=0, by=500).change["ols"].shape
        (6,)
    """

    models: dict[str, Model]
    change: dict[str, FloatArray]
    shift: dict[str, float]
    row: dict[str, int]
    by: float | None = None
    errors: dict[str, float] | None = None
    is_scaled: bool = True

    @property
    def columns(self) -> tuple[str, ...]:
        """A remedy with a ratio has that column after these."""
        return min((model.columns for model in self.models.values()), key=len)

    def as_columns(self) -> Mapping[str, Any]:
        rows = {"row": list(self.row.values())} if self.row else {}
        return {"remedy": list(self.shift), "shift": list(self.shift.values()), **rows}

    def as_fields(self) -> Mapping[str, Any]:
        return self._get_fields("columns by errors row shift change ledger")


FittedModels = dict[str, tuple[Problem, Model]]


def perturb_response(fitted: FittedModels, row: int | None, by: float | None) -> Perturbation:
    """Shift the target in `row` by `by`, and refit.

    Without `row`, it tries the rows to which least squares is most sensitive, and reports the largest change.
    """
    dataset = next(iter(fitted.values()))[0].dataset
    rows, residual_sd = dataset.store.get_rows("perturb"), float(dataset.moment_batch.compute_residual_sd()[0])
    default_size = (
        residual_sd if residual_sd > 0 else _PERFECT_FIT_SHIFT_FRACTION * float(dataset.moment_batch.sd[0, -1])
    )
    default_size = 1.0 if dataset.family.has_classes else default_size
    size = default_size if by is None else require_number("by", by)
    max_trial_count = _MAX_CANDIDATE_COST / (len(rows) * rows.width * min(len(rows), rows.width))
    candidate_rows = (
        sort_rows_by_sensitivity(dataset)[: int(np.clip(max_trial_count, 3, 100))]
        if row is None
        else _find_row_index(row, dataset)
    )
    changes_by_remedy = _compute_coefficient_changes(
        fitted, candidate_rows, lambda _, rows, index: _shift_response(dataset, rows, index, size)
    )
    worst_trials = {key: int(np.nan_to_num(lengths).argmax()) for key, (_, lengths) in changes_by_remedy.items()}
    change = {key: changes[worst_trials[key]] for key, (changes, _) in changes_by_remedy.items()}
    shift = {key: float(lengths[worst_trials[key]]) for key, (_, lengths) in changes_by_remedy.items()}
    row_numbers = {key: int(rows.row_numbers[candidate_rows[index]]) for key, index in worst_trials.items()}
    return Perturbation(
        _get_models(fitted), change, shift, row_numbers, size, None, dataset.layout.is_scaled, **dataset.provenance
    )


def _shift_response(dataset: Dataset, rows: Rows, row_index: int, size: float) -> Rows:
    """Add `size` to one row's target. If that leaves the target's range it is subtracted, so 1 flips a binary class."""
    move, (low, high) = (np.arange(len(rows)) == row_index) * size, dataset.design.response.coding
    if rows.outcome is None:
        return replace(rows, y=rows.y + move)
    for signed_move in (move, -move):
        if not dataset.family.is_out_of_range(rows.outcome[row_index] + signed_move[row_index]):
            return replace(rows, y=rows.y + signed_move * (high - low), outcome=rows.outcome + signed_move)
    raise InputError(f"by={size:g} would take a binomial target out of its range. Give at most 1.")


def perturb_columns(fitted: FittedModels, errors: Mapping[str, float], draws: int) -> Perturbation:
    """Add Gaussian noise with the sds in `errors`, refit `draws` times, and return the root mean square changes."""
    dataset, errors = next(iter(fitted.values()))[0].dataset, validate_error_sds(errors)
    if errors.get(dataset.layout.target) and not dataset.family.is_gaussian:
        raise InputError(f"A {dataset.family} target has no measurement error. Give errors for columns only.")
    terms = (term for _, model in fitted.values() for term in model.design.column_components.values())
    if source_columns := [name for term in terms for component in term for name in component.columns if name in errors]:
        raise InputError(f"Other columns are computed from {source_columns[0]!r}, and would not follow its errors.")

    def add_noise(problem: Problem, rows: Rows, draw: int) -> Rows:
        error_sds = build_error_sd_vector(errors, problem.moment_batch)
        noisy_columns, x = np.flatnonzero(error_sds[:-1]), np.array(rows.x, order="C")
        noise = np.random.default_rng([problem.seed, draw]).standard_normal((len(rows), len(noisy_columns) + 1))
        x[:, noisy_columns] += noise[:, :-1] * error_sds[noisy_columns]
        return replace(rows, x=x, y=rows.y + noise[:, -1] * error_sds[-1])

    changes_by_remedy = _compute_coefficient_changes(fitted, np.arange(require_count("draws", draws)), add_noise)
    change = {key: np.sqrt(np.mean(changes**2, axis=0)) for key, (changes, _) in changes_by_remedy.items()}
    shift = {key: float(np.sqrt(np.mean(lengths**2))) for key, (_, lengths) in changes_by_remedy.items()}
    return Perturbation(
        _get_models(fitted), change, shift, {}, None, errors, dataset.layout.is_scaled, **dataset.provenance
    )


def _get_models(fitted: FittedModels) -> dict[str, Model]:
    return {key: model for key, (_, model) in fitted.items()}


def _compute_coefficient_changes(
    fitted: FittedModels, trials: IntArray, perturb_rows: Callable[[Problem, Rows, int], Rows]
) -> dict[str, tuple[FloatArray, FloatArray]]:
    """Return, for each model, its coefficient changes (trials × columns) and the norm of each change."""
    problems = dict.fromkeys(problem for problem, _ in fitted.values())

    def compute_trial_changes(trial: int) -> list[FloatArray]:
        changed = {p: p.replace_rows(perturb_rows(p, p.dataset.store.get_rows("perturb"), trial)) for p in problems}
        return [
            changed[problem].describe_fit(model.remedy, np.array([[float(model.setting or 0)]])).coefficients[0]
            - model.coef
            for problem, model in fitted.values()
            if model.remedy
        ]

    outcomes = zip(
        *map_in_parallel(compute_trial_changes, trials.tolist(), "Nudging", next(iter(problems)).max_threads)
    )
    return {
        key: (
            changes := np.array(trial_changes),
            np.linalg.norm(changes * invert_nonzero(problem.moment_batch.inverse_scale[0]), axis=1),
        )
        for (key, (problem, _)), trial_changes in zip(fitted.items(), outcomes)
    }


def _find_row_index(row: int, dataset: Dataset) -> IntArray:
    """Return the index among the fitted rows of the input `row`, as an array of one."""
    position = require_count("row", row, -dataset.input_row_count) + dataset.input_row_count * (row < 0)
    indices = np.flatnonzero(dataset.store.get_rows("perturb").input_indices == position)
    if not len(indices):
        raise InputError(f"row={row} is not among the rows that were fitted. It counts the data's rows from 0.")
    return indices
