"""Optimisers that know no statistics."""
