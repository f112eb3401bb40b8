"""Tracing, compiling and running kernels: fingerprints, chunks, threads and devices."""
