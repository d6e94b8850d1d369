"""What is written for Slurm."""
