"""Checks of a model's own code."""
