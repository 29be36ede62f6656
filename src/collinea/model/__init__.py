"""Fitted models and paths, and saved models."""
