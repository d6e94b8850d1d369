"""Which job has which GPU."""
