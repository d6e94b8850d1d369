"""Turning sources into one history."""
