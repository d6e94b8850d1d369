"""Running many small commands on few GPUs."""
