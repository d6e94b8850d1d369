"""Mapping a function over many items: on this machine's threads, or on Dask."""
