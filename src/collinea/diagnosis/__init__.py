"""Collinearity diagnostics: linear dependencies among columns, and which coefficients remain interpretable."""
