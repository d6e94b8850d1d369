"""The views of MPI profiles."""
