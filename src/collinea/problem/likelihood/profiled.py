"""The profile likelihood with absorbed effects: every evaluation first fits the effects given the slopes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache

import numpy as np

from collinea.cached import set_cached_default
from collinea.core.arrays import FloatArray, IntArray, invert_nonzero
from collinea.core.rows import Rows
from collinea.parallel import map_in_parallel, split_into_chunks
from collinea.problem.likelihood.derivatives import LikelihoodBatch, LossDerivatives, LossRequest, compute_weighted_gram
from collinea.problem.likelihood.likelihood_data import LikelihoodData, compute_linear_predictors
from collinea.solvers.absorber import Absorber
from collinea.solvers.fixed_effect_sweeps import MAX_EFFECT_STEP, sweep_effects_by_newton, sweep_effects_by_scaling

DIVERGENT_EFFECT = 1e100
"""Represents the infinite effect of a level whose targets are all at one end of their range."""
_MAX_ITERATIONS = 60
_MAX_SERIAL_ROWS = 5000
"""Up to this row count, Newton states are evaluated on one thread."""
_WARM_START_CHAIN_LENGTH = 16
"""The number of consecutive parameter vectors whose effects are each warm-started from the previous ones."""


@dataclass(frozen=True, eq=False)
class ProfiledLikelihoodData(LikelihoodData):
    """In-memory likelihood data whose fixed effects are profiled out. `level_counts` has one entry per factor."""

    level_counts: tuple[int, ...] = ()
    training_data: ProfiledLikelihoodData | None = None
    """For test rows: the training data to which the effects are fitted."""
    _latest_effects: dict[int, FloatArray] = field(default_factory=dict)
    """The effects at the latest parameters of each Newton state, by state index."""

    def scan_batches[Outcome](self, task: Callable[[LikelihoodBatch], Outcome]) -> Iterator[Outcome]:
        return iter([task(self.batch)])

    def reset_warm_starts(self) -> ProfiledLikelihoodData:
        reset_data = replace(self, _latest_effects={})
        set_cached_default(reset_data, "batch", self.batch)
        return reset_data

    @cached_property
    def _levels(self) -> IntArray:
        assert self.rows.levels is not None
        return np.ascontiguousarray(self.rows.levels)

    @cached_property
    def _levels_by_factor(self) -> IntArray:
        return np.ascontiguousarray(self._levels.T, np.uint32)

    def exclude_divergent_levels(self, weight: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return `weight` with zeros in levels whose effects are infinite, and those effects (0 for other levels)."""
        y, divergent_effects = self.batch.y, np.zeros(sum(self.level_counts))
        lower_bound, upper_bound = self.family.response_range
        limits = [(-DIVERGENT_EFFECT, y > lower_bound)]
        if self.family.has_upper_bound:
            limits.append((DIVERGENT_EFFECT, y < upper_bound))
        scale = 1.0
        while True:
            previous_count = np.count_nonzero(weight)
            for levels in self._levels.T:
                for effect, is_inside in limits:
                    weight_sum, inside_weight_sum = (
                        np.bincount(levels, row_weights, len(divergent_effects))
                        for row_weights in (weight, weight * is_inside)
                    )
                    divergent_effects[is_divergent := (weight_sum > 0) & (inside_weight_sum == 0)] = effect * scale
                    weight = weight * ~is_divergent[levels]
                    if is_divergent.any():  # later effects must not cancel these in a row that has both
                        scale /= 2
            if np.count_nonzero(weight) == previous_count or not self.family.has_upper_bound:
                break
        return weight, divergent_effects

    def _fit_effects_in_place(
        self, linear_predictor: FloatArray, weight: FloatArray, effects: FloatArray
    ) -> tuple[FloatArray, FloatArray, float]:
        """Fit `effects` in place given `linear_predictor`. Return the weighted residuals, IRLS weights and loss."""
        batch, work, sums = self.batch, np.empty((2, len(linear_predictor))), np.empty((3, len(effects)))
        sweep = sweep_effects_by_scaling if self.family.has_canonical_log_link else sweep_effects_by_newton
        for _ in range(_MAX_ITERATIONS):
            loss, has_converged = sweep(
                self.family.loss_code, linear_predictor, batch.y, batch.saturated_terms, weight, self._levels_by_factor,
                effects, work, sums,
            )  # fmt: skip
            if has_converged:
                break
            # Weakly connected levels converge slowly under sweeps, so one Newton step updates all levels jointly.
            rows = Rows(np.empty((len(linear_predictor), 0)), work[0] * invert_nonzero(work[1]), work[1].copy(), False)
            step = Absorber(self._levels, self.level_counts, rows.weight).demean_rows(
                rows, np.zeros(1), np.full(1, 1e-3)
            )[1][:, 0]
            effects += step / max(1.0, np.abs(step[self._levels].sum(axis=1)[weight > 0]).max() / MAX_EFFECT_STEP)
        return work[0], work[1], loss

    def _compute_predictors_without_effects(self, parameters: FloatArray, centre: FloatArray) -> FloatArray:
        """Return linear predictors (fits, rows) for `parameters` whose intercepts are defined at `centre`."""
        return compute_linear_predictors(
            self.batch, np.column_stack([parameters[:, :-1], parameters[:, -1] - parameters[:, :-1] @ centre])
        )

    @cached_property
    def _weight_lookup(self) -> Callable[[bytes], FloatArray]:
        """Return a cached function from the bytes of unit counts to row weights that exclude divergent levels."""
        return lru_cache(128)(
            lambda count_bytes: self.exclude_divergent_levels(self.batch.compute_weights(np.frombuffer(count_bytes)))[0]
        )

    def compute_derivatives(self, loss_request: LossRequest, state_indices: IntArray) -> LossDerivatives:
        totals = np.empty((len(state_indices), 2))
        # Each row starts as a state's linear predictor, and `evaluate_state` replaces it with the residuals.
        residuals = self._compute_predictors_without_effects(loss_request.parameters, loss_request.centre)
        hessians = []

        def evaluate_state(i: int) -> None:
            effects = self._latest_effects.setdefault(int(state_indices[i]), np.zeros(sum(self.level_counts)))
            weight = self._weight_lookup(loss_request.unit_counts[loss_request.training_set_indices[i]].tobytes())
            residuals[i], irls_weight, loss = self._fit_effects_in_place(residuals[i], weight, effects)
            totals[i] = loss, irls_weight.sum()

        self._run_tasks(evaluate_state, range(len(state_indices)))
        for request in loss_request.hessian_requests:
            nearest_state = state_indices[np.abs(loss_request.parameters - request.parameters).sum(axis=1).argmin()]
            [linear_predictor] = self._compute_predictors_without_effects(request.parameters[None], loss_request.centre)
            irls_weight = self._fit_effects_in_place(
                linear_predictor,
                self._weight_lookup(request.unit_counts.tobytes()),
                self._latest_effects[nearest_state].copy(),
            )[1]
            centre = request.coordinates.mean[0] if request.coordinates else loss_request.centre
            hessians.append(
                compute_weighted_gram(
                    loss_request, request, self.demean_columns(self.batch.x, irls_weight)[0] + centre, irls_weight
                )
            )
        return LossDerivatives(
            totals, np.column_stack([residuals @ self.batch.x, np.zeros(len(state_indices))]), hessians
        )

    def demean_columns(self, x: FloatArray, weight: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return `x` demeaned by the effects fitted under `weight`, and those effects."""
        rows, sd = Rows(x, np.zeros(len(x)), weight, False), np.append(x.std(axis=0), 0.0)
        demeaned, effects = Absorber(self._levels, self.level_counts, weight).demean_rows(rows, 0 * sd, sd)
        return demeaned.x, effects[:, :-1]

    def fit_effects(self, parameters: FloatArray) -> FloatArray:
        """Return the effects fitted to all rows for each row of `parameters`, with shape (fits, levels)."""
        weight, divergent_effects = self._weights_and_divergent_effects
        effects = np.empty((len(parameters), len(divergent_effects)))

        def fit_chunk(chunk: slice) -> None:
            warm_start = np.zeros(len(divergent_effects))
            for output, linear_predictor in zip(
                effects[chunk], compute_linear_predictors(self.batch, parameters[chunk])
            ):
                self._fit_effects_in_place(linear_predictor, weight, warm_start)
                output[:] = np.where(divergent_effects != 0, divergent_effects, warm_start)

        self._run_tasks(fit_chunk, split_into_chunks(len(parameters), _WARM_START_CHAIN_LENGTH))
        return effects

    @cached_property
    def _weights_and_divergent_effects(self) -> tuple[FloatArray, FloatArray]:
        # Ignoring separated rows changes neither which levels have infinite effects, nor the order of those effects.
        weight, infinite_effects = self.exclude_divergent_levels(self.rows.weight / self.rows.weight.sum())
        return weight * (self.batch.weight > 0), infinite_effects

    def _run_tasks[Item](self, task: Callable[[Item], None], items: Sequence[Item]) -> None:
        list(map_in_parallel(task, items, None, None if len(self.rows) > _MAX_SERIAL_ROWS else 1))

    @property
    def linear_predictor_function(self) -> Callable[[LikelihoodBatch, FloatArray], FloatArray]:
        def compute_predictors_with_effects(batch: LikelihoodBatch, parameters: FloatArray) -> FloatArray:
            effects = (self.training_data or self).fit_effects(parameters)[:, batch.rows.levels].sum(axis=2)
            return np.clip(compute_linear_predictors(batch, parameters) + effects, -700, 700)

        return compute_predictors_with_effects
