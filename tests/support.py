"""Test problems with known solutions, and simple reference implementations of the optimised code."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import strategies as st
from scipy.linalg import hadamard
from scipy.special import expit, xlogy
from typer.testing import CliRunner

import collinea as cl
from collinea.cli.app import app
from collinea.options import Options
from collinea.problem.factory import create_problem
from collinea.problem.prepare import prepare_dataset

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "tests" / "fixtures"
REFERENCE = ROOT.parent / "shared" / "reference"
needs_reference = pytest.mark.skipif(
    not REFERENCE.is_dir(), reason="R's and NIST's reference files are not beside this checkout"
)

HADAMARD = hadamard(16).astype(float)
"""Rows 1 to 15 are orthogonal, with mean 0 and variance 1."""


def stack_columns(*values):
    return np.column_stack(values)


def make_correlated_pair(r):
    return stack_columns(HADAMARD[1], r * HADAMARD[1] + np.sqrt(1 - r * r) * HADAMARD[2])


def load_r_reference(name):
    directory = FIXTURES / "r" if (FIXTURES / "r" / f"{name}.json").exists() else REFERENCE / "r"
    return json.loads((directory / f"{name}.json").read_text()), directory / f"{name}.csv"


def make_correlated_data(rng, rows, width, r=0.95, size=4):
    shared = rng.standard_normal((rows, -(-width // size))).repeat(size, axis=1)[:, :width]
    x = np.sqrt(r) * shared + np.sqrt(1 - r) * rng.standard_normal((rows, width))
    coef = rng.standard_normal(width) * (rng.random(width) < max(0.05, 5 / width))
    return x, x @ coef + x[:, 0] + rng.standard_normal(rows)


def simulate_outcomes(rng, x, family, base=-0.5, strength=1.5):
    """Return a binomial or Poisson target with at least three events and three non-events."""
    signal = x[:, :8:3].sum(axis=1) + x @ (rng.standard_normal(x.shape[1]) * (rng.random(x.shape[1]) < 3 / x.shape[1]))
    link = base + strength * (signal - signal.mean()) / (signal.std() or 1)
    y = 1.0 * (rng.poisson(np.exp(link / 2)) if family == "poisson" else rng.logistic(size=len(x)) < link)
    y[:6] = 0, 1, 0, 1, 0, 1 + (family == "poisson")
    return y


def apply_inverse_link(link, family):
    return np.exp(link) if family == "poisson" else expit(link)


def compute_unit_deviances(y, linear_predictor, family):
    """Return the deviance of each row."""
    return 2 * (
        xlogy(y, y) - y + np.exp(linear_predictor) - y * linear_predictor
        if family == "poisson"
        else np.logaddexp(0, linear_predictor) - y * linear_predictor
    )


def fit_reference_glm(x, y, family, ridge=0.0, offset=0.0, weight=1.0):
    """Return the intercept followed by the slopes. `ridge` is the per-row penalty on each slope."""
    z, point = np.column_stack([np.ones(len(y)), x]), np.zeros(x.shape[1] + 1)
    penalty = np.append(0, ridge * np.ones(x.shape[1])) * (weight * np.ones(len(y))).sum()
    for _ in range(100):
        mean = apply_inverse_link(z @ point + offset, family)
        hessian = z.T * weight * mean * (1 if family == "poisson" else 1 - mean) @ z + np.diag(penalty)
        step = np.linalg.solve(hessian, z.T @ (weight * (y - mean)) - penalty * point)
        point += step / max(1, np.abs(z @ step).max() / 2)
    return point


def standardise_data(x, y):
    sd = x.std(axis=0)
    return (x - x.mean(axis=0)) / np.where(sd > 0, sd, 1), y - y.mean()


def compute_kkt_violation(x, y, coef_std, threshold, ridge=0.0):
    z, y = standardise_data(x, y)
    gradient = z.T @ (y - z @ coef_std) / len(y) - ridge * coef_std
    off = np.where(coef_std == 0, np.abs(gradient) - threshold, np.abs(gradient - threshold * np.sign(coef_std)))
    return off.max() / threshold


def refine_lasso_solution(x, y, coef, threshold):
    """Run coordinate descent from `coef` to a fixed point of ½‖y - x·coef‖² + `threshold`·‖coef‖₁.

    LassoLars can end without a column that belongs in the support, which leaves an error near 1e-4.
    """
    coef, residuals, squared_norms = coef.copy(), y - x @ coef, np.square(x).sum(axis=0)
    for _ in range(100_000):
        gradient = x.T @ residuals
        violations = np.where(coef == 0, np.abs(gradient) - threshold, np.abs(gradient - threshold * np.sign(coef)))
        if violations.max() <= 1e-11 * threshold:
            return coef
        for j in np.flatnonzero((coef != 0) | (violations > 0)):
            score = x[:, j] @ residuals + squared_norms[j] * coef[j]
            updated = np.sign(score) * max(abs(score) - threshold, 0) / squared_norms[j]
            residuals += x[:, j] * (coef[j] - updated)
            coef[j] = updated
    raise AssertionError("The reference lasso did not converge.")


def fit_reference_model(x, y, method, value, unit=1.0):
    """Return the intercept and slopes, from closed-form formulas or scikit-learn."""
    from sklearn.cross_decomposition import PLSRegression
    from sklearn.linear_model import LassoLars

    z, centred = standardise_data(x, y)
    n, p = z.shape
    if method == "ridge":
        b = np.linalg.lstsq(np.vstack([z, np.sqrt(n * value) * np.eye(p)]), np.append(centred, np.zeros(p)))[0]
    elif method == "pcr":
        u, s, vt = np.linalg.svd(z, full_matrices=False)
        b = vt[:value].T @ (u[:, :value].T @ centred / s[:value])
    elif method == "pls":
        b = PLSRegression(value, scale=False).fit(z, centred).coef_.ravel()
    else:  # the elastic net is a lasso on extra rows
        mix = 1.0 if method == "lasso" else 0.5
        rows = np.vstack([z, np.sqrt(n * value * (1 - mix) / unit) * np.eye(p)])
        lars = LassoLars(value * mix / 2 * n / len(rows), fit_intercept=False, max_iter=10_000)
        target = np.append(centred, np.zeros(p))
        b = refine_lasso_solution(rows, target, lars.fit(rows, target).coef_, value * mix / 2 * n)
    coef = b / np.where(x.std(axis=0) > 0, x.std(axis=0), 1)
    return y.mean() - x.mean(axis=0) @ coef, coef


def compute_reference_cv_mse(x, y, fold, method, values):
    squares = np.zeros(len(values))
    for label in np.unique(fold):
        train = fold != label
        for i, value in enumerate(values):
            coef = fit_reference_model(x[train], y[train], method, value, y.std())[1]
            squares[i] += np.square(y[~train] - y[train].mean() - (x[~train] - x[train].mean(axis=0)) @ coef).sum()
    return squares / len(y)


def assert_close(actual, expected, relative=1e-10):
    """Assert agreement within `relative` times the largest absolute expected value."""
    expected = np.asarray(expected, dtype=float)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=relative * max(np.abs(expected).max(), 1e-300))


def write_data_file(directory, content, name="data.csv"):
    (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return directory / name


def format_ledger(result):
    return " ".join(map(str, result.ledger))


DIABETES = cl.datasets.diabetes()


def run_cli(*arguments, **options):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, **options)


def run_cli_json(*arguments, **options):
    result = run_cli(*arguments, "--json", **options)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout, parse_constant=pytest.fail)


def run_interpreter(*arguments, **options):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, check=True, **options)


def corrupt_bytes(content, rng):
    data = bytearray(content)
    for _ in range(rng.integers(1, 6)):
        at = int(rng.integers(len(data) + 1))
        junk = [b"", b'"', b",", b"\n", b";", b"\x00", b"\xff", b"1e999", b"-", b"9" * 30, rng.bytes(4)][
            rng.integers(11)
        ]
        data[at : at + int(rng.choice([0, 1, 1, 8, 10_000 * (rng.random() < 0.2)]))] = junk
    return bytes(data)


def build_test_problem(data, target, **options):
    return create_problem(prepare_dataset(data, Options(target=target, **options)), 0)


seeds = st.integers(0, 2**32 - 1)
correlations = st.sampled_from([0, 0.5, 0.9, 0.99, 0.999, 0.99999])
shapes = st.sampled_from(
    [(12, 3), (40, 10), (200, 40), (30, 29), (30, 30), (25, 31), (20, 150), (60, 600), (15, 900), (150, 90)]
)
STANDARD_REMEDIES = ["ols", "ridge", "pcr", "pls", "lasso", "enet"]
