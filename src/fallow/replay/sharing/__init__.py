"""Sharing cards in the Slurm model: who may, on which nodes, and what comes of it."""
