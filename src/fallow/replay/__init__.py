"""Replaying a job log under a scheduling policy."""
