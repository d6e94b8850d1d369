"""The job table, and what is built from it."""
