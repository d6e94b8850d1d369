"""Slurm's output, written anew with aliases."""
