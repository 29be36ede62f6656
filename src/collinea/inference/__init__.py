"""Standard errors, confidence intervals, joint tests and the influence of single rows.

`fit` and `likelihood` describe a fit as a `CovarianceInput`, and `estimators.registry` turns that into a `Covariance`.
The estimators take their sums over rows from `sandwich` and `time_series`, and `interval_checks` withholds invalid
intervals. `scores` defines the terms used in array shapes. The formulas are in docs/mathematics.md.
"""
