"""Deciding which change would help."""
