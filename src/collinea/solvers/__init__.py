"""Numerical solvers: penalised paths, Newton's method, fixed effects, imputation and subset search."""
