"""Replaying changes, and judging what they come to."""
