"""Slurm's output, rewritten with aliases."""
