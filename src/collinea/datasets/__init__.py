"""Example datasets, as paths that any verb accepts. CREDITS.md in this directory gives their sources."""

from pathlib import Path

_DATA_DIRECTORY = Path(__file__).parent


def diabetes() -> Path:
    """Return the path of the diabetes data: 442 patients, ten measurements, and the target `target`.

    From Efron, Hastie, Johnstone and Tibshirani (2004).
    """
    return _DATA_DIRECTORY / "diabetes.csv"


def longley() -> Path:
    """Return the path of 16 years of US economic data, with the target `TOTEMP` (Longley, 1967)."""
    return _DATA_DIRECTORY / "longley.csv"


def five_rows() -> Path:
    """Return the path of five rows from two nearly collinear sensors, with the target `y`."""
    return _DATA_DIRECTORY / "five_rows.csv"
