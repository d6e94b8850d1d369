"""Use, waits, waste and billing by group and by month, summed as a stream."""
