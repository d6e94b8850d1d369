"""Where a program is while its GPUs stand idle, and why. docs/stalls.md gives the method."""
