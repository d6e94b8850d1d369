"""What tests share: generated logs, stand-ins, and a private Slurm."""
