"""The columns of wide data that are active or likely to become active, with an exact solver restricted to them."""

import numpy as np

from collinea.core.arrays import EPSILON, FloatArray, IntArray, pad_with_zeros
from collinea.solvers.active_set import IS_PENALISED, KKT_TOLERANCE, solve_paths
from collinea.solvers.bound_constraints import compute_kkt_violations, round_to_bounds
from collinea.solvers.dual_newton import DualNewtonSolver


class WorkingSet:
    """A subset of the columns, stored in slots.

    A new column takes the slot of one that is no longer needed, so most of the Gram matrix is reused. `rows` is a
    factor of `[X y]`, `scaling` standardises X, and `column_indices` maps slots to columns.
    """

    min_entry_ratio = 0.96
    """A column is added if its gradient is predicted to reach this fraction of the threshold."""

    def __init__(self, rows: FloatArray, scaling: FloatArray, y: FloatArray, bounds: FloatArray | None = None) -> None:
        self._rows, self._scaling, self._y, self.bounds = rows, scaling, y, bounds
        self.column_indices: IntArray = np.empty(0, dtype=np.int64)
        self._columns, self._column_norms, self._gram = np.empty((0, len(y))), np.empty(0), np.empty((0, 0))
        self._is_stale = np.empty(0, dtype=bool)
        """Slots whose entries in `_gram` are out of date."""
        self._dual_solver = DualNewtonSolver(y)

    def add_columns(self, requested_columns: IntArray, retained_columns: IntArray) -> None:
        """Add `requested_columns`, evicting only columns that are neither requested nor in `retained_columns`."""
        is_present, is_retained = np.zeros((2, len(self._scaling)), dtype=bool)
        is_present[self.column_indices] = is_retained[requested_columns] = is_retained[retained_columns] = True
        new_columns = requested_columns[~is_present[requested_columns]]
        free_slots = np.flatnonzero(~is_retained[self.column_indices])[: len(new_columns)]
        self._dual_solver.release_slots(free_slots, self._columns)
        if added_slot_count := len(new_columns) - len(free_slots):
            free_slots = np.append(free_slots, np.arange(added_slot_count) + len(self.column_indices))
            self.column_indices = pad_with_zeros(self.column_indices, added_slot_count)
            self._is_stale = pad_with_zeros(self._is_stale, added_slot_count)
            self._columns = np.concatenate([self._columns, np.empty((added_slot_count, len(self._y)))])
            self._column_norms = pad_with_zeros(self._column_norms, added_slot_count)
        self.column_indices[free_slots], self._is_stale[free_slots] = new_columns, True
        new_values = self._rows.take(new_columns, axis=1) * self._scaling[new_columns]
        self._columns[free_slots] = new_values.T
        self._column_norms[free_slots] = np.sqrt(np.einsum("ij,ij->j", new_values, new_values))

    def solve_path(
        self, thresholds: FloatArray, ridges: FloatArray, start: FloatArray, residual_guesses: FloatArray
    ) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return the solutions (settings × slots), their residuals, and each setting's gradient rounding error.

        `start` is the warm start by slot. `residual_guesses`, settings × rows, warm-starts the dual solver.
        """
        columns, column_norms, y = self._columns, self._column_norms, self._y

        def attach_residuals(solutions: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
            return (
                solutions,
                y - solutions @ columns,
                16 * EPSILON * column_norms.max() * (np.abs(solutions) @ column_norms),
            )

        bounds = None if self.bounds is None else np.ascontiguousarray(self.bounds[:, self.column_indices])
        threshold_column = thresholds[:, None]
        # With more active columns than rows the dual system is smaller, but it loses precision as the ridge vanishes.
        is_dual_smaller = np.count_nonzero(start) > len(y) and (bounds is None or bounds[IS_PENALISED].all())
        if is_dual_smaller and ridges.min() > (1e-7 if bounds is None else 1e-11) * (column_norms @ column_norms):
            solutions = self._dual_solver.solve_path(columns, thresholds, ridges, residual_guesses, bounds)
            solutions, residuals, rounding_error = attach_residuals(
                solutions if bounds is None else round_to_bounds(solutions, bounds)
            )
            violations = compute_kkt_violations(
                residuals @ columns.T - ridges[:, None] * solutions, solutions, threshold_column, bounds
            )
            if (
                violations
                <= 0.1 * KKT_TOLERANCE * (threshold_column if thresholds.all() else np.abs(columns @ y).max())
            ).all():
                return solutions, residuals, rounding_error
        problem = (self._refresh_gram(), columns @ y, thresholds, ridges, start)
        gram, xy, thresholds, ridges, start = (array[None] for array in problem)
        batch_bounds = None if bounds is None else bounds[None]
        paths = solve_paths(gram, xy, thresholds, ridges, start, len(columns), batch_bounds, may_grow=True)
        return attach_residuals(paths[0])

    def _refresh_gram(self) -> FloatArray:
        """Recompute the stale rows and columns of the Gram matrix, and return it."""
        if (size := len(self.column_indices)) > (old_size := len(self._gram)):
            old_gram, self._gram = self._gram, np.empty((size, size))
            self._gram[:old_size, :old_size] = old_gram
        stale_slots = np.flatnonzero(self._is_stale)
        products = self._columns[stale_slots] @ self._columns.T
        self._gram[stale_slots], self._gram[:, stale_slots] = products, products.T
        self._is_stale[:] = False
        return self._gram
