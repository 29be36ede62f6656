"""Cross-validation folds, bootstrap resamples, and hyperparameter tuning."""
