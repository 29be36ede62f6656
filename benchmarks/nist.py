"""Correct digits on NIST's linear least-squares problems: `python -m benchmarks.nist FOLDER`.

FOLDER contains NAME.csv for each problem, with the target first, and certified.json with the certified values.
"""

import json
import sys
from decimal import Decimal
from pathlib import Path

import numpy as np

import collinea as cl


def load_problem(directory, name, certified):
    table = np.loadtxt(directory / f"{name}.csv", delimiter=",", skiprows=1)
    x = table[:, 1:]
    return x ** np.arange(1, certified["degree"] + 1) if certified["model"] == "polynomial" else x, table[:, 0]


def count_correct_digits(values, certified):
    """Return the minimum number of correct digits in `values`, up to the 15 that are certified."""
    errors = [abs(Decimal(float(value)) / Decimal(exact) - 1) for value, exact in zip(values, certified, strict=True)]
    return max(0.0, -float(max(*errors, Decimal("1e-15")).log10()))


def main(directory):
    from sklearn.linear_model import LinearRegression
    from statsmodels.api import OLS

    print(
        "| Problem | Collinea | scikit-learn | scikit-learn, `tol=1e-15` | statsmodels | statsmodels, QR"
        " |\n|---|--:|--:|--:|--:|--:|"
    )
    for name, certified in json.loads((directory / "certified.json").read_text()).items():
        (x, y), intercept = load_problem(directory, name, certified), certified["intercept"]
        model = cl.fit(x, y, family="gaussian", intercept=intercept)
        answers = [[model.intercept] * intercept + list(model.coef)]
        for options in ({}, {"tol": 1e-15}):
            peer_model = LinearRegression(fit_intercept=intercept, **options).fit(x, y)
            answers.append([peer_model.intercept_] * intercept + list(peer_model.coef_))
        design = np.column_stack([np.ones(len(y))] * intercept + [x])
        answers += [OLS(y, design).fit(method).params for method in ("pinv", "qr")]
        digits = [f"{count_correct_digits(answer, certified['coefficients']):.1f}" for answer in answers]
        print(f"| {name} | {' | '.join(digits)} |")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
