"""Newton's method for many fits that share their rows, so that one pass over the data evaluates them all."""

from collections.abc import Callable
from typing import Any

import numpy as np

from collinea.core.arrays import FloatArray, IntArray
from collinea.core.compiled import kernel
from collinea.parallel import map_in_parallel, open_shared_pool, split_into_chunks
from collinea.solvers.newton import RUNNING, STEP, allocate_newton_workspace, initialize_newton_state, take_newton_step

BatchEvaluator = Callable[[IntArray, Any, FloatArray, FloatArray], None]
"""Callback `(indices, newton_states, vectors, hessians)` that evaluates the fits in `indices`.

It sets their loss, mean IRLS weight and gradient, and any requested Hessian. The other arguments cover all fits.
"""
_MAX_SETTINGS_AHEAD = 2
"""Number of settings by which a fit may lead the slowest. Fits at nearby settings can share Hessians."""
_HESSIAN_ELEMENTS_PER_TASK = 1 << 19


@open_shared_pool()
def solve_batched_newton(
    evaluate: BatchEvaluator,
    newton_states: Any,
    penalty_schedules: FloatArray,
    priors: FloatArray,
    starts: FloatArray,
    fallback: FloatArray,
    max_start_objective: float,
    batch_bounds: FloatArray | None,
) -> tuple[FloatArray, FloatArray]:
    """Return each fit's path (fits × settings × parameters) and its last Newton step (fits × parameters).

    `newton_states`, `penalty_schedules`, `priors`, `starts` and `batch_bounds` have one entry per fit, as described in
    `collinea.solvers.newton`. A start whose objective exceeds `max_start_objective` is replaced by `fallback`.
    """
    fit_count, parameter_count = starts.shape
    workspace = allocate_newton_workspace(fit_count, parameter_count)
    paths = np.zeros((fit_count, penalty_schedules.shape[1], parameter_count))
    for m in range(fit_count):
        initialize_newton_state(
            newton_states[m],
            workspace[0][m],
            starts[m],
            fallback,
            max_start_objective,
            None if batch_bounds is None else batch_bounds[m],
        )
    while len(running := np.flatnonzero(newton_states["status"] == RUNNING)):
        running = running[
            newton_states["setting_index"][running]
            <= newton_states["setting_index"][running].min() + _MAX_SETTINGS_AHEAD
        ]
        evaluate(running, newton_states, *workspace[:2])
        index_chunks = [
            running[chunk]
            for chunk in split_into_chunks(len(running), _HESSIAN_ELEMENTS_PER_TASK // parameter_count**2)
        ]
        list(
            map_in_parallel(
                lambda chunk: _advance_newton_states(
                    chunk, newton_states, *workspace, penalty_schedules, priors, batch_bounds, paths
                ),
                index_chunks,
            )
        )
    return paths, workspace[0][:, STEP]


@kernel
def _advance_newton_states(
    fit_indices: IntArray, newton_states: Any, vectors: FloatArray, hessians: FloatArray, cholesky: FloatArray,
    work: FloatArray, active: IntArray, penalty_schedules: FloatArray, priors: FloatArray, batch_bounds: Any,
    paths: FloatArray,
) -> None:  # fmt: skip
    """Take one Newton step for each fit in `fit_indices`."""
    for m in fit_indices:
        bounds = None if batch_bounds is None else batch_bounds[m]
        take_newton_step(
            newton_states[m],
            vectors[m],
            hessians[m],
            cholesky[m],
            work[m],
            active[m],
            penalty_schedules[m],
            priors[m],
            bounds,
            paths[m],
        )
