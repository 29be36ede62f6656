"""Simulation of remedies on data with known coefficients."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from collinea.core.arrays import FloatArray
from collinea.design.arrays import make_column_names
from collinea.errors import InputError, require_count, require_number
from collinea.families import Family
from collinea.options import MissingCodes, Options
from collinea.parallel import map_in_parallel, split_into_chunks
from collinea.problem.base import Problem
from collinea.problem.factory import create_problem
from collinea.problem.prepare import prepare_dataset
from collinea.remedies.base import Remedy
from collinea.remedies.elastic_net import ElasticNet, Lasso
from collinea.remedies.least_squares import LeastSquares
from collinea.remedies.pcr import PCR
from collinea.remedies.ridge import Ridge
from collinea.resampling.fitting import TuningOptions, fit_samples
from collinea.resampling.scheme import RandomStream
from collinea.result import Result

DEFAULT_REMEDIES = (LeastSquares(), Ridge(0.1), PCR(1), Lasso(0.1), ElasticNet(0.1, unit=1))


@dataclass(frozen=True)
class PredictionStatistics:
    """The distribution over draws of the prediction at one `point`, without the intercept."""

    point: FloatArray
    truth: float
    mean: float
    sd: float
    rmse: float


@dataclass(frozen=True)
class SimulatedFits:
    """One remedy's coefficients, draws × columns, and their errors against the true ones."""

    remedy: Remedy
    coef: FloatArray
    truth: FloatArray
    separated: int = 0
    """The number of draws that had no finite fit, and are left out."""

    @property
    def mean(self) -> FloatArray:
        return self.coef.mean(axis=0)

    @property
    def bias(self) -> FloatArray:
        return self.mean - self.truth

    @property
    def sd(self) -> FloatArray:
        return self.coef.std(axis=0)

    @property
    def distance(self) -> float:
        """The root mean square distance from the truth."""
        return float(np.sqrt(np.square(self.coef - self.truth).sum(axis=1).mean()))

    @property
    def drops(self) -> np.ndarray:
        """In how many draws each coefficient is exactly zero."""
        return (self.coef == 0).sum(axis=0)

    def prediction(self, point: Sequence[float] | FloatArray) -> PredictionStatistics:
        """Return the statistics of the prediction at `point`, which has one value for each column."""
        coordinates = np.asarray(point, dtype=np.float64)
        predicted, truth = self.coef @ coordinates, float(self.truth @ coordinates)
        rmse = float(np.sqrt(np.mean((predicted - truth) ** 2)))
        return PredictionStatistics(coordinates, truth, float(predicted.mean()), float(predicted.std()), rmse)

    @property
    def along(self) -> PredictionStatistics:
        """The prediction along the correlation, at (1.5, 1.5, ...)."""
        return self.prediction(np.full(len(self.truth), 1.5))

    @property
    def across(self) -> PredictionStatistics:
        """The prediction across the correlation, at (1.5, −1.5, 0, ...)."""
        return self.prediction(np.pad([1.5, -1.5], (0, len(self.truth) - 2)))


@dataclass(frozen=True, repr=False, eq=False)
class Simulation(Result, Mapping[str, SimulatedFits]):
    """`x` is fixed: centred columns of standard deviation 1 with exactly this correlation. `y` is draws × rows.

    Attributes:
        x, y, truth: The columns, each draw of the target, and the true coefficients.
        By remedy: each draw's `coef`, and their `mean`, `bias`, `sd` and `distance` from the truth.

    Example:
        >>> import collinea as cl
        >>> cl.simulate(0.99, remedies=[cl.Ridge(0.1)])["ridge"].mean.round(1)
        array([1. , 0.9])
    """

    correlation: float
    truth: FloatArray
    noise: float
    x: FloatArray
    y: FloatArray
    fits_by_remedy: dict[str, SimulatedFits]
    family: Family

    @property
    def n(self) -> int:
        return len(self.x)

    @property
    def draws(self) -> int:
        return len(self.y)

    @property
    def columns(self) -> tuple[str, ...]:
        return make_column_names(len(self.truth))

    def __getitem__(self, key: str | Remedy) -> SimulatedFits:
        for name, simulated_fits in self.fits_by_remedy.items():
            if key in (name, simulated_fits.remedy, simulated_fits.remedy.label):
                return simulated_fits
        raise KeyError(f"{key!r} is not among {list(self.fits_by_remedy)}.")

    def __iter__(self) -> Any:
        return iter(self.fits_by_remedy)

    def __len__(self) -> int:
        return len(self.fits_by_remedy)

    def as_columns(self) -> Mapping[str, Any]:
        all_fits = list(self.values())
        table: dict[str, Any] = {"remedy": list(self)}
        for measure in ("mean", "sd", "drops"):
            by_column = np.array([getattr(simulated_fits, measure) for simulated_fits in all_fits]).T
            table |= {f"{measure}_{name}": list(values) for name, values in zip(self.columns, by_column)}
        table["distance"] = [simulated_fits.distance for simulated_fits in all_fits]
        return table | {
            f"rmse_{side}": [getattr(simulated_fits, side).rmse for simulated_fits in all_fits]
            for side in ("along", "across")
        }

    def as_fields(self) -> Mapping[str, Any]:
        measures = ("mean", "bias", "sd", "distance", "drops", "along", "across", "separated")
        remedies = {
            key: {name: getattr(simulated_fits, name) for name in measures} for key, simulated_fits in self.items()
        }
        return self._get_fields("family correlation truth n noise draws") | {"remedies": remedies}


