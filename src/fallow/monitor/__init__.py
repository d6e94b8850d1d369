"""Sampling a node: the loop, its supervisor, whose GPU is whose, and the spool. Nothing here loads Polars or NumPy."""
