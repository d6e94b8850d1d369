"""Reading the GPUs at each tick."""
