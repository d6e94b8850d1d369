"""A model of Slurm's scheduler. It runs without the interpreter's lock, so threads replay scenarios side by side."""
