"""The covariance estimators, one in each module. `registry` maps each `errors` name to its estimator."""
