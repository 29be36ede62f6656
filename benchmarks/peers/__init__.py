"""One adapter per contender. Each function takes a Problem and returns the values used to measure accuracy."""
