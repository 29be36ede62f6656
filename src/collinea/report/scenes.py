"""The teaching page: two synthetic columns in two 3D scenes. All fits are precomputed; the page only displays them."""

import os
from typing import Any

import numpy as np

from collinea.api.verbs import simulate
from collinea.remedies.base import Remedy
from collinea.remedies.elastic_net import ElasticNet, Lasso
from collinea.remedies.least_squares import LeastSquares
from collinea.remedies.pcr import PCR
from collinea.remedies.ridge import Ridge
from collinea.report import pages
from collinea.report.style import SURFACE_STYLE, build_scene_spec, get_remedy_colour, to_rounded_list
from collinea.storage import open_atomic_writer
from collinea.studies.simulation import SimulatedFits, Simulation

CORRELATIONS = (0.0, 0.9, 0.99, 0.999)
PENALTY_GRID = (0.001, 0.003, 0.01, 0.018, 0.03, 0.056, 0.1, 0.18, 0.3, 0.56, 1.0)

_REMEDIES: dict[str, list[Remedy]] = {
    "ols": [LeastSquares()],
    "ridge": [Ridge(weight) for weight in PENALTY_GRID],
    "lasso": [Lasso(weight) for weight in PENALTY_GRID],
    "enet": [ElasticNet(weight, unit=1) for weight in PENALTY_GRID],
    "pcr": [PCR(1)],
}
_LABELS = {"ols": "least squares", "ridge": "ridge", "lasso": "lasso", "enet": "elastic net", "pcr": "one component"}
_FORMULAS = {
    "ols": "Minimises MSE, the mean squared error.",
    "ridge": "Minimises MSE + penalty · (b1² + b2²).",
    "lasso": "Minimises MSE + penalty · (|b1| + |b2|).",
    "enet": "Minimises MSE + penalty · (½(|b1| + |b2|) + ½(b1² + b2²)).",
    "pcr": "Minimises MSE along the direction in which the columns vary most.",
}
_L1_L2_WEIGHTS = {"ridge": (0.0, 1.0), "lasso": (1.0, 0.0), "enet": (0.5, 0.5)}


def _format_statistics(fits: SimulatedFits) -> dict[str, str]:
    """Format the statistics of one remedy's simulated fits, under the keys that the page's script expects."""
    statistics = {
        "spread": f"{fits.sd[0]:.2f}",
        "mean": f"({fits.mean[0]:.2f}, {fits.mean[1]:.2f})",
        "distance": f"{fits.distance:.2f}",
        "drops": f"{fits.drops[0]} and {fits.drops[1]}",
    }
    for direction, prediction in (("along", fits.along), ("across", fits.across)):
        statistics |= {
            f"{direction}-{name}": f"{getattr(prediction, name):.2f}" for name in ("truth", "mean", "sd", "rmse")
        }
    return statistics


def _serialize_simulation(simulation: Simulation) -> dict[str, Any]:
    """Return the data, moments and fits of one simulation as JSON-compatible values."""
    centred_y = simulation.y - simulation.y.mean(axis=1, keepdims=True)
    # Every one-component fit is a multiple of the first principal component, so take the largest.
    component = simulation[PCR(1)].coef[np.abs(simulation[PCR(1)].coef).sum(axis=1).argmax()]
    fits = {
        name: [
            {"coef": np.round(simulation[remedy].coef.T, 3).tolist(), "figures": _format_statistics(simulation[remedy])}
            for remedy in remedies
        ]
        for name, remedies in _REMEDIES.items()
    }
    return {
        "correlation": simulation.correlation,
        "x": to_rounded_list(simulation.x.T, 3),
        "y": np.round(centred_y, 2).tolist(),
        "xy": to_rounded_list(centred_y @ simulation.x / simulation.n),
        "yy": to_rounded_list(np.square(centred_y).mean(axis=1)),
        "fits": fits,
        "component": to_rounded_list(component / np.linalg.norm(component)),
        "reach": max(1.6, 3.0 * float(simulation["ols"].sd[0])),
    }


def save_scenes(path: str | os.PathLike[str], seed: int = 0) -> None:
    """Run a simulation at each of `CORRELATIONS`, and write the teaching page to `path`."""
    remedies = [remedy for variants in _REMEDIES.values() for remedy in variants]
    simulations = [simulate(correlation, remedies=remedies, seed=seed) for correlation in CORRELATIONS]
    views = (("b1", "b2", "objective"), (1.55, -0.75, 0.85)), (("x1", "x2", "y"), (-0.75, -1.65, 0.55))
    data = {
        "worlds": [_serialize_simulation(simulation) for simulation in simulations],
        "weights": PENALTY_GRID,
        "truth": simulations[0].truth.tolist(),
        "penalties": _L1_L2_WEIGHTS,
        "labels": _LABELS,
        "formulas": _FORMULAS,
        "colours": {name: get_remedy_colour(name) for name in _REMEDIES},
        "layouts": [build_scene_spec([], titles, eye, 480)["layout"] for titles, eye in views],
        "surface": SURFACE_STYLE,
    }
    page = pages.render_template(
        "scenes.html", True, title="Two columns that move together", data=data, first=simulations[0]
    )
    with open_atomic_writer(path, "HTML") as file:
        file.write(page.encode())
