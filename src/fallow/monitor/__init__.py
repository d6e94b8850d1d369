"""Sampling a node's GPUs, attributing them to jobs, and spooling the records. Nothing here loads Polars or NumPy."""
