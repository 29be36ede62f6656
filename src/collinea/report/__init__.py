"""The text and figures of results, and their rendering for terminals, notebooks and browsers."""
