"""Sparse Cholesky factorisation, planned on the host and run as a few array operations."""
