"""Sources that are read in batches, and the summaries that are computed from them."""