def _collect_finite_fits(remedy: Remedy, coefficients: FloatArray, truth: FloatArray) -> SimulatedFits:
    if not (is_finite := np.isfinite(coefficients).all(axis=1)).any():
        raise InputError(f"Every draw is separated under {remedy!r}. Raise n, or lower coef.")
    return SimulatedFits(remedy, coefficients[is_finite], truth, int((~is_finite).sum()))


def run_simulation(
    correlation: float, coef: Sequence[float], n: int, noise: float, draws: int, remedies: dict[str, Remedy],
    family: Family, seed: int,
) -> Simulation:  # fmt: skip
    """Draw `draws` targets for one fixed, equicorrelated design of `n` rows, and fit every remedy to each."""
    truth = np.array([require_number("Each of coef", value) for value in np.atleast_1d(coef).tolist()])
    if (column_count := len(truth)) < 2:
        raise InputError("coef needs a value for each of at least two columns.")
    correlation = require_number("correlation", correlation, -1 / (column_count - 1), 1)
    n, draws = require_count("n", n, column_count + 2), require_count("draws", draws, 2)
    noise = require_number("noise", noise, 0)
    rng, mean_projection = np.random.default_rng(seed), np.full((column_count, column_count), 1 / column_count)
    orthonormal = np.linalg.qr(np.column_stack([np.ones(n), rng.standard_normal((n, column_count))]))[0][:, 1:]
    root = np.sqrt(1 + (column_count - 1) * correlation) * mean_projection + np.sqrt(1 - correlation) * (
        np.eye(column_count) - mean_projection
    )
    x = np.sqrt(n) * orthonormal @ root
    y = family.draw_response(np.tile(family.apply_inverse_link(x @ truth), (draws, 1)), rng, noise)

    def build_draw_problem(responses: FloatArray) -> Problem:
        options = Options(target=responses.ravel(), na_values=MissingCodes(), family=str(family))
        return create_problem(prepare_dataset(np.tile(x, (len(responses), 1)), options), seed)

    def tune_and_fit(remedy: Remedy, response: FloatArray) -> FloatArray:
        keys, counts = np.zeros(1, np.int64), np.ones((1, n))
        if not (family.is_gaussian or np.ptp(response)):
            return np.full(column_count, np.nan)
        fits, _ = fit_samples(
            build_draw_problem(response[None]), counts, keys, RandomStream.TUNING, [remedy], TuningOptions()
        )
        return fits.coefficients[0, 0, :column_count]

    def fit_draws(chunk: slice) -> list[FloatArray]:
        results = build_draw_problem(y[chunk]).build_training_sets(np.eye(len(y[chunk])).repeat(n, axis=1))
        return [
            np.array([tune_and_fit(remedy, response) for response in y[chunk]])
            if remedy.parameter.is_tuned
            else results.fit_remedy(remedy, results.propose_grid(remedy))[:, 0, :column_count]
            for remedy in remedies.values()
        ]

    fits_by_chunk = zip(
        *map_in_parallel(fit_draws, split_into_chunks(draws, math.isqrt((1 << 20) // x.size)), "Simulating")
    )
    all_fits = {
        key: _collect_finite_fits(remedy, np.concatenate(results), truth)
        for (key, remedy), results in zip(remedies.items(), fits_by_chunk)
    }
    return Simulation(correlation, truth, noise, x, y, all_fits, family)
