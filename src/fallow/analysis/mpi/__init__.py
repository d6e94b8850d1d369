"""The MPI summaries in a store."""
