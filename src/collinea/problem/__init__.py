"""Datasets, in memory or streamed, and the `Problem` interface that remedies are fitted through."""
