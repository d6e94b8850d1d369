"""The files that apply a change in Slurm."""
