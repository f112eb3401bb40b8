"""Chunks, threads and devices."""
