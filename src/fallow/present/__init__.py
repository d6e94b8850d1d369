"""What the GPUs and the queue are doing now."""
