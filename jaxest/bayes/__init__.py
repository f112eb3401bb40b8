"""Posteriors and Bayes estimators."""
