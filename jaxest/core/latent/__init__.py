"""Likelihoods and EM steps derived from a complete-data density."""
