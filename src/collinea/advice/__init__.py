"""Advice for each goal (explain, predict, select), and the analysis from which it is derived."""
