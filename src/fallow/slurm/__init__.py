"""Slurm's vocabulary and commands."""
