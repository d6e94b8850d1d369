"""Choosing changes on the earlier part of a log."""
