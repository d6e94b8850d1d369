"""Whether to buy GPUs, which type, how many and by when."""
