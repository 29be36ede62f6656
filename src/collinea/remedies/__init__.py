"""Remedies: immutable fitting methods, each resolving the poorly determined directions by its own assumption."""
