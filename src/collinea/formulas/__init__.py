"""Parsing of model formulas and of arithmetic expressions on columns."""
