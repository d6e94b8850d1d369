"""Calibrating today's scenario against the log, and grading how well its replay matches."""
