"""Replaying a log as the site's own Slurm would schedule it."""
