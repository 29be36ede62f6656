"""Codes by which a kernel selects a loss in `solvers/glm_losses.py`, since a kernel cannot take a `Family`."""

LOGISTIC_LOSS, POISSON_LOSS = range(2)
