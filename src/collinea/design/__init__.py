"""Encoding of a table as a model matrix: column roles, factors, lags and missing values."""
