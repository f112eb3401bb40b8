"""Regression on any parameter of any family."""
