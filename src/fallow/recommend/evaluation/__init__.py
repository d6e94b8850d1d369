"""Replaying changes, and judging their results."""
