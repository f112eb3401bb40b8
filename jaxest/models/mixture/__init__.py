"""Finite mixtures of any models."""
