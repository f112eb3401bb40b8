"""Numerical methods for a posterior."""
