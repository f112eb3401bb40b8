"""Families and the wrappers that compose them."""
