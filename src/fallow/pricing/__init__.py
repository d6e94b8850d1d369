"""What a GPU-hour should cost, and who would pay it."""
