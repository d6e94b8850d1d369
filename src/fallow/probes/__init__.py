"""One probe for each GPU library, and the host's own counters. Nothing here loads Polars or NumPy."""
