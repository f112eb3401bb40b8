"""Censoring and truncation of any family."""
