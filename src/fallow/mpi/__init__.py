"""MPI waits: the preloaded library in `native`, its launch, its guests, and the reading of its records."""
