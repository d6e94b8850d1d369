"""The compiled replay engine: integer time, integer arrays, no knowledge of logs or frames.

Each module is Python that Cython compiles, with its C types in the .pxd beside it.
"""
