"""Binomial and Poisson models, fitted by Newton's method with repeated passes over the rows."""
