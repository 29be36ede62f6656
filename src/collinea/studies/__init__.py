"""Studies that make many fits: cross-validated error, bootstrap variability, importance and selection."""
