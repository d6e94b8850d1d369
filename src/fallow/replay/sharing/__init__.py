"""Sharing GPUs in the Slurm model: which jobs may, on which nodes, and with what effects."""
